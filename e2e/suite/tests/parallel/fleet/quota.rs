//! A team lead reads what the class offers, meets the quota as on a plain cluster, and raises it.

use sublet_e2e::prelude::*;

use super::refused_edit;
use crate::support::{oversized, try_sublet};

pub async fn check(home: &Space, tenant: &Tenant) -> Result<()> {
    let (_, status, errors) = try_sublet(&home.cluster, &home.name, "status dev --as view").await?;
    let offers = ["large (pods=4)", "pods=6", "audit=Required"];
    ensure!(offers.iter().all(|words| status.contains(words)), "it prints {status}{errors}");

    // The tenant's DNS has one of the four pods.
    let space = tenant.space("shop").await?;
    space.until(QUOTA, "sublet-tenant", |quota| quota.at("status.hard")["pods"] == "3").await?;
    let mut template = oversized(json!({}));
    template.set_label("app", "web");
    let spec = json!({"replicas": 5, "selector": {"matchLabels": {"app": "web"}}, "template": template});
    space.create(REPLICA_SET, "web", json!({"spec": spec})).await?;
    let failure = tenant.until_reason(&space.at(REPLICA_SET, "web"), "ReplicaFailure", "FailedCreate").await?;
    ensure!(failure.text("message").contains("exceeded quota"), "{failure}");
    eventually("kubectl describes the quota as spent, here and elsewhere", async || {
        let described = tenant.kubectl(&["describe", "quota", "--all-namespaces"]).await?;
        let rows: Vec<_> =
            described.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        ensure!(
            ["pods 3 3", "pods 1 1", "pods 0 0"].iter().all(|row| rows.iter().any(|found| found == row)),
            "{described}"
        );
        Ok(())
    })
    .await?;

    for (spec, words) in [(json!({"quota": {"pods": 7}}), "the most is 6"), (json!({"size": "huge"}), "has only large")]
    {
        let refusal = refused_edit(home, &spec).await?;
        ensure!(refusal.contains(words), "{refusal}");
    }
    home.kubectl(&[
        "--as=admin",
        "patch",
        "virtualcluster",
        "dev",
        "--type=merge",
        r#"--patch={"spec":{"quota":{"pods":6}}}"#,
    ])
    .await?;
    space.until(QUOTA, "sublet-tenant", |quota| quota.at("status.hard")["pods"] == "5").await?;
    // An edit ends the ReplicaSet's back-off.
    space.merge(REPLICA_SET, "web", json!({"spec": {"minReadySeconds": 1}})).await?;
    let is_counted = |cluster: &Value| cluster.at("status.usage.quota")["pods"] == "6";
    tenant.host.until(&tenant.address, "has all its pods on the host", is_counted).await.map(drop)
}
