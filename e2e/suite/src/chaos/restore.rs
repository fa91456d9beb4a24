//! A backup under load, more writes, and a restore that must undo exactly those.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names;
use sublet_core::resource::{Address, BACKUP, CONFIG_MAP, PVC, SECRET, VIRTUAL_CLUSTER};
use sublet_runtime::api::Filter;
use tokio::time::sleep;

use super::{Stage, log};
use crate::{eventually, unique};

const RESTORED: &str = "Restored";
/// A backup that has failed is not tried again, so a user takes another.
const BACKUP_ATTEMPTS: usize = 3;
/// The etcd identity on a PVC's copy that the syncer has not adopted since a restore.
const NOT_ADOPTED: &str = "before-restore";

impl Stage {
    /// What is written while the backup runs may or may not be in it, and is not checked afterwards.
    pub(super) async fn back_up_and_restore(&self) -> Result<()> {
        let owned = self.until_done("backups have a destination", async || self.set_destination().await).await?;
        let began = Timestamp::now();
        let checkpoint = self.ledger.lock().checkpoint();
        let file = self.back_up(&owned).await?;

        // Once the writes that are under way have ended, no later one can be in the backup.
        let paused = self.pause.write().await;
        let earlier: BTreeSet<Address> = self.ledger.lock().present.keys().cloned().collect();
        drop(paused);
        let marker = self
            .until_done("a write follows the backup", async || {
                let name = unique("after-backup");
                self.create(CONFIG_MAP, &name, json!({})).await?;
                Ok(self.space.at(CONFIG_MAP, &name))
            })
            .await?;
        sleep(Duration::from_secs(10)).await;

        // A writer could not tell which etcd had answered. The evictions go on.
        let _paused = self.pause.write().await;
        if let Err(error) = self.restore(&file, began, &marker).await {
            let withdrawal = json!({"backups": {"restore": null}});
            let _ = eventually("the restore is withdrawn", async || self.tenant.edit(withdrawal.clone()).await).await;
            return Err(error);
        }
        self.ledger.lock().roll_back(checkpoint, &earlier);
        self.until_done("the PVCs on both sides match again", async || self.tidy_pvcs().await).await
    }

    /// Returns the metadata by which an object goes with the VirtualCluster.
    async fn set_destination(&self) -> Result<Value> {
        let (host, key) = (&self.tenant.host, &self.tenant.address.key);
        let cluster = host.get(&self.tenant.address).await?;
        let owned = json!({"ownerReferences": [VIRTUAL_CLUSTER.owner(&key.name, cluster.uid(), false)]});
        let name = format!("{}-chaos-backups", key.name);
        let secret = json!({"metadata": owned, "stringData": {"key": "0123456789abcdef".repeat(2)}});
        host.create_if_absent(&SECRET.at(&key.namespace, &name), secret).await?;
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        host.create_if_absent(&PVC.at(&key.namespace, &name), json!({"metadata": owned, "spec": spec})).await?;
        let destination = json!({"keySecretName": name, "volume": {"claimName": name}});
        self.tenant.edit(json!({"backups": {"destination": destination}})).await?;
        Ok(owned)
    }

    /// Returns the name of the file.
    async fn back_up(&self, owned: &Value) -> Result<String> {
        let (host, key) = (&self.tenant.host, &self.tenant.address.key);
        let mut status = Value::Null;
        for _ in 0..BACKUP_ATTEMPTS {
            let address = BACKUP.at(&key.namespace, &unique(&key.name));
            let mut backup = self
                .until_done(&format!("{address} has ended"), async || {
                    host.create_if_absent(&address, json!({"metadata": owned, "spec": {"clusterName": key.name}}))
                        .await?;
                    let backup = host.get(&address).await?;
                    ensure!(
                        backup.is_condition_true("Ready") || backup.is_condition_true("Stalled"),
                        "{}",
                        backup["status"]
                    );
                    Ok(backup)
                })
                .await?;
            if backup.is_condition_true("Ready") {
                return Ok(backup.text("status.file").to_owned());
            }
            status = backup["status"].take();
            log(&format!("  {address} has failed: {status}"));
        }
        bail!("{BACKUP_ATTEMPTS} backups failed, the last with {status}")
    }

    /// The request stays in the spec afterwards, so that later faults can show it to run only once.
    async fn restore(&self, file: &str, backup_began: Timestamp, marker: &Address) -> Result<()> {
        let (tenant, request) = (&self.tenant, json!({"backups": {"restore": {"file": file}}}));
        self.until_done(&format!("the spec asks for {file}"), async || tenant.edit(request.clone()).await).await?;
        let is_replaced = Cell::new(false);
        let refusal = self.until_done("the restore has ended", async || {
            let cluster = tenant.host.get(&tenant.address).await?;
            let condition =
                cluster.condition(RESTORED).filter(|_| cluster.is_observed()).context("it has not begun")?;
            let reason = condition.text("reason");
            if ["BackupRefused", "Unsupported", "Failed"].contains(&reason) {
                return Ok(Some(anyhow!("the restore ended with {condition}")));
            }
            if ["Replacing", RESTORED].contains(&reason) && !is_replaced.replace(true) {
                self.witness.lock().condemn_pods_since(backup_began);
            }
            ensure!(cluster.is_condition_true(RESTORED), "{condition}");
            ensure!(self.api().get(marker).await?.is_none(), "{marker} is newer than the backup, and still there");
            Ok(None)
        });
        refusal.await?.map_or(Ok(()), Err)
    }

    /// The user deletes again the PVCs that the restore brought back. The host's admin deletes the copies of those
    /// that it took away, which the witness has seen kept until now.
    async fn tidy_pvcs(&self) -> Result<()> {
        let (api, host) = (self.api(), &self.tenant.host);
        let pvcs = api.list(PVC, &self.space.name, Filter::ALL).await?;
        let returned: Vec<&Value> = pvcs.iter().filter(|pvc| self.witness.lock().is_condemned(pvc.uid())).collect();
        for pvc in &returned {
            api.delete(&PVC.of(pvc), pvc.uid(), None).await?;
        }
        ensure!(returned.is_empty(), "{} deleted PVCs are still there", returned.len());
        let copies = host.api.list(PVC, &self.tenant.id, Filter::labels(&self.copies())).await?;
        let (wanted, kept): (Vec<&Value>, Vec<&Value>) =
            copies.iter().partition(|copy| pvcs.iter().any(|pvc| names::is_copy_of(copy, pvc)));
        for copy in wanted {
            ensure!(copy.annotation(names::STORE) != Some(NOT_ADOPTED), "the copy {} is not adopted", copy.name());
        }
        for copy in kept {
            self.witness.lock().condemn(copy.annotation(names::UID).unwrap_or_default());
            host.api.delete(&PVC.of(copy), copy.uid(), None).await?;
        }
        Ok(())
    }
}
