//! Where one tenant stands in its class's upgrade.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use sublet_core::json::timestamp;
use sublet_core::reason::Reason;
use sublet_core::resource::{Key, VIRTUAL_CLUSTER};
use sublet_core::sleep::State;
use sublet_crds::{Conditions, Sleep, VirtualCluster};

use crate::condition::{CONTROL_PLANE_READY, READY, STALLED, UPGRADED, has_reason};
use crate::imposed::{CLASS_VERSION, class_version, leaves_open, rank};
use crate::kinds::Kind;
use crate::versions::minor;
use crate::write::Write;

/// Annotation beside [`CLASS_VERSION`]: when that was given.
pub const STARTED_AT: &str = "sublet.dev/class-version-at";
const LONGEST_UPGRADE: Duration = Duration::from_hours(1);
/// A control plane that has arrived may still restart, as any does.
const LONGEST_OUTAGE: Duration = Duration::from_mins(10);

#[derive(Debug, PartialEq)]
pub enum Progress {
    Done,
    Skipped(&'static str),
    /// With the next release.
    Due(String),
    Upgrading,
    Failed(String),
}

pub struct Tenant {
    pub key: Key,
    resource_version: Option<String>,
    pub wave: usize,
    pub progress: Progress,
    pub started_at: Option<Timestamp>,
    /// Takes back a release that never served, and that the class no longer asks for.
    pub withdrawal: Option<Write>,
}

impl Tenant {
    /// `sleep` is what is in force.
    pub fn new(cluster: &VirtualCluster, wave: usize, steps: &[String], sleep: &Sleep, now: Timestamp) -> Self {
        let given = class_version(cluster).filter(|_| !cluster.is_terminating());
        let is_wanted = given.is_some_and(|given| steps.iter().any(|step| step == given));
        let started_at = cluster.annotation(STARTED_AT).and_then(|time| time.parse::<Timestamp>().ok());
        let started_at = started_at.filter(|time| is_wanted && *time <= now);
        let withdrawal = given.filter(|given| !is_wanted && Some(*given) != cluster.running_version()).map(|_| {
            let before = requested(cluster).filter(|before| Some(*before) != cluster.spec.version.as_deref());
            Write::patch_version(
                cluster,
                json!({"metadata": {"annotations": {CLASS_VERSION: before, STARTED_AT: null}}}),
            )
        });
        let progress = match given.filter(|_| is_wanted).and_then(|given| under_way(cluster, given, started_at, now)) {
            Some(progress) => progress,
            None if withdrawal.is_some() => Progress::Upgrading,
            None => next(cluster, steps, sleep),
        };
        let resource_version = cluster.metadata.resource_version.clone();
        Self { key: cluster.key(), resource_version, wave, progress, started_at, withdrawal }
    }

    pub fn start(&self, now: Timestamp) -> Option<Write> {
        let Progress::Due(release) = &self.progress else { return None };
        let annotations = json!({CLASS_VERSION: release, STARTED_AT: timestamp(now)});
        let metadata = json!({"resourceVersion": self.resource_version, "annotations": annotations});
        Some(Write::patch(VIRTUAL_CLUSTER.keyed(&self.key), json!({"metadata": metadata})))
    }
}

/// The version that etcd and CoreDNS were last brought in line with.
fn requested(cluster: &VirtualCluster) -> Option<&str> {
    cluster.status.as_ref()?.components.as_ref()?.requested_version.as_deref()
}

/// `None` once the tenant works with the release that it was given.
fn under_way(cluster: &VirtualCluster, given: &str, started_at: Option<Timestamp>, now: Timestamp) -> Option<Progress> {
    let upgraded = cluster.condition(UPGRADED);
    let has_arrived =
        cluster.running_version() == Some(given) && requested(cluster) == Some(given) && upgraded.is_none();
    let message = |type_| cluster.condition(type_).map(|condition| condition.message.clone()).unwrap_or_default();
    if has_arrived {
        let is_up = cluster.spec.paused || State::current(cluster).is_resting();
        let outage = cluster.condition(CONTROL_PLANE_READY).filter(|ready| ready.status != "True" && !is_up)?;
        // A tenant that wakes has been without a control plane since it fell asleep.
        let since = State::current(cluster).woke_at.max(Some(outage.last_transition_time.0));
        let has_lasted = since.is_some_and(|since| since + LONGEST_OUTAGE < now);
        Some(if has_lasted { Progress::Failed(outage.message.clone()) } else { Progress::Upgrading })
    } else if has_reason(cluster, UPGRADED, &[Reason::UpgradeFailed, Reason::SnapshotFailed]) {
        Some(Progress::Failed(message(UPGRADED)))
    } else if cluster.is_condition_true(STALLED) {
        Some(Progress::Failed(message(STALLED)))
    } else if started_at.is_none_or(|time| time + LONGEST_UPGRADE < now) {
        Some(Progress::Failed("it has not ended within an hour".into()))
    } else {
        Some(Progress::Upgrading)
    }
}

fn next(cluster: &VirtualCluster, steps: &[String], sleep: &Sleep) -> Progress {
    let (spec, target) = (&cluster.spec, steps.last().map_or("", String::as_str));
    let is_behind = |running: &&str| rank(running) < rank(target) && !cluster.is_terminating();
    let Some(running) = cluster.running_version().filter(is_behind) else { return Progress::Done };
    let Some(step) =
        steps.iter().rfind(|step| minor(step) <= minor(running) + 1).filter(|step| rank(step) > rank(running))
    else {
        return Progress::Skipped("the class does not offer the next minor version");
    };
    let falls_asleep_again =
        sleep.after_idle_seconds.is_some() || sleep.schedule.sleep.as_ref().is_some_and(|cron| !cron.is_empty());
    let obstacles = [
        (!leaves_open(spec.version.as_deref(), step), "its spec.version asks for another"),
        (spec.control_plane.storage.ephemeral, "its etcd is ephemeral, so it would come back empty"),
        (spec.control_plane.storage.external, "its etcd is external, so no snapshot can be taken"),
        (cluster.is_spare(), "it is a pool's spare, which follows the pool's template"),
        (State::current(cluster).is_resting() && !falls_asleep_again, "it is asleep, and would stay awake"),
        (!cluster.is_condition_true(READY) || !cluster.is_observed(), "it is not Ready"),
    ];
    obstacles
        .into_iter()
        .find(|(is_found, _)| *is_found)
        .map_or_else(|| Progress::Due(step.clone()), |(_, why)| Progress::Skipped(why))
}
