//! What a tenant that starts from a backup has left to do once it is Ready.

use sublet_core::reason::Reason;
use sublet_crds::{Conditions, VirtualCluster};

use crate::condition::has_reason;

const NAMESPACE_RESTORED: &str = "NamespaceRestored";
const KEY_ROTATED: &str = "EncryptionKeyRotated";

/// The condition that is not true yet. A rotation restarts the control plane, so no claim is to meet it.
pub fn pending(cluster: &VirtualCluster) -> Option<&'static str> {
    let spec = &cluster.spec;
    let replaces_key = spec.backups.restore.is_some() && spec.control_plane.key_generations.encryption.is_some();
    let steps = [(replaces_key, KEY_ROTATED), (spec.backups.restore_namespace.is_some(), NAMESPACE_RESTORED)];
    steps.into_iter().find(|(is_asked, type_)| *is_asked && !cluster.is_condition_true(type_)).map(|(_, type_)| type_)
}

pub fn is_restoring_namespace(cluster: &VirtualCluster) -> bool {
    cluster.is_condition_true("Ready")
        && has_reason(cluster, NAMESPACE_RESTORED, &[Reason::Verifying, Reason::Restoring])
}

/// Such a restore is not tried again.
pub fn lacks_namespace(cluster: &VirtualCluster) -> bool {
    cluster.spec.backups.restore_namespace.is_some()
        && has_reason(cluster, NAMESPACE_RESTORED, &[Reason::Failed, Reason::BackupRefused, Reason::PartlyRestored])
}
