//! Reads the host's kubelets, as a ServiceAccount that may do nothing else. No node sees the operator's own token.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use http::header::AUTHORIZATION;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{Address, NODE, SERVICE_ACCOUNT};
use sublet_core::statistics::{Route, Shares};
use sublet_runtime::api::{self, Api};
use sublet_runtime::lines;
use tokio::sync::Mutex;

use crate::options::Install;

const READER: &str = "sublet-kubelet-reader";
/// The shortest that an API server issues.
const TOKEN_LIFETIME: Duration = Duration::from_mins(10);

pub struct Kubelets {
    api: Api,
    reader: Address,
    insecure_tls: bool,
    /// With the time of its issue.
    token: Mutex<Option<(Instant, String)>>,
}

impl Kubelets {
    pub fn new(api: Api, install: &Install) -> Self {
        let reader = SERVICE_ACCOUNT.at(&install.namespace, READER).part("token");
        Self { api, reader, insecure_tls: install.kubelet_insecure_tls, token: Mutex::default() }
    }

    /// The shares, by workload namespace.
    pub async fn read(&self, node: &str, route: Route) -> Result<HashMap<String, String>> {
        let node = self.api.get(&NODE.at("", node)).await?.context("the node is gone")?;
        let (kubelet, token) = (self.connect(&node)?, self.token().await?);
        let request = http::Request::get(route.path()).header(AUTHORIZATION, format!("Bearer {token}"));
        let reply = kubelet.send(request.body(Vec::new())).await?;
        ensure!(reply.status().is_success(), "it answers {}", reply.status());
        let (mut shares, mut summary) = (Shares::default(), String::new());
        let mut lines = lines::read(reply.into_body(), Shares::LIMIT);
        while let Some(line) = lines.next().await {
            if route == Route::Summary {
                summary.push_str(&line?);
            } else {
                shares.add(&line?);
            }
        }
        let shares = if route == Route::Summary { Shares::of_summary(&summary.parse::<Value>()?) } else { shares };
        shares.finish().context("the tenants' shares of its reply are too large")
    }

    fn connect(&self, node: &Value) -> Result<Api> {
        let of_type = |kind: &str| node.items("status.addresses").iter().find(|address| address["type"] == kind);
        let address = ["InternalIP", "ExternalIP", "Hostname"].into_iter().find_map(of_type);
        let (address, port) = address
            .zip(node.int("status.daemonEndpoints.kubeletEndpoint.Port"))
            .context("the node has no address for its kubelet")?;
        let mut config = kube::Config::new(api::url(address.text("address"), u16::try_from(port)?).parse()?);
        config.root_cert = kube::Config::incluster()?.root_cert;
        config.accept_invalid_certs = self.insecure_tls;
        Ok(Api::new(config)?)
    }

    async fn token(&self) -> Result<String> {
        let mut held = self.token.lock().await;
        if let Some((_, token)) = held.as_ref().filter(|(issued, _)| issued.elapsed() < TOKEN_LIFETIME / 2) {
            return Ok(token.clone());
        }
        let spec = json!({"expirationSeconds": TOKEN_LIFETIME.as_secs()});
        let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": spec});
        let token = self.api.create(&self.reader, &request).await?.text("status.token").to_owned();
        *held = Some((Instant::now(), token.clone()));
        Ok(token)
    }
}
