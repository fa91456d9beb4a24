use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Selector;

const DRIVER_PATTERN: &str = r"^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$";

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostVolumes {
    /// The host's unclaimed PVs that a tenant sees and may bind: a label selector, as a string or in structured form,
    /// in which `{name}` and `{namespace}` stand for the tenant's. `{}` is all. Default: none.
    pub selector: Option<Selector>,
    /// Lets a tenant set the reclaim policy `Retain` on a PV that the host provisioned for it. Such a PV outlives its
    /// PVC and the tenant, and no quota counts it then. Default: false.
    pub allow_retain: bool,
}

/// In each value, `{name}` and `{namespace}` stand for the tenant's, and a final `*` for any ending.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CsiVolumes {
    /// The name of a CSI driver of the host.
    #[schemars(pattern(DRIVER_PATTERN))]
    pub driver: String,
    /// The values that a PV's `volumeHandle` may have.
    #[schemars(length(min = 1, max = 64))]
    pub volume_handles: Vec<String>,
    /// The `volumeAttributes` that a PV must have, each with the values that it may have. One that may be left out
    /// needs the empty string among its values. Default: a PV may have none.
    #[serde(default)]
    pub volume_attributes: BTreeMap<String, Vec<String>>,
}
