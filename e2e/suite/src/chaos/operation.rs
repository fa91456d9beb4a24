//! What the faults that take minutes share. The other faults interrupt them, and each must still finish.

use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use tokio::time::sleep;

use super::deck::Fault;
use super::report::Invariant;
use super::{Stage, log};

/// How long a step has after the last fault was dealt. A rotation replaces nine pods, one after another.
const AFTER_THE_FAULTS: Duration = Duration::from_mins(8);
/// Bounds one step while the faults go on, or a tenant that is stuck would get no fault for the rest of a long run.
const LONGEST_STEP: Duration = Duration::from_mins(20);

impl Stage {
    /// Repeats a step until it succeeds. Writes are steps too, since either API may be down.
    pub(super) async fn until_done<T>(&self, what: &str, step: impl AsyncFn() -> Result<T>) -> Result<T> {
        let began = Instant::now();
        loop {
            let error = match Box::pin(step()).await {
                Ok(value) => {
                    log(&format!("  after {:.0?}, {what}", began.elapsed()));
                    return Ok(value);
                }
                Err(error) => error,
            };
            let is_late = self.dealt_at.lock().is_some_and(|dealt| dealt.max(began).elapsed() > AFTER_THE_FAULTS);
            if is_late || began.elapsed() > LONGEST_STEP || self.interrupted.is_cancelled() {
                return Err(error.context(format!("gave up after {:.0?} of waiting until {what}", began.elapsed())));
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Runs an operation. One that fails was injected all the same, and is a violation.
    pub(super) async fn operate(&self, fault: Fault, operation: impl Future<Output = Result<()>>) {
        let began = Timestamp::now();
        if let Err(error) = operation.await {
            let cluster = self.tenant.host.get(&self.tenant.address).await.unwrap_or_default();
            let subject = format!("{fault}, which began at {began:.0}");
            let what = format!("{subject}, did not finish: {error:#}. The tenant has {}", cluster["status"]);
            log(&what);
            self.witness.lock().record(Invariant::Operations, &subject, &what);
        }
    }
}
