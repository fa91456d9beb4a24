//! Objects that the tests of several topics create.

use sublet_core::json::merge;
use sublet_e2e::prelude::*;

/// A pod that no node has room for. It costs nothing, and does for tests of what the copy says.
pub fn oversized(mut changes: Value) -> Value {
    changes.set("container.resources.requests.cpu", "1000");
    pod(WEB, changes)
}

/// A claim of 1 Gi, with `changes` merged into its spec.
pub fn claim(changes: &Value) -> Value {
    let mut spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    merge(&mut spec, changes);
    json!({"spec": spec})
}

/// A Service that leads from port 80 to [`WEB`] in the pods with the label `app=APP`.
pub fn web_service(app: &str) -> Value {
    json!({"spec": {"selector": {"app": app}, "ports": [{"name": "http", "port": 80, "targetPort": 8080}]}})
}

/// Limits a webhook or a policy to the test's namespace.
pub fn only_in(space: &Space) -> Value {
    json!({"matchLabels": {"kubernetes.io/metadata.name": space.name}})
}

/// The name that the copy of a tenant's object has on the host.
pub fn copy_name(original: &Value) -> String {
    names::HostName::of(&Key::of(original)).to_string()
}
