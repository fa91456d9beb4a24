//! What the operator and a Job tell each other about the data in a tenant's volumes, which restic copies.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;
use serde::{Deserialize, Serialize};
use sublet_core::names::hash;

use crate::archive;

/// Where a Job serves the repository.
pub const REPOSITORY_PORT: u16 = 8443;
/// The variables of that Job, each with its entry in a Secret that is made for this one Job.
pub const SESSION_VARIABLES: [(&str, &str); 4] = [
    ("SUBLET_SESSION_AUTHORITY", "ca.crt"),
    ("SUBLET_SESSION_CERTIFICATE", "server.crt"),
    ("SUBLET_SESSION_KEY", "server.key"),
    ("SUBLET_SESSION_SECRET", "secret"),
];

/// A PVC whose data a backup has. This is part of the stored format.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SavedVolume {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The ID of restic's snapshot, which has the files under `/data`.
    pub snapshot: String,
    pub storage_class: String,
    pub capacity: String,
    pub access_modes: Vec<String>,
    /// Where a pod had it mounted. Volumes of one node are restored together, since one pod may need several.
    pub node: String,
    pub owner: Owner,
}

/// Who that pod ran as. restic runs as the same where it cannot be root.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub user: Option<i64>,
    pub group: Option<i64>,
    pub fs_group: Option<i64>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Serve {
    /// What the Job and its clients are labelled with.
    pub run: String,
    /// The VirtualCluster whose repository it is, as `namespace/name`. For reading, the file says that.
    pub cluster: String,
    pub access: Access,
}

/// What restic may do.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Access {
    Read,
    /// It can add, and remove nothing but locks.
    Append,
    /// It can remove data too, but no snapshot or key.
    Prune,
}

/// The line that a Job logs once it serves. It is too long for a termination message, and comes too early.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Greeting {
    /// Whether the repository has yet to be initialised.
    pub is_new: bool,
    /// Those of the file that is read.
    pub volumes: Vec<SavedVolume>,
    sealed_password: String,
}

impl Greeting {
    pub(crate) fn new(password: &str, secret: &str, is_new: bool, volumes: Vec<SavedVolume>) -> Result<Self> {
        let sealed_password = BASE64_STANDARD.encode(archive::encrypt(secret, password, Vec::new())?.finish()?);
        Ok(Self { is_new, volumes, sealed_password })
    }

    /// restic's password, for whoever has the Job's own `secret`.
    pub fn password(&self, secret: &str) -> Option<String> {
        String::from_utf8(archive::decrypt_line(secret, &BASE64_STANDARD.decode(&self.sealed_password).ok()?).ok()?)
            .ok()
    }
}

/// It goes to the workload namespace, so it must open neither a backup's file nor another tenant's repository.
pub(crate) fn password(key: &str, cluster: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, key.trim().as_bytes());
    hex::encode(hmac::sign(&key, format!("restic:{cluster}").as_bytes()))
}

/// The repository's folder at the destination. A new key gets a new one, since it cannot open the old.
pub(crate) fn folder(key: &str, cluster: &str) -> String {
    format!("volumes/{}_{}", cluster.replace('/', "_"), hash(&[&password(key, cluster)]))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "0123456789abcdef0123456789abcdef";

    #[test]
    fn the_password_is_what_the_manuals_openssl_command_gives() {
        assert_eq!(
            password(&format!("{KEY}\n"), "team/dev"),
            "0c106032673a86c4c93e7ef4d5cfb329ef33c97293fb194c877b32580724ba4e"
        );
    }

    #[test]
    fn a_greeting_gives_the_password_only_for_its_own_secret() {
        let greeting = Greeting::new("word", KEY, false, Vec::new()).unwrap();
        assert_eq!(greeting.password(KEY).as_deref(), Some("word"));
        assert_eq!(greeting.password(&KEY.replace('0', "1")), None);
    }
}
