//! Upstream's example DRA driver, installed on the host from its chart, prepares simulated GPUs for two tenants.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{POD, RESOURCE_CLAIM, RESOURCE_SLICE};
use sublet_runtime::api::Filter;

use crate::devices::{TEMPLATE, consumer, device, made_claim, one_device, until_reserved};
use crate::placement::{HOSTNAME, until_unplaced};
use crate::{Cluster, Space, Tenant, eventually};

const DRIVER: &str = "gpu.example.com";
const RELEASE: &str = "dra";
const NODE: &str = "node2";

/// `loaded` has the path of the chart, and on the next line the image.
pub async fn run(loaded: &str) -> Result<()> {
    let (chart, image) = loaded.trim().split_once('\n').context("expected a chart and an image")?;
    let (repository, tag) = image.rsplit_once(':').context("the image has no tag")?;
    let host = Cluster::host().await?;
    let home = host.space("dra-driver").await?;
    let image = format!("--set-json=image={}", json!({"repository": repository, "tag": tag}));
    let plugin = format!("--set-json=kubeletPlugin={}", json!({"numDevices": 2, "nodeSelector": {HOSTNAME: NODE}}));
    host.helm(&["install", RELEASE, chart, "--namespace", &home.name, &image, &plugin, "--set=gpuDeviceStatus=true"])
        .await?;
    let outcome = Box::pin(use_gpus(&host, &home)).await;
    host.helm(&["uninstall", RELEASE, "--namespace", &home.name]).await?;
    outcome
}

async fn use_gpus(host: &Cluster, home: &Space) -> Result<()> {
    let plugin = home.ready_pods("app.kubernetes.io/component=kubeletplugin", 1).await?.remove(0);
    let class = host.class(json!({"workloads": {"deviceClasses": [{"name": DRIVER, "allowConfig": true}]}})).await?;
    // The first runs a kube-scheduler too, which must leave the host's devices alone.
    let (first, second) = tokio::try_join!(
        Tenant::own("gpu", json!({"className": class, "nodes": {"ownNodes": true}})),
        Tenant::own("gpu", json!({"className": class}))
    )?;
    let (ours, theirs) = (first.space_named("ml").await?, second.space_named("ml").await?);
    eventually("the tenant has the driver's slice", async || {
        let slices = first.api.list(RESOURCE_SLICE, "", Filter::ALL).await?;
        ensure!(slices.iter().map(|slice| slice.items("spec.devices").len()).eq([2]), "it has {slices:?}");
        Ok(())
    })
    .await?;

    ours.create(RESOURCE_CLAIM, "shared", time_sliced()).await?;
    let began = Instant::now();
    let left = ours.run("left", consumer("resourceClaimName", "shared")).await?;
    println!("A pod with a claim was Ready after {:.1?}.", began.elapsed());
    let right = ours.run("right", consumer("resourceClaimName", "shared")).await?;
    let shared = until_reserved(&ours, "shared", &[&left, &right]).await?;
    ours.until(RESOURCE_CLAIM, "shared", |claim| claim["status"]["devices"][0]["device"] == device(&shared)).await?;
    let copy = first.copy(RESOURCE_CLAIM, &shared).await?;
    let prepared = async || home.exec(plugin.name(), "cat /var/run/cdi/*").await;
    let files = prepared().await?;
    ensure!(files.contains(copy.uid()) && files.contains("TIMESLICE_INTERVAL=Long"), "the CDI files are {files}");
    println!("Two pods share {}. The driver has prepared it with the claim's config.", device(&shared));
    let variables = ours.exec("left", "env | grep ^GPU_DEVICE_ || true").await?;
    println!("From those CDI files, the container runtime has set {} variables.", variables.lines().count());

    theirs.create(TEMPLATE, "shared", json!({"spec": one_device(DRIVER)})).await?;
    let other = theirs.run("left", consumer("resourceClaimTemplateName", "shared")).await?;
    let made = until_reserved(&theirs, made_claim(&other), &[&other]).await?;
    ensure!(device(&made) != device(&shared), "both tenants have {}", device(&made));
    theirs.create(POD, "waiting", consumer("resourceClaimTemplateName", "shared")).await?;
    let verdict = until_unplaced(&theirs, "waiting").await?;
    ensure!(verdict.text("message").contains("cannot allocate all claims"), "the pod has {verdict}");
    for (tenant, count) in [(&first, 1), (&second, 2)] {
        let claims = tenant.api.list(RESOURCE_CLAIM, "", Filter::ALL).await?;
        ensure!(claims.len() == count, "{} has {claims:?}", tenant.id);
    }

    let began = Instant::now();
    ours.kubectl(&["delete", "pods", "--all"]).await?;
    let waiting = theirs.until(POD, "waiting", |pod| pod.is_condition_true("Ready")).await?;
    println!("The other tenant's pod was Ready on that GPU {:.1?} after their deletion.", began.elapsed());
    ensure!(device(&until_reserved(&theirs, made_claim(&waiting), &[&waiting]).await?) == device(&shared));
    until_reserved(&ours, "shared", &[]).await?;
    ensure!(!prepared().await?.contains(copy.uid()), "the driver still has the first claim prepared");

    // A kubelet needs the driver to end these pods.
    theirs.kubectl(&["delete", "pods", "--all"]).await?;
    eventually("the claims of the ended pods are gone from the host", async || {
        let left_over = host.api.list(RESOURCE_CLAIM, &second.id, Filter::ALL).await?;
        ensure!(left_over.is_empty(), "it has {left_over:?}");
        Ok(())
    })
    .await
}

/// A claim whose first choice is more GPUs than there are.
fn time_sliced() -> Value {
    let choices = [("many", 3), ("one", 1)];
    let choices = choices.map(|(name, count)| json!({"name": name, "deviceClassName": DRIVER, "count": count}));
    let parameters = json!({
        "apiVersion": "gpu.resource.example.com/v1alpha1",
        "kind": "GpuConfig",
        "sharing": {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}},
    });
    json!({"spec": {"devices": {
        "requests": [{"name": "gpu", "firstAvailable": choices}],
        "config": [{"opaque": {"driver": DRIVER, "parameters": parameters}}],
    }}})
}
