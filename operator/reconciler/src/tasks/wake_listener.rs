//! The port that stands in for a sleeping tenant's API server.
//!
//! It terminates TLS, for two reasons: only the request distinguishes a user from a probe or from polling, and Go gives
//! a handshake 10 s, which a PV may need just to attach. Having read the request it cannot pass the connection on, so
//! it holds the request until the API server is up, and then redirects it to the same URL. From then on connections are
//! spliced unread. The operator never acts for a client.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use http::header::{HeaderValue, LOCATION, USER_AGENT};
use http_body_util::{BodyExt, Limited};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use jiff::Timestamp;
use parking_lot::Mutex;
use sublet_core::activity;
use sublet_runtime::api::{Api, Credentials};
use sublet_runtime::server::{self, Request, Response};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

use crate::tenant_client::Connect;

/// Below the kernel's ephemeral port range.
const PORTS: Range<u16> = 20_000..30_000;
/// OpenShift keeps these for its machine configuration server, and blocks them.
const BLOCKED: [u16; 2] = [22_623, 22_624];
/// Further connections to one tenant wait in the kernel.
const CONNECTIONS: usize = 64;
const STEP_DEADLINE: Duration = Duration::from_secs(10);
const PROBE_PERIOD: Duration = Duration::from_millis(100);
const HOLD: Duration = Duration::from_mins(2);
/// The host's proxies go on sending connections for a while after the EndpointSlice has gone.
const LINGER: Duration = Duration::from_secs(30);
const BODY_LIMIT: usize = 8 << 20;

/// What a plan wants of a tenant's listener.
pub enum Listen {
    /// Hold requests, and answer with the API server's certificate, until one that is starting turns out to be ready.
    Hold(Credentials, Option<Starting>),
    /// Pass connections on to the API server, if one is Ready.
    Forward(Option<SocketAddr>),
    /// The same, for as long as the host's proxies still send any.
    Close(Option<SocketAddr>),
}

/// An API server whose pod is not Ready yet.
pub struct Starting {
    pub address: SocketAddr,
    pub credentials: Credentials,
}

/// It closes a while after it is dropped. Spliced connections stay, except the syncer's.
pub struct WakeListener {
    pub port: u16,
    shared: Arc<Shared>,
    probe: Mutex<Option<(SocketAddr, AbortOnDropHandle<()>)>>,
    _open: DropGuard,
}

struct Shared {
    on_request: Box<dyn Fn() + Send + Sync>,
    last_request: Mutex<Option<Timestamp>>,
    /// As PEM it takes far less memory than a TLS server does.
    identity: Mutex<Credentials>,
    api_server: watch::Sender<Option<SocketAddr>>,
}

impl WakeListener {
    /// Takes the first free port from one that `seed` picks: the same port after a restart spares the host a write.
    pub async fn open(
        seed: &str,
        on_request: impl Fn() + Send + Sync + 'static,
        is_syncer: impl Fn(IpAddr) -> bool + Send + Sync + 'static,
        close: CancellationToken,
    ) -> io::Result<Self> {
        let mut ports =
            candidates(seed.bytes().fold(0, |seed: usize, byte| seed.wrapping_mul(31).wrapping_add(byte.into())));
        let (port, listener) = loop {
            let port = ports.next().ok_or(io::ErrorKind::AddrInUse)?;
            match server::listen(port).await {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                listener => break (port, listener?),
            }
        };
        let shared = Arc::new(Shared::new(on_request));
        tokio::spawn(accept(listener, shared.clone(), is_syncer, close.clone()));
        Ok(Self { port, shared, probe: Mutex::default(), _open: close.drop_guard() })
    }

    pub fn last_request(&self) -> Option<Timestamp> {
        *self.shared.last_request.lock()
    }

    pub fn set(&self, listen: &Listen, connect: &Connect) {
        let (api_server, starting) = match listen {
            Listen::Hold(identity, starting) => {
                self.shared.identity.lock().clone_from(identity);
                (None, starting.as_ref())
            }
            Listen::Forward(api_server) | Listen::Close(api_server) => (*api_server, None),
        };
        let mut probe = self.probe.lock();
        if probe.as_ref().zip(starting).is_some_and(|((probed, _), starting)| *probed == starting.address) {
            return;
        }
        self.shared.api_server.send_replace(api_server);
        *probe = starting.and_then(|Starting { address, credentials }| {
            let api = connect(&format!("https://{address}"), "kubernetes", credentials).ok()?;
            let task = tokio::spawn(follow_readiness(self.shared.clone(), api, *address));
            Some((*address, AbortOnDropHandle::new(task)))
        });
    }
}

/// The kubelet probes only once a second, and the pod's status comes later still.
async fn follow_readiness(shared: Arc<Shared>, api: Api, address: SocketAddr) {
    let api = api.with_limits(STEP_DEADLINE, 64 << 10);
    let follow = async {
        loop {
            let is_ready = api.get_path("/readyz").await.is_ok();
            shared.api_server.send_replace(is_ready.then_some(address));
            sleep(if is_ready { PROBE_PERIOD * 10 } else { PROBE_PERIOD }).await;
        }
    };
    let _: Result<(), _> = timeout(HOLD, follow).await;
    shared.api_server.send_replace(None);
}

fn candidates(seed: usize) -> impl Iterator<Item = u16> {
    PORTS.cycle().skip(seed % PORTS.len()).take(PORTS.len()).filter(|port| !BLOCKED.contains(port))
}

async fn accept(
    listener: TcpListener,
    shared: Arc<Shared>,
    is_syncer: impl Fn(IpAddr) -> bool,
    closed: CancellationToken,
) {
    let ended = CancellationToken::new();
    let permits = Arc::new(Semaphore::new(CONNECTIONS));
    let accept = async {
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((stream, peer)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            // The syncer's watches would take the users' places, and go through the operator for ever. They resume.
            let (permit, cut) = if is_syncer(peer.ip().to_canonical()) {
                (None, ended.clone())
            } else {
                (Some(permit), CancellationToken::new())
            };
            let shared = shared.clone();
            tokio::spawn(async move {
                if let Some(Err(error)) = cut.run_until_cancelled(Box::pin(shared.receive(stream))).await {
                    tracing::debug!(%error, "a connection to a sleeping tenant failed");
                }
                drop(permit);
            });
        }
    };
    let close = async {
        closed.cancelled().await;
        sleep(LINGER).await;
    };
    tokio::select! { () = accept => {}, () = close => {} }
    ended.cancel();
}

impl Shared {
    fn new(on_request: impl Fn() + Send + Sync + 'static) -> Self {
        let (last_request, identity, api_server) = Default::default();
        Self { on_request: Box::new(on_request), last_request, identity, api_server }
    }

    async fn receive(&self, mut stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let api_server = *self.api_server.borrow();
        if let Some(api_server) = api_server {
            let mut onward = timeout(STEP_DEADLINE, TcpStream::connect(api_server)).await??;
            onward.set_nodelay(true)?;
            return tokio::io::copy_bidirectional(&mut stream, &mut onward).await.map(drop);
        }
        let Credentials { certificate, key, .. } = self.identity.lock().clone();
        let handshake = server::tls(&certificate, &key, None)?.accept(stream);
        self.serve(timeout(STEP_DEADLINE, handshake).await??).await.map_err(io::Error::other)
    }

    async fn serve(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> hyper::Result<()> {
        let service = service_fn(|request| async { Ok::<_, Infallible>(self.answer(request).await) });
        let mut builder = http1::Builder::new();
        builder.keep_alive(false).timer(TokioTimer::new()).header_read_timeout(STEP_DEADLINE);
        builder.serve_connection(TokioIo::new(stream), service).await
    }

    async fn answer(&self, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let (target, agent) =
            (head.uri.to_string(), head.headers.get(USER_AGENT).and_then(|agent| agent.to_str().ok()));
        // The redirect must not lead to another server.
        let is_local = target.starts_with('/') && !target.starts_with("//") && !target.contains('\\');
        let Some(location) = HeaderValue::from_str(&target).ok().filter(|_| is_local) else {
            return server::failure(400, "the request's target is not a path");
        };
        let wakes = activity::wakes(agent.unwrap_or_default(), head.method.as_str(), &target);
        if wakes {
            let now = Timestamp::now();
            if self.last_request.lock().replace(now).map(Timestamp::as_second) != Some(now.as_second()) {
                (self.on_request)();
            }
        }
        // Closing with a body unread would reset the connection, and the reply with it.
        let mut body = Limited::new(body, BODY_LIMIT);
        let _ = timeout(STEP_DEADLINE, async { while let Some(Ok(_)) = body.frame().await {} }).await;
        if !wakes {
            return server::failure(503, "this virtual cluster is asleep or starting, and polling does not wake it");
        } else if timeout(HOLD, self.api_server.subscribe().wait_for(Option::is_some)).await.is_err() {
            return server::failure(503, "this virtual cluster is slow to wake: see the status of its VirtualCluster");
        }
        let mut redirect = server::text(307, "");
        redirect.headers_mut().insert(LOCATION, location);
        redirect
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// The reply, and whether the request woke the tenant, whose API server then comes up.
    async fn ask(request: &str) -> (String, bool) {
        let requested = Arc::new(tokio::sync::Notify::new());
        let notified = requested.clone();
        let shared = Shared::new(move || notified.notify_one());
        let (mut client, stream) = tokio::io::duplex(4096);
        let converse = async move {
            let mut reply = String::new();
            client.write_all(request.as_bytes()).await.unwrap();
            client.read_to_string(&mut reply).await.unwrap();
            reply
        };
        let wake = async {
            requested.notified().await;
            shared.api_server.send_replace(Some(([127, 0, 0, 1], 0).into()));
            std::future::pending::<()>().await;
        };
        let serve = async {
            tokio::select! { _ = shared.serve(stream) => {}, () = wake => {} }
        };
        let (reply, ()) = tokio::join!(converse, serve);
        (reply, shared.last_request.lock().is_some())
    }

    #[tokio::test]
    async fn only_the_syncers_connections_end_with_the_listener() {
        for is_syncer in [true, false] {
            let (api_server, listener) =
                (TcpListener::bind("127.0.0.1:0").await.unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
            let (shared, closed) = (Arc::new(Shared::new(|| {})), CancellationToken::new());
            shared.api_server.send_replace(api_server.local_addr().ok());
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            let accepting = tokio::spawn(accept(listener, shared, move |_| is_syncer, closed.clone()));
            let (mut server, _) = api_server.accept().await.unwrap();
            server.write_u8(1).await.unwrap();
            client.read_u8().await.unwrap();
            tokio::time::pause();
            closed.cancel();
            accepting.await.unwrap();
            tokio::time::resume();
            server.write_u8(2).await.unwrap();
            assert_eq!(client.read_u8().await.is_err(), is_syncer);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn requests_are_passed_on_for_as_long_as_a_starting_api_server_says_that_it_is_ready() {
        let (shared, address) = (Arc::new(Shared::new(|| {})), SocketAddr::from(([127, 0, 0, 1], 1)));
        let code = Arc::new(Mutex::new(500));
        let answer = code.clone();
        let api = Api::from_client(sublet_testing::client(move |_, _| (*answer.lock(), serde_json::json!({}))));
        let _probe = AbortOnDropHandle::new(tokio::spawn(follow_readiness(shared.clone(), api, address)));
        for (answer, wait, is_passed_on) in [(500, 2, false), (200, 2, true), (500, 2, false), (200, 200, false)] {
            *code.lock() = answer;
            sleep(Duration::from_secs(wait)).await;
            assert_eq!(shared.api_server.borrow().is_some(), is_passed_on, "{answer} for {wait} s");
        }
    }

    #[test]
    fn no_port_that_openshift_blocks_is_taken() {
        assert_eq!(candidates(2622).take(2).collect::<Vec<_>>(), [22_622, 22_625]);
    }

    #[tokio::test]
    async fn a_users_request_is_held_and_then_sent_round_again() {
        let (reply, woke) =
            ask("POST /api?a=b HTTP/1.1\r\nUser-Agent: kubectl/v1\r\nContent-Length: 2\r\n\r\n{}").await;
        assert!(woke && reply.starts_with("HTTP/1.1 307 ") && reply.contains("\r\nlocation: /api?a=b\r\n"), "{reply}");
    }

    #[tokio::test]
    async fn polling_and_nonsense_wake_nobody() {
        let (reply, woke) = ask("GET /api HTTP/1.1\r\nuser-agent: argocd-server/v3\r\n\r\n").await;
        assert!(!woke && reply.starts_with("HTTP/1.1 503 "), "{reply}");
        for request in ["hello\r\n\r\n", "GET //elsewhere.invalid/ HTTP/1.1\r\n\r\n"] {
            let (reply, woke) = ask(request).await;
            assert!(!woke && reply.starts_with("HTTP/1.1 400 "), "{reply}");
        }
    }
}
