//! The checks that no schema can make. A reconcile makes those of a spec too, in case the webhook was down.

#[cfg(test)]
mod tests;

use futures::future::try_join;
use k8s_openapi::api::core::v1::{Namespace, PersistentVolumeClaim};
use kube::core::DynamicObject;
use kube::core::admission::AdmissionRequest;
use serde_json::{Value, json};
use sublet_core::quantity::exceeds;
use sublet_core::reason::Reason;
use sublet_core::resource::{CLASS, Key, NAMESPACE, VIRTUAL_CLUSTER_CLAIM, VIRTUAL_CLUSTER_POOL};
use sublet_core::schedule::Schedule;
use sublet_core::sleep::parse_schedules;
use sublet_crds::{
    Selector, VirtualCluster, VirtualClusterClaim, VirtualClusterClass, VirtualClusterClassSpec, VirtualClusterPool,
    VirtualClusterSpec,
};
use sublet_runtime::admission::Verdict;
use sublet_runtime::api::Api;

use crate::kinds::{Kind, parse_leniently};
use crate::pools::template;
use crate::records::RestoreRequest;
use crate::resolve::{allowed, backups, parse_selector, quota};
use crate::resources::stateful_set::requested_size;
use crate::store::Store;
use crate::versions::{Request, Running, minor};
use crate::{fleet_upgrade, imposed, oidc};

/// Gives each hostname to one tenant. A syncer sees only its own namespace, so the host asks the operator.
pub fn judge_hostnames(store: &Store, request: &AdmissionRequest<DynamicObject>) -> Verdict {
    let (namespace, is_tenant) =
        (request.namespace.as_deref().unwrap_or_default(), |other: &str| store.cluster_for(other).is_some());
    let verdict =
        store.indexes.hostnames.lock().admit(namespace, &json!(request.object), &json!(request.old_object), &is_tenant);
    verdict.map_or_else(|reason| Verdict::deny(403, &reason), |()| Verdict::Allow)
}

/// Only what has changed is checked: what is stored already must not keep a finalizer from being removed.
pub async fn judge_spec(store: &Store, api: &Api, request: AdmissionRequest<DynamicObject>) -> Verdict {
    let checked = if request.kind.kind == CLASS.kind {
        typed(&request).and_then(|(class, old)| check_class(&class, old.as_ref(), store.host_minor()))
    } else if request.kind.kind == VIRTUAL_CLUSTER_POOL.kind {
        Box::pin(judge_pool(store, api, &request)).await
    } else if request.kind.kind == VIRTUAL_CLUSTER_CLAIM.kind {
        typed(&request).and_then(|(claim, old)| check_claim(store, &claim, old.as_ref()))
    } else {
        Box::pin(judge_cluster(store, api, &request)).await
    };
    checked.map_or_else(|why| Verdict::deny(422, &why), |()| Verdict::Allow)
}

async fn judge_cluster(store: &Store, api: &Api, request: &AdmissionRequest<DynamicObject>) -> Result<(), String> {
    let (cluster, old) = typed::<VirtualCluster>(request)?;
    check_cluster(&cluster, &old.clone().unwrap_or_default())?;
    old.as_ref().map_or(Ok(()), |old| check_restore(&cluster, old))?;
    old.as_ref().map_or(Ok(()), |old| check_size(store, &cluster, &old.spec))?;
    check_bounds(store, api, &cluster, old.as_ref().map(|old| &old.spec)).await
}

/// A template is judged as a new VirtualCluster would be, and a pool whose template has become invalid can shrink.
async fn judge_pool(store: &Store, api: &Api, request: &AdmissionRequest<DynamicObject>) -> Result<(), String> {
    let (pool, old) = typed::<VirtualClusterPool>(request)?;
    if old.is_some_and(|old| old.spec.template == pool.spec.template && old.spec.asleep >= pool.spec.asleep) {
        return Ok(());
    }
    template::check(&pool.spec)?;
    let mut cluster = VirtualCluster::new(&template::tenant_name(&pool, ""), pool.spec.template.spec.clone());
    cluster.metadata.namespace = pool.metadata.namespace;
    let in_template = |why: String| format!("spec.template: {why}");
    check_cluster(&cluster, &VirtualCluster::default()).map_err(in_template)?;
    check_bounds(store, api, &cluster, None).await.map_err(in_template)
}

/// The pool may be applied later. The class's limit then still holds, and shows in `status.expiresAt`.
fn check_claim(store: &Store, claim: &VirtualClusterClaim, old: Option<&VirtualClusterClaim>) -> Result<(), String> {
    let excess = || {
        let asked = claim.spec.ttl_seconds.filter(|_| old.is_none_or(|old| old.spec != claim.spec))?;
        let pool = store.get::<VirtualClusterPool>(&Key::new(&claim.key().namespace, &claim.spec.pool_name))?;
        let name = pool.spec.template.spec.class_name();
        let class = store.get::<VirtualClusterClass>(&Key::new("", name))?;
        let spec = VirtualClusterSpec { ttl_seconds: Some(asked), ..VirtualClusterSpec::default() };
        Some(format!("the class {name} does not allow {}", allowed::excess_ttl(&class.spec, &spec)?))
    };
    excess().map_or(Ok(()), Err)
}

/// The object and the one that it replaces.
fn typed<K: Kind>(request: &AdmissionRequest<DynamicObject>) -> Result<(K, Option<K>), String> {
    let [(object, invalid), (old, was_invalid)] =
        [&request.object, &request.old_object].map(|one| parse_leniently(&json!(one)));
    let object = object.filter(|_| invalid.is_none() || invalid == was_invalid);
    Ok((object.ok_or_else(|| invalid.unwrap_or_default())?, old))
}

fn check_selector(field: &str, written: Option<&Selector>, old: Option<&Selector>) -> Result<(), String> {
    parse_selector(field, written.filter(|_| written != old)).map(drop).map_err(|error| error.to_string())
}

/// Each with its time zone. A zone that comes alone is for the class's schedule.
fn check_schedule(schedule: [Option<&str>; 2], earlier: [Option<&str>; 2]) -> Result<(), String> {
    if schedule != earlier {
        let [cron, zone] = schedule;
        let field = if cron.is_some() { "schedule" } else { "timeZone" };
        Schedule::parse(cron.unwrap_or("@daily"), zone.unwrap_or_default())
            .map_err(|why| format!("spec.backups.{field}: {why}"))?;
    }
    Ok(())
}

fn check_class(class: &VirtualClusterClass, old: Option<&VirtualClusterClass>, host_minor: u32) -> Result<(), String> {
    let (spec, old) = (&class.spec, old.map(|old| old.spec.clone()).unwrap_or_default());
    let [schedule, earlier] =
        [&spec.backups, &old.backups].map(|one| [one.schedule.as_deref(), one.time_zone.as_deref()]);
    check_schedule(schedule, earlier)?;
    if let Some(name) = quota::unknown_names(spec).into_iter().find(|name| !quota::unknown_names(&old).contains(name)) {
        return Err(format!("spec.workloads: a ResourceQuota has no {name}; its names are like requests.cpu and pods"));
    }
    if spec.defaults != old.defaults {
        let in_defaults = |why: String| why.replacen("spec.access", "spec", 1).replacen("spec", "spec.defaults", 1);
        oidc::check(&spec.defaults.oidc, "").map_err(in_defaults)?;
        spec.defaults.sleep.as_ref().map(parse_schedules).transpose().map_err(in_defaults)?;
    }
    if let Some(upgrade) = spec.upgrade.as_ref().filter(|_| spec.upgrade != old.upgrade) {
        fleet_upgrade::Rollout::new(upgrade, spec, host_minor)?;
    }
    if spec.workloads.host_volumes != old.workloads.host_volumes {
        let sample = Key::new("namespace", "name");
        sublet_core::volumes::offer(spec, &sample).map_err(|error| error.to_string())?;
    }
    backups::check_volumes(spec.backups.volumes.as_ref().filter(|_| spec.backups.volumes != old.backups.volumes))?;
    check_selector("spec.namespaceSelector", spec.namespace_selector.as_ref(), old.namespace_selector.as_ref())?;
    check_selector("spec.nodes.selector", spec.nodes.selector.as_ref(), old.nodes.selector.as_ref())?;
    check_selector(
        "spec.controlPlane.nodeSelector",
        spec.control_plane.node_selector.as_ref(),
        old.control_plane.node_selector.as_ref(),
    )
}

fn check_cluster(cluster: &VirtualCluster, old: &VirtualCluster) -> Result<(), String> {
    let (spec, old) = (&cluster.spec, &old.spec);
    if spec.sleep != old.sleep {
        parse_schedules(&spec.sleep)?;
    }
    let [schedule, earlier] =
        [&spec.backups, &old.backups].map(|one| [one.schedule.as_deref(), one.time_zone.as_deref()]);
    check_schedule(schedule, earlier)?;
    backups::check_volumes(spec.backups.volumes.as_ref().filter(|_| spec.backups.volumes != old.backups.volumes))?;
    check_selector("spec.nodes.selector", spec.nodes.selector.as_ref(), old.nodes.selector.as_ref())?;
    check_selector(
        "spec.controlPlane.nodeSelector",
        spec.control_plane.node_selector.as_ref(),
        old.control_plane.node_selector.as_ref(),
    )
}

/// A stall is left to the reconcile, since the same write may be the one that ends it.
fn check_restore(cluster: &VirtualCluster, old: &VirtualCluster) -> Result<(), String> {
    let [asked, earlier] = [cluster, old].map(|one| RestoreRequest::of(&one.spec).map(|request| request.id()));
    let is_paused = cluster.spec.paused || old.spec.paused;
    if is_paused && asked.is_some() && asked != earlier && old.running_version().is_some() {
        return Err("spec.backups.restore: a paused tenant is not restored; unset spec.paused first".into());
    }
    Ok(())
}

/// The PVC counts and not the old spec, so that an expansion which the host refused can be taken back.
fn check_size(store: &Store, cluster: &VirtualCluster, old: &VirtualClusterSpec) -> Result<(), String> {
    let size = cluster
        .spec
        .control_plane
        .storage
        .size
        .as_ref()
        .filter(|size| Some(*size) != old.control_plane.storage.size.as_ref());
    let pvc = store.get::<PersistentVolumeClaim>(&store.names(&cluster.key()).pvc(0)).and_then(|pvc| pvc.spec);
    match size.zip(pvc.as_ref().and_then(requested_size)) {
        Some((size, present)) if exceeds(&json!(present), &json!(size)) => {
            Err(format!("spec.controlPlane.storage.size: etcd's PVC has {}, and a PVC cannot shrink", present.0))
        }
        _ => Ok(()),
    }
}

/// One `kubectl apply` may change a class or a namespace's labels and then rely on it, so a refusal is confirmed with
/// live reads.
async fn check_bounds(
    store: &Store,
    api: &Api,
    cluster: &VirtualCluster,
    old: Option<&VirtualClusterSpec>,
) -> Result<(), String> {
    if old == Some(&cluster.spec) {
        return Ok(());
    }
    let (class, home) = (CLASS.at("", cluster.spec.class_name()), NAMESPACE.at("", &cluster.key().namespace));
    let judge = |found: (Option<Value>, Option<Value>)| Some(within_class(store, cluster, old, &found.0?, &found.1?));
    let cached = judge((store.json(&class), store.json(&home)));
    if cached == Some(Ok(())) {
        return Ok(());
    }
    // A GitOps tool may apply the class later. Until then the tenant is Stalled.
    try_join(api.get(&class), api.get(&home)).await.map_or(cached, judge).unwrap_or(Ok(()))
}

/// Refuses only what this write adds, so that a tenant whose class was tightened can still be edited.
fn within_class(
    store: &Store,
    cluster: &VirtualCluster,
    old: Option<&VirtualClusterSpec>,
    class: &Value,
    home: &Value,
) -> Result<(), String> {
    // A class that cannot be read is its author's mistake, which the tenant's status reports.
    let (Some(class), None) = parse_leniently::<VirtualClusterClass>(class) else { return Ok(()) };
    let (class, spec, home) = (&class.spec, &cluster.spec, Namespace::parse(home).unwrap_or_default());
    let old = old.filter(|old| old.class_name() == spec.class_name());
    let not_allowed = |what: &str| Err(format!("the class {} does not allow {what}", spec.class_name()));
    if !allowed::admits(class, &home) {
        // Further refusals would tell an outsider what the class offers.
        return if old.is_some() {
            Ok(())
        } else {
            let others = allowed::usable_classes(store.list::<VirtualClusterClass>(""), &home);
            not_allowed(&format!("VirtualClusters in {}, by its namespaceSelector; {others}", home.name()))
        };
    }
    let all = |asked: &VirtualClusterSpec| {
        let nowhere = backups::without_destination(&asked.backups, &class.backups);
        let ttl = Vec::from_iter(allowed::excess_ttl(class, asked));
        let (overridden, quota) = (imposed::overridden(asked, &class.defaults), quota::excesses(class, asked));
        [allowed::excesses(class, asked), ttl, allowed::unshared(class, asked), nowhere, overridden, quota].concat()
    };
    let (mut added, earlier) = (all(spec), old.map(all).unwrap_or_default());
    added.retain(|what| !earlier.contains(what));
    if old.is_none_or(|old| old.version != spec.version) {
        added.extend(forbidden_version(store, cluster, class, old.is_some())?);
    }
    if added.is_empty() { Ok(()) } else { not_allowed(&added.join("; nor ")) }
}

/// An error is a version that no tenant of this class can have. Other obstacles are reported in the status.
fn forbidden_version(
    store: &Store,
    cluster: &VirtualCluster,
    class: &VirtualClusterClassSpec,
    was_in_class: bool,
) -> Result<Option<String>, String> {
    let (version, class_name, names) =
        (cluster.spec.version.as_deref(), cluster.spec.class_name(), store.names(&cluster.key()));
    let running =
        Running::or_retained(store.get(&names.key).as_ref(), cluster, store.get(&names.cluster_scoped()).as_ref());
    // One that runs a newer minor version than the host already may still take its patches.
    let running = running.filter(|running| version.is_none_or(|version| minor(&running.kubernetes) == minor(version)));
    let (running, host_minor) = (running.as_ref(), store.host_minor());
    let request = Request { version, class, class_name, running, host_minor, keeps_data: false };
    match request.resolve() {
        Err(problem) if version.is_some() || problem.reason == Reason::NotAllowed => Err(problem.message),
        Err(_) => Ok(None),
        Ok(versions) => {
            // Setting `spec.version` back undoes an upgrade, even if the class has dropped that version since.
            let stays = was_in_class && versions.running.as_ref() == Some(&versions.kubernetes);
            Ok(allowed::forbidden_version(class, host_minor, &versions.kubernetes).filter(|_| !stays))
        }
    }
}
