//! How each field of a ResourceClaim is synced, and what the class allows in one.

use serde_json::Value;

use super::offer::{grants, offered};
use crate::bounds::refusal;
use crate::json::Json;
use crate::settings::Settings;
use crate::sync::fields::{self, Fields, Newer};

const REQUESTS: [&str; 2] = ["spec.devices.requests[].exactly", "spec.devices.requests[].firstAvailable[]"];

pub const ADMIN_ACCESS: &str = "adminAccess is not supported in a tenant: it would reach devices that others are using";

const NEWER: &[Newer] = &[
    Newer { since: 36, paths: &REQUESTS, name: "capacity" },
    Newer { since: 36, paths: &REQUESTS, name: "tolerations" },
    Newer { since: 36, paths: &["spec.devices.constraints[]"], name: "distinctAttribute" },
];

/// Here a translated field is one that [`check`] holds against the class.
pub const TABLE: &[Fields] = &[
    Fields { paths: &["spec"], passed: "devices", translated: "", refused: &[] },
    Fields { paths: &["spec.devices"], passed: "constraints requests", translated: "config", refused: &[] },
    Fields { paths: &["spec.devices.requests[]"], passed: "exactly firstAvailable name", translated: "", refused: &[] },
    Fields {
        paths: &REQUESTS,
        passed: "allocationMode capacity count derivedAttributes name selectors tolerations",
        translated: "adminAccess deviceClassName",
        refused: &[],
    },
    Fields {
        paths: &["spec.devices.constraints[]"],
        passed: "distinctAttribute matchAttribute requests",
        translated: "",
        refused: &[],
    },
    Fields { paths: &["spec.devices.config[]"], passed: "requests", translated: "opaque", refused: &[] },
];

fn requests(claim: &Value) -> impl Iterator<Item = &Value> {
    REQUESTS.into_iter().flat_map(|path| claim.each(path))
}

pub fn classes(claim: &Value) -> impl Iterator<Item = &str> {
    requests(claim).map(|request| request.text("deviceClassName"))
}

/// The drivers that a claim may configure.
pub fn configurable(settings: &Settings) -> Vec<String> {
    grants(settings).iter().filter(|grant| grant.allow_config).map(|grant| grant.driver().to_owned()).collect()
}

/// An error is why the host may not allocate the claim.
pub fn check(settings: &Settings, claim: &Value) -> Result<(), String> {
    fields::check(TABLE, claim)?;
    fields::check_skew(NEWER, settings, claim)?;
    if requests(claim).any(|request| request.is("adminAccess")) {
        return Err(ADMIN_ACCESS.to_owned());
    }
    let (offered, configurable) = (offered(settings), configurable(settings));
    if let Some(class) = classes(claim).find(|class| !offered.iter().any(|name| name == class)) {
        return Err(refusal(&format!("the DeviceClass {class}"), &offered));
    }
    let mut drivers = claim.items("spec.devices.config").iter().map(|config| config.text("opaque.driver"));
    match drivers.find(|driver| !configurable.iter().any(|name| name == driver)) {
        Some(driver) => Err(refusal(&format!("config for the driver {driver}"), &configurable)),
        None => Ok(()),
    }
}
