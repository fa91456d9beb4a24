//! What a pod that waits for room tells the plan in `preemption.rs`, and what it does with the answer.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::placement::is_empty_term;
use super::room;
use crate::json::Json;
use crate::kinds::dns;
use crate::sync::{Context, Topic};
use crate::workload::{REQUIRED_NODES, is_extended, node_name};

#[derive(Default, Deserialize, Serialize)]
pub struct Waiting {
    pub uid: String,
    /// The extended resources that it requests, and that only the tenant has.
    pub own_resources: Vec<String>,
    pub verdict: String,
    /// Where the host has bound its copy.
    pub host_node: String,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Nomination {
    /// Empty if no node has room.
    pub node: String,
    /// The node has room for the pod's own resources now.
    pub granted: bool,
    /// If a pod with a `nodeName` has no room, the kubelet's reason.
    pub refusal: String,
    /// Their UIDs.
    pub victims: Vec<String>,
    /// Until this second, pods of lower priority are kept off the node.
    pub until: Option<i64>,
}

pub fn priority(pod: &Value) -> i64 {
    pod.int("spec.priority").unwrap_or(0)
}

/// Sublet gives the DNS pods their priority itself.
pub fn is_dns(pod: &Value) -> bool {
    pod.label("k8s-app") == Some("kube-dns") && pod.namespace() == dns::key().namespace
}

/// Room for one pod of a PodGroup may be of no use.
pub fn may_preempt(pod: &Value) -> bool {
    node_name(pod).is_empty() && !pod.has("spec.schedulingGroup") && pod.text("spec.preemptionPolicy") != "Never"
}

pub fn of(cx: &Context<'_>, pod: &Value) -> Option<Nomination> {
    cx.view().facts(&Topic::Nominated(pod.uid().to_owned())).first().and_then(|fact| Nomination::deserialize(fact).ok())
}

/// The pod's `nominatedNodeName`.
pub fn node(cx: &Context<'_>, pod: &Value) -> Option<String> {
    let nomination = if node_name(pod).is_empty() { of(cx, pod)? } else { return None };
    (!nomination.granted && !nomination.node.is_empty()).then_some(nomination.node)
}

/// A resource that any host node has is the host's to count, whatever the tenant writes on its mirrors.
pub fn own_resources(cx: &Context<'_>, pod: &Value) -> Vec<String> {
    let is_own = |name: &String| {
        is_extended(name)
            && cx.view().is_stated(&Topic::TenantResource(name.clone()))
            && !cx.view().is_stated(&Topic::HostResource(name.clone()))
    };
    room::requests(pod).into_keys().filter(is_own).collect()
}

/// For a pod that the host is to run, until it is bound on both sides.
pub fn wait(cx: &mut Context<'_>, pod: &Value, copy: &Value) {
    let (own_resources, verdict) = (own_resources(cx, pod), room::verdict(copy));
    let could_preempt = may_preempt(pod)
        && room::lacks_only_room(verdict)
        && (priority(pod) > 0 || cx.view().is_stated(&Topic::NegativePriority));
    if !own_resources.is_empty() || could_preempt || node(cx, pod).is_some() {
        let (uid, host_node) = (pod.uid().to_owned(), node_name(copy).to_owned());
        cx.state(Topic::Waiting, json!(Waiting { uid, own_resources, verdict: verdict.to_owned(), host_node }));
    }
}

/// Pins a pod to the node that has its own resources, and keeps it off those where a preemptor is making room.
/// `None` while it has no such node.
pub fn restrict(cx: &Context<'_>, pod: &Value, mut placement: Value) -> Option<Value> {
    if !own_resources(cx, pod).is_empty() {
        require(&mut placement, "In", &of(cx, pod).filter(|nomination| nomination.granted)?.node);
    }
    if node_name(pod).is_empty() {
        for fact in cx.view().facts(&Topic::HeldNodes) {
            for (node, _) in fact.entries("").filter(|(_, held_for)| held_for.as_i64() > Some(priority(pod))) {
                require(&mut placement, "NotIn", node);
            }
        }
    }
    Some(placement)
}

fn require(placement: &mut Value, operator: &str, node: &str) {
    let name = json!({"key": "metadata.name", "operator": operator, "values": [node]});
    if !placement.has(REQUIRED_NODES) {
        return placement.push(REQUIRED_NODES, json!({"matchFields": [name]}));
    }
    placement.visit(&format!("{REQUIRED_NODES}[]"), &mut |term| {
        if !is_empty_term(term) {
            term.push("matchFields", name.clone());
        }
    });
}
