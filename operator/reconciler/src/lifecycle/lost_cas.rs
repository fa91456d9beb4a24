//! Replaces all of a control plane's pods at once after its CA Secret was lost.
//!
//! etcd then has a new CA with no overlap. A new member cannot join those that trust only the old one, so it never
//! becomes Ready, and replacing them one at a time would stop at the first.

use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::observe::Observed;
use crate::resolve::Config;
use crate::resources::secrets::REBUILT_AT;
use crate::write::Write;

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let (mut decision, plane) = (Decision::default(), &observed.control_plane);
    let template = plane.set.as_ref().and_then(|set| set.spec.template.metadata.as_ref());
    let rebuilt_at = template.and_then(|metadata| metadata.annotations.as_ref()?.get(REBUILT_AT)).map(String::as_str);
    if rebuilt_at.is_some() && plane.is_observed() && plane.replicas.len() > 1 && config.external_etcd().is_none() {
        for pod in plane.pods().filter(|pod| pod.annotation(REBUILT_AT) != rebuilt_at && !pod.is_terminating()) {
            decision.write(observed, [Write::delete(pod, None)]);
        }
    }
    Ok(decision)
}
