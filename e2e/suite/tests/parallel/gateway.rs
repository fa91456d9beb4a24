//! Gateway API routes. No gateway controller runs on the local host, so the tests read and write what one would.

use sublet_e2e::prelude::*;

use crate::support::{GATEWAY, copy_name, define, granted, web_service};

pub const HTTP_ROUTE: Resource = Resource::new("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes");
const GRPC_ROUTE: Resource = Resource::new("gateway.networking.k8s.io/v1", "GRPCRoute", "grpcroutes");
const TLS_ROUTE: Resource = Resource::new("gateway.networking.k8s.io/v1", "TLSRoute", "tlsroutes");

/// The tenant's class must grant [`GATEWAY`].
pub async fn define_routes(tenant: &Tenant) -> Result<()> {
    define(tenant, include_str!("../data/routes.yaml"), &[HTTP_ROUTE, GRPC_ROUTE, TLS_ROUTE]).await
}

async fn tenant_with_routes() -> Result<Tenant> {
    let tenant = granted().await?;
    define_routes(&tenant).await?;
    Ok(tenant)
}

fn parent(name: &str) -> Value {
    json!({"group": "gateway.networking.k8s.io", "kind": "Gateway", "namespace": GATEWAY.0, "name": name})
}

fn backend(name: &str) -> Value {
    json!({"group": "", "kind": "Service", "name": name, "port": 80})
}

fn route(gateway: &str, rule: &Value) -> Value {
    json!({"spec": {"parentRefs": [parent(gateway)], "hostnames": ["shop.example.test"], "rules": [rule]}})
}

/// A route for the host's Gateway, with a hostname that no other tenant holds.
pub fn own_route() -> Value {
    let mut route = route(GATEWAY.1, &json!({"backendRefs": [backend("web")]}));
    route.set("spec.hostnames", json!([format!("{}.routes.test", unique("own"))]));
    route
}

#[tokio::test]
async fn a_route_attaches_to_a_granted_gateway_and_gets_its_status_back() -> Result<()> {
    let tenant = tenant_with_routes().await?;
    let space = tenant.space("routes").await?;
    let web = copy_name(&space.create(SERVICE, "web", web_service("web")).await?);
    let shadow = copy_name(&space.create(SERVICE, "shadow", web_service("shadow")).await?);
    let mirror = json!({"type": "RequestMirror", "requestMirror": {"backendRef": backend("shadow")}});
    let rule = json!({"backendRefs": [backend("web")], "filters": [mirror]});

    for resource in [HTTP_ROUTE, GRPC_ROUTE, TLS_ROUTE] {
        let original = space.create(resource, "shop", route(GATEWAY.1, &rule)).await?;
        let copy = tenant.copy(resource, &original).await?;
        let unchanged = ["spec.parentRefs", "spec.hostnames"];
        assert_eq!(copy.pick(&unchanged), original.pick(&unchanged));
        assert_eq!(copy.each("spec.rules[].backendRefs[].name"), [web.as_str()]);
        assert_eq!(copy.each("spec.rules[].filters[].requestMirror.backendRef.name"), [shadow.as_str()]);

        let accepted = json!({
            "type": "Accepted",
            "status": "True",
            "reason": "Accepted",
            "message": format!("serving {web}"),
            "observedGeneration": copy["metadata"]["generation"],
            "lastTransitionTime": copy["metadata"]["creationTimestamp"],
        });
        let report =
            json!({"parentRef": parent(GATEWAY.1), "controllerName": "example.com/gateway", "conditions": [accepted]});
        tenant.host.api.merge(&resource.of(&copy).part("status"), &json!({"status": {"parents": [report]}})).await?;
        let reported = space.until(resource, "shop", |route| route.has("status.parents")).await?;
        assert_eq!(reported["status"]["parents"][0]["parentRef"], parent(GATEWAY.1));
        assert_eq!(reported.each("status.parents[].conditions[].message"), ["serving web"]);

        space.merge(resource, "shop", json!({"spec": {"rules": [{"backendRefs": [backend("shadow")]}]}})).await?;
        let follows = |copy: &Value| copy.each("spec.rules[].backendRefs[].name") == [shadow.as_str()];
        tenant.host.until(&resource.of(&copy), "follows the edit", follows).await?;
        space.delete(resource, "shop").await?;
        tenant.host.until_gone(&resource.of(&copy)).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_route_reaches_no_other_gateway_and_no_service_of_another_namespace() -> Result<()> {
    let tenant = tenant_with_routes().await?;
    let (space, other) = (tenant.space("routes").await?, tenant.space("foreign").await?);
    let foreign = copy_name(&other.create(SERVICE, "web", web_service("web")).await?);
    let mut across = backend("web");
    across["namespace"] = json!(other.name);
    let rule = json!({"backendRefs": [backend("web")]});

    let ungranted = space.create(HTTP_ROUTE, "ungranted", route("private", &rule)).await?;
    // All of a tenant's namespaces are one on the host, which would therefore ask for no ReferenceGrant.
    let address = space.at(HTTP_ROUTE, "across");
    let across = address.object(route(GATEWAY.1, &json!({"backendRefs": [across]})));
    if let Err(error) = tenant.api.create(&address, &across).await {
        assert!(error.to_string().contains("ValidatingAdmissionPolicy"), "{error}");
    }
    let allowed = space.create(HTTP_ROUTE, "allowed", route(GATEWAY.1, &rule)).await?;
    tenant.copy(HTTP_ROUTE, &allowed).await?;

    throughout(Duration::from_secs(1), "neither route takes effect on the host", async || {
        let copy = tenant.host.api.get(&tenant.copy_address(HTTP_ROUTE, &ungranted)).await?;
        ensure!(copy.is_none(), "a route to a Gateway that is not granted was copied: {copy:?}");
        let copy = tenant.host.api.get(&tenant.copy_address(HTTP_ROUTE, &across)).await?.unwrap_or_default();
        let spec = copy["spec"].to_string();
        ensure!(!spec.contains(&foreign) && !spec.contains(&other.name), "a route leaves its namespace: {spec}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn an_unknown_annotation_is_refused_only_on_a_route_that_the_host_serves() -> Result<()> {
    let space = tenant_with_routes().await?.space("routes").await?;
    let annotated = |gateway: &str| {
        let mut route = route(gateway, &json!({"backendRefs": [backend("web")]}));
        route.set_annotation("konghq.com/plugins", "login");
        route
    };
    let refusal = space.create(HTTP_ROUTE, "hosts", annotated(GATEWAY.1)).await.err().context("it was accepted")?;
    assert!(refusal.to_string().contains("the annotation konghq.com/plugins"), "{refusal}");
    space.create(HTTP_ROUTE, "own", annotated("private")).await.map(drop)
}

#[tokio::test]
async fn a_route_of_the_wrong_shape_gets_an_event_and_stops_no_other() -> Result<()> {
    let tenant = tenant_with_routes().await?;
    let space = tenant.space("shapes").await?;
    space.create(HTTP_ROUTE, "bare", route(GATEWAY.1, &json!({"backendRefs": ["web"]}))).await?;
    let told = space.until_event("bare", "Unsupported").await?;
    assert!(told.text("message").contains("web"), "{told}");

    let deep = space.at(HTTP_ROUTE, "deep").object(route(GATEWAY.1, &nested(200))).to_string();
    tenant.kubectl_with_input(&["create", "--validate=false", "--filename=-"], &deep).await?;
    let told = space.until_event("deep", "Unsupported").await?;
    assert!(told.text("message").contains("nested too deeply"), "{told}");

    let sound = space.create(HTTP_ROUTE, "sound", route(GATEWAY.1, &json!({"backendRefs": [backend("web")]}))).await?;
    tenant.copy(HTTP_ROUTE, &sound).await.map(drop)
}
