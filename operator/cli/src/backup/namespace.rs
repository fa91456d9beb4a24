//! `sublet restore --only-namespace`.

use anyhow::{Result, bail};
use http::Method;
use serde_json::{Value, json};
use sublet_core::json::{Json, without_nulls};

use super::{Restore, request, serving};
use crate::host::Host;
use crate::output;
use crate::wait::{self, Step};

const CONDITION: &str = "NamespaceRestored";
const UNDER_WAY: [&str; 2] = ["Verifying", "Restoring"];

fn reason(cluster: &Value) -> &str {
    cluster.condition(CONDITION).map_or("", |condition| condition.text("reason"))
}

async fn ask(host: &Host, cluster: &Value, request: Value) -> Result<()> {
    let patch = json!({"metadata": {"uid": cluster.uid()}, "spec": {"backups": {"restoreNamespace": request}}});
    let target = format!("{}?fieldValidation=Strict", host.address(cluster.name()).path());
    host.api.call(Method::PATCH, &target, "application/merge-patch+json", &patch).await?;
    Ok(())
}

fn forgotten(cluster: &Value) -> Result<Step> {
    serving(cluster)?;
    let is_done = cluster.is_observed() && reason(cluster).is_empty();
    Ok(if is_done { Step::Done } else { Step::Waiting("clearing the record of the last restore".into()) })
}

fn restored(cluster: &Value) -> Result<Step> {
    serving(cluster)?;
    Ok(match reason(cluster) {
        reason if !cluster.is_observed() || reason.is_empty() || UNDER_WAY.contains(&reason) => {
            Step::Waiting(wait::cause(cluster, CONDITION))
        }
        "Restored" => Step::Done,
        _ => bail!("{}", wait::cause(cluster, CONDITION)),
    })
}

pub async fn restore(host: &Host, arguments: &Restore, cluster: &Value, name: &str) -> Result<()> {
    if UNDER_WAY.contains(&reason(cluster)) {
        bail!("another namespace is being restored: {}", wait::cause(cluster, CONDITION));
    }
    let (address, timeout) = (host.address(&arguments.tenant), &arguments.timeout);
    let mut request = request(host, arguments).await?;
    (request["name"], request["as"]) = (json!(name), json!(arguments.as_name));
    if cluster.has("spec.backups.restoreNamespace") {
        ask(host, cluster, Value::Null).await?;
    }
    timeout.insisting().until(&host.api, &address, forgotten).await?;
    ask(host, cluster, without_nulls(request)).await?;
    let cluster = timeout.until(&host.api, &address, restored).await?;
    if !timeout.wait {
        return output::print(&format!("virtualcluster.sublet.dev/{} patched", arguments.tenant));
    }
    output::note(&wait::cause(&cluster, CONDITION));
    output::print(&format!("namespace/{} restored", arguments.as_name.as_deref().unwrap_or(name)))
}
