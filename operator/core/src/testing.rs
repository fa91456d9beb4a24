//! What the unit tests share: a world to plan in, and seeded generators.

use std::collections::BTreeMap;

use jiff::Timestamp;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use crate::json::Json;
use crate::names::TenantId;
use crate::network::NAMESPACE_NAME;
use crate::resource::{Address, Key, NAMESPACE, Resource};
use crate::selector::{Operator, Requirement, Selector};
use crate::settings::Settings;
use crate::sync::{Context, KeyPair, Kind, Plan, Side, Topic, Verb, View};

pub const STORE: &str = "store-1";

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        max_shrink_time: 10_000,
        ..Config::default()
    }
}

/// Plain keys, keys that are escaped, and keys that look like the result of escaping.
const KEYS: [&str; 6] = [
    "app",
    "app.kubernetes.io/instance",
    "sublet.dev/namespace",
    "label.sublet.dev/instance",
    "namespace.sublet.dev/app",
    NAMESPACE_NAME,
];
const VALUES: [&str; 2] = ["a", "b"];

pub fn labels() -> impl Strategy<Value = Value> {
    prop::collection::btree_map(select(&KEYS[..]), select(&VALUES[..]), 0..4).prop_map(|labels| json!(labels))
}

/// Of the namespace `a` or `b`.
pub fn namespace_labels() -> impl Strategy<Value = Value> {
    (labels(), select(&VALUES[..])).prop_map(|(mut labels, name)| {
        labels[NAMESPACE_NAME] = name.into();
        labels
    })
}

pub fn selector() -> impl Strategy<Value = Selector> {
    let operator = select(&[Operator::In, Operator::NotIn, Operator::Exists, Operator::DoesNotExist][..]);
    let requirement = (select(&KEYS[..]), operator, select(&VALUES[..])).prop_map(|(key, operator, value)| {
        let values = [value];
        Requirement::new(key, operator, if matches!(operator, Operator::In | Operator::NotIn) { &values } else { &[] })
    });
    prop::collection::vec(requirement, 0..3).prop_map(Selector)
}

/// Both sides, as caches hold them.
#[derive(Clone)]
pub struct World {
    pub settings: Settings,
    pub objects: BTreeMap<(Side, Address), Value>,
    /// Where an API server has something else than the cache.
    pub live: BTreeMap<(Side, Address), Option<Value>>,
    pub facts: Vec<(Topic, Value)>,
    pub departed: Option<Value>,
}

impl World {
    pub fn new() -> Self {
        let settings = Settings {
            id: TenantId::of(&Key::new("team", "dev")),
            namespace_uid: "namespace-uid".into(),
            api_address: "10.96.0.7".into(),
            image: "sublet:test".into(),
            minor: 34,
            host_minor: 34,
            ..Settings::default()
        };
        let mut world =
            Self { settings, objects: BTreeMap::new(), live: BTreeMap::new(), facts: Vec::new(), departed: None };
        world.put(Side::Tenant, &NAMESPACE.at("", "kube-system"), json!({"metadata": {"uid": STORE}}));
        world
    }

    pub fn put(&mut self, side: Side, address: &Address, fields: Value) -> &mut Value {
        self.objects.entry((side, address.clone())).insert_entry(address.object(fields)).into_mut()
    }

    pub fn context(&self) -> Context<'_> {
        Context::new(self, &self.settings, STORE, Timestamp::from_second(1_800_000_000).unwrap())
    }

    pub fn plan(&self, kind: &Kind, key: &Key) -> Plan {
        let mut cx = self.context();
        (kind.plan)(&mut cx, key);
        cx.plan
    }

    /// A plan's writes, such as `tenant merge Pod/status`.
    pub fn writes(&self, kind: &Kind, key: &Key) -> Vec<String> {
        let actions = self.plan(kind, key).chains.into_iter().flatten();
        let describe = |action: crate::sync::Action| {
            let verb = match action.verb {
                Verb::Create(_) => "create".to_owned(),
                Verb::Merge(_) | Verb::MergeLists(_) => "merge".to_owned(),
                Verb::Delete { grace_seconds, .. } => {
                    grace_seconds.map_or("delete".into(), |grace| format!("delete({grace})"))
                }
            };
            let part = action.address.subresource.map(|part| format!("/{part}")).unwrap_or_default();
            format!("{} {verb} {}{part}", action.side.name(), action.address.resource.kind)
        };
        actions.map(describe).collect()
    }

    /// Carries out the creations of a plan.
    pub fn create_planned(&mut self, kind: &Kind, key: &Key) {
        for action in self.plan(kind, key).chains.into_iter().flatten() {
            if let Verb::Create(mut object) = action.verb {
                object.set("metadata.uid", "created-uid");
                self.put(action.side, &action.address, object);
            }
        }
    }
}

impl View for World {
    fn get(&self, side: Side, address: &Address, _: bool) -> Option<Value> {
        self.objects.get(&(side, address.clone())).cloned()
    }

    fn list(&self, side: Side, resource: Resource, namespace: &str) -> Vec<Value> {
        let within = |at: &Address| at.resource == resource && (namespace.is_empty() || at.key.namespace == namespace);
        self.objects
            .iter()
            .filter(|((on, at), _)| *on == side && within(at))
            .map(|(_, object)| object.clone())
            .collect()
    }

    fn live(&self, side: Side, address: &Address) -> Option<Value> {
        self.live.get(&(side, address.clone())).cloned().unwrap_or_else(|| self.get(side, address, false))
    }

    fn ask(&self, _: &Address, _: &Value) -> Option<Value> {
        None
    }

    fn facts(&self, topic: &Topic) -> Vec<Value> {
        self.facts.iter().filter(|(stated, _)| stated == topic).map(|(_, fact)| fact.clone()).collect()
    }

    fn is_stated(&self, topic: &Topic) -> bool {
        !self.facts(topic).is_empty()
    }

    fn departed(&self) -> Option<Value> {
        self.departed.clone()
    }

    /// No real key, but another one whenever the world has changed.
    fn key_pair(&self, purpose: &str, key_type: &str) -> Option<KeyPair> {
        let key = crate::names::hash(&[purpose, key_type, &format!("{:?}", self.objects)]);
        Some(KeyPair { stub_request: format!("signed by {key}").into_bytes(), private_key: key.into_bytes() })
    }
}
