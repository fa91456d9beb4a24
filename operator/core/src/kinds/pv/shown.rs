//! What a mirror shows of the host's PV.

use serde_json::{Value, json};

use crate::json::Json;
use crate::kinds::pvc::own::MIRROR_DRIVER;
use crate::kinds::pvc::reclaim;
use crate::names;
use crate::sync::{Context, mirror};

const SHOWN: [&str; 6] = [
    "spec.accessModes",
    "spec.capacity",
    "spec.nodeAffinity",
    "spec.persistentVolumeReclaimPolicy",
    "spec.storageClassName",
    "spec.volumeMode",
];

pub fn show(cx: &mut Context<'_>, current: Option<&Value>, host: &Value, claim_ref: Value) -> Value {
    let mut shown = mirror::marked(host.pick(&SHOWN), host);
    shown.set("spec.claimRef", claim_ref);
    shown.set("spec.csi", json!({"driver": MIRROR_DRIVER, "volumeHandle": host.name()}));
    if cx.settings.bounds.offered_volumes.as_ref().is_some_and(|offer| offer.matches(host.labels())) {
        for (key, value) in host.labels().entries("").filter(|(key, _)| !names::is_sublets(key)) {
            shown.set_label(key, value.clone());
        }
    }
    reclaim::follow(cx, current, host, &mut shown);
    shown
}
