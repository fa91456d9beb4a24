//! The metrics API in a tenant. This test runs alone, because an unavailable API group blocks the deletion of every
//! namespace in its cluster.

use std::collections::BTreeSet;

use sublet_e2e::prelude::*;

const AUTOSCALER: Resource = Resource::new("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers");
const METRICS: &str = "v1beta1.metrics.k8s.io";
/// The label from which the fixture reads a pod's use of CPU.
const MILLICORES: &str = "e2e.sublet.test/millicores";

/// The fixture's metrics server, registered in a cluster until this is dropped.
struct MetricsServer {
    space: Space,
}

impl Drop for MetricsServer {
    fn drop(&mut self) {
        let Space { cluster, name } = &self.space;
        for address in [API_SERVICE.at("", METRICS), CLUSTER_ROLE_BINDING.at("", name), CLUSTER_ROLE.at("", name)] {
            let mut kubectl = std::process::Command::new("kubectl");
            kubectl.env("KUBECONFIG", &cluster.kubeconfig).args(["delete", "--request-timeout=10s", "--raw"]);
            let _ = kubectl.arg(address.path()).output();
        }
    }
}

impl MetricsServer {
    async fn start(cluster: &Cluster) -> Result<Self> {
        let server = Self { space: cluster.space("metrics").await? };
        let (space, metadata) = (&server.space, json!({"labels": {LABEL: "true"}}));
        let rules = json!([{"apiGroups": [""], "resources": ["pods", "nodes"], "verbs": ["list"]}]);
        cluster.create(&CLUSTER_ROLE.at("", &space.name), json!({"metadata": metadata, "rules": rules})).await?;
        let binding = json!({
            "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": space.name},
            "subjects": [{"kind": "ServiceAccount", "namespace": space.name, "name": "default"}],
        });
        cluster.create(&CLUSTER_ROLE_BINDING.at("", &space.name), binding).await?;

        let service = json!({"selector": {"app": "metrics"}, "ports": [{"port": 443, "targetPort": 8443}]});
        space.create(SERVICE, "metrics", json!({"spec": service})).await?;
        let probe = json!({"tcpSocket": {"port": 8443}, "periodSeconds": 1});
        let container = json!({"image": FIXTURE, "command": null, "args": ["metrics-server"], "readinessProbe": probe});
        space
            .run("metrics", pod("", json!({"metadata": {"labels": {"app": "metrics"}}, "container": container})))
            .await?;

        let spec = json!({
            "group": "metrics.k8s.io",
            "version": "v1beta1",
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
            "insecureSkipTLSVerify": true,
            "service": {"namespace": space.name, "name": "metrics"},
        });
        cluster.create(&API_SERVICE.at("", METRICS), json!({"metadata": metadata, "spec": spec})).await?;
        until_available(cluster).await?;
        Ok(server)
    }
}

async fn until_available(cluster: &Cluster) -> Result<Value> {
    cluster.until(&API_SERVICE.at("", METRICS), "is Available", |service| service.is_condition_true("Available")).await
}

/// A pod that asks for 10 millicores and is reported to use 30.
fn busy(app: &str) -> Value {
    let container = json!({"resources": {"requests": {"cpu": "10m"}}});
    pod(WEB, json!({"metadata": {"labels": {"app": app, MILLICORES: "30"}}, "container": container}))
}

/// The first two columns of `kubectl top`: names, and their use of CPU.
async fn top(space: &Space, kind: &str) -> Result<Vec<String>> {
    let table = eventually("kubectl top answers", async || space.kubectl(&["top", kind, "--no-headers"]).await).await?;
    Ok(table.lines().map(|line| line.split_whitespace().take(2).collect::<Vec<_>>().join(" ")).collect())
}

async fn measured(tenant: &Tenant, namespace: &str, labels: &str) -> Result<BTreeSet<Key>> {
    Ok(tenant.api.list(POD_METRICS, namespace, Filter::labels(labels)).await?.iter().map(Key::of).collect())
}

#[tokio::test]
async fn the_hosts_metrics_show_this_tenants_pods_alone_and_drive_its_autoscalers() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let (space, other, app) = (tenant.space("scaled").await?, tenant.space("other").await?, unique("busy"));
    let server = MetricsServer::start(&tenant.host).await?;
    let (replicas, neighbour, _) = tokio::try_join!(
        space.deploy(&app, 1, busy(&app)),
        other.run("neighbour", busy(&app)),
        server.space.run("outsider", busy(&app)),
    )?;
    let replica = replicas.first().context("there is no pod")?;
    until_available(&tenant).await?;

    assert_eq!(top(&space, "pods").await?, [format!("{} 30m", replica.name())]);
    assert!(top(&space, "nodes").await?.iter().any(|row| row.starts_with(replica.text("spec.nodeName"))));
    let labels = format!("app={app}");
    assert_eq!(measured(&tenant, &space.name, &labels).await?, BTreeSet::from([Key::of(replica)]));
    assert_eq!(measured(&tenant, "", &labels).await?, BTreeSet::from([Key::of(replica), Key::of(&neighbour)]));
    assert_eq!(measured(&tenant, &space.name, "app=absent").await?, BTreeSet::new());
    // Pods are listed first, because those of earlier tests may still be going.
    let own: BTreeSet<_> = tenant.api.list(POD, "", Filter::ALL).await?.iter().map(Key::of).collect();
    let all = measured(&tenant, "", "").await?;
    assert!(all.len() > 2 && all.is_subset(&own), "{all:?} is not among {own:?}");

    let one = other.get(POD_METRICS, "neighbour").await?;
    assert_eq!((Key::of(&one), one.labels()), (Key::of(&neighbour), neighbour.labels()));
    assert_eq!(tenant.api.get(&POD_METRICS.at(&server.space.name, "outsider")).await?, None);

    let target = json!({"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 100}});
    let spec = json!({
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": app},
        "maxReplicas": 2,
        "metrics": [{"type": "Resource", "resource": target}],
    });
    space.create(AUTOSCALER, "busy", json!({"spec": spec})).await?;
    let scaled = space.until(AUTOSCALER, "busy", |now| now.int("status.desiredReplicas") == Some(2)).await?;
    assert_eq!(scaled.each("status.currentMetrics[].resource.current.averageUtilization"), [300]);
    space.ready_pods(&labels, 2).await?;

    // As on a plain cluster with metrics-server.
    space.kubectl(&["create", "rolebinding", "viewer", "--clusterrole=view", "--user=viewer"]).await?;
    eventually("the role view reads metrics", async || space.kubectl(&["top", "pods", "--as=viewer"]).await).await?;

    drop(server);
    tenant.until_gone(&API_SERVICE.at("", METRICS)).await?;

    // The name is now free for an APIService of the tenant's own.
    let server = MetricsServer::start(&tenant).await?;
    assert_eq!(top(&server.space, "pods").await?, ["metrics 1m"]);
    assert_eq!(until_available(&tenant).await?.text("spec.service.namespace"), server.space.name);
    Ok(())
}
