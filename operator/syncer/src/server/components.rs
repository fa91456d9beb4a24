//! `metrics.sublet.dev`: the metrics of the control plane's programs, for whom the tenant's API server has authorized.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sublet_core::kinds::component_metrics::{Component, PLURAL, discovery};
use sublet_core::settings::API_PORT;
use sublet_runtime::api::{self, Api};
use sublet_runtime::lines;
use sublet_runtime::server::{self, Response};
use tokio::net::lookup_host;
use tokio::time::timeout;

use crate::link::Link;

const DEADLINE: Duration = Duration::from_secs(10);
const REPLY_LIMIT: usize = 32 << 20;

pub async fn answer(link: &Link, path: &[&str]) -> Response {
    let all = &link.settings.components;
    let component = match path {
        [] | [""] => return server::json(200, &discovery()),
        [PLURAL, name, "metrics"] => all.iter().find(|component| component.name == *name),
        _ => None,
    };
    let Some(component) = component else {
        let names: Vec<_> = all.iter().map(|component| component.name.as_str()).collect();
        return server::failure(404, &format!("this API serves {PLURAL}/NAME/metrics for [{}]", names.join(", ")));
    };
    let read = timeout(DEADLINE, Box::pin(read(link, component))).await;
    read.unwrap_or_else(|elapsed| Err(elapsed.into()))
        .unwrap_or_else(|error| server::failure(502, &format!("cannot read {}: {error}", component.name)))
}

async fn read(link: &Link, component: &Component) -> Result<Response> {
    let address = lookup_host((component.hostname.as_str(), component.port)).await?.next().context("it has no IP")?;
    let credentials = link.credentials.get().context("the syncer has no certificate")?;
    let with_tls = |port| Api::connect(&api::url(&address.ip().to_string(), port), "kubernetes", credentials);
    let program = if component.has_tls {
        with_tls(component.port)?
    } else {
        // The admin of the control plane's namespace can point that hostname at any IP, so TLS vouches for the IP.
        with_tls(API_PORT)?.with_limits(DEADLINE, 1 << 16).get_path("/version").await?;
        let mut config = kube::Config::new(format!("http://{address}").parse()?);
        config.root_cert = Some(Vec::new());
        Api::new(config)?
    };
    let reply = program.send(http::Request::get("/metrics").body(Vec::new())).await?;
    ensure!(reply.status().is_success(), "it answers {}", reply.status());
    Ok(lines::relay(reply, REPLY_LIMIT))
}
