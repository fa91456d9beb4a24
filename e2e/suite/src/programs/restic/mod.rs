//! Backs up PostgreSQL under writes, with restic and to rclone's S3 server, and brings it back in every way.

mod database;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{BACKUP, NAMESPACE, POD, PV, PVC, VIRTUAL_CLUSTER};
use sublet_runtime::api::Filter;

use self::database::{Content, Database, POD_NAME};
use crate::bucket::{Bucket, KEY, PATIENCE};
use crate::{Cluster, Space, Tenant, eventually, within};

/// What [`run`] leaves for [`recover`]: the bucket, and what was in the lost tenant.
fn state() -> PathBuf {
    std::env::temp_dir().join("sublet-e2e-restic")
}

/// `image` is PostgreSQL's. At the end the tenant and its volumes are gone.
pub async fn run(image: &str) -> Result<()> {
    let _ = fs::remove_dir_all(state());
    let (bucket, home) = (Bucket::serve(&state()).await?, Cluster::host().await?.space("restic").await?);
    let volumes = json!({"selector": "backup!=no", "hooks": [database::hook()]});
    let destination = bucket.destination(&home).await?;
    let tenant = start(&home, "db", json!({"destination": destination, "volumes": volumes})).await?;
    let database = Database::create(&tenant, image.trim()).await?;

    println!("Backing up from CSI snapshots");
    let content = database.content(database.until_writing().await?).await?;
    let backup = home.back_up("db", "first").await?;
    ensure_saved(&backup, Some("standard"))?;
    let file = backup.text("status.file");
    plain_restic_reads_it(&bucket, &home, file).await?;
    Box::pin(a_failed_hook_fails_the_backup_and_is_undone(&home, &tenant, &database)).await?;
    Box::pin(a_damaged_backup_changes_nothing(&bucket, &tenant, &database, file)).await?;

    println!("Cloning");
    let clone = start(&home, "clone", json!({"restore": {"file": file, "destination": destination}})).await?;
    let cloned = Database::of(&clone).await?;
    cloned.ensure_has(&content).await?;
    cloned.0.until(PVC, "scratch", |pvc| pvc.text("status.phase") == "Lost").await?;
    home.delete(VIRTUAL_CLUSTER, "clone").await?;

    Box::pin(one_namespace_is_restored_beside_itself(&tenant, file, &content)).await?;
    Box::pin(a_restore_in_place_can_be_undone(&tenant, &database, file, &content)).await?;
    let last = Box::pin(retention_frees_the_space(&bucket, &home, &tenant, &database)).await?;
    fs::write(state().join("lost.json"), serde_json::to_vec(&last)?)?;

    println!("Deleting the tenant and its volumes");
    let pvcs = tenant.host.api.list(PVC, &tenant.id, Filter::ALL).await?;
    home.delete(VIRTUAL_CLUSTER, "db").await?;
    home.cluster.until_gone(&NAMESPACE.at("", &tenant.id)).await?;
    for pvc in pvcs.iter().filter(|pvc| pvc.has("spec.volumeName")) {
        home.cluster.until_gone(&PV.at("", pvc.text("spec.volumeName"))).await?;
    }
    Ok(())
}

/// With nothing but the bucket and its key, in another namespace and StorageClass, and with another S3 endpoint.
pub async fn recover() -> Result<()> {
    let lost = fs::read(state().join("lost.json")).context("run the scenario `restic` first")?;
    let (file, content): (String, Content) = serde_json::from_slice(&lost)?;
    let (bucket, home) = (Bucket::serve(&state()).await?, Cluster::host().await?.space("recovered").await?);
    let restore = json!({"file": file, "storageClasses": {"standard": "late"}});
    let tenant =
        start(&home, "db", json!({"destination": bucket.destination(&home).await?, "restore": restore})).await?;
    let database = Database::of(&tenant).await?;
    database.ensure_has(&content).await?;
    let copy = tenant.copy(PVC, &database.0.get(PVC, "data").await?).await?;
    ensure!(copy.text("spec.storageClassName") == "late", "{copy}");
    Ok(fs::remove_dir_all(state())?)
}

async fn start(home: &Space, name: &str, backups: Value) -> Result<Tenant> {
    let spec = json!({"controlPlane": {"optimizeFor": "Speed"}, "backups": backups});
    home.create(VIRTUAL_CLUSTER, name, json!({"spec": spec})).await?;
    let tenant = Tenant::open(&home.cluster, &home.at(VIRTUAL_CLUSTER, name)).await?;
    if backups.has("restore") {
        let restored = until_over(&tenant, "Restored").await?;
        ensure!(restored["reason"] == "Restored", "{restored}");
    }
    tenant.until_ready().await?;
    Ok(tenant)
}

/// Returns the condition of this type.
async fn until_over(tenant: &Tenant, kind: &str) -> Result<Value> {
    within(PATIENCE, "the restore is over", async || {
        let cluster = tenant.host.get(&tenant.address).await?;
        let restored = cluster.condition(kind).filter(|_| cluster.is_observed()).context("it has not begun")?;
        ensure!(!["Verifying", "Stopping", "Replacing", "Restoring"].contains(&restored.text("reason")), "{restored}");
        Ok(restored.clone())
    })
    .await
}

async fn restore(tenant: &Tenant, request: Value) -> Result<Value> {
    tenant.edit(json!({"backups": {"restore": null}})).await?;
    tenant.host.until(&tenant.address, "has no restore", |cluster| cluster.condition("Restored").is_none()).await?;
    tenant.edit(json!({"backups": {"restore": request}})).await?;
    until_over(tenant, "Restored").await
}

fn ensure_saved(backup: &Value, snapshot_class: Option<&str>) -> Result<()> {
    let status = &backup["status"];
    let [data, files, unbound] = status.items("volumes") else { bail!("{status}") };
    for (volume, name) in [(data, "data"), (files, "files")] {
        ensure!(volume["name"] == name && volume["phase"] == "Completed", "{status}");
        ensure!(volume["consistency"] == "Application" && volume.int("sizeBytes") > Some(0), "{status}");
        ensure!(volume["volumeSnapshotClassName"].as_str() == snapshot_class, "{status}");
    }
    ensure!(unbound["phase"] == "LeftOut" && unbound["message"] == "it is not bound", "{status}");
    let ready = backup.condition("Ready").context("it has no condition")?;
    ensure!(ready["status"] == "True" && ready.text("message").contains("left out: shop/unbound"), "{ready}");
    Ok(())
}

/// With the manual's own commands, over S3.
async fn plain_restic_reads_it(bucket: &Bucket, home: &Space, file: &str) -> Result<()> {
    let page = include_str!("../../../../../docs/tenants/volume-backups.md");
    let password = page.lines().find(|line| line.starts_with("export RESTIC_PASSWORD=")).context("no command")?;
    let script = format!(
        r#"set -e; {password}; export RESTIC_REPOSITORY="s3:$2/backups/volumes/$(ls "$1/volumes")"
        restic --no-cache check --read-data >&2; restic --no-cache dump --host shop/files --tag "$3" latest /data/hard"#
    );
    let mut shell = home.cluster.command("sh");
    shell.args(["-c", &script, "sh"]).arg(&bucket.directory).args([&bucket.endpoint, file]);
    shell.envs([("AWS_ACCESS_KEY_ID", "user"), ("AWS_SECRET_ACCESS_KEY", "secret"), ("KEY", KEY)]);
    let output = shell.env("CLUSTER", format!("{}/db", home.name)).output().await?;
    ensure!(output.stdout == b"text\n", "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

async fn a_failed_hook_fails_the_backup_and_is_undone(
    home: &Space,
    tenant: &Tenant,
    database: &Database,
) -> Result<()> {
    println!("Failing a hook");
    let failing = json!({"selector": "app=db", "container": "files", "pre": ["sh", "-c", "exit 7"]});
    tenant.edit(json!({"backups": {"volumes": {"hooks": [database::hook(), failing]}}})).await?;
    let backup = home.back_up("db", "failing").await?;
    let ready = backup.condition("Ready").context("it has no condition")?;
    let names_it = ["the pre hook in shop/db-0", "7"].iter().all(|words| ready.text("message").contains(words));
    ensure!(ready["reason"] == "Failed" && names_it, "{ready}");
    database.until_writing().await?;
    tenant.edit(json!({"backups": {"volumes": {"hooks": [database::hook()]}}})).await.map(drop)
}

async fn a_damaged_backup_changes_nothing(
    bucket: &Bucket,
    tenant: &Tenant,
    database: &Database,
    file: &str,
) -> Result<()> {
    let untouched = async || {
        let (plane, pod) =
            (tenant.host.get(&tenant.control_plane_address()).await?, database.0.get(POD, POD_NAME).await?);
        anyhow::Ok((plane.uid().to_owned(), pod.uid().to_owned(), tenant.copied_workloads(&database.0.name).await?))
    };
    let before = untouched().await?;
    let is_pack = |path: &PathBuf| path.components().any(|part| part.as_os_str() == "data");
    let (_, pack) = bucket.objects()?.into_iter().rfind(|(_, path)| is_pack(path)).context("there is no data")?;
    let sound = fs::read(&pack)?;
    let mut corrupt = sound.clone();
    corrupt[sound.len() / 2] ^= 1;
    let cases = [
        ("corrupt", Some(corrupt), json!({}), "shop/data"),
        ("missing", None, json!({}), "shop/data"),
        ("of an unknown class", Some(sound), json!({"standard": "none"}), "no StorageClass none"),
    ];
    for (case, content, classes, cause) in cases {
        content.map_or_else(|| fs::remove_file(&pack), |content| fs::write(&pack, content))?;
        let refusal = restore(tenant, json!({"file": file, "storageClasses": classes})).await?;
        println!("A backup that is {case}: {}", refusal.text("message"));
        ensure!(refusal["reason"] == "BackupRefused" && refusal.text("message").contains(cause), "{refusal}");
        ensure!(untouched().await? == before, "the tenant was touched");
    }
    eventually("the new volumes are gone", async || {
        let left = tenant.host.api.list(PVC, &tenant.id, Filter::labels("sublet.dev/component=volumes")).await?;
        ensure!(left.is_empty(), "{left:?}");
        Ok(())
    })
    .await
}

async fn one_namespace_is_restored_beside_itself(tenant: &Tenant, file: &str, content: &Content) -> Result<()> {
    println!("Restoring one namespace");
    tenant.edit(json!({"backups": {"restoreNamespace": {"file": file, "name": "shop", "as": "second"}}})).await?;
    let restored = until_over(tenant, "NamespaceRestored").await?;
    ensure!(restored.text("reason").ends_with("Restored"), "{restored}");
    Database::in_namespace(tenant, "second").await?.ensure_has(content).await?;
    tenant.edit(json!({"backups": {"restoreNamespace": null}})).await?;
    tenant.kubectl(&["delete", "namespace", "second", "--timeout=3m"]).await.map(drop)
}

async fn a_restore_in_place_can_be_undone(
    tenant: &Tenant,
    database: &Database,
    file: &str,
    content: &Content,
) -> Result<()> {
    println!("Restoring over the tenant, and undoing that");
    database.query("CREATE TABLE later ()").await?;
    for (request, has_later) in [(json!({"file": file}), ""), (json!({"undo": true}), "later")] {
        let restored = restore(tenant, request).await?;
        ensure!(restored["reason"] == "Restored" && restored.text("message").contains("of 2 PVCs"), "{restored}");
        tenant.until_ready().await?;
        database.until_writing().await?;
        database.ensure_has(content).await?;
        ensure!(database.query("SELECT to_regclass('later')").await? == has_later, "it has the wrong volume");
    }
    Ok(())
}

/// From the live volumes. Returns the last backup's file, and what it has to bring back.
async fn retention_frees_the_space(
    bucket: &Bucket,
    home: &Space,
    tenant: &Tenant,
    database: &Database,
) -> Result<(String, Content)> {
    println!("Backing up the live volumes on a schedule");
    // The time that a schedule last named is due at once.
    let scheduled = async |schedule: &str, earlier: &str| {
        tenant.edit(json!({"backups": {"schedule": schedule, "keep": 1, "volumes": {"useSnapshots": false}}})).await?;
        let backup = within(PATIENCE, "the one scheduled backup is a new one", async || {
            let backups = home.list(BACKUP, "sublet.dev/scheduled").await?;
            let [backup] = backups.as_slice() else { bail!("there are {backups:?}") };
            ensure!(backup.is_condition_true("Ready") && backup.text("status.file") != earlier, "{backup}");
            Ok(backup.clone())
        })
        .await?;
        ensure_saved(&backup, None)?;
        anyhow::Ok((backup.text("status.file").to_owned(), bucket.size()?))
    };
    database.shell("head -c 30000000 /dev/urandom > /files/large").await?;
    let (first, with_it) = scheduled("0 0 1 1 *", "").await?;
    database.shell("rm /files/large").await?;
    let content = database.content(database.until_writing().await?).await?;
    let (last, without_it) = scheduled("0 0 2 1 *", &first).await?;
    println!("The bucket had {with_it} bytes, and has {without_it}.");
    ensure!(without_it + 25_000_000 < with_it, "the expired backup's data is still there");
    Ok((last, content))
}
