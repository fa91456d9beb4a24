//! What the parts share, and the record of what to remove from the host afterwards.

use std::time::Duration;

use anyhow::Result;
use futures::future::{LocalBoxFuture, join_all};
use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{Address, EVENT, NAMESPACE, POD};
use tokio::sync::OnceCell;
use tokio::time::sleep;

use super::watch::BATCH;
use crate::{Cluster, Space, Tenant, fake_node, unique};

/// A syncer that makes no write for this long has finished.
const QUIET_PERIOD: Duration = Duration::from_secs(1);
const QUIET_ATTEMPTS: u32 = 45;

pub struct Stage {
    pub host: Cluster,
    /// Where the baselines' pods go.
    pub direct: Space,
    pub runs: u32,
    pub spec: Value,
    tenant: OnceCell<(Tenant, Space)>,
    made: Mutex<Vec<Address>>,
    chores: Mutex<Vec<LocalBoxFuture<'static, Result<()>>>>,
}

/// The same cluster, with time for a request that deletes a thousand objects.
pub fn patient(cluster: &Cluster) -> Cluster {
    let api = cluster.api.clone().with_limits(Duration::from_mins(1), 64 << 20);
    Cluster { api, kubeconfig: cluster.kubeconfig.clone() }
}

impl Stage {
    pub async fn new(runs: u32, tuning: Option<&str>) -> Result<Self> {
        let host = patient(&Cluster::host().await?);
        let direct = host.space("bench").await?;
        let made = Mutex::new(vec![NAMESPACE.at("", &direct.name)]);
        let spec = tuning.map_or(json!({}), |tuning| json!({"controlPlane": {"optimizeFor": tuning}}));
        Ok(Self { host, direct, runs, spec, tenant: OnceCell::new(), made, chores: Mutex::default() })
    }

    /// Creates a VirtualCluster and connects to it. Its API may not answer yet.
    pub async fn request_tenant(&self) -> Result<Tenant> {
        let address = Tenant::request(&self.host, &unique("bench"), self.spec.clone()).await?;
        self.note(address.clone());
        Tenant::open(&self.host, &address).await
    }

    /// Has something on the host removed at the end.
    pub fn note(&self, address: Address) {
        self.made.lock().push(address);
    }

    /// Has a slow clean-up done once the part's figures are recorded, or it has failed.
    pub fn afterwards(&self, chore: impl Future<Output = Result<()>> + 'static) {
        self.chores.lock().push(Box::pin(chore));
    }

    pub async fn tidy(&self) -> Result<()> {
        let chores = std::mem::take(&mut *self.chores.lock());
        join_all(chores).await.into_iter().collect()
    }

    /// A new Ready tenant, and a namespace in it.
    pub async fn new_tenant(&self) -> Result<(Tenant, Space)> {
        let tenant = self.request_tenant().await?;
        tenant.until_ready().await?;
        let space = patient(&tenant).space("bench").await?;
        Ok((tenant, space))
    }

    /// The tenant that the parts take turns with. Each leaves it without pods.
    pub async fn tenant(&self) -> Result<&(Tenant, Space)> {
        self.tenant.get_or_try_init(|| self.new_tenant()).await
    }

    /// Removes all that the benchmark made on the host, however far it got.
    pub async fn close(self) -> Result<()> {
        let tidied = self.tidy().await;
        let Self { host, direct, tenant, made, .. } = self;
        drop((direct, tenant));
        let made = made.into_inner();
        let nodes = fake_node::remove_labelled(&host, BATCH).await;
        join_all(made.iter().map(|address| remove(&host, address))).await.into_iter().chain([nodes, tidied]).collect()
    }
}

/// Deletes an object, and waits until it is gone.
pub async fn remove(cluster: &Cluster, address: &Address) -> Result<()> {
    if let Some(object) = cluster.api.get(address).await? {
        cluster.api.delete(address, object.uid(), None).await?;
    }
    cluster.until_gone(address).await
}

/// Waits until the syncer stops writing. One that never does is no error: its writes show in a figure.
pub async fn settle(tenant: &Tenant) -> Result<()> {
    let mut before = tenant.writes().await?;
    for _ in 0..QUIET_ATTEMPTS {
        sleep(QUIET_PERIOD).await;
        let now = tenant.writes().await?;
        if now <= before {
            break;
        }
        before = now;
    }
    Ok(())
}

/// Replaces the syncer's pod, so that its memory holds nothing of an earlier measurement.
pub async fn renew_syncer(tenant: &Tenant) -> Result<()> {
    // The Events of deleted pods would stay for an hour.
    tenant.host.api.call(Method::DELETE, &EVENT.path(&tenant.id), "application/json", &Value::Null).await?;
    replace_syncer(tenant).await
}

pub async fn replace_syncer(tenant: &Tenant) -> Result<()> {
    remove(&tenant.host, &POD.of(&tenant.syncer_pod().await?)).await?;
    tenant.until_ready().await?;
    settle(tenant).await
}
