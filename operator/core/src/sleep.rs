//! When a tenant sleeps and wakes: the latest call, to do either, wins.

#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use sublet_crds::SleepPhase as Phase;

use crate::json::Json;
use crate::kinds::pod::{is_finished, node_name};
use crate::schedule::Schedule;
use crate::sync::copy::original_key;

/// Annotation on a VirtualCluster: an RFC 3339 time.
pub const SLEEP_REQUESTED: &str = "sublet.dev/sleep-requested-at";
/// Annotation on a VirtualCluster: an RFC 3339 time.
pub const WAKE_REQUESTED: &str = "sublet.dev/wake-requested-at";
/// The type of the condition, and the reason that the others give meanwhile.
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
pub fn schedules(cluster: &Value) -> Result<[Option<Schedule>; 2], String> {
    let written = cluster.at("spec.sleep.schedule");
    let parse = |field: &str| {
        let parsed = written[field].as_str().map(|cron| Schedule::parse(cron, written.text("timeZone")));
        parsed.transpose().map_err(|error| format!("spec.sleep.schedule: {error}"))
    };
    Ok([parse("sleep")?, parse("wake")?])
}

pub fn is_concerned(cluster: &Value) -> bool {
    cluster.has("spec.sleep")
        || cluster.has("status.sleep")
        || [SLEEP_REQUESTED, WAKE_REQUESTED].iter().any(|key| cluster.annotation(key).is_some())
}

/// Whether the store would outlive the control plane's pod.
pub fn is_possible(cluster: &Value) -> bool {
    !cluster.is("spec.controlPlane.storage.ephemeral")
}

/// Whether the tenant's workloads are stopped, or being stopped.
pub fn is_resting(cluster: &Value) -> bool {
    State::of(cluster).is_resting()
}

pub fn request(cluster: &Value, annotation: &str) -> Option<Timestamp> {
    cluster.annotation(annotation)?.parse().ok()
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
    pub fn of(cluster: &Value) -> Self {
        // One that is created with a request to sleep need not start first.
        let born_asleep = !cluster.has("status.version")
            && is_possible(cluster)
            && request(cluster, SLEEP_REQUESTED) > request(cluster, WAKE_REQUESTED);
        match Self::deserialize(cluster.at("status.sleep")) {
            Ok(state) => state,
            Err(_) if born_asleep => Self::default().sent(Phase::Asleep, Cause::Requested, None),
            Err(_) => Self::default(),
        }
    }

    pub fn is_resting(&self) -> bool {
        matches!(self.phase, Phase::FallingAsleep | Phase::Asleep)
    }

    fn sent(self, phase: Phase, cause: Cause, time: Option<Timestamp>) -> Self {
        Self { phase, cause: Some(cause), slept_at: whole(time), ..self }
    }

    /// Turns towards sleep or away from it. Arriving is for the caller to say, who sees the pods.
    pub fn next(cluster: &Value, signs: Signs) -> Self {
        let (state, now) = (Self::of(cluster), signs.now);
        let asked = |annotation| request(cluster, annotation).filter(|time| *time <= now);
        let [bedtime, morning] =
            schedules(cluster).unwrap_or_default().map(|schedule| schedule.and_then(|times| times.last_before(now)));
        let called = asked(WAKE_REQUESTED).max(morning).max(signs.knocked);
        let requested = asked(SLEEP_REQUESTED).filter(|time| Some(*time) > called && Some(*time) >= state.woke_at);
        let requested_anew = requested.is_some() && whole(requested) > state.slept_at;
        let is_bedtime = bedtime > called.max(state.woke_at);
        let fall = |cause, time| state.sent(Phase::FallingAsleep, cause, time);

        match state.phase {
            _ if !is_possible(cluster) => state,
            Phase::FallingAsleep | Phase::Asleep => {
                if requested.is_none() && called.is_some() && called >= state.slept_at {
                    Self { phase: Phase::Waking, woke_at: whole(called), ..state }
                } else if signs.needed {
                    // The call to sleep stands.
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
            Phase::Awake if !cluster.has("status.sleep") => Self { woke_at: whole(Some(now)), ..state },
            Phase::Awake if is_bedtime && is_found_by_edit(cluster, bedtime, now) => Self { woke_at: bedtime, ..state },
            Phase::Awake if is_bedtime => fall(Cause::Scheduled, bedtime),
            Phase::Awake if is_idle(cluster, signs.active.max(called), now) => fall(Cause::Idle, Some(now)),
            Phase::Awake => state,
        }
    }
}

/// Whether a time to sleep is one that an edit has just put in the past: the earlier spec had no sleep due.
fn is_found_by_edit(cluster: &Value, bedtime: Option<Timestamp>, now: Timestamp) -> bool {
    !cluster.is_observed()
        && bedtime < Some(now - NOTICED_WITHIN)
        && cluster.condition(ASLEEP).is_none_or(|condition| condition["reason"] != "PutOff")
}

/// Only time in which a request would have been answered and reported is idle time.
fn is_idle(cluster: &Value, used: Option<Timestamp>, now: Timestamp) -> bool {
    let well_since = |kind| cluster.condition(kind).filter(|_| cluster.holds(kind))?.time("lastTransitionTime");
    let watched = well_since("ControlPlaneReady").zip(well_since("SyncerReady")).map(|(api, syncer)| api.max(syncer));
    let quiet_for = watched.map(|watched| now.duration_since(watched.max(used.unwrap_or(watched))).as_secs());
    cluster.at("status.observedGeneration") == cluster.at("metadata.generation")
        && quiet_for.zip(cluster.int("spec.sleep.afterIdleSeconds")).is_some_and(|(quiet, limit)| quiet >= limit)
}
