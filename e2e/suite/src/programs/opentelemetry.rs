//! The OpenTelemetry Collector reads the container logs in two tenants on one node.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{CONFIG_MAP, DAEMON_SET, POD};
use sublet_runtime::api::Filter;

use crate::logs::{granted, on_logging_node, shipper};
use crate::{Cluster, Space, Tenant, eventually, pod, unique};

/// Each line is `OWNER NUMBER`. The first ones are padded, to fill the 10 MiB at which the kubelet rotates a log, and
/// the rest keep coming while it does.
const WRITE: &str = r#"awk -v owner="$OWNER" 'BEGIN {
        for (i = 0; i < 4000; i++) padding = padding "x"
        for (n = 1; n <= 3000; n++) print owner, n, padding
    }'
    n=3000
    until [ -e /tmp/stop ]; do n=$((n + 1)); echo "$OWNER $n"; usleep 20000; done
    echo $n > /tmp/count; sleep 3600"#;

struct Team {
    space: Space,
    tenant: Tenant,
    owner: String,
}

/// `loaded` is the collector's image.
pub async fn run(loaded: &str) -> Result<()> {
    let host = Cluster::host().await?;
    let (spec, mut teams) = (granted(&host).await?, Vec::new());
    for _ in 0..2 {
        let tenant = Tenant::own("otel", spec.clone()).await?;
        // The same names in both.
        let space = tenant.space_named("shop").await?;
        install(&space, loaded.trim()).await?;
        teams.push(Team { space, tenant, owner: unique("team") });
    }
    let (hosts, admin) = (host.space("otel").await?, unique("host"));
    write(&hosts, &admin).await?;
    for team in &teams {
        write(&team.space, &team.owner).await?;
    }
    let mut counts = Vec::new();
    for team in &teams {
        counts.push(stop_after_rotation(team).await?);
    }
    for ((team, other), count) in teams.iter().zip(teams.iter().rev()).zip(counts) {
        let output = check_own(team, count).await?;
        check_no_others(team, &output, &[&other.owner, &admin, &team.tenant.id]).await?;
        println!("A tenant's collector got each of its {count} lines once, through a rotation, and no other's.");
    }
    Ok(())
}

/// With the volumes, a hostPort and the user that the chart gives it for `presets.logsCollection` with checkpoints.
async fn install(space: &Space, image: &str) -> Result<()> {
    let receiver = json!({
        "include": ["/var/log/pods/*/*/*.log"],
        "exclude": ["/var/log/pods/shop_collector*_*/otelcol/*.log"],
        "start_at": "beginning",
        "include_file_path": true,
        "include_file_name": false,
        "operators": [{"type": "container"}, {"type": "regex_replace", "field": "body", "regex": " x{100,}"}],
    });
    let configuration = json!({
        "receivers": {"filelog": receiver},
        "exporters": {"debug": {"verbosity": "normal", "use_internal_logger": false}},
        "service": {"pipelines": {"logs": {"receivers": ["filelog"], "exporters": ["debug"]}}},
    });
    space.create(CONFIG_MAP, "collector", json!({"data": {"config.yaml": configuration.to_string()}})).await?;
    let container = json!({
        "name": "otelcol",
        "image": image,
        "args": ["--config=/conf/config.yaml"],
        "ports": [{"containerPort": 4317, "hostPort": 4317}],
        "securityContext": {"runAsUser": 0, "runAsGroup": 0},
        "volumeMounts": [{"name": "conf", "mountPath": "/conf"}],
    });
    let volume = json!({"name": "conf", "configMap": {"name": "collector"}});
    let host_paths = [
        json!({"path": "/var/log/pods", "readOnly": true}),
        json!({"path": "/var/lib/docker/containers", "readOnly": true}),
        json!({"path": "/var/lib/otelcol", "type": "DirectoryOrCreate"}),
    ];
    let template = json!({"spec": {"containers": [container], "volumes": [volume]}});
    space.create(DAEMON_SET, "collector", shipper(template, &host_paths)).await?;
    space.ready_pods("app=shipper", 1).await.map(drop)
}

async fn write(space: &Space, owner: &str) -> Result<Value> {
    let container = json!({"env": [{"name": "OWNER", "value": owner}]});
    space.run("writer", on_logging_node(pod(WRITE, json!({"container": container})))).await
}

/// Returns how many lines were written.
async fn stop_after_rotation(Team { space, owner, .. }: &Team) -> Result<usize> {
    // The kubelet serves only the present file.
    eventually("the writer's log is rotated", async || {
        let first = space.kubectl(&["logs", "writer", "--limit-bytes=40"]).await?;
        ensure!(first.starts_with(owner) && !first.starts_with(&format!("{owner} 1 ")), "it begins with {first}");
        Ok(())
    })
    .await?;
    let script = "touch /tmp/stop; until [ -s /tmp/count ]; do usleep 20000; done; cat /tmp/count";
    Ok(space.exec("writer", script).await?.parse()?)
}

/// Returns all that the collector has printed: a line for each pod's attributes, and then one for each record.
async fn check_own(Team { space, owner, .. }: &Team, count: usize) -> Result<String> {
    let output = eventually("the collector has the last line", async || {
        let output = space.kubectl(&["logs", "daemonset/collector"]).await?;
        ensure!(output.contains(&format!("{owner} {count} ")), "its last is {:?}", output.lines().next_back());
        Ok(output)
    })
    .await?;
    let uid = format!("k8s.pod.uid={}", space.get(POD, "writer").await?.uid());
    let expected = ["k8s.namespace.name=shop", "k8s.pod.name=writer", "k8s.container.name=main", &uid];
    let (mut attributes, mut numbers) = ("", Vec::new());
    for line in output.lines() {
        if line.starts_with("ResourceLog") {
            attributes = line;
        } else if let Some(rest) = line.strip_prefix(owner.as_str()) {
            let is_named = expected.iter().all(|wanted| attributes.split(' ').any(|found| found == *wanted));
            ensure!(is_named, "the writer's lines have {attributes}");
            numbers.push(rest.split_whitespace().next().context("a line has no number")?.parse::<usize>()?);
        }
    }
    numbers.sort_unstable();
    ensure!(numbers.iter().copied().eq(1..=count), "of {count} lines, it has {}", numbers.len());
    Ok(output)
}

async fn check_no_others(team: &Team, output: &str, foreign: &[&str]) -> Result<()> {
    for word in foreign {
        ensure!(!output.contains(word), "the collector of {} has seen {word}", team.owner);
    }
    let pods = team.tenant.api.list(POD, "", Filter::ALL).await?;
    let seen: BTreeSet<_> = output.split_whitespace().filter_map(|word| word.strip_prefix("k8s.pod.uid=")).collect();
    for uid in seen {
        ensure!(pods.iter().any(|pod| pod.uid() == uid), "the tenant has no pod with the UID {uid}");
    }
    Ok(())
}
