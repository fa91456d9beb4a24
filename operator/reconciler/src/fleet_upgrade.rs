//! A class's `spec.upgrade`: which of its tenants begin their upgrade now.
//!
//! Beginning is an annotation, and the tenant's own reconcile does the rest. All else is read from the tenants' status,
//! so there is no record to lose.

mod tenant;
#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use sublet_core::json::difference;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::VIRTUAL_CLUSTER;
use sublet_core::schedule::Schedule;
use sublet_core::selector::Selector;
use sublet_crds::{
    FleetUpgrade, VirtualCluster, VirtualClusterClass, VirtualClusterClassSpec, VirtualClusterClassStatus,
};
use tenant::{Progress, Tenant};

use crate::condition::{Condition, UPGRADED};
use crate::imposed::{self, rank};
use crate::kinds::Kind;
use crate::store::Store;
use crate::versions::{Request, covers, minor};
use crate::write::Write;

const MOST_NAMED: usize = 50;

/// A `spec.upgrade` that is valid.
pub struct Rollout<'a> {
    spec: &'a FleetUpgrade,
    /// The newest release on offer of each minor version, ending with the one that is asked for.
    steps: Vec<String>,
    window: Option<(Schedule, Duration)>,
    waves: Vec<Selector>,
}

pub fn plan(store: &Store, now: Timestamp) -> Vec<Write> {
    let mut writes = Vec::new();
    for class in store
        .list::<VirtualClusterClass>("")
        .into_iter()
        .filter(|class| class.spec.upgrade.is_some() || class.status.is_some())
    {
        let mut status = VirtualClusterClassStatus::default();
        if let Some(spec) = &class.spec.upgrade {
            let keys = store.keys(VIRTUAL_CLUSTER);
            let clusters = keys.iter().filter_map(|key| store.get::<VirtualCluster>(key));
            let clusters = clusters.filter(|cluster| cluster.spec.class_name() == class.name());
            let cause = match Rollout::new(spec, &class.spec, store.host_minor()) {
                Ok(rollout) => rollout.advance(&class.spec, clusters, now, &mut writes, &mut status.skipped),
                Err(why) => Reason::InvalidSpec.because(why),
            };
            status.conditions.push(Condition::new(UPGRADED, cause.reason == Reason::Completed, cause).on(&class, now));
        }
        let change = difference(&json!(class.status.clone().unwrap_or_default()), &json!(status));
        writes.extend(change.map(|change| Write::patch_status(&class, &change)));
    }
    writes
}

impl<'a> Rollout<'a> {
    pub fn new(spec: &'a FleetUpgrade, class: &VirtualClusterClassSpec, host_minor: u32) -> Result<Self, String> {
        let mut steps = Request::available(class, host_minor);
        let last = steps.iter().rposition(|release| covers(&spec.version, release)).ok_or_else(|| {
            let offer = Request::offer(class, host_minor);
            format!(
                "spec.upgrade.version: {offer}. For another release, add it to spec.versions or spec.allowedVersions"
            )
        })?;
        steps.truncate(last + 1);
        steps.reverse();
        steps.dedup_by_key(|release| minor(release));
        steps.reverse();
        let window = spec.window.as_ref().map(|window| {
            let schedule = Schedule::parse(&window.schedule, window.time_zone.as_deref().unwrap_or_default());
            let schedule = schedule.map_err(|why| format!("spec.upgrade.window: {why}"))?;
            Ok::<_, String>((schedule, Duration::from_secs(window.duration_seconds.into())))
        });
        let waves = spec.waves.iter().enumerate().map(|(index, wave)| {
            Selector::parse(&format!("spec.upgrade.waves[{index}].selector"), &wave.selector.0)
                .map_err(|why| why.to_string())
        });
        Ok(Self { spec, steps, window: window.transpose()?, waves: waves.collect::<Result<_, _>>()? })
    }

    fn is_open(&self, now: Timestamp) -> bool {
        self.window
            .as_ref()
            .is_none_or(|(opens, length)| opens.last_before(now).is_some_and(|opened| now < opened + *length))
    }

    fn target(&self) -> &str {
        self.steps.last().map_or("", String::as_str)
    }

    fn tenant(&self, class: &VirtualClusterClassSpec, cluster: &VirtualCluster, now: Timestamp) -> Tenant {
        let labels = json!(cluster.metadata.labels);
        let wave = self.waves.iter().position(|wave| wave.matches(&labels)).unwrap_or(self.waves.len());
        let sleep = imposed::in_force(cluster.clone(), &class.defaults).spec.sleep;
        let mut tenant = Tenant::new(cluster, wave, &self.steps, &sleep, now);
        if self.spec.skip.contains(&tenant.key.to_string()) {
            let is_behind = cluster.running_version().is_some_and(|running| rank(running) < rank(self.target()));
            tenant.progress = if is_behind { Progress::Skipped("spec.upgrade.skip names it") } else { Progress::Done };
        }
        tenant
    }

    fn advance(
        &self,
        class: &VirtualClusterClassSpec,
        clusters: impl Iterator<Item = VirtualCluster>,
        now: Timestamp,
        writes: &mut Vec<Write>,
        skipped: &mut Vec<String>,
    ) -> Problem {
        let tenants: Vec<_> = clusters.map(|cluster| self.tenant(class, &cluster, now)).collect();
        writes.extend(tenants.iter().filter_map(|tenant| tenant.withdrawal.clone()));
        let left_out = tenants.iter().filter_map(|tenant| match tenant.progress {
            Progress::Skipped(why) => Some(format!("{}: {why}", tenant.key)),
            _ => None,
        });
        skipped.extend(left_out);
        let done = tenants.iter().filter(|tenant| tenant.progress == Progress::Done).count();
        let tally = format!(
            "{done} of {} tenants are upgraded to {}, and {} are left out",
            tenants.len(),
            self.target(),
            skipped.len()
        );
        skipped.truncate(MOST_NAMED);

        let failure = tenants.iter().find_map(|tenant| match &tenant.progress {
            Progress::Failed(why) => Some(format!("the upgrade of {} has failed: {why}. {tally}", tenant.key)),
            _ => None,
        });
        let is_open = |tenant: &&Tenant| matches!(tenant.progress, Progress::Due(_) | Progress::Upgrading);
        let (None, Some(wave)) = (&failure, tenants.iter().filter(is_open).map(|tenant| tenant.wave).min()) else {
            return failure.map_or_else(|| Reason::Completed.because(tally), |failure| Reason::Halted.because(failure));
        };
        let upgrading = tenants.iter().filter(|tenant| tenant.progress == Progress::Upgrading).count();
        let last_start =
            tenants.iter().filter(|tenant| tenant.wave < wave).filter_map(|tenant| tenant.started_at).max();
        let resumes = last_start.map(|time| time + Duration::from_secs(self.spec.wave_interval_seconds.into()));
        let wait = match resumes.filter(|time| now < *time) {
            Some(time) => Some(format!("wave {} may begin at {time:.0}", wave + 1)),
            None => (!self.is_open(now)).then(|| "the maintenance window is closed".to_owned()),
        };
        if let Some(wait) = wait.as_ref().filter(|_| upgrading == 0) {
            return Reason::OutsideWindow.because(format!("{wait}. {tally}"));
        }
        let most = usize::try_from(self.spec.max_concurrent.unwrap_or(1)).unwrap_or(usize::MAX);
        let due = tenants.iter().filter(|tenant| tenant.wave == wave && wait.is_none());
        writes.extend(due.filter_map(|tenant| tenant.start(now)).take(most.saturating_sub(upgrading)));
        Reason::Rolling.because(format!("wave {} is under way. {tally}", wave + 1))
    }
}
