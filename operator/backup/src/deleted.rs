//! Expires the folders of a class's deleted tenants, at the end of another tenant's backup.
//!
//! Two empty objects in `_tenants/CLASS/NAMESPACE/NAME` hold what has to outlive a tenant and its host. They are a
//! stored format. Without the first, a folder is never touched.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use futures::{TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use sublet_core::names::hash;
use tokio::time::timeout;

use crate::objects::{list, remove};
use crate::storage;
use crate::task::{DeletedTenants, Task};

/// No namespace has this name.
const INDEX: &str = "_tenants";
/// It is written after each of the tenant's backups under a class that expires folders.
const BACKED_UP: &str = "backed-up";
/// It is written when the tenant is first found to be gone.
const DELETED: &str = "deleted";
/// A backup waits no longer for this. The next one goes on.
const LONGEST: Duration = Duration::from_mins(5);
const DELETIONS_AT_ONCE: usize = 8;

pub async fn tidy(task: &Task) -> Result<()> {
    let (Some(own), Some(rule)) = (&task.folder, &task.deleted) else { return Ok(()) };
    let root = storage::root(task)?;
    timeout(LONGEST, expire(&*root, own, rule, SystemTime::now())).await.context("there is too much to delete")?
}

/// `own` is the tenant that has just been backed up.
async fn expire(root: &dyn ObjectStore, own: &str, rule: &DeletedTenants, now: SystemTime) -> Result<()> {
    let index = format!("{INDEX}/{}", rule.class);
    let marker = |tenant: &str, name: &str| Path::from(format!("{index}/{tenant}/{name}"));
    root.put(&marker(own, BACKED_UP), "".into()).await?;
    let markers = list(root, &index).await?;
    let times: HashMap<_, _> = markers.iter().map(|object| (&object.location, written(object))).collect();
    let mut due = Vec::new();
    for object in &markers {
        let [_, _, namespace, name, BACKED_UP] = object.location.as_ref().split('/').collect::<Vec<_>>()[..] else {
            continue;
        };
        let (tenant, backed_up) = (format!("{namespace}/{name}"), written(object));
        let deleted = marker(&tenant, DELETED);
        let is_spared = tenant == own || rule.spared.contains(&hash(&[&tenant]));
        match times.get(&deleted).copied() {
            None if is_spared => {}
            Some(_) if is_spared => remove(root, &deleted).await?,
            Some(since) if since >= backed_up => {
                let has_expired = since + Duration::from_hours(24 * u64::from(rule.days)) <= now;
                due.extend(has_expired.then_some((tenant, backed_up)));
            }
            _ => {
                root.put(&deleted, "".into()).await?;
            }
        }
    }
    for (tenant, backed_up) in due {
        delete_folder(root, &tenant, backed_up).await?;
        for name in [DELETED, BACKED_UP] {
            remove(root, &marker(&tenant, name)).await?;
        }
    }
    Ok(())
}

/// Leaves one that has a later backup, since that was taken under another class or without this rule.
async fn delete_folder(root: &dyn ObjectStore, tenant: &str, backed_up: SystemTime) -> Result<()> {
    let ends_with = |object: &ObjectMeta, ending: &str| object.location.as_ref().ends_with(ending);
    let (files, data): (Vec<_>, Vec<_>) =
        list(root, tenant).await?.into_iter().partition(|object| ends_with(object, ".sublet"));
    if files.iter().any(|file| written(file) > backed_up && !ends_with(file, "_before-restore.sublet")) {
        return Ok(());
    }
    // The files go first, so that none is left without its volumes.
    for objects in [files, data] {
        let paths: Vec<object_store::Result<Path>> = objects.into_iter().map(|object| Ok(object.location)).collect();
        let delete = |path: Path| async move { remove(root, &path).await };
        stream::iter(paths).try_for_each_concurrent(DELETIONS_AT_ONCE, delete).await?;
    }
    Ok(())
}

fn written(object: &ObjectMeta) -> SystemTime {
    object.last_modified.into()
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;

    use super::*;

    /// As the backup of `own` ends, so many days from now.
    async fn back_up(root: &InMemory, own: &str, existing: &[&str], day: u64) {
        for path in ["file.sublet", "volumes/repository/config"] {
            root.put(&format!("{own}/{path}").into(), "".into()).await.unwrap();
        }
        let spared = existing.iter().map(|tenant| hash(&[*tenant])).collect();
        let rule = DeletedTenants { class: "gold".into(), days: 30, spared };
        expire(root, own, &rule, SystemTime::now() + Duration::from_hours(24 * day)).await.unwrap();
    }

    async fn count(root: &InMemory, folder: &str) -> usize {
        list(root, folder).await.unwrap().len()
    }

    #[tokio::test]
    async fn a_folder_goes_that_long_after_its_tenant_was_first_missed_however_old_its_backups_are() {
        let root = InMemory::new();
        back_up(&root, "team/dev", &[], 0).await;
        root.put(&"team/dev/x_before-restore.sublet".into(), "".into()).await.unwrap();
        back_up(&root, "team/dev2", &["team/dev"], 100).await;
        back_up(&root, "team/dev2", &[], 100).await;
        back_up(&root, "team/dev2", &[], 29).await;
        assert_eq!(count(&root, "team/dev").await, 3);
        back_up(&root, "team/dev2", &[], 30).await;
        assert_eq!((count(&root, "team/dev").await, count(&root, "team/dev2").await), (0, 2));
        assert_eq!(count(&root, INDEX).await, 1);
    }

    #[tokio::test]
    async fn the_days_start_again_for_a_tenant_that_came_back() {
        let root = InMemory::new();
        back_up(&root, "team/dev", &[], 0).await;
        for (existing, day) in [(&[][..], 0), (&["team/dev"], 100), (&[], 100)] {
            back_up(&root, "team/other", existing, day).await;
        }
        assert_eq!(count(&root, "team/dev").await, 2);
    }

    #[tokio::test]
    async fn a_folder_stays_unless_its_last_backup_was_taken_under_this_rule() {
        let root = InMemory::new();
        back_up(&root, "team/moved", &[], 0).await;
        tokio::time::sleep(Duration::from_millis(2)).await;
        for path in ["team/moved/later.sublet", "team/silver/file.sublet", "_tenants/silver/team/silver/backed-up"] {
            root.put(&path.into(), "".into()).await.unwrap();
        }
        for day in [0, 100, 200] {
            back_up(&root, "team/dev", &[], day).await;
        }
        assert_eq!((count(&root, "team/moved").await, count(&root, "team/silver").await), (3, 1));
    }
}
