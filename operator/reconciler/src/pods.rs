//! Helpers that inspect the pods that the operator creates.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    Container, ContainerStateTerminated, ContainerStatus, NodeSelectorTerm, PersistentVolume, Pod, PodCondition,
    PodSpec,
};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::report::Problem;
use sublet_core::selector::Selector;
use sublet_core::workload::pod_problem;

use crate::kinds::Kind;

pub const API_SERVER: &str = "kube-apiserver";
pub const CONTROLLER_MANAGER: &str = "kube-controller-manager";
pub const SCHEDULER: &str = "kube-scheduler";
pub const ETCD: &str = "etcd";

pub fn container<'a>(spec: Option<&'a PodSpec>, name: &str) -> Option<&'a Container> {
    spec?.containers.iter().find(|container| container.name == name)
}

pub fn has_flag(container: Option<&Container>, flag: &str) -> bool {
    container.iter().filter_map(|container| container.command.as_ref()).flatten().any(|word| word == flag)
}

pub fn terminated(status: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    status.state.as_ref()?.terminated.as_ref()
}

pub fn is_running(status: &ContainerStatus) -> bool {
    status.state.as_ref().is_some_and(|state| state.running.is_some())
}

pub fn is_waiting(status: &ContainerStatus) -> bool {
    status.state.as_ref().is_some_and(|state| state.waiting.is_some())
}

/// The last line of a container's termination message.
pub fn last_line(end: &ContainerStateTerminated) -> Option<&str> {
    end.message.as_deref()?.trim().lines().last()
}

pub fn can_mount(node: &Value, pv: &PersistentVolume) -> bool {
    let required = pv.spec.as_ref().and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
    let matches = |term: &NodeSelectorTerm| {
        Selector::all_of(&json!(term.match_expressions)).matches(node.labels())
            && Selector::all_of(&json!(term.match_fields)).matches(&json!({"metadata.name": node.name()}))
    };
    required.is_none_or(|required| required.node_selector_terms.iter().any(matches))
}

pub trait PodExt {
    fn pod(&self) -> &Pod;

    fn phase(&self) -> Option<&str> {
        self.pod().status.as_ref()?.phase.as_deref()
    }

    fn node_name(&self) -> Option<&str> {
        self.pod().spec.as_ref()?.node_name.as_deref()
    }

    fn ip(&self) -> Option<&str> {
        self.pod().status.as_ref()?.pod_ip.as_deref()
    }

    fn ready_condition(&self) -> Option<&PodCondition> {
        self.pod().status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")
    }

    /// Since when it has been Ready, or has not.
    fn ready_changed_at(&self) -> Option<Timestamp> {
        Some(self.ready_condition()?.last_transition_time.as_ref()?.0)
    }

    fn is_ready(&self) -> bool {
        self.ready_condition().is_some_and(|ready| ready.status == "True")
    }

    fn is_serving(&self) -> bool {
        self.is_ready() && !self.pod().is_terminating()
    }

    fn is_finished(&self) -> bool {
        matches!(self.phase(), Some("Succeeded" | "Failed"))
    }

    /// For a pod that is never restarted. Its phase says so only seconds later, once its sandbox is gone too.
    fn has_succeeded(&self) -> bool {
        let (all, is_done) = (self.container_statuses(), |one| terminated(one).is_some_and(|end| end.exit_code == 0));
        self.phase() == Some("Succeeded") || !all.is_empty() && all.iter().all(is_done)
    }

    fn container_statuses(&self) -> &[ContainerStatus] {
        self.pod().status.as_ref().and_then(|status| status.container_statuses.as_deref()).unwrap_or_default()
    }

    fn container_status(&self, name: &str) -> Option<&ContainerStatus> {
        self.container_statuses().iter().find(|status| status.name == name)
    }

    /// Whether its API server has passed its startup probe.
    fn has_served(&self) -> bool {
        self.container_status(API_SERVER).is_some_and(|status| status.started == Some(true))
    }

    /// Why it is not Ready.
    fn problem(&self) -> Problem {
        pod_problem(&json!(self.pod()))
    }
}

impl PodExt for Pod {
    fn pod(&self) -> &Pod {
        self
    }
}
