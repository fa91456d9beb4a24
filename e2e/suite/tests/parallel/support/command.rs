//! The `sublet` command.

use sublet_e2e::prelude::*;

/// Runs the `sublet` command, and returns its exit code, standard output and standard error.
pub async fn try_sublet(host: &Cluster, namespace: &str, line: &str) -> Result<(Option<i32>, String, String)> {
    let output = host.command("sublet").args(["-n", namespace]).args(line.split(' ')).output().await?;
    Ok((output.status.code(), String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?))
}

/// The output of a `sublet` command that must succeed.
pub async fn sublet(host: &Cluster, namespace: &str, line: &str) -> Result<String> {
    let (code, output, errors) = try_sublet(host, namespace, line).await?;
    ensure!(code == Some(0), "sublet {line} exits with {code:?}: {output}{errors}");
    Ok(output)
}
