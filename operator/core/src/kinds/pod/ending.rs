//! Pod termination, on whichever side it begins. In the tenant, the syncer acts as the kubelet.

use serde_json::{Value, json};

use super::status;
use crate::json::Json;
use crate::resource::{Key, POD};
use crate::sync::{Context, Side, copy};
use crate::workload::is_finished;

const GRACE: &str = "metadata.deletionGracePeriodSeconds";
/// The reasons of a `DisruptionTarget` that go with the pod's deletion. A kubelet's eviction leaves the pod in place.
const DELETIONS: [&str; 4] =
    ["DeletionByPodGC", "DeletionByTaintManager", "EvictionByEvictionAPI", "PreemptionByScheduler"];

/// A grace period of zero would remove the copy from the API while its containers still run.
pub fn carry_down(cx: &mut Context<'_>, pod: &Value, copy: &Value) {
    let Some(grace) = pod.int(GRACE).map(|grace| grace.max(1)) else { return };
    if copy.int(GRACE).is_none_or(|held| held > grace) {
        cx.delete(Side::Host, POD, copy, Some(grace));
    }
}

/// The host's garbage collection of finished pods must not delete them in the tenant.
pub fn carry_up(cx: &mut Context<'_>, pod: &Value, copy: &Value) {
    if copy.is_terminating() && !pod.is_terminating() && (!is_finished(pod) || awaits_deletion(pod)) {
        cx.delete(Side::Tenant, POD, pod, copy.int(GRACE).map(|grace| grace.max(1)));
    }
}

/// Ends a bound pod whose copy has gone, with `last` as the copy's final state if that is known.
pub fn finish(cx: &mut Context<'_>, pod: &Value, last: Option<&Value>) {
    let finished = is_finished(pod);
    // A deletion is two writes, and a request that is cut off between them leaves a terminating pod with no finalizer.
    let held = pod.int(GRACE) == Some(0) && !pod.items("metadata.finalizers").is_empty();
    // The status is written first, so that the pod is replaced even while a webhook that it served refuses deletions.
    if finished && (held || !(pod.is_terminating() || awaits_deletion(pod))) {
        return;
    }
    if last.is_none() && cx.view().live(Side::Host, &cx.copy_address(POD, &Key::of(pod))).is_some() {
        return;
    }
    let newer = last.filter(|last| !finished || is_finished(last));
    let mut status = newer.map_or_else(|| pod["status"].clone(), |last| status::translate(cx, pod, last, true));
    stop_containers(&mut status);
    let ran_out = last.is_some_and(is_finished);
    if !finished && !ran_out {
        status.set("phase", "Failed");
        for kind in ["ContainersReady", "Ready"] {
            status::set_condition(cx, &mut status, kind, false, "PodFailed", "");
        }
        if !pod.is_terminating() && !last.is_some_and(|last| last.is_condition_true(status::DISRUPTION)) {
            let message = "the pod is gone from its node";
            status::set_condition(cx, &mut status, status::DISRUPTION, true, "DeletionByPodGC", message);
        }
    }
    let collected = ran_out
        && !pod.is_terminating()
        && !pod.is_condition_true(status::COPY_DELETED)
        && last.is_some_and(|last| {
            !last.is_condition_true(status::DISRUPTION) && last.text("status.phase") == "Succeeded"
        });
    if !collected {
        status::note_deletion(cx, pod, &mut status);
    }
    cx.in_order(|cx| {
        cx.set_status(POD, pod, &status);
        if !collected {
            cx.delete(Side::Tenant, POD, pod, Some(0));
        }
    });
}

fn awaits_deletion(pod: &Value) -> bool {
    pod.is_condition_true(status::COPY_DELETED)
        || pod
            .condition(status::DISRUPTION)
            .is_some_and(|disruption| disruption["status"] == "True" && DELETIONS.contains(&disruption.text("reason")))
}

/// Reports what was last seen running as a kubelet reports a container that it cannot find.
fn stop_containers(status: &mut Value) {
    for list in ["initContainerStatuses[]", "containerStatuses[]", "ephemeralContainerStatuses[]"] {
        status.visit(list, &mut |container| {
            if container.has("state.running") {
                let mut ended = container.at("state.running").pick(&["startedAt"]);
                ended.set("exitCode", 137);
                ended.set("reason", "ContainerStatusUnknown");
                container.set("state", json!({"terminated": ended}));
                container.set("ready", false);
                container.set("started", false);
            }
        });
    }
}

/// Deletes a copy whose pod was deleted by force, or while it was unbound.
pub fn collect(cx: &mut Context<'_>, key: &Key, successor: Option<&Value>, orphan: &Value) {
    // A forced deletion frees the name at once, even if the node never answers.
    let grace = i64::from(successor.is_none());
    if orphan.int(GRACE).is_none_or(|held| held > grace) && copy::is_confirmed(cx, POD, key, successor) {
        cx.delete(Side::Host, POD, orphan, Some(grace));
    }
}
