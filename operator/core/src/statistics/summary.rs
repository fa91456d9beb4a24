//! The allow-list of `/stats/summary`: figures and their times pass, and each name comes from the tenant.

use serde_json::{Map, Value, json};

use super::subjects::Subjects;
use crate::json::Json;

/// The numbers and times of an object, at any depth but in no list.
fn figures(object: &Value) -> Value {
    let mut kept = Map::new();
    for (key, value) in object.entries("") {
        let value = match value {
            Value::Number(_) => value.clone(),
            Value::String(_) if matches!(key, "time" | "startTime") => value.clone(),
            Value::Object(_) => figures(value),
            _ => continue,
        };
        kept.insert(key.to_owned(), value);
    }
    Value::Object(kept)
}

fn named(object: &Value) -> Value {
    let mut kept = figures(object);
    kept.set("name", object.text("name"));
    kept
}

pub fn node(node: &Value) -> Value {
    let mut kept = figures(&node.pick(&["startTime", "cpu", "memory", "swap", "fs"]));
    kept.set("nodeName", node.text("nodeName"));
    kept
}

pub fn pod(subjects: &Subjects, stats: &Value) -> Option<Value> {
    let pod = subjects.pod(stats.text("podRef.namespace"), stats.text("podRef.name"))?;
    let mut kept = figures(stats);
    kept.set("podRef", json!({"name": pod.key.name, "namespace": pod.key.namespace, "uid": pod.uid}));
    let containers = stats.items("containers").iter().filter(|one| pod.images.contains_key(one.text("name")));
    kept.set("containers", containers.map(named).collect::<Value>());
    if stats.has("network") {
        kept.set("network", named(stats.at("network")));
        kept.set("network.interfaces", stats.items("network.interfaces").iter().map(named).collect::<Value>());
    }
    for volume in stats.items("volume").iter().filter(|one| pod.volumes.iter().any(|name| name == one.text("name"))) {
        let mut shown = named(volume);
        shown.unset("pvcRef");
        if let Some(pvc) = subjects.pvc(volume.text("pvcRef.namespace"), volume.text("pvcRef.name")) {
            shown.set("pvcRef", json!({"name": pvc.name, "namespace": pvc.namespace}));
        }
        kept.push("volume", shown);
    }
    Some(kept)
}
