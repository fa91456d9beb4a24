//! The pods of one measurement. The same code makes them in a tenant and, for the baseline, on the host.

use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::POD;
use sublet_runtime::api::Filter;

use super::figures::median_milliseconds;
use super::watch::{BATCH, INDEX, Watch};
use crate::{Cluster, Space, pod, unique};

/// How many requests a burst keeps in flight.
pub const CLIENTS: usize = 16;

/// One figure, up to each of the two ends.
pub struct Legs {
    /// Until the host shows the pod.
    pub arrival: f64,
    /// Until the cluster that it was created in shows the host scheduler's verdict.
    pub round_trip: f64,
}

impl Legs {
    /// Median times in milliseconds. `send` makes one pod, and returns when it reached each end.
    pub async fn medians(indices: Range<u32>, send: impl AsyncFn(u32) -> Result<[Instant; 2]>) -> Result<Self> {
        let (mut arrivals, mut round_trips) = (Vec::new(), Vec::new());
        for index in indices {
            let began = Instant::now();
            let [arrived, returned] = send(index).await?;
            arrivals.push(arrived.duration_since(began));
            round_trips.push(returned.duration_since(began));
        }
        Ok(Self { arrival: median_milliseconds(&arrivals)?, round_trip: median_milliseconds(&round_trips)? })
    }

    /// Rates in pods a second, from the first request to the last pod.
    pub async fn rates(began: Instant, count: u32, arrivals: &Watch, verdicts: &Watch) -> Result<Self> {
        let rate = |last: Instant| f64::from(count) / last.duration_since(began).as_secs_f64();
        Ok(Self { arrival: rate(arrivals.all(0..count).await?), round_trip: rate(verdicts.all(0..count).await?) })
    }
}

pub struct Batch<'a> {
    pub name: String,
    pub space: &'a Space,
    host: &'a Cluster,
    pub arrivals: Watch,
    pub verdicts: Watch,
}

/// A pod that no node fits, so that no container runtime is timed.
pub fn oversized() -> Value {
    pod("true", json!({"container": {"resources": {"requests": {"cpu": "1000"}}}}))
}

/// A pod that stays in its tenant, awaiting a scheduler there.
pub fn unsynced() -> Value {
    let mut pod = oversized();
    pod.set("spec.schedulerName", "absent");
    pod
}

/// A pod that runs, and uses all of its grace period.
pub fn sleeper(grace_seconds: u32) -> Value {
    pod("exec sleep 3600", json!({"spec": {"terminationGracePeriodSeconds": grace_seconds}}))
}

/// Does `work` for each index below `count`, from [`CLIENTS`] clients.
pub async fn from_clients<F: Future<Output = Result<()>>>(count: u32, work: impl FnMut(u32) -> F) -> Result<()> {
    stream::iter(0..count).map(work).buffer_unordered(CLIENTS).try_collect().await
}

fn has_verdict(pod: &Value) -> bool {
    pod.condition("PodScheduled").is_some_and(|condition| condition["reason"] == "Unschedulable")
}

impl<'a> Batch<'a> {
    pub async fn new(host: &'a Cluster, space: &'a Space) -> Result<Self> {
        let name = unique("bench");
        let arrivals = Watch::start(host, POD, &name, "reached the host", |_| true).await?;
        let verdicts = Watch::start(&space.cluster, POD, &name, "the scheduler's verdict", has_verdict).await?;
        Ok(Self { name, space, host, arrivals, verdicts })
    }

    pub fn selector(&self) -> String {
        format!("{BATCH}={}", self.name)
    }

    pub async fn create(&self, index: u32, mut fields: Value) -> Result<()> {
        fields.set_label(BATCH, self.name.as_str());
        fields.set_label(INDEX, index.to_string());
        self.space.create(POD, &format!("{}-{index}", self.name), fields).await?;
        Ok(())
    }

    /// The batch's pods as the host has them: copies, or the pods themselves.
    pub async fn on_host(&self) -> Result<Vec<Value>> {
        Ok(self.host.api.list(POD, "", Filter::labels(&self.selector())).await?)
    }

    /// Creates one pod, and returns when the host showed it.
    pub async fn arrival(&self, index: u32) -> Result<Instant> {
        self.create(index, oversized()).await?;
        self.arrivals.one(index).await
    }

    /// Creates each pod when the last has its verdict.
    pub async fn one_at_a_time(&self, indices: Range<u32>) -> Result<Legs> {
        Legs::medians(indices, async |index| Ok([self.arrival(index).await?, self.verdicts.one(index).await?])).await
    }

    pub async fn burst(&self, count: u32) -> Result<Legs> {
        let began = Instant::now();
        from_clients(count, |index| self.create(index, oversized())).await?;
        Legs::rates(began, count, &self.arrivals, &self.verdicts).await
    }

    /// Creates pods that run, and waits until they are Ready.
    pub async fn run(&self, count: u32, fields: &Value) -> Result<()> {
        from_clients(count, |index| self.create(index, fields.clone())).await?;
        let count = usize::try_from(count)?;
        self.space.ready_pods(&self.selector(), count).await?;
        let found = self.on_host().await?.len();
        ensure!(found == count, "the host has {found} pods with {}, not {count}", self.selector());
        Ok(())
    }

    /// Deletes the pods, and waits until both sides are rid of them.
    pub async fn clear(self) -> Result<()> {
        let path = format!("{}?labelSelector={}", POD.path(&self.space.name), self.selector());
        self.space.cluster.api.call(Method::DELETE, &path, "application/json", &Value::Null).await?;
        self.verdicts.until_empty().await?;
        self.arrivals.until_empty().await
    }
}
