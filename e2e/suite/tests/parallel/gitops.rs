//! A tenant's API from outside the host, its Secret for Argo CD, and the manifests that it starts with.

pub mod health;

use base64::prelude::{BASE64_STANDARD, Engine};
use sublet_e2e::prelude::*;
use sublet_runtime::api::Credentials;

use self::health::{health, until_health};
use crate::ingress::run_traefik_with;
use crate::support::create_for;

const BOAT: Resource = Resource::new("bootstrap.sublet.test/v1", "Boat", "boats");
/// Each object comes before what it needs.
const MANIFESTS: &str = "\
apiVersion: bootstrap.sublet.test/v1
kind: Boat
metadata: {name: ferry, namespace: harbour}
spec: {seats: 40}
---
# Nothing but a comment.
---
apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: Namespace, metadata: {name: harbour}}
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata: {name: boats.bootstrap.sublet.test}
  spec:
    group: bootstrap.sublet.test
    scope: Namespaced
    names: {kind: Boat, plural: boats}
    versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
";

fn entry(secret: &Value, name: &str) -> String {
    String::from_utf8_lossy(&BASE64_STANDARD.decode(secret["data"][name].text("")).unwrap_or_default()).into_owned()
}

fn has_reason(cluster: &Value, kind: &str, reason: &str) -> bool {
    cluster.condition(kind).is_some_and(|condition| condition["reason"] == reason)
}

#[tokio::test]
async fn a_tenant_is_reached_through_traefik_and_keeps_its_manifests() -> Result<()> {
    let host = Cluster::host().await?;
    let edge = host.space("edge").await?;
    let passing = INGRESS_CLASS.at("", &format!("{}-tls", edge.name));
    create_for(&host, &edge.name, &passing, json!({"spec": {"controller": "k8s.io/ingress-nginx"}})).await?;
    let grants =
        json!({"types": ["Ingress"], "domain": "apis.test", "port": 8443, "ingressClassName": passing.key.name});
    let spec = json!({"className": host.class(json!({"expose": grants})).await?, "expose": {"type": "Ingress"}});
    let tenant = Tenant::own("outside", spec).await?;
    let Key { namespace, name } = &tenant.address.key;
    let provider =
        [format!("watchnamespace={namespace}"), "httpentrypoint=web".into(), "httpsentrypoint=secure".into()];
    let provider = provider.map(|option| format!("--providers.kubernetesingressnginx.{option}"));
    let (traefik, ()) =
        tokio::try_join!(run_traefik_with(&edge, &edge.name, &provider), bootstrap(&tenant, &edge.name))?;

    let site = format!("{name}.{namespace}.apis.test");
    let secret = host.get(&SECRET.at(namespace, &format!("{name}-kubeconfig"))).await?;
    assert!(entry(&secret, "external").contains(&format!("server: https://{site}:8443\n")));
    let [authority, certificate, key] = ["ca.crt", "tls.crt", "tls.key"].map(|name| entry(&secret, name));
    // The name is checked against the tenant's authority, and only a client certificate can read this.
    let outside =
        Api::connect(&format!("https://{traefik}:8443"), &site, &Credentials { authority, certificate, key })?;
    eventually("Traefik leads to the tenant's API", async || {
        outside.get(&BOAT.at("harbour", "ferry")).await?.context("it answers 404")
    })
    .await?;
    let discovery = outside.get_path("/.well-known/openid-configuration").await?;
    assert_eq!(discovery.text("jwks_uri"), format!("https://{site}:8443/openid/v1/jwks"));
    assert!(!outside.get_path("/openid/v1/jwks").await?.items("keys").is_empty());

    tenant.edit(json!({"expose": null})).await?;
    host.until_gone(&INGRESS.at(namespace, &format!("{name}-api"))).await
}

/// `owner` is a host namespace that takes the sources along when it goes.
async fn bootstrap(tenant: &Tenant, owner: &str) -> Result<()> {
    let (host, Key { namespace, name }) = (&tenant.host, &tenant.address.key);
    let (files, secret) = (CONFIG_MAP.at(namespace, name), SECRET.at(namespace, name));
    let offered = json!({"labels": {"sublet.dev/bootstrap": "true"}});
    let saved = format!("\u{feff}{}", MANIFESTS.replace('\n', "\r\n"));
    create_for(host, owner, &files, json!({"metadata": offered, "data": {"all.yaml": saved}})).await?;
    let login = SECRET.at("", "login").object(json!({"stringData": {"word": "sesame"}}));
    create_for(host, owner, &secret, json!({"stringData": {"login.json": login.to_string()}})).await?;
    let sources = json!([{"kind": "ConfigMap", "name": name}, {"kind": "Secret", "name": name}]);
    tenant.edit(json!({"bootstrap": {"sources": sources}})).await?;

    tenant.until_condition("Bootstrapped", "SourceMissing").await?;
    until_health(host, &tenant.address, "Degraded").await?;
    ensure!(tenant.api.get(&SECRET.at("default", "login")).await?.is_none(), "a Secret was read without its label");
    host.api.merge(&secret, &json!({"metadata": offered})).await?;
    tenant.until_condition("Bootstrapped", "Ready").await?;
    until_health(host, &tenant.address, "Healthy").await?;
    ensure!(entry(&tenant.get(&SECRET.at("default", "login")).await?, "word") == "sesame", "the Secret differs");

    // A change of the spec brings the next round forward.
    let ferry = BOAT.at("harbour", "ferry");
    tenant.api.merge(&ferry, &json!({"spec": {"seats": 1, "colour": "red"}})).await?;
    tenant.edit(json!({"bootstrap": {"sources": [sources[0]]}})).await?;
    tenant.until(&ferry, "is put back", |boat| boat["spec"] == json!({"seats": 40, "colour": "red"})).await.map(drop)
}

#[tokio::test]
async fn the_secrets_follow_the_address_and_argo_cds_goes_with_its_tenant() -> Result<()> {
    let host = Cluster::host().await?;
    let (space, argo) = (host.space("gitops").await?, host.space("argocd").await?);
    let class = host
        .class(json!({
            "expose": {"types": ["NodePort", "LoadBalancer"], "nodeAddress": "nodes.test"},
            "argocd": {
                "namespace": argo.name, "project": "{namespace}", "labels": {"by": "class"}, "allowedLabels": ["tier"],
            },
        }))
        .await?;
    let spec = json!({"className": class, "expose": {"type": "Ingress"}, "argocd": {"labels": {"other": "x"}}});
    let refused = space.unschedulable_tenant("dev", json!({"spec": spec})).await.err().context("it was accepted")?;
    let refused = refused.to_string();
    assert!(refused.contains("expose.types") && refused.contains("argocd.allowedLabels"), "{refused}");
    let spec = json!({"className": class, "expose": {"type": "NodePort"}, "argocd": {"labels": {"tier": "gold"}}});
    let address = space.unschedulable_tenant("dev", json!({"spec": spec})).await?;
    let edit = async |spec: Value| space.merge(VIRTUAL_CLUSTER, "dev", json!({"spec": spec})).await;

    let cluster = space.until(VIRTUAL_CLUSTER, "dev", |cluster| cluster.is_condition_true("Exposed")).await?;
    assert_eq!(health(&host, &cluster).await?, "Progressing");
    let port = space.get(SERVICE, "dev").await?["spec"]["ports"][0]["nodePort"].clone();
    assert_eq!(cluster.text("status.externalEndpoint"), format!("https://nodes.test:{port}"));
    let (admin, registered) =
        (space.get(SECRET, "dev-kubeconfig").await?, format!("{}-argocd", names::TenantId::of(&address.key)));
    let secret = argo.until(SECRET, &registered, |_| true).await?;
    let labels = ["argocd.argoproj.io/secret-type", "by", "tier"].map(|key| secret.label(key));
    assert_eq!(labels, ["cluster", "class", "gold"].map(Some));
    assert_eq!(entry(&secret, "project"), space.name);
    assert_eq!(entry(&secret, "server"), format!("https://dev.{}.svc", space.name));

    edit(json!({"expose": {"type": "LoadBalancer"}, "argocd": {"labels": {"tier": null}}})).await?;
    space.until(VIRTUAL_CLUSTER, "dev", |cluster| has_reason(cluster, "Exposed", "AddressPending")).await?;
    let given = json!({"status": {"loadBalancer": {"ingress": [{"hostname": "balancer.test"}]}}});
    host.api.merge(&space.at(SERVICE, "dev").part("status"), &given).await?;
    let follows = |secret: &Value| entry(secret, "external").contains("https://balancer.test:443");
    assert_eq!(space.until(SECRET, "dev-kubeconfig", follows).await?["data"]["value"], admin["data"]["value"]);

    // Without its Secret, the admin gets a new certificate.
    space.delete(SECRET, "dev-kubeconfig").await?;
    let renewed = space.until(SECRET, "dev-kubeconfig", |secret| secret.uid() != admin.uid()).await?;
    let certificate = renewed["data"]["tls.crt"].text("");
    let current = |secret: &Value| entry(secret, "config").contains(certificate) && secret.label("tier").is_none();
    argo.until(SECRET, &registered, current).await?;

    edit(json!({"expose": null})).await?;
    space.until(SERVICE, "dev", |service| service.text("spec.type") == "ClusterIP").await?;
    space.until(SECRET, "dev-kubeconfig", |secret| !secret.has("data.external")).await?;

    edit(json!({"argocd": {"labels": {"tier": "gold"}}})).await?;
    host.api.merge(&CLASS.at("", &class), &json!({"spec": {"argocd": {"allowedLabels": null}}})).await?;
    host.until_reason(&address, "Stalled", "NotAllowed").await?;
    until_health(&host, &address, "Degraded").await?;
    edit(json!({"paused": true, "argocd": {"labels": {"tier": null}}})).await?;
    until_health(&host, &address, "Suspended").await?;
    edit(json!({"paused": false})).await?;

    space.delete(VIRTUAL_CLUSTER, "dev").await?;
    host.until_gone(&argo.at(SECRET, &registered)).await
}
