//! A change to a class reaches its tenants a few at a time. The turns are the whole host's.

use sublet_e2e::prelude::*;

const AT_ONCE: usize = 3;
/// More than any node has, so that a tenant that gets it keeps its turn.
const TOO_MUCH: &str = "999";

async fn give_syncers(host: &Cluster, class: &str, cpu: &str) -> Result<()> {
    let edit = json!({"spec": {"sync": {"resources": {"requests": {"cpu": cpu}}}}});
    host.api.merge(&CLASS.at("", class), &edit).await?;
    Ok(())
}

/// How many of the tenants' syncers ask for this much.
async fn reached(tenants: &[Tenant], cpu: &str) -> Result<usize> {
    let mut count = 0;
    for tenant in tenants {
        let syncer = tenant.host.get(&DEPLOYMENT.at(OPERATOR_NAMESPACE, &tenant.id)).await?;
        count += usize::from(syncer.each("spec.template.spec.containers[].resources.requests.cpu") == [cpu]);
    }
    Ok(count)
}

async fn until_reached(tenants: &[Tenant], cpu: &str, least: usize) -> Result<()> {
    eventually(&format!("{least} syncers ask for {cpu}"), async || {
        let count = reached(tenants, cpu).await?;
        ensure!(count >= least, "{count} do");
        Ok(())
    })
    .await
}

#[tokio::test]
#[ignore = "long"]
async fn a_bad_change_to_a_class_stops_at_three_tenants_and_its_repair_reaches_all() -> Result<()> {
    let host = Cluster::host().await?;
    let class = host.class(json!({})).await?;
    let spec = json!({"className": class, "controlPlane": {"storage": {"ephemeral": true}}});
    // Starts take turns too, so a fourth at once would spend its patience waiting for the others.
    let mut tenants = Vec::new();
    for _ in 0..=AT_ONCE {
        tenants.push(Tenant::own("turns", spec.clone()).await?);
    }

    give_syncers(&host, &class, TOO_MUCH).await?;
    until_reached(&tenants, TOO_MUCH, AT_ONCE).await?;
    // Longer than the ten seconds between two reconciles of a quiet tenant.
    throughout(Duration::from_secs(15), "the last tenant waits", async || {
        let count = reached(&tenants, TOO_MUCH).await?;
        ensure!(count == AT_ONCE, "the change has reached {count}");
        Ok(())
    })
    .await?;

    give_syncers(&host, &class, "13m").await?;
    until_reached(&tenants, "13m", tenants.len()).await
}
