//! Stalls a tenant that asks for more than its class allows, or for a control plane that the host would refuse.

use k8s_openapi::api::scheduling::v1::PriorityClass;
use serde_json::json;
use sublet_core::quantity::exceeds;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::Key;
use sublet_crds::{ControlPlane, Resources};

use super::allowed::{excess_ttl, excesses, forbidden_version, programs};
use super::config::Config;
use crate::observe::Observed;

pub fn check(config: &Config<'_>, observed: &Observed<'_>) -> Result<(), Problem> {
    let version = forbidden_version(config.class, observed.host_minor, &config.versions.kubernetes);
    let ttl = excess_ttl(config.class, config.spec).filter(|_| config.cluster.running_version().is_none());
    if let Some(what) = version.or_else(|| excesses(config.class, config.spec).into_iter().next()).or(ttl) {
        return Err(config.not_allowed(&what));
    }
    mistake(&config.spec.control_plane, observed).map_or(Ok(()), |what| Err(Reason::InvalidSpec.because(what)))
}

/// What the host would refuse only in the new pod, once the running one has been deleted to make way for it.
fn mistake(asked: &ControlPlane, observed: &Observed<'_>) -> Option<String> {
    if let Some(name) =
        asked.priority_class_name.as_ref().filter(|name| !observed.has::<PriorityClass>(&Key::new("", name)))
    {
        return Some(format!("spec.controlPlane.priorityClassName: the host has no PriorityClass {name}"));
    }
    programs(asked).find_map(|(program, Resources { requests, limits })| {
        let is_above =
            |name: &&String| limits.get(*name).is_some_and(|limit| exceeds(&json!(requests[*name]), &json!(limit)));
        let name = requests.keys().find(is_above)?;
        Some(format!("spec.controlPlane.resources.{program}.requests.{name} is above its limit"))
    })
}
