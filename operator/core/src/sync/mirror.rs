//! What the syncer keeps in the tenant: mirrors of host objects, and Sublet's own fixtures.

use serde_json::{Value, json};

use super::{Context, Kind, Side, Watch};
use crate::json::{Json, merge};
use crate::names;
pub use crate::names::marked;
use crate::resource::{Address, Resource};

/// Label on Sublet's fixtures in the tenant.
pub const FIXTURE: &str = "sublet.dev/fixture";

pub fn is_mirror(object: &Value) -> bool {
    object.label(names::MIRROR).is_some()
}

/// A kind of cluster-scoped host objects that the tenant sees. `show` gives a mirror's fields, or hides the object.
pub fn kind(resource: Resource, show: fn(&Context<'_>, &Value) -> Option<Value>) -> Kind {
    kind_with_advice(resource, show, |_, _| None)
}

/// [`kind`], where `advise` tells why the tenant's object of this kind does not do what its author expects.
pub fn kind_with_advice(
    resource: Resource,
    show: fn(&Context<'_>, &Value) -> Option<Value>,
    advise: fn(&Context<'_>, &Value) -> Option<String>,
) -> Kind {
    let watches = [Watch::each(Side::Host, resource), Watch::each(Side::Tenant, resource)];
    Kind::new(resource.kind, watches, move |cx, key| {
        let address = resource.keyed(key);
        if let Some(found) = cx.get(Side::Tenant, &address)
            && let Some(advice) = advise(cx, &found)
        {
            cx.warn(resource, &found, "Unsupported", &advice);
        }
        let wanted = cx.get(Side::Host, &address).and_then(|host| Some(marked(show(cx, &host)?, &host)));
        keep(cx, address, wanted);
    })
}

/// [`Context::ensure`] in the tenant, which is told if that undoes an edit or a deletion.
pub fn ensure(cx: &mut Context<'_>, address: Address, current: Option<&Value>, wanted: Value) -> bool {
    cx.maintains(&address, &wanted);
    cx.ensure(Side::Tenant, address, current, wanted)
}

/// [`Context::set_status`], and the tenant is told if that undoes an edit.
pub fn set_status(cx: &mut Context<'_>, resource: Resource, object: &Value, status: &Value) {
    cx.maintains(&resource.of(object).part("status"), &json!([object.uid(), status]));
    cx.set_status(resource, object, status);
}

/// Makes, updates or removes a mirror. An object of the tenant's own by that name wins, and then this is false.
pub fn keep(cx: &mut Context<'_>, address: Address, wanted: Option<Value>) -> bool {
    match (cx.get(Side::Tenant, &address), wanted) {
        (Some(own), _) if !is_mirror(&own) => return false,
        (None, Some(wanted)) => drop(ensure(cx, address, None, wanted)),
        // Many fields are immutable, so the mirror is recreated when the host's object is.
        (Some(mirror), Some(wanted)) if mirror.annotation(names::UID) == wanted.annotation(names::UID) => {
            ensure(cx, address, Some(&mirror), wanted);
        }
        (Some(mirror), _) if !mirror.is_terminating() => cx.delete(Side::Tenant, address.resource, &mirror, None),
        _ => {}
    }
    true
}

/// Watches only the fixtures among a resource's objects.
pub fn fixtures(resource: Resource) -> Watch {
    Watch { labels: FIXTURE, ..Watch::new(Side::Tenant, resource) }
}

/// Creates or repairs a fixture in the tenant. Returns whether it was already up to date.
pub fn fix(cx: &mut Context<'_>, address: Address, mut wanted: Value) -> bool {
    merge(&mut wanted, &json!({"metadata": {"labels": {FIXTURE: "true"}}}));
    // One that has lost its label has left the watch.
    let current = cx.get(Side::Tenant, &address).or_else(|| cx.view().live(Side::Tenant, &address));
    ensure(cx, address, current.as_ref(), wanted)
}
