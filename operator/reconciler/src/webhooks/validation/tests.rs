use std::sync::Arc;
use std::sync::atomic::Ordering;

use sublet_core::json::merge;
use sublet_testing::{FakeApi, settle};
use tokio_util::task::AbortOnDropHandle;

use super::*;
use crate::options::Install;

fn store() -> Store {
    let store = Store::new(Install::default());
    store.host_minor.store(34, Ordering::Relaxed);
    store
}

fn tenant(spec: &Value, status: &Value) -> VirtualCluster {
    let metadata = json!({"name": "dev", "namespace": "team"});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
}

/// Why a write in the namespace `team` is refused, or nothing. A tenant with an `old` spec runs 1.32.5.
fn refusal(class: &Value, old: Option<&Value>, new: &Value) -> String {
    let mut whole = json!({"metadata": {"name": "default"}, "spec": {"namespaceSelector": {}}});
    merge(&mut whole, &json!({"spec": class}));
    let status = old.map_or(Value::Null, |_| json!({"version": "1.32.5"}));
    let (old, home) = (old.map(|old| tenant(old, &status).spec), json!({"metadata": {"name": "team"}}));
    within_class(&store(), &tenant(new, &status), old.as_ref(), &whole, &home).err().unwrap_or_default()
}

#[tokio::test]
async fn what_the_class_forbids_is_refused_in_a_new_tenant_and_in_an_edit() {
    let bounds = json!({"maxStorage": "1Gi", "allowedTaints": ["spot"]});
    let class = json!({"allowedVersions": ["1.32", "1.34"], "controlPlane": bounds, "ttl": {"maxSeconds": 60}});
    assert_eq!(refusal(&class, None, &json!({"version": "1.34", "ttlSeconds": 60})), "");
    for (spec, words) in [
        (json!({"version": "1.33"}), "the version 1.33.13; the versions on offer are 1.32.13, 1.34.13"),
        (json!({"controlPlane": {"storage": {"size": "2Gi"}}}), "2Gi above 1Gi"),
        (json!({"controlPlane": {"tolerations": [{"key": "gpu"}]}}), "allowedTaints has only spot"),
        (json!({"controlPlane": {"storage": {"external": true}}}), "externalEtcd"),
        (json!({"ttlSeconds": 61}), "ttl.maxSeconds, 60"),
        (json!({"sync": {"customResources": [{"name": "cars.example.com"}]}}), "sync.customResources is empty"),
    ] {
        for old in [None, Some(json!({}))] {
            let why = refusal(&class, old.as_ref(), &spec);
            assert!(why.contains(words), "{spec}: {why}");
        }
    }
    assert!(refusal(&json!({"namespaceSelector": "tier=gold"}), None, &json!({})).contains("namespaceSelector"));
}

#[tokio::test]
async fn a_tenant_that_already_exceeds_its_class_can_be_edited_but_not_exceed_it_anew() {
    let class = json!({"allowedVersions": ["1.34"], "ttl": {"maxSeconds": 60}});
    let old = json!({"version": "1.33", "ttlSeconds": 600});
    let edit = |patch: Value| {
        let mut new = old.clone();
        merge(&mut new, &patch);
        refusal(&class, Some(&old), &new)
    };
    for harmless in [json!({"paused": true}), json!({"version": "1.32.5"}), json!({"version": null})] {
        assert_eq!(edit(harmless), "");
    }
    let why = edit(json!({"argocd": {}}));
    assert!(why.contains("spec.argocd") && !why.contains("ttlSeconds"), "{why}");
    assert_eq!(refusal(&json!({"namespaceSelector": "tier=gold"}), Some(&old), &json!({"paused": true})), "");
}

#[tokio::test]
async fn a_move_to_another_class_is_checked_whole() {
    let class = json!({"allowedVersions": ["1.34"], "ttl": {"maxSeconds": 60}});
    let why = refusal(&class, Some(&json!({"className": "other", "ttlSeconds": 600})), &json!({"ttlSeconds": 600}));
    assert!(why.contains("ttl.maxSeconds") && why.contains("the version 1.32.5"), "{why}");
}

#[tokio::test(start_paused = true)]
async fn a_missing_class_refuses_nothing_and_the_live_class_counts_over_the_cached_one() {
    let (cached, live, store) = (FakeApi::default(), FakeApi::default(), Arc::new(store()));
    let (watching, connection) = (store.clone(), Api::from_client(cached.client()));
    let _watches = AbortOnDropHandle::new(tokio::spawn(async move { watching.watch(&connection).await }));
    let (api, cluster) = (Api::from_client(live.client()), tenant(&json!({"ttlSeconds": 600}), &Value::Null));
    let allow = |host: &FakeApi, seconds: u32| {
        host.put(&CLASS.at("", "default"), json!({"spec": {"namespaceSelector": {}, "ttl": {"maxSeconds": seconds}}}));
    };
    for host in [&cached, &live] {
        host.put(&NAMESPACE.at("", "team"), json!({}));
    }
    assert_eq!(check_bounds(&store, &api, &cluster, None).await, Ok(()));
    allow(&live, 60);
    assert!(check_bounds(&store, &api, &cluster, None).await.is_err());
    allow(&cached, 60);
    allow(&live, 600);
    settle().await;
    assert!(store.json(&CLASS.at("", "default")).is_some());
    assert_eq!(check_bounds(&store, &api, &cluster, None).await, Ok(()));
}

#[tokio::test]
async fn an_edit_to_less_than_etcds_pvc_has_is_refused() {
    let (store, sized) =
        (store(), |size: &str| tenant(&json!({"controlPlane": {"storage": {"size": size}}}), &Value::Null));
    let metadata = json!({"name": "data-dev-0", "namespace": "team", "resourceVersion": "1", "labels": {"app.kubernetes.io/managed-by": "sublet"}});
    let pvc = json!({"kind": "PersistentVolumeClaim", "metadata": metadata, "spec": {"resources": {"requests": {"storage": "5Gi"}}}});
    store.remember(PersistentVolumeClaim::RESOURCE, &pvc);
    let edit = |from, to| check_size(&store, &sized(to), &sized(from).spec);
    assert!(edit("5Gi", "2Gi").unwrap_err().contains("has 5Gi"));
    assert_eq!([edit("5Gi", "6Gi"), edit("6Gi", "5Gi"), edit("2Gi", "2Gi")], [Ok(()), Ok(()), Ok(())]);
}

#[test]
fn a_restore_cannot_be_asked_of_a_paused_tenant_but_can_stay_or_go() {
    let cluster = |(paused, restores): (bool, bool)| {
        let backups = if restores { json!({"restore": {"undo": true}}) } else { json!({}) };
        tenant(&json!({"paused": paused, "backups": backups}), &json!({"version": "1.32.5"}))
    };
    let is_allowed = |old, new| check_restore(&cluster(new), &cluster(old)).is_ok();
    for (was_paused, is_paused) in [(false, false), (false, true), (true, false), (true, true)] {
        assert_eq!(is_allowed((was_paused, false), (is_paused, true)), !was_paused && !is_paused);
        assert!(is_allowed((was_paused, true), (is_paused, true)));
        assert!(is_allowed((was_paused, true), (is_paused, false)));
    }
}

#[test]
fn a_time_zone_is_checked_without_a_schedule_too() {
    let refusal = check_schedule([None, Some("Mars/Olympus")], [None, None]).unwrap_err();
    assert!(refusal.starts_with("spec.backups.timeZone: \"Mars/Olympus\""), "{refusal}");
    assert_eq!(check_schedule([None, Some("Asia/Tokyo")], [None, None]), Ok(()));
    assert_eq!(check_schedule([None, None], [Some("@daily"), None]), Ok(()));
}
