//! Waits for conditions, and does writes side by side.

use std::time::Duration;

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::{Address, Resource};
use sublet_runtime::api::{self, Api, Filter};
use tokio::time::{Instant, sleep};

use crate::output;
use crate::wait::Step;

/// Most waits are for one write of a controller, so the first checks come sooner.
const FIRST_PERIOD: Duration = Duration::from_millis(25);
const PERIOD: Duration = Duration::from_millis(250);
/// A shorter wait is not mentioned.
const QUIET: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 8;
const WAITING_AT_ONCE: usize = 32;

/// How long a wait may take. Zero is for ever.
#[derive(Clone, Copy)]
pub struct Waiter(pub Duration);

pub fn done_if(is_done: bool, awaited: impl std::fmt::Display) -> Step {
    if is_done { Step::Done } else { Step::Waiting(format!("waiting for {awaited}")) }
}

/// The results are in the order of the work.
pub async fn all<T>(work: impl IntoIterator<Item = impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    stream::iter(work).buffered(AT_ONCE).try_collect().await
}

/// For work that mostly waits for the host. One that is slow holds up no other.
pub async fn all_waiting(work: impl IntoIterator<Item = impl Future<Output = Result<()>>>) -> Result<()> {
    stream::iter(work).buffer_unordered(WAITING_AT_ONCE).try_collect().await
}

impl Waiter {
    pub async fn until(self, mut check: impl AsyncFnMut() -> Result<Step>) -> Result<()> {
        let (began, mut said) = (Instant::now(), String::new());
        loop {
            let state = match check().await {
                Ok(Step::Done) => return Ok(()),
                Ok(Step::Waiting(state)) => state,
                Err(error) if error.downcast_ref().is_some_and(api::Error::is_transient) => format!("{error:#}"),
                Err(error) => return Err(error),
            };
            if !self.0.is_zero() && began.elapsed() > self.0 {
                bail!("gave up after {:?}: {state}", self.0);
            } else if began.elapsed() > QUIET && state != said {
                output::note(&format!("  {state}"));
                said = state;
            }
            sleep((began.elapsed() / 2).clamp(FIRST_PERIOD, PERIOD)).await;
        }
    }

    /// Deletes an object, and waits until it is gone. A successor of its name stays.
    pub async fn remove(self, api: &Api, address: &Address, uid: &str) -> Result<()> {
        api.delete(address, uid, None).await?;
        self.until(async || {
            let is_gone = api.get(address).await?.is_none_or(|found| found.uid() != uid);
            Ok(done_if(is_gone, format!("{address} to go")))
        })
        .await
    }

    /// Deletes the objects with these labels, each with its own grace period, until none is left.
    pub async fn remove_all(self, api: &Api, resource: Resource, namespace: &str, labels: &str) -> Result<()> {
        self.until(async || {
            let objects = api.list(resource, namespace, Filter::labels(labels)).await?;
            let live = objects.iter().filter(|object| !object.is_terminating());
            all(live.map(|object| delete(api, resource, object))).await?;
            let first = objects.first().map(|object| resource.of(object));
            Ok(first.map_or(Step::Done, |address| done_if(false, format!("{address} to go"))))
        })
        .await
    }
}

pub async fn delete(api: &Api, resource: Resource, object: &Value) -> Result<()> {
    api.delete(&resource.of(object), object.uid(), None).await?;
    Ok(())
}
