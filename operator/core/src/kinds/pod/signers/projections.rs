//! Finds a pod's projections.

use serde_json::Value;

use crate::json::Json;

pub const TRUST_BUNDLE: &str = "clusterTrustBundle";
pub const CERTIFICATE: &str = "podCertificate";
/// The reason of a kubelet's Event about a volume that is not ready.
pub const FAILED_MOUNT: &str = "FailedMount";

/// The pod's projections of one type, each with the name of its volume.
pub fn sources<'a>(pod: &'a Value, field: &str) -> Vec<(&'a str, &'a Value)> {
    let mut found = Vec::new();
    for volume in pod.items("spec.volumes") {
        let projections = volume.items("projected.sources").iter().map(|source| &source[field]);
        found.extend(projections.filter(|source| !source.is_null()).map(|source| (volume.text("name"), source)));
    }
    found
}
