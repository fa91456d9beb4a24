//! The syncer: keeps one tenant and its copies on the host in sync, and acts as the kubelet for its API server.

mod engine;
mod link;
mod meter;
mod plugins;
mod server;
mod session;

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use sublet_core::settings::{SCRAPE_PORT, SYNCER_PORT, Settings};
use sublet_core::{names, statistics};
use sublet_runtime::api::{Api, Credentials};
use sublet_runtime::leader::Election;
use sublet_runtime::process::Process;

use crate::link::Link;

/// Runs until the process is told to stop. `keys` is where the syncer's Secret is mounted.
pub async fn run(process: &Process, settings: Settings, keys: &Path, pod: &str, paused: bool) -> anyhow::Result<()> {
    let read = |name: &str| std::fs::read_to_string(keys.join(name)).with_context(|| format!("cannot read {name}"));
    let credentials =
        Credentials { authority: read("ca.crt")?, certificate: read("client.crt")?, key: read("client.key")? };
    let tenant = Api::connect(&sublet_runtime::api::url(&settings.api_address, 443), "kubernetes", &credentials)?;
    let link = Arc::new(Link::new(settings, tenant, Api::infer().await?, paused));
    link.plugins.clone().start(read, process.close.clone()).await?;
    link.credentials.get_or_init(|| credentials.clone());
    if let Some(operator) = &link.settings.operator {
        let credentials = Credentials { authority: operator.authority.clone(), ..credentials };
        let api = Api::connect(&sublet_runtime::api::url(&operator.hostname, 443), &operator.hostname, &credentials)?;
        link.operator.get_or_init(|| (api, statistics::bearer_token(&credentials.key)));
    }
    if link.settings.nodes.kubelet_addresses {
        let tls = sublet_runtime::server::tls(&read("tls.crt")?, &read("tls.key")?, None)?;
        let listener = sublet_runtime::server::listen(SCRAPE_PORT).await?;
        tokio::spawn(server::scrapes::serve(link.clone(), listener, tls, process.close.clone()));
    }

    let tls = sublet_runtime::server::tls(&read("tls.crt")?, &read("tls.key")?, Some(&read("callers.crt")?))?;
    let listener = sublet_runtime::server::listen(SYNCER_PORT).await?;
    let served = link.clone();
    let handler = move |request| server::route(served.clone(), request);
    let serve = sublet_runtime::server::serve(listener, Some(tls), process.close.clone(), handler);
    process.set_ready();

    let election = Election::new(link.host.clone(), link.settings.id.as_str(), names::REPORT, pod);
    let sync = Box::pin(election.lead(&process.stop, || session::run(&link, pod, paused)));
    process
        .run(async {
            tokio::join!(serve, sync);
        })
        .await;
    Ok(())
}
