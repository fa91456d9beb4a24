//! `deletionPolicy: Retain`: etcd's data, the keys and the PVCs outlive their VirtualCluster.
//!
//! etcd's PVC goes with its namespace whether or not the operator is there, so its PV is set to be retained beforehand.
//! The keys and the tenant's PVCs are in other namespaces, and only need to be left alone.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Namespace, ObjectReference, PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec,
    VolumeResourceRequirements,
};
use serde_json::json;
use sublet_core::json::Json;
use sublet_core::names::TENANT;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::Key;
use sublet_crds::{DeletionPolicy, VirtualCluster};

use super::saved_records::{self, RETAINED};
use crate::condition::Condition;
use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::{CONTROL_PLANE, DISCARD_DATA};
use crate::observe::Observed;
use crate::resolve::Config;
use crate::resources::stateful_set::pvc_spec;
use crate::versions::{COMPONENTS, VERSION};
use crate::write::Write;

/// Annotation on etcd's PVC: its PV, once that is set to be retained.
const RETAINED_PV: &str = "sublet.dev/retained-volume";
/// Annotation on such a PV: the reclaim policy that it had.
const OWN_POLICY: &str = "sublet.dev/reclaim-policy";
/// Label on a PV that has outlived a PVC of etcd: the tenant's ID.
pub const RESCUED: &str = "sublet.dev/rescued";

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let mut decision = follow_policy(observed)?;
    if retains(observed) {
        let (pvcs, storage) = (observed.pvcs(), &config.spec.control_plane.storage);
        let is_true = pvcs.iter().all(is_secured) && (!pvcs.is_empty() || storage.ephemeral || storage.external);
        let cause = if storage.ephemeral {
            Reason::Retain.because("the keys and the PVCs will be kept, but etcd is ephemeral")
        } else if is_true {
            Reason::Retain.because("etcd's data, the keys and the PVCs will outlive this VirtualCluster")
        } else {
            Reason::VolumePending.because("etcd's PVC has no PV yet")
        };
        decision.conditions.push(Condition::new("Retained", is_true, cause));
    }
    Ok(decision)
}

fn is_marked(observed: &Observed<'_>) -> bool {
    saved_records::holder(observed).is_some_and(|holder| holder.label(RETAINED).is_some())
}

pub fn retains(observed: &Observed<'_>) -> bool {
    let cluster = &observed.cluster;
    // A class can be deleted before its tenants, and must not take their retention with it.
    let of_class = || observed.class.as_ref().map(|class| class.spec.deletion_policy.unwrap_or(DeletionPolicy::Delete));
    let policy = cluster.spec.deletion_policy.or_else(of_class);
    // A tenant that never started has not adopted an earlier one's data, so its policy does not apply to that.
    let never_started = cluster.is_terminating() && cluster.running_version().is_none();
    let was_admitted = saved_records::holder(observed).is_some() || cluster.running_version().is_some();
    was_admitted && policy == Some(DeletionPolicy::Retain) || is_marked(observed) && (policy.is_none() || never_started)
}

pub fn volume_name(pvc: &PersistentVolumeClaim) -> Option<&str> {
    pvc.spec.as_ref()?.volume_name.as_deref()
}

fn is_secured(pvc: &PersistentVolumeClaim) -> bool {
    volume_name(pvc).is_some() && pvc.annotation(RETAINED_PV) == volume_name(pvc)
}

pub fn claim_ref(pv: &PersistentVolume) -> ObjectReference {
    pv.spec.as_ref().and_then(|spec| spec.claim_ref.clone()).unwrap_or_default()
}

fn retained_pvs(observed: &Observed<'_>) -> Result<Vec<PersistentVolume>, ReadError> {
    let mut pvs = observed.read_list("", &format!("{RETAINED},{TENANT}={}", observed.names.id))?;
    // The host's admin may have given one to someone else.
    pvs.retain(|pv| claim_ref(pv).namespace.as_ref() == Some(&observed.names.key.namespace));
    Ok(pvs)
}

/// Makes the host follow the tenant's policy. The label is set first and removed last, so that no PV is forgotten.
pub fn follow_policy(observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let (mut decision, mut writes) = (Decision::default(), Vec::new());
    let holder = saved_records::holder(observed);
    let (had_version, had_components) =
        (holder.and_then(|holder| holder.annotation(VERSION)), holder.and_then(|holder| holder.annotation(COMPONENTS)));
    // Beside the label is recorded what last wrote to etcd's data.
    let mark = |label: Option<&str>, version: Option<&str>, components: Option<&str>| {
        let had_label = holder.and_then(|holder| holder.label(RETAINED));
        let is_so = [had_label, had_version, had_components] == [label, version, components];
        let metadata = json!({"labels": {RETAINED: label}, "annotations": {VERSION: version, COMPONENTS: components}});
        saved_records::write(observed, &metadata).filter(|_| !is_so)
    };
    let note = |pvc: &PersistentVolumeClaim, pv: Option<&str>| {
        Write::patch(pvc.address(), json!({"metadata": {"uid": pvc.uid(), "annotations": {RETAINED_PV: pv}}}))
    };
    if retains(observed) {
        writes.extend(match observed.running() {
            Some(running) => {
                let components = running.components.map(|components| json!(components).to_string());
                mark(Some("true"), Some(running.kubernetes.as_str()), components.as_deref())
            }
            None => mark(Some("true"), had_version, had_components),
        });
        for pvc in &observed.pvcs() {
            let is_given_up = pvc.annotation(DISCARD_DATA) == Some("true");
            // The first member may have the only data, and a forgotten annotation must not cost that.
            if is_given_up && observed.cluster.is_terminating() && pvc.key() != observed.names.pvc(0) {
                writes.extend(retained_pv(observed, pvc)?.and_then(|pv| set_policy(&pv, None)));
                continue;
            }
            let is_discarded = is_given_up && pvc.is_terminating() && !observed.cluster.is_terminating();
            if is_discarded || is_secured(pvc) {
                continue;
            }
            if let Some(pv) = bound_pv(observed, pvc)? {
                writes.extend(set_policy(&pv, Some(observed.names.id.as_str())));
                writes.push(note(pvc, Some(pv.name())));
            }
        }
    } else if is_marked(observed) {
        writes.extend(
            observed.pvcs().iter().filter(|pvc| pvc.annotation(RETAINED_PV).is_some()).map(|pvc| note(pvc, None)),
        );
        writes.extend(retained_pvs(observed)?.iter().filter_map(|pv| set_policy(pv, None)));
        writes.extend(mark(None, None, None));
    }
    decision.write(observed, writes);
    Ok(decision)
}

/// A PVC can name any PV, so the PV must name the PVC in turn, or be one that was rescued for this tenant.
pub fn bound_pv(observed: &Observed<'_>, pvc: &PersistentVolumeClaim) -> Result<Option<PersistentVolume>, ReadError> {
    let pv = volume_name(pvc).map(|name| observed.read::<PersistentVolume>(&Key::new("", name))).transpose()?;
    Ok(pv.flatten().filter(|pv| match claim_ref(pv).uid {
        Some(uid) => uid == pvc.uid(),
        None => pv.label(RESCUED) == Some(observed.names.id.as_str()),
    }))
}

/// Not one that waits for its next PVC, whose data is still needed.
fn retained_pv(observed: &Observed<'_>, pvc: &PersistentVolumeClaim) -> Result<Option<PersistentVolume>, ReadError> {
    Ok(bound_pv(observed, pvc)?.filter(|pv| pv.label(RETAINED).is_some() && claim_ref(pv).uid.is_some()))
}

/// Gives the PV of a deleted PVC, whose data is not needed, its own policy back. Else it would never be reclaimed, and
/// [`adopt`] would bring an old member back.
pub fn let_go(observed: &Observed<'_>, pvc: &PersistentVolumeClaim) -> Result<Option<Write>, ReadError> {
    if !is_marked(observed) {
        return Ok(None);
    }
    let Some(pv) = retained_pv(observed, pvc)? else { return Ok(None) };
    // The PVC may be going with the whole tenant, and the caches may not know that yet.
    let key = &observed.names.key;
    let stays = observed.read::<Namespace>(&Key::new("", &key.namespace))?.is_some_and(|home| !home.is_terminating())
        && observed.read::<VirtualCluster>(key)?.is_some_and(|cluster| !cluster.is_terminating());
    Ok(set_policy(&pv, None).filter(|_| stays))
}

/// Retains a PV for a tenant, or gives it back its own policy.
fn set_policy(pv: &PersistentVolume, tenant: Option<&str>) -> Option<Write> {
    let present = pv.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref());
    let own = pv.annotation(OWN_POLICY).or(present);
    let policy = if tenant.is_some() { Some("Retain") } else { own };
    let metadata = json!({"labels": {RETAINED: tenant.map(|_| "true"), TENANT: tenant}, "annotations": {OWN_POLICY: tenant.and(own)}});
    let patch = json!({"metadata": metadata, "spec": {"persistentVolumeReclaimPolicy": policy}});
    (tenant.is_none() || pv.label(TENANT) != tenant || present != policy).then(|| Write::patch_version(pv, patch))
}

/// Binds the PVs that an earlier VirtualCluster of this name left, before empty ones are provisioned in their place.
/// Returns what blocks that.
pub fn adopt(
    config: &Config<'_>,
    observed: &Observed<'_>,
    decision: &mut Decision,
) -> Result<Option<Problem>, ReadError> {
    if observed.control_plane.set.is_some() || !is_marked(observed) {
        return Ok(None);
    }
    // A PVC that was replaced has left an older PV behind.
    let mut pvs = retained_pvs(observed)?;
    pvs.sort_by_key(Kind::created);
    let newest: BTreeMap<_, _> = pvs.into_iter().map(|pv| (claim_ref(&pv).name.unwrap_or_default(), pv)).collect();
    let mut writes = Vec::new();
    for (name, pv) in newest {
        let key = Key::new(&config.names.key.namespace, &name);
        match observed.read::<PersistentVolumeClaim>(&key)? {
            None => {}
            Some(pvc) if volume_name(&pvc) == Some(pv.name()) && !pvc.is_terminating() => continue,
            Some(pvc) => {
                let message =
                    format!("the retained PV {} cannot be bound until {} is deleted", pv.name(), pvc.address());
                return Ok(Some(Reason::VolumePending.because(message)));
            }
        }
        // Without the UID of its old PVC, the PV waits for a PVC of that name and for no other.
        writes.push(Write::patch_version(&pv, json!({"spec": {"claimRef": {"uid": null, "resourceVersion": null}}})));
        writes.push(Write::create(&claim_for(config, key, pv)));
    }
    Ok(decision.try_write(observed, writes).map(|failure| failure.problem()))
}

/// A PVC for an existing PV, of that PV's size. Kubernetes expands a PV only when a bound PVC asks for more than it did.
pub fn claim_for(config: &Config<'_>, key: Key, pv: PersistentVolume) -> PersistentVolumeClaim {
    let (volume_name, held) = (Some(pv.name().to_owned()), pv.spec.unwrap_or_default());
    let resources = Some(VolumeResourceRequirements { requests: held.capacity, limits: None });
    let storage_class_name = Some(held.storage_class_name.unwrap_or_default());
    let spec = PersistentVolumeClaimSpec { volume_name, storage_class_name, resources, ..pvc_spec(config) };
    PersistentVolumeClaim { metadata: config.metadata(CONTROL_PLANE, key), spec: Some(spec), status: None }
}
