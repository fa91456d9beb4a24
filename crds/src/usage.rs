use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::NAME_PATTERN;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TrafficMetrics {
    /// A server with the HTTP API of Prometheus, without `/api/v1/query`: `http://prometheus.monitoring:9090`.
    #[schemars(length(max = 500), pattern(r"^https?://[^\s/?#@]+(/[^\s?#]*)?$"))]
    pub url: String,
    /// An instant query that looks back a minute or more. A series above 0 is use of the tenant whose workload
    /// namespace is in one of its labels' values. A result with no series counts as a failure.
    #[schemars(length(min = 1, max = 2000))]
    pub query: String,
    /// A Secret in the operator's namespace with any of `token`, `username` and `password`, `ca.crt`, and `tls.crt`
    /// and `tls.key`. Default: none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(NAME_PATTERN))]
    pub secret_name: Option<String>,
    /// More HTTP headers, such as `X-Scope-OrgID`. Default: none.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 8))]
    pub headers: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GitOpsChange {
    /// The Kustomization, `HelmRelease` or Application, as `Kind namespace/name`.
    pub object: String,
    /// A hash of what it could not apply.
    pub revision: String,
    /// Until when the tenant stays awake for the tool to try again.
    pub awake_until: Time,
}
