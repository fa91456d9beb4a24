//! The least that pods can cost in any tenant: the benchmark itself makes the requests that no syncer can do without.

use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, json};
use sublet_core::resource::POD;

use super::batch::{Batch, Legs, from_clients, oversized, unsynced};
use super::stage::Stage;
use crate::Space;

/// Pods in a tenant that its syncer leaves alone, and their twins on the host.
pub struct Relay<'a> {
    pub originals: Batch<'a>,
    pub twins: Batch<'a>,
}

impl<'a> Relay<'a> {
    pub async fn new(stage: &'a Stage, space: &'a Space) -> Result<Self> {
        let (originals, twins) = (Batch::new(&stage.host, space).await?, Batch::new(&stage.host, &stage.direct).await?);
        Ok(Self { originals, twins })
    }

    async fn carry_down(&self, index: u32) -> Result<()> {
        self.originals.create(index, unsynced()).await?;
        self.twins.create(index, oversized()).await
    }

    async fn carry_up(&self, index: u32) -> Result<()> {
        self.carry_verdict(index, &format!("{}-{index}", self.originals.name)).await
    }

    /// Waits for the scheduler's verdict on a twin, and gives it to this original.
    pub async fn carry_verdict(&self, index: u32, original: &str) -> Result<()> {
        self.twins.verdicts.one(index).await?;
        let verdict = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        self.set_status(original, json!({"conditions": [verdict]})).await
    }

    pub async fn set_status(&self, original: &str, status: Value) -> Result<()> {
        let space = self.originals.space;
        space.cluster.api.merge(&space.at(POD, original).part("status"), &json!({"status": status})).await?;
        Ok(())
    }

    /// As [`Batch::one_at_a_time`].
    pub async fn one_at_a_time(self, count: u32) -> Result<Legs> {
        let times = Legs::medians(0..count, async |index| {
            self.carry_down(index).await?;
            self.carry_up(index).await?;
            Ok([self.twins.arrivals.one(index).await?, self.originals.verdicts.one(index).await?])
        })
        .await?;
        self.clear().await.and(Ok(times))
    }

    /// As [`Batch::burst`].
    pub async fn burst(self, count: u32) -> Result<Legs> {
        let began = Instant::now();
        from_clients(count, |index| self.carry_down(index)).await?;
        from_clients(count, |index| self.carry_up(index)).await?;
        let rates = Legs::rates(began, count, &self.twins.arrivals, &self.originals.verdicts).await?;
        self.clear().await.and(Ok(rates))
    }

    pub async fn clear(self) -> Result<()> {
        tokio::try_join!(self.originals.clear(), self.twins.clear()).map(drop)
    }
}
