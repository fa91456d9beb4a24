//! The deletions that take data with them: that of the workload namespace, and that of a PVC of etcd.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::kinds::pod::{is_finished, is_healthy};
use sublet_core::resource::{NAMESPACE, POD, PVC};
use sublet_runtime::api::Filter;
use tokio::time::sleep;

use super::faults::Part;
use super::load::REPLICAS;
use super::records::pvc_name;
use super::witness::Sweep;
use super::{Stage, log};
use crate::disruption::APP;

impl Stage {
    pub(super) async fn delete_workload_namespace(&self) -> Result<()> {
        let (host, address) = (&self.tenant.host, NAMESPACE.at("", &self.tenant.id));
        let old = self.until_done("the workload namespace is read", async || host.get(&address).await).await?;
        self.witness.lock().begin_sweep(true);
        let replaced = self.until_done("there is a new workload namespace", async || {
            let now = host.get(&address).await?;
            if now.uid() == old.uid() && !now.is_terminating() {
                host.api.delete(&address, old.uid(), None).await?;
            }
            ensure!(now.uid() != old.uid(), "the old one has {}", now["status"]);
            Ok(())
        });
        let replaced = replaced.await;
        let sweep = self.witness.lock().end_sweep();
        replaced?;
        self.until_done("the pods that ran are gone", async || self.ensure_gone(&sweep).await).await?;
        self.until_done("the PVCs that were bound are Lost", async || self.ensure_lost(&sweep).await).await?;
        self.until_done("the Lost PVCs are replaced", async || self.replace_lost(&sweep).await).await
    }

    /// A pod whose copy ran is not started again.
    pub(super) async fn ensure_gone(&self, sweep: &Sweep) -> Result<()> {
        for pod in self.api().list(POD, &self.space.name, Filter::ALL).await? {
            ensure!(!sweep.pods.contains(pod.uid()) || is_finished(&pod), "{} has {}", pod.name(), pod["status"]);
        }
        Ok(())
    }

    /// The tenant's PVCs that are bound to a PV which went.
    async fn swept_pvcs(&self, sweep: &Sweep) -> Result<Vec<Value>> {
        let mut pvcs = self.api().list(PVC, &self.space.name, Filter::ALL).await?;
        pvcs.retain(|pvc| pvc.has("spec.volumeName") && sweep.pvs.contains(pvc.text("spec.volumeName")));
        Ok(pvcs)
    }

    /// Such a PVC must neither vanish nor get an empty PV.
    async fn ensure_lost(&self, sweep: &Sweep) -> Result<()> {
        let pvcs = self.swept_pvcs(sweep).await?;
        for name in (0..REPLICAS).map(pvc_name) {
            ensure!(pvcs.iter().any(|pvc| pvc.name() == name), "{name} is gone, or has another PV");
        }
        for pvc in pvcs.iter().filter(|pvc| !pvc.is_terminating()) {
            ensure!(pvc.text("status.phase") == "Lost", "{} has {}", pvc.name(), pvc["status"]);
        }
        Ok(())
    }

    /// As a user would: delete the PVC and then its pod, for the StatefulSet to make both again.
    async fn replace_lost(&self, sweep: &Sweep) -> Result<()> {
        let (api, lost) = (self.api(), self.swept_pvcs(sweep).await?);
        for pvc in &lost {
            api.delete(&PVC.of(pvc), pvc.uid(), None).await?;
        }
        // One that was bound to a node and never started is still there, and keeps its PVC from going.
        for ordinal in (0..REPLICAS).filter(|ordinal| lost.iter().any(|pvc| pvc.name() == pvc_name(*ordinal))) {
            self.delete_replica(ordinal).await?;
        }
        ensure!(lost.is_empty(), "{:?} are still there", lost.iter().map(Json::name).collect::<Vec<_>>());
        let mut missing = Vec::new();
        for ordinal in 0..REPLICAS {
            let address = self.space.at(PVC, &pvc_name(ordinal));
            if let Some(pvc) = api.get(&address).await? {
                self.ledger.lock().present.insert(address, pvc.pick(&["metadata.uid"]));
                continue;
            }
            missing.push(ordinal);
            self.delete_replica(ordinal).await?;
        }
        ensure!(missing.is_empty(), "the pods {missing:?} have no PVC");
        Ok(())
    }

    async fn delete_replica(&self, ordinal: usize) -> Result<()> {
        let api = self.api();
        if let Some(pod) = api.get(&self.space.at(POD, &format!("{APP}-{ordinal}"))).await? {
            self.witness.lock().condemn(pod.uid());
            api.delete(&POD.of(&pod), pod.uid(), None).await?;
        }
        Ok(())
    }

    /// The PVC stays for as long as its pod, so that is deleted too: at once, or after the operator had time to see.
    pub(super) async fn delete_etcd_pvc(&self, roll: u16) -> Result<()> {
        let (host, key) = (&self.tenant.host, &self.tenant.address.key);
        let member = format!("{}-{}", key.name, usize::from(roll / 2) % self.replicas);
        let (pod, pvc) = (POD.at(&key.namespace, &member), PVC.at(&key.namespace, &format!("data-{member}")));
        // While etcd is still growing, the loss of one member can be the loss of its quorum.
        let whole = self.until_done("etcd has all its members", async || {
            let count = self.pods(Part::ControlPlane).await?.len();
            ensure!(count == self.replicas, "{count} are Ready");
            Ok((host.get(&pod).await?, host.get(&pvc).await?))
        });
        let (old_pod, old_pvc) = whole.await?;
        self.until_done(&format!("the deletion of {pvc} is asked for"), async || {
            match host.api.delete(&pvc, old_pvc.uid(), None).await {
                Err(error) if matches!(error.code(), Some(400 | 403 | 422)) => log(&format!("  refused: {error}")),
                Err(error) => bail!("{error}"),
                Ok(_) => {}
            }
            Ok(())
        })
        .await?;
        if roll.is_multiple_of(2) {
            sleep(Duration::from_secs(10)).await;
        }
        self.until_done(&format!("{member} runs again, on a PVC that stays"), async || {
            host.api.delete(&pod, old_pod.uid(), None).await?;
            let (new_pod, new_pvc) = (host.get(&pod).await?, host.get(&pvc).await?);
            let is_bound = new_pvc.text("status.phase") == "Bound" && !new_pvc.is_terminating();
            ensure!(is_bound, "the PVC is {}", new_pvc.pick(&["metadata.finalizers", "spec", "status"]));
            ensure!(new_pod.uid() != old_pod.uid() && is_healthy(&new_pod), "the pod has {}", new_pod["status"]);
            Ok(())
        })
        .await
    }
}
