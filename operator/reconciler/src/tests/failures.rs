use std::time::Duration;

use serde_json::json;
use sublet_core::json::Json;
use sublet_core::reason::Reason;
use sublet_core::report::Report;
use sublet_core::resource::{
    BACKUP, CLASS, CONFIG_MAP, DAEMON_SET, DEPLOYMENT, EVENT, JOB, NAMESPACE, NETWORK_POLICY, POD, PVC, SECRET,
    SERVICE, STATEFUL_SET,
};
use sublet_runtime::queue::Next;

use super::backups::{destination, outcome};
use super::host::Host;

/// The requests that create a tenant's objects, each as its method and its path.
async fn creations() -> Vec<(String, String)> {
    let host = Host::new(json!({}), json!({}));
    host.reconcile().await;
    let writes = host.writes().into_iter().filter(|write| !write.ends_with("/status") && !write.contains("/events/"));
    writes.map(|write| write.split_once(' ').map(|(method, path)| (method.into(), path.into())).unwrap()).collect()
}

#[tokio::test(start_paused = true)]
async fn whichever_write_fails_the_status_says_so_and_the_tenant_starts_once_it_succeeds() {
    let creations = creations().await;
    assert!(creations.len() > 15, "{creations:?}");
    for ((method, path), (code, reason)) in
        creations.iter().zip([(403, "HostRefused"), (503, "HostUnavailable")].iter().cycle())
    {
        let mut host = Host::new(json!({}), json!({}));
        host.api.refuse(method, &format!("{path}$"), *code, "the host's own words");
        host.reconcile().await;
        assert_eq!((path, host.reason("Ready").as_str()), (path, *reason));
        assert_eq!(host.condition("Reconciling")["status"], "True");
        host.api.allow_all();
        host.run_until("Ready", "Ready").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_object_holds_up_only_what_needs_it() {
    let host = Host::new(json!({}), json!({}));
    host.api.refuse("POST", "/secrets/dev-pki", 403, "exceeded quota");
    host.reconcile().await;
    host.assert_condition("Ready", "HostRefused", "exceeded quota");
    assert_eq!(host.replicas(), [-1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_keeps_failing_is_tried_ever_less_often() {
    let mut host = Host::new(json!({}), json!({}));
    host.api.refuse("POST", "/statefulsets", 500, "failed calling webhook");
    let mut attempts = Vec::new();
    for _ in 0..60 {
        host.reconcile().await;
        attempts.push(host.writes().iter().filter(|write| write.contains("/statefulsets")).count());
        host.now += Duration::from_secs(1);
    }
    assert!(attempts[0] == 1 && (4..20).contains(&attempts.iter().sum::<usize>()), "{attempts:?}");
}

#[tokio::test(start_paused = true)]
async fn a_feature_that_the_host_refuses_stops_no_other() {
    let mut host = Host::running(json!({}), json!({"argocd": {"namespace": "argocd"}})).await;
    host.api.refuse("POST", "/namespaces/argocd/", 500, "failed calling webhook");
    host.api.refuse("POST", "/networkpolicies", 500, "failed calling webhook");
    host.api.remove(&NETWORK_POLICY.keyed(&host.names.in_workloads("sublet-egress")));
    let destination = json!({"volume": {"claimName": "backups"}, "keySecretName": "key"});
    host.edit(json!({"argocd": {}, "backups": {"schedule": "* * * * *", "destination": destination}}));
    host.step().await;
    host.assert_condition("Ready", "HostRefused", "sublet-egress");
    host.assert_condition("ArgoCDRegistered", "HostRefused", "Secret argocd/");
    assert_eq!(host.api.list(BACKUP).len(), 1);
    assert_eq!(host.cluster().int("status.observedGeneration"), host.cluster().int("metadata.generation"));
}

#[tokio::test(start_paused = true)]
async fn a_status_that_cannot_be_written_is_retried() {
    let host = Host::new(json!({}), json!({}));
    host.api.refuse("PATCH", "/status", 503, "");
    assert!(matches!(host.reconcile().await, Next::Retry));
    assert_eq!(host.replicas(), [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn an_object_of_someone_elses_is_not_adopted_and_nothing_is_made_beside_it() {
    let host = Host::new(json!({}), json!({}));
    host.api.put(&SERVICE.at("team", "dev"), json!({"spec": {"selector": {"app": "theirs"}}}));
    host.reconcile().await;
    host.assert_condition("Stalled", "NameConflict", "Service team/dev");
    assert_eq!(host.get(&SERVICE.at("team", "dev"))["spec"], json!({"selector": {"app": "theirs"}}));
    assert!(host.api.list(SECRET).is_empty() && host.api.list(NAMESPACE).len() == 1);
}

#[tokio::test(start_paused = true)]
async fn a_field_that_cannot_be_read_stalls_the_tenant_with_its_path_and_changes_nothing() {
    for (is_class, fields, path) in [
        (false, json!({"controlPlane": {"replicas": "three"}}), "spec.controlPlane.replicas"),
        (false, json!({"ttlSeconds": 1_u64 << 40}), "spec.ttlSeconds"),
        (true, json!({"maxTenantsPerNamespace": -1}), "spec.maxTenantsPerNamespace"),
    ] {
        let host = Host::running(json!({}), json!({})).await;
        let before = host.set();
        if is_class {
            host.edit_class(fields);
        } else {
            host.edit(fields);
        }
        host.reconcile().await;
        host.assert_condition("Stalled", "InvalidSpec", path);
        assert_eq!((host.set(), host.reason("ControlPlaneReady").as_str()), (before, "Ready"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_whose_class_is_deleted_keeps_running() {
    let host = Host::running(json!({}), json!({})).await;
    host.api.remove(&CLASS.at("", "default"));
    host.reconcile().await;
    assert_eq!((host.condition("Stalled").text("status"), host.replicas()), ("True", [1, 1]));
}

#[tokio::test(start_paused = true)]
async fn a_control_plane_without_a_volume_or_a_pod_tells_the_hosts_reason() {
    let host = Host::new(json!({}), json!({}));
    host.reconcile().await;
    let involved = json!({"uid": host.set().uid()});
    let event = json!({"involvedObject": involved, "type": "Warning", "reason": "FailedCreate", "message": "no quota"});
    host.api.put(&EVENT.at("team", "refusal"), event);
    host.api.put(&STATEFUL_SET.keyed(&host.names.key), json!({"status": {"observedGeneration": 1}}));
    host.reconcile().await;
    host.assert_condition("Ready", "PodRefused", "no quota");
    host.api.put(&PVC.keyed(&host.names.pvc(0)), json!({"status": {"phase": "Pending"}}));
    host.reconcile().await;
    host.assert_condition("Ready", "StorageClassMissing", "no default StorageClass");
}

#[tokio::test(start_paused = true)]
async fn a_deleted_workload_namespace_is_let_go_and_created_again() {
    let mut host = Host::running(json!({}), json!({})).await;
    let (namespace, uid) = (NAMESPACE.keyed(&host.names.cluster_scoped()), host.settings().namespace_uid);
    host.api.put(&namespace, json!({"metadata": {"finalizers": ["kubernetes"]}}));
    host.api.delete(&namespace);
    host.run_until("Ready", "NamespaceTerminating").await;
    assert!(host.api.list(DAEMON_SET).is_empty());
    host.api.remove(&namespace);
    host.run_until("Ready", "Ready").await;
    assert_ne!(host.settings().namespace_uid, uid);
}

#[tokio::test(start_paused = true)]
async fn a_changed_etcd_is_reported_while_no_syncer_runs() {
    let host = Host::running(json!({}), json!({})).await;
    let report =
        Report { pod: "gone".into(), problem: Some(Reason::StoreChanged.because("second")), ..Report::default() };
    host.api.put(&CONFIG_MAP.keyed(&host.names.report()), report.data());
    host.reconcile().await;
    host.assert_condition("StoreIntact", "StoreChanged", "accept-store=second");
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_takes_no_scheduled_backups_is_not_said_to_be_backed_up() {
    let backups = json!({"destination": destination(), "schedule": "0 3 * * *"});
    let mut host = Host::running(json!({"backups": backups}), json!({})).await;
    host.step_until(|host| !host.api.list(JOB).is_empty()).await;
    host.end_job(0, &outcome(&host));
    for (spec, why) in [(json!({"className": "missing"}), "Stalled"), (json!({"paused": true}), "paused")] {
        host.run_until("BackedUp", "Completed").await;
        host.edit(spec);
        host.step().await;
        host.assert_condition("BackedUp", "Waiting", why);
        assert_eq!(host.condition("BackedUp")["status"], "False");
        host.edit(json!({"className": null, "paused": false}));
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_syncer_that_does_not_start_is_reported_with_its_cause_and_the_control_plane_is_left_alone() {
    let mut host = Host::running(json!({}), json!({})).await;
    let before = host.set();
    host.edit_class(json!({"sync": {"resources": {"requests": {"cpu": "1000"}}}}));
    host.reconcile().await;
    let syncer = host.syncer();
    let mut pod = syncer.at("spec.template").clone();
    // One that is merely starting comes first by name, and must not hide the cause.
    host.api.put(&POD.at("sublet-system", "syncer-a"), pod.clone());
    pod.set("status.conditions", json!([{"type": "PodScheduled", "status": "False", "message": "Insufficient cpu"}]));
    host.api.put(&POD.at("sublet-system", "syncer-b"), pod);
    let status = json!({"observedGeneration": syncer.int("metadata.generation"), "replicas": 3, "updatedReplicas": 2});
    host.api.put(&DEPLOYMENT.of(&syncer), json!({"status": status}));
    host.now += Duration::from_mins(1);
    host.reconcile().await;
    for type_ in ["Ready", "SyncerReady"] {
        host.assert_condition(type_, "Unschedulable", "the old one still runs: pod syncer-b: Insufficient cpu");
    }
    assert_eq!(host.set(), before);
}
