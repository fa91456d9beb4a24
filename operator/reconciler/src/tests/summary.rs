use std::time::Duration;

use serde_json::json;
use sublet_core::json::Json;
use sublet_core::report::Report;
use sublet_core::resource::{CLASS, CONFIG_MAP};

use super::host::Host;

#[tokio::test(start_paused = true)]
async fn usage_that_keeps_changing_costs_one_write_in_ten_seconds_and_none_at_rest() {
    let mut host = Host::running(json!({}), json!({})).await;
    let (address, mut writes) = (CONFIG_MAP.keyed(&host.names.report()), 0);
    host.now += Duration::from_secs(10);
    host.writes();
    for pods in (1..=20).chain([20; 30]) {
        let requests = [("pods".to_owned(), pods.to_string())].into();
        host.api.put(&address, Report { requests, ..Report::read(&host.get(&address)).unwrap() }.data());
        host.reconcile().await;
        host.now += Duration::from_secs(1);
        writes += host.writes().len();
    }
    let usage = host.cluster().at("status.usage").pick(&["workloads.pods", "controlPlane.pods", "controlPlane.cpu"]);
    assert_eq!(
        (writes, usage),
        (3, json!({"workloads": {"pods": "20"}, "controlPlane": {"pods": "2", "cpu": "460m"}}))
    );
}

#[tokio::test(start_paused = true)]
async fn naming_another_class_neither_reveals_it_nor_ends_a_requirement() {
    let defaults = json!({"deletionProtection": true, "required": ["deletionProtection"]});
    let host = Host::running(json!({}), json!({"defaults": defaults, "workloads": {"storageClasses": ["ours"]}})).await;
    host.api.put(&CLASS.at("", "theirs"), json!({"spec": {"workloads": {"storageClasses": ["theirs"]}}}));
    host.edit(json!({"className": "theirs"}));
    host.reconcile().await;
    let offer = host.cluster().at("status.offer").clone();
    assert_eq!(offer["settings"], json!({"deletionProtection": "Required"}));
    assert_eq!(offer["bounds"]["workloads.storageClasses"], r#"["ours"]"#);
}
