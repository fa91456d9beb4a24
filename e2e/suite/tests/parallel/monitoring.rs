//! The chart's monitors, alerts and dashboard against a real Prometheus, and the labels for cost reports.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use rcgen::{CertificateParams, DnType, IsCa, KeyPair};
use sublet_core::quantity::units;
use sublet_e2e::prelude::*;

use crate::install::{helm_template, objects};
use crate::support::{claim, create_for, fetch, oversized, sublet};

const EVERYTHING: [&str; 4] = [
    "--set=monitoring.monitors.create=true",
    "--set=monitoring.monitors.apiServers.secretName=scraper",
    "--set=monitoring.rules.create=true",
    "--set=monitoring.dashboard.create=true",
];
/// Nothing in this test gives these a series.
const UNUSED: [&str; 2] = ["sublet_evictions_total", "sublet_backup_last_success_timestamp_seconds"];

type Chart = BTreeMap<String, Value>;

fn of_kind<'a>(chart: &'a Chart, kind: &str) -> Vec<&'a Value> {
    chart.values().filter(|object| object["kind"] == kind).collect()
}

fn filled(query: &Value, tenant: &str) -> String {
    query.text("").replace("$tenant", tenant).replace("$__rate_interval", "1m").replace("$__range", "1h")
}

fn dashboard(chart: &Chart) -> Result<Value> {
    let files = chart.get(&format!("ConfigMap {OPERATOR_NAMESPACE}/sublet-dashboard")).context("no dashboard")?;
    Ok(files["data"]["sublet.json"].text("").parse()?)
}

/// Those of the dashboard, with its variables filled in, and those of the alerts.
fn queries(chart: &Chart) -> Result<[Vec<String>; 2]> {
    let dashboard = dashboard(chart)?;
    let rules = chart.get(&format!("PrometheusRule {OPERATOR_NAMESPACE}/sublet")).context("no rules")?;
    let found = [dashboard.each("panels[].targets[].expr"), rules.each("spec.groups[].rules[].expr")];
    ensure!(found.iter().all(|queries| !queries.is_empty()), "the dashboard or the rules have no query");
    Ok(found.map(|queries| queries.into_iter().map(|query| filled(query, ".*")).collect()))
}

/// Adds the names of the metrics that the sources under a path register.
fn registered(path: &Path, found: &mut BTreeSet<String>) -> Result<()> {
    if path.is_dir() {
        for entry in std::fs::read_dir(path)? {
            registered(&entry?.path(), found)?;
        }
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        let source: String = std::fs::read_to_string(path)?.split_whitespace().collect();
        for call in ["metrics::amount(\"", "metrics::counter(\"", "metrics::gauge(\"", "metrics::seconds(\""] {
            found.extend(source.split(call).skip(1).filter_map(|rest| rest.split('"').next()).map(str::to_owned));
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_queries_and_the_manual_name_the_metrics_that_the_code_registers() -> Result<()> {
    let mut known = BTreeSet::new();
    registered(Path::new("../../operator"), &mut known)?;
    let chart = objects(&helm_template(&Cluster::host().await?, &EVERYTHING).await?)?;
    let text = queries(&chart)?.concat().join(" ");
    for word in text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|w| w.starts_with("sublet_")) {
        assert!(known.contains(word.trim_end_matches("_bucket")), "{word} is not among {known:?}");
    }
    let manual = std::fs::read_to_string("../../docs/admins/monitoring.md")?;
    for name in known {
        assert!(manual.contains(&format!("`{name}`")), "docs/admins/monitoring.md does not tell of {name}");
    }
    Ok(())
}

/// What the Prometheus Operator makes of a monitor, narrowed to one tenant.
fn job(monitor: &Value, tenant: &str) -> Value {
    let endpoint = &monitor["spec"]["podMetricsEndpoints"][0];
    let rules = |field: &str| -> Vec<Value> {
        let rule = |rule: &Value| {
            let spelt = |key: &str| key.replace("Label", "_label");
            rule.entries("").map(|(key, value)| (spelt(key), value.clone())).collect::<Value>()
        };
        endpoint.items(field).iter().map(rule).collect()
    };
    let labels = monitor.entries("spec.selector.matchLabels");
    let mut labels: Vec<_> = labels.map(|(key, value)| format!("{key}={}", value.text(""))).collect();
    if monitor.name() != "sublet-operator" {
        labels.push(format!("{}={tenant}", names::TENANT));
    }
    let mut discovery = json!({"role": "pod", "selectors": [{"role": "pod", "label": labels.join(",")}]});
    if !monitor.is("spec.namespaceSelector.any") {
        discovery.set("namespaces.names", json!([monitor.namespace()]));
    }
    let port = "__meta_kubernetes_pod_container_port_name";
    let mut relabelings = rules("relabelings");
    relabelings.push(json!({"action": "keep", "source_labels": [port], "regex": endpoint["port"]}));
    let mut job = json!({
        "job_name": monitor.name(),
        "scheme": endpoint["scheme"].as_str().unwrap_or("http"),
        "sample_limit": monitor.int("spec.sampleLimit").unwrap_or_default(),
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": relabelings,
        "metric_relabel_configs": rules("metricRelabelings"),
    });
    if endpoint.has("tlsConfig") {
        let file = |path: &str| format!("/config/{}", endpoint.text(path));
        job["tls_config"] = json!({
            "insecure_skip_verify": endpoint.is("tlsConfig.insecureSkipVerify"),
            "cert_file": file("tlsConfig.cert.secret.key"),
            "key_file": file("tlsConfig.keySecret.key"),
        });
    }
    job
}

/// Runs Prometheus on the host with these files beside its configuration, and returns its address.
async fn run_prometheus(space: &Space, chart: &Chart, tenant: &str, mut files: Value) -> Result<String> {
    let (host, name) = (&space.cluster, space.name.as_str());
    let rules = json!({"rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}]});
    create_for(host, name, &CLUSTER_ROLE.at("", name), rules).await?;
    let binding = json!({
        "roleRef": {"apiGroup": CLUSTER_ROLE.group(), "kind": CLUSTER_ROLE.kind, "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": name}],
    });
    create_for(host, name, &CLUSTER_ROLE_BINDING.at("", name), binding).await?;

    let jobs: Vec<_> = of_kind(chart, "PodMonitor").into_iter().map(|monitor| job(monitor, tenant)).collect();
    let global = json!({"scrape_interval": "3s"});
    let configuration = json!({"global": global, "rule_files": ["rules.yml"], "scrape_configs": jobs});
    files["prometheus.yml"] = configuration.to_string().into();
    files["rules.yml"] = of_kind(chart, "PrometheusRule").first().context("no rules")?["spec"].to_string().into();
    space.create(SECRET, "prometheus", json!({"stringData": files})).await?;
    let volumes = json!([{"name": "config", "secret": {"secretName": "prometheus"}}, {"name": "data", "emptyDir": {}}]);
    let container = json!({
        "image": "sublet.test/prometheus:dev",
        "command": null,
        "args": ["--config.file=/config/prometheus.yml", "--storage.tsdb.path=/data"],
        "volumeMounts": [{"name": "config", "mountPath": "/config"}, {"name": "data", "mountPath": "/data"}],
    });
    let server = space.run("prometheus", pod("", json!({"spec": {"volumes": volumes}, "container": container})));
    Ok(format!("{}:9090", server.await?.text("status.podIP")))
}

async fn ask(prometheus: &str, query: &str) -> Result<Vec<Value>> {
    let encoded: Vec<_> = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
    let reply = fetch(prometheus, &format!("/api/v1/query?query={}", encoded.concat())).await?;
    ensure!(reply["status"] == "success", "it answers {reply}");
    Ok(reply.items("data.result").to_vec())
}

async fn until_series(prometheus: &str, query: &str) -> Result<()> {
    eventually(&format!("{query} has a result"), async || {
        ensure!(!ask(prometheus, query).await?.is_empty(), "the targets are {}", json!(ask(prometheus, "up").await?));
        Ok(())
    })
    .await
}

/// The steps share their tenant, because a new one is the costliest thing in the suite.
#[tokio::test]
#[ignore = "long"]
async fn prometheus_answers_every_query_and_every_pod_and_claim_has_its_cost_labels() -> Result<()> {
    let (mut params, key) = (CertificateParams::default(), KeyPair::generate()?);
    params.distinguished_name.push(DnType::CommonName, "sublet-metrics");
    params.distinguished_name.push(DnType::OrganizationName, "system:monitoring");
    params.is_ca = IsCa::ExplicitNoCa;
    let certificate = params.self_signed(&key)?.pem();

    let host = Cluster::host().await?;
    let space = host.space("scraped").await?;
    let class = json!({
        "monitoring": {"clientCertificates": certificate},
        "network": {"trustedNamespaces": [space.name]},
        "workloads": {"quota": {"pods": 8}},
        "defaults": {"sleep": {"afterIdleSeconds": 3600}},
        "ttl": {"defaultSeconds": 7200},
    });
    let class = host.class(class).await?;
    space.create(VIRTUAL_CLUSTER, "dev", json!({"spec": {"className": class}})).await?;
    // With no destination, it fails at once.
    space.create(BACKUP, "nowhere", json!({"spec": {"clusterName": "dev"}})).await?;
    let tenant = Tenant::open(&host, &space.at(VIRTUAL_CLUSTER, "dev")).await?;
    let chart = objects(&helm_template(&host, &EVERYTHING).await?)?;
    let files = json!({"tls.crt": certificate, "tls.key": key.serialize_pem()});
    let (prometheus, _) = tokio::try_join!(run_prometheus(&space, &chart, &tenant.id, files), tenant.until_ready())?;
    cost_labels_cannot_be_overridden(&tenant).await?;

    let own = format!("virtual_cluster=\"{}\"", tenant.address.key);
    let metrics = ["sublet_tenant_ready", "sublet_backup_last_failed", "etcd_server_has_leader"];
    for metric in metrics.into_iter().chain(["apiserver_request_total", "sublet_syncer_writes_total"]) {
        until_series(&prometheus, &format!("{metric}{{{own}}} > 0")).await?;
    }
    Box::pin(the_fleets_figures_are_those_of_the_host(&tenant, &prometheus, &dashboard(&chart)?)).await?;
    let [panels, alerts] = queries(&chart)?;
    for query in panels.iter().chain(&alerts) {
        if panels.contains(query) && !UNUSED.iter().any(|metric| query.contains(metric)) {
            until_series(&prometheus, query).await?;
        } else {
            eventually(&format!("{query} is answered"), async || ask(&prometheus, query).await).await?;
        }
    }
    Ok(())
}

/// What the pods or the PVCs of a host namespace request.
async fn requested(tenant: &Tenant, resource: Resource, path: &str) -> Result<f64> {
    let objects = tenant.host.api.list(resource, &tenant.id, Filter::ALL).await?;
    Ok(objects.iter().flat_map(|object| object.each(path)).filter_map(units).sum())
}

async fn the_fleets_figures_are_those_of_the_host(tenant: &Tenant, prometheus: &str, dashboard: &Value) -> Result<()> {
    let key = &tenant.address.key;
    let panel = async |title: &str, series: &str| {
        let found = dashboard.items("panels").iter().find(|panel| panel["title"] == title).context("no such panel")?;
        let results = ask(prometheus, &filled(&found["targets"][0]["expr"], &key.to_string())).await?;
        let result = results.iter().find(|result| result["metric"].to_string().contains(series));
        anyhow::Ok(
            result.with_context(|| format!("{title} has {}", json!(results)))?["value"][1].text("").parse::<f64>()?,
        )
    };
    let cpu = requested(tenant, POD, "spec.containers[].resources.requests.cpu").await?;
    let memory = requested(tenant, POD, "spec.containers[].resources.requests.memory").await?;
    let storage = requested(tenant, PVC, "spec.resources.requests.storage").await?;
    let version = tenant.api.get_path("/version").await?.text("gitVersion").replace('v', "");
    // The pods are the tenant's DNS and `costly`.
    for (title, series, least, most) in [
        ("Tenants by version", &*version, 1.0, 1.0),
        ("Pods", "", 2.0, 2.0),
        ("CPU requests", "", cpu - 1e-6, cpu + 1e-6),
        ("Memory requests", "", memory, memory),
        ("Storage requests", "", storage, storage),
        ("Quota in use", r#""pods""#, 0.25, 0.25),
        ("Time since the last use", "", 0.0, 900.0),
        ("Time until expiry", "", 6300.0, 7200.0),
        // One to fifteen minutes of the PVC, and of etcd's 10 GiB.
        ("Storage GiB-hours requested", "", 10.0 / 60.0, (storage / f64::from(1 << 30) + 10.0) / 4.0),
    ] {
        eventually(&format!("{title} is from {least} to {most}"), async || {
            let value = panel(title, series).await?;
            ensure!((least..=most).contains(&value), "it is {value}");
            Ok(())
        })
        .await?;
    }
    for line in ["list -o wide", "top"] {
        let table = sublet(&tenant.host, &key.namespace, line).await?;
        ensure!(table.contains(" 2/8 "), "sublet {line} prints {table}");
    }
    Ok(())
}

async fn cost_labels_cannot_be_overridden(tenant: &Tenant) -> Result<()> {
    let key = &tenant.address.key;
    let due = [
        (names::TENANT, tenant.id.as_str()),
        (names::CLUSTER_NAMESPACE, key.namespace.as_str()),
        (names::CLUSTER_NAME, key.name.as_str()),
    ];
    for (resource, mut fields) in [(POD, oversized(json!({}))), (PVC, claim(&json!({})))] {
        for label in due.map(|(label, _)| label).into_iter().chain([names::COMPONENT, names::NAMESPACE]) {
            fields.set_label(label, "someone-else");
        }
        let address = resource.at("default", "costly");
        let original = eventually("it is admitted", async || tenant.create(&address, fields.clone()).await).await?;
        let copy = tenant.copy(resource, &original).await?;
        ensure!(copy.label(names::NAMESPACE) == Some("default"), "{copy}");
    }
    let (mut components, selector) = (BTreeSet::new(), format!("{}={}", names::TENANT, tenant.id));
    for resource in [POD, PVC] {
        let mut found = tenant.host.api.list(resource, OPERATOR_NAMESPACE, Filter::labels(&selector)).await?;
        for namespace in [&key.namespace, &tenant.id] {
            found.extend(tenant.host.api.list(resource, namespace, Filter::ALL).await?);
        }
        for object in found.iter().filter(|object| object.name() != "prometheus") {
            ensure!(due.iter().all(|(label, value)| object.label(label) == Some(*value)), "{}", object["metadata"]);
            components.insert(format!("{} {}", resource.kind, object.label(names::COMPONENT).unwrap_or_default()));
        }
    }
    let expected = [
        "PersistentVolumeClaim control-plane",
        "PersistentVolumeClaim workloads",
        "Pod control-plane",
        "Pod syncer",
        "Pod workloads",
    ];
    ensure!(components == BTreeSet::from(expected.map(str::to_owned)), "there are {components:?}");
    Ok(())
}
