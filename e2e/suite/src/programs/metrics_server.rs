//! metrics-server from its release manifest: on the host, where it serves a tenant, and then in that tenant.
//!
//! It scrapes the real kubelets. They have no cgroups, and so report the machine's whole usage for every container.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{API_SERVICE, Key, POD, POD_METRICS, Resource};
use sublet_runtime::api::Filter;

use crate::{Cluster, Space, Tenant, WEB, eventually, pod};

const AUTOSCALER: Resource = Resource::new("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers");
const METRICS: &str = "v1beta1.metrics.k8s.io";
const APP: &str = "busy";
const APPLY: [&str; 2] = ["apply", "--filename=-"];

/// The release manifest. An `APIService` that is not Available blocks the deletion of namespaces, so it is kept apart.
struct Manifest {
    api_service: String,
    server: String,
}

impl Manifest {
    async fn read(host: &Cluster, kustomization: &str) -> Result<Self> {
        // The kubelets' serving certificates are self-signed.
        let port = "        - --secure-port=10250\n";
        let text = host.kubectl(&["kustomize", kustomization]).await?;
        ensure!(text.contains(port), "the manifest has other arguments than expected");
        let text = text.replace(port, &format!("{port}        - --kubelet-insecure-tls\n"));
        let (api_service, server): (Vec<_>, Vec<_>) =
            text.split("\n---\n").partition(|document| document.contains("\nkind: APIService\n"));
        Ok(Self { api_service: api_service.concat(), server: server.join("\n---\n") })
    }

    async fn delete(&self, cluster: &Cluster) -> Result<()> {
        let all = format!("{}\n---\n{}", self.api_service, self.server);
        cluster.kubectl_with_input(&["delete", "--ignore-not-found", "--filename=-"], &all).await.map(drop)
    }
}

/// `loaded` is the directory of the release's kustomization.
pub async fn run(loaded: &str) -> Result<()> {
    let host = Cluster::host().await?;
    let manifest = Manifest::read(&host, loaded.trim()).await?;
    let outcome = Box::pin(scenario(&host, &manifest)).await;
    let removed = manifest.delete(&host).await;
    outcome.and(removed)
}

async fn scenario(host: &Cluster, manifest: &Manifest) -> Result<()> {
    host.kubectl_with_input(&APPLY, &manifest.server).await?;
    let tenant = Tenant::own("metrics", json!({})).await?;
    let space = tenant.space("scaled").await?;
    let template = pod(WEB, json!({"container": {"resources": {"requests": {"cpu": "1m"}}}}));
    let replica = space.deploy(APP, 1, template).await?.pop().context("there is no pod")?;

    host.kubectl(&["--namespace=kube-system", "rollout", "status", "deployment/metrics-server", "--timeout=2m"])
        .await?;
    host.kubectl_with_input(&APPLY, &manifest.api_service).await?;
    tenant.until(&API_SERVICE.at("", METRICS), "is Available", |found| found.is_condition_true("Available")).await?;
    check_top(&space, &replica).await?;
    check_figures(&tenant, &replica).await?;
    // No sooner, because this manifest would itself let the role `view` read metrics.
    tenant.kubectl_with_input(&APPLY, &manifest.server).await?;
    autoscale(&space).await?;

    let refusal = tenant.kubectl_with_input(&APPLY, &manifest.api_service).await.err().context("the mirror changed")?;
    ensure!(refusal.to_string().contains("may not be true if caBundle is present"), "{refusal}");
    manifest.delete(host).await?;
    tenant.until_gone(&API_SERVICE.at("", METRICS)).await?;
    tenant.kubectl_with_input(&APPLY, &manifest.api_service).await?;
    check_own(&tenant, &space).await
}

/// The first column of `kubectl top`.
async fn top(space: &Space, arguments: &[&str]) -> Result<Vec<String>> {
    let table = space.kubectl(&[&["top"], arguments, &["--no-headers"]].concat()).await?;
    Ok(table.lines().filter_map(|row| row.split_whitespace().next()).map(str::to_owned).collect())
}

async fn check_top(space: &Space, replica: &Value) -> Result<()> {
    space.kubectl(&["create", "rolebinding", "viewer", "--clusterrole=view", "--user=viewer"]).await?;
    eventually("kubectl top shows the pod and its node", async || {
        for arguments in [&["pods"][..], &["pods", replica.name()], &["pods", "--as=viewer"]] {
            let pods = top(space, arguments).await?;
            ensure!(pods == [replica.name()], "{arguments:?} shows {pods:?}");
        }
        let nodes = top(space, &["nodes"]).await?;
        ensure!(nodes.iter().any(|node| node == replica.text("spec.nodeName")), "it shows {nodes:?}");
        Ok(())
    })
    .await
}

async fn check_figures(tenant: &Tenant, replica: &Value) -> Result<()> {
    // Every container has the same usage, but not to the nanocore.
    eventually("the pod has the figures of its copy", async || {
        let shown = tenant.get(&POD_METRICS.of(replica)).await?;
        let measured = tenant.host.get(&tenant.copy_address(POD_METRICS, replica)).await?;
        let [shown, measured] = [shown, measured].map(|metrics| metrics.pick(&["timestamp", "window", "containers"]));
        ensure!(shown.has("containers") && shown == measured, "it has {shown}, and the copy {measured}");
        Ok(())
    })
    .await?;

    let keys = |objects: Vec<Value>| objects.iter().map(Key::of).collect::<BTreeSet<_>>();
    let shown = keys(tenant.api.list(POD_METRICS, "", Filter::ALL).await?);
    let own = keys(tenant.api.list(POD, "", Filter::ALL).await?);
    let on_host = tenant.host.api.list(POD_METRICS, "", Filter::ALL).await?;
    ensure!(shown.contains(&Key::of(replica)) && shown.is_subset(&own), "{shown:?} is not among {own:?}");
    let outsider = on_host.iter().find(|metrics| metrics.namespace() == "kube-system").context("the host has none")?;
    ensure!(tenant.api.get(&POD_METRICS.of(outsider)).await?.is_none(), "the tenant sees {}", outsider.name());
    println!("The tenant sees the metrics of {} pods, all its own, of the host's {}", shown.len(), on_host.len());
    Ok(())
}

async fn autoscale(space: &Space) -> Result<()> {
    let began = Instant::now();
    let target = json!({"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 100}});
    let spec = json!({
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": APP},
        "maxReplicas": 2,
        "metrics": [{"type": "Resource", "resource": target}],
    });
    space.create(AUTOSCALER, APP, json!({"spec": spec})).await?;
    space.until(AUTOSCALER, APP, |found| found.int("status.desiredReplicas") == Some(2)).await?;
    space.ready_pods(&format!("app={APP}"), 2).await?;
    println!("A HorizontalPodAutoscaler had a second pod Ready after {:.0?}", began.elapsed());
    Ok(())
}

async fn check_own(tenant: &Tenant, space: &Space) -> Result<()> {
    let began = Instant::now();
    tenant.edit(json!({"nodes": {"kubeletAddresses": true}})).await?;
    tenant.until_ready().await?;
    tenant
        .kubectl(&["--namespace=kube-system", "rollout", "status", "deployment/metrics-server", "--timeout=3m"])
        .await?;
    let address = API_SERVICE.at("", METRICS);
    let served = tenant.until(&address, "is Available", |found| found.is_condition_true("Available")).await?;
    ensure!(served.text("spec.service.name") == "metrics-server", "{address} was taken over");

    let replicas = space.ready_pods(&format!("app={APP}"), 2).await?;
    eventually("kubectl top shows the pods and their nodes", async || {
        let (pods, nodes) = (top(space, &["pods"]).await?, top(space, &["nodes"]).await?);
        for replica in &replicas {
            ensure!(pods.iter().any(|pod| pod == replica.name()), "it shows {pods:?}");
            ensure!(nodes.iter().any(|node| node == replica.text("spec.nodeName")), "it shows {nodes:?}");
        }
        Ok(())
    })
    .await?;
    println!("The tenant's own metrics-server answered kubectl top after {:.0?}", began.elapsed());
    Ok(())
}
