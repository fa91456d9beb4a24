//! The devices that a pod asks for.

use serde_json::{Value, json};

use super::fields;
use super::offer::{offered, unavailable};
use crate::bounds::refusal;
use crate::json::Json;
use crate::kinds::pod::fields::CONTAINERS;
use crate::kinds::pod::lack::Lack;
use crate::names::HostName;
use crate::resource::{Key, RESOURCE_CLAIM};
use crate::settings::Settings;
use crate::sync::{Context, Side, copy};

/// With a DeviceClass's name after it, a resource for which the host's scheduler makes a claim itself.
const BY_CLASS: &str = "deviceclass.resource.kubernetes.io/";

/// An error is why the pod may not have what it asks for.
pub fn check(settings: &Settings, pod: &Value) -> Result<(), String> {
    if pod.has("spec.resourceClaims") {
        unavailable(settings).map_or(Ok(()), Err)?;
    }
    let containers = CONTAINERS.into_iter().flat_map(|path| pod.each(path));
    let asked = containers.flat_map(|one| one.entries("resources.requests").chain(one.entries("resources.limits")));
    let offered = offered(settings);
    let mut classes = asked.filter_map(|(resource, _)| resource.strip_prefix(BY_CLASS));
    match classes.find(|class| !offered.iter().any(|name| name == class)) {
        Some(class) => Err(refusal(&format!("the DeviceClass {class}"), &offered)),
        None => Ok(()),
    }
}

/// For a template, the claim that the tenant's controller has made.
fn claim_name<'a>(pod: &'a Value, entry: &'a Value) -> Option<&'a str> {
    let made = pod.items("status.resourceClaimStatuses").iter().find(|made| made["name"] == entry["name"]);
    entry["resourceClaimName"].as_str().or_else(|| made?["resourceClaimName"].as_str())
}

/// Delays a pod until each of its claims has its own copy, and not that of an earlier claim of the same name.
pub fn await_claims(cx: &Context<'_>, pod: &Value) -> Result<(), Lack> {
    check(cx.settings, pod).map_err(Lack::Refused)?;
    for entry in pod.items("spec.resourceClaims") {
        let Some(name) = claim_name(pod, entry) else {
            let template = entry.text("resourceClaimTemplateName");
            return Err(Lack::Awaited(format!("no resourceclaim has been made from the template {template:?}")));
        };
        let awaited = |problem: &str| Lack::Awaited(format!("resourceclaim {name:?} {problem}"));
        let claim = cx.get(Side::Tenant, &RESOURCE_CLAIM.at(pod.namespace(), name));
        let claim = claim.ok_or_else(|| awaited("not found"))?;
        fields::check(cx.settings, &claim).map_err(|why| Lack::Refused(format!("resourceclaim {name:?}: {why}")))?;
        if claim.is_terminating() {
            return Err(awaited("is being deleted"));
        }
        if !entry.has("resourceClaimName") && claim.controller().is_none_or(|owner| owner["uid"] != pod.uid()) {
            return Err(awaited("was not created for this pod"));
        }
        if !copy::held(cx, RESOURCE_CLAIM, &claim).is_some_and(|held| copy::is_copy_of(&held, &claim)) {
            return Err(awaited("has no copy on the host yet. If a quota there refuses it, its Events say so"));
        }
    }
    Ok(())
}

/// A copy names each claim outright, since the host has no templates.
fn on_host(pod: &Value, entry: &Value) -> Value {
    let claim = Key::new(pod.namespace(), claim_name(pod, entry).unwrap_or_default());
    json!({"name": entry["name"], "resourceClaimName": HostName::of(&claim)})
}

pub fn translate(pod: &Value, spec: &mut Value) {
    spec.visit("resourceClaims[]", &mut |entry| *entry = on_host(pod, entry));
}

/// Whether an unscheduled copy waits for a claim that was deleted, and made again from its template under a new name.
pub fn is_outdated(pod: &Value, held: &Value) -> bool {
    let mut made = pod.items("spec.resourceClaims").iter().filter(|entry| !entry.has("resourceClaimName"));
    made.any(|entry| !held.items("spec.resourceClaims").contains(&on_host(pod, entry)))
}

/// Whether an entry of a container's `allocatedResourcesStatus` is about a claim in its `resources`.
pub fn is_claimed(resources: &Value, status: &Value) -> bool {
    let claim = status.text("name").strip_prefix("claim:").and_then(|named| named.split('/').next());
    claim.is_some_and(|claim| resources.items("claims").iter().any(|asked| asked["name"] == claim))
}
