//! The generic engine: watch both sides, queue by the tenant's key, plan, apply.

mod apply;
mod backlog;
mod graph;
mod keys;
mod limits;
mod namespaces;
mod pacer;
mod repeats;
mod reverts;
pub mod usage;
mod view;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use graph::{Graph, Task};
use jiff::Timestamp;
use pacer::Pacer;
use serde_json::Value;
use sublet_core::resource::{Address, POD, Resource};
use sublet_core::sync::{Kind, Lane, Scope, Side, Topic, Watch};
use sublet_runtime::cache::{Cache, Notice};
use sublet_runtime::metrics::{self, HistogramVec, IntGaugeVec};
use sublet_runtime::queue::Next;
use view::Pass;

use crate::link::Link;

/// How many keys are worked on at once, which also bounds the requests that one tenant has open on the host.
const WORKERS: usize = 8;
/// How long the start waits for an optional watch.
const OPTIONAL_WATCH_TIMEOUT: Duration = Duration::from_secs(10);

static DEPTH: LazyLock<IntGaugeVec> =
    LazyLock::new(|| metrics::gauge("sublet_syncer_queue_depth", "Keys that wait to be planned.", &[]));
static DELAY: LazyLock<HistogramVec> = LazyLock::new(|| {
    metrics::seconds("sublet_syncer_delay_seconds", "Time from seeing a change to having acted on it.", &["kind"])
});

pub struct Engine<'a> {
    link: &'a Link,
    store: String,
    kinds: Vec<Kind>,
    caches: Vec<(Watch, Arc<Cache>)>,
    graph: Arc<Graph>,
    keys: keys::Keys,
    pacer: Arc<Pacer>,
    started: AtomicBool,
    tally: parking_lot::Mutex<limits::Tally>,
}

impl<'a> Engine<'a> {
    pub fn new(link: &'a Link, store: String) -> Self {
        let kinds = sublet_core::kinds::all(&link.settings);
        let graph = Arc::new(Graph::new(kinds.iter().map(|kind| kind.name).collect()));
        let pacer = Arc::new(Pacer::new(link.settings.bounds.limits, graph.clone()));
        let watches =
            || kinds.iter().enumerate().flat_map(|(index, kind)| kind.watches.iter().map(move |watch| (index, *watch)));
        let mut caches: Vec<(Watch, Arc<Cache>)> = Vec::new();
        for (_, watch) in watches() {
            let same = |other: &Watch| (other.side, other.resource) == (watch.side, watch.resource);
            if !caches.iter().any(|(other, _)| same(other)) {
                let namespace = match watch.scope {
                    Scope::Everywhere => "",
                    Scope::Workloads => link.settings.id.as_str(),
                    Scope::Namespace(namespace) => namespace,
                };
                let triggers: Vec<_> = watches().filter(|(_, other)| same(other)).collect();
                let (graph, source) = (graph.clone(), caches.len());
                let pacer = pacer.clone();
                let listener = Box::new(move |notice: Notice<'_>| {
                    if watch.side == Side::Host {
                        pacer.notice(watch.resource, notice);
                    }
                    graph.notice(source, &triggers, notice);
                });
                let cache = Cache::new(watch.resource, namespace, watch.labels, watch.keep, listener);
                let has_pods = (watch.side, watch.resource) == (Side::Tenant, POD);
                let cache = Arc::new(if has_pods { cache.indexed_by("spec.nodeName") } else { cache });
                if has_pods {
                    *link.pods.lock() = Arc::downgrade(&cache);
                }
                caches.push((watch, cache));
            }
        }
        Self {
            link,
            store,
            kinds,
            caches,
            graph,
            keys: <_>::default(),
            pacer,
            started: AtomicBool::new(false),
            tally: <_>::default(),
        }
    }

    pub async fn run(&self) {
        let watch = join_all(self.caches.iter().map(|(watch, cache)| cache.run(self.link.api(watch.side))));
        let work = async {
            let timeout = |watch: &Watch| if watch.optional { OPTIONAL_WATCH_TIMEOUT } else { Duration::MAX };
            join_all(self.caches.iter().map(|(watch, cache)| tokio::time::timeout(timeout(watch), cache.synced())))
                .await;
            self.take_stock();
            self.gather_facts().await;
            self.started.store(true, Ordering::Relaxed);
            self.graph.news.notify_one();
            let count = async {
                loop {
                    tokio::time::sleep(limits::RECOUNT).await;
                    self.take_stock();
                    self.pacer.tick();
                }
            };
            tokio::select! { _ = join_all((0..WORKERS).map(|_| self.work())) => {}, () = count => {} }
        };
        tokio::join!(watch, work);
    }

    /// Plans everything once and writes nothing, so that no plan depends on incomplete facts.
    async fn gather_facts(&self) {
        for (index, kind) in self.kinds.iter().enumerate() {
            kind.standing
                .iter()
                .for_each(|key| self.graph.queue.add(Task::new(index, key.clone()), Lane::Spec as usize));
        }
        let tasks: Vec<_> = std::iter::from_fn(|| self.graph.queue.next().now_or_never()).collect();
        for (task, _) in tasks {
            let pass = Pass::new(self, &task);
            let plan = pass.plan(&self.kinds[task.kind()].plan);
            // One with nothing to do is planned again only if what it read changes, a later plan's facts included.
            if !plan.chains.is_empty() || !plan.events.is_empty() || pass.has_loose_ends() {
                self.graph.queue.add(task.clone(), Lane::Status as usize);
            } else {
                self.graph.memory(&task, |memory| memory.reverts.note(&plan, &[], Timestamp::now()));
            }
            self.graph.state(&task, plan.facts);
            pass.finish();
            self.graph.queue.done(task, plan.wake_after.map_or(Next::Rest, Next::After));
            tokio::task::consume_budget().await;
        }
        metrics::set(&DEPTH, &[], self.graph.queue.depth());
    }

    async fn work(&self) {
        loop {
            let (task, waited) = self.graph.queue.next().await;
            let began = std::time::Instant::now();
            let next = self.reconcile(&task).await;
            DELAY.with_label_values(&[self.kinds[task.kind()].name]).observe((waited + began.elapsed()).as_secs_f64());
            self.graph.queue.done(task, next);
            metrics::set(&DEPTH, &[], self.graph.queue.depth());
            // Most plans write nothing, and must not keep the watches and the servers waiting.
            tokio::task::consume_budget().await;
        }
    }

    fn cache(&self, side: Side, resource: Resource) -> Option<(usize, &Watch, &Cache)> {
        let mut caches = self.caches.iter().enumerate().map(|(source, (watch, cache))| (source, watch, &**cache));
        caches.find(|(_, watch, _)| (watch.side, watch.resource) == (side, resource))
    }

    pub fn cached(&self, side: Side, address: &Address) -> Option<Value> {
        self.cache(side, address.resource)?.2.get(&address.key)
    }

    pub fn has_started(&self) -> bool {
        self.started.load(Ordering::Relaxed)
    }

    /// Of an optional watch, or of one that is not.
    pub fn failure(&self, optional: bool) -> Option<String> {
        self.caches.iter().filter(|(watch, _)| watch.optional == optional).find_map(|(_, cache)| cache.failure())
    }

    pub fn oldest_wait(&self) -> Duration {
        self.graph.queue.oldest_wait()
    }

    pub fn facts(&self, topic: &Topic) -> Vec<Value> {
        self.graph.facts(topic)
    }

    /// Waits for a change in something that the report includes.
    pub async fn news(&self) {
        self.graph.news.notified().await;
    }
}
