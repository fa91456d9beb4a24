//! Which replica of the operator reads a node. All choose the same one, by a hash of its name and the node's.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::names::hash;
use sublet_core::resource::{Key, POD};
use sublet_runtime::api::{self, Api, Filter};
use tokio::sync::Mutex;
use x509_parser::pem::Pem;

use crate::names::hostname;
use crate::options::NAME;
use crate::run::WEBHOOK_PORT;
use crate::store::Store;

const LABELS: &str = "app.kubernetes.io/name=sublet,app.kubernetes.io/component=operator";
const LIST_PERIOD: Duration = Duration::from_secs(10);
const LIST_DEADLINE: Duration = Duration::from_secs(3);

/// A pod's name, and a client of it.
type Replica = (String, Api);

pub struct Replicas {
    api: Api,
    store: Arc<Store>,
    /// With the time of the list.
    known: Mutex<Option<(Instant, Vec<Replica>)>>,
}

impl Replicas {
    pub fn new(api: Api, store: Arc<Store>) -> Self {
        Self { api: api.with_limits(LIST_DEADLINE, 4 << 20), store, known: Mutex::default() }
    }

    /// `None` if it is this one.
    pub async fn reader_of(&self, node: &str) -> Option<Api> {
        let mut known = self.known.lock().await;
        if known.as_ref().is_none_or(|(listed, _)| listed.elapsed() > LIST_PERIOD) {
            let listed = self.list().await.inspect_err(|error| tracing::warn!(%error, "cannot list the replicas"));
            *known = Some((Instant::now(), listed.unwrap_or_default()));
        }
        let (name, api) = known.as_ref()?.1.iter().max_by_key(|(name, _)| hash(&[name, node]))?;
        (*name != self.store.install.pod).then(|| api.clone())
    }

    async fn list(&self) -> Result<Vec<Replica>> {
        let pods = self.api.list(POD, &self.store.install.namespace, Filter::labels(LABELS)).await?;
        let serving = pods.iter().filter(|pod| pod.is_condition_true("Ready") && !pod.is_terminating());
        serving.map(|pod| Ok((pod.name().to_owned(), self.connect(pod)?))).collect()
    }

    fn connect(&self, pod: &Value) -> Result<Api> {
        let (install, ca) = (&self.store.install, self.store.own_ca.get().context("the operator has no CA")?);
        let url = api::url(pod.text("status.podIP"), install.webhook_port.unwrap_or(WEBHOOK_PORT));
        let mut config = kube::Config::new(url.parse()?);
        config.root_cert = Some(Pem::iter_from_buffer(ca.as_bytes()).flatten().map(|block| block.contents).collect());
        config.tls_server_name = Some(hostname(&Key::new(&install.namespace, NAME)));
        Ok(Api::new(config)?)
    }
}
