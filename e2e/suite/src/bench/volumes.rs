//! A backup of one volume beside restic's own, to the same S3 server, and what a second backup adds.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{POD, VIRTUAL_CLUSTER};

use super::figures::{Sample, VOLUME_BACKUP, VOLUME_CHANGE};
use super::stage::{Stage, remove};
use crate::bucket::{Bucket, PATIENCE};
use crate::{Space, Tenant, pod, unique, within};

const FILES: u32 = 8;
/// In a file. One of them is changed.
const BLOCKS: u32 = 100;
/// A smaller size tries this part out. Its figures are then not those of their titles.
const SIZE_VARIABLE: &str = "SUBLET_BENCH_VOLUME_MIB";

pub async fn measure(stage: &Stage) -> Result<Vec<Sample>> {
    let mebibytes = std::env::var(SIZE_VARIABLE).map_or(Ok(2048), |size| size.parse::<u32>())?;
    let mut samples = Vec::new();
    for _ in 0..stage.runs {
        let root = std::env::temp_dir().join(unique("sublet-bench"));
        let block = (mebibytes * 1024).div_ceil(FILES * BLOCKS);
        let measured = Box::pin(once(stage, &Bucket::serve(&root).await?, block)).await;
        std::fs::remove_dir_all(root)?;
        samples.extend(measured?);
    }
    Ok(samples)
}

/// Writes random data over `count` blocks of `block` KiB in each file, from the block `first` on.
async fn write(space: &Space, block: u32, first: u32, count: u32) -> Result<()> {
    let each =
        format!("dd if=/dev/urandom iflag=fullblock of=/data/$n bs={block}k count={count} seek={first} conv=notrunc");
    space.exec("data", &format!("set -e; for n in $(seq {FILES}); do {each}; done; sync")).await.map(drop)
}

async fn fill(space: &Space, block: u32) -> Result<()> {
    space.run_with_claim("data").await?;
    write(space, block, 0, BLOCKS).await
}

/// A block has `block` KiB.
async fn once(stage: &Stage, bucket: &Bucket, block: u32) -> Result<[Sample; 2]> {
    let home = stage.host.space("bench").await?;
    let mut spec = stage.spec.clone();
    // The local host's CSI snapshots are full copies, whose time would be measured too.
    spec.set("backups", json!({"destination": bucket.destination(&home).await?, "volumes": {"useSnapshots": false}}));
    home.create(VIRTUAL_CLUSTER, "bench", json!({"spec": spec})).await?;
    // The tenant starts meanwhile.
    fill(&home, block).await?;
    let tenant = Tenant::open(&stage.host, &home.at(VIRTUAL_CLUSTER, "bench")).await?;
    tenant.until_ready().await?;
    let space = tenant.space("bench").await?;
    fill(&space, block).await?;
    let baseline = directly(&home, bucket).await?;
    // Or the disk would still be writing the baseline's files during the backup.
    home.exec("data", "sync").await?;
    let (time, first) = back_up(&home, bucket, "first").await?;
    write(&space, block, BLOCKS / 2, 1).await?;
    let (_, second) = back_up(&home, bucket, "second").await?;
    drop(space);
    remove(&stage.host, &tenant.address).await?;
    Ok([VOLUME_BACKUP.beside(time, baseline), VOLUME_CHANGE.beside(second, first)])
}

/// Returns the seconds that it took, and the MiB that it added to the bucket.
async fn back_up(home: &Space, bucket: &Bucket, name: &str) -> Result<(f64, f64)> {
    let (before, began) = (bucket.size()?, Instant::now());
    let backup = home.back_up("bench", name).await?;
    let time = began.elapsed().as_secs_f64();
    let is_saved = backup.items("status.volumes").iter().any(|volume| volume["phase"] == "Completed");
    ensure!(backup.is_condition_true("Ready") && is_saved, "{}", backup["status"]);
    Ok((time, f64::from(u32::try_from((bucket.size()? - before) >> 10)?) / 1024.0))
}

/// The seconds from the creation of a pod that runs restic to its end.
async fn directly(home: &Space, bucket: &Bucket) -> Result<f64> {
    let repository = format!("s3:{}/backups/direct", bucket.endpoint);
    let container = json!({
        "image": "docker.io/restic/restic:0.18.1",
        "env": [{"name": "RESTIC_REPOSITORY", "value": repository}, {"name": "RESTIC_PASSWORD", "value": "word"}],
        "envFrom": [{"secretRef": {"name": "s3"}}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    let volume = json!({"name": "data", "persistentVolumeClaim": {"claimName": "data"}});
    let changes = json!({"container": container, "spec": {"restartPolicy": "Never", "volumes": [volume]}});
    let began = Instant::now();
    home.create(POD, "restic", pod("export HOME=/tmp; restic init && restic backup /data", changes)).await?;
    let ended: Value = within(PATIENCE, "restic has ended", async || {
        let pod = home.get(POD, "restic").await?;
        ensure!(["Succeeded", "Failed"].contains(&pod.text("status.phase")), "{}", pod["status"]);
        Ok(pod)
    })
    .await?;
    ensure!(ended.text("status.phase") == "Succeeded", "{}", home.kubectl(&["logs", "restic"]).await?);
    Ok(began.elapsed().as_secs_f64())
}
