//! What the tenant's pods reach at a mirrored node's address. As a kubelet does, it has the API judge their tokens.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use http::header::{CONNECTION, HOST, HeaderMap, HeaderValue};
use http::uri::Authority;
use parking_lot::Mutex;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::kinds::kubelet_address::ROLE;
use sublet_core::names;
use sublet_core::resource::{Keep, Resource, SERVICE};
use sublet_core::statistics::Route;
use sublet_runtime::api::Result;
use sublet_runtime::cache::{Cache, Notice};
use sublet_runtime::server::{self, Request, Response, TlsAcceptor};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::statistics;
use crate::link::Link;

/// Any pod of the tenant can connect, and must not take the syncer's memory or file descriptors.
const CONNECTIONS: usize = 128;
const TOKEN_REVIEW: Resource = Resource::new("authentication.k8s.io/v1", "TokenReview", "tokenreviews");
const ACCESS_REVIEW: Resource = Resource::new("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews");

/// The mirrored nodes' names, by their ClusterIPs.
type Nodes = Arc<Mutex<HashMap<IpAddr, String>>>;

/// It has a cache of its own, since the engine's do not exist on a standby.
pub async fn serve(link: Arc<Link>, listener: TcpListener, tls: TlsAcceptor, stop: CancellationToken) {
    let (nodes, host) = (Nodes::default(), link.host.clone());
    let (labels, noted) = (format!("{}={ROLE}", names::ROLE), nodes.clone());
    let follow = Box::new(move |notice: Notice<'_>| note(&noted, notice));
    let services = Cache::new(SERVICE, link.settings.id.as_str(), &labels, Keep::Whole, follow);
    let handler = move |request: Request| {
        let routed = route(link.clone(), nodes.clone(), request);
        async {
            let mut response = routed.await;
            // Prometheus would keep a connection open for each node and path.
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            response
        }
    };
    tokio::select! {
        () = services.run(&host) => {}
        () = server::serve_at_most(CONNECTIONS, listener, Some(tls), stop, handler) => {}
    }
}

fn note(nodes: &Nodes, notice: Notice<'_>) {
    let (Notice::Changed(service) | Notice::Removed(service)) = notice else { return };
    let (node, mut nodes) = (service.annotation(names::NAME).unwrap_or_default(), nodes.lock());
    nodes.retain(|_, known| known != node);
    if let (Notice::Changed(_), Ok(address)) = (notice, service.text("spec.clusterIP").parse()) {
        nodes.insert(address, node.to_owned());
    }
}

async fn route(link: Arc<Link>, nodes: Nodes, request: Request) -> Response {
    let Some(route) = Route::of(request.uri().path()).filter(|_| request.method() == http::Method::GET) else {
        return server::failure(404, "at this address a node serves only its metrics, /stats/summary and /pods");
    };
    let Some(token) = server::bearer_token(request.headers()).map(str::to_owned) else {
        return server::failure(401, "Unauthorized");
    };
    if !link.scrapes.admits_call(Instant::now()) {
        return crate::meter::refuse(request).await;
    }
    let Some(address) = dialed(request.headers()) else {
        return server::failure(400, "the Host header must be the node's first InternalIP");
    };
    let answered = Box::pin(answer(&link, &nodes, &token, address, route)).await;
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

async fn answer(link: &Link, nodes: &Nodes, token: &str, address: IpAddr, route: Route) -> Result<Response> {
    let identity = review(link, TOKEN_REVIEW, json!({"token": token})).await?;
    if !identity.is("status.authenticated") {
        return Ok(server::failure(401, "Unauthorized"));
    }
    let Some(node) = nodes.lock().get(&address).cloned() else {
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
            return statistics::answer(link, &node, route).await;
        }
    }
    Ok(server::failure(403, &format!("{user} cannot get nodes/{}", route.subresources().join(" or nodes/"))))
}
