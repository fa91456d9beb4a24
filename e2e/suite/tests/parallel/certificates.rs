//! Keys are replaced on request, and certificates when they have expired.

use base64::prelude::{BASE64_STANDARD, Engine};
use sublet_e2e::prelude::*;

use crate::support::web_service;

const TOKEN_REVIEW: Resource = Resource::new("authentication.k8s.io/v1", "TokenReview", "tokenreviews");
const READ_TOKEN: &str = "cat /var/run/secrets/kubernetes.io/serviceaccount/token";

#[tokio::test]
#[ignore = "long"]
async fn keys_rotate_with_an_overlap_and_expired_certificates_are_renewed() -> Result<()> {
    let class = Cluster::host().await?.class(json!({"certificates": {"overlapSeconds": 1}})).await?;
    let old = Tenant::own("keys", json!({"className": class})).await?;
    let set = async |settings: Value| {
        old.host.api.merge(&CLASS.at("", &class), &json!({"spec": {"certificates": settings}})).await
    };
    let space = old.space("app").await?;
    let client = space.run("client", pod("sleep 3600", json!({"container": {"image": FIXTURE}}))).await?;
    let old_token = exec(&old, &client, READ_TOKEN).await?;

    old.edit(json!({"controlPlane": {"keyGenerations": {"authority": 1, "serviceAccount": 1}}})).await?;
    old.until_condition("AuthorityRotated", "Retiring").await?;
    // The overlap begins only once the pods have been replaced, so this is in time to hold it open.
    set(json!({"overlapSeconds": 3600})).await?;
    old.until_ready().await?;
    let new = Tenant::open(&old.host, &old.address).await?;
    let new_token = eventually("the pod has a new token", async || {
        new.refresh_volumes(&client).await?;
        let token = exec(&new, &client, READ_TOKEN).await?;
        ensure!(token != old_token, "it has the old one");
        Ok(token)
    })
    .await?;
    until_working(&old, &client).await?;
    ensure!(accepts(&new, &old_token).await? && accepts(&new, &new_token).await?);

    set(json!({"overlapSeconds": 1})).await?;
    old.until_condition("AuthorityRotated", "Rotated").await?;
    old.until_condition("ServiceAccountKeyRotated", "Rotated").await?;
    old.until_ready().await?;
    until_working(&new, &client).await?;
    ensure!(!accepts(&new, &old_token).await?, "the old token is still accepted");
    // That there is an answer shows that a client with only the old authority still knows the server.
    let refusal = old.api.get_path("/api").await.err();
    ensure!(refusal.as_ref().and_then(sublet_runtime::api::Error::code) == Some(401), "{refusal:?}");

    Box::pin(rotate_the_encryption_key(&new, &space.name)).await?;

    set(json!({"lifetimeSeconds": 30})).await?;
    until_remaining(&old, "the certificates are short-lived", |seconds| seconds <= 30.0).await?;
    old.edit(json!({"paused": true})).await?;
    old.until_condition("Ready", "Paused").await?;
    until_remaining(&old, "the certificates have expired", |seconds| seconds < 0.0).await?;
    set(json!({"lifetimeSeconds": 3600})).await?;
    old.edit(json!({"paused": false})).await?;
    old.until_ready().await?;
    until_remaining(&old, "the certificates are renewed", |seconds| seconds > 1800.0).await?;
    until_working(&Tenant::open(&old.host, &old.address).await?, &client).await?;

    Box::pin(renew_while_stalled(&old, &class, &client)).await?;
    Box::pin(lose_the_cas_of_three_replicas(&old, &client)).await
}

/// etcd's members get a new CA, and none of the old ones would accept a new one.
async fn lose_the_cas_of_three_replicas(tenant: &Tenant, client: &Value) -> Result<()> {
    tenant.edit(json!({"controlPlane": {"replicas": 3}})).await?;
    let Key { namespace, name } = &tenant.address.key;
    let pods = [0, 1, 2].map(|ordinal| POD.at(namespace, &format!("{name}-{ordinal}")));
    for pod in &pods {
        tenant.host.until(pod, "is Ready", |pod| pod.is_condition_true("Ready")).await?;
    }
    tenant.until_ready().await?;
    let cas = SECRET.at(OPERATOR_NAMESPACE, &format!("{}-authority", tenant.id));
    tenant.host.api.delete(&cas, tenant.host.get(&cas).await?.uid(), None).await?;
    let has_new_cas =
        |pod: &Value| pod.annotation("sublet.dev/cas-rebuilt-at").is_some() && pod.is_condition_true("Ready");
    for pod in &pods {
        tenant.host.until(pod, "is Ready with the new CAs", has_new_cas).await?;
    }
    until_working(&Tenant::open(&tenant.host, &tenant.address).await?, client).await
}

/// The tenant still works once the certificates that it had when it stalled have expired.
async fn renew_while_stalled(tenant: &Tenant, class: &str, client: &Value) -> Result<()> {
    let class = CLASS.at("", class);
    let set = async |spec: Value| tenant.host.api.merge(&class, &json!({"spec": spec})).await;
    set(json!({"certificates": {"lifetimeSeconds": 90}})).await?;
    until_remaining(tenant, "the certificates are short-lived", |seconds| seconds <= 90.0).await?;
    tenant.until_ready().await?;
    let (before, pod) = (Tenant::open(&tenant.host, &tenant.address).await?, tenant.control_plane_address());
    let first = tenant.host.get(&pod).await?;
    set(json!({"namespaceSelector": {"matchLabels": {"admitted": "none"}}})).await?;
    tenant.until_condition("Stalled", "NotAllowed").await?;

    let is_replaced = |pod: &Value| pod.uid() != first.uid() && pod.is_condition_true("Ready");
    tenant.host.until(&pod, "is replaced", is_replaced).await?;
    eventually("the earlier kubeconfig has expired", async || {
        let refusal = before.api.get_path("/api").await.err();
        ensure!(refusal.as_ref().and_then(sublet_runtime::api::Error::code) == Some(401), "{refusal:?}");
        Ok(())
    })
    .await?;
    until_working(&Tenant::open(&tenant.host, &tenant.address).await?, client).await?;

    set(json!({"namespaceSelector": {"matchLabels": null}, "certificates": {"lifetimeSeconds": 3600}})).await?;
    until_remaining(tenant, "the class applies again", |seconds| seconds > 1800.0).await?;
    tenant.until_ready().await.map(drop)
}

/// A Secret that admission protects holds the rotation. Afterwards it is read by an API server without the old key.
async fn rotate_the_encryption_key(tenant: &Tenant, namespace: &str) -> Result<()> {
    let (held, binding) = (SECRET.at(namespace, "held"), ADMISSION_POLICY_BINDING.at("", "held"));
    let before = tenant.create(&held, json!({"immutable": true, "stringData": {"text": "kept"}})).await?;
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"], "operations": ["UPDATE"]});
    let validations = json!([{"expression": "object.metadata.name != 'held'"}]);
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": validations});
    tenant.create(&ADMISSION_POLICY.at("", "held"), json!({"spec": policy})).await?;
    tenant.create(&binding, json!({"spec": {"policyName": "held", "validationActions": ["Deny"]}})).await?;
    let pki = SECRET.at(&tenant.address.key.namespace, &format!("{}-pki", tenant.address.key.name));
    let entry = async |name: &str| -> Result<String> {
        let secret = tenant.host.get(&pki).await?;
        Ok(String::from_utf8(BASE64_STANDARD.decode(secret["data"][name].text(""))?)?)
    };
    let old_key = entry("encryption.key").await?;

    tenant.edit(json!({"controlPlane": {"keyGenerations": {"encryption": 1}}})).await?;
    tenant.until_condition("EncryptionKeyRotated", "Rewriting").await?;
    let names_it = |cluster: &Value| {
        let condition = cluster.condition("EncryptionKeyRotated");
        condition.is_some_and(|condition| condition.text("message").contains(&held.to_string()))
    };
    tenant.host.until(&tenant.address, "names the Secret that holds the rotation", names_it).await?;
    ensure!(tenant.get(&held).await?["data"] == before["data"]);
    tenant.api.delete(&binding, tenant.get(&binding).await?.uid(), None).await?;
    tenant.until_condition("EncryptionKeyRotated", "Rotated").await?;

    let has_one_key =
        |pod: &Value| pod.annotation("sublet.dev/encryption-rotation").is_none() && pod.is_condition_true("Ready");
    tenant.host.until(&tenant.control_plane_address(), "has only the new key", has_one_key).await?;
    ensure!(!entry("encryption.json").await?.contains(&old_key) && entry("encryption.retired").await? == old_key);
    let after = tenant.until(&held, "can be read", |_| true).await?;
    ensure!(after["data"] == before["data"]);
    tenant.until_ready().await.map(drop)
}

async fn exec(tenant: &Tenant, pod: &Value, script: &str) -> Result<String> {
    tenant.kubectl(&["exec", "--namespace", pod.namespace(), pod.name(), "--", "sh", "-c", script]).await
}

async fn accepts(tenant: &Tenant, token: &str) -> Result<bool> {
    let address = TOKEN_REVIEW.at("", "");
    let review = address.object(json!({"spec": {"token": token}}));
    Ok(tenant.api.create(&address, &review).await?.is("status.authenticated"))
}

/// Exec, logs, the syncer's webhook, and a pod's own calls.
async fn until_working(tenant: &Tenant, pod: &Value) -> Result<()> {
    eventually("every path that needs a certificate works", async || {
        let answer = exec(tenant, pod, "/fixture call /api").await?;
        ensure!(answer.starts_with("200 "), "{answer}");
        tenant.kubectl(&["logs", "--namespace", pod.namespace(), pod.name()]).await?;
        tenant.create(&SERVICE.at(pod.namespace(), &unique("web")), web_service("web")).await.map(drop)
    })
    .await
}

/// Waits until the seconds that the operator's metric gives the tenant's certificates pass `test`.
async fn until_remaining(tenant: &Tenant, what: &str, test: impl Fn(f64) -> bool) -> Result<()> {
    let series = format!(r#"kind="leaf",virtual_cluster="{}""#, tenant.address.key);
    let operators = Filter::labels("app.kubernetes.io/component=operator");
    eventually(what, async || {
        let mut expiry = 0.0_f64;
        for pod in tenant.host.api.list(POD, OPERATOR_NAMESPACE, operators).await? {
            let scraped = metrics::scrape(&tenant.host, &pod).await?;
            expiry = expiry.max(metrics::sum(&scraped, "sublet_certificate_expiry_timestamp_seconds", &series));
        }
        let remaining = expiry - jiff::Timestamp::now().as_duration().as_secs_f64();
        ensure!(expiry > 0.0 && test(remaining), "{remaining} s remain");
        Ok(())
    })
    .await
}
