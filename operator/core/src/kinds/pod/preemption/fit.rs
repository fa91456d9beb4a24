//! Whether a pod fits on a node.

use serde_json::Value;

use crate::json::Json;
use crate::kinds::pod::nomination::Waiting;
use crate::kinds::pod::placement::{repels, selects, term_matches};
use crate::kinds::pod::room::{self, Amounts};
use crate::resource::{PV, PVC};
use crate::sync::{Context, Side};
use crate::workload::node_name;

/// A pod that takes room on a node, or has been promised it.
pub struct Resident<'a> {
    pub pod: &'a Value,
    pub requests: Amounts,
    pub bound: bool,
    pub leaving: bool,
}

pub fn used(name: &str, residents: &[&Resident<'_>]) -> u128 {
    residents
        .iter()
        .filter_map(|found| found.requests.get(name))
        .fold(0_u128, |sum, amount| sum.saturating_add(*amount))
}

/// The kubelet's reason why a pod does not fit beside these.
pub fn refusal(pod: &Value, limits: &Amounts, residents: &[&Resident<'_>]) -> Option<String> {
    if residents.iter().any(|found| room::share_a_port(pod, found.pod)) {
        return Some(room::NODE_PORTS.to_owned());
    }
    let exceeds = |(name, amount): &(String, u128)| {
        limits.get(name).is_some_and(|limit| used(name, residents).saturating_add(*amount) > *limit)
    };
    room::requests(pod).into_iter().find(exceeds).map(|(name, _)| format!("OutOf{name}"))
}

pub fn limits(node: &Value, wait: &Waiting) -> Amounts {
    let mut limits = room::amounts(node.at("status.allocatable"));
    for name in &wait.own_resources {
        limits.entry(name.clone()).or_default();
    }
    limits
}

/// Whether the pod could run on the node if that were empty.
pub fn is_eligible(cx: &Context<'_>, pod: &Value, node: &Value) -> bool {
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
pub fn depends_on_other_pods(pod: &Value) -> bool {
    pod.has("spec.affinity.podAffinity.requiredDuringSchedulingIgnoredDuringExecution")
        || pod.has("spec.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution")
        || pod.items("spec.topologySpreadConstraints").iter().any(|rule| rule["whenUnsatisfiable"] == "DoNotSchedule")
}
