use serde_json::{Value, json};

use super::{MOST_NODES, key, policies, state_pod, state_service};
use crate::json::Json;
use crate::kinds::exposure::kind;
use crate::network::Isolation;
use crate::resource::{Key, NETWORK_POLICY, NODE};
use crate::selector::Selector;
use crate::sync::{Context, Side, Topic};
use crate::testing::World;

fn isolated() -> World {
    let mut world = World::new();
    world.settings.isolation = Some(Isolation::default());
    for (name, pool, address) in [("a", "ours", "10.0.0.1"), ("b", "ours", "10.0.0.3"), ("c", "other", "10.0.0.5")] {
        let status = json!({"addresses": [{"address": address}, {"address": name}]});
        world.put(Side::Host, &NODE.at("", name), json!({"metadata": {"labels": {"pool": pool}}, "status": status}));
    }
    world.settings.nodes.selector = Selector::equal_to(&json!({"pool": "ours"}));
    world
}

fn observe(world: &mut World, state: fn(&mut Context<'_>, &Value), copy: &Value) {
    let mut cx = world.context();
    state(&mut cx, copy);
    let facts = cx.plan.facts;
    world.facts = facts;
}

fn pod(host_network: bool, phase: &str) -> Value {
    json!({"spec": {"hostNetwork": host_network}, "status": {"phase": phase, "hostIPs": [{"ip": "10.0.0.1"}]}})
}

fn block(cidr: &str) -> Value {
    json!({"ipBlock": {"cidr": cidr}})
}

/// The rules for the pods that a policy of the tenant's with this one rule selects.
fn under(world: &mut World, policy_type: &str, rule: &Value) -> Value {
    let rules = policy_type.to_lowercase();
    let spec = json!({"podSelector": {}, "policyTypes": [policy_type], rules.as_str(): [rule]});
    world.put(Side::Tenant, &NETWORK_POLICY.at("shop", "own"), json!({"spec": spec}));
    let own = policies(&world.context()).into_iter().find(|(name, _)| name.as_str().starts_with("nodes-own-shop"));
    own.map(|(_, spec)| spec.at(&rules).clone()).unwrap_or_default()
}

#[test]
fn a_node_is_let_in_only_while_the_tenant_has_a_pod_on_its_network() {
    let mut world = isolated();
    observe(&mut world, state_pod, &pod(false, "Running"));
    assert_eq!(world.writes(&kind(), &key()), [""; 0]);

    observe(&mut world, state_pod, &pod(true, "Running"));
    let specs: Vec<_> = policies(&world.context()).into_values().collect();
    assert_eq!(specs.len(), 1);
    assert_eq!(specs[0]["ingress"], json!([{"from": [block("10.0.0.1/32")]}]));
    assert!(!Selector::of(&specs[0]["podSelector"]).matches(&json!({"sublet.dev/ingress-policy": "tenant"})));
    world.create_planned(&kind(), &key());
    assert_eq!(world.writes(&kind(), &key()), [""; 0]);

    observe(&mut world, state_pod, &pod(true, "Succeeded"));
    assert_eq!(world.writes(&kind(), &key()), ["host delete NetworkPolicy"]);
}

#[test]
fn an_unisolated_tenant_gets_no_policy_for_nodes() {
    let mut world = World::new();
    observe(&mut world, state_pod, &pod(true, "Running"));
    assert_eq!(world.writes(&kind(), &key()), [""; 0]);
}

#[test]
fn a_tenants_policy_lets_a_node_in_as_far_as_its_rules_do() {
    let mut world = isolated();
    observe(&mut world, state_pod, &pod(true, "Running"));
    let (node, ports) = ([block("10.0.0.1/32")], json!([{"port": 80}]));
    for (rule, wanted) in [
        (json!({"ports": ports}), json!([{"from": node, "ports": ports}])),
        (json!({"from": [block("10.0.0.0/8")]}), json!([{"from": node}])),
        (json!({"from": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.0.0.0/24"]}}]}), Value::Null),
        (json!({"from": [{"podSelector": {}}]}), Value::Null),
    ] {
        assert_eq!(under(&mut world, "Ingress", &rule), wanted, "{rule}");
    }
}

#[test]
fn pods_reach_the_tenants_own_node_ports_on_its_nodes_as_far_as_its_policies_allow() {
    let mut world = isolated();
    observe(&mut world, state_service, &json!({"spec": {"ports": [{"port": 80, "nodePort": 30080}, {"port": 81}]}}));
    let ports = json!([{"port": 30080, "protocol": "TCP"}]);
    let all = json!([{"to": [block("10.0.0.1/32"), block("10.0.0.3/32")], "ports": ports}]);
    let specs: Vec<_> = policies(&world.context()).into_values().collect();
    assert_eq!(specs.len(), 1);
    assert_eq!(specs[0]["egress"], all);
    for (rule, wanted) in [
        (json!({"ports": [{"port": 30000, "endPort": 32767}]}), all),
        (json!({"to": [block("10.0.0.2/31")]}), json!([{"to": [block("10.0.0.3/32")], "ports": ports}])),
        (json!({"ports": [{"port": 443}, {"port": 30080, "protocol": "UDP"}]}), Value::Null),
        (json!({"to": [{"namespaceSelector": {}}]}), Value::Null),
    ] {
        assert_eq!(under(&mut world, "Egress", &rule), wanted, "{rule}");
    }
}

/// A tenant with one node port.
fn with_node_port() -> World {
    let mut world = isolated();
    observe(&mut world, state_service, &json!({"spec": {"ports": [{"port": 80, "nodePort": 30080}]}}));
    world
}

fn destinations(world: &World) -> Value {
    policies(&world.context()).into_values().next().map(|spec| spec["egress"][0]["to"].clone()).unwrap_or_default()
}

#[test]
fn in_a_large_pool_node_ports_are_open_only_where_the_tenant_has_pods() {
    let mut world = with_node_port();
    let join = |world: &mut World, number: usize| {
        let status = json!({"addresses": [{"address": format!("10.1.{number}.1")}]});
        let node = json!({"metadata": {"labels": {"pool": "ours"}}, "status": status});
        world.put(Side::Host, &NODE.at("", &format!("node-{number}")), node);
    };
    for number in 2..MOST_NODES {
        join(&mut world, number);
    }
    assert_eq!(destinations(&world).as_array().map(Vec::len), Some(MOST_NODES));

    join(&mut world, MOST_NODES);
    assert_eq!(destinations(&world), Value::Null);
    world.facts.push((Topic::Use(NODE.kind, Key::new("", "b")), Value::Null));
    assert_eq!(destinations(&world), json!([block("10.0.0.3/32")]));
}

#[test]
fn only_the_hosts_addresses_of_its_own_ip_families_are_opened() {
    let mut world = with_node_port();
    let service_ranges = vec!["10.96.0.0/12".parse().unwrap()];
    world.settings.isolation = Some(Isolation { service_ranges, ..Isolation::default() });
    for (side, name, address) in [(Side::Tenant, "a", "10.9.9.9"), (Side::Host, "d", "fd00::1")] {
        let status = json!({"addresses": [{"address": address}]});
        world.put(side, &NODE.at("", name), json!({"metadata": {"labels": {"pool": "ours"}}, "status": status}));
    }
    assert_eq!(destinations(&world), json!([block("10.0.0.1/32"), block("10.0.0.3/32")]));
}

#[test]
fn a_node_port_that_the_tenant_gives_up_is_closed() {
    let mut world = with_node_port();
    world.create_planned(&kind(), &key());
    observe(&mut world, state_service, &json!({"spec": {"ports": [{"port": 80}]}}));
    assert_eq!(world.writes(&kind(), &key()), ["host delete NetworkPolicy"]);
}
