//! The sample CI job, on a pool whose tenants start from a backup.

use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::process::{Output, Stdio};

use sublet_e2e::prelude::*;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::backups::start;
use crate::support::{claim, sublet};

const SCRIPT: &str = "../../config/samples/ci/test-in-tenant.sh";
const SPARES: &str = "sublet.dev/pool=ci,!sublet.dev/claim-uid";
const TITLE: &str = "--keep \"$(exit 9)\"; `exit 9` ' a=b\nnext: line";
/// Prints the application's data and overwrites it. Then it waits for a line, and ends with that as its code.
const TESTS: &str = r#"
    for attempt in $(seq 150); do
      data=$(kubectl --namespace shop exec deployment/app -- cat /data/file) && break
      sleep 2
    done
    kubectl --namespace shop exec deployment/app -- sh -c 'echo used > /data/file' || exit
    echo "$data"; read -r code; exit "$code""#;

/// Only one spare is waited for, since each costs several Jobs and a start.
#[tokio::test]
#[ignore = "long"]
async fn a_ci_job_gets_a_backups_data_in_a_tenant_with_its_own_keys_and_lets_it_go_on_failure() -> Result<()> {
    let home = Cluster::host().await?.space("claims").await?;
    let (restore, source_keys) = back_up_an_application(&home).await?;
    let template = json!({"spec": {"controlPlane": {"optimizeFor": "Speed"}, "backups": {"restore": restore}}});
    home.create(VIRTUAL_CLUSTER_POOL, "ci", json!({"spec": {"size": 1, "template": template}})).await?;
    let runner = runner(&home).await?;

    let refused = job(&home, &runner, "12; exit 0").output().await?;
    ensure!(refused.status.code() == Some(2) && home.list(VIRTUAL_CLUSTER_CLAIM, "").await?.is_empty(), "{refused:?}");

    let spare = until_full(&home).await?;
    ensure!(spare.is_condition_true("Restored"), "the pool is full before its restore: {}", spare["status"]);
    let mut keys = [source_keys, keys_of(&home, spare.name()).await?].concat();
    let ended = run_job(&home, &runner, spare.name(), 7).await?;
    ensure!(ended.status.code() == Some(7), "{ended:?}");
    let claims = home.list(VIRTUAL_CLUSTER_CLAIM, "").await?;
    ensure!(claims.iter().all(Json::is_terminating), "the job left {claims:?}");
    // The next spare has its keys before its restore, and the first shows that a restore brings none of the source's.
    let next = within(bucket::PATIENCE, "the tenant is being destroyed, and the next has its keys", async || {
        let tenant = home.cluster.api.get(&VIRTUAL_CLUSTER.of(&spare)).await?;
        ensure!(tenant.is_none_or(|tenant| tenant.is_terminating()), "the claim's tenant stays");
        keys_of(&home, home.list(VIRTUAL_CLUSTER, SPARES).await?.first().context("there is no spare")?.name()).await
    })
    .await?;
    keys.extend(next);
    ensure!(keys.iter().collect::<BTreeSet<_>>().len() == keys.len(), "two tenants share a key or a certificate");
    Ok(())
}

/// Returns the request to restore that backup, and the keys of its tenant, which is deleted.
async fn back_up_an_application(home: &Space) -> Result<(Value, Vec<String>)> {
    home.create(SECRET, "backup-key", json!({"stringData": {"key": bucket::KEY}})).await?;
    home.create(PVC, "backups", claim(&json!({}))).await?;
    let destination = json!({"keySecretName": "backup-key", "volume": {"claimName": "backups"}});
    let backups = json!({"destination": destination, "volumes": {"useSnapshots": false}});
    let source = start(home, "source", json!({"controlPlane": {"optimizeFor": "Speed"}, "backups": backups})).await?;
    // It goes with its tenant.
    let shop = ManuallyDrop::new(source.space_named("shop").await?);
    shop.create(PVC, "data", claim(&json!({}))).await?;
    let mounted = json!({
        "spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]},
        "container": {"volumeMounts": [{"name": "data", "mountPath": "/data"}]},
    });
    let app = shop.deploy("app", 1, pod("sleep 3600", mounted)).await?.remove(0);
    shop.exec(app.name(), "echo seeded > /data/file").await?;
    let backup = home.back_up("source", "seed").await?;
    ensure!(backup.is_condition_true("Ready"), "{}", backup["status"]);
    let keys = keys_of(home, "source").await?;
    home.delete(VIRTUAL_CLUSTER, "source").await?;
    Ok((json!({"file": backup.at("status.file"), "destination": destination}), keys))
}

/// A tenant's CAs, its service-account key and its admin's key.
async fn keys_of(home: &Space, name: &str) -> Result<Vec<String>> {
    let id = names::TenantId::of(&Key::new(&home.name, name));
    let cas = home.cluster.get(&SECRET.at(OPERATOR_NAMESPACE, &format!("{id}-authority"))).await?;
    ensure!(["ca.key", "sa.key"].iter().all(|entry| cas["data"][*entry].is_string()), "the CA Secret lacks a key");
    // The backup's Secrets can be read only with the backup's encryption key.
    let own = cas.entries("data").filter(|(entry, _)| entry.split('.').next() != Some("encryption"));
    let admin = home.get(SECRET, &format!("{name}-kubeconfig")).await?;
    let values = own.map(|(_, value)| value).chain([&admin["data"]["tls.key"]]);
    Ok(values.map(Value::to_string).collect())
}

/// The host, as the sample's ServiceAccount.
async fn runner(home: &Space) -> Result<Cluster> {
    home.apply(include_str!("../../../../config/samples/ci/rbac.yaml")).await?;
    let token = home.kubectl(&["create", "token", "ci", "--duration=2h"]).await?;
    let mut config: Value =
        home.kubectl(&["config", "view", "--minify", "--flatten", "--output=json"]).await?.parse()?;
    config["users"][0]["user"] = json!({"token": token.trim()});
    let path = std::env::temp_dir().join("sublet-e2e").join(unique("runner"));
    std::fs::write(&path, config.to_string())?;
    Cluster::open(&path).await
}

/// Returns the one spare.
async fn until_full(home: &Space) -> Result<Value> {
    within(bucket::PATIENCE, "the pool is full", async || {
        let pool = home.get(VIRTUAL_CLUSTER_POOL, "ci").await?;
        let mut spares = home.list(VIRTUAL_CLUSTER, SPARES).await?;
        let states: Vec<_> = spares.iter().map(|spare| spare["status"].to_string()).collect();
        ensure!(pool.is_condition_true("Ready") && spares.len() == 1, "it has {}, with {states:?}", pool["status"]);
        Ok(spares.remove(0))
    })
    .await
}

fn job(home: &Space, runner: &Cluster, number: &str) -> tokio::process::Command {
    let mut job = runner.command(SCRIPT);
    job.envs([("NAMESPACE", home.name.as_str()), ("POOL", "ci"), ("PR_NUMBER", number), ("PR_TITLE", TITLE)]);
    job.args(["sh", "-c", TESTS]);
    job
}

/// Looks at the claim while the job's tests wait, and then has them end with `code`.
async fn run_job(home: &Space, runner: &Cluster, spare: &str, code: i32) -> Result<Output> {
    let mut child = job(home, runner, "12").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(child.stdout.take().context("the job has no output")?).lines();
    let data = lines.next_line().await?;
    ensure!(data.as_deref() == Some("seeded"), "the job reads {data:?}");

    let claims = home.list(VIRTUAL_CLUSTER_CLAIM, "pull-request=12").await?;
    let claim = claims.iter().find(|claim| claim.text("status.virtualClusterName") == spare);
    let claim = claim.with_context(|| format!("no claim has the spare {spare}: {claims:?}"))?;
    ensure!(claim.annotation("pull-request-title") == Some(TITLE) && claim.has("status.expiresAt"), "{claim}");
    let by_name = async |line: &str| sublet(&home.cluster, &home.name, &line.replace("CLAIM", claim.name())).await;
    let status: Value = by_name("status CLAIM -o json").await?.parse()?;
    ensure!(status.text("cluster").ends_with(spare) && status.text("claim.pool") == "ci", "{status}");
    ensure!(by_name("kubeconfig CLAIM").await?.contains(&format!("https://{spare}.{}.svc", home.name)));
    ensure!(by_name("connect CLAIM -- kubectl -n shop exec deployment/app -- cat /data/file").await?.trim() == "used");

    child.stdin.take().context("the job has no input")?.write_all(format!("{code}\n").as_bytes()).await?;
    Ok(child.wait_with_output().await?)
}
