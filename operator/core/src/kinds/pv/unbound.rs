//! Mirrors that no bound PVC names: of a PV that the class offers, or that the host retains for the tenant.
//!
//! The tenant owns the `claimRef` of such a mirror, and the host's follows it within the workload namespace. The mirror
//! is the only record, and is believed only as far as the host's PV agrees.

use std::time::Duration;

use serde_json::Value;

use super::shown::show;
use crate::json::Json;
use crate::kinds::pvc::own;
use crate::kinds::pvc::state::{OFFERED, ask, handle, is_bound};
use crate::names::{self, HostName};
use crate::resource::{Address, CONFIG_MAP, Key, PV, PVC};
use crate::sync::{Context, Side, Topic, copy, mirror};
use crate::volumes::{self, NO_PVC, POLICY, RETAIN, Request};

/// How often a retained PV is read, since a syncer cannot watch it. It is read again before it is bound.
const REREAD: Duration = Duration::from_mins(5);

/// Has each PV on offer planned, and again when it changes.
pub fn state_offers(cx: &mut Context<'_>) {
    if cx.settings.bounds.offered_volumes.is_some() {
        let offers = cx.get(Side::Host, &CONFIG_MAP.at(cx.settings.id.as_str(), volumes::OFFERS)).unwrap_or_default();
        for (name, version) in offers.entries("data") {
            cx.state(Topic::Use(PV.kind, Key::new("", name)), version.clone());
        }
    }
}

/// Returns false if there should be no mirror.
pub fn follow(cx: &mut Context<'_>, address: &Address, current: Option<&Value>) -> bool {
    if let Some(mirror) = current {
        own::offer(cx, mirror);
    }
    let name = current.map_or(address.key.name.as_str(), handle);
    let Some(host) = cx.view().live(Side::Host, &PV.at("", name)) else { return false };
    let is_offered = volumes::is_offered(cx.settings.bounds.offered_volumes.as_ref(), &host);
    let is_valid = current.map_or(is_offered, |mirror| {
        // One that the host's admin has put back on offer starts afresh.
        let is_tenants =
            is_offered && mirror.annotation(OFFERED).is_some() || volumes::is_held_by(&cx.settings.id, &host);
        is_tenants && mirror.annotation(names::UID) == Some(host.uid())
    });
    if !is_valid {
        return false;
    }
    if let Some(pvc) = holder(cx, &host) {
        return !is_bound(&pvc) || pvc.text("spec.volumeName") == address.key.name;
    }
    let claim_ref = current.map(|mirror| mirror.at("spec.claimRef").clone()).unwrap_or_default();
    let mut wanted = show(cx, current, &host, claim_ref);
    let is_retained = [&host, &wanted].iter().any(|pv| pv.text(POLICY) == RETAIN);
    if is_offered {
        wanted.set_annotation(OFFERED, "true");
    } else if is_retained || host.text("status.phase") == "Available" {
        cx.wake_at(cx.now + REREAD);
    } else {
        return false;
    }
    match current {
        Some(mirror) if mirror.is_terminating() => own::keep_phase(cx, mirror),
        Some(mirror) => {
            reserve(cx, mirror, &host);
            if mirror::ensure(cx, address.clone(), current, wanted) {
                own::keep_phase(cx, mirror);
            }
        }
        None => drop(mirror::ensure(cx, address.clone(), None, wanted)),
    }
    true
}

fn bound_copy(cx: &Context<'_>, host: &Value) -> Option<Value> {
    let name = host.at("spec.claimRef.name").as_str()?;
    cx.get(Side::Host, &PVC.at(cx.settings.id.as_str(), name)).filter(|held| own::is_claimed_by(host, held))
}

/// The tenant's PVC whose copy the host has bound to the PV. It is about to state that.
fn holder(cx: &Context<'_>, host: &Value) -> Option<Value> {
    let held = bound_copy(cx, host)?;
    cx.get(Side::Tenant, &PVC.keyed(&copy::original_key(&held)?)).filter(|pvc| copy::is_copy_of(&held, pvc))
}

/// Reserves the host's PV for the copy of the PVC that the mirror waits for, or else for none.
fn reserve(cx: &mut Context<'_>, mirror: &Value, host: &Value) {
    let key = own::claim_key(mirror);
    let is_binding = |pvc: Value| own::is_claimed_by(mirror, &pvc) && !is_bound(&pvc);
    let waits =
        volumes::reservation(mirror).is_some() || cx.get(Side::Tenant, &PVC.keyed(&key)).is_some_and(is_binding);
    let pvc = if waits { HostName::of(&key).to_string() } else { NO_PVC.to_owned() };
    if let Some(kept) = bound_copy(cx, host).filter(|held| waits && held.annotation(names::STORE) != Some(cx.store)) {
        let key = copy::original_key(&kept).unwrap_or_default();
        let message =
            format!("the host keeps this PV for the PVC {key}, which a restore has removed: create that again");
        cx.warn(PV, mirror, "FailedBinding", &message);
    } else if volumes::reservation(host).map_or(waits, |reserved| reserved != pvc) {
        ask(cx, &Request::Reserve { pv: host.name().to_owned(), pvc });
    }
}
