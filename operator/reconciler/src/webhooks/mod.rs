//! The operator's admission webhooks on the host. Every replica serves them.

mod control_plane;
mod eviction;
mod state;
mod validation;
pub(crate) mod volumes;

use std::future::ready;
use std::sync::Arc;

pub use state::Webhooks;
use sublet_core::names::hash;
use sublet_runtime::admission::{review, serve};
use sublet_runtime::server::{self, Request, Response};

pub async fn route(webhooks: Arc<Webhooks>, request: Request) -> Response {
    let (path, store) = (request.uri().path().to_owned(), &webhooks.applier.store);
    let (route, token) = path.trim_start_matches('/').split_once('/').unwrap_or_default();
    // Hashes are compared, so that the time taken tells nothing of the token.
    match route {
        _ if hash(&[token]) != hash(&[&webhooks.token]) => server::failure(404, "not found"),
        "evict" => serve(request, |request| eviction::judge(&webhooks, request)).await,
        "settle" => serve(request, |request| eviction::replace_version_precondition(&webhooks, request)).await,
        "hold" => serve(request, |request| control_plane::judge(&webhooks, request)).await,
        "claim" => serve(request, |request| ready(validation::judge_hostnames(store, &request))).await,
        "bind" => review(request, |request| ready(volumes::judge(store, &request))).await,
        "validate" => serve(request, |request| validation::judge_spec(store, &webhooks.api, request)).await,
        _ => server::failure(404, "not found"),
    }
}
