//! A connection to a sleeping tenant's backend: it is held until a pod is Ready, and then spliced byte for byte.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::names::SERVICE_NAME;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::access::{Access, Party};
use super::request::{self, Client};
use crate::backends::Backend;

/// For one tenant, held or spliced.
pub const CONNECTIONS: usize = 256;
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const HOLD: Duration = Duration::from_mins(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A network plugin opens a new pod a moment after it is Ready, and one with no probe may not listen yet.
const CONNECT_RETRY: Duration = Duration::from_millis(100);
const LONGEST_SPLICE: Duration = Duration::from_hours(1);
/// The host's proxies go on sending connections for a while after the EndpointSlice has gone.
const LINGER: Duration = Duration::from_secs(30);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const DRAIN_LIMIT: u64 = 8 << 20;

/// A Ready pod behind a Service's port.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub service: String,
    port: String,
    pub pod: String,
    address: SocketAddr,
}

/// By the name of their EndpointSlice.
pub type Targets = BTreeMap<String, Vec<Target>>;

/// What one tenant's listeners and connections share.
pub struct Tenant {
    /// The workload namespace.
    pub namespace: String,
    pub access: Arc<Access>,
    pub on_request: Box<dyn Fn() + Send + Sync>,
    pub last_request: Mutex<Option<Timestamp>>,
    pub targets: watch::Sender<Targets>,
    /// The tenant's own limit on connections, and the operator's.
    pub limits: [Arc<Semaphore>; 2],
}

pub fn targets(slice: &Value) -> Vec<Target> {
    let target = |endpoint: &Value, port: &Value| {
        let address =
            SocketAddr::new(endpoint.texts("addresses").next()?.parse().ok()?, port.int("port")?.try_into().ok()?);
        let (service, pod) = (slice.label(SERVICE_NAME)?.into(), endpoint.text("targetRef.name").into());
        Some(Target { service, port: port.text("name").into(), pod, address })
    };
    let ready = slice.items("endpoints").iter().filter(|endpoint| endpoint.is("conditions.ready"));
    ready.flat_map(|endpoint| slice.items("ports").iter().filter_map(move |port| target(endpoint, port))).collect()
}

/// Accepts connections until a while after `closed`. Those that it has accepted stay.
pub async fn accept(listener: TcpListener, tenant: Arc<Tenant>, backend: Backend, closed: CancellationToken) {
    let accept = async {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(CONNECT_RETRY).await;
                continue;
            };
            let permits = tenant.limits.clone().map(Semaphore::try_acquire_owned);
            if permits.iter().any(Result::is_err) {
                let reply = request::unavailable("Too many requests are waiting for this site to wake.");
                let _ = stream.into_std().and_then(|mut stream| stream.write_all(reply.as_bytes()));
                continue;
            }
            let (tenant, backend, may_wake) = (tenant.clone(), backend.clone(), !closed.is_cancelled());
            tokio::spawn(async move {
                if let Err(error) = Box::pin(tenant.receive(stream, &backend, may_wake)).await {
                    tracing::debug!(%error, service = backend.service, "a request to a sleeping tenant failed");
                }
                drop(permits);
            });
        }
    };
    let close = async {
        closed.cancelled().await;
        sleep(LINGER).await;
    };
    tokio::select! { () = accept => {}, () = close => {} }
}

impl Tenant {
    fn ready(&self, backend: &Backend) -> Vec<Target> {
        let is_its = |target: &&Target| target.service == backend.service && target.port == backend.port;
        self.targets.borrow().values().flatten().filter(is_its).cloned().collect()
    }

    fn wake(&self) {
        // The status keeps whole seconds, and must not put this request before one to sleep in the same second.
        let time = Timestamp::from_second(Timestamp::now().as_second() + 1).ok();
        if std::mem::replace(&mut *self.last_request.lock(), time) != time {
            (self.on_request)();
        }
    }

    async fn receive(&self, mut stream: TcpStream, backend: &Backend, may_wake: bool) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let callers = self.access.callers(stream.peer_addr()?.ip().to_canonical()).await?;
        if !self.access.may_wake(&callers, &self.namespace).await? {
            return Err(io::Error::other("no NetworkPolicy of the tenant admits the caller"));
        }
        let mut bytes = Vec::new();
        let client = timeout(HEAD_TIMEOUT, request::read_head(&mut stream, &mut bytes)).await??;
        // The tenant's own pods still call each other while it falls asleep.
        if may_wake && client != Client::Probe && !callers.iter().any(|caller| caller.is_in(&self.namespace)) {
            self.wake();
        }
        let is_ready = !self.ready(backend).is_empty();
        if client == Client::Browser && !is_ready {
            return refuse(stream, &request::waiting_page()).await;
        } else if client == Client::Probe && !is_ready {
            return refuse(stream, &request::unavailable("This site is asleep, and probes do not wake it.")).await;
        }
        // The application must not act on a request whose client has given up.
        let hung_up = async { while request::read_more(&mut stream, &mut bytes).await.is_ok() {} };
        let onward = tokio::select! {
            biased;
            () = hung_up => return Ok(()),
            onward = timeout(HOLD, self.connect(&callers, backend)) => onward,
        };
        let why = match onward {
            Ok(Some(mut onward)) => {
                onward.set_nodelay(true)?;
                onward.write_all(&bytes).await?;
                drop(bytes);
                let splice = tokio::io::copy_bidirectional(&mut stream, &mut onward);
                return timeout(LONGEST_SPLICE, splice).await?.map(drop);
            }
            Ok(None) => "This site is awake, but the request may not be passed on to it.",
            Err(_) => "This site is slow to wake.",
        };
        if client == Client::Opaque { Ok(()) } else { refuse(stream, &request::unavailable(why)).await }
    }

    /// Waits for a Ready pod. `None` if the callers may reach none of those that there are.
    async fn connect(&self, callers: &[Party], backend: &Backend) -> Option<TcpStream> {
        let mut changes = self.targets.subscribe();
        loop {
            let targets = self.ready(backend);
            if targets.is_empty() {
                changes.changed().await.ok()?;
                continue;
            }
            let mut are_all_closed = true;
            for Target { pod, address, .. } in targets {
                let verdict = self.access.may_reach(callers, &self.namespace, &pod, address).await.ok();
                are_all_closed &= verdict == Some(false);
                if verdict == Some(true)
                    && let Ok(Ok(onward)) = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await
                {
                    return Some(onward);
                }
            }
            if are_all_closed {
                return None;
            }
            sleep(CONNECT_RETRY).await;
        }
    }
}

async fn refuse(mut stream: TcpStream, reply: &str) -> io::Result<()> {
    stream.write_all(reply.as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with a body unread would reset the connection, and the reply with it.
    timeout(DRAIN_TIMEOUT, tokio::io::copy(&mut stream.take(DRAIN_LIMIT), &mut tokio::io::sink())).await?.map(drop)
}
