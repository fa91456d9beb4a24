//! Moves a replica of the control plane off a node that it shares with another, as after a drain of a small host.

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
use sublet_core::{drain, workload};
use sublet_crds::Conditions;

use super::retention::volume_name;
use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::observe::Observed;
use crate::pods::{PodExt, can_mount};
use crate::resolve::Config;
use crate::write::{Query, Write};

const SHORTEST_WAIT: Duration = Duration::from_secs(20);
const LONGEST_WAIT: Duration = Duration::from_mins(10);
/// How many free nodes are checked for room. Each takes two requests.
const CANDIDATES: usize = 8;

/// Says which replicas share a node, if any do. All must serve.
pub fn decide(
    config: &Config<'_>,
    observed: &Observed<'_>,
    decision: &mut Decision,
) -> Result<Option<Problem>, ReadError> {
    let plane = &observed.control_plane;
    let on = |node: &str| plane.pods().filter(|pod| pod.node_name() == Some(node)).count();
    let together: Vec<_> = plane.pods().enumerate().filter(|(_, pod)| pod.node_name().map(on) > Some(1)).collect();
    let Some(node) = together.first().and_then(|(_, pod)| pod.node_name()) else { return Ok(None) };
    let names: Vec<_> = together.iter().map(|(_, pod)| pod.name()).collect();
    let problem = |next: &str| {
        let message =
            format!("the loss of the node {node} would stop the API, since it runs {}; {next}", names.join(" and "));
        Ok(Some(Reason::Colocated.because(message)))
    };
    // The nodes are observed only once the status says so.
    let Some(reported) =
        config.cluster.condition(HIGHLY_AVAILABLE).filter(|reported| reported.reason == Reason::Colocated)
    else {
        decision.is_busy = true;
        return problem("one moves when another node can take it");
    };
    let nodes = || observed.list_json::<Node>();
    if !plane.is_settled() || nodes().any(|node| drain::is_draining(node) && on(node.name()) > 0) {
        return problem("one moves when the rollout or the drain is over");
    }
    let free: Vec<_> = nodes().filter(|node| on(node.name()) == 0 && !drain::is_draining(node)).collect();
    for (ordinal, pod) in together.iter().rev() {
        if let Some(target) = target(config, observed, *ordinal, pod, &free)? {
            let is_due = plane.pods().all(|pod| may_move(pod, reported.last_transition_time.0, observed.now));
            // The PDB refuses while a drain has evicted another.
            let _ = decision.try_write(observed, is_due.then(|| Write::evict(pod)));
            return problem(&format!("{} is about to move, since {target} can take it", pod.name()));
        }
    }
    problem("no other node is schedulable, has room and can mount the PV of one")
}

/// A pod that comes back to the same node waits ever longer for its next try.
fn may_move(pod: &Pod, degraded_since: Timestamp, now: Timestamp) -> bool {
    let created = pod.created().unwrap_or_default();
    let wait = Duration::try_from(created.duration_since(degraded_since)).unwrap_or_default();
    created + wait.clamp(SHORTEST_WAIT, LONGEST_WAIT) <= now
}

/// The pod's topology spread constraint will allow only a free node, so without one that fits it would stay Pending.
fn target(
    config: &Config<'_>,
    observed: &Observed<'_>,
    ordinal: usize,
    pod: &Pod,
    free: &[&Value],
) -> Result<Option<String>, ReadError> {
    let pod = json!(pod);
    let repels = |taint: &Value| taint["effect"] != "PreferNoSchedule" && !workload::tolerates(&pod["spec"], taint);
    let is_allowed = |node: &&&Value| {
        config.control_plane_nodes.matches(node.labels()) && !node.items("spec.taints").iter().any(repels)
    };
    let mut nodes: Vec<_> = free.iter().filter(is_allowed).collect();
    let pvc = observed.get::<PersistentVolumeClaim>(&config.names.pvc(ordinal)).filter(|_| !nodes.is_empty());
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
