//! Whether the memory of a backup's and a restore's Jobs grows with the tenant's objects.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{BACKUP, CONFIG_MAP, PVC, SECRET};
use tokio::time::sleep;

use super::figures::{BACKUP_MEMORY, RESTORE_MEMORY, Sample};
use super::process::Process;
use super::stage::{Stage, remove};
use crate::{Space, Tenant, within};

const OBJECT_BYTES: usize = 16 << 10;
/// The shortest container lives for about a tenth of a second.
const PERIOD: Duration = Duration::from_millis(10);
const PATIENCE: Duration = Duration::from_mins(5);

/// It is measured once, at `objects` and at ten times as many.
pub async fn measure(stage: &Stage, objects: u32) -> Result<Vec<Sample>> {
    let (tenant, space) = stage.new_tenant().await?;
    let (key, name) = (&tenant.address.key, format!("{}-files", tenant.address.key.name));
    let pvc = json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}});
    for (resource, fields) in [(SECRET, json!({"stringData": {"key": "0123456789abcdef".repeat(2)}})), (PVC, pvc)] {
        stage.note(resource.at(&key.namespace, &name));
        stage.host.create(&resource.at(&key.namespace, &name), fields).await?;
    }
    tenant.edit(json!({"backups": {"destination": {"keySecretName": name, "volume": {"claimName": name}}}})).await?;
    let few = round(stage, &tenant, &space, 0..objects).await?;
    let many = round(stage, &tenant, &space, objects..10 * objects).await?;
    remove(&stage.host, &tenant.address).await?;
    Ok(vec![BACKUP_MEMORY.beside(many[0], few[0]), RESTORE_MEMORY.beside(many[1], few[1])])
}

/// Adds objects, and returns the peaks of a backup and of its restore.
async fn round(stage: &Stage, tenant: &Tenant, space: &Space, added: Range<u32>) -> Result<[f64; 2]> {
    tenant.until_ready().await?;
    let (key, data) = (&tenant.address.key, json!({"data": {"text": "x".repeat(OBJECT_BYTES)}}));
    let backup = BACKUP.at(&key.namespace, &format!("{}-{}", key.name, added.end));
    let create = async |index: u32| space.create(CONFIG_MAP, &format!("object-{index}"), data.clone()).await.map(drop);
    stream::iter(added).map(create).buffer_unordered(16).try_collect::<()>().await?;

    stage.note(backup.clone());
    let (saving, taken) = peak(async {
        stage.host.create(&backup, json!({"spec": {"clusterName": key.name}})).await?;
        until(tenant, &backup, |backup| backup.is_condition_true("Ready")).await
    })
    .await?;
    println!("The file has {} MiB", taken.int("status.sizeBytes").unwrap_or_default() >> 20);
    let (restoring, _) = peak(async {
        tenant.edit(json!({"backups": {"restore": {"file": taken.text("status.file")}}})).await?;
        until(tenant, &tenant.address, |cluster| cluster.is_observed() && cluster.is_condition_true("Restored")).await
    })
    .await?;
    Ok([saving, restoring])
}

async fn until(
    tenant: &Tenant,
    address: &sublet_core::resource::Address,
    is_done: fn(&Value) -> bool,
) -> Result<Value> {
    within(PATIENCE, &format!("{address} is done"), async || {
        let object = tenant.host.get(address).await?;
        ensure!(is_done(&object), "it has the status {}", object["status"]);
        Ok(object)
    })
    .await
}

/// The most memory, in MiB, that any container of a Job has during `work`. No other tenant has one meanwhile.
async fn peak(work: impl Future<Output = Result<Value>>) -> Result<(f64, Value)> {
    let (earlier, mut most, mut work) = (HashSet::<u32>::from_iter(Process::ids()?), 0.0_f64, Box::pin(work));
    loop {
        tokio::select! {
            result = &mut work => {
                let result = result?;
                ensure!(most > 0.0, "no process of a Job was seen");
                return Ok((most, result));
            }
            () = sleep(PERIOD) => {}
        }
        let new = Process::ids()?.into_iter().filter(|pid| !earlier.contains(pid));
        let own = new.filter_map(Process::of_backup_job);
        most = own.filter_map(|process| process.memory().ok()).fold(most, f64::max);
    }
}
