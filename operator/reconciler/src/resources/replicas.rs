//! How many pods each part of a tenant runs. Nothing else decides that.

use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod, TopologySpreadConstraint};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use sublet_core::pod_spec::{HOSTNAME, ZONE, default, match_labels};
use sublet_core::resource::Key;
use sublet_core::sleep::{Phase, State};

use super::desired::Desired;
use crate::control_plane::MAX_REPLICAS;
use crate::names::{CONTROL_PLANE, SYNCER};
use crate::observe::Observed;
use crate::pods::{CONTROLLER_MANAGER, container, has_flag};
use crate::records::RestoreRequest;
use crate::resolve::Config;

/// Annotation on the StatefulSet while a restore is asked for, since the syncer's report goes with the workload namespace.
pub const HAS_SERVED: &str = "sublet.dev/has-served";

pub fn has_served(observed: &Observed<'_>) -> bool {
    observed.report != default() || observed.control_plane.annotation(HAS_SERVED).is_some()
}

pub struct Replicas {
    /// The control plane's size while it runs. It follows the spec one member at a time.
    pub members: usize,
    /// Whether the control plane is set up for more than one pod. It stays so until the last that could still lead the
    /// controllers is gone.
    pub is_replicated: bool,
    /// Whether the API's Service sends its traffic to the operator alone.
    pub is_diverted: bool,
    pub control_plane: i32,
    pub syncer: i32,
    pub plugins: i32,
}

impl Replicas {
    pub fn new(config: &Config<'_>, observed: &Observed<'_>) -> Self {
        let (names, plane) = (config.names, &observed.control_plane);
        let (members, is_shrinking) = if config.spec.control_plane.storage.external {
            // No others join a first pod whose controllers do not take part in leader election.
            let elects = |pod: Pod| has_flag(container(pod.spec.as_ref(), CONTROLLER_MANAGER), "--leader-elect=true");
            let members = if observed.get(&names.pod(0)).is_none_or(elects) { config.replicas } else { 1 };
            (members, (1..MAX_REPLICAS).any(|ordinal| observed.has::<Pod>(&names.pod(ordinal))))
        } else {
            let has_spare = (1..MAX_REPLICAS).any(|ordinal| observed.has::<PersistentVolumeClaim>(&names.pvc(ordinal)));
            (observed.etcd_size(), has_spare && observed.has::<ConfigMap>(&names.members()))
        };

        let phase = State::current(config.cluster).phase;
        let is_diverted = phase == Phase::Asleep || phase == Phase::Waking && plane.ready_api_server().is_none();
        // The syncer stops first, so that the tenant does not see its pods end. It starts with the control plane,
        // because no pod is replaced until it runs.
        let syncs = !State::current(config.cluster).is_resting();

        let restore = observed.restore();
        // A new tenant does not start empty before its restore, or it could be mistaken for the restored one.
        let awaits_restore = RestoreRequest::of(config.spec)
            .is_some_and(|request| !request.file.is_empty() && request.file != restore.done)
            && plane.replicas.is_empty()
            && !has_served(observed);
        let runs = !awaits_restore && restore.attempt.is_none();

        Self {
            members,
            is_replicated: config.replicas > 1 || members > 1 || is_shrinking,
            is_diverted,
            control_plane: if runs && phase != Phase::Asleep { i32::try_from(members).unwrap_or(1) } else { 0 },
            syncer: if runs && syncs { 1 + i32::from(config.replicas > 1) } else { 0 },
            plugins: syncs.into(),
        }
    }

    pub fn pdbs(&self, config: &Config<'_>) -> Vec<Desired> {
        let pdb = |component, key: Key, unhealthy: &str| {
            let spec = PodDisruptionBudgetSpec {
                selector: Some(match_labels(config.selector(component))),
                max_unavailable: Some(IntOrString::Int(1)),
                unhealthy_pod_eviction_policy: Some(unhealthy.into()),
                min_available: None,
            };
            Desired::of(&PodDisruptionBudget {
                metadata: config.metadata(component, key),
                spec: Some(spec),
                status: None,
            })
        };
        // An unready pod may still have a vote in etcd, so it too may go only while the other two serve.
        let control_plane = self.is_replicated.then(|| pdb(CONTROL_PLANE, config.names.key.clone(), "IfHealthyBudget"));
        control_plane
            .into_iter()
            .chain((config.replicas > 1).then(|| pdb(SYNCER, config.names.syncer(), "AlwaysAllow")))
            .collect()
    }
}

/// Cordoned nodes do not count, so a drain of a small host doubles pods up and leaves none Pending.
pub fn spread(config: &Config<'_>, component: &str, over_nodes: &str) -> Vec<TopologySpreadConstraint> {
    let over = |key: &str, otherwise: &str| TopologySpreadConstraint {
        topology_key: key.into(),
        max_skew: 1,
        when_unsatisfiable: otherwise.into(),
        node_taints_policy: Some("Honor".into()),
        label_selector: Some(match_labels(config.selector(component))),
        ..default()
    };
    vec![over(HOSTNAME, over_nodes), over(ZONE, "ScheduleAnyway")]
}
