//! Finds the fields that the host dropped from a copy or a patch, as an API server does while their feature gate is off.
//!
//! Defaults and mutating admission add fields, change values and insert list items. So no values or positions are
//! compared: a field is dropped if the original and the request have it, and no item of what the host stored does.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::Value;

use super::fields::NOT_HONORED;
use crate::json::{Json, UNREADABLE};
use crate::resource::Resource;

/// A service mesh replaces one kind of probe with another that has the same effect.
const PROBE_HANDLERS: [&str; 4] = ["exec", "grpc", "httpGet", "tcpSocket"];

/// The Event for `original`, if the host has `stored` less of its spec than was `sent`, whole or as a patch.
pub fn event(resource: Resource, original: &Value, sent: &Value, stored: &Value, now: Timestamp) -> Option<Value> {
    let lost = lost_under("spec", &[original], &[sent], &[stored]);
    if lost.is_empty() || stored.has(UNREADABLE) {
        return None;
    }
    let message = format!(
        "the host has dropped {:.500} from this object's copy: a feature gate is off there, or its admission removed it",
        lost.join(", ")
    );
    Some(super::event(resource, original, "Warning", NOT_HONORED, &message, now))
}

/// The dropped paths that begin with the field `name`. Each list has all the objects at one place in the schema.
fn lost_under(name: &str, original: &[&Value], sent: &[&Value], stored: &[&Value]) -> Vec<String> {
    let (original, sent, stored) = (values(original, name), values(sent, name), values(stored, name));
    if original.is_empty() || sent.iter().copied().all(is_blank) {
        return Vec::new();
    }
    if stored.is_empty() {
        return if PROBE_HANDLERS.contains(&name) { Vec::new() } else { vec![name.to_owned()] };
    }
    let fields: BTreeSet<&String> =
        sent.iter().filter_map(|value| value.as_object()).flat_map(serde_json::Map::keys).collect();
    let lost = fields.into_iter().flat_map(|field| lost_under(field, &original, &sent, &stored));
    lost.map(|path| format!("{name}.{path}")).collect()
}

/// What the objects have in a field, with the items of a list in its place.
fn values<'a>(objects: &[&'a Value], name: &str) -> Vec<&'a Value> {
    let mut values = Vec::new();
    for &object in objects {
        match object.get(name) {
            None | Some(Value::Null) => {}
            Some(Value::Array(items)) => values.extend(items),
            Some(value) => values.push(value),
        }
    }
    values
}

/// Whether an API server may leave it out. A `false` or a zero that the tenant has kept, the host keeps too.
fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.iter().all(is_blank),
        Value::Object(fields) => fields.values().all(is_blank),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::resource::POD;

    fn told(original: &Value, sent: &Value, stored: &Value) -> Option<String> {
        let [original, sent, stored] = [original, sent, stored].map(|spec| json!({"spec": spec}));
        event(POD, &original, &sent, &stored, Timestamp::UNIX_EPOCH).map(|event| event.text("message").to_owned())
    }

    #[test]
    fn a_field_that_the_host_drops_is_named_at_any_depth() {
        let sent =
            json!({"hostUsers": false, "containers": [{"name": "main", "lifecycle": {"stopSignal": "SIGUSR1"}}]});
        let stored = json!({"containers": [{"name": "proxy"}, {"name": "main", "lifecycle": {}}]});
        let message = told(&sent, &sent, &stored).unwrap();
        assert!(message.contains("dropped spec.containers.lifecycle.stopSignal, spec.hostUsers from"), "{message}");
    }

    #[test]
    fn a_field_that_the_host_drops_from_a_patch_is_named() {
        let original = json!({"ports": [{"port": 80}], "trafficDistribution": "PreferSameNode"});
        let patch = json!({"trafficDistribution": "PreferSameNode"});
        let message = told(&original, &patch, &json!({"ports": [{"port": 80}]})).unwrap();
        assert!(message.contains("dropped spec.trafficDistribution from"), "{message}");
    }

    #[test]
    fn a_patch_that_removes_a_field_or_has_a_quantity_rewritten_gives_no_event() {
        let sized = |size: &str| json!({"requests": {"storage": size}});
        let original = json!({"resources": sized("1024Mi"), "volumeName": "own", "volumeAttributesClassName": "fast"});
        let patch = json!({"resources": sized("1024Mi"), "volumeAttributesClassName": null});
        assert_eq!(told(&original, &patch, &json!({"resources": sized("1Gi"), "volumeMode": "Filesystem"})), None);
    }

    #[test]
    fn defaults_mutations_and_what_the_tenant_did_not_write_give_no_event() {
        let main = json!({"name": "main", "image": "app", "livenessProbe": {"tcpSocket": {"port": 80}}});
        let original = json!({"containers": [main], "nodeSelector": {"a": "b"}, "tolerations": [{"key": "a"}]});
        let sent = json!({"containers": [main], "nodeSelector": {}, "tolerations": [{"key": "a"}], "hostPID": false});
        let mutated = json!({"name": "main", "image": "mirror/app", "livenessProbe": {"httpGet": {"port": 15020}}});
        let stored = json!({
            "containers": [{"name": "proxy"}, mutated],
            "tolerations": [{"operator": "Exists"}, {"key": "a"}],
            "priority": 0,
        });
        assert_eq!(told(&original, &sent, &stored), None);
    }
}
