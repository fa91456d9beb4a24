use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::NAME_PATTERN;

/// Takes one tenant from a pool. Deleting the claim destroys the tenant.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(group = "sublet.dev", version = "v1alpha1", kind = "VirtualClusterClaim", namespaced)]
#[kube(doc = "Takes one tenant from a pool. Deleting the claim destroys the tenant.")]
#[kube(status = "VirtualClusterClaimStatus", shortname = "vcclaim", derive = "Default", category = "sublet")]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Pool","type":"string","jsonPath":".spec.poolName"}"#,
    printcolumn = r#"{"name":"Cluster","type":"string","jsonPath":".status.virtualClusterName"}"#,
    printcolumn = r#"{"name":"Expires","type":"string","jsonPath":".status.expiresAt"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message","priority":1}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct VirtualClusterClaimSpec {
    /// The VirtualClusterPool in this namespace. Immutable.
    #[schemars(length(max = 32), pattern(NAME_PATTERN))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self == oldSelf",
        "message": "cannot change, because a claim gets one tenant. Create another claim",
    }]))]
    pub pool_name: String,
    /// Deletes the claim, and so its tenant, this long after the claim's creation. It can be changed. Default: the
    /// `ttlSeconds` of the pool's template, or else the class's, or never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub ttl_seconds: Option<u32>,
}

/// What the operator last observed. It follows kstatus.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VirtualClusterClaimStatus {
    /// The generation of the spec that the conditions describe.
    pub observed_generation: i64,
    /// `Ready` once the Secret `CLAIM-kubeconfig` works and the tenant's bootstrap is healthy, `Reconciling` until
    /// then, and `Stalled` if someone has to act.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The VirtualCluster in this namespace that the claim holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub virtual_cluster_name: Option<String>,
    /// When the claim and its tenant are deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,
}

impl crate::Conditions for VirtualClusterClaim {
    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }
}
