//! Moves a DNS pod off the node that runs them all, as after a drain.

use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::drain::is_draining;
use crate::json::Json;
use crate::kinds::node::{self, Altered};
use crate::resource::{Key, NODE, POD};
use crate::selector::Selector;
use crate::sync::{Context, Side, Topic, Verb};
use crate::workload::{REQUIRED_NODES, is_healthy, is_tolerated, node_name, tolerates};

const NAMESPACE: &str = "kube-system";
/// How long every pod must have been Ready. It also spaces the tries, if a replacement lands on the same node.
const SETTLED_AFTER: Duration = Duration::from_mins(5);

/// No Service has this key.
pub(super) fn key() -> Key {
    Key::new("", "spread")
}

/// Records a DNS pod that its ReplicaSet would replace. Only a replicated tenant's pods prefer different nodes.
pub(super) fn observe(cx: &mut Context<'_>, pod: &Value) {
    let is_ours = |owner: &Value| owner["kind"] == "ReplicaSet" && owner.text("name").starts_with("coredns-");
    if cx.settings.dns_replicas.is_some() && pod.controller().is_some_and(is_ours) {
        cx.state(Topic::DnsReplicas, json!(pod.name()));
    }
}

pub(super) fn plan(cx: &mut Context<'_>) {
    let names = cx.view().facts(&Topic::DnsReplicas);
    let pods: Vec<_> =
        names.iter().filter_map(|name| cx.get(Side::Tenant, &POD.at(NAMESPACE, name.text("")))).collect();
    let Some(youngest) = pods.iter().max_by_key(|pod| (settles_at(pod), pod.name().to_owned())) else { return };
    let shared = node_name(youngest);
    let is_colocated = pods.len() > 1 && pods.iter().all(|pod| is_healthy(pod) && node_name(pod) == shared);
    let Some(due) = settles_at(youngest).filter(|_| is_colocated) else { return };
    if due > cx.now {
        return cx.wake_at(due);
    }
    let nodes = nodes(cx);
    let next = if !nodes.iter().any(|node| node.name() != shared && can_take(node, &youngest["spec"])) {
        "no other node is Ready and schedulable for one"
    } else if nodes.iter().any(is_draining) {
        "one moves when no node is cordoned"
    } else {
        evict(cx, youngest);
        "one moves as soon as its PodDisruptionBudget allows"
    };
    let message = format!("the loss of the node {shared} would stop DNS, since it runs every CoreDNS pod; {next}");
    cx.state(Topic::DnsColocation, json!(message));
}

fn settles_at(pod: &Value) -> Option<Timestamp> {
    pod.condition("Ready")?.time("lastTransitionTime")?.checked_add(SETTLED_AFTER).ok()
}

/// The tenant's host nodes with its overlays. Their mirrors would not do, since a node without pods may have none.
fn nodes(cx: &Context<'_>) -> Vec<Value> {
    let altered = cx.view().facts(&Topic::Overlays);
    let altered: Vec<_> = altered.iter().filter_map(|fact| Altered::deserialize(fact).ok()).collect();
    let mut nodes = Vec::new();
    for mut host in cx.view().list(Side::Host, NODE, "") {
        let change = altered.iter().find(|change| change.name == host.name());
        if !node::is_selected(cx, &host) || change.is_some_and(|change| change.shadowed) {
            continue;
        }
        host.retain("spec.taints", |taint| !is_tolerated(&cx.settings.bounds, taint));
        if let Some(change) = change {
            let is_cordoned = change.overlay.cordon || host.is("spec.unschedulable");
            host.set("spec.unschedulable", is_cordoned);
            host.set("metadata.labels", change.labels.clone());
            for taint in &change.taints {
                host.push("spec.taints", taint.clone());
            }
        }
        nodes.push(host);
    }
    nodes
}

/// Whether the node has room is unknown, since the syncer does not see other tenants' pods.
fn can_take(node: &Value, spec: &Value) -> bool {
    let repels = |taint: &Value| taint["effect"] != "PreferNoSchedule" && !tolerates(spec, taint);
    let admits = |term: &Value| {
        Selector::all_of(&term["matchExpressions"]).matches(node.labels())
            && Selector::all_of(&term["matchFields"]).matches(&json!({"metadata.name": node.name()}))
    };
    node.is_condition_true("Ready")
        && !is_draining(node)
        && !node.items("spec.taints").iter().any(repels)
        && Selector::equal_to(&spec["nodeSelector"]).matches(node.labels())
        && (!spec.has(REQUIRED_NODES) || spec.items(REQUIRED_NODES).iter().any(admits))
}

fn evict(cx: &mut Context<'_>, pod: &Value) {
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": NAMESPACE, "name": pod.name()},
        "deleteOptions": {"preconditions": {"uid": pod.uid()}},
    });
    cx.write(Side::Tenant, POD.of(pod).part("eviction"), Verb::Create(eviction));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::merge;
    use crate::overlay::Overlay;
    use crate::resource::Address;
    use crate::testing::World;

    fn ready_for(seconds: u64) -> Value {
        let since = World::new().context().now - Duration::from_secs(seconds);
        json!({"status": {"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": since}]}})
    }

    fn edit(world: &mut World, side: Side, address: Address, patch: &Value) {
        merge(world.objects.get_mut(&(side, address)).unwrap(), patch);
    }

    /// The pods `old` and `young` are on the node `a`, and the nodes `b` and `c` are free. Only `b` suits them.
    fn colocated() -> World {
        let mut world = World::new();
        world.settings.dns_replicas = Some(2);
        for (name, os) in [("a", "linux"), ("b", "linux"), ("c", "windows")] {
            world.put(Side::Host, &NODE.at("", name), ready_for(0)).set_label("os", os);
        }
        for (name, age) in [("old", 900), ("young", 300)] {
            let pod = world.put(Side::Tenant, &POD.at(NAMESPACE, name), ready_for(age));
            let owner = json!({"kind": "ReplicaSet", "name": "coredns-1", "controller": true});
            merge(pod, &json!({"metadata": {"uid": name, "ownerReferences": [owner]}}));
            pod.set("spec", json!({"nodeName": "a", "nodeSelector": {"os": "linux"}}));
        }
        world
    }

    /// The UIDs of the pods that are evicted, what is reported, and when to look again.
    fn outcome(world: &World) -> (Vec<String>, String, Option<Duration>) {
        let mut cx = world.context();
        for pod in cx.view().list(Side::Tenant, POD, NAMESPACE) {
            observe(&mut cx, &pod);
        }
        let mut informed = world.clone();
        informed.facts.extend(cx.plan.facts);
        let mut cx = informed.context();
        plan(&mut cx);
        let planned = cx.plan;
        let mut evicted = Vec::new();
        for action in planned.chains.iter().flatten() {
            assert_eq!((action.side, action.address.subresource), (Side::Tenant, Some("eviction")));
            let Verb::Create(eviction) = &action.verb else { panic!("an eviction is created") };
            evicted.push(eviction.text("deleteOptions.preconditions.uid").to_owned());
        }
        (evicted, planned.facts.iter().map(|(_, fact)| fact.text("")).collect(), planned.wake_after)
    }

    #[test]
    fn the_youngest_of_the_dns_pods_on_one_node_is_evicted_after_five_minutes() {
        let mut world = colocated();
        let (evicted, report, _) = outcome(&world);
        assert_eq!(evicted, ["young"]);
        assert!(report.contains("the node a would stop DNS"), "{report}");

        edit(&mut world, Side::Tenant, POD.at(NAMESPACE, "young"), &ready_for(290));
        assert_eq!(outcome(&world), (Vec::new(), String::new(), Some(Duration::from_secs(10))));
    }

    #[test]
    fn dns_pods_that_are_apart_changing_or_not_sublets_are_left_alone() {
        let changes = [
            json!({"spec": {"nodeName": "b"}}),
            json!({"status": {"conditions": []}}),
            json!({"metadata": {"deletionTimestamp": "2027-01-15T08:00:00Z"}}),
            json!({"metadata": {"ownerReferences": []}}),
        ];
        for change in changes {
            let mut world = colocated();
            edit(&mut world, Side::Tenant, POD.at(NAMESPACE, "old"), &change);
            assert_eq!(outcome(&world), (Vec::new(), String::new(), None), "{change}");
        }
        let mut world = colocated();
        world.settings.dns_replicas = None;
        assert_eq!(outcome(&world), (Vec::new(), String::new(), None));
    }

    #[test]
    fn dns_pods_that_cannot_move_are_reported_and_not_evicted() {
        let stays = |world: &World, why: &str| {
            let (evicted, report, _) = outcome(world);
            assert!(evicted.is_empty() && report.contains(why), "{evicted:?}, {report}");
        };
        let taint = json!({"key": "gpu", "effect": "NoSchedule"});
        for (name, change, why) in [
            ("b", json!({"status": {"conditions": []}}), "no other node"),
            ("b", json!({"spec": {"taints": [taint]}}), "no other node"),
            ("c", json!({"spec": {"unschedulable": true}}), "no node is cordoned"),
        ] {
            let mut world = colocated();
            edit(&mut world, Side::Host, NODE.at("", name), &change);
            stays(&world, why);
        }
        let of = |name: &str| Altered { name: name.into(), labels: json!({"os": "linux"}), ..Altered::default() };
        for (change, why) in [
            (Altered { taints: vec![taint], ..of("b") }, "no other node"),
            (Altered { shadowed: true, ..of("b") }, "no other node"),
            (Altered { overlay: Overlay { cordon: true, ..Overlay::default() }, ..of("c") }, "no node is cordoned"),
        ] {
            let mut world = colocated();
            world.facts.push((Topic::Overlays, json!(change)));
            stays(&world, why);
        }
        let mut world = colocated();
        world.settings.nodes.selector = Selector::equal_to(&json!({"pool": "other"}));
        stays(&world, "no other node");
    }
}
