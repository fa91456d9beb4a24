//! A real Prometheus in each of two tenants. The local host's kubelets report probes. The series of cAdvisor and of
//! volumes are text in the kubelet's format, from a simulated node.

use sublet_core::names::HostName;
use sublet_core::statistics::Route;
use sublet_e2e::fake_kubelet::{AsSyncer, FakeKubelet, HOSTS, cadvisor_labels};
use sublet_e2e::prelude::*;

use crate::scrape_jobs::{self, COMPONENTS, component_path};

const HOSTNAME: &str = "kubernetes.io/hostname";
const MEMORY: &str = "container_memory_working_set_bytes";
const VOLUME: &str = "kubelet_volume_stats_used_bytes";

/// Both tenants have a pod `web` and its PVC `data` in a namespace of this name, so only the figures tell them apart.
fn feed(kubelet: &FakeKubelet, namespace: &str, figures: &[(&str, &str)]) {
    let [web, data] = ["web", "data"].map(|name| HostName::of(&Key::new(namespace, name)).to_string());
    let now = jiff::Timestamp::now().as_millisecond();
    let mut cadvisor = vec![
        format!(r#"cadvisor_version_info{{kernelVersion="{HOSTS}"}} 1"#),
        format!("# TYPE {MEMORY} gauge"),
        format!(r#"{MEMORY}{{container="",id="/{HOSTS}",image="",name="",namespace="",pod=""}} 99 {now}"#),
    ];
    let mut volumes = vec![format!("# TYPE {VOLUME} gauge")];
    for (id, figure) in figures {
        let of = |container| format!("{MEMORY}{{{}}} {figure} {now}", cadvisor_labels(id, &web, container));
        cadvisor.extend(["", "POD", "main"].map(of));
        volumes.push(format!(r#"{VOLUME}{{namespace="{id}",persistentvolumeclaim="{data}"}} {figure}"#));
    }
    kubelet.answer(Route::Cadvisor, cadvisor.join("\n") + "\n");
    kubelet.answer(Route::Kubelet, volumes.join("\n") + "\n");
}

/// What the Prometheus Operator keeps in `kube-system`.
async fn list_kubelets(tenant: &Tenant, nodes: &[&str]) -> Result<()> {
    let mut addresses = Vec::new();
    for node in nodes {
        let own =
            |node: &Value| node.items("status.addresses").iter().filter(|one| one["type"] == "InternalIP").count();
        let mirror = tenant.until(&NODE.at("", node), "has its ClusterIP", |mirror| own(mirror) == 2).await?;
        let ip = &mirror["status"]["addresses"][0]["address"];
        addresses.push(json!({"ip": ip, "nodeName": node, "targetRef": {"kind": "Node", "name": node}}));
    }
    let (metadata, ports) =
        (json!({"labels": {"k8s-app": "kubelet"}}), json!([{"name": "https-metrics", "port": 10250}]));
    let service = json!({"metadata": metadata, "spec": {"clusterIP": "None", "ports": ports}});
    tenant.create(&SERVICE.at("kube-system", "kubelet"), service).await?;
    let endpoints = json!({"metadata": metadata, "subsets": [{"addresses": addresses, "ports": ports}]});
    tenant.create(&ENDPOINTS.at("kube-system", "kubelet"), endpoints).await.map(drop)
}

struct Prometheus {
    space: Space,
    pod: String,
    forward: Forward,
}

impl Prometheus {
    /// It runs on the real node, and `web` is on the simulated one. It has the charts' rights, and `extra`.
    async fn run(
        space: Space,
        name: &str,
        [real, simulated]: [&str; 2],
        jobs: Vec<Value>,
        extra: Value,
    ) -> Result<Self> {
        let (cluster, namespace) = (&space.cluster, space.name.as_str());
        cluster.until(&NODE.at("", simulated), "is mirrored", |_| true).await?;
        let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
        space.create(POD, "web", pod(WEB, json!({"spec": {"nodeName": simulated, "volumes": volumes}}))).await?;

        let (verbs, resources) =
            (["get", "list", "watch"], ["endpoints", "nodes", "nodes/metrics", "pods", "services"]);
        let rules = json!([
            {"apiGroups": [""], "resources": resources, "verbs": verbs},
            {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": verbs},
            {"nonResourceURLs": ["/metrics"], "verbs": ["get"]},
            extra,
        ]);
        let owner = NAMESPACE.owner(namespace, cluster.get(&NAMESPACE.at("", namespace)).await?.uid(), false);
        let metadata = json!({"ownerReferences": [owner]});
        cluster.create(&CLUSTER_ROLE.at("", namespace), json!({"metadata": metadata, "rules": rules})).await?;
        let binding = json!({
            "metadata": metadata,
            "roleRef": {"apiGroup": CLUSTER_ROLE.group(), "kind": CLUSTER_ROLE.kind, "name": namespace},
            "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": namespace}],
        });
        cluster.create(&CLUSTER_ROLE_BINDING.at("", namespace), binding).await?;

        let configuration = json!({"global": {"scrape_interval": "8s"}, "scrape_configs": jobs}).to_string();
        space.create(CONFIG_MAP, name, json!({"data": {"prometheus.yml": configuration}})).await?;
        let volumes = json!([{"name": "config", "configMap": {"name": name}}, {"name": "data", "emptyDir": {}}]);
        let container = json!({
            "image": "sublet.test/prometheus:dev",
            "command": null,
            "args": ["--config.file=/config/prometheus.yml", "--storage.tsdb.path=/data"],
            "readinessProbe": {"httpGet": {"path": "/-/ready", "port": 9090}, "periodSeconds": 2},
            "volumeMounts": [{"name": "config", "mountPath": "/config"}, {"name": "data", "mountPath": "/data"}],
        });
        let spec = json!({"volumes": volumes, "nodeSelector": {HOSTNAME: real}});
        let server = space.run(name, pod("", json!({"spec": spec, "container": container}))).await?;
        Ok(Self { forward: cluster.forward(&server, 9090).await?, pod: name.to_owned(), space })
    }

    async fn ask(&self, query: &str) -> Result<Vec<Value>> {
        let encoded: Vec<_> = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
        Ok(self.forward.get(&format!("/api/v1/query?query={}", encoded.concat())).await?.items("data.result").to_vec())
    }

    async fn until_values(&self, query: &str, due: &[&str]) -> Result<()> {
        eventually(&format!("{query} gives {due:?}"), async || {
            let found = self.ask(query).await?;
            let values: Vec<_> = found.iter().map(|series| series["value"][1].text("")).collect();
            ensure!(values == due, "it gives {found:?}, and down are {:?}", self.ask("up == 0").await?);
            Ok(())
        })
        .await
    }

    async fn sees_only_its_own(&self, job: &str, figure: &str, hidden: &[&str]) -> Result<()> {
        let (own, job) = (format!(r#"namespace="{}""#, self.space.name), format!(r#"job="{job}""#));
        self.until_values(&format!("sum(up{{{job}}})"), &["6"]).await?;
        // As the stack's recording rules and dashboards select them.
        let cadvisor = format!(r#"{job},metrics_path="/metrics/cadvisor",{own},pod="web""#);
        self.until_values(&format!(r#"{MEMORY}{{{cadvisor},container!="",image!=""}}"#), &[figure]).await?;
        self.until_values(&format!(r#"{MEMORY}{{{cadvisor},image=""}}"#), &[figure]).await?;
        self.until_values(&format!("{MEMORY}{{{job}}}"), &[figure; 3]).await?;
        self.until_values(&format!(r#"{VOLUME}{{{job},{own},persistentvolumeclaim="data"}}"#), &[figure]).await?;
        self.until_values(&format!("{VOLUME}{{{job}}}"), &[figure]).await?;
        let probes = format!(r#"prober_probe_total{{{job},{own},pod="{}",result="successful"}}"#, self.pod);
        self.until_values(&format!("count({probes})"), &["1"]).await?;
        has_none(&json!(self.ask(&format!("{{{job}}}")).await?).to_string(), hidden)
    }
}

fn has_none(text: &str, hidden: &[&str]) -> Result<()> {
    for word in hidden {
        let line = text.lines().find(|line| line.contains(word));
        ensure!(line.is_none(), "{word} is in {line:?}");
    }
    Ok(())
}

async fn control_plane_is_scraped_by_rbac(tenant: &Tenant, prometheus: &Prometheus, hidden: &[&str]) -> Result<()> {
    let metrics = ["etcd_server_has_leader", "workqueue_adds_total", "scheduler_pending_pods"];
    let components = COMPONENTS.into_iter().zip(metrics).map(|(job, metric)| (job, metric, component_path(job)));
    for (job, metric, path) in components.chain([("apiserver", "apiserver_request_total", "/metrics".to_owned())]) {
        prometheus.until_values(&format!(r#"group({metric}{{job="{job}"}})"#), &["1"]).await?;
        has_none(tenant.api.get_path(&path).await?.text(""), hidden)?;
        let refused = tenant.kubectl(&["get", "--as=nobody", "--raw", &path]).await.err();
        ensure!(refused.is_some_and(|error| error.to_string().contains("Forbidden")), "anyone can read {path}");
    }
    Ok(())
}

async fn only_its_pool_is_read(tenant: &Tenant, neighbour: &Tenant, inside: &str, outside: &str) -> Result<()> {
    let syncer = AsSyncer::new(&tenant.host, &tenant.id).await?;
    syncer.ask(0, inside, Route::Resource).await?;
    AsSyncer::new(&tenant.host, &neighbour.id).await?.ask(0, outside, Route::Resource).await?;
    let refused = syncer.ask(0, outside, Route::Resource).await.err();
    ensure!(refused.is_some_and(|error| error.to_string().contains("no such node")), "it can read {outside}");
    Ok(())
}

async fn scrape(host: &Cluster, kubelet: &FakeKubelet, simulated: &str) -> Result<()> {
    let real = host.api.list(NODE, "", Filter::labels(&format!("!{LABEL}"))).await?;
    let [.., outside, inside] = &real[..] else { bail!("the host needs two nodes") };
    let (outside, nodes) = (outside.name(), [inside.name(), simulated]);
    let own_nodes = json!({"kubeletAddresses": true, "ownNodes": true, "selector": format!("{HOSTNAME}!={outside}")});
    let asking = Tenant::own("scraping", json!({"nodes": own_nodes, "controlPlane": {"metrics": true}}));
    let (tenant, neighbour) = tokio::try_join!(Box::pin(asking), Box::pin(Tenant::shared()))?;
    let namespace = unique("monitoring");
    feed(kubelet, &namespace, &[(&tenant.id, "11"), (&neighbour.id, "22"), ("kube-system", "33")]);
    list_kubelets(&tenant, &nodes).await?;

    let may_get =
        |group: &str, resource: &str| json!({"apiGroups": [group], "resources": [resource], "verbs": ["get"]});
    let (space, beside) = tokio::try_join!(tenant.space_named(&namespace), neighbour.space_named(&namespace))?;
    let (components, proxy) = (may_get("metrics.sublet.dev", "components/metrics"), may_get("", "nodes/proxy"));
    let (direct, proxied) = tokio::try_join!(
        Box::pin(Prometheus::run(space, "first-prometheus", nodes, scrape_jobs::direct(&nodes), components)),
        Box::pin(Prometheus::run(beside, "second-prometheus", nodes, scrape_jobs::proxied(&nodes), proxy)),
    )?;

    let hidden = |others: &'static str| [others, HOSTS, tenant.id.as_str(), neighbour.id.as_str(), OPERATOR_NAMESPACE];
    for job in ["nodes", "kubelet"] {
        direct.sees_only_its_own(job, "11", &hidden("second-prometheus")).await?;
    }
    proxied.sees_only_its_own("nodes", "22", &hidden("first-prometheus")).await?;
    proxied.until_values(r#"up{job="apiserver"}"#, &["1"]).await?;
    let events = tenant.api.list(EVENT, "kube-system", Filter::fields("involvedObject.name=kubelet")).await?;
    ensure!(events.is_empty(), "the kubelets' Service has {events:?}");

    let control_plane = host.get(&tenant.control_plane_address()).await?;
    let of_host = [neighbour.id.as_str(), outside, control_plane.namespace(), control_plane.text("status.hostIP")];
    control_plane_is_scraped_by_rbac(&tenant, &direct, &of_host).await?;
    only_its_pool_is_read(&tenant, &neighbour, nodes[0], outside).await
}

#[tokio::test]
async fn prometheus_in_each_of_two_tenants_on_a_node_sees_all_of_its_own_and_none_of_the_others() -> Result<()> {
    let (host, node) = (Cluster::host().await?, unique("scraped"));
    let kubelet = FakeKubelet::start(&host, &node, Value::Null).await?;
    let outcome = Box::pin(scrape(&host, &kubelet, &node)).await;
    outcome.and(fake_node::remove_labelled(&host, &format!("{HOSTNAME}={node}")).await)
}
