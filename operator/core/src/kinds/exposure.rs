//! The NetworkPolicies that let a NodePort or LoadBalancer Service's traffic in.
//!
//! That traffic comes from a node's or a load balancer's private IP, and on some network plugins no `ipBlock` matches a
//! node. So these have no `from`, and are for the Service's pods and target ports only.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::json::Json;
use crate::names::{self, HostName};
use crate::network::{Block, INGRESS, covers_port};
use crate::resource::{Key, NETWORK_POLICY, SERVICE};
use crate::selector::{Operator, Selector};
use crate::sync::{Context, Kind, Side, Watch, copy, labels};

pub mod nodes;

const NAME: &str = nodes::KIND;
const ROLE: &str = "exposed";

/// A key with a namespace is a Service's. One without has the name of a policy on the host, or is that of [`nodes`].
pub fn kind() -> Kind {
    let policies = Watch {
        key: |policy| {
            if nodes::is_ours(policy) {
                Some(nodes::key())
            } else {
                service_of(policy).map(|_| Key::new("", policy.name()))
            }
        },
        ..Watch::copies(NETWORK_POLICY)
    };
    Kind::new(NAME, [Watch::copies(SERVICE), policies], |cx, key| {
        if *key == nodes::key() {
            nodes::plan(cx);
        } else if key.namespace.is_empty() {
            state_policy(cx, key);
        } else {
            plan(cx, key);
        }
    })
}

fn service_of(policy: &Value) -> Option<Key> {
    copy::original_key(policy).filter(|_| policy.label(names::ROLE) == Some(ROLE))
}

/// Tells the Service's plan that it has a policy, so that the plans of all other Services need not list them.
fn state_policy(cx: &mut Context<'_>, key: &Key) {
    let policy = cx.get(Side::Host, &NETWORK_POLICY.at(cx.settings.id.as_str(), &key.name));
    if let Some(service) = policy.as_ref().and_then(service_of) {
        cx.uses(NAME, service);
    }
}

pub fn is_exposed(service: &Value) -> bool {
    matches!(service.text("spec.type"), "NodePort" | "LoadBalancer")
}

fn plan(cx: &mut Context<'_>, key: &Key) {
    // Read the copy: a Service whose type was refused must not get a policy either.
    let service = cx.get(Side::Host, &cx.copy_address(SERVICE, key));
    let service = service.filter(|service| copy::is_copy(SERVICE, service) && is_exposed(service));
    let service = service.filter(|service| service.has("spec.selector") && cx.settings.isolation.is_some());
    if let Some(service) = &service {
        nodes::state_service(cx, service);
    }
    let wanted = service.map(|service| policies(cx, key, &service)).unwrap_or_default();
    if wanted.is_empty() && !cx.is_used(NAME, key) {
        return;
    }
    let mut held = cx.view().list(Side::Host, NETWORK_POLICY, cx.settings.id.as_str());
    held.retain(|policy| service_of(policy).as_ref() == Some(key));
    let wanted: Vec<_> = wanted.into_iter().map(|(name, spec)| (cx.on_host(NETWORK_POLICY, &name), spec)).collect();
    cx.in_order(|cx| {
        for policy in held.iter().filter(|policy| wanted.iter().all(|(address, _)| address.key.name != policy.name())) {
            cx.delete(Side::Host, NETWORK_POLICY, policy, None);
        }
        for (address, spec) in wanted {
            let metadata = json!({
                "labels": {names::TENANT: cx.settings.id, names::NAMESPACE: key.namespace, names::ROLE: ROLE},
                "annotations": {names::NAME: key.name},
            });
            let current = held.iter().find(|policy| policy.name() == address.key.name);
            cx.ensure(Side::Host, address, current, json!({"metadata": metadata, "spec": spec}));
        }
    });
}

/// One for the pods that no policy of the tenant's selects, and one for each policy that opens a port to everyone.
pub(super) fn policies(cx: &Context<'_>, key: &Key, service: &Value) -> BTreeMap<HostName, Value> {
    let target = |port: &Value| {
        let number = port.get("targetPort").unwrap_or(&port["port"]);
        json!({"port": number, "protocol": port["protocol"].as_str().unwrap_or("TCP")})
    };
    let targets: Vec<_> = service.items("spec.ports").iter().map(target).collect();
    let spec = |pods: Selector, ports: &[Value]| {
        let pods = Selector::equal_to(service.at("spec.selector")).and(pods);
        json!({"podSelector": pods.structured(), "policyTypes": [INGRESS.policy_type], "ingress": [{"ports": ports}]})
    };
    let unselected = Selector::default().with(INGRESS.label, Operator::DoesNotExist, &[]);
    let mut policies = BTreeMap::from([(HostName::beside(key, ROLE), spec(unselected, &targets))]);
    for policy in cx.view().list(Side::Tenant, NETWORK_POLICY, &key.namespace) {
        let rules = policy.items("spec.ingress").iter().filter(|rule| is_for_everyone(rule, service));
        let ports: Vec<_> = rules.flat_map(|rule| targets.iter().flat_map(|target| allowed(rule, target))).collect();
        if !ports.is_empty() && policy.texts("spec.policyTypes").any(|kind| kind == INGRESS.policy_type) {
            let pods = labels::within(Selector::of(policy.at("spec.podSelector")), &[&key.namespace]);
            policies.insert(HostName::beside(key, &format!("{ROLE}/{}", policy.name())), spec(pods, &ports));
        }
    }
    policies
}

/// A policy covers all of the Service's IP families at once.
fn is_for_everyone(rule: &Value, service: &Value) -> bool {
    let admits = |family: &str| {
        let mut blocks = rule.items("from").iter().filter_map(|peer| Block::of(&peer["ipBlock"]));
        blocks.any(|block| block.is_everything() && block.contains(if family == "IPv6" { "::" } else { "0.0.0.0" }))
    };
    let first = service.texts("spec.ipFamilies").next().unwrap_or("IPv4");
    rule.items("from").is_empty() || (admits(first) && service.texts("spec.ipFamilies").all(admits))
}

/// What a rule allows of a target port. Only a pod can tell whether a named and a numbered port are the same, so in
/// that case the rule's port is used.
fn allowed(rule: &Value, target: &Value) -> Vec<Value> {
    let protocol = target.text("protocol");
    let of = |entry: &Value| match (target.int("port"), &entry["port"]) {
        _ if entry["protocol"].as_str().unwrap_or("TCP") != protocol => None,
        (Some(number), Value::Number(_)) => covers_port(entry, number, protocol).then(|| target.clone()),
        (None, Value::String(_)) => (entry["port"] == target["port"]).then(|| target.clone()),
        (_, Value::Null) => Some(target.clone()),
        _ => Some(entry.clone()),
    };
    if rule.has("ports") { rule.items("ports").iter().filter_map(of).collect() } else { vec![target.clone()] }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::Isolation;
    use crate::testing::World;

    #[test]
    fn the_policies_come_and_go_with_the_type_of_the_copy() {
        let (mut world, key) = (World::new(), Key::new("shop", "web"));
        world.settings.isolation = Some(Isolation::default());
        let open = json!({"podSelector": {}, "policyTypes": ["Ingress"], "ingress": [{}]});
        world.put(Side::Tenant, &NETWORK_POLICY.at("shop", "open"), json!({"spec": open}));
        let mut service = copy::blank(&world.context(), SERVICE, &SERVICE.keyed(&key).object(json!({})));
        service.set("spec", json!({"type": "NodePort", "selector": {"app": "web"}, "ports": [{"port": 80}]}));
        let address = world.context().copy_address(SERVICE, &key);
        world.put(Side::Host, &address, service.clone());
        assert_eq!(world.writes(&kind(), &key), ["host create NetworkPolicy"; 2]);
        world.create_planned(&kind(), &key);
        assert_eq!(world.writes(&kind(), &key), [""; 0]);
        let last = HostName::beside(&key, "exposed/open");
        world.facts = world.plan(&kind(), &Key::new("", last.as_str())).facts;
        world.put(Side::Host, &address, service).set("spec.type", "ClusterIP");
        assert_eq!(world.writes(&kind(), &key), ["host delete NetworkPolicy"; 2]);

        let first = world.context().on_host(NETWORK_POLICY, &HostName::beside(&key, ROLE));
        for gone in [first, address] {
            world.objects.remove(&(Side::Host, gone));
            assert_eq!(world.writes(&kind(), &key), ["host delete NetworkPolicy"]);
        }
    }

    #[test]
    fn a_rule_for_all_of_one_ip_family_opens_nothing_to_the_other() {
        let opens = |blocks: &[&str], families: &[&str]| {
            let peers: Vec<_> = blocks.iter().map(|cidr| json!({"ipBlock": {"cidr": cidr}})).collect();
            is_for_everyone(&json!({"from": peers}), &json!({"spec": {"ipFamilies": families}}))
        };
        assert!(opens(&["0.0.0.0/0"], &["IPv4"]) && opens(&["::/0", "0.0.0.0/0"], &["IPv4", "IPv6"]));
        assert!(!opens(&["::/0"], &["IPv4"]) && !opens(&["0.0.0.0/0"], &["IPv4", "IPv6"]));
    }

    #[test]
    fn a_named_target_port_opens_the_numbers_that_the_tenant_has_opened() {
        let rule = json!({"ports": [{"port": 80}, {"port": "metrics"}, {"port": 53, "protocol": "UDP"}]});
        assert_eq!(allowed(&rule, &json!({"port": "http", "protocol": "TCP"})), [json!({"port": 80})]);
    }
}
