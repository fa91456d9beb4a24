//! The `sublet` command, as a user runs it.

use std::path::Path;
use std::process::Stdio;

use sublet_e2e::prelude::*;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support;

async fn attempt(space: &Space, line: &str) -> Result<(Option<i32>, String, String)> {
    support::try_sublet(&space.cluster, &space.name, line).await
}

async fn sublet(space: &Space, line: &str) -> Result<String> {
    support::sublet(&space.cluster, &space.name, line).await
}

async fn parsed(space: &Space, line: &str) -> Result<Value> {
    Ok(sublet(space, line).await?.parse()?)
}

#[tokio::test]
#[ignore = "long"]
async fn a_tenant_is_made_used_examined_and_deleted_by_command() -> Result<()> {
    let space = Cluster::host().await?.space("cli").await?;
    let class = class_converted_from_a_quota(&space).await.context("convert")?;
    let cluster = parsed(&space, &format!("create dev --class {class} --timeout 3m -o json")).await?;
    ensure!(cluster.is_condition_true("Ready"), "create ends with {cluster}");
    let listed = sublet(&space, "list -A -o wide").await?;
    ensure!(listed.contains(cluster.text("status.workloadNamespace")), "list prints {listed}");
    ensure!(parsed(&space, "status dev -o json").await?["problems"] == json!([]));
    let (code, ..) = attempt(&space, "connect dev -- expr 1 +").await?;
    ensure!(code == Some(2), "connect turns its command's code 2 into {code:?}");

    Box::pin(a_pod_without_requests_runs_under_the_quota(&space)).await.context("convert")?;
    Box::pin(users_get_certificates_with_no_rights(&space)).await.context("kubeconfig")?;
    objects_are_located_both_ways(&space).await.context("locate")?;
    the_bundle_has_logs_and_no_secret(&space).await.context("support-bundle")?;
    the_port_outlives_the_control_plane(&space).await.context("connect")?;

    let (code, ..) = attempt(&space, "delete dev misspelt").await?;
    ensure!(code == Some(1) && !space.get(VIRTUAL_CLUSTER, "dev").await?.is_terminating());
    sublet(&space, "delete dev --timeout 3m").await?;
    ensure!(sublet(&space, "list -o name").await?.is_empty(), "delete did not wait");
    Ok(())
}

/// On top of the default class, which names the versions that the host has images of.
async fn class_converted_from_a_quota(space: &Space) -> Result<String> {
    let quota = json!({"requests.cpu": "4", "requests.memory": "4Gi", "limits.cpu": "8", "limits.memory": "8Gi"});
    let file = std::env::temp_dir().join(unique("vcluster"));
    std::fs::write(&file, json!({"policies": {"resourceQuota": {"enabled": true, "quota": quota}}}).to_string())?;
    let converted = parsed(space, &format!("convert {} --name dev -o json", file.display())).await;
    std::fs::remove_file(&file)?;
    let mut converted = converted?;
    space.cluster.class(converted["items"][0]["spec"].take()).await
}

async fn a_pod_without_requests_runs_under_the_quota(space: &Space) -> Result<()> {
    let tenant = Tenant::open(&space.cluster, &space.at(VIRTUAL_CLUSTER, "dev")).await?;
    let quota = space.cluster.get(&QUOTA.at(&tenant.id, "sublet")).await?;
    let hard = quota.at("spec.hard");
    ensure!(hard["requests.cpu"] == "4" && hard["limits.memory"] == "8Gi", "the quota is {hard}");
    let address = POD.at("default", "plain");
    tenant.until(&QUOTA.at("default", "sublet-tenant"), "is counted", |quota| quota.has("status.used")).await?;
    tenant.create(&address, pod("sleep 3600", json!({}))).await?;
    tenant.until(&address, "is Ready", |pod| pod.is_condition_true("Ready")).await.map(drop)
}

async fn users_get_certificates_with_no_rights(space: &Space) -> Result<()> {
    let address = space.get(SERVICE, "dev").await?.text("spec.clusterIP").to_owned();
    let line = format!("kubeconfig dev --user ada --group one --group two --duration 10m --server https://{address}");
    let path = std::env::temp_dir().join(unique("ada"));
    std::fs::write(&path, sublet(space, &line).await?)?;
    let ada = Cluster::open(&path).await?;
    let review = ada.kubectl(&["auth", "whoami", "-o", "json"]).await;
    std::fs::remove_file(&path)?;
    let user = review?.parse::<Value>()?.at("status.userInfo").clone();
    let is_in = |group: &str| user.texts("groups").any(|found| found == group);
    ensure!(user["username"] == "ada" && is_in("one") && is_in("two"), "the tenant sees {user}");
    let refusal = ada.api.list(SECRET, "", Filter::ALL).await.err().and_then(|error| error.code());
    ensure!(refusal == Some(403), "listing Secrets gives {refusal:?}");

    let tenant = Tenant::open(&space.cluster, &space.at(VIRTUAL_CLUSTER, "dev")).await?;
    let asked = tenant.kubectl(&["get", "csr", "--output=jsonpath={.items[*].spec.expirationSeconds}"]).await?;
    ensure!(asked.split_whitespace().any(|seconds| seconds == "600"), "the certificates last {asked:?} seconds");
    Ok(())
}

async fn objects_are_located_both_ways(space: &Space) -> Result<()> {
    let there = parsed(space, "locate svc kube-system/kube-dns --in dev -o json").await?;
    let copy = Key::new(there[0].text("host.namespace"), there[0].text("host.name"));
    let back = parsed(space, &format!("locate service {copy} -o json")).await?;
    ensure!(back == there && back[0]["cluster"] == format!("{}/dev", space.name), "{there} leads back to {back}");
    let (code, ..) = attempt(space, "locate pod absent --in dev").await?;
    ensure!(code == Some(1), "a pod that does not exist gives {code:?}");
    Ok(())
}

fn contents(path: &Path) -> Result<String> {
    if path.is_dir() {
        std::fs::read_dir(path)?.map(|entry| contents(&entry?.path())).collect()
    } else {
        Ok(std::fs::read_to_string(path)?)
    }
}

async fn the_bundle_has_logs_and_no_secret(space: &Space) -> Result<()> {
    let root = std::env::temp_dir().join(unique("bundle"));
    sublet(space, &format!("support-bundle dev --directory {}", root.display())).await?;
    let log = contents(&root.join(format!("tenants/{}/dev/control-plane/dev-0.kube-apiserver.log", space.name)));
    let all = contents(&root)?;
    std::fs::remove_dir_all(&root)?;
    ensure!(!log?.trim().is_empty() && all.contains("evictions.sublet.dev"), "the bundle lacks a part");
    let webhooks = space.cluster.get(&VALIDATING_WEBHOOKS.at("", "sublet")).await?;
    let token = webhooks["webhooks"][0].text("clientConfig.service.path").rsplit('/').next().unwrap_or_default();
    let secret = space.get(SECRET, "dev-kubeconfig").await?;
    for (what, text) in [("the webhook's token", token), ("the admin's key", secret["data"]["tls.key"].text(""))] {
        ensure!(!all.contains(text), "the bundle holds {what}");
    }
    Ok(())
}

async fn the_port_outlives_the_control_plane(space: &Space) -> Result<()> {
    let mut command = space.cluster.command("sublet");
    let mut child = command.args(["connect", "dev", "--no-shell", "-n", &space.name]).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(child.stdout.take().context("it has no output")?).lines();
    let path = lines.next_line().await?.context("it ended without a kubeconfig")?;
    let tenant = Cluster::open(Path::new(&path)).await?;
    tenant.kubectl(&["create", "configmap", "kept", "--from-literal=a=b"]).await?;

    let old = space.get(POD, "dev-0").await?;
    space.delete(POD, "dev-0").await?;
    space.until(POD, "dev-0", |pod| pod.uid() != old.uid()).await?;
    eventually("the same port answers", async || tenant.kubectl(&["get", "configmap", "kept"]).await).await?;

    let pid = child.id().context("it has ended")?;
    tenant.command("sh").args(["-c", &format!("kill {pid}")]).status().await?;
    ensure!(child.wait().await?.success() && !Path::new(&path).exists(), "it left its kubeconfig behind");
    Ok(())
}

#[tokio::test]
async fn a_tenant_that_cannot_start_is_explained() -> Result<()> {
    let space = Cluster::host().await?.space("cli").await?;
    let (code, _, errors) = attempt(&space, "create typo --set nodes.shwo=All").await?;
    ensure!(code == Some(1) && errors.contains("shwo"), "a misspelt field gives {code:?}: {errors}");
    let (code, _, errors) = attempt(&space, "create lost --class absent --timeout 2m").await?;
    ensure!(code == Some(1) && errors.contains("ClassMissing"), "create exits with {code:?}: {errors}");
    let (code, output, _) = attempt(&space, "status lost").await?;
    ensure!(code == Some(1) && output.contains("this namespace may use: default"), "status prints {output}");
    Ok(())
}

#[tokio::test]
async fn doctor_passes_the_host_and_finds_that_it_enforces_policies() -> Result<()> {
    let space = Cluster::host().await?.space("cli").await?;
    let (code, output, notes) = attempt(&space, "doctor -o json").await?;
    ensure!(code == Some(0), "doctor exits with {code:?}: {output}{notes}");
    let findings: Value = output.parse()?;
    let is_well = findings.items("").iter().all(|finding| finding["result"] == "ok");
    ensure!(
        is_well && output.contains("enforces NetworkPolicy") && output.contains("webhook-call"),
        "doctor finds {output}"
    );
    let probed = notes.split([' ', '.']).find(|word| word.starts_with("sublet-doctor-")).context("no probe ran")?;
    space.cluster.until_gone(&NAMESPACE.at("", probed)).await
}
