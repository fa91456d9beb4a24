//! A watched resource, held as compact JSON text and parsed when it is read.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use kube_runtime::watcher::{self, Event};
use miniz_oxide::deflate::compress_to_vec;
use miniz_oxide::inflate::decompress_to_vec;
use parking_lot::RwLock;
use serde_json::Value;
use sublet_core::json::{Json, UNREADABLE};
pub use sublet_core::resource::Keep;
use sublet_core::resource::{DEFINITION, EVENT, Key, Resource};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::api::Api;
use crate::backoff;
use crate::watched::Watched;

/// A watch or a list that has been silent for this long is renewed, which also ends one that has stalled.
const WATCH_TIMEOUT_SECONDS: u32 = 120;
/// How often a resource that the server does not serve is looked for again.
const ABSENT_RETRY: Duration = Duration::from_secs(10);
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(15);
/// A quiet resource sends nothing to show that its watch has resumed, so this long without an error counts as that.
const RESUMED_AFTER: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
pub enum Notice<'a> {
    Changed(&'a Value),
    /// With the object's last known state.
    Removed(&'a Value),
    /// A full list has been read. With [`Keep::Nothing`], removals during the gap went unannounced.
    Listed,
}

pub type Listener = Box<dyn Fn(Notice<'_>) + Send + Sync>;

type Events = BoxStream<'static, watcher::Result<Event<Value>>>;

pub struct Cache {
    resource: Resource,
    namespace: String,
    labels: String,
    fields: String,
    keep: Keep,
    compressed: bool,
    /// The field that [`Cache::find`] goes by.
    indexed: Option<&'static str>,
    timeout_seconds: u32,
    listener: Listener,
    state: RwLock<State>,
    synced: watch::Sender<bool>,
}

#[derive(Default)]
struct State {
    entries: BTreeMap<Key, Entry>,
    /// The sum of the entries' sizes.
    bytes: usize,
    /// The newest version that the watch has delivered.
    watched: u64,
    failure: Option<String>,
}

struct Entry {
    version: u64,
    /// Without `resourceVersion`, so that equal text means an unchanged object.
    json: Box<[u8]>,
    compressed: bool,
    /// Of the indexed field. It fits in the entry's padding, where a real index would cost each object a key.
    tag: u32,
    /// Of the whole object, as JSON.
    size: usize,
}

impl Entry {
    fn parse(&self) -> Value {
        let inflated = self.compressed.then(|| decompress_to_vec(&self.json).unwrap_or_default());
        let mut object: Value = serde_json::from_slice(inflated.as_deref().unwrap_or(&self.json)).unwrap_or_default();
        object.set("metadata.resourceVersion", self.version.to_string());
        object
    }
}

fn version(object: &Value) -> u64 {
    object.text("metadata.resourceVersion").parse().unwrap_or_default()
}

fn tag(text: &str) -> u32 {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    u32::try_from(hasher.finish() >> 32).unwrap_or_default()
}

impl Cache {
    /// An empty `namespace` means all, and empty `labels` every object.
    pub fn new(resource: Resource, namespace: &str, labels: &str, keep: Keep, listener: Listener) -> Self {
        let (namespace, labels) = (namespace.to_owned(), labels.to_owned());
        Self {
            resource,
            namespace,
            labels,
            fields: String::new(),
            keep,
            compressed: false,
            indexed: None,
            timeout_seconds: WATCH_TIMEOUT_SECONDS,
            listener,
            state: RwLock::default(),
            synced: watch::Sender::new(false),
        }
    }

    /// Holds objects in less than half the memory, for one that is seldom read or changed.
    #[must_use]
    pub fn compressed(self) -> Self {
        Self { compressed: true, ..self }
    }

    /// Lets [`Self::find`] go by the text at this path.
    #[must_use]
    pub fn indexed_by(self, path: &'static str) -> Self {
        Self { indexed: Some(path), ..self }
    }

    /// Watches only what this field selector matches.
    #[must_use]
    pub fn with_fields(self, fields: &str) -> Self {
        Self { fields: fields.to_owned(), ..self }
    }

    pub fn resource(&self) -> Resource {
        self.resource
    }

    pub fn get(&self, key: &Key) -> Option<Value> {
        self.state.read().entries.get(key).map(Entry::parse)
    }

    /// The objects whose indexed field has this text. The others are not parsed.
    pub fn find(&self, text: &str) -> Vec<Value> {
        let (state, wanted) = (self.state.read(), tag(text));
        let likely = state.entries.values().filter(|entry| entry.tag == wanted).map(Entry::parse);
        likely.filter(|object| self.indexed.is_some_and(|path| object.text(path) == text)).collect()
    }

    /// An object's resource version, without parsing it.
    pub fn version(&self, key: &Key) -> Option<u64> {
        self.state.read().entries.get(key).map(|entry| entry.version)
    }

    /// It grows with every change that the watch delivers.
    pub fn newest_version(&self) -> u64 {
        self.state.read().watched
    }

    pub fn contains(&self, key: &Key) -> bool {
        self.state.read().entries.contains_key(key)
    }

    pub fn count(&self) -> usize {
        self.state.read().entries.len()
    }

    /// The size of all the objects as JSON, however little of each is held.
    pub fn bytes(&self) -> usize {
        self.state.read().bytes
    }

    /// The same, of one object.
    pub fn size(&self, key: &Key) -> usize {
        self.state.read().entries.get(key).map_or(0, |entry| entry.size)
    }

    pub fn keys(&self) -> Vec<Key> {
        self.state.read().entries.keys().cloned().collect()
    }

    /// The objects of one namespace, or of all if it is empty, in order.
    pub fn list(&self, namespace: &str) -> Vec<Value> {
        let state = self.state.read();
        let from = state.entries.range(Key::new(namespace, "")..);
        from.take_while(|(key, _)| namespace.is_empty() || key.namespace == namespace).map(|(_, e)| e.parse()).collect()
    }

    /// Why the watch is failing, if it is.
    pub fn failure(&self) -> Option<String> {
        self.state.read().failure.clone()
    }

    /// Waits for the first full list. A resource that the server does not serve counts as empty.
    pub async fn synced(&self) {
        let _ = self.synced.subscribe().wait_for(|synced| *synced).await;
    }

    /// Whether it has been listed, and its watch is not failing.
    pub fn is_current(&self) -> bool {
        *self.synced.borrow() && self.state.read().failure.is_none()
    }

    /// Takes in the reply to a write, so that the next read sees it without waiting for the watch.
    pub fn remember(&self, object: Value) {
        if object["kind"] == self.resource.kind && !matches!(self.keep, Keep::Nothing) {
            self.store(object, Source::Reply);
        }
    }

    fn store(&self, mut object: Value, source: Source) {
        let (key, version) = (Key::of(&object), version(&object));
        for path in ["apiVersion", "kind", "metadata.managedFields", "metadata.resourceVersion"] {
            object.unset(path);
        }
        if matches!(self.keep, Keep::Nothing) {
            return (self.listener)(Notice::Changed(&object));
        }
        let mut json = serde_json::to_vec(&object).unwrap_or_default();
        let (size, compressed) = (json.len(), self.compressed);
        if let Keep::Trimmed(trim) = self.keep {
            let unreadable = object.unset(UNREADABLE);
            trim(&mut object);
            object.map_mut("").extend(unreadable.map(|fields| (UNREADABLE.to_owned(), fields)));
            json = serde_json::to_vec(&object).unwrap_or_default();
        }
        let json: Box<[u8]> = if compressed { compress_to_vec(&json, 2) } else { json }.as_slice().into();
        let tag = self.indexed.map_or(0, |path| tag(object.text(path)));
        let mut state = self.state.write();
        let held = state.entries.get(&key);
        let changed = held.is_none_or(|held| held.json != json);
        let outdated = match source {
            // The watch may already have delivered this object's removal.
            Source::Reply => version <= state.watched.max(held.map_or(0, |held| held.version)),
            Source::Watch => held.is_some_and(|held| held.version >= version),
            Source::List => false,
        };
        if source != Source::Reply {
            state.watched = state.watched.max(version);
        }
        if !outdated {
            let replaced = state.entries.insert(key, Entry { version, json, compressed, tag, size });
            state.bytes = state.bytes + size - replaced.map_or(0, |entry| entry.size);
            drop(state);
            if changed {
                (self.listener)(Notice::Changed(&object));
            }
        }
    }

    fn remove(&self, last: &Value) {
        let (key, version) = (Key::of(last), version(last));
        let mut state = self.state.write();
        state.watched = state.watched.max(version);
        if state.entries.get(&key).is_none_or(|held| held.version <= version) {
            state.bytes -= state.entries.remove(&key).map_or(0, |entry| entry.size);
            drop(state);
            (self.listener)(Notice::Removed(last));
        }
    }

    /// kube's watcher announces no removal for what vanished between two lists.
    fn finish_list(&self, listed: &HashSet<Key>) {
        let mut state = self.state.write();
        let vanished: Vec<_> = state.entries.extract_if(.., |key, _| !listed.contains(key)).collect();
        state.bytes -= vanished.iter().map(|(_, entry)| entry.size).sum::<usize>();
        drop(state);
        for (_, entry) in vanished {
            (self.listener)(Notice::Removed(&entry.parse()));
        }
        (self.listener)(Notice::Listed);
        self.synced.send_replace(true);
    }

    /// Keeps the cache current. It never returns.
    pub async fn run(&self, api: &Api) {
        let mut failures = 0;
        let mut listed = HashSet::new();
        let mut events = self.events(api);
        let (mut listing, mut is_watch_refused) = (false, false);
        loop {
            let next = self.next_event(&mut events, listing);
            let event = if failures > 0 && !listing { timeout(RESUMED_AFTER, next).await } else { Ok(next.await) };
            let Ok(event) = event else {
                (failures, is_watch_refused, self.state.write().failure) = (0, false, None);
                continue;
            };
            let Some(event) = event else { return };
            listing = matches!(event, Ok(Event::Init | Event::InitApply(_)));
            is_watch_refused &= listing || matches!(event, Ok(Event::InitDone));
            match event {
                Ok(Event::Init) => continue,
                Ok(Event::InitApply(object)) => {
                    if !matches!(self.keep, Keep::Nothing) {
                        listed.insert(Key::of(&object));
                    }
                    self.store(object, Source::List);
                }
                Ok(Event::InitDone) => self.finish_list(&std::mem::take(&mut listed)),
                Ok(Event::Apply(object)) => self.store(object, Source::Watch),
                Ok(Event::Delete(object)) => self.remove(&object),
                Err(error) => {
                    failures += 1;
                    is_watch_refused = !matches!(error, watcher::Error::InitialListFailed(_))
                        && refusal(&error).is_some_and(|status| status.code == 403);
                    if !can_resume(&error) {
                        events = self.events(api);
                    }
                    listed.clear();
                    tokio::time::sleep(self.note(&error, failures)).await;
                    continue;
                }
            }
            // With the right to list and not to watch, a list that succeeds is no recovery.
            if !is_watch_refused && std::mem::take(&mut failures) > 0 {
                self.state.write().failure = None;
            }
        }
    }

    /// kube's watcher gives up on a silent watch, but would wait for ever on a page of a list.
    async fn next_event(&self, events: &mut Events, listing: bool) -> Option<watcher::Result<Event<Value>>> {
        if !listing {
            return events.next().await;
        }
        let next = timeout(Duration::from_secs(self.timeout_seconds.into()), events.next()).await;
        next.unwrap_or_else(|late| Some(Err(watcher::Error::InitialListFailed(kube::Error::Service(Box::new(late))))))
    }

    /// Records a failure, and says how long to wait.
    fn note(&self, error: &watcher::Error, failures: u32) -> Duration {
        if matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404) {
            self.state.write().failure = None;
            self.finish_list(&HashSet::new());
            return ABSENT_RETRY;
        }
        if failures > 1 {
            let failure = format!("cannot watch {}: {error}", self.resource.plural);
            if self.state.write().failure.replace(failure.clone()).is_none() {
                tracing::warn!("{failure}");
            }
        }
        let asked =
            refusal(error).and_then(|status| status.details.as_ref()).map(|details| details.retry_after_seconds);
        let least = backoff::exponential(FIRST_BACKOFF, failures, LONGEST_BACKOFF);
        backoff::delay(least, Duration::ZERO, Duration::from_secs(asked.unwrap_or_default().into()))
    }

    fn events(&self, api: &Api) -> Events {
        if matches!(self.keep, Keep::Nothing) { self.events_of::<true>(api) } else { self.events_of::<false>(api) }
    }

    fn events_of<const METADATA: bool>(&self, api: &Api) -> Events {
        let api = match self.namespace.as_str() {
            "" => kube::Api::<Watched<METADATA>>::all_with(api.client(), &self.resource),
            namespace => kube::Api::namespaced_with(api.client(), namespace, &self.resource),
        };
        // A page is held whole. Events are small, and come from etcd, which counts all that are left for each page.
        // A CRD can be a megabyte.
        let page = match self.resource {
            EVENT => 500,
            DEFINITION if !METADATA => 10,
            _ => 100,
        };
        let config = watcher::Config::default().labels(&self.labels).timeout(self.timeout_seconds).page_size(page);
        let config = if self.fields.is_empty() { config } else { config.fields(&self.fields) };
        let unwrap = |event: Event<Watched<METADATA>>| match event {
            Event::Init => Event::Init,
            Event::InitApply(watched) => Event::InitApply(watched.object),
            Event::InitDone => Event::InitDone,
            Event::Apply(watched) => Event::Apply(watched.object),
            Event::Delete(watched) => Event::Delete(watched.object),
        };
        watcher::watcher(api, config).map(move |event| event.map(unwrap)).boxed()
    }
}

fn refusal(error: &watcher::Error) -> Option<&kube::core::Status> {
    match error {
        watcher::Error::WatchError(status)
        | watcher::Error::InitialListFailed(kube::Error::Api(status))
        | watcher::Error::WatchStartFailed(kube::Error::Api(status))
        | watcher::Error::WatchFailed(kube::Error::Api(status)) => Some(status),
        _ => None,
    }
}

/// Whether the watch can go on from its last `resourceVersion`, which spares a struggling server a list.
fn can_resume(error: &watcher::Error) -> bool {
    !matches!(error, watcher::Error::InitialListFailed(_))
        && refusal(error).is_none_or(|status| matches!(status.code, 429 | 500..=503))
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    List,
    Watch,
    Reply,
}

#[cfg(test)]
mod tests;
