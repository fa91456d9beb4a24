//! `sublet drain-check`. It reads only the host, so it needs no right in any tenant.

use std::process::ExitCode;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{Key, NAMESPACE, NODE, PDB, POD, VIRTUAL_CLUSTER};
use sublet_core::sync::copy::original_key;
use sublet_core::{drain, names, risk};
use sublet_reconciler::drains::copies_on;
use sublet_runtime::api::Filter;

use crate::host::Host;
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// The host node
    node: String,
    /// The output's format
    #[arg(short, long, value_parser = ["json", "yaml"])]
    output: Option<String>,
}

pub async fn run(host: &Host, arguments: Arguments) -> Result<ExitCode> {
    let (api, node) = (&host.api, &arguments.node);
    let found = api.get(&NODE.at("", node)).await?.with_context(|| format!("the host has no node {node}"))?;
    let ours = Filter::labels(names::TENANT);
    let (copies, mirrors, namespaces) =
        tokio::try_join!(copies_on(api, node, ""), api.list(PDB, "", ours), api.list(NAMESPACE, "", ours))?;
    let mut holds = Vec::new();
    for namespace in &namespaces {
        let within = |objects: &[Value]| {
            objects.iter().filter(|object| object.namespace() == namespace.name()).cloned().collect::<Vec<_>>()
        };
        let mirrors = within(&mirrors);
        for copy in within(&copies) {
            let pod = original_key(&copy).unwrap_or_default().to_string();
            let cluster = namespace.annotation(names::CLUSTER);
            let hold = drain::hold_on(&found, &copy, &mirrors, Timestamp::now());
            holds.extend(
                hold.map(
                    |hold| json!({"cluster": cluster, "pod": pod, "reason": hold.reason, "message": hold.message}),
                ),
            );
        }
    }
    holds.extend(risks(host, node).await?);
    output::show(arguments.output.as_deref(), &json!(holds), || {
        let line =
            |hold: &Value| format!("{}: pod {}: {}", hold.text("cluster"), hold.text("pod"), hold.text("message"));
        if holds.is_empty() {
            vec![format!("No tenant would hold up a drain of {node}.")]
        } else {
            holds.iter().map(line).collect()
        }
    })?;
    Ok(output::exit_code(holds.is_empty()))
}

/// A drain would stop these control planes while their data is at risk, or their redundancy gone.
async fn risks(host: &Host, node: &str) -> Result<Vec<Value>> {
    let (labels, fields) = (format!("{}=control-plane", names::COMPONENT), format!("spec.nodeName={node}"));
    let mut found = Vec::new();
    for pod in host.api.list(POD, "", Filter { labels: &labels, fields: &fields }).await? {
        let Some(name) = pod.controller().map(|set| set.text("name")) else { continue };
        let address = VIRTUAL_CLUSTER.at(pod.namespace(), name);
        let cluster = match host.api.get(&address).await {
            Err(error) if error.code() == Some(403) => {
                eprintln!("The control plane of {} is not checked: {error}", address.key);
                continue;
            }
            cluster => cluster?.unwrap_or_default(),
        };
        found.extend(risk::risks(&cluster).map(|risk| {
            let (cluster, pod) = (address.key.to_string(), Key::of(&pod).to_string());
            json!({"cluster": cluster, "pod": pod, "reason": risk["reason"], "message": risk["message"]})
        }));
    }
    Ok(found)
}
