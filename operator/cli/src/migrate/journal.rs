//! What a migration has done, and all that it needs to go on or back while the source's API is down.
//!
//! It is in Secrets in the operator's namespace. A rollback creates what it says with the admin's rights, so no team
//! may be able to write it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use miniz_oxide::deflate::compress_to_vec_zlib;
use miniz_oxide::inflate::decompress_to_vec_zlib;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::hash;
use sublet_core::patch::with_resource_version;
use sublet_core::resource::{Address, Key, SECRET};
use sublet_runtime::api::{Api, Filter};

use super::inventory::Item;
use super::waiter::delete;

/// Label on the journal's Secrets, and annotation on what a migration creates on the host.
pub const MIGRATION: &str = "sublet.dev/migration";
/// A Secret holds at most a mebibyte.
const PART_SIZE: usize = 900 << 10;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, PartialOrd, Serialize)]
pub enum Step {
    #[default]
    Create,
    Pause,
    Import,
    StopSource,
    StopPods,
    MoveVolumes,
    Services,
    Admission,
    Start,
    Migrated,
    Release,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Undo {
    StopTenant,
    DeleteTenant,
    Restore,
    StartSource,
    CleanUp,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Volume {
    /// vcluster's PVC on the host.
    pub claim: Value,
    /// Its PV's reclaim policy.
    pub policy: String,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Journal {
    /// Marks what this migration has created, so that a rollback deletes nothing else.
    pub id: String,
    /// The step that has begun, and may not have ended.
    pub step: Step,
    pub undo: Option<Undo>,
    pub is_confirmed: bool,
    /// The UID of the source's `kube-system`.
    pub source_uid: String,
    pub excluded_namespaces: Vec<String>,
    pub cluster: Value,
    /// The class and the bootstrap Secret, if the VirtualCluster needs new ones.
    pub prerequisites: Vec<Item>,
    /// The vcluster's StatefulSet or Deployment, unless this is an import.
    pub control_plane: Option<Item>,
    /// The vcluster's Service.
    pub service: Value,
    /// vcluster's pods, Services, Ingresses and routes on the host.
    pub copies: Vec<Item>,
    pub volumes: Vec<Volume>,
    /// The source's objects that are created or completed during the cut-over.
    pub late: Vec<Item>,
    /// The tenant's UID for that of each owner in the source.
    pub uids: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

impl Journal {
    pub fn is_import(&self) -> bool {
        self.control_plane.is_none()
    }

    pub fn vcluster(&self) -> Option<Key> {
        self.control_plane.as_ref().map(|item| Key::of(&item.object))
    }

    pub fn tenant(&self) -> Key {
        Key::of(&self.cluster)
    }

    pub fn owns(&self, object: &Value) -> bool {
        object.annotation(MIGRATION) == Some(self.id.as_str())
    }

    pub fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }
}

pub struct Store {
    host: Api,
    address: Address,
    subject: String,
    /// The first Secret as it was last read or written. It names the others, so one write changes the whole journal.
    head: Option<Value>,
    pub part_size: usize,
}

impl Store {
    pub fn new(host: &Api, home: &str, key: &Key) -> Self {
        let address = SECRET.at(home, &format!("sublet-migration-{}", hash(&[&key.namespace, &key.name])));
        Self { host: host.clone(), address, subject: key.to_string(), head: None, part_size: PART_SIZE }
    }

    fn decode(secret: &Value, entry: &str) -> Result<Vec<u8>> {
        Ok(BASE64_STANDARD.decode(secret["data"][entry].text(""))?)
    }

    fn parts(head: &Value) -> Result<Vec<String>> {
        Ok(String::from_utf8(Self::decode(head, "parts")?)?.split_whitespace().map(str::to_owned).collect())
    }

    pub async fn load(&mut self) -> Result<Option<Journal>> {
        self.head = self.host.get(&self.address).await?;
        let Some(head) = &self.head else { return Ok(None) };
        let read = async {
            let mut bytes = Self::decode(head, "journal")?;
            for name in Self::parts(head)? {
                let part = self.host.get(&SECRET.at(head.namespace(), &name)).await?;
                bytes.extend(Self::decode(&part.with_context(|| format!("its part {name} is missing"))?, "journal")?);
            }
            let text = decompress_to_vec_zlib(&bytes).map_err(|error| anyhow!("{error}"))?;
            anyhow::Ok(serde_json::from_slice(&text)?)
        };
        read.await.map(Some).with_context(|| format!("cannot read the journal in the {}", self.address))
    }

    fn secret(&self, name: &str, data: &Value) -> Value {
        let metadata = json!({"labels": {MIGRATION: self.address.key.name}, "annotations": {MIGRATION: self.subject}});
        SECRET.at(&self.address.key.namespace, name).object(json!({"metadata": metadata, "data": data}))
    }

    /// Fails if another run has written the journal since this one did.
    pub async fn save(&mut self, journal: &Journal) -> Result<()> {
        let bytes = compress_to_vec_zlib(&serde_json::to_vec(journal)?, 3);
        let mut chunks = bytes.chunks(self.part_size).map(|chunk| BASE64_STANDARD.encode(chunk));
        let (first, mut parts) = (chunks.next(), Vec::new());
        for chunk in chunks {
            let part =
                self.secret(&format!("{}-{}", self.address.key.name, hash(&[&chunk])), &json!({"journal": chunk}));
            match self.host.create(&SECRET.of(&part), &part).await {
                Err(error) if error.code() != Some(409) => return Err(error.into()),
                _ => parts.push(part.name().to_owned()),
            }
        }
        // The nonce makes each write a new version, which is how an earlier run learns of this one.
        let [parts, nonce] =
            [parts.join(" "), rand::random::<u64>().to_string()].map(|text| BASE64_STANDARD.encode(text));
        let head = self.secret(&self.address.key.name, &json!({"journal": first, "parts": parts, "nonce": nonce}));
        let written = match &self.head {
            Some(earlier) => self.host.merge(&self.address, &with_resource_version(earlier, head)).await,
            None => self.host.create(&self.address, &head).await,
        };
        let is_contested = written.as_ref().is_err_and(|error| error.code() == Some(409));
        ensure!(!is_contested, "another `sublet migrate` has taken over {}", self.subject);
        let earlier = self.head.replace(written.context("cannot write the journal")?);
        if earlier.is_some_and(|earlier| earlier.text("data.parts") != parts) {
            self.prune().await?;
        }
        Ok(())
    }

    /// Deletes the parts that the head does not name.
    async fn prune(&self) -> Result<()> {
        let Key { namespace, name } = &self.address.key;
        let kept = self.head.as_ref().map(Self::parts).transpose()?.unwrap_or_default();
        for part in self.host.list(SECRET, namespace, Filter::labels(&format!("{MIGRATION}={name}"))).await? {
            if part.name() != name && !kept.iter().any(|kept| kept == part.name()) {
                delete(&self.host, SECRET, &part).await?;
            }
        }
        Ok(())
    }

    pub async fn remove(&mut self) -> Result<()> {
        if let Some(head) = self.head.take() {
            delete(&self.host, SECRET, &head).await?;
        }
        self.prune().await
    }
}
