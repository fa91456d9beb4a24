//! Pods that run as a host ServiceAccount, into which a stand-in for a cloud's webhook injects credentials.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sublet_e2e::prelude::*;

use super::confined;
use crate::support::{Hook, oversized};

/// The annotation that the webhook fixture acts on.
pub const ROLE_NAME: &str = "cloud.sublet.test/role";
const UNGRANTED: &str = "cloud.sublet.test/audience";

/// Puts the webhook before the workload namespace alone.
pub async fn install(tenant: &Tenant, fixtures: &Space, hook: &Hook) -> Result<()> {
    let reader = format!("--serviceaccount={}:default", fixtures.name);
    tenant
        .host
        .kubectl(&["create", "rolebinding", "cloud", "--clusterrole=view", &reader, "--namespace", &tenant.id])
        .await?;
    let mut configuration = hook.admission("/inject", POD, fixtures).await?;
    configuration.visit("webhooks[].namespaceSelector.matchLabels", &mut |labels| {
        *labels = json!({"kubernetes.io/metadata.name": tenant.id});
    });
    tenant.host.create(&MUTATING_WEBHOOKS.at("", &fixtures.name), configuration).await.map(drop)
}

/// Returns where the copy of an account that is in use is.
pub async fn pods_run_as_their_accounts_copy(tenant: &Tenant, space: &Space) -> Result<Address> {
    let host = &tenant.host;
    let copy_of = |name: &str| SERVICE_ACCOUNT.at(&tenant.id, &format!("{}.{name}", space.name));
    let annotated = |annotations: Value| json!({"metadata": {"annotations": annotations}});
    space.create(SERVICE_ACCOUNT, "uploader", annotated(json!({ROLE_NAME: "reader", UNGRANTED: "host"}))).await?;
    space.create(SERVICE_ACCOUNT, "asking", annotated(json!({"sublet.dev/cloud-identity": "true"}))).await?;
    let address = copy_of("uploader");
    host.until(&address, "has the role", |copy| copy.annotation(ROLE_NAME) == Some("reader")).await?;
    space.merge(SERVICE_ACCOUNT, "uploader", annotated(json!({ROLE_NAME: "writer"}))).await?;
    let copy = host.until(&address, "has the new role", |copy| copy.annotation(ROLE_NAME) == Some("writer")).await?;
    ensure!(copy.annotation(UNGRANTED).is_none(), "{copy}");

    let trial = POD.at(&tenant.id, "trial").object(confined(&json!({"spec": {"serviceAccountName": copy.name()}})));
    eventually("the webhook injects", async || {
        let create = ["create", "--dry-run=server", "--output=json", "--filename=-"];
        ensure!(host.kubectl_with_input(&create, &trial.to_string()).await?.contains("CLOUD_ROLE"));
        Ok(())
    })
    .await?;
    space.run("uploader", confined(&json!({"spec": {"serviceAccountName": "uploader"}}))).await?;
    ensure!(space.exec("uploader", "echo $CLOUD_ROLE").await? == "writer");
    for (directory, expected) in [
        ("cloud", format!("{}:{}.uploader", tenant.id, space.name)),
        ("kubernetes.io/serviceaccount", format!("{}:uploader", space.name)),
    ] {
        let token = space.exec("uploader", &format!("cat /var/run/secrets/{directory}/token")).await?;
        let payload = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1).context("the token is not a JWT")?)?;
        let claims: Value = serde_json::from_slice(&payload)?;
        ensure!(claims.text("sub") == format!("system:serviceaccount:{expected}"), "{claims}");
    }

    let plain = space
        .create(POD, "plain", confined(&json!({"container": {"resources": {"requests": {"cpu": "1000"}}}})))
        .await?;
    ensure!(tenant.copy(POD, &plain).await?.text("spec.serviceAccountName") == names::WORKLOAD_ACCOUNT);
    ensure!(host.api.get(&copy_of("default")).await?.is_none());
    host.until(&copy_of("asking"), "exists", |_| true).await?;
    space.delete(SERVICE_ACCOUNT, "asking").await?;
    host.until_gone(&copy_of("asking")).await?;
    Ok(address)
}

pub async fn withdrawing_the_grant_removes_the_copy(tenant: &Tenant, class: &str, account: &Address) -> Result<()> {
    tenant.host.get(account).await?;
    tenant.host.api.merge(&CLASS.at("", class), &json!({"spec": {"cloudIdentity": null}})).await?;
    tenant.host.until_gone(account).await
}

#[tokio::test]
async fn without_the_grant_no_account_has_a_cloud_identity() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("no-cloud").await?;
    let annotations = json!({ROLE_NAME: "writer", "sublet.dev/cloud-identity": "true"});
    space.create(SERVICE_ACCOUNT, "uploader", json!({"metadata": {"annotations": annotations}})).await?;
    let uploader =
        space.create(POD, "uploader", oversized(json!({"spec": {"serviceAccountName": "uploader"}}))).await?;
    assert_eq!(tenant.copy(POD, &uploader).await?.text("spec.serviceAccountName"), names::WORKLOAD_ACCOUNT);

    let syncer = format!("--as=system:serviceaccount:{OPERATOR_NAMESPACE}:{}", tenant.id);
    let can =
        tenant.host.kubectl(&["auth", "can-i", "create", "serviceaccounts", "--namespace", &tenant.id, &syncer]).await;
    assert!(can.unwrap_err().to_string().contains(": no"), "the question was not answered");
    Ok(())
}
