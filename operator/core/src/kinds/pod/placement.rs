//! Which side schedules a pod, and on which host nodes it may run.

use serde::Deserialize;
use serde_json::{Value, json};

use super::node_name;
use crate::json::{Json, without_nulls};
use crate::kinds::node::{self, Altered};
use crate::names::{self, label_value};
use crate::overlay::Overlay;
use crate::reason::Reason;
use crate::report::Problem;
use crate::resource::NODE;
use crate::selector::{Operator, Selector};
use crate::sync::{Context, Side, Topic};
use crate::workload::REQUIRED_NODES;
use crate::workload::tolerates;

const DEFAULT_SCHEDULER: &str = "default-scheduler";
const PREFERRED: &str = "affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution";

pub enum Decision {
    /// With the copy's `nodeSelector` and node affinity.
    Host(Value),
    /// The pod is gated, awaits a scheduler in the tenant, or is on a node of the tenant's own.
    Tenant,
}

/// `copied` says that the host has been chosen once already.
pub fn decide(cx: &Context<'_>, pod: &Value, copied: bool) -> Result<Decision, Problem> {
    let bound_to = node_name(pod);
    if !bound_to.is_empty() {
        if node::is_own(cx, bound_to) {
            return Ok(Decision::Tenant);
        } else if !cx.get(Side::Host, &NODE.at("", bound_to)).is_some_and(|host| node::is_selected(cx, &host)) {
            return Err(
                Reason::NodeNotAvailable.because(format!("node {bound_to:?} is not one of this cluster's nodes"))
            );
        }
    } else if pod.has("spec.schedulingGates") || !has_hosts_scheduler(cx, pod) {
        return Ok(Decision::Tenant);
    } else if named_scheduler(cx, pod).is_none() && cx.view().facts(&Topic::OwnNodes).iter().any(|own| fits(pod, own)) {
        let hosts = cx.view().list(Side::Host, NODE, "");
        let untainted = |host: &Value| super::imposed::untainted(&cx.settings.bounds, host);
        let fits_host = hosts.iter().any(|host| node::is_selected(cx, host) && fits(pod, &untainted(host)));
        // The tenant's scheduler cannot be told to skip a pod, so it tries first.
        let turned_down = pod.condition("PodScheduled").is_some_and(|scheduled| scheduled["reason"] == "Unschedulable");
        match (cx.settings.nodes.own_nodes, fits_host) {
            (false, false) => {
                let message = "the pod fits only a node that this cluster registered itself; to have pods placed on \
                               those, set spec.nodes.ownNodes in the VirtualCluster";
                return Err(Reason::OwnNodesDisabled.because(message));
            }
            (true, _) if !(fits_host && (copied || turned_down)) => return Ok(Decision::Tenant),
            _ => {}
        }
    }
    let altered = cx.view().facts(&Topic::Overlays);
    let altered: Vec<_> = altered.iter().filter_map(|fact| Altered::deserialize(fact).ok()).collect();
    Ok(Decision::Host(narrow(&pod["spec"], &cx.settings.nodes.selector, &altered)))
}

/// The pod's scheduler, if it is one of the host's that the class allows by name.
pub(super) fn named_scheduler<'a>(cx: &Context<'_>, pod: &'a Value) -> Option<&'a str> {
    let name = pod.text("spec.schedulerName");
    (name != DEFAULT_SCHEDULER && cx.settings.schedulers.iter().any(|allowed| allowed == name)).then_some(name)
}

pub(super) fn has_hosts_scheduler(cx: &Context<'_>, pod: &Value) -> bool {
    pod.text("spec.schedulerName") == DEFAULT_SCHEDULER || named_scheduler(cx, pod).is_some()
}

/// Whether the pod could run on a node that was in good health.
fn fits(pod: &Value, node: &Value) -> bool {
    let taints = Overlay::of(node).settable().taints;
    selects(&pod["spec"], node.name(), node.labels()) && !taints.iter().any(|taint| repels(taint, &pod["spec"]))
}

pub fn term_matches(term: &Value, name: &str, labels: &Value) -> bool {
    let (by_label, by_name) = (Selector::all_of(&term["matchExpressions"]), Selector::all_of(&term["matchFields"]));
    !is_empty_term(term) && by_label.matches(labels) && by_name.matches(&json!({"metadata.name": name}))
}

/// Such a term matches no node.
pub(super) fn is_empty_term(term: &Value) -> bool {
    term.items("matchExpressions").is_empty() && term.items("matchFields").is_empty()
}

pub(super) fn selects(spec: &Value, name: &str, labels: &Value) -> bool {
    Selector::equal_to(&spec["nodeSelector"]).matches(labels)
        && (!spec.has(REQUIRED_NODES) || spec.items(REQUIRED_NODES).iter().any(|term| term_matches(term, name, labels)))
}

pub(super) fn repels(taint: &Value, spec: &Value) -> bool {
    taint["effect"] != "PreferNoSchedule" && !tolerates(spec, taint)
}

/// The placement by which the host picks what the tenant's view of the nodes allows, within `selection`.
/// It names nodes by a label of Sublet's, because Karpenter provisions for no pod that names them otherwise.
pub(super) fn narrow(spec: &Value, selection: &Selector, altered: &[Altered]) -> Value {
    let pinned = spec["nodeName"].as_str();
    let among = |operator, test: &dyn Fn(&Altered) -> bool| {
        let mut nodes: Vec<_> = altered.iter().filter(|node| test(node)).map(|node| label_value(&node.name)).collect();
        nodes.sort();
        let nodes: Vec<_> = nodes.iter().map(String::as_str).collect();
        (!nodes.is_empty()).then(|| Selector::default().with(names::NODE, operator, &nodes))
    };
    let on_host = |node: &Altered| selects(spec, &node.name, &node.host_labels);
    let in_tenant = |node: &Altered| {
        let kept_off = pinned.is_none() && node.taints.iter().any(|taint| repels(taint, spec));
        !node.shadowed && !kept_off && selects(spec, &node.name, &node.labels)
    };
    let is_excluded = |node: &Altered| on_host(node) && !in_tenant(node);
    // The operator labels a node only a moment after the tenant has changed it. Until then the label is missing, or has
    // the random value that Karpenter gives a node which it adds for a pod with this affinity.
    let is_labelled = |node: &Altered| node.host_labels[names::NODE] == label_value(&node.name);
    let excluded = among(Operator::NotIn, &is_excluded);
    let included = among(Operator::In, &|node| in_tenant(node) && !on_host(node));

    let mut placement = spec.pick(&["nodeSelector", "affinity.nodeAffinity"]);
    let mut added = selection.clone().and(excluded.unwrap_or_default());
    if included.is_some() {
        added = added.and(Selector::equal_to(&placement.unset("nodeSelector").unwrap_or_default()));
    }
    let mut terms: Vec<_> = spec.items(REQUIRED_NODES).iter().filter(|term| !is_empty_term(term)).cloned().collect();
    if !spec.has(REQUIRED_NODES) {
        terms.push(json!({}));
    }
    for term in &mut terms {
        added.0.iter().for_each(|requirement| term.push("matchExpressions", json!(requirement)));
        for node in altered.iter().filter(|node| is_excluded(node) && !is_labelled(node)) {
            term.push("matchFields", json!({"key": "metadata.name", "operator": "NotIn", "values": [node.name]}));
        }
    }
    terms.extend(included.map(|included| selection.clone().and(included).structured()));
    if let Some(node) = pinned {
        let name = json!({"key": "metadata.name", "operator": "In", "values": [node]});
        for term in &mut terms {
            term.push("matchFields", name.clone());
        }
    }
    if !terms.iter().all(is_empty_term) {
        placement.set(REQUIRED_NODES, terms);
    }

    let shuns = |taint: &Value| taint["effect"] == "PreferNoSchedule" && !tolerates(spec, taint);
    let mut wishes = vec![(json!(100), among(Operator::NotIn, &|node| node.taints.iter().any(shuns)))];
    for wish in spec.items(PREFERRED) {
        let liked = |node: &Altered, labels: &Value| term_matches(&wish["preference"], &node.name, labels);
        let only_in_tenant = among(Operator::In, &|node| liked(node, &node.labels) && !liked(node, &node.host_labels));
        wishes.push((wish["weight"].clone(), only_in_tenant));
    }
    for (weight, nodes) in wishes.into_iter().filter_map(|(weight, nodes)| Some((weight, nodes?))) {
        placement.push(PREFERRED, json!({"weight": weight, "preference": nodes.structured()}));
    }
    without_nulls(placement)
}
