//! Refuses a restore of a paused or Stalled tenant. Its API goes on serving, so a restore that waited for that to end
//! would destroy all that was written meanwhile.

use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_crds::Conditions;

use super::attempt::ASK_AGAIN;
use super::{RESTORED, refused};
use crate::condition::{Condition, READY, STALLED, has_reason};
use crate::decision::Decision;
use crate::lifecycle::{backup_job, volume_data};
use crate::observe::Observed;
use crate::records::{RestoreRecord, RestoreRequest};
use crate::resources::replicas::has_served;

/// For a tenant whose features do not decide, because it is in this `state`.
pub fn refuse(observed: &Observed<'_>, state: &str) -> Decision {
    let mut decision = Decision::default();
    if let Some(cause) = record_refusal(observed, state, &mut decision) {
        backup_job::prune(&mut decision, observed, &["verify"], None);
        volume_data::sweep(&mut decision, observed, volume_data::RESTORE, None);
        decision.conditions.push(Condition::new(RESTORED, false, cause));
    }
    decision
}

/// For a request that is first seen while the status still says paused or Stalled. The operator may have been down, and
/// the request may be days older than the end of that state. It is reported once it is recorded.
pub fn refuse_unseen(observed: &Observed<'_>) -> Decision {
    let cluster = &observed.cluster;
    let state = if has_reason(cluster, READY, &[Reason::Paused]) {
        "paused"
    } else if cluster.is_condition_true(STALLED) && !has_reason(cluster, STALLED, &[Reason::RolledBack]) {
        "Stalled"
    } else {
        return Decision::default();
    };
    Decision { chains: refuse(observed, state).chains, ..Decision::default() }
}

/// Returns why the spec's request is over without having been carried out, if it is.
fn record_refusal(observed: &Observed<'_>, state: &str, decision: &mut Decision) -> Option<Problem> {
    let (workloads, record) = (observed.workloads.as_ref()?, observed.restore());
    let id = RestoreRequest::of(&observed.cluster.spec)?.id();
    // One that has begun keeps the tenant stopped, as does that of a new tenant, so nothing is written meanwhile.
    if record.attempt.is_some() {
        return None;
    }
    if let Some((_, why)) = record.refused.as_ref().filter(|(earlier, _)| *earlier == id) {
        return Some(why.clone());
    }
    if id == record.done || observed.control_plane.replicas.is_empty() && !has_served(observed) {
        return None;
    }
    let cause = refused(format!("the tenant was {state}. Nothing was changed. {ASK_AGAIN}"));
    let record = RestoreRecord { refused: Some((id, cause.clone())), ..record };
    decision.write(observed, [record.write(workloads)]);
    Some(cause)
}
