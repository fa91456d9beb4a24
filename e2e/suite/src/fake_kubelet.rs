//! A simulated host node whose kubelet answers with given text, and counts its reads. The local host's own kubelets
//! have no cgroups, and so no statistics of pods from cAdvisor or of volumes.

use std::collections::HashMap;
use std::future::ready;
use std::sync::Arc;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::AUTHORIZATION;
use parking_lot::Mutex;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::hash;
use sublet_core::resource::{ENDPOINT_SLICE, NODE, POD, SECRET};
use sublet_core::statistics::{OPERATOR_PATH, Route, bearer_token};
use sublet_runtime::api::{self, Api, Filter};
use sublet_runtime::server;
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{Cluster, OPERATOR_NAMESPACE, fake_node};

/// In every label's value that would tell of the host.
pub const HOSTS: &str = "of-the-host";

#[derive(Default)]
struct State {
    replies: HashMap<Route, String>,
    reads: u32,
}

pub struct FakeKubelet {
    state: Arc<Mutex<State>>,
    _stop: DropGuard,
}

impl FakeKubelet {
    /// Creates the node too. It listens at the IP of the local host's API server, which pods can reach.
    pub async fn start(host: &Cluster, node: &str, labels: Value) -> Result<Self> {
        let slice = host.get(&ENDPOINT_SLICE.at("default", "kubernetes")).await?;
        let address = slice["endpoints"][0]["addresses"][0].text("");
        let listener = TcpListener::bind((address, 0)).await.context("a simulated kubelet needs the local host")?;
        let status = json!({
            "addresses": [{"type": "InternalIP", "address": address}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": listener.local_addr()?.port()}},
        });
        let own = rcgen::generate_simple_self_signed([address.to_owned()])?;
        let tls = server::tls(&own.cert.pem(), &own.signing_key.serialize_pem(), None)?;
        let (state, stop) = (Arc::<Mutex<State>>::default(), CancellationToken::new());
        let served = state.clone();
        tokio::spawn(server::serve(listener, Some(tls), stop.clone(), move |request: server::Request| {
            let mut state = served.lock();
            state.reads += 1;
            let reply = Route::of(request.uri().path()).and_then(|route| state.replies.get(&route));
            ready(server::text(200, reply.cloned().unwrap_or_default()))
        }));
        fake_node::create(host, node, labels).await?;
        host.api.merge(&NODE.at("", node).part("status"), &json!({"status": status})).await?;
        Ok(Self { state, _stop: stop.drop_guard() })
    }

    pub fn answer(&self, route: Route, text: String) {
        self.state.lock().replies.insert(route, text);
    }

    /// Since the last call.
    pub fn take_reads(&self) -> u32 {
        std::mem::take(&mut self.state.lock().reads)
    }
}

/// The labels that cAdvisor gives a container. An empty `container` is the pod's own cgroup, and `POD` its sandbox.
pub fn cadvisor_labels(namespace: &str, pod: &str, container: &str) -> String {
    let cgroup = format!("/kubepods.slice/{HOSTS}/kubepods-burstable-pod{}.slice", hash(&[namespace, pod]).repeat(3));
    let name = format!("{HOSTS}{}", hash(&[namespace, pod, container]).repeat(5));
    let (id, image, name) = match container {
        "" => (cgroup, String::new(), String::new()),
        _ => (format!("{cgroup}/cri-containerd-{name}.scope"), format!("{HOSTS}.test/{container}:1"), name),
    };
    // Under containerd a sandbox has an image, and no container's name.
    let container = container.trim_start_matches("POD");
    format!(r#"container="{container}",id="{id}",image="{image}",name="{name}",namespace="{namespace}",pod="{pod}""#)
}

/// Asks the operator for statistics with the token of a tenant's syncer.
pub struct AsSyncer {
    id: String,
    replicas: Vec<Api>,
}

impl AsSyncer {
    pub async fn new(host: &Cluster, id: &str) -> Result<Self> {
        let secret = host.get(&SECRET.at(OPERATOR_NAMESPACE, id)).await?;
        let key = String::from_utf8(BASE64_STANDARD.decode(secret["data"]["client.key"].text(""))?)?;
        let connect = |pod: &Value| {
            let mut config = kube::Config::new(api::url(pod.text("status.podIP"), 9443).parse()?);
            (config.accept_invalid_certs, config.root_cert) = (true, Some(Vec::new()));
            config.headers.push((AUTHORIZATION, format!("Bearer {}", bearer_token(&key)).parse()?));
            anyhow::Ok(Api::new(config)?)
        };
        let operators = Filter::labels("app.kubernetes.io/component=operator");
        let pods = host.api.list(POD, OPERATOR_NAMESPACE, operators).await?;
        let serving = pods.iter().filter(|pod| pod.is_condition_true("Ready") && !pod.is_terminating());
        Ok(Self { id: id.to_owned(), replicas: serving.map(connect).collect::<Result<_>>()? })
    }

    /// Successive turns go to different replicas.
    pub async fn ask(&self, turn: usize, node: &str, route: Route) -> Result<String> {
        let replica = self.replicas.iter().cycle().nth(turn).context("no operator runs")?;
        let reply = replica.get_path(&format!("{OPERATOR_PATH}{}/{node}{}", self.id, route.path())).await?;
        Ok(reply.text("").to_owned())
    }
}
