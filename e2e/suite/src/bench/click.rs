//! How long a request to a sleeping tenant's Ingress waits for the application's answer.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{CLASS, INGRESS, NAMESPACE, SERVICE};
use sublet_core::sleep::ASLEEP;

use super::figures::{CLICK, Sample};
use super::stage::{Stage, remove};
use super::wake::sleep_request;
use crate::{Tenant, WEB, eventually, pod, traefik, unique};

pub async fn measure(stage: &Stage) -> Result<Vec<Sample>> {
    let edge = stage.host.space("edge").await?;
    stage.note(NAMESPACE.at("", &edge.name));
    let class = stage.host.class(json!({"network": {"trustedNamespaces": [edge.name]}})).await?;
    stage.note(CLASS.at("", &class));
    let mut spec = stage.spec.clone();
    spec.set("className", class);
    let address = Tenant::request(&stage.host, &unique("bench"), spec).await?;
    stage.note(address.clone());
    let tenant = Tenant::open(&stage.host, &address).await?;
    let (traefik, _) = tokio::try_join!(traefik::run(&edge, &tenant.id, &[], json!({})), tenant.until_ready())?;

    let space = tenant.space("bench").await?;
    let service = json!({"spec": {"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8080}]}});
    space.create(SERVICE, "web", service).await?;
    let backend = json!({"service": {"name": "web", "port": {"number": 80}}});
    let rule = json!({"http": {"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]}});
    space.create(INGRESS, "web", json!({"spec": {"ingressClassName": edge.name, "rules": [rule]}})).await?;
    space.deploy("web", 1, pod(WEB, json!({}))).await?;
    let click = async || {
        let (code, reply) = traefik::ask(&traefik, "GET /", &["Host: preview.test"], "").await?;
        ensure!(code == 200, "the site answers {reply}");
        Ok(Instant::now())
    };

    eventually("the site is served", &click).await?;
    let mut samples = Vec::new();
    for _ in 0..stage.runs {
        tenant.until_condition("Ready", "Ready").await?;
        // The operator rounds the time of the last request up to a second, and the latest request wins.
        tokio::time::sleep(Duration::from_secs(1)).await;
        stage.host.api.merge(&address, &sleep_request()).await?;
        tenant.until_condition(ASLEEP, "Requested").await?;
        let began = Instant::now();
        let (answered, woken) = tokio::try_join!(click(), api_answers(&tenant))?;
        samples.push(CLICK.beside((answered - began).as_secs_f64(), (woken - began).as_secs_f64()));
    }
    remove(&stage.host, &address).await?;
    Ok(samples)
}

/// kubectl starts once the click has woken the tenant, so that it is not the one to do so.
async fn api_answers(tenant: &Tenant) -> Result<Instant> {
    tenant.host.until(&tenant.address, "wakes", |cluster: &Value| !cluster.is_condition_true(ASLEEP)).await?;
    tenant.kubectl(&["get", "namespaces"]).await?;
    Ok(Instant::now())
}
