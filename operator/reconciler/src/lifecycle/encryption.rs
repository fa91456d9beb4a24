//! Has a tenant's Secrets rewritten while their key rotates, and reports how far the rotation is.

use std::time::Duration;

use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_crds::Conditions;
use sublet_runtime::api::url;
use sublet_runtime::backoff;

use crate::condition::{CONTROL_PLANE_READY, Condition};
use crate::decision::Decision;
use crate::encryption::{is_under_way, requested, rollout, rotation};
use crate::history::ReadError;
use crate::observe::Observed;
use crate::resolve::Config;
use crate::rotation::Stage;
use crate::tasks::{BackgroundTask, Rewrite, TaskKind, Work};

const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// Far longer than it takes to replace a pod.
const OUTAGE: Duration = Duration::from_mins(5);

/// Whether a backup or a restore has to wait for a rotation. A Job reads the key from the control plane's Secret, which
/// is written after the CA Secret.
///
/// A rotation does not count while its control plane stays down: it cannot finish, and a restore may be the only way
/// to recover. It goes on afterwards, from the backup's key.
pub fn is_rotating(observed: &Observed<'_>) -> bool {
    let ready = observed.cluster.condition(CONTROL_PLANE_READY);
    let down_since = ready.filter(|ready| ready.status != "True").map(|ready| ready.last_transition_time.0);
    let is_down =
        observed.control_plane.serving() == 0 && down_since.is_some_and(|since| since <= observed.now - OUTAGE);
    !is_down && [observed.names.cas(), observed.names.pki()].iter().any(|secret| is_under_way(&observed.keys(secret)))
}

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let (mut decision, cas) = (Decision::default(), observed.keys(&config.names.cas()));
    let progress = rotation(&cas).map(|rotation| (rotation.stage, rotation.generation));
    let pending = requested(&cas, config.spec.control_plane.key_generations.encryption);
    let input = rollout(&cas, observed).filter(|_| matches!(progress, Some((Stage::Retiring, _))));
    decision.cancel.extend(input.is_none().then_some(TaskKind::Secrets));
    let failure = input.and_then(|input| rewrite(&mut decision, observed, input));
    let cause = match (progress, pending) {
        (Some((Stage::Trusting, generation)), _) => Reason::Trusting.because(format!(
            "generation {generation} comes into use once every API server has been replaced, and can read with it"
        )),
        (Some((Stage::Retiring, generation)), _) => failure.unwrap_or_else(|| {
            Reason::Rewriting.because(format!(
                "every Secret is rewritten with generation {generation}, once every API server writes with it"
            ))
        }),
        (_, Some(generation)) => Reason::RotationPending
            .because(format!("the rotation to generation {generation} waits for a backup or a restore to finish")),
        (Some((Stage::Rotated, generation)), None) => {
            Reason::Rotated.because(format!("every Secret is encrypted with generation {generation}"))
        }
        (None, None) => return Ok(decision),
    };
    decision.conditions.push(Condition::new("EncryptionKeyRotated", cause.reason == Reason::Rotated, cause));
    Ok(decision)
}

/// Starts the next task, if one is due. Returns why the last one failed.
fn rewrite(decision: &mut Decision, observed: &Observed<'_>, input: String) -> Option<Problem> {
    let last = observed.tasks.last(TaskKind::Secrets, &input);
    let wait = backoff::exponential(FIRST_WAIT, last.failures, LONGEST_WAIT);
    if !last.is_complete() && last.is_due(wait, observed.now) {
        // The syncer's user is exempt from Sublet's own admission policies, and keeps no tenant awake.
        let credentials = observed.keys(&observed.names.syncer()).credentials("ca.crt", "client");
        let work = Rewrite { url: url(observed.cluster_ip().unwrap_or_default(), 443), credentials };
        decision.start.push(BackgroundTask { input, work: Work::RewriteSecrets(work) });
    }
    decision.is_busy = wait < LONGEST_WAIT;
    last.problem
}
