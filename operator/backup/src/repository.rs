//! A tenant's restic repository, in a folder of its destination.
//!
//! restic has to run where the PVCs are, and no credential of a destination may go there. So a Job serves it this one
//! folder. Beside restic's own files, the empty object `sublet/FILE/ID` says which backup a snapshot belongs to.

mod rest;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use object_store::prefix::PrefixStore;
use object_store::{ObjectMeta, ObjectStore};
use sublet_runtime::server;
use tokio_util::sync::CancellationToken;

use crate::invalid::Invalid;
use crate::objects::{exists, list, remove};
use crate::task::{Origin, Outcome};
use crate::volumes::{self, Access, Greeting, REPOSITORY_PORT, SESSION_VARIABLES};

/// restic renews its locks every five minutes.
const STALE_LOCK: Duration = Duration::from_mins(10);
/// Longer than a backup may take. A tenant of the same name on another host may be writing one.
const ABANDONED: Duration = Duration::from_hours(26);
const ELSEWHERE: Invalid = Invalid("the volumes' data is not here: the destination or its key changed meanwhile");

fn open(storage: Arc<dyn ObjectStore>, key: &str, origin: &Origin) -> Arc<dyn ObjectStore> {
    Arc::new(PrefixStore::new(storage, volumes::folder(key, &origin.cluster)))
}

fn is_older(object: &ObjectMeta, age: Duration) -> bool {
    let written = Duration::from_secs(object.last_modified.timestamp().try_into().unwrap_or_default());
    SystemTime::UNIX_EPOCH + written + age < SystemTime::now()
}

/// Serves until the Job is deleted. `file` is the backup's, which `origin` describes.
pub async fn serve(storage: Arc<dyn ObjectStore>, key: &str, file: &str, access: Access, origin: Origin) -> Result<()> {
    let [authority, certificate, private, secret] =
        SESSION_VARIABLES.map(|(name, _)| std::env::var(name).unwrap_or_default());
    let store = open(storage, key, &origin);
    let is_new = !exists(&*store, "config").await.context("cannot reach the destination")?;
    if access != Access::Read {
        clear_leftovers(&*store, is_new).await?;
    }
    let (tls, listener) =
        (server::tls(&certificate, &private, Some(&authority))?, server::listen(REPOSITORY_PORT).await?);
    let password = volumes::password(key, &origin.cluster);
    let greeting = Greeting::new(&password, &secret, is_new, origin.volumes.unwrap_or_default())?;
    println!("{}", serde_json::to_string(&greeting)?);
    let service = Arc::new(rest::Service::new(store, access, format!("sublet/{file}")));
    server::serve(listener, Some(tls), CancellationToken::new(), move |request| service.clone().answer(request)).await;
    Ok(())
}

/// What a restic that was killed has left, and the next would stop at.
async fn clear_leftovers(store: &dyn ObjectStore, is_new: bool) -> Result<()> {
    let mut leftovers = list(store, "locks").await?;
    leftovers.retain(|lock| is_older(lock, STALE_LOCK));
    if is_new && list(store, "snapshots").await?.is_empty() {
        leftovers.extend(list(store, "keys").await?);
    }
    for object in leftovers {
        remove(store, &object.location).await?;
    }
    Ok(())
}

/// Fails unless a restore would find each of the volumes beside the file.
pub async fn check(storage: Arc<dyn ObjectStore>, key: &str, origin: &Origin) -> Result<()> {
    let store = open(storage, key, origin);
    for volume in origin.volumes.as_deref().unwrap_or_default() {
        let path = format!("snapshots/{}", volume.snapshot);
        ensure!(exists(&*store, &path).await?, ELSEWHERE);
    }
    Ok(())
}

/// Removes the snapshots of the backups whose files are gone, as `restic forget` would. Says whether there were any.
pub async fn forget(storage: Arc<dyn ObjectStore>, key: &str, outcome: &Outcome) -> Result<bool> {
    let (store, mut forgot) = (open(storage.clone(), key, &outcome.origin), false);
    for marker in list(&*store, "sublet").await? {
        let [_, file, id] = marker.location.as_ref().split('/').collect::<Vec<_>>()[..] else { continue };
        let has_expired = outcome.expired.iter().any(|expired| expired == file);
        if has_expired || is_older(&marker, ABANDONED) && !exists(&*storage, file).await? {
            remove(&*store, &format!("snapshots/{id}").into()).await?;
            remove(&*store, &marker.location).await?;
            forgot = true;
        }
    }
    Ok(forgot)
}

#[cfg(test)]
mod tests {
    use object_store::ObjectStoreExt;
    use object_store::memory::InMemory;

    use super::*;

    #[tokio::test]
    async fn volumes_that_were_copied_under_another_key_are_not_found() {
        let storage: Arc<dyn ObjectStore> = Arc::new(InMemory::new());
        let volume = volumes::SavedVolume { snapshot: "1".into(), ..volumes::SavedVolume::default() };
        let origin = Origin { volumes: Some(vec![volume]), ..Origin::default() };
        open(storage.clone(), "key", &origin).put(&"snapshots/1".into(), "".into()).await.unwrap();
        check(storage.clone(), "key", &origin).await.unwrap();
        assert!(check(storage, "other", &origin).await.unwrap_err().is::<Invalid>());
    }

    #[tokio::test]
    async fn only_the_snapshots_of_an_expired_file_are_forgotten_at_once() {
        let storage: Arc<dyn ObjectStore> = Arc::new(InMemory::new());
        let mut outcome = Outcome::default();
        let store = open(storage.clone(), "key", &outcome.origin);
        for path in ["sublet/old/1", "sublet/unfinished/2", "snapshots/1", "snapshots/2", "snapshots/by-hand"] {
            store.put(&path.into(), "".into()).await.unwrap();
        }
        assert!(!forget(storage.clone(), "key", &outcome).await.unwrap());
        outcome.expired.push("old".into());
        assert!(forget(storage, "key", &outcome).await.unwrap());
        let left: Vec<_> = list(&*store, "").await.unwrap().iter().map(|object| object.location.to_string()).collect();
        assert_eq!(left, ["snapshots/2", "snapshots/by-hand", "sublet/unfinished/2"]);
    }
}
