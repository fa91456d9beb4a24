use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::NAME_PATTERN;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceClassGrant {
    /// The name of the host's DeviceClass.
    #[schemars(pattern(NAME_PATTERN))]
    pub name: String,
    /// The DRA driver of its devices, whose ResourceSlices tenants see for their nodes. Default: the same as `name`.
    #[schemars(pattern(NAME_PATTERN))]
    pub driver: Option<String>,
    /// Lets a ResourceClaim pass opaque configuration to that driver, which acts on it with its own privileges.
    /// Default: false.
    #[serde(default)]
    pub allow_config: bool,
}

impl DeviceClassGrant {
    pub fn driver(&self) -> &str {
        self.driver.as_deref().unwrap_or(&self.name)
    }
}
