//! The DeviceClasses that the class offers, and their drivers' ResourceSlices for the tenant's nodes.

use serde_json::{Value, json};

use super::offer::grants;
use crate::json::Json;
use crate::kinds::pod::placement::term_matches;
use crate::kinds::{host_classes, node};
use crate::names::MIRROR;
use crate::resource::{DEVICE_CLASS, NODE};
use crate::sync::{Context, Side, mirror};

const HOSTNAME: &str = "kubernetes.io/hostname";
/// Before this minor version, a tenant refuses a slice with `perDeviceNodeSelection`.
const PER_DEVICE_SINCE: u32 = 36;

/// `config` is left out, as a StorageClass's parameters are.
pub fn show_class(cx: &Context<'_>, class: &Value) -> Option<Value> {
    let mut shown = json!({"spec": {}});
    crate::json::merge(&mut shown, &class.pick(&["spec.selectors", "spec.extendedResourceName"]));
    grants(cx.settings).iter().any(|grant| grant.name == class.name()).then_some(shown)
}

pub fn advise_on_class(cx: &Context<'_>, class: &Value) -> Option<String> {
    host_classes::own_class(cx, DEVICE_CLASS, class).filter(|_| !cx.settings.nodes.own_nodes)
}

pub fn show_slice(cx: &Context<'_>, slice: &Value) -> Option<Value> {
    if !grants(cx.settings).iter().any(|grant| grant.driver() == slice.text("spec.driver")) {
        return None;
    }
    let mut spec = slice["spec"].clone();
    if spec.is("perDeviceNodeSelection") {
        let devices = spec.items("devices").iter().filter_map(|device| confined(cx, device.clone()));
        let devices: Vec<_> = devices.collect();
        if devices.is_empty() || cx.settings.minor < PER_DEVICE_SINCE {
            return None;
        }
        spec.set("devices", devices);
    } else {
        spec = confined(cx, spec)?;
    }
    Some(json!({"spec": spec}))
}

/// A slice's spec or a device, if a node that the tenant sees can reach it. It then selects only such nodes, or a
/// scheduler in the tenant would allocate it for the tenant's own.
fn confined(cx: &Context<'_>, mut holder: Value) -> Option<Value> {
    if holder.has("nodeName") {
        let host = cx.get(Side::Host, &NODE.at("", holder.text("nodeName")))?;
        return (node::is_selected(cx, &host) && is_mirrored(cx, &host)).then_some(holder);
    }
    let nodes = nodes(cx, true);
    let mut selector = holder.unset("nodeSelector").unwrap_or_else(|| json!({"nodeSelectorTerms": [{}]}));
    let is_everywhere = holder.unset("allNodes").is_some_and(|all| all == true);
    let reaches = |node: &Value| {
        is_everywhere
            || selector.items("nodeSelectorTerms").iter().any(|term| term_matches(term, node.name(), node.labels()))
    };
    if !nodes.iter().any(reaches) {
        return None;
    }
    hide_other_nodes(&mut selector, &nodes);
    selector.visit("nodeSelectorTerms[]", &mut |term| {
        term.push("matchExpressions", json!({"key": MIRROR, "operator": "Exists"}));
    });
    holder.set("nodeSelector", selector);
    Some(holder)
}

fn is_mirrored(cx: &Context<'_>, host: &Value) -> bool {
    cx.get(Side::Tenant, &NODE.of(host)).is_some_and(|node| mirror::is_mirror(&node))
}

/// The host's nodes that the tenant may use, as the host has them: the tenant can label its mirrors.
pub fn nodes(cx: &Context<'_>, only_mirrored: bool) -> Vec<Value> {
    let mut nodes = cx.view().list(Side::Host, NODE, "");
    nodes.retain(|host| node::is_selected(cx, host) && (!only_mirrored || is_mirrored(cx, host)));
    nodes
}

/// Takes the names of all but these nodes out of a node selector.
pub fn hide_other_nodes(selector: &mut Value, nodes: &[Value]) {
    let names_nodes = |requirement: &Value| {
        [HOSTNAME, "metadata.name"].contains(&requirement.text("key"))
            && ["In", "NotIn"].contains(&requirement.text("operator"))
    };
    let is_known = |name: &Value| nodes.iter().any(|node| name == node.name() || node.labels()[HOSTNAME] == *name);
    selector.visit("nodeSelectorTerms[]", &mut |term| {
        for list in ["matchExpressions", "matchFields"] {
            term.visit(&format!("{list}[]"), &mut |requirement| {
                if names_nodes(requirement) {
                    requirement.retain("values", is_known);
                }
            });
            term.retain(list, |requirement| !names_nodes(requirement) || requirement.has("values"));
        }
    });
}
