//! How an eviction on the host is decided. The tenant's API server normally decides; these are the rules for when it is
//! not asked, has stale data, or does not answer.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, DeleteOptions};
use serde::Deserialize;
use serde_json::{Value, json};

#[expect(deprecated)]
pub use crate::deprecated::eviction::{is_deluded, is_underrated};
use crate::json::{Json, without_nulls};
use crate::kinds::{pdb, pod};
use crate::names;
use crate::reason::Reason;
use crate::report::Report;
use crate::resource::Key;
use crate::sync::copy::{is_copy_of, original_key};

#[cfg(test)]
mod tests;

/// How long a control plane waits for its tenant's pods to leave its node, when none has left meanwhile.
const CONTROL_PLANE_TIMEOUT: Duration = Duration::from_mins(2);
/// A syncer that has not renewed its Lease for this long has stopped syncing.
const SYNCER_LEASE: Duration = Duration::from_secs(13);
/// How long pods are held for a PDB that the host may not know of. A broken tenant must not block a drain for ever.
const STALE_MIRRORS_TIMEOUT: Duration = Duration::from_mins(10);

#[derive(Clone, Debug, PartialEq)]
pub enum Ruling {
    /// Delete the copy and then allow, so that the mirror of the PodDisruptionBudget (PDB) cannot refuse.
    Evict,
    /// Allow, and let the host's API server check the PDB's mirror.
    Defer,
    /// Nothing was evicted.
    Refuse { code: u16, message: String, by_budget: bool },
}

/// The result of sending the eviction to the tenant.
#[derive(Clone, Debug)]
pub enum Answer {
    Evicted,
    /// With the tenant's `Status`.
    Refused {
        code: u16,
        status: Value,
    },
    /// The tenant did not answer, or its pod status is stale. With the cause.
    Unfit(String),
}

/// What an Eviction asks for.
pub struct Request {
    pub dry_run: bool,
    pub grace_seconds: Option<i64>,
    preconditions: Value,
}

impl Request {
    /// `kubectl drain --dry-run=server` says so only in the Eviction's own options.
    pub fn new(dry_run: bool, options: DeleteOptions) -> Self {
        Self {
            dry_run: dry_run || options.dry_run.is_some_and(|stages| !stages.is_empty()),
            grace_seconds: options.grace_period_seconds,
            preconditions: json!(options.preconditions),
        }
    }

    /// From an admission request as JSON.
    pub fn of(admission: &Value) -> Self {
        let options = DeleteOptions::deserialize(admission.at("object.deleteOptions"));
        Self::new(admission.is("dryRun"), options.unwrap_or_default())
    }

    /// The precondition that a copy does not meet.
    pub fn unmet(&self, copy: &Value) -> Option<&str> {
        let mut conditions = self.preconditions.entries("");
        conditions
            .find(|(field, wanted)| !wanted.is_null() && copy["metadata"][field] != **wanted)
            .map(|(field, _)| field)
    }

    /// Shortens the grace period to what is left of the class's limit, since a kubelet cannot shorten it later.
    pub fn limit_grace(&mut self, copy: &Value, seconds_left: i64) {
        let grace = self.grace_seconds.or(copy.int("spec.terminationGracePeriodSeconds"));
        if grace > Some(seconds_left.max(1)) {
            self.grace_seconds = Some(seconds_left.max(1));
        }
    }

    /// The same request, for a copy's original.
    pub fn for_tenant(&self, copy: &Value) -> Value {
        let key = original_key(copy).unwrap_or_default();
        without_nulls(json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": key.name, "namespace": key.namespace},
            "deleteOptions": {
                "dryRun": self.dry_run.then_some(["All"]),
                "gracePeriodSeconds": self.grace_seconds,
                "preconditions": {"uid": copy.annotation(names::UID)},
            },
        }))
    }
}

/// Whether a tenant's PDB counts pods that the host knows are unhealthy, as it does while the syncer is down. Read the
/// mirror first: an eviction lowers the PDB's `disruptionsAllowed` before it lowers the mirror's count.
pub fn pdb_status_is_stale(mirror: &Value, pdb: &Value) -> bool {
    let count = |object: &Value, path| object.int(path).unwrap_or_default();
    let elsewhere: i64 = mirror.annotation(names::ELSEWHERE).and_then(|count| count.parse().ok()).unwrap_or_default();
    pdb::is_open(pdb)
        && count(mirror, "status.currentHealthy").saturating_add(elsewhere)
            < count(pdb, "status.desiredHealthy").saturating_add(count(pdb, "status.disruptionsAllowed"))
}

/// Whether the tenant has yet to learn that a healthy copy's pod is Ready. It would evict that pod despite its PDB.
pub fn readiness_is_stale(copy: &Value, original: &Value) -> bool {
    is_copy_of(copy, original) && !original.is_terminating() && !original.is_condition_true("Ready")
}

/// The PDB that selects a copy's pod, if none of the `mirrors` that select the copy is of that one.
pub fn unmirrored(copy: &Value, mirrors: &[Value]) -> Option<Key> {
    let pdb = Key::new(&original_key(copy)?.namespace, copy.annotation(pod::disruption::GUARDED_BY)?);
    (!mirrors.iter().any(|mirror| original_key(mirror).as_ref() == Some(&pdb))).then_some(pdb)
}

/// The ruling for a pod whose PDB has no mirror to defer to. It is not by a PDB, so that the hold is recorded.
pub fn rule_without_mirror(answer: Answer, pdb: &Key) -> Ruling {
    match answer {
        Answer::Unfit(cause) => {
            let message = format!("the PDB {pdb} cannot be evaluated now, and has no mirror on the host: {cause}");
            Ruling::Refuse { code: 429, message, by_budget: false }
        }
        answer => rule(answer, &[pdb.to_string()], true),
    }
}

/// Whether the syncer was following the tenant for as long as its API answered, so that every PDB has its mirror.
/// `renewed` is when the holder of the syncer's Lease last renewed it, which shows this only if it was in the outage.
pub fn mirrors_are_current(report: &Report, renewed: Option<Timestamp>, unfit_for: Duration, now: Timestamp) -> bool {
    let saw_api_stop = report.problem.as_ref().is_some_and(|problem| problem.reason == Reason::TenantUnreachable);
    !report.missed_changes
        && (saw_api_stop || renewed.is_some_and(|renewed| renewed > now - unfit_for.min(SYNCER_LEASE)))
}

/// If a VirtualCluster's `conditions` say that its control plane or its syncer fails, when either last changed.
pub fn failing_since(conditions: &[Condition]) -> Option<Timestamp> {
    let parts = || conditions.iter().filter(|one| matches!(one.type_.as_str(), "ControlPlaneReady" | "SyncerReady"));
    let changed = parts().map(|part| part.last_transition_time.0).max();
    changed.filter(|_| parts().any(|part| part.status == "False"))
}

/// The refusal for a tenant that has been unable to decide for `unfit_for`, and whose mirrors are not current. It is
/// not by a PDB, so that the hold is recorded and the class's limit applies.
pub fn hold_for_stale_mirrors(answer: &Answer, copy: &Value, unfit_for: Duration) -> Option<Ruling> {
    let Answer::Unfit(cause) = answer else { return None };
    // Kubernetes evicts these whatever a PDB says.
    if pod::is_finished(copy) || copy.text("status.phase") == "Pending" || unfit_for >= STALE_MIRRORS_TIMEOUT {
        return None;
    }
    let message = format!(
        "its syncer has been away, so the pod may have a PDB that the host does not know of, and is held for up to {} \
         minutes: {cause}",
        STALE_MIRRORS_TIMEOUT.as_secs() / 60
    );
    Some(Ruling::Refuse { code: 429, message, by_budget: false })
}

/// `pdbs` names the mirrors that cover the pod. `within_grace` is true until the tenant has been unable to decide for
/// the class's grace period.
pub fn rule(answer: Answer, pdbs: &[String], within_grace: bool) -> Ruling {
    let refuse = |code, message, by_budget| Ruling::Refuse { code, message, by_budget };
    match answer {
        Answer::Evicted => Ruling::Evict,
        Answer::Refused { code, status } => {
            let causes = status.items("details.causes");
            let said = [status.text("message")].into_iter().chain(causes.iter().map(|cause| cause.text("message")));
            let message = said.collect::<Vec<_>>().join(" ");
            match code {
                // The pod is gone, or another has its name. A 404 would tell the caller that the copy is gone too.
                404 if matches!(status.text("details.kind"), "pods" | "namespaces") => Ruling::Defer,
                409 if message.contains("UID") => Ruling::Defer,
                500 if message.contains("more than one PodDisruptionBudget") => {
                    refuse(500, format!("{message} They are {}.", pdbs.join(", ")), true)
                }
                // kubectl retries only a 429.
                _ => refuse(429, message, causes.iter().any(|cause| cause["reason"] == "DisruptionBudget")),
            }
        }
        Answer::Unfit(cause) if within_grace && !pdbs.is_empty() => {
            let pdbs = pdbs.join(", ");
            refuse(
                429,
                format!("the PDB {pdbs} cannot be evaluated now, and its mirror will decide shortly: {cause}"),
                true,
            )
        }
        Answer::Unfit(_) => Ruling::Defer,
    }
}

/// How many of a tenant's pods a control plane waits for, among those on the draining node that it shares with them.
///
/// A control plane whose PV is `tied` to the node cannot restart until the node is back. So it also waits for
/// terminating pods, and without limit for pods under a PDB: nothing would replace them or check their eviction. A pod
/// that tolerates the cordon may have arrived after the drain listed the pods, and so may never be evicted.
pub fn awaited(copies: &[Value], mirrors: &[Value], tied: bool, without_progress: Duration) -> usize {
    let budgeted = |copy: &Value| !copy.is_terminating() && mirrors.iter().any(|mirror| pdb::covers(mirror, copy));
    let leaving = copies
        .iter()
        .filter(|copy| !pod::is_daemon(copy) && !pod::is_finished(copy) && (tied || !copy.is_terminating()));
    leaving
        .filter(|copy| {
            without_progress < CONTROL_PLANE_TIMEOUT || tied && budgeted(copy) && !pod::tolerates_cordon(copy)
        })
        .count()
}
