use super::*;
use crate::testing::World;

const SEAT: &str = "example.com/seat";

fn world() -> World {
    let mut world = World::new();
    let node = json!({"status": {"allocatable": {SEAT: "10", "cpu": "10"}}});
    world.put(Side::Tenant, &NODE.at("", "node1"), node).set_label(names::MIRROR, "true");
    world
}

fn put<'a>(world: &'a mut World, name: &str, priority: i64, requests: &Value) -> &'a mut Value {
    let spec =
        json!({"nodeName": "node1", "priority": priority, "containers": [{"resources": {"requests": requests}}]});
    let fields = json!({"metadata": {"uid": name, "labels": {"app": name}}, "spec": spec});
    world.put(Side::Tenant, &POD.at("shop", name), fields)
}

fn wait<'a>(world: &'a mut World, name: &str, priority: i64, requests: &Value) -> &'a mut Value {
    let mut waiting = Waiting { uid: name.to_owned(), ..Waiting::default() };
    if requests[SEAT].is_null() {
        waiting.verdict.push_str("0/1 nodes are available: 1 Insufficient cpu.");
    } else {
        waiting.own_resources.push(SEAT.to_owned());
    }
    world.facts.push((Topic::Waiting, json!(waiting)));
    let pod = put(world, name, priority, requests);
    pod.unset("spec.nodeName");
    pod
}

/// Plans, keeps the facts, and names the pods that are deleted.
fn deleted(world: &mut World) -> Vec<String> {
    let mut cx = world.context();
    plan(&mut cx);
    let planned = cx.plan;
    world.facts.retain(|(topic, _)| *topic == Topic::Waiting);
    world.facts.extend(planned.facts);
    let actions = planned.chains.into_iter().flatten();
    actions.filter(|action| matches!(action.verb, Verb::Delete { .. })).map(|action| action.address.key.name).collect()
}

fn is_granted(world: &World, name: &str) -> bool {
    nomination::of(&world.context(), &json!({"metadata": {"uid": name}})).unwrap().granted
}

#[test]
fn the_lowest_pods_are_preempted_and_their_room_goes_to_the_preemptor() {
    let mut world = world();
    for (name, priority, seats) in [("a", 1, "2"), ("b", 2, "3"), ("c", 3, "4")] {
        put(&mut world, name, priority, &json!({SEAT: seats}));
    }
    wait(&mut world, "urgent", 4, &json!({SEAT: "5"}));
    assert_eq!(deleted(&mut world), ["a", "b"]);
    world.objects.remove(&(Side::Tenant, POD.at("shop", "b")));
    wait(&mut world, "replacement", 2, &json!({SEAT: "3"}));
    assert_eq!(deleted(&mut world), ["a"]);
    assert!(!is_granted(&world, "urgent") && !is_granted(&world, "replacement"));
    world.objects.remove(&(Side::Tenant, POD.at("shop", "a")));
    assert!(deleted(&mut world).is_empty());
    assert!(is_granted(&world, "urgent") && !is_granted(&world, "replacement"));
}

#[test]
fn a_pod_under_a_pdb_is_spared_where_another_will_do() {
    let mut world = world();
    put(&mut world, "a", 1, &json!({SEAT: "5"}));
    put(&mut world, "b", 2, &json!({SEAT: "5"}));
    world.put(Side::Tenant, &PDB.at("shop", "a"), json!({"spec": {"selector": {"matchLabels": {"app": "a"}}}}));
    wait(&mut world, "urgent", 3, &json!({SEAT: "5"}));
    assert_eq!(deleted(&mut world), ["b"]);
}

#[test]
fn a_pdb_is_broken_as_a_last_resort_but_not_during_a_drain_or_for_the_dns() {
    for (draining, app, expected) in [(false, "web", 1), (true, "web", 0), (false, "kube-dns", 0)] {
        let mut world = world();
        world.put(Side::Host, &NODE.at("", "node2"), json!({"spec": {"unschedulable": draining}}));
        put(&mut world, "a", 0, &json!({"cpu": "2"}));
        world.put(Side::Tenant, &PDB.at("shop", "a"), json!({"spec": {"selector": {"matchLabels": {"app": "a"}}}}));
        let urgent = wait(&mut world, "urgent", 3, &json!({"cpu": "2"}));
        urgent.set("metadata.namespace", "kube-system");
        urgent.set_label("k8s-app", app);
        assert_eq!(deleted(&mut world).len(), expected, "{draining} {app}");
    }
}

#[test]
fn a_pod_that_takes_no_room_is_no_victim_and_one_that_is_leaving_holds_no_node() {
    let unbound = json!({"status": {"conditions": [{"type": "PodScheduled", "status": "False"}]}});
    for change in [unbound, json!({"metadata": {"deletionTimestamp": "2027-01-01T00:00:00Z"}})] {
        let mut world = world();
        crate::json::merge(put(&mut world, "a", 1, &json!({"cpu": "2"})), &change);
        wait(&mut world, "urgent", 3, &json!({"cpu": "2"}));
        assert!(deleted(&mut world).is_empty(), "{change}");
        assert!(world.facts.iter().all(|(topic, _)| *topic != Topic::HeldNodes), "{change}");
    }
}

#[test]
fn among_many_pods_the_plan_pauses_and_keeps_its_nominations() {
    let mut world = world();
    put(&mut world, "a", 1, &json!({"cpu": "2"}));
    for number in 0..PODS_PER_SECOND {
        wait(&mut world, &format!("urgent-{number}"), 3, &json!({"cpu": "2"}));
    }
    assert_eq!(deleted(&mut world), ["a"]);
    let before = world.facts.clone();
    assert!(deleted(&mut world).is_empty());
    assert_eq!(world.facts, before);
    world.facts.retain(|(topic, _)| *topic != Topic::PreemptionPause);
    world.facts.push((Topic::PreemptionPause, json!(Pause { until: 0, nominated: Vec::new() })));
    assert_eq!(deleted(&mut world), ["a"]);
}

#[test]
fn nothing_is_preempted_by_an_equal_by_a_pod_that_never_preempts_or_perhaps_in_vain() {
    for (priority, policy, cpu) in [(1, "", "2"), (2, "Never", "2"), (2, "", "3")] {
        let mut world = world();
        put(&mut world, "a", 1, &json!({"cpu": "2"}));
        wait(&mut world, "urgent", priority, &json!({"cpu": cpu})).set("spec.preemptionPolicy", policy);
        assert!(deleted(&mut world).is_empty(), "{priority} {policy} {cpu}");
    }
}

#[test]
fn a_pod_preempts_once_for_cpu_and_lower_pods_are_kept_off_its_node() {
    let mut world = world();
    put(&mut world, "a", 1, &json!({"cpu": "2"}));
    let other = put(&mut world, "b", 2, &json!({"cpu": "2"})).pick(&["spec.priority"]);
    let urgent = wait(&mut world, "urgent", 3, &json!({"cpu": "2"})).clone();
    assert_eq!(deleted(&mut world), ["a"]);
    world.objects.remove(&(Side::Tenant, POD.at("shop", "a")));
    assert!(deleted(&mut world).is_empty());
    let placement = |pod: &Value| nomination::restrict(&world.context(), pod, json!({})).unwrap().to_string();
    assert!(placement(&other).contains("NotIn"));
    assert_eq!(placement(&urgent), "{}");
}
