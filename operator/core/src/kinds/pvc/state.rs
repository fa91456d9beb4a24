//! What is read and reported alike of every PVC, whether the host or the tenant has its PV.

use std::time::Duration;

use serde_json::{Value, json};

use crate::json::Json;
use crate::patch;
use crate::resource::{Key, PVC};
use crate::sync::{Context, Side, Topic, Verb, copy, mirror};
use crate::volumes::Request;

pub const BOUND: &str = "pv.kubernetes.io/bind-completed";
/// Annotation on a mirror whose PV is unclaimed on the host.
pub const OFFERED: &str = "sublet.dev/offered";
pub const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
pub const WAITS_FOR_POD: &str = "WaitForFirstConsumer";
/// How often a PV of the host is read while the operator has to change it. A syncer cannot watch it.
pub const POLL: Duration = Duration::from_secs(1);
/// Kubernetes still obeys it, and prefers it to `spec.storageClassName`.
pub const LEGACY_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
pub const STORAGE: &str = "storage";
pub const UNUSED: &str = "Unused";

pub fn is_bound(pvc: &Value) -> bool {
    pvc.annotation(BOUND).is_some()
}

pub fn class_name(pvc: &Value) -> Option<&str> {
    pvc.annotation(LEGACY_CLASS).or(pvc.at("spec.storageClassName").as_str())
}

pub fn request(pvc: &Value) -> &Value {
    &pvc.at("spec.resources.requests")[STORAGE]
}

/// The name of a mirror's PV on the host.
pub fn handle(mirror: &Value) -> &str {
    mirror.text("spec.csi.volumeHandle")
}

/// Asks the operator for a write to a PV, until a plan finds it made. A plan has one fact, so that is a list.
pub fn ask(cx: &mut Context<'_>, request: &Request) {
    match cx.plan.facts.iter_mut().find(|(topic, _)| *topic == Topic::VolumeRequests) {
        Some((_, Value::Array(requests))) => requests.push(json!(request)),
        _ => cx.state(Topic::VolumeRequests, json!([request])),
    }
    cx.wake_at(cx.now + POLL);
}

/// Creates a copy that can bind only this PV of the host.
pub fn create_copy_for(cx: &mut Context<'_>, pvc: &Value, pv: &str, class: &str) {
    let (mut wanted, address) = (copy::blank(cx, PVC, pvc), cx.copy_address(PVC, &Key::of(pvc)));
    wanted.set("spec", pvc["spec"].pick(&["accessModes", "resources", "volumeMode"]));
    wanted.set("spec.storageClassName", class);
    // The field is the host's, as in any other copy.
    let mut wanted = patch::recorded(address.object(wanted));
    wanted.set("spec.volumeName", pv);
    cx.write(Side::Host, address, Verb::Create(wanted));
}

/// From 1.37 each side's controller keeps the condition `Unused` for its own pods, and puts it back if it goes.
pub fn with_tenants_conditions(pvc: &Value, mut status: Value) -> Value {
    let mut conditions = status.unset("conditions").unwrap_or_default().items("").to_vec();
    conditions.retain(|condition| condition["type"] != UNUSED);
    if let Some((place, own)) = pvc.items("status.conditions").iter().enumerate().find(|(_, own)| own["type"] == UNUSED)
    {
        conditions.insert(place.min(conditions.len()), own.clone());
    }
    if !conditions.is_empty() {
        status.set("conditions", conditions);
    }
    status
}

/// Marks the PVC Lost. Provisioning an empty PV instead would hide the data loss.
pub fn lose(cx: &mut Context<'_>, pvc: &Value) {
    if pvc.text("status.phase") == "Lost" {
        cx.state(Topic::LostClaims, Key::of(pvc).to_string().into());
    }
    if cx.view().live(Side::Host, &cx.copy_address(PVC, &Key::of(pvc))).is_none() {
        cx.warn(PVC, pvc, "ClaimLost", "Bound claim has lost its PersistentVolume. Data on the volume is lost!");
        let status = with_tenants_conditions(pvc, json!({"phase": "Lost"}));
        mirror::set_status(cx, PVC, pvc, &status);
    }
}
