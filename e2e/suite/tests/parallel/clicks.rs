//! A request through the host's Traefik wakes a tenant.

use jiff::Timestamp;
use sublet_core::sleep::{ASLEEP, SLEEP_REQUESTED};
use sublet_e2e::prelude::*;

use crate::gateway::{HTTP_ROUTE, define_routes};
use crate::ingress::ingress;
use crate::support::{copy_name, create_for, web_service};

const GROUP: &str = "gateway.networking.k8s.io";
const GATEWAY_CLASS: Resource = Resource::new("gateway.networking.k8s.io/v1", "GatewayClass", "gatewayclasses");
const GATEWAY: Resource = Resource::new("gateway.networking.k8s.io/v1", "Gateway", "gateways");
/// Both are `user` with the password `password`.
const USER: &str = "user:{SHA}W6ph5Mm5Pz8GgiULbPgzG37mj9g=";
const LOGIN: &str = "Authorization: Basic dXNlcjpwYXNzd29yZA==";
/// Has [`WEB`] answer a request for `/cgi-bin/echo` with its method and its body.
const ECHO: &str = r#"mkdir /tmp/cgi-bin
printf '%s\n' '#!/bin/sh' 'printf "Content-Type: text/plain\r\n\r\n$REQUEST_METHOD "; head -c $CONTENT_LENGTH' > /tmp/cgi-bin/echo
chmod +x /tmp/cgi-bin/echo"#;

/// Stand-ins, with open schemas, for the other kinds that Traefik watches.
async fn define_gateways(host: &Cluster) -> Result<()> {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = |name: &str| json!({"name": name, "served": true, "storage": name == "v1", "schema": schema, "subresources": {"status": {}}});
    for (kind, plural, scope) in [
        ("GatewayClass", "gatewayclasses", "Cluster"),
        ("Gateway", "gateways", "Namespaced"),
        ("ReferenceGrant", "referencegrants", "Namespaced"),
        ("BackendTLSPolicy", "backendtlspolicies", "Namespaced"),
        ("ListenerSet", "listenersets", "Namespaced"),
        ("TCPRoute", "tcproutes", "Namespaced"),
    ] {
        let annotations = json!({"api-approved.kubernetes.io": "unapproved, a stand-in for tests"});
        let (names, versions) = (json!({"kind": kind, "plural": plural}), [version("v1"), version("v1beta1")]);
        let spec = json!({"group": GROUP, "scope": scope, "names": names, "versions": versions});
        let fields = json!({"metadata": {"labels": {LABEL: "true"}, "annotations": annotations}, "spec": spec});
        let address = DEFINITION.at("", &format!("{plural}.{GROUP}"));
        host.create_if_absent(&address, fields).await?;
        host.until(&address, "is served", |definition| definition.is_condition_true("Established")).await?;
    }
    Ok(())
}

/// Runs Traefik as an ingress controller and as the Gateway `public`, with a login in front of everything.
async fn run_edge(edge: &Space, tenant: &Tenant) -> Result<String> {
    let class = json!({"spec": {"controllerName": "traefik.io/gateway-controller"}});
    create_for(&edge.cluster, &edge.name, &GATEWAY_CLASS.at("", &edge.name), class).await?;
    let listener =
        json!({"name": "web", "port": 8000, "protocol": "HTTP", "allowedRoutes": {"namespaces": {"from": "All"}}});
    edge.create(GATEWAY, "public", json!({"spec": {"gatewayClassName": edge.name, "listeners": [listener]}})).await?;
    let login = json!({"http": {"middlewares": {"login": {"basicAuth": {"users": [USER]}}}}});
    edge.create(CONFIG_MAP, "login", json!({"data": {"login.yaml": login.to_string()}})).await?;
    let arguments = [
        "--providers.file.filename=/login/login.yaml".to_owned(),
        "--entrypoints.web.http.middlewares=login@file".to_owned(),
        format!("--providers.kubernetesgateway.namespaces={},{}", edge.name, tenant.id),
    ];
    let changes = json!({
        "container": {"volumeMounts": [{"name": "login", "mountPath": "/login"}]},
        "spec": {"volumes": [{"name": "login", "configMap": {"name": "login"}}]},
    });
    traefik::run(edge, &tenant.id, &arguments, changes).await
}

/// A page's last reload may be newer than the first request to sleep, and the latest request wins.
async fn put_to_sleep(tenant: &Tenant) -> Result<()> {
    eventually("the tenant falls asleep", async || {
        let request = json!({"metadata": {"annotations": {SLEEP_REQUESTED: Timestamp::now()}}});
        let cluster = tenant.host.api.merge(&tenant.address, &request).await?;
        ensure!(cluster.text("status.sleep.phase").ends_with("Asleep"), "it is {}", cluster["status"]);
        Ok(())
    })
    .await?;
    tenant.until_condition(ASLEEP, "Requested").await.map(drop)
}

#[tokio::test]
async fn a_request_that_passes_the_login_wakes_a_tenant_and_is_answered() -> Result<()> {
    let host = Cluster::host().await?;
    let (edge, stranger, ()) = tokio::try_join!(host.space("edge"), host.space("stranger"), define_gateways(&host))?;
    let network = json!({"trustedNamespaces": [edge.name], "gateways": [{"namespace": edge.name, "name": "public"}]});
    let tenant = Tenant::own("click", json!({"className": host.class(json!({"network": network})).await?})).await?;
    define_routes(&tenant).await?;
    let space = tenant.space("site").await?;
    let application = pod(&format!("{ECHO}\n{WEB}"), json!({}));
    let (traefik, _) = tokio::try_join!(run_edge(&edge, &tenant), space.deploy("web", 1, application))?;

    let mut slices = Vec::new();
    for name in ["web", "api"] {
        let service = space.create(SERVICE, name, web_service("web")).await?;
        slices.push(ENDPOINT_SLICE.at(&tenant.id, &format!("{}-wake", copy_name(&service))));
    }
    let hostnames = ["web", "api"].map(|name| format!("{name}.{}.test", edge.name));
    let mut fields = ingress(&edge.name);
    fields["spec"]["rules"][0]["host"] = json!(hostnames[0]);
    space.create(INGRESS, "web", fields).await?;
    let parent = json!({"group": GROUP, "kind": "Gateway", "namespace": edge.name, "name": "public"});
    let rule = json!({
        "matches": [{"path": {"type": "PathPrefix", "value": "/"}}],
        "backendRefs": [{"group": "", "kind": "Service", "name": "api", "port": 80, "weight": 1}],
    });
    let route = json!({"spec": {"parentRefs": [parent], "hostnames": [hostnames[1]], "rules": [rule]}});
    space.create(HTTP_ROUTE, "api", route).await?;

    let [web, api] = hostnames.map(|hostname| format!("Host: {hostname}"));
    let post = async |site: &str| {
        let (code, reply) = traefik::ask(&traefik, "POST /cgi-bin/echo", &[site, LOGIN], "an order").await?;
        ensure!(code == 200 && reply.ends_with("POST an order"), "{site} answers {reply}");
        Ok(())
    };
    for site in [&web, &api] {
        eventually("the site is served", async || post(site).await).await?;
    }

    put_to_sleep(&tenant).await?;
    for slice in &slices {
        let slice = host.until(slice, "exists", |_| true).await?;
        let operator = format!("{}:{}", slice["endpoints"][0]["addresses"][0].text(""), slice["ports"][0]["port"]);
        let refusal = stranger.fetch(&operator).await.err().context("a pod that is not trusted was answered")?;
        ensure!(!refusal.to_string().contains("503"), "a pod that is not trusted was answered: {refusal}");
    }
    for site in [&web, &api] {
        eventually("the login is asked for", async || {
            let (code, reply) = traefik::ask(&traefik, "GET /", &[site], "").await?;
            ensure!(code == 401, "{site} answers {reply}");
            Ok(())
        })
        .await?;
    }
    throughout(Duration::from_secs(2), "refused requests wake nothing", async || {
        ensure!(host.get(&tenant.address).await?.is_condition_true(ASLEEP), "it woke");
        Ok(())
    })
    .await?;

    let browser = [web.as_str(), LOGIN, "User-Agent: Mozilla/5.0", "Accept: text/html"];
    let mut pages = 0;
    let (code, reply) = eventually("the waiting page gives way", async || {
        let (code, reply) = traefik::ask(&traefik, "GET /", &browser, "").await?;
        let is_waiting =
            code == 503 && ["Retry-After", "no-store", "Waking up"].iter().all(|part| reply.contains(part));
        pages += usize::from(is_waiting);
        ensure!(!is_waiting, "it is still shown");
        Ok((code, reply))
    })
    .await?;
    ensure!(pages > 0 && code == 200 && reply.contains("\r\n\r\nweb-"), "after {pages} waiting pages came {reply}");

    tenant.until_condition(ASLEEP, "Awake").await?;
    put_to_sleep(&tenant).await?;
    post(&api).await.context("the held request")?;
    for slice in &slices {
        host.until_gone(slice).await?;
    }
    post(&api).await?;
    post(&web).await
}
