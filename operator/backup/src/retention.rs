//! Which files expire in a tenant's folder at a class's destination.
//!
//! The folder's listing decides. The tenant's admin can create or delete any VirtualClusterBackup, and a new host has
//! none.

use std::io;

use anyhow::Result;
use futures::TryStreamExt;
use object_store::{ObjectStore, ObjectStoreExt};
use serde::Deserialize;
use tokio::task::spawn_blocking;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::archive;
use crate::invalid::Invalid;
use crate::task::{Origin, Retention};

/// The expired files' names must fit in a termination message.
const AT_ONCE: usize = 10;

/// The PVCs that a backup picked, as `namespace/name`.
#[derive(Clone, Debug, Default)]
pub struct Coverage {
    pub saved: Vec<String>,
    pub left_out: Vec<String>,
}

impl Coverage {
    /// Whether it is among the newest `keep` for one of its PVCs. A backup that left that PVC out does not count.
    pub fn is_needed(&self, newer: &[Self], keep: usize) -> bool {
        self.saved.iter().any(|pvc| newer.iter().filter(|other| !other.left_out.contains(pvc)).count() < keep)
    }

    fn of(origin: &Origin) -> Self {
        let saved = origin.volumes.iter().flatten().map(|volume| format!("{}/{}", volume.namespace, volume.name));
        Self { saved: saved.collect(), left_out: origin.left_out.clone() }
    }
}

/// `newest` is the file that has just been written.
pub async fn expired(
    storage: &dyn ObjectStore,
    key: &str,
    (newest, origin): (&str, &Origin),
    retention: &Retention,
) -> Result<Vec<String>> {
    let listing = storage.list_with_delimiter(None).await?;
    let files = earlier(listing.objects.iter().filter_map(|object| object.location.filename()).collect(), newest);
    let mut expired = surplus(&files, retention);
    if origin.volumes.is_some() && !expired.is_empty() {
        let mut newer = vec![Coverage::of(origin)];
        for file in files.iter().rev() {
            let own = coverage(storage, key, file).await?;
            if own.is_needed(&newer, retention.keep) {
                expired.retain(|other| other != file);
            }
            newer.push(own);
        }
    }
    Ok(expired.into_iter().take(AT_ONCE).map(str::to_owned).collect())
}

/// A file that does not open has nothing that could be restored.
async fn coverage(storage: &dyn ObjectStore, key: &str, file: &str) -> Result<Coverage> {
    #[derive(Default, Deserialize)]
    struct Manifest {
        origin: Origin,
    }
    let bytes = StreamReader::new(storage.get(&file.into()).await?.into_stream().map_err(io::Error::other));
    let (key, bytes) = (key.to_owned(), SyncIoBridge::new(bytes));
    match spawn_blocking(move || archive::first_line(&key, bytes)).await? {
        Err(error) if error.is::<Invalid>() => Ok(Coverage::default()),
        line => Ok(Coverage::of(&serde_json::from_slice::<Manifest>(&line?).unwrap_or_default().origin)),
    }
}

/// The time and the etcd in `NAMESPACE_NAME_TIME_HASH_ETCD.sublet`.
fn parse(file: &str) -> Option<(&str, &str)> {
    let [_, _, time, _, etcd] = file.strip_suffix(".sublet")?.split('_').collect::<Vec<_>>()[..] else { return None };
    Some((time, etcd))
}

/// The other files of the same etcd, oldest first. A tenant that came back empty must not push out those of the lost one.
fn earlier<'a>(mut files: Vec<&'a str>, newest: &str) -> Vec<&'a str> {
    let Some((_, own)) = parse(newest) else { return Vec::new() };
    files.retain(|file| *file != newest && parse(file).is_some_and(|(_, etcd)| etcd == own));
    files.sort_unstable();
    files
}

fn surplus<'a>(earlier: &[&'a str], Retention { keep, since }: &Retention) -> Vec<&'a str> {
    let mut files = earlier.to_vec();
    files.truncate(files.len().saturating_sub(keep.saturating_sub(1)));
    files.retain(|file| since.as_deref().is_none_or(|since| parse(file).is_some_and(|(time, _)| time < since)));
    files
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use object_store::memory::InMemory;
    use serde_json::json;

    use super::*;

    const KEY: &str = "0123456789abcdef0123456789abcdef";

    #[test]
    fn a_file_expires_when_it_is_beyond_the_number_and_the_time_and_of_the_same_etcd() {
        let [first, second, third, newest] = [1, 2, 3, 4].map(|day| format!("team_dev_2026010{day}_h_this.sublet"));
        let others = ["team_dev_20250101_h_lost.sublet", "team_dev_20250101_before-restore.sublet", "notes"];
        let files = [&third, &newest, &first, &second].map(String::as_str).into_iter().chain(others).collect();
        let files = earlier(files, &newest);
        let expired = |keep, since: Option<&str>| surplus(&files, &Retention { keep, since: since.map(str::to_owned) });
        assert_eq!(expired(2, None), [first.as_str(), second.as_str()]);
        assert_eq!(expired(1, Some("20260102")), [first.as_str()]);
        assert!(expired(4, None).is_empty() && expired(1, Some("20260101")).is_empty());
    }

    /// Takes a backup, with `keep: 2`, and returns the days of those that it expires.
    async fn back_up(storage: &InMemory, day: u32, saved: &[&str], left_out: &[&str]) -> String {
        let volumes: Vec<_> = saved.iter().map(|name| json!({"namespace": "app", "name": name})).collect();
        let origin = json!({"cluster": "", "store": "", "version": "", "volumes": volumes, "left_out": left_out});
        let mut writer = archive::encrypt(KEY, &json!({"origin": origin}).to_string(), Vec::new()).unwrap();
        writer.write_all(b"a snapshot").unwrap();
        let file = format!("team_dev_{day}_h_this.sublet");
        storage.put(&file.as_str().into(), writer.finish().unwrap().into()).await.unwrap();
        let (origin, retention) = (serde_json::from_value(origin).unwrap(), Retention { keep: 2, since: None });
        let files = expired(storage, KEY, (&file, &origin), &retention).await.unwrap();
        for file in &files {
            storage.delete(&file.as_str().into()).await.unwrap();
        }
        files.iter().map(|file| parse(file).unwrap().0).collect()
    }

    #[tokio::test]
    async fn a_backup_that_left_a_pvc_out_does_not_count_against_those_that_have_its_data() {
        let storage = InMemory::new();
        storage.put(&"team_dev_0_h_this.sublet".into(), "of another key".into()).await.unwrap();
        let mut expired = Vec::new();
        for day in 1..=7 {
            expired.push(if (3..=5).contains(&day) {
                back_up(&storage, day, &["logs"], &["app/block", "app/data"]).await
            } else {
                back_up(&storage, day, &["data", "logs"], &["app/block"]).await
            });
        }
        assert_eq!(expired, ["", "0", "", "", "3", "14", "25"]);
    }
}
