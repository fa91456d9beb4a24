use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Toleration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{NAME_PATTERN, Selector, VERSION_PATTERN, VirtualClusterStatus};

/// The class of a VirtualCluster that names none.
pub const DEFAULT_CLASS: &str = "default";
const DOMAIN_PATTERN: &str = r"^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?\.)*[a-z]([-a-z0-9]{0,61}[a-z0-9])?$";

/// A Kubernetes API of a team's own, whose pods run on this cluster.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(group = "sublet.dev", version = "v1alpha1", kind = "VirtualCluster", namespaced)]
#[kube(doc = "A Kubernetes API of a team's own, whose pods run on this cluster.")]
#[kube(status = "VirtualClusterStatus", shortname = "vc", derive = "Default", category = "sublet")]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".status.version"}"#,
    printcolumn = r#"{"name":"Workloads","type":"string","jsonPath":".status.workloadNamespace","priority":1}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message","priority":1}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(default, rename_all = "camelCase")]
pub struct VirtualClusterSpec {
    /// The VirtualClusterClass that gives this tenant its defaults and bounds. Default: `default`.
    #[schemars(pattern(NAME_PATTERN))]
    pub class_name: Option<String>,
    /// The Kubernetes version: a minor version such as `"1.36"`, or a release such as `1.36.8`. An edit also brings
    /// the etcd and CoreDNS that go with it. Default: the version in use, or for a new tenant the class's.
    #[schemars(pattern(VERSION_PATTERN))]
    pub version: Option<String>,
    /// The DNS domain of the tenant's Services and pods. Immutable. Default: `cluster.local`.
    #[schemars(length(max = 128), pattern(DOMAIN_PATTERN))]
    pub cluster_domain: Option<String>,
    /// Stops reconciling and syncing. Pods keep running, and the tenant's API keeps answering.
    pub paused: bool,
    /// The tenant's etcd, API server and controller manager.
    pub control_plane: ControlPlane,
    /// Exposes the tenant's API outside the host. A new hostname or IP restarts the API server. Default: not exposed.
    pub expose: Option<crate::Expose>,
    /// Registers the tenant with the host's Argo CD, if the class allows it. `{}` is enough. Default: not registered.
    pub argocd: Option<crate::ArgoCd>,
    /// Manifests that are kept applied in the tenant, and Helm charts that are kept installed.
    pub bootstrap: crate::Bootstrap,
    /// The nodes that the tenant sees and uses.
    pub nodes: Nodes,
    /// One of the class's sizes, which gives the tenant its quota. Default: the class's own quota.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(NAME_PATTERN))]
    pub size: Option<String>,
    /// Amounts in place of those of the class and the size, up to the class's `workloads.maxQuota`. Default: none.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 64))]
    pub quota: BTreeMap<String, Quantity>,
    /// The class's plugins that run for this tenant. Default: none.
    #[schemars(length(max = 8))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub plugins: Vec<crate::EnabledPlugin>,
    /// Authentication, roles and audit logging for the tenant's API. A change of `oidc` or `audit` restarts the API
    /// server.
    pub access: crate::Access,
    /// What the tenant shares with the host.
    pub sync: crate::Sharing,
    /// When the tenant stops all its pods, until a request to its API wakes it. Default: only on request.
    pub sleep: crate::Sleep,
    /// Deletes the tenant, with its data, this long after its creation. Default: the class's, or never.
    #[schemars(range(min = 1))]
    pub ttl_seconds: Option<u32>,
    /// `Delete` leaves nothing on the host. `Retain` keeps etcd's data, the keys and the PVCs for a VirtualCluster of
    /// the same name, even if the namespace is deleted. Default: the class's.
    pub deletion_policy: Option<crate::DeletionPolicy>,
    /// Makes the host refuse to delete this VirtualCluster or its namespace. Default: the class's, or false.
    pub deletion_protection: bool,
    /// Where and when the tenant is backed up, and what it is to be restored from.
    pub backups: crate::Backups,
}

impl crate::Conditions for VirtualCluster {
    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }
}

impl VirtualCluster {
    /// Whether the status describes the spec as it is now.
    pub fn is_observed(&self) -> bool {
        self.status.as_ref().map_or(0, |status| status.observed_generation) >= self.metadata.generation.unwrap_or(0)
    }

    /// The Kubernetes version in use, unless the tenant has never started.
    pub fn running_version(&self) -> Option<&str> {
        self.status.as_ref()?.version.as_deref()
    }
}

impl VirtualClusterSpec {
    pub fn class_name(&self) -> &str {
        self.class_name.as_deref().unwrap_or(DEFAULT_CLASS)
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.?replicas.orValue(1) == 1 || !self.?storage.?ephemeral.orValue(false)",
    "message": "an ephemeral store has one replica",
    "fieldPath": ".replicas",
}]))]
pub struct ControlPlane {
    /// 1, or 3 for a tenant that survives the loss of a node or a PV. It can change either way. Default: 1.
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == 1 || self == 3", "message": "must be 1 or 3"}]))]
    pub replicas: Option<u32>,
    /// Rotates the tenant's CAs, its service-account key, or the key that encrypts its Secrets.
    pub key_generations: crate::KeyGenerations,
    /// More hostnames and IPs for the API server's certificate. A change restarts the API server. Default: none.
    #[serde(rename = "certSANs")]
    #[schemars(length(max = 64), inner(length(max = 253), pattern(crate::expose::SAN_PATTERN)))]
    pub cert_sans: Vec<String>,
    /// Where etcd keeps the tenant's objects.
    pub storage: Storage,
    /// Requests and limits for each component. An entry replaces that component's defaults.
    pub resources: ControlPlaneResources,
    /// `Memory` makes the components collect garbage four times as often as upstream's do, and limits the controller
    /// manager to one core. `Speed` keeps upstream's settings, for a busy tenant. `Density` is for a mostly idle one:
    /// even less memory and CPU, with one core per component and no watch cache. Default: `Memory`.
    pub optimize_for: Option<Tuning>,
    /// The host's PriorityClass for the control plane's pod.
    #[schemars(pattern(NAME_PATTERN))]
    pub priority_class_name: Option<String>,
    /// The host nodes that may run the control plane: a label selector, as a string or in structured form.
    pub node_selector: Option<Selector>,
    /// The host taints that the control plane tolerates.
    #[schemars(length(max = 32))]
    pub tolerations: Vec<Toleration>,
    /// Kubernetes feature gates, set on every component of the control plane.
    #[schemars(extend("maxProperties" = 64, "x-kubernetes-validations" = [{
        "rule": "self.all(gate, gate.matches('^[A-Za-z0-9]{1,100}$'))",
        "message": "a feature gate's name has only letters and digits",
    }]))]
    pub feature_gates: BTreeMap<String, bool>,
    /// Serves the metrics of etcd, the controller manager and the scheduler in the tenant's API. A change restarts the
    /// control plane.
    pub metrics: bool,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!(has(self.ephemeral) && self.ephemeral && (has(self.size) || has(self.storageClassName)))",
    "message": "an ephemeral store has no volume, so it takes neither size nor storageClassName",
    "fieldPath": ".ephemeral",
}, {
    "rule": "!self.?external.orValue(false) || !(self.?ephemeral.orValue(false) || has(self.size) || has(self.storageClassName))",
    "message": "an external store is not ephemeral, and takes neither size nor storageClassName",
    "fieldPath": ".external",
}]))]
pub struct Storage {
    /// Uses no PVC. The tenant starts empty whenever its control plane moves or its etcd restarts. Immutable.
    pub ephemeral: bool,
    /// Uses a prefix in the class's `externalEtcd`, and no etcd or PVC of its own. Immutable. Default: false.
    pub external: bool,
    /// The size of etcd's PVC. It can grow where the StorageClass allows. Default: `10Gi`, or the class's `maxStorage`
    /// if that is less.
    pub size: Option<Quantity>,
    /// The host's StorageClass for etcd's PVC. Fixed once the PVC exists. Default: the host's default.
    #[schemars(pattern(NAME_PATTERN))]
    pub storage_class_name: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum Tuning {
    Memory,
    Speed,
    Density,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ControlPlaneResources {
    /// For etcd.
    pub etcd: Option<Resources>,
    /// For kube-apiserver.
    pub api_server: Option<Resources>,
    /// For kube-controller-manager.
    pub controller_manager: Option<Resources>,
    /// For kube-scheduler, which runs only with `nodes.ownNodes`.
    pub scheduler: Option<Resources>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default)]
pub struct Resources {
    /// As in a container's `resources`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: BTreeMap<String, Quantity>,
    /// As in a container's `resources`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub limits: BTreeMap<String, Quantity>,
}

/// A quantity such as `500m`, `2Gi` or `4`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Quantity(pub IntOrString);

impl JsonSchema for Quantity {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({
            "x-kubernetes-int-or-string": true,
            "minimum": 0,
            "pattern": r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$",
        })
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Nodes {
    /// The host nodes that the tenant sees and runs pods on, within the class's: a label selector, as a string
    /// (`!node-role.kubernetes.io/control-plane,zone in (a,b)`) or in structured form. Default: all.
    pub selector: Option<Selector>,
    /// `All` selected nodes are shown, or only those `InUse` by the tenant's pods. Default: `All`.
    pub show: ShownNodes,
    /// Runs kube-scheduler and the node lifecycle controller for the nodes that the tenant registers itself.
    pub own_nodes: bool,
    /// Applies the tenant's cordon, labels and taints to the host's nodes. The class must allow it.
    pub write_back: bool,
    /// Lets pods scrape the kubelets directly, as metrics-server does. Each mirrored node gets a ClusterIP of the
    /// host's as its first `InternalIP`, before its real one.
    pub kubelet_addresses: bool,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum ShownNodes {
    #[default]
    All,
    InUse,
}
