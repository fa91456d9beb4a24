//! PersistentVolumeClaims. The host provisions, and the tenant sees the outcome.

pub mod hosted;
pub mod inline;
mod offered;
pub mod own;
pub mod reclaim;
pub mod state;

use serde_json::{Value, json};
pub use state::LEGACY_CLASS;
use state::{BOUND, POLL, STORAGE, class_name, is_bound, lose, request, with_tenants_conditions};

use super::host_classes;
use super::snapshot::{self, SNAPSHOT};
use crate::json::{Json, merge};
use crate::patch::with_resource_version;
use crate::resource::{Key, NAMESPACE, POD, PV, PVC, STORAGE_CLASS};
use crate::sync::fields::{self, Fields, Newer};
use crate::sync::{Context, Kind, Side, Topic, Verb, annotations, copy, mirror};
use crate::volumes::{self, BOUND_BY_CONTROLLER};
use crate::{names, quantity};

/// Annotation on a copy: what a restored PVC asked for when it adopted the copy. Only another request resizes the copy.
const RESTORED_REQUEST: &str = "sublet.dev/restored-request";
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
pub const HOST_SELECTS_NODE: &str = "the annotation volume.kubernetes.io/selected-node has no effect in a tenant: the host's scheduler chooses the node";
const SOURCES: [&str; 2] = ["spec.dataSource", "spec.dataSourceRef"];

/// Of a PVC that the host provisions. One with a `selector` or a `volumeName` is left to [`own`].
const TABLE: &[Fields] = &[Fields {
    paths: &["spec"],
    passed: "accessModes resources storageClassName volumeAttributesClassName volumeMode",
    translated: "dataSource dataSourceRef",
    refused: &[("selector volumeName", "it could bind a host PV that is someone else's")],
}];

pub const NEWER: &[Newer] = &[Newer { since: 34, paths: &["spec"], name: "volumeAttributesClassName" }];

/// The one refusal that depends on a value, as CEL and as its message.
pub const FOREIGN_SOURCE: (&str, &str) = (
    "!has(object.spec.dataSourceRef) || !has(object.spec.dataSourceRef.namespace) \
     && object.spec.dataSourceRef.kind in ['PersistentVolumeClaim', 'VolumeSnapshot']",
    "spec.dataSourceRef is supported in a tenant only for a PersistentVolumeClaim or VolumeSnapshot of the same namespace",
);

pub fn kind() -> Kind {
    Kind::copied(PVC, plan)
}

fn plan(cx: &mut Context<'_>, key: &Key) {
    let Some((pvc, copy)) = copy::pair(cx, PVC, key) else { return };
    // A PVC from before etcd lost its data was never deleted by a user: keep it for a PVC of the same name to adopt.
    let inherited = copy.as_ref().is_some_and(|copy| copy.annotation(names::STORE) != Some(cx.store));
    match (pvc, copy) {
        (pvc, Some(copy)) if volumes::names_own_pv(&copy) => hosted::follow(cx, key, pvc.as_ref(), &copy),
        (Some(pvc), Some(copy)) if copy::is_copy_of(&copy, &pvc) && own::replaces(cx, &pvc, &copy) => {
            copy::collect(cx, PVC, key, Some(&pvc), &copy);
        }
        (Some(pvc), Some(copy)) if copy::is_copy_of(&copy, &pvc) => {
            state_volume(cx, &pvc, &copy);
            follow(cx, &pvc, &copy);
        }
        (Some(pvc), Some(_)) if inherited && own::needs_own_pv(&pvc) => {
            cx.state(Topic::KeptClaims, key.to_string().into());
            own::bind(cx, &pvc);
        }
        (Some(pvc), Some(copy)) if inherited && may_adopt(&pvc, &copy) => {
            state_volume(cx, &pvc, &copy);
            adopt(cx, &pvc, &copy);
        }
        (None, Some(copy)) if copy.annotation(names::UID) == Some(names::ABANDONED) => {
            copy::collect(cx, PVC, key, None, &copy);
        }
        (_, Some(_)) if inherited => cx.state(Topic::KeptClaims, key.to_string().into()),
        (_, Some(copy)) if reclaim::is_awaited(cx, &copy) => cx.wake_at(cx.now + POLL),
        (pvc, Some(copy)) => copy::collect(cx, PVC, key, pvc.as_ref(), &copy),
        (Some(pvc), None) => without_copy(cx, &pvc),
        (None, None) => {}
    }
}

fn without_copy(cx: &mut Context<'_>, pvc: &Value) {
    if own::bind(cx, pvc) {
        return hosted::create(cx, pvc);
    }
    if is_bound(pvc) {
        lose(cx, pvc);
    } else if !pvc.is_terminating() {
        match translate(cx, pvc) {
            Ok(wanted) => drop(cx.ensure(Side::Host, cx.copy_address(PVC, &Key::of(pvc)), None, wanted)),
            Err(reason) => cx.warn(PVC, pvc, "Unsupported", &reason),
        }
    }
}

/// `volumeName` is immutable, so after a restore the PV's name in the tenant may not be its name on the host.
fn state_volume(cx: &mut Context<'_>, pvc: &Value, copy: &Value) {
    if is_bound(pvc) {
        let mut fact = pvc.pick(&["metadata.name", "metadata.namespace", "metadata.uid", "status.capacity"]);
        fact.set("spec.volumeName", copy.text("spec.volumeName"));
        cx.state(Topic::Use(PV.kind, Key::new("", pvc.text("spec.volumeName"))), fact);
    }
}

/// A PVC that is about to go would take another PVC's data with it. A restored PVC that a pod owns is about to go: it
/// was replaced after the backup, so that pod has ended.
fn may_adopt(pvc: &Value, copy: &Value) -> bool {
    let is_pods = pvc.items("metadata.ownerReferences").iter().any(|owner| owner["kind"] == POD.kind);
    !(pvc.is_terminating() || copy.is_terminating() || is_pods && is_bound(pvc))
}

fn adopt(cx: &mut Context<'_>, pvc: &Value, copy: &Value) {
    let namespace = cx.view().live(Side::Tenant, &NAMESPACE.at("", pvc.namespace()));
    if namespace.is_none_or(|namespace| namespace.is_terminating()) {
        return;
    }
    let message = "this PVC has the volume of another PVC of its name, which etcd no longer has, with that volume's \
                   data, StorageClass and access modes";
    cx.warn(PVC, pvc, "Adopted", message);
    follow(cx, pvc, copy);
}

fn translate(cx: &Context<'_>, pvc: &Value) -> Result<Value, String> {
    fields::check(TABLE, pvc)?;
    fields::check_skew(NEWER, cx.settings, pvc)?;
    let class = class_name(pvc);
    cx.settings.bounds.storage_classes.check("StorageClass", class.unwrap_or_default())?;
    // The host would say that it has no such class, while the tenant lists it.
    let is_on_host = cx.get(Side::Host, &STORAGE_CLASS.at("", class.unwrap_or_default())).is_some();
    if let Some(reason) = own_class(cx, pvc).filter(|_| !is_on_host) {
        return Err(reason);
    }
    let known = |source: &Value| {
        let of = |resource: crate::resource::Resource| {
            source["kind"] == resource.kind && source.text("apiGroup") == resource.group()
        };
        source.is_null() || !source.has("namespace") && (of(PVC) || of(SNAPSHOT))
    };
    if !SOURCES.iter().all(|path| known(pvc.at(path))) {
        return Err(FOREIGN_SOURCE.1.to_owned());
    }
    if let Some(source) = SOURCES.iter().map(|path| pvc.at(path)).find(|source| source["kind"] == SNAPSHOT.kind) {
        snapshot::check_source(cx, &Key::new(pvc.namespace(), source.text("name")))?;
    }
    for source in SOURCES.iter().map(|path| pvc.at(path)).filter(|source| source["kind"] == PVC.kind) {
        // The host has no copy of it, or under that name the kept copy of another PVC.
        let name = source.text("name");
        if cx.get(Side::Tenant, &PVC.at(pvc.namespace(), name)).is_some_and(|found| own::needs_own_pv(&found)) {
            return Err(format!(
                "the PVC {name} cannot be cloned: only the host clones, and its PV is the tenant's own"
            ));
        }
    }
    let mut copy = copy::blank(cx, PVC, pvc);
    copy.set("spec", pvc["spec"].clone());
    copy.set("spec.storageClassName", class);
    copy.set("spec.selector", offered::selector(cx, class));
    for path in SOURCES {
        copy.visit(&format!("{path}.name"), &mut |name| copy::rename(pvc.namespace(), name));
    }
    Ok(copy)
}

fn own_class(cx: &Context<'_>, pvc: &Value) -> Option<String> {
    let class = cx.get(Side::Tenant, &STORAGE_CLASS.at("", class_name(pvc)?))?;
    host_classes::own_class(cx, STORAGE_CLASS, &class)
}

/// Tells of what a plain cluster would go by in provisioning this PVC, and the host does not.
fn warn_before_binding(cx: &mut Context<'_>, pvc: &Value, copy: &Value) {
    let defaulted = copy.at("spec.storageClassName").as_str().filter(|_| class_name(pvc).is_none());
    let warnings = [
        own_class(cx, pvc),
        defaulted.map(|class| format!("this PVC has no StorageClass, so the host has given it its default, {class}")),
        pvc.annotation(SELECTED_NODE).map(|_| HOST_SELECTS_NODE.to_owned()),
    ];
    for message in warnings.into_iter().flatten() {
        cx.warn(PVC, pvc, "Unsupported", &message);
    }
}

fn follow(cx: &mut Context<'_>, pvc: &Value, copy: &Value) {
    let is_for_a_mirror = copy.has("spec.volumeName") && copy.annotation(BOUND_BY_CONTROLLER).is_none();
    if !is_bound(pvc) && !is_for_a_mirror {
        warn_before_binding(cx, pvc, copy);
    }
    let class = cx.get(Side::Host, &STORAGE_CLASS.at("", copy.text("spec.storageClassName"))).unwrap_or_default();
    annotations::warn_of_dropped_from_storage(cx, PVC, pvc, &class);
    let wanted = updated(cx, pvc, copy);
    if cx.ensure(Side::Host, PVC.of(copy), Some(copy), wanted) {
        offered::provision(cx, copy, &class);
    }

    if copy.text("status.phase") == "Bound" && !is_bound(pvc) {
        let mut binding = json!({"metadata": {"annotations": {BOUND: "yes"}}});
        if pvc.text("spec.volumeName").is_empty() {
            binding.set("spec.volumeName", copy.text("spec.volumeName"));
            binding.set_annotation(BOUND_BY_CONTROLLER, "yes");
        }
        cx.write(Side::Tenant, PVC.of(pvc), Verb::Merge(with_resource_version(pvc, binding)));
        return;
    }
    let (status, writes) = (with_tenants_conditions(pvc, copy::status(cx, pvc, copy)), cx.plan.chains.len());
    mirror::set_status(cx, PVC, pvc, &status);
    if cx.plan.chains.len() == writes && is_outgrown(pvc, copy) {
        raise_request(cx, pvc, copy);
    }
}

/// What the copy should be, as far as the host lets a PVC change.
fn updated(cx: &Context<'_>, pvc: &Value, copy: &Value) -> Value {
    let mut wanted = copy::blank(cx, PVC, pvc);
    // A default StorageClass can be assigned late, and a PVC can grow. Other fields keep the copy's values.
    wanted.set("spec", pvc["spec"].pick(&["resources", "storageClassName", "volumeAttributesClassName"]));
    let mut kept = vec![
        "spec.accessModes",
        "spec.dataSource",
        "spec.dataSourceRef",
        "spec.selector",
        "spec.storageClassName",
        "spec.volumeMode",
    ];
    if !pvc.has("spec.volumeAttributesClassName") && copy.has("status.currentVolumeAttributesClassName") {
        kept.push("spec.volumeAttributesClassName");
    }
    let asked = request(pvc).text("");
    let is_restored = is_bound(pvc) && !copy::is_copy_of(copy, pvc) || copy.annotation(RESTORED_REQUEST) == Some(asked);
    if is_restored {
        wanted.set_annotation(RESTORED_REQUEST, asked);
    }
    if is_restored || is_outgrown(pvc, copy) {
        wanted.set("spec.resources", copy.at("spec.resources").clone());
    }
    merge(&mut wanted, &copy.pick(&kept));
    wanted
}

/// Whether the PVC asks for less than its copy can be lowered to. Only an expansion that is not done can be taken back.
fn is_outgrown(pvc: &Value, copy: &Value) -> bool {
    quantity::exceeds(request(copy), request(pvc))
        && !quantity::exceeds(request(pvc), &copy.at("status.capacity")[STORAGE])
}

/// Where the tenant's API server would refuse that, `status.capacity` alone has the size.
fn raise_request(cx: &mut Context<'_>, pvc: &Value, copy: &Value) {
    let class = cx.get(Side::Tenant, &STORAGE_CLASS.at("", pvc.text("spec.storageClassName"))).unwrap_or_default();
    if pvc.text("status.phase") == "Bound" && class.is("allowVolumeExpansion") {
        let size = request(copy).text("");
        cx.warn(
            PVC,
            pvc,
            "RequestRaised",
            &format!("its volume has grown to {size}, so its request was raised to that"),
        );
        let patch = with_resource_version(pvc, copy.pick(&["spec.resources.requests"]));
        cx.write(Side::Tenant, PVC.of(pvc), Verb::Merge(patch));
    }
}

#[cfg(test)]
mod tests;
