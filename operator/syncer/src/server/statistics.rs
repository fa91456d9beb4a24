//! The kubelet's metrics, summary and pods. The operator reads the node, and gives this syncer only its tenant's share.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use serde_json::json;
use sublet_core::resource::POD;
use sublet_core::statistics::{OPERATOR_PATH, Route, Shares, Translator};
use sublet_runtime::api::{Filter, Result};
use sublet_runtime::lines;
use sublet_runtime::server::{self, Request, Response};
use tokio::time::timeout;

use crate::link::Link;

/// Longer than the operator waits for a kubelet.
const DEADLINE: Duration = Duration::from_secs(20);

/// For `nodes/NAME/proxy`, which the tenant's API server has authorized.
pub async fn proxied(link: &Link, request: Request, route: Route) -> Response {
    if !link.scrapes.admits_call(Instant::now()) {
        return crate::meter::refuse(request).await;
    }
    let Some(node) = proxied_node(request.headers()) else {
        return server::failure(400, "the request did not come through a node's proxy");
    };
    answer(link, &node, route).await.unwrap_or_else(|error| server::failure(503, &error.to_string()))
}

/// All mirrors have one address for the API server, which passes on the path that it was asked for.
fn proxied_node(headers: &HeaderMap) -> Option<String> {
    let path = headers.get("x-forwarded-uri")?.to_str().ok()?;
    let (target, _) = path.strip_prefix("/api/v1/nodes/")?.split_once('/')?;
    match target.split(':').collect::<Vec<_>>()[..] {
        [name] | [name, _] | [_, name, _] => Some(name.to_owned()),
        _ => None,
    }
}

pub async fn answer(link: &Link, node: &str, route: Route) -> Result<Response> {
    // The cache leaves out fields that the route `/pods` shows.
    let cache = link.pods.lock().upgrade().filter(|cache| cache.is_current() && route != Route::Pods);
    let pods = match cache.map(|cache| cache.find(node)) {
        Some(pods) => pods,
        None => link.tenant.list(POD, "", Filter::fields(&format!("spec.nodeName={node}"))).await?,
    };
    if route == Route::Pods {
        return Ok(server::json(200, &json!({"apiVersion": "v1", "kind": "PodList", "metadata": {}, "items": pods})));
    }
    let mut translator = Translator::new(route, &link.settings.id, &pods);
    drop(pods);
    let Some((operator, token)) = link.operator.get() else {
        return Ok(server::failure(503, "the syncer has no address for the operator"));
    };
    let request = http::Request::get(format!("{OPERATOR_PATH}{}/{node}{}", link.settings.id, route.path()));
    let request = request.header(AUTHORIZATION, format!("Bearer {token}")).body(Vec::new());
    let Ok(reply) = timeout(DEADLINE, operator.send(request)).await else {
        return Ok(server::failure(504, "the operator on the host did not answer in time"));
    };
    let reply = reply?;
    if !reply.status().is_success() {
        return Ok(refusal(node, reply.status()));
    }
    let parts = lines::read(reply.into_body(), Shares::LIMIT)
        .map(move |line| line.map(|line| translator.line(&line).unwrap_or_default()));
    Ok(lines::reply(route.content_type(), parts.chain(stream::iter([Ok(route.ending().to_owned())]))))
}

fn refusal(node: &str, status: StatusCode) -> Response {
    match status.as_u16() {
        404 => server::failure(404, &format!("this cluster has no node {node:?} of the host's")),
        429 => server::failure(429, "the operator on the host has no memory left for this cluster's statistics"),
        _ => {
            let message = format!("the operator on the host answers {status} for this kubelet; its log may say why");
            server::failure(502, &message)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxied_node_may_have_a_scheme_and_a_port() {
        for target in ["node1", "node1:10250", "https:node1:10250"] {
            let mut headers = HeaderMap::new();
            headers.insert("x-forwarded-uri", format!("/api/v1/nodes/{target}/proxy/pods").parse().unwrap());
            assert_eq!(proxied_node(&headers).as_deref(), Some("node1"));
        }
    }
}
