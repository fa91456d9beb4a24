//! `sublet kubeconfig`.

use anyhow::Result;
use sublet_core::json::Json;
use sublet_core::resource::Key;

use crate::access::Identity;
use crate::host::Host;
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// The tenant, or its claim
    #[arg(add = crate::completions::tenants())]
    name: String,
    #[command(flatten)]
    identity: Identity,
    /// The URL of the tenant's API, for the kubeconfig. Default: the tenant's endpoint
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// The hostname to expect in the tenant's certificate, if that does not cover --server
    #[arg(long, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// The output's format
    #[arg(short, long, value_parser = ["json", "yaml"], default_value = "yaml")]
    output: String,
}

pub async fn print_for_admin(host: &Host, name: &str) -> Result<()> {
    let (name, output) = (name.into(), "yaml".into());
    run(host, Arguments { name, identity: Identity::ADMIN, server: None, tls_server_name: None, output }).await
}

pub async fn run(host: &Host, arguments: Arguments) -> Result<()> {
    let cluster = host.cluster(&arguments.name).await?;
    let (key, identity) = (Key::of(&cluster), &arguments.identity);
    let credentials = identity.credentials(&host.api, &key).await?;
    let inside = format!("https://{}.{}.svc", key.name, key.namespace);
    let endpoint = cluster.at("status.externalEndpoint").as_str().or(cluster.at("status.endpoint").as_str());
    let server = arguments.server.as_deref().or(endpoint).unwrap_or(&inside);
    if server == inside {
        output::note(&format!("{server} is reachable only inside the host. From outside, use `sublet connect`."));
    }
    let config = identity.kubeconfig(&key.name, server, arguments.tls_server_name.as_deref(), &credentials);
    output::show(Some(arguments.output.as_str()), &config, Vec::new)
}
