use std::time::Duration;

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::report::Report;
use sublet_core::resource::{Address, CONFIG_MAP, NODE, POD, PV, PVC};

use super::etcd::replicated;
use super::host::Host;

/// The last two members are on the node `b`, and the node `c` has none.
async fn colocated() -> Host {
    let host = replicated().await;
    for node in ["a", "b", "c"] {
        host.api
            .put(&NODE.at("", node), json!({"status": {"allocatable": {"cpu": "1", "memory": "8Gi", "pods": "9"}}}));
    }
    for (ordinal, node) in ["a", "b", "b"].into_iter().enumerate() {
        let name = format!("pv-{ordinal}");
        host.api.put(&POD.keyed(&host.names.pod(ordinal)), json!({"spec": {"nodeName": node}}));
        host.api.put(&PVC.keyed(&host.names.pvc(ordinal)), json!({"spec": {"volumeName": name}}));
        host.api.put(&PV.at("", &name), json!({}));
    }
    host
}

async fn evicted(host: &mut Host) -> Vec<usize> {
    for _ in 0..3 {
        host.now += Duration::from_mins(1);
        host.reconcile().await;
    }
    (0..3).filter(|ordinal| host.pod(*ordinal).is_null()).collect()
}

fn tied_to_b() -> Value {
    let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["b"]}]});
    json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}})
}

#[tokio::test(start_paused = true)]
async fn of_two_members_on_one_node_one_that_can_move_is_evicted() {
    for (tied, moved) in [("pv-1", 2), ("pv-2", 1)] {
        let mut host = colocated().await;
        host.api.put(&PV.at("", tied), tied_to_b());
        host.reconcile().await;
        host.assert_condition(
            "HighlyAvailable",
            "Colocated",
            "the node b would stop the API, since it runs dev-1 and dev-2",
        );
        assert_eq!(evicted(&mut host).await, [moved]);
    }
}

#[tokio::test(start_paused = true)]
async fn no_member_is_evicted_that_could_not_start_elsewhere() {
    let hungry = json!({"spec": {"nodeName": "c", "containers": [{"resources": {"requests": {"cpu": "900m"}}}]}});
    let obstacles: [Vec<(Address, Value)>; 5] = [
        vec![(NODE.at("", "c"), json!({"spec": {"unschedulable": true}}))],
        vec![(NODE.at("", "a"), json!({"spec": {"unschedulable": true}}))],
        vec![(NODE.at("", "c"), json!({"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}}))],
        vec![(POD.at("other", "hungry"), hungry)],
        vec![(PV.at("", "pv-1"), tied_to_b()), (PV.at("", "pv-2"), tied_to_b())],
    ];
    for (index, obstacle) in obstacles.into_iter().enumerate() {
        let mut host = colocated().await;
        for (address, fields) in obstacle {
            host.api.put(&address, fields);
        }
        assert_eq!(
            (evicted(&mut host).await.len(), host.reason("HighlyAvailable").as_str()),
            (0, "Colocated"),
            "{index}"
        );
    }
}

/// The members are spread, and both syncers are on the node `a`. Returns the leader and the standby too.
async fn colocated_syncers() -> (Host, [Address; 2]) {
    let host = colocated().await;
    host.api.put(&POD.keyed(&host.names.pod(2)), json!({"spec": {"nodeName": "c"}}));
    let leader = host.api.list(POD).into_iter().find(|pod| pod.name().starts_with("syncer-")).unwrap();
    let pods = [POD.of(&leader), POD.at("sublet-system", "standby")];
    let mut standby = host.syncer().at("spec.template").clone();
    standby.set("status", leader["status"].clone());
    host.api.put(&pods[1], standby);
    for pod in &pods {
        host.api.put(pod, json!({"metadata": {"creationTimestamp": host.now}, "spec": {"nodeName": "a"}}));
    }
    (host, pods)
}

#[tokio::test(start_paused = true)]
async fn of_two_syncers_on_one_node_the_standby_is_evicted() {
    let (mut host, [leader, standby]) = colocated_syncers().await;
    host.reconcile().await;
    host.assert_condition("HighlyAvailable", "Colocated", "the node a would stop syncing");
    assert!(evicted(&mut host).await.is_empty());
    assert_eq!([leader, standby].map(|pod| host.api.get(&pod).is_some()), [true, false]);
}

#[tokio::test(start_paused = true)]
async fn no_syncer_is_evicted_during_a_drain_or_without_another_node() {
    let cordoned = json!({"spec": {"unschedulable": true}});
    let full = json!({"status": {"allocatable": {"pods": "1"}}});
    for (nodes, fields) in [(vec!["a"], &cordoned), (vec!["b"], &cordoned), (vec!["b", "c"], &full)] {
        let (mut host, pods) = colocated_syncers().await;
        for node in &nodes {
            host.api.put(&NODE.at("", node), fields.clone());
        }
        assert!(evicted(&mut host).await.is_empty());
        assert!(pods.iter().all(|pod| host.api.get(pod).is_some()), "{nodes:?}");
        assert_eq!(host.reason("HighlyAvailable"), "Colocated");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_whose_standby_syncer_is_down_is_ready_but_not_highly_available() {
    let (host, [_, standby]) = colocated_syncers().await;
    host.api.put(&standby, json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}));
    host.reconcile().await;
    host.assert_condition("HighlyAvailable", "Degraded", "1 of 2 syncers serve; pod standby");
    assert_eq!(host.reason("Ready"), "Ready");
}

#[tokio::test(start_paused = true)]
async fn dns_pods_on_one_node_are_colocated_for_as_long_as_the_syncer_reports_them() {
    let host = colocated().await;
    host.api.put(&POD.keyed(&host.names.pod(2)), json!({"spec": {"nodeName": "c"}}));
    let address = CONFIG_MAP.keyed(&host.names.report());
    let apart = Report::read(&host.get(&address)).unwrap();
    host.api.put(&address, Report { dns_colocation: Some("the node a would stop DNS".into()), ..apart.clone() }.data());
    host.reconcile().await;
    host.assert_condition("HighlyAvailable", "Colocated", "the node a would stop DNS");
    assert_eq!(host.reason("Ready"), "Ready");
    host.api.put(&address, apart.data());
    host.reconcile().await;
    assert_eq!(host.condition("HighlyAvailable").text("status"), "True");
}
