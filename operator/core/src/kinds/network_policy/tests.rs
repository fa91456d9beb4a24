//! Evaluates policies as a network plugin would, on both sides.

use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::kinds::exposure;
use crate::network::{Isolation, NAMESPACE_NAME};
use crate::resource::{Key, POD};
use crate::testing::{World, labels as any_labels, namespace_labels, seeded, selector};

const OUTSIDE: [(&str, bool); 7] = [
    ("169.254.170.23", false),
    ("8.8.8.8", true),
    ("8.10.0.1", false),
    ("8.9.0.1", true),
    ("10.1.0.1", true),
    ("10.2.0.1", false),
    ("169.254.169.254", false),
];
const RANGES: [&str; 5] = ["0.0.0.0/0", "8.0.0.0/8", "10.0.0.0/8", "10.1.0.0/24", "169.254.0.0/16"];

/// A pod with its namespace's labels, or an IP.
#[derive(Clone, Debug)]
enum Party {
    Pod(Value, Value),
    Address(&'static str),
}

fn is_peer(peer: &Value, home: &str, other: &Party) -> bool {
    match other {
        Party::Address(address) => Block::of(&peer["ipBlock"]).is_some_and(|block| block.contains(address)),
        Party::Pod(labels, namespace) => {
            let near = match &peer["namespaceSelector"] {
                Value::Null => namespace[NAMESPACE_NAME] == home,
                selector => Selector::of(selector).matches(namespace),
            };
            !peer.has("ipBlock") && near && Selector::of(&peer["podSelector"]).matches(labels)
        }
    }
}

/// Whether the policies of a pod's namespace let it exchange traffic with another party on a port.
fn allows(policies: &[Value], direction: Direction, pod: &Value, other: &Party, port: u16) -> bool {
    let governs = |policy: &&Value| {
        policy.texts("spec.policyTypes").any(|kind| kind == direction.policy_type)
            && Selector::of(policy.at("spec.podSelector")).matches(pod)
    };
    let opens = |policy: &Value| {
        policy["spec"].items(direction.rules).iter().any(|rule| {
            let (peers, ports) = (rule.items(direction.peers), rule.items("ports"));
            (peers.is_empty() || peers.iter().any(|peer| is_peer(peer, policy.namespace(), other)))
                && (ports.is_empty() || ports.iter().any(|open| open["port"] == port))
        })
    };
    !policies.iter().any(|policy| governs(&policy)) || policies.iter().filter(governs).any(opens)
}

fn peer() -> impl Strategy<Value = Value> {
    let hole = prop::option::of(select(&["8.8.0.0/16", "10.1.0.0/25"][..]));
    prop_oneof![
        selector().prop_map(|pods| json!({"podSelector": pods.structured()})),
        (selector(), selector()).prop_map(
            |(pods, homes)| json!({"podSelector": pods.structured(), "namespaceSelector": homes.structured()})
        ),
        (select(&RANGES[..]), hole)
            .prop_map(|(range, hole)| json!({"ipBlock": {"cidr": range, "except": hole.as_slice()}})),
    ]
}

fn policy_spec() -> impl Strategy<Value = Value> {
    let rule = (prop::collection::vec(peer(), 0..3), prop::option::of(80..82_u16));
    (selector(), select(&[INGRESS, EGRESS][..]), prop::collection::vec(rule, 0..3)).prop_map(|(pods, direction, rules)| {
        let rule = |(peers, port): (_, Option<u16>)| json!({direction.peers: peers, "ports": port.map(|port| [json!({"port": port})])});
        let rules: Value = rules.into_iter().map(rule).collect();
        json!({"podSelector": pods.structured(), "policyTypes": [direction.policy_type], direction.rules: rules})
    })
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn the_hosts_policies_allow_what_the_tenants_do_within_what_the_class_allows(
        specs in prop::collection::vec((select(&["a", "b"][..]), policy_spec()), 0..4),
        pod in any_labels(), other in any_labels(), other_home in namespace_labels(), isolated: bool,
        exposed in any_labels(),
    ) {
        let mut world = World::new();
        let id = world.settings.id.clone();
        let [private_ranges, host_ranges] = ["10.1.0.0/16", "8.10.0.0/16"].map(|range| vec![range.parse().unwrap()]);
        let credential_servers = vec![("169.254.170.23/32".parse().unwrap(), 80)];
        let isolation = Isolation { private_ranges, host_ranges, credential_servers, ..Isolation::default() };
        let mut on_host = if isolated { isolation.policies(&id) } else { Vec::new() };
        world.settings.isolation = isolated.then_some(isolation);
        for (index, (namespace, spec)) in specs.iter().enumerate() {
            let policy = world.put(Side::Tenant, &NETWORK_POLICY.at(namespace, &index.to_string()), json!({"spec": spec})).clone();
            on_host.push(NETWORK_POLICY.at(id.as_str(), "copy").object(json!({"spec": translate(&world.settings, &policy)})));
        }
        let service = json!({"spec": {"selector": labels::translate(&exposed, "a"), "ports": [{"port": 81}]}});
        let exposing = exposure::policies(&world.context(), &Key::new("a", "web"), &service);
        on_host.extend(exposing.into_values().filter(|_| isolated).map(|spec| json!({"spec": spec})));
        let in_tenant = world.context().view().list(Side::Tenant, NETWORK_POLICY, "a");
        let mut copy = json!({"metadata": {"labels": labels::translate(&pod, "a")}});
        label_pod(&world.context(), &POD.at("a", "pod").object(json!({"metadata": {"labels": pod}})), &mut copy);
        let mut others_copy = labels::translate(&other, other_home[NAMESPACE_NAME].text(""));
        others_copy.extend(labels::of_namespace(&other_home));
        let on = |namespace: &str| Party::Pod(others_copy.clone().into(), json!({NAMESPACE_NAME: namespace}));

        for direction in [INGRESS, EGRESS] {
            let tenant = |other: &Party| allows(&in_tenant, direction, &pod, other, 80);
            let host = |other: &Party| allows(&on_host, direction, copy.labels(), other, 80);
            prop_assert_eq!(host(&on(id.as_str())), tenant(&Party::Pod(other.clone(), other_home.clone())));
            prop_assert!(!isolated || !host(&on("another-tenant")));
            for (address, granted) in OUTSIDE {
                for port in [53, 80, 81] {
                    let outsider = Party::Address(address);
                    let tenant = allows(&in_tenant, direction, &pod, &outsider, port);
                    let host = allows(&on_host, direction, copy.labels(), &outsider, port);
                    let is_opened = direction == EGRESS && (port == 53 || (address, port) == ("169.254.170.23", 80));
                    if direction == INGRESS && port == 81 && Selector::equal_to(&exposed).matches(&pod) {
                        // Only a rule for all IPs, with or without exceptions, matches this one.
                        let everyone = allows(&in_tenant, direction, &pod, &Party::Address("172.16.0.1"), port);
                        let has_holes = json!(in_tenant).to_string().contains("except\":[\"");
                        prop_assert!(if host { tenant } else { !everyone || has_holes }, "{} is exposed: {}", address, host);
                    } else {
                        prop_assert_eq!(host, tenant && (granted || is_opened || !isolated), "{}:{}", address, port);
                    }
                }
            }
        }
    }
}

#[test]
fn a_policy_has_no_exception_and_no_block_of_a_family_that_the_host_lacks() {
    let text = |ranges: &[&str]| {
        let service_ranges = ranges.iter().map(|range| range.parse().unwrap()).collect();
        let isolation = Isolation { service_ranges, ..Isolation::default() };
        json!(isolation.policies(&World::new().settings.id)).to_string()
    };
    let (four, six) = (text(&["10.96.0.0/12"]), text(&["fd00::/108"]));
    assert!(four.contains("11.0.0.0/8") && !four.contains("::") && !four.contains("except"));
    assert!(six.contains("::/1") && !six.contains("11.0.0.0/8"));
}

#[test]
fn an_ip_block_that_the_class_narrows_gets_an_event() {
    let (mut world, address) = (World::new(), NETWORK_POLICY.at("shop", "out"));
    let private_ranges = vec!["10.1.0.0/16".parse().unwrap()];
    world.settings.isolation = Some(Isolation { private_ranges, ..Isolation::default() });
    for (cidr, port, events) in [
        ("10.2.0.0/24", 5432, 1),
        ("10.0.0.0/8", 5432, 1),
        ("10.0.0.0/8", 53, 0),
        ("10.1.2.0/24", 5432, 0),
        ("10.96.0.7/32", 443, 0),
        ("8.8.8.0/24", 5432, 0),
        ("0.0.0.0/0", 5432, 0),
    ] {
        let rule = json!({"to": [{"ipBlock": {"cidr": cidr}}], "ports": [{"port": port}]});
        world.put(Side::Tenant, &address, json!({"spec": {"policyTypes": ["Egress"], "egress": [rule]}}));
        assert_eq!(world.plan(&kind(), &address.key).events.len(), events, "{cidr} on port {port}");
    }
}

#[test]
fn every_field_of_a_network_policy_is_classified() {
    use k8s_openapi::api::networking::v1 as networking;

    fields::assert_classified::<networking::NetworkPolicySpec>(TABLE, "spec");
    fields::assert_classified::<networking::NetworkPolicyIngressRule>(TABLE, "spec.ingress[]");
    fields::assert_classified::<networking::NetworkPolicyEgressRule>(TABLE, "spec.egress[]");
    fields::assert_classified::<networking::NetworkPolicyPeer>(TABLE, "spec.egress[].to[]");
}
