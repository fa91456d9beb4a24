use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{BACKUP, JOB, SECRET};
use sublet_core::sleep::{SLEEP_REQUESTED, WAKE_REQUESTED};
use sublet_runtime::api::{Api, Credentials};

use super::host::Host;
use crate::control_plane::MAX_REPLICAS;
use crate::controller::Controller;
use crate::encryption::KEY;
use crate::history::History;
use crate::lifecycle::encryption::is_rotating;
use crate::observe::{Observed, Shared};
use crate::tenant_client::Connect;

const ROTATED: &str = "EncryptionKeyRotated";

/// A tenant's API that knows only which key each Secret is encrypted with.
#[derive(Default)]
struct Tenant {
    secrets: BTreeMap<String, String>,
    /// By pod UID, the keys that each API server started with. It writes with the first.
    servers: BTreeMap<String, Vec<String>>,
    /// A Secret that a webhook protects, and the code of its refusal.
    refused: Option<(&'static str, u16)>,
    /// Whether the next `continue` token has expired.
    is_compacted: bool,
    patches: usize,
}

impl Tenant {
    fn answer(&mut self, target: &str, body: &Value) -> (u16, Value) {
        let Some(key) = self.servers.values().next().map(|keys| keys[0].clone()) else { return (503, json!({})) };
        if let Some((_, after)) = target.split_once("&continue=") {
            if !after.is_empty() && std::mem::take(&mut self.is_compacted) {
                return (410, json!({"message": "expired", "metadata": {"continue": after}}));
            }
            let names: Vec<_> = self.secrets.keys().filter(|name| name.as_str() > after).take(2).collect();
            let item = |name: &&String| json!({"metadata": {"namespace": "app", "name": name}});
            let items: Vec<_> = names.iter().map(item).collect();
            return (200, json!({"items": items, "metadata": {"continue": names.get(1)}}));
        }
        let name = target.rsplit('/').next().unwrap();
        match self.refused {
            _ if body.is_null() => {}
            Some((refused, code)) if refused == name => return (code, json!({"message": "it holds a password"})),
            _ => {
                self.patches += 1;
                self.secrets.insert(name.to_owned(), key);
            }
        }
        (200, json!({}))
    }
}

struct Fixture {
    host: Host,
    tenant: Arc<Mutex<Tenant>>,
}

impl Fixture {
    async fn new(spec: Value, secrets: usize) -> Self {
        let mut fixture = Self { host: Host::running(spec, json!({})).await, tenant: Arc::default() };
        let key = fixture.key();
        fixture.tenant.lock().secrets = (0..secrets).map(|index| (format!("s{index:03}"), key.clone())).collect();
        fixture.change_leader();
        fixture.step().await;
        fixture
    }

    /// The new one remembers no task.
    fn change_leader(&mut self) {
        let (etcd, tenant) = (self.host.etcd.connect(), self.tenant.clone());
        let connect: Connect = Arc::new(move |url: &str, server: &str, credentials: &Credentials| {
            if server == "etcd" {
                return etcd(url, server, credentials);
            }
            let tenant = tenant.clone();
            Ok(Api::from_client(sublet_testing::client(move |target, body| tenant.lock().answer(target, &body))))
        });
        self.host.controller = Controller::new(self.host.controller.applier.clone(), connect, self.host.now);
    }

    fn key(&self) -> String {
        self.host.keys(&self.host.names.pki()).get(KEY).to_owned()
    }

    /// Those that an API server would start with now.
    fn configured_keys(&self) -> Vec<String> {
        let configuration: Value = self.host.keys(&self.host.names.pki()).get("encryption.json").parse().unwrap();
        let keys = configuration.each("resources[].providers[].secretbox.keys[]");
        assert!(keys.iter().all(|key| key["name"] == "sublet"));
        keys.into_iter().map(|key| key.text("secret").to_owned()).collect()
    }

    fn holds_up_restores(&self) -> bool {
        let (host, history) = (&self.host, History::default());
        let (store, key) = (host.controller.store(), &host.names.key);
        is_rotating(&Observed::new(
            store,
            key,
            &history,
            &Shared::default(),
            host.controller.runner.tasks(key),
            host.now,
        ))
    }

    fn ask(&self, generation: u32) {
        self.host.edit(json!({"controlPlane": {"keyGenerations": {"encryption": generation}}}));
    }

    /// Fails unless every API server, and one that starts now, can read all that is stored and all that any writes.
    async fn step(&mut self) {
        self.host.step().await;
        let pods: Vec<_> = (0..MAX_REPLICAS).map(|ordinal| self.host.pod(ordinal)).collect();
        let uids: BTreeSet<_> = pods.iter().map(|pod| pod.uid().to_owned()).filter(|uid| !uid.is_empty()).collect();
        let (configured, mut tenant) = (self.configured_keys(), self.tenant.lock());
        tenant.servers.retain(|uid, _| uids.contains(uid));
        for uid in uids {
            tenant.servers.entry(uid).or_insert_with(|| configured.clone());
        }
        let servers: Vec<&Vec<String>> = tenant.servers.values().chain([&configured]).collect();
        for key in tenant.secrets.values().chain(servers.iter().map(|keys| &keys[0])) {
            assert!(
                servers.iter().all(|keys| keys.contains(key)),
                "a key is missing: {}",
                self.host.condition(ROTATED)
            );
        }
    }

    async fn steps(&mut self, count: usize) {
        for _ in 0..count {
            self.step().await;
        }
    }

    async fn until(&mut self, reason: &str, words: &str) {
        for _ in 0..80 {
            self.step().await;
            let condition = self.host.condition(ROTATED);
            if condition["reason"] == reason && condition.text("message").contains(words) {
                return;
            }
        }
        panic!("it stays at {}", self.host.cluster()["status"]);
    }

    /// Until every API server has only one key, which is not `old`.
    async fn until_rotated(&mut self, generation: u32, old: &str) {
        self.until("Rotated", &format!("generation {generation}")).await;
        self.steps(MAX_REPLICAS + 1).await;
        let (key, tenant) = (self.key(), self.tenant.lock());
        assert_ne!(key, old);
        assert!(!tenant.servers.is_empty() && tenant.servers.values().all(|keys| keys.len() == 1 && keys[0] == key));
    }
}

#[tokio::test(start_paused = true)]
async fn every_secret_is_rewritten_once_over_several_tasks_and_the_old_key_is_kept_for_snapshots() {
    let mut fixture = Fixture::new(json!({}), 250).await;
    let (old, syncer) = (fixture.key(), fixture.host.syncer());
    assert!(fixture.host.condition(ROTATED).is_null());
    fixture.tenant.lock().is_compacted = true;
    fixture.ask(1);
    fixture.until_rotated(1, &old).await;
    assert_eq!(fixture.tenant.lock().patches, 250);
    assert_eq!(fixture.host.keys(&fixture.host.names.pki()).get("encryption.retired"), old);
    assert_eq!(fixture.host.syncer()["spec"], syncer["spec"]);
}

#[tokio::test(start_paused = true)]
async fn no_secret_becomes_unreadable_whatever_interrupts_a_rotation_and_whenever() {
    let mut fixture = Fixture::new(json!({"controlPlane": {"replicas": 3}}), 3).await;
    fixture.host.run_until("HighlyAvailable", "Ready").await;
    fixture.step().await;
    let mut generation = 0;
    for fault in ["leader", "secret", "stateful set", "lost CAs", "pause", "second request"] {
        for delay in [0, 2, 5, 9] {
            let old = fixture.key();
            generation += 1;
            fixture.ask(generation);
            fixture.steps(delay).await;
            match fault {
                "leader" => fixture.change_leader(),
                "secret" => fixture.host.api.refuse("PATCH", "/secrets/dev-pki", 503, "down"),
                "stateful set" => fixture.host.api.refuse("PATCH", "/statefulsets/", 503, "down"),
                "lost CAs" => fixture.host.api.remove(&SECRET.keyed(&fixture.host.names.cas())),
                "pause" => fixture.host.edit(json!({"paused": true})),
                _ => {
                    generation += 1;
                    fixture.ask(generation);
                }
            }
            fixture.steps(3).await;
            fixture.host.api.allow_all();
            fixture.host.edit(json!({"paused": false}));
            fixture.until_rotated(generation, &old).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_secret_that_cannot_be_rewritten_is_named_and_keeps_its_key() {
    for code in [403, 404, 500] {
        let mut fixture = Fixture::new(json!({}), 5).await;
        let old = fixture.key();
        fixture.tenant.lock().refused = Some(("s003", code));
        fixture.ask(1);
        fixture.until("RewriteFailed", "Secret app/s003").await;
        fixture.steps(5).await;
        fixture.host.assert_condition(ROTATED, "RewriteFailed", &code.to_string());
        assert!(!fixture.host.cluster().to_string().contains("password"));
        fixture.tenant.lock().refused = None;
        fixture.until_rotated(1, &old).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rotation_waits_while_no_api_server_runs_and_then_soon_holds_up_no_restore() {
    let mut fixture = Fixture::new(json!({}), 3).await;
    let old = fixture.key();
    fixture.host.annotate(SLEEP_REQUESTED, &fixture.host.now.to_string());
    fixture.host.run_until("Asleep", "Requested").await;
    fixture.ask(1);
    fixture.steps(5).await;
    assert_eq!((fixture.host.reason(ROTATED).as_str(), fixture.key()), ("Trusting", old.clone()));
    assert!(fixture.holds_up_restores());
    fixture.host.now += Duration::from_mins(5);
    assert!(!fixture.holds_up_restores());
    fixture.host.annotate(WAKE_REQUESTED, &fixture.host.now.to_string());
    fixture.until("Rewriting", "").await;
    assert!(fixture.holds_up_restores());
    fixture.until_rotated(1, &old).await;
    assert!(!fixture.holds_up_restores());
}

#[tokio::test(start_paused = true)]
async fn a_rotation_does_not_begin_while_a_backups_job_runs() {
    let s3 = json!({"endpoint": "https://s3.test", "bucket": "b", "credentialsSecretName": "s3"});
    let mut fixture = Fixture::new(json!({"backups": {"destination": {"s3": s3, "keySecretName": "key"}}}), 3).await;
    let old = fixture.key();
    fixture.host.api.put(&BACKUP.at("team", "a"), json!({"spec": {"clusterName": "dev"}}));
    fixture.step().await;
    let templates = fixture.host.templates();
    fixture.ask(1);
    fixture.steps(3).await;
    assert_eq!((fixture.host.reason(ROTATED).as_str(), fixture.host.api.list(JOB).len()), ("RotationPending", 1));
    assert_eq!(fixture.host.templates(), templates);
    fixture.host.end_job(3, "no such bucket");
    fixture.until_rotated(1, &old).await;
}

#[tokio::test(start_paused = true)]
async fn a_retired_key_that_a_restore_brings_back_is_replaced_again() {
    let mut fixture = Fixture::new(json!({}), 3).await;
    let (cas, old) = (fixture.host.names.cas(), fixture.key());
    let (stored, secrets) = (fixture.host.keys(&cas).base64(KEY), fixture.tenant.lock().secrets.clone());
    fixture.ask(1);
    fixture.until_rotated(1, &old).await;

    fixture.host.api.put(&SECRET.keyed(&cas), json!({"data": {KEY: stored}}));
    fixture.tenant.lock().secrets = secrets;
    fixture.host.step().await;
    assert_eq!(fixture.host.reason(ROTATED), "Trusting");
    fixture.until_rotated(1, &old).await;
}
