//! What blocks the eviction of a tenant's pod from a draining host node, and when the class's limit overrides it.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use sublet_crds::HoldReason;

use crate::json::{Json, timestamp};
use crate::kinds::pdb;
use crate::kinds::pod::disruption::{DO_NOT_DISRUPT, SAFE_TO_EVICT};
use crate::names;
use crate::sync::copy::original_key;
use crate::workload;

const KARPENTER_TAINT: &str = "karpenter.sh/disrupted";
/// Karpenter and the cluster autoscaler taint a node where kubectl would cordon it.
const DRAIN_TAINTS: [&str; 2] = [KARPENTER_TAINT, "ToBeDeletedByClusterAutoscaler"];
/// Label on a copy that has blocked the drain of its node.
pub const HELD: &str = "sublet.dev/held";
/// Annotation on such a copy: since when.
const HELD_SINCE: &str = "sublet.dev/held-since";
/// Annotation on such a copy: the tenant's last refusal, unless a PodDisruptionBudget (PDB) caused it.
const REFUSAL: &str = "sublet.dev/refusal";
/// Annotation on such a copy: since when its tenant has been unable to decide its eviction.
const UNDECIDED_SINCE: &str = "sublet.dev/undecided-since";
/// A pod that stops within this time does not count as blocking a drain.
const USUAL_GRACE: SignedDuration = SignedDuration::from_secs(30);
/// How long an overdue pod may take to stop before it is force-deleted.
const LAST_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub struct Hold {
    pub reason: HoldReason,
    pub message: String,
}

pub fn is_draining(node: &Value) -> bool {
    node.is("spec.unschedulable")
        || node.items("spec.taints").iter().any(|taint| DRAIN_TAINTS.contains(&taint.text("key")))
}

/// Unlike kubectl, Karpenter waits for the pods of DaemonSets too, unless they tolerate its taint.
fn awaits_daemon(node: &Value, copy: &Value) -> bool {
    let repels = |taint: &Value| taint["key"] == KARPENTER_TAINT && !workload::tolerates(&copy["spec"], taint);
    node.items("spec.taints").iter().any(repels)
}

/// What would stop `kubectl drain` from removing a copy now, according to the mirrors of its tenant's PDBs.
pub fn hold(copy: &Value, mirrors: &[Value], now: Timestamp) -> Option<Hold> {
    hold_on(&Value::Null, copy, mirrors, now)
}

/// [`hold`], for whichever program drains the copy's node.
pub fn hold_on(node: &Value, copy: &Value, mirrors: &[Value], now: Timestamp) -> Option<Hold> {
    let held = |reason, message| Some(Hold { reason, message });
    if copy.is_terminating() {
        let grace = copy.int("metadata.deletionGracePeriodSeconds").unwrap_or_default();
        // A busy node stops pods some seconds late, so a short grace period gets as long as the usual one.
        let late = workload::stopping_since(copy).is_some_and(|began| began < now - USUAL_GRACE - LAST_GRACE);
        return (grace > USUAL_GRACE.as_secs() || late || copy.label(HELD).is_some()).then(|| Hold {
            reason: HoldReason::GracePeriod,
            message: format!("it is stopping, with a grace period of {grace} s"),
        });
    }
    let is_skipped = workload::is_daemon(copy) && copy.annotation(REFUSAL).is_none() && !awaits_daemon(node, copy);
    if workload::is_finished(copy) || is_skipped {
        return None;
    }
    let covering: Vec<_> = mirrors.iter().filter(|mirror| pdb::covers(mirror, copy)).collect();
    let name = |mirror: &Value| original_key(mirror).unwrap_or_default().to_string();
    match covering[..] {
        _ if copy.text("status.phase") == "Pending" => {}
        [one, other, ..] => {
            return held(HoldReason::Budget, format!("both the PDBs {} and {} select it", name(one), name(other)));
        }
        [mirror] if !allows(mirror, copy) => {
            return held(HoldReason::Budget, format!("the PDB {} {}", name(mirror), shortfall(mirror)));
        }
        _ => {}
    }
    if let Some(refusal) = copy.annotation(REFUSAL) {
        return held(HoldReason::Refused, refusal.to_owned());
    }
    let pinning = [
        (SAFE_TO_EVICT, copy.annotation(SAFE_TO_EVICT) == Some("false")),
        (DO_NOT_DISRUPT, copy.annotation(DO_NOT_DISRUPT).is_some_and(|value| value != "false")),
    ];
    let (annotation, _) = pinning.into_iter().find(|(_, pins)| *pins)?;
    held(HoldReason::Annotation, format!("its annotation {annotation} keeps autoscalers from moving it"))
}

/// As the API server decides it.
fn allows(mirror: &Value, copy: &Value) -> bool {
    let (healthy, needed) = (mirror.int("status.currentHealthy"), mirror.int("status.desiredHealthy"));
    let lets_unhealthy_go =
        mirror.text("spec.unhealthyPodEvictionPolicy") == "AlwaysAllow" || healthy >= needed && needed > Some(0);
    mirror.int("status.disruptionsAllowed") > Some(0) || !copy.is_condition_true("Ready") && lets_unhealthy_go
}

fn shortfall(mirror: &Value) -> String {
    match mirror.int("spec.minAvailable") {
        Some(pdb::BLOCKING) => "cannot be computed in the tenant".to_owned(),
        needed => {
            format!("needs {} healthy pods and has {}", needed.unwrap_or_default(), mirror.at("status.currentHealthy"))
        }
    }
}

/// When a copy's hold ends under the class's limit. The clock starts at the first hold, which may be now.
pub fn deadline(copy: &Value, limit: Option<Duration>, now: Timestamp) -> Option<Timestamp> {
    copy.annotation(HELD_SINCE).and_then(|since| since.parse().ok()).unwrap_or(now).saturating_add(limit?).ok()
}

/// Whether an overdue copy has been stopping for long enough to be deleted by force.
pub fn has_had_last_grace(copy: &Value, deadline: Timestamp, now: Timestamp) -> bool {
    workload::stopping_since(copy).is_some_and(|began| began.max(deadline) <= now - LAST_GRACE)
}

/// The patch that records when a copy's hold began and the last refusal, unless both are recorded.
pub fn mark_held(copy: &Value, refusal: Option<&str>, now: Timestamp) -> Option<Value> {
    let since = copy.annotation(HELD_SINCE).map_or_else(|| timestamp(now), str::to_owned);
    let refusal = refusal.map(|refusal| format!("{refusal:.300}"));
    let mut patch =
        json!({"metadata": {"uid": copy.uid(), "labels": {HELD: "true"}, "annotations": {HELD_SINCE: since}}});
    if let Some(refusal) = &refusal {
        patch.set_annotation(REFUSAL, refusal.as_str());
    }
    (copy.label(HELD).is_none() || refusal.is_some() && copy.annotation(REFUSAL).is_none()).then_some(patch)
}

/// Since when a tenant that cannot decide a copy's eviction now has been unable to. A record from before the tenant's
/// present fault is of another outage.
pub fn undecided_since(copy: &Value, failing_since: Timestamp, now: Timestamp) -> Timestamp {
    let recorded = copy.annotation(UNDECIDED_SINCE).and_then(|since| since.parse::<Timestamp>().ok());
    recorded.filter(|since| *since >= failing_since).unwrap_or(now)
}

/// The patch that records that time, or with `None` removes it, unless the copy is so already.
pub fn mark_undecided(copy: &Value, since: Option<Timestamp>) -> Option<Value> {
    let since = since.as_ref().map(Timestamp::to_string);
    (copy.annotation(UNDECIDED_SINCE) != since.as_deref())
        .then(|| json!({"metadata": {"uid": copy.uid(), "annotations": {UNDECIDED_SINCE: since}}}))
}

/// The patch that removes a copy's protection: its PDB's mirror no longer selects it, and it loses its annotations.
pub fn mark_overdue(copy: &Value) -> Value {
    let annotations = json!({SAFE_TO_EVICT: "true", DO_NOT_DISRUPT: null});
    json!({"metadata": {"uid": copy.uid(), "labels": {names::OVERDUE: "true"}, "annotations": annotations}})
}

/// The patch for a copy whose node is no longer being drained.
pub fn release(copy: &Value) -> Value {
    let labels = json!({HELD: null, names::OVERDUE: null});
    let annotations = json!({HELD_SINCE: null, REFUSAL: null, UNDECIDED_SINCE: null});
    json!({"metadata": {"uid": copy.uid(), "labels": labels, "annotations": annotations}})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_grace_period_outlasts_the_limit() {
        let deadline: Timestamp = "2027-01-01T00:00:00Z".parse().unwrap();
        for (grace, end) in [(3600, "2027-01-01T00:30:00Z"), (999_999_999_999_i64, "2150-01-01T00:00:00Z")] {
            let copy = json!({"metadata": {"deletionGracePeriodSeconds": grace, "deletionTimestamp": end}});
            assert!(!has_had_last_grace(&copy, deadline, deadline));
            assert!(has_had_last_grace(&copy, deadline, deadline + LAST_GRACE));
        }
        assert!(!has_had_last_grace(&json!({}), deadline, deadline + LAST_GRACE));
    }

    #[test]
    fn an_outage_is_counted_from_its_first_eviction_however_late_the_next_comes() {
        let failing: Timestamp = "2027-01-01T00:00:00Z".parse().unwrap();
        let after = |minutes| failing + SignedDuration::from_mins(minutes);
        // The time for which a PDB has held the pod is no part of the outage.
        let held = mark_held(&json!({}), None, after(1)).unwrap();
        assert_eq!(undecided_since(&held, failing, after(20)), after(20));

        let copy = mark_undecided(&held, Some(after(20))).unwrap();
        assert_eq!(undecided_since(&copy, failing, after(60)), after(20));
        assert_eq!(mark_undecided(&copy, Some(after(20))), None);
        assert_eq!(undecided_since(&copy, after(50), after(60)), after(60), "a later outage starts afresh");

        for patch in [mark_undecided(&copy, None).unwrap(), release(&copy)] {
            assert_eq!(patch.at("metadata.annotations").get(UNDECIDED_SINCE), Some(&Value::Null));
        }
        assert_eq!(mark_undecided(&held, None), None);
    }

    #[test]
    fn a_stopping_pod_is_a_hold_only_if_it_takes_longer_than_is_usual() {
        let began: Timestamp = "2027-01-01T00:00:00Z".parse().unwrap();
        let after = |seconds| began + SignedDuration::from_secs(seconds);
        for (grace, elapsed, holds) in
            [(1, 10, false), (1, 35, false), (1, 36, true), (30, 35, false), (30, 36, true), (31, 0, true)]
        {
            let copy = json!({"metadata": {"deletionGracePeriodSeconds": grace, "deletionTimestamp": after(grace)}});
            assert_eq!(hold(&copy, &[], after(elapsed)).is_some(), holds, "{elapsed} s into {grace} s");
        }
    }

    #[test]
    fn a_daemon_pod_is_a_hold_only_where_karpenter_waits_for_it() {
        let tainted = |key: &str| json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}});
        let reason = |node: &Value, copy: &Value, mirrors: &[Value]| {
            hold_on(node, copy, mirrors, Timestamp::UNIX_EPOCH).map(|hold| hold.reason)
        };
        let [karpenter, autoscaler] = DRAIN_TAINTS.map(tainted);
        let closed = [json!({"spec": {"selector": {}, "minAvailable": 1}, "status": {"disruptionsAllowed": 0}})];
        let mut daemon = json!({
            "metadata": {"ownerReferences": [{"kind": "DaemonSet", "controller": true}]},
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
        });
        assert_eq!(reason(&karpenter, &daemon, &[]), None);
        assert_eq!(reason(&karpenter, &daemon, &closed), Some(HoldReason::Budget));

        daemon.set_annotation(DO_NOT_DISRUPT, "true");
        assert_eq!(reason(&karpenter, &daemon, &[]), Some(HoldReason::Annotation));
        for node in [autoscaler, json!({"spec": {"unschedulable": true}})] {
            assert_eq!(reason(&node, &daemon, &closed), None);
        }
        daemon.set("spec.tolerations", json!([{"operator": "Exists"}]));
        assert_eq!(reason(&karpenter, &daemon, &closed), None);
    }
}
