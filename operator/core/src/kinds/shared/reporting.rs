//! Reports the state of shared resources to the tenant and its VirtualCluster.

use serde_json::{Value, json};

use crate::json::difference;
use crate::patch::with_resource_version;
use crate::reason::Reason;
use crate::resource::{Key, NAMESPACE};
use crate::sharing::Served;
use crate::sync::{Context, Side, Topic, Verb, mirror};

/// Reports a problem in the VirtualCluster's condition.
pub fn complain(cx: &mut Context<'_>, reason: Reason, message: String) {
    cx.state(Topic::Sharing, json!(reason.because(message)));
}

/// Whether the tenant has the namespace of something that is to appear in it.
pub fn has_room(cx: &mut Context<'_>, key: &Key) -> bool {
    let found = key.namespace.is_empty() || cx.get(Side::Tenant, &NAMESPACE.at("", &key.namespace)).is_some();
    if !found {
        complain(cx, Reason::NamespaceMissing, format!("{key} waits for its namespace to be made in the tenant"));
    }
    found
}

pub fn set_status(cx: &mut Context<'_>, served: &Served, object: &Value, status: &Value) {
    if served.has_status {
        mirror::set_status(cx, served.resource(), object, status);
    } else if let Some(change) = difference(&object["status"], status) {
        cx.write(
            Side::Tenant,
            served.resource().of(object),
            Verb::Merge(with_resource_version(object, json!({"status": change}))),
        );
    }
}
