//! A ResourceClaim's copy, and the allocation that comes back.
//!
//! The syncer does a scheduler's part in the tenant: it adds the finalizer, the allocation and the consumers. Each
//! side's kube-controller-manager takes them away when its own pods end.

use serde_json::{Value, json};

use super::offer::offered;
use super::{fields, mirrors};
use crate::json::Json;
use crate::patch::with_resource_version;
use crate::resource::{Key, POD, RESOURCE_CLAIM};
use crate::sync::scrub::Scrubber;
use crate::sync::{Context, Side, Verb, copy};
use crate::workload::{is_finished, node_name};

pub const FINALIZER: &str = "resource.kubernetes.io/delete-protection";

pub fn plan(cx: &mut Context<'_>, key: &Key) {
    let kept = copy::keep(cx, RESOURCE_CLAIM, key, |cx, claim, mut wanted| {
        let offered = offered(cx.settings);
        let is_hosts = fields::classes(claim).all(|class| offered.iter().any(|name| name == class));
        // It may be for the tenant's own nodes. A pod that takes it to the host is told.
        if !is_hosts && cx.settings.nodes.own_nodes {
            return Ok(None);
        }
        fields::check(cx.settings, claim)?;
        wanted.set("spec", claim["spec"].clone());
        Ok(Some(wanted))
    });
    // Each step is one write, which has the claim planned again.
    match kept {
        Some((claim, held)) if held.has("status.allocation") => allocate(cx, &claim, &held),
        Some((claim, _)) => deallocate(cx, &claim),
        None => {}
    }
}

fn allocate(cx: &mut Context<'_>, claim: &Value, held: &Value) {
    let consumers: Vec<_> = held.items("status.reservedFor").iter().filter_map(|entry| consumer(cx, entry)).collect();
    let is_allocated = claim.has("status.allocation");
    if consumers.is_empty() || (!is_allocated && claim.is_terminating()) {
        return;
    }
    if is_allocated && devices(claim) != devices(held) {
        // An allocation cannot be edited. This one is an earlier one, or that of a scheduler in the tenant.
        return cx.set_status(RESOURCE_CLAIM, claim, &json!({}));
    }
    if !is_protected(claim) && !claim.is_terminating() {
        return set_finalizers(cx, claim, Some(FINALIZER));
    }
    let mut status = claim["status"].pick(&["allocation", "reservedFor"]);
    if !is_allocated {
        status.set("allocation", allocation(cx, held));
    }
    // The tenant's controller adds any pod that is bound, so no entry is removed here.
    for consumer in consumers.into_iter().filter(|_| !claim.is_terminating()) {
        if !status.items("reservedFor").iter().any(|entry| entry["uid"] == consumer["uid"]) {
            status.push("reservedFor", consumer);
        }
    }
    if held.has("status.devices") {
        let mut reported = held.at("status.devices").clone();
        Scrubber::new(cx, claim).with_uid(held).all(&mut reported);
        status.set("devices", reported);
    }
    cx.set_status(RESOURCE_CLAIM, claim, &status);
}

/// An allocation that is reserved for no pod with a copy is left to the tenant's controller and schedulers.
fn deallocate(cx: &mut Context<'_>, claim: &Value) {
    let has_copy = |entry: &Value| {
        let address = cx.copy_address(POD, &Key::new(claim.namespace(), entry.text("name")));
        cx.get(Side::Host, &address).is_some_and(|held| held.annotation(crate::names::UID) == entry["uid"].as_str())
    };
    if claim.items("status.reservedFor").iter().any(has_copy) {
        cx.set_status(RESOURCE_CLAIM, claim, &json!({}));
    } else if !claim.has("status.allocation") && is_protected(claim) {
        set_finalizers(cx, claim, None);
    }
}

/// The tenant's pod for an entry of the copy's `reservedFor`, unless the tenant's controller would remove it.
fn consumer(cx: &Context<'_>, entry: &Value) -> Option<Value> {
    let held = cx.get(Side::Host, &POD.at(cx.settings.id.as_str(), entry.text("name")))?;
    let pod = cx.get(Side::Tenant, &POD.keyed(&copy::original_key(&held)?))?;
    let is_done = is_finished(&pod) || (pod.is_terminating() && node_name(&pod).is_empty());
    (entry["uid"] == held.uid() && copy::is_copy_of(&held, &pod) && !is_done)
        .then(|| json!({"resource": POD.plural, "name": pod.name(), "uid": pod.uid()}))
}

/// Only what every version of the API keeps.
fn devices(claim: &Value) -> Vec<Value> {
    let results = claim.items("status.allocation.devices.results");
    results.iter().map(|result| result.pick(&["request", "driver", "pool", "device"])).collect()
}

fn allocation(cx: &Context<'_>, held: &Value) -> Value {
    let mut allocation = held.at("status.allocation").clone();
    allocation.retain("devices.config", |config| config["source"] == "FromClaim");
    if allocation.has("nodeSelector") {
        let nodes = mirrors::nodes(cx, false);
        allocation.visit("nodeSelector", &mut |selector| mirrors::hide_other_nodes(selector, &nodes));
    }
    allocation
}

fn is_protected(claim: &Value) -> bool {
    claim.texts("metadata.finalizers").any(|finalizer| finalizer == FINALIZER)
}

fn set_finalizers(cx: &mut Context<'_>, claim: &Value, ours: Option<&str>) {
    let others = claim.texts("metadata.finalizers").filter(|finalizer| *finalizer != FINALIZER);
    let finalizers: Vec<_> = others.chain(ours).collect();
    let patch = with_resource_version(claim, json!({"metadata": {"finalizers": finalizers}}));
    cx.write(Side::Tenant, RESOURCE_CLAIM.of(claim), Verb::Merge(patch));
}
