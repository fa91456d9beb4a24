//! The syncer: keeps one tenant and its copies on the host in step, and plays the kubelet to the tenant's API server.

mod engine;
mod meter;
mod plugins;
mod server;
mod session;

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use sublet_core::names;
use sublet_core::settings::{SYNCER_PORT, Settings};
use sublet_core::sync::Side;
use sublet_runtime::api::{Api, Credentials};
use sublet_runtime::leader::Election;
use sublet_runtime::process::Process;

/// Both sides of one tenant.
struct Link {
    settings: Settings,
    tenant: Api,
    host: Api,
    plugins: Arc<plugins::Plugins>,
    /// For the engine.
    requests: meter::Meter,
    /// For what the tenant's API server calls, so that logs and exec work while the engine is busy.
    calls: meter::Meter,
    backlog: Arc<engine::Backlog>,
}

impl Link {
    fn api(&self, side: Side) -> &Api {
        match side {
            Side::Tenant => &self.tenant,
            Side::Host => &self.host,
        }
    }
}

/// Runs until the process is told to stop. `keys` is where the syncer's Secret is mounted.
pub async fn run(process: &Process, settings: Settings, keys: &Path, pod: &str, paused: bool) -> anyhow::Result<()> {
    let read = |name: &str| std::fs::read_to_string(keys.join(name)).with_context(|| format!("cannot read {name}"));
    let credentials =
        Credentials { authority: read("ca.crt")?, certificate: read("client.crt")?, key: read("client.key")? };
    let tenant = Api::connect(&sublet_runtime::api::url(&settings.api_address, 443), "kubernetes", &credentials)?;
    let plugins = plugins::Plugins::new(&settings, paused);
    plugins.clone().start(read, process.close.clone()).await?;
    let [requests, calls] = [settings.bounds.limits.requests_per_second; 2].map(meter::Meter::new);
    let backlog = Arc::new(engine::Backlog::new(settings.bounds.limits.pod_burst));
    let link = Arc::new(Link { settings, tenant, host: Api::infer().await?, plugins, requests, calls, backlog });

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
