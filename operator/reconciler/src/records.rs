//! What annotations on the workload namespace record. These are stored formats.
//!
//! The VirtualCluster's admin cannot write to that namespace. Should it be deleted, the next one gets them from the CA
//! Secret.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, PersistentVolumeClaim};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sublet_backup::Outcome;
use sublet_core::names::{TenantId, hash};
use sublet_core::report::Problem;
use sublet_crds::{BackupDestination, ExternalEtcd, VirtualClusterSpec};

use crate::kinds::Kind;
use crate::write::Write;

pub const RESTORE: &str = "sublet.dev/restore";
pub const EXTERNAL_ETCD: &str = "sublet.dev/external-store";

/// A restore's progress. It keeps a retained tenant from a second restore when its VirtualCluster is applied again.
/// It is on the workload namespace, the CA Secret and each of etcd's PVCs, so that it lives for as long as any of the
/// data. With an external etcd, the Secret that has the data's encryption key takes the PVCs' place.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RestoreRecord {
    /// The [`RestoreRequest::id`] of the request that has been carried out, for as long as the spec names it.
    pub done: String,
    pub restored_at: Option<Timestamp>,
    /// While there is one, the tenant is stopped.
    pub attempt: Option<RestoreAttempt>,
    /// The ID of a request that was refused or has failed, and why. It is not carried out while the spec names it,
    /// whatever changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused: Option<(String, Problem)>,
    /// What the last restore replaced. It stays when the spec no longer names that restore.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub saved: Option<Saved>,
    /// How many volumes the last restore put in place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volumes: Option<usize>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Saved {
    /// As the request that brings it back.
    File(Box<RestoreRequest>),
    /// Why there is no file.
    Nothing(String),
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RestoreAttempt {
    pub request: RestoreRequest,
    pub checksum: String,
    pub began: Timestamp,
    #[serde(default)]
    pub stage: RestoreStage,
    /// Whether the stage's Job has been seen, so that one that is gone is not taken for one that is yet to be created.
    #[serde(default)]
    pub had_job: bool,
    /// Identifies the volume that the first member had when the stage began.
    #[serde(default)]
    pub first_volume: String,
    /// How many filled volumes are put in place after the swap.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volumes: Option<usize>,
    /// Where the old data is saved, or is going to be.
    pub saved: Option<Saved>,
}

/// Each has a Job. Only the last changes what etcd reads. An external etcd counts as one member, whose `Prepare` only
/// hands over the encryption key, and whose `Swap` writes the keys.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum RestoreStage {
    /// Saves the data of `member` or, if it has none, of the first of `others` that has.
    Save { member: usize, others: Vec<usize> },
    /// Checks the data of the member to recover from.
    Check(usize),
    /// Builds the new data directory on the first member's PV, beside the old one.
    #[default]
    Prepare,
    /// Puts it in the old one's place. It has the outcome of `Prepare`.
    Swap(Box<Outcome>),
}

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RestoreRequest {
    /// Empty with `from_member` or `undo`, as is the destination. With a file, an empty destination is the class's.
    pub file: String,
    pub destination: BackupDestination,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_member: Option<usize>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub undo: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skip_save: bool,
}

impl RestoreRecord {
    pub fn on(namespace: Option<&Namespace>, pvcs: &[PersistentVolumeClaim]) -> Self {
        let own = namespace.and_then(|namespace| namespace.annotation(RESTORE));
        own.map_or_else(|| pvcs.iter().find_map(Self::copied_to), |text| serde_json::from_str(text).ok())
            .unwrap_or_default()
    }

    /// Others can write such an object, so it may say what is over, but never that a restore is under way.
    fn copied_to<K: Kind>(object: &K) -> Option<Self> {
        Some(Self { attempt: None, ..serde_json::from_str(object.annotation(RESTORE)?).ok()? })
    }

    /// The request that names the file, which an undo does not do itself.
    pub fn source<'a>(&'a self, request: &'a RestoreRequest) -> &'a RestoreRequest {
        match &self.saved {
            Some(Saved::File(saved)) if request.undo => saved.as_ref(),
            _ => request,
        }
    }

    pub fn write(&self, namespace: &Namespace) -> Write {
        Write::patch_version(namespace, json!({"metadata": {"annotations": {RESTORE: json!(self).to_string()}}}))
    }

    /// The write that gives both objects the record, unless they have it.
    pub fn duplicate(namespace: &Namespace, other: &impl Kind) -> Option<Write> {
        let patch = |text: &str| json!({"metadata": {"annotations": {RESTORE: text}}});
        match (namespace.annotation(RESTORE), other.annotation(RESTORE)) {
            (Some(text), copy) => (copy != Some(text)).then(|| Write::patch_version(other, patch(text))),
            (None, _) => Self::copied_to(other).map(|record| record.write(namespace)),
        }
    }
}

impl RestoreRequest {
    pub fn of(spec: &VirtualClusterSpec) -> Option<Self> {
        let restore = spec.backups.restore.as_ref()?;
        let request = Self {
            from_member: restore.from_member.and_then(|member| usize::try_from(member).ok()),
            undo: restore.undo == Some(true),
            skip_save: restore.skip_save == Some(true),
            ..Self::default()
        };
        if restore.file.is_empty() {
            return (request.undo || request.from_member.is_some()).then_some(request);
        }
        let destination = restore.destination.as_ref().or(spec.backups.destination.as_ref());
        Some(Self { file: restore.file.clone(), destination: destination.cloned().unwrap_or_default(), ..request })
    }

    /// Requests with the same ID are carried out once. No file's name has a colon.
    pub fn id(&self) -> String {
        match self.from_member {
            Some(member) => format!("member:{member}"),
            None if self.undo => "undo:".into(),
            None => self.file.clone(),
        }
    }
}

/// A tenant's user in a shared etcd. It is recorded for as long as that etcd may hold anything of the tenant's, so that
/// this can be removed when the class is gone.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct EtcdAccount {
    pub etcd: ExternalEtcd,
    /// The name of the user and of its role, and the common name of its certificate.
    pub user: String,
}

impl EtcdAccount {
    pub fn on(object: &impl Kind) -> Option<Self> {
        serde_json::from_str(object.annotation(EXTERNAL_ETCD)?).ok()
    }

    /// etcd cannot revoke a certificate, so a later tenant of the same name must be another user.
    pub fn wanted(etcd: &ExternalEtcd, namespace: &Namespace) -> Self {
        let new = || format!("{}-{}", namespace.name(), hash(&[namespace.uid()]));
        Self { etcd: etcd.clone(), user: Self::on(namespace).map_or_else(new, |recorded| recorded.user) }
    }

    /// A second user with the same role. Jobs use etcd's JSON gateway, where a user needs a password.
    pub fn backup_user(&self) -> String {
        format!("{}-backup", self.user)
    }

    pub fn write(account: Option<&Self>, namespace: &Namespace) -> Write {
        let annotations = json!({EXTERNAL_ETCD: account.map(|account| json!(account).to_string())});
        Write::patch(namespace.address(), json!({"metadata": {"uid": namespace.uid(), "annotations": annotations}}))
    }

    /// The prefix of the tenant's keys in etcd. The API server adds a slash.
    pub fn prefix(id: &TenantId) -> String {
        format!("/sublet/{id}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control_plane::tests::typed;

    #[test]
    fn a_stored_record_is_still_understood() {
        let request = json!({"file": "b", "destination": {"keySecretName": "k", "volume": {"claimName": "c"}}});
        let attempt = json!({"request": request, "checksum": "00", "began": "2026-01-02T00:00:00Z"});
        let stored = json!({"done": "a", "restoredAt": "2026-01-01T00:00:00Z", "attempt": attempt}).to_string();
        let record =
            RestoreRecord::on(Some(&typed(json!({"metadata": {"annotations": {"sublet.dev/restore": stored}}}))), &[]);
        assert!(record.done == "a" && record.restored_at.is_some());
        assert_eq!(record.attempt.unwrap().request.file, "b");
    }
}
