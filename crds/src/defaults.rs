use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.required) || !('oidc' in self.required) || has(self.oidc)", "message": "required names oidc, which is not set. With [], no provider is allowed"},
    {"rule": "!has(self.required) || !('audit' in self.required) || has(self.audit)", "message": "required names audit, which is not set"},
    {"rule": "!has(self.required) || !('sleep' in self.required) || has(self.sleep)", "message": "required names sleep, which is not set"},
    {"rule": "!has(self.required) || !('deletionProtection' in self.required) || self.?deletionProtection.orValue(false)", "message": "required names deletionProtection, which is not true"},
]))]
pub struct TenantDefaults {
    /// For tenants whose `access.oidc` has no provider. Default: none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["issuer"]))]
    pub oidc: Vec<crate::OidcProvider>,
    /// For tenants that have no `access.audit`. Default: no log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audit: Option<crate::Audit>,
    /// For each field of `sleep` that a tenant does not set, unless its etcd is ephemeral. Default: only on request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sleep: Option<crate::Sleep>,
    /// For tenants that do not set it, except those of a pool. Default: false.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub deletion_protection: bool,
    /// Which of these a tenant cannot replace with its own. Default: none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 4))]
    pub required: Vec<Setting>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Setting {
    Oidc,
    Audit,
    Sleep,
    DeletionProtection,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum Imposition {
    Default,
    Required,
}
