//! Saves what the workload namespace records of a tenant's data on the CA Secret, and gives it to the next namespace.
//!
//! That namespace can be deleted while the data lives on. The Secret is kept for as long as the data is, which cannot be
//! read without it.

use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::patch::with_resource_version;
use sublet_core::resource::{NAMESPACE, Resource, SECRET};

use crate::decision::Decision;
use crate::observe::Observed;
use crate::records::{EXTERNAL_ETCD, RESTORE, RestoreRecord};
use crate::versions::{COMPONENTS, VERSION};
use crate::write::{Failure, Write};

/// Label on what is to outlive its VirtualCluster, or has: the workload namespace, the CA Secret and etcd's PVs.
pub const RETAINED: &str = "sublet.dev/retained";
/// Annotation on a CA Secret that has records: the UID of the namespace that they are from, or nothing if from none.
/// It tells a record that was removed from one that a new namespace has yet to get.
const SOURCE: &str = "sublet.dev/records-of";

type Records<'a> = [Option<&'a str>; 5];

fn records(object: &Value) -> Records<'_> {
    let [version, components, restore, etcd] =
        [VERSION, COMPONENTS, RESTORE, EXTERNAL_ETCD].map(|key| object.annotation(key));
    [object.label(RETAINED), version, components, restore, etcd]
}

fn replace(resource: Resource, object: &Value, records: Records<'_>, source: Option<&str>) -> Write {
    let [retained, version, components, restore, etcd] = records;
    let annotations =
        json!({VERSION: version, COMPONENTS: components, RESTORE: restore, EXTERNAL_ETCD: etcd, SOURCE: source});
    let patch = json!({"metadata": {"labels": {RETAINED: retained}, "annotations": annotations}});
    Write::patch(resource.of(object), with_resource_version(object, patch))
}

fn namespace<'a>(observed: &'a Observed<'_>) -> Option<&'a Value> {
    observed.json(&NAMESPACE.keyed(&observed.names.cluster_scoped()))
}

fn secret<'a>(observed: &'a Observed<'_>) -> Option<&'a Value> {
    observed.json(&SECRET.keyed(&observed.names.cas()))
}

/// Gives both objects the same records. Returns a failure to hand them to a new namespace, which nothing else may read
/// until then.
pub fn keep(observed: &Observed<'_>, decision: &mut Decision) -> Option<Failure> {
    let (namespace, secret) = namespace(observed).zip(secret(observed))?;
    let (own, saved, source) = (records(namespace), records(secret), secret.annotation(SOURCE));
    let is_new = source.is_some_and(|uid| uid != namespace.uid());
    let all: Records<'_> = std::array::from_fn(|index| own[index].or(saved[index].filter(|_| is_new)));
    let write = if all == own {
        let wanted = own.iter().any(Option::is_some).then(|| namespace.uid());
        (own != saved || source != wanted).then(|| replace(SECRET, secret, own, wanted))
    } else {
        Some(replace(NAMESPACE, namespace, all, None))
    };
    if is_new {
        return decision.try_write(observed, write);
    }
    decision.write(observed, write);
    None
}

/// Keeps the restore's record beside the data too, since the namespace and the CA Secret can be lost together. Returns a
/// failure to hand it to a new namespace.
pub fn keep_beside_data(observed: &Observed<'_>, decision: &mut Decision) -> Option<Failure> {
    let workloads = observed.workloads.as_ref()?;
    let is_external = observed.cluster.spec.control_plane.storage.external;
    let keys = is_external.then(|| observed.get::<Secret>(&observed.names.pki())).flatten();
    let mut writes: Vec<_> =
        observed.pvcs().iter().filter_map(|pvc| RestoreRecord::duplicate(workloads, pvc)).collect();
    writes.extend(keys.and_then(|keys| RestoreRecord::duplicate(workloads, &keys)));
    if namespace(observed)?.annotation(RESTORE).is_none() {
        return decision.try_write(observed, writes.into_iter().next());
    }
    for write in writes {
        decision.write(observed, [write]);
    }
    None
}

/// The object whose records count: the workload namespace or, while there is none, the CA Secret.
pub fn holder<'a>(observed: &'a Observed<'_>) -> Option<&'a Value> {
    namespace(observed).or_else(|| secret(observed))
}

/// A merge patch of the [`holder`]'s metadata.
pub fn write(observed: &Observed<'_>, metadata: &Value) -> Option<Write> {
    let object = holder(observed)?;
    let mut patch = json!({"metadata": metadata});
    patch.set("metadata.uid", object.uid());
    if namespace(observed).is_some() {
        return Some(Write::patch(NAMESPACE.of(object), patch));
    }
    patch.set_annotation(SOURCE, "");
    Some(Write::patch(SECRET.of(object), patch))
}
