//! The ResourceClaims and the PodGroup whose copies must be on the host before a pod's.

use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::Validation;
use serde_json::Value;

use super::lack::Lack;
use crate::json::Json;
use crate::kinds::devices::{offer, pods};
use crate::kinds::pod_group;
use crate::reason::Reason;
use crate::report::Problem;
use crate::settings::Settings;
use crate::sync::Context;
use crate::sync::fields::validation;

/// A new pod usually waits a moment for them, which is worth no Event.
const USUAL_WAIT: Duration = Duration::from_secs(5);

pub fn are_met(cx: &mut Context<'_>, pod: &Value) -> Result<bool, Problem> {
    match pods::await_claims(cx, pod).and_then(|()| pod_group::await_group(cx, pod)) {
        Ok(()) => Ok(true),
        Err(Lack::Refused(why)) => Err(Reason::Unsupported.because(why)),
        Err(Lack::Awaited(what)) => {
            let due = pod.time("metadata.creationTimestamp").and_then(|created| created.checked_add(USUAL_WAIT).ok());
            let Some(due) = due.filter(|due| cx.now < *due) else { return Err(Reason::Unschedulable.because(what)) };
            cx.wake_at(due);
            Ok(false)
        }
    }
}

/// Refuses the fields of a pod that this tenant cannot use.
pub fn validations(settings: &Settings) -> impl Iterator<Item = Validation> {
    let fields =
        [("resourceClaims", offer::unavailable(settings)), ("schedulingGroup", pod_group::unavailable(settings))];
    fields.into_iter().filter_map(|(field, why)| Some(validation(format!("!object.spec.?{field}.hasValue()"), why?)))
}
