//! A VirtualCluster's status, as kstatus reads it.

use k8s_openapi::api::core::v1::ResourceQuota;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube_runtime::events::EventType;
use serde_json::json;
use sublet_core::json::difference;
use sublet_core::reason::Reason;
use sublet_core::report::{Problem, Report};
use sublet_core::resource::VIRTUAL_CLUSTER;
use sublet_core::risk::{BACKED_UP, STORE_INTACT, STORE_WRITABLE, VOLUMES_BOUND};
use sublet_core::sleep::State;
use sublet_crds::{Conditions, VirtualClusterStatus};

use crate::condition::{ANNOTATIONS_HONORED, CONTROL_PLANE_READY, Condition, READY};
use crate::decision::Decision;
use crate::health::{Health, reported_problem};
use crate::kinds::Kind;
use crate::observe::Observed;
use crate::resolve::allowed;
use crate::summary;
use crate::versions::Running;
use crate::write::{Failure, Write};

const RECONCILED: &str = "Reconciled";

/// How far a reconcile got.
pub enum Outcome {
    Applied,
    /// The start, or a change of the class or of Sublet, waits for other tenants.
    Queued,
    /// It may resolve by itself, and is retried.
    Waiting(Problem),
    /// It needs a person.
    Stalled(Problem),
    Paused,
    Terminating,
}

impl From<Failure> for Outcome {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::NameConflict(_) => Self::Stalled(failure.problem()),
            Failure::Refused { .. } | Failure::Unavailable { .. } => Self::Waiting(failure.problem()),
        }
    }
}

fn store_intact(report: &Report) -> Condition {
    let kept = match &report.kept_claims[..] {
        [] => String::new(),
        pvcs => format!(
            "These PVCs of an earlier etcd are kept until PVCs of the same names adopt them: {}",
            pvcs.join(", ")
        ),
    };
    let changed = reported_problem(report).filter(|problem| problem.reason == Reason::StoreChanged);
    let reset =
        |time| Reason::StoreReset.because(format!("The ephemeral store started empty at {time}. {kept}").trim());
    let problem = changed.or_else(|| report.store_reset_at.as_ref().map(reset));
    Condition::new(STORE_INTACT, problem.is_none(), problem.unwrap_or_else(|| Reason::Intact.because(kept)))
}

/// The conditions that appear only while they are false.
fn warnings(report: &Report, problems: &[Problem]) -> impl Iterator<Item = Condition> {
    let dropped = (!report.dropped_annotations.is_empty()).then(|| {
        let objects = report.dropped_annotations.join("; ");
        Reason::AnnotationsDropped
            .because(format!("These are served without annotations that may restrict them: {objects}"))
    });
    let message = problems.iter().map(|problem| problem.message.as_str()).collect::<Vec<_>>().join("; ");
    let failed = problems.first().map(|first| Problem { reason: first.reason.clone(), message });
    let lost = (!report.lost_claims.is_empty()).then(|| {
        Reason::ClaimsLost.because(format!("These PVCs have lost their PVs: {}", report.lost_claims.join(", ")))
    });
    [(ANNOTATIONS_HONORED, dropped), (VOLUMES_BOUND, lost), (RECONCILED, failed)]
        .into_iter()
        .filter_map(|(type_, cause)| Some(Condition::new(type_, false, cause?)))
}

/// The schedule of backups is not followed then, so the last one's result must not stand.
fn missed_backups(observed: &Observed<'_>, outcome: &Outcome, decision: &Decision) -> Option<Condition> {
    let state = match outcome {
        // Most stalls leave the schedule running.
        Outcome::Stalled(_) if decision.conditions.iter().all(|condition| condition.type_ != BACKED_UP) => "Stalled",
        Outcome::Paused => "paused",
        _ => return None,
    };
    let cluster = &observed.cluster;
    let has_schedule = cluster.spec.backups.schedule.is_some()
        || observed.admitting_class.backups.schedule.is_some()
        || observed.invalid_spec.is_some() && cluster.condition(BACKED_UP).is_some();
    let cause = Reason::Waiting.because(format!("no backup is taken while the tenant is {state}"));
    has_schedule.then(|| Condition::new(BACKED_UP, false, cause))
}

pub fn conditions(observed: &Observed<'_>, outcome: &Outcome, health: &Health, decision: &Decision) -> Vec<Condition> {
    let parts =
        [(CONTROL_PLANE_READY, &health.control_plane), ("SyncerReady", &health.syncer), ("DNSReady", &health.dns)];
    let problem = match outcome {
        Outcome::Paused => Some(Reason::Paused.because("spec.paused is set, so nothing is reconciled or synced")),
        Outcome::Terminating => decision
            .problems
            .first()
            .cloned()
            .or_else(|| Some(Reason::Terminating.because("the tenant is being deleted"))),
        Outcome::Waiting(problem) | Outcome::Stalled(problem) => Some(problem.clone()),
        Outcome::Applied | Outcome::Queued => {
            // No pod can be created while etcd refuses writes.
            let alarm = decision.conditions.iter().find(|condition| condition.type_ == STORE_WRITABLE);
            alarm.map(|alarm| alarm.cause.clone()).or_else(|| parts.iter().find_map(|(_, problem)| (*problem).clone()))
        }
    };
    let mut ready = Condition::true_unless(READY, problem);
    ready.is_true |= ready.cause.reason == Reason::Asleep;
    let is_stalled = matches!(outcome, Outcome::Stalled(_));
    let is_reconciling = !ready.is_true && !is_stalled && !matches!(outcome, Outcome::Paused);
    let mut conditions = Vec::from(ready.with_kstatus(is_reconciling, is_stalled));
    conditions.extend(parts.map(|(type_, problem)| Condition::true_unless(type_, problem.clone())));
    conditions.push(store_intact(&observed.report));
    conditions.extend(missed_backups(observed, outcome, decision));
    conditions.extend(warnings(&observed.report, &decision.problems).chain(decision.conditions.iter().cloned()));
    conditions
}

fn build(observed: &Observed<'_>, conditions: &[Condition], decision: &Decision) -> VirtualClusterStatus {
    let (cluster, names) = (&observed.cluster, &observed.names);
    let running = Running::of(observed.control_plane.set.as_ref(), cluster);
    let exists = running.is_some();
    let (version, components) = running.map(|running| (running.kubernetes, running.components)).unzip();
    let quota = observed.get::<ResourceQuota>(&names.in_workloads("sublet")).and_then(|quota| quota.spec?.hard);
    let mut status = VirtualClusterStatus {
        observed_generation: cluster.metadata.generation.unwrap_or_default(),
        conditions: conditions.iter().map(|condition| condition.on(cluster, observed.now)).collect(),
        version,
        available_versions: allowed::available_versions(observed),
        quota: quota.into_iter().flatten().map(|(name, amount)| (name, amount.0)).collect(),
        offer: summary::offer(observed),
        usage: summary::usage(observed),
        last_used_at: summary::last_used_at(observed),
        last_backup_at: summary::last_backup_at(observed),
        components: components.flatten(),
        endpoint: exists.then(|| names.api_url()),
        external_endpoint: decision.external_endpoint.clone(),
        kubeconfig_secret: exists.then(|| names.kubeconfig().name),
        workload_namespace: exists.then(|| names.id.to_string()),
        charts: decision.charts.clone().or_else(|| Some(cluster.status.as_ref()?.charts.clone())).unwrap_or_default(),
        drain_holds: observed.drain_holds.clone(),
        sleep: decision.sleep.map(State::to_status),
        git_ops: decision
            .git_ops
            .clone()
            .or_else(|| Some(cluster.status.as_ref()?.git_ops.clone()))
            .unwrap_or_default(),
        expires_at: decision.expires_at.map(Time),
    };
    if let Some(earlier) = cluster.status.clone().filter(|_| decision.is_partial) {
        let is_new = |type_: &str| {
            [ANNOTATIONS_HONORED, VOLUMES_BOUND, RECONCILED].contains(&type_)
                || conditions.iter().any(|new| new.type_ == type_)
        };
        status.conditions.extend(earlier.conditions.into_iter().filter(|condition| !is_new(&condition.type_)));
        status.external_endpoint = status.external_endpoint.or(earlier.external_endpoint);
        status.sleep = status.sleep.or(earlier.sleep);
    }
    status
}

/// The one write of the status, unless it is current, and then the Events for the change.
pub fn writes(observed: &Observed<'_>, conditions: &[Condition], decision: &Decision) -> Vec<Write> {
    let (cluster, stored) = (&observed.cluster, observed.json(&VIRTUAL_CLUSTER.keyed(&observed.names.key)));
    let change = stored.and_then(|stored| difference(&stored["status"], &json!(build(observed, conditions, decision))));
    let Some(change) = change else { return Vec::new() };
    let is_news = |Condition { type_, is_true, cause }: &&Condition| {
        (*type_ == READY || [STORE_INTACT, ANNOTATIONS_HONORED, VOLUMES_BOUND].contains(type_) && !is_true)
            && cluster.condition(type_).is_none_or(|earlier| earlier.reason != cause.reason)
    };
    let event = |Condition { cause: Problem { reason, message }, .. }: &Condition| {
        let usual = [Reason::Ready, Reason::Starting, Reason::Paused, Reason::Asleep, Reason::Terminating];
        let type_ = if usual.iter().any(|usual| reason == usual) { EventType::Normal } else { EventType::Warning };
        let message = if message.is_empty() { "pods created now would run" } else { message };
        Write::event(cluster.address(), cluster.uid(), type_, reason, message)
    };
    [Write::patch_status(cluster, &change)].into_iter().chain(conditions.iter().filter(is_news).map(event)).collect()
}
