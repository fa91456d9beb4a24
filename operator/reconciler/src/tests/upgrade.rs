use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{BACKUP, JOB, Key, POD, STATEFUL_SET};

use super::host::Host;
use crate::versions::COMPONENTS;

fn api_server_image(pod: &Value) -> &str {
    let images = pod.each("spec.containers[].image").into_iter().map(|image| image.text(""));
    images.into_iter().find(|image| image.contains("kube-apiserver")).unwrap()
}

pub fn end_snapshot(host: &Host, exit_code: i32) {
    let name = host.pod(0).each("spec.ephemeralContainers[].name").pop().cloned();
    let status = json!({"name": name, "state": {"terminated": {"exitCode": exit_code, "finishedAt": host.now}}});
    host.api.put(&POD.keyed(&host.names.pod(0)), json!({"status": {"ephemeralContainerStatuses": [status]}}));
}

#[tokio::test(start_paused = true)]
async fn a_new_version_runs_only_after_a_snapshot() {
    let mut host = Host::running(json!({"version": "1.33.4"}), json!({})).await;
    host.edit(json!({"version": "1.34.3"}));
    host.run_until("Upgraded", "Snapshotting").await;
    host.step().await;
    assert!(api_server_image(&host.templates()[0]).ends_with("v1.33.4"));
    end_snapshot(&host, 0);
    host.step_until(|host| host.cluster().text("status.version") == "1.34.3").await;
    assert!(api_server_image(&host.pod(0)).ends_with("v1.34.3"));
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_that_fails_leaves_the_old_version_serving() {
    let mut host = Host::running(json!({"version": "1.33.4"}), json!({})).await;
    let uid = host.pod(0).uid().to_owned();
    host.edit(json!({"version": "1.34.3"}));
    host.run_until("Upgraded", "Snapshotting").await;
    end_snapshot(&host, 1);
    host.run_until("Upgraded", "SnapshotFailed").await;
    assert_eq!((host.pod(0).uid(), host.cluster().text("status.version")), (&*uid, "1.33.4"));
}

#[tokio::test(start_paused = true)]
async fn a_class_change_that_alters_only_the_control_planes_files_replaces_its_pod() {
    let mut host = Host::running(json!({}), json!({})).await;
    let before = host.pod(0);
    host.edit_class(json!({"podSecurity": "restricted"}));
    host.step_until(|host| host.pod(0).uid() != before.uid()).await;
    assert_eq!(host.pod(0)["spec"], before["spec"]);
}

/// One whose StatefulSet and running pod are the first release's.
async fn of_the_first_release(spec: Value) -> Host {
    let host = Host::running(spec, json!({})).await;
    let template = json!({"metadata": {"labels": {"release": "first"}}});
    let fields = json!({"metadata": {"annotations": {COMPONENTS: null}}, "spec": {"template": template}});
    host.api.put(&STATEFUL_SET.keyed(&host.names.key), fields);
    host
}

#[tokio::test(start_paused = true)]
async fn a_tenant_of_the_first_release_keeps_its_requests_until_its_version_is_edited() {
    let mut host = of_the_first_release(json!({})).await;
    let requests = |host: &Host| json!(host.templates()[0].each("spec.containers[].resources.requests.cpu"));
    for _ in 0..2 {
        host.step().await;
        assert_eq!(requests(&host), json!(["20m", "50m", "20m"]));
    }
    host.edit(json!({"version": "1.34"}));
    host.step().await;
    assert_eq!(requests(&host), json!(["100m", "250m", "100m"]));
}

#[tokio::test(start_paused = true)]
async fn an_ephemeral_tenant_of_the_first_release_keeps_its_pod_until_a_change_is_asked_for() {
    for (ephemeral, is_spared) in [(false, false), (true, true)] {
        let host = of_the_first_release(json!({"controlPlane": {"storage": {"ephemeral": ephemeral}}})).await;
        let before = host.templates();
        for _ in 0..2 {
            host.reconcile().await;
            assert_eq!(host.templates()[0] == before[0], is_spared);
        }
        host.edit(json!({"controlPlane": {"optimizeFor": "Speed"}}));
        host.reconcile().await;
        assert_ne!(host.templates()[0], before[0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_waits_for_other_tenants_rollouts_is_backed_up_meanwhile() {
    let destination = json!({"keySecretName": "key", "volume": {"claimName": "backups"}});
    let host = Host::running(json!({"backups": {"destination": destination}}), json!({})).await;
    for name in ["a", "b", "c"] {
        assert!(host.controller.rollouts.acquire(&Key::new("other", name), 3, host.now));
    }
    let before = host.templates();
    host.edit_class(json!({"podSecurity": "restricted"}));
    host.api.put(&BACKUP.at("team", "now"), json!({"spec": {"clusterName": "dev"}}));
    host.reconcile().await;
    assert_eq!((host.templates(), host.api.list(JOB).len()), (before, 1));
}
