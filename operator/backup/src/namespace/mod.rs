//! Restores one namespace of a backup into a tenant that is running.

mod bolt;
mod contents;
mod create;
mod kinds;
mod object;
mod protobuf;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use sublet_runtime::api::{Api, Credentials};

use self::contents::Contents;
use self::create::{Creator, ensure_absent};
use crate::invalid::Invalid;
use crate::task::{NamespaceRestore, Outcome};

const ABSENT: Invalid = Invalid("the backup has no namespace of that name");

/// A file that has been read.
pub struct Opened<'a> {
    /// Where its payload is.
    pub path: &'a Path,
    pub outcome: Outcome,
    /// The key to its Secrets.
    pub key: String,
    /// The namespace's PVCs whose data it has.
    pub filled: BTreeSet<String>,
}

pub async fn restore(restore: &NamespaceRestore, credentials: &Credentials, file: Opened<'_>) -> Result<Outcome> {
    let contents = Contents::of(file.path, file.outcome.payload, &restore.from, file.key)?;
    let namespace = contents.namespace.as_ref().ok_or(ABSENT)?;
    let api = Api::connect(&restore.api, "kubernetes", credentials)?.with_limits(Duration::from_mins(1), 8 << 20);
    ensure_absent(&api, &restore.to).await?;
    if restore.checksum.is_none() {
        return Ok(file.outcome);
    }
    Creator::new(api, restore, &contents, &file.filled).run(namespace, file.outcome).await
}
