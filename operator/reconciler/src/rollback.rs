//! The last control plane that worked, and when to go back to it.
//!
//! It is recorded when a change to the pods begins, and forgotten once a changed pod has served. The record is in the
//! operator's namespace, since whoever could write it could have any pod created.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, ContainerStatus, Pod, PodSpec};
use serde::{Deserialize, Serialize};
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_crds::{Components, Conditions};

use crate::condition::CONTROL_PLANE_READY;
use crate::control_plane::ControlPlane;
use crate::kinds::Kind;
use crate::observe::Observed;
use crate::pods::{API_SERVER, ETCD, PodExt, container, is_waiting, terminated};
use crate::versions::stage::version_in;

/// Annotation on the StatefulSet while there is a record: a hash of the control plane that is being tried.
pub const ATTEMPT: &str = "sublet.dev/attempt";
/// Annotation on a VirtualCluster. A new value has a change that failed tried again.
pub const RETRY: &str = "sublet.dev/retry";
pub const ENTRY: &str = "previous";
/// A pod whose controller manager keeps exiting is Ready for moments.
const PROVEN_AFTER: Duration = Duration::from_secs(30);
const REFUSED_FOR: Duration = Duration::from_secs(15);
const NOT_PULLED_FOR: Duration = Duration::from_secs(30);
/// Long enough for an autoscaler to add a node.
const STUCK_FOR: Duration = Duration::from_mins(3);
/// Long enough for a slow pull.
const STARTING_FOR: Duration = Duration::from_mins(10);

#[derive(Clone, Deserialize, Serialize)]
pub struct Previous {
    pub pod: PodSpec,
    pub files: BTreeMap<String, String>,
    /// The members that this pod is set up for: 1 or 3.
    pub replicas: usize,
    /// When the change began.
    pub since: Timestamp,
    /// While there is one, the control plane runs as this record says.
    pub failure: Option<FailedChange>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct FailedChange {
    inputs: String,
    pub cause: String,
}

fn etcd_image(spec: Option<&PodSpec>) -> Option<&str> {
    container(spec, ETCD)?.image.as_deref()
}

impl Previous {
    /// The record, with the failure of the change if that shows by now. `None` once a newer Kubernetes or etcd is
    /// `in_use`, since an older one may not read what that wrote, or once `attempt` is not the one that failed.
    pub fn observe(
        observed: &Observed<'_>,
        (version, components): &(String, Components),
        attempt: &str,
    ) -> Option<Self> {
        let record = observed.get::<ConfigMap>(&observed.names.previous())?.data?.remove(ENTRY)?;
        let (mut previous, plane) = (serde_json::from_str::<Self>(&record).ok()?, &observed.control_plane);
        let etcd = etcd_image(Some(&previous.pod));
        let has_etcd = etcd.zip(components.etcd.as_deref()).is_none_or(|(image, in_use)| image.ends_with(in_use));
        let has_run =
            |pod: &Pod| pod.container_status(ETCD).is_some_and(|etcd| etcd.restart_count > 0 || !is_waiting(etcd));
        if version_in(Some(&previous.pod)) != Some(version) || !has_etcd {
            return None;
        } else if let Some(failure) = &previous.failure {
            return (failure.inputs == attempt).then_some(previous);
        } else if etcd != etcd_image(plane.template()) && current_pods(plane).any(has_run) {
            return None;
        }
        let cause = failure(observed, previous.since).filter(|_| plane.annotation(ATTEMPT) == Some(attempt));
        previous.failure = cause.map(|cause| FailedChange { inputs: attempt.to_owned(), cause });
        Some(previous)
    }

    /// Why the tenant is Stalled, while it runs as this record says.
    pub fn problem(&self) -> Option<Problem> {
        let FailedChange { cause, .. } = self.failure.as_ref()?;
        let message = format!("a change to the control plane did not start, so it runs as it did before: {cause}");
        Some(Reason::RolledBack.because(message))
    }
}

fn current_pods(plane: &ControlPlane) -> impl Iterator<Item = &Pod> {
    plane.pods().filter(|pod| plane.is_observed() && !plane.is_outdated(pod) && !pod.is_terminating())
}

/// Whether the StatefulSet's template is known to work.
pub fn is_proven(observed: &Observed<'_>) -> bool {
    let is_steady = |pod: &Pod| pod.ready_changed_at().is_some_and(|since| since + PROVEN_AFTER <= observed.now);
    current_pods(&observed.control_plane).any(|pod| pod.is_ready() && is_steady(pod))
}

/// Why no pod of the StatefulSet's template starts, once waiting is unlikely to help. `since` is when it was written.
pub fn failure(observed: &Observed<'_>, since: Timestamp) -> Option<String> {
    let (plane, now) = (&observed.control_plane, observed.now);
    if !plane.is_observed() || current_pods(plane).any(PodExt::is_ready) {
        return None;
    }
    let refusal = observed.cluster.condition(CONTROL_PLANE_READY).filter(|ready| {
        let has_lasted = since.max(ready.last_transition_time.0) + REFUSED_FOR <= now;
        ready.reason == Reason::PodRefused && has_lasted && plane.replicas.iter().any(Option::is_none)
    });
    let of_pod = |pod: &Pod| {
        let Problem { reason, message } = pod.problem();
        let patience = match Reason::parse(&reason) {
            Some(Reason::Crashing) if pod.container_statuses().iter().any(keeps_exiting) => Duration::ZERO,
            Some(Reason::ImagePullFailed) => NOT_PULLED_FOR,
            Some(Reason::Starting) => STARTING_FOR,
            _ => STUCK_FOR,
        };
        (pod.created().unwrap_or(since) + patience <= now).then_some(message)
    };
    refusal.map(|refusal| refusal.message.clone()).or_else(|| current_pods(plane).find_map(of_pod))
}

/// By itself, as on a bad flag. The controller manager does not count: it also exits while it awaits the API server.
fn keeps_exiting(status: &ContainerStatus) -> bool {
    let end = terminated(status).or(status.last_state.as_ref().and_then(|state| state.terminated.as_ref()));
    let is_own_exit = end.is_some_and(|end| (1..=2).contains(&end.exit_code));
    [API_SERVER, ETCD].contains(&status.name.as_str()) && status.restart_count >= 2 && is_own_exit
}
