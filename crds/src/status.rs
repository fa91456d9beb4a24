use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the operator last observed. It follows kstatus.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VirtualClusterStatus {
    /// The generation of the spec that the conditions describe.
    pub observed_generation: i64,
    /// `Ready`, `Reconciling` and `Stalled`, and the conditions of each component and feature.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The Kubernetes version in use. It changes only when `spec.version` does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The Kubernetes releases that the class offers on this host, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub available_versions: Vec<String>,
    /// `spec.hard` of the ResourceQuota that bounds the tenant's objects on the host.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub quota: BTreeMap<String, String>,
    /// What the class lets the tenant ask for, and what it imposes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offer: Option<crate::ClassOffer>,
    /// What the tenant takes of the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// The last request by a user, or the last traffic. It is known only with `sleep.afterIdleSeconds`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_used_at: Option<Time>,
    /// When the newest of its VirtualClusterBackups completed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_backup_at: Option<Time>,
    /// The etcd and CoreDNS in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub components: Option<crate::Components>,
    /// The endpoint of the tenant's API inside the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// The endpoint of the tenant's API outside the host, as in the kubeconfig under the key `external`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub external_endpoint: Option<String>,
    /// The Secret in this namespace that holds an admin's kubeconfig under the key `value`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubeconfig_secret: Option<String>,
    /// The host namespace that holds the copies of the tenant's objects.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workload_namespace: Option<String>,
    /// The Helm releases of the class's and the tenant's `bootstrap.charts`, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub charts: Vec<crate::ChartStatus>,
    /// The tenant's pods that block the drain of a host node: the first 20.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub drain_holds: Vec<DrainHold>,
    /// The tenant's sleep state, if it has ever been asked to sleep or wake.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sleep: Option<crate::SleepStatus>,
    /// The changes that Flux or Argo CD could not apply to a tenant that uses sleep. Each wakes it at most once.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub git_ops: Vec<crate::GitOpsChange>,
    /// When the tenant's time to live ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Usage {
    /// When these figures last changed. They change at most once in ten seconds.
    pub changed_at: Option<Time>,
    /// `pods`, `cpu`, `memory`, `storage` and any extended resource that the tenant's pods and PVCs request on the host.
    /// Pods that have ended do not count.
    pub workloads: BTreeMap<String, String>,
    /// The same for its control plane and its syncer.
    pub control_plane: BTreeMap<String, String>,
    /// How much of `status.quota` is in use.
    pub quota: BTreeMap<String, String>,
}

/// A resource whose status has conditions.
pub trait Conditions {
    fn conditions(&self) -> &[Condition];

    fn condition(&self, type_: &str) -> Option<&Condition> {
        self.conditions().iter().find(|condition| condition.type_ == type_)
    }

    fn is_condition_true(&self, type_: &str) -> bool {
        self.condition(type_).is_some_and(|condition| condition.status == "True")
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DrainHold {
    /// The cordoned host node.
    pub node: String,
    /// The tenant's pod, as `namespace/name`.
    pub pod: String,
    /// What blocks the pod's eviction.
    pub reason: HoldReason,
    /// A human-readable explanation.
    pub message: String,
    /// When the class's `drain.maxHoldSeconds` ends the hold.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Time>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
pub enum HoldReason {
    Budget,
    Refused,
    GracePeriod,
    Annotation,
}
