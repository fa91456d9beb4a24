//! The figures, their goals, and how several runs become one verdict.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy)]
pub enum Goal {
    /// The figure is only reported.
    Unset,
    /// Zero in every run.
    Never,
    AtMost(f64),
    AddsAtMost(f64),
    TimesAtMost(f64),
    TimesAtLeast(f64),
}

pub struct Figure {
    /// The key in benchmarks.json.
    pub id: &'static str,
    pub part: &'static str,
    pub title: &'static str,
    pub unit: &'static str,
    pub goal: Goal,
}

/// What one run found for one figure.
pub struct Sample {
    pub id: &'static str,
    pub value: f64,
    pub baseline: Option<f64>,
    /// What the figure is with Sublet's own work left out.
    pub floor: Option<f64>,
}

impl Sample {
    #[must_use]
    pub fn above(self, floor: impl Into<Option<f64>>) -> Self {
        Self { floor: floor.into(), ..self }
    }
}

/// The runs of one figure. Parts can be run apart, so each figure says when and where it was measured.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Measurement {
    pub date: String,
    pub cores: usize,
    pub values: Vec<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub baselines: Vec<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub floors: Vec<f64>,
}

pub struct Verdict {
    pub met: bool,
    /// How much of what the goal allows is used: above 1, the goal is missed.
    pub share: f64,
}

macro_rules! figures {
    ($($part:literal: $($constant:ident $title:literal $unit:literal $goal:expr),+;)+) => {
        $($(pub const $constant: Figure =
            Figure { id: stringify!($constant), part: $part, title: $title, unit: $unit, goal: $goal };)+)+
        /// In the order of the table.
        pub const ALL: &[Figure] = &[$($($constant),+),+];
    };
}

figures! {
    "start":
        START "Apply to first pod Ready" "s" Goal::AtMost(7.0);
    "claims":
        CLAIM_KUBECONFIG "Claim to a working kubeconfig" "ms" Goal::AtMost(300.0),
        CLAIM_POD "Claim to first pod Ready" "s" Goal::TimesAtMost(1.5),
        CLAIM_POD_REFILLING "The same, while the pool refills on the same cores" "s" Goal::Unset;
    "wake":
        WAKE "kubectl is answered by a sleeping tenant" "s" Goal::AtMost(5.0);
    "click":
        CLICK "Click to the application's answer, from sleep" "s" Goal::AddsAtMost(3.0);
    "idle":
        IDLE_MEMORY "Idle tenant, memory of all its processes" "MiB" Goal::AtMost(190.0),
        IDLE_PROCESSOR "Idle tenant, processor time" "millicores" Goal::AtMost(20.0),
        IDLE_SYNCER "Syncer, idle" "MiB" Goal::AtMost(8.0);
    "evictions":
        OVER_BUDGET "Over budget, of 1,000 racing evictions" "" Goal::Never,
        EVICTION "One eviction on the host, median" "ms" Goal::AddsAtMost(25.0);
    "drain":
        DRAIN "Drain of a node with 50 pods" "s" Goal::TimesAtMost(1.2);
    "pods":
        ARRIVAL "One pod reaches the host, median" "ms" Goal::TimesAtMost(2.5),
        ROUND_TRIP "One pod's round trip, median" "ms" Goal::TimesAtMost(2.2),
        BURST_ARRIVAL "Burst reaches the host" "a second" Goal::TimesAtLeast(0.2),
        BURST_ROUND_TRIP "Burst, round trip" "a second" Goal::TimesAtLeast(0.42),
        PODS_SYNCER "Syncer at 1,000 pods" "MiB" Goal::AtMost(25.0),
        CATCH_UP "Caught up after a crash, at 1,000 pods" "s" Goal::AtMost(10.0),
        RESTART_WRITES "Writes after that crash" "" Goal::Never;
    "burst":
        NEIGHBOUR "A neighbour's round trip during a burst, median" "ms" Goal::TimesAtMost(5.0),
        NEIGHBOUR_SLOWEST "The slowest of them" "ms" Goal::Unset,
        NEIGHBOURED_BURST "That burst's round trip" "a second" Goal::Unset;
    "nodes":
        NODES_SYNCER "Syncer at 1,000 host nodes" "MiB" Goal::Unset,
        NODES_WRITES "Writes at 1,000 nodes when nothing changes" "" Goal::Never,
        NODE_CHANGE "A host taint or cordon shows, median" "ms" Goal::AtMost(100.0);
    "scrapes":
        SCRAPES_READS "Reads of a kubelet whose 10 MiB 50 tenants scrape" "" Goal::AtMost(1.0),
        SCRAPES_SYNCER "Syncer whose tenant has half of that reply" "MiB" Goal::AddsAtMost(10.0),
        SCRAPES_OPERATOR "Both operators meanwhile" "MiB" Goal::Unset;
    "noisy":
        BESIDE_FLOOD "One pod's round trip beside a flood, median" "ms" Goal::Unset,
        SECRETS_SYNCER "Syncer with 10,000 unused Secrets" "MiB" Goal::Unset;
    "flat":
        BACKUP_MEMORY "A backup's memory, at ten times the objects" "MiB" Goal::TimesAtMost(1.25),
        RESTORE_MEMORY "A restore's memory, at ten times the objects" "MiB" Goal::TimesAtMost(1.25);
    "migrate":
        CUT_OVER "Cut-over of 10 PVCs, from a stand-in for vcluster" "s" Goal::AtMost(60.0);
    "volumes":
        VOLUME_BACKUP "Backup of a tenant with 2 GiB in a volume" "s" Goal::TimesAtMost(1.3),
        VOLUME_CHANGE "A second one, with 1% changed, adds" "MiB" Goal::TimesAtMost(0.1);
    "takeover":
        TAKEOVER_STOP "A standby syncs after the leader stops" "s" Goal::AtMost(2.0),
        TAKEOVER_CRASH "A standby syncs after the leader crashes" "s" Goal::AtMost(15.0);
    "crowd":
        CROWD_SYNCER "Syncer at 10,000 pods" "MiB" Goal::AtMost(120.0),
        CROWD_CATCH_UP "Caught up after a crash, at 10,000 pods" "s" Goal::AtMost(10.0),
        CROWD_WRITES "Writes after that crash, at 10,000 pods" "" Goal::Never;
    "rush":
        RUSH_LOST "Of 20 claims at once, with the leader killed: without a spare of their own" "" Goal::Never,
        RUSH_PENDING "Those that were not yet Ready at the kill" "" Goal::Unset,
        RUSH_READY "Until all are Ready" "s" Goal::Unset;
    "fleet":
        FLEET_READY "25 tenants from one apply, all Ready" "s" Goal::AtMost(120.0);
    "sleepers":
        FLEET_OPERATOR "Operator with 1,000 tenants asleep" "MiB" Goal::AtMost(100.0),
        FLEET_LIST "`sublet list -A -o wide` of those" "s" Goal::AtMost(2.0),
        FLEET_WRITES "Their objects that are written in 70 s at rest" "" Goal::Never;
    "cycles":
        CYCLES "Tenants created and deleted" "" Goal::Unset,
        CYCLES_LEFTOVERS "Objects that they left on the host" "" Goal::Never,
        CYCLES_OPERATOR "Both operators after them" "MiB" Goal::Unset;
}

impl Figure {
    pub fn alone(&self, value: f64) -> Sample {
        Sample { id: self.id, value, baseline: None, floor: None }
    }

    pub fn beside(&self, value: f64, baseline: f64) -> Sample {
        Sample { baseline: Some(baseline), ..self.alone(value) }
    }

    /// The median of the runs, or the worst of them where one failure is too many.
    pub fn value(&self, measurement: &Measurement) -> Option<f64> {
        match self.goal {
            Goal::Never => measurement.values.iter().copied().reduce(f64::max),
            _ => median(&measurement.values),
        }
    }

    pub fn verdict(&self, measurement: &Measurement) -> Option<Verdict> {
        let (value, baseline) = (self.value(measurement)?, median(&measurement.baselines));
        let (used, allowed) = match self.goal {
            Goal::Unset => return None,
            Goal::Never => (value, 0.0),
            Goal::AtMost(limit) => (value, limit),
            Goal::AddsAtMost(limit) => (value - baseline?, limit),
            Goal::TimesAtMost(factor) => (value, factor * baseline?),
            Goal::TimesAtLeast(factor) => (factor * baseline?, value),
        };
        Some(Verdict { met: used <= allowed, share: if used > 0.0 { used / allowed } else { 0.0 } })
    }
}

pub fn median(values: &[f64]) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let (low, high) = (sorted.get(sorted.len().checked_sub(1)? / 2)?, sorted.get(sorted.len() / 2)?);
    Some(f64::midpoint(*low, *high))
}

pub fn median_milliseconds(times: &[Duration]) -> anyhow::Result<f64> {
    let milliseconds: Vec<_> = times.iter().map(|time| time.as_secs_f64() * 1000.0).collect();
    median(&milliseconds).ok_or_else(|| anyhow::anyhow!("nothing was timed"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn met(figure: &Figure, values: &[f64], baselines: &[f64]) -> Option<bool> {
        let measurement = Measurement { values: values.into(), baselines: baselines.into(), ..Measurement::default() };
        figure.verdict(&measurement).map(|verdict| verdict.met)
    }

    #[test]
    fn the_median_is_the_middle_or_between_the_two_middles() {
        assert_eq!(median(&[9.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median(&[9.0, 1.0, 2.0, 4.0]), Some(3.0));
        assert_eq!(median(&[]), None);
    }

    #[test]
    fn one_slow_run_misses_no_goal_but_one_broken_budget_does() {
        assert_eq!(met(&START, &[6.0, 30.0, 7.0], &[]), Some(true));
        assert_eq!(met(&OVER_BUDGET, &[0.0, 1.0, 0.0], &[]), Some(false));
        assert_eq!(met(&OVER_BUDGET, &[0.0, 0.0], &[]), Some(true));
    }

    #[test]
    fn relative_goals_follow_the_baseline() {
        assert_eq!([29.0, 31.0].map(|time| met(&EVICTION, &[time], &[5.0])), [Some(true), Some(false)]);
        assert_eq!([11.0, 13.0].map(|time| met(&DRAIN, &[time], &[10.0])), [Some(true), Some(false)]);
        assert_eq!([101.0, 99.0].map(|rate| met(&BURST_ARRIVAL, &[rate], &[500.0])), [Some(true), Some(false)]);
        assert_eq!(met(&DRAIN, &[11.0], &[]), None);
    }
}
