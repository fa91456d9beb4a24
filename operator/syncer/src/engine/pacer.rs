//! Connects the backlog to the watches and the work queue. A held pod occupies no worker: it is planned again when
//! its turn comes.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use sublet_core::bounds::Limits;
use sublet_core::json::Json;
use sublet_core::kinds::SELECTED_NODE;
use sublet_core::resource::{POD, PVC, Resource};
use sublet_core::sync::Lane;
use sublet_runtime::cache::Notice;
use sublet_runtime::metrics::{self, IntGaugeVec};
use tokio::time::Instant;

use super::backlog::{Backlog, NewCopy, Rank};
use super::graph::{Graph, Task};

/// Held pods get an Event once the scheduler has been silent for this long, and are planned this often to learn of it.
pub const LONG_SILENCE: Duration = Duration::from_secs(30);
pub const SILENT_REASON: &str = "WaitingForScheduler";
pub const SILENT_MESSAGE: &str = "the host's scheduler has not answered this cluster's earlier pods, so new ones are \
                                  sent to the host slowly; ask the host's admin whether it is down or overloaded";

static HELD: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    metrics::gauge("sublet_syncer_held_pods", "Pods that wait for their turn at the host's scheduler.", &[])
});

pub struct Pacer {
    backlog: Mutex<Backlog<Task>>,
    graph: Arc<Graph>,
}

fn is_answered(copy: &Value) -> bool {
    copy.condition("PodScheduled").is_some() || copy.has("spec.nodeName") || copy.has("status.nominatedNodeName")
}

impl Pacer {
    pub fn new(limits: Limits, graph: Arc<Graph>) -> Self {
        Self { backlog: Mutex::new(Backlog::new(limits, Instant::now())), graph }
    }

    /// Makes a change, and queues the pods that it makes room for.
    fn update<T>(&self, change: impl FnOnce(&mut Backlog<Task>, Instant) -> T) -> T {
        let (mut backlog, now) = (self.backlog.lock(), Instant::now());
        let result = change(&mut backlog, now);
        for task in backlog.release(now) {
            self.graph.queue.add(task, Lane::Spec as usize);
        }
        result
    }

    /// Whether the copy may be created now. If so, [`Self::sent`] must follow.
    pub fn request(&self, task: &Task, copy: &Value, pod: impl FnOnce() -> Value) -> bool {
        self.update(|backlog, now| backlog.request(task, NewCopy::of(copy), || Rank::of(&pod()), now))
    }

    pub fn sent(&self, copy: &Value, is_created: bool) {
        self.update(
            |backlog, now| if is_created { backlog.created(copy.name(), now) } else { backlog.gone(copy.name()) },
        );
    }

    pub fn withdraw(&self, task: &Task) {
        self.update(|backlog, _| backlog.withdraw(task));
    }

    /// Gives up on the copies that have stalled.
    pub fn tick(&self) {
        metrics::set(&HELD, &[], self.update(|backlog, _| backlog.held()));
    }

    pub fn is_scheduler_silent(&self) -> bool {
        self.backlog.lock().silence(Instant::now()) >= LONG_SILENCE
    }

    /// Handles a change on the host.
    pub fn notice(&self, resource: Resource, notice: Notice<'_>) {
        match notice {
            Notice::Changed(copy) if resource == POD && is_answered(copy) => {
                self.update(|backlog, now| backlog.answered(copy.name(), now));
            }
            Notice::Removed(copy) if resource == POD => self.update(|backlog, _| backlog.gone(copy.name())),
            Notice::Changed(pvc) if resource == PVC && pvc.annotation(SELECTED_NODE).is_some() => {
                self.update(|backlog, now| backlog.node_selected(pvc.name(), now));
            }
            _ => {}
        }
    }
}
