//! Observe, plan, apply, one namespace at a time: its claims and pools compete for the same spares and the same room.

use std::collections::HashMap;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;
use sublet_core::resource::{Address, VIRTUAL_CLUSTER};
use sublet_runtime::api::Error;
use sublet_runtime::queue::Next;

use super::observe::{Failed, Ledger, Memory, Observed};
use super::step::{Standing, Step};
use super::{claim, metrics, pool};
use crate::apply::Applier;
use crate::kinds::Kind;
use crate::write::{Failure, Verb, Write};

const WORKERS: usize = 4;
/// How often classes and the spares' ages are checked. A reconcile with no work makes no request.
const PERIOD: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
/// A claim takes three rounds. After this many, other namespaces get their turn.
const MAX_ROUNDS: usize = 20;
const STEPS_AT_ONCE: usize = 32;

pub struct Controller {
    applier: Applier,
    memories: Mutex<HashMap<String, Memory>>,
}

/// What came of one step.
#[derive(Default)]
struct Outcome {
    live: Vec<(Address, Option<Value>)>,
    failed: Option<Failed>,
    /// Whether a VirtualCluster was created, or may have been.
    has_used_a_name: bool,
}

/// One term as the leader.
pub async fn run(applier: Applier) {
    let controller = Controller::new(applier);
    join_all((0..WORKERS).map(|_| work(&controller))).await;
}

async fn work(controller: &Controller) {
    let queue = &controller.applier.store.indexes.pools;
    loop {
        let (namespace, _) = queue.next().await;
        let mut taken = queue.guard(namespace.clone());
        taken.next = controller.reconcile(&namespace, Timestamp::now()).await;
        tokio::task::yield_now().await;
    }
}

/// Each with the UID of its pool or claim. Pools wait for the claims, which then have the host to themselves.
fn plan(observed: &Observed<'_>) -> Vec<(String, Step)> {
    let (mut ledger, mut steps) = (Ledger::new(observed), Vec::new());
    for one in &observed.claims {
        steps.extend(claim::plan(observed, one, &mut ledger).map(|step| (one.uid().to_owned(), step)));
    }
    if steps.is_empty() {
        for one in &observed.pools {
            steps.extend(pool::plan(observed, one, &mut ledger).map(|step| (one.object.uid().to_owned(), step)));
        }
    }
    steps.truncate(STEPS_AT_ONCE);
    steps
}

fn next_due(observed: &Observed<'_>) -> Duration {
    let ends = observed.claims.iter().filter_map(|claim| Some(claim.status.as_ref()?.expires_at.as_ref()?.0));
    let times = ends.chain(observed.memory.failures.values().map(|failed| failed.retry_at));
    let waits = times.filter(|time| *time > observed.now).map(|time| observed.now.duration_until(time).unsigned_abs());
    waits.fold(PERIOD, Duration::min)
}

impl Controller {
    pub fn new(applier: Applier) -> Self {
        Self { applier, memories: Mutex::default() }
    }

    #[tracing::instrument(skip_all, fields(pools = namespace))]
    pub async fn reconcile(&self, namespace: &str, now: Timestamp) -> Next {
        let kept = self.memories.lock().remove(namespace);
        let mut memory = kept.unwrap_or_else(|| Memory { seed: rand::random(), ..Memory::default() });
        memory.failures.retain(|_, failed| failed.retry_at > now);
        let mut next = Next::Retry;
        for _ in 0..MAX_ROUNDS {
            let Some(observed) = Observed::new(&self.applier.store, namespace, &memory, now) else { return Next::Rest };
            let (steps, due) = (plan(&observed), next_due(&observed));
            if steps.is_empty() {
                next = Next::After(due);
                break;
            }
            let outcomes = join_all(steps.iter().map(|(_, step)| self.apply(step, now))).await;
            for ((uid, _), outcome) in steps.into_iter().zip(outcomes) {
                memory.live.extend(outcome.live);
                memory.failures.extend(outcome.failed.map(|failed| (uid, failed)));
                if outcome.has_used_a_name {
                    memory.seed = rand::random();
                }
            }
        }
        memory.live.clear();
        self.memories.lock().insert(namespace.to_owned(), memory);
        next
    }

    async fn apply(&self, step: &Step, now: Timestamp) -> Outcome {
        let mut outcome = Outcome::default();
        let (source, writes) = match step {
            Step::Read(address) => {
                self.read(address, &mut outcome, now).await;
                return outcome;
            }
            Step::Write(writes) => (None, writes),
            Step::Bind(source, writes) => (Some(*source), writes),
        };
        for write in writes {
            if !self.write(write, &mut outcome, now).await {
                return outcome;
            }
        }
        if let Some(source) = source {
            metrics::count_binding(source);
        }
        outcome
    }

    async fn read(&self, address: &Address, outcome: &mut Outcome, now: Timestamp) {
        match self.applier.get(address).await {
            Ok(object) => outcome.live.push((address.clone(), object)),
            Err(error) => outcome.failed = Some(Failed { standing: None, ..failed(address, &error, now) }),
        }
    }

    /// Says whether it succeeded.
    async fn write(&self, write: &Write, outcome: &mut Outcome, now: Timestamp) -> bool {
        if matches!(write.verb, Verb::Event { .. }) {
            // No claim waits for an Event.
            let (applier, event) = (self.applier.clone(), write.clone());
            tokio::spawn(async move { applier.write(&event).await });
            return true;
        }
        let (address, creates) = (write.address.resource.keyed(&write.address.key), write.verb == Verb::Create);
        let result = self.applier.write(write).await;
        let is_refused = result.as_ref().is_err_and(|error| error.code().is_some_and(|code| code < 500 && code != 409));
        outcome.has_used_a_name |= creates && address.resource == VIRTUAL_CLUSTER && !is_refused;
        match result {
            Ok(reply) => {
                outcome.live.push((address, Some(reply).filter(Value::is_object)));
                return true;
            }
            Err(error) if error.code() == Some(409) || error.code() == Some(404) && !creates => {
                self.read(&address, outcome, now).await;
            }
            Err(error) => {
                let Failed { standing, retry_at } = failed(&address, &error, now);
                let standing = standing.filter(|_| write.address.subresource.is_none());
                outcome.failed = Some(Failed { standing, retry_at });
            }
        }
        false
    }
}

fn failed(address: &Address, error: &Error, now: Timestamp) -> Failed {
    let failure = Failure::new(address, address.resource, error);
    tracing::warn!(%failure, "will try again");
    if matches!(failure, Failure::Refused { code: ..500, .. }) {
        Failed { standing: Some(Standing::Stalled(failure.problem())), retry_at: now + PERIOD }
    } else {
        Failed { standing: Some(Standing::Waiting(failure.problem())), retry_at: now + RETRY.max(error.retry_after()) }
    }
}
