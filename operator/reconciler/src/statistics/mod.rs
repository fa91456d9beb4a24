//! Serves each syncer its own tenant's share of what a kubelet reports. Nothing is read or held unless one asks.

mod kubelet;

use std::collections::HashMap;
use std::future::ready;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, Stream, stream};
use http::HeaderMap;
use http::header::AUTHORIZATION;
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use sublet_core::names::{TENANT, hash};
use sublet_core::resource::{Key, NODE};
use sublet_core::statistics::{OPERATOR_PATH, Route, Shares, bearer_token};
use sublet_runtime::api::Api;
use sublet_runtime::lines;
use sublet_runtime::server::{self, Request, Response};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use self::kubelet::Kubelets;
use crate::kinds::Kind;
use crate::pki::Keys;
use crate::store::Store;

/// How long one read, or its failure, answers every tenant. metrics-server needs new figures every 15 s.
const INTERVAL: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(15);
/// How long a syncer may take over its reply.
const REPLY_DEADLINE: Duration = Duration::from_secs(30);
const READS_AT_ONCE: usize = 8;
/// The bytes of all shares that are held.
const MEMORY: usize = 256 << 20;

struct Held {
    shares: Shares,
    _memory: OwnedSemaphorePermit,
}

type Reading = Shared<BoxFuture<'static, Option<Arc<Held>>>>;

pub struct Statistics {
    store: Arc<Store>,
    kubelets: Kubelets,
    /// Reads run here, and not on the webhooks' thread.
    runtime: Handle,
    readings: Mutex<HashMap<(String, Route), Reading>>,
    reads: Semaphore,
    memory: Arc<Semaphore>,
}

impl Statistics {
    pub fn new(api: Api, store: Arc<Store>, runtime: Handle) -> Self {
        let kubelets = Kubelets::new(api, &store.install);
        let (reads, memory) = (Semaphore::new(READS_AT_ONCE), Arc::new(Semaphore::new(MEMORY)));
        Self { store, kubelets, runtime, readings: Mutex::default(), reads, memory }
    }

    pub async fn answer(self: Arc<Self>, request: Request) -> Response {
        let Some((id, node, route)) = parse(request.uri().path()) else { return server::failure(404, "not found") };
        if !self.is_syncer(&id, request.headers()) {
            return server::failure(401, "the token is not that of this tenant's syncer");
        } else if self.store.json(&NODE.at("", &node)).is_none() {
            return server::failure(404, "there is no such node");
        }
        let Some(held) = self.reading(node, route).await else {
            return server::failure(502, "cannot read the kubelet");
        };
        lines::reply("text/plain", runs(held, id))
    }

    fn is_syncer(&self, id: &str, headers: &HeaderMap) -> bool {
        let secret = self.store.get::<Secret>(&Key::new(&self.store.install.namespace, id));
        let keys = Keys::of(secret.filter(|secret| secret.label(TENANT) == Some(id)));
        let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        let key = keys.get("client.key");
        // Hashes are compared, so that the time taken tells nothing of the token.
        !key.is_empty() && hash(&[given.unwrap_or_default()]) == hash(&[&bearer_token(key)])
    }

    fn reading(self: &Arc<Self>, node: String, route: Route) -> Reading {
        let mut readings = self.readings.lock();
        let reading = readings.entry((node.clone(), route)).or_insert_with(|| {
            let read = self.runtime.spawn(self.clone().read_for_an_interval(node, route));
            read.map(|finished| finished.ok().flatten()).boxed().shared()
        });
        reading.clone()
    }

    async fn read_for_an_interval(self: Arc<Self>, node: String, route: Route) -> Option<Arc<Held>> {
        let read = timeout(DEADLINE, Box::pin(self.read(&node, route))).await;
        let held = read.unwrap_or_else(|elapsed| Err(elapsed.into()));
        if let Err(error) = &held {
            tracing::warn!(%node, path = route.path(), error = %format!("{error:#}"), "cannot read a kubelet");
        }
        tokio::spawn(async move {
            sleep(INTERVAL).await;
            self.readings.lock().remove(&(node, route));
        });
        held.ok().map(Arc::new)
    }

    async fn read(&self, node: &str, route: Route) -> anyhow::Result<Held> {
        let _turn = self.reads.acquire().await?;
        let shares = self.kubelets.read(node, route).await?;
        let memory = self.memory.clone().try_acquire_many_owned(u32::try_from(shares.size())?);
        Ok(Held { shares, _memory: memory.context("the replies of other nodes fill the memory for them")? })
    }
}

/// One tenant's share. The stream does not own it, or a scraper that stops reading would keep memory from all others.
fn runs(held: Arc<Held>, id: String) -> impl Stream<Item = io::Result<String>> + Send + 'static {
    let lent = Arc::downgrade(&held);
    let (in_use, dropped) = oneshot::channel::<()>();
    tokio::spawn(async move {
        let _ = timeout(REPLY_DEADLINE, dropped).await;
        drop(held);
    });
    stream::try_unfold((0_usize, in_use), move |(position, in_use)| {
        let Some(held) = lent.upgrade() else { return ready(Err(io::Error::from(io::ErrorKind::TimedOut))) };
        let next = held.shares.run_from(position, &id).map(|(run, after)| (run.to_owned(), (after, in_use)));
        ready(Ok(next))
    })
}

/// The tenant, the node and the route.
fn parse(path: &str) -> Option<(String, String, Route)> {
    let (id, rest) = path.strip_prefix(OPERATOR_PATH)?.split_once('/')?;
    let (node, route) = rest.split_at(rest.find('/')?);
    Some((id.to_owned(), node.to_owned(), Route::of(route).filter(|route| *route != Route::Pods)?))
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_reply_frees_its_memory_when_it_ends_or_is_not_read() {
        let memory = Arc::new(Semaphore::new(1));
        let reply = |permit: OwnedSemaphorePermit| {
            let mut shares = Shares::default();
            shares.add("machine_cpu_cores 2");
            runs(Arc::new(Held { shares, _memory: permit }), "sublet-a".to_owned()).boxed()
        };
        let mut read = reply(memory.clone().acquire_owned().await.unwrap());
        assert_eq!(read.next().await.unwrap().unwrap(), "machine_cpu_cores 2\n");
        assert!(read.next().await.is_none());

        let freed = timeout(REPLY_DEADLINE / 2, memory.clone().acquire_owned()).await.unwrap().unwrap();
        let mut stalled = reply(freed);
        assert!(timeout(REPLY_DEADLINE * 2, memory.acquire()).await.is_ok());
        assert!(stalled.next().await.unwrap().is_err());
    }

    #[test]
    fn a_syncer_can_ask_only_for_the_routes_with_statistics() {
        let asked = parse("/kubelets/sublet-a/node1/metrics/resource");
        assert_eq!(asked, Some(("sublet-a".to_owned(), "node1".to_owned(), Route::Resource)));
        for route in ["", "/pods", "/logs", "/metrics/../pods"] {
            assert_eq!(parse(&format!("/kubelets/sublet-a/node1{route}")), None);
        }
    }
}
