//! What must hold once the faults and the load have ended.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use sublet_core::json::Json;
use sublet_core::names;
use sublet_core::resource::PV;
use sublet_runtime::api::Filter;
use tokio::time::sleep;

use super::Stage;
use super::faults::Part;
use super::report::{Invariant, Violation};
use super::snapshot::{COMPARED, Snapshot};
use crate::{eventually, metrics, within};

/// A watch whose peer vanished is renewed after two minutes, and a kubelet may then back off for as long again.
const SETTLING: Duration = Duration::from_mins(5);

impl Stage {
    pub(super) async fn check(&self) -> Vec<Violation> {
        let began = Instant::now();
        loop {
            // The survey tells of a kubeconfig that is missing.
            let _ = self.follow_kubeconfig().await;
            let found = self.survey().await.unwrap_or_else(|error| vec![(Invariant::Recovery, format!("{error:#}"))]);
            if found.is_empty() {
                break;
            }
            if began.elapsed() > SETTLING {
                return found;
            }
            sleep(Duration::from_secs(1)).await;
        }
        let quiet = Box::pin(within(Duration::from_mins(1), "writes stop", async || self.stay_quiet().await)).await;
        // A syncer that is stuck would be quiet too.
        let working = Box::pin(self.client().until_syncing()).await;
        let outcomes = [(Invariant::Quiet, quiet), (Invariant::Recovery, working)];
        outcomes.into_iter().filter_map(|(invariant, held)| Some((invariant, format!("{:#}", held.err()?)))).collect()
    }

    async fn survey(&self) -> Result<Vec<Violation>> {
        let snapshot = self.snapshot().await?;
        let mut found = snapshot.lost_writes(&self.ledger.lock(), |uid| self.witness.lock().is_condemned(uid));
        found.extend(snapshot.orphans());
        found.extend(snapshot.disagreements());
        let host = &self.tenant.host;
        let cluster = host.get(&self.tenant.address).await?;
        for kind in ["Ready"].into_iter().chain((self.replicas > 1).then_some("HighlyAvailable")) {
            if !cluster.is_condition_true(kind) {
                found.push((
                    Invariant::Recovery,
                    format!("the tenant is not {kind}: {}", cluster.at("status.conditions")),
                ));
            }
        }
        for address in self.operator_objects() {
            if host.api.get(&address).await?.is_none() {
                found.push((Invariant::Recovery, format!("{address} was not put back")));
            }
        }
        Ok(found)
    }

    /// The load's namespace and that of DNS, and all that the host holds for either.
    async fn snapshot(&self) -> Result<Snapshot> {
        let (tenant, namespaces) = (&self.tenant, [self.space.name.as_str(), "kube-system"]);
        let mut snapshot = Snapshot { id: tenant.id.clone(), ..Snapshot::default() };
        for (resource, _) in COMPARED {
            for namespace in namespaces {
                let originals = self.api().list(resource, namespace, Filter::ALL).await?;
                snapshot.tenant.extend(originals.into_iter().map(|original| (resource.of(&original), original)));
            }
            let mut held = tenant.host.api.list(resource, &tenant.id, Filter::ALL).await?;
            held.retain(|held| held.label(names::NAMESPACE).is_none_or(|of| of.is_empty() || namespaces.contains(&of)));
            snapshot.host.extend(held.into_iter().map(|held| (resource.of(&held), held)));
        }
        let volumes = self.api().list(PV, "", Filter::ALL).await?;
        snapshot.tenant.extend(volumes.into_iter().map(|volume| (PV.of(&volume), volume)));
        snapshot.host.insert(tenant.address.clone(), tenant.host.get(&tenant.address).await?);
        Ok(snapshot)
    }

    /// How many writes the leader and any standby have made. Leases are left out: they are renewed for ever.
    async fn syncers_writes(&self) -> Result<f64> {
        const WRITES: &str = "sublet_syncer_writes_total";
        let count = eventually("the syncers answer", async || {
            let (pods, mut writes) = (self.pods(Part::Syncer).await?, 0.0_f64);
            ensure!(!pods.is_empty(), "none is Ready");
            for pod in &pods {
                let text = metrics::scrape(&self.tenant.host, pod).await?;
                writes += metrics::sum(&text, WRITES, "") - metrics::sum(&text, WRITES, r#"kind="Lease""#);
            }
            Ok(writes)
        });
        Box::pin(count).await
    }

    /// The syncer's own count also shows writes that change nothing, and those to kinds that are not compared.
    async fn stay_quiet(&self) -> Result<()> {
        let (before, written) = (self.snapshot().await?, self.syncers_writes().await?);
        sleep(Duration::from_secs(if self.short { 3 } else { 20 })).await;
        let changes = self.snapshot().await?.changes(&before);
        ensure!(changes.is_empty(), "these changed: {}", changes.join(", "));
        let more = self.syncers_writes().await? - written;
        ensure!(more.abs() < 0.5, "the syncer made {more} more");
        Ok(())
    }
}
