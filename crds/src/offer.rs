use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{NAME_PATTERN, Quantity};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Size {
    /// What a tenant's `spec.size` calls it.
    #[schemars(pattern(NAME_PATTERN))]
    pub name: String,
    /// As `spec.hard` of a ResourceQuota. It is merged over the class's `workloads.quota`.
    pub quota: BTreeMap<String, Quantity>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClassOffer {
    /// The values of `spec.size`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sizes: Vec<Size>,
    /// How far `spec.quota` can raise the quota.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub max_quota: BTreeMap<String, Quantity>,
    /// The settings that the class gives a tenant which has none of its own.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: BTreeMap<String, crate::Imposition>,
    /// The class's other bounds and offers, by the names of its fields. One that is missing has its default.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub bounds: BTreeMap<String, String>,
}
