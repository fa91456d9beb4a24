//! Preemption among the tenant's own pods, and the count of the extended resources that only the tenant has.
//!
//! One plan decides for every waiting pod, so no room is given twice. It reads nothing else while none waits.

mod cluster;
mod fit;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::cluster::{Cluster, is_victim};
use super::nomination::{self, Nomination, Waiting, priority};
use super::status::DISRUPTION;
use super::update::for_pod;
use crate::drain::is_draining;
use crate::json::{Json, timestamp};
use crate::kinds::node::is_selected;
use crate::names;
use crate::resource::{Key, NODE, PDB, POD};
use crate::sync::{Context, Side, Topic, Verb, event};
use crate::workload::{is_finished, node_name};

/// The plan reads every pod, and any pod's change would run it again. So it pauses a second for each this many pods.
const PODS_PER_SECOND: usize = 500;

/// No pod has it, since it has no namespace.
pub fn key() -> Key {
    Key::new("", "preemption")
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

/// The host may be binding its copy at this moment, so its room cannot be taken back.
fn is_settled(wait: &Waiting, last: &Nomination) -> bool {
    !wait.host_node.is_empty() || last.granted && wait.verdict.is_empty()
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
