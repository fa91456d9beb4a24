use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{CLASS, CONFIG_MAP, Key, NAMESPACE, POD, PVC, SECRET};

use super::deletion::delete;
use super::host::Host;
use crate::pki::Keys;

fn etcd(secret: &str) -> Value {
    json!({"endpoints": ["https://a:1", "https://b:1"], "secretName": secret})
}

fn admin_secret() -> Key {
    Key::new("sublet-system", "etcd")
}

/// Nothing answers at the endpoints.
async fn external(replicas: u32) -> Host {
    let spec = json!({"controlPlane": {"replicas": replicas, "storage": {"external": true}}});
    let (mut host, mut keys) = (Host::new(spec, json!({"externalEtcd": etcd("etcd")})), Keys::default());
    keys.ensure_ca("ca", host.now).unwrap();
    keys.ensure_ca("client-ca", host.now).unwrap();
    keys.set("username", "root");
    keys.set("password", "word");
    let metadata = json!({"labels": {"sublet.dev/component": "external-etcd"}});
    host.api.put(&SECRET.keyed(&admin_secret()), json!({"metadata": metadata, "data": keys.data()}));
    host.step().await;
    host
}

/// Records what the task would, had it reached etcd.
fn enrol(host: &Host, secret: &str) {
    let record = json!({"etcd": etcd(secret), "user": "u"}).to_string();
    let fields = json!({"metadata": {"annotations": {"sublet.dev/external-store": record}}});
    host.api.put(&NAMESPACE.keyed(&host.names.cluster_scoped()), fields);
}

#[tokio::test(start_paused = true)]
async fn the_control_plane_waits_for_its_user_and_has_no_etcd_and_none_of_the_admins_keys() {
    let mut host = external(3).await;
    host.step().await;
    assert!(host.set().is_null() && host.reason("Ready") != "Starting", "{}", host.condition("Ready"));
    enrol(&host, "etcd");
    host.run_until("Ready", "Ready").await;
    let spec = &host.set()["spec"];
    assert_eq!(spec.each("template.spec.containers[].name"), ["kube-apiserver", "kube-controller-manager"]);
    assert!(spec["replicas"] == 3 && !spec.has("volumeClaimTemplates"));
    assert!(spec.to_string().contains("--etcd-servers=https://a:1,https://b:1"));
    assert!(host.api.list(PVC).is_empty() && host.api.get(&CONFIG_MAP.keyed(&host.names.members())).is_none());
    let [admin, own] = [admin_secret(), host.names.pki()].map(|secret| host.keys(&secret));
    assert_eq!(own.get("store-ca.crt"), admin.get("ca.crt"));
    assert!(own.0.values().all(|entry| entry != admin.get("client-ca.key") && entry != admin.get("password")));
}

#[tokio::test(start_paused = true)]
async fn controllers_stand_for_election_whenever_there_may_be_two() {
    let host = external(1).await;
    enrol(&host, "etcd");
    let state = async |replicas: u32| {
        host.edit(json!({"controlPlane": {"replicas": replicas}}));
        host.reconcile().await;
        (host.replicas()[0], host.set()["spec"].to_string().contains("--leader-elect=true"))
    };
    let start = |ordinal| host.api.put(&POD.keyed(&host.names.pod(ordinal)), host.templates()[0].clone());
    assert_eq!(state(1).await, (1, false));
    start(0);
    assert_eq!(state(3).await, (1, true));
    start(0);
    assert_eq!(state(3).await, (3, true));
    start(2);
    assert_eq!(state(1).await, (1, true));
    host.api.remove(&POD.keyed(&host.names.pod(2)));
    assert_eq!(state(1).await, (1, false));
}

#[tokio::test(start_paused = true)]
async fn a_tenant_stalls_without_a_grant_or_a_sound_secret_and_stays_with_its_recorded_etcd() {
    let host = external(1).await;
    let stalls = async |reason: &str, words: &str| {
        host.reconcile().await;
        host.assert_condition("Stalled", reason, words);
    };
    let other_key = host.keys(&admin_secret()).base64("ca.key");
    host.api.put(&SECRET.keyed(&admin_secret()), json!({"data": {"client-ca.key": other_key}}));
    stalls("InvalidSpec", "is not the key of").await;
    enrol(&host, "other");
    stalls("InvalidSpec", "the Secret other").await;
    host.edit_class(json!({"externalEtcd": null}));
    stalls("NotAllowed", "externalEtcd").await;
    host.edit(json!({"controlPlane": null}));
    stalls("InvalidSpec", "is in an external etcd").await;
}

#[tokio::test(start_paused = true)]
async fn a_tenant_keeps_its_user_when_its_workload_namespace_is_lost_and_is_not_deleted_before_that_user() {
    const RECORD: &str = "sublet.dev/external-store";
    let mut host = external(1).await;
    enrol(&host, "etcd");
    host.run_until("Ready", "Ready").await;
    let (workloads, cas) = (NAMESPACE.keyed(&host.names.cluster_scoped()), SECRET.keyed(&host.names.cas()));
    let first = host.get(&workloads);
    host.api.remove(&workloads);
    host.step().await;
    assert_eq!(host.get(&workloads).annotation(RECORD), first.annotation(RECORD));

    host.api.remove(&workloads);
    host.api.remove(&CLASS.at("", "default"));
    host.api.delete(&host.address());
    host.run_until("Ready", "ExternalStoreFailed").await;
    host.assert_condition("Ready", "ExternalStoreFailed", "https://a:1");
    host.api.put(&cas, json!({"metadata": {"annotations": {RECORD: null}}}));
    delete(&mut host).await;
    assert_eq!(host.api.get(&cas), None);
}
