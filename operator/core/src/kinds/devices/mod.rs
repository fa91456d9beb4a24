//! Dynamic Resource Allocation. ResourceClaims are copied, and the host's scheduler allocates the copies.
//!
//! Templates stay in the tenant, whose own controller makes the claims, so that the tenant's quota counts them.

mod claim;
mod fields;
mod mirrors;
pub(super) mod pods;
mod policy;
#[cfg(test)]
mod tests;

pub(super) use policy::keep_policies;
use sublet_crds::DeviceClassGrant;

use crate::resource::{DEVICE_CLASS, RESOURCE_CLAIM, RESOURCE_SLICE};
use crate::settings::Settings;
use crate::sync::{Kind, mirror};

/// The first minor version that serves `resource.k8s.io/v1`.
const SINCE: u32 = 34;

/// They outlast the class's last DeviceClass, to remove the copies and mirrors.
pub(super) fn kinds(settings: &Settings) -> Vec<Kind> {
    if !is_synced(settings) {
        return Vec::new();
    }
    vec![
        Kind::copied(RESOURCE_CLAIM, claim::plan),
        mirror::kind_with_advice(DEVICE_CLASS, mirrors::show_class, mirrors::advise_on_class),
        mirror::kind(RESOURCE_SLICE, mirrors::show_slice),
    ]
}

fn is_synced(settings: &Settings) -> bool {
    settings.device_classes.is_some() && settings.minor.min(settings.host_minor) >= SINCE
}

fn grants(settings: &Settings) -> &[DeviceClassGrant] {
    settings.device_classes.as_deref().filter(|_| is_synced(settings)).unwrap_or_default()
}

fn offered(settings: &Settings) -> Vec<String> {
    grants(settings).iter().map(|grant| grant.name.clone()).collect()
}

/// Why no pod of this tenant can have a ResourceClaim, if none can.
pub(super) fn unavailable(settings: &Settings) -> Option<String> {
    let why = if settings.host_minor < SINCE {
        format!("the host runs Kubernetes 1.{}, and DRA needs 1.{SINCE}", settings.host_minor)
    } else if settings.minor < SINCE {
        format!("this cluster runs Kubernetes 1.{}, and DRA needs 1.{SINCE}", settings.minor)
    } else if grants(settings).is_empty() {
        "the VirtualClusterClass has no workloads.deviceClasses".to_owned()
    } else {
        return None;
    };
    Some(format!("spec.resourceClaims is not supported in this tenant: {why}"))
}
