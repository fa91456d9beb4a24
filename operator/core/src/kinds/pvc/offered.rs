//! The host's binder gives a copy any unclaimed PV that fits, and the operator's webhook refuses one that is not on
//! offer. The binder would then try that PV for ever, so a copy is steered past it.

use std::time::Duration;

use serde_json::{Value, json};

use super::state::{NO_PROVISIONER, WAITS_FOR_POD};
use crate::json::Json;
use crate::patch::with_resource_version;
use crate::resource::{PVC, STORAGE_CLASS};
use crate::sync::{Context, Side, Verb};

/// Annotation by which the binder hands a PVC to a provisioner.
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";
/// The binder takes milliseconds, unless it is busy.
const BINDER_TIMEOUT: Duration = Duration::from_secs(5);

/// For a new copy of a StorageClass that provisions nothing. A provisioner refuses any PVC with a selector.
pub fn selector(cx: &Context<'_>, class: Option<&str>) -> Option<Value> {
    let (offer, class) = (cx.settings.bounds.offered_volumes.as_ref().filter(|offer| !offer.is_empty())?, class?);
    let is_static = class.is_empty()
        || cx.get(Side::Host, &STORAGE_CLASS.at("", class)).is_some_and(|found| found["provisioner"] == NO_PROVISIONER);
    is_static.then(|| offer.structured())
}

/// Hands a copy to its provisioner if the binder has not. The binder prefers the PV that is then made for the copy.
pub fn provision(cx: &mut Context<'_>, copy: &Value, class: &Value) {
    let provisioner = class.text("provisioner");
    // The binder calls an in-tree provisioner itself, or names the CSI driver that has replaced it.
    let is_external = !provisioner.is_empty() && !provisioner.starts_with("kubernetes.io/");
    let is_waiting = copy.text("spec.volumeName").is_empty() && copy.annotation(PROVISIONER).is_none();
    if !is_external || !is_waiting || class["volumeBindingMode"] == WAITS_FOR_POD {
        return;
    }
    match copy.time("metadata.creationTimestamp").and_then(|created| created.checked_add(BINDER_TIMEOUT).ok()) {
        Some(due) if due > cx.now => cx.wake_at(due),
        Some(_) => {
            let patch = with_resource_version(copy, json!({"metadata": {"annotations": {PROVISIONER: provisioner}}}));
            cx.write(Side::Host, PVC.of(copy), Verb::Merge(patch));
        }
        None => {}
    }
}
