//! The health script for Argo CD, in Lua 5.1, which is the version that Argo CD embeds.

use sublet_e2e::prelude::*;

const PATCH: &str = include_str!("../../../../../config/argocd/health.yaml");
/// Argo CD gives a script the global `obj` and no string library, and reads the table that it returns.
const RUNNER: &str = "
local write = io.write
getmetatable('').__index = nil
string, math, io, debug, coroutine = nil, nil, nil, nil, nil
local hs = assert(loadstring(script))()
assert(type(hs.message) == 'string', 'it has no message')
write(hs.status)
";

fn quoted(text: &str) -> String {
    format!("[====[{text}]====]")
}

fn literal(value: &Value) -> String {
    let table = |entries: Vec<String>| format!("{{{}}}", entries.join(", "));
    match value {
        Value::Null => "nil".to_owned(),
        Value::String(text) => quoted(text),
        Value::Array(items) => table(items.iter().map(literal).collect()),
        Value::Object(fields) => {
            table(fields.iter().map(|(key, field)| format!("[ {} ] = {}", quoted(key), literal(field))).collect())
        }
        Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}

/// The health that Argo CD would show for a VirtualCluster.
pub async fn health(host: &Cluster, cluster: &Value) -> Result<String> {
    let patch: Value = serde_saphyr::from_str(PATCH)?;
    let script = patch["data"]["resource.customizations.health.sublet.dev_VirtualCluster"].text("");
    let program = format!("obj = {}\nlocal script = {}{RUNNER}", literal(cluster), quoted(script));
    let output = host.command("lua5.1").args(["-e", program.as_str()]).output().await.context("cannot start lua5.1")?;
    ensure!(output.status.success(), "the health script fails: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

pub async fn until_health(host: &Cluster, address: &Address, wanted: &str) -> Result<()> {
    eventually(&format!("Argo CD would show {address} as {wanted}"), async || {
        let cluster = host.get(address).await?;
        let found = health(host, &cluster).await?;
        ensure!(found == wanted, "it is {found} with {}", cluster["status"]);
        Ok(())
    })
    .await
}
