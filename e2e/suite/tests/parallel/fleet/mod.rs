//! One admin and many teams: logins, what a class imposes, and its upgrades.

mod login;
mod protection;
mod quota;
mod upgrade;

use sublet_e2e::prelude::*;

use crate::classes::{create_as, team};

/// The steps share their tenant, because a new one is the costliest thing in the suite.
#[tokio::test]
#[ignore = "long"]
async fn a_team_logs_in_as_itself_under_the_audit_and_the_quota_of_its_class_which_then_upgrades_it() -> Result<()> {
    let host = Cluster::host().await?;
    let home = team(&host).await?;
    let class = json!({
        "defaults": {"audit": {}, "required": ["audit"]},
        "defaultVersion": "1.33",
        "workloads": {"quota": {"pods": 2}, "sizes": [{"name": "large", "quota": {"pods": 4}}], "maxQuota": {"pods": 6}},
    });
    let class = host.class(class).await?;
    let roles = json!([
        {"clusterRole": "view", "groups": ["developers"]},
        {"clusterRole": "edit", "namespaces": ["default"], "users": ["ada"], "serviceAccounts": [{"namespace": home.name, "name": "ci"}]},
    ]);
    let control_plane = json!({"optimizeFor": "Speed"});
    let spec =
        json!({"className": class, "size": "large", "access": {"hostRoles": roles}, "controlPlane": control_plane});
    let tenant = Tenant::open(&host, &create_as(&home, "admin", "dev", &spec).await?).await?;
    tenant.until_ready().await?;

    Box::pin(login::check(&home, &tenant)).await.context("logging in")?;
    Box::pin(quota::check(&home, &tenant)).await.context("the quota")?;
    Box::pin(upgrade::check(&tenant, &class)).await.context("the upgrade")
}

/// What the host answers to the namespace's admin, who must be refused.
async fn refused_edit(home: &Space, spec: &Value) -> Result<String> {
    let patch = json!({"spec": spec}).to_string();
    let result =
        home.kubectl(&["--as=admin", "patch", "virtualcluster", "dev", "--type=merge", "--patch", &patch]).await;
    Ok(result.err().with_context(|| format!("{spec} was accepted"))?.to_string())
}
