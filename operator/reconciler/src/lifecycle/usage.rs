//! What traffic to a tenant's workloads, and the commits that wait for it, mean for its sleep.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use sublet_core::reason::Reason;
use sublet_core::sleep::{Cause, Phase, State};
use sublet_crds::GitOpsChange;

use crate::condition::Condition;
use crate::decision::Decision;
use crate::observe::Observed;
use crate::resolve::Config;

/// For the tenant to start before a tool's retry, and for that retry's first write to be reported.
const MARGIN: Duration = Duration::from_mins(2);

#[derive(Default)]
pub struct Usage {
    /// Now, if a new change has found the tenant asleep.
    pub knocked: Option<Timestamp>,
    pub active: Option<Timestamp>,
    awaited_change: Option<String>,
    unknown_traffic: Option<String>,
}

impl Usage {
    /// Adds what there is to report to `decision`.
    pub fn of(config: &Config<'_>, observed: &Observed<'_>, decision: &mut Decision) -> Self {
        let mut usage = Self::default();
        decision.conditions.extend(usage.read_traffic(config, observed));
        decision.git_ops = Some(usage.read_changes(config, observed));
        usage
    }

    /// Why a sleep with this cause has to wait.
    pub fn puts_off(self, cause: Option<Cause>) -> Option<String> {
        match cause? {
            Cause::Requested => None,
            Cause::Scheduled => self.awaited_change,
            Cause::Idle => self.awaited_change.or(self.unknown_traffic),
        }
    }

    fn read_traffic(&mut self, config: &Config<'_>, observed: &Observed<'_>) -> Option<Condition> {
        config.class.traffic_metrics.as_ref().zip(config.spec.sleep.after_idle_seconds)?;
        let signals = &observed.signals;
        self.active = signals.traffic_at;
        if !signals.is_traffic_current || signals.traffic_problem.is_some() {
            self.unknown_traffic = Some("the class's trafficMetrics do not show that there is no traffic".into());
        }
        // One failed query must not cost a write for every tenant of the class.
        let problem = signals.traffic_problem.as_ref().filter(|_| !signals.is_traffic_current)?;
        let cause = Reason::TrafficUnknown.because(format!("the class's trafficMetrics cannot be read: {problem}"));
        (!State::current(config.cluster).is_resting()).then(|| Condition::new("TrafficObserved", false, cause))
    }

    /// The status remembers each change, in the same write that wakes the tenant for it. So none wakes it twice.
    fn read_changes(&mut self, config: &Config<'_>, observed: &Observed<'_>) -> Vec<GitOpsChange> {
        let (now, deployers) = (observed.now, observed.signals.deployers.as_deref());
        let recorded = config.cluster.status.as_ref().map_or(&[][..], |status| status.git_ops.as_slice());
        let mut changes = if deployers.is_some() { Vec::new() } else { recorded.to_vec() };
        let mut awaited = changes.clone();
        for deployer in deployers.unwrap_or_default() {
            let known = recorded.iter().find(|change| change.object == deployer.object);
            let unknown = deployer.waiting.as_ref().filter(|new| known.is_none_or(|known| known.revision != **new));
            let noticed = unknown.map(|revision| GitOpsChange {
                object: deployer.object.clone(),
                revision: revision.clone(),
                awake_until: Time(now + deployer.retry + MARGIN),
            });
            if noticed.is_some() && State::current(config.cluster).phase != Phase::Awake {
                self.knocked = Some(now);
            }
            let change = noticed.or_else(|| known.cloned());
            awaited.extend(change.clone().filter(|_| !deployer.retry.is_zero()));
            changes.extend(change);
        }
        let first = awaited.iter().find(|change| now < change.awake_until.0);
        self.awaited_change = first.map(|change| format!("the {} has a change to apply", change.object));
        changes
    }
}
