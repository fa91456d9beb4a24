//! The objects of a fake API server, and their history.

use std::collections::{BTreeMap, HashSet};

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use serde_json::{Value, json};
use sublet_core::json::{Json, merge};
use sublet_core::selector::Selector;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

const LONG_AGO: &str = "2026-01-01T00:00:00Z";

#[derive(Clone)]
pub struct Refusal {
    pub code: u16,
    reason: &'static str,
    message: String,
}

impl Refusal {
    pub fn new(code: u16, reason: &'static str, message: &str) -> Self {
        Self { code, reason, message: message.into() }
    }

    pub fn status(&self) -> Value {
        let Self { code, reason, message } = self;
        json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message})
    }
}

/// What a URL's path names. Any part but the first may be empty.
#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub struct Place {
    plural: String,
    namespace: String,
    pub name: String,
}

impl Place {
    /// A subresource is taken for its object.
    pub fn parse(path: &str) -> Self {
        let segments: Vec<_> = path.split('/').skip(if path.starts_with("/apis/") { 4 } else { 3 }).collect();
        let (namespace, rest) = match segments[..] {
            ["namespaces", namespace, _, ..] => (namespace, &segments[2..]),
            _ => ("", &segments[..]),
        };
        let [plural, name] = [0, 1].map(|index| rest.get(index).copied().unwrap_or_default().to_owned());
        Self { plural, namespace: namespace.into(), name }
    }
}

pub struct Selection {
    place: Place,
    labels: Selector,
    fields: String,
}

impl Selection {
    pub fn new(place: Place, labels: &str, fields: &str) -> Self {
        Self { place, labels: Selector::parse("", &labels.into()).unwrap_or_default(), fields: fields.into() }
    }

    fn covers(&self, place: &Place, object: &Value) -> bool {
        place.plural == self.place.plural
            && [place.namespace.as_str(), ""].contains(&self.place.namespace.as_str())
            && self.labels.matches(object.labels())
            && self.fields.split_once('=').is_none_or(|(field, value)| object.text(field) == value)
    }

    /// An object that leaves the selection is deleted, to a watcher.
    fn event(&self, change: &Change) -> Option<Value> {
        let covers = |object: &Option<Value>| object.as_ref().is_some_and(|object| self.covers(&change.place, object));
        let type_ = match (covers(&change.before), covers(&change.after)) {
            (false, false) => return None,
            (false, true) => "ADDED",
            (true, true) => "MODIFIED",
            (true, false) => "DELETED",
        };
        let mut object = change.after.clone().or_else(|| change.before.clone())?;
        object.set("metadata.resourceVersion", change.revision.to_string());
        // The real server sends `type` first, and JSON's keys are sorted here.
        Some(format!(r#"{{"type":"{type_}","object":{object}}}"#).into())
    }
}

struct Change {
    place: Place,
    revision: usize,
    before: Option<Value>,
    after: Option<Value>,
}

#[derive(Default)]
pub struct Storage {
    objects: BTreeMap<Place, Value>,
    history: Vec<Change>,
    /// When new objects are created, if not long ago.
    pub now: Option<String>,
    pub watchers: Vec<(Selection, UnboundedSender<Value>)>,
}

impl Storage {
    pub fn revision(&self) -> usize {
        self.history.len() + 1
    }

    /// A write that changes nothing keeps the resource version.
    fn commit(&mut self, place: &Place, mut after: Option<Value>) -> Value {
        let before = self.objects.get(place).cloned();
        if before == after {
            return before.unwrap_or_default();
        }
        let revision = self.revision() + 1;
        if let Some(object) = &mut after {
            let earlier = before.as_ref().unwrap_or(&Value::Null);
            let is_edited = before.is_none() || earlier["spec"] != object["spec"];
            let generation = earlier.int("metadata.generation").unwrap_or_default() + i64::from(is_edited);
            object.set("metadata.generation", generation);
            object.set("metadata.resourceVersion", revision.to_string());
            object.map_mut("metadata").entry("uid").or_insert_with(|| format!("uid-{revision}").into());
            object
                .map_mut("metadata")
                .entry("creationTimestamp")
                .or_insert_with(|| self.now.as_deref().unwrap_or(LONG_AGO).into());
        }
        let reply = after.clone().or_else(|| before.clone()).unwrap_or_default();
        after.take_if(|object| object.is_terminating() && object.items("metadata.finalizers").is_empty());
        match &after {
            Some(object) => self.objects.insert(place.clone(), object.clone()),
            None => self.objects.remove(place),
        };
        let change = Change { place: place.clone(), revision, before, after };
        self.watchers
            .retain(|(selection, sender)| selection.event(&change).is_none_or(|event| sender.send(event).is_ok()));
        self.history.push(change);
        reply
    }

    pub fn get(&self, place: &Place) -> Result<Value, Refusal> {
        self.objects.get(place).cloned().ok_or_else(|| Refusal::new(404, "NotFound", "not found"))
    }

    pub fn list(&self, selection: &Selection) -> Vec<Value> {
        let selected = self.objects.iter().filter(|(place, object)| selection.covers(place, object));
        selected.map(|(_, object)| object.clone()).collect()
    }

    pub fn objects(&self) -> Vec<Value> {
        self.objects.values().cloned().collect()
    }

    pub fn watch(&mut self, selection: Selection, since: usize) -> BoxStream<'static, Value> {
        let (sender, mut receiver) = unbounded_channel();
        for event in
            self.history.iter().filter(|change| change.revision > since).filter_map(|change| selection.event(change))
        {
            let _ = sender.send(event);
        }
        self.watchers.push((selection, sender));
        stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
    }

    pub fn put(&mut self, place: &Place, fields: &Value) {
        let mut object = self.get(place).unwrap_or_default();
        merge(&mut object, fields);
        self.commit(place, Some(object));
    }

    pub fn remove(&mut self, place: &Place) {
        self.commit(place, None);
    }

    pub fn create(&mut self, collection: &Place, mut object: Value) -> Result<Value, Refusal> {
        let place = Place { name: object.name().to_owned(), ..collection.clone() };
        if self.objects.contains_key(&place) {
            return Err(Refusal::new(409, "AlreadyExists", "already exists"));
        }
        if place.plural == "services" && object.text("spec.type") != "ExternalName" {
            let free = || format!("10.96.{}.{}", self.revision() / 256, self.revision() % 256).into();
            let address: Value = object.unset("spec.clusterIP").unwrap_or_else(free);
            merge(&mut object, &json!({"spec": {"clusterIP": address, "clusterIPs": [address]}}));
        }
        Ok(self.commit(&place, Some(object)))
    }

    fn checked(&self, place: &Place, preconditions: &Value) -> Result<Value, Refusal> {
        let object = self.get(place)?;
        let is_unmet = |field: &&str| preconditions.has(field) && preconditions[field] != object["metadata"][field];
        if ["uid", "resourceVersion"].iter().any(is_unmet) {
            return Err(Refusal::new(409, "Conflict", "the object has been modified"));
        }
        Ok(object)
    }

    pub fn update(&mut self, place: &Place, body: &Value, replaces: bool) -> Result<Value, Refusal> {
        let mut object = self.checked(place, &body["metadata"])?;
        if replaces {
            object = object.pick(&["metadata"]);
        }
        merge(&mut object, body);
        Ok(self.commit(place, Some(object)))
    }

    pub fn bind(&mut self, place: &Place, binding: &Value) -> Result<Value, Refusal> {
        let mut pod = self.checked(place, &binding["metadata"])?;
        if pod.has("spec.nodeName") {
            return Err(Refusal::new(409, "Conflict", "the pod is already assigned to a node"));
        }
        pod.set("spec.nodeName", binding.at("target.name").clone());
        self.commit(place, Some(pod));
        Ok(json!({}))
    }

    pub fn delete(&mut self, place: &Place, options: &Value) -> Result<Value, Refusal> {
        let mut object = self.checked(place, &options["preconditions"])?;
        object.set("metadata.deletionTimestamp", LONG_AGO);
        Ok(self.commit(place, Some(object)))
    }

    pub fn delete_all(&mut self, selection: &Selection) -> Value {
        for object in self.list(selection) {
            let _ = self.delete(&Place { name: object.name().to_owned(), ..selection.place.clone() }, &Value::Null);
        }
        json!({})
    }

    pub fn collect_garbage(&mut self) {
        let uids: HashSet<&str> = self.objects.values().map(Json::uid).collect();
        let is_orphan = |object: &Value| {
            let owners = object.items("metadata.ownerReferences");
            !owners.is_empty() && owners.iter().all(|owner| !uids.contains(owner.text("uid")))
        };
        let orphans: Vec<Place> =
            self.objects.iter().filter(|(_, object)| is_orphan(object)).map(|(place, _)| place.clone()).collect();
        for place in &orphans {
            let _ = self.delete(place, &Value::Null);
        }
    }
}
