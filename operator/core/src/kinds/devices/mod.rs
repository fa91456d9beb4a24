//! Dynamic Resource Allocation. ResourceClaims are copied, and the host's scheduler allocates the copies.
//!
//! Templates stay in the tenant, whose own controller makes the claims, so that the tenant's quota counts them.

mod claim;
mod fields;
mod mirrors;
pub(super) mod offer;
pub(super) mod pods;
pub(super) mod policy;
#[cfg(test)]
mod tests;

use crate::resource::{DEVICE_CLASS, RESOURCE_CLAIM, RESOURCE_SLICE};
use crate::settings::Settings;
use crate::sync::{Kind, mirror};

/// They outlast the class's last DeviceClass, to remove the copies and mirrors.
pub(super) fn kinds(settings: &Settings) -> Vec<Kind> {
    if !offer::is_synced(settings) {
        return Vec::new();
    }
    vec![
        Kind::copied(RESOURCE_CLAIM, claim::plan),
        mirror::kind_with_advice(DEVICE_CLASS, mirrors::show_class, mirrors::advise_on_class),
        mirror::kind(RESOURCE_SLICE, mirrors::show_slice),
    ]
}
