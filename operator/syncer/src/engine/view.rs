//! What one run of a task sees. It notes each read, and fetches what no cache holds.

use futures::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;
use sublet_core::json::{Json, UNREADABLE};
use sublet_core::names::HostName;
use sublet_core::resource::{Address, Keep, Key, Resource};
use sublet_core::sync::{Context, KeyPair, Plan, Side, Topic, View};
use sublet_runtime::api::{Error, Result};

use super::graph::{Read, Task};
use super::{Engine, namespaces};

/// No plan needs this many rounds of fetches, each depending on the last.
const MAX_ROUNDS: usize = 8;

/// With a body, a request to the tenant that stores nothing.
#[derive(Clone, PartialEq)]
struct Fetch(Side, Address, Option<Value>);

pub struct Pass<'a> {
    engine: &'a Engine<'a>,
    task: &'a Task,
    departed: Option<Box<Value>>,
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    reads: Vec<Read>,
    fetched: Vec<(Fetch, Option<Value>)>,
    missing: Vec<Fetch>,
    /// By purpose, so that a plan that is dropped for a fetch wastes none.
    keys: Vec<(String, KeyPair)>,
    /// Whether there is any object for the task to be about.
    alive: bool,
    unanswered: bool,
    /// An object that the plan has read, and that is only a part of what its API server has.
    unreadable: Option<(Side, Resource, Value)>,
}

impl<'a> Pass<'a> {
    pub fn new(engine: &'a Engine<'a>, task: &'a Task) -> Self {
        let departed = engine.graph.memory(task, |memory| memory.departed.clone());
        Self { engine, task, departed, notes: Mutex::default() }
    }

    pub fn plan(&self, planner: impl Fn(&mut Context<'_>, &Key)) -> Plan {
        let mut cx = Context::new(self, &self.engine.link.settings, &self.engine.store, Timestamp::now());
        planner(&mut cx, self.task.key());
        let Some((side, resource, object)) = self.notes.lock().unreadable.take() else { return cx.plan };
        // What is on the host stays as it is, and so does all that it uses.
        cx.plan = Plan { facts: cx.plan.facts, ..Plan::default() };
        let message =
            format!("{} is nested too deeply for Sublet to read, so this is not synced", object.text(UNREADABLE));
        if side == Side::Tenant {
            cx.warn(resource, &object, "Unsupported", &message);
        } else {
            tracing::warn!(object = %resource.of(&object), "{message}");
        }
        cx.plan
    }

    /// Plans until the plan has all that it reads.
    pub async fn plan_fully(&self, planner: impl Fn(&mut Context<'_>, &Key)) -> Result<Plan> {
        for _ in 0..MAX_ROUNDS {
            let plan = self.plan(&planner);
            let missing = std::mem::take(&mut self.notes.lock().missing);
            if missing.is_empty() {
                return Ok(plan);
            }
            let answers = join_all(missing.iter().map(|fetch| self.fetch(fetch))).await;
            let answers = answers.into_iter().collect::<Result<Vec<_>>>()?;
            self.notes.lock().fetched.extend(missing.into_iter().zip(answers));
        }
        Err(Error::Unreachable("the plan keeps asking for more".into()))
    }

    async fn fetch(&self, Fetch(side, address, body): &Fetch) -> Result<Option<Value>> {
        if *side == Side::Host {
            self.engine.link.requests.wait(1).await;
        }
        let api = self.engine.link.api(*side);
        let Some(body) = body else { return api.get(address).await };
        let answer = api.create(address, body).await.inspect_err(|error| {
            // The pod that needs the token is about to be deleted, which has it planned again.
            if namespaces::is_deleted(error) {
                return;
            }
            if matches!(error.code(), Some(404 | 409)) {
                tracing::debug!(%address, %error, "a request names an object that is gone");
            } else {
                tracing::warn!(%address, %error, "the tenant did not grant a request");
            }
            self.notes.lock().unanswered = true;
        });
        Ok(answer.ok())
    }

    /// Whether the plan lacked something that has to be fetched, or there is a deleted copy to forget.
    pub fn has_loose_ends(&self) -> bool {
        !self.notes.lock().missing.is_empty() || self.departed.is_some()
    }

    pub fn went_unanswered(&self) -> bool {
        self.notes.lock().unanswered
    }

    /// Forgets the deleted copy, now that it has been handled.
    pub fn forget_deleted(&self) {
        self.engine
            .graph
            .memory(self.task, |memory| memory.departed.take_if(|now| Some(&*now) == self.departed.as_ref()));
    }

    pub fn finish(self) {
        let Notes { reads, alive, .. } = self.notes.into_inner();
        let (kind, key) = (&self.engine.kinds[self.task.kind()], self.task.key());
        // A plan may stop short of its object, to wait for a fact. It must then still hear of that fact.
        let has_object = |resource| {
            let has =
                |side, key: &Key| self.engine.cache(side, resource).is_some_and(|(.., cache)| cache.contains(key));
            let id = self.engine.link.settings.id.as_str();
            has(Side::Tenant, key) || has(Side::Host, &Key::new(id, HostName::of(key).as_str()))
        };
        let alive = alive || kind.standing.contains(key) || kind.subject.is_some_and(has_object);
        self.engine.graph.settle(self.task, reads, alive);
    }

    fn follow(&self, read: Read) {
        self.engine.graph.follow(self.task, read);
        self.notes.lock().reads.push(read);
    }

    fn fetched(&self, fetch: Fetch) -> Option<Value> {
        let mut notes = self.notes.lock();
        if let Some((_, answer)) = notes.fetched.iter().find(|(done, _)| *done == fetch) {
            return answer.clone();
        } else if !notes.missing.contains(&fetch) {
            notes.missing.push(fetch);
        }
        None
    }

    fn note_use(&self, topic: &Topic, stated: bool) {
        self.notes.lock().alive |= stated && matches!(topic, Topic::Use(..));
    }
}

impl View for Pass<'_> {
    fn get(&self, side: Side, address: &Address, follow: bool) -> Option<Value> {
        let cached = self.engine.cache(side, address.resource);
        if let Some((source, ..)) = cached.filter(|_| follow) {
            self.follow(self.engine.graph.read_of(source, &address.key));
        }
        let object = match cached {
            Some((_, watch, cache)) if !matches!(watch.keep, Keep::Nothing) => cache.get(&address.key),
            _ => self.live(side, address),
        };
        let mut notes = self.notes.lock();
        notes.alive |= follow && object.is_some();
        if let Some(object) = object.as_ref().filter(|object| object.has(UNREADABLE)) {
            notes.unreadable = Some((side, address.resource, object.clone()));
        }
        object
    }

    fn list(&self, side: Side, resource: Resource, namespace: &str) -> Vec<Value> {
        let Some((source, _, cache)) = self.engine.cache(side, resource) else { return Vec::new() };
        self.follow(self.engine.graph.read_of(source, namespace));
        let mut objects = cache.list(namespace);
        objects.retain(|object| !object.has(UNREADABLE));
        objects
    }

    fn live(&self, side: Side, address: &Address) -> Option<Value> {
        // Such a path would be that of the whole collection.
        if address.key.name.is_empty() { None } else { self.fetched(Fetch(side, address.clone(), None)) }
    }

    fn ask(&self, address: &Address, body: &Value) -> Option<Value> {
        self.fetched(Fetch(Side::Tenant, address.clone(), Some(body.clone())))
    }

    fn facts(&self, topic: &Topic) -> Vec<Value> {
        self.follow(self.engine.graph.read_of_topic(topic));
        let facts = self.engine.graph.facts(topic);
        self.note_use(topic, !facts.is_empty());
        facts
    }

    fn is_stated(&self, topic: &Topic) -> bool {
        self.follow(self.engine.graph.read_of_topic(topic));
        let stated = self.engine.graph.is_stated(topic);
        self.note_use(topic, stated);
        stated
    }

    fn departed(&self) -> Option<Value> {
        self.departed.as_deref().cloned()
    }

    fn key_pair(&self, purpose: &str, key_type: &str) -> Option<KeyPair> {
        let mut notes = self.notes.lock();
        if let Some((_, pair)) = notes.keys.iter().find(|(known, _)| known == purpose) {
            return Some(pair.clone());
        }
        let pair = self.engine.keys.take(key_type)?;
        notes.keys.push((purpose.to_owned(), pair.clone()));
        Some(pair)
    }
}
