//! What the operator and a Job's container tell each other.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;
use serde::{Deserialize, Serialize};
use sublet_core::names::hash;
use sublet_crds::BackupDestination;

use crate::archive;
use crate::volumes::{SavedVolume, Serve};

/// The variable with the user's key to the files.
pub const BACKUP_KEY: &str = "SUBLET_BACKUP_KEY";
/// The variable with the key that encrypts the Secrets in the tenant's current etcd.
pub const STORE_KEY: &str = "SUBLET_STORE_KEY";
pub const ETCD_AUTHORITY: &str = "SUBLET_ETCD_AUTHORITY";
pub const ETCD_CERTIFICATE: &str = "SUBLET_ETCD_CERTIFICATE";
pub const ETCD_KEY: &str = "SUBLET_ETCD_KEY";
pub const ETCD_PASSWORD: &str = "SUBLET_ETCD_PASSWORD";
/// These three are those of an admin of the tenant's API.
pub const API_AUTHORITY: &str = "SUBLET_API_AUTHORITY";
pub const API_CERTIFICATE: &str = "SUBLET_API_CERTIFICATE";
pub const API_KEY: &str = "SUBLET_API_KEY";
pub const ACCESS_KEY: &str = "AWS_ACCESS_KEY_ID";
pub const SECRET_KEY: &str = "AWS_SECRET_ACCESS_KEY";
pub const S3_AUTHORITY: &str = "SUBLET_S3_AUTHORITY";
pub const GCS_KEY: &str = "GOOGLE_SERVICE_ACCOUNT_KEY";
pub const AZURE_KEY: &str = "AZURE_STORAGE_ACCOUNT_KEY";

/// Where a destination that is a PVC is mounted.
pub const VOLUME: &str = "/backups";
/// Where the PV of a stopped member is mounted, for a step that reads its data.
pub const MEMBER: &str = "/member";
/// Where an `emptyDir` is mounted, for the keys of a prefix, or a file from which a namespace is restored.
pub const SCRATCH: &str = "/scratch";
/// etcd's database on a member's PV.
pub const DATABASE: &str = "data/member/snap/db";
/// The directory on etcd's PV in which a restore is prepared.
pub const STAGING: &str = "restore";
/// The snapshot in there.
pub const SNAPSHOT: &str = "snapshot.db";
/// What etcdutl makes of it, beside it.
pub const RESTORED: &str = "data";
/// Where a pod that has a member's PV waits for the Job that has a class's destination.
pub const RELAY_PORT: u16 = 2379;
/// The exit code of a failure that a second attempt would meet too.
pub const HOPELESS: i32 = 3;

/// For a request, and for each further piece of its reply.
pub(crate) const TIMEOUT: Duration = Duration::from_mins(5);

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Task {
    pub step: Step,
    pub destination: BackupDestination,
    pub file: String,
    /// At a class's destination: the tenant, as `namespace/name`, whose folder and key are used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
    /// Which of the folder's files are deleted once this one is written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention: Option<Retention>,
    /// Which other tenants' folders are deleted then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deleted: Option<DeletedTenants>,
}

impl Task {
    /// For a step that opens no file.
    pub fn without_file(step: Step) -> Self {
        let destination = BackupDestination::default();
        Self { step, destination, file: String::new(), folder: None, retention: None, deleted: None }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Retention {
    /// This many of the newest stay.
    pub keep: usize,
    /// So do all from this time on, as it is written in a file's name.
    pub since: Option<String>,
}

/// When the folders of a class's deleted tenants expire.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct DeletedTenants {
    pub class: String,
    pub days: u32,
    /// The [`hash`] of each `namespace/name` whose folder stays.
    pub spared: BTreeSet<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Step {
    /// Writes the file, and then deletes the files in `expire`.
    Save { etcd: String, origin: Origin, expire: Vec<String> },
    /// Reads the whole file, and writes nothing.
    Verify,
    /// Puts the file's snapshot on etcd's PV, beside its data directory.
    Fetch { volume: String, checksum: String },
    /// Replaces etcd's data directory with what etcdutl has made of the snapshot. It can be repeated.
    Swap { volume: String },
    /// Writes the file from a stopped member's data. If the member has none, the outcome has no checksum.
    SaveMember { member: usize, origin: Origin },
    /// Fails unless a stopped member has data.
    CheckMember { member: usize },
    /// As `Fetch`, with a stopped member's data in place of a file's.
    CopyMember { member: usize, volume: String },
    /// Does nothing, in a pod that shows that etcdutl runs.
    Nothing,
    /// With `Send`, it takes the place of `Fetch` for a class's destination, which a pod with etcd's PV cannot open.
    Receive { volume: String },
    /// Gives the file's snapshot to the pod that receives it.
    Send { to: IpAddr, checksum: String },
    /// With `SaveOffered`, it takes the place of `SaveMember` likewise.
    Offer { member: usize },
    /// Writes the file from the snapshot that a pod offers.
    SaveOffered { from: IpAddr, origin: Origin },
    /// Creates one namespace of the file in the running tenant. It is not to be repeated.
    Namespace(NamespaceRestore),
    /// Serves restic the tenant's repository, and does not end.
    Serve(Serve),
    /// For a tenant in an external etcd.
    External { etcd: Prefix, step: PrefixStep },
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct NamespaceRestore {
    /// The URL of the tenant's API.
    pub api: String,
    /// The namespace's name in the file, and the one that it gets.
    pub from: String,
    pub to: String,
    /// The new name for each StorageClass that has one.
    pub storage_classes: BTreeMap<String, String>,
    /// The file's, once it has been checked. Without it nothing is created: the step fails if the restore would.
    pub checksum: Option<String>,
}

/// A tenant's part of an external etcd, and the user that has access to only that.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Prefix {
    pub endpoints: Vec<String>,
    pub prefix: String,
    pub user: String,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum PrefixStep {
    /// As [`Step::Save`]. If the prefix has no keys there is no file, and the outcome has no checksum.
    SaveKeys { origin: Origin, expire: Vec<String> },
    /// Logs in to etcd, reads the whole file, and writes nothing.
    VerifyKeys,
    /// Hands over the key to the file's Secrets, and writes nothing.
    FetchKeys { checksum: String },
    /// Replaces the keys of the prefix with the file's. It can be repeated.
    WriteKeys { checksum: String },
}

/// What follows a file's manifest. This is part of the stored format.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Payload {
    /// Of a whole etcd. Files from before the payload was recorded have this.
    #[default]
    Snapshot,
    /// Those of one prefix in an external etcd.
    Keys,
}

/// A user's password in an external etcd. It is derived from a secret of the operator's, so that none has to be stored
/// before the user is made, and it tells nothing about that secret or another user's password.
pub fn etcd_password(secret: &str, user: &str) -> String {
    hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), user.as_bytes()))
}

/// What a backup is of. This is part of the stored format.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Origin {
    /// As `namespace/name`.
    pub cluster: String,
    /// The identity of its etcd.
    pub store: String,
    /// The Kubernetes version.
    pub version: String,
    /// The minor version of its etcd 3. Files from before it was recorded lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etcd_minor: Option<u32>,
    /// The PVCs whose data is in the repository. An outcome has only their number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volumes: Option<Vec<SavedVolume>>,
    /// The PVCs that were picked and could not be saved, as `namespace/name`. An outcome has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    /// The folder of restic's repository, beside the file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
}

/// Whoever can see the pod can read this.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Outcome {
    pub origin: Origin,
    pub payload: Payload,
    pub checksum: String,
    /// In bytes. For a namespace, the number of objects that were created.
    pub size: usize,
    /// How many objects of a namespace were not restored, or do not work.
    pub missing: usize,
    /// The files that were deleted.
    pub expired: Vec<String>,
    pub warning: String,
    /// How many volumes the file has.
    pub volumes: usize,
    /// Whether snapshots were forgotten, whose data still takes space.
    pub needs_prune: bool,
    /// The key to the Secrets in the snapshot, encrypted with the tenant's previous key.
    sealed_key: String,
    key_hash: String,
}

impl Outcome {
    /// Hands the key to the Secrets in a fetched snapshot to whoever has the tenant's `present` one.
    pub(crate) fn with_store_key(self, key: &str, present: &str) -> Result<Self> {
        let sealed_key = BASE64_STANDARD.encode(archive::encrypt(present, key, Vec::new())?.finish()?);
        Ok(Self { sealed_key, key_hash: hash(&[key]), ..self })
    }

    /// The key to the Secrets in a fetched snapshot, given the tenant's `present` one, which may be it already.
    pub fn store_key(&self, present: &str) -> Option<String> {
        if hash(&[present]) == self.key_hash {
            return Some(present.to_owned());
        }
        let key = archive::decrypt_line(present, &BASE64_STANDARD.decode(&self.sealed_key).ok()?).ok()?;
        String::from_utf8(key).ok().filter(|key| BASE64_STANDARD.decode(key).is_ok_and(|bytes| bytes.len() == 32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backups_encryption_key_is_recovered_with_the_previous_key_or_with_itself() {
        let [old, new, other] = [1_u8, 2, 3].map(|byte| BASE64_STANDARD.encode([byte; 32]));
        let outcome = Outcome::default().with_store_key(&new, &old).unwrap();
        assert_eq!(outcome.store_key(&old).as_ref(), Some(&new));
        assert_eq!(outcome.store_key(&new).as_ref(), Some(&new));
        assert_eq!(outcome.store_key(&other), None);
    }
}
