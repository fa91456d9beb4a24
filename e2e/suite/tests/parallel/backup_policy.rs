//! Backups that a class requires, at its destination on a real S3 server.

use std::collections::BTreeSet;
use std::mem::ManuallyDrop;

use sublet_e2e::prelude::*;

use crate::backups::{FOLDER, serve_s3, start, the_manuals_commands_open_it};
use crate::support::{create_for, sublet, try_sublet};

/// Returns the class's name. Its one Secret has the name of `home`, and goes with it.
async fn class_with_policy(home: &Space) -> Result<String> {
    let mut destination = serve_s3(home).await?;
    let mut secret = home.get(SECRET, "s3").await?.pick(&["data"]);
    home.delete(SECRET, "s3").await?;
    secret.set("stringData.key", "fedcba9876543210".repeat(2));
    create_for(&home.cluster, &home.name, &SECRET.at(OPERATOR_NAMESPACE, &home.name), secret).await?;
    destination.set("keySecretName", home.name.as_str());
    destination.set("s3.credentialsSecretName", home.name.as_str());
    let mut policy =
        json!({"destination": destination, "schedule": "@yearly", "keep": 2, "volumes": {}, "required": true});
    policy.set("keepDeletedDays", 30);
    home.cluster.class(json!({"backups": policy})).await
}

#[tokio::test]
#[ignore = "long"]
async fn a_class_backs_up_its_tenants_and_each_restores_only_its_own_or_what_it_is_granted() -> Result<()> {
    let home = Cluster::host().await?.space("policy").await?;
    let class = class_with_policy(&home).await?;
    let spec = json!({"className": class, "controlPlane": {"optimizeFor": "Speed"}});
    let tenant = start(&home, "dev", spec.clone()).await?;
    tenant.until_condition("BackedUp", "Completed").await?;
    let refusal = tenant.edit(json!({"backups": {"keep": 1}})).await.err().context("it may keep fewer")?;
    ensure!(refusal.to_string().contains("requires its backups"), "{refusal}");

    let (folder, kept) = (format!("{}/dev", home.name), SECRET.at("app", "kept"));
    // It goes with its tenant.
    let app = ManuallyDrop::new(tenant.space_named("app").await?);
    app.run_with_claim("keeper").await?;
    app.exec("keeper", "echo written > /data/file").await?;
    tenant.create(&kept, json!({"stringData": {"word": "kept"}})).await?;
    leave_deleted_tenants(&home, &class).await?;
    let file = an_old_file_expires(&home, &folder).await?;
    let left = home.exec("s3", &format!("cd {FOLDER} && find gone _tenants/{class}/gone -type f | sort")).await?;
    let markers = format!("_tenants/{class}/gone/lately");
    ensure!(left == format!("{markers}/backed-up\n{markers}/deleted\ngone/lately/file.sublet"), "there are {left}");
    the_manuals_commands_open_it(&home, &format!("{folder}/{file}"), &derived_key(&home, &folder).await?).await?;

    let live = async {
        let later = SECRET.at("app", "later");
        tenant.create(&later, json!({})).await?;
        sublet(&home.cluster, &home.name, "restore dev --backup second").await?;
        ensure!(eventually("the API answers", async || Ok(tenant.api.get(&later).await?)).await?.is_none());
        // What the restore replaced was saved at the class's destination too.
        let files = home.exec("s3", &format!("ls {FOLDER}/{folder}")).await?;
        let saved = files.lines().find(|file| file.ends_with("_before-restore.sublet")).context("nothing was saved")?;
        let line = format!("restore dev --file {saved} --only-namespace app --into earlier");
        let (_, _, errors) = try_sublet(&home.cluster, &home.name, &line).await?;
        ensure!(errors.contains("Missing: PersistentVolumeClaim keeper."), "that file has no volumes, but: {errors}");
        tenant.get(&SECRET.at("earlier", "later")).await?;
        anyhow::Ok(tenant.get(&SECRET.at("earlier", "kept")).await?)
    };
    let (own, clone) = tokio::try_join!(live, clone_with_a_grant(&home, spec, &file))?;
    ensure!([own, clone.get(&kept).await?].iter().all(|secret| secret.text("data.word") == "a2VwdA=="));
    let cloned = ManuallyDrop::new(Space { cluster: Cluster::clone(&clone), name: "app".into() });
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "keeper"}}]);
    let container = json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    cloned.run("reader", pod("sleep 3600", json!({"spec": {"volumes": volumes}, "container": container}))).await?;
    ensure!(cloned.exec("reader", "cat /data/file").await? == "written");
    Ok(())
}

/// Two tenants that were last backed up years ago. Only one was found to be gone then.
async fn leave_deleted_tenants(home: &Space, class: &str) -> Result<()> {
    let script = format!(
        "cd {FOLDER} && for file in gone/long-ago/file.sublet gone/long-ago/volumes/repository/config \
         gone/lately/file.sublet _tenants/{class}/gone/long-ago/backed-up _tenants/{class}/gone/long-ago/deleted \
         _tenants/{class}/gone/lately/backed-up; do mkdir -p $(dirname $file) && touch -t 202001010000 $file || exit; done"
    );
    home.exec("s3", &script).await.map(drop)
}

/// Takes the backup `second`, and returns its file. The old files have no VirtualClusterBackup, as on a new host.
async fn an_old_file_expires(home: &Space, folder: &str) -> Result<String> {
    let first = home.exec("s3", &format!("ls {FOLDER}/{folder}")).await?;
    let etcd = first.rsplit('_').next().context("there is no file")?;
    let [old, of_lost] = [etcd, "lost.sublet"].map(|ending| format!("{}_dev_20200101T000000Z_a_{ending}", home.name));
    home.exec("s3", &format!("cd {FOLDER}/{folder} && cp {first} {old} && cp {first} {of_lost}")).await?;
    sublet(&home.cluster, &home.name, "backup dev --name second").await?;
    let second = home.get(BACKUP, "second").await?.text("status.file").to_owned();
    let files = home.exec("s3", &format!("cd {FOLDER}/{folder} && ls *.sublet")).await?;
    let expected = BTreeSet::from([&first, &second, &of_lost].map(String::as_str));
    ensure!(files.lines().collect::<BTreeSet<_>>() == expected, "the folder has {files}");
    Ok(second)
}

/// With the manual's commands.
async fn derived_key(home: &Space, folder: &str) -> Result<String> {
    let page = include_str!("../../../../docs/admins/backup-policy.md");
    let commands =
        page.split_once("```sh\nkey=").and_then(|(_, rest)| rest.split_once("```")).context("no commands")?.0;
    let script = format!("key={}", commands.replace("tenant-backups", &home.name).replace("team/dev", folder));
    let output = home.cluster.command("sh").args(["-ec", &script]).output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

async fn clone_with_a_grant(home: &Space, mut spec: Value, file: &str) -> Result<Tenant> {
    let (address, class) = (home.at(VIRTUAL_CLUSTER, "clone"), CLASS.at("", spec.text("className")));
    spec.set("backups.restore.file", file);
    home.cluster.create(&address, json!({"spec": spec})).await?;
    let refused = home.cluster.until_reason(&address, "Restored", "BackupRefused").await?;
    ensure!(refused.text("message").contains("backups.clones"), "{refused}");

    // Even in its own folder and under its own name, the file does not open with its key.
    let (name, renamed) = (&home.name, file.replacen("_dev_", "_clone_", 1));
    home.exec("s3", &format!("cd {FOLDER}/{name} && mkdir clone && cp dev/{file} clone/{renamed}")).await?;
    let (_, _, errors) = try_sublet(&home.cluster, name, &format!("restore clone --file {renamed}")).await?;
    ensure!(errors.contains("another key"), "{errors}");

    let grant = json!({"from": format!("{name}/dev"), "to": format!("{name}/clone")});
    home.cluster.api.merge(&class, &json!({"spec": {"backups": {"clones": [grant]}}})).await?;
    sublet(&home.cluster, name, "restore clone --backup second").await?;
    Tenant::open(&home.cluster, &address).await
}
