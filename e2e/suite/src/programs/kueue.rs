//! Kueue, installed in a tenant from its chart, queues, places and preempts the tenant's Jobs and pods.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names;
use sublet_core::resource::{JOB, POD, Resource, SECRET};
use sublet_runtime::api::Filter;

use crate::placement::{ZONE, idle, until_unplaced};
use crate::{Space, Tenant, eventually, pod};

const API: &str = "kueue.x-k8s.io/v1beta2";
const FLAVOR: Resource = Resource::new(API, "ResourceFlavor", "resourceflavors");
const CLUSTER_QUEUE: Resource = Resource::new(API, "ClusterQueue", "clusterqueues");
const LOCAL_QUEUE: Resource = Resource::new(API, "LocalQueue", "localqueues");
const PRIORITY: Resource = Resource::new(API, "WorkloadPriorityClass", "workloadpriorityclasses");
const SYSTEM: &str = "kueue-system";
const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";
const PRIORITY_LABEL: &str = "kueue.x-k8s.io/priority-class";
const QUEUE: &str = "team";
const HIGH: &str = "high";
/// The whole quota, and the request of each workload.
const CPU: &str = "10m";
/// The one node in the flavor's zone.
const NODE: &str = "node2";
/// The last second lets the exec that creates the file end before the container.
const WORK: &str = "trap 'exit 1' TERM; until [ -e /tmp/done ]; do sleep 1; done; sleep 1";

/// `loaded` has the path of the chart, and on the next line the image.
pub async fn run(loaded: &str) -> Result<()> {
    let (chart, image) = loaded.trim().split_once('\n').context("expected a chart and an image")?;
    let tenant = Tenant::own("kueue", json!({})).await?;
    let space = tenant.space_named("batch").await?;
    let began = Instant::now();
    install(&tenant, chart, image).await?;
    create_queue(&space).await?;
    println!("Kueue served a ClusterQueue {:.0?} after `helm install`.", began.elapsed());
    check_webhooks(&space).await?;
    run_in_turn(&tenant, &space).await?;
    preempt_job(&tenant, &space).await?;
    gate_and_preempt_pod(&tenant, &space).await
}

async fn install(tenant: &Tenant, chart: &str, image: &str) -> Result<()> {
    let (repository, tag) = image.rsplit_once(':').context("the image has no tag")?;
    // The local host reaches no registry.
    let image = json!({"repository": repository, "tag": tag, "pullPolicy": "IfNotPresent"});
    let values = format!("--set-json=controllerManager.manager.image={image}");
    tenant.helm(&["install", "kueue", chart, "--namespace", SYSTEM, "--create-namespace", &values]).await?;
    // Kueue writes its certificate to a Secret that it mounts. Unless the pod changes, a kubelet takes over a minute
    // to refresh the volume.
    let secret = tenant.get(&SECRET.at(SYSTEM, "kueue-webhook-server-cert")).await?;
    let issued = |copy: &Value| copy["data"]["tls.crt"].is_string();
    tenant.host.until(&tenant.copy_address(SECRET, &secret), "has a certificate", issued).await?;
    tenant.kubectl(&["--namespace", SYSTEM, "label", "pods", "--all", "certificate=issued"]).await?;
    tenant.kubectl(&["--namespace", SYSTEM, "rollout", "status", "deployment", "--timeout=5m"]).await?;
    Ok(())
}

async fn create_queue(space: &Space) -> Result<()> {
    let tenant = &space.cluster;
    let flavor = json!({"spec": {"nodeLabels": {ZONE: "b"}}});
    eventually("Kueue's webhooks admit the ResourceFlavor", async || {
        tenant.create_if_absent(&FLAVOR.at("", "zone-b"), flavor.clone()).await
    })
    .await?;
    let flavors = json!([{"name": "zone-b", "resources": [{"name": "cpu", "nominalQuota": CPU}]}]);
    let spec = json!({
        "namespaceSelector": {},
        "preemption": {"withinClusterQueue": "LowerPriority"},
        "resourceGroups": [{"coveredResources": ["cpu"], "flavors": flavors}],
    });
    tenant.create(&CLUSTER_QUEUE.at("", QUEUE), json!({"spec": spec})).await?;
    tenant.create(&PRIORITY.at("", HIGH), json!({"value": 100})).await?;
    space.create(LOCAL_QUEUE, QUEUE, json!({"spec": {"clusterQueue": QUEUE}})).await?;
    space.until(LOCAL_QUEUE, QUEUE, |queue| queue.is_condition_true("Active")).await.map(drop)
}

/// The validating and the conversion webhook. [`submit`] checks the mutating one.
async fn check_webhooks(space: &Space) -> Result<()> {
    let refusal = submit(space, "invalid", json!({QUEUE_LABEL: "Not_A_Name"})).await.err();
    let refusal = format!("{:#}", refusal.context("a Job with an invalid queue name was admitted")?);
    ensure!(refusal.contains(r#""vjob.kb.io" denied"#), "the refusal is not Kueue's: {refusal}");
    let older = Resource { api_version: "kueue.x-k8s.io/v1beta1", ..CLUSTER_QUEUE };
    let converted = space.cluster.get(&older.at("", QUEUE)).await?;
    ensure!(converted["apiVersion"] == older.api_version, "the ClusterQueue was not converted: {converted}");
    Ok(())
}

fn worker(labels: &Value) -> Value {
    let container = json!({"resources": {"requests": {"cpu": CPU}}});
    pod(WORK, json!({"metadata": {"labels": labels}, "spec": {"restartPolicy": "Never"}, "container": container}))
}

/// Creates a Job whose pod has the label `app=NAME`, and runs until [`finish`].
async fn submit(space: &Space, name: &str, labels: Value) -> Result<()> {
    let spec = json!({"backoffLimit": 0, "template": worker(&json!({"app": name}))});
    let job = space.create(JOB, name, json!({"metadata": {"labels": labels}, "spec": spec})).await?;
    ensure!(job.is("spec.suspend"), "Kueue's webhook did not suspend {name}");
    Ok(())
}

async fn finish(space: &Space, running: &Value) -> Result<()> {
    space.exec(running.name(), "touch /tmp/done").await?;
    let job = running.label("app").context("the pod names no Job")?;
    space.until(JOB, job, |job| job.is_condition_true("Complete")).await.map(drop)
}

/// Waits until the pod with the label `app=NAME` is Ready. It must be the only one with a request that the host runs,
/// and run in the flavor's zone.
async fn until_running_alone(tenant: &Tenant, space: &Space, name: &str) -> Result<Value> {
    let running = space.ready_pods(&format!("app={name}"), 1).await?.remove(0);
    let labels = format!("app,{}={}", names::NAMESPACE, space.name);
    let copies = tenant.host.api.list(POD, &tenant.id, Filter::labels(&labels)).await?;
    let active: Vec<_> = copies
        .iter()
        .filter(|copy| copy.text("status.phase") != "Succeeded" && !copy.is_terminating())
        .map(|copy| (copy.annotation(names::UID), copy.text("spec.nodeName")))
        .collect();
    ensure!(active == [(Some(running.uid()), NODE)], "while {name} has the quota, the host runs {active:?}");
    Ok(running)
}

/// Waits until the visibility API has this many pending workloads, and returns their owners' names in its order.
async fn until_pending(tenant: &Tenant, count: usize) -> Result<Vec<String>> {
    let path = format!("/apis/visibility.{API}/clusterqueues/{QUEUE}/pendingworkloads");
    eventually(&format!("the visibility API has {count} pending workloads"), async || {
        let summary = tenant.api.get_path(&path).await?;
        ensure!(summary.items("items").len() == count, "it has {summary}");
        let owners = summary.each("items[].metadata.ownerReferences[]");
        Ok(owners.into_iter().map(|owner| owner.text("name").to_owned()).collect())
    })
    .await
}

async fn run_in_turn(tenant: &Tenant, space: &Space) -> Result<()> {
    let began = Instant::now();
    submit(space, "a", json!({QUEUE_LABEL: QUEUE})).await?;
    let mut running = until_running_alone(tenant, space, "a").await?;
    for name in ["b", "c"] {
        submit(space, name, json!({QUEUE_LABEL: QUEUE})).await?;
    }
    let pending = until_pending(tenant, 2).await?;
    ensure!(pending == ["b", "c"] || pending == ["c", "b"], "the pending workloads are {pending:?}");
    for name in &pending {
        ensure!(space.get(JOB, name).await?.is("spec.suspend"), "{name} did not wait for its turn");
        finish(space, &running).await?;
        running = until_running_alone(tenant, space, name).await?;
    }
    finish(space, &running).await?;
    println!("Three Jobs ran on {NODE}, one at a time, in {:.0?}.", began.elapsed());
    Ok(())
}

/// Submits a Job of higher priority, and waits until it runs in place of the victim.
async fn preempt(tenant: &Tenant, space: &Space, name: &str, victim: &Value) -> Result<Value> {
    let began = Instant::now();
    submit(space, name, json!({QUEUE_LABEL: QUEUE, PRIORITY_LABEL: HIGH})).await?;
    tenant.until_gone(&POD.of(victim)).await?;
    tenant.host.until_gone(&tenant.copy_address(POD, victim)).await?;
    let running = until_running_alone(tenant, space, name).await?;
    println!("A Job of higher priority ran in place of the pod {} after {:.0?}.", victim.name(), began.elapsed());
    Ok(running)
}

/// Leaves the preempted Job running again.
async fn preempt_job(tenant: &Tenant, space: &Space) -> Result<()> {
    submit(space, "low", json!({QUEUE_LABEL: QUEUE})).await?;
    let victim = until_running_alone(tenant, space, "low").await?;
    let urgent = preempt(tenant, space, "urgent", &victim).await?;
    let pending = until_pending(tenant, 1).await?;
    ensure!(pending == ["low"], "the pending workloads are {pending:?}");
    finish(space, &urgent).await
}

async fn gate_and_preempt_pod(tenant: &Tenant, space: &Space) -> Result<()> {
    let resumed = until_running_alone(tenant, space, "low").await?;
    let gated = space.create(POD, "plain", worker(&json!({"app": "plain", QUEUE_LABEL: QUEUE}))).await?;
    let pending = until_pending(tenant, 1).await?;
    ensure!(pending == ["plain"], "the pending workloads are {pending:?}");
    // By the time that a later pod runs, the syncer has passed over the gated one.
    space.run("unqueued", idle(&json!({}))).await?;
    let condition = until_unplaced(space, "plain").await?;
    ensure!(condition["reason"] == "SchedulingGated", "the pod has {condition}");
    ensure!(tenant.host.api.get(&tenant.copy_address(POD, &gated)).await?.is_none(), "the gated pod has a copy");

    finish(space, &resumed).await?;
    let admitted = until_running_alone(tenant, space, "plain").await?;
    println!("A gated pod had no copy until Kueue admitted it.");
    preempt(tenant, space, "more-urgent", &admitted).await.map(drop)
}
