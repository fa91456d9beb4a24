//! When a tenant sleeps and wakes: the latest request, to do either, wins.

#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use sublet_crds::SleepPhase as Phase;
use sublet_crds::{Conditions, Sleep, SleepStatus, VirtualCluster};

#[expect(deprecated)]
pub use crate::deprecated::sleep::{is_concerned, is_possible, is_resting, request, schedules};
use crate::json::Json;
use crate::kinds::pod::{is_finished, node_name};
use crate::reason::Reason;
use crate::schedule::Schedule;
use crate::sync::copy::original_key;

/// Annotation on a VirtualCluster: an RFC 3339 time.
pub const SLEEP_REQUESTED: &str = "sublet.dev/sleep-requested-at";
/// Annotation on a VirtualCluster: an RFC 3339 time.
pub const WAKE_REQUESTED: &str = "sublet.dev/wake-requested-at";
/// The type of the condition, and the reason of the other conditions while the tenant sleeps.
pub const ASLEEP: &str = "Asleep";

const JOB_NAME: &str = "batch.kubernetes.io/job-name";
/// A pod that should have stopped this long ago is on a node that does not answer.
const LOST_AFTER: Duration = Duration::from_secs(30);
/// A scheduled time is acted on sooner than this.
const NOTICED_WITHIN: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Cause {
    Requested,
    Scheduled,
    Idle,
}

impl Cause {
    pub fn reason(self) -> Reason {
        match self {
            Self::Requested => Reason::Requested,
            Self::Scheduled => Reason::Scheduled,
            Self::Idle => Reason::Idle,
        }
    }
}

/// `status.sleep`, which is all that is remembered. Its times are whole seconds.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct State {
    pub phase: Phase,
    pub cause: Option<Cause>,
    pub slept_at: Option<Timestamp>,
    pub woke_at: Option<Timestamp>,
}

/// What the VirtualCluster itself does not say.
#[derive(Clone, Copy, Default)]
pub struct Signs {
    pub now: Timestamp,
    /// The last request that found the tenant asleep.
    pub knocked: Option<Timestamp>,
    /// The last request by a user that its API server answered.
    pub active: Option<Timestamp>,
    /// Whether it has to run for a while: its version has just been changed, or a backup waits for it.
    pub needed: bool,
}

/// The schedules for sleeping and for waking.
pub fn parse_schedules(sleep: &Sleep) -> Result<[Option<Schedule>; 2], String> {
    let zone = sleep.schedule.time_zone.as_deref().unwrap_or_default();
    let parse = |cron: Option<&str>| {
        let parsed = cron.filter(|cron| !cron.is_empty()).map(|cron| Schedule::parse(cron, zone));
        parsed.transpose().map_err(|error| format!("spec.sleep.schedule: {error}"))
    };
    Ok([parse(sleep.schedule.sleep.as_deref())?, parse(sleep.schedule.wake.as_deref())?])
}

fn status(cluster: &VirtualCluster) -> Option<&SleepStatus> {
    cluster.status.as_ref()?.sleep.as_ref()
}

fn annotation<'a>(cluster: &'a VirtualCluster, key: &str) -> Option<&'a String> {
    cluster.metadata.annotations.as_ref()?.get(key)
}

/// Whether the tenant has ever been asked to sleep or to wake.
pub fn is_used(cluster: &VirtualCluster) -> bool {
    cluster.spec.sleep != Sleep::default()
        || status(cluster).is_some()
        || [SLEEP_REQUESTED, WAKE_REQUESTED].iter().any(|key| annotation(cluster, key).is_some())
}

/// Whether etcd's data would outlive the control plane's pod.
pub fn can_sleep(cluster: &VirtualCluster) -> bool {
    !cluster.spec.control_plane.storage.ephemeral
}

pub fn requested_at(cluster: &VirtualCluster, key: &str) -> Option<Timestamp> {
    annotation(cluster, key)?.parse().ok()
}

/// The tenant's pod whose work would be lost: one of a Job, or one that nothing would replace.
pub fn irreplaceable(copies: &[Value]) -> Option<String> {
    let runs = |copy: &&Value| !is_finished(copy) && !copy.is_terminating() && !node_name(copy).is_empty();
    let found = copies.iter().filter(runs).find(|copy| copy.controller().is_none() || copy.label(JOB_NAME).is_some());
    Some(original_key(found?)?.to_string())
}

pub fn has_stopped(pod: &Value, now: Timestamp) -> bool {
    is_finished(pod) || pod.time("metadata.deletionTimestamp").is_some_and(|end| end < now - LOST_AFTER)
}

fn whole(time: Option<Timestamp>) -> Option<Timestamp> {
    Timestamp::from_second(time?.as_second()).ok()
}

impl State {
    pub fn current(cluster: &VirtualCluster) -> Self {
        // One that is created with a request to sleep need not start first.
        let created_asleep = cluster.running_version().is_none()
            && can_sleep(cluster)
            && requested_at(cluster, SLEEP_REQUESTED) > requested_at(cluster, WAKE_REQUESTED);
        match status(cluster).cloned() {
            Some(SleepStatus { phase, cause, slept_at, woke_at }) => Self {
                phase,
                cause: cause.and_then(|cause| Cause::deserialize(Value::from(cause)).ok()),
                slept_at: slept_at.map(|time| time.0),
                woke_at: woke_at.map(|time| time.0),
            },
            None if created_asleep => Self::default().sent(Phase::Asleep, Cause::Requested, None),
            None => Self::default(),
        }
    }

    pub fn to_status(self) -> SleepStatus {
        let cause = self.cause.map(|cause| cause.reason().to_string());
        SleepStatus { phase: self.phase, cause, slept_at: self.slept_at.map(Time), woke_at: self.woke_at.map(Time) }
    }

    /// Whether the tenant's workloads are stopped, or being stopped.
    pub fn is_resting(&self) -> bool {
        matches!(self.phase, Phase::FallingAsleep | Phase::Asleep)
    }

    fn sent(self, phase: Phase, cause: Cause, time: Option<Timestamp>) -> Self {
        Self { phase, cause: Some(cause), slept_at: whole(time), ..self }
    }

    /// Starts falling asleep or waking. The caller, which sees the pods, decides when that is complete.
    pub fn advance(cluster: &VirtualCluster, signs: Signs) -> Self {
        let (state, now) = (Self::current(cluster), signs.now);
        let asked = |key| requested_at(cluster, key).filter(|time| *time <= now);
        // Only its pool puts a spare to sleep.
        let schedules = parse_schedules(&cluster.spec.sleep).ok().filter(|_| !cluster.is_spare()).unwrap_or_default();
        let [sleep_due, wake_due] = schedules.map(|schedule| schedule.and_then(|times| times.last_before(now)));
        let called = asked(WAKE_REQUESTED).max(wake_due).max(signs.knocked);
        let requested = asked(SLEEP_REQUESTED).filter(|time| Some(*time) > called && Some(*time) >= state.woke_at);
        let requested_anew = requested.is_some() && whole(requested) > state.slept_at;
        let is_due = sleep_due > called.max(state.woke_at);
        let fall = |cause, time| state.sent(Phase::FallingAsleep, cause, time);

        match state.phase {
            _ if !can_sleep(cluster) => state,
            Phase::FallingAsleep | Phase::Asleep => {
                if requested.is_none() && called.is_some() && called >= state.slept_at {
                    Self { phase: Phase::Waking, woke_at: whole(called), ..state }
                } else if signs.needed {
                    // The sleep request still applies.
                    Self { phase: Phase::Waking, ..state }
                } else if requested_anew {
                    state.sent(state.phase, Cause::Requested, requested)
                } else {
                    state
                }
            }
            Phase::Waking if requested_anew => fall(Cause::Requested, requested),
            Phase::Waking => Self { woke_at: state.woke_at.max(whole(called)), ..state },
            Phase::Awake if requested.is_some() => fall(Cause::Requested, requested),
            // A new schedule begins with its next time, not its last.
            Phase::Awake if status(cluster).is_none() => Self { woke_at: whole(Some(now)), ..state },
            Phase::Awake if is_due && is_found_by_edit(cluster, sleep_due, now) => Self { woke_at: sleep_due, ..state },
            Phase::Awake if is_due => fall(Cause::Scheduled, sleep_due),
            Phase::Awake if is_idle(cluster, signs.active.max(called), now) => fall(Cause::Idle, Some(now)),
            Phase::Awake => state,
        }
    }
}

/// Whether a time to sleep is one that an edit has just put in the past: the earlier spec had no sleep due.
fn is_found_by_edit(cluster: &VirtualCluster, sleep_due: Option<Timestamp>, now: Timestamp) -> bool {
    !cluster.is_observed()
        && sleep_due < Some(now - NOTICED_WITHIN)
        && cluster.condition(ASLEEP).is_none_or(|condition| condition.reason != Reason::PutOff)
}

/// Only time in which a request would have been answered and reported is idle time.
fn is_idle(cluster: &VirtualCluster, used: Option<Timestamp>, now: Timestamp) -> bool {
    let true_since =
        |type_| Some(cluster.condition(type_).filter(|found| found.status == "True")?.last_transition_time.0);
    let watched = true_since("ControlPlaneReady").zip(true_since("SyncerReady")).map(|(api, syncer)| api.max(syncer));
    let quiet_for = watched.map(|watched| now.duration_since(watched.max(used.unwrap_or(watched))).as_secs());
    cluster.is_observed()
        && !cluster.is_spare()
        && quiet_for.zip(cluster.spec.sleep.after_idle_seconds).is_some_and(|(quiet, limit)| quiet >= limit.into())
}
