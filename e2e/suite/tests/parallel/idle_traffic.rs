//! Traffic as use, from Traefik through Prometheus, with the manual's query.

use std::convert::Infallible;

use sublet_core::sleep::ASLEEP;
use sublet_e2e::prelude::*;

use crate::ingress::{ingress, run_traefik_with};
use crate::support::{fetch, web_service};

const PAGE: &str = include_str!("../../../../docs/tenants/sleep.md");

/// With a shorter range, so that the test ends sooner.
fn query_of_the_manual() -> Result<String> {
    let mut blocks = PAGE.split("```").filter_map(|part| part.strip_prefix("yaml\n"));
    let class: Value = serde_saphyr::from_str(blocks.find(|block| block.contains("trafficMetrics")).context("none")?)?;
    Ok(class.text("spec.trafficMetrics.query").replace("2m", "30s"))
}

/// Returns its URL.
async fn run_prometheus(space: &Space, traefik: &str) -> Result<String> {
    let job = json!({"job_name": "traefik", "static_configs": [{"targets": [format!("{traefik}:8080")]}]});
    let configuration = json!({"global": {"scrape_interval": "5s"}, "scrape_configs": [job]});
    space.create(CONFIG_MAP, "prometheus", json!({"data": {"prometheus.yml": configuration.to_string()}})).await?;
    let volumes = json!([{"name": "config", "configMap": {"name": "prometheus"}}, {"name": "data", "emptyDir": {}}]);
    let container = json!({
        "image": "sublet.test/prometheus:dev",
        "command": null,
        "args": ["--config.file=/config/prometheus.yml", "--storage.tsdb.path=/data"],
        "volumeMounts": [{"name": "config", "mountPath": "/config"}, {"name": "data", "mountPath": "/data"}],
    });
    let server = space.run("prometheus", pod("", json!({"spec": {"volumes": volumes}, "container": container})));
    Ok(format!("http://{}:9090", server.await?.text("status.podIP")))
}

async fn browse(site: &str) -> Infallible {
    loop {
        let _ = fetch(site, "/").await;
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

#[tokio::test]
#[ignore = "long"]
async fn a_tenant_stays_awake_under_traffic_and_sleeps_when_it_ends() -> Result<()> {
    let host = Cluster::host().await?;
    let edge = host.space("traffic").await?;
    let id = names::TenantId::of(&Key::new(&edge.name, "dev")).to_string();
    let traefik = run_traefik_with(&edge, &id, &["--metrics.prometheus=true".to_owned()]).await?;
    let source = json!({"url": run_prometheus(&edge, &traefik).await?, "query": "sum("});
    let class = host.class(json!({"trafficMetrics": source, "network": {"trustedNamespaces": [edge.name]}})).await?;
    let spec = json!({"className": class, "sleep": {"afterIdleSeconds": 30}, "controlPlane": {"optimizeFor": "Speed"}});
    edge.create(VIRTUAL_CLUSTER, "dev", json!({"spec": spec})).await?;
    let tenant = Tenant::open(&host, &edge.at(VIRTUAL_CLUSTER, "dev")).await?;
    tenant.until_ready().await?;
    // Nothing is deleted in the tenant at the end, since that request would wake it.
    let space = std::mem::ManuallyDrop::new(tenant.space("shop").await?);
    space.create(SERVICE, "web", web_service("web")).await?;
    space.deploy("web", 1, pod(WEB, json!({}))).await?;
    tenant.until(&INGRESS_CLASS.at("", &edge.name), "is mirrored", |_| true).await?;
    space.create(INGRESS, "site", ingress(&edge.name)).await?;
    let site = format!("{traefik}:8000");
    eventually("the site answers", async || Ok(fetch(&site, "/").await?)).await?;

    let under_traffic = async {
        eventually("the bad query is reported", async || {
            let unknown = tenant.until_condition("TrafficObserved", "TrafficUnknown").await?;
            ensure!(unknown.text("message").contains("parse error"), "{unknown}");
            Ok(())
        })
        .await?;
        let repair = json!({"spec": {"trafficMetrics": {"query": query_of_the_manual()?}}});
        host.api.merge(&CLASS.at("", &class), &repair).await?;
        host.until(&tenant.address, "has its traffic read", |vc| vc.condition("TrafficObserved").is_none()).await?;
        // More than the query's range, the idle time and a period of the reconciler.
        throughout(Duration::from_secs(80), "the tenant is awake", async || {
            let cluster = host.get(&tenant.address).await?;
            ensure!(cluster.text("status.sleep.phase") == "Awake", "it has {}", cluster["status"]);
            ensure!(cluster.condition("TrafficObserved").is_none(), "it has {}", cluster["status"]);
            Ok(())
        })
        .await
    };
    tokio::select! { result = under_traffic => result?, never = browse(&site) => match never {} }

    within(Duration::from_mins(5), "the tenant sleeps", async || {
        let cluster = host.get(&tenant.address).await?;
        ensure!(cluster.condition(ASLEEP).is_some_and(|asleep| asleep["reason"] == "Idle"), "{}", cluster["status"]);
        Ok(())
    })
    .await
}
