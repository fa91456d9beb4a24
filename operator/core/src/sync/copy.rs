//! The lifecycle of a copy: created, updated, and deleted only after a live read of its original.

use std::time::Duration;

use serde_json::{Value, json};

use super::scrub::Scrubber;
use super::{Context, Side, labels};
use crate::json::{Json, merge};
pub use crate::names::is_copy_of;
use crate::names::{self, HostName};
use crate::resource::{Key, NAMESPACE, POD, PVC, Resource};

/// What a kind makes of a tenant's object: the fields of its copy, no copy, or the reason why there can be none.
pub type Translation = Result<Option<Value>, String>;

/// What an API server calls the syncer in `managedFields`: its user agent.
const FIELD_MANAGER: &str = "sublet";

/// The key of the tenant's object that something on the host says it belongs to.
pub fn original_key(object: &Value) -> Option<Key> {
    Some(Key::new(object.label(names::NAMESPACE)?, object.annotation(names::NAME)?))
}

/// Whether the syncer made this host object as a copy.
pub fn is_copy(resource: Resource, object: &Value) -> bool {
    object.annotation(names::KIND) == Some(resource.kind)
        && original_key(object).is_some_and(|key| HostName::of(&key).as_str() == object.name())
}

/// What the host has under the name of the copy of `original`.
pub fn held(cx: &Context<'_>, resource: Resource, original: &Value) -> Option<Value> {
    cx.get(Side::Host, &cx.copy_address(resource, &Key::of(original)))
}

/// An object with the metadata of the copy of `original`.
pub fn blank(cx: &Context<'_>, resource: Resource, original: &Value) -> Value {
    let mut copy = json!({"metadata": {
        "labels": labels::translate(original.labels(), original.namespace()),
        "annotations": crate::sync::annotations::passed(cx.settings, original),
    }});
    copy.set_label(names::TENANT, cx.settings.id.as_str());
    if [POD, PVC].contains(&resource) {
        for (key, value) in cx.settings.cost_labels.entries("") {
            copy.set_label(key, value.clone());
        }
    }
    let identity = [
        (names::NAME, original.name()),
        (names::UID, original.uid()),
        (names::KIND, resource.kind),
        (names::STORE, cx.store),
    ];
    for (key, value) in identity {
        copy.set_annotation(key, value);
    }
    copy
}

/// Replaces the name of an object in the tenant's `namespace` with that of its copy.
pub fn rename(namespace: &str, name: &mut Value) {
    *name = HostName::of(&Key::new(namespace, name.text(""))).as_str().into();
}

/// The tenant's object and the host's. `None` if the copy's name is taken by something that the syncer did not make.
pub fn pair(cx: &mut Context<'_>, resource: Resource, key: &Key) -> Option<(Option<Value>, Option<Value>)> {
    let original = cx.get(Side::Tenant, &resource.keyed(key));
    let copy = cx.get(Side::Host, &cx.copy_address(resource, key));
    if copy.as_ref().is_none_or(|copy| is_copy(resource, copy)) {
        return Some((original, copy));
    }
    cx.warn(resource, &original?, "Contested", "the host has another object under the name of this one's copy");
    None
}

/// Whether a live read from the tenant's API server shows the same etcd identity and object that the plan used.
pub fn is_confirmed(cx: &mut Context<'_>, resource: Resource, key: &Key, original: Option<&Value>) -> bool {
    let live = cx.view().live(Side::Tenant, &resource.keyed(key));
    let store = cx.view().live(Side::Tenant, &NAMESPACE.at("", "kube-system"));
    let version = |object: &Value| object.pick(&["metadata.uid", "metadata.resourceVersion"]);
    let confirmed =
        store.is_some_and(|store| store.uid() == cx.store) && live.as_ref().map(version) == original.map(version);
    if !confirmed {
        cx.wake_at(cx.now + Duration::from_secs(1));
    }
    confirmed
}

/// Deletes a copy that is not wanted, going by `original`.
pub fn collect(cx: &mut Context<'_>, resource: Resource, key: &Key, original: Option<&Value>, copy: &Value) {
    if !copy.is_terminating() && is_confirmed(cx, resource, key, original) {
        cx.delete(Side::Host, resource, copy, None);
    }
}

/// Keeps the copy of one object. `translate` is given the original and its [`blank`] copy.
/// Returns the original and its copy when the copy is current.
pub fn keep(
    cx: &mut Context<'_>,
    resource: Resource,
    key: &Key,
    translate: impl FnOnce(&mut Context<'_>, &Value, Value) -> Translation,
) -> Option<(Value, Value)> {
    let (original, copy) = pair(cx, resource, key)?;
    let wanted = original.as_ref().and_then(|original| {
        let blank = blank(cx, resource, original);
        translate(cx, original, blank).inspect_err(|reason| cx.warn(resource, original, "Unsupported", reason)).ok()?
    });
    let belongs = original.as_ref().is_some_and(|original| copy.as_ref().is_none_or(|copy| is_copy_of(copy, original)));
    match wanted {
        Some(wanted) if belongs => {
            let current = cx.ensure(Side::Host, cx.copy_address(resource, key), copy.as_ref(), wanted);
            original.zip(copy).filter(|_| current)
        }
        _ => {
            collect(cx, resource, key, original.as_ref(), &copy?);
            None
        }
    }
}

/// [`keep`], for a kind whose status the host owns.
pub fn keep_with_status(
    cx: &mut Context<'_>,
    resource: Resource,
    key: &Key,
    translate: impl FnOnce(&mut Context<'_>, &Value, Value) -> Translation,
) {
    if let Some((original, copy)) = keep(cx, resource, key, translate) {
        let status = status(cx, &original, &copy);
        cx.set_status(resource, &original, &status);
    }
}

/// The status of a current copy, as its original should have it.
pub fn status(cx: &Context<'_>, original: &Value, copy: &Value) -> Value {
    let mut status = copy["status"].clone();
    Scrubber::new(cx, original).all(&mut status);
    restate_generations(&mut status, original, copy);
    status
}

/// The fields of a tenant's object's status that others than the syncer have written, in the form of `managedFields`.
/// No cache holds those, so this costs a request.
pub(crate) fn status_of_others(cx: &Context<'_>, resource: Resource, original: &Value) -> Value {
    let live = cx.view().live(Side::Tenant, &resource.of(original)).unwrap_or_default();
    let mut fields = json!({});
    for entry in live.items("metadata.managedFields").iter().filter(|entry| entry["manager"] != FIELD_MANAGER) {
        if let Some(written) = entry["fieldsV1"].get("f:status") {
            merge(&mut fields, written);
        }
    }
    fields
}

/// Each side has its own generations. A status that is current for the copy is current for the original.
pub fn restate_generations(value: &mut Value, original: &Value, copy: &Value) {
    let generation = |object: &Value| object.int("metadata.generation").unwrap_or(1);
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| restate_generations(item, original, copy)),
        Value::Object(fields) => {
            if let Some(observed) = fields.remove("observedGeneration").and_then(|observed| observed.as_i64()) {
                let behind = generation(copy).saturating_sub(observed).max(0);
                fields.insert("observedGeneration".into(), generation(original).saturating_sub(behind).max(1).into());
            }
            fields.values_mut().for_each(|field| restate_generations(field, original, copy));
        }
        _ => {}
    }
}
