use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{Address, EVENT, NAMESPACE, PV, PVC};

use super::deletion::delete;
use super::etcd::replicated;
use super::host::Host;
use crate::names::FINALIZER;

const IN_USE: &str = "kubernetes.io/pvc-protection";

pub fn pvc(host: &Host, ordinal: usize) -> Address {
    PVC.keyed(&host.names.pvc(ordinal))
}

pub fn pv(host: &Host, ordinal: usize) -> Value {
    host.get(&PV.at("", &format!("pv-{ordinal}")))
}

/// Gives each PVC a PV of 2Gi, and reconciles.
pub async fn bind(host: &mut Host) {
    for ordinal in 0..host.api.list(PVC).len() {
        let (claim, name) = (host.get(&pvc(host, ordinal)), format!("pv-{ordinal}"));
        let reference = json!({"namespace": "team", "name": claim.name(), "uid": claim.uid()});
        let spec =
            json!({"claimRef": reference, "capacity": {"storage": "2Gi"}, "persistentVolumeReclaimPolicy": "Delete"});
        host.api.put(&PV.at("", &name), json!({"spec": spec}));
        let bound =
            json!({"metadata": {"finalizers": [IN_USE]}, "spec": {"volumeName": name}, "status": {"phase": "Bound"}});
        host.api.put(&PVC.of(&claim), bound);
    }
    host.step().await;
}

pub async fn bound(spec: Value) -> Host {
    let mut host = Host::running(spec, json!({})).await;
    bind(&mut host).await;
    host
}

fn is_rescued(host: &Host, ordinal: usize) -> bool {
    pv(host, ordinal).has("spec.claimRef.name") && !pv(host, ordinal).has("spec.claimRef.uid")
}

fn is_held(host: &Host, ordinal: usize) -> bool {
    host.get(&pvc(host, ordinal)).texts("metadata.finalizers").any(|finalizer| finalizer == FINALIZER)
}

#[tokio::test(start_paused = true)]
async fn a_deleted_pvc_is_reported_at_once_and_the_next_one_gets_its_pv() {
    let mut host = bound(json!({})).await;
    assert!(is_held(&host, 0) && host.condition("DataSafe")["status"] == "True");
    host.api.delete(&pvc(&host, 0));
    host.reconcile().await;
    host.assert_condition("DataSafe", "VolumeDeleted", "pv-0");
    assert!(is_rescued(&host, 0) && !is_held(&host, 0) && host.pod(0).is_null());
    assert_eq!(host.api.list(EVENT).iter().filter(|event| event["reason"] == "VolumeDeleted").count(), 1);

    host.api.remove(&pvc(&host, 0));
    host.run_until("DataSafe", "Ready").await;
    let next = host.get(&pvc(&host, 0));
    assert_eq!([next.text("spec.volumeName"), next.text("spec.resources.requests.storage")], ["pv-0", "2Gi"]);
}

#[tokio::test(start_paused = true)]
async fn the_pvc_is_held_while_its_pv_cannot_be_kept_or_the_tenant_is_paused() {
    for is_paused in [false, true] {
        let host = bound(json!({})).await;
        host.edit(json!({"paused": is_paused}));
        if !is_paused {
            host.api.refuse("PATCH", "/persistentvolumes/", 403, "a policy protects it");
        }
        host.api.delete(&pvc(&host, 0));
        host.reconcile().await;
        assert!(is_held(&host, 0) && !host.pod(0).is_null() && host.reason("DataSafe") == "VolumeDeleted");
    }
}

#[tokio::test(start_paused = true)]
async fn the_data_goes_when_it_is_given_up_or_the_namespace_is_deleted() {
    let discard = json!({"metadata": {"annotations": {"sublet.dev/discard-data": "true"}}});
    let terminating = json!({"metadata": {"deletionTimestamp": "2027-01-01T00:00:00Z", "finalizers": ["test/held"]}});
    for (address, change) in [(PVC.at("team", "data-dev-0"), discard), (NAMESPACE.at("", "team"), terminating)] {
        let host = bound(json!({})).await;
        host.api.put(&address, change);
        host.api.delete(&pvc(&host, 0));
        host.reconcile().await;
        assert!(!is_rescued(&host, 0) && !is_held(&host, 0), "{address}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_of_three_members_is_replaced_but_all_three_keep_their_data_and_restart_in_turn() {
    for (deleted, rescued) in [(1, [false; 3]), (3, [true; 3])] {
        let mut host = replicated().await;
        bind(&mut host).await;
        (0..deleted).for_each(|ordinal| host.api.delete(&pvc(&host, ordinal)));
        host.reconcile().await;
        assert_eq!([0, 1, 2].map(|ordinal| is_rescued(&host, ordinal)), rescued);
        assert_eq!([0, 1, 2].map(|ordinal| host.pod(ordinal).is_null()), [true, false, false]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_is_deleted_meanwhile_leaves_no_pv_waiting() {
    let mut host = bound(json!({})).await;
    host.api.delete(&pvc(&host, 0));
    host.reconcile().await;
    host.api.remove(&pvc(&host, 0));
    assert!(is_rescued(&host, 0));
    delete(&mut host).await;
    assert!(!is_rescued(&host, 0));
}

#[tokio::test(start_paused = true)]
async fn a_tenant_whose_finalizer_was_removed_leaves_none_on_its_pvc() {
    let host = bound(json!({})).await;
    host.api.remove(&host.address());
    host.reconcile().await;
    assert!(!is_held(&host, 0));
}

#[tokio::test(start_paused = true)]
async fn a_retained_pv_is_bound_at_its_own_size_and_then_grows_and_never_shrinks() {
    let spec = |size: &str| json!({"deletionPolicy": "Retain", "controlPlane": {"storage": {"size": size}}});
    let mut host = bound(spec("2Gi")).await;
    let size = |host: &Host| host.get(&pvc(host, 0)).text("spec.resources.requests.storage").to_owned();
    host.api.put(&pvc(&host, 0), json!({"metadata": {"finalizers": null}}));
    delete(&mut host).await;
    host.edit(spec("5Gi"));
    host.step().await;
    assert_eq!(size(&host), "2Gi");
    bind(&mut host).await;
    assert_eq!(size(&host), "5Gi");
    host.edit(spec("2Gi"));
    host.step().await;
    assert_eq!(size(&host), "5Gi");
}
