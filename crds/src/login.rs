use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::NAME_PATTERN;

/// Asks for a short-lived client certificate for a tenant, in its author's own name. The operator deletes it.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(group = "sublet.dev", version = "v1alpha1", kind = "VirtualClusterLogin", namespaced)]
#[kube(
    doc = "Asks for a short-lived client certificate for a tenant, in its author's own name. The operator deletes it."
)]
#[kube(status = "VirtualClusterLoginStatus", derive = "Default")]
#[kube(
    printcolumn = r#"{"name":"Cluster","type":"string","jsonPath":".spec.clusterName"}"#,
    printcolumn = r#"{"name":"User","type":"string","jsonPath":".spec.username"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct VirtualClusterLoginSpec {
    /// The VirtualCluster in this namespace. The author needs the verb `login` on it.
    #[schemars(length(max = 40), pattern(NAME_PATTERN))]
    pub cluster_name: String,
    /// The author's name on the host. The host refuses any other.
    #[schemars(length(min = 1, max = 1024))]
    pub username: String,
    /// Some or all of the author's groups on the host. Default: none.
    #[serde(default)]
    #[schemars(length(max = 256), inner(length(max = 1024)))]
    pub groups: Vec<String>,
    /// The key to certify, as PEM.
    #[schemars(length(max = 4096))]
    pub public_key: String,
}

/// The operator's answer: a certificate, or why there is none.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VirtualClusterLoginStatus {
    /// The client certificate, as PEM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate: Option<String>,
    /// When it expires.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,
    /// The CAs that verify the tenant's API server, as PEM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate_authority: Option<String>,
    /// Why there is no certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
}

/// A role in the tenant for those who log in with their identity on the host.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "size(self.?users.orValue([])) + size(self.?groups.orValue([])) + size(self.?serviceAccounts.orValue([])) > 0",
    "message": "needs users, groups or serviceAccounts",
}]))]
pub struct HostRole {
    /// A ClusterRole of the tenant, such as `view`, `edit` or `cluster-admin`.
    #[schemars(length(max = 200), pattern(r"^[a-zA-Z0-9][-a-zA-Z0-9:._]*$"))]
    pub cluster_role: String,
    /// The tenant's namespaces in which it applies, once they exist. Default: the whole tenant.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 64), inner(pattern(r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$")))]
    pub namespaces: Vec<String>,
    /// The host's users. Default: none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 256)))]
    pub users: Vec<String>,
    /// The host's groups. Default: none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 256)))]
    pub groups: Vec<String>,
    /// The host's ServiceAccounts. Default: none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub service_accounts: Vec<crate::ObjectName>,
}
