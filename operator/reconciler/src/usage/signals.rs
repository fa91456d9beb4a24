//! What the leader has gathered. A new leader starts with nothing, and so puts no tenant to sleep on an old reading.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use sublet_core::resource::Key;

/// A query looks back at least this far, so readings that are no further apart miss nothing.
pub const LOOKBACK: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct Signals {
    /// By class.
    pub traffic: HashMap<String, ClassTraffic>,
    /// By tenant. `None` until the host's objects have been listed.
    pub deployers: Option<HashMap<Key, Vec<Deployer>>>,
}

#[derive(Default)]
pub struct ClassTraffic {
    /// The first and the last of the latest run of readings with no gap.
    covered: Option<(Timestamp, Timestamp)>,
    problem: Option<String>,
    last_seen: HashMap<Key, Timestamp>,
}

/// One tenant's part of the [`Signals`].
pub struct TenantSignals {
    /// The last time at which it had traffic, or may have had.
    pub traffic_at: Option<Timestamp>,
    pub is_traffic_current: bool,
    /// Why the last query failed.
    pub traffic_problem: Option<String>,
    pub deployers: Option<Vec<Deployer>>,
}

/// An object of a GitOps tool that deploys into a tenant, and may have something left to apply.
#[derive(Clone, Debug, PartialEq)]
pub struct Deployer {
    pub object: String,
    /// A hash of the change that the tool has failed to apply. There is none while it is still trying.
    pub waiting: Option<String>,
    /// How long the tool may take to try again. Zero if it has no reason to.
    pub retry: Duration,
}

impl ClassTraffic {
    /// Takes the tenants that have traffic, or why that is unknown.
    pub fn record(&mut self, reading: Result<Vec<Key>, String>, now: Timestamp) {
        self.problem = reading.as_ref().err().cloned();
        if let Ok(busy) = reading {
            let since = self.covered.filter(|_| self.is_current(now)).map_or(now, |(since, _)| since);
            self.covered = Some((since, now));
            self.last_seen.extend(busy.into_iter().map(|key| (key, now)));
        }
    }

    pub fn problem(&self) -> Option<&String> {
        self.problem.as_ref()
    }

    pub fn retain(&mut self, keep: impl Fn(&Key) -> bool) {
        self.last_seen.retain(|key, _| keep(key));
    }

    fn is_current(&self, now: Timestamp) -> bool {
        self.covered.is_some_and(|(_, last)| now <= last + LOOKBACK)
    }
}

impl Signals {
    pub fn of(&self, key: &Key, class: &str, now: Timestamp) -> TenantSignals {
        let traffic = self.traffic.get(class);
        let since = traffic.and_then(|traffic| traffic.covered).map(|(since, _)| since);
        TenantSignals {
            traffic_at: since.max(traffic.and_then(|traffic| traffic.last_seen.get(key).copied())),
            is_traffic_current: traffic.is_some_and(|traffic| traffic.is_current(now)),
            traffic_problem: traffic.and_then(|traffic| traffic.problem.clone()),
            deployers: self.deployers.as_ref().map(|all| all.get(key).cloned().unwrap_or_default()),
        }
    }
}
