//! Three replicas on a host of three nodes, of which one is drained.

use std::collections::BTreeSet;

use sublet_e2e::nodes::Restore;
use sublet_e2e::prelude::*;

async fn nodes_of(tenant: &Tenant) -> Result<BTreeSet<String>> {
    let labels = format!("{}={},{}=control-plane", names::TENANT, tenant.id, names::COMPONENT);
    let pods = tenant.host.api.list(POD, &tenant.address.key.namespace, Filter::labels(&labels)).await?;
    Ok(pods.iter().map(|pod| pod.text("spec.nodeName").to_owned()).collect())
}

#[tokio::test]
#[ignore = "long"]
async fn members_that_a_drain_pushed_together_are_reported_and_spread_out_again() -> Result<()> {
    let tenant = Tenant::own("spread", json!({"controlPlane": {"replicas": 3}})).await?;
    tenant.until_holding(&["Ready", "HighlyAvailable"]).await?;
    let (host, first) = (&tenant.host, tenant.host.get(&tenant.control_plane_address()).await?);
    let (_restore, node) = (Restore::new(host), first.text("spec.nodeName"));

    host.cordon(node, true).await?;
    eventually("the member is evicted", async || Ok(host.evict(&first, json!({})).await?)).await?;
    tenant.until_condition("HighlyAvailable", "Colocated").await?;
    let crowded = host.get(&POD.of(&first)).await?.text("spec.nodeName").to_owned();
    let Key { namespace, name } = &tenant.address.key;
    for command in [vec!["status", name, "--namespace", namespace], vec!["drain-check", &crowded]] {
        let output = host.command("sublet").args(&command).output().await?;
        let printed = String::from_utf8(output.stdout)?;
        ensure!(!output.status.success() && printed.contains("would stop the API"), "{command:?}: {printed}");
    }

    host.cordon(node, false).await?;
    tenant.until_holding(&["Ready", "HighlyAvailable"]).await?;
    assert_eq!(nodes_of(&tenant).await?.len(), 3);
    Ok(())
}
