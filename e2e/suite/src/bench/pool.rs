//! A pool in a namespace of its own, and numbered claims on it.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{NAMESPACE, QUOTA, VIRTUAL_CLUSTER, VIRTUAL_CLUSTER_CLAIM, VIRTUAL_CLUSTER_POOL};
use tokio::time::sleep;

use super::stage::Stage;
use super::watch::{BATCH, INDEX, Watch};
use crate::{Space, Tenant, within};

const NAME: &str = "bench";
const TENANTS: &str = "count/virtualclusters.sublet.dev";
const PATIENCE: Duration = Duration::from_mins(30);
/// A tenant's controllers go on starting for a moment after it is Ready.
const AFTERMATH: Duration = Duration::from_secs(3);

pub struct Pool {
    pub home: Space,
    /// When each claim became Ready.
    pub ready: Watch,
}

fn claim_name(index: u32) -> String {
    format!("claim-{index}")
}

impl Pool {
    /// It is removed, with its tenants, when it is dropped.
    pub async fn empty(stage: &Stage, spec: Value) -> Result<Self> {
        let home = stage.host.space("pool").await?;
        let (host, namespace) = (stage.host.clone(), NAMESPACE.at("", &home.name));
        stage.afterwards(async move {
            within(PATIENCE, "the pool's tenants are gone", async || {
                ensure!(host.api.get(&namespace).await?.is_none(), "their namespace is still there");
                Ok(())
            })
            .await
        });
        home.create(VIRTUAL_CLUSTER_POOL, NAME, json!({"spec": {"size": 0, "template": {"spec": spec}}})).await?;
        let is_ready = |claim: &Value| claim.is_condition_true("Ready");
        let ready = Watch::start(&stage.host, VIRTUAL_CLUSTER_CLAIM, &home.name, "become Ready", is_ready).await?;
        Ok(Self { home, ready })
    }

    /// Waits until it has this many ready spares, and they have calmed down.
    pub async fn fill(&self, size: u32) -> Result<()> {
        self.home.merge(VIRTUAL_CLUSTER_POOL, NAME, json!({"spec": {"size": size}})).await?;
        within(PATIENCE, "the pool is full", async || {
            let pool = self.home.get(VIRTUAL_CLUSTER_POOL, NAME).await?;
            ensure!(pool.is_observed() && pool.is_condition_true("Ready"), "{}", pool["status"]);
            Ok(())
        })
        .await?;
        sleep(AFTERMATH).await;
        Ok(())
    }

    /// Has the host refuse more tenants. A smaller size would not do, since the pool would delete its spares.
    pub async fn hold_refill(&self) -> Result<()> {
        let present = self.home.list(VIRTUAL_CLUSTER, "").await?.len().to_string();
        self.home.create(QUOTA, NAME, json!({"spec": {"hard": {TENANTS: present}}})).await?;
        self.home.until(QUOTA, NAME, |quota| quota.at("status.used")[TENANTS] == present).await.map(drop)
    }

    pub async fn allow_refill(&self) -> Result<()> {
        self.home.delete(QUOTA, NAME).await
    }

    pub async fn claim(&self, index: u32) -> Result<()> {
        let labels = json!({BATCH: self.home.name, INDEX: index.to_string()});
        let fields = json!({"metadata": {"labels": labels}, "spec": {"poolName": NAME}});
        self.home.create(VIRTUAL_CLUSTER_CLAIM, &claim_name(index), fields).await.map(drop)
    }

    /// The tenant of a claim that is Ready, and the UID of its `kube-system`. The first request has to succeed.
    pub async fn open(&self, index: u32) -> Result<(Tenant, String)> {
        let claim = self.home.get(VIRTUAL_CLUSTER_CLAIM, &claim_name(index)).await?;
        let tenant = Tenant::of_claim(&self.home.cluster, &claim).await?;
        let store = tenant.get(&NAMESPACE.at("", "kube-system")).await?.uid().to_owned();
        Ok((tenant, store))
    }
}
