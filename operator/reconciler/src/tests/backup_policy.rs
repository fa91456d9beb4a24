//! Backups at a class's destination, and restores of one namespace.

use std::time::Duration;

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::hash;
use sublet_core::resource::{BACKUP, JOB, NAMESPACE, NETWORK_POLICY, POD, PVC, SECRET, STATEFUL_SET, VIRTUAL_CLUSTER};

use super::backups::{destination, outcome};
use super::host::{Host, install};
use crate::records::RESTORE;
use crate::resources::backup_job::TRANSFER;

pub const OWN: &str = "team_dev_20260101T000000Z_a_b.sublet";
const FOREIGN: &str = "bank_prod_20260101T000000Z_a_b.sublet";

pub async fn with_class_destination() -> Host {
    let s3 = json!({"endpoint": "https://admins.test", "bucket": "all", "credentialsSecretName": "admins-login"});
    Host::running(json!({}), json!({"backups": {"destination": {"s3": s3, "keySecretName": "admins-key"}}})).await
}

pub fn task(job: &Value) -> Value {
    let variables = job.each("spec.template.spec.initContainers[].env[]").into_iter();
    let mut variables = variables.chain(job.each("spec.template.spec.containers[].env[]"));
    variables.find(|one| one["name"] == "SUBLET_TASK").map_or(Value::Null, |one| one.text("value").parse().unwrap())
}

/// Also checks that nothing of the class's destination is in the VirtualCluster's namespace.
pub async fn until_job(host: &mut Host, step: &str) -> Value {
    let find = |host: &Host| {
        let jobs = host.api.list(JOB);
        let objects = [jobs.clone(), host.api.list(BACKUP), host.api.list(SECRET)].concat();
        assert!(objects.iter().all(|one| one.namespace() != "team" || !one.to_string().contains("admins")));
        jobs.into_iter().find(|job| task(job)["step"] == step || task(job)["step"].has(step))
    };
    host.step_until(|host| find(host).is_some()).await;
    find(host).unwrap()
}

pub fn put_pod(host: &Host, job: &Value, namespace: &str, status: Value) {
    let mut pod = job.at("spec.template").clone();
    pod.set("metadata.ownerReferences", json!([{"uid": job.uid(), "controller": true}]));
    pod.set_label("batch.kubernetes.io/job-name", job.name());
    pod.set("status", status);
    host.api.put(&POD.at(namespace, job.name()), pod);
}

pub fn success(message: &str) -> Value {
    let transfer = json!({"name": TRANSFER, "state": {"terminated": {"exitCode": 0, "message": message}}});
    json!({"phase": "Succeeded", "containerStatuses": [transfer]})
}

pub async fn pass(host: &mut Host, step: &str) -> Value {
    let job = until_job(host, step).await;
    put_pod(host, &job, job.namespace(), success(&outcome(host)));
    job
}

#[tokio::test(start_paused = true)]
async fn a_classs_backup_runs_in_the_operators_namespace_with_nothing_from_the_tenants() {
    let mut host = with_class_destination().await;
    let templates = host.templates();
    host.edit_class(json!({"backups": {"schedule": "@daily", "keep": 3}}));
    let job = until_job(&mut host, "Save").await;
    assert_eq!((job.namespace(), task(&job).text("folder")), ("sublet-system", "team/dev"));
    assert_eq!(task(&job)["retention"], json!({"keep": 3, "since": "20270113T000000Z"}));
    assert_eq!(host.templates(), templates);

    // A pod in the tenant's namespace cannot answer for it.
    put_pod(&host, &job, "team", success(&outcome(&host)));
    host.step().await;
    assert_eq!(host.reason("BackedUp"), "Waiting");
    pass(&mut host, "Save").await;
    host.run_until("BackedUp", "Completed").await;
    assert!(host.api.list(JOB).is_empty() && host.api.get(&SECRET.of(&job)).is_none());

    // While it is Stalled, nobody undoes an edit of its StatefulSet.
    host.edit(json!({"backups": {"destination": destination(), "schedule": "@yearly"}}));
    host.edit_class(json!({"backups": {"required": true}}));
    host.run_until("Stalled", "NotAllowed").await;
    host.assert_condition("Stalled", "NotAllowed", "its own destination, schedule");
    let planted = json!({"spec": {"template": {"spec": {"priorityClassName": "planted"}}}});
    host.api.put(&STATEFUL_SET.keyed(&host.names.key), planted);
    host.api.remove(&POD.keyed(&host.names.pod(0)));
    host.now += Duration::from_hours(24);
    let required = until_job(&mut host, "Save").await;
    assert!(required.namespace() == "sublet-system" && !required.to_string().contains("planted"), "{required}");
    assert!(host.api.get(&SECRET.of(&required)).is_some());
    pass(&mut host, "Save").await;
    host.step_until(|host| host.api.list(JOB).is_empty()).await;
    host.api.put(&BACKUP.at("team", "own"), json!({"spec": {"clusterName": "dev", "destination": destination()}}));
    let own = until_job(&mut host, "Save").await;
    assert!(own.namespace() == "team" && own.to_string().contains("planted") && !task(&own).has("folder"));
}

#[tokio::test(start_paused = true)]
async fn another_tenants_file_is_opened_only_with_a_grant_whoever_names_it() {
    let mut host = with_class_destination().await;
    let grants = json!([{"from": "bank/prod", "to": "team/other"}, {"from": "bank/test", "to": "team/*"}]);
    host.edit_class(json!({"backups": {"clones": grants}}));
    // The record comes back from etcd's PVC, which the tenant's admin can annotate.
    let forged = |file: &str| json!({"saved": {"file": {"file": file}}}).to_string();
    let cases = [
        (json!({"file": FOREIGN}), "", "does not let team/dev"),
        (json!({"file": "renamed.sublet"}), "", "is not the name of a file"),
        (json!({"undo": true}), FOREIGN, "does not let team/dev"),
        (json!({"undo": true}), "team_dev_/../../bank/prod/file", "is not the name of a file"),
    ];
    for (request, saved, words) in cases {
        let record = json!({"metadata": {"annotations": {RESTORE: forged(saved)}}});
        host.api.put(&NAMESPACE.keyed(&host.names.cluster_scoped()), record);
        host.edit(json!({"backups": {"restore": request}}));
        host.run_until("Restored", "BackupRefused").await;
        host.assert_condition("Restored", "BackupRefused", words);
        assert!(host.api.list(JOB).is_empty());
        host.edit(json!({"backups": {"restore": null}}));
        host.run_until("Restored", "").await;
    }
    host.edit(json!({"backups": {"restoreNamespace": {"file": FOREIGN, "name": "shop"}}}));
    host.run_until("NamespaceRestored", "BackupRefused").await;

    host.edit_class(json!({"backups": {"clones": [{"from": "bank/prod", "to": "team/*"}]}}));
    host.edit(json!({"backups": {"restore": {"file": FOREIGN}}}));
    assert_eq!(task(&until_job(&mut host, "Verify").await).text("folder"), "bank/prod");
}

#[tokio::test(start_paused = true)]
async fn a_restore_from_the_class_relays_between_a_job_with_the_key_and_one_with_etcds_pv() {
    let mut host = with_class_destination().await;
    host.edit(json!({"backups": {"restore": {"file": OWN}}}));
    assert!(!pass(&mut host, "Verify").await.to_string().contains("etcdutl"));
    assert!(pass(&mut host, "Nothing").await.to_string().contains("etcdutl"));
    for (near, far) in [("Offer", "SaveOffered"), ("Receive", "Send")] {
        let beside = until_job(&mut host, near).await;
        assert!(beside.to_string().contains("data-dev-0") && host.api.get(&NETWORK_POLICY.of(&beside)).is_some());
        put_pod(&host, &beside, "team", json!({"phase": "Running", "podIP": "10.244.7.7"}));
        host.restart_operator(install());
        let with_key = pass(&mut host, far).await;
        assert!(with_key.namespace() == "sublet-system" && with_key.to_string().contains("10.244.7.7"));
        host.step().await;
        assert_eq!(host.api.list(JOB).len(), 2, "one of the two Jobs ended the stage");
        pass(&mut host, near).await;
    }
    pass(&mut host, "Swap").await;
    host.run_until("Restored", "Restored").await;
    assert!(host.api.list(JOB).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_namespace_is_checked_and_then_restored_once_while_the_tenant_runs() {
    let mut host = with_class_destination().await;
    host.edit(json!({"backups": {"restoreNamespace": {"file": OWN, "name": "shop", "as": "old"}}}));
    assert!(!task(&pass(&mut host, "Namespace").await).has("step.Namespace.checksum"));
    host.run_until("NamespaceRestored", "Restoring").await;
    host.restart_operator(install());
    let job = until_job(&mut host, "Namespace").await;
    assert_eq!((task(&job).text("step.Namespace.checksum"), job.int("spec.backoffLimit")), ("abc", Some(0)));
    put_pod(&host, &job, job.namespace(), success(r#"{"missing": 1, "warning": "Missing: Widget a."}"#));
    host.run_until("NamespaceRestored", "PartlyRestored").await;
    host.restart_operator(install());
    host.step().await;
    host.assert_condition("NamespaceRestored", "PartlyRestored", "Widget a");
    assert!(host.api.list(JOB).is_empty() && host.replicas() == [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_namespaces_volumes_are_not_restored_over_those_that_the_host_has_kept() {
    let mut host = with_class_destination().await;
    host.put_copy(PVC, "data");
    for (name, next) in [("default", "keeps PVCs"), ("other", "fillns")] {
        host.edit(json!({"backups": {"restoreNamespace": {"file": OWN, "name": "shop", "as": name}}}));
        let job = until_job(&mut host, "Namespace").await;
        put_pod(&host, &job, job.namespace(), success(r#"{"checksum": "abc", "volumes": 1}"#));
        host.step_until(|host| host.condition("NamespaceRestored").text("message").contains(next)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_backup_expires_nothing_while_a_restore_reads_its_file() {
    let mut host = with_class_destination().await;
    host.edit(json!({"backups": {"restore": {"file": OWN}}}));
    host.run_until("Restored", "Verifying").await;
    host.edit_class(json!({"backups": {"schedule": "@daily", "keep": 1}}));
    assert!(!task(&until_job(&mut host, "Save").await).has("retention"));
}

#[tokio::test(start_paused = true)]
async fn folders_expire_only_if_the_class_says_so_and_never_that_of_a_tenant_or_of_a_clones_source() {
    let mut host = with_class_destination().await;
    host.api.put(&VIRTUAL_CLUSTER.at("shop", "paused"), json!({"spec": {"className": "other", "paused": true}}));
    let back_up = async |host: &mut Host, name: &str, spec: Value| {
        host.api.put(&BACKUP.at("team", name), json!({"spec": spec}));
        let job = pass(host, "Save").await;
        host.step_until(|host| host.api.list(JOB).is_empty()).await;
        task(&job)["deleted"].clone()
    };
    assert_eq!(back_up(&mut host, "a", json!({"clusterName": "dev"})).await, Value::Null);
    host.edit_class(json!({"backups": {"keepDeletedDays": 30, "clones": [{"from": "bank/gone", "to": "team/*"}]}}));
    let mut spared = ["bank/gone", "shop/paused", "team/dev"].map(|tenant| hash(&[tenant]));
    spared.sort();
    let rule = json!({"class": "default", "days": 30, "spared": spared});
    assert_eq!(back_up(&mut host, "b", json!({"clusterName": "dev"})).await, rule);
    assert_eq!(back_up(&mut host, "c", json!({"clusterName": "dev", "destination": destination()})).await, Value::Null);
}

#[tokio::test(start_paused = true)]
async fn an_unknown_time_zone_under_a_classs_schedule_is_the_tenants_mistake() {
    let mut host = with_class_destination().await;
    host.edit_class(json!({"backups": {"schedule": "@daily"}}));
    host.edit(json!({"backups": {"timeZone": "Mars/Olympus"}}));
    host.run_until("Stalled", "InvalidSpec").await;
    let stalled = host.condition("Stalled");
    assert!(stalled.text("message").starts_with("spec.backups: "), "{stalled}");
}
