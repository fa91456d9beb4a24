use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{NAME_PATTERN, Resources, Selector};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BackupVolumes {
    /// The tenant's PVCs whose data is saved: a label selector, as a string or in structured form. Default: all.
    pub selector: Option<Selector>,
    /// Copies from a CSI snapshot wherever the host can take one. Otherwise the live volume is read. Default: true.
    pub use_snapshots: Option<bool>,
    /// Commands that quiesce an application while its volumes are captured. Default: none.
    #[schemars(length(max = 32))]
    pub hooks: Vec<BackupHook>,
    /// Requests and limits for each pod of restic. Default: requests of 50m CPU and 128Mi.
    pub resources: Option<Resources>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.pre) || has(self.post)",
    "message": "give pre, post or both",
}]))]
pub struct BackupHook {
    /// The pods to run in, if they mount a PVC that is saved: a label selector, as a string or in structured form.
    pub selector: Selector,
    /// The pods' namespace in the tenant. Default: any.
    #[schemars(pattern(NAME_PATTERN))]
    pub namespace: Option<String>,
    /// Default: the pod's only container.
    #[schemars(pattern(NAME_PATTERN))]
    pub container: Option<String>,
    /// The command that runs before the volumes are captured, without a shell. If it fails, so does the backup.
    #[schemars(length(min = 1, max = 64))]
    pub pre: Option<Vec<String>>,
    /// The command that runs afterwards, also if the backup fails or is deleted.
    #[schemars(length(min = 1, max = 64))]
    pub post: Option<Vec<String>>,
    /// How long each command may take. Default: 30.
    #[schemars(range(min = 1, max = 3600))]
    pub timeout_seconds: Option<u32>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeBackupStatus {
    /// The PVC's namespace in the tenant.
    pub namespace: String,
    /// The PVC's name in the tenant.
    pub name: String,
    /// How far its copy has got.
    pub phase: VolumeBackupPhase,
    /// Why it is left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// `Application` if hooks quiesce every pod that mounts it, else `Crash` from a CSI snapshot, else `None`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consistency: Option<String>,
    /// The host's class of the CSI snapshot that it is read from. Without one, the live volume is read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_snapshot_class_name: Option<String>,
    /// The size of its files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size_bytes: Option<i64>,
    /// How much of that has been read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub done_bytes: Option<i64>,
    /// What this backup added to the destination for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub added_bytes: Option<i64>,
    /// The ID of its snapshot in restic's repository.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restic_snapshot: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum VolumeBackupPhase {
    #[default]
    Pending,
    Copying,
    Completed,
    LeftOut,
}
