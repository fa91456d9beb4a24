//! `sublet migrate`, killed in each of its steps, against [a stand-in](super::vcluster) for vcluster.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::HostName;
use sublet_core::resource::{
    CONFIG_MAP, DEPLOYMENT, JOB, Key, POD, PV, PVC, Resource, SECRET, SERVICE, VIRTUAL_CLUSTER,
};
use sublet_runtime::api::Filter;

use super::vcluster::{EXTRA_NAME, MARKER, NAME, SHOP, StandIn, host_name, until_step};
use crate::{Cluster, Tenant, eventually, pod, throughout};

const CART: Resource = Resource::new("shop.test/v1", "Cart", "carts");
const APPLY: &str = "dev --apply --set controlPlane.optimizeFor=Speed";
const STEPS: [&str; 9] =
    ["Create", "Pause", "Import", "StopSource", "StopPods", "MoveVolumes", "Services", "Admission", "Start"];
const UNDO_STEPS: [&str; 5] = ["StopTenant", "DeleteTenant", "Restore", "StartSource", "CleanUp"];

/// `loaded` is the directory of the charts.
pub async fn run(loaded: &str) -> Result<()> {
    let stand_in = Box::pin(StandIn::start(&Cluster::host().await?, Path::new(loaded.trim()), 2)).await?;
    Box::pin(add_objects(&stand_in)).await?;
    let mut rows = rows_in_source(&stand_in).await?;
    Box::pin(check_plan(&stand_in)).await?;

    kill_in_each(&stand_in, APPLY, &STEPS[..3]).await?;
    Box::pin(check_freeze(&stand_in)).await?;
    kill_in_each(&stand_in, "dev --apply --skip-refused", &STEPS[3..5]).await?;
    kill_between_claims(&stand_in).await?;
    Box::pin(roll_back(&stand_in, &rows)).await?;
    stand_in.source.kubectl(&["delete", "service", "claimed", "--namespace", SHOP]).await?;
    println!("Killed in each step up to the volumes' move, and rolled back from there.");

    kill_in_each(&stand_in, APPLY, &STEPS).await?;
    let tenant = Box::pin(finish(&stand_in, &rows)).await?;
    exec(&tenant, SHOP, "db-0", "echo more >>/data/rows").await?;
    rows = rows_in_tenant(&tenant, stand_in.volumes).await?;
    Box::pin(roll_back(&stand_in, &rows)).await?;
    println!("Killed in each step and resumed. The rollback kept what was written meanwhile.");

    let tenant = Box::pin(finish(&stand_in, &rows)).await?;
    Box::pin(import(&stand_in, &tenant, &rows)).await?;
    println!("Imported through a kubeconfig, and filled a volume as the manual says.");
    Box::pin(confirm(&stand_in, &tenant, &rows)).await?;
    println!("Confirmed, and uninstalled the stand-in.");
    stand_in.remove().await
}

/// What no chart has: owners, a status, a finished Job, another field manager, and a second revision of the release.
async fn add_objects(stand_in: &StandIn) -> Result<()> {
    let source = &stand_in.source;
    source.helm(&["upgrade", SHOP, &stand_in.chart, "-n", SHOP, "--reuse-values", "--set=password=second"]).await?;
    let web = source.get(&DEPLOYMENT.at(SHOP, "web")).await?;
    let owned = |owner: Value| json!({"metadata": {"ownerReferences": [owner]}});
    let cart = source.create(&CART.at(SHOP, "first"), owned(DEPLOYMENT.owner("web", web.uid(), false))).await?;
    source.api.merge(&CART.of(&cart).part("status"), &json!({"status": {"paid": true}})).await?;
    source.create(&SECRET.at(SHOP, "receipt"), owned(CART.owner("first", cart.uid(), true))).await?;
    apply_prices(source, "1").await?;
    let claimed = json!({"spec": {"ports": [{"port": 80}], "externalIPs": ["192.0.2.1"]}});
    source.create(&SERVICE.at(SHOP, "claimed"), claimed).await?;
    let template = pod("true", json!({"spec": {"restartPolicy": "Never"}}));
    let job = source.create(&JOB.at(SHOP, "once"), json!({"spec": {"template": template}})).await?;
    let conditions = ["SuccessCriteriaMet", "Complete"].map(|kind| json!({"type": kind, "status": "True"}));
    let time = job.at("metadata.creationTimestamp");
    let status = json!({"succeeded": 1, "startTime": time, "completionTime": time, "conditions": conditions});
    source.api.merge(&JOB.of(&job).part("status"), &json!({"status": status})).await?;
    Ok(())
}

/// It fails if another field manager has the price.
async fn apply_prices(cluster: &Cluster, price: &str) -> Result<String> {
    let prices = CONFIG_MAP.at(SHOP, "prices").object(json!({"data": {"tea": price}}));
    cluster.kubectl_with_input(&["apply", "--server-side", "--filename=-"], &prices.to_string()).await
}

async fn exec(cluster: &Cluster, namespace: &str, pod: &str, script: &str) -> Result<String> {
    let run = async || cluster.kubectl(&["exec", "--namespace", namespace, pod, "--", "sh", "-c", script]).await;
    eventually(&format!("`{script}` runs in {pod}"), run).await
}

/// The checksum of a pod's rows, if no two pods have had its volume at once.
async fn checksum(cluster: &Cluster, namespace: &str, pod: &str) -> Result<String> {
    let script = "[ $(tail -n 1 /data/log) = started ] && [ $(stat -c %s /data/rows) -ge 1048576 ] \
                  && md5sum /data/rows && cat /data/log";
    let output = exec(cluster, namespace, pod, script).await?;
    let lines: Vec<_> = output.lines().collect();
    let alternates = lines[1..].iter().zip(["started", "stopped"].iter().cycle()).all(|(line, due)| line == due);
    ensure!(alternates, "{pod} ran twice, or was not stopped gracefully: {output}");
    Ok(lines[0].to_owned())
}

async fn rows_in_source(stand_in: &StandIn) -> Result<Vec<String>> {
    let mut rows = Vec::new();
    for index in 0..stand_in.volumes {
        rows.push(checksum(&stand_in.home.cluster, &stand_in.home.name, &host_name(&format!("db-{index}"))).await?);
    }
    Ok(rows)
}

async fn rows_in_tenant(tenant: &Tenant, volumes: usize) -> Result<Vec<String>> {
    let mut rows = Vec::new();
    for index in 0..volumes {
        rows.push(checksum(tenant, SHOP, &format!("db-{index}")).await?);
    }
    Ok(rows)
}

/// Those of the PVs of a host namespace's PVCs that have these labels.
async fn check_policies(host: &Cluster, namespace: &str, labels: &str, wanted: &str) -> Result<()> {
    let mut policies = Vec::new();
    for claim in host.api.list(PVC, namespace, Filter::labels(labels)).await? {
        let pv = host.get(&PV.at("", claim.text("spec.volumeName"))).await?;
        policies.push(pv.text("spec.persistentVolumeReclaimPolicy").to_owned());
    }
    ensure!(policies == [wanted; 2], "the reclaim policies are {policies:?}, not {wanted}");
    Ok(())
}

async fn check_plan(stand_in: &StandIn) -> Result<()> {
    let plan = stand_in.migrate(NAME).await?;
    println!("{plan}");
    for words in [
        "the Helm release shop/shop",
        "shop/data-db-1: PersistentVolume",
        "the setting standIn.etcd",
        "shop/claimed will be refused",
        EXTRA_NAME,
    ] {
        ensure!(plan.contains(words), "the plan lacks {words}");
    }
    ensure!(stand_in.home.list(VIRTUAL_CLUSTER, "").await?.is_empty(), "the plan has created a tenant");
    apply_prices(&stand_in.source, "2").await.map(drop)
}

/// A Service that no tenant supports stops the migration before anything is down, with the source read-only.
async fn check_freeze(stand_in: &StandIn) -> Result<()> {
    let refusal = stand_in.migrate(APPLY).await.err().map(|error| error.to_string()).unwrap_or_default();
    ensure!(refusal.contains("the tenant refuses") && refusal.contains("Service shop/claimed"), "{refusal}");
    let refusal = apply_prices(&stand_in.source, "9").await.err().map(|error| error.to_string()).unwrap_or_default();
    ensure!(refusal.contains("is being migrated"), "the source takes a change: {refusal}");
    stand_in.home.ready_pods(MARKER, stand_in.volumes + 1).await.map(drop)
}

/// Runs the command once for each step, and kills it with SIGKILL shortly after that step has begun.
async fn kill_in_each(stand_in: &StandIn, words: &str, steps: &[&str]) -> Result<()> {
    for (step, delay) in steps.iter().zip([20, 0, 40].into_iter().cycle()) {
        let mut run = stand_in.spawn(words)?;
        until_step(&mut run, step).await?;
        if tokio::time::timeout(Duration::from_millis(delay), run.wait()).await.is_err() {
            run.kill().await?;
        }
        println!("Killed `{words}` in {step}.");
    }
    Ok(())
}

/// Kills the command as soon as it has deleted one of vcluster's PVCs.
async fn kill_between_claims(stand_in: &StandIn) -> Result<()> {
    let mut run = stand_in.spawn("dev --apply --skip-refused")?;
    until_step(&mut run, "MoveVolumes").await?;
    while stand_in.home.list(PVC, MARKER).await?.len() == stand_in.volumes {
        ensure!(run.try_wait()?.is_none(), "sublet migrate has ended, and moved no PVC");
    }
    Ok(run.kill().await?)
}

async fn roll_back(stand_in: &StandIn, rows: &[String]) -> Result<()> {
    let home = &stand_in.home;
    kill_in_each(stand_in, "dev --rollback", &UNDO_STEPS).await?;
    // The last step may have ended before the signal came.
    if stand_in.migrate(NAME).await?.contains("is being rolled back") {
        stand_in.migrate("dev --rollback").await?;
    }
    ensure!(rows_in_source(stand_in).await? == rows, "the rows have changed");
    check_policies(&home.cluster, &home.name, MARKER, "Delete").await?;
    ensure!(home.list(VIRTUAL_CLUSTER, "").await?.is_empty(), "the tenant is still there");
    eventually("the source takes changes at its address", async || apply_prices(&stand_in.source, "2").await).await?;
    let (copy, original) =
        (home.get(SERVICE, &host_name("web")).await?, stand_in.source.get(&SERVICE.at(SHOP, "web")).await?);
    let paths = ["spec.clusterIP", "spec.ports"];
    ensure!(copy.pick(&paths) == original.pick(&paths), "the Service's copy is {copy}");
    Ok(())
}

async fn finish(stand_in: &StandIn, rows: &[String]) -> Result<Tenant> {
    let (home, web) = (&stand_in.home, SERVICE.at(SHOP, "web"));
    let said = stand_in.migrate(APPLY).await?;
    ensure!(!said.contains("warning"), "{said}");
    let tenant = Tenant::open(&home.cluster, &stand_in.tenant()).await?;
    ensure!(rows_in_tenant(&tenant, stand_in.volumes).await? == rows, "the rows have changed");
    ensure!(home.list(POD, "").await?.iter().all(|pod| pod.name().starts_with("dev-sublet")), "the source still runs");
    check_policies(&home.cluster, &tenant.id, "", "Retain").await?;
    check_objects(&tenant, stand_in).await?;

    let release: Value = serde_json::from_str(&tenant.helm(&["get", "values", SHOP, "-n", SHOP, "-o", "json"]).await?)?;
    let service = tenant.get(&web).await?["spec"].take();
    ensure!(service["clusterIP"] == release["clusterIP"] && service["ports"][0]["nodePort"] == release["nodePort"]);
    ensure!(exec(&tenant, SHOP, "db-0", "timeout 3 wget -qO- web").await?.trim() == "open");

    let old_address = format!("--server=https://{}", home.get(SERVICE, NAME).await?.text("spec.clusterIP"));
    let reach = async |name: &str| {
        let name = format!("--tls-server-name={name}");
        tenant.kubectl(&[&old_address, &name, "--request-timeout=5s", "get", "namespace", SHOP]).await
    };
    for name in ["", EXTRA_NAME, &format!("{NAME}.{}.svc", home.name)] {
        eventually("the tenant answers at the vcluster's address", async || reach(name).await).await?;
    }
    ensure!(reach("other.shop.test").await.is_err(), "the certificate has any name");
    Ok(tenant)
}

async fn check_objects(tenant: &Tenant, stand_in: &StandIn) -> Result<()> {
    let get = async |resource: Resource, name: &str| tenant.get(&resource.at(SHOP, name)).await;
    let (cart, receipt, job) = (get(CART, "first").await?, get(SECRET, "receipt").await?, get(JOB, "once").await?);
    ensure!(cart.is("status.paid"), "the Cart is {cart}");
    ensure!(cart.each("metadata.ownerReferences[].uid") == [get(DEPLOYMENT, "web").await?.uid()], "the Cart is {cart}");
    ensure!(receipt.each("metadata.ownerReferences[].uid") == [cart.uid()], "the Secret is {receipt}");
    let pods = tenant.api.list(POD, SHOP, Filter::labels("job-name=once")).await?;
    ensure!(job.is_condition_true("Complete") && !job.is("spec.suspend") && pods.is_empty(), "the Job is {job}");
    tenant.kubectl(&["auth", "can-i", "list", "pods", "--namespace", SHOP, "--as=ada"]).await?;
    apply_prices(tenant, "3").await?;
    tenant.helm(&["rollback", SHOP, "1", "--namespace", SHOP]).await?;
    ensure!(get(SECRET, "db").await?.text("data.password") == "Zmlyc3Q=", "the release has lost its first revision");
    tenant
        .helm(&["upgrade", SHOP, &stand_in.chart, "-n", SHOP, "--reuse-values", "--set=password=third"])
        .await
        .map(drop)
}

/// The migrated tenant serves as any other cluster.
async fn import(stand_in: &StandIn, source: &Tenant, rows: &[String]) -> Result<()> {
    let (host, from) = (&stand_in.home.cluster, format!("copy --from-kubeconfig {}", source.kubeconfig.display()));
    let said = stand_in.migrate(&format!("{from} --apply --set controlPlane.optimizeFor=Speed")).await?;
    let tenant = Tenant::open(host, &VIRTUAL_CLUSTER.at(&stand_in.home.name, "copy")).await?;
    let claim = HostName::of(&Key::new(SHOP, "data-db-0"));
    ensure!(
        said.contains(&format!("shop/data-db-0 (1Gi): fill PersistentVolumeClaim {}/{claim}", tenant.id)),
        "{said}"
    );
    tenant.until(&POD.at(SHOP, "db-0"), "exists", |_| true).await?;
    throughout(Duration::from_secs(3), "no workload runs", async || {
        ensure!(host.api.list(POD, &tenant.id, Filter::labels("app")).await?.is_empty());
        Ok(())
    })
    .await?;

    let fields = json!({
        "container": {"volumeMounts": [{"name": "data", "mountPath": "/data"}]},
        "spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]},
    });
    let filler = POD.at(&tenant.id, "filler");
    host.create(&filler, pod("sleep 3600", fields)).await?;
    host.until(&filler, "is Ready", |pod| pod.is_condition_true("Ready")).await?;
    let pipe = "set -o pipefail; kubectl --kubeconfig \"$1\" -n shop exec db-0 -- tar -C /data -c rows \
                | kubectl -n \"$2\" exec -i filler -- tar -C /data -x";
    let mut shell = host.command("bash");
    ensure!(shell.args(["-c", pipe, "-"]).arg(&source.kubeconfig).arg(&tenant.id).status().await?.success());
    host.kubectl(&["delete", "pod", "filler", "--namespace", &tenant.id]).await?;

    stand_in.migrate("copy --confirm").await?;
    ensure!(rows_in_tenant(&tenant, 1).await? == rows[..1], "the volume was not filled");
    ensure!(tenant.get(&CART.at(SHOP, "first")).await?.is("status.paid"));
    stand_in.home.kubectl(&["delete", "virtualcluster", "copy", "--wait=false"]).await.map(drop)
}

async fn confirm(stand_in: &StandIn, tenant: &Tenant, rows: &[String]) -> Result<()> {
    let (home, host) = (&stand_in.home, &stand_in.home.cluster);
    stand_in.migrate("dev --confirm").await?;
    check_policies(host, &tenant.id, "", "Delete").await?;
    let refusal = stand_in.migrate("dev --rollback").await.err().map(|error| error.to_string()).unwrap_or_default();
    ensure!(refusal.contains("no migration of"), "a confirmed migration was rolled back: {refusal}");
    host.helm(&["uninstall", NAME, "--namespace", &home.name, "--wait"]).await?;
    tenant.kubectl(&["delete", "pod", "db-0", "--namespace", SHOP]).await?;
    ensure!(rows_in_tenant(tenant, stand_in.volumes).await? == rows, "the rows have changed");
    Ok(())
}
