//! Flux's and Argo CD's objects have the statuses that those controllers write when a tenant answers 503.

use std::time::Duration;

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{Address, DEFINITION, Key, VIRTUAL_CLUSTER_CLAIM};
use sublet_core::sleep::SLEEP_REQUESTED;
use sublet_runtime::api::Api;
use sublet_testing::settle;
use tokio::time::{sleep, timeout};

use super::host::{Host, install};
use crate::usage::deployers::{APPLICATION, HELM_RELEASE, KUSTOMIZATION, REFRESH, SOURCES};
use crate::usage::{gitops, traffic};

fn idle() -> Value {
    json!({"sleep": {"afterIdleSeconds": 30}})
}

/// Nothing is ever dialled, since the Secret does not exist.
fn metrics() -> Value {
    json!({"trafficMetrics": {"url": "http://127.0.0.1:1", "query": "up", "secretName": "login"}})
}

fn record(host: &Host, reading: Result<Vec<Key>, String>) {
    host.controller.shared.lock().signals.traffic.entry("default".into()).or_default().record(reading, host.now);
}

/// Steps for this many seconds, in which the tenant must keep running.
async fn stays_awake(host: &mut Host, seconds: u32, reading: Option<Result<Vec<Key>, String>>) {
    for _ in 0..seconds / 2 {
        if let Some(reading) = &reading {
            record(host, reading.clone());
        }
        host.step().await;
        assert_eq!(host.replicas(), [1, 1], "{}", host.condition("Asleep"));
    }
}

#[tokio::test(start_paused = true)]
async fn traffic_keeps_a_tenant_awake_with_no_write_and_anothers_does_not() {
    let mut host = Host::running(idle(), metrics()).await;
    let ours = Some(Ok(vec![host.names.key.clone()]));
    stays_awake(&mut host, 10, ours.clone()).await;
    host.writes();
    stays_awake(&mut host, 90, ours).await;
    assert_eq!((host.writes(), host.reason("Asleep").as_str()), (Vec::new(), "Awake"));
    stays_awake(&mut host, 24, Some(Ok(vec![Key::new("team", "other")]))).await;
    host.run_until("Asleep", "Idle").await;
}

#[tokio::test(start_paused = true)]
async fn time_without_a_reading_is_not_idle_time_and_the_status_says_why() {
    let mut host = Host::running(idle(), metrics()).await;
    stays_awake(&mut host, 40, None).await;
    host.assert_condition("Asleep", "PutOff", "trafficMetrics");
    traffic::poll(&host.controller, host.now).await;
    host.step().await;
    host.assert_condition("TrafficObserved", "TrafficUnknown", "Secret sublet-system/login does not exist");

    stays_awake(&mut host, 20, Some(Ok(Vec::new()))).await;
    assert_eq!(host.condition("TrafficObserved"), Value::Null);
    stays_awake(&mut host, 50, Some(Err("it is down".into()))).await;
    assert_eq!(host.condition("TrafficObserved"), Value::Null);
    stays_awake(&mut host, 20, Some(Err("it is down".into()))).await;
    host.assert_condition("TrafficObserved", "TrafficUnknown", "it is down");
    stays_awake(&mut host, 24, Some(Ok(Vec::new()))).await;
    host.run_until("Asleep", "Idle").await;
}

#[tokio::test(start_paused = true)]
async fn a_request_to_sleep_needs_no_reading_and_no_source_is_asked_about_a_sleeping_tenant() {
    let mut host = Host::running(idle(), metrics()).await;
    traffic::poll(&host.controller, host.now).await;
    host.annotate(SLEEP_REQUESTED, &host.now.to_string());
    host.run_until("Asleep", "Requested").await;
    host.api.requests();
    traffic::poll(&host.controller, host.now).await;
    assert_eq!((host.api.requests(), host.condition("TrafficObserved")), (Vec::new(), Value::Null));
}

/// Watches for long enough to see what there is. Returns the requests that it made.
async fn watch(host: &Host) -> Vec<String> {
    settle().await;
    let connection = host.api.other_connection();
    let api = Api::from_client(connection.client());
    let _ = timeout(Duration::from_secs(3), gitops::run(&host.controller, &api)).await;
    connection.requests()
}

fn define(host: &Host) {
    for resource in [KUSTOMIZATION, HELM_RELEASE, APPLICATION, SOURCES[0]] {
        host.api.put(&DEFINITION.at("", &format!("{}.{}", resource.plural, resource.group())), json!({}));
    }
}

async fn sleeping() -> Host {
    let mut host = Host::running(idle(), json!({"argocd": {"namespace": "argocd"}})).await;
    define(&host);
    let (labels, ready) = (json!({"kubernetes.io/service-name": "dev"}), json!({"conditions": {"ready": true}}));
    let slice = json!({"metadata": {"labels": labels}, "endpoints": [ready]});
    host.api.put(&sublet_core::resource::ENDPOINT_SLICE.at("team", "dev-x"), slice);
    host.run_until("Asleep", "Idle").await;
    host
}

/// Whether this change to an object wakes the sleeping tenant. If so, it is put to sleep again.
async fn wakes(host: &mut Host, address: &Address, fields: Value) -> bool {
    host.api.put(address, fields);
    watch(host).await;
    has_woken(host).await
}

async fn has_woken(host: &mut Host) -> bool {
    host.step().await;
    let has_woken = host.reason("Asleep") == "Waking";
    if has_woken {
        host.run_until("Asleep", "Awake").await;
        host.annotate(SLEEP_REQUESTED, &host.now.to_string());
        host.run_until("Asleep", "Requested").await;
    }
    has_woken
}

fn ready(status: &str, reason: &str) -> Value {
    json!([{"type": "Ready", "status": status, "reason": reason}])
}

/// One that has applied `one`, and has since failed to reach the tenant with `attempted`.
fn kustomization(secret: &str, attempted: &str) -> Value {
    let status = json!({
        "observedGeneration": 1,
        "lastAppliedRevision": "one",
        "lastAttemptedRevision": attempted,
        "conditions": ready("False", "ReconciliationFailed"),
    });
    json!({"spec": {"interval": "10m0s", "kubeConfig": {"secretRef": {"name": secret}}}, "status": status})
}

#[tokio::test(start_paused = true)]
async fn nothing_is_watched_without_the_crds_or_without_a_tenant_that_uses_sleep() {
    let host = Host::running(idle(), json!({})).await;
    assert_eq!(watch(&host).await, [""; 0]);
    let host = Host::running(json!({}), json!({})).await;
    define(&host);
    assert_eq!(watch(&host).await, [""; 0]);
    host.edit(idle());
    assert!(watch(&host).await.contains(&"WATCH /apis/argoproj.io/v1alpha1/applications".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_never_applies_wakes_once_and_waits_for_one_retry_even_across_a_restart() {
    let (mut host, apps) = (sleeping().await, KUSTOMIZATION.at("team", "apps"));
    assert!(!wakes(&mut host, &apps, kustomization("dev-kubeconfig", "one")).await, "a poll woke it");
    host.api.put(&apps, kustomization("dev-kubeconfig", "two"));
    watch(&host).await;
    host.run_until("Asleep", "PutOff").await;
    host.assert_condition("Asleep", "PutOff", "Kustomization team/apps");
    host.restart_operator(install());
    host.now += Duration::from_mins(10);
    stays_awake(&mut host, 10, None).await;
    host.now += Duration::from_mins(2);
    host.run_until("Asleep", "Idle").await;

    for (status, reason) in [("Unknown", "Progressing"), ("False", "ReconciliationFailed")] {
        assert!(!wakes(&mut host, &apps, json!({"status": {"conditions": ready(status, reason)}})).await);
    }
    assert!(wakes(&mut host, &apps, kustomization("dev-kubeconfig", "three")).await);
    assert!(wakes(&mut host, &apps, json!({"spec": {"path": "./other"}})).await);
    assert!(!wakes(&mut host, &apps, json!({"spec": {"suspend": true}})).await);
}

#[tokio::test(start_paused = true)]
async fn a_tenant_may_sleep_as_soon_as_the_commit_is_applied() {
    let (mut host, apps) = (sleeping().await, KUSTOMIZATION.at("team", "apps"));
    host.api.put(&apps, kustomization("dev-kubeconfig", "two"));
    watch(&host).await;
    host.run_until("Asleep", "PutOff").await;
    host.api.put(&apps, json!({"status": {"lastAppliedRevision": "two", "conditions": ready("True", "Succeeded")}}));
    watch(&host).await;
    host.run_until("Asleep", "Idle").await;
    assert!(!host.cluster().has("status.gitOps"));
}

#[tokio::test(start_paused = true)]
async fn flux_wakes_only_the_tenant_whose_secret_it_can_use() {
    let (mut host, apps) = (sleeping().await, KUSTOMIZATION.at("team", "apps"));
    assert!(!wakes(&mut host, &KUSTOMIZATION.at("other", "apps"), kustomization("dev-kubeconfig", "two")).await);
    assert!(!wakes(&mut host, &apps, kustomization("pr-7-kubeconfig", "two")).await);
    let claim = json!({"spec": {"poolName": "ci"}, "status": {"virtualClusterName": "dev"}});
    assert!(!wakes(&mut host, &VIRTUAL_CLUSTER_CLAIM.at("other", "pr-7"), claim.clone()).await);
    assert!(wakes(&mut host, &VIRTUAL_CLUSTER_CLAIM.at("team", "pr-7"), claim).await);
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_builds_what_is_already_applied_wakes_nothing() {
    let (mut host, apps) = (sleeping().await, KUSTOMIZATION.at("team", "apps"));
    let built = |revision: &str, digests: &[&str]| {
        let entry = |digest: &str, status: &str| json!({"digest": digest, "lastReconciledStatus": status, "metadata": {"revision": revision}});
        let failed = digests.iter().map(|digest| entry(digest, "ReconciliationFailed"));
        let mut object = kustomization("dev-kubeconfig", revision);
        object.set("status.history", failed.chain([entry("a", "ReconciliationSucceeded")]).collect::<Value>());
        object
    };
    assert!(!wakes(&mut host, &apps, built("two", &["a"])).await);
    assert!(wakes(&mut host, &apps, built("three", &["b", "a"])).await);
    assert!(wakes(&mut host, &apps, built("four", &["a", "b"])).await, "a part of b may have been applied");
}

#[tokio::test(start_paused = true)]
async fn a_commit_wakes_although_a_dependency_in_the_tenant_keeps_flux_from_attempting_it() {
    let (mut host, repository) = (sleeping().await, SOURCES[0].at("team", "apps"));
    let mut apps = kustomization("dev-kubeconfig", "one");
    apps.set("spec.dependsOn", json!([{"name": "base"}]));
    apps.set("spec.sourceRef", json!({"kind": "GitRepository", "name": "apps"}));
    apps.set("status.conditions", ready("False", "DependencyNotReady"));
    host.api.put(&KUSTOMIZATION.at("team", "apps"), apps);
    host.api.put(&KUSTOMIZATION.at("team", "base"), kustomization("dev-kubeconfig", "one"));
    assert!(!wakes(&mut host, &repository, json!({"status": {"artifact": {"revision": "one"}}})).await);
    assert!(wakes(&mut host, &repository, json!({"status": {"artifact": {"revision": "two"}}})).await);
}

#[tokio::test(start_paused = true)]
async fn a_helm_release_wakes_for_a_new_chart_new_values_and_its_deletion() {
    let (mut host, shop) = (sleeping().await, HELM_RELEASE.at("team", "shop"));
    let status = json!({
        "observedGeneration": 1,
        "lastAttemptedRevision": "1.0.0",
        "lastAttemptedConfigDigest": "a",
        "history": [{"chartVersion": "1.0.0", "configDigest": "a"}],
        "conditions": ready("False", "StateError"),
    });
    let (spec, metadata) =
        (json!({"kubeConfig": {"secretRef": {"name": "dev-kubeconfig"}}}), json!({"finalizers": ["a/b"]}));
    assert!(!wakes(&mut host, &shop, json!({"metadata": metadata, "spec": spec, "status": status})).await);
    assert!(wakes(&mut host, &shop, json!({"status": {"lastAttemptedRevision": "1.1.0"}})).await);
    assert!(wakes(&mut host, &shop, json!({"status": {"lastAttemptedConfigDigest": "b"}})).await);
    assert!(!wakes(&mut host, &shop, json!({})).await);
    host.api.delete(&shop);
    watch(&host).await;
    assert!(has_woken(&mut host).await);
}

/// One whose last automated sync, of `revision`, is in this phase.
fn application(sync: &str, phase: &str, revision: &str) -> Value {
    let source = json!({"repoURL": "https://git.example/shop", "targetRevision": "main"});
    let operation = json!({"initiatedBy": {"automated": true}, "sync": {"revision": revision}});
    let state = json!({"phase": phase, "operation": operation, "syncResult": {"source": source}});
    json!({
        "spec": {"destination": {"server": "https://dev.team.svc"}, "source": source, "syncPolicy": {"automated": {}}},
        "status": {"sync": {"status": sync}, "operationState": state},
    })
}

#[tokio::test(start_paused = true)]
async fn argo_cd_wakes_once_for_each_sync_and_only_from_its_own_namespace() {
    let (mut host, shop) = (sleeping().await, APPLICATION.at("argocd", "shop"));
    assert!(!wakes(&mut host, &APPLICATION.at("other", "shop"), application("OutOfSync", "Running", "two")).await);
    let mut forbidden = application("Unknown", "Error", "two");
    forbidden.set("status.conditions", json!([{"type": "InvalidSpecError"}]));
    assert!(!wakes(&mut host, &APPLICATION.at("argocd", "theirs"), forbidden).await);
    for sync in ["Synced", "Unknown"] {
        assert!(!wakes(&mut host, &shop, application(sync, "Succeeded", "one")).await);
    }
    assert!(wakes(&mut host, &shop, application("OutOfSync", "Running", "two")).await);
    for sync in ["OutOfSync", "Synced", "Unknown"] {
        assert!(!wakes(&mut host, &shop, application(sync, "Failed", "two")).await);
    }
    for time in ["2027-01-01T00:00:00Z", "2027-01-01T00:01:00Z"] {
        let by_hand = json!({"startedAt": time, "operation": {"initiatedBy": {"automated": false}}});
        assert!(wakes(&mut host, &shop, json!({"status": {"operationState": by_hand}})).await);
    }
}

#[tokio::test(start_paused = true)]
async fn an_application_that_argo_cd_cannot_compare_wakes_for_an_edit_and_for_a_webhook() {
    let (mut host, shop) = (sleeping().await, APPLICATION.at("argocd", "shop"));
    let mut unknown = application("Unknown", "Succeeded", "one");
    unknown.set("spec.destination", json!({"name": "dev.team"}));
    assert!(!wakes(&mut host, &shop, unknown).await);
    let webhook = async {
        for value in [json!("normal"), Value::Null] {
            sleep(Duration::from_millis(100)).await;
            host.api.put(&shop, json!({"metadata": {"annotations": {REFRESH: value}}}));
        }
    };
    tokio::join!(watch(&host), webhook);
    assert!(has_woken(&mut host).await);
    assert!(wakes(&mut host, &shop, json!({"spec": {"source": {"targetRevision": "abc123"}}})).await);
    assert!(!wakes(&mut host, &shop, json!({"status": {"reconciledAt": "2027-01-01T00:00:00Z"}})).await);
}
