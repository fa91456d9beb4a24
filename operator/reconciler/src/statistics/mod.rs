//! Serves each syncer its own tenant's share of what a kubelet reports. Nothing is read or held unless one asks.

mod kubelet;
mod memory;
mod pools;
mod replicas;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use http::header::AUTHORIZATION;
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use sublet_core::names::{TENANT, hash};
use sublet_core::resource::{Key, NODE, POD};
use sublet_core::statistics::{OPERATOR_PATH, Route, Shares, bearer_token};
use sublet_runtime::api::{self, Api, Filter};
use sublet_runtime::lines;
use sublet_runtime::server::{self, Request, Response};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use self::kubelet::Kubelets;
use self::memory::{Held, Memory};
use self::pools::Pools;
use self::replicas::Replicas;
use crate::kinds::Kind;
use crate::pki::Keys;
use crate::store::Store;

/// How long one read, or its failure, answers every tenant. metrics-server needs new figures every 15 s.
const INTERVAL: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(15);
const RELAY_DEADLINE: Duration = Duration::from_secs(17);
const READS_AT_ONCE: usize = 8;
const MEMORY_FOR_EACH: usize = 64 << 20;
const MEMORY_FOR_ALL: usize = 256 << 20;
/// Header on a request that another replica has passed on, and that is not to be passed on again.
const RELAYED: &str = "sublet-relayed";

/// By workload namespace. A share is `None` if there was no memory for it.
type Divided = HashMap<String, Option<Arc<Held>>>;
type Reading = Shared<BoxFuture<'static, Option<Arc<Divided>>>>;

pub struct Statistics {
    api: Api,
    store: Arc<Store>,
    kubelets: Kubelets,
    pools: Pools,
    replicas: Arc<Replicas>,
    /// Reads run here, and not on the webhooks' thread.
    runtime: Handle,
    readings: Mutex<HashMap<(String, Route), Reading>>,
    reads: Semaphore,
    memory: Arc<Memory>,
}

impl Statistics {
    pub fn new(api: Api, store: Arc<Store>, runtime: Handle) -> Self {
        let (kubelets, replicas) =
            (Kubelets::new(api.clone(), &store.install), Replicas::watch(api.clone(), store.clone()));
        let (reads, memory) = (Semaphore::new(READS_AT_ONCE), Memory::new(MEMORY_FOR_EACH, MEMORY_FOR_ALL));
        Self {
            api,
            store,
            kubelets,
            pools: Pools::default(),
            replicas,
            runtime,
            readings: Mutex::default(),
            reads,
            memory,
        }
    }

    pub async fn answer(self: Arc<Self>, request: Request) -> Response {
        let (head, _) = request.into_parts();
        let Some((id, node, route)) = parse(head.uri.path()) else { return server::failure(404, "not found") };
        let Some(token) = server::bearer_token(&head.headers).filter(|token| self.is_syncer(&id, token)) else {
            return server::failure(401, "the token is not that of this tenant's syncer");
        };
        match Box::pin(self.may_read(&id, &node)).await {
            Ok(true) => {}
            Ok(false) => return server::failure(404, "this tenant has no such node"),
            Err(error) => return server::failure(503, &error.to_string()),
        }
        if !head.headers.contains_key(RELAYED)
            && let Some(response) = Box::pin(self.relay(&node, head.uri.path(), token)).await
        {
            return response;
        }
        let Some(shares) = self.reading(node, route).await else {
            return server::failure(502, "cannot read the kubelet");
        };
        match shares.get(&id).or_else(|| shares.get(Shares::COMMON)).cloned().flatten() {
            Some(share) => lines::reply("text/plain", share.parts()),
            None => server::failure(429, "there is no memory for this tenant's share"),
        }
    }

    fn is_syncer(&self, id: &str, token: &str) -> bool {
        let secret = self.store.get::<Secret>(&Key::new(&self.store.install.namespace, id));
        let keys = Keys::of(secret.filter(|secret| secret.label(TENANT) == Some(id)));
        let key = keys.get("client.key");
        // Hashes are compared, so that the time taken tells nothing of the token.
        !key.is_empty() && hash(&[token]) == hash(&[&bearer_token(key)])
    }

    /// Whether the node is in the tenant's pool, or has left it and still has pods of the tenant's.
    async fn may_read(&self, id: &str, name: &str) -> api::Result<bool> {
        let Some(node) = self.store.json(&NODE.at("", name)) else { return Ok(false) };
        if self.pools.has(&self.store, id, &node) {
            return Ok(true);
        }
        let fields = format!("spec.nodeName={name}");
        Ok(!self.api.list(POD, id, Filter::fields(&fields)).await?.is_empty())
    }

    /// The answer of the replica that reads this node. `None` if it is this one, or that one is down.
    async fn relay(&self, node: &str, path: &str, token: &str) -> Option<Response> {
        let reader = self.replicas.reader_of(node)?;
        let request = http::Request::get(path).header(AUTHORIZATION, format!("Bearer {token}")).header(RELAYED, "true");
        let reply = timeout(RELAY_DEADLINE, reader.send(request.body(Vec::new()))).await.ok()?;
        Some(lines::relay(reply.ok()?, Shares::LIMIT))
    }

    fn reading(self: &Arc<Self>, node: String, route: Route) -> Reading {
        let mut readings = self.readings.lock();
        let reading = readings.entry((node.clone(), route)).or_insert_with(|| {
            let read = self.runtime.spawn(self.clone().read_for_an_interval(node, route));
            read.map(|finished| finished.ok().flatten()).boxed().shared()
        });
        reading.clone()
    }

    async fn read_for_an_interval(self: Arc<Self>, node: String, route: Route) -> Option<Arc<Divided>> {
        let read = timeout(DEADLINE, Box::pin(self.read(&node, route))).await;
        let shares = read.unwrap_or_else(|elapsed| Err(elapsed.into()));
        if let Err(error) = &shares {
            tracing::warn!(%node, path = route.path(), error = %format!("{error:#}"), "cannot read a kubelet");
        }
        tokio::spawn(async move {
            sleep(INTERVAL).await;
            self.readings.lock().remove(&(node, route));
        });
        shares.ok().map(Arc::new)
    }

    async fn read(&self, node: &str, route: Route) -> anyhow::Result<Divided> {
        let _turn = self.reads.acquire().await?;
        Ok(self.memory.hold_all(self.kubelets.read(node, route).await?))
    }
}

/// The tenant, the node and the route.
fn parse(path: &str) -> Option<(String, String, Route)> {
    let (id, rest) = path.strip_prefix(OPERATOR_PATH)?.split_once('/')?;
    let (node, route) = rest.split_at(rest.find('/')?);
    Some((id.to_owned(), node.to_owned(), Route::of(route).filter(|route| *route != Route::Pods)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_syncer_can_ask_only_for_the_routes_with_statistics() {
        let asked = parse("/kubelets/sublet-a/node1/metrics/resource");
        assert_eq!(asked, Some(("sublet-a".to_owned(), "node1".to_owned(), Route::Resource)));
        for route in ["", "/pods", "/logs", "/metrics/../pods"] {
            assert_eq!(parse(&format!("/kubelets/sublet-a/node1{route}")), None);
        }
    }
}
