//! The namespace `team` with the pool `ci`, and an operator that reconciles when it is told to.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::COMPONENT;
use sublet_core::resource::{
    Address, CLASS, NAMESPACE, SECRET, VIRTUAL_CLUSTER, VIRTUAL_CLUSTER_CLAIM, VIRTUAL_CLUSTER_POOL,
};
use sublet_core::sleep::SLEEP_REQUESTED;
use sublet_crds::CLAIM_UID_LABEL;
use sublet_runtime::api::Api;
use sublet_testing::{FakeApi, settle};
use tokio_util::task::AbortOnDropHandle;

use crate::apply::Applier;
use crate::options::Install;
use crate::pools::controller::Controller;
use crate::store::Store;

/// When the fake API server says that everything was created.
pub const CREATED: &str = "2026-01-01T00:00:00Z";

pub struct Operator {
    pub controller: Controller,
    pub watches: AbortOnDropHandle<()>,
}

pub struct World {
    pub api: FakeApi,
    pub now: Timestamp,
    pub operator: Operator,
}

pub fn pool() -> Address {
    VIRTUAL_CLUSTER_POOL.at("team", "ci")
}

pub fn claim(name: &str) -> Address {
    VIRTUAL_CLUSTER_CLAIM.at("team", name)
}

pub fn secret(owner: &str) -> Address {
    SECRET.at("team", &format!("{owner}-kubeconfig"))
}

impl Operator {
    pub fn new(api: &FakeApi) -> Self {
        let store = Arc::new(Store::new(Install::default()));
        let (shared, connection) = (store.clone(), Api::from_client(api.other_connection().client()));
        let watches = AbortOnDropHandle::new(tokio::spawn(async move { shared.watch(&connection).await }));
        Self { controller: Controller::new(Applier::new(Api::from_client(api.client()), store)), watches }
    }
}

impl World {
    pub fn new(spec: Value, class: Value) -> Self {
        let api = FakeApi::default();
        api.put(&NAMESPACE.at("", "team"), json!({}));
        let world = Self { operator: Operator::new(&api), api, now: CREATED.parse().unwrap() };
        world.edit(&CLASS.at("", "default"), json!({"namespaceSelector": {}}));
        world.edit(&CLASS.at("", "default"), class);
        world.edit(&pool(), spec);
        world
    }

    pub async fn full(spec: Value, class: Value) -> Self {
        let mut world = Self::new(spec, class);
        world.run().await;
        world.assert_ready(&pool(), "Ready", "");
        world
    }

    pub fn edit(&self, address: &Address, spec: impl Into<Value>) {
        self.api.put(address, json!({"spec": spec.into()}));
    }

    pub fn add_claim(&self, name: &str) -> Address {
        self.edit(&claim(name), json!({"poolName": "ci"}));
        claim(name)
    }

    pub async fn reconcile(&self) {
        settle().await;
        self.operator.controller.reconcile("team", self.now).await;
        settle().await;
    }

    /// The host's work, a second, and a reconcile.
    pub async fn step(&mut self) {
        self.api.collect_garbage();
        self.tenants().iter().for_each(|tenant| self.start(tenant));
        self.now += Duration::from_secs(1);
        self.reconcile().await;
    }

    /// Until nothing changes any more.
    pub async fn run(&mut self) {
        for _ in 0..50 {
            let before = self.api.revision();
            self.step().await;
            if self.api.revision() == before {
                return;
            }
        }
        panic!("it does not settle: {}", self.get(&pool())["status"]);
    }

    /// Gives a tenant the status and the Secret that it would have in the end.
    pub fn start(&self, tenant: &Value) {
        let asked = tenant.time("status.sleep.sleptAt");
        let slept = tenant.annotation(SLEEP_REQUESTED).map(|time| time.parse::<Timestamp>().unwrap());
        let (reason, phase) = if slept.is_some() { ("Asleep", "Asleep") } else { ("Ready", "Awake") };
        let conditions = [condition("Ready", true, reason), condition("Asleep", slept.is_some(), phase)];
        let sleep = slept.or(asked).map(|time| json!({"phase": phase, "sleptAt": time}));
        let generation = tenant.int("metadata.generation");
        let status =
            json!({"observedGeneration": generation, "version": "1.34.0", "conditions": conditions, "sleep": sleep});
        self.api.put(&VIRTUAL_CLUSTER.of(tenant), json!({"status": status}));
        if self.api.get(&secret(tenant.name())).is_none() {
            let owners = [VIRTUAL_CLUSTER.owner(tenant.name(), tenant.uid(), true)];
            let metadata = json!({"labels": {COMPONENT: "control-plane"}, "ownerReferences": owners});
            // Any eight letters and digits are base64.
            let value = format!("A{}", tenant.name().rsplit('-').next().unwrap());
            self.api.put(&secret(tenant.name()), json!({"metadata": metadata, "data": {"value": value}}));
        }
    }

    pub fn get(&self, address: &Address) -> Value {
        self.api.get(address).unwrap_or_default()
    }

    pub fn tenants(&self) -> Vec<Value> {
        self.api.list(VIRTUAL_CLUSTER)
    }

    pub fn spares(&self) -> Vec<Value> {
        self.tenants().into_iter().filter(|tenant| tenant.label(CLAIM_UID_LABEL).is_none()).collect()
    }

    pub fn tenant_of(&self, holder: &Address) -> Value {
        self.get(&VIRTUAL_CLUSTER.at("team", self.get(holder).text("status.virtualClusterName")))
    }

    /// Ready, asleep, starting, outdated and claimed.
    pub fn counts(&self) -> [i64; 5] {
        ["ready", "asleep", "starting", "outdated", "claimed"]
            .map(|field| self.get(&pool())["status"].int(field).unwrap())
    }

    #[track_caller]
    pub fn assert_ready(&self, address: &Address, reason: &str, words: &str) {
        let ready = self.get(address).condition("Ready").cloned().unwrap_or_default();
        assert!(ready["reason"] == reason && ready.text("message").contains(words), "{address}: {ready}");
    }

    /// The operator's writes since this was last asked, without Events.
    pub fn writes(&self) -> Vec<String> {
        self.api
            .requests()
            .into_iter()
            .filter(|request| !request.starts_with("GET") && !request.contains("/events"))
            .collect()
    }
}

pub fn condition(type_: &str, is_true: bool, reason: &str) -> Value {
    let status = if is_true { "True" } else { "False" };
    json!({"type": type_, "status": status, "reason": reason, "message": "why", "lastTransitionTime": CREATED})
}
