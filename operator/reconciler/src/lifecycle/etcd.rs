//! Schedules the maintenance of a tenant's etcd, and reports its health.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::risk::{HIGHLY_AVAILABLE, STORE_WRITABLE};

use super::spread;
use crate::condition::Condition;
use crate::control_plane::{ControlPlane, MAX_REPLICAS};
use crate::decision::Decision;
use crate::etcd_cluster::{EtcdCluster, EtcdMember};
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::ETCD_PEER_PORT;
use crate::observe::Observed;
use crate::pods::{ETCD, PodExt, is_running};
use crate::resolve::Config;
use crate::tasks::{BackgroundTask, TaskKind, Work};
use crate::write::Write;

const BUSY_PERIOD: Duration = Duration::from_secs(1);
const REPLICATED_PERIOD: Duration = Duration::from_secs(15);
const SINGLE_PERIOD: Duration = Duration::from_mins(1);
/// Bytes a second. etcd is checked again before writes at this rate could have filled it.
const FASTEST_GROWTH: u64 = 32 << 20;
/// A shorter period needs more frequent reconciles than a settled tenant gets.
const NEARLY_FULL: Duration = Duration::from_secs(10);
/// A member answers nothing while it is defragmented, so an etcd that stays full is left alone for this long.
const DEFRAGMENTATION_PERIOD: Duration = Duration::from_mins(2);

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let (mut decision, plane, names, now) = (Decision::default(), &observed.control_plane, config.names, observed.now);
    if plane.replicas.is_empty() {
        return Ok(decision);
    }
    for pod in plane.pods().filter(|pod| config.spec.control_plane.storage.ephemeral && has_lost_its_data(pod)) {
        decision.write(observed, [Write::delete(pod, Some(1))]);
    }
    let (last, config_map) = (observed.tasks.last(TaskKind::Etcd, ""), observed.get::<ConfigMap>(&names.members()));
    let is_complete = plane.is_settled() && plane.replicas.len() == MAX_REPLICAS && config.replicas == MAX_REPLICAS;
    decision.is_busy = config_map.is_some() && !is_complete;
    let period = match config_map {
        _ if last.etcd.took_step => Duration::ZERO,
        Some(_) if decision.is_busy => BUSY_PERIOD,
        Some(_) => REPLICATED_PERIOD,
        None => SINGLE_PERIOD,
    };
    let period = period
        .min(last.etcd.free_bytes.map_or(period, |free| Duration::from_secs(free / FASTEST_GROWTH)).max(BUSY_PERIOD));
    decision.is_busy |= period < NEARLY_FULL && last.etcd.free_bytes.is_some() && !last.etcd.took_step;
    // The first maintenance waits one period after the tenant is created or the leader changes.
    let known_since = plane.set.as_ref().and_then(Kind::created).unwrap_or_default().max(observed.tasks.leading_since);
    if last.is_due(period, now) && known_since + period <= now && config.external_etcd().is_none() {
        let member = |ordinal| EtcdMember {
            peer_url: format!("{}:{ETCD_PEER_PORT}", names.member_url(&names.pod(ordinal).name)),
            name: names.pod(ordinal).name,
            pod: plane.replicas.get(ordinal).cloned().flatten(),
            pvc: observed.get(&names.pvc(ordinal)),
            ..EtcdMember::default()
        };
        let cluster = EtcdCluster {
            members: std::array::from_fn(member),
            config_map,
            size: observed.etcd_size(),
            wanted: config.replicas,
            is_settled: plane.is_settled(),
            may_defragment: last.etcd.defragmented_at.is_none_or(|time| time + DEFRAGMENTATION_PERIOD <= now),
            ..EtcdCluster::default()
        };
        let credentials = observed.keys(&names.pki()).credentials("etcd-ca.crt", "etcd-client");
        decision
            .start
            .push(BackgroundTask { input: String::new(), work: Work::MaintainEtcd(Box::new(cluster), credentials) });
    }
    if config.replicas > 1 {
        let problem = match degradation(plane, last.problem) {
            None => spread::decide(config, observed, &mut decision)?,
            problem => problem,
        };
        decision.conditions.push(Condition::true_unless(HIGHLY_AVAILABLE, problem));
    }
    decision.conditions.extend(last.etcd.alarm.map(|cause| Condition::new(STORE_WRITABLE, false, cause)));
    Ok(decision)
}

/// An ephemeral etcd starts empty when it restarts, but the API server would go on answering from its caches. One that
/// cannot run at all is left to the kubelet's back-off.
fn has_lost_its_data(pod: &Pod) -> bool {
    pod.container_status(ETCD).is_some_and(|etcd| etcd.restart_count > 0 && is_running(etcd)) && !pod.is_terminating()
}

/// A pod is Ready only while its etcd is a voting member, so the pods show etcd's health.
fn degradation(plane: &ControlPlane, failure: Option<Problem>) -> Option<Problem> {
    let reason = if plane.replicas.len() < MAX_REPLICAS { Reason::Growing } else { Reason::Degraded };
    let mut causes = vec![format!("{} of {MAX_REPLICAS} replicas serve", plane.serving())];
    causes.extend(plane.pods().find(|pod| !pod.is_serving()).map(|pod| pod.problem().message));
    causes.extend(failure.map(|failure| failure.message));
    (plane.serving() < MAX_REPLICAS).then(|| reason.because(causes.join("; ")))
}
