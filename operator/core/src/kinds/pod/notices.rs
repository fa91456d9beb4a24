//! Tells a pod's author where its copy runs otherwise than the pod would on a plain cluster.

use serde_json::{Value, json};

use super::affinity;
use super::nomination::is_dns;
use super::status::is_left_to_daemon_set;
use super::translate::priority_class;
use crate::json::Json;
use crate::resource::{ADMISSION_POLICY, ADMISSION_POLICY_BINDING, POD};
use crate::sync::fields::{NOT_HONORED, validation};
use crate::sync::{Context, annotations, mirror};
use crate::workload::is_finished;

const POLICY: &str = "sublet-warnings";
const PRIORITY: &str = "on the host, a pod gets the highest of the VirtualClusterClass's priorityClasses that is not \
                        above its own priority, or none";
const FIXED_NAMESPACES: &str = "an affinity term with both namespaces and a namespaceSelector covers only the \
                                namespaces that match now. To follow later changes, use only a namespaceSelector";

/// What is settled when the copy is created.
pub fn of_new(cx: &mut Context<'_>, pod: &Value, copy: &Value) {
    super::runtime::warn_of_missing_handler(cx, pod);
    super::mesh::warn_of_dropped(cx, pod, copy);
    let mut notices = Vec::new();
    let (asked, granted) =
        (pod.int("spec.priority").unwrap_or(0), priority_class(cx, pod).map_or(0, |class| class.value));
    if asked != 0 && asked != granted && !is_dns(pod) {
        notices.push(format!("the priority {asked} is in force only among this cluster's own pods: {PRIORITY}"));
    }
    if pod.name().contains('.')
        && !pod.has("spec.hostname")
        && !pod.has("spec.hostnameOverride")
        && copy.has("spec.hostname")
    {
        notices.push(format!("the hostname is {}, since a copy's can have no dots", copy.text("spec.hostname")));
    }
    for path in ["spec.dnsConfig.nameservers", "spec.dnsConfig.searches"] {
        if let Some(lost) = pod.texts(path).find(|own| !copy.texts(path).any(|kept| kept == *own)) {
            notices.push(format!("{lost} is left out of {path}, which is full"));
        }
    }
    if affinity::fixes_namespaces(pod) {
        notices.push(FIXED_NAMESPACES.to_owned());
    }
    for notice in notices {
        cx.warn(POD, pod, NOT_HONORED, &notice);
    }
}

/// What can be written at any time.
pub fn of_copied(cx: &mut Context<'_>, pod: &Value, copy: &Value) {
    annotations::warn_of_dropped(cx, POD, pod);
    if is_finished(pod) && !is_finished(copy) && !pod.is_terminating() && !is_left_to_daemon_set(pod, copy) {
        cx.warn(POD, pod, NOT_HONORED, "status.phase is put back, since the pod has not ended. Delete it to stop it");
    }
}

/// Has the tenant's API server warn a client of the priority and the annotations, the latter on Services too.
pub fn keep_policy(cx: &mut Context<'_>) {
    let (variable, dropped) = annotations::warning(cx.settings, annotations::lists::READ_BY_NODES);
    let offered: Value = cx.settings.priority_classes.iter().map(|class| class.value).chain([0]).collect();
    let priority = validation(
        format!("oldObject != null || object.?spec.?priority.orValue(0) in {offered}"),
        format!("this priority will be in force only among this cluster's own pods: {PRIORITY}"),
    );
    let rule = json!({
        "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["pods", "services"],
    });
    let policy = json!({
        "failurePolicy": "Ignore",
        "matchConstraints": {"resourceRules": [rule]},
        "variables": [variable],
        "validations": [dropped, priority],
    });
    mirror::fix(cx, ADMISSION_POLICY.at("", POLICY), json!({"spec": policy}));
    let binding = json!({"policyName": POLICY, "validationActions": ["Warn"]});
    mirror::fix(cx, ADMISSION_POLICY_BINDING.at("", POLICY), json!({"spec": binding}));
}
