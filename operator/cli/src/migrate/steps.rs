//! The steps of a migration. The journal is written before each, and each can be repeated.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::names::TenantId;
use sublet_core::resource::{JOB, Key, NAMESPACE, POD, PVC, SERVICE};
use sublet_runtime::api::{Api, Filter};
use tokio::time::Instant;

use super::clusters::Clusters;
use super::import::{self, Importer, Rank};
use super::inventory::{self, Item};
use super::journal::{Journal, Step, Store, Volume};
use super::select::select;
use super::waiter::{Waiter, all, all_waiting};
use super::{tenant, vcluster, volumes};
use crate::output;

pub struct Migration<'a, C> {
    pub host: &'a Api,
    pub clusters: &'a C,
    /// The operator's namespace.
    pub home: &'a str,
    pub store: Store,
    pub journal: Journal,
    pub waiter: Waiter,
    pub skips_refused: bool,
}

impl Step {
    /// An import's source keeps running, so its tenant starts only when it is confirmed.
    fn next(self, is_import: bool) -> Option<Self> {
        Some(match self {
            Self::Create => Self::Pause,
            Self::Pause => Self::Import,
            Self::Import if is_import => Self::Migrated,
            Self::Import => Self::StopSource,
            Self::StopSource => Self::StopPods,
            Self::StopPods => Self::MoveVolumes,
            Self::MoveVolumes => Self::Services,
            Self::Services => Self::Admission,
            Self::Admission => Self::Start,
            Self::Start if is_import => Self::Release,
            Self::Start => Self::Migrated,
            Self::Migrated if is_import => Self::Services,
            Self::Migrated => Self::Release,
            Self::Release => return None,
        })
    }

    fn description(self) -> &'static str {
        match self {
            Self::Create => "creating the VirtualCluster",
            Self::Pause => "pausing it, so that nothing runs there yet",
            Self::Import => "copying the objects",
            Self::StopSource => "stopping the vcluster's control plane",
            Self::StopPods => "stopping its pods; the cut-over begins",
            Self::MoveVolumes => "rebinding the PVs",
            Self::Services => "moving the Services",
            Self::Admission => "creating the webhooks and admission policies",
            Self::Start => "starting the workloads",
            Self::Migrated => "confirming",
            Self::Release => "putting back the reclaim policies, and deleting the journal",
        }
    }
}

pub fn announce(began: Instant, step: impl std::fmt::Debug, description: &str) {
    output::note(&format!("{:>4}s  {step:?}: {description}", began.elapsed().as_secs()));
}

impl<C: Clusters> Migration<'_, C> {
    /// Goes on until the migration waits to be confirmed, or with `confirms` from there to its end.
    pub async fn advance(&mut self, confirms: bool) -> Result<()> {
        ensure!(self.journal.undo.is_none(), "its rollback has begun");
        if confirms && !self.journal.is_confirmed {
            ensure!(self.journal.step == Step::Migrated, "it cannot be confirmed before it has ended");
            self.cluster().await?;
            self.journal.is_confirmed = true;
        }
        let began = Instant::now();
        loop {
            let step = self.journal.step;
            self.store.save(&self.journal).await?;
            if step == Step::Migrated && !self.journal.is_confirmed {
                return Ok(());
            }
            announce(began, step, step.description());
            Box::pin(self.take(step)).await?;
            let Some(next) = step.next(self.journal.is_import()) else { return self.store.remove().await };
            self.journal.step = next;
        }
    }

    async fn take(&mut self, step: Step) -> Result<()> {
        let (host, waiter) = (self.host, self.waiter);
        if (Step::Import..=Step::Admission).contains(&step) {
            let is_paused = self.cluster().await?.is("spec.paused");
            ensure!(
                is_paused,
                "someone has unpaused {}, so its workloads may run twice; roll back",
                self.journal.tenant()
            );
        }
        match step {
            Step::Create => tenant::create(host, &self.journal, waiter).await,
            Step::Pause => tenant::pause(host, self.home, &self.journal.tenant(), waiter).await,
            Step::Import => self.import().await,
            Step::StopSource => self.stop_source().await,
            Step::StopPods => self.stop_pods().await,
            Step::MoveVolumes => self.move_volumes().await,
            Step::Services | Step::Admission => self.import_late(step).await,
            Step::Start => {
                self.stop_pods().await?;
                tenant::start(host, &self.journal, waiter).await
            }
            Step::Migrated => Ok(()),
            Step::Release => {
                let warnings =
                    all(self.journal.volumes.iter().map(|volume| volumes::restore_policy(host, volume))).await?;
                self.journal.warn(warnings.into_iter().flatten());
                Ok(())
            }
        }
    }

    async fn cluster(&self) -> Result<Value> {
        let found = tenant::find(self.host, &self.journal).await?.filter(|found| !found.is_terminating());
        found.with_context(|| format!("the VirtualCluster {} was deleted", self.journal.tenant()))
    }

    fn importer<'a>(&self, tenant: &'a Api) -> Importer<'a> {
        let (keeps_cluster_ips, uids) = (!self.journal.is_import(), self.journal.uids.clone());
        Importer { tenant, waiter: self.waiter, keeps_cluster_ips, uids, refused: Vec::new(), warnings: Vec::new() }
    }

    fn record(&mut self, importer: Importer<'_>) -> Result<()> {
        ensure!(
            importer.refused.is_empty() || self.skips_refused,
            "the tenant refuses these. Go on with --skip-refused, or roll back and remove the cause:\n  {}",
            importer.refused.join("\n  ")
        );
        self.journal.uids = importer.uids;
        self.journal.warn(importer.refused.iter().map(|refusal| format!("refused: {refusal}")));
        self.journal.warn(importer.warnings);
        Ok(())
    }

    async fn import(&mut self) -> Result<()> {
        let (host, vcluster) = (self.host, self.journal.vcluster());
        let source = self.clusters.source(vcluster.is_none()).await?;
        if vcluster.is_some() {
            vcluster::freeze(&source.api, self.waiter).await?;
        }
        let items = inventory::read(&source.api).await?;
        ensure!(inventory::identity(&items) == self.journal.source_uid, "this is not the cluster that was planned for");
        let mut items = select(items, &self.journal.excluded_namespaces).carried;
        if let Some(vcluster) = &vcluster {
            let missing = volumes::match_up(&mut items, &volumes::find(host, vcluster).await?);
            ensure!(missing.is_empty(), "{}", missing.join("; "));
        } else {
            volumes::fit_classes(host, &mut items).await?;
        }
        let tenant = self.clusters.tenant(&self.journal.tenant()).await?;
        let mut importer = self.importer(&tenant.api);
        let late = Box::pin(importer.before_cut_over(&items)).await?;
        let store = store_identity(&tenant.api).await?;
        let claims = items.iter().filter(|item| item.is(PVC));
        let refusals = all(claims.map(|pvc| self.prepare_copy(&tenant.api, &store, pvc))).await?;
        importer.refused.extend(refusals.into_iter().flatten());
        self.journal.late = late;
        self.record(importer)
    }

    /// An import's copy is created now, for the admin to fill. Any other is only tried. Returns a refusal.
    async fn prepare_copy(&self, tenant: &Api, store: &str, item: &Item) -> Result<Option<String>> {
        let pvc = tenant.get(&item.address()).await?.filter(|_| item.object.text("status.phase") == "Bound");
        let Some(pvc) = pvc else { return Ok(None) };
        let copy = volumes::copy(&TenantId::of(&self.journal.tenant()), store, &pvc, None);
        let refusal = if self.journal.is_import() {
            match import::create(self.host, &PVC.of(&copy), &copy).await {
                Err(error) if import::is_refusal(&error) => Some(error.to_string()),
                result => result.map(|_| None)?,
            }
        } else {
            import::dry_run(self.host, &PVC.of(&copy), &copy).await?
        };
        Ok(refusal.map(|refusal| format!("the copy of {}: {refusal}", item.address())))
    }

    /// A read-only source still writes status, and a Job that has finished since it was read must not run again.
    async fn read_jobs_again(&mut self) -> Result<()> {
        let Some(control_plane) = &self.journal.control_plane else { return Ok(()) };
        let is_stopping =
            self.host.get(&control_plane.address()).await?.unwrap_or_default().int("spec.replicas") == Some(0);
        if is_stopping || !self.journal.late.iter().any(|item| item.is(JOB)) {
            return Ok(());
        }
        let source = self.clusters.source(false).await?;
        let jobs = source.api.list(JOB, "", Filter::ALL).await?;
        for item in &mut self.journal.late {
            if let Some(job) = jobs.iter().find(|job| job.uid() == item.object.uid()) {
                item.object.set("status", job["status"].clone());
            }
        }
        self.store.save(&self.journal).await
    }

    /// Notes what the vcluster has on the host, once it can no longer change that.
    async fn stop_source(&mut self) -> Result<()> {
        self.read_jobs_again().await?;
        let Some(control_plane) = &self.journal.control_plane else { return Ok(()) };
        let (host, key) = (self.host, Key::of(&control_plane.object));
        vcluster::stop(host, control_plane, self.waiter).await?;
        let tenant = self.clusters.tenant(&self.journal.tenant()).await?;
        let (imported, mut moved) = (tenant.api.list(PVC, "", Filter::ALL).await?, Vec::new());
        let imported: BTreeSet<_> = imported.iter().map(Key::of).collect();
        for (original, volume) in volumes::find(host, &key).await? {
            if imported.contains(&original) {
                moved.push(volume);
            } else {
                self.journal.warn([format!("{} stays on the host, and goes with the vcluster", PVC.of(&volume.claim))]);
            }
        }
        self.journal.volumes = moved;
        self.journal.copies = vcluster::copies(host, &key).await?;
        let service = host.get(&SERVICE.keyed(&key)).await?;
        self.journal.service = service.map(|service| vcluster::saved(SERVICE, &service).object).unwrap_or_default();
        Ok(())
    }

    /// Later steps repeat this, in case something has started the vcluster between two runs.
    async fn stop_pods(&self) -> Result<()> {
        let Some(control_plane) = &self.journal.control_plane else { return Ok(()) };
        let key = Key::of(&control_plane.object);
        vcluster::stop(self.host, control_plane, self.waiter).await?;
        self.waiter.remove_all(self.host, POD, &key.namespace, &vcluster::marker(&key)).await
    }

    async fn move_volumes(&self) -> Result<()> {
        self.stop_pods().await?;
        let tenant = self.clusters.tenant(&self.journal.tenant()).await?;
        let store = store_identity(&tenant.api).await?;
        all_waiting(self.journal.volumes.iter().map(|volume| self.move_volume(&tenant.api, &store, volume))).await
    }

    async fn move_volume(&self, tenant: &Api, store: &str, volume: &Volume) -> Result<()> {
        let address = PVC.keyed(&vcluster::original(&volume.claim));
        let pvc = tenant.get(&address).await?.with_context(|| format!("the tenant has lost {address}"))?;
        let copy = volumes::copy(&TenantId::of(&self.journal.tenant()), store, &pvc, Some(volume));
        volumes::rebind(self.host, &Key::of(&volume.claim), &copy, self.waiter).await
    }

    async fn import_late(&mut self, step: Step) -> Result<()> {
        let (host, key, is_admission) = (self.host, self.journal.tenant(), step == Step::Admission);
        if let Some(vcluster) = self.journal.vcluster().filter(|_| !is_admission) {
            self.stop_pods().await?;
            vcluster::free_addresses(host, &vcluster.namespace, &vcluster::marker(&vcluster), self.waiter).await?;
            vcluster::redirect(host, &self.journal.service, Some(&TenantId::of(&key))).await?;
        }
        let tenant = self.clusters.tenant(&key).await?;
        let (mut importer, late) = (self.importer(&tenant.api), &self.journal.late);
        let due: Vec<_> = late.iter().filter(|item| (import::rank(item) == Rank::Admission) == is_admission).collect();
        let new: Vec<_> = due.iter().copied().filter(|item| import::rank(item) >= Rank::Services).collect();
        importer.create(&new).await?;
        importer.complete(&due).await?;
        if is_admission {
            importer.readmit_pods(late).await?;
        }
        self.record(importer)
    }
}

async fn store_identity(tenant: &Api) -> Result<String> {
    let system = tenant.get(&NAMESPACE.at("", "kube-system")).await?;
    Ok(system.context("the tenant has no kube-system")?.uid().to_owned())
}
