//! Calls to a destination for which a missing object is no failure.

use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt, Result};

pub async fn list(store: &dyn ObjectStore, folder: &str) -> Result<Vec<ObjectMeta>> {
    store.list(Some(&folder.into())).try_collect().await
}

pub async fn exists(store: &dyn ObjectStore, path: &str) -> Result<bool> {
    match store.head(&path.into()).await {
        Err(Error::NotFound { .. }) => Ok(false),
        found => found.map(|_| true),
    }
}

pub async fn remove(store: &dyn ObjectStore, path: &Path) -> Result<()> {
    match store.delete(path).await {
        Err(Error::NotFound { .. }) => Ok(()),
        result => result,
    }
}
