//! Reads the status of a tenant's etcd, and takes at most one step. So nothing has to be remembered, and an operator
//! that stops between two steps leaves nothing half done.

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use sublet_core::json::difference;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_runtime::api::{self, Credentials};
use sublet_runtime::etcd::{self, Client};

use super::status::EtcdStatus;
use crate::apply::Applier;
use crate::control_plane::MAX_REPLICAS;
use crate::etcd_cluster::{EtcdCluster, NO_SPACE, Step};
use crate::names::ETCD_CLIENT_PORT;
use crate::pods::PodExt;
use crate::tenant_client::Connect;
use crate::write::Write;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("the pod {0} has no IP")]
    NoAddress(String),
    #[error("{0} of etcd's members answer as its leader{1}")]
    Leaders(usize, String),
    #[error("etcd has an unknown member at {0:?}")]
    UnknownMember(Vec<String>),
    #[error(transparent)]
    Etcd(#[from] etcd::Error),
    #[error(transparent)]
    Api(#[from] api::Error),
}

pub struct Maintenance<'a> {
    pub applier: &'a Applier,
    pub connect: Connect,
    pub credentials: Credentials,
    pub cluster: EtcdCluster,
}

impl Maintenance<'_> {
    pub async fn run(mut self, status: &mut EtcdStatus, now: Timestamp) -> Result<(), Problem> {
        let surveyed = self.survey().await;
        let had_alarm = status.alarm.is_some();
        if surveyed.is_ok() {
            (status.alarm, status.free_bytes) = (self.cluster.alarm(), Some(self.cluster.free_bytes()));
        }
        // The status learns of an alarm only when this task ends, and reclaiming a full etcd's space takes long.
        if status.alarm.is_some() && !had_alarm {
            status.took_step = true;
            return Ok(());
        }
        let step = surveyed.is_ok().then(|| self.cluster.next(now)).flatten();
        let result = if let Some(step) = step { self.take(step).await } else { surveyed };
        status.took_step = step.is_some() && result.is_ok();
        if matches!(step, Some(Step::Reclaim | Step::Defragment(_))) {
            status.defragmented_at = Some(now);
        }
        if status.took_step {
            tracing::info!(?step, "changed etcd");
        }
        result.map_err(|error| Reason::Degraded.because(format!("{:.400}", error.to_string())))
    }

    fn client(&self, ordinal: usize) -> Result<Client, Error> {
        let member = &self.cluster.members[ordinal];
        let address = member.pod.as_ref().and_then(Pod::ip).ok_or_else(|| Error::NoAddress(member.name.clone()))?;
        Ok(Client::new((self.connect)(&api::url(address, ETCD_CLIENT_PORT), "etcd", &self.credentials)?))
    }

    /// Fails unless there is one leader, and a quorum confirms its list of members.
    async fn survey(&mut self) -> Result<(), Error> {
        let this = &*self;
        let statuses =
            join_all((0..MAX_REPLICAS).map(async |ordinal| Ok::<_, Error>(this.client(ordinal)?.status().await?)))
                .await;
        let why = statuses[0].as_ref().err().map(|error| format!(": {error}")).unwrap_or_default();
        let leads = |ordinal: &usize| {
            statuses[*ordinal].as_ref().is_ok_and(|status| status.leader.as_ref() == Some(&status.header.member_id))
        };
        let leaders: Vec<_> = (0..MAX_REPLICAS).filter(leads).collect();
        let [leader] = leaders[..] else { return Err(Error::Leaders(leaders.len(), why)) };
        let (client, cluster) = (self.client(leader)?, &mut self.cluster);
        cluster.members.iter_mut().zip(statuses).for_each(|(member, status)| member.status = status.ok());
        cluster.leader = leader;
        cluster.alarms = client.alarms().await?.into_iter().take(2 * MAX_REPLICAS).collect();
        if cluster.config_map.is_some() {
            for entry in client.members().await? {
                let member = cluster.members.iter_mut().find(|member| entry.peer_urls == [member.peer_url.as_str()]);
                let Some(member) = member else { return Err(Error::UnknownMember(entry.peer_urls)) };
                member.entry = Some(entry);
            }
        }
        Ok(())
    }

    async fn take(&self, step: Step) -> Result<(), Error> {
        let EtcdCluster { members, leader, config_map, .. } = &self.cluster;
        let delete_pvc = |ordinal: usize| members[ordinal].pvc.iter().flat_map(Write::discard).collect::<Vec<_>>();
        match step {
            Step::UpdateConfigMap => {
                let Some(config_map) = config_map else { return Ok(()) };
                let change = difference(&json!(config_map.data), &json!(self.cluster.wanted_data()));
                self.applier
                    .write_all(change.map(|data| Write::patch_version(config_map, json!({"data": data}))))
                    .await?;
            }
            Step::Add(ordinal) => self.reconfigure(&[ordinal], true).await?,
            Step::Promote(ordinal) => self.client(*leader)?.promote(members[ordinal].id()).await?,
            Step::MoveLeader => self.client(*leader)?.move_leader(members[0].id()).await?,
            Step::Remove(ordinal) => self.reconfigure(&self.cluster.removable(ordinal), false).await?,
            Step::Replace { ordinal, wipe } => {
                self.reconfigure(&[ordinal], false).await?;
                self.applier.write_all(if wipe { delete_pvc(ordinal) } else { Vec::new() }).await?;
                // It serves nothing, and the kubelet would wait ever longer before it tried etcd again.
                self.applier.write_all(members[ordinal].pod.as_ref().map(|pod| Write::delete(pod, Some(1)))).await?;
            }
            Step::DeletePvc(ordinal) => self.applier.write_all(delete_pvc(ordinal)).await?,
            Step::Defragment(ordinal) => self.client(ordinal)?.defragment().await?,
            Step::Reclaim => self.reclaim().await?,
        }
        Ok(())
    }

    /// Adds or removes the first of these members for which some voter accepts the change. After one failed send, a
    /// member counts a peer as inactive until their streams connect anew, and for that long refuses changes to a
    /// healthy cluster.
    async fn reconfigure(&self, ordinals: &[usize], adds: bool) -> Result<(), Error> {
        for voter in self.cluster.voters() {
            let client = self.client(voter)?;
            for ordinal in ordinals {
                let member = &self.cluster.members[*ordinal];
                match if adds { client.add_learner(&member.peer_url).await } else { client.remove(member.id()).await } {
                    Err(etcd::Error::Unhealthy) => tracing::info!(voter, ordinal, "etcd refused a change of members"),
                    result => return Ok(result?),
                }
            }
        }
        Err(etcd::Error::Unhealthy.into())
    }

    /// The API server compacts every five minutes, but has to write in order to. If etcd is still full afterwards, it
    /// raises the alarm again.
    async fn reclaim(&self) -> Result<(), Error> {
        let (EtcdCluster { members, leader, alarms, .. }, client) = (&self.cluster, self.client(self.cluster.leader)?);
        client.compact(members[*leader].status.as_ref().map_or("", |status| &status.header.revision)).await?;
        for (ordinal, member) in members.iter().enumerate() {
            if member.status.is_some() {
                self.client(ordinal)?.defragment().await?;
            }
        }
        for alarm in alarms {
            if alarm.alarm == NO_SPACE {
                client.disarm(alarm).await?;
            }
        }
        Ok(())
    }
}
