//! What the syncer serves to the tenant's API server, the only caller that this port's TLS admits.
//!
//! Everything here reads live, so it works before the engine has started, and on a standby.

mod audit;
mod components;
mod kubelet;
mod metrics;
pub mod scrapes;
mod services;
mod statistics;

use std::sync::Arc;

use sublet_core::kinds::SERVICE_WEBHOOK_PATH;
use sublet_core::kinds::component_metrics::{GROUP, VERSION};
use sublet_core::statistics::Route;
use sublet_runtime::admission;
use sublet_runtime::server::{self, Request, Response};

use crate::link::Link;

pub async fn route(link: Arc<Link>, request: Request) -> Response {
    if let Some(route) = Route::of(request.uri().path()) {
        return Box::pin(statistics::proxied(&link, request, route)).await;
    }
    let is_scrape = request.uri().path().split('/').nth(2) == Some(GROUP) && request.uri().path().ends_with("/metrics");
    let meter = if is_scrape { &link.scrapes } else { &link.calls };
    if !meter.admits_call(std::time::Instant::now()) {
        return crate::meter::refuse(request).await;
    }
    let (path, query) = (request.uri().path().to_owned(), request.uri().query().unwrap_or_default().to_owned());
    match path.split('/').skip(1).collect::<Vec<_>>()[..] {
        _ if path == SERVICE_WEBHOOK_PATH => admission::serve(request, |request| services::admit(&link, request)).await,
        _ if path == sublet_core::activity::ROUTE => audit::record(&link, request).await,
        [route @ ("containerLogs" | "exec" | "attach"), namespace, pod, container] => {
            kubelet::relay(&link, request, route, (namespace, pod), Some(container)).await
        }
        ["portForward", namespace, pod] => kubelet::relay(&link, request, "portForward", (namespace, pod), None).await,
        ["apis", "metrics.k8s.io", "v1beta1", ref rest @ ..] => metrics::answer(&link, rest, &query).await,
        ["apis", GROUP, VERSION, ref rest @ ..] => components::answer(&link, rest).await,
        _ => server::failure(404, "a tenant's nodes serve only logs, exec, attach, port-forward and statistics"),
    }
}
