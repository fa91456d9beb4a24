//! A pod whose `nodeName` has no room for it fails, as if the kubelet had rejected it.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::placement::{has_hosts_scheduler, selects};
use super::room;
use crate::json::Json;
use crate::resource::{NODE, POD};
use crate::sync::{Context, Side, Topic};
use crate::workload::{is_finished, node_name};

const REJECTED: &str = "Pod was rejected: ";
/// Once there is room, the host's scheduler tries a pod again within its longest back-off, which is ten seconds.
const RETRIED_WITHIN_SECONDS: i64 = 15;

pub fn is_rejected(pod: &Value) -> bool {
    is_finished(pod) && !pod.has("status.startTime") && pod.text("status.message").starts_with(REJECTED)
}

pub fn reject(cx: &mut Context<'_>, pod: &Value, reason: &str, why: &str) {
    let mut status = pod["status"].pick(&["qosClass", "resourceClaimStatuses"]);
    status.set("phase", "Failed");
    status.set("reason", reason);
    status.set("message", format!("{REJECTED}{why}"));
    cx.warn(POD, pod, reason, why);
    cx.set_status(POD, pod, &status);
}

/// The kubelet's reason, if it would reject a pod whose copy is unbound. It minds no cordon and no `NoSchedule` taint.
/// A pod that a scheduler in the tenant bound waits, since that scheduler could not see the neighbours' pods.
pub fn reason(cx: &mut Context<'_>, pod: &Value, copy: &Value) -> Option<String> {
    let (node, verdict) = (node_name(pod), room::verdict(copy));
    if node.is_empty() || verdict.is_empty() || !has_hosts_scheduler(cx, pod) {
        return None;
    }
    let address = NODE.at("", node);
    let mismatches = |mirror: Value| !selects(&pod["spec"], node, mirror.labels());
    if cx.get(Side::Tenant, &address).is_some_and(mismatches) {
        let fails = is_due(cx, pod, true) && cx.view().live(Side::Tenant, &address).is_some_and(mismatches);
        return fails.then(|| "NodeAffinity".to_owned());
    }
    let (reason, is_certain) = if room::lacks_ports(verdict) {
        (room::NODE_PORTS.to_owned(), false)
    } else {
        let name = *room::lacking(verdict).first()?;
        let allocatable = room::amounts(cx.get(Side::Host, &address)?.at("status.allocatable"));
        (format!("OutOf{name}"), room::requests(pod).get(name) > allocatable.get(name))
    };
    is_due(cx, pod, is_certain).then_some(reason)
}

/// The room may be that of a copy whose pod has gone, and the host's message outlasts that copy for a moment.
/// A controller's pod always waits: a ReplicaSet replaces it at once, and would flood both API servers.
pub fn is_due(cx: &mut Context<'_>, pod: &Value, is_certain: bool) -> bool {
    if is_certain && pod.controller().is_none() {
        return true;
    }
    if !is_certain && cx.view().is_stated(&Topic::Leaving(node_name(pod).to_owned())) {
        return false;
    }
    let (topic, now) = (Topic::RejectedAt(pod.uid().to_owned()), cx.now.as_second());
    let due = cx.view().facts(&topic).first().and_then(Value::as_i64).unwrap_or(now + RETRIED_WITHIN_SECONDS);
    cx.state(topic, json!(due));
    if due > now {
        cx.wake_at(Timestamp::from_second(due).unwrap_or(Timestamp::MAX));
    }
    due <= now
}
