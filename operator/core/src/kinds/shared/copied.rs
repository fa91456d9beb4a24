//! Custom objects that go to the host. A copy may stand for a database, so only its original's deletion deletes it.

use serde_json::{Value, json};
use sublet_crds::ReferredKind;

use super::reporting::set_status;
use super::{created, definition, translate};
use crate::json::Json;
use crate::names;
use crate::patch::with_resource_version;
use crate::resource::{CONFIG_MAP, Key, Resource, SECRET};
use crate::sharing::{Served, Shared};
use crate::sync::{Context, Kind, Side, Verb, Watch, annotations, copy, mirror};

/// Keeps an original until the host's controller has finalized its copy.
pub const FINALIZER: &str = "sublet.dev/copy";

pub fn kind(shared: &Shared) -> Kind {
    let shared = shared.clone();
    Kind::copied(shared.served.resource(), move |cx, key| plan(cx, &shared, key))
}

/// Removes the finalizer from the objects of a resource that is no longer shared.
pub fn retired(served: &Served) -> Kind {
    let resource = served.resource();
    Kind::new(resource.kind, [Watch::each(Side::Tenant, resource)], move |cx, key| let_go(cx, resource, key))
}

fn let_go(cx: &mut Context<'_>, resource: Resource, key: &Key) {
    match cx.get(Side::Tenant, &resource.keyed(key)) {
        Some(object) if is_held(&object) => hold(cx, resource, &object, false),
        Some(object) if mirror::is_mirror(&object) => drop(mirror::keep(cx, resource.keyed(key), None)),
        _ => {}
    }
}

fn is_held(original: &Value) -> bool {
    original.texts("metadata.finalizers").any(|finalizer| finalizer == FINALIZER)
}

fn hold(cx: &mut Context<'_>, resource: Resource, original: &Value, held: bool) {
    let others = original.texts("metadata.finalizers").filter(|finalizer| *finalizer != FINALIZER);
    let finalizers: Vec<_> = others.chain(held.then_some(FINALIZER)).collect();
    let patch = with_resource_version(original, json!({"metadata": {"finalizers": finalizers}}));
    cx.write(Side::Tenant, resource.of(original), Verb::Merge(patch));
}

fn plan(cx: &mut Context<'_>, shared: &Shared, key: &Key) {
    let (resource, is_hosts) = (shared.served.resource(), definition::is_hosts(cx, shared));
    let pair = if is_hosts == Some(false) { None } else { copy::pair(cx, resource, key) };
    let Some((original, copy)) = pair else { return let_go(cx, resource, key) };
    if let Some(original) = &original {
        // Even before the CRD is known, or each start of the syncer would briefly delete Secrets from the host.
        state_uses(cx, shared, original);
        created::state(cx, shared, original);
    }
    if is_hosts.is_none() {
        return;
    }
    // As with PVCs, a copy from before etcd lost its data is kept for an object of the same name to adopt.
    let is_stale = |copy: &Value| {
        (cx.settings.ephemeral || copy.annotation(names::STORE) == Some(cx.store))
            && !predates_restore(cx, copy)
            && original.as_ref().is_none_or(|original| !copy::is_copy_of(copy, original))
    };
    let stale = copy.as_ref().filter(|copy| is_stale(copy));
    match (&original, stale) {
        (_, Some(stale)) => copy::collect(cx, resource, key, original.as_ref(), stale),
        (Some(original), None) if original.is_terminating() => end(cx, shared, original, copy.as_ref()),
        (Some(original), None) => follow(cx, shared, original, copy.as_ref()),
        (None, None) => {}
    }
}

/// A restored etcd keeps its identity, and lacks the originals that were created after its backup.
fn predates_restore(cx: &Context<'_>, copy: &Value) -> bool {
    cx.settings.restored_at.zip(copy.time("metadata.creationTimestamp")).is_some_and(|(at, made)| made <= at)
}

fn state_uses(cx: &mut Context<'_>, shared: &Shared, original: &Value) {
    for reference in &shared.grant.references {
        let resource = match reference.kind {
            ReferredKind::ConfigMap => CONFIG_MAP,
            ReferredKind::Secret => SECRET,
            // These are copied whether they are used or not.
            ReferredKind::Service | ReferredKind::PersistentVolumeClaim | ReferredKind::CustomResource => continue,
        };
        for name in original.each(&reference.path).into_iter().filter_map(Value::as_str) {
            cx.uses(resource.kind, Key::new(original.namespace(), name));
        }
    }
}

fn follow(cx: &mut Context<'_>, shared: &Shared, original: &Value, copy: Option<&Value>) {
    let resource = shared.served.resource();
    let mut blank = copy::blank(cx, resource, original);
    if resource.group() == "route.openshift.io"
        && let Err(reason) = annotations::vet(cx, resource, original, &[].into(), copy, &mut blank)
    {
        cx.warn(resource, original, "Unsupported", &reason);
        return copy.into_iter().for_each(|copy| copy::collect(cx, resource, &Key::of(original), Some(original), copy));
    }
    match translate::object(&shared.grant, cx.settings.id.as_str(), original, blank) {
        Err(reason) => cx.warn(resource, original, "Unsupported", &reason),
        Ok(_) if !is_held(original) => hold(cx, resource, original, true),
        Ok(wanted) => {
            let current = cx.ensure(Side::Host, cx.copy_address(resource, &Key::of(original)), copy, wanted);
            if let Some(copy) = copy.filter(|_| current) {
                let status = copy::status(cx, original, copy);
                set_status(cx, &shared.served, original, &status);
            }
        }
    }
}

fn end(cx: &mut Context<'_>, shared: &Shared, original: &Value, copy: Option<&Value>) {
    let (resource, key) = (shared.served.resource(), Key::of(original));
    match copy.filter(|copy| copy::is_copy_of(copy, original)) {
        Some(copy) if copy.is_terminating() => {
            let status = copy::status(cx, original, copy);
            set_status(cx, &shared.served, original, &status);
        }
        Some(copy) => copy::collect(cx, resource, &key, Some(original), copy),
        None if is_held(original) => {
            // The watch of the host may be failing.
            let live = cx.view().live(Side::Host, &cx.copy_address(resource, &key));
            if live.is_none_or(|live| !copy::is_copy_of(&live, original)) {
                cx.in_order(|cx| {
                    created::remove(cx, shared, original);
                    hold(cx, resource, original, false);
                });
            }
        }
        None => {}
    }
}
