//! kube-state-metrics describes a tenant from within it, and on the host exports the manual's labels for cost reports.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names;
use sublet_core::resource::{CLUSTER_ROLE, CLUSTER_ROLE_BINDING, NODE, PDB, POD, PVC};
use sublet_runtime::api::Filter;

use crate::placement::idle;
use crate::{Cluster, LABEL, OPERATOR_NAMESPACE, Space, Tenant, eventually};

const NAME: &str = "kube-state-metrics";
const METRICS_PORT: u16 = 8080;
const TELEMETRY_PORT: u16 = 8081;
/// Default collectors of an API that Kubernetes serves as `v1` only from 1.36.
const NEWER: &str = "v1.MutatingAdmissionPolicy";
const COST_LABELS: [&str; 5] =
    [names::TENANT, names::CLUSTER_NAMESPACE, names::CLUSTER_NAME, names::COMPONENT, names::NAMESPACE];

/// `loaded` is the directory of the manifests.
pub async fn run(loaded: &str) -> Result<()> {
    let tenant = Tenant::own("state", json!({})).await?;
    let monitoring = tenant.host.space("state").await?;
    let outcome = scenario(&tenant, &monitoring, loaded.trim()).await;
    let roles = ["delete", "clusterrole,clusterrolebinding", &monitoring.name, "--ignore-not-found"];
    let removed = tenant.host.kubectl(&roles).await;
    outcome.and(removed.map(drop))
}

async fn scenario(tenant: &Tenant, monitoring: &Space, manifests: &str) -> Result<()> {
    tenant.kubectl(&["apply", "--kustomize", manifests]).await?;
    install_on_host(monitoring, manifests).await?;
    let shop = tenant.space_named("shop").await?;
    let (pods, pvc) = create_workload(&shop).await?;
    let inside = Exporter::until_ready(tenant, "kube-system").await?;
    let outside = Exporter::until_ready(&tenant.host, &monitoring.name).await?;

    let expected = expected_in_tenant(tenant, &pods, &pvc).await?;
    let series = inside.until_exported(&expected).await?;
    println!("In the tenant: {} series, of which {} were compared.", series.lines().count(), expected.len());
    let on_host = outside.until_exported(&expected_on_host(tenant, &pods, &pvc)).await?;
    ensure!(!on_host.contains("label_app="), "a label that the flag does not name is exported");
    println!("On the host: the labels for cost reports of the tenant's pods and PVCs.");
    check_nothing_of_the_host(tenant, monitoring, &series, &on_host).await?;

    let (working, failing) = inside.check_collectors().await?;
    let (_, failing_on_host) = outside.check_collectors().await?;
    ensure!(failing == failing_on_host, "{failing:?} fail in the tenant, and {failing_on_host:?} on the host");
    println!("{working} collectors work. Those that fail, as on the host: {failing:?}.");
    Ok(())
}

/// The same manifests, under the namespace's name, with the flag that the manual names.
async fn install_on_host(space: &Space, manifests: &str) -> Result<()> {
    let text = space.cluster.kubectl(&["kustomize", manifests]).await?;
    let text = text.replace("namespace: kube-system", &format!("namespace: {}", space.name));
    let labels = COST_LABELS.join(",");
    let flag = format!("--metric-labels-allowlist=pods=[{labels}],persistentvolumeclaims=[{labels}]");
    let objects: Vec<Value> = serde_saphyr::from_multiple(&text)?;
    for mut object in objects {
        object.set_label(LABEL, "true");
        if [CLUSTER_ROLE.kind, CLUSTER_ROLE_BINDING.kind].contains(&object.text("kind")) {
            object.set("metadata.name", space.name.as_str());
        }
        object.visit("roleRef", &mut |role| role.set("name", space.name.as_str()));
        object.visit("spec.template.spec.containers[]", &mut |container| container.push("args", json!(flag)));
        space.apply(&object.to_string()).await?;
    }
    Ok(())
}

/// Two pods of a Deployment, under a PDB, and their PVC.
async fn create_workload(space: &Space) -> Result<(Vec<Value>, Value)> {
    let spec = json!({"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Mi"}}});
    space.create(PVC, "data", json!({"spec": spec})).await?;
    let spec = json!({"maxUnavailable": 1, "selector": {"matchLabels": {"app": "web"}}});
    space.create(PDB, "web", json!({"spec": spec})).await?;
    let mut template = idle(&json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}));
    template.visit("spec.containers[]", &mut |container| container.set("resources.requests.cpu", "10m"));
    let pods = space.deploy("web", 2, template).await?;
    Ok((pods, space.until(PVC, "data", |pvc| pvc.text("status.phase") == "Bound").await?))
}

/// A series with this value, and at least these labels.
struct Series {
    metric: &'static str,
    labels: Vec<String>,
    value: String,
}

impl Series {
    fn new(metric: &'static str, labels: &[(&str, &str)], value: &str) -> Self {
        let labels = labels.iter().map(|(key, text)| format!(r#"{key}="{text}""#)).collect();
        Self { metric, labels, value: value.to_owned() }
    }

    fn matches(&self, line: &str) -> bool {
        let rest = line.strip_prefix(self.metric).and_then(|rest| rest.strip_prefix('{')?.rsplit_once("} "));
        rest.is_some_and(|(labels, value)| {
            value == self.value && self.labels.iter().all(|wanted| labels.split(',').any(|label| label == wanted))
        })
    }
}

/// What only the host decides, such as a pod's node and IP address, is taken from there.
async fn expected_in_tenant(tenant: &Tenant, pods: &[Value], pvc: &Value) -> Result<Vec<Series>> {
    let shop = ("namespace", pvc.namespace());
    let (deployment, pdb) = ([shop, ("deployment", "web")], [shop, ("poddisruptionbudget", "web")]);
    let (data, pv) = (("persistentvolumeclaim", pvc.name()), pvc.text("spec.volumeName"));
    let claim_ref = [("persistentvolume", pv), ("claim_namespace", pvc.namespace()), ("name", pvc.name())];
    let mut expected = vec![
        Series::new("kube_deployment_spec_replicas", &deployment, "2"),
        Series::new("kube_deployment_status_replicas_available", &deployment, "2"),
        Series::new("kube_poddisruptionbudget_status_current_healthy", &pdb, "2"),
        Series::new("kube_poddisruptionbudget_status_desired_healthy", &pdb, "1"),
        Series::new("kube_poddisruptionbudget_status_pod_disruptions_allowed", &pdb, "1"),
        Series::new(
            "kube_persistentvolumeclaim_info",
            &[shop, data, ("storageclass", "standard"), ("volumename", pv)],
            "1",
        ),
        Series::new("kube_persistentvolumeclaim_status_phase", &[shop, data, ("phase", "Bound")], "1"),
        Series::new("kube_persistentvolume_claim_ref", &claim_ref, "1"),
        Series::new("kube_persistentvolume_capacity_bytes", &[("persistentvolume", pv)], "1.048576e+06"),
    ];
    for original in pods {
        let copy = tenant.copy(POD, original).await?;
        let owner = original.controller().context("the pod has no controller")?.text("name");
        let of_pod = |metric: &'static str, labels: &[(&str, &str)], value: &str| {
            let mut all = vec![shop, ("pod", original.name()), ("uid", original.uid())];
            all.extend_from_slice(labels);
            Series::new(metric, &all, value)
        };
        let place = [("node", copy.text("spec.nodeName")), ("pod_ip", copy.text("status.podIP"))];
        expected.extend([
            of_pod("kube_pod_info", &place, "1"),
            of_pod("kube_pod_owner", &[("owner_kind", "ReplicaSet"), ("owner_name", owner)], "1"),
            of_pod("kube_pod_status_phase", &[("phase", "Running")], "1"),
            of_pod("kube_pod_status_qos_class", &[("qos_class", "Burstable")], "1"),
            of_pod("kube_pod_container_status_ready", &[("container", "main")], "1"),
            of_pod("kube_pod_container_resource_requests", &[("resource", "cpu")], "0.01"),
            of_pod("kube_pod_spec_volumes_persistentvolumeclaims_info", &[data], "1"),
        ]);
    }
    for node in tenant.host.api.list(NODE, "", Filter::ALL).await? {
        let name = ("node", node.name());
        let kubelet = ("kubelet_version", node.text("status.nodeInfo.kubeletVersion"));
        let room = node.text("status.allocatable.pods");
        expected.extend([
            Series::new("kube_node_info", &[name, kubelet], "1"),
            Series::new("kube_node_status_condition", &[name, ("condition", "Ready"), ("status", "true")], "1"),
            Series::new("kube_node_status_allocatable", &[name, ("resource", "pods")], room),
        ]);
    }
    Ok(expected)
}

fn expected_on_host(tenant: &Tenant, pods: &[Value], pvc: &Value) -> Vec<Series> {
    let home = &tenant.address.key;
    let labelled = |metric: &'static str, component: &str, labels: &[(&str, &str)]| {
        let mut all = vec![
            ("label_sublet_dev_tenant", tenant.id.as_str()),
            ("label_sublet_dev_cluster_namespace", home.namespace.as_str()),
            ("label_sublet_dev_cluster_name", home.name.as_str()),
            ("label_sublet_dev_component", component),
        ];
        all.extend_from_slice(labels);
        Series::new(metric, &all, "1")
    };
    let (of_pod, of_pvc) = ("kube_pod_labels", "kube_persistentvolumeclaim_labels");
    let shop = ("label_sublet_dev_namespace", pvc.namespace());
    let pvc_copy = tenant.copy_address(PVC, pvc);
    let mut expected = vec![
        labelled(of_pod, "control-plane", &[("namespace", home.namespace.as_str())]),
        labelled(of_pvc, "control-plane", &[("namespace", home.namespace.as_str())]),
        labelled(of_pod, "syncer", &[("namespace", OPERATOR_NAMESPACE)]),
        labelled(of_pvc, "workloads", &[shop, ("persistentvolumeclaim", pvc_copy.key.name.as_str())]),
    ];
    for original in pods {
        let copy = tenant.copy_address(POD, original);
        expected.push(labelled(of_pod, "workloads", &[shop, ("pod", copy.key.name.as_str())]));
    }
    expected
}

/// Each name must be among the host's series, so that its absence from the tenant's means something.
async fn check_nothing_of_the_host(tenant: &Tenant, monitoring: &Space, series: &str, on_host: &str) -> Result<()> {
    let mut hidden = vec![tenant.id.clone(), monitoring.name.clone(), OPERATOR_NAMESPACE.to_owned()];
    for resource in [POD, PVC] {
        let copies = tenant.host.api.list(resource, &tenant.id, Filter::ALL).await?;
        hidden.extend(copies.iter().map(|copy| copy.name().to_owned()));
    }
    let neighbours = tenant.host.api.list(POD, "kube-system", Filter::ALL).await?;
    hidden.extend(neighbours.iter().map(|neighbour| neighbour.name().to_owned()));
    // A mirrored node names the tenant's own syncer as its kubelet.
    let syncer = format!(r#"type="InternalDNS",address="{}.{OPERATOR_NAMESPACE}.svc""#, tenant.id);
    for name in &hidden {
        ensure!(on_host.contains(name.as_str()), "the host's series lack {name}");
        let leaks: Vec<_> =
            series.lines().filter(|line| line.contains(name.as_str()) && !line.contains(&syncer)).collect();
        ensure!(leaks.is_empty(), "the tenant's series have the host's {name}: {leaks:?}");
    }
    println!("Of {} names on the host, the tenant's series have none.", hidden.len());
    Ok(())
}

struct Exporter<'a> {
    cluster: &'a Cluster,
    pod: Value,
}

impl<'a> Exporter<'a> {
    async fn until_ready(cluster: &'a Cluster, namespace: &str) -> Result<Self> {
        cluster.kubectl(&["--namespace", namespace, "rollout", "status", "deployment", NAME, "--timeout=3m"]).await?;
        let labels = format!("app.kubernetes.io/name={NAME}");
        let pod = cluster.api.list(POD, namespace, Filter::labels(&labels)).await?.pop().context("it has no pod")?;
        Ok(Self { cluster, pod })
    }

    /// The series on a port, through the API server's proxy and without their comments.
    async fn scrape(&self, port: u16) -> Result<String> {
        let path = format!("{}:{port}/proxy/metrics", POD.of(&self.pod).path());
        let text = self.cluster.kubectl(&["get", "--raw", &path]).await?;
        Ok(text.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n"))
    }

    async fn until_exported(&self, expected: &[Series]) -> Result<String> {
        eventually("kube-state-metrics has the expected series", async || {
            let text = self.scrape(METRICS_PORT).await?;
            for series in expected {
                let Series { metric, labels, value } = series;
                ensure!(text.lines().any(|line| series.matches(line)), "it lacks {metric} {labels:?} {value}");
            }
            Ok(text)
        })
        .await
    }

    /// Waits until every collector has watched or failed. Returns how many work, and the types of the others.
    async fn check_collectors(&self) -> Result<(usize, BTreeSet<String>)> {
        let logs = ["--namespace", self.pod.namespace(), "logs", self.pod.name()];
        let log = self.cluster.kubectl(&logs).await?;
        let active = log.split_once(r#"activeStoreNames=""#).and_then(|(_, rest)| rest.split_once('"'));
        let active = active.context("the log names no collector")?.0.split(',').count();
        let outcome = eventually("every collector has started", async || {
            let telemetry = self.scrape(TELEMETRY_PORT).await?;
            let (working, failing) = (watched(&telemetry, "success"), watched(&telemetry, "error"));
            ensure!(working.len() + failing.len() == active, "of {active}, {working:?} work and {failing:?} fail");
            Ok((working.len(), failing))
        })
        .await?;
        let log = self.cluster.kubectl(&logs).await?;
        let errors: Vec<_> = log.lines().filter(|line| line.starts_with('E') && !line.contains(NEWER)).collect();
        ensure!(errors.is_empty(), "kube-state-metrics logged {errors:?}");
        Ok(outcome)
    }
}

/// The types of which a watch had this result.
fn watched(telemetry: &str, result: &str) -> BTreeSet<String> {
    let result = format!(r#"result="{result}""#);
    telemetry
        .lines()
        .filter(|line| line.contains(&result))
        .filter_map(|line| line.strip_prefix(r#"kube_state_metrics_watch_total{resource=""#)?.split_once('"'))
        .map(|(resource, _)| resource.to_owned())
        .collect()
}
