use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{VirtualCluster, VirtualClusterSpec};

/// On a pool's VirtualClusters, claimed or not: the pool's name.
pub const POOL_LABEL: &str = "sublet.dev/pool";
/// On a claimed VirtualCluster: the claim's UID.
pub const CLAIM_UID_LABEL: &str = "sublet.dev/claim-uid";

/// Keeps spare VirtualClusters ready in its namespace, for claims to take.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(group = "sublet.dev", version = "v1alpha1", kind = "VirtualClusterPool", namespaced)]
#[kube(doc = "Keeps spare VirtualClusters ready in its namespace, for claims to take.")]
#[kube(status = "VirtualClusterPoolStatus", shortname = "vcpool", derive = "Default", category = "sublet")]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Size","type":"integer","jsonPath":".spec.size"}"#,
    printcolumn = r#"{"name":"Available","type":"integer","jsonPath":".status.ready"}"#,
    printcolumn = r#"{"name":"Asleep","type":"integer","jsonPath":".status.asleep"}"#,
    printcolumn = r#"{"name":"Claimed","type":"integer","jsonPath":".status.claimed"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message","priority":1}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct VirtualClusterPoolSpec {
    /// How many spares are kept awake and ready.
    #[schemars(range(max = 500))]
    pub size: u32,
    /// How many more spares are installed and then put to sleep. Default: 0.
    #[serde(default)]
    #[schemars(range(max = 500))]
    pub asleep: u32,
    /// What each tenant is created from. A change replaces the spares gradually, and leaves claimed tenants as they
    /// are. Default: a VirtualCluster with no spec.
    #[serde(default)]
    pub template: PoolTemplate,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default)]
pub struct PoolTemplate {
    /// Labels and annotations for each VirtualCluster.
    pub metadata: PoolTemplateMetadata,
    /// The spec of each VirtualCluster. Its `ttlSeconds` and `sleep` apply from the claim on.
    pub spec: VirtualClusterSpec,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default)]
pub struct PoolTemplateMetadata {
    /// Keys under `sublet.dev` are refused.
    #[schemars(extend("maxProperties" = 32, "additionalProperties" = {
        "type": "string",
        "pattern": "^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$",
    }, "x-kubernetes-validations" = [{
        "rule": "self.all(key, !format.qualifiedName().validate(key).hasValue())",
        "message": "each key is a qualified name, such as example.com/team",
    }]))]
    pub labels: BTreeMap<String, String>,
    /// Keys under `sublet.dev` are refused.
    #[schemars(extend("maxProperties" = 32, "x-kubernetes-validations" = [{
        "rule": "self.all(key, !format.qualifiedName().validate(key).hasValue())",
        "message": "each key is a qualified name, such as example.com/team",
    }]))]
    pub annotations: BTreeMap<String, String>,
}

/// What the operator last observed. It follows kstatus.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VirtualClusterPoolStatus {
    /// The generation of the spec that the conditions describe.
    pub observed_generation: i64,
    /// `Ready` when the pool is full of spares from its present template, `Reconciling` until then, and `Stalled` if
    /// it cannot fill.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The spares that a claim would get at once.
    pub ready: u32,
    /// The spares that are installed and asleep.
    pub asleep: u32,
    /// The other spares: those that are starting, waking, falling asleep or broken.
    pub starting: u32,
    /// How many of the spares are from an earlier template, or too old, and are to be replaced.
    pub outdated: u32,
    /// The tenants that claims hold.
    pub claimed: u32,
}

impl crate::Conditions for VirtualClusterPool {
    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }
}

impl VirtualCluster {
    fn is_owned_by(&self, kind: &str) -> bool {
        self.metadata.owner_references.iter().flatten().any(|owner| owner.kind == kind)
    }

    /// Whether it waits in a pool for a claim.
    pub fn is_spare(&self) -> bool {
        self.is_owned_by("VirtualClusterPool")
    }

    /// Whether a pool or a claim holds it.
    pub fn is_pooled(&self) -> bool {
        self.is_spare() || self.is_owned_by("VirtualClusterClaim")
    }
}
