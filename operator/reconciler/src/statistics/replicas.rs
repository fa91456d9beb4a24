//! Which replica of the operator reads a node. All choose the same one, by a hash of its name and the node's.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::names::hash;
use sublet_core::resource::{Keep, Key, POD};
use sublet_runtime::api::{self, Api};
use sublet_runtime::cache::{Cache, Notice};
use x509_parser::pem::Pem;

use crate::names::hostname;
use crate::options::{NAME, WEBHOOK_PORT};
use crate::store::Store;

const LABELS: &str = "app.kubernetes.io/name=sublet,app.kubernetes.io/component=operator";

pub struct Replicas {
    store: Arc<Store>,
    /// A client of each pod that is Ready, by its name.
    serving: Mutex<HashMap<String, Api>>,
}

impl Replicas {
    /// A watch, so that the replicas still agree while the host's API is slow.
    pub fn watch(api: Api, store: Arc<Store>) -> Arc<Self> {
        let replicas = Arc::new(Self { store, serving: Mutex::default() });
        let noting = replicas.clone();
        let listener = Box::new(move |notice: Notice<'_>| noting.note(notice));
        let pods = Cache::new(POD, &replicas.store.install.namespace, LABELS, Keep::Whole, listener);
        tokio::spawn(async move { Box::pin(pods.run(&api)).await });
        replicas
    }

    /// `None` if it is this one.
    pub fn reader_of(&self, node: &str) -> Option<Api> {
        let serving = self.serving.lock();
        let (name, api) = serving.iter().max_by_key(|(name, _)| hash(&[name.as_str(), node]))?;
        (*name != self.store.install.pod).then(|| api.clone())
    }

    fn note(&self, notice: Notice<'_>) {
        let (Notice::Changed(pod) | Notice::Removed(pod)) = notice else { return };
        let mut serving = self.serving.lock();
        serving.remove(pod.name());
        if matches!(notice, Notice::Changed(_)) && pod.is_condition_true("Ready") && !pod.is_terminating() {
            match self.connect(pod) {
                Ok(api) => drop(serving.insert(pod.name().to_owned(), api)),
                Err(error) => tracing::warn!(pod = pod.name(), %error, "cannot pass scrapes to a replica"),
            }
        }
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
