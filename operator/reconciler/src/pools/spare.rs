//! How fit a pool's tenant is for use, by its status.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::sleep::{self, ASLEEP, SLEEP_REQUESTED, WAKE_REQUESTED, requested_at};
use sublet_crds::{CLAIM_UID_LABEL, Conditions, SleepPhase, VirtualCluster};

use super::observe::{Observed, Pool};
use super::restore;
use super::template::TEMPLATE_HASH;
use crate::condition::{READY, RESTORED, STALLED, has_reason, is_restoring};
use crate::kinds::Kind;

const BOOTSTRAPPED: &str = "Bootstrapped";
/// A spare that has not been usable for this long counts as broken.
const BROKEN_AFTER: Duration = Duration::from_mins(15);
/// A broken spare is replaced only after this long, since the next one may well break too.
const REPLACED_AFTER: Duration = Duration::from_hours(1);
/// A chart's first failures are usual: a new CRD takes a moment to be served.
const CHART_ATTEMPTS: u32 = 3;

/// In the order in which a claim prefers them.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Phase {
    Ready,
    Waking,
    Asleep,
    FallingAsleep,
    Installing,
    Broken,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Age {
    Current,
    /// It has spent a quarter of the life that its class allows.
    Old,
    /// It is from an earlier template.
    Superseded,
    /// It has spent half of that life, or has long been broken. No claim gets it.
    Spent,
}

pub struct Spare<'a> {
    pub cluster: &'a VirtualCluster,
    pub phase: Phase,
    pub age: Age,
}

impl Phase {
    pub fn is_resting(self) -> bool {
        matches!(self, Self::Asleep | Self::FallingAsleep)
    }
}

/// The best for a claim comes first.
pub fn spares<'a>(observed: &'a Observed<'_>, pool: &Pool) -> Vec<Spare<'a>> {
    let is_spare = |cluster: &&VirtualCluster| {
        cluster.metadata.owner_references.iter().flatten().any(|owner| owner.uid == pool.object.uid())
            && cluster.label(CLAIM_UID_LABEL).is_none()
            && !cluster.is_terminating()
    };
    let mut all: Vec<_> =
        observed.clusters.iter().filter(is_spare).map(|one| assess(one, pool, observed.now)).collect();
    all.sort_by_key(|spare| (spare.phase, spare.age, spare.cluster.created()));
    all
}

fn assess<'a>(cluster: &'a VirtualCluster, pool: &Pool, now: Timestamp) -> Spare<'a> {
    let created = cluster.created().unwrap_or(now);
    let transitions = [READY, BOOTSTRAPPED].map(|type_| cluster.condition(type_).map(|one| one.last_transition_time.0));
    let requests = [SLEEP_REQUESTED, WAKE_REQUESTED].map(|key| requested_at(cluster, key));
    // A restore takes as long as its data needs, and fails by itself.
    let busy = (is_restoring(cluster) || restore::is_restoring_namespace(cluster)).then_some(now);
    let changed = transitions.into_iter().chain(requests).chain([busy]).flatten().max().unwrap_or(created);
    let (rests, stalls) = (is_resting(cluster), is_stalled(cluster));
    let phase = if stalls {
        Phase::Broken
    } else if rests && cluster.is_condition_true(ASLEEP) {
        Phase::Asleep
    } else if !rests && problem(cluster).is_none() {
        Phase::Ready
    } else if changed <= now - BROKEN_AFTER {
        Phase::Broken
    } else if rests {
        Phase::FallingAsleep
    } else if sleep::State::current(cluster).slept_at.is_some() {
        Phase::Waking
    } else {
        Phase::Installing
    };
    let end = expires_at(cluster);
    let has_spent =
        |part: i32| end.is_some_and(|end| now.duration_since(created) >= end.duration_since(created) / part);
    let age = if has_spent(2) || phase == Phase::Broken && changed <= now - REPLACED_AFTER {
        Age::Spent
    } else if cluster.label(TEMPLATE_HASH) != pool.template.hash() {
        Age::Superseded
    } else if has_spent(4) {
        Age::Old
    } else {
        Age::Current
    };
    Spare { cluster, phase, age }
}

pub fn expires_at(cluster: &VirtualCluster) -> Option<Timestamp> {
    Some(cluster.status.as_ref()?.expires_at.as_ref()?.0)
}

/// Whether it sleeps or is about to. A request counts before the status shows it.
pub fn is_resting(cluster: &VirtualCluster) -> bool {
    let state = sleep::State::current(cluster);
    let [sleep, wake] = [SLEEP_REQUESTED, WAKE_REQUESTED].map(|key| requested_at(cluster, key));
    sleep > wake && sleep >= state.woke_at || state.is_resting() && (wake.is_none() || wake < state.slept_at)
}

/// Adds the annotations that ask for sleep, or for its end.
pub fn request_sleep(patch: &mut Value, is_to_sleep: bool, now: Timestamp) {
    patch.set_annotation(SLEEP_REQUESTED, json!(is_to_sleep.then_some(now)));
    patch.set_annotation(WAKE_REQUESTED, json!((!is_to_sleep).then_some(now)));
}

/// Whether someone has to act.
pub fn is_stalled(cluster: &VirtualCluster) -> bool {
    let mut charts = cluster.status.iter().flat_map(|status| &status.charts);
    cluster.is_condition_true(STALLED)
        || charts.any(|chart| chart.failures >= Some(CHART_ATTEMPTS)) && !cluster.is_bootstrapped()
        || restore::lacks_namespace(cluster)
        || cluster.spec.backups.restore.is_some()
            && has_reason(cluster, RESTORED, &[Reason::Failed, Reason::BackupRefused])
}

/// Why the tenant cannot be used at once, with all that its spec asks for.
pub fn problem(cluster: &VirtualCluster) -> Option<Problem> {
    let said = |type_: &str| match cluster.condition(type_).filter(|one| one.status != "True") {
        Some(one) => Problem { reason: one.reason.clone(), message: one.message.clone() },
        None => Reason::Starting.because("it is starting"),
    };
    let has_endpoint = cluster.status.as_ref().is_some_and(|status| status.external_endpoint.is_some());
    let is_restored = cluster.spec.backups.restore.is_none() || cluster.is_condition_true(RESTORED);
    if !is_restored && !cluster.is_condition_true(STALLED) {
        Some(said(RESTORED))
    } else if !cluster.is_observed() || !cluster.is_condition_true(READY) {
        Some(said(READY))
    } else if sleep::State::current(cluster).phase != SleepPhase::Awake {
        Some(if is_resting(cluster) {
            Reason::Asleep.because("it is asleep")
        } else {
            Reason::Waking.because("it is waking")
        })
    } else if let Some(type_) = restore::pending(cluster) {
        Some(said(type_))
    } else if !cluster.is_bootstrapped() {
        Some(said(BOOTSTRAPPED))
    } else if cluster.spec.expose.is_some() && !has_endpoint {
        Some(said("Exposed"))
    } else {
        None
    }
}
