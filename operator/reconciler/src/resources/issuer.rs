//! The tenant's API server as the issuer of service-account tokens.

use super::expose;
use crate::observe::Observed;
use crate::pods::API_SERVER;
use crate::resolve::Config;

pub const JWKS_FLAG: &str = "service-account-jwks-uri";

/// Where discovery sends a verifier for the keys. The default is the pod's IP, which the certificate does not name.
///
/// A control plane that runs without the flag gets it when `spec.version` is edited, so that a new release of Sublet
/// does not restart it.
pub fn jwks_uri(config: &Config<'_>, observed: &Observed<'_>) -> Option<String> {
    let mut containers = observed.control_plane.template().into_iter().flat_map(|pod| &pod.containers);
    let command = containers.find(|container| container.name == API_SERVER).and_then(|api| api.command.as_ref());
    let lacks_flag = command.is_some_and(|command| !command.iter().any(|word| word.contains(JWKS_FLAG)));
    let server = expose::endpoint(config, observed.service.as_ref()).unwrap_or_else(|| config.issuer());
    (!lacks_flag || config.versions.is_edited).then(|| format!("{server}/openid/v1/jwks"))
}
