//! A local port that is forwarded to a tenant's API. Each connection is forwarded separately, to whichever pod serves
//! at that moment, so the port outlives restarts of the control plane.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::api::Portforwarder;
use kube::client::UpgradeConnectionError;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::{self, TenantId};
use sublet_core::resource::{Key, POD};
use sublet_core::settings::API_PORT;
use sublet_runtime::api::{self, Api, Error, Filter};
use tokio::io::{copy, split};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::output;
use crate::sleep::wake_for_use;

/// How long a connection is held while no API server is ready.
const CONNECT_TIMEOUT: Duration = Duration::from_mins(1);
/// A sleeping tenant may have to pull its images, or wait for a new node.
const WAKE_TIMEOUT: Duration = Duration::from_mins(5);
const ATTEMPT: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_millis(500);

pub struct Tunnel {
    port: u16,
    task: JoinHandle<()>,
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Tunnel {
    /// Listens on this port of the loopback address, or on any for 0.
    pub async fn open(host: &Api, cluster: &Key, port: u16) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let listener = listener.with_context(|| format!("cannot listen on 127.0.0.1:{port}"))?;
        // A missing permission is reported now, and not later as a closed connection.
        dial(host, cluster, true).await?.abort();
        let port = listener.local_addr()?.port();
        Ok(Self { port, task: tokio::spawn(serve(listener, host.clone(), cluster.clone())) })
    }

    /// Forwards any local port to a port of one pod.
    pub async fn to_pod(host: &Api, pod: &Key, remote: u16) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on 127.0.0.1")?;
        let (pods, name) = (kube::Api::<Pod>::namespaced(host.client(), &pod.namespace), pod.name.clone());
        pods.portforward(&name, &[remote]).await.with_context(|| format!("cannot forward a port to {pod}"))?.abort();
        let port = listener.local_addr()?.port();
        let task = tokio::spawn(async move {
            while let Ok((local, _)) = listener.accept().await {
                let _ = local.set_nodelay(true);
                match pods.portforward(&name, &[remote]).await {
                    Ok(forwarder) => drop(tokio::spawn(relay(local, forwarder, remote))),
                    Err(error) => output::note(&format!("sublet: cannot forward a port to {name}: {error}")),
                }
            }
        });
        Ok(Self { port, task })
    }

    pub fn url(&self) -> String {
        api::url("127.0.0.1", self.port)
    }
}

async fn serve(listener: TcpListener, host: Api, cluster: Key) {
    loop {
        let Ok((local, _)) = listener.accept().await else {
            sleep(PAUSE).await;
            continue;
        };
        let (host, cluster) = (host.clone(), cluster.clone());
        tokio::spawn(async move {
            let _ = local.set_nodelay(true);
            match dial(&host, &cluster, false).await {
                // The client reports a broken connection itself.
                Ok(forwarder) => relay(local, forwarder, API_PORT).await,
                Err(error) => output::note(&format!("sublet: {error:#}")),
            }
        });
    }
}

/// Ends when either side does.
async fn relay(local: TcpStream, mut forwarder: Portforwarder, port: u16) {
    if let Some((remote, failure)) = forwarder.take_stream(port).zip(forwarder.take_error(port)) {
        let ((mut from_local, mut to_local), (mut from_remote, mut to_remote)) = (local.into_split(), split(remote));
        tokio::select! {
            _ = copy(&mut from_local, &mut to_remote) => {}
            _ = copy(&mut from_remote, &mut to_local) => {}
            Some(_) = failure => {}
        }
    }
    forwarder.abort();
}

async fn dial(host: &Api, cluster: &Key, is_first: bool) -> Result<Portforwarder> {
    let began = Instant::now();
    // A tenant that is falling asleep still answers, but not for long.
    let mut is_waking = is_first && Box::pin(wake_for_use(host, cluster)).await?;
    let mut announce = is_first && !is_waking;
    loop {
        let error = match timeout(ATTEMPT, Box::pin(attempt(host, cluster))).await {
            Ok(Ok(forwarder)) => return Ok(forwarder),
            Ok(Err(error)) => error,
            Err(_) => Error::Unreachable("the host does not answer".into()),
        };
        let patience = if is_waking { WAKE_TIMEOUT } else { CONNECT_TIMEOUT };
        if matches!(error.code(), Some(401 | 403)) || began.elapsed() > patience {
            return Err(error).with_context(|| format!("cannot forward a port to {cluster}"));
        }
        is_waking = is_waking || Box::pin(wake_for_use(host, cluster)).await?;
        if std::mem::take(&mut announce) {
            output::note(&format!("Waiting for {cluster}: {error}"));
        }
        sleep(PAUSE).await;
    }
}

/// Another container may keep the pod unready while its API server works.
fn serves(pod: &Value) -> bool {
    let is_api = |container: &Value| container["name"] == "kube-apiserver" && container.is("ready");
    !pod.is_terminating() && pod.items("status.containerStatuses").iter().any(is_api)
}

async fn attempt(host: &Api, cluster: &Key) -> api::Result<Portforwarder> {
    let labels = format!("{}={},{}=control-plane", names::TENANT, TenantId::of(cluster), names::COMPONENT);
    let mut pods = host.list(POD, &cluster.namespace, Filter::labels(&labels)).await?;
    pods.retain(serves);
    // At random, so that one replica on a lost node cannot take every attempt.
    let pod = pods.get(usize::from(rand::random::<u8>()) % pods.len().max(1));
    let pod = pod.ok_or_else(|| Error::Unreachable("no API server is ready; `sublet status` says why".into()))?;
    let pods = kube::Api::<Pod>::namespaced(host.client(), &cluster.namespace);
    let refused = |code: u16| {
        let message = format!("{code}: it takes the right to get and create pods/portforward in {}", cluster.namespace);
        Error::Refused { code, status: json!({"message": message}) }
    };
    pods.portforward(pod.name(), &[API_PORT]).await.map_err(|error| match error {
        kube::Error::UpgradeConnection(UpgradeConnectionError::ProtocolSwitch(code)) => refused(code.as_u16()),
        kube::Error::Api(status) if matches!(status.code, 401 | 403) => refused(status.code),
        kube::Error::Api(status) => Error::Unreachable(status.message),
        error => Error::Unreachable(error.to_string()),
    })
}
