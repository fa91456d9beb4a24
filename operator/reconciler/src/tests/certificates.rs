use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{CLASS, DEPLOYMENT, Key, SECRET, SERVICE};

use super::host::{Host, install};
use crate::history::History;
use crate::names::INPUTS;
use crate::observe::{Observed, Shared};
use crate::pki::CA_LIFETIME;
use crate::resources::secrets::first_expiries;
use crate::rotation::{Rotation, Stage, Subject};

/// The keys that etcd's data, tokens and clients' trust rest on.
const LASTING: [&str; 3] = ["dev-pki/ca", "dev-pki/encryption", "dev-pki/sa"];

/// Of the control plane, the syncer and the kubeconfig. A new certificate has a new one.
fn private_keys(host: &Host) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for secret in host.api.list(SECRET).iter().filter(|secret| secret.name() != host.names.cas().name) {
        for (entry, key) in secret.entries("data") {
            if let Some((name, "key")) = entry.rsplit_once('.') {
                found.insert(format!("{}/{name}", secret.name()), key.text("").to_owned());
            }
        }
    }
    found
}

/// Which of these private keys are still in use.
fn kept(host: &Host, earlier: &BTreeMap<String, String>) -> Vec<String> {
    private_keys(host).into_iter().filter(|(name, key)| earlier[name] == *key).map(|(name, _)| name).collect()
}

#[tokio::test(start_paused = true)]
async fn every_certificate_is_renewed_in_time_or_after_its_expiry_and_the_ca_and_token_key_stay() {
    let mut host = Host::running(json!({}), json!({"certificates": {"lifetimeSeconds": 600}})).await;
    for seconds in [450, 450, 100_000] {
        let (keys, templates) = (private_keys(&host), host.templates());
        host.now += Duration::from_secs(seconds);
        host.step().await;
        assert_eq!(kept(&host, &keys), LASTING);
        assert!(host.templates().iter().all(|template| !templates.contains(template)), "a pod keeps its old files");
    }
}

#[tokio::test(start_paused = true)]
async fn expiry_is_known_from_the_secrets_alone() {
    let host = Host::new(json!({}), json!({"certificates": {"lifetimeSeconds": 600}}));
    let (store, key, history) = (host.controller.store(), &host.names.key, History::default());
    let tasks = || host.controller.runner.tasks(key);
    let expiries = || first_expiries(&Observed::new(store, key, &history, &Shared::default(), tasks(), host.now));
    assert_eq!(expiries(), [None; 2]);
    host.reconcile().await;
    let lifetimes = [CA_LIFETIME, Duration::from_mins(10)];
    assert_eq!(expiries(), lifetimes.map(|lifetime| Some((host.now + lifetime).as_second())));
}

#[tokio::test(start_paused = true)]
async fn a_rotation_of_the_ca_reissues_every_certificate_once() {
    let mut host = Host::running(json!({}), json!({})).await;
    let mut seen: BTreeSet<_> = private_keys(&host).into_iter().collect();
    host.edit(json!({"controlPlane": {"keyGenerations": {"authority": 1}}}));
    for _ in 0..24 {
        host.step().await;
        seen.extend(private_keys(&host));
        host.now += Duration::from_hours(25);
    }
    let rotation = Rotation::read(&host.keys(&host.names.cas()), Subject::Cas).unwrap();
    assert_eq!((rotation.generation, rotation.stage), (1, Stage::Rotated));
    for name in private_keys(&host).into_keys() {
        let expected = if ["dev-pki/encryption", "dev-pki/sa"].contains(&name.as_str()) { 1 } else { 2 };
        assert_eq!(seen.iter().filter(|(held, _)| *held == name).count(), expected, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_restored_from_its_namespace_alone_keeps_its_keys_and_takes_up_a_new_cluster_ip() {
    let mut host = Host::running(json!({}), json!({})).await;
    let (keys, syncer) = (private_keys(&host), host.names.syncer());
    for lost in [SECRET.keyed(&host.names.cas()), SECRET.keyed(&syncer), DEPLOYMENT.keyed(&syncer)] {
        host.api.remove(&lost);
    }
    let spec = json!({"clusterIP": "10.96.7.99", "clusterIPs": ["10.96.7.99"]});
    host.api.put(&SERVICE.keyed(&host.names.key), json!({"spec": spec}));
    host.step().await;

    let kept = kept(&host, &keys);
    assert!(LASTING.iter().all(|lasting| kept.iter().any(|name| name == lasting)), "only {kept:?} are kept");
    assert!(!kept.iter().any(|name| name == "dev-pki/apiserver"), "the certificate is for the old ClusterIP");
    assert_eq!(host.settings().api_address, "10.96.7.99");
}

fn pod_uids(host: &Host) -> [String; 3] {
    [0, 1, 2].map(|ordinal| host.pod(ordinal).uid().to_owned())
}

/// How many of the control plane's pods are none of these.
fn replaced(host: &Host, earlier: &[String; 3]) -> usize {
    pod_uids(host).iter().filter(|uid| !earlier.contains(*uid)).count()
}

fn without_inputs(mut templates: [Value; 2]) -> [Value; 2] {
    for template in &mut templates {
        template.map_mut("metadata.annotations").remove(INPUTS);
    }
    templates
}

#[tokio::test(start_paused = true)]
async fn a_stalled_tenant_renews_its_certificates_and_nothing_else_and_is_not_restarted_when_the_stall_ends() {
    let class = json!({"certificates": {"lifetimeSeconds": 6000}, "argocd": {"namespace": "argocd"}});
    let mut host = Host::running(json!({"controlPlane": {"replicas": 3}, "argocd": {}}), class).await;
    host.run_until("HighlyAvailable", "Ready").await;
    let (keys, templates, pods) = (private_keys(&host), host.templates(), pod_uids(&host));
    host.edit(json!({"className": "missing", "controlPlane": {"optimizeFor": "Density"}}));
    host.run_until("Stalled", "ClassMissing").await;
    assert!(private_keys(&host) == keys && host.templates() == templates);

    host.now += Duration::from_mins(75);
    for expected in 0..=3 {
        host.step().await;
        assert_eq!(replaced(&host, &pods), expected);
    }
    assert_eq!(kept(&host, &keys), LASTING);
    assert!(host.templates().iter().all(|template| !templates.contains(template)), "a pod keeps its old files");
    assert_eq!(without_inputs(host.templates()), without_inputs(templates));
    let (admin, argocd) = (host.keys(&host.names.kubeconfig()), Key::new("argocd", &host.names.argocd_secret()));
    assert!(host.keys(&argocd).get("config").contains(&admin.base64("tls.key")));
    assert!(["tls.crt", "tls.key"].iter().all(|entry| admin.get("value").contains(&admin.base64(entry))));

    let (secrets, templates, pods) = (host.api.list(SECRET), host.templates(), pod_uids(&host));
    host.edit(json!({"className": null, "controlPlane": {"optimizeFor": null}}));
    host.run_until("Ready", "Ready").await;
    assert_eq!(host.api.list(SECRET), secrets, "a Secret is not as the spec would have it");
    assert_eq!((host.templates(), pod_uids(&host)), (templates, pods));
}

#[tokio::test(start_paused = true)]
async fn a_stalled_tenants_renewal_goes_on_after_any_write_that_fails() {
    for path in ["/secrets/dev-pki", "/statefulsets/", "/deployments/"] {
        let mut host = Host::running(json!({}), json!({"certificates": {"lifetimeSeconds": 600}})).await;
        let (keys, templates, pods) = (private_keys(&host), host.templates(), pod_uids(&host));
        host.api.remove(&CLASS.at("", "default"));
        host.now += Duration::from_secs(100_000);
        host.api.refuse("PATCH", path, 403, "not now");
        host.step().await;
        host.assert_condition("Reconciled", "HostRefused", "");
        host.api.allow_all();
        host.restart_operator(install());
        host.step_until(|host| replaced(host, &pods) == 1).await;
        assert_eq!(kept(&host, &keys), LASTING);
        assert!(host.templates().iter().all(|template| !templates.contains(template)), "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn when_the_ca_secret_is_lost_all_replicas_are_replaced_at_once_and_only_then() {
    let mut host = Host::running(json!({"controlPlane": {"replicas": 3}}), json!({})).await;
    host.run_until("HighlyAvailable", "Ready").await;
    for expected in [3, 1] {
        let pods = pod_uids(&host);
        if expected == 3 {
            host.api.remove(&SECRET.keyed(&host.names.cas()));
        } else {
            host.edit(json!({"controlPlane": {"optimizeFor": "Speed"}}));
        }
        host.step_until(|host| replaced(host, &pods) > 0).await;
        assert_eq!(replaced(&host, &pods), expected);
        host.run_until("Ready", "Ready").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_paused_tenant_renews_nothing_but_its_expiry_is_known_and_it_renews_when_it_is_resumed() {
    let mut host = Host::running(json!({}), json!({"certificates": {"lifetimeSeconds": 600}})).await;
    let (keys, latest) = (private_keys(&host), (host.now + Duration::from_mins(10)).as_second());
    host.edit(json!({"paused": true}));
    host.now += Duration::from_mins(9);
    host.run_until("Ready", "Paused").await;
    assert_eq!(private_keys(&host), keys);
    let (store, key, history) = (host.controller.store(), &host.names.key, History::default());
    let tasks = host.controller.runner.tasks(key);
    let [_, leaf] = first_expiries(&Observed::new(store, key, &history, &Shared::default(), tasks, host.now));
    assert!((host.now.as_second()..=latest).contains(&leaf.unwrap()));

    host.edit(json!({"paused": false}));
    host.step().await;
    assert_eq!(kept(&host, &keys), LASTING);
}
