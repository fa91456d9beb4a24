//! What a source's object is in the new tenant.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sublet_core::json::{Json, without_nulls};

use super::inventory::Item;

const METADATA: [&str; 6] = ["name", "namespace", "generateName", "labels", "annotations", "finalizers"];
const JOB_UID_LABELS: [&str; 2] = ["controller-uid", "batch.kubernetes.io/controller-uid"];
/// Their controllers do not run in a tenant.
const FOREIGN_FINALIZERS: [&str; 2] = ["service.kubernetes.io/", "snapshot.storage.kubernetes.io/"];
const BINDING_ANNOTATIONS: [&str; 3] =
    ["pv.kubernetes.io/", "volume.kubernetes.io/", "volume.beta.kubernetes.io/storage-provisioner"];

pub fn is_token(item: &Item) -> bool {
    item.built_in_kind() == "Secret" && item.object.text("type") == "kubernetes.io/service-account-token"
}

pub fn is_finished_job(item: &Item) -> bool {
    item.built_in_kind() == "Job" && ["Complete", "Failed"].iter().any(|end| item.object.is_condition_true(end))
}

/// Whether it is created suspended, and so starts no pod before it has its status.
pub fn is_held(item: &Item) -> bool {
    ["Job", "CronJob"].contains(&item.built_in_kind())
}

fn unset_all(object: &mut Value, parent: &str, fields: &[&str]) {
    if object.has(parent) {
        object.map_mut(parent).retain(|field, _| !fields.contains(&field.as_str()));
    }
}

/// The object as it is created: without what its cluster had given it, and with no owners yet.
pub fn blank(item: &Item) -> Value {
    let mut object = item.object.clone();
    object.set("metadata", item.object["metadata"].pick(&METADATA));
    object
        .retain("metadata.finalizers", |name| !FOREIGN_FINALIZERS.iter().any(|start| name.text("").starts_with(start)));
    // Without the subresource, a custom resource's status is a field like any other.
    if item.has_own_status || !item.built_in_kind().is_empty() {
        object.unset("status");
    }
    match item.built_in_kind() {
        "Pod" => unset_all(&mut object, "spec", &["nodeName", "ephemeralContainers", "priority", "overhead"]),
        "Job" if !object.is("spec.manualSelector") => {
            object.unset("spec.selector");
            unset_all(&mut object, "metadata.labels", &JOB_UID_LABELS);
            unset_all(&mut object, "spec.template.metadata.labels", &JOB_UID_LABELS);
        }
        "PersistentVolumeClaim" => {
            let is_binding = |key: &str| BINDING_ANNOTATIONS.iter().any(|start| key.starts_with(start));
            object.map_mut("metadata.annotations").retain(|key, _| !is_binding(key));
            // It has its data. On the host, a name or a selector could find someone else's PV.
            if item.object.text("status.phase") == "Bound" {
                unset_all(&mut object, "spec", &["volumeName", "selector", "dataSource", "dataSourceRef"]);
            }
        }
        "Secret" if is_token(item) => {
            unset_all(&mut object, "data", &["token", "ca.crt", "namespace"]);
            unset_all(&mut object, "metadata.annotations", &["kubernetes.io/service-account.uid"]);
        }
        _ => {}
    }
    if is_held(item) {
        object.set("spec.suspend", true);
    }
    object
}

pub fn without_cluster_ips(mut service: Value) -> Value {
    if service.text("spec.clusterIP") != "None" {
        unset_all(&mut service, "spec", &["clusterIP", "clusterIPs", "ipFamilies"]);
    }
    service
}

pub fn without_node_ports(mut service: Value) -> Value {
    service.unset("spec.healthCheckNodePort");
    service.visit("spec.ports[]", &mut |port| drop(port.unset("nodePort")));
    service
}

/// The status that no controller could work out again.
pub fn status(item: &Item) -> Option<Value> {
    let status = &item.object["status"];
    let mut kept = match item.built_in_kind() {
        _ if item.has_own_status => status.clone(),
        "CronJob" => status.pick(&["lastScheduleTime", "lastSuccessfulTime"]),
        "Job" => status.pick(&["succeeded", "failed", "completedIndexes", "failedIndexes"]),
        _ => return None,
    };
    if is_finished_job(item) {
        kept.map_mut("").append(status.pick(&["conditions", "startTime", "completionTime"]).map_mut(""));
        // Since 1.32 an API server wants these, which earlier Job controllers did not set.
        for (end, before) in [("Complete", "SuccessCriteriaMet"), ("Failed", "FailureTarget")] {
            if item.object.is_condition_true(end) && item.object.condition(before).is_none() {
                kept.push("conditions", json!({"type": before, "status": "True"}));
            }
        }
    }
    // The new object is at its first generation, which its controller has not seen.
    kept.unset("observedGeneration");
    let has_fields = kept.entries("").next().is_some();
    has_fields.then_some(kept)
}

/// The patch that completes a created object. An owner that was not carried over is dropped, or the garbage collector
/// would delete the object. The field managers are kept, or the next server-side apply would meet a conflict.
pub fn completion(item: &Item, uids: &BTreeMap<String, String>) -> Option<Value> {
    let mut patch = item.object.pick(&["metadata.managedFields"]);
    for owner in item.object.items("metadata.ownerReferences") {
        if let Some(uid) = uids.get(owner.text("uid")) {
            let mut owner = owner.clone();
            owner.set("uid", uid.as_str());
            patch.push("metadata.ownerReferences", owner);
        }
    }
    if is_held(item) {
        patch.set("spec.suspend", item.object.is("spec.suspend"));
    }
    (patch != json!({})).then_some(patch)
}

/// A pod like those that the object will run.
pub fn sample_pod(item: &Item) -> Option<Value> {
    let template = match item.built_in_kind() {
        "Pod" => &item.object,
        "CronJob" => item.object.at("spec.jobTemplate.spec.template"),
        "Job" if is_finished_job(item) => return None,
        "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet" | "ReplicationController" | "Job" => {
            item.object.at("spec.template")
        }
        _ => return None,
    };
    let mut pod = template.pick(&["metadata.labels", "metadata.annotations", "spec"]);
    unset_all(&mut pod, "spec", &["ephemeralContainers"]);
    for claim in item.object.items("spec.volumeClaimTemplates") {
        pod.retain("spec.volumes", |volume| volume.text("name") != claim.name());
        pod.push("spec.volumes", json!({"name": claim.name(), "persistentVolumeClaim": {"claimName": claim.name()}}));
    }
    Some(without_nulls(pod))
}
