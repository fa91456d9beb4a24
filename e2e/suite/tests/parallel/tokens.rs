//! Service-account tokens: issued by the tenant, and kept out of the host's pod objects.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use sublet_e2e::prelude::*;

const TOKEN_REVIEW: Resource = Resource::new("authentication.k8s.io/v1", "TokenReview", "tokenreviews");
const RENEW_AT: &str = "sublet.dev/renew-at";

fn claims(token: &str) -> Result<Value> {
    let payload = token.split('.').nth(1).context("the token is not a JWT")?;
    Ok(serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(payload)?)?)
}

async fn accepts(cluster: &Cluster, token: &str, audiences: &[&str]) -> Result<bool> {
    let address = TOKEN_REVIEW.at("", "");
    let review = address.object(json!({"spec": {"token": token, "audiences": audiences}}));
    Ok(cluster.api.create(&address, &review).await?.is("status.authenticated"))
}

/// The host Secret that holds this token.
async fn holder(tenant: &Tenant, token: &str) -> Result<Value> {
    let secrets = tenant.host.api.list(SECRET, &tenant.id, Filter::labels("sublet.dev/role=token")).await?;
    let encoded = BASE64_STANDARD.encode(token);
    let holds = |secret: &Value| secret.entries("data").any(|(_, value)| value.text("") == encoded);
    secrets.into_iter().find(holds).context("no Secret holds the token")
}

#[tokio::test]
async fn a_pod_calls_its_own_api_server_with_its_own_rights_and_its_copy_holds_no_credential() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("rbac").await?;
    space.create(SERVICE_ACCOUNT, "reader", json!({})).await?;
    space.kubectl(&["create", "role", "reader", "--verb=get", "--resource=configmaps"]).await?;
    let account = format!("{}:reader", space.name);
    space.kubectl(&["create", "rolebinding", "reader", "--role=reader", "--serviceaccount", &account]).await?;
    let settings = space.create(CONFIG_MAP, "settings", json!({})).await?;
    space.create(SECRET, "login", json!({"stringData": {"PASSWORD": "open-sesame"}})).await?;
    let reader = json!({
        "spec": {"serviceAccountName": "reader"},
        "container": {"image": FIXTURE, "envFrom": [{"secretRef": {"name": "login"}}]},
    });
    let reader = space.run("reader", pod("sleep 3600", reader)).await?;

    let call = format!("/fixture call {}", space.at(CONFIG_MAP, "settings").path());
    let allowed = space.exec("reader", &call).await?;
    assert!(allowed.starts_with("200 ") && allowed.contains(settings.uid()), "{allowed}");
    let by_name = space.exec("reader", &format!("KUBERNETES_SERVICE_HOST=kubernetes.default.svc {call}")).await?;
    assert_eq!(by_name, allowed);
    let denied = space.exec("reader", &format!("/fixture call {}", space.at(SECRET, "login").path())).await?;
    assert!(denied.starts_with("403 ") && denied.contains(&format!("system:serviceaccount:{account}")), "{denied}");

    // The pod checks the certificate against the name that discovery gives.
    let (name, keys) = ("kubernetes.default.svc.cluster.local", "/openid/v1/jwks");
    let read = async |path: &str| -> Result<Value> {
        let answer = space.exec("reader", &format!("KUBERNETES_SERVICE_HOST={name} /fixture call {path}")).await?;
        Ok(serde_json::from_str(answer.strip_prefix("200 ").with_context(|| format!("{path}: {answer}"))?)?)
    };
    let discovery = read("/.well-known/openid-configuration").await?;
    assert_eq!(discovery.text("issuer"), format!("https://{name}"));
    assert_eq!(discovery.text("jwks_uri"), format!("https://{name}{keys}"));
    assert!(!read(keys).await?.items("keys").is_empty());

    let mounted = "/var/run/secrets/kubernetes.io/serviceaccount";
    assert_eq!(space.exec("reader", &format!("cat {mounted}/namespace")).await?, space.name);
    assert_eq!(space.exec("reader", "echo $PASSWORD").await?, "open-sesame");
    let token = space.exec("reader", &format!("cat {mounted}/token")).await?;
    assert!(accepts(&tenant, &token, &[]).await? && !accepts(&tenant.host, &token, &[]).await?);

    let copy = tenant.copy(POD, &reader).await?;
    let text = copy.to_string();
    for credential in [token.as_str(), &BASE64_STANDARD.encode(&token), "open-sesame", "PRIVATE KEY"] {
        assert!(!text.contains(credential), "{text}");
    }
    assert_eq!(copy.text("spec.serviceAccountName"), names::WORKLOAD_ACCOUNT);
    assert!(copy.each("spec.volumes[].projected.sources[].serviceAccountToken").is_empty(), "{text}");
    Ok(())
}

#[tokio::test]
async fn a_token_has_the_lifetime_and_audience_asked_for_is_renewed_in_place_and_ends_with_its_pod() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("token").await?;
    let source = json!({"serviceAccountToken": {"path": "token", "audience": "vault", "expirationSeconds": 600}});
    let mounted = json!({
        "spec": {"volumes": [{"name": "vault", "projected": {"sources": [source]}}]},
        "container": {"volumeMounts": [{"name": "vault", "mountPath": "/vault"}]},
    });
    let client = space.run("client", pod("sleep 3600", mounted)).await?;
    let workloads = tenant.workloads(&space.name).await?;
    let first = space.exec("client", "cat /vault/token").await?;

    let secret = holder(&tenant, &first).await?;
    assert_eq!(secret["type"], "Opaque");
    let due = secret.annotation(RENEW_AT).context("no renewal is planned")?.parse::<jiff::Timestamp>()?;
    let left = claims(&first)?.int("exp").context("the token never expires")? - due.as_second();
    assert!((60..=300).contains(&left), "the renewal is planned for {left} s before the token expires");

    let overdue = json!({"metadata": {"annotations": {RENEW_AT: "2000-01-01T00:00:00Z"}}});
    tenant.host.api.merge(&SECRET.of(&secret), &overdue).await?;
    let second = eventually("the pod reads a new token", async || {
        tenant.refresh_volumes(&client).await?;
        let token = space.exec("client", "cat /vault/token").await?;
        ensure!(token != first, "it reads the first");
        Ok(token)
    })
    .await?;
    assert_eq!(holder(&tenant, &second).await?.uid(), secret.uid());
    assert_eq!(tenant.workloads(&space.name).await?, workloads);
    for token in [&first, &second] {
        let claims = claims(token)?;
        assert_eq!(claims["aud"], json!(["vault"]));
        assert_eq!(claims.int("exp"), claims.int("iat").map(|issued| issued + 600));
        assert_eq!(claims["kubernetes.io"].text("pod.uid"), client.uid());
    }
    assert!(accepts(&tenant, &first, &["vault"]).await? && !accepts(&tenant, &first, &[]).await?);

    space.delete(POD, "client").await?;
    tenant.host.until_gone(&SECRET.of(&secret)).await?;
    tenant.until_gone(&space.at(POD, "client")).await?;
    eventually("the token is void", async || {
        ensure!(!accepts(&tenant, &second, &["vault"]).await?, "it is accepted");
        Ok(())
    })
    .await
}
