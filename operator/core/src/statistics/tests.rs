use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::{Route, Shares, Translator};
use crate::json::Json;
use crate::names::{HostName, TenantId};
use crate::resource::{Key, POD};
use crate::testing::seeded;

fn id(name: &str) -> TenantId {
    TenantId::of(&Key::new("team", name))
}

fn copy(name: &str) -> String {
    HostName::of(&Key::new("shop", name)).to_string()
}

fn share(shares: Shares) -> String {
    let shares = shares.finish().unwrap();
    shares.get(id("dev").as_str()).unwrap_or(&shares[Shares::COMMON]).clone()
}

fn translate(route: Route, share: &str) -> String {
    let spec = json!({
        "containers": [{"name": "main", "image": "web:1"}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "files"}}],
    });
    let pod = POD.at("shop", "web").object(json!({"metadata": {"uid": "own-uid"}, "spec": spec}));
    let mut translator = Translator::new(route, &id("dev"), &[pod]);
    share.lines().filter_map(|line| translator.line(line)).collect::<String>() + route.ending()
}

fn divide(lines: &[String]) -> String {
    let mut shares = Shares::default();
    for line in lines {
        shares.add(line);
    }
    share(shares)
}

#[test]
fn series_get_the_tenants_names_and_keep_their_figures() {
    let (id, web, files) = (id("dev"), copy("web"), copy("files"));
    let lines = [
        "# TYPE prober_probe_total counter".to_owned(),
        format!(r#"prober_probe_total{{container="main",namespace="{id}",pod="{web}",pod_uid="host"}} 3"#),
        format!(r#"container_threads{{container="main",image="mirror/web",namespace="{id}",pod="{web}"}} 1e+09 17"#),
        format!(r#"container_threads{{container="injected",namespace="{id}",pod="{web}"}} 1"#),
        format!(r#"kubelet_volume_stats_used_bytes{{namespace="{id}",persistentvolumeclaim="{files}"}} 5"#),
        r#"machine_cpu_cores{boot_id="host"} 2"#.to_owned(),
        "kubelet_running_pods 40".to_owned(),
    ];
    let expected = [
        "# TYPE prober_probe_total counter",
        r#"prober_probe_total{container="main",namespace="shop",pod="web",pod_uid="own-uid"} 3"#,
        r#"container_threads{container="main",image="web:1",namespace="shop",pod="web"} 1e+09 17"#,
        r#"kubelet_volume_stats_used_bytes{namespace="shop",persistentvolumeclaim="files"} 5"#,
        "machine_cpu_cores 2",
    ];
    assert_eq!(translate(Route::Cadvisor, &divide(&lines)).lines().collect::<Vec<_>>(), expected);
}

#[test]
fn a_disk_keeps_the_name_that_dashboards_select_it_by() {
    let (id, web) = (id("dev"), copy("web"));
    for (device, is_kept) in [("/dev/nvme0n1", true), ("/dev/dm-0", true), ("/dev/mapper/a", false), ("a:/b", false)] {
        let line = format!(r#"container_fs_reads_total{{device="{device}",namespace="{id}",pod="{web}"}} 1"#);
        let shown = translate(Route::Cadvisor, &line);
        assert!(shown.ends_with(" 1\n") && shown.contains(device) == is_kept, "{shown}");
    }
}

#[test]
fn common_lines_count_once_for_each_share() {
    for (tenants, fits) in [(3, true), (40, false)] {
        let mut shares = Shares::default();
        for tenant in 0..tenants {
            shares.add(&format!(r#"container_threads{{namespace="sublet-{tenant}"}} 1"#));
        }
        shares.add(&format!("# HELP container_threads {}", "x".repeat(Shares::LIMIT / 32)));
        assert_eq!(shares.finish().is_some(), fits);
    }
}

#[test]
fn a_summary_has_the_tenants_pods_containers_and_volumes_only() {
    let pod = |id: TenantId| {
        let pvc = json!({"name": copy("files"), "namespace": id});
        json!({
            "podRef": {"name": copy("web"), "namespace": id, "uid": "host"},
            "containers": [{"name": "main", "cpu": {"time": "now", "usageNanoCores": 7}}, {"name": "injected"}],
            "volume": [{"name": "data", "usedBytes": 5, "pvcRef": pvc}, {"name": "injected"}],
            "cgroup": "/host",
        })
    };
    let node = json!({"nodeName": "node1", "cpu": {"usageNanoCores": 9}, "systemContainers": [{"name": "kubelet"}]});
    let share = share(Shares::of_summary(&json!({"node": node, "pods": [pod(id("other")), pod(id("dev"))]})));
    assert!(!share.contains(id("other").as_str()), "{share}");
    let summary: Value = translate(Route::Summary, &share).parse().unwrap();
    assert_eq!(summary.at("node"), &json!({"nodeName": "node1", "cpu": {"usageNanoCores": 9}}));
    let expected = json!({
        "podRef": {"name": "web", "namespace": "shop", "uid": "own-uid"},
        "containers": [{"name": "main", "cpu": {"time": "now", "usageNanoCores": 7}}],
        "volume": [{"name": "data", "usedBytes": 5, "pvcRef": {"name": "files", "namespace": "shop"}}],
    });
    assert_eq!(summary.items("pods"), [expected]);
}

/// A line, and whether the tenant is to see it. Only the tenant's own have the value 1.
fn series() -> impl Strategy<Value = (String, bool)> {
    let name = select(&["container_threads", "pod_cpu_usage_seconds_total", "kubelet_pod_seconds"][..]);
    let namespace = select(vec![id("dev").to_string(), id("other").to_string(), "kube-system".into(), String::new()]);
    let key = select(&["id", "name", "image", "device", "pod_uid", "newer"][..]);
    // The second poses as the end of its label, and the start of the tenant's.
    let posing = format!(r#"HOST\",namespace=\"{}\",pod=\"{}"#, id("dev"), copy("web"));
    let value = select(vec!["/kubepods/HOST".to_owned(), posing, r"HOST\\".into(), "/dev/HOST/} 1".into()]);
    let labels = prop::collection::vec((key, value), 0..3);
    (name, namespace, select(vec![copy("web"), copy("gone")]), labels).prop_map(|(name, namespace, pod, labels)| {
        let is_own = namespace == id("dev").as_str();
        let is_known = pod == copy("web") && name != "kubelet_pod_seconds";
        let passes = is_own && is_known && labels.iter().all(|(key, _)| *key != "newer");
        let labels: Vec<_> = labels.iter().map(|(key, value)| format!(r#"{key}="{value}","#)).collect();
        (format!(r#"{name}{{{}namespace="{namespace}",pod="{pod}"}} {}"#, labels.concat(), u8::from(is_own)), passes)
    })
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn no_foreign_series_and_no_name_of_the_hosts_passes(series in prop::collection::vec(series(), 0..40)) {
        let lines: Vec<_> = series.iter().map(|(line, _)| line.clone()).collect();
        let share = divide(&lines);
        prop_assert!(share.lines().all(|line| line.ends_with(" 1")), "{}", share);
        // The syncer does not rely on the operator's division.
        for given in [share, lines.join("\n")] {
            let shown = translate(Route::Cadvisor, &given);
            prop_assert_eq!(shown.lines().count(), series.iter().filter(|(_, passes)| *passes).count());
            for hidden in ["HOST", "sublet-", "kube-system", copy("web").as_str(), " 0\n"] {
                prop_assert!(!shown.contains(hidden), "{}", shown);
            }
        }
    }
}
