//! Tracks what each plan read and stated, so that a change requeues exactly the plans that depend on it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::Key;
use sublet_core::sync::{Lane, Side, Topic, Watch};
use sublet_runtime::cache::Notice;
use sublet_runtime::queue::Queue;
use tokio::sync::Notify;

use super::repeats::Repeats;
use super::reverts::Reverts;

/// The source of reads that are of topics, not of a cache.
const TOPICS: usize = usize::MAX;
/// Events are synced once nothing else has been planned for this long.
const DEBOUNCE: Duration = Duration::from_millis(100);

/// One key of one kind.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Task(Arc<(usize, Key)>);

impl Task {
    pub fn new(kind: usize, key: Key) -> Self {
        Self(Arc::new((kind, key)))
    }

    pub fn kind(&self) -> usize {
        self.0.0
    }

    pub fn key(&self) -> &Key {
        &self.0.1
    }
}

/// A cache, and the hash of an object or a namespace in it. A collision costs only a needless plan.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub struct Read(usize, u64);

/// What is kept of a task between its runs.
#[derive(Default)]
pub struct Memory {
    reads: Vec<Read>,
    topics: Vec<Topic>,
    /// The names of the Events that its last run had.
    pub events: Vec<String>,
    pub departed: Option<Box<Value>>,
    pub repeats: Repeats,
    pub reverts: Reverts,
}

#[derive(Default)]
struct State {
    /// `None` sorts first, and serves only to bound a range.
    readers: BTreeSet<(Read, Option<Task>)>,
    facts: HashMap<Topic, BTreeMap<Task, Value>>,
    memories: HashMap<Task, Memory>,
}

pub struct Graph {
    kinds: Vec<&'static str>,
    hasher: RandomState,
    state: Mutex<State>,
    pub queue: Queue<Task>,
    pub news: Notify,
}

impl Graph {
    pub fn new(kinds: Vec<&'static str>) -> Self {
        Self {
            kinds,
            hasher: RandomState::new(),
            state: Mutex::default(),
            queue: Queue::with_debounce(DEBOUNCE),
            news: Notify::new(),
        }
    }

    pub fn read_of(&self, source: usize, subject: impl Hash) -> Read {
        Read(source, self.hasher.hash_one(subject))
    }

    pub fn read_of_topic(&self, topic: &Topic) -> Read {
        self.read_of(TOPICS, topic)
    }

    /// Call it before reading, so that no change is missed in between.
    pub fn follow(&self, task: &Task, read: Read) {
        self.state.lock().readers.insert((read, Some(task.clone())));
    }

    /// Replaces what a task follows. One that is not `alive` is forgotten.
    pub fn settle(&self, task: &Task, mut reads: Vec<Read>, alive: bool) {
        let state = &mut *self.state.lock();
        let memory = state.memories.entry(task.clone()).or_default();
        reads.sort_unstable();
        reads.dedup();
        let alive = alive || memory.departed.is_some() || !memory.topics.is_empty();
        for read in memory.reads.iter().chain(&reads).filter(|read| !alive || reads.binary_search(read).is_err()) {
            state.readers.remove(&(*read, Some(task.clone())));
        }
        reads.shrink_to_fit();
        memory.reads = reads;
        if !alive {
            state.memories.remove(task);
        }
    }

    pub fn memory<T>(&self, task: &Task, change: impl FnOnce(&mut Memory) -> T) -> T {
        change(self.state.lock().memories.entry(task.clone()).or_default())
    }

    fn wake(&self, state: &State, first: Read, last: Read, lane: Lane) {
        for (_, task) in state.readers.range((first, None)..).take_while(|(read, _)| *read <= last) {
            if let Some(task) = task {
                self.queue.add(task.clone(), lane as usize);
            }
        }
    }

    /// Handles a change from the cache `source`, which serves these watches of these kinds.
    pub fn notice(&self, source: usize, triggers: &[(usize, Watch)], notice: Notice<'_>) {
        let state = &mut *self.state.lock();
        let lane = triggers.first().map_or(Lane::Status, |(_, watch)| watch.lane);
        let (Notice::Changed(object) | Notice::Removed(object)) = notice else {
            return self.wake(state, Read(source, 0), Read(source, u64::MAX), Lane::Status);
        };
        for (kind, watch) in triggers {
            let Some(key) = (watch.key)(object) else { continue };
            let task = Task::new(*kind, key);
            if matches!(notice, Notice::Removed(_)) && watch.side == Side::Host && watch.resource.kind == "Pod" {
                state.memories.entry(task.clone()).or_default().departed = Some(Box::new(object.clone()));
            }
            // The task's first allocation is shared by all that remembers it.
            let task = state.memories.get_key_value(&task).map_or(task.clone(), |(known, _)| known.clone());
            self.queue.add(task, watch.lane as usize);
        }
        let one = self.read_of(source, Key::of(object));
        self.wake(state, one, one, lane);
        for list in [object.namespace(), ""].map(|namespace| self.read_of(source, namespace)) {
            self.wake(state, list, list, Lane::Status);
        }
    }

    pub fn facts(&self, topic: &Topic) -> Vec<Value> {
        self.state.lock().facts.get(topic).map(|facts| facts.values().cloned().collect()).unwrap_or_default()
    }

    pub fn is_stated(&self, topic: &Topic) -> bool {
        self.state.lock().facts.contains_key(topic)
    }

    /// Replaces what a task states.
    pub fn state(&self, task: &Task, facts: Vec<(Topic, Value)>) {
        let state = &mut *self.state.lock();
        let topics: HashSet<_> = facts.iter().map(|(topic, _)| topic.clone()).collect();
        let earlier = std::mem::replace(
            &mut state.memories.entry(task.clone()).or_default().topics,
            topics.iter().cloned().collect(),
        );
        let withdrawn = earlier.into_iter().filter(|topic| !topics.contains(topic)).map(|topic| (topic, None));
        for (topic, fact) in withdrawn.chain(facts.into_iter().map(|(topic, fact)| (topic, Some(fact)))) {
            let stated = state.facts.entry(topic.clone()).or_default();
            let was_empty = stated.is_empty();
            let before = match &fact {
                Some(fact) => stated.insert(task.clone(), fact.clone()),
                None => stated.remove(task),
            };
            // One more use of what is in use already changes nothing.
            let told = before.as_ref().is_some_and(|fact| !fact.is_null())
                || fact.as_ref().is_some_and(|fact| !fact.is_null());
            let changed = before != fact && (told || was_empty || stated.is_empty());
            if stated.is_empty() {
                state.facts.remove(&topic);
            }
            if changed {
                self.announce(state, &topic);
            }
        }
    }

    fn announce(&self, state: &State, topic: &Topic) {
        let read = self.read_of_topic(topic);
        self.wake(state, read, read, Lane::Spec);
        match topic {
            Topic::Use(name, key) => {
                let kind = self.kinds.iter().position(|kind| kind == name);
                if let Some(kind) = kind {
                    self.queue.add(Task::new(kind, key.clone()), Lane::Spec as usize);
                }
            }
            Topic::DnsPods
            | Topic::DroppedAnnotations
            | Topic::KeptClaims
            | Topic::LostClaims
            | Topic::VolumeRequests
            | Topic::Overlays => {
                self.news.notify_one();
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use serde_json::json;
    use sublet_runtime::queue::Next;

    use super::*;

    fn woken(graph: &Graph) -> Vec<String> {
        let tasks: Vec<_> = std::iter::from_fn(|| graph.queue.next().now_or_never()).collect();
        for (task, _) in &tasks {
            graph.queue.done(task.clone(), Next::Rest);
        }
        tasks.iter().map(|(task, _)| task.key().name.clone()).collect()
    }

    #[tokio::test]
    async fn only_the_first_and_the_last_use_have_an_object_planned() {
        let graph = Graph::new(vec!["Pod", "Secret"]);
        let (one, other) = (Task::new(0, Key::new("a", "one")), Task::new(0, Key::new("a", "other")));
        let uses = || vec![(Topic::Use("Secret", Key::new("a", "key")), Value::Null)];
        let steps = [(&one, uses(), 1), (&other, uses(), 0), (&one, Vec::new(), 0), (&other, Vec::new(), 1)];
        for (task, facts, planned) in steps {
            graph.state(task, facts);
            assert_eq!(woken(&graph), vec!["key"; planned]);
        }
    }

    #[tokio::test]
    async fn a_task_follows_what_it_last_read_and_leaves_nothing_when_it_ends() {
        let graph = Graph::new(vec!["Pod"]);
        let (task, object) =
            (Task::new(0, Key::new("a", "reader")), json!({"metadata": {"namespace": "a", "name": "x"}}));
        let read = graph.read_of(3, Key::of(&object));
        for (alive, planned) in [(true, 1), (false, 0)] {
            graph.follow(&task, read);
            graph.settle(&task, vec![read], alive);
            graph.notice(3, &[], Notice::Changed(&object));
            assert_eq!(woken(&graph), vec!["reader"; planned]);
        }
        let state = graph.state.lock();
        assert!(state.readers.is_empty() && state.memories.is_empty());
    }
}
