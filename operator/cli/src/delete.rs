//! `sublet delete` and `sublet release`.

use anyhow::{Result, ensure};
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::{Resource, VIRTUAL_CLUSTER, VIRTUAL_CLUSTER_CLAIM};

use crate::host::{CLAIM_PREFIX, Host};
use crate::output;
use crate::wait::{Step, Timeout};

#[derive(clap::Args)]
pub struct Arguments {
    /// The tenants, or their claims
    #[arg(required = true, add = crate::completions::tenants())]
    names: Vec<String>,
    /// Skips one that does not exist
    #[arg(long)]
    ignore_not_found: bool,
    #[command(flatten)]
    timeout: Timeout,
}

pub async fn run(host: &Host, arguments: Arguments) -> Result<()> {
    // All are looked up first, so that a misspelt name deletes nothing.
    let mut objects = Vec::new();
    for name in &arguments.names {
        let found = host.cluster_or_claim(name).await?;
        ensure!(found.is_some() || arguments.ignore_not_found, "{}, so nothing was deleted", host.lacks(name));
        objects.extend(found);
    }
    remove(host, &objects, &arguments.timeout).await
}

/// Deletes only claims. A name that no claim has may be that of a claim's tenant.
pub async fn release(host: &Host, mut arguments: Arguments) -> Result<()> {
    for name in arguments.names.iter_mut().filter(|name| !name.starts_with(CLAIM_PREFIX)) {
        let own = format!("{CLAIM_PREFIX}{name}");
        let is_claim = host.cluster_or_claim(&own).await?.is_some();
        let tenant = if is_claim { None } else { host.find(name).await.ok().flatten() };
        let holder =
            tenant.as_ref().and_then(Json::controller).filter(|owner| owner["kind"] == VIRTUAL_CLUSTER_CLAIM.kind);
        *name = holder.map_or(own, |holder| format!("{CLAIM_PREFIX}{}", holder.text("name")));
    }
    run(host, arguments).await
}

async fn remove(host: &Host, objects: &[(Resource, Value)], timeout: &Timeout) -> Result<()> {
    for (resource, object) in objects {
        host.api.delete(&resource.of(object), object.uid(), None).await?;
        output::print(&format!("{}.sublet.dev/{} deleted", resource.kind.to_lowercase(), object.name()))?;
    }
    for (resource, object) in objects {
        let removing = || Step::Waiting(format!("removing the pods and PVCs of {}", object.name()));
        let gone =
            |now: &Value| -> Result<Step> { Ok(if now.uid() == object.uid() { removing() } else { Step::Done }) };
        timeout.until(&host.api, &resource.of(object), gone).await?;
        let tenant = object.text("status.virtualClusterName");
        if *resource == VIRTUAL_CLUSTER_CLAIM && !tenant.is_empty() {
            let gone = |now: &Value| -> Result<Step> {
                Ok(if now.is_null() { Step::Done } else { Step::Waiting(format!("removing its tenant {tenant}")) })
            };
            timeout.until(&host.api, &VIRTUAL_CLUSTER.at(&host.namespace, tenant), gone).await?;
        }
    }
    Ok(())
}
