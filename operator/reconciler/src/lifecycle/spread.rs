//! Moves a replica of the control plane or of the syncer off a node that it shares with another, as after a drain.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::quantity::thousandths;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::{Key, NODE, POD};
use sublet_core::risk::HIGHLY_AVAILABLE;
use sublet_core::selector::Selector;
use sublet_core::{drain, workload};
use sublet_crds::Conditions;

use super::retention::volume_name;
use crate::decision::Decision;
use crate::health::is_syncer_rolled_out;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::SYNCER;
use crate::observe::Observed;
use crate::pods::{PodExt, can_mount};
use crate::resolve::Config;
use crate::write::{Query, Write};

const SHORTEST_WAIT: Duration = Duration::from_secs(20);
const LONGEST_WAIT: Duration = Duration::from_mins(10);
/// How many free nodes are checked for room. Each takes two requests.
const CANDIDATES: usize = 8;

/// Replicas that share a node.
struct Colocation<'a> {
    /// What the loss of that node would do.
    risk: String,
    /// All the replicas of that part of the tenant.
    pods: Vec<&'a Pod>,
    /// Those that may be evicted, in the order of preference, each with the PVC that it would have.
    movable: Vec<(&'a Pod, Option<Key>)>,
    nodes: &'a Selector,
    is_rolled_out: bool,
}

/// Says which replicas share a node, if any do, or that a syncer is down. All of the control plane's must serve.
pub fn decide(
    config: &Config<'_>,
    observed: &Observed<'_>,
    decision: &mut Decision,
) -> Result<Option<Problem>, ReadError> {
    let wanted = observed.syncer.as_ref().and_then(|syncer| syncer.spec.replicas);
    let mut syncers = observed.pods(SYNCER);
    syncers.retain(|pod| wanted > Some(1) && !pod.is_finished());
    match of_control_plane(config, observed).or_else(|| of_syncers(config, observed, &syncers)) {
        Some(colocation) => separate(config, observed, &colocation, decision).map(Some),
        // This also keeps the condition false while a syncer moves, which `may_move` needs.
        None => Ok(missing_standby(&syncers).or_else(|| of_dns(observed))),
    }
}

fn of_control_plane<'a>(config: &'a Config<'_>, observed: &'a Observed<'_>) -> Option<Colocation<'a>> {
    let plane = &observed.control_plane;
    let on = |node: &str| plane.pods().filter(|pod| pod.node_name() == Some(node)).count();
    let together: Vec<_> = plane.pods().enumerate().filter(|(_, pod)| pod.node_name().map(on) > Some(1)).collect();
    let node = together.first()?.1.node_name()?;
    let names: Vec<_> = together.iter().map(|(_, pod)| pod.name()).collect();
    Some(Colocation {
        risk: format!("the loss of the node {node} would stop the API, since it runs {}", names.join(" and ")),
        pods: plane.pods().collect(),
        movable: together.iter().rev().map(|&(ordinal, pod)| (pod, Some(config.names.pvc(ordinal)))).collect(),
        nodes: &config.control_plane_nodes,
        is_rolled_out: plane.is_settled(),
    })
}

/// Only the standby moves, so syncing goes on.
fn of_syncers<'a>(config: &'a Config<'_>, observed: &Observed<'_>, pods: &'a [Pod]) -> Option<Colocation<'a>> {
    let serving: Vec<_> = pods.iter().filter(|pod| pod.is_serving()).collect();
    let [one, other] = serving[..] else { return None };
    let node = one.node_name().filter(|node| other.node_name() == Some(*node))?;
    let leads = |pod: &Pod| pod.name() == observed.report.pod;
    let standby = if leads(one) { other } else { one };
    let is_rolled_out = pods.len() == 2 && is_syncer_rolled_out(observed) && (leads(one) || leads(other));
    Some(Colocation {
        risk: format!("the loss of the node {node} would stop syncing, since it runs both syncers"),
        pods: serving,
        movable: vec![(standby, None)],
        nodes: &config.syncer_nodes,
        is_rolled_out: is_rolled_out && observed.control_plane.is_settled(),
    })
}

/// The syncer sees the DNS pods, and moves one itself.
fn of_dns(observed: &Observed<'_>) -> Option<Problem> {
    observed.report.dns_colocation.as_deref().map(|message| Reason::Colocated.because(message))
}

fn missing_standby(syncers: &[Pod]) -> Option<Problem> {
    let serving = syncers.iter().filter(|pod| pod.is_serving()).count();
    let cause = syncers.iter().find(|pod| !pod.is_serving())?.problem().message;
    (serving < 2).then(|| Reason::Degraded.because(format!("{serving} of 2 syncers serve; {cause}")))
}

/// Evicts one of the replicas if it can start elsewhere, and says what happens next.
fn separate(
    config: &Config<'_>,
    observed: &Observed<'_>,
    colocation: &Colocation<'_>,
    decision: &mut Decision,
) -> Result<Problem, ReadError> {
    let Colocation { risk, pods, movable, nodes: allowed, is_rolled_out } = colocation;
    let problem = |next: &str| Ok(Reason::Colocated.because(format!("{risk}; {next}")));
    // The nodes are observed only once the status says so.
    let Some(reported) =
        config.cluster.condition(HIGHLY_AVAILABLE).filter(|reported| reported.reason == Reason::Colocated)
    else {
        decision.is_busy = true;
        return problem("one moves when another node can take it");
    };
    let nodes = || observed.list_json::<Node>();
    let is_used = |node: &Value| pods.iter().any(|pod| pod.node_name() == Some(node.name()));
    let has_member = |node: &Value| observed.control_plane.pods().any(|pod| pod.node_name() == Some(node.name()));
    if !*is_rolled_out || nodes().any(|node| drain::is_draining(node) && (is_used(node) || has_member(node))) {
        return problem("one moves when the rollout or the drain is over");
    }
    let free: Vec<_> =
        nodes().filter(|node| !is_used(node) && !drain::is_draining(node) && allowed.matches(node.labels())).collect();
    for (pod, pvc) in movable {
        if let Some(target) = target(observed, pod, pvc.as_ref(), &free)? {
            let is_due = pods.iter().all(|pod| may_move(pod, reported.last_transition_time.0, observed.now));
            // The PDB refuses while a drain has evicted another.
            let _ = decision.try_write(observed, is_due.then(|| Write::evict(pod)));
            return problem(&format!("{} is about to move, since {target} can take it", pod.name()));
        }
    }
    problem("no other node is schedulable, has room and can mount the PV of one, if it has a PV")
}

/// A pod that comes back to the same node waits ever longer for its next try.
fn may_move(pod: &Pod, degraded_since: Timestamp, now: Timestamp) -> bool {
    let created = pod.created().unwrap_or_default();
    let wait = Duration::try_from(created.duration_since(degraded_since)).unwrap_or_default();
    created + wait.clamp(SHORTEST_WAIT, LONGEST_WAIT) <= now
}

/// Without a free node that fits, a member of the control plane would stay Pending, and a syncer would come back.
fn target(observed: &Observed<'_>, pod: &Pod, pvc: Option<&Key>, free: &[&Value]) -> Result<Option<String>, ReadError> {
    let pod = json!(pod);
    let repels = |taint: &Value| taint["effect"] != "PreferNoSchedule" && !workload::tolerates(&pod["spec"], taint);
    let mut nodes: Vec<_> = free.iter().filter(|node| !node.items("spec.taints").iter().any(repels)).collect();
    let pvc = pvc.and_then(|key| observed.get::<PersistentVolumeClaim>(key)).filter(|_| !nodes.is_empty());
    if let Some(name) = pvc.as_ref().and_then(volume_name) {
        let pv = observed.read::<PersistentVolume>(&Key::new("", name))?;
        nodes.retain(|node| pv.as_ref().is_some_and(|pv| can_mount(node, pv)));
    }
    for node in nodes.into_iter().take(CANDIDATES) {
        let fields = format!("spec.nodeName={}", node.name());
        let present = observed.history.answer(Query::List {
            resource: POD,
            namespace: String::new(),
            labels: String::new(),
            fields,
        })?;
        if observed.read_json(NODE.at("", node.name()))?.is_some_and(|node| has_room(node, present, &pod)) {
            return Ok(Some(node.name().to_owned()));
        }
    }
    Ok(None)
}

fn has_room(node: &Value, present: &[Value], pod: &Value) -> bool {
    let pods: Vec<_> = present.iter().filter(|pod| !workload::is_finished(pod)).chain([pod]).collect();
    let has = |resource: &str| thousandths(&node["status"]["allocatable"][resource]).unwrap_or(u128::MAX);
    let requested = |resource: &str| {
        let requests = pods.iter().flat_map(|pod| pod.each("spec.containers[].resources.requests"));
        requests.filter_map(|requests| thousandths(&requests[resource])).fold(0, u128::saturating_add)
    };
    ["cpu", "memory"].into_iter().all(|resource| requested(resource) <= has(resource))
        && pods.len() as u128 * 1000 <= has("pods")
}
