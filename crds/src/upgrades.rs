use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Selector, VERSION_PATTERN};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FleetUpgrade {
    /// A release such as `1.35.2`, or a minor version such as `"1.35"` for the newest release that the class offers.
    #[schemars(pattern(VERSION_PATTERN))]
    pub version: String,
    /// When a tenant's upgrade may begin. Default: at any time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub window: Option<MaintenanceWindow>,
    /// The tenants that go first, in order. Each is in the first wave that selects it, and the rest are in a last one.
    /// Default: one wave.
    #[serde(default)]
    #[schemars(length(max = 16))]
    pub waves: Vec<Wave>,
    /// The least time from the start of a wave's last upgrade to the next wave. Default: 0.
    #[serde(default)]
    pub wave_interval_seconds: u32,
    /// How many tenants are upgraded at once. Default: 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_concurrent: Option<u32>,
    /// The tenants to leave out, as `namespace/name`. Their failures stop nothing. Default: none.
    #[serde(default)]
    #[schemars(inner(pattern(r"^[a-z0-9][-a-z0-9]{0,62}/[a-z0-9][-a-z0-9]{0,62}$")))]
    pub skip: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Wave {
    /// For the labels of VirtualClusters: a label selector, as a string or in structured form.
    pub selector: Selector,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MaintenanceWindow {
    /// When it opens, written as a `CronJob`'s schedule: `0 2 * * sat`.
    #[schemars(length(max = 200))]
    pub schedule: String,
    /// How long it stays open.
    #[schemars(range(min = 60))]
    pub duration_seconds: u32,
    /// An IANA time zone, such as `Europe/Berlin`. Default: `UTC`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub time_zone: Option<String>,
}

/// How `spec.upgrade` is going.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VirtualClusterClassStatus {
    /// `Upgraded`, while the class has `spec.upgrade`.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The tenants that are behind and are left out, each with the cause: the first 50.
    pub skipped: Vec<String>,
}

impl crate::Conditions for crate::VirtualClusterClass {
    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }
}
