//! How long `kubectl drain` takes over a node of tenant pods.

use std::collections::HashSet;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::kinds::pod::is_finished;
use sublet_core::resource::{DEPLOYMENT, POD};

use super::batch::{Batch, sleeper};
use super::figures::{DRAIN, Sample};
use super::floor::Relay;
use super::stage::{Stage, settle};
use super::watch::{BATCH, Watch, poll};
use crate::nodes::{NODES, Restore};
use crate::{Space, eventually};

const PODS: u32 = 50;
const NODE: &str = NODES[NODES.len() - 1];

pub async fn measure(stage: &Stage) -> Result<Vec<Sample>> {
    let (_, space) = stage.tenant().await?;
    let _restore = Restore::new(&stage.host);
    let mut samples = Vec::new();
    for _ in 0..stage.runs {
        let baseline = seconds_to_drain(stage, &stage.direct).await?;
        let seconds = seconds_to_drain(stage, space).await?;
        samples.push(DRAIN.beside(seconds, baseline).above(least_seconds(stage, space).await?));
    }
    Ok(samples)
}

/// The pods are tied to the node, so that the start of their replacements is not timed.
fn template(batch: &Batch<'_>) -> Value {
    let mut template = sleeper(1);
    template.set_label(BATCH, batch.name.as_str());
    template.set("spec.nodeSelector", json!({"kubernetes.io/hostname": NODE}));
    template
}

async fn timed_drain(stage: &Stage, batch: &Batch<'_>, flags: &[&str]) -> Result<f64> {
    let there = batch.on_host().await?.iter().filter(|pod| pod.text("spec.nodeName") == NODE).count();
    ensure!(there == PODS as usize, "{NODE} has {there} of the {PODS} pods");
    // The Events of the pods' start are still being retold.
    settle(&stage.tenant().await?.0).await?;
    let began = Instant::now();
    stage.host.drain(NODE, &[&["--pod-selector", &batch.selector()], flags].concat()).await?;
    Ok(began.elapsed().as_secs_f64())
}

async fn seconds_to_drain(stage: &Stage, space: &Space) -> Result<f64> {
    let host = &stage.host;
    let batch = Batch::new(host, space).await?;
    space.deploy(&batch.name, PODS as usize, template(&batch)).await?;
    let seconds = timed_drain(stage, &batch, &[]).await?;
    space.delete(DEPLOYMENT, &batch.name).await?;
    batch.clear().await?;
    host.cordon(NODE, false).await?;
    Ok(seconds)
}

/// Drains the bare twins of a tenant's Deployment, while the benchmark stands in for the syncer.
async fn least_seconds(stage: &Stage, space: &Space) -> Result<f64> {
    let (host, relay) = (&stage.host, Relay::new(stage, space).await?);
    let originals = deploy_with_twins(&relay).await?;
    let stopping = Watch::start(host, POD, &relay.twins.name, "begun to stop", Value::is_terminating).await?;
    let stopped = Watch::start(host, POD, &relay.twins.name, "stopped", is_finished).await?;
    let see_out = async |(pod, index): (&Value, u32)| {
        stopping.one(index).await?;
        space.cluster.evict(pod, json!({})).await?;
        stopped.one(index).await?;
        relay.set_status(pod.name(), json!({"phase": "Failed"})).await?;
        space.cluster.api.delete(&POD.of(pod), pod.uid(), Some(0)).await?;
        anyhow::Ok(())
    };
    let (seconds, ..) = tokio::try_join!(
        timed_drain(stage, &relay.twins, &["--force"]),
        try_join_all(originals.iter().zip(0..).map(see_out)),
        carry_replacements(&relay, &originals),
    )?;
    space.delete(DEPLOYMENT, &relay.originals.name).await?;
    relay.clear().await?;
    host.cordon(NODE, false).await?;
    Ok(seconds)
}

/// Returns the originals. The syncer leaves them alone, since they claim to run on a node that neither side has.
async fn deploy_with_twins(relay: &Relay<'_>) -> Result<Vec<Value>> {
    let Relay { originals, twins } = relay;
    let (space, mut unsynced) = (originals.space, template(originals));
    unsynced.set("spec.schedulerName", "absent");
    let spec = json!({"replicas": PODS, "selector": {"matchLabels": unsynced.labels()}, "template": unsynced});
    space.create(DEPLOYMENT, &originals.name, json!({"spec": spec})).await?;
    twins.run(PODS, &template(twins)).await?;
    let pods = eventually("the Deployment has its pods", async || {
        let pods = space.list(POD, &originals.selector()).await?;
        ensure!(pods.len() == PODS as usize, "it has {}", pods.len());
        Ok(pods)
    })
    .await?;
    for (pod, twin) in pods.iter().zip(twins.on_host().await?) {
        relay.set_status(pod.name(), twin["status"].clone()).await?;
    }
    // Last, because the tenant collects such pods after 40 s.
    for pod in &pods {
        let binding = json!({"metadata": {"name": pod.name()}, "target": {"kind": "Node", "name": originals.name}});
        space.cluster.api.create(&POD.of(pod).part("binding"), &binding).await?;
    }
    Ok(pods)
}

async fn carry_replacements(relay: &Relay<'_>, originals: &[Value]) -> Result<()> {
    let mut known: HashSet<_> = originals.iter().map(|pod| pod.name().to_owned()).collect();
    for index in PODS..2 * PODS {
        let new = async || relay.originals.verdicts.names().find(|name| !known.contains(name)).context("none is new");
        let name = poll("a pod is replaced", new).await?;
        relay.twins.create(index, template(&relay.twins)).await?;
        relay.carry_verdict(index, &name).await?;
        known.insert(name);
    }
    Ok(())
}
