//! A condition without its timestamp and observed generation.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{self as meta, Time};
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_crds::Conditions;

use crate::kinds::Kind;

pub const RESTORED: &str = "Restored";
pub const UPGRADED: &str = "Upgraded";
pub const READY: &str = "Ready";
pub const RECONCILING: &str = "Reconciling";
pub const STALLED: &str = "Stalled";
pub const CONTROL_PLANE_READY: &str = "ControlPlaneReady";
pub const ANNOTATIONS_HONORED: &str = "AnnotationsHonored";

#[derive(Clone)]
pub struct Condition {
    pub type_: &'static str,
    pub is_true: bool,
    pub cause: Problem,
}

impl Condition {
    pub fn new(type_: &'static str, is_true: bool, cause: Problem) -> Self {
        Self { type_, is_true, cause }
    }

    pub fn true_unless(type_: &'static str, problem: Option<Problem>) -> Self {
        Self::new(type_, problem.is_none(), problem.unwrap_or_else(|| Reason::Ready.because("")))
    }

    /// Derives `Reconciling` and `Stalled`, which kstatus reads, from this `Ready` condition.
    pub fn with_kstatus(self, is_reconciling: bool, is_stalled: bool) -> [Self; 3] {
        let [reconciling, stalled] = [(RECONCILING, is_reconciling), (STALLED, is_stalled)].map(|(type_, is_true)| {
            let message = if is_true { self.cause.message.clone() } else { String::new() };
            Self::new(type_, is_true, Problem { reason: self.cause.reason.clone(), message })
        });
        [self, reconciling, stalled]
    }

    pub fn on(&self, object: &(impl Conditions + Kind), now: Timestamp) -> meta::Condition {
        let status = if self.is_true { "True" } else { "False" };
        let earlier = object.condition(self.type_).filter(|earlier| earlier.status == status);
        meta::Condition {
            type_: self.type_.into(),
            status: status.into(),
            reason: self.cause.reason.clone(),
            message: format!("{:.2000}", self.cause.message),
            observed_generation: object.meta().generation,
            last_transition_time: earlier.map_or(Time(now), |earlier| earlier.last_transition_time.clone()),
        }
    }
}

pub fn has_reason(object: &impl Conditions, type_: &str, reasons: &[Reason]) -> bool {
    object.condition(type_).is_some_and(|condition| reasons.iter().any(|reason| condition.reason == *reason))
}

/// According to the status. A restore that was refused or has failed is over.
pub fn is_restoring(cluster: &impl Conditions) -> bool {
    has_reason(cluster, RESTORED, &[Reason::Verifying, Reason::Stopping, Reason::Replacing])
}
