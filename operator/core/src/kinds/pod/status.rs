//! A pod's status. The host's kubelet and scheduler own it, except for the conditions that the tenant sets.

use std::time::Duration;

use serde_json::{Value, json};

use super::nomination;
use super::update::{POD_RESIZE_SINCE, for_pod};
use crate::json::{Json, timestamp};
use crate::kinds::devices::pods::is_claimed;
use crate::resource::POD;
use crate::sync::scrub::Scrubber;
use crate::sync::{Context, Side, Verb, copy};
use crate::workload::{is_daemon, is_finished, stopping_since};

pub const DISRUPTION: &str = "DisruptionTarget";
/// The condition of a pod that the syncer has to delete. It is not `DisruptionTarget`, which a Job's failure policy reads.
pub const COPY_DELETED: &str = "sublet.dev/CopyDeleted";
const HOSTS_CONDITIONS: [&str; 8] = [
    "PodScheduled",
    "PodReadyToStartContainers",
    "Initialized",
    "ContainersReady",
    "Ready",
    "PodResizePending",
    "PodResizeInProgress",
    "AllContainersRestarting",
];
const STATUSES: [(&str, &str); 3] = [
    ("initContainerStatuses", "spec.initContainers"),
    ("containerStatuses", "spec.containers"),
    ("ephemeralContainerStatuses", "spec.ephemeralContainers"),
];
/// They name the host's `ResourceClaims`, and the tenant refuses a status with one that its pod lacks.
const RESOURCE_CLAIMS: [&str; 3] =
    ["resourceClaimStatuses", "extendedResourceClaimStatus", "nodeAllocatableResourceClaimStatuses"];
/// Before this minor version, a tenant drops `allocatedResourcesStatus`.
const DEVICE_HEALTH_SINCE: u32 = 36;
const MESSAGES: [&str; 3] = ["state.waiting.message", "state.terminated.message", "lastState.terminated.message"];
/// Before this minor version, a tenant drops `observedGeneration` from a pod's status.
const GENERATIONS_SINCE: u32 = 34;
/// How long a status update that only acknowledges a deletion is delayed, to share a write with the next update. Most
/// pods have stopped within the default grace period.
const DELETION_SEEN_WITHIN: Duration = Duration::from_secs(30);

/// `updated` says that the copy has every edit of the pod's spec.
pub fn carry_up(cx: &mut Context<'_>, pod: &Value, copy: &Value, updated: bool) {
    if is_left_to_daemon_set(pod, copy) {
        return;
    }
    let mut status = translate(cx, pod, copy, updated);
    if copy.is_terminating() {
        note_deletion(cx, pod, &mut status);
    }
    let due = stopping_since(pod).and_then(|began| began.checked_add(DELETION_SEEN_WITHIN).ok());
    match due.filter(|due| cx.now < *due) {
        Some(due) if without_generations(status.clone()) == without_generations(pod["status"].clone()) => {
            cx.wake_at(due);
        }
        _ => cx.set_status(POD, pod, &status),
    }
}

/// A DaemonSet replaces a pod whose phase was set to `Failed` or `Succeeded`, unless that is put back before it looks.
pub fn is_left_to_daemon_set(pod: &Value, copy: &Value) -> bool {
    is_daemon(pod) && is_finished(pod) && !is_finished(copy) && !pod.is_terminating()
}

/// The tenant may refuse the deletion until the pod has finished and its copy is gone. Only this condition then tells
/// it from a pod that ended by itself, which must stay.
pub fn note_deletion(cx: &Context<'_>, pod: &Value, status: &mut Value) {
    if !pod.is_terminating() && !is_finished(pod) && !pod.is_condition_true(COPY_DELETED) {
        set_condition(cx, status, COPY_DELETED, true, "DeletedOnHost", "the pod's copy was deleted on the host");
    }
}

fn without_generations(mut status: Value) -> Value {
    status.unset("observedGeneration");
    status.visit("conditions[]", &mut |condition| drop(condition.unset("observedGeneration")));
    status
}

pub fn translate(cx: &Context<'_>, pod: &Value, copy: &Value, updated: bool) -> Value {
    let mut status = copy["status"].clone();
    let scrubber = Scrubber::new(cx, pod).with_uid(copy);
    let volumes = pod.each("spec.volumes[].name");
    for (list, containers) in STATUSES {
        let spec = |container: &Value| pod.items(containers).iter().find(|spec| spec["name"] == container["name"]);
        status.retain(list, |container| spec(container).is_some());
        status.visit(&format!("{list}[]"), &mut |container| {
            let asked = spec(container).map_or(&Value::Null, |spec| &spec["resources"]);
            hide_defaults(container, asked);
            let is_asked =
                |resource: &Value| !asked["requests"][resource.text("name")].is_null() || is_claimed(asked, resource);
            container.retain("allocatedResourcesStatus", |resource| {
                cx.settings.minor >= DEVICE_HEALTH_SINCE && is_asked(resource)
            });
            container.retain("volumeMounts", |mount| volumes.contains(&&mount["name"]));
            for path in MESSAGES {
                container.visit(path, &mut |message| scrubber.all(message));
            }
        });
    }
    hide_defaults(
        &mut status,
        if cx.settings.minor >= POD_RESIZE_SINCE { pod.at("spec.resources") } else { &Value::Null },
    );
    for field in RESOURCE_CLAIMS.into_iter().chain(pod.has("spec.nodeName").then_some("nominatedNodeName")) {
        status.unset(field);
    }
    // The tenant's controller has written which claims it made from templates.
    crate::json::merge(&mut status, &pod["status"].pick(&["resourceClaimStatuses"]));
    if let Some(node) = nomination::node(cx, pod) {
        status.set("nominatedNodeName", node);
    }
    status.retain("volumeHealth", |health| volumes.contains(&&health["name"]));
    status.visit("volumeHealth", &mut |health| scrubber.all(health));
    status.retain("conditions", |condition| is_hosts(condition) || condition["type"] == DISRUPTION);
    for path in ["message", "conditions[].message"] {
        status.visit(path, &mut |message| scrubber.all(message));
    }
    status.visit("conditions[].message", &mut |message| *message = without_helper(message.text("")).into());
    super::mesh::explain(pod, copy, &mut status);
    // A LimitRange on the host may have changed the copy's QoS class.
    status.set("qosClass", pod.at("status.qosClass").clone());

    if cx.settings.minor < GENERATIONS_SINCE {
        status = without_generations(status);
    } else {
        // A deletion increments the generation, on one side before the other.
        let ahead = |one: &Value, other: &Value| i64::from(one.is_terminating() && !other.is_terminating());
        let shared =
            |one: &Value, other| one.int("metadata.generation").map(|own| own.saturating_sub(ahead(one, other)));
        let tenants = if updated { shared(pod, copy) } else { pod.int("status.observedGeneration") };
        let [pod, copy] = [tenants, shared(copy, pod)].map(|number| json!({"metadata": {"generation": number}}));
        copy::restate_generations(&mut status, &pod, &copy);
    }
    keep_tenants_conditions(pod, &mut status);
    status
}

/// Leaves out the requests and limits that a LimitRange on the host has filled in.
fn hide_defaults(container: &mut Value, asked: &Value) {
    for (path, kind) in
        [("resources.requests", "requests"), ("resources.limits", "limits"), ("allocatedResources", "requests")]
    {
        let own = container.entries(path).filter(|(name, _)| !asked[kind][name].is_null());
        let own: Value = own.map(|(name, amount)| (name, amount.clone())).collect();
        if container.unset(path).is_some() && own != json!({}) {
            container.set(path, own);
        }
    }
}

fn is_hosts(condition: &Value) -> bool {
    HOSTS_CONDITIONS.contains(&condition.text("type"))
}

fn without_helper(message: &str) -> String {
    message.replace(&format!("[{} ", super::HELPER), "[").replace(&format!("[{}]", super::HELPER), "[]")
}

fn keep_tenants_conditions(pod: &Value, status: &mut Value) {
    let mut hosts = status.unset("conditions").unwrap_or_default().items("").to_vec();
    let mut conditions = Vec::new();
    for own in pod.items("status.conditions") {
        let place = hosts.iter().position(|condition| condition["type"] == own["type"]);
        let hosts_own = place.map(|place| &hosts[place]);
        let stays = match own.text("type") {
            // An eviction on the host is made in the tenant first.
            DISRUPTION => hosts_own.is_none_or(|hosts| {
                hosts.pick(&["status", "reason"]) == own.pick(&["status", "reason"])
                    || hosts.time("lastTransitionTime") <= own.time("lastTransitionTime")
            }),
            // The binding has written it.
            "PodScheduled" => own["status"] == "True" && hosts_own.is_none_or(|hosts| hosts["status"] == "True"),
            _ => !is_hosts(own),
        };
        match place {
            Some(place) if stays => hosts[place] = own.clone(),
            None if stays => conditions.push(own.clone()),
            _ => {}
        }
    }
    conditions.extend(hosts);
    let held = pod.items("status.conditions");
    let place = |condition: &Value| held.iter().position(|own| own["type"] == condition["type"]);
    // In the host's order, every condition that the tenant appends would cost a write.
    if conditions.len() == held.len() && conditions.iter().all(|condition| place(condition).is_some()) {
        conditions.sort_by_key(place);
    }
    if !conditions.is_empty() {
        status.set("conditions", conditions);
    }
}

/// The host's kubelet works out readiness, so it must see the conditions of the pod's readiness gates.
pub fn carry_gates_down(cx: &mut Context<'_>, pod: &Value, copy: &Value) {
    let gates = pod.each("spec.readinessGates[].conditionType").into_iter().map(|gate| gate.text(""));
    let open = gates
        .filter(|gate| !HOSTS_CONDITIONS.contains(gate) && pod.is_condition_true(gate) != copy.is_condition_true(gate));
    let conditions: Vec<_> = open
        .map(|gate| json!({"type": gate, "status": if pod.is_condition_true(gate) { "True" } else { "False" }}))
        .collect();
    if !conditions.is_empty() {
        let patch = for_pod(copy, json!({"status": {"conditions": conditions}}));
        cx.write(Side::Host, POD.of(copy).part("status"), Verb::MergeLists(patch));
    }
}

/// Says in the status of a pod without a copy why it has none.
pub fn unscheduled(cx: &mut Context<'_>, pod: &Value, reason: &str, message: &str) {
    let has_copy = cx.get(Side::Host, &cx.copy_address(POD, &crate::resource::Key::of(pod))).is_some();
    let said = pod.condition("PodScheduled").is_some_and(|said| said["reason"] == reason && said["message"] == message);
    if has_copy || pod.has("status.startTime") {
        return;
    }
    let mut status = pod["status"].clone();
    if !said {
        set_condition(cx, &mut status, "PodScheduled", false, reason, message);
    }
    // A scheduler in the tenant may have nominated a node too.
    if nomination::of(cx, pod).is_some() {
        status.unset("nominatedNodeName");
    }
    if let Some(node) = nomination::node(cx, pod) {
        status.set("nominatedNodeName", node);
    }
    cx.set_status(POD, pod, &status);
}

pub fn set_condition(cx: &Context<'_>, status: &mut Value, kind: &str, holds: bool, reason: &str, message: &str) {
    status.retain("conditions", |condition| condition["type"] != kind);
    status.push(
        "conditions",
        json!({
            "type": kind,
            "status": if holds { "True" } else { "False" },
            "reason": reason,
            "message": message,
            "lastTransitionTime": timestamp(cx.now),
        }),
    );
}
