//! The framework for every synced kind. A [`Kind`] says what to watch, and plans the writes for one key.
//!
//! A plan reads through a [`Context`]. The engine notes each read, and plans again when what was read changes.

pub mod annotations;
mod context;
pub mod copy;
pub mod dropped;
pub mod fields;
pub mod labels;
pub mod mirror;
pub mod scrub;

pub use context::{Action, Context, KeyPair, Plan, Side, Topic, Verb, View, event};
use serde_json::Value;

use crate::resource::{Keep, Key, Resource};

/// Which queue a change waits in. In a burst, new pods go before status, and status before Events.
#[derive(Clone, Copy)]
pub enum Lane {
    Spec,
    Status,
    Event,
}

#[derive(Clone, Copy)]
pub enum Scope {
    Everywhere,
    Workloads,
    Namespace(&'static str),
}

/// A resource to watch. Kinds share watches, and the first to ask decides scope, labels and what is cached.
#[derive(Clone, Copy)]
pub struct Watch {
    pub side: Side,
    pub resource: Resource,
    pub scope: Scope,
    pub labels: &'static str,
    pub keep: Keep,
    /// The key to plan when an object changes, besides those whose plans read it.
    pub key: fn(&Value) -> Option<Key>,
    pub lane: Lane,
    /// Whether the other kinds go on when this watch fails.
    pub optional: bool,
}

impl Watch {
    pub fn new(side: Side, resource: Resource) -> Self {
        let lane = if side == Side::Tenant { Lane::Spec } else { Lane::Status };
        Self {
            side,
            resource,
            scope: Scope::Everywhere,
            labels: "",
            keep: Keep::Whole,
            key: |_| None,
            lane,
            optional: false,
        }
    }

    /// Plans each object under its own key.
    pub fn each(side: Side, resource: Resource) -> Self {
        Self { key: |object| Some(Key::of(object)), ..Self::new(side, resource) }
    }

    /// Plans each copy under the key of its original.
    pub fn copies(resource: Resource) -> Self {
        Self { scope: Scope::Workloads, key: copy::original_key, ..Self::new(Side::Host, resource) }
    }

    /// Caches nothing: when a plan reads such an object, it is fetched.
    pub fn changes(side: Side, resource: Resource) -> Self {
        Self { keep: Keep::Nothing, ..Self::new(side, resource) }
    }

    #[must_use]
    pub fn trimmed(self, trim: fn(&mut Value)) -> Self {
        Self { keep: Keep::Trimmed(trim), ..self }
    }
}

type Planner = Box<dyn Fn(&mut Context<'_>, &Key) + Send + Sync>;

pub struct Kind {
    pub name: &'static str,
    pub watches: Vec<Watch>,
    /// Keys that are planned although no object has them.
    pub standing: Vec<Key>,
    pub plan: Planner,
    /// Plans how the tenant learns that a write was refused.
    pub refused: fn(&mut Context<'_>, &Value, &str, &str),
    /// The tenant's resource that a refusal is reported on.
    pub subject: Option<Resource>,
}

impl Kind {
    pub fn new(
        name: &'static str,
        watches: impl Into<Vec<Watch>>,
        plan: impl Fn(&mut Context<'_>, &Key) + Send + Sync + 'static,
    ) -> Self {
        let (watches, plan) = (watches.into(), Box::new(plan));
        Self { name, watches, standing: Vec::new(), plan, refused: |_, _, _, _| {}, subject: None }
    }

    /// A kind whose objects go from the tenant to the host.
    pub fn copied(resource: Resource, plan: impl Fn(&mut Context<'_>, &Key) + Send + Sync + 'static) -> Self {
        let watches = [Watch::each(Side::Tenant, resource), Watch::copies(resource)];
        Self { subject: Some(resource), ..Self::new(resource.kind, watches, plan) }
    }

    #[must_use]
    pub fn watching(mut self, watch: Watch) -> Self {
        self.watches.push(watch);
        self
    }

    #[must_use]
    pub fn standing(self, keys: impl IntoIterator<Item = Key>) -> Self {
        Self { standing: keys.into_iter().collect(), ..self }
    }

    /// Tells the tenant why the object with this key is not, or not wholly, on the host.
    pub fn report(&self, cx: &mut Context<'_>, key: &Key, reason: &str, message: &str) {
        let Some(resource) = self.subject else { return };
        if let Some(original) = cx.get(Side::Tenant, &resource.keyed(key)) {
            let message = scrub::Scrubber::new(cx, &original).text(message);
            cx.warn(resource, &original, reason, &message);
            (self.refused)(cx, &original, reason, &message);
        }
    }
}
