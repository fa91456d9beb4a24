//! Scrape jobs of the shapes that the charts `prometheus` and `kube-prometheus-stack` give Prometheus.

use sublet_core::json::merge;
use sublet_e2e::prelude::*;

pub const COMPONENTS: [&str; 3] = ["etcd", "kube-controller-manager", "kube-scheduler"];
const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const API_SERVER: &str = "kubernetes.default.svc:443";
const PATHS: [&str; 3] = ["/metrics", "/metrics/cadvisor", "/metrics/probes"];

pub fn component_path(component: &str) -> String {
    format!("/apis/metrics.sublet.dev/v1alpha1/components/{component}-0/metrics")
}

/// It sends the pod's token, and verifies the server against the tenant's CA.
fn job(name: &str, fields: &Value) -> Value {
    let mut job = json!({
        "job_name": name,
        "scheme": "https",
        "authorization": {"credentials_file": format!("{ACCOUNT}/token")},
        "tls_config": {"ca_file": format!("{ACCOUNT}/ca.crt")},
    });
    merge(&mut job, fields);
    job
}

fn keep(labels: &[&str], values: &str) -> Value {
    let labels: Vec<_> = labels.iter().map(|label| format!("__meta_kubernetes_{label}")).collect();
    json!({"action": "keep", "source_labels": labels, "regex": values})
}

fn set(label: &str, value: &str) -> Value {
    json!({"target_label": label, "replacement": value})
}

/// Only these nodes, to spare the machine.
fn of_nodes(path: &str, nodes: &[&str]) -> Value {
    let selector = json!({"role": "node", "label": format!("kubernetes.io/hostname in ({})", nodes.join(","))});
    let rules = [
        json!({"action": "labelmap", "regex": "__meta_kubernetes_node_label_(.+)"}),
        set("job", "nodes"),
        set("metrics_path", path),
    ];
    let discovery = json!({"role": "node", "selectors": [selector]});
    job(&format!("nodes{path}"), &json!({"kubernetes_sd_configs": [discovery], "relabel_configs": rules}))
}

/// What the Prometheus Operator makes of the kubelets' `ServiceMonitor`.
fn of_kubelet_service(path: &str) -> Value {
    let rules = [
        keep(&["service_label_k8s_app", "endpoint_port_name"], "kubelet;https-metrics"),
        json!({"source_labels": ["__meta_kubernetes_endpoint_address_target_name"], "target_label": "node"}),
        json!({"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"}),
        set("job", "kubelet"),
        set("metrics_path", path),
    ];
    let fields = json!({
        "metrics_path": path,
        "honor_labels": true,
        "tls_config": {"insecure_skip_verify": true},
        "kubernetes_sd_configs": [{"role": "endpoints", "namespaces": {"names": ["kube-system"]}}],
        "relabel_configs": rules,
        "metric_relabel_configs": [{"action": "drop", "source_labels": ["id", "pod"], "regex": ".+;"}],
    });
    job(&format!("kubelet{path}"), &fields)
}

/// The `prometheus` chart finds it by its EndpointSlice, which the local host's Prometheus is too old to read.
fn of_api_server() -> Value {
    let kept = keep(&["namespace", "service_name", "endpoint_port_name"], "default;kubernetes;https");
    job("apiserver", &json!({"kubernetes_sd_configs": [{"role": "endpoints"}], "relabel_configs": [kept]}))
}

/// Both charts' jobs, which dial the nodes, and those of the manual for the control plane.
pub fn direct(nodes: &[&str]) -> Vec<Value> {
    let mut jobs = vec![of_api_server()];
    for path in PATHS {
        let mut by_node = of_nodes(path, nodes);
        merge(&mut by_node, &json!({"metrics_path": path, "tls_config": {"insecure_skip_verify": true}}));
        jobs.extend([by_node, of_kubelet_service(path)]);
    }
    let targets = json!([{"targets": [API_SERVER]}]);
    let of_component =
        |name: &str| job(name, &json!({"metrics_path": component_path(name), "static_configs": targets}));
    jobs.extend(COMPONENTS.map(of_component));
    jobs
}

/// The jobs of earlier `prometheus` charts, which go through the API server, and the stack's job for that.
pub fn proxied(nodes: &[&str]) -> Vec<Value> {
    let mut jobs = vec![of_api_server()];
    jobs[0].set("tls_config.server_name", "kubernetes");
    for path in PATHS {
        let mut job = of_nodes(path, nodes);
        let mut through_proxy = set("__metrics_path__", &format!("/api/v1/nodes/$1/proxy{path}"));
        through_proxy.set("source_labels", json!(["__meta_kubernetes_node_name"]));
        job.push("relabel_configs", set("__address__", API_SERVER));
        job.push("relabel_configs", through_proxy);
        jobs.push(job);
    }
    jobs
}
