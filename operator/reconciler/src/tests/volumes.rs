//! What the operator does to the host's PVs when a syncer asks, honestly or not.

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names;
use sublet_core::report::Report;
use sublet_core::resource::{CONFIG_MAP, PV, PVC};
use sublet_core::volumes::{self, OWNER, POLICY, Request};

use super::host::Host;

async fn running() -> Host {
    let sources =
        json!({"csi": [{"driver": "files.test", "volumeHandles": ["{namespace}_*"]}], "mountOptions": ["ro"]});
    let offer = json!({"selector": "for={name}", "allowRetain": true});
    Host::running(json!({}), json!({"workloads": {"hostVolumes": offer, "volumeSources": sources}})).await
}

async fn ask(host: &Host, request: Request) {
    let address = CONFIG_MAP.keyed(&host.names.report());
    let report = Report { volumes: vec![request], ..Report::read(&host.get(&address)).unwrap() };
    host.api.put(&address, report.data());
    host.reconcile().await;
}

fn put_pv(host: &Host, name: &str, cluster: &str, policy: &str, claim_ref: &Value) {
    let spec = json!({"persistentVolumeReclaimPolicy": policy, "claimRef": claim_ref});
    host.api.put(&PV.at("", name), json!({"metadata": {"labels": {"for": cluster}}, "spec": spec}));
}

#[tokio::test(start_paused = true)]
async fn only_a_pv_that_is_on_offer_or_retained_for_the_tenant_is_reserved() {
    let host = running().await;
    let id = host.names.id.as_str();
    let claim = |namespace: &str, name: &str| json!({"namespace": namespace, "name": name, "uid": "copy-uid"});
    host.api.put(&PVC.at(id, "live"), json!({"metadata": {"uid": "copy-uid"}}));
    let cases = [
        ("offered", "dev", "Retain", Value::Null, true),
        ("retained", "prod", "Retain", claim(id, "gone"), true),
        ("unoffered", "prod", "Retain", Value::Null, false),
        ("anothers", "dev", "Retain", claim("another", "gone"), false),
        ("in-use", "dev", "Retain", claim(id, "live"), false),
        ("reclaimed", "dev", "Delete", claim(id, "gone"), false),
    ];
    for (name, cluster, policy, claim_ref, _) in &cases {
        put_pv(&host, name, cluster, policy, claim_ref);
    }
    host.reconcile().await;
    let offers = host.get(&CONFIG_MAP.at(id, volumes::OFFERS));
    assert_eq!(offers.entries("data").map(|(name, _)| name).collect::<Vec<_>>(), ["offered"]);
    for (name, .., is_granted) in cases {
        ask(&host, Request::Reserve { pv: name.into(), pvc: "next".into() }).await;
        assert_eq!(volumes::reservation(&host.get(&PV.at("", name))) == Some("next"), is_granted, "{name}");
    }
    host.edit_class(json!({"workloads": {"hostVolumes": {"selector": null}}}));
    host.reconcile().await;
    assert_eq!(host.api.get(&CONFIG_MAP.at(id, volumes::OFFERS)), None);
}

#[tokio::test(start_paused = true)]
async fn offers_follow_the_hosts_pvs_without_a_list_in_each_reconcile() {
    let host = running().await;
    host.api.requests();
    for (claim_ref, count) in [(Value::Null, 1), (json!({"namespace": "another", "name": "data"}), 0)] {
        put_pv(&host, "offered", "dev", "Retain", &claim_ref);
        host.reconcile().await;
        let offers = host.get(&CONFIG_MAP.at(host.names.id.as_str(), volumes::OFFERS));
        assert_eq!(offers.entries("data").count(), count);
    }
    let requests = host.api.requests();
    assert!(!requests.iter().any(|request| request.contains("persistentvolumes")), "{requests:?}");
}

#[tokio::test(start_paused = true)]
async fn a_tenant_retains_only_its_own_pvs_and_takes_back_only_its_own_retain() {
    let host = running().await;
    let ours = json!({"namespace": host.names.id, "name": "data", "uid": "copy-uid"});
    put_pv(&host, "ours", "", "Delete", &ours);
    put_pv(&host, "admins", "", "Retain", &ours);
    put_pv(&host, "anothers", "", "Delete", &json!({"namespace": "another", "name": "data"}));
    let reclaim = async |pv: &str, policy: &str| {
        ask(&host, Request::Reclaim { pv: pv.into(), policy: policy.into() }).await;
        host.get(&PV.at("", pv)).text(POLICY) == policy
    };
    assert!(reclaim("ours", "Retain").await && !reclaim("ours", "Recycle").await && reclaim("ours", "Delete").await);
    assert!(!reclaim("admins", "Delete").await && !reclaim("anothers", "Retain").await);
    host.edit_class(json!({"workloads": {"hostVolumes": {"allowRetain": false}}}));
    assert!(!reclaim("ours", "Retain").await);
}

#[tokio::test(start_paused = true)]
async fn a_pv_is_created_only_within_the_class_and_for_a_copy_and_only_such_a_pv_is_deleted() {
    let host = running().await;
    let id = &host.names.id;
    let ensure = async |spec: Value, has_copy: bool| {
        let name = volumes::own_name(id, "pvc-uid", &spec);
        let copy = json!({"metadata": {"annotations": {names::UID: "pvc-uid"}}, "spec": {"volumeName": name}});
        host.api.put(&PVC.at(id.as_str(), "data"), copy);
        ask(&host, Request::Ensure { pvc: if has_copy { "data" } else { "absent" }.into(), spec }).await;
        host.api.get(&PV.at("", &name))
    };
    let csi = |handle: &str| json!({"csi": {"driver": "files.test", "volumeHandle": handle}});
    assert_eq!(ensure(json!({"hostPath": {"path": "/no-such-directory"}}), true).await, None);
    assert_eq!(ensure(csi("other_1"), true).await, None);
    assert_eq!(ensure(csi("team_1"), false).await, None);

    let mut spec = csi("team_1");
    spec.set("persistentVolumeReclaimPolicy", "Delete");
    let pv = ensure(spec.clone(), true).await.unwrap();
    assert_eq!([pv.text(POLICY), pv.text("spec.claimRef.namespace")], ["Retain", id.as_str()]);
    spec.set("mountOptions", json!(["ro"]));
    assert_eq!(ensure(spec, true).await.unwrap().items("spec.mountOptions"), ["ro"]);

    host.api.put(&PV.at("", "anothers"), json!({"metadata": {"labels": {OWNER: "another"}}}));
    for name in ["anothers", pv.name()] {
        ask(&host, Request::Delete { pv: name.into() }).await;
    }
    assert!(host.api.get(&PV.of(&pv)).is_none() && host.api.get(&PV.at("", "anothers")).is_some());
}
