//! The new VirtualCluster: created, paused while it is filled, started, and deleted by a rollback.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::{self, TenantId};
use sublet_core::resource::{DEPLOYMENT, Key, NAMESPACE, POD, VIRTUAL_CLUSTER};
use sublet_runtime::api::{Api, Filter};

use super::import;
use super::inventory::Item;
use super::journal::Journal;
use super::waiter::{Waiter, done_if};
use crate::wait;

/// Annotation on a syncer's pod.
pub const PAUSED: &str = "sublet.dev/paused";

/// The fields that wait for the start. Manifests could run workloads, and a route could take the vcluster's clients.
fn withheld(cluster: &Value) -> Vec<&'static str> {
    let is_routed = !matches!(cluster.text("spec.expose.type"), "NodePort" | "LoadBalancer");
    ["spec.bootstrap", "spec.sleep", "spec.backups"].into_iter().chain(is_routed.then_some("spec.expose")).collect()
}

async fn until_ready(host: &Api, key: &Key, waiter: Waiter) -> Result<()> {
    waiter.until(async || wait::ready(&host.get(&VIRTUAL_CLUSTER.keyed(key)).await?.unwrap_or_default())).await
}

/// The VirtualCluster, if it is the one that this migration has created.
pub async fn find(host: &Api, journal: &Journal) -> Result<Option<Value>> {
    Ok(host.get(&VIRTUAL_CLUSTER.keyed(&journal.tenant())).await?.filter(|found| journal.owns(found)))
}

pub async fn create(host: &Api, journal: &Journal, waiter: Waiter) -> Result<()> {
    let mut cluster = journal.cluster.clone();
    for field in withheld(&journal.cluster) {
        cluster.unset(field);
    }
    for item in journal.prerequisites.iter().chain([&Item::new(VIRTUAL_CLUSTER, cluster)]) {
        let address = item.address();
        let found = import::create(host, &address, &item.object).await;
        let found = found.with_context(|| format!("cannot create {address}"))?;
        ensure!(journal.owns(&found), "{address} exists, and is not of this migration");
    }
    until_ready(host, &journal.tenant(), waiter).await
}

/// Waits until no syncer is left that would create a copy. A paused one still allocates Services' addresses.
pub async fn pause(host: &Api, home: &str, key: &Key, waiter: Waiter) -> Result<()> {
    host.merge(&VIRTUAL_CLUSTER.keyed(key), &json!({"spec": {"paused": true}})).await?;
    let id = TenantId::of(key);
    let labels = format!("{}={id},{}=syncer", names::TENANT, names::COMPONENT);
    let is_paused = |pod: &Value| pod.annotation(PAUSED) == Some("true");
    let check = async || {
        let syncer = host.get(&DEPLOYMENT.at(home, id.as_str())).await?;
        let is_rolled_out = syncer.is_none_or(|syncer| {
            is_paused(syncer.at("spec.template"))
                && syncer.is_observed()
                && syncer.int("status.replicas") == syncer.int("status.updatedReplicas")
        });
        let mut pods = host.list(POD, home, Filter::labels(&labels)).await?;
        pods.retain(|pod| !is_paused(pod) && !sublet_core::workload::is_finished(pod));
        Ok(done_if(is_rolled_out && pods.is_empty(), format!("the syncer of {key} to pause")))
    };
    waiter.until(check).await
}

pub async fn start(host: &Api, journal: &Journal, waiter: Waiter) -> Result<()> {
    let mut patch = journal.cluster.pick(&withheld(&journal.cluster));
    patch.set("spec.paused", false);
    host.merge(&VIRTUAL_CLUSTER.keyed(&journal.tenant()), &patch).await?;
    until_ready(host, &journal.tenant(), waiter).await
}

/// It does not wait. The workload namespace can take minutes to go, and the source need not be down for those.
pub async fn delete(host: &Api, journal: &Journal) -> Result<()> {
    if let Some(cluster) = find(host, journal).await?.filter(|cluster| !cluster.is_terminating()) {
        let address = VIRTUAL_CLUSTER.of(&cluster);
        host.merge(&address, &json!({"spec": {"deletionProtection": false, "deletionPolicy": "Delete"}})).await?;
        host.delete(&address, cluster.uid(), None).await?;
    }
    Ok(())
}

/// Waits until the deleted tenant is gone, and then deletes what was created for it.
pub async fn clean_up(host: &Api, journal: &Journal, waiter: Waiter) -> Result<()> {
    if let Some(cluster) = find(host, journal).await? {
        waiter.remove(host, &VIRTUAL_CLUSTER.of(&cluster), cluster.uid()).await?;
    }
    let workloads = NAMESPACE.at("", TenantId::of(&journal.tenant()).as_str());
    let is_gone = async || {
        let is_leaving = host.get(&workloads).await?.is_some_and(|found| found.is_terminating());
        Ok(done_if(!is_leaving, format!("{workloads} to go")))
    };
    waiter.until(is_gone).await?;
    for address in journal.prerequisites.iter().map(Item::address) {
        if let Some(found) = host.get(&address).await?.filter(|found| journal.owns(found)) {
            waiter.remove(host, &address, found.uid()).await?;
        }
    }
    Ok(())
}
