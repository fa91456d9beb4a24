//! Helpers that read any pod, on either side.

use std::cmp::Ordering;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::bounds::Bounds;
#[expect(deprecated)]
pub use crate::deprecated::workload::{container, container_security, field_variable, pod_security, startup_probe};
use crate::json::Json;
use crate::names::is_under;
use crate::reason::Reason;
use crate::report::Problem;
use crate::resource::DAEMON_SET;

/// The path, in a pod's spec, of the node selector terms of which one must match.
pub const REQUIRED_NODES: &str =
    "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms";

pub fn node_name(pod: &Value) -> &str {
    pod.text("spec.nodeName")
}

pub fn is_finished(pod: &Value) -> bool {
    matches!(pod.text("status.phase"), "Succeeded" | "Failed")
}

pub fn is_daemon(pod: &Value) -> bool {
    pod.controller().is_some_and(|owner| owner["kind"] == DAEMON_SET.kind)
}

/// Whether a resource's name is that of an extended resource.
pub fn is_extended(name: &str) -> bool {
    name.contains('/') && !is_under(name, "kubernetes.io")
}

/// As a PodDisruptionBudget counts it.
pub fn is_healthy(pod: &Value) -> bool {
    pod.is_condition_true("Ready") && !pod.is_terminating()
}

/// When a pod's deletion began. A grace period has no upper bound, so the subtraction may overflow.
pub fn stopping_since(pod: &Value) -> Option<Timestamp> {
    let grace = SignedDuration::from_secs(pod.int("metadata.deletionGracePeriodSeconds").unwrap_or_default());
    Some(pod.time("metadata.deletionTimestamp")?.checked_sub(grace).unwrap_or(Timestamp::MIN))
}

/// Why a pod is not Ready.
pub fn pod_problem(pod: &Value) -> Problem {
    if let Some(scheduled) = pod.condition("PodScheduled").filter(|scheduled| scheduled["status"] == "False") {
        let reason = if scheduled["reason"] == "HostRefused" { Reason::PodRefused } else { Reason::Unschedulable };
        return reason.because(format!("pod {}: {}", pod.name(), scheduled.text("message")));
    }
    for container in pod.items("status.containerStatuses") {
        let (name, waiting) = (container.text("name"), container.at("state.waiting"));
        let ended = Some(container.at("state.terminated")).filter(|ended| !ended.is_null());
        match (waiting.text("reason"), ended.unwrap_or(container.at("lastState.terminated"))) {
            ("ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull", _) => {
                let message =
                    format!("cannot pull {} for {name}: {}", container.text("image"), waiting.text("message"));
                return Reason::ImagePullFailed.because(message);
            }
            ("CreateContainerConfigError" | "CreateContainerError" | "RunContainerError", _) => {
                return Reason::Crashing.because(format!("{name} cannot start: {}", waiting.text("message")));
            }
            (_, ended) if !ended.is_null() && !container.is("ready") && !pod.is_terminating() => {
                let last_line = ended.text("message").trim().lines().last().unwrap_or_default();
                let (reason, code) = (ended.text("reason"), &ended["exitCode"]);
                return Reason::Crashing.because(format!("{name} ended with {reason}, code {code}: {last_line:.400}"));
            }
            _ => {}
        }
    }
    let place = Some(node_name(pod)).filter(|node| !node.is_empty()).map(|node| format!(" on the node {node}"));
    let state = if pod.is_terminating() { "has not stopped" } else { "is not Ready" };
    Reason::Starting.because(format!("pod {}{} {state} yet", pod.name(), place.unwrap_or_default()))
}

/// Whether a pod's spec tolerates a taint.
pub fn tolerates(spec: &Value, taint: &Value) -> bool {
    spec.items("tolerations").iter().any(|toleration| {
        let covers = |field: &str| toleration.text(field).is_empty() || toleration[field] == taint[field];
        let number = |of: &Value| of.text("value").parse::<i64>().ok();
        let order = number(taint).zip(number(toleration)).map(|(taints, tolerations)| taints.cmp(&tolerations));
        let takes_value = match toleration.text("operator") {
            "Exists" => true,
            "Lt" => order == Some(Ordering::Less),
            "Gt" => order == Some(Ordering::Greater),
            _ => toleration.text("value") == taint.text("value"),
        };
        covers("key") && covers("effect") && takes_value
    })
}

/// Whether every pod tolerates a host taint. The tenant must not see such a taint, or its DaemonSets would skip the
/// node and its taint manager would evict from it.
pub fn is_tolerated(bounds: &Bounds, taint: &Value) -> bool {
    tolerates(&json!({"tolerations": bounds.tolerations}), taint)
}
