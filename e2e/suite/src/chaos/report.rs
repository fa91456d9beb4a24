//! What a run did, and what it found.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use super::deck::Fault;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Invariant {
    Writes,
    Volumes,
    Claims,
    Pods,
    Budgets,
    Orphans,
    Agreement,
    Operations,
    Quiet,
    Recovery,
}

const TITLES: [(Invariant, &str); 10] = [
    (Invariant::Writes, "Every acknowledged write is there"),
    (Invariant::Volumes, "Every record is on its volume"),
    (Invariant::Claims, "No claim was wrongly deleted"),
    (Invariant::Pods, "No running pod was wrongly deleted"),
    (Invariant::Budgets, "No budget was broken"),
    (Invariant::Orphans, "There is no orphan"),
    (Invariant::Agreement, "Both sides agree"),
    (Invariant::Operations, "Every long operation has finished"),
    (Invariant::Quiet, "Writes have stopped"),
    (Invariant::Recovery, "Every part has recovered"),
];

pub type Violation = (Invariant, String);

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub asked: usize,
    pub granted: usize,
}

impl Tally {
    pub(super) fn count(&mut self, granted: bool) {
        self.asked += 1;
        self.granted += usize::from(granted);
    }
}

#[derive(Debug, Default)]
pub struct Report {
    pub seed: u64,
    pub replicas: usize,
    /// How long the faults took.
    pub took: Duration,
    pub injected: BTreeMap<Fault, usize>,
    /// Faults that found no target, such as a container that was already down.
    pub missed: usize,
    pub writes: Tally,
    pub evictions: Tally,
    /// How many records were looked for on the volumes.
    pub records: usize,
    pub violations: BTreeSet<Violation>,
}

impl Report {
    pub fn faults(&self) -> usize {
        self.injected.values().sum()
    }

    pub fn is_clean(&self) -> bool {
        self.violations.is_empty()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, replicas, missed, writes, evictions, records, .. } = self;
        let (faults, seconds) = (self.faults(), self.took.as_secs());
        writeln!(f, "Seed {seed}, replicas: {replicas}.")?;
        writeln!(f, "{faults} faults in {seconds} s. Another {missed} found no target.")?;
        for (fault, count) in &self.injected {
            writeln!(f, "  {fault:<36}{count:>5}")?;
        }
        writeln!(f, "The tenant acknowledged {} of {} writes.", writes.granted, writes.asked)?;
        writeln!(f, "The host granted {} of {} evictions.", evictions.granted, evictions.asked)?;
        writeln!(f, "{records} records were looked for on the volumes.")?;
        write!(f, "Violations: {}", self.violations.len())?;
        for (invariant, title) in TITLES {
            let found: Vec<_> = self.violations.iter().filter(|(broken, _)| *broken == invariant).collect();
            write!(f, "\n  {title:<36}{:>5}", found.len())?;
            for (_, what) in found {
                write!(f, "\n    {what}")?;
            }
        }
        Ok(())
    }
}
