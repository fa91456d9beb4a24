//! What the tenant's pods reach at a mirrored node's address. As a kubelet does, it has the API judge their tokens.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use http::header::{AUTHORIZATION, HOST, HeaderMap};
use http::uri::Authority;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::kinds::kubelet_address::ROLE;
use sublet_core::names;
use sublet_core::resource::{Resource, SERVICE};
use sublet_core::statistics::Route;
use sublet_runtime::api::{Filter, Result};
use sublet_runtime::server::{self, Request, Response};

use super::statistics;
use crate::link::Link;

const TOKEN_REVIEW: Resource = Resource::new("authentication.k8s.io/v1", "TokenReview", "tokenreviews");
const ACCESS_REVIEW: Resource = Resource::new("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews");

pub async fn route(link: Arc<Link>, request: Request) -> Response {
    let Some(route) = Route::of(request.uri().path()).filter(|_| request.method() == http::Method::GET) else {
        return server::failure(404, "at this address a node serves only its metrics, /stats/summary and /pods");
    };
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let Some(token) = header.and_then(|value| value.strip_prefix("Bearer ")).map(|token| token.trim().to_owned())
    else {
        return server::failure(401, "Unauthorized");
    };
    if !link.scrapes.admits_call(Instant::now()) {
        return crate::meter::refuse(request).await;
    }
    let Some(address) = dialed(request.headers()) else {
        return server::failure(400, "the Host header must be the node's first InternalIP");
    };
    let answered = Box::pin(answer(&link, &token, address, route)).await;
    answered.unwrap_or_else(|error| server::failure(503, &error.to_string()))
}

/// The host has rewritten the connection's destination, so only the `Host` header still has it.
fn dialed(headers: &HeaderMap) -> Option<IpAddr> {
    let authority: Authority = headers.get(HOST)?.to_str().ok()?.parse().ok()?;
    authority.host().trim_matches(['[', ']']).parse().ok()
}

async fn review(link: &Link, resource: Resource, spec: Value) -> Result<Value> {
    let body = json!({"apiVersion": resource.api_version, "kind": resource.kind, "spec": spec});
    link.tenant.create(&resource.at("", ""), &body).await
}

async fn answer(link: &Link, token: &str, address: IpAddr, route: Route) -> Result<Response> {
    let identity = review(link, TOKEN_REVIEW, json!({"token": token})).await?;
    if !identity.is("status.authenticated") {
        return Ok(server::failure(401, "Unauthorized"));
    }
    let (labels, fields) = (format!("{}={ROLE}", names::ROLE), format!("spec.clusterIP={address}"));
    let filter = Filter { labels: &labels, fields: &fields };
    let services = link.host.list(SERVICE, link.settings.id.as_str(), filter).await?;
    let Some(node) = services.first().and_then(|service| service.annotation(names::NAME)) else {
        return Ok(server::failure(404, &format!("no node has the address {address}")));
    };
    let user = identity.text("status.user.username");
    for subresource in route.subresources() {
        let mut spec = identity.at("status.user").pick(&["uid", "groups", "extra"]);
        spec.set("user", user);
        let attributes =
            json!({"verb": "get", "version": "v1", "resource": "nodes", "subresource": subresource, "name": node});
        spec.set("resourceAttributes", attributes);
        if review(link, ACCESS_REVIEW, spec).await?.is("status.allowed") {
            return statistics::answer(link, node, route).await;
        }
    }
    Ok(server::failure(403, &format!("{user} cannot get nodes/{}", route.subresources().join(" or nodes/"))))
}
