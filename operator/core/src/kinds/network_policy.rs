//! NetworkPolicies. A copy allows what its original does, within what the class allows.

use serde_json::{Value, json};

use crate::json::Json;
use crate::network::{Block, Direction, EGRESS, INGRESS};
use crate::resource::NETWORK_POLICY;
use crate::selector::Selector;
use crate::settings::Settings;
use crate::sync::fields::{self, Fields, NOT_HONORED};
use crate::sync::{Context, Kind, Side, copy, labels};

#[cfg(test)]
mod tests;

const TABLE: &[Fields] = &[
    Fields { paths: &["spec"], passed: "policyTypes", translated: "egress ingress podSelector", refused: &[] },
    Fields { paths: &["spec.ingress[]"], passed: "ports", translated: "from", refused: &[] },
    Fields { paths: &["spec.egress[]"], passed: "ports", translated: "to", refused: &[] },
    Fields {
        paths: &["spec.ingress[].from[]", "spec.egress[].to[]"],
        passed: "",
        translated: "ipBlock namespaceSelector podSelector",
        refused: &[],
    },
];

pub fn kind() -> Kind {
    Kind::copied(NETWORK_POLICY, |cx, key| {
        copy::keep(cx, NETWORK_POLICY, key, |cx, policy, mut copy| {
            // The rest of it is still copied, since with no copy its pods would lose their protection.
            if let Err(reason) = fields::check(TABLE, policy) {
                cx.warn(NETWORK_POLICY, policy, "Unsupported", &reason);
            }
            let narrowed = narrowed(cx.settings, policy).join(", ");
            if !narrowed.is_empty() {
                let message = format!(
                    "the ipBlock {narrowed} allows only those of its IP addresses that are public or in the \
                     VirtualClusterClass's network.privateRanges"
                );
                cx.warn(NETWORK_POLICY, policy, NOT_HONORED, &message);
            }
            copy.set("spec", translate(cx.settings, policy));
            Ok(Some(copy))
        });
    })
}

/// Excludes a pod's copy from the default policy of each direction in which a tenant's policy selects the pod.
pub fn label_pod(cx: &Context<'_>, pod: &Value, copy: &mut Value) {
    let policies = cx.view().list(Side::Tenant, NETWORK_POLICY, pod.namespace());
    for policy in policies.iter().filter(|policy| Selector::of(policy.at("spec.podSelector")).matches(pod.labels())) {
        for direction in [INGRESS, EGRESS] {
            if policy.texts("spec.policyTypes").any(|kind| kind == direction.policy_type) {
                copy.set_label(direction.label, "tenant");
            }
        }
    }
}

fn translate(settings: &Settings, policy: &Value) -> Value {
    let pods = labels::within(Selector::of(policy.at("spec.podSelector")), &[policy.namespace()]);
    let mut spec = json!({"podSelector": pods.structured(), "policyTypes": policy.at("spec.policyTypes")});
    for direction in [INGRESS, EGRESS] {
        for rule in policy["spec"].items(direction.rules) {
            let written = rule.items(direction.peers);
            let isolation = settings.isolation.as_ref().filter(|_| direction == EGRESS);
            for opening in isolation.into_iter().flat_map(|isolation| isolation.openings_within(rule)) {
                spec.push(direction.rules, opening);
            }
            let mut peers: Vec<_> =
                written.iter().flat_map(|peer| peer_of(settings, policy.namespace(), peer)).collect();
            if written.is_empty() {
                peers = everyone(settings, direction);
            } else if peers.is_empty() {
                // A rule without peers would allow everyone.
                continue;
            }
            spec.push(
                direction.rules,
                json!({"ports": rule["ports"], direction.peers: (!peers.is_empty()).then_some(peers)}),
            );
        }
    }
    spec
}

/// The CIDRs that a policy names and its copy does not wholly allow. One for all IPs names none in particular.
fn narrowed<'a>(settings: &Settings, policy: &'a Value) -> Vec<&'a str> {
    let Some(isolation) = &settings.isolation else { return Vec::new() };
    let mut narrowed = Vec::new();
    for direction in [INGRESS, EGRESS] {
        for rule in policy["spec"].items(direction.rules) {
            for peer in rule.items(direction.peers) {
                let (Some(block), cidr) = (Block::of(&peer["ipBlock"]), peer.text("ipBlock.cidr")) else { continue };
                let allowed = isolation.peers_within(&block);
                let is_api = ["32", "128"].iter().any(|bits| cidr == format!("{}/{bits}", settings.api_address));
                // DNS and a cloud's credentials are open at private IPs too.
                let openings = isolation.openings_within(&json!({"ports": rule["ports"], "to": [peer]}));
                let is_opened = direction == EGRESS && (1..=openings.len()).contains(&rule.items("ports").len());
                let is_whole = block.peers().iter().all(|part| allowed.contains(part));
                if !(is_whole || is_api || is_opened || cidr.ends_with("/0") || narrowed.contains(&cidr)) {
                    narrowed.push(cidr);
                }
            }
        }
    }
    narrowed
}

fn everyone(settings: &Settings, direction: Direction) -> Vec<Value> {
    settings.isolation.as_ref().map(|isolation| isolation.peers(&settings.id, direction)).unwrap_or_default()
}

fn peer_of(settings: &Settings, namespace: &str, peer: &Value) -> Vec<Value> {
    if !peer.has("ipBlock") {
        let pods = Selector::of(&peer["podSelector"]);
        let selector = match &peer["namespaceSelector"] {
            Value::Null => labels::within(pods, &[namespace]),
            namespaces => labels::across(pods, Selector::of(namespaces)),
        };
        return vec![json!({"podSelector": selector.structured()})];
    }
    let Some(block) = Block::of(&peer["ipBlock"]) else { return Vec::new() };
    let Some(isolation) = &settings.isolation else { return block.peers() };
    let mut peers = isolation.peers_within(&block);
    // The tenant knows its API server only by this ClusterIP.
    peers.extend(block.contains(&settings.api_address).then(|| isolation.control_plane(&settings.id)));
    peers
}
