//! Timing that is finer than the tests' waiting: watches that note when they first see something, and a fast poll.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::Resource;
use sublet_runtime::cache::{Cache, Keep, Notice};
use tokio::sync::watch::Sender;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{Cluster, eventually};

/// The label that tells the objects of one measurement from all others, on either side.
pub const BATCH: &str = "bench.sublet.test/batch";
/// The label that numbers them. Labels are all that a pod and its copy are sure to share, whatever made the copy.
pub const INDEX: &str = "bench.sublet.test/index";

const PATIENCE: Duration = Duration::from_mins(2);
const POLL_PERIOD: Duration = Duration::from_millis(20);

/// When each object of a batch first passed a test.
pub struct Watch {
    what: &'static str,
    cache: Arc<Cache>,
    sightings: Sender<HashMap<u32, Instant>>,
    _task: AbortOnDropHandle<()>,
}

impl Watch {
    /// `what` says what `test` looks for, as in "reached the host".
    pub async fn start(
        cluster: &Cluster,
        resource: Resource,
        batch: &str,
        what: &'static str,
        test: fn(&Value) -> bool,
    ) -> Result<Self> {
        let sightings = Sender::new(HashMap::<u32, Instant>::new());
        let notes = sightings.clone();
        let listener = move |notice: Notice<'_>| {
            if let Notice::Changed(object) = notice
                && test(object)
                && let Some(index) = object.label(INDEX).and_then(|index| index.parse::<u32>().ok())
            {
                notes.send_modify(|seen| {
                    seen.entry(index).or_insert_with(Instant::now);
                });
            }
        };
        let labels = format!("{BATCH}={batch}");
        let cache = Arc::new(Cache::new(resource, "", &labels, Keep::Trimmed(trim), Box::new(listener)));
        let (running, api) = (cache.clone(), cluster.api.clone());
        let task = AbortOnDropHandle::new(tokio::spawn(async move { running.run(&api).await }));
        let synced = timeout(PATIENCE, cache.synced()).await;
        synced.with_context(|| cache.failure().unwrap_or_else(|| format!("cannot list {}", resource.plural)))?;
        Ok(Self { what, cache, sightings, _task: task })
    }

    /// Waits for the object with this index.
    pub async fn one(&self, index: u32) -> Result<Instant> {
        self.all(index..index + 1).await
    }

    /// Waits for the objects with these indices, and returns the time of the last.
    pub async fn all(&self, indices: std::ops::Range<u32>) -> Result<Instant> {
        let mut sightings = self.sightings.subscribe();
        let mut missing = indices.clone().peekable();
        let complete = sightings.wait_for(|seen| {
            while missing.next_if(|index| seen.contains_key(index)).is_some() {}
            missing.peek().is_none()
        });
        let seen = timeout(PATIENCE, complete).await.with_context(|| {
            let (count, kind) = (self.sightings.borrow().len(), self.cache.resource().plural);
            format!("after {PATIENCE:?}, only {count} {kind} had {}", self.what)
        })??;
        indices.filter_map(|index| seen.get(&index).copied()).max().context("nothing was waited for")
    }

    /// The names of all the batch's objects, numbered or not.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.cache.keys().into_iter().map(|key| key.name)
    }

    pub async fn until_empty(&self) -> Result<()> {
        eventually(&format!("the benchmark's {} are gone", self.cache.resource().plural), async || {
            let left = self.cache.keys().len();
            ensure!(left == 0, "{left} are left");
            Ok(())
        })
        .await
    }
}

/// The benchmark shares its cores with what it measures, so it keeps only what a test reads.
fn trim(object: &mut Value) {
    let metadata = ["metadata.name", "metadata.labels", "metadata.deletionTimestamp"];
    let rest = ["spec.taints", "spec.unschedulable", "status.conditions", "status.phase"];
    *object = object.pick(&[&metadata[..], &rest].concat());
}

/// [`eventually`] at a short, even period, for a wait that is itself the figure.
pub async fn poll<T>(what: &str, mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match check().await {
            Err(_) if began.elapsed() < PATIENCE => sleep(POLL_PERIOD).await,
            result => return result.with_context(|| format!("gave up waiting until {what}")),
        }
    }
}
