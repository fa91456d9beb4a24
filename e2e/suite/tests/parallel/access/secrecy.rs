//! A Secret's content is in no log, Event or status, and is not in the store as it was written.

use base64::prelude::{BASE64_STANDARD, Engine};
use sublet_e2e::prelude::*;

use super::confined;
use crate::support::{ensure_turned_away, owned_by};

const CONTENT: &str = "open-sesame-4711";
const TOKEN_REVIEW: Resource = Resource::new("authentication.k8s.io/v1", "TokenReview", "tokenreviews");

#[tokio::test]
async fn the_store_turns_away_callers_without_its_certificate() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let control_plane = tenant.host.get(&tenant.control_plane_address()).await?;
    for port in [2379, 2380] {
        Box::pin(ensure_turned_away(&tenant, &control_plane, port, "/version")).await?;
    }
    Ok(())
}

#[tokio::test]
async fn secrets_are_encrypted_in_the_store_by_default() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("stored").await?;
    space.create(SECRET, "stored", json!({"stringData": {"text": CONTENT}})).await?;
    space.create(CONFIG_MAP, "stored", json!({"data": {"text": "in-the-clear"}})).await?;
    let pod = tenant.control_plane_address().key;
    let stored = async |resource: Resource| {
        let key = format!("/registry/{}/{}/stored", resource.plural, space.name);
        let exec = ["exec", "--namespace", pod.namespace.as_str(), pod.name.as_str(), "--container=etcd", "--"];
        let read = [
            "/usr/local/bin/etcdctl",
            "--endpoints=https://127.0.0.1:2379",
            "--cacert=/etc/sublet/pki/etcd-ca.crt",
            "--cert=/etc/sublet/pki/etcd-client.crt",
            "--key=/etc/sublet/pki/etcd-client.key",
            "get",
            "--print-value-only",
            key.as_str(),
        ];
        tenant.host.kubectl(&[&exec[..], &read[..]].concat()).await
    };
    ensure!(stored(CONFIG_MAP).await?.contains("in-the-clear"), "the store cannot be read this way");
    let secret = stored(SECRET).await?;
    ensure!(secret.starts_with("k8s:enc:secretbox:") && !secret.contains(CONTENT), "{secret:?}");
    Ok(())
}

/// Has the host refuse one tenant's Secrets that have the key `quoted`, in words that quote it.
async fn refuse_and_quote(tenant: &Tenant, home: &Space) -> Result<()> {
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"], "operations": ["CREATE"]});
    let namespaces = json!({"matchLabels": {"kubernetes.io/metadata.name": tenant.id}});
    let validation = json!({
        "expression": "!has(object.data) || !('quoted' in object.data)",
        "messageExpression": "'it holds ' + string(object.data.quoted)",
        "reason": "Forbidden",
    });
    let constraints = json!({"namespaceSelector": namespaces, "resourceRules": [rule]});
    let policy = json!({"matchConstraints": constraints, "validations": [validation]});
    let binding = json!({"policyName": home.name, "validationActions": ["Deny"]});
    let metadata = owned_by(home).await?;
    for (resource, spec) in [(ADMISSION_POLICY, policy), (ADMISSION_POLICY_BINDING, binding)] {
        tenant.host.create(&resource.at("", &home.name), json!({"metadata": metadata, "spec": spec})).await?;
    }
    eventually("the host quotes what it refuses", async || {
        let create =
            ["create", "secret", "generic", "trial", "--from-literal=quoted=abc", "--dry-run=server", "-n", &tenant.id];
        let error = tenant.host.kubectl(&create).await.err().context("it allows")?;
        ensure!(error.to_string().contains("it holds YWJj"), "{error}");
        Ok(())
    })
    .await
}

/// All that Sublet and the tenant's control plane have said, by source.
async fn everything_said(tenant: &Tenant) -> Result<Vec<(String, String)>> {
    let (host, home) = (&tenant.host, tenant.address.key.namespace.as_str());
    let ours = format!("{}={}", names::TENANT, tenant.id);
    let mut said = vec![
        ("the VirtualCluster".to_owned(), host.get(&tenant.address).await?.to_string()),
        ("the syncer's report".to_owned(), host.get(&CONFIG_MAP.at(&tenant.id, names::REPORT)).await?.to_string()),
        ("the tenant's objects".to_owned(), tenant.kubectl(&["get", "events,pods", "-A", "--output=json"]).await?),
    ];
    for namespace in [home, tenant.id.as_str(), OPERATOR_NAMESPACE] {
        let objects = host.kubectl(&["get", "events,pods", "--namespace", namespace, "--output=json"]).await?;
        said.push((format!("the objects in {namespace}"), objects));
    }
    let operators = "app.kubernetes.io/component=operator";
    for (namespace, labels) in
        [(home, ours.as_str()), (OPERATOR_NAMESPACE, ours.as_str()), (OPERATOR_NAMESPACE, operators)]
    {
        let log = host.kubectl(&["logs", "--all-containers", "--tail=-1", "-n", namespace, "-l", labels]).await?;
        ensure!(!log.is_empty(), "{labels} has no log in {namespace}");
        said.push((format!("the log of {labels} in {namespace}"), log));
    }
    Ok(said)
}

/// The requests in `space` are audited with their bodies, and `user_token` has been used.
pub async fn nothing_repeats_a_secret(tenant: &Tenant, home: &Space, space: &Space, user_token: &str) -> Result<()> {
    refuse_and_quote(tenant, home).await?;
    let reading = |secret: &str| confined(&json!({"container": {"envFrom": [{"secretRef": {"name": secret}}]}}));
    space.create(SECRET, "login", json!({"stringData": {"PASSWORD": CONTENT}})).await?;
    let malformed = space.merge(SECRET, "login", json!({"data": {"other": "not base64"}})).await;
    ensure!(malformed.is_err(), "a malformed patch is taken");
    space.create(SECRET, "refused", json!({"stringData": {"quoted": CONTENT}})).await?;
    space.create(POD, "refused", reading("refused")).await?;
    space.run("reader", reading("login")).await?;
    ensure!(space.exec("reader", "echo $PASSWORD").await? == CONTENT);
    let refusal = space.until_event("refused", "HostRefused").await?;
    ensure!(refusal.text("message").contains(&home.name), "the policy is not named: {refusal}");

    let pod_token = space.exec("reader", "cat /var/run/secrets/kubernetes.io/serviceaccount/token").await?;
    tenant.create(&TOKEN_REVIEW.at("", ""), json!({"spec": {"token": pod_token}})).await?;
    let mut secrets = vec![CONTENT.to_owned(), pod_token, user_token.to_owned()];
    let keys = home.get(SECRET, &format!("{}-pki", tenant.address.key.name)).await?;
    for name in ["ca.key", "sa.key", "encryption.key"] {
        secrets.push(String::from_utf8(BASE64_STANDARD.decode(keys["data"][name].text(""))?)?);
    }
    let said = everything_said(tenant).await?;
    let audited = format!(r#""resource":"secrets","namespace":"{}","name":"login""#, space.name);
    ensure!(said.iter().any(|(_, text)| text.contains(&audited)), "the use of the Secret is not audited");
    for (source, text) in &said {
        let repeats = |secret: &String| text.contains(secret) || text.contains(&BASE64_STANDARD.encode(secret));
        let repeated = secrets.iter().position(repeats);
        ensure!(repeated.is_none() && !text.contains("PRIVATE KEY"), "{source} has the secret {repeated:?}");
    }
    Ok(())
}
