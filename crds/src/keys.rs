use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KeyGenerations {
    /// The generation of the CAs. Raise it to replace them, and so revoke every client certificate. Default: none.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub authority: Option<u32>,
    /// The generation of the key that signs service-account tokens. Raise it to replace the key, and so revoke every
    /// token. Default: none.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub service_account: Option<u32>,
    /// The generation of the key that encrypts Secrets in etcd. Raise it to replace the key, and rewrite every Secret
    /// with the new one. Default: none.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub encryption: Option<u32>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Certificates {
    /// How long a certificate lasts. It is renewed with a third of that left, which restarts the control plane.
    /// Default: 31536000, a year.
    #[schemars(range(min = 30, max = 315_360_000))]
    pub lifetime_seconds: Option<u32>,
    /// How long a replaced CA or service-account key is still accepted. Pods need some minutes to see their new tokens.
    /// Default: 86400, a day.
    #[schemars(range(min = 1, max = 315_360_000))]
    pub overlap_seconds: Option<u32>,
}
