//! Binds PVCs to the PVs that exist in the tenant: those that it has created itself, and unclaimed mirrors.
//!
//! kube-controller-manager's binder is off in a tenant, since it would also act on the PVCs that the host provisions.

use serde_json::{Value, json};

use super::state::{
    BOUND, NO_PROVISIONER, OFFERED, POLL, STORAGE, WAITS_FOR_POD, class_name, create_copy_for, handle, is_bound, lose,
    request,
};
use crate::json::Json;
use crate::patch::with_resource_version;
use crate::quantity;
use crate::resource::{Key, PV, PVC, STORAGE_CLASS};
use crate::selector::Selector;
use crate::sync::fields::NOT_HONORED;
use crate::sync::{Context, Side, Topic, Verb, copy, mirror};
use crate::volumes::{self, BOUND_BY_CONTROLLER};

/// The CSI driver that a mirror of a host's PV names.
pub const MIRROR_DRIVER: &str = "host.sublet.dev";
/// Annotation on a PVC that was bound here. Its `volumeName` cannot tell, since any PV could be given that name later.
pub const OWN_VOLUME: &str = "sublet.dev/own-volume";
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";

pub fn is_own_pv(pv: &Value) -> bool {
    !mirror::is_mirror(pv) && pv.text("spec.csi.driver") != MIRROR_DRIVER
}

/// Whether the PVC is bound to a PV of the tenant's own.
pub fn has_own_pv(pvc: &Value) -> bool {
    is_bound(pvc) && pvc.annotation(OWN_VOLUME).is_some()
}

/// Whether only a PV that exists in the tenant will do. On the host, a name or a selector could find someone else's.
pub fn needs_own_pv(pvc: &Value) -> bool {
    has_own_pv(pvc) || !is_bound(pvc) && (!pvc.text("spec.volumeName").is_empty() || pvc.has("spec.selector"))
}

/// The PV of the tenant's own that the PVC names.
pub fn named_pv(cx: &Context<'_>, pvc: &Value) -> Option<Value> {
    cx.get(Side::Tenant, &PV.at("", pvc.text("spec.volumeName"))).filter(is_own_pv)
}

fn is_reserved_for(pv: &Value, pvc: &Value) -> bool {
    claim_key(pv) == Key::of(pvc) && ["", pvc.uid()].contains(&pv.text("spec.claimRef.uid"))
}

pub fn is_claimed_by(pv: &Value, pvc: &Value) -> bool {
    claim_key(pv) == Key::of(pvc) && pv.text("spec.claimRef.uid") == pvc.uid()
}

pub fn claim_key(pv: &Value) -> Key {
    Key::new(pv.text("spec.claimRef.namespace"), pv.text("spec.claimRef.name"))
}

fn capacity(pv: &Value) -> &Value {
    &pv.at("spec.capacity")[STORAGE]
}

/// Why the PV cannot serve the PVC. One that is reserved for it need not be of its StorageClass.
fn mismatch(pv: &Value, pvc: &Value) -> Option<&'static str> {
    let is_block = |object: &Value| object.text("spec.volumeMode") == "Block";
    let has_mode = |mode: &Value| pv.items("spec.accessModes").contains(mode);
    let is_same_class = class_name(pv).unwrap_or_default() == class_name(pvc).unwrap_or_default();
    let attributes = "spec.volumeAttributesClassName";
    let faults = [
        (pv.has("spec.claimRef") && !is_reserved_for(pv, pvc), "has the claimRef of another PVC"),
        (pv.is_terminating(), "is being deleted"),
        (quantity::exceeds(request(pvc), capacity(pv)), "is too small"),
        (!is_same_class && !is_reserved_for(pv, pvc), "has another storageClassName"),
        (pv.text(attributes) != pvc.text(attributes), "has another volumeAttributesClassName"),
        (is_block(pv) != is_block(pvc), "has another volumeMode"),
        (!pvc.items("spec.accessModes").iter().all(has_mode), "lacks one of the PVC's accessModes"),
    ];
    faults.into_iter().find_map(|(applies, fault)| applies.then_some(fault))
}

/// The PV for a PVC that is not bound: the one that it names, or one that is reserved for it, or the smallest.
fn choose(cx: &Context<'_>, pvc: &Value) -> Result<Value, String> {
    let name = pvc.text("spec.volumeName");
    if !name.is_empty() {
        let pv = cx.get(Side::Tenant, &PV.at("", name)).filter(is_bindable).ok_or_else(|| {
            format!("spec.volumeName can name only a PV that was created in the tenant or is offered to it, and {name:?} is none")
        })?;
        return match mismatch(&pv, pvc).filter(|_| !is_claimed_by(&pv, pvc)) {
            Some(fault) => Err(format!("the PV {name} {fault}")),
            None => Ok(pv),
        };
    }
    let selector = Selector::of(pvc.at("spec.selector"));
    let fits = |pv: &Value| mismatch(pv, pvc).is_none() && (is_reserved_for(pv, pvc) || selector.matches(pv.labels()));
    let rank = |pv: &Value| {
        let (modes, size) = (pv.items("spec.accessModes").len(), quantity::thousandths(capacity(pv)));
        (!is_claimed_by(pv, pvc), !is_reserved_for(pv, pvc), modes, size, pv.name().to_owned())
    };
    let topics = [Topic::ReservedPvs(Key::of(pvc)), Topic::FreePvs(class_name(pvc).unwrap_or_default().to_owned())];
    let offered = topics.iter().flat_map(|topic| cx.view().facts(topic));
    let pvs = offered.filter_map(|fact| cx.get(Side::Tenant, &PV.at("", fact.text(""))));
    let best = pvs.filter(|pv| is_bindable(pv) && fits(pv) && !is_schedulers(cx, pv, pvc)).min_by_key(rank);
    best.ok_or_else(|| "no PV in the tenant fits this PVC, and the host provisions none for it".into())
}

fn is_bindable(pv: &Value) -> bool {
    is_own_pv(pv) || mirror::is_mirror(pv)
}

/// Whether the host's scheduler should choose among PVs like this one, since it knows where the PVC's pod can run.
fn is_schedulers(cx: &Context<'_>, pv: &Value, pvc: &Value) -> bool {
    let class = class_name(pvc).unwrap_or_default();
    pv.annotation(OFFERED).is_some()
        && !pv.has("spec.claimRef")
        && !needs_own_pv(pvc)
        && cx.settings.bounds.storage_classes.includes(class)
        && cx
            .get(Side::Host, &STORAGE_CLASS.at("", class))
            .is_some_and(|class| class["volumeBindingMode"] == WAITS_FOR_POD)
}

/// Whether the copy should make way for a PV that came after its PVC. It has no PV, and nothing is provisioning one.
pub fn replaces(cx: &Context<'_>, pvc: &Value, copy: &Value) -> bool {
    let is_idle = |copy: &Value| {
        copy.text("spec.volumeName").is_empty()
            && cx.get(Side::Host, &STORAGE_CLASS.at("", copy.text("spec.storageClassName"))).is_none()
    };
    // The host itself gives the copy a PV that is on offer, or is reserved for it.
    let is_hosts = |pv: &Value| mirror::is_mirror(pv) && (pv.has("spec.claimRef") || pv.annotation(OFFERED).is_some());
    !is_bound(pvc)
        && is_idle(copy)
        && choose(cx, pvc).is_ok_and(|pv| !is_hosts(&pv))
        && cx.view().live(Side::Host, &PVC.of(copy)).is_some_and(|live| is_idle(&live))
}

/// Takes the next step for a PVC that has no copy. Returns false if the PVC is the host's to provision.
pub fn bind(cx: &mut Context<'_>, pvc: &Value) -> bool {
    if has_own_pv(pvc) {
        follow_pvc(cx, pvc);
    } else if is_bound(pvc) {
        // It has lost `OWN_VOLUME`, or came from another cluster. A name alone may be chance, but not a `claimRef` too.
        let Some(pv) = named_pv(cx, pvc).filter(|pv| is_reserved_for(pv, pvc)) else { return false };
        take(cx, pvc, &pv);
    } else if pvc.is_terminating() {
        return false;
    } else {
        match choose(cx, pvc) {
            Ok(pv) => take(cx, pvc, &pv),
            Err(why) if needs_own_pv(pvc) || has_static_class(cx, pvc) => cx.warn(PVC, pvc, "FailedBinding", &why),
            Err(_) => return false,
        }
    }
    true
}

fn has_static_class(cx: &Context<'_>, pvc: &Value) -> bool {
    let address = STORAGE_CLASS.at("", class_name(pvc).unwrap_or_default());
    cx.get(Side::Host, &address).is_none()
        && cx.get(Side::Tenant, &address).is_some_and(|class| class["provisioner"] == NO_PROVISIONER)
}

/// The PV is written first, so that of two PVCs only one gets it.
fn take(cx: &mut Context<'_>, pvc: &Value, pv: &Value) {
    let held = cx.view().live(Side::Host, &cx.copy_address(PVC, &Key::of(pvc)));
    if held.is_some_and(|held| copy::is_copy_of(&held, pvc) && !volumes::names_own_pv(&held)) {
        return;
    }
    if !is_claimed_by(pv, pvc) {
        return claim(cx, pv, pvc);
    } else if mirror::is_mirror(pv) {
        return take_hosts(cx, pvc, pv);
    }
    let mut binding = json!({
        "metadata": {"annotations": {BOUND: "yes", OWN_VOLUME: "true"}},
        "spec": {"volumeName": pv.name()},
    });
    if pvc.text("spec.volumeName").is_empty() {
        binding.set_annotation(BOUND_BY_CONTROLLER, "yes");
    }
    cx.write(Side::Tenant, PVC.of(pvc), Verb::Merge(with_resource_version(pvc, binding)));
}

/// A copy's `volumeName` is immutable, so it waits for the host's PV: another tenant may get that first. From then on
/// the PVC follows its copy, like any other.
fn take_hosts(cx: &mut Context<'_>, pvc: &Value, mirror: &Value) {
    let copy = cx.copy_address(PVC, &Key::of(pvc));
    let is_reserved = |host: &Value| {
        volumes::is_held_by(&cx.settings.id, host) && volumes::reservation(host) == Some(copy.key.name.as_str())
    };
    match cx.view().live(Side::Host, &PV.at("", handle(mirror))).filter(is_reserved) {
        Some(host) => create_copy_for(cx, pvc, host.name(), class_name(&host).unwrap_or_default()),
        None => cx.wake_at(cx.now + POLL),
    }
}

fn claim(cx: &mut Context<'_>, pv: &Value, pvc: &Value) {
    let mut reference = pvc["metadata"].pick(&["name", "namespace", "uid"]);
    reference.set("apiVersion", PVC.api_version);
    reference.set("kind", PVC.kind);
    let mut patch = json!({"spec": {"claimRef": reference}});
    if !pv.has("spec.claimRef") {
        patch.set_annotation(BOUND_BY_CONTROLLER, "yes");
    }
    cx.write(Side::Tenant, PV.of(pv), Verb::Merge(with_resource_version(pv, patch)));
}

/// The rest of the status is left to the tenant, as a plain cluster leaves it to CSI drivers.
fn follow_pvc(cx: &mut Context<'_>, pvc: &Value) {
    match named_pv(cx, pvc) {
        Some(pv) if is_claimed_by(&pv, pvc) => {
            if pvc.text("status.phase") != "Bound" {
                let mut status = pvc["status"].clone();
                status.set("phase", "Bound");
                status.set("accessModes", pv.at("spec.accessModes").clone());
                status.set("capacity", pv.at("spec.capacity").clone());
                cx.set_status(PVC, pvc, &status);
            }
            if quantity::exceeds(request(pvc), capacity(&pv)) {
                cx.warn(PVC, pvc, NOT_HONORED, "nothing expands a PV that was created in the tenant");
            }
        }
        Some(pv) if !pv.has("spec.claimRef") || is_reserved_for(&pv, pvc) => claim(cx, &pv, pvc),
        _ => lose(cx, pvc),
    }
}

/// Offers a PV to the PVCs that could get it.
pub fn offer(cx: &mut Context<'_>, pv: &Value) {
    let topic = if pv.has("spec.claimRef") {
        Topic::ReservedPvs(claim_key(pv))
    } else {
        Topic::FreePvs(class_name(pv).unwrap_or_default().to_owned())
    };
    cx.state(topic, pv.name().into());
}

pub fn keep_phase(cx: &mut Context<'_>, pv: &Value) {
    if pv.text("spec.claimRef.uid").is_empty() {
        return set_phase(cx, pv, "Available");
    }
    let address = PVC.keyed(&claim_key(pv));
    let is_holder = |pvc: &Value| is_claimed_by(pv, pvc);
    let Some(pvc) = cx.get(Side::Tenant, &address).filter(is_holder) else {
        // The cache may not have a new PVC yet.
        if pv.text("status.phase") == "Released"
            || !cx.view().live(Side::Tenant, &address).as_ref().is_some_and(is_holder)
        {
            release(cx, pv);
        }
        return;
    };
    if is_bound(&pvc) && pvc.text("spec.volumeName") == pv.name() {
        set_phase(cx, pv, "Bound");
    } else if is_bound(&pvc) {
        // The PVC got another PV. A reservation that a user made stays.
        let patch = if pv.annotation(BOUND_BY_CONTROLLER).is_some() {
            json!({"metadata": {"annotations": {BOUND_BY_CONTROLLER: null}}, "spec": {"claimRef": null}})
        } else {
            json!({"spec": {"claimRef": {"uid": null}}})
        };
        cx.write(Side::Tenant, PV.of(pv), Verb::Merge(with_resource_version(pv, patch)));
    }
}

fn release(cx: &mut Context<'_>, pv: &Value) {
    set_phase(cx, pv, "Released");
    let policy = pv.text("spec.persistentVolumeReclaimPolicy");
    if matches!(policy, "Delete" | "Recycle") && is_own_pv(pv) && pv.annotation(PROVISIONED_BY).is_none() {
        let message = format!("the reclaim policy {policy} has no effect on a PV that was created in the tenant");
        cx.warn(PV, pv, NOT_HONORED, &message);
    }
}

fn set_phase(cx: &mut Context<'_>, pv: &Value, phase: &str) {
    let mut status = pv["status"].clone();
    status.set("phase", phase);
    cx.set_status(PV, pv, &status);
}

#[cfg(test)]
mod tests;
