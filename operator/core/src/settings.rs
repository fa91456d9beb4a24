//! What the operator tells a syncer: its tenant's spec and class, resolved.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use sublet_crds::{ObjectName, PluginRule, ShownNodes};

use crate::bounds::Bounds;
pub use crate::names::CLUSTER_DOMAIN;
use crate::names::TenantId;
use crate::network::Isolation;
use crate::selector::Selector;

/// Where a syncer serves the tenant's API server.
pub const SYNCER_PORT: u16 = 10250;
/// Where a syncer serves the tenant's pods, behind each mirrored node's ClusterIP.
pub const SCRAPE_PORT: u16 = 10252;
/// Where the tenant's API server listens in its pod.
pub const API_PORT: u16 = 6443;
/// The oldest minor version of Kubernetes that a tenant can run.
pub const OLDEST_MINOR: u32 = 32;

/// The enabled plugins by name, each with its rules in the tenant.
pub type Grants = BTreeMap<String, Vec<PluginRule>>;

/// The operator and its syncers are of one release, so this is no stored format.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Settings {
    pub id: TenantId,
    /// Of the workload namespace.
    pub namespace_uid: String,
    /// The ClusterIP of the Service for the tenant's API.
    pub api_address: String,
    /// The CA of that API, as PEM.
    pub api_authority: String,
    /// The hostname at which the tenant's API server reaches the syncer.
    pub syncer_name: String,
    /// The CA of the syncer, as PEM.
    pub syncer_authority: String,
    /// The tenant's Kubernetes is 1.`minor`.
    pub minor: u32,
    pub host_minor: u32,
    /// Sublet's own image.
    pub image: String,
    pub dns_image: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_domain: Option<String>,
    /// The user that Sublet's own pods run as, unless the host assigns one.
    pub run_as: Option<u32>,
    /// Whether etcd is expected to start empty.
    pub ephemeral: bool,
    /// The identity of different etcd data that the tenant's admin has accepted.
    pub accepted_store: Option<String>,
    /// When etcd was last restored from a backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored_at: Option<jiff::Timestamp>,
    pub nodes: NodeSettings,
    pub priority_classes: Vec<PriorityClass>,
    /// `None` if the class has never offered the tenant one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_classes: Option<Vec<sublet_crds::DeviceClassGrant>>,
    /// The host's, besides the default one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub schedulers: Vec<String>,
    /// Whether the tenant serves PodGroups, and the host is new enough to.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pod_groups: bool,
    pub allowed_annotations: Vec<String>,
    pub ignored_annotations: Vec<String>,
    pub endpoint_ranges: Vec<IpNet>,
    pub gateways: Vec<ObjectName>,
    pub isolation: Option<Isolation>,
    /// `None` if the tenant has never had a plugin.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plugins: Option<Grants>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloud_identity: Option<sublet_crds::CloudIdentity>,
    pub bounds: Bounds,
    /// `None` if the tenant has never had one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_roles: Option<Vec<sublet_crds::HostRole>>,
    /// `None` if the tenant has never had a quota or a LimitRange besides Sublet's default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quota: Option<QuotaSettings>,
    #[serde(default)]
    pub logs: crate::logs::Access,
    /// For the copies of pods and PVCs.
    #[serde(default)]
    pub cost_labels: serde_json::Value,
    #[serde(default, skip_serializing_if = "crate::sharing::Sharing::is_empty")]
    pub sharing: crate::sharing::Sharing,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_replicas: Option<u32>,
    /// Identifies the key that signs tokens. Tokens of any other key are issued again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_generation: Option<String>,
    /// Those of [`crate::certificate_apis::GATES`] that the tenant's spec sets.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub certificate_gates: BTreeMap<String, bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operator: Option<OperatorEndpoint>,
    /// Those whose metrics the tenant may read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub components: Vec<crate::kinds::component_metrics::Component>,
    /// The IP of the syncer's own pod, which it fills in.
    #[serde(skip)]
    pub syncer_ip: String,
}

impl Settings {
    pub fn cluster_domain(&self) -> &str {
        self.cluster_domain.as_deref().unwrap_or(CLUSTER_DOMAIN)
    }
}

/// What the host enforces on the workload namespace.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct QuotaSettings {
    /// The amounts that the class or the tenant sets.
    pub hard: BTreeMap<String, String>,
    pub limit_range: Option<k8s_openapi::api::core::v1::LimitRangeSpec>,
}

/// Where a syncer asks for the kubelets' statistics.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct OperatorEndpoint {
    pub hostname: String,
    /// Its CA, as PEM.
    pub authority: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct NodeSettings {
    pub selector: Selector,
    pub show: ShownNodes,
    pub own_nodes: bool,
    pub write_back: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub kubelet_addresses: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct PriorityClass {
    pub name: String,
    pub value: i64,
    pub preempts: bool,
}
