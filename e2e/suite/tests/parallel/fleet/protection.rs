//! A class's deletion protection. No control plane runs here.

use sublet_e2e::prelude::*;

use crate::classes::{create_as, idle_spec, team};

async fn until_deletion(home: &Space, line: &str, refusal: Option<&str>) -> Result<()> {
    let arguments: Vec<_> = line.split(' ').chain(["--dry-run=server"]).collect();
    eventually(&format!("{line} gets {refusal:?}"), async || {
        let result = home.kubectl(&arguments).await.map_err(|error| error.to_string());
        let is_expected =
            refusal.map_or(result.is_ok(), |words| result.as_ref().is_err_and(|error| error.contains(words)));
        ensure!(is_expected, "it gets {result:?}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_team_can_lift_a_default_protection_and_only_the_hosts_admin_a_required_one() -> Result<()> {
    let host = Cluster::host().await?;
    let home = team(&host).await?;
    let spec = idle_spec(&host, json!({"defaults": {"deletionProtection": true}})).await?;
    let address = create_as(&home, "admin", "dev", &spec).await?;
    let (by_team, by_admin) = ("--as=admin delete virtualcluster dev", "delete virtualcluster dev");
    let namespace = format!("delete namespace {}", home.name);
    let protected = async {
        for line in [by_team, by_admin, &namespace] {
            until_deletion(&home, line, Some("is protected")).await?;
        }
        anyhow::Ok(())
    };
    let outcome = protected.await;
    host.api.merge(&address, &json!({"spec": {"deletionProtection": false}})).await?;
    outcome?;
    until_deletion(&home, by_team, None).await?;

    let required = json!({"spec": {"defaults": {"required": ["deletionProtection"]}}});
    host.api.merge(&CLASS.at("", spec.text("className")), &required).await?;
    until_deletion(&home, by_team, Some("requires deletion protection")).await?;
    until_deletion(&home, by_admin, None).await?;
    home.create(
        ROLE,
        "owner",
        json!({"rules": [{"apiGroups": [""], "resources": ["namespaces"], "verbs": ["get", "delete"]}]}),
    )
    .await?;
    home.kubectl(&["create", "rolebinding", "owner", "--role=owner", "--user=admin"]).await?;
    until_deletion(&home, &format!("--as=admin {namespace}"), Some("requires deletion protection")).await?;

    // The namespace's controller may not update classes.
    until_deletion(&home, &namespace, None).await?;
    host.kubectl(&["delete", "namespace", &home.name, "--wait=false"]).await?;
    host.until_gone(&address).await
}
