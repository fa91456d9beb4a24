use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{BACKUP, CLASS, DEPLOYMENT, EVENT, JOB, NAMESPACE, PV, PVC, SECRET, STATEFUL_SET};

use super::backups::destination;
use super::host::Host;

/// Deletes the VirtualCluster, and plays the host's namespace controller until it has gone.
pub async fn delete(host: &mut Host) {
    host.api.delete(&host.address());
    for _ in 0..10 {
        host.step().await;
        if host.api.get(&NAMESPACE.keyed(&host.names.cluster_scoped())).is_none() {
            let contents = crate::kinds::WATCHED
                .iter()
                .flat_map(|resource| host.api.list(*resource).into_iter().map(|object| resource.of(&object)));
            contents
                .filter(|address| address.key.namespace == host.names.id.as_str())
                .for_each(|address| host.api.delete(&address));
        }
    }
    assert_eq!(host.cluster(), Value::Null);
}

fn is_kept(host: &Host) -> bool {
    let kept = [SECRET.keyed(&host.names.cas()), NAMESPACE.keyed(&host.names.cluster_scoped())];
    let [keys, namespace] = kept.map(|address| host.api.get(&address).is_some());
    assert_eq!(keys, namespace);
    keys
}

#[tokio::test(start_paused = true)]
async fn the_syncer_goes_first_and_the_finalizer_last() {
    let mut host = Host::running(json!({}), json!({})).await;
    host.api.delete(&host.address());
    host.reconcile().await;
    assert_eq!((host.replicas(), host.reason("Ready").as_str(), is_kept(&host)), ([-1, -1], "Terminating", true));
    delete(&mut host).await;
    assert_eq!(host.controller.store().owned_by(&host.names), []);
}

#[tokio::test(start_paused = true)]
async fn a_deletion_that_the_host_refuses_says_so_and_keeps_the_finalizer() {
    let mut host = Host::running(json!({}), json!({})).await;
    host.api.refuse("DELETE", "/secrets/dev-pki", 403, "a policy protects it");
    host.api.delete(&host.address());
    host.run_until("Ready", "HostRefused").await;
    host.assert_condition("Ready", "HostRefused", "dev-pki");
    host.api.allow_all();
    delete(&mut host).await;
}

#[tokio::test(start_paused = true)]
async fn a_tenant_whose_finalizer_was_removed_is_stopped_and_keeps_its_data() {
    let mut host = Host::running(json!({}), json!({})).await;
    host.api.remove(&host.address());
    host.step().await;
    host.step().await;
    assert!(host.api.list(DEPLOYMENT).is_empty() && is_kept(&host));
}

#[tokio::test(start_paused = true)]
async fn the_spec_decides_on_retention_then_the_class_even_once_that_is_gone() {
    let (delete_it, retain) = (Some("Delete"), Some("Retain"));
    for (spec, class, class_goes, is_retained) in [
        (retain, delete_it, false, true),
        (delete_it, retain, false, false),
        (None, retain, false, true),
        (None, retain, true, true),
        (None, None, true, false),
    ] {
        let mut host = Host::running(json!({"deletionPolicy": spec}), json!({"deletionPolicy": class})).await;
        if class_goes {
            host.api.remove(&CLASS.at("", "default"));
        }
        delete(&mut host).await;
        assert_eq!(is_kept(&host), is_retained, "{spec:?} {class:?} {class_goes}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_retained_pv_is_bound_again_and_gets_its_own_policy_back() {
    let mut host = Host::running(json!({"deletionPolicy": "Retain"}), json!({})).await;
    let (pvc, pv) = (PVC.keyed(&host.names.pvc(0)), PV.at("", "new"));
    let policy = |host: &Host| host.get(&pv).text("spec.persistentVolumeReclaimPolicy").to_owned();
    for (name, year) in [("old", 2025), ("new", 2026)] {
        let claim = json!({"namespace": "team", "name": "data-dev-0", "uid": host.get(&pvc).uid()});
        let spec =
            json!({"claimRef": claim, "persistentVolumeReclaimPolicy": "Delete", "capacity": {"storage": "1Gi"}});
        let metadata = json!({"creationTimestamp": format!("{year}-01-01T00:00:00Z")});
        host.api.put(&PV.at("", name), json!({"metadata": metadata, "spec": spec}));
        host.api.put(&pvc, json!({"spec": {"volumeName": name}}));
        host.step().await;
    }
    delete(&mut host).await;
    assert_eq!((policy(&host).as_str(), host.api.get(&pvc)), ("Retain", None));

    host.edit(json!({"deletionPolicy": "Retain"}));
    host.step().await;
    assert_eq!(host.get(&pvc).text("spec.volumeName"), "new");
    host.api.put(&pv, json!({"spec": {"claimRef": {"uid": host.get(&pvc).uid()}}}));
    host.run_until("Retained", "Retain").await;
    host.edit(json!({"deletionPolicy": "Delete"}));
    host.step().await;
    assert_eq!((policy(&host).as_str(), host.get(&pv).labels()), ("Delete", &json!({})));
}

#[tokio::test(start_paused = true)]
async fn the_class_gives_the_default_life_and_caps_every_one() {
    for (asked, default, most, life) in [
        (None, Some(100), Some(300), 100),
        (None, None, Some(300), 300),
        (Some(200), Some(100), Some(300), 200),
        (Some(400), Some(100), Some(300), 300),
    ] {
        let class = json!({"ttl": {"defaultSeconds": default, "maxSeconds": most}});
        let mut host = Host::new(json!({"ttlSeconds": asked}), class);
        host.api.put(&host.address(), json!({"metadata": {"creationTimestamp": host.now}}));
        let end: Timestamp = host.now + Duration::from_secs(life);
        host.now = end - Duration::from_secs(1);
        host.step().await;
        assert_eq!((host.cluster().time("status.expiresAt"), host.cluster().is_terminating()), (Some(end), false));
        host.step().await;
        assert!(host.api.get(&host.address()).is_none_or(|cluster| cluster.is_terminating()));
        assert!(host.api.list(STATEFUL_SET).is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_class_that_shortens_a_running_tenants_life_gives_it_a_days_notice() {
    for ttl in [json!({"defaultSeconds": 600}), json!({"maxSeconds": 600})] {
        let mut host = Host::running(json!({}), json!({})).await;
        let end = host.now + Duration::from_hours(24);
        host.edit_class(json!({"ttl": ttl}));
        for time in [host.now, end - Duration::from_secs(1)] {
            host.now = time;
            host.step().await;
            assert_eq!((host.cluster().time("status.expiresAt"), host.cluster().is_terminating()), (Some(end), false));
        }
        assert_eq!(host.api.list(EVENT).iter().filter(|event| event["reason"] == "Expiring").count(), 1);
        host.step().await;
        assert!(host.cluster().is_terminating());
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_asks_for_a_longer_life_than_its_class_now_allows_can_take_a_last_backup() {
    let mut host = Host::new(json!({"ttlSeconds": 172_800, "backups": {"destination": destination()}}), json!({}));
    host.api.put(&host.address(), json!({"metadata": {"creationTimestamp": host.now}}));
    host.run_until("Ready", "Ready").await;
    let end = host.now + Duration::from_hours(24);
    host.edit_class(json!({"ttl": {"maxSeconds": 600}}));
    host.api.put(&BACKUP.at("team", "last"), json!({"spec": {"clusterName": "dev"}}));
    host.step().await;
    assert_eq!((host.reason("Ready").as_str(), host.api.list(JOB).len()), ("Ready", 1));
    assert_eq!(host.cluster().time("status.expiresAt"), Some(end));
}

#[tokio::test(start_paused = true)]
async fn a_tenant_is_not_said_to_be_retained_while_etcd_has_no_pvc() {
    let host = Host::new(json!({"deletionPolicy": "Retain"}), json!({}));
    host.api.refuse("POST", "/persistentvolumeclaims", 403, "exceeded quota");
    host.reconcile().await;
    assert_eq!(host.reason("Retained"), "VolumePending");
}
