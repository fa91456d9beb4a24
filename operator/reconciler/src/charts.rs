//! The Helm releases that a tenant should have, compared with Helm's own records in the tenant.
//!
//! Those records are the only memory of what is installed. So they decide rightly after a sleep, a restore or the loss
//! of an ephemeral etcd too.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::Key;
use sublet_crds::{Chart, ChartState, ChartStatus};

/// Label on a release: a hash of the chart and the values that it was installed from.
pub const DIGEST: &str = "sublet.dev/chart-digest";
/// Label on a release: the revision that Sublet made. Helm passes labels on, so another's revision has an older one.
pub const REVISION: &str = "sublet.dev/chart-revision";
/// After this long, someone else's unfinished operation on a release is taken to have been killed.
const ABANDONED_AFTER: Duration = Duration::from_mins(15);

// The files of a Job.
pub const ARCHIVE: &str = "chart.tgz";
pub const CA: &str = "ca.crt";
pub const USERNAME: &str = "username";
pub const PASSWORD: &str = "password";
/// A number follows, in the order of precedence.
pub const VALUES: &str = "values-";

/// A release that is wanted, or was until lately.
pub struct Entry {
    /// As last reported.
    pub status: ChartStatus,
    /// There is none once it has been removed from its list.
    pub chart: Option<Chart>,
}

/// What a chart takes from ConfigMaps and Secrets.
#[derive(Default)]
pub struct Inputs {
    pub files: BTreeMap<String, Vec<u8>>,
    pub digest: String,
    /// The version of the repository's Secret. A new one is a reason to try again, but not to upgrade.
    pub login: String,
    /// What no status may quote.
    pub secrets: Vec<String>,
}

/// One run of Helm.
pub struct Step {
    /// Equal for two attempts at the same thing.
    pub id: String,
    /// Its place in [`Survey::statuses`].
    pub index: usize,
    pub release: Key,
    /// The revision that it will make.
    pub revision: u32,
    /// With none, the release is uninstalled.
    pub chart: Option<Chart>,
    pub inputs: Inputs,
}

#[derive(Default)]
pub struct Survey {
    pub statuses: Vec<ChartStatus>,
    pub next: Option<Step>,
}

pub fn release_of(status: &ChartStatus) -> Key {
    Key::new(&status.namespace, &status.name)
}

/// In the order of their turns: the class's first, and removals before what may take their place.
///
/// Only what this VirtualCluster's status has listed is ever removed, and so nothing that came with a backup.
pub fn entries(class: &[Chart], own: &[Chart], earlier: &[ChartStatus]) -> Vec<Entry> {
    let is_of =
        |chart: &Chart, status: &ChartStatus| chart.name == status.name && chart.namespace() == status.namespace;
    let mut all = Vec::new();
    for (from_class, charts) in [(true, class), (false, own)] {
        let earlier = || earlier.iter().filter(move |status| status.from_class == from_class);
        let removed = earlier().filter(|status| !class.iter().chain(own).any(|chart| is_of(chart, status)));
        all.extend(removed.map(|status| Entry { status: status.clone(), chart: None }));
        all.extend(charts.iter().map(|chart| {
            let (name, namespace) = (chart.name.clone(), chart.namespace().to_owned());
            let last = earlier().find(|status| is_of(chart, status)).cloned().unwrap_or_default();
            let status = ChartStatus { name, namespace, from_class, keep: chart.keep, ..last };
            Entry { status, chart: Some(chart.clone()) }
        }));
    }
    all
}

/// The indices of the entries, with each run of removals reversed: what was installed later may need the earlier.
pub fn turns(entries: &[Entry]) -> Vec<usize> {
    let mut indices: Vec<_> = (0..entries.len()).collect();
    let are_removals = |one: &usize, next: &usize| entries[*one].chart.is_none() && entries[*next].chart.is_none();
    indices.chunk_by_mut(are_removals).for_each(<[usize]>::reverse);
    indices
}

/// The metadata of the Secret that records a release's newest revision.
pub struct Record<'a>(pub &'a Value);

impl<'a> Record<'a> {
    pub fn newest(secrets: &'a [Value], release: &Key) -> Option<Self> {
        let is_its = |secret: &&Value| {
            secret.namespace() == release.namespace && secret.label("name") == Some(release.name.as_str())
        };
        secrets.iter().filter(is_its).map(Self).max_by_key(Self::revision)
    }

    pub fn revision(&self) -> u32 {
        self.0.label("version").and_then(|version| version.parse().ok()).unwrap_or_default()
    }

    fn status(&self) -> &str {
        self.0.label("status").unwrap_or_default()
    }

    fn is_sublets(&self) -> bool {
        self.0.label(REVISION) == self.0.label("version")
    }

    pub fn is_deployed(&self, digest: &str) -> bool {
        self.status() == "deployed" && self.is_sublets() && self.0.label(DIGEST) == Some(digest)
    }

    /// A release that Sublet has never installed or upgraded is someone else's.
    pub fn is_removable(&self) -> bool {
        self.status() != "uninstalled" && self.0.label(DIGEST).is_some()
    }

    /// Whether Helm would refuse to go on because of a run that was killed, given that no Job of Sublet's runs.
    pub fn is_abandoned(&self, now: Timestamp) -> bool {
        let is_old = self.0.time("metadata.creationTimestamp").is_some_and(|created| created < now - ABANDONED_AFTER);
        (self.status().starts_with("pending-") || self.status() == "uninstalling") && (self.is_sublets() || is_old)
    }
}

impl Survey {
    /// Leaves out the releases that are gone, or are no longer Sublet's concern.
    pub fn forget(&mut self, gone: &[usize]) {
        if let Some(step) = &mut self.next {
            step.index -= gone.iter().filter(|index| **index < step.index).count();
        }
        let all = std::mem::take(&mut self.statuses).into_iter().enumerate();
        self.statuses = all.filter(|(index, _)| !gone.contains(index)).map(|(_, status)| status).collect();
    }

    /// Whether the tenant's own bootstrap has to wait.
    pub fn waits_for_class(&self) -> bool {
        self.statuses.iter().any(|status| status.from_class && status.state != ChartState::Installed)
    }
}

impl Inputs {
    /// A part of Helm's log as one line, for a status.
    pub fn redact(&self, log: &str) -> String {
        let hidden = self.secrets.iter().fold(log.to_owned(), |text, secret| text.replace(secret, "***"));
        format!("{:.1000}", hidden.split_whitespace().collect::<Vec<_>>().join(" "))
    }
}
