use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{
    CLUSTER_ROLE, CONFIG_MAP, ENDPOINTS, JOB, MUTATING_WEBHOOKS, NAMESPACE, POD, PVC, REPLICA_SET, Resource, SECRET,
    SERVICE,
};
use sublet_runtime::api::Api;
use sublet_testing::FakeApi;

use crate::migrate::clusters::vcluster_credentials;
use crate::migrate::import::Importer;
use crate::migrate::inventory::Item;
use crate::migrate::select::select;
use crate::migrate::translate::{blank, completion};
use crate::migrate::waiter::Waiter;

fn item(resource: Resource, key: &str, fields: Value) -> Item {
    let (namespace, name) = key.split_once('/').unwrap_or(("", key));
    Item::new(resource, resource.at(namespace, name).object(fields))
}

fn owned_by(kind: &str) -> Value {
    json!({"metadata": {"ownerReferences": [{"kind": kind, "uid": kind, "controller": true}]}})
}

#[test]
fn what_users_wrote_is_carried_and_what_is_lost_is_named() {
    let hook = json!({"webhooks": [{"clientConfig": {"service": {"namespace": "old"}}}]});
    let items = vec![
        item(POD, "a/bare", json!({})),
        item(POD, "a/replica", owned_by("ReplicaSet")),
        item(POD, "a/done", json!({"status": {"phase": "Succeeded"}})),
        item(REPLICA_SET, "a/of-a-deployment", owned_by("Deployment")),
        item(REPLICA_SET, "a/of-a-rollout", owned_by("Rollout")),
        item(PVC, "a/scratch", owned_by("Pod")),
        item(SERVICE, "a/manual", json!({"spec": {}})),
        item(ENDPOINTS, "a/manual", json!({})),
        item(ENDPOINTS, "a/selected", json!({})),
        item(CONFIG_MAP, "a/kube-root-ca.crt", json!({})),
        item(CLUSTER_ROLE, "view", json!({"metadata": {"labels": {"kubernetes.io/bootstrapping": "rbac-defaults"}}})),
        item(Resource::new("example.com/v1", "Pod", "pods"), "a/custom", owned_by("Car")),
        item(NAMESPACE, "old", json!({})),
        item(SECRET, "old/key", json!({})),
        item(MUTATING_WEBHOOKS, "hook", hook),
    ];
    let selection = select(items, &["old".to_owned()]);
    let carried: Vec<_> = selection.carried.iter().map(|item| item.object.name()).collect();
    assert_eq!(carried, ["bare", "of-a-rollout", "manual", "manual", "custom"]);
    let lost: Vec<_> = selection.lost.iter().map(|line| line.split([' ', ':']).nth(1).unwrap()).collect();
    assert_eq!(lost, ["a/done", "a/scratch", "old", "hook"]);
}

#[test]
fn an_object_loses_what_its_cluster_gave_it_and_owners_that_stay_behind() {
    let labels = json!({"app": "a", "batch.kubernetes.io/controller-uid": "1"});
    let owners = json!([{"name": "kept", "uid": "1"}, {"name": "gone", "uid": "2"}]);
    let spec = json!({"selector": {}, "template": {"metadata": {"labels": labels}}});
    let job =
        item(JOB, "a/job", json!({"metadata": {"uid": "3", "ownerReferences": owners}, "spec": spec, "status": {}}));
    let spec = json!({"suspend": true, "template": {"metadata": {"labels": {"app": "a"}}}});
    assert_eq!(blank(&job), job.address().object(json!({"spec": spec})));
    let patch = json!({"metadata": {"ownerReferences": [{"name": "kept", "uid": "9"}]}, "spec": {"suspend": false}});
    assert_eq!(completion(&job, &[("1".to_owned(), "9".to_owned())].into()), Some(patch));
    let token = json!({"type": "kubernetes.io/service-account-token", "data": {"token": "b2xk", "mine": "eA=="}});
    assert_eq!(blank(&item(SECRET, "a/token", token))["data"], json!({"mine": "eA=="}));
}

#[test]
fn a_vclusters_kubeconfig_is_never_read() {
    let [pem, config] =
        ["-----BEGIN X-----", "users: [{user: {exec: {command: planted}}}]"].map(|text| BASE64_STANDARD.encode(text));
    let mut secret = json!({"data": {"config": config}});
    assert!(vcluster_credentials(&secret).is_err());
    for entry in ["certificate-authority", "client-certificate", "client-key"] {
        secret["data"][entry] = pem.as_str().into();
    }
    assert_eq!(vcluster_credentials(&secret).unwrap().key, "-----BEGIN X-----");
}

#[tokio::test]
async fn pods_are_admitted_again_for_a_mutating_webhook_unless_they_serve_it() {
    let tenant = FakeApi::default();
    for (name, owner) in [("app", "ReplicaSet"), ("injector", "ReplicaSet"), ("job", "Job")] {
        let mut pod = owned_by(owner);
        pod.set_label("app", name);
        tenant.put(&POD.at("a", name), pod);
    }
    let (api, waiter) = (Api::from_client(tenant.client()), Waiter(Duration::ZERO));
    let (uids, refused, warnings) = (BTreeMap::new(), Vec::new(), Vec::new());
    let mut importer = Importer { tenant: &api, waiter, keeps_cluster_ips: true, uids, refused, warnings };
    for (resource, left) in [("secrets", &["app", "injector", "job"][..]), ("pods", &["injector", "job"])] {
        let to = json!({"service": {"namespace": "a", "name": "hook"}});
        let late = [
            item(
                MUTATING_WEBHOOKS,
                "hook",
                json!({"webhooks": [{"clientConfig": to, "rules": [{"resources": [resource]}]}]}),
            ),
            item(SERVICE, "a/hook", json!({"spec": {"selector": {"app": "injector"}}})),
        ];
        importer.readmit_pods(&late).await.unwrap();
        assert_eq!(tenant.list(POD).iter().map(Json::name).collect::<Vec<_>>(), left);
    }
}
