//! `Retain`, when the workload namespace or one of etcd's members goes first.

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{Address, JOB, NAMESPACE, PVC};

use super::backups::destination;
use super::deletion::delete;
use super::etcd::replicated;
use super::etcd_volumes::{bind, bound, pv, pvc};
use super::host::{Host, install};
use crate::names::{DISCARD_DATA, FINALIZER};

const RETAINED: &str = "sublet.dev/retained";

fn workloads(host: &Host) -> Address {
    NAMESPACE.keyed(&host.names.cluster_scoped())
}

fn start_deleting(host: &Host, namespace: &Address) {
    host.api.put(namespace, json!({"metadata": {"finalizers": ["kubernetes"]}}));
    host.api.delete(namespace);
}

/// Leaves each PVC only Sublet's finalizer.
fn unprotect(host: &Host) {
    for claim in host.api.list(PVC) {
        host.api.put(&PVC.of(&claim), json!({"metadata": {"finalizers": [FINALIZER]}}));
    }
}

fn is_retained(host: &Host, ordinal: usize) -> bool {
    let pv = pv(host, ordinal);
    let is_labelled = pv.label(RETAINED).is_some();
    assert_eq!(pv.text("spec.persistentVolumeReclaimPolicy"), if is_labelled { "Retain" } else { "Delete" });
    is_labelled
}

fn retained(host: &Host) -> [bool; 3] {
    [0, 1, 2].map(|ordinal| is_retained(host, ordinal))
}

async fn three_retained() -> Host {
    let mut host = replicated().await;
    host.edit(json!({"deletionPolicy": "Retain"}));
    bind(&mut host).await;
    unprotect(&host);
    assert_eq!(retained(&host), [true; 3]);
    host
}

#[tokio::test(start_paused = true)]
async fn a_tenant_is_retained_and_adopted_whenever_its_workload_namespace_goes() {
    for when in ["before", "meanwhile", "after"] {
        let mut host = bound(json!({"version": "1.33.4"})).await;
        let keys = host.keys(&host.names.cas());
        unprotect(&host);
        host.edit(json!({"deletionPolicy": "Retain"}));
        match when {
            "before" => host.api.remove(&workloads(&host)),
            "meanwhile" => start_deleting(&host, &workloads(&host)),
            _ => {}
        }
        delete(&mut host).await;
        assert!(is_retained(&host, 0) && host.keys(&host.names.cas()) == keys, "{when}");

        host.api.remove(&workloads(&host));
        host.edit(json!({"deletionPolicy": "Retain"}));
        host.step_until(|host| !host.set().is_null()).await;
        assert_eq!(host.get(&pvc(&host, 0)).text("spec.volumeName"), "pv-0", "{when}");
        assert_eq!(host.cluster().text("status.version"), "1.33.4", "{when}");
        assert_eq!(host.get(&workloads(&host)).label(RETAINED), Some("true"), "{when}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pv_gets_its_own_policy_back_without_a_workload_namespace() {
    let mut host = bound(json!({"deletionPolicy": "Retain"})).await;
    unprotect(&host);
    host.api.remove(&workloads(&host));
    host.edit(json!({"deletionPolicy": "Delete"}));
    delete(&mut host).await;
    assert!(!is_retained(&host, 0) && host.keys(&host.names.cas()).0.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_restore_is_not_repeated_when_its_record_never_reached_the_next_workload_namespace() {
    let mut host =
        Host::running(json!({"deletionPolicy": "Retain", "backups": {"destination": destination()}}), json!({})).await;
    let record = json!({"done": "f.sublet"}).to_string();
    host.api.put(&workloads(&host), json!({"metadata": {"annotations": {"sublet.dev/restore": record}}}));
    host.edit(json!({"backups": {"restore": {"file": "f.sublet"}}}));
    host.run_until("Restored", "Restored").await;
    let spec: Value = host.cluster()["spec"].clone();

    host.api.remove(&workloads(&host));
    host.api.refuse("PATCH", &format!("/namespaces/{}$", host.names.id), 503, "down");
    host.step().await;
    assert!(host.api.get(&workloads(&host)).is_some_and(|next| next.annotation("sublet.dev/restore").is_none()));
    host.restart_operator(install());
    host.api.allow_all();
    delete(&mut host).await;
    host.edit(spec);
    host.run_until("Ready", "Ready").await;
    assert!(host.reason("Restored") == "Restored" && host.api.list(JOB).is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_pvs_of_members_that_were_removed_are_neither_retained_nor_adopted() {
    let mut host = three_retained().await;
    host.edit(json!({"controlPlane": {"replicas": 1}}));
    host.step_until(|host| host.api.list(PVC).len() == 1).await;
    assert_eq!(retained(&host), [true, false, false]);
    delete(&mut host).await;
    host.edit(json!({"deletionPolicy": "Retain"}));
    host.step_until(|host| !host.set().is_null()).await;
    assert_eq!(host.api.list(PVC).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_replaced_members_pv_is_let_go_but_not_one_whose_pvc_goes_with_its_namespace() {
    for namespace_goes in [false, true] {
        let host = three_retained().await;
        if namespace_goes {
            start_deleting(&host, &NAMESPACE.at("", "team"));
        }
        host.api.delete(&pvc(&host, 1));
        host.reconcile().await;
        assert_eq!(retained(&host), [true, namespace_goes, true]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_deletion_that_overtakes_the_discarding_of_a_member_retains_the_others_and_always_the_first() {
    let mut host = three_retained().await;
    for ordinal in [0, 2] {
        host.api.put(&pvc(&host, ordinal), json!({"metadata": {"annotations": {DISCARD_DATA: "true"}}}));
    }
    delete(&mut host).await;
    assert_eq!(retained(&host), [true, true, false]);
}
