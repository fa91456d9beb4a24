//! What the tenant's users and the host's drains do meanwhile, and the record of what was acknowledged.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use serde_json::{Value, json};
use sublet_core::json::{Json, merge};
use sublet_core::kinds::pod::{is_finished, is_healthy};
use sublet_core::resource::{Address, CONFIG_MAP, POD, PVC, Resource, SECRET, SERVICE, STATEFUL_SET};
use sublet_runtime::api::Filter;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Stage;
use super::records::{Records, WRITER};
use super::report::Tally;
use crate::disruption::{APP, APP_LABEL, idle, protect, until_allows};

/// The pods of the StatefulSet that is evicted, and how many of them its budget needs.
pub const REPLICAS: usize = 3;
pub const FLOOR: usize = 2;
/// The name of a pod that no fault aims at, and of the ConfigMap and the Secret that it mounts.
pub const BYSTANDER: &str = "bystander";
const CHURN: &str = "churn";
/// How many pods, Services and claims of those that come and go are kept.
const POOL: usize = 3;
/// Base64, so that it suits a Secret too.
const CONTENT: &str = "eA==";

#[derive(Default)]
pub struct Ledger {
    /// What each object must hold.
    pub present: BTreeMap<Address, Value>,
    pub deleted: BTreeSet<Address>,
    pub writes: Tally,
    /// What each PVC, by its UID, must hold.
    pub records: BTreeMap<String, Records>,
}

/// What a backup that begins now must hold.
pub struct Checkpoint {
    present: BTreeMap<Address, Value>,
    deleted: BTreeSet<Address>,
}

impl Ledger {
    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint { present: self.present.clone(), deleted: self.deleted.clone() }
    }

    /// After a restore. `earlier` is all that had been created when the backup ended, and the rest must be gone.
    pub fn roll_back(&mut self, checkpoint: Checkpoint, earlier: &BTreeSet<Address>) {
        let undone = std::mem::replace(&mut self.present, checkpoint.present);
        self.deleted = checkpoint.deleted;
        self.deleted.extend(undone.into_keys().filter(|address| !earlier.contains(address)));
    }
}

fn claim_spec() -> Value {
    json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}})
}

/// A pod with this `app` label that mounts a ConfigMap and the bystander's Secret.
fn mounting(app: &str, map: &str) -> Value {
    idle(&json!({
        "metadata": {"labels": {"app": app}},
        "spec": {"volumes": [
            {"name": "map", "configMap": {"name": map}},
            {"name": "secret", "secret": {"secretName": BYSTANDER}},
        ]},
        "container": {"volumeMounts": [{"name": "map", "mountPath": "/map"}, {"name": "secret", "mountPath": "/secret"}]},
    }))
}

/// Failures are expected, and the ledger has counted those that matter.
async fn every(milliseconds: u64, calm: &CancellationToken, step: impl AsyncFn(usize) -> Result<()>) {
    let mut serial = 0;
    while !calm.is_cancelled() {
        let _ = step(serial).await;
        serial += 1;
        calm.run_until_cancelled(sleep(Duration::from_millis(milliseconds))).await;
    }
}

impl Stage {
    /// Creates what is there from start to end. A ReplicaSet would not do: it may delete pods of its own accord.
    pub(super) async fn furnish(&self) -> Result<()> {
        let space = &self.space;
        for resource in [CONFIG_MAP, SECRET] {
            self.create(resource, BYSTANDER, json!({})).await?;
        }
        self.create(POD, BYSTANDER, mounting(BYSTANDER, BYSTANDER)).await?;
        let writer = json!({"command": ["sh", "-c", WRITER], "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
        let spec = json!({
            "replicas": REPLICAS,
            "serviceName": APP,
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": {"app": APP}},
            "template": idle(&json!({"container": writer})),
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim_spec()}],
        });
        space.create(STATEFUL_SET, APP, json!({"spec": spec})).await?;
        protect(space, json!({"minAvailable": FLOOR})).await?;
        space.ready_pods("", REPLICAS + 1).await?;
        for claim in space.list(PVC, "").await? {
            self.ledger.lock().present.insert(PVC.of(&claim), claim.pick(&["metadata.uid"]));
        }
        until_allows(&self.tenant, space, 1).await.map(drop)
    }

    pub(super) async fn load(&self, calm: &CancellationToken) {
        let service = json!({"spec": {"selector": {"app": APP}, "ports": [{"port": 80}]}});
        let claim = json!({"spec": claim_spec()});
        tokio::join!(
            Box::pin(self.unless_paused(250, calm, async |serial| self.write(serial).await)),
            Box::pin(self.unless_paused(2000, calm, async |serial| self.turn_pod(serial).await)),
            Box::pin(self.unless_paused(2000, calm, async |serial| self.turn(SERVICE, serial, service.clone()).await)),
            Box::pin(self.unless_paused(5000, calm, async |serial| self.turn(PVC, serial, claim.clone()).await)),
            Box::pin(self.unless_paused(2000, calm, async |_| self.keep_bystander().await)),
            Box::pin(every(2000, calm, async |serial| self.evict(serial).await)),
            Box::pin(every(2000, calm, async |_| self.note_records().await)),
            Box::pin(every(2000, calm, async |_| self.follow_kubeconfig().await)),
        );
    }

    /// [`every`], for a step that writes to the tenant.
    async fn unless_paused(
        &self,
        milliseconds: u64,
        calm: &CancellationToken,
        step: impl AsyncFn(usize) -> Result<()>,
    ) {
        every(milliseconds, calm, async |serial| {
            let _writing = self.pause.read().await;
            Box::pin(step(serial)).await
        })
        .await;
    }

    pub(super) async fn create(&self, resource: Resource, name: &str, fields: Value) -> Result<()> {
        let address = self.space.at(resource, name);
        let reply = self.api().create(&address, &address.object(fields)).await;
        let mut ledger = self.ledger.lock();
        ledger.writes.count(reply.is_ok());
        ledger.present.insert(address, reply?.pick(&["metadata.uid", "metadata.creationTimestamp", "data"]));
        Ok(())
    }

    /// Creates the bystander again once it has rightly gone, since it has no controller.
    async fn keep_bystander(&self) -> Result<()> {
        let address = self.space.at(POD, BYSTANDER);
        let uid = self.ledger.lock().present.get(&address).map(|pod| pod.uid().to_owned()).unwrap_or_default();
        if !self.witness.lock().is_condemned(&uid) {
            return Ok(());
        }
        match self.api().get(&address).await? {
            None => self.create(POD, BYSTANDER, mounting(BYSTANDER, BYSTANDER)).await?,
            Some(pod) if is_finished(&pod) => self.api().delete(&address, pod.uid(), None).await.map(drop)?,
            Some(_) => {}
        }
        Ok(())
    }

    /// Each edit adds a key of its own, so that one that was given up on and lands late undoes no other.
    async fn write(&self, serial: usize) -> Result<()> {
        let key = format!("write-{serial}");
        let fields = json!({"data": {key.as_str(): CONTENT}});
        let address = match serial % 8 {
            0 => self.space.at(CONFIG_MAP, BYSTANDER),
            4 => self.space.at(SECRET, BYSTANDER),
            _ => return self.create(CONFIG_MAP, &key, fields).await,
        };
        let reply = self.api().merge(&address, &fields).await;
        let mut ledger = self.ledger.lock();
        ledger.writes.count(reply.is_ok());
        reply?;
        merge(ledger.present.entry(address).or_default(), &fields);
        Ok(())
    }

    /// Each pod has a ConfigMap of its own, whose copy must come and go with it.
    async fn turn_pod(&self, serial: usize) -> Result<()> {
        let map = format!("mounted-{serial}");
        self.create(CONFIG_MAP, &map, json!({"data": {"file": CONTENT}})).await?;
        self.turn(POD, serial, mounting(CHURN, &map)).await
    }

    /// Deletes the oldest of a pool and adds one. The list also finds those whose creation went unanswered.
    async fn turn(&self, resource: Resource, serial: usize, mut fields: Value) -> Result<()> {
        let mut pool = self.api().list(resource, &self.space.name, Filter::labels(&format!("app={CHURN}"))).await?;
        pool.retain(|object| !object.is_terminating());
        for old in pool.iter().rev().skip(POOL - 1) {
            let address = resource.of(old);
            self.witness.lock().condemn(old.uid());
            let reply = self.api().delete(&address, old.uid(), None).await;
            let mut ledger = self.ledger.lock();
            ledger.writes.count(reply.is_ok());
            reply?;
            ledger.deleted.insert(address);
        }
        fields.set_label("app", CHURN);
        self.create(resource, &format!("{CHURN}-{serial:05}"), fields).await
    }

    /// Asks the host for two pods at once, which is one more than the budget ever allows.
    async fn evict(&self, serial: usize) -> Result<()> {
        let (host, labels) = (&self.tenant.host, format!("{APP_LABEL},{}", self.copies()));
        let mut copies = host.api.list(POD, &self.tenant.id, Filter::labels(&labels)).await?;
        copies.retain(is_healthy);
        let chosen = copies.iter().cycle().skip(serial % REPLICAS).take(copies.len().min(2));
        join_all(chosen.map(|copy| self.evict_copy(copy))).await;
        Ok(())
    }

    pub(super) async fn evict_copy(&self, copy: &Value) {
        // Every pod is on its way out, so there is no budget to keep.
        if self.witness.lock().is_sweeping() {
            return;
        }
        self.witness.lock().ask(copy);
        let answer = self.tenant.host.evict(copy, json!({"preconditions": {"uid": copy.uid()}})).await;
        self.witness.lock().hear(copy, answer.err().map(|error| error.to_string()).as_deref());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restore_keeps_the_writes_before_its_backup_and_undoes_those_after() {
        let [before, during, after] = ["before", "during", "after"].map(|name| CONFIG_MAP.at("shop", name));
        let mut ledger = Ledger::default();
        ledger.present.insert(before.clone(), json!({}));
        let checkpoint = ledger.checkpoint();
        ledger.present.insert(during, json!({}));
        let earlier: BTreeSet<Address> = ledger.present.keys().cloned().collect();
        ledger.present.insert(after.clone(), json!({}));
        ledger.deleted.insert(before.clone());
        ledger.roll_back(checkpoint, &earlier);
        assert_eq!(ledger.present, BTreeMap::from([(before, json!({}))]));
        assert_eq!(ledger.deleted, BTreeSet::from([after]));
    }
}
