//! Copies a tenant's keys between its prefix in an external etcd and a file.
//!
//! The file is a stored format: a line of JSON for each key, in order, with `key` and `value` in base64. The keys lack
//! the prefix, so that they can be written below another.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use sublet_runtime::backoff;
use sublet_runtime::etcd::{self, Client, Entry};
use tokio::time::sleep;

use crate::invalid::Invalid;
use crate::task::Prefix;

const PAGE_KEYS: usize = 256;
/// These two are well within etcd's default limits. A larger value gets a transaction of its own.
const TRANSACTION_KEYS: usize = 64;
const TRANSACTION_BYTES: usize = 512 << 10;
const ATTEMPTS: u32 = 8;
/// How often a read may begin again because its revision was compacted.
const READS: u32 = 5;
const MALFORMED: Invalid = Invalid("the file's keys cannot be read");

#[derive(Deserialize, Serialize)]
struct Line {
    key: String,
    value: String,
}

/// Logs in again, to the next member, after any failure: a token expires, and with JWTs any change of rights ends it.
pub struct Session<'a> {
    etcd: &'a Prefix,
    password: String,
    /// One for each member, and at least one. The first is in use.
    clients: Vec<Client>,
    /// Since the last request that succeeded.
    failures: u32,
}

impl<'a> Session<'a> {
    pub async fn open(etcd: &'a Prefix, password: String, clients: Vec<Client>) -> Result<Self> {
        ensure!(!clients.is_empty(), "the external etcd has no endpoints");
        let mut session = Self { etcd, password, clients, failures: 0 };
        if let Err(error) = session.log_in().await {
            session.recover(error).await?;
        }
        session.failures = 0;
        Ok(session)
    }

    async fn log_in(&mut self) -> etcd::Result<()> {
        self.clients[0].authenticate(&self.etcd.user, &self.password).await
    }

    /// Returns once the request that failed can be made again.
    async fn recover(&mut self, mut error: etcd::Error) -> Result<()> {
        loop {
            self.failures += 1;
            ensure!(self.failures < ATTEMPTS, "a request to the external etcd failed: {error}");
            sleep(backoff::exponential(Duration::from_millis(250), self.failures, Duration::from_secs(15))).await;
            self.clients.rotate_left(1);
            match self.log_in().await {
                Ok(()) => return Ok(()),
                Err(next) => error = next,
            }
        }
    }

    /// The result of a request, or `None` if it is to be made again.
    async fn settle<T>(&mut self, result: etcd::Result<T>) -> Result<Option<T>> {
        match result {
            Ok(value) => {
                self.failures = 0;
                Ok(Some(value))
            }
            Err(error) => self.recover(error).await.map(|()| None),
        }
    }

    /// Writes the keys of one revision to a file, and returns their number. The file is local, so that a slow upload
    /// does not give etcd the time to compact that revision.
    pub async fn export(&mut self, path: &Path) -> Result<usize> {
        for _ in 0..READS {
            if let Some(count) = self.export_revision(path).await? {
                return Ok(count);
            }
        }
        anyhow::bail!("etcd compacted the revision during each of {READS} reads: raise its --auto-compaction-retention")
    }

    /// `None` if the revision was compacted meanwhile.
    async fn export_revision(&mut self, path: &Path) -> Result<Option<usize>> {
        let (mut file, mut count, mut limit) = (BufWriter::new(File::create(path)?), 0, PAGE_KEYS);
        let (mut next, mut revision) = (Some(Vec::<u8>::new()), None::<String>);
        while let Some(from) = &next {
            let result = self.clients[0].page(&self.etcd.prefix, from, revision.as_deref(), limit).await;
            if matches!(result, Err(etcd::Error::Compacted)) {
                return Ok(None);
            }
            let Some(page) = self.settle(result).await? else {
                // The reply may have been too large.
                limit = (limit / 4).max(1);
                continue;
            };
            for Entry { key, value } in &page.entries {
                let line = Line { key: BASE64_STANDARD.encode(key), value: BASE64_STANDARD.encode(value) };
                writeln!(file, "{}", serde_json::to_string(&line)?)?;
            }
            count += page.entries.len();
            (next, revision, limit) = (page.next, Some(page.revision), (limit * 2).min(PAGE_KEYS));
        }
        file.flush()?;
        Ok(Some(count))
    }

    /// Replaces the keys of the prefix with those of a file. Nothing else may be writing below the prefix.
    pub async fn import(&mut self, path: &Path) -> Result<()> {
        let wanted = check(path)?;
        loop {
            let result = self.clients[0].delete_prefix(&self.etcd.prefix).await;
            if self.settle(result).await?.is_some() {
                break;
            }
        }
        let (mut batch, mut bytes) = (Vec::<Entry>::new(), 0);
        for line in BufReader::new(File::open(path)?).lines() {
            let entry = parse(line?.as_bytes())?;
            let size = entry.key.len() + entry.value.len();
            if !batch.is_empty() && (batch.len() == TRANSACTION_KEYS || bytes + size > TRANSACTION_BYTES) {
                self.put(&std::mem::take(&mut batch)).await?;
                bytes = 0;
            }
            bytes += size;
            batch.push(entry);
        }
        self.put(&batch).await?;
        // A deletion that timed out may have been applied later than the one that took its place.
        let found = loop {
            let result = self.clients[0].count(&self.etcd.prefix).await;
            if let Some(found) = self.settle(result).await? {
                break found;
            }
        };
        ensure!(found == wanted, "the prefix has {found} keys after {wanted} were written");
        Ok(())
    }

    async fn put(&mut self, entries: &[Entry]) -> Result<()> {
        loop {
            let result = self.clients[0].put_all(&self.etcd.prefix, entries).await;
            if self.settle(result).await?.is_some() {
                return Ok(());
            }
        }
    }
}

fn parse(line: &[u8]) -> Result<Entry, Invalid> {
    let Line { key, value } = serde_json::from_slice(line).map_err(|_| MALFORMED)?;
    let decode = |text: &str| BASE64_STANDARD.decode(text).map_err(|_| MALFORMED);
    Ok(Entry { key: decode(&key)?, value: decode(&value)? })
}

/// Gives each key of a file with its value.
pub fn scan(path: &Path, mut visit: impl FnMut(&[u8], Option<&[u8]>) -> Result<()>) -> Result<()> {
    for line in BufReader::new(File::open(path)?).split(b'\n') {
        let Entry { key, value } = parse(&line?)?;
        visit(&key, Some(&value))?;
    }
    Ok(())
}

/// The number of keys in a file. It fails unless there are some, and all can be written.
pub fn check(path: &Path) -> Result<usize> {
    let (mut count, mut last) = (0, None::<Vec<u8>>);
    for line in BufReader::new(File::open(path)?).split(b'\n') {
        let key = Some(parse(&line?)?.key);
        // etcd refuses a transaction that has a key twice.
        ensure!(last < key, MALFORMED);
        (count, last) = (count + 1, key);
    }
    ensure!(count > 0, MALFORMED);
    Ok(count)
}

#[cfg(test)]
mod tests;
