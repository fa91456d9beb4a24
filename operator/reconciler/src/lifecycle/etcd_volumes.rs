//! Keeps etcd's data when its PVC is deleted under a live tenant.
//!
//! A finalizer holds the PVC until its PV refers to it by name alone. Kubernetes never reclaims such a PV, and binds it
//! to the next PVC of that name, whether the operator or the StatefulSet's controller creates that.

use k8s_openapi::api::core::v1::{Namespace, PersistentVolume, PersistentVolumeClaim, Pod};
use kube_runtime::events::EventType;
use serde_json::json;
use sublet_core::reason::Reason;
use sublet_core::resource::Key;
use sublet_core::risk::DATA_SAFE;

use super::finalizer::set_finalizer;
use super::retention::{RESCUED, bound_pv, claim_for, claim_ref, let_go, volume_name};
use crate::condition::Condition;
use crate::control_plane::MAX_REPLICAS;
use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::DISCARD_DATA;
use crate::observe::Observed;
use crate::pods::PodExt;
use crate::resolve::Config;
use crate::resources::stateful_set::has_pvcs;
use crate::write::Write;

/// It needs no valid spec. For a paused tenant it only reports, and the finalizer keeps the data.
pub fn decide(observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let (mut decision, mut problem, mut may_stop) = (Decision::default(), None, true);
    let is_paused = observed.cluster.spec.paused;
    for ordinal in 0..MAX_REPLICAS {
        let Some(pvc) = observed.get::<PersistentVolumeClaim>(&observed.names.pvc(ordinal)) else { continue };
        if !pvc.is_terminating() {
            let is_due = volume_name(&pvc).is_some() && !is_paused;
            decision.write(observed, set_finalizer(observed, &pvc.address(), true).filter(|_| is_due));
            continue;
        }
        let is_member = ordinal < observed.etcd_size();
        let pv = if is_member && is_needed(observed, &pvc, ordinal) { bound_pv(observed, &pvc)? } else { None };
        let pv = pv.filter(|pv| !pv.is_terminating());
        let message = pv.as_ref().map(|pv| {
            let next = if is_paused { "once spec.paused is unset" } else { "as the pod restarts" };
            format!("the PVC {} was deleted; its PV {} is kept, and bound again {next}", pvc.name(), pv.name())
        });
        problem = problem.or(message.clone().map(|message| Reason::VolumeDeleted.because(message)));
        if is_paused {
            continue;
        }
        let mut writes = Vec::from_iter(if pv.is_none() { let_go(observed, &pvc)? } else { None });
        if let Some((pv, message)) = pv.filter(|pv| claim_ref(pv).uid.is_some()).zip(message) {
            let (cluster, reason) = (&observed.cluster, Reason::VolumeDeleted.as_str());
            let by_name = json!({"claimRef": {"uid": null, "resourceVersion": null}});
            writes.push(Write::patch_version(
                &pv,
                json!({"metadata": {"labels": {RESCUED: observed.names.id}}, "spec": by_name}),
            ));
            writes.push(Write::event(cluster.address(), cluster.uid(), EventType::Warning, reason, &message));
        }
        writes.extend(set_finalizer(observed, &pvc.address(), false));
        let is_released = writes.is_empty();
        decision.write(observed, writes);
        decision.is_busy = true;
        // A PVC goes only once no pod uses it.
        if let Some(pod) = observed.get::<Pod>(&observed.names.pod(ordinal)).filter(|_| is_released && is_member) {
            let is_its_turn = std::mem::replace(&mut may_stop, false) && others_serve(observed, ordinal);
            let stop = if pod.is_serving() {
                is_its_turn.then(|| Write::evict(&pod))
            } else {
                Some(Write::delete(&pod, None))
            };
            // The PDB may refuse for a while.
            let _ = decision.try_write(observed, stop.filter(|_| !pod.is_terminating()));
        }
    }
    if !observed.pvcs().is_empty() {
        decision.conditions.push(Condition::true_unless(DATA_SAFE, problem));
    }
    Ok(decision)
}

fn others_serve(observed: &Observed<'_>, ordinal: usize) -> bool {
    let serves = |other| observed.get::<Pod>(&observed.names.pod(other)).is_some_and(|pod| pod.is_serving());
    (0..observed.etcd_size()).filter(|other| *other != ordinal).all(serves)
}

/// A member's data is not needed while two others have it. Deleting its PVC is then how to replace that member.
fn is_needed(observed: &Observed<'_>, pvc: &PersistentVolumeClaim, ordinal: usize) -> bool {
    let intact = observed.pvcs().iter().filter(|pvc| !pvc.is_terminating()).count();
    let is_replicated = observed.etcd_size() == MAX_REPLICAS && intact >= 2 && others_serve(observed, ordinal);
    // A namespace's deletion may reach the PVC before the VirtualCluster.
    let home = observed.get::<Namespace>(&Key::new("", &observed.names.key.namespace));
    !is_replicated && pvc.annotation(DISCARD_DATA) != Some("true") && !home.is_some_and(|home| home.is_terminating())
}

/// The PVs that wait for their next PVC.
fn unbound(observed: &Observed<'_>) -> Result<Vec<PersistentVolume>, ReadError> {
    let mut pvs = observed.read_list("", &format!("{RESCUED}={}", observed.names.id))?;
    let home = Some(observed.names.key.namespace.clone());
    pvs.retain(|pv| claim_ref(pv).uid.is_none() && claim_ref(pv).namespace == home && !pv.is_terminating());
    Ok(pvs)
}

/// Creates the next PVC of each such PV. One of the usual size might not fit it, and would get an empty PV.
pub fn rebind(config: &Config<'_>, observed: &Observed<'_>) -> Result<Vec<Write>, ReadError> {
    let mut missing: Vec<_> = (0..observed.etcd_size()).map(|ordinal| config.names.pvc(ordinal)).collect();
    missing.retain(|key| !observed.has::<PersistentVolumeClaim>(key));
    if missing.is_empty() || !has_pvcs(config) || config.cluster.running_version().is_none() {
        return Ok(Vec::new());
    }
    let create = |pv: PersistentVolume| {
        let key = missing.iter().find(|key| claim_ref(&pv).name.as_ref() == Some(&key.name))?;
        Some(Write::create(&claim_for(config, key.clone(), pv)))
    };
    Ok(unbound(observed)?.into_iter().filter_map(create).collect())
}

/// For a tenant that is deleted meanwhile. A PV that refers to the UID of no PVC is reclaimed by its own policy.
pub fn release(observed: &Observed<'_>) -> Result<Vec<Write>, ReadError> {
    let patch = json!({"spec": {"claimRef": {"uid": observed.cluster.uid()}}});
    Ok(unbound(observed)?.iter().map(|pv| Write::patch_version(pv, patch.clone())).collect())
}
