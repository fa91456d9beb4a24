//! `sublet kubeconfig`.

use anyhow::{Context, Result};
use sublet_core::json::Json;
use sublet_core::resource::Key;

use crate::access::{Identity, file};
use crate::host::{Flags, Host};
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
    /// Adds a context to your own kubeconfig, and prints its name. The current context stays
    #[arg(long, conflicts_with = "output")]
    merge: bool,
    /// The output's format
    #[arg(short, long, value_parser = ["json", "yaml"], default_value = "yaml")]
    output: String,
}

pub async fn print_for_admin(host: &Host, name: &str) -> Result<()> {
    let (name, output) = (name.into(), "yaml".into());
    let arguments =
        Arguments { name, identity: Identity::ADMIN, server: None, tls_server_name: None, merge: false, output };
    run(host, &Flags::default(), arguments).await
}

pub async fn run(host: &Host, flags: &Flags, arguments: Arguments) -> Result<()> {
    let cluster = host.cluster(&arguments.name).await?;
    let (key, access) = (Key::of(&cluster), arguments.identity.access(&host.api, &cluster, flags).await?);
    let inside = format!("https://{}.{}.svc", key.name, key.namespace);
    let endpoint = cluster.at("status.externalEndpoint").as_str().or(cluster.at("status.endpoint").as_str());
    let server = arguments.server.as_deref().or(endpoint).unwrap_or(&inside);
    if server == inside {
        output::note(&format!("{server} is reachable only inside the host. From outside, use `sublet connect`."));
    }
    let config = |name: &str| access.kubeconfig(name, server, arguments.tls_server_name.as_deref());
    if !arguments.merge {
        return output::show(Some(arguments.output.as_str()), &config(&key.name), Vec::new);
    }
    let pinned = flags.pinned()?;
    let name = format!("{}.{}@{}", key.name, key.namespace, pinned.context.as_deref().unwrap_or("host"));
    let path = pinned.own_file.context("there is no home directory: set KUBECONFIG")?;
    file::merge(&path, &config(&name)).with_context(|| format!("cannot add a context to {}", path.display()))?;
    output::note(&format!("Added to {}. Use it with `kubectl --context {name}`.", path.display()));
    output::print(&name)
}
