//! Chooses the next step for a tenant's etcd: members to add, remove or replace, and space to reclaim.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, ContainerStateTerminated, PersistentVolumeClaim, Pod};
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_runtime::etcd::{Alarm, Member, Status};

use crate::control_plane::{MAX_REPLICAS, REVISION, members_data};
use crate::kinds::Kind;
use crate::pods::{ETCD, PodExt, is_waiting, terminated};

pub const NO_SPACE: &str = "NOSPACE";
/// What etcd's last log lines contain when its PV is empty and it was given no peers to join.
const EMPTY: &str = "cannot fetch cluster info from peer urls";
/// An etcd that ran for longer than this could read its data.
const SHORT_RUN: Duration = Duration::from_mins(1);
/// A younger PVC is not replaced, or a fault that a new PV does not fix would use up one PV after another.
const YOUNG_PVC: Duration = Duration::from_mins(5);
/// A smaller database is not worth defragmenting.
const SMALL: u64 = 64 << 20;
/// etcd's defaults for `--quota-backend-bytes` and `--max-request-bytes`.
const QUOTA: u64 = 2 << 30;
const LARGEST_REQUEST: u64 = 3 << 19;

/// One ordinal of the StatefulSet.
#[derive(Default)]
pub struct EtcdMember {
    pub name: String,
    pub peer_url: String,
    pub pod: Option<Pod>,
    pub pvc: Option<PersistentVolumeClaim>,
    /// In the leader's list of members.
    pub entry: Option<Member>,
    /// The status that its etcd reports.
    pub status: Option<Status>,
}

#[derive(Default)]
pub struct EtcdCluster {
    pub members: [EtcdMember; MAX_REPLICAS],
    pub leader: usize,
    pub alarms: Vec<Alarm>,
    /// Only a replicated tenant has one.
    pub config_map: Option<ConfigMap>,
    pub size: usize,
    pub wanted: usize,
    /// Whether every pod is up to date and serves.
    pub is_settled: bool,
    /// Whether the last defragmentation is long enough ago.
    pub may_defragment: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    UpdateConfigMap,
    /// As a learner, which has no vote, so that one that never starts costs no quorum.
    Add(usize),
    Promote(usize),
    /// Makes the first member the leader.
    MoveLeader,
    Remove(usize),
    /// Removes a member that cannot start, so that it is added again. With `wipe`, it gets a new PVC.
    Replace {
        ordinal: usize,
        wipe: bool,
    },
    DeletePvc(usize),
    Defragment(usize),
    /// Compacts, defragments every member, and clears the space alarms.
    Reclaim,
}

impl EtcdMember {
    pub fn id(&self) -> &str {
        self.entry.as_ref().map_or("", |entry| &entry.id)
    }

    fn has_joined(&self) -> bool {
        self.entry.is_some()
    }

    fn is_learner(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.is_learner)
    }

    fn answers(&self) -> bool {
        self.has_joined()
            && self
                .status
                .as_ref()
                .is_some_and(|status| status.header.member_id == self.id() && status.leader.is_some())
    }

    fn revision(&self) -> Option<&str> {
        self.pod.as_ref()?.label(REVISION)
    }

    fn is_fragmented(&self) -> bool {
        let bytes = |text: &str| text.parse::<u64>().unwrap_or_default();
        let sizes = self.status.as_ref().map(|status| (bytes(&status.db_size), bytes(&status.db_size_in_use)));
        sizes.is_some_and(|(size, in_use)| size > SMALL && in_use < size / 2)
    }

    /// How its etcd ended, unless it runs.
    fn last_run(&self) -> Option<&ContainerStateTerminated> {
        let etcd = self.pod.as_ref()?.container_status(ETCD)?;
        if is_waiting(etcd) { etcd.last_state.as_ref()?.terminated.as_ref() } else { terminated(etcd) }
    }

    /// Whether etcd exits by itself, as it does on corrupt data, rather than being killed.
    fn keeps_failing(&self) -> bool {
        let restarts = self.pod.as_ref().and_then(|pod| pod.container_status(ETCD)).map(|etcd| etcd.restart_count);
        self.last_run().is_some_and(|run| {
            let is_short = run
                .started_at
                .as_ref()
                .zip(run.finished_at.as_ref())
                .is_some_and(|(from, to)| to.0 < from.0 + SHORT_RUN);
            is_short && restarts >= Some(2) && (0..=2).contains(&run.exit_code)
        })
    }
}

impl EtcdCluster {
    pub fn next(&self, now: Timestamp) -> Option<Step> {
        self.config_map.as_ref().and_then(|config_map| self.membership(config_map, now)).or_else(|| self.upkeep())
    }

    /// What the ConfigMap should have.
    pub fn wanted_data(&self) -> BTreeMap<String, String> {
        let needed = self.members.iter().rposition(EtcdMember::has_joined).map_or(1, |last| last + 1);
        let members = self.members.iter().filter(|member| member.has_joined());
        let peers: Vec<_> = members.map(|member| format!("{}={}", member.name, member.peer_url)).collect();
        // A member that is being replaced keeps its pod.
        let size = if self.wanted > 1 { needed.max(self.size) } else { needed };
        members_data(size, self.members.iter().any(EtcdMember::is_learner).then(|| peers.join(",")))
    }

    /// What the fullest member has left of its quota.
    pub fn free_bytes(&self) -> u64 {
        let sizes = self.members.iter().filter_map(|member| member.status.as_ref()?.db_size.parse::<u64>().ok());
        QUOTA.saturating_sub(sizes.max().unwrap_or_default())
    }

    /// etcd raises its space alarm only when it has refused a write, so the size counts too.
    pub fn alarm(&self) -> Option<Problem> {
        if self.alarms.iter().any(|alarm| alarm.alarm != NO_SPACE) {
            return Some(Reason::Corrupt.because("etcd has found that its members' data differ"));
        }
        (!self.alarms.is_empty() || self.free_bytes() < LARGEST_REQUEST).then(|| {
            Reason::NoSpace.because("etcd has reached its quota and takes only deletions; delete objects to make room")
        })
    }

    /// The leader, and then the other voters that answer.
    pub fn voters(&self) -> Vec<usize> {
        let follows = |index: &usize| {
            *index != self.leader && self.members[*index].answers() && !self.members[*index].is_learner()
        };
        std::iter::once(self.leader).chain((0..MAX_REPLICAS).filter(follows)).collect()
    }

    /// The members that [`Step::Remove`] may remove. While all answer, the order does not matter.
    pub fn removable(&self, chosen: usize) -> Vec<usize> {
        let others = (1..MAX_REPLICAS).filter(|index| *index != chosen && self.members.iter().all(EtcdMember::answers));
        std::iter::once(chosen).chain(others).collect()
    }

    fn find(&self, test: impl Fn(usize, &EtcdMember) -> bool) -> Option<usize> {
        (0..MAX_REPLICAS).find(|index| test(*index, &self.members[*index]))
    }

    fn membership(&self, config_map: &ConfigMap, now: Timestamp) -> Option<Step> {
        if config_map.data != Some(self.wanted_data()) {
            return Some(Step::UpdateConfigMap);
        }
        let first = &self.members[0];
        if self.wanted == 1 && first.answers() && !first.is_learner() {
            // An unresponsive member is removed first, since removing a healthy one would lose the quorum.
            let others = (1..MAX_REPLICAS).filter(|index| self.members[*index].has_joined());
            if let Some(leaving) = others.max_by_key(|index| !self.members[*index].answers()) {
                return Some(if self.leader == 0 { Step::Remove(leaving) } else { Step::MoveLeader });
            }
        }
        if let Some(step) = (0..MAX_REPLICAS).find_map(|member| self.replacement(member, now)) {
            return Some(step);
        }
        let spare = |index: usize, member: &EtcdMember| {
            index >= self.size && member.pvc.as_ref().is_some_and(|pvc| !pvc.is_terminating())
        };
        if let Some(index) = self.find(spare) {
            return Some(Step::DeletePvc(index));
        }
        if let Some(index) = self.find(|_, member| member.is_learner()) {
            return self.members[index].answers().then_some(Step::Promote(index));
        }
        let index = self.find(|index, member| index < self.wanted && !member.has_joined())?;
        // The first pod's controllers must already use leader election, and a new member needs a new PVC.
        (index < self.size || self.is_settled && self.members[index].pvc.is_none()).then_some(Step::Add(index))
    }

    /// Only while every other voter answers, since then they have all that the member had.
    fn replacement(&self, index: usize, now: Timestamp) -> Option<Step> {
        let member = &self.members[index];
        let doubtful = |other: usize, peer: &EtcdMember| {
            other != index && peer.has_joined() && !peer.is_learner() && !peer.answers()
        };
        let leaving = member.pod.as_ref().is_some_and(Kind::is_terminating)
            || member.pvc.as_ref().is_some_and(Kind::is_terminating);
        if !member.has_joined() || member.answers() || leaving || self.find(doubtful).is_some() {
            return None;
        } else if member.last_run().and_then(|run| run.message.as_ref()).is_some_and(|message| message.contains(EMPTY))
        {
            // A learner has only started before the ConfigMap named its peers.
            return (!member.is_learner()).then_some(Step::Replace { ordinal: index, wipe: false });
        }
        // Unless the same pod works for another member, the fault may be in the pod's spec and not in the PV.
        let proven = self.find(|_, peer| peer.answers() && peer.revision() == member.revision()).is_some();
        let old = member.pvc.as_ref().and_then(Kind::created).is_some_and(|made| made + YOUNG_PVC < now);
        let lost = member.pvc.as_ref().and_then(|pvc| pvc.status.as_ref()?.phase.as_deref()) == Some("Lost");
        (lost || proven && old && member.keeps_failing()).then_some(Step::Replace { ordinal: index, wipe: true })
    }

    fn upkeep(&self) -> Option<Step> {
        if !self.may_defragment {
            return None;
        } else if self.alarms.iter().any(|alarm| alarm.alarm == NO_SPACE) || self.free_bytes() < LARGEST_REQUEST {
            return Some(Step::Reclaim);
        }
        self.find(|_, member| self.is_settled && member.is_fragmented()).map(Step::Defragment)
    }
}

#[cfg(test)]
mod tests;
