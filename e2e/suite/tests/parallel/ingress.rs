//! A tenant's Ingresses, served by the host's controller.

use sublet_e2e::prelude::*;
pub use sublet_e2e::traefik::PUBLISHED;
use sublet_runtime::api::Credentials;

use crate::support::{EDGE, copy_name, create_for, fetch, granted, until_serves, web_service};

const AUTH_SECRET: &str = "nginx.ingress.kubernetes.io/auth-secret";
const LOGIN: &str = "traefik.ingress.kubernetes.io/router.middlewares";
const SITE: &str = "shop.example.test";

/// Runs Traefik for the Ingresses in `watched` whose class has the name of the space. Returns the pod's address.
pub async fn run_traefik(space: &Space, watched: &str) -> Result<String> {
    run_traefik_with(space, watched, &[]).await
}

/// [`run_traefik`] with more arguments.
pub async fn run_traefik_with(space: &Space, watched: &str, more: &[String]) -> Result<String> {
    traefik::run(space, watched, more, json!({})).await
}

/// An Ingress that leads every request to the Service `web`.
pub fn ingress(class: &str) -> Value {
    let backend = json!({"service": {"name": "web", "port": {"name": "http"}}});
    let rule = json!({"http": {"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]}});
    json!({"spec": {"ingressClassName": class, "rules": [rule]}})
}

/// Waits until `address` proves that it is the site with this certificate, and leads to the pod `web`.
async fn until_served_with(address: &str, certificate: String, key: String) -> Result<()> {
    let credentials = Credentials { authority: certificate.clone(), certificate, key };
    eventually("the site is served with the tenant's certificate", async || {
        let page = Api::connect(&format!("https://{address}:8443"), SITE, &credentials)?.get_path("/").await?;
        ensure!(page == "web\n", "it answers {page}");
        Ok(())
    })
    .await
}

async fn until_not_served(traefik: &str) -> Result<()> {
    eventually("the site is no longer served", async || {
        let reply = fetch(&format!("{traefik}:8000"), "/").await;
        ensure!(reply.as_ref().is_err_and(|error| error.to_string().contains("404")), "it answers {reply:?}");
        Ok(())
    })
    .await
}

fn new_certificate() -> Result<(Value, String, String)> {
    let issued = rcgen::generate_simple_self_signed([SITE.to_owned()])?;
    let (certificate, key) = (issued.cert.pem(), issued.signing_key.serialize_pem());
    Ok((json!({"type": "kubernetes.io/tls", "stringData": {"tls.crt": certificate, "tls.key": key}}), certificate, key))
}

#[tokio::test]
async fn the_hosts_controller_serves_an_ingress_with_the_tenants_certificate() -> Result<()> {
    let tenant = granted().await?;
    tenant.host.until_gone(&NAMESPACE.at("", EDGE)).await?;
    let (space, edge) = (tenant.space("ingress").await?, tenant.host.space_named(EDGE).await?);
    space.create(POD, "web", pod(WEB, json!({"metadata": {"labels": {"app": "web"}}}))).await?;
    space.create(SERVICE, "web", web_service("web")).await?;
    let (fields, certificate, key) = new_certificate()?;
    let secret = space.create(SECRET, "site", fields).await?;
    let traefik = run_traefik(&edge, &tenant.id).await?;
    let is_mirror = |class: &Value| class.label(names::MIRROR) == Some("true");
    let class = tenant.until(&INGRESS_CLASS.at("", &edge.name), "is mirrored", is_mirror).await?;
    assert_eq!(class.text("spec.controller"), "traefik.io/ingress-controller");

    let mut fields = ingress(&edge.name);
    fields.push("spec.tls", json!({"hosts": [SITE], "secretName": "site"}));
    let original = space.create(INGRESS, "site", fields).await?;
    until_serves(&format!("{traefik}:8000"), "web").await?;
    until_served_with(&traefik, certificate, key).await?;
    space.until(INGRESS, "site", |site| site.each("status.loadBalancer.ingress[].ip") == [PUBLISHED]).await?;

    let (renewed, certificate, key) = new_certificate()?;
    space.merge(SECRET, "site", renewed).await?;
    until_served_with(&traefik, certificate, key).await?;

    // The host's controller would not find the tenant's Middleware, and Sublet would serve the site with no login.
    let login = json!({"metadata": {"annotations": {LOGIN: "shop-login@kubernetescrd"}}});
    let refusal =
        space.merge(INGRESS, "site", login.clone()).await.err().context("the login was accepted")?.to_string();
    assert!(refusal.contains(LOGIN) && refusal.contains("sync.allowedAnnotations"), "{refusal}");
    // The tenant's admin can get past its own admission.
    let (patch, syncer) = (login.to_string(), format!("--as={}", names::SYNCER_USER));
    space
        .kubectl(&["patch", "ingress", "site", "--type=merge", "--patch", &patch, &syncer, "--as-group=system:masters"])
        .await?;
    assert!(space.until_event("site", "Unsupported").await?.text("message").contains(LOGIN));
    until_not_served(&traefik).await?;
    space.merge(INGRESS, "site", json!({"metadata": {"annotations": {LOGIN: null}}})).await?;
    until_serves(&format!("{traefik}:8000"), "web").await?;

    space.delete(INGRESS, "site").await?;
    tenant.host.until_gone(&tenant.copy_address(INGRESS, &original)).await?;
    tenant.host.until_gone(&tenant.copy_address(SECRET, &secret)).await?;
    until_not_served(&traefik).await?;

    // An ExternalName is the usual way to a Service of another namespace.
    let front = tenant.space("front").await?;
    let hostname = format!("web.{}.svc.cluster.local", space.name);
    let alias = json!({"type": "ExternalName", "externalName": hostname, "ports": [{"name": "http", "port": 80}]});
    front.create(SERVICE, "web", json!({"spec": alias})).await?;
    front.create(INGRESS, "site", ingress(&edge.name)).await?;
    until_serves(&format!("{traefik}:8000"), "web").await.context("through an ExternalName Service")
}

#[tokio::test]
async fn the_secrets_that_an_ingress_names_are_this_tenants_copies() -> Result<()> {
    let tenant = granted().await?;
    let (space, edge) = (tenant.space("auth").await?, tenant.host.space("edge").await?);
    let class = INGRESS_CLASS.at("", &edge.name);
    create_for(&tenant.host, &edge.name, &class, json!({"spec": {"controller": "example.com/none"}})).await?;
    tenant.until(&class, "is mirrored", |_| true).await?;
    let site = space.create(SECRET, "site", new_certificate()?.0).await?;
    let users = space.create(SECRET, "users", json!({"stringData": {"auth": "someone:hash"}})).await?;

    let mut fields = ingress(&edge.name);
    fields.push("spec.tls", json!({"hosts": [SITE], "secretName": "site"}));
    fields.set_annotation(AUTH_SECRET, "users");
    let original = space.create(INGRESS, "site", fields).await?;
    let copy = tenant.copy(INGRESS, &original).await?;
    let own = format!("{}/", tenant.id);
    let auth = copy.annotation(AUTH_SECRET).unwrap_or_default();
    assert_eq!(auth.trim_start_matches(own.as_str()), copy_name(&users));
    assert_eq!(copy["spec"]["tls"][0]["secretName"], copy_name(&site));
    assert_eq!(tenant.copy(SECRET, &users).await?["data"], users["data"]);
    assert_eq!(tenant.copy(SECRET, &site).await?["data"], site["data"]);

    // The annotation also takes `namespace/name`, and that namespace must never be read as the host's.
    edge.create(SECRET, "users", json!({"stringData": {"auth": "the host's"}})).await?;
    let edit = json!({"metadata": {"annotations": {AUTH_SECRET: format!("{}/users", edge.name)}}});
    space.merge(INGRESS, "site", edit).await?;
    let refusal = space.until_event("site", "Unsupported").await?;
    assert!(refusal.text("message").contains(AUTH_SECRET), "{refusal}");
    // Without its password the site would be open, so it is not served at all.
    tenant.host.until_gone(&INGRESS.of(&copy)).await
}

#[tokio::test]
async fn an_ingress_with_more_host_names_than_a_tenant_may_hold_is_refused() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let (space, edge) = (tenant.space("names").await?, tenant.host.space("edge").await?);
    let class = INGRESS_CLASS.at("", &edge.name);
    create_for(&tenant.host, &edge.name, &class, json!({"spec": {"controller": "example.com/none"}})).await?;
    tenant.until(&class, "is mirrored", |_| true).await?;

    let rules: Value = (0..=5000).map(|index| json!({"host": format!("n{index}.{}.test", space.name)})).collect();
    let fields = json!({"spec": {"ingressClassName": edge.name, "rules": rules}});
    let original = space.create(INGRESS, "many", fields).await?;
    let event = space.until_event("many", "HostRefused").await?;
    assert!(event.text("message").contains("at most 5000 host names"), "{event}");
    assert!(tenant.host.api.get(&tenant.copy_address(INGRESS, &original)).await?.is_none());
    Ok(())
}
