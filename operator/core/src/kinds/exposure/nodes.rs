//! The NetworkPolicies between a tenant's pods and the nodes' IPs, which are private and so otherwise closed.
//!
//! Traffic comes in from the nodes where the tenant has a `hostNetwork` pod, and goes out to the tenant's own node
//! ports. Both are still subject to the tenant's policies.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::json::{Json, without_nulls};
use crate::kinds::node;
use crate::names::{self, HostName};
use crate::network::{Block, Direction, EGRESS, INGRESS, covers_port};
use crate::resource::{Key, NETWORK_POLICY, NODE};
use crate::selector::{Operator, Selector};
use crate::sync::{Context, Side, Topic, labels};
use crate::workload::is_finished;

#[cfg(test)]
mod tests;

/// The kind that plans these, along with the policies of Services.
pub(super) const KIND: &str = "Exposure";
const ROLE: &str = "nodes";
/// Each node is an `ipBlock` in every rule, and each that joins or leaves is a write by every tenant that lists it.
const MOST_NODES: usize = 100;

/// One plan makes them all. No policy has this name, since it lacks a hash.
pub(super) fn key() -> Key {
    Key::new("", ROLE)
}

fn topic() -> Topic {
    Topic::Use(KIND, key())
}

pub(super) fn is_ours(policy: &Value) -> bool {
    policy.label(names::ROLE) == Some(ROLE)
}

/// Only a copy counts, since the host admits one on the nodes' network only if the class allows it.
pub fn state_pod(cx: &mut Context<'_>, copy: &Value) {
    if copy.is("spec.hostNetwork") && copy.has("status.hostIPs") && !is_finished(copy) {
        cx.state(topic(), copy["status"].pick(&["hostIPs"]));
    }
}

pub(super) fn state_service(cx: &mut Context<'_>, copy: &Value) {
    let node_port = |port: &Value| {
        let protocol = port["protocol"].as_str().unwrap_or("TCP");
        port.int("nodePort").map(|number| json!({"port": number, "protocol": protocol}))
    };
    let ports: Vec<_> = copy.items("spec.ports").iter().filter_map(node_port).collect();
    if !ports.is_empty() {
        cx.state(topic(), json!({"ports": ports}));
    }
}

pub(super) fn plan(cx: &mut Context<'_>) {
    let wanted = policies(cx);
    let mut held = cx.view().list(Side::Host, NETWORK_POLICY, cx.settings.id.as_str());
    held.retain(is_ours);
    for policy in held.iter().filter(|policy| wanted.keys().all(|name| name.as_str() != policy.name())) {
        cx.delete(Side::Host, NETWORK_POLICY, policy, None);
    }
    for (name, spec) in wanted {
        let metadata = json!({"labels": {names::TENANT: cx.settings.id, names::ROLE: ROLE}});
        let current = held.iter().find(|policy| policy.name() == name.as_str());
        let address = cx.on_host(NETWORK_POLICY, &name);
        cx.ensure(Side::Host, address, current, json!({"metadata": metadata, "spec": spec}));
    }
}

/// The host's objects, since a tenant can write any IP into a mirror. Of a large pool, those that run its pods.
fn reachable_nodes(cx: &Context<'_>) -> Vec<Value> {
    let mut nodes = cx.view().list(Side::Host, NODE, "");
    nodes.retain(|host| node::is_selected(cx, host));
    if nodes.len() > MOST_NODES {
        nodes.retain(|host| cx.is_used(NODE.kind, &Key::new("", host.name())));
    }
    nodes
}

/// For each direction, one for the pods that no policy of the tenant's selects, and one for each policy that allows
/// some of this traffic.
fn policies(cx: &Context<'_>) -> BTreeMap<HostName, Value> {
    let (facts, mut policies) = (cx.view().facts(&topic()), BTreeMap::new());
    let Some(isolation) = cx.settings.isolation.as_ref().filter(|_| !facts.is_empty()) else { return policies };
    let ranges = |addresses: Vec<&Value>| -> Vec<IpNet> {
        let addresses = addresses.into_iter().filter_map(|address| address.text("").parse::<IpAddr>().ok());
        addresses.map(IpNet::from).filter(|range| isolation.has_family(*range)).collect()
    };
    let ports: Vec<_> = facts.iter().flat_map(|fact| fact.items("ports")).collect();
    let nodes = if ports.is_empty() { Vec::new() } else { reachable_nodes(cx) };
    let sources = ranges(facts.iter().flat_map(|fact| fact.each("hostIPs[].ip")).collect());
    let destinations = ranges(nodes.iter().flat_map(|host| host.each("status.addresses[].address")).collect());
    let tenants = cx.view().list(Side::Tenant, NETWORK_POLICY, "");

    for (direction, addresses) in [(INGRESS, sources), (EGRESS, destinations)] {
        let mut add = |name: HostName, pods: Selector, rules: &[Value]| {
            let rules: Vec<_> = rules.iter().filter_map(|rule| allowed(direction, rule, &addresses, &ports)).collect();
            if !rules.is_empty() {
                let types = [direction.policy_type];
                let spec = json!({"podSelector": pods.structured(), "policyTypes": types, direction.rules: rules});
                policies.insert(name, spec);
            }
        };
        let unselected = Selector::default().with(direction.label, Operator::DoesNotExist, &[]);
        add(HostName::beside(&Key::new("", direction.rules), ROLE), unselected, &[json!({})]);
        let applies = |policy: &&Value| policy.texts("spec.policyTypes").any(|kind| kind == direction.policy_type);
        for policy in tenants.iter().filter(applies) {
            let name = HostName::beside(&Key::of(policy), &format!("{ROLE}/{}", direction.rules));
            let pods = labels::within(Selector::of(policy.at("spec.podSelector")), &[policy.namespace()]);
            add(name, pods, policy["spec"].items(direction.rules));
        }
    }
    policies
}

/// What a tenant's rule allows of the traffic from these nodes, or to these ports of theirs. As on a plain cluster, a
/// selector matches no node.
fn allowed(direction: Direction, rule: &Value, nodes: &[IpNet], node_ports: &[&Value]) -> Option<Value> {
    let (peers, asked) = (rule.items(direction.peers), rule.items("ports"));
    let blocks: Vec<_> = peers.iter().filter_map(|peer| Block::of(&peer["ipBlock"])).collect();
    let is_named =
        |range: &IpNet| peers.is_empty() || blocks.iter().any(|block| block.contains(&range.addr().to_string()));
    let named: Vec<_> = nodes.iter().copied().filter(is_named).collect();
    let peers: Vec<_> = IpNet::aggregate(&named).into_iter().map(|range| json!({"ipBlock": {"cidr": range}})).collect();

    let is_asked = |port: &Value| {
        let (number, protocol) = (port.int("port").unwrap_or_default(), port.text("protocol"));
        asked.is_empty() || asked.iter().any(|entry| covers_port(entry, number, protocol))
    };
    let ports: Vec<Value> = if direction == INGRESS {
        asked.to_vec()
    } else {
        node_ports.iter().copied().filter(|port| is_asked(port)).cloned().collect()
    };
    // A rule without peers or ports would allow all.
    let is_open = !peers.is_empty() && (direction == INGRESS || !ports.is_empty());
    let ports = (!ports.is_empty()).then_some(ports);
    is_open.then(|| without_nulls(json!({direction.peers: peers, "ports": ports})))
}
