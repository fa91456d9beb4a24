//! The PV of each bound PVC, mirrored without the host's volume source. Other mirrors are left to [`unbound`], and the
//! tenant's own PVs to [`own`].

mod shown;
mod unbound;

use serde_json::{Value, json};

use super::pvc::own;
use crate::json::Json;
use crate::names;
use crate::patch::with_resource_version;
use crate::resource::{Key, PV, PVC};
use crate::sync::{Context, Kind, Side, Topic, Verb, Watch, mirror};

pub fn kind() -> Kind {
    Kind::new(PV.kind, [Watch::each(Side::Tenant, PV)], plan).standing([Key::default()])
}

fn plan(cx: &mut Context<'_>, key: &Key) {
    if key.name.is_empty() {
        return unbound::state_offers(cx);
    }
    let address = PV.keyed(key);
    let current = cx.get(Side::Tenant, &address);
    if let Some(pv) = current.as_ref().filter(|pv| !mirror::is_mirror(pv)) {
        return follow_unlabelled(cx, pv);
    }
    let (pvcs, offers) = uses(cx, key);
    if pvcs.is_empty() && (current.is_some() || !offers.is_empty()) && unbound::follow(cx, &address, current.as_ref()) {
        return;
    }
    let wanted = pvcs.iter().find_map(|pvc| {
        let host = cx.view().live(Side::Host, &PV.at("", pvc.text("spec.volumeName")))?;
        // A PV that does not refer to the PVC's copy may be someone else's.
        let holder = PVC.at(host.text("spec.claimRef.namespace"), host.text("spec.claimRef.name"));
        (cx.copy_address(PVC, &Key::of(pvc)) == holder)
            .then(|| shown::show(cx, current.as_ref(), &host, claim_ref(pvc)))
    });
    let stays = current
        .as_ref()
        .zip(wanted.as_ref())
        .is_some_and(|(current, wanted)| current.annotation(names::UID) == wanted.annotation(names::UID));
    let phase = if stays { "Bound" } else { "Released" };
    if stays {
        cx.maintains(&address.clone().part("status"), &Value::Null);
    }
    // A mirror that was Available gets its `claimRef` before it is Bound.
    let is_claimed =
        |pv: &Value| wanted.as_ref().is_some_and(|wanted| wanted.at("spec.claimRef.uid") == pv.at("spec.claimRef.uid"));
    match current {
        // The tenant's PV protection controller removes its finalizer only from a PV that is not Bound.
        Some(current) if current.text("status.phase") != phase && (!stays || is_claimed(&current)) => {
            let mut status = current["status"].clone();
            status.set("phase", phase);
            cx.set_status(PV, &current, &status);
        }
        _ => drop(mirror::keep(cx, address, wanted)),
    }
}

/// The bound PVCs that name the PV, and its version on the host if it is on offer.
fn uses(cx: &Context<'_>, key: &Key) -> (Vec<Value>, Vec<Value>) {
    cx.view().facts(&Topic::Use(PV.kind, key.clone())).into_iter().partition(Value::is_object)
}

/// A mirror is known by its source too, which cannot be edited.
fn follow_unlabelled(cx: &mut Context<'_>, pv: &Value) {
    if !own::is_own_pv(pv) {
        let label = json!({"metadata": {"labels": {names::MIRROR: "true"}}});
        cx.warn(PV, pv, "Reverted", "this PV mirrors the host's, so it keeps the label that says so");
        return cx.write(Side::Tenant, PV.of(pv), Verb::Merge(with_resource_version(pv, label)));
    }
    if !uses(cx, &Key::of(pv)).0.is_empty() {
        cx.warn(PV, pv, "Contested", "a PVC has a volume of this name on the host, and its pods mount that one");
    }
    own::offer(cx, pv);
    own::keep_phase(cx, pv);
}

fn claim_ref(pvc: &Value) -> Value {
    let mut reference = pvc["metadata"].clone();
    reference.set("apiVersion", PVC.api_version);
    reference.set("kind", PVC.kind);
    reference
}

#[cfg(test)]
mod tests;
