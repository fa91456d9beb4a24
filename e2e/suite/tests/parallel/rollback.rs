//! A change to the control plane that does not start.

use sublet_e2e::prelude::*;

#[tokio::test]
async fn a_misspelt_gate_or_a_version_that_does_not_exist_is_rolled_back() -> Result<()> {
    let tenant = Tenant::own("rollback", json!({})).await?;
    let version = tenant.until_ready().await?.text("status.version").to_owned();
    let written = tenant.create(&CONFIG_MAP.at("default", "kept"), json!({})).await?;
    let gates = |gates: Value| json!({"featureGates": gates});
    let missing = format!("{version}33");
    for (change, cause) in [
        (json!({"controlPlane": gates(json!({"NoSuchGate": true}))}), "NoSuchGate"),
        (json!({"controlPlane": gates(Value::Null), "version": missing}), &missing),
    ] {
        tenant.edit(change).await?;
        let is_rolled_back = |cluster: &Value| {
            let says_why =
                |stalled: &Value| stalled["reason"] == "RolledBack" && stalled.text("message").contains(cause);
            cluster.condition("Stalled").is_some_and(says_why) && cluster.text("status.version") == version
        };
        tenant.host.until(&tenant.address, "is rolled back", is_rolled_back).await?;
        tenant.until(&CONFIG_MAP.of(&written), "is served", |kept| kept.uid() == written.uid()).await?;
        tenant.until_syncing().await?;
    }
    tenant.edit(json!({"version": null})).await?;
    tenant.until_ready().await.map(drop)
}
