//! What a flooding tenant costs its neighbour, and what unused objects cost its own syncer.

use std::cell::Cell;

use anyhow::{Result, anyhow};
use http::Method;
use serde_json::{Value, json};
use sublet_core::resource::{POD, SECRET};
use sublet_runtime::api;

use super::batch::{Batch, from_clients, oversized, unsynced};
use super::figures::{BESIDE_FLOOD, SECRETS_SYNCER, Sample};
use super::process::syncer_memory;
use super::stage::{Stage, renew_syncer, settle};
use crate::{Space, Tenant};

const SECRETS: u32 = 10_000;
const SECRET_BYTES: usize = 1024;
const PODS_A_RUN: u32 = 20;
/// The flood deletes a pod only after this many more, or the syncer might never see it.
const STANDING_PODS: u32 = 200;

pub async fn measure(stage: &Stage) -> Result<Vec<Sample>> {
    let (_, quiet) = stage.tenant().await?;
    let (noisy, space) = stage.new_tenant().await?;
    let mut samples = store_secrets(stage, &noisy, &space).await?;
    let runs = || round_trips(stage, quiet, stage.runs, PODS_A_RUN);

    let calm = runs().await?;
    let contained = noisy.space("contained").await?;
    let floors = Flood::new(&contained, unsynced()).during(STANDING_PODS, runs()).await?;

    let flooded = Flood::new(&space, oversized()).during(STANDING_PODS, runs()).await?;
    let flooded = flooded.into_iter().zip(calm).zip(floors);
    samples.extend(flooded.map(|((time, calm), floor)| BESIDE_FLOOD.beside(time, calm).above(floor)));
    Ok(samples)
}

/// Creates and deletes pods as fast as the tenant answers.
struct Flood<'a> {
    space: &'a Space,
    pod: Value,
    made: Cell<u32>,
}

impl<'a> Flood<'a> {
    fn new(space: &'a Space, pod: Value) -> Self {
        Self { space, pod, made: Cell::new(0) }
    }

    /// Floods while `work` runs, which starts after `lead` pods.
    async fn during<T>(&self, lead: u32, work: impl Future<Output = Result<T>>) -> Result<T> {
        from_clients(lead, |_| self.churn()).await?;
        tokio::select! {
            result = Box::pin(work) => result,
            ended = from_clients(u32::MAX, |_| self.churn()) => ended.and(Err(anyhow!("the flood ended"))),
        }
    }

    /// Creates one pod and deletes an old one.
    async fn churn(&self) -> Result<()> {
        let (client, address) = (&self.space.cluster.api, |index: u32| self.space.at(POD, &format!("flood-{index}")));
        let index = self.made.replace(self.made.get() + 1);
        let new = address(index);
        unless_throttled(client.create(&new, &new.object(self.pod.clone())).await)?;
        if let Some(old) = index.checked_sub(STANDING_PODS) {
            let deleted = client.call(Method::DELETE, &address(old).path(), "application/json", &Value::Null).await;
            unless_throttled(api::ignore_not_found(deleted))?;
        }
        Ok(())
    }
}

/// The first run measures the syncer that watched the Secrets come, and each later one a new syncer that lists them.
async fn store_secrets(stage: &Stage, tenant: &Tenant, space: &Space) -> Result<Vec<Sample>> {
    settle(tenant).await?;
    let without = syncer_memory(tenant).await?;
    from_clients(SECRETS, |index| async move {
        let fields = json!({"stringData": {"value": "x".repeat(SECRET_BYTES)}});
        space.create(SECRET, &format!("unused-{index}"), fields).await.map(drop)
    })
    .await?;
    settle(tenant).await?;
    let mut samples = vec![SECRETS_SYNCER.beside(syncer_memory(tenant).await?, without)];
    for _ in 1..stage.runs {
        renew_syncer(tenant).await?;
        samples.push(SECRETS_SYNCER.beside(syncer_memory(tenant).await?, without));
    }
    Ok(samples)
}

/// The median of each run, in milliseconds.
async fn round_trips(stage: &Stage, space: &Space, runs: u32, pods: u32) -> Result<Vec<f64>> {
    let batch = Batch::new(&stage.host, space).await?;
    let mut medians = Vec::new();
    for run in 0..runs {
        medians.push(batch.one_at_a_time(run * pods..(run + 1) * pods).await?.round_trip);
    }
    batch.clear().await?;
    Ok(medians)
}

/// A flood carries on when it is told to slow down.
fn unless_throttled<T>(reply: api::Result<T>) -> Result<()> {
    match reply {
        Err(error) if error.code() != Some(429) => Err(error.into()),
        _ => Ok(()),
    }
}
