//! The status of a tenant's background tasks, for its next plan.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use sublet_core::report::Problem;
use sublet_core::resource::Key;

use crate::charts::Survey;

use super::waker::WakerStatus;

/// A tenant has at most one task of each kind at a time.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum TaskKind {
    Etcd,
    ExternalEtcd,
    Bootstrap,
    Secrets,
    Volumes,
}

#[derive(Clone, Default)]
pub struct TaskStatus {
    /// What the task was for. The results of another input say nothing about this one.
    pub input: String,
    pub is_running: bool,
    pub ended: Option<Timestamp>,
    /// Why the last one failed.
    pub problem: Option<Problem>,
    /// How many have failed in a row.
    pub failures: u32,
    pub etcd: EtcdStatus,
    /// Where the next task goes on, in a list that is too long for one.
    pub next_page: Option<String>,
    /// What it has listed.
    pub found: Vec<Key>,
    /// What it has learnt of the charts.
    pub survey: Option<Arc<Survey>>,
}

#[derive(Clone, Default)]
pub struct EtcdStatus {
    /// Whether the last task changed etcd, or found a new alarm. The next may then start at once.
    pub took_step: bool,
    pub alarm: Option<Problem>,
    /// What the fullest member has left of its quota.
    pub free_bytes: Option<u64>,
    pub defragmented_at: Option<Timestamp>,
}

pub struct ListenerStatus {
    /// The IPs of the operator's pod.
    pub addresses: Vec<String>,
    pub port: u16,
    /// The last request that should wake the tenant.
    pub last_request: Option<Timestamp>,
}

pub struct Tasks {
    pub statuses: BTreeMap<TaskKind, TaskStatus>,
    /// An error is why there is no listener, although one was asked for.
    pub listener: Option<Result<ListenerStatus, String>>,
    pub waker: Option<WakerStatus>,
    pub leading_since: Timestamp,
}

impl Tasks {
    pub fn last(&self, kind: TaskKind, input: &str) -> TaskStatus {
        self.statuses.get(&kind).filter(|status| status.input == input).cloned().unwrap_or_default()
    }

    /// The last request, to the tenant's API or to one of its backends, that should wake it.
    pub fn last_request(&self) -> Option<Timestamp> {
        let to_api = self.listener.as_ref().and_then(|listener| listener.as_ref().ok()?.last_request);
        to_api.max(self.waker.as_ref().and_then(|waker| waker.last_request))
    }

    pub fn is_running(&self, kind: TaskKind) -> bool {
        self.statuses.get(&kind).is_some_and(|status| status.is_running)
    }
}

impl TaskStatus {
    /// Whether the last one succeeded, and left nothing for another.
    pub fn is_complete(&self) -> bool {
        self.ended.is_some() && !self.is_running && self.problem.is_none() && self.next_page.is_none()
    }

    /// Whether there has been none yet, or the last ended this long ago.
    pub fn is_due(&self, wait: Duration, now: Timestamp) -> bool {
        !self.is_running
            && self.ended.is_none_or(|ended| wait.is_zero() || ended.checked_add(wait).is_ok_and(|due| due <= now))
    }
}
