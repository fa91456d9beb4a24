//! Connections to the source's API and to the new tenant's.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::{Key, SECRET};
use sublet_runtime::api::{Api, Credentials};

use super::vcluster;
use super::waiter::{Waiter, done_if};
use crate::access::{Tunnel, admin_credentials, credentials_in};

/// A page of a list can have a hundred Helm releases of a megabyte each.
const REPLY_LIMIT: usize = 256 << 20;
const DEADLINE: Duration = Duration::from_mins(2);

pub struct Connection {
    pub api: Api,
    _tunnel: Option<Tunnel>,
}

impl Connection {
    pub fn new(api: Api, tunnel: Option<Tunnel>) -> Self {
        Self { api: api.with_limits(DEADLINE, REPLY_LIMIT), _tunnel: tunnel }
    }
}

pub trait Clusters {
    async fn source(&self, is_import: bool) -> Result<Connection>;
    async fn tenant(&self, cluster: &Key) -> Result<Connection>;
}

/// Reaches a vcluster and a tenant through ports that the host forwards.
pub struct Forwarded {
    pub host: Api,
    pub vcluster: Key,
    /// The admin's own file.
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub waiter: Waiter,
}

/// The Secret also has a kubeconfig, but its team could name a command, a file or another server there.
pub fn vcluster_credentials(secret: &Value) -> Result<Credentials> {
    credentials_in(secret, ["certificate-authority", "client-certificate", "client-key"])
}

impl Forwarded {
    async fn other_cluster(&self) -> Result<Connection> {
        let path = self.kubeconfig.as_ref().context("the import needs --from-kubeconfig again")?;
        let mut options = KubeConfigOptions::default();
        options.context.clone_from(&self.context);
        let config = Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await;
        let config = config.map_err(|error| anyhow!("cannot use {}: {error}", path.display()))?;
        Ok(Connection::new(Api::new(config)?, None))
    }
}

impl Clusters for Forwarded {
    async fn source(&self, is_import: bool) -> Result<Connection> {
        if is_import {
            return Box::pin(self.other_cluster()).await;
        }
        let (key, mut ready) = (&self.vcluster, None);
        let address = SECRET.at(&key.namespace, &format!("vc-{}", key.name));
        let secret = self.host.get(&address).await?.with_context(|| format!("the host has no {address}"))?;
        let credentials = vcluster_credentials(&secret)?;
        let find = async || {
            let pods = vcluster::control_plane_pods(&self.host, key).await?;
            ready = pods.iter().find(|pod| pod.is_condition_true("Ready") && !pod.is_terminating()).map(Key::of);
            Ok(done_if(ready.is_some(), format!("a Ready pod of the vcluster {key}")))
        };
        self.waiter.until(find).await?;
        let tunnel = Box::pin(Tunnel::to_pod(&self.host, &ready.unwrap_or_default(), vcluster::PORT)).await?;
        Ok(Connection::new(Api::connect(&tunnel.url(), "localhost", &credentials)?, Some(tunnel)))
    }

    async fn tenant(&self, cluster: &Key) -> Result<Connection> {
        let credentials = admin_credentials(&self.host, cluster).await?;
        let tunnel = Box::pin(Tunnel::open(&self.host, cluster, 0)).await?;
        Ok(Connection::new(Api::connect(&tunnel.url(), "localhost", &credentials)?, Some(tunnel)))
    }
}
