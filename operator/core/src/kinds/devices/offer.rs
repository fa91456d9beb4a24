//! Which DeviceClasses a tenant can use, going by its class and by both sides' versions.

use sublet_crds::DeviceClassGrant;

use crate::settings::Settings;

/// The first minor version that serves `resource.k8s.io/v1`.
const SINCE: u32 = 34;

pub fn is_synced(settings: &Settings) -> bool {
    settings.device_classes.is_some() && settings.minor.min(settings.host_minor) >= SINCE
}

pub fn grants(settings: &Settings) -> &[DeviceClassGrant] {
    settings.device_classes.as_deref().filter(|_| is_synced(settings)).unwrap_or_default()
}

pub fn offered(settings: &Settings) -> Vec<String> {
    grants(settings).iter().map(|grant| grant.name.clone()).collect()
}

/// Why no pod of this tenant can have a ResourceClaim, if none can.
pub fn unavailable(settings: &Settings) -> Option<String> {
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
