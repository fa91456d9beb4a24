//! Preemption among the tenant's own pods, and the count of the extended resources that only the tenant has.
//!
//! One plan decides for every waiting pod, so no room is given twice. It reads nothing else while none waits.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::nomination::{self, Nomination, Waiting, is_dns, may_preempt, priority};
use super::placement::{repels, selects, term_matches};
use super::room::{self, Amounts};
use super::status::DISRUPTION;
use super::update::for_pod;
use crate::drain::is_draining;
use crate::json::{Json, timestamp};
use crate::kinds::node::is_selected;
use crate::kinds::pdb;
use crate::names;
use crate::resource::{Key, NODE, PDB, POD, PV, PVC};
use crate::sync::{Context, Side, Topic, Verb, event};
use crate::workload::{is_finished, node_name};

/// How long a node stays held after its victims' grace period, for the host's scheduler to try the preemptor again.
const HOLD_SECONDS: i64 = 60;
/// A grace period has no upper bound, and a timer has.
const LONGEST_GRACE_SECONDS: i64 = 24 * 60 * 60;
/// The plan reads every pod, and any pod's change would run it again. So it pauses a second for each this many pods.
const PODS_PER_SECOND: usize = 500;

/// No pod has it, since it has no namespace.
pub fn key() -> Key {
    Key::new("", "preemption")
}

/// A pod that takes room on a node, or has been promised it.
struct Resident<'a> {
    pod: &'a Value,
    requests: Amounts,
    bound: bool,
    leaving: bool,
}

struct Cluster<'a> {
    nodes: Vec<Value>,
    pdbs: Vec<Value>,
    /// The host is draining one of the tenant's nodes.
    draining: bool,
    residents: BTreeMap<String, Vec<Resident<'a>>>,
}

#[derive(Deserialize, Serialize)]
struct Pause {
    until: i64,
    /// The UIDs of the pods that have a nomination.
    nominated: Vec<String>,
}

/// During a pause the plan repeats its facts and follows nothing else, so only its timer runs it again.
fn is_paused(cx: &mut Context<'_>) -> bool {
    let pause = cx.view().facts(&Topic::PreemptionPause).first().and_then(|fact| Pause::deserialize(fact).ok());
    let Some(pause) = pause.filter(|pause| pause.until > cx.now.as_second()) else { return false };
    for topic in pause.nominated.into_iter().map(Topic::Nominated).chain([Topic::HeldNodes, Topic::PreemptionPause]) {
        for fact in cx.view().facts(&topic) {
            cx.state(topic.clone(), fact);
        }
    }
    cx.wake_at(Timestamp::from_second(pause.until).unwrap_or(Timestamp::MAX));
    true
}

pub fn plan(cx: &mut Context<'_>) {
    if is_paused(cx) {
        return;
    }
    let facts = cx.view().facts(&Topic::Waiting);
    let waiting = facts.iter().filter_map(|fact| Waiting::deserialize(fact).ok());
    let waiting: BTreeMap<_, _> = waiting.map(|wait| (wait.uid.clone(), wait)).collect();
    if waiting.is_empty() {
        return;
    }
    let pods = cx.view().list(Side::Tenant, POD, "");
    let mut cluster = Cluster {
        nodes: cx.view().list(Side::Tenant, NODE, ""),
        pdbs: cx.view().list(Side::Tenant, PDB, ""),
        draining: cx.view().list(Side::Host, NODE, "").iter().any(|host| is_selected(cx, host) && is_draining(host)),
        residents: BTreeMap::new(),
    };
    cluster.nodes.retain(|node| node.label(names::MIRROR).is_some());
    let mut queue = Vec::new();
    for pod in pods.iter().filter(|pod| !is_finished(pod)) {
        match waiting.get(pod.uid()) {
            Some(wait) => queue.push((pod, wait, nomination::of(cx, pod).unwrap_or_default())),
            // It may have a `nodeName`, but its copy takes no room.
            None if pod.condition("PodScheduled").is_some_and(|scheduled| scheduled["status"] == "False") => {}
            None => cluster.admit(pod, node_name(pod), true),
        }
    }
    for (_, _, last) in &queue {
        cluster.mark_leaving(last);
    }
    queue.sort_by_cached_key(|(pod, wait, last)| {
        (!is_settled(wait, last), Reverse(priority(pod)), pod.time("metadata.creationTimestamp"), wait.uid.clone())
    });
    let (mut held, mut nominated, mut hopeless) = (BTreeMap::new(), Vec::new(), BTreeSet::new());
    for (pod, wait, last) in queue {
        let next = if !wait.host_node.is_empty() {
            Nomination { node: wait.host_node.clone(), granted: true, ..Nomination::default() }
        } else if is_settled(wait, &last) {
            last
        } else if wait.own_resources.is_empty() {
            let Some(next) = cluster.keep_or_make_room(cx, pod, wait, last, &mut hopeless) else { continue };
            next
        } else {
            cluster.place(cx, pod, wait, &last)
        };
        let until = next.until.filter(|until| *until > cx.now.as_second());
        if let Some(until) = until {
            // A hold has every lower pod's unbound copy created again, and a pod can be terminating for ever.
            if !next.victims.is_empty() {
                held.entry(next.node.clone()).or_insert(priority(pod));
            }
            cx.wake_at(Timestamp::from_second(until).unwrap_or(Timestamp::MAX));
        }
        if until == next.until {
            cluster.admit(pod, &next.node, false);
        }
        cluster.mark_leaving(&next);
        for victim in cluster.on(&next.node).iter().filter(|found| is_victim(&next, found.pod)) {
            preempt(cx, victim.pod, pod, &next.node);
        }
        cx.state(Topic::Nominated(wait.uid.clone()), json!(next));
        nominated.push(wait.uid.clone());
    }
    if !held.is_empty() {
        cx.state(Topic::HeldNodes, json!(held));
    }
    if let Ok(seconds @ 1..) = i64::try_from(pods.len() / PODS_PER_SECOND) {
        cx.state(Topic::PreemptionPause, json!(Pause { until: cx.now.as_second() + 1 + seconds, nominated }));
    }
}

/// What decides whether room can be made for a pod. The pods of a burst have the same.
fn needs(pod: &Value, wait: &Waiting) -> (String, Amounts) {
    let placement =
        pod.pick(&["metadata.namespace", "spec.affinity", "spec.nodeSelector", "spec.priority", "spec.tolerations"]);
    let claims = pod.each("spec.volumes[].persistentVolumeClaim.claimName");
    (json!([placement, claims, room::host_ports(pod), wait.verdict]).to_string(), room::requests(pod))
}

/// The host may be binding its copy at this moment, so its room cannot be taken back.
fn is_settled(wait: &Waiting, last: &Nomination) -> bool {
    !wait.host_node.is_empty() || last.granted && wait.verdict.is_empty()
}

fn is_victim(nomination: &Nomination, pod: &Value) -> bool {
    nomination.victims.iter().any(|uid| uid == pod.uid())
}

fn preempt(cx: &mut Context<'_>, victim: &Value, by: &Value, node: &str) {
    let message = format!("Preempted by pod {} on node {node}", by.uid());
    cx.plan.events.push(event(POD, victim, "Normal", "Preempted", &message, cx.now));
    if victim.is_terminating() {
        return;
    }
    let condition = json!({
        "type": DISRUPTION,
        "status": "True",
        "reason": "PreemptionByScheduler",
        "message": "default-scheduler: preempting to accommodate a higher priority pod",
        "lastTransitionTime": timestamp(cx.now),
    });
    cx.in_order(|cx| {
        if !victim.is_condition_true(DISRUPTION) {
            let patch = for_pod(victim, json!({"status": {"conditions": [condition]}}));
            cx.write(Side::Tenant, POD.of(victim).part("status"), Verb::MergeLists(patch));
        }
        cx.delete(Side::Tenant, POD, victim, None);
    });
}

fn protects(budget: &Value, pod: &Value) -> bool {
    budget.namespace() == pod.namespace() && pdb::covers(budget, pod)
}

fn used(name: &str, residents: &[&Resident<'_>]) -> u128 {
    residents
        .iter()
        .filter_map(|found| found.requests.get(name))
        .fold(0_u128, |sum, amount| sum.saturating_add(*amount))
}

/// The kubelet's reason why a pod does not fit beside these.
fn refusal(pod: &Value, limits: &Amounts, residents: &[&Resident<'_>]) -> Option<String> {
    if residents.iter().any(|found| room::share_a_port(pod, found.pod)) {
        return Some(room::NODE_PORTS.to_owned());
    }
    let exceeds = |(name, amount): &(String, u128)| {
        limits.get(name).is_some_and(|limit| used(name, residents).saturating_add(*amount) > *limit)
    };
    room::requests(pod).into_iter().find(exceeds).map(|(name, _)| format!("OutOf{name}"))
}

fn limits(node: &Value, wait: &Waiting) -> Amounts {
    let mut limits = room::amounts(node.at("status.allocatable"));
    for name in &wait.own_resources {
        limits.entry(name.clone()).or_default();
    }
    limits
}

/// Whether the pod could run on the node if that were empty.
fn is_eligible(cx: &Context<'_>, pod: &Value, node: &Value) -> bool {
    if !node_name(pod).is_empty() {
        return node_name(pod) == node.name();
    }
    let reaches = |claim: &Value| {
        let pvc = cx.get(Side::Tenant, &PVC.at(pod.namespace(), claim.text(""))).unwrap_or_default();
        let pv = cx.get(Side::Tenant, &PV.at("", pvc.text("spec.volumeName"))).unwrap_or_default();
        let terms = pv.items("spec.nodeAffinity.required.nodeSelectorTerms");
        terms.is_empty() || terms.iter().any(|term| term_matches(term, node.name(), node.labels()))
    };
    selects(&pod["spec"], node.name(), node.labels())
        && !node.items("spec.taints").iter().any(|taint| repels(taint, &pod["spec"]))
        && pod.each("spec.volumes[].persistentVolumeClaim.claimName").into_iter().all(reaches)
}

/// The host's scheduler checks these after resources, so its message does not say whether they would hold.
fn depends_on_other_pods(pod: &Value) -> bool {
    pod.has("spec.affinity.podAffinity.requiredDuringSchedulingIgnoredDuringExecution")
        || pod.has("spec.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution")
        || pod.items("spec.topologySpreadConstraints").iter().any(|rule| rule["whenUnsatisfiable"] == "DoNotSchedule")
}

impl<'a> Cluster<'a> {
    fn on(&self, node: &str) -> Vec<&Resident<'a>> {
        self.residents.get(node).into_iter().flatten().collect()
    }

    fn admit(&mut self, pod: &'a Value, node: &str, bound: bool) {
        if !node.is_empty() {
            let resident = Resident { pod, requests: room::requests(pod), bound, leaving: pod.is_terminating() };
            self.residents.entry(node.to_owned()).or_default().push(resident);
        }
    }

    /// The cache may not show their deletion yet.
    fn mark_leaving(&mut self, nomination: &Nomination) {
        for resident in self.residents.get_mut(&nomination.node).into_iter().flatten() {
            resident.leaving |= is_victim(nomination, resident.pod);
        }
    }

    /// For a pod that requests the tenant's own resources.
    fn place(&self, cx: &Context<'_>, pod: &Value, wait: &Waiting, last: &Nomination) -> Nomination {
        let nodes = self.nodes.iter().filter(|node| is_eligible(cx, pod, node));
        let mut nodes: Vec<_> = nodes.map(|node| (node.name(), limits(node, wait))).collect();
        nodes.sort_by_key(|(node, _)| (*node != last.node, self.on(node).len()));
        let mut reason = format!("OutOf{}", wait.own_resources.first().map_or("", String::as_str));
        for (node, limits) in &nodes {
            match refusal(pod, limits, &self.on(node)) {
                Some(found) => reason = found,
                None => return Nomination { node: (*node).to_owned(), granted: true, ..Nomination::default() },
            }
        }
        let Some(mut next) = self.cheapest(pod, &nodes) else {
            return Nomination { refusal: reason, ..Nomination::default() };
        };
        if next.node == last.node {
            next.victims.extend(last.victims.iter().cloned());
        }
        next
    }

    /// A pod gets one round of victims: if that was in vain, another would be.
    fn keep_or_make_room(
        &self,
        cx: &Context<'_>,
        pod: &Value,
        wait: &Waiting,
        last: Nomination,
        hopeless: &mut BTreeSet<(String, Amounts)>,
    ) -> Option<Nomination> {
        if last.until.is_some_and(|until| until > cx.now.as_second() || !last.victims.is_empty()) {
            return Some(last);
        }
        if !may_preempt(pod) || depends_on_other_pods(pod) || !room::lacks_only_room(&wait.verdict) {
            return None;
        }
        let needed = needs(pod, wait);
        if hopeless.contains(&needed) {
            return None;
        }
        let next = self.make_room_on_the_host(cx, pod, wait);
        if next.is_none() {
            hopeless.insert(needed);
        }
        next
    }

    /// The neighbours' pods cannot be seen, so a node is taken to have none left of what the host says is lacking.
    fn make_room_on_the_host(&self, cx: &Context<'_>, pod: &Value, wait: &Waiting) -> Option<Nomination> {
        let mut nodes = Vec::new();
        for node in self.nodes.iter().filter(|node| is_eligible(cx, pod, node)) {
            let (mut limits, mut bound) = (limits(node, wait), self.on(node.name()));
            bound.retain(|found| found.bound);
            for name in room::lacking(&wait.verdict) {
                limits.insert(name.to_owned(), used(name, &bound));
            }
            // Unless a pod of the tenant has the port, a neighbour's may.
            if refusal(pod, &limits, &bound)
                .is_some_and(|reason| reason == room::NODE_PORTS || !room::lacks_ports(&wait.verdict))
            {
                nodes.push((node.name(), limits));
            }
        }
        let mut next = self.cheapest(pod, &nodes)?;
        let going = self.on(&next.node).into_iter().filter(|found| found.leaving || is_victim(&next, found.pod));
        let grace = going.filter_map(|found| found.pod.int("spec.terminationGracePeriodSeconds")).max().unwrap_or(0);
        next.until = Some(cx.now.as_second() + grace.clamp(0, LONGEST_GRACE_SECONDS) + HOLD_SECONDS);
        Some(next)
    }

    /// The node whose victims break the fewest PDBs, then have the lowest priority, then are fewest.
    fn cheapest(&self, pod: &Value, nodes: &[(&str, Amounts)]) -> Option<Nomination> {
        if !may_preempt(pod) || depends_on_other_pods(pod) {
            return None;
        }
        let options = nodes.iter().filter_map(|(node, limits)| Some((*node, self.victims(pod, node, limits)?)));
        let (node, victims) = options.min_by_key(|(_, victims)| {
            let broken = victims.iter().filter(|(_, breaks_pdb)| *breaks_pdb).count();
            let priorities = || victims.iter().map(|(victim, _)| priority(victim));
            (broken, priorities().max(), victims.len(), priorities().fold(0, i64::saturating_add))
        })?;
        let victims = victims.iter().map(|(victim, _)| victim.uid().to_owned()).collect();
        Some(Nomination { node: node.to_owned(), victims, ..Nomination::default() })
    }

    /// As kube-scheduler does: takes every pod of lower priority away, and puts back each that still fits, beginning
    /// with those that a PDB protects. Each victim comes with whether it is one of those.
    fn victims(&self, pod: &Value, node: &str, limits: &Amounts) -> Option<Vec<(&'a Value, bool)>> {
        let staying = self.on(node).into_iter().filter(|found| !found.leaving);
        // A deletion asks no PDB, and a drain may be using what that allows. The tenant did not choose its DNS's priority.
        let is_spared =
            |other: &Value| (self.draining || is_dns(pod)) && self.pdbs.iter().any(|budget| protects(budget, other));
        let (mut lower, mut kept): (Vec<_>, Vec<_>) =
            staying.partition(|found| found.bound && priority(found.pod) < priority(pod) && !is_spared(found.pod));
        if refusal(pod, limits, &kept).is_some() {
            return None;
        }
        lower.sort_by_key(|found| {
            (Reverse(priority(found.pod)), found.pod.time("status.startTime").unwrap_or(Timestamp::MAX))
        });
        let mut allowed: Vec<_> =
            self.pdbs.iter().map(|pdb| pdb.int("status.disruptionsAllowed").unwrap_or(0)).collect();
        let mut candidates = Vec::new();
        for found in lower {
            let mut breaks_pdb = false;
            for (budget, left) in self.pdbs.iter().zip(&mut allowed) {
                if protects(budget, found.pod) {
                    *left = left.saturating_sub(1);
                    breaks_pdb |= *left < 0;
                }
            }
            candidates.push((found, breaks_pdb));
        }
        candidates.sort_by_key(|(_, breaks_pdb)| !*breaks_pdb);
        let mut victims = Vec::new();
        for (found, breaks_pdb) in candidates {
            kept.push(found);
            if refusal(pod, limits, &kept).is_some() {
                kept.pop();
                victims.push((found.pod, breaks_pdb));
            }
        }
        Some(victims)
    }
}

#[cfg(test)]
mod tests {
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
        actions
            .filter(|action| matches!(action.verb, Verb::Delete { .. }))
            .map(|action| action.address.key.name)
            .collect()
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
}
