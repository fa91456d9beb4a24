//! Decides when a pod's copy may join the queue of the host's scheduler, which all tenants share.
//!
//! That queue is first in, first out. Each tenant keeps only a few copies in it and adds one for each that the
//! scheduler answers, so busy tenants take turns and a lone one still keeps the scheduler busy.

mod line;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::Duration;

use line::Line;
pub use line::Rank;
use serde_json::Value;
use sublet_core::bounds::Limits;
use sublet_core::json::Json;
use tokio::time::Instant;

/// How many of a tenant's copies are to be at the scheduler on average, and so ahead of another tenant's pod. With
/// fewer, the scheduler idles while its answers travel.
const QUEUED: f64 = 3.0;
/// The window also holds the copies that are on their way to the host, so it grows with the host's time to admit one.
const SMALLEST_WINDOW: f64 = 2.0;
const LARGEST_WINDOW: f64 = 12.0;
/// A copy that has no answer by now waits for something else, or the scheduler is down.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// A tenant's whole `podBurst` refills in this time.
const REFILL: Duration = Duration::from_mins(10);

/// What matters here of a pod's copy.
#[derive(Clone, Default)]
pub struct NewCopy {
    name: String,
    pvcs: Vec<String>,
    /// It is in a PodGroup or for another scheduler, so it may get no answer until many others have arrived.
    is_batched: bool,
}

impl NewCopy {
    pub fn of(copy: &Value) -> Self {
        let pvcs = copy.each("spec.volumes[].persistentVolumeClaim.claimName");
        Self {
            name: copy.name().to_owned(),
            pvcs: pvcs.into_iter().map(|name| name.text("").to_owned()).collect(),
            is_batched: copy.has("spec.schedulingGroup") || copy.has("spec.schedulerName"),
        }
    }
}

struct Unanswered {
    copy: NewCopy,
    sent_at: Instant,
    created_at: Option<Instant>,
}

/// `T` names a pod of the tenant.
pub struct Backlog<T> {
    limits: Limits,
    /// What is left of `podBurst`, and when that was.
    allowance: (f64, Instant),
    /// How many may be unanswered or released.
    window: f64,
    unanswered: Vec<Unanswered>,
    /// Each has a place in the window, and is about to ask for it.
    released: BTreeSet<T>,
    held: Line<T>,
    /// When the first copy stalled, of those since the last answer.
    silent_since: Option<Instant>,
}

impl<T: Clone + Ord> Backlog<T> {
    pub fn new(limits: Limits, now: Instant) -> Self {
        Self {
            limits,
            allowance: (limits.pod_burst.into(), now),
            window: SMALLEST_WINDOW,
            unanswered: Vec::new(),
            released: BTreeSet::new(),
            held: Line::new(),
            silent_since: None,
        }
    }

    /// Whether the copy may be created now. If not, the pod is held until [`Self::release`] returns it.
    pub fn request(&mut self, pod: &T, copy: NewCopy, rank: impl FnOnce() -> Rank, now: Instant) -> bool {
        let is_released = self.released.remove(pod);
        if !is_released && copy.is_batched && self.spend_burst(now) {
            self.held.leave(pod);
            return true;
        }
        let is_first = self.held.count() == 0;
        if is_released || is_first && self.has_room() {
            self.unanswered.push(Unanswered { copy, sent_at: now, created_at: None });
            return true;
        }
        if is_first && self.limits.any_pod_bursts && self.spend_burst(now) {
            return true;
        }
        self.held.join(pod, rank);
        false
    }

    /// The pod needs no copy now.
    pub fn withdraw(&mut self, pod: &T) {
        self.held.leave(pod);
        self.released.remove(pod);
    }

    pub fn created(&mut self, name: &str, now: Instant) {
        for one in self.unanswered.iter_mut().filter(|one| one.copy.name == name) {
            one.created_at = Some(now);
        }
    }

    /// The copy was refused or deleted.
    pub fn gone(&mut self, name: &str) {
        self.unanswered.retain(|one| one.copy.name != name);
    }

    /// The scheduler has found the copy a node, or has found that none fits.
    pub fn answered(&mut self, name: &str, now: Instant) {
        self.answer(|copy| copy.name == name, now);
    }

    /// The scheduler has chosen a node for this PVC. It binds the PVC's pod only once the volume exists.
    pub fn node_selected(&mut self, pvc: &str, now: Instant) {
        self.answer(|copy| copy.pvcs.iter().any(|name| name == pvc), now);
    }

    /// The held pods whose turn has come. Each must be followed by [`Self::request`] or [`Self::withdraw`].
    pub fn release(&mut self, now: Instant) -> Vec<T> {
        let before = self.unanswered.len();
        self.unanswered.retain(|one| one.created_at.is_none_or(|created_at| now < created_at + STALL_TIMEOUT));
        if self.unanswered.len() < before {
            self.window = SMALLEST_WINDOW;
            self.silent_since.get_or_insert(now);
        }
        let mut pods = Vec::new();
        while self.has_room()
            && let Some(pod) = self.held.take_first()
        {
            self.released.insert(pod.clone());
            pods.push(pod);
        }
        pods
    }

    pub fn held(&self) -> usize {
        self.held.count()
    }

    /// For how long no copy has been answered in time.
    pub fn silence(&self, now: Instant) -> Duration {
        self.silent_since.map_or(Duration::ZERO, |since| now - since)
    }

    fn answer(&mut self, is_answered: impl Fn(&NewCopy) -> bool, now: Instant) {
        let answered: Vec<_> = self.unanswered.extract_if(.., |one| is_answered(&one.copy)).collect();
        for Unanswered { sent_at, created_at, .. } in answered {
            self.silent_since = None;
            // Only a full window shows whether it has the right size.
            if self.held.count() > 0 && now > sent_at {
                // The share of a copy's time that it spent at the scheduler is the share of the window that is there.
                let share = (now - created_at.unwrap_or(now)).div_duration_f64(now - sent_at);
                let step = (QUEUED - self.window * share) / self.window;
                self.window = (self.window + step).clamp(SMALLEST_WINDOW, LARGEST_WINDOW);
            }
        }
    }

    fn has_room(&self) -> bool {
        let taken = u32::try_from(self.unanswered.len() + self.released.len()).unwrap_or(u32::MAX);
        f64::from(taken) < self.window.round()
    }

    fn spend_burst(&mut self, now: Instant) -> bool {
        let (burst, (left, counted_at)) = (f64::from(self.limits.pod_burst), self.allowance);
        let left = (left + burst * (now - counted_at).div_duration_f64(REFILL)).min(burst);
        let is_enough = left >= 1.0;
        self.allowance = (if is_enough { left - 1.0 } else { left }, now);
        is_enough
    }
}
