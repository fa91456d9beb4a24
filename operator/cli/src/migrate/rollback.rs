//! Undoes a migration from whichever step it has reached. This too can be killed and resumed.

use anyhow::{Result, ensure};
use sublet_core::json::Json;
use sublet_core::names::TenantId;
use sublet_core::resource::{POD, PV, PVC};
use sublet_runtime::api::{Api, Filter};
use tokio::time::Instant;

use super::clusters::Clusters;
use super::journal::{Step, Undo, Volume};
use super::steps::{Migration, announce};
use super::waiter::{Waiter, all};
use super::{tenant, vcluster, volumes};

pub async fn run(migration: &mut Migration<'_, impl Clusters>) -> Result<()> {
    ensure!(!migration.journal.is_confirmed, "it is confirmed, and cannot be rolled back");
    if migration.journal.undo.is_none() {
        migration.journal.warnings.clear();
        migration.journal.undo = Some(Undo::StopTenant);
    }
    let began = Instant::now();
    loop {
        migration.store.save(&migration.journal).await?;
        let next = match migration.journal.undo {
            Some(step @ Undo::StopTenant) => {
                announce(began, step, "stopping the tenant's pods");
                Box::pin(stop_tenant(migration)).await.map(|()| Undo::DeleteTenant)
            }
            Some(step @ Undo::DeleteTenant) => {
                announce(began, step, "deleting the VirtualCluster");
                tenant::delete(migration.host, &migration.journal).await.map(|()| Undo::Restore)
            }
            Some(step @ Undo::Restore) => {
                announce(began, step, "giving the source what was taken from it");
                Box::pin(restore(migration)).await.map(|()| Undo::StartSource)
            }
            Some(step @ Undo::StartSource) => {
                announce(began, step, "letting the source take changes again");
                Box::pin(start_source(migration)).await.map(|()| Undo::CleanUp)
            }
            Some(Undo::CleanUp) | None => {
                announce(began, Undo::CleanUp, "the source runs; waiting for the VirtualCluster to go");
                Box::pin(tenant::clean_up(migration.host, &migration.journal, migration.waiter)).await?;
                return migration.store.remove().await;
            }
        };
        migration.journal.undo = Some(next?);
    }
}

/// Deleting the tenant would give its pods a second to stop, and delete its volumes.
async fn stop_tenant(migration: &mut Migration<'_, impl Clusters>) -> Result<()> {
    let (host, waiter, key) = (migration.host, migration.waiter, migration.journal.tenant());
    let (id, journal) = (TenantId::of(&key), &mut migration.journal);
    let Some(cluster) = tenant::find(host, journal).await? else { return Ok(()) };
    if journal.is_import() || journal.step < Step::StopSource {
        return Ok(());
    } else if !cluster.is_terminating() {
        tenant::pause(host, migration.home, &key, waiter).await?;
    }
    waiter.remove_all(host, POD, id.as_str(), "").await?;
    for claim in host.list(PVC, id.as_str(), Filter::ALL).await? {
        if claim.text("status.phase") == "Bound" {
            let pv = PV.at("", claim.text("spec.volumeName"));
            volumes::set_policy(host, &pv, volumes::RETAIN).await?;
            if !journal.volumes.iter().any(|volume| volume.pv() == pv) {
                let name = sublet_core::sync::copy::original_key(&claim).unwrap_or_default();
                journal.warn([format!("the vcluster has no volume for the newer PVC {name}, so {pv} is retained")]);
            }
        }
    }
    Ok(())
}

async fn give_back(host: &Api, id: &TenantId, volume: &Volume, waiter: Waiter) -> Result<Option<String>> {
    let copy = volumes::copy_address(id, &vcluster::original(&volume.claim));
    volumes::rebind(host, &copy.key, &volumes::unbound(volume), waiter).await?;
    volumes::restore_policy(host, volume).await
}

async fn restore(migration: &mut Migration<'_, impl Clusters>) -> Result<()> {
    let (host, waiter, journal) = (migration.host, migration.waiter, &mut migration.journal);
    let id = TenantId::of(&journal.tenant());
    let kept = all(journal.volumes.iter().map(|volume| give_back(host, &id, volume, waiter))).await?;
    if !journal.copies.is_empty() {
        vcluster::free_addresses(host, id.as_str(), "", waiter).await?;
    }
    let refused = vcluster::restore(host, &journal.copies, waiter).await?;
    journal.warn(kept.into_iter().flatten().chain(refused));
    vcluster::redirect(host, &journal.service, None).await
}

async fn start_source(migration: &Migration<'_, impl Clusters>) -> Result<()> {
    let journal = &migration.journal;
    let Some(control_plane) = journal.control_plane.as_ref().filter(|_| journal.step >= Step::Import) else {
        return Ok(());
    };
    if journal.step >= Step::StopSource {
        vcluster::start(migration.host, control_plane).await?;
    }
    // A pod that was being stopped can still look Ready.
    let unfreeze = async || {
        let source = migration.clusters.source(false).await?;
        vcluster::unfreeze(&source.api, migration.waiter).await.map(|()| crate::wait::Step::Done)
    };
    migration.waiter.until(unfreeze).await
}
