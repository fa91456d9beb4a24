//! What is read and reported alike of every PVC, whether the host or the tenant has its PV.

use serde_json::{Value, json};

use crate::json::Json;
use crate::resource::{Key, PVC};
use crate::sync::{Context, Side, Topic, mirror};

pub const BOUND: &str = "pv.kubernetes.io/bind-completed";
pub const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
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
