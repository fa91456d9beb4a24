use jiff::Timestamp;
use serde_json::{Value, json};

use super::{copied, definition, translate};
use crate::json::Json;
use crate::names::{self, HostName};
use crate::resource::{Address, Key, NAMESPACE, Resource};
use crate::settings::Settings;
use crate::sharing::{Served, Shared};
use crate::sync::{Context, Plan, Side, Topic, Verb, View};

fn cars() -> Shared {
    let served = json!({"apiVersion": "example.com/v1", "kind": "Car", "plural": "cars", "hasStatus": true});
    let grant = json!({
        "name": "cars.example.com",
        "references": [{"path": "spec.keys[].name", "kind": "Secret"}, {"path": "spec.papers", "kind": "Secret"}],
        "creates": [{"path": "spec.papers", "kind": "Secret"}],
        "selectors": [{"path": "spec.drivers"}, {"path": "spec.riders", "form": "Labels"}],
        "bounds": [{"path": "spec.plates[]", "values": ["*.a.test", "7"]}, {"path": "spec.siren"}],
    });
    serde_json::from_value(json!({"served": served, "grant": grant})).unwrap()
}

fn car(spec: &Value) -> Value {
    json!({"metadata": {"namespace": "shop", "name": "van", "uid": "u"}, "spec": spec})
}

fn translated(spec: &Value) -> Result<Value, String> {
    translate::object(&cars().grant, "home", &car(spec), json!({}))
}

fn host_name(name: &str) -> String {
    HostName::of(&Key::new("shop", name)).to_string()
}

#[test]
fn references_are_translated_once_and_stay_in_their_namespace() {
    let copy = translated(&json!({"keys": [{"name": "a", "namespace": "shop"}], "papers": "b", "other": "c"})).unwrap();
    let keys = json!([{"name": host_name("a"), "namespace": "home"}]);
    assert_eq!(copy["spec"], json!({"keys": keys, "papers": host_name("b"), "other": "c"}));
    let foreign = translated(&json!({"keys": [{"name": "a", "namespace": "kube-system"}]}));
    assert!(foreign.unwrap_err().contains("spec.keys[].namespace"));
    assert!(translated(&json!({"papers": {"name": "a"}})).is_err());
}

#[test]
fn an_empty_selector_selects_only_its_own_namespace() {
    let copy = translated(&json!({"drivers": {}, "riders": {"a": "b"}})).unwrap();
    assert_eq!(copy.at("spec.drivers"), &json!({"matchLabels": {names::NAMESPACE: "shop"}}));
    assert_eq!(copy.at("spec.riders"), &json!({"a": "b", names::NAMESPACE: "shop"}));
}

#[test]
fn every_value_must_be_within_its_bound() {
    assert!(translated(&json!({"plates": ["x.a.test", 7]})).is_ok());
    for plate in ["a.test", "x.a.test.b", "b.test,x.a.test"] {
        assert!(translated(&json!({"plates": ["x.a.test", plate]})).unwrap_err().contains(plate));
    }
    assert_eq!(translated(&json!({"siren": false})).unwrap_err(), "the class does not allow spec.siren");
}

#[test]
fn a_mirrored_definition_serves_nothing_that_needs_conversion_and_keeps_what_is_stored() {
    let version = |name: &str, on: bool| json!({"name": name, "served": on, "storage": on});
    let versions = [version("v1", true), version("v2", true)];
    let host = json!({"spec": {"conversion": {"strategy": "Webhook"}, "versions": versions}});
    let current = json!({"spec": {"versions": [version("v0", true)]}, "status": {"storedVersions": ["v0"]}});
    let served = Served { api_version: "example.com/v1".into(), ..Served::default() };
    let wanted = definition::wanted(&served, &host, &current);
    assert_eq!(wanted.items("spec.versions"), [version("v1", true), version("v2", false), version("v0", false)]);
}

/// One Car on each side, at most.
struct Sides {
    original: Option<Value>,
    copy: Option<Value>,
}

impl View for Sides {
    fn get(&self, side: Side, address: &Address, _: bool) -> Option<Value> {
        self.live(side, address)
    }

    fn list(&self, _: Side, _: Resource, _: &str) -> Vec<Value> {
        Vec::new()
    }

    fn live(&self, side: Side, address: &Address) -> Option<Value> {
        match side {
            _ if address.resource == NAMESPACE => Some(json!({"metadata": {"uid": "store"}})),
            Side::Tenant => self.original.clone(),
            Side::Host => self.copy.clone(),
        }
    }

    fn ask(&self, _: &Address, _: &Value) -> Option<Value> {
        None
    }

    fn facts(&self, _: &Topic) -> Vec<Value> {
        vec![true.into()]
    }

    fn is_stated(&self, _: &Topic) -> bool {
        true
    }

    fn departed(&self) -> Option<Value> {
        None
    }
}

fn plan(original: Option<&Value>, copy: Option<&Value>) -> Plan {
    let (sides, settings) = (Sides { original: original.cloned(), copy: copy.cloned() }, Settings::default());
    let mut cx = Context::new(&sides, &settings, "store", Timestamp::UNIX_EPOCH);
    (copied::kind(&cars()).plan)(&mut cx, &Key::new("shop", "van"));
    cx.plan
}

fn only_write(original: &Value, copy: Option<&Value>) -> (Side, Verb) {
    let mut actions = plan(Some(original), copy).chains.concat();
    assert_eq!(actions.len(), 1, "{actions:?}");
    let action = actions.remove(0);
    (action.side, action.verb)
}

#[test]
fn a_copy_is_made_under_a_finalizer_and_goes_only_with_its_original() {
    let mut original = car(&json!({}));
    let holding = |finalizers: &[&str]| (Side::Tenant, Verb::Merge(json!({"metadata": {"finalizers": finalizers}})));
    assert_eq!(only_write(&original, None), holding(&[copied::FINALIZER]));
    original.push("metadata.finalizers", copied::FINALIZER.into());
    let (Side::Host, Verb::Create(mut copy)) = only_write(&original, None) else { panic!("no copy is made") };

    original.set("spec.siren", true);
    let refused = plan(Some(&original), Some(&copy));
    assert_eq!((refused.chains.len(), refused.events.len()), (0, 1));

    original.set("metadata.deletionTimestamp", "2026-01-01T00:00:00Z");
    assert!(matches!(only_write(&original, Some(&copy)), (Side::Host, Verb::Delete { .. })));
    copy.set("metadata.deletionTimestamp", "2026-01-01T00:00:00Z");
    assert!(plan(Some(&original), Some(&copy)).chains.is_empty());
    assert_eq!(only_write(&original, None), holding(&[]));

    copy.unset("metadata.deletionTimestamp");
    assert_eq!(plan(None, Some(&copy)).chains.len(), 1);
    copy.set_annotation(names::STORE, "earlier");
    assert!(plan(None, Some(&copy)).chains.is_empty());
}

#[test]
fn a_restore_deletes_no_copy_of_an_object_that_its_backup_lacks() {
    let settings = Settings { restored_at: "2026-01-02T00:00:00Z".parse().ok(), ..Settings::default() };
    let mut original = car(&json!({}));
    original.push("metadata.finalizers", copied::FINALIZER.into());
    let (Side::Host, Verb::Create(mut copy)) = only_write(&original, None) else { panic!("no copy is made") };
    for (created, deletions) in [("2026-01-01T00:00:00Z", 0), ("2026-01-03T00:00:00Z", 1)] {
        copy.set("metadata.creationTimestamp", created);
        let sides = Sides { original: None, copy: Some(copy.clone()) };
        let mut cx = Context::new(&sides, &settings, "store", Timestamp::UNIX_EPOCH);
        (copied::kind(&cars()).plan)(&mut cx, &Key::new("shop", "van"));
        assert_eq!(cx.plan.chains.len(), deletions);
    }
}
