//! Volumes that are saved and filled, with a stand-in for each Job's pod.

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::kinds::snapshot::SNAPSHOT;
use sublet_core::names::{self, HostName};
use sublet_core::resource::{Address, BACKUP, CONFIG_MAP, JOB, Key, POD, PV, PVC, SECRET, STORAGE_CLASS};
use sublet_core::volumes::POLICY;
use sublet_runtime::admission::Verdict;

use super::backup_policy::{OWN, pass, put_pod, success, task, until_job, with_class_destination};
use super::host::Host;
use crate::resources::restic::RUN;
use crate::webhooks;

const RESTORED: &str = "NamespaceRestored";

async fn with_storage() -> Host {
    let host = with_class_destination().await;
    host.api.set_time(&host.now.to_string());
    host.api.put(&STORAGE_CLASS.at("", "fast"), json!({"provisioner": "csi.test"}));
    host
}

fn volume() -> Value {
    json!({"namespace": "shop", "name": "data", "uid": "old", "storageClass": "fast", "capacity": "1Gi"})
}

/// Starts the Job that serves the repository. The fake API gives a pod itself as its log, so the pod has the greeting.
async fn serve(host: &mut Host) -> Value {
    let job = until_job(host, "Serve").await;
    let status = json!({"phase": "Running", "podIP": "10.244.7.7", "podIPs": [{"ip": "10.244.7.7"}]});
    put_pod(host, &job, job.namespace(), status);
    host.api.put(&POD.of(&job), json!({"is_new": false, "volumes": [volume()], "sealed_password": ""}));
    let shared = SECRET.at(host.names.id.as_str(), job.label(RUN).unwrap());
    host.api.put(&shared, job.pick(&["metadata.labels", "metadata.annotations"]));
    job
}

fn new_pvc(host: &Host) -> Option<Value> {
    host.api.list(PVC).into_iter().find(|pvc| pvc.label(RUN).is_some())
}

async fn until_new_pvc(host: &mut Host) -> Value {
    host.step_until(|host| new_pvc(host).is_some()).await;
    new_pvc(host).unwrap()
}

fn bind(host: &Host, pvc: &Value, pv: &str) -> Address {
    let claim = json!({"namespace": pvc.namespace(), "name": pvc.name(), "uid": pvc.uid()});
    host.api.put(&PV.at("", pv), json!({"spec": {"claimRef": claim, "persistentVolumeReclaimPolicy": "Retain"}}));
    host.api.put(&PVC.of(pvc), json!({"spec": {"volumeName": pv}}));
    PV.at("", pv)
}

async fn ask_for_namespace(host: &mut Host) {
    host.edit(json!({"backups": {"restoreNamespace": {"file": OWN, "name": "shop"}}}));
    let job = until_job(host, "Namespace").await;
    put_pod(host, &job, job.namespace(), success(r#"{"checksum": "abc", "volumes": 1}"#));
}

/// Returns the copy that waits for the namespace's PVC, and the Job that creates the objects.
async fn fill_namespace(host: &mut Host) -> (Address, Value) {
    serve(host).await;
    let pvc = until_new_pvc(host).await;
    bind(host, &pvc, "filled");
    let restic = |host: &Host| host.api.list(JOB).into_iter().find(|job| job.namespace() == pvc.namespace());
    host.step_until(|host| restic(host).is_some()).await;
    put_pod(host, &restic(host).unwrap(), pvc.namespace(), json!({"phase": "Succeeded"}));
    let job = until_job(host, "Namespace").await;
    host.api.collect_garbage();
    let copy = PVC.at(pvc.namespace(), HostName::of(&Key::new("shop", "data")).as_str());
    assert_eq!(host.get(&copy).annotation(names::UID), Some(names::UNADOPTED));
    (copy, job)
}

/// Up to the first Job that needs the tenant to be stopped.
async fn begin_to_restore_the_tenant(host: &mut Host, in_the_way: &Value) {
    host.edit(json!({"backups": {"restore": {"file": OWN}}}));
    pass(host, "Verify").await;
    host.step().await;
    assert!(host.api.get(&JOB.of(in_the_way)).is_some());
    pass(host, "Nothing").await;
    host.step_until(|host| host.api.get(&JOB.of(in_the_way)).is_none()).await;
    host.api.collect_garbage();
    until_job(host, "Offer").await;
}

#[tokio::test(start_paused = true)]
async fn a_restore_of_the_tenant_goes_before_the_filling_of_a_namespaces_volumes() {
    let mut host = with_storage().await;
    ask_for_namespace(&mut host).await;
    let server = serve(&mut host).await;
    let pvc = until_new_pvc(&mut host).await;
    begin_to_restore_the_tenant(&mut host, &server).await;
    assert_eq!(host.reason(RESTORED), "Verifying");

    host.edit(json!({"backups": {"restore": null}}));
    let (copy, _) = fill_namespace(&mut host).await;
    assert_eq!(host.get(&PV.at("", "filled")).text("spec.claimRef.name"), copy.key.name);
    assert!(host.api.get(&PVC.of(&pvc)).is_none());
}

#[tokio::test(start_paused = true)]
async fn a_restore_of_the_tenant_fails_that_of_a_namespace_whose_objects_are_being_created() {
    let mut host = with_storage().await;
    ask_for_namespace(&mut host).await;
    let (copy, job) = fill_namespace(&mut host).await;
    put_pod(&host, &job, job.namespace(), json!({"phase": "Running"}));
    begin_to_restore_the_tenant(&mut host, &job).await;
    host.assert_condition(RESTORED, "Failed", "the whole tenant");
    assert_eq!(host.get(&copy).annotation(names::UID), Some(names::ABANDONED));
}

#[tokio::test(start_paused = true)]
async fn a_failed_restore_of_a_namespace_gives_up_its_volumes_and_can_be_repeated() {
    let mut host = with_storage().await;
    let in_use = host.put_copy(PVC, "data");
    ask_for_namespace(&mut host).await;
    let (copy, job) = fill_namespace(&mut host).await;
    host.api.put(&JOB.of(&job), json!({"status": {"conditions": [{"type": "Failed", "status": "True"}]}}));
    host.run_until(RESTORED, "Failed").await;
    assert_eq!(host.get(&copy).annotation(names::UID), Some(names::ABANDONED));
    assert_eq!(host.get(&in_use).annotation(names::UID), None);

    host.edit(json!({"backups": {"restoreNamespace": null}}));
    host.run_until(RESTORED, "").await;
    ask_for_namespace(&mut host).await;
    host.step().await;
    host.assert_condition(RESTORED, "Verifying", "still deleting");
    host.api.remove(&copy);
    let (_, job) = fill_namespace(&mut host).await;
    put_pod(&host, &job, job.namespace(), success("{}"));
    host.run_until(RESTORED, "Restored").await;
}

#[tokio::test(start_paused = true)]
async fn a_withdrawn_restore_of_a_namespace_gives_up_its_volumes_once_its_pod_has_ended() {
    let mut host = with_storage().await;
    ask_for_namespace(&mut host).await;
    let (copy, job) = fill_namespace(&mut host).await;
    put_pod(&host, &job, job.namespace(), json!({"phase": "Running"}));
    host.edit(json!({"backups": {"restoreNamespace": null}}));
    host.step_until(|host| host.api.list(JOB).is_empty()).await;
    host.step().await;
    assert_eq!(host.get(&copy).annotation(names::UID), Some(names::UNADOPTED));
    host.api.collect_garbage();
    host.step_until(|host| host.get(&copy).annotation(names::UID) == Some(names::ABANDONED)).await;
}

/// A backup that has listed the tenant's PVCs, and found one.
fn begin_backup(host: &Host, phase: &str) {
    host.api.put(&BACKUP.at("team", "a"), json!({"spec": {"clusterName": "dev"}}));
    let status = json!({"namespace": "shop", "name": "data", "phase": phase, "volumeSnapshotClassName": "csi"});
    let entries = json!([{"volume": volume(), "status": status}]);
    let record = json!({"backup": host.get(&BACKUP.at("team", "a")).uid(), "entries": entries});
    let metadata = json!({"labels": {names::COMPONENT: "volumes"}, "annotations": {names::CLUSTER: "team/dev"}});
    let address = CONFIG_MAP.at("sublet-system", &format!("{}-volumes", host.names.id));
    host.api.put(&address, json!({"metadata": metadata, "data": {"record": record.to_string()}}));
}

async fn until_clone(host: &mut Host) -> Value {
    begin_backup(host, "Pending");
    serve(host).await;
    host.step_until(|host| !host.api.list(SNAPSHOT).is_empty()).await;
    host.api.put(&SNAPSHOT.of(&host.api.list(SNAPSHOT)[0]), json!({"status": {"readyToUse": true}}));
    until_new_pvc(host).await
}

#[tokio::test(start_paused = true)]
async fn a_backups_file_names_the_pvcs_that_it_left_out() {
    let mut host = with_storage().await;
    begin_backup(&host, "LeftOut");
    assert_eq!(task(&until_job(&mut host, "Save").await).at("step.Save.origin.left_out"), &json!(["shop/data"]));
}

#[tokio::test(start_paused = true)]
async fn the_pv_that_was_provisioned_for_a_clone_goes_with_it_and_no_other_does() {
    for (is_provisioned, policy) in [(true, "Delete"), (false, "Retain")] {
        let mut host = with_storage().await;
        let clone = until_clone(&mut host).await;
        let pv = bind(&host, &clone, &format!("pvc-{}", if is_provisioned { clone.uid() } else { "of-the-admin" }));
        host.step().await;
        assert_eq!(host.get(&pv).text(POLICY), policy);
    }
}

#[tokio::test(start_paused = true)]
async fn neither_a_clone_nor_a_volume_to_fill_gets_a_pv_that_is_on_offer() {
    for purpose in ["clone", "namespace", "tenant"] {
        let mut host = with_storage().await;
        host.edit_class(json!({"workloads": {"hostVolumes": {"selector": {}}}}));
        let new = if purpose == "clone" {
            until_clone(&mut host).await
        } else {
            if purpose == "namespace" {
                ask_for_namespace(&mut host).await;
            } else {
                host.edit(json!({"backups": {"restore": {"file": OWN}}}));
                let origin = json!({"cluster": "", "store": "", "version": host.cluster().at("status.version")});
                for step in ["Verify", "Nothing"] {
                    let job = until_job(&mut host, step).await;
                    let outcome = json!({"origin": origin, "checksum": "abc", "volumes": 1}).to_string();
                    put_pod(&host, &job, job.namespace(), success(&outcome));
                }
            }
            serve(&mut host).await;
            until_new_pvc(&mut host).await
        };
        let may_bind = |pvc: &str| {
            let object = json!({"spec": {"claimRef": {"namespace": new.namespace(), "name": pvc}}});
            let request = json!({"oldObject": {"metadata": {"name": "static"}}, "object": object});
            matches!(webhooks::volumes::judge(host.controller.store(), &request), Verdict::Allow)
        };
        assert!(may_bind(HostName::of(&Key::new("shop", "copy")).as_str()), "{purpose}");
        assert!(!may_bind(new.name()), "{purpose}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_volume_is_filled_in_a_storage_class_that_provisions_none() {
    let mut host = with_storage().await;
    host.api.put(&STORAGE_CLASS.at("", "fast"), json!({"provisioner": "kubernetes.io/no-provisioner"}));
    ask_for_namespace(&mut host).await;
    serve(&mut host).await;
    host.run_until(RESTORED, "BackupRefused").await;
    host.assert_condition(RESTORED, "BackupRefused", "fast provisions no volumes");
    assert!(new_pvc(&host).is_none());
}
