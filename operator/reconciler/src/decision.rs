//! What a feature wants done, and what it has to report. It is a value: nothing here reaches the host.

use jiff::Timestamp;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::names::{COMPONENT, FIELDS};
use sublet_core::patch;
use sublet_core::report::Problem;
use sublet_core::resource::{Address, DAEMON_SET, STATEFUL_SET};
use sublet_core::sleep::State;
use sublet_crds::{Conditions, GitOpsChange};

use crate::apply::is_same_owner;
use crate::condition::{Condition, READY};
use crate::history::{Progress, ReadError};
use crate::observe::Observed;
use crate::resources::desired::{Desired, TEMPLATE};
use crate::tasks::{BackgroundTask, Listen, TaskKind, WakerSpec};
use crate::write::{Failure, Limit, Query, Verb, Write};

#[derive(Default)]
pub struct Decision {
    /// Reads to make before any write.
    pub reads: Vec<Query>,
    /// A failure ends its own chain, and no other.
    pub chains: Vec<Vec<Write>>,
    pub start: Vec<BackgroundTask>,
    pub cancel: Vec<TaskKind>,
    pub listen: Option<Listen>,
    pub waker: Option<WakerSpec>,
    /// Whether there is more to do, so that the next reconcile comes soon.
    pub is_busy: bool,
    pub conditions: Vec<Condition>,
    /// Problems that no feature reports in a condition of its own.
    pub problems: Vec<Problem>,
    /// Whether a feature could not decide, so that its last reported status is kept.
    pub is_partial: bool,
    pub sleep: Option<State>,
    /// With `None`, the last reported ones are kept.
    pub charts: Option<Vec<sublet_crds::ChartStatus>>,
    /// With none, the status keeps what it has.
    pub git_ops: Option<Vec<GitOpsChange>>,
    pub external_endpoint: Option<String>,
    pub expires_at: Option<Timestamp>,
}

impl Decision {
    /// Merges in another feature's decision.
    pub fn include(&mut self, other: Result<Self, ReadError>) {
        let other = other.unwrap_or_else(|error| match error {
            ReadError::NotRead(query) => Self { reads: vec![query], ..Self::default() },
            ReadError::Failed(failure) => {
                Self { problems: vec![failure.problem()], is_partial: true, is_busy: true, ..Self::default() }
            }
        });
        self.reads.extend(other.reads);
        self.chains.extend(other.chains);
        self.start.extend(other.start);
        self.cancel.extend(other.cancel);
        self.conditions.extend(other.conditions);
        self.problems.extend(other.problems);
        self.is_busy |= other.is_busy;
        self.is_partial |= other.is_partial;
        self.listen = other.listen.or(self.listen.take());
        self.waker = other.waker.or(self.waker.take());
        self.sleep = other.sleep.or(self.sleep);
        self.charts = other.charts.or(self.charts.take());
        self.git_ops = other.git_ops.or(self.git_ops.take());
        self.external_endpoint = other.external_endpoint.or(self.external_endpoint.take());
        self.expires_at = other.expires_at.or(self.expires_at);
    }

    /// Whether the controller has to read or write, and plan again, before it reports.
    pub fn has_work(&self) -> bool {
        !self.reads.is_empty() || !self.chains.is_empty()
    }

    /// Asks for writes, each after the one before. If one has failed, it is the caller's to report.
    #[must_use]
    pub fn try_write(&mut self, observed: &Observed<'_>, chain: impl IntoIterator<Item = Write>) -> Option<Failure> {
        let chain: Vec<_> = chain.into_iter().collect();
        match observed.history.progress(&chain) {
            Progress::Finished => {}
            Progress::Due(_) => self.chains.push(chain),
            Progress::Failed(failure) => return Some(failure),
        }
        None
    }

    /// The same, with a failure shown in the condition `Reconciled`.
    pub fn write(&mut self, observed: &Observed<'_>, chain: impl IntoIterator<Item = Write>) {
        let failure = self.try_write(observed, chain);
        self.problems.extend(failure.as_ref().map(Failure::problem));
    }

    /// Asks that watched objects be as they are desired, each after the one before.
    #[must_use]
    pub fn apply(&mut self, observed: &Observed<'_>, group: &[Desired]) -> Option<Failure> {
        let writes = group
            .iter()
            .filter_map(|desired| write_for(observed, desired, observed.json(&desired.address)).transpose());
        writes.collect::<Result<Vec<_>, _>>().map_or_else(Some, |writes| self.try_write(observed, writes))
    }

    /// Deletes the tenant's objects that `is_unwanted` picks.
    pub fn prune(&mut self, observed: &Observed<'_>, is_unwanted: impl Fn(&Address, &Value) -> bool) {
        for address in &observed.owned {
            if let Some(object) =
                observed.json(address).filter(|object| !object.is_terminating() && is_unwanted(address, object))
            {
                self.write(observed, [Write::delete_at(address.clone(), object.uid(), None)]);
            }
        }
    }
}

pub fn component(object: &Value) -> &str {
    object.label(COMPONENT).unwrap_or_default()
}

/// Whether the operator applied this object, and did not just pass its labels on to it.
pub fn was_applied(object: &Value) -> bool {
    object.annotation(FIELDS).is_some()
}

/// The write that makes `current` as it is desired, unless it is. This is the one create-or-patch.
pub fn write_for(
    observed: &Observed<'_>,
    desired: &Desired,
    current: Option<&Value>,
) -> Result<Option<Write>, Failure> {
    let Desired { address, object, only_metadata } = desired;
    let Some(current) = current else {
        let limit = (address.resource == STATEFUL_SET && object.int("spec.replicas") > Some(0)).then_some(Limit::Start);
        return Ok(Some(Write { limit, ..Write::new(address.clone(), Verb::Create, patch::recorded(object.clone())) }));
    };
    if !is_same_owner(current, object) {
        return Err(Failure::NameConflict(address.clone()));
    } else if current.is_terminating() {
        return Ok(None);
    } else if address.resource == DAEMON_SET {
        // The one DaemonSet is meant to be terminating.
        return Ok(Some(Write::delete_at(address.clone(), current.uid(), None)));
    }
    let patch = if *only_metadata {
        patch::towards(&current.pick(&["metadata"]), object.pick(&["metadata"]))
    } else {
        patch::towards(current, object.clone())
    };
    Ok(patch.map(|patch| {
        let cluster = &observed.cluster;
        // A sleeping tenant has no pods to replace, and must not wait for others before it wakes.
        let is_unasked =
            cluster.is_observed() && cluster.is_condition_true(READY) && !State::current(cluster).is_resting();
        let replaces_pods = patch.has("spec.template") && patch.annotation(TEMPLATE).is_some();
        Write { limit: (is_unasked && replaces_pods).then_some(Limit::Rollout), ..Write::patch(address.clone(), patch) }
    }))
}
