use serde_json::json;
use sublet_core::json::Json;
use sublet_core::resource::{CLASS, QUOTA};

use super::host::Host;
use super::upgrade::end_snapshot;
use crate::fleet_upgrade;

#[tokio::test(start_paused = true)]
async fn a_requirement_reaches_a_running_tenant_that_had_opted_out_and_it_is_told() {
    let mut host = Host::running(json!({"access": {"audit": {"level": "None"}}}), json!({})).await;
    let before = host.pod(0);
    host.edit_class(json!({"defaults": {"audit": {"level": "Request"}, "required": ["audit"]}}));
    host.step_until(|host| host.pod(0).has("metadata") && host.pod(0).uid() != before.uid()).await;
    host.run_until("Ready", "Ready").await;
    host.assert_condition("Reconciled", "NotAllowed", "spec.access.audit");
    assert_eq!(host.cluster().text("spec.access.audit.level"), "None");
}

#[tokio::test(start_paused = true)]
async fn a_lowered_bound_lowers_the_quota_of_a_tenant_that_had_raised_it() {
    let host = Host::running(json!({"quota": {"pods": 50}}), json!({"workloads": {"maxQuota": {"pods": 50}}})).await;
    host.edit_class(json!({"workloads": {"maxQuota": {"pods": 20}}}));
    host.reconcile().await;
    assert_eq!(host.api.list(QUOTA)[0].at("spec.hard")["pods"], "20");
    assert_eq!(host.settings().quota.unwrap().hard["pods"], "20");
    host.assert_condition("Reconciled", "NotAllowed", "the most is 20");
}

#[tokio::test(start_paused = true)]
async fn a_class_takes_a_tenant_to_a_new_patch_after_a_snapshot_and_leaves_its_spec_alone() {
    let mut host =
        Host::running(json!({"version": "1.34"}), json!({"versions": [{"minor": "1.34", "kubernetes": "1.34.1"}]}))
            .await;
    host.edit_class(json!({"versions": [{"minor": "1.34", "kubernetes": "1.34.2"}], "upgrade": {"version": "1.34"}}));
    let advance = async |host: &Host| {
        host.reconcile().await;
        host.controller.applier.write_all(fleet_upgrade::plan(host.controller.store(), host.now)).await.unwrap();
        host.get(&CLASS.at("", "default")).condition("Upgraded").unwrap()["reason"].clone()
    };
    assert_eq!(advance(&host).await, "Rolling");
    host.run_until("Upgraded", "Snapshotting").await;
    assert_eq!(advance(&host).await, "Rolling");
    assert_eq!(host.cluster().text("status.version"), "1.34.1");
    end_snapshot(&host, 0);
    host.step_until(|host| host.cluster().text("status.version") == "1.34.2" && host.reason("Ready") == "Ready").await;
    assert_eq!(advance(&host).await, "Completed");
    assert_eq!(host.cluster().text("spec.version"), "1.34");
    assert!(fleet_upgrade::plan(host.controller.store(), host.now).is_empty());
}
