use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::NAME_PATTERN;

const FILE_PATTERN: &str = r"^[A-Za-z0-9][-A-Za-z0-9._]{0,199}$";
const ENDPOINT_PATTERN: &str = r"^https?://([A-Za-z0-9][-A-Za-z0-9.]{0,252}|\[[0-9a-fA-F:]{2,39}\])(:[0-9]{1,5})?$";
const PREFIX_PATTERN: &str = r"^([A-Za-z0-9][-A-Za-z0-9._]{0,62}/?){1,8}$";
const NAMESPACE_PATTERN: &str = r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$";
const REGION_PATTERN: &str = r"^[-A-Za-z0-9]{1,63}$";

/// One backup of a VirtualCluster's objects. Deleting it leaves its file in place.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(group = "sublet.dev", version = "v1alpha1", kind = "VirtualClusterBackup", namespaced)]
#[kube(doc = "One backup of a VirtualCluster's objects. Deleting it leaves its file in place.")]
#[kube(status = "VirtualClusterBackupStatus", shortname = "vcbackup", category = "sublet")]
#[kube(
    printcolumn = r#"{"name":"Cluster","type":"string","jsonPath":".spec.clusterName"}"#,
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"File","type":"string","jsonPath":".status.file"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message","priority":1}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self == oldSelf",
    "message": "a backup is taken once, so its spec cannot change",
}]))]
pub struct VirtualClusterBackupSpec {
    /// The VirtualCluster in this namespace.
    #[schemars(pattern(NAME_PATTERN))]
    pub cluster_name: String,
    /// Where the file goes. Default: the VirtualCluster's `backups.destination`, or else its class's.
    pub destination: Option<BackupDestination>,
}

impl crate::Conditions for VirtualClusterBackup {
    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }
}

/// The result of the backup. It follows kstatus.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VirtualClusterBackupStatus {
    /// The generation of the spec that the conditions describe.
    pub observed_generation: i64,
    /// `Ready` once the file is written, `Reconciling` until then, and `Stalled` if it never will be.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The file's name at the destination, which a restore asks for.
    pub file: Option<String>,
    /// The file's SHA-256.
    pub checksum: Option<String>,
    /// The file's size.
    pub size_bytes: Option<i64>,
    /// When the file was complete.
    pub completed_at: Option<Time>,
    /// The tenant's Kubernetes version.
    pub version: Option<String>,
    /// The identity of the tenant's etcd data: the UID of its `kube-system` Namespace.
    pub store: Option<String>,
    /// What the backup does not include.
    pub not_included: Option<String>,
    /// Each PVC that the VirtualCluster's `backups.volumes` picks.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<crate::VolumeBackupStatus>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Backups {
    /// Where this tenant's backups go. Default: the class's destination, if it has one.
    pub destination: Option<BackupDestination>,
    /// When to take a backup, as five cron fields or a word such as `@daily`. Default: the class's, or never.
    #[schemars(length(max = 100))]
    pub schedule: Option<String>,
    /// The time zone of the schedule, its own or the class's, such as `Europe/Berlin`. Default: the class's for the
    /// class's schedule, or `UTC`.
    #[schemars(length(max = 64))]
    pub time_zone: Option<String>,
    /// How many scheduled backups to keep. Older ones are deleted, with their files. Default: the class's, or 7.
    #[schemars(range(min = 1, max = 1000))]
    pub keep: Option<u32>,
    /// Saves the data in the tenant's PVCs too. Default: the class's, or only objects are saved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volumes: Option<crate::BackupVolumes>,
    /// Replaces all of the tenant's objects, once. To ask again for what was restored, refused or has failed, remove
    /// `restore` and add it. Default: none.
    pub restore: Option<BackupRestore>,
    /// Creates one namespace of a backup in the running tenant, once. To ask again, remove it and add it. Default: none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore_namespace: Option<BackupNamespaceRestore>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupNamespaceRestore {
    /// The backup's `status.file`.
    #[schemars(pattern(FILE_PATTERN))]
    pub file: String,
    /// Where the file is. Default: `backups.destination`, or else the class's.
    pub destination: Option<BackupDestination>,
    /// The namespace in the backup.
    #[schemars(pattern(NAMESPACE_PATTERN))]
    pub name: String,
    /// The namespace to create, which must not exist. Default: `name`.
    #[serde(rename = "as")]
    #[schemars(pattern(NAMESPACE_PATTERN))]
    pub as_name: Option<String>,
    /// The StorageClass to use in place of each that the backup's PVCs name. Default: the same.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub storage_classes: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.file), has(self.fromMember), self.?undo.orValue(false)].exists_one(given, given)",
    "message": "give one of file, fromMember and undo",
}]))]
pub struct BackupRestore {
    /// The backup's `status.file`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(pattern(FILE_PATTERN))]
    pub file: String,
    /// Where the file is. Default: `backups.destination`, or else the class's.
    pub destination: Option<BackupDestination>,
    /// Recovers an etcd that has lost its quorum, from the member with this ordinal. The others' data is discarded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 2))]
    pub from_member: Option<u32>,
    /// Restores the objects that were saved before the last restore. Default: false.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undo: Option<bool>,
    /// Does not save the present objects first, so this restore cannot be undone. Default: false.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skip_save: Option<bool>,
    /// Restores only objects, even if the backup has the data of volumes. Default: false.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skip_volumes: Option<bool>,
    /// For each StorageClass in the backup, the host's that its new volumes get. Default: the one of the same name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 64))]
    pub storage_classes: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.s3), has(self.gcs), has(self.azure), has(self.volume)].exists_one(given, given)",
    "message": "give either s3 or volume, or gcs or azure",
}, {
    "rule": "has(self.volume) || has(self.serviceAccountName) || self.?s3.?credentialsSecretName.hasValue() || self.?gcs.?credentialsSecretName.hasValue() || self.?azure.?credentialsSecretName.hasValue()",
    "message": "give a credentialsSecretName, or a serviceAccountName for workload identity",
}]))]
pub struct BackupDestination {
    /// The Secret in this namespace whose entry `key`, 32 or more random characters, encrypts the files. Keep a copy
    /// elsewhere: nothing can be restored without it.
    #[schemars(pattern(NAME_PATTERN))]
    pub key_secret_name: String,
    /// A bucket of S3-compatible storage.
    pub s3: Option<BackupBucket>,
    /// A bucket of Google Cloud Storage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gcs: Option<BackupGcsBucket>,
    /// A container of Azure Blob Storage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub azure: Option<BackupAzureContainer>,
    /// The ServiceAccount in this namespace that the Jobs run as, for workload identity. It needs the label
    /// `sublet.dev/backups=true`. Default: the namespace's default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(NAME_PATTERN))]
    pub service_account_name: Option<String>,
    /// A PVC.
    pub volume: Option<BackupVolume>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupBucket {
    /// The server, without the bucket, such as `https://s3.eu-west-1.amazonaws.com`.
    #[schemars(pattern(ENDPOINT_PATTERN))]
    pub endpoint: String,
    /// The bucket, which must exist.
    #[schemars(pattern(FILE_PATTERN))]
    pub bucket: String,
    /// The folder in the bucket. Default: none.
    #[schemars(pattern(PREFIX_PATTERN))]
    pub prefix: Option<String>,
    /// The bucket's region. Default: `us-east-1`.
    #[schemars(pattern(REGION_PATTERN))]
    pub region: Option<String>,
    /// The Secret in this namespace with the entries `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, and `ca.crt` if
    /// the server uses a private CA. Default: workload identity.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(pattern(NAME_PATTERN))]
    pub credentials_secret_name: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupGcsBucket {
    /// The bucket, which must exist.
    #[schemars(pattern(FILE_PATTERN))]
    pub bucket: String,
    /// The folder in the bucket. Default: none.
    #[schemars(pattern(PREFIX_PATTERN))]
    pub prefix: Option<String>,
    /// The Secret in this namespace whose entry `GOOGLE_SERVICE_ACCOUNT_KEY` is a key file. Default: workload identity.
    #[schemars(pattern(NAME_PATTERN))]
    pub credentials_secret_name: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupAzureContainer {
    /// The storage account.
    #[schemars(pattern(r"^[a-z0-9]{3,24}$"))]
    pub account: String,
    /// The container, which must exist.
    #[schemars(pattern(r"^[a-z0-9][-a-z0-9]{2,62}$"))]
    pub container: String,
    /// The folder in the container. Default: none.
    #[schemars(pattern(PREFIX_PATTERN))]
    pub prefix: Option<String>,
    /// The Secret in this namespace with the entry `AZURE_STORAGE_ACCOUNT_KEY`. Default: workload identity.
    #[schemars(pattern(NAME_PATTERN))]
    pub credentials_secret_name: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupVolume {
    /// The PersistentVolumeClaim in this namespace.
    #[schemars(pattern(NAME_PATTERN))]
    pub claim_name: String,
}
