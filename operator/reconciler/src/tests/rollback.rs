use std::time::Duration;

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{BACKUP, CONFIG_MAP, JOB, Key, POD};

use super::host::{Host, install};
use super::upgrade::end_snapshot;
use crate::options::Install;

fn exiting(name: &str, exit_code: i32) -> Value {
    let end = json!({"terminated": {"exitCode": exit_code, "message": "unrecognized feature gate: Typo"}});
    json!({"name": name, "restartCount": 2, "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": end})
}

fn not_pulled(name: &str) -> Value {
    json!({"name": name, "state": {"waiting": {"reason": "ErrImagePull", "message": "not found"}}})
}

/// Steps until the first pod is replaced, and gives the new one this container status.
async fn fail_next_pod(host: &mut Host, container: Value) {
    let old = host.pod(0).uid().to_owned();
    host.step_until(|host| host.pod(0).uid() != old).await;
    let status = json!({"conditions": [{"type": "Ready", "status": "False"}], "containerStatuses": [container]});
    host.api
        .put(&POD.keyed(&host.names.pod(0)), json!({"metadata": {"creationTimestamp": host.now}, "status": status}));
}

async fn pass(host: &mut Host, time: Duration) {
    host.now += time;
    for _ in 0..5 {
        host.step().await;
    }
}

fn gates(gates: Value) -> Value {
    Value::from_iter([("controlPlane", Value::from_iter([("featureGates", gates)]))])
}

fn has_record(host: &Host) -> bool {
    host.api.get(&CONFIG_MAP.keyed(&host.names.previous())).is_some()
}

#[tokio::test(start_paused = true)]
async fn a_gate_that_stops_the_api_server_is_rolled_back_until_it_is_corrected() {
    let mut host = Host::running(json!({}), json!({})).await;
    let before = host.pod(0);
    host.edit(gates(json!({"Typo": true})));
    fail_next_pod(&mut host, exiting("kube-apiserver", 1)).await;
    pass(&mut host, Duration::ZERO).await;
    host.assert_condition("Stalled", "RolledBack", "unrecognized feature gate: Typo");
    assert_eq!((&host.pod(0)["spec"], host.reason("ControlPlaneReady").as_str()), (&before["spec"], "Ready"));

    host.writes();
    pass(&mut host, Duration::from_hours(1)).await;
    assert_eq!(host.writes(), [""; 0]);

    host.edit(gates(json!({"Typo": null, "Real": true})));
    host.run_until("Ready", "Ready").await;
    assert!(host.pod(0).to_string().contains("Real=true") && has_record(&host));
    pass(&mut host, Duration::from_mins(1)).await;
    assert!(!has_record(&host));
}

#[tokio::test(start_paused = true)]
async fn a_failed_change_is_tried_again_only_when_it_would_give_another_control_plane() {
    let mut host = Host::running(json!({}), json!({})).await;
    host.edit(gates(json!({"Typo": true})));
    fail_next_pod(&mut host, exiting("kube-apiserver", 1)).await;
    pass(&mut host, Duration::ZERO).await;
    let serving = host.pod(0).uid().to_owned();

    host.edit(json!({"controlPlane": {"storage": {"size": "20Gi"}}}));
    host.edit_class(json!({"limits": {"podBurst": 7}}));
    host.restart_operator(Install { image: "sublet:next".into(), ..install() });
    pass(&mut host, Duration::from_mins(1)).await;
    host.assert_condition("Stalled", "RolledBack", "Typo");
    assert_eq!((host.pod(0).uid(), host.settings().image.as_str()), (serving.as_str(), "sublet:next"));

    // This changes a file of the API server's, and nothing in its pod.
    host.edit_class(json!({"podSecurity": "restricted"}));
    host.step_until(|host| host.pod(0).to_string().contains("Typo=true")).await;
}

#[tokio::test(start_paused = true)]
async fn a_correction_made_while_the_pod_fails_is_tried_and_a_second_failure_goes_back_to_the_first_pod() {
    let mut host = Host::running(json!({}), json!({})).await;
    let before = host.pod(0);
    host.edit(gates(json!({"Typo": true})));
    fail_next_pod(&mut host, exiting("kube-apiserver", 1)).await;
    host.edit(gates(json!({"Typo": null, "Other": true})));
    fail_next_pod(&mut host, exiting("kube-apiserver", 1)).await;
    assert!(host.pod(0).to_string().contains("Other=true"));
    pass(&mut host, Duration::ZERO).await;
    assert_eq!(host.pod(0)["spec"], before["spec"]);
}

#[tokio::test(start_paused = true)]
async fn a_version_that_cannot_be_pulled_is_rolled_back_and_tried_again_only_on_request() {
    let mut host = Host::running(json!({"version": "1.34.3"}), json!({})).await;
    host.edit(json!({"version": "1.34.33"}));
    host.run_until("Upgraded", "Snapshotting").await;
    end_snapshot(&host, 0);
    fail_next_pod(&mut host, not_pulled("kube-apiserver")).await;
    pass(&mut host, Duration::ZERO).await;
    assert_eq!(host.reason("Ready"), "ImagePullFailed");
    pass(&mut host, Duration::from_mins(1)).await;
    host.assert_condition("Upgraded", "UpgradeFailed", "not found");
    assert_eq!([host.reason("Ready"), host.reason("ControlPlaneReady")], ["RolledBack", "Ready"]);
    assert!(host.pod(0).to_string().contains("v1.34.3\"") && !host.pod(0).has("spec.ephemeralContainers"));

    host.edit(json!({"backups": {"destination": super::backups::destination()}}));
    host.api.put(&BACKUP.at("team", "now"), json!({"spec": {"clusterName": "dev"}}));
    host.step().await;
    let job = json!(host.api.list(JOB)).to_string();
    assert!(job.contains("1.34.3") && !job.contains("1.34.33"), "the backup names the wrong version: {job}");

    host.annotate("sublet.dev/retry", "1");
    host.run_until("Upgraded", "Snapshotting").await;
    end_snapshot(&host, 0);
    host.step_until(|host| host.cluster().text("status.version") == "1.34.33").await;
}

#[tokio::test(start_paused = true)]
async fn a_class_change_is_rolled_back_with_its_files_and_a_failed_change_adds_no_member() {
    let mut host = Host::running(json!({}), json!({})).await;
    let files = |host: &Host| host.get(&CONFIG_MAP.keyed(&host.names.suffixed("config")))["data"].clone();
    let before = (files(&host), host.templates()[0].clone());
    host.edit_class(json!({"podSecurity": "restricted"}));
    host.edit(json!({"controlPlane": {"replicas": 3}}));
    fail_next_pod(&mut host, exiting("kube-apiserver", 1)).await;
    pass(&mut host, Duration::ZERO).await;
    pass(&mut host, Duration::from_mins(5)).await;
    assert_eq!((files(&host), host.templates()[0].clone()), before);
    assert_eq!((host.etcd.changes().len(), host.replicas()), (0, [1, 1]));
}

#[tokio::test(start_paused = true)]
async fn a_killed_api_server_or_a_waiting_controller_manager_is_given_time() {
    for container in [exiting("kube-apiserver", 137), exiting("kube-controller-manager", 1)] {
        let mut host = Host::running(json!({}), json!({})).await;
        host.edit(gates(json!({"Real": true})));
        fail_next_pod(&mut host, container).await;
        pass(&mut host, Duration::from_mins(1)).await;
        assert_eq!(host.reason("Ready"), "Crashing");
        pass(&mut host, Duration::from_mins(2)).await;
        assert_eq!(host.reason("Ready"), "RolledBack");
    }
}

#[tokio::test(start_paused = true)]
async fn a_version_that_has_served_is_never_rolled_back() {
    let mut host = Host::running(json!({"version": "1.34.3"}), json!({})).await;
    host.edit(json!({"version": "1.34.4"}));
    host.run_until("Upgraded", "Snapshotting").await;
    end_snapshot(&host, 0);
    fail_next_pod(&mut host, not_pulled("kube-controller-manager")).await;
    let served = json!({"name": "kube-apiserver", "started": true, "ready": true, "state": {"running": {}}});
    let statuses = json!({"containerStatuses": [served, not_pulled("kube-controller-manager")]});
    host.api.put(&POD.keyed(&host.names.pod(0)), json!({"status": statuses}));
    pass(&mut host, Duration::from_hours(1)).await;
    assert!(host.pod(0).to_string().contains("v1.34.4") && host.reason("Ready") == "ImagePullFailed");
}

#[tokio::test(start_paused = true)]
async fn a_change_of_files_that_waits_for_other_tenants_can_still_be_rolled_back() {
    let mut host = Host::running(json!({}), json!({})).await;
    pass(&mut host, Duration::from_mins(1)).await;
    for name in ["a", "b", "c"] {
        assert!(host.controller.rollouts.acquire(&Key::new("other", name), 3, host.now));
    }
    host.edit_class(json!({"podSecurity": "restricted"}));
    pass(&mut host, Duration::ZERO).await;
    host.now += Duration::from_mins(2);
    fail_next_pod(&mut host, exiting("kube-apiserver", 1)).await;
    host.run_until("Ready", "RolledBack").await;
}
