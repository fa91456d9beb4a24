//! Backups to a real S3 server and to a volume, restores over a live tenant and as a clone, and lost quorum.

use std::collections::BTreeSet;
use std::mem::ManuallyDrop;

use sublet_e2e::prelude::*;

use crate::support::{Hook, sublet, try_sublet, until_answer, web_service};

pub const FOLDER: &str = "/tmp/s3/backups/team";

pub fn small_claim() -> Value {
    json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "64Mi"}}}})
}

/// Runs the pod `s3`, and returns the destination that it serves.
pub async fn serve_s3(home: &Space) -> Result<Value> {
    let credentials = json!({"AWS_ACCESS_KEY_ID": "user", "AWS_SECRET_ACCESS_KEY": "secret"});
    home.create(SECRET, "s3", json!({"stringData": credentials})).await?;
    let script = "mkdir -p /tmp/s3/backups; exec /rclone serve s3 --config /dev/null --addr :9000 \
                  --auth-key user,secret --dir-cache-time 50ms /tmp/s3";
    let probe = json!({"tcpSocket": {"port": 9000}, "periodSeconds": 1});
    let container = json!({"image": "sublet.test/rclone:dev", "readinessProbe": probe});
    let server = home.run("s3", pod(script, json!({"container": container}))).await?;
    let endpoint = format!("http://{}:9000", server.text("status.podIP"));
    let bucket = json!({"endpoint": endpoint, "bucket": "backups", "prefix": "team", "credentialsSecretName": "s3"});
    Ok(json!({"keySecretName": "backup-key", "s3": bucket}))
}

pub async fn start(home: &Space, name: &str, spec: Value) -> Result<Tenant> {
    home.create(VIRTUAL_CLUSTER, name, json!({"spec": spec})).await?;
    let tenant = Tenant::open(&home.cluster, &home.at(VIRTUAL_CLUSTER, name)).await?;
    tenant.until_ready().await?;
    Ok(tenant)
}

/// Returns the backup's status.
async fn until_saved(home: &Space, name: &str) -> Result<Value> {
    let backup = home
        .until(BACKUP, name, |backup| backup.is_condition_true("Ready") || backup.is_condition_true("Stalled"))
        .await?;
    ensure!(backup.is_condition_true("Ready") && backup.text("status.notIncluded").contains("volumes"), "{backup}");
    Ok(backup["status"].clone())
}

/// The steps share their tenants, because a new one is the costliest thing in the suite. Every Job gets an init
/// container from the host, as in a service mesh.
#[tokio::test]
#[ignore = "long"]
async fn a_backup_is_restored_over_its_tenant_and_as_a_clone_but_not_when_truncated() -> Result<()> {
    let home = Cluster::host().await?.space("backup").await?;
    home.create(SECRET, "backup-key", json!({"stringData": {"key": "0123456789abcdef".repeat(2)}})).await?;
    home.create(PVC, "backups", small_claim()).await?;
    let spec = json!({"controlPlane": {"optimizeFor": "Speed"}});
    let (bucket, tenant, hook) = tokio::try_join!(serve_s3(&home), start(&home, "dev", spec), Hook::start(&home))?;
    let mut mesh = hook.admission("/add-init-container", POD, &home).await?;
    mesh["webhooks"][0]["objectSelector"] = json!({"matchLabels": {names::COMPONENT: "backup"}});
    home.cluster.create(&MUTATING_WEBHOOKS.at("", &home.name), mesh).await?;
    tenant.edit(json!({"backups": {"destination": bucket}})).await?;

    // It goes with its tenant.
    let space = ManuallyDrop::new(tenant.space("app").await?);
    let mut service = web_service("web");
    service.set("spec.type", "NodePort");
    let service = space.create(SERVICE, "web", service).await?;
    space.create(SECRET, "password", json!({"stringData": {"word": "kept"}})).await?;
    space.create(PVC, "doomed", small_claim()).await?;
    let (web, _) = tokio::try_join!(space.deploy("web", 1, pod(WEB, json!({}))), space.run_with_claim("keeper"))?;
    space.exec("keeper", "echo written > /data/file").await?;
    let doomed = space.until(PVC, "doomed", |claim| claim.text("status.phase") == "Bound").await?;

    let volume = json!({"keySecretName": "backup-key", "volume": {"claimName": "backups"}});
    sublet(&home.cluster, &home.name, "backup dev --name in-bucket --timeout 2m").await?;
    ensure!(home.get(BACKUP, "in-bucket").await?.is_condition_true("Ready"), "backup did not wait");
    home.create(BACKUP, "on-volume", json!({"spec": {"clusterName": "dev", "destination": volume}})).await?;
    let (in_bucket, on_volume) = (until_saved(&home, "in-bucket").await?, until_saved(&home, "on-volume").await?);
    let file = in_bucket.text("file");
    assert_eq!(
        home.exec("s3", &format!("sha256sum < {FOLDER}/{file} | cut -c 1-64")).await?,
        in_bucket.text("checksum")
    );
    assert_eq!(home.exec("s3", &format!("grep -c /registry/ {FOLDER}/{file}; true")).await?, "0");
    the_manuals_commands_open_it(&home, file, &"0123456789abcdef".repeat(2)).await?;

    space.delete(SECRET, "password").await?;
    space.delete(PVC, "doomed").await?;
    tenant.host.until_gone(&tenant.copy_address(PVC, &doomed)).await?;
    let later = tenant.copy(PVC, &space.create(PVC, "later", small_claim()).await?).await?;

    let live = async {
        a_truncated_file_changes_nothing(&home, &tenant, file).await?;
        restore_over(&tenant, &space, "in-bucket", &later).await?;
        until_answer(&space, "keeper", "web", web[0].name()).await
    };
    let restore = json!({"file": on_volume["file"], "destination": volume});
    tokio::try_join!(live, clone_works(&home, restore, &service, &web[0]))?;
    the_schedule_keeps_only_so_many(&home, &tenant, file).await
}

/// One tenant of three replicas, since each restore has it grow again.
#[tokio::test]
#[ignore = "long"]
async fn three_replicas_are_restored_and_that_is_undone_and_a_survivor_recovers_their_quorum() -> Result<()> {
    let home = Cluster::host().await?.space("quorum").await?;
    home.create(SECRET, "backup-key", json!({"stringData": {"key": "0123456789abcdef".repeat(2)}})).await?;
    let spec = json!({"controlPlane": {"replicas": 3, "optimizeFor": "Speed"}});
    let address = home.at(VIRTUAL_CLUSTER, "dev");
    home.cluster.create(&address, json!({"spec": spec})).await?;
    let (bucket, tenant) = tokio::try_join!(serve_s3(&home), Tenant::open(&home.cluster, &address))?;
    tenant.edit(json!({"backups": {"destination": bucket}})).await?;
    tenant.until_holding(&["Ready", "HighlyAvailable"]).await?;
    let later = SECRET.at("default", "later");
    let restore = async |flags: &str| {
        sublet(&home.cluster, &home.name, &format!("restore dev {flags} --timeout 5m")).await?;
        tenant.until_holding(&["Restored", "Ready", "HighlyAvailable", "StoreIntact"]).await?;
        eventually("the API answers", async || Ok(tenant.api.get(&later).await?)).await
    };

    sublet(&home.cluster, &home.name, "backup dev --timeout 2m").await?;
    let written = tenant.create(&later, json!({"stringData": {"word": "kept"}})).await?;
    ensure!(restore("--latest").await?.is_none(), "the objects are not the backup's");
    let undone = restore("--undo").await?.context("the restore was not undone")?;
    ensure!(undone.uid() == written.uid() && undone.text("data.word") == "a2VwdA==");

    tenant.edit(json!({"backups": {"destination": null, "restore": null}})).await?;
    home.kubectl(&["annotate", "pvc/data-dev-0", "pvc/data-dev-1", "sublet.dev/discard-data=true"]).await?;
    home.kubectl(&["delete", "--wait=false", "pvc/data-dev-0", "pvc/data-dev-1", "pod/dev-0", "pod/dev-1"]).await?;
    let is_down = |cluster: &Value| cluster.is_observed() && !cluster.is_condition_true("ControlPlaneReady");
    home.until(VIRTUAL_CLUSTER, "dev", is_down).await?;
    let recovered = restore("--from-member 2").await?.context("the survivor's objects are gone")?;
    ensure!(recovered.uid() == written.uid() && recovered.text("data.word") == "a2VwdA==");
    Ok(())
}

/// With the real `age` and `etcdutl`. `age` reads a passphrase only from a terminal, which `script` gives it.
pub async fn the_manuals_commands_open_it(home: &Space, file: &str, key: &str) -> Result<()> {
    let page = include_str!("../../../../docs/tenants/backups.md");
    let commands =
        page.split_once("umask 077\n").and_then(|(_, rest)| rest.split_once("```")).context("no commands")?.0;
    let script = r#"set -eu; cd "$(mktemp -d)"; trap 'rm -r "$PWD"' EXIT
        kubectl --namespace "$1" exec s3 -- cat "$2" > FILE.sublet
        printf '%s\n' "$3" | script --quiet --return --command "set -e; $4" /dev/null >&2
        test -s restored/member/snap/db; cat manifest.json"#;
    let arguments = ["-c", script, "sh", &home.name, &format!("{FOLDER}/{file}"), key, commands];
    let output = home.cluster.command("sh").args(arguments).output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let manifest: Value = serde_json::from_slice(&output.stdout)?;
    ensure!(manifest.text("origin.cluster") == format!("{}/dev", home.name) && manifest.has("encryptionKey"));
    Ok(())
}

async fn a_truncated_file_changes_nothing(home: &Space, tenant: &Tenant, file: &str) -> Result<()> {
    let before = tenant.host.get(&tenant.control_plane_address()).await?;
    home.exec("s3", &format!("head -c 100000 {FOLDER}/{file} > {FOLDER}/cut.sublet")).await?;
    let (code, _, errors) = try_sublet(&home.cluster, &home.name, "restore dev --file cut.sublet --timeout 2m").await?;
    let is_refused = code == Some(1) && errors.contains("BackupRefused") && errors.contains("truncated");
    ensure!(is_refused, "restore exits with {code:?}: {errors}");
    let after = tenant.host.get(&tenant.control_plane_address()).await?;
    ensure!(after.uid() == before.uid() && !after.is_terminating(), "the control plane was stopped");
    Ok(())
}

async fn restore_over(tenant: &Tenant, space: &Space, backup: &str, later: &Value) -> Result<()> {
    let copies = tenant.copied_workloads(&space.name).await?;
    let Key { namespace, name } = &tenant.address.key;
    sublet(&tenant.host, namespace, &format!("restore {name} --backup {backup} --timeout 4m")).await?;
    ensure!(tenant.host.get(&tenant.address).await?.is_condition_true("Restored"), "restore did not wait");
    tenant.until_ready().await?;

    ensure!(space.get(SECRET, "password").await?.text("data.word") == "a2VwdA==");
    ensure!(tenant.api.get(&space.at(PVC, "later")).await?.is_none(), "the store is not the backup's");
    space.until(PVC, "doomed", |claim| claim.text("status.phase") == "Lost").await?;
    let kept = format!("{}/later", space.name);
    let reports =
        |cluster: &Value| cluster.condition("StoreIntact").is_some_and(|store| store.text("message").contains(&kept));
    tenant.host.until(&tenant.address, "reports the claim that was made since", reports).await?;
    ensure!(tenant.host.get(&PVC.of(later)).await?.uid() == later.uid());
    ensure!(tenant.copied_workloads(&space.name).await? == copies, "a pod or a claim was touched");
    let read = eventually("exec works", async || space.exec("keeper", "cat /data/file").await).await?;
    ensure!(read == "written", "the volume has {read}");
    Ok(())
}

async fn clone_works(home: &Space, restore: Value, service: &Value, web: &Value) -> Result<()> {
    let address = home.at(VIRTUAL_CLUSTER, "clone");
    home.cluster
        .create(&address, json!({"spec": {"controlPlane": {"optimizeFor": "Speed"}, "backups": {"restore": restore}}}))
        .await?;
    home.cluster.until_reason(&address, "Restored", "Restored").await?;
    let clone = Tenant::open(&home.cluster, &address).await?;
    clone.until_ready().await?;
    let space = ManuallyDrop::new(Space { cluster: Cluster::clone(&clone), name: service.namespace().to_owned() });
    ensure!(space.get(SECRET, "password").await?.text("data.word") == "a2VwdA==");
    space.until(PVC, "keeper", |claim| claim.text("status.phase") == "Lost").await?;
    lost_pvcs_are_named_and_fail_the_status(home, &clone, &space).await?;

    let has_moved =
        |now: &Value| now.text("spec.type") == "NodePort" && now["spec"]["clusterIP"] != service["spec"]["clusterIP"];
    let moved = space.until(SERVICE, "web", has_moved).await?;
    ensure!(moved.uid() == service.uid() && moved.at("spec.ports") != service.at("spec.ports"), "{moved}");
    clone.until_gone(&POD.of(web)).await?;
    let (web, _) = tokio::try_join!(space.ready_pods("app=web", 1), space.run("client", pod("sleep 3600", json!({}))))?;
    until_answer(&space, "client", "web", web[0].name()).await
}

async fn lost_pvcs_are_named_and_fail_the_status(home: &Space, clone: &Tenant, space: &Space) -> Result<()> {
    let lost = ["doomed", "keeper"].map(|name| format!("{}/{name}", space.name));
    let names_both = |cause: &Value| {
        cause["reason"] == "ClaimsLost" && lost.iter().all(|pvc| cause.text("message").contains(pvc.as_str()))
    };
    let reports = |cluster: &Value| {
        cluster.condition("VolumesBound").is_some_and(|bound| bound["status"] == "False" && names_both(bound))
    };
    clone.host.until(&clone.address, "names its lost PVCs", reports).await?;
    let line = format!("status {} -o json", clone.address.key.name);
    eventually("status fails although the tenant is Ready", async || {
        let (code, output, _) = try_sublet(&home.cluster, &home.name, &line).await?;
        let status: Value = output.parse()?;
        let is_explained = status.items("problems").iter().any(names_both);
        ensure!(code == Some(1) && status.is("ready") && is_explained, "it exits with {code:?}: {output}");
        Ok(())
    })
    .await
}

async fn the_schedule_keeps_only_so_many(home: &Space, tenant: &Tenant, manual: &str) -> Result<()> {
    let mut last = String::new();
    // The time that a schedule last named is due at once.
    for schedule in ["0 0 1 1 *", "0 0 2 1 *"] {
        tenant.edit(json!({"backups": {"schedule": schedule, "keep": 1}})).await?;
        let earlier = last;
        last = eventually("the one scheduled backup is a new one", async || {
            let backups = home.list(BACKUP, "sublet.dev/scheduled").await?;
            let [backup] = backups.as_slice() else { bail!("there are {backups:?}") };
            ensure!(backup.is_condition_true("Ready") && backup.text("status.file") != earlier, "{backup}");
            Ok(backup.text("status.file").to_owned())
        })
        .await?;
    }
    tenant.until_condition("BackedUp", "Completed").await?;
    let files = home.exec("s3", &format!("ls {FOLDER}")).await?;
    let restored = tenant.until_condition("Restored", "Restored").await?;
    let saved = restored.text("message").split([' ', ':']).find(|word| word.ends_with("_before-restore.sublet"));
    let expected = BTreeSet::from(["cut.sublet", manual, last.as_str(), saved.context("nothing was saved")?]);
    let found: BTreeSet<_> = files.lines().collect();
    ensure!(found == expected, "the bucket has {files}");
    Ok(())
}
