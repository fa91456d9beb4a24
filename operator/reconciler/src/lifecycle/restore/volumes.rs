//! Which of etcd's PVCs hold data, and which PVCs one pod can mount together.

use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim};
use sublet_core::resource::Key;
use sublet_crds::BackupDestination;

use crate::history::ReadError;
use crate::kinds::Kind;
use crate::lifecycle::retention;
use crate::observe::Observed;
use crate::pods::{ETCD, PodExt, can_mount, is_running};

pub const SKIP_SAVE: &str = "To restore without saving the present objects, set skipSave";

pub fn first_pvc(observed: &Observed<'_>) -> Option<PersistentVolumeClaim> {
    observed.get(&observed.names.pvc(0))
}

/// What stands for a PVC's data: the name of its PV, or until it has one its own UID.
pub fn identity(pvc: &PersistentVolumeClaim) -> &str {
    retention::volume_name(pvc).unwrap_or(pvc.uid())
}

pub fn first_volume(observed: &Observed<'_>) -> String {
    first_pvc(observed).as_ref().map(identity).unwrap_or_default().to_owned()
}

fn phase(pvc: &PersistentVolumeClaim) -> Option<&str> {
    pvc.status.as_ref()?.phase.as_deref()
}

pub fn is_lost(pvc: &PersistentVolumeClaim) -> bool {
    phase(pvc) == Some("Lost")
}

/// The members whose PVCs a pod can still mount. Those most likely to have the latest data come first.
pub fn members_with_data(observed: &Observed<'_>) -> Vec<usize> {
    let is_bound =
        |pvc: PersistentVolumeClaim| !pvc.is_terminating() && !matches!(phase(&pvc), Some("Pending" | "Lost"));
    let mut members: Vec<usize> = (0..observed.etcd_size()).collect();
    members.retain(|member| observed.get::<PersistentVolumeClaim>(&observed.names.pvc(*member)).is_some_and(is_bound));
    members.sort_by_key(|member| {
        let pod = observed.control_plane.replicas.get(*member).and_then(Option::as_ref);
        let runs_etcd = pod.and_then(|pod| pod.container_status(ETCD)).is_some_and(is_running);
        (!pod.is_some_and(PodExt::is_serving), !runs_etcd)
    });
    members
}

/// A pod that mounts PVs of two zones would stay Pending, with the tenant stopped.
pub fn are_apart(observed: &Observed<'_>, claims: &[Key]) -> Result<bool, ReadError> {
    let mut pvs: Vec<PersistentVolume> = Vec::new();
    for key in claims {
        if let Some(name) = observed.read::<PersistentVolumeClaim>(key)?.as_ref().and_then(retention::volume_name) {
            pvs.extend(observed.read::<PersistentVolume>(&Key::new("", name))?);
        }
    }
    Ok(!pvs.is_empty() && !observed.list_json::<Node>().any(|node| pvs.iter().all(|pv| can_mount(node, pv))))
}

/// Whether the destination is a PVC that is apart from the member's.
pub fn is_out_of_reach(
    observed: &Observed<'_>,
    destination: &BackupDestination,
    member: usize,
) -> Result<bool, ReadError> {
    let (Some(backups), names) = (&destination.volume, &observed.names) else { return Ok(false) };
    are_apart(observed, &[Key::new(&names.key.namespace, &backups.claim_name), names.pvc(member)])
}

pub fn obstacle_to_saving(
    observed: &Observed<'_>,
    destination: &BackupDestination,
    member: usize,
) -> Result<Option<String>, ReadError> {
    Ok(is_out_of_reach(observed, destination, member)?.then(|| {
        format!(
            "no node can mount both the backups' PVC and that of etcd's member {member}, to save its data. {SKIP_SAVE}"
        )
    }))
}
