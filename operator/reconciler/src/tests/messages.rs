//! What the status tells someone who may read nothing but the VirtualCluster.

use std::time::Duration;

use serde_json::json;
use sublet_core::json::Json;
use sublet_core::report::Report;
use sublet_core::resource::{CLASS, CONFIG_MAP};

use super::host::Host;

#[tokio::test(start_paused = true)]
async fn the_status_has_the_versions_on_offer_and_the_quota_in_force() {
    let class = json!({"allowedVersions": ["1.33", "1.34", "1.35"], "workloads": {"quota": {"requests.cpu": "40"}}});
    let mut host = Host::running(json!({}), class).await;
    assert_eq!(host.cluster()["status"]["availableVersions"], json!(["1.33.13", "1.34.13"]));
    assert_eq!(host.cluster()["status"]["quota"]["requests.cpu"], "40");

    host.edit_class(json!({"namespaceSelector": "tier=gold", "workloads": {"quota": {"requests.cpu": "1"}}}));
    host.run_until("Stalled", "NotAllowed").await;
    assert!(!host.cluster().has("status.availableVersions"));
    assert_eq!(host.cluster()["status"]["quota"]["requests.cpu"], "40");
}

#[tokio::test(start_paused = true)]
async fn a_missing_class_comes_with_those_that_admit_the_namespace() {
    let mut host = Host::new(json!({"className": "defualt"}), json!({}));
    host.api.put(&CLASS.at("", "reserved"), json!({"spec": {"namespaceSelector": "tier=gold"}}));
    host.run_until("Stalled", "ClassMissing").await;
    let stalled = host.condition("Stalled");
    assert!(stalled.text("message").ends_with("this namespace may use: default"), "{stalled}");
}

#[tokio::test(start_paused = true)]
async fn a_rotation_tells_what_is_still_to_come_as_the_future() {
    let mut host = Host::running(json!({}), json!({})).await;
    host.edit(json!({"controlPlane": {"keyGenerations": {"authority": 1}}}));
    let says = |now: &Host, words: &str| now.condition("AuthorityRotated").text("message").contains(words);
    host.step_until(|now| says(now, "will come into use at 20")).await;
    host.now += Duration::from_hours(25);
    host.step_until(|now| says(now, "will be revoked at 20")).await;
}

#[tokio::test(start_paused = true)]
async fn lost_pvcs_are_named_for_as_long_as_the_syncer_reports_them() {
    let host = Host::running(json!({}), json!({})).await;
    let address = CONFIG_MAP.keyed(&host.names.report());
    let healthy = Report::read(&host.get(&address)).unwrap();
    host.api.put(&address, Report { lost_claims: vec!["shop/data".into()], ..healthy.clone() }.data());
    host.reconcile().await;
    host.assert_condition("VolumesBound", "ClaimsLost", "shop/data");
    host.api.put(&address, healthy.data());
    host.reconcile().await;
    assert!(host.condition("VolumesBound").is_null());
}
