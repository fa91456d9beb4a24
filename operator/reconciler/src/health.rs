//! The health of each part of a tenant, and the cause of any problem.

use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Event, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use sublet_core::reason::Reason;
use sublet_core::report::{Problem, Report};
use sublet_core::resource::{EVENT, Key};

use crate::control_plane::AWAITED;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::{ACCEPT_STORE, CONTROL_PLANE, SYNCER};
use crate::observe::Observed;
use crate::pods::PodExt;
use crate::tasks::TaskKind;
use crate::write::Query;

const LEASE_STALE_AFTER: Duration = Duration::from_secs(20);
/// Younger objects are assumed to be starting, so a normal start makes no requests for Events.
const STARTING_FOR: Duration = Duration::from_secs(3);

/// `None` means healthy.
pub struct Health {
    pub control_plane: Option<Problem>,
    pub syncer: Option<Problem>,
    pub dns: Option<Problem>,
}

fn starting(what: &str) -> Problem {
    Reason::Starting.because(format!("{what} is starting"))
}

impl Health {
    pub fn all(problem: &Problem) -> Self {
        Self { control_plane: Some(problem.clone()), syncer: Some(problem.clone()), dns: Some(problem.clone()) }
    }

    /// `Err` is a read that the controller has to make first.
    pub fn of(observed: &Observed<'_>) -> Result<Self, Query> {
        let control_plane = control_plane(observed).or_else(|error| match error {
            ReadError::NotRead(query) => Err(query),
            ReadError::Failed(failure) => Ok(Some(failure.problem())),
        })?;
        let report = &observed.report;
        let is_unknown = report.store.is_empty()
            || report.problem.as_ref().is_some_and(|problem| problem.reason == Reason::Starting);
        let dns = report.dns_problem.clone().or_else(|| is_unknown.then(|| starting("the tenant's DNS")));
        Ok(Self { control_plane, syncer: syncer(observed), dns })
    }
}

fn control_plane(observed: &Observed<'_>) -> Result<Option<Problem>, ReadError> {
    let plane = &observed.control_plane;
    let Some(set) = &plane.set else { return Ok(Some(starting("the control plane"))) };
    if plane.is_available() {
        return Ok(set.annotation(AWAITED).map(|awaited| {
            // A pod beyond the StatefulSet's replicas counts too: on a node that is down, it never stops.
            let pod = observed.pods(CONTROL_PLANE).into_iter().find(|pod| !pod.is_serving()).map(|pod| pod.problem());
            let causes = pod.into_iter().chain(observed.tasks.last(TaskKind::Etcd, "").problem);
            Reason::Starting.because(causes.fold(awaited.to_owned(), |all, cause| format!("{all}; {}", cause.message)))
        }));
    }
    let problem = match plane.suspect() {
        Some(pod) if pod.is_ready() => Reason::Starting.because("the control plane is being replaced"),
        Some(pod) => pod.problem(),
        None => {
            match last_warning(observed, set)?.filter(|warning| warning.reason.as_deref() == Some("FailedCreate")) {
                Some(warning) => Reason::PodRefused.because(warning.message.unwrap_or_default()),
                None => starting("the control plane"),
            }
        }
    };
    let is_pending = |pvc: &PersistentVolumeClaim| {
        pvc.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Pending"))
    };
    let Some(pvc) = observed.pvcs().into_iter().find(is_pending) else { return Ok(Some(problem)) };
    let class = pvc.spec.as_ref().and_then(|spec| spec.storage_class_name.as_deref()).unwrap_or_default();
    let pending = |why: &str| Reason::VolumePending.because(format!("the PVC {} has no PV yet: {why}", pvc.name()));
    Ok(Some(if class.is_empty() {
        let message =
            "the host has no default StorageClass: set spec.controlPlane.storage.storageClassName, or ephemeral";
        Reason::StorageClassMissing.because(message)
    } else if observed.read::<StorageClass>(&Key::new("", class))?.is_none() {
        Reason::StorageClassMissing.because(format!("the host has no StorageClass {class}"))
    } else if let Some(warning) = last_warning(observed, &pvc)? {
        pending(&warning.message.unwrap_or_default())
    } else if problem.message.contains("unbound immediate") {
        pending("it awaits its provisioner")
    } else {
        problem
    }))
}

fn last_warning(observed: &Observed<'_>, object: &impl Kind) -> Result<Option<Event>, ReadError> {
    if object.created().is_some_and(|created| created + STARTING_FOR > observed.now) {
        return Ok(None);
    }
    let (namespace, fields) = (object.key().namespace, format!("involvedObject.uid={}", object.uid()));
    let events = observed.history.answer(Query::List { resource: EVENT, namespace, labels: String::new(), fields })?;
    let last = events.iter().filter_map(Event::parse).max_by_key(|event| event.last_timestamp.clone());
    Ok(last.filter(|event| event.type_.as_deref() == Some("Warning")))
}

/// Why the host creates no pod for a Deployment.
pub fn replica_failure(deployment: &Deployment) -> Option<Problem> {
    let failure = deployment
        .status
        .as_ref()?
        .conditions
        .as_ref()?
        .iter()
        .find(|one| one.type_.as_deref() == Some("ReplicaFailure"))?;
    Some(Reason::PodRefused.because(failure.message.clone().unwrap_or_default()))
}

/// Whether no pod of an earlier template is left.
pub fn is_syncer_rolled_out(observed: &Observed<'_>) -> bool {
    let status = observed.syncer.as_ref().and_then(|deployment| deployment.status.as_ref());
    observed.is_syncer_observed() && status.is_none_or(|status| status.updated_replicas == status.replicas)
}

fn syncer(observed: &Observed<'_>) -> Option<Problem> {
    let (deployment, report) = (observed.syncer.as_ref(), &observed.report);
    if let Some(failure) = deployment.and_then(replica_failure) {
        return Some(failure);
    }
    let mut pods = observed.pods(SYNCER);
    pods.retain(|pod| !pod.is_terminating() && !pod.is_finished());
    let is_led = pods.iter().any(|pod| pod.name() == report.pod && pod.is_ready());
    // A standby that is down keeps nothing from being synced.
    if !is_led || !is_syncer_rolled_out(observed) {
        let problems = pods.iter().filter(|pod| !pod.is_ready()).map(PodExt::problem);
        let worst = problems.min_by_key(|problem| problem.reason == Reason::Starting);
        let mut problem = worst.unwrap_or_else(|| starting("the syncer"));
        if is_led && problem.reason != Reason::Starting {
            problem.message = format!("a new syncer does not start, so the old one still runs: {}", problem.message);
        }
        return Some(problem);
    }
    let renewed = observed.get::<Lease>(&observed.names.report()).and_then(|lease| Some(lease.spec?.renew_time?.0));
    if let Some(renewed) = renewed.filter(|renewed| *renewed < observed.now - LEASE_STALE_AFTER) {
        return Some(
            Reason::Unresponsive
                .because(format!("the pod {} has not renewed its lease since {renewed:.0}", report.pod)),
        );
    }
    reported_problem(report)
}

/// What the syncer last said, whether or not it still runs.
pub fn reported_problem(report: &Report) -> Option<Problem> {
    let mut problem = report.problem.clone()?;
    if problem.reason == Reason::StoreChanged {
        problem.message = format!(
            "the tenant's etcd is empty, rolled back or not the one that the copies came from, so nothing is synced \
             or deleted. Restore it, or give up the old copies with the annotation {ACCEPT_STORE}={}",
            problem.message
        );
    }
    Some(problem)
}
