//! The chart's hook before an uninstall. Only the operator can remove a tenant, so it must outlast them all.

use anyhow::{Result, ensure};
use sublet_core::resource::{Key, VIRTUAL_CLUSTER, VIRTUAL_CLUSTER_CLAIM, VIRTUAL_CLUSTER_POOL};
use sublet_runtime::api::{Api, Filter, ignore_not_found};

const SHOWN: usize = 10;

pub async fn check() -> Result<()> {
    let api = Api::infer().await?;
    let mut stranded = Vec::new();
    // A pool would replace the tenants that are deleted, and a claim has a finalizer.
    for resource in [VIRTUAL_CLUSTER, VIRTUAL_CLUSTER_POOL, VIRTUAL_CLUSTER_CLAIM] {
        let left = ignore_not_found(api.list(resource, "", Filter::ALL).await)?.unwrap_or_default();
        let shown: Vec<_> = left.iter().take(SHOWN).map(|object| Key::of(object).to_string()).collect();
        if !left.is_empty() {
            stranded.push(format!("{}s, {} in all: {}", resource.kind, left.len(), shown.join(", ")));
        }
    }
    ensure!(
        stranded.is_empty(),
        "an uninstall would strand {}. Delete them and uninstall again, or keep Sublet with `helm rollback`",
        stranded.join("; and ")
    );
    Ok(())
}
