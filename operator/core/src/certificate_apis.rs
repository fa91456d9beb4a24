//! Which API version a tenant serves `ClusterTrustBundle` and `PodCertificateRequest` in, if any.

use std::collections::BTreeMap;

use crate::resource::Resource;

/// The feature gates that decide it.
pub const GATES: [&str; 2] = [TRUST_BUNDLE, REQUEST];
const TRUST_BUNDLE: &str = "ClusterTrustBundle";
const REQUEST: &str = "PodCertificateRequest";
const BETA: &str = "certificates.k8s.io/v1beta1";
const STABLE_SINCE: u32 = 37;

pub fn trust_bundles(minor: u32, gates: &BTreeMap<String, bool>) -> Option<Resource> {
    served(minor, gates, Resource::new(BETA, TRUST_BUNDLE, "clustertrustbundles")).filter(|_| minor >= 33)
}

/// Before 1.36, a request has no `stubPKCS10Request`.
pub fn requests(minor: u32, gates: &BTreeMap<String, bool>) -> Option<Resource> {
    served(minor, gates, Resource::new(BETA, REQUEST, "podcertificaterequests")).filter(|_| minor >= 36)
}

/// Each gate is named after its kind.
fn served(minor: u32, gates: &BTreeMap<String, bool>, beta: Resource) -> Option<Resource> {
    let is_stable = minor >= STABLE_SINCE;
    let resource = if is_stable { Resource { api_version: "certificates.k8s.io/v1", ..beta } } else { beta };
    gates.get(beta.kind).copied().unwrap_or(is_stable).then_some(resource)
}

/// The API server's `--runtime-config`, since a gate alone does not enable a beta API. It does not depend on the
/// version, so that the API that a syncer watches outlasts an upgrade.
pub fn runtime_config(gates: &BTreeMap<String, bool>) -> String {
    if GATES.iter().any(|gate| gates.get(*gate) == Some(&true)) { format!("{BETA}=true") } else { String::new() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn versions(minor: u32, gate: Option<bool>) -> [&'static str; 2] {
        let gates: BTreeMap<_, _> = GATES.iter().filter_map(|name| Some(((*name).to_owned(), gate?))).collect();
        assert_eq!(runtime_config(&gates).contains(BETA), gate == Some(true));
        [trust_bundles(minor, &gates), requests(minor, &gates)]
            .map(|resource| resource.map_or("", |resource| resource.api_version))
    }

    #[test]
    fn the_kinds_are_served_by_default_from_1_37_and_behind_their_gates_before() {
        assert_eq!(versions(37, None), ["certificates.k8s.io/v1"; 2]);
        assert_eq!(versions(37, Some(false)), [""; 2]);
        assert_eq!(versions(36, None), [""; 2]);
        assert_eq!(versions(36, Some(true)), [BETA; 2]);
        assert_eq!(versions(33, Some(true)), [BETA, ""]);
        assert_eq!(versions(32, Some(true)), [""; 2]);
    }
}
