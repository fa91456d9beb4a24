use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ControlPlaneBounds, FloodLimits, NAME_PATTERN, Resources, Selector, VERSION_PATTERN, WorkloadBounds};

/// The host admin's defaults and bounds for VirtualClusters.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(group = "sublet.dev", version = "v1alpha1", kind = "VirtualClusterClass", plural = "virtualclusterclasses")]
#[kube(doc = "The host admin's defaults and bounds for VirtualClusters.")]
#[kube(status = "crate::VirtualClusterClassStatus", shortname = "vcclass", category = "sublet")]
#[kube(
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".spec.defaultVersion"}"#,
    printcolumn = r#"{"name":"Target","type":"string","jsonPath":".spec.upgrade.version"}"#,
    printcolumn = r#"{"name":"Upgrade","type":"string","jsonPath":".status.conditions[?(@.type==\"Upgraded\")].reason"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Upgraded\")].message","priority":1}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(default, rename_all = "camelCase")]
pub struct VirtualClusterClassSpec {
    /// The host namespaces whose VirtualClusters may use this class: a label selector, as a string or in
    /// structured form. `{}` is all. Default: none.
    pub namespace_selector: Option<Selector>,
    /// How many VirtualClusters of this class one namespace may have. The oldest run. Default: no limit.
    pub max_tenants_per_namespace: Option<u32>,
    /// The Kubernetes version of new tenants. A change restarts no tenant. Default: the host's minor version.
    #[schemars(pattern(VERSION_PATTERN))]
    pub default_version: Option<String>,
    /// The versions that tenants may run: minor versions such as `1.34`, or releases such as `1.33.4`. Default: any.
    #[schemars(inner(pattern(VERSION_PATTERN)))]
    pub allowed_versions: Option<Vec<String>>,
    /// Lets a tenant run a newer minor version than the host, whose API lacks the newer fields. Default: false.
    pub allow_newer_than_host: bool,
    /// Overrides entries of Sublet's version catalogue. A change restarts no tenant: each picks it up at its next edit
    /// of `spec.version`. Default: none.
    #[schemars(length(max = 32))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["minor"]))]
    pub versions: Vec<crate::VersionEntry>,
    /// Moves the class's tenants to a newer Kubernetes. Default: each keeps its version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upgrade: Option<crate::FleetUpgrade>,
    /// OIDC, audit, sleep and deletion protection for tenants that set none, or for all. A change of the first three
    /// restarts the API servers.
    pub defaults: crate::TenantDefaults,
    /// Where control planes and syncers run, and what a tenant may ask for its control plane.
    pub control_plane: ControlPlaneBounds,
    /// A shared etcd that tenants may ask for with `controlPlane.storage.external`. Default: none.
    pub external_etcd: Option<crate::ExternalEtcd>,
    /// Defaults and restrictions for tenants' pods, PVCs and Ingresses.
    pub workloads: WorkloadBounds,
    /// Limits on the load that one tenant can put on the host.
    pub limits: FloodLimits,
    /// The upstream images that tenants run.
    pub images: Images,
    /// The Pod Security level that the host enforces on tenants' pods. Default: `baseline`.
    pub pod_security: PodSecurity,
    /// The host nodes that tenants may use.
    pub nodes: NodeGrants,
    /// The host PriorityClasses that tenants' pods may get. A pod gets the highest one whose value is not above
    /// the pod's own priority, or none. Default: none.
    pub priority_classes: Vec<String>,
    /// What tenants may ask of the host's network.
    pub network: NetworkGrants,
    /// How tenants may expose their APIs to clients outside the host.
    pub expose: crate::ExposeGrants,
    /// Lets tenants register with the host's Argo CD. Default: none may.
    pub argocd: Option<crate::ArgoCdGrant>,
    /// Manifests and Helm charts that every tenant gets, before its own.
    pub bootstrap: crate::ClassBootstrap,
    /// How tenants' objects are copied to the host.
    pub sync: SyncSettings,
    /// How drains of host nodes treat tenants' pods.
    pub drain: Drain,
    /// Where and when tenants are backed up, and whether they have to be.
    pub backups: crate::BackupPolicy,
    /// The plugins that tenants may enable. Default: none.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub plugins: Vec<crate::Plugin>,
    /// Lets a tenant's service accounts run as accounts of the host, which a cloud can trust. Default: none may.
    pub cloud_identity: Option<crate::CloudIdentity>,
    /// How long tenants' certificates and replaced keys last.
    pub certificates: crate::Certificates,
    /// Where to read which tenants' workloads have traffic, which then counts as use for `sleep.afterIdleSeconds`.
    /// Default: traffic does not count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic_metrics: Option<crate::TrafficMetrics>,
    /// Who may scrape tenants' API servers.
    pub monitoring: crate::Monitoring,
    /// How long after their creation tenants are deleted. It applies to existing tenants too, after 24 hours' notice.
    /// Default: never.
    pub ttl: crate::TimeToLive,
    /// The `deletionPolicy` of VirtualClusters that give none. Default: `Delete`.
    pub deletion_policy: Option<crate::DeletionPolicy>,
}

/// Each image is pulled from `registry`, unless its name starts with a registry.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Images {
    /// The registry, with any path before the images' names. Default: `registry.k8s.io`.
    pub registry: Option<String>,
    /// Without a tag, which is the tenant's version. Default: `kube-apiserver`.
    pub api_server: Option<String>,
    /// Without a tag, which is the tenant's version. Default: `kube-controller-manager`.
    pub controller_manager: Option<String>,
    /// Without a tag, which is the tenant's version. Default: `kube-scheduler`.
    pub scheduler: Option<String>,
    /// With its tag, for every tenant whatever its version. A change upgrades them all. Default: the catalogue's.
    pub etcd: Option<String>,
    /// With its tag, for every tenant whatever its version. Default: the catalogue's.
    pub dns: Option<String>,
    /// With its tag, for backups of volumes. It needs `sh` and `restic`. Default: `docker.io/restic/restic:0.18.1`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restic: Option<String>,
    /// With its tag, for bootstrap charts. It needs Helm 4 as `helm`, and a writable `/tmp`. Default:
    /// `docker.io/alpine/helm:4.2.0`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub helm: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PodSecurity {
    Privileged,
    #[default]
    Baseline,
    Restricted,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeGrants {
    /// The pool that tenants choose from: a label selector, as a string or in structured form. Default: all nodes.
    pub selector: Option<Selector>,
    /// Lets a tenant ask for `nodes.writeBack`. For a pool of dedicated nodes, so it needs a `selector`.
    pub allow_write_back: bool,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkGrants {
    /// CIDRs outside the tenant that its manually managed EndpointSlices may point to. Default: none.
    #[schemars(length(max = 64), inner(length(max = 43)))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self.all(range, isCIDR(range))",
        "message": "each entry is a CIDR, such as 192.0.2.0/24",
    }]))]
    pub endpoint_ranges: Vec<String>,
    /// The host's Gateways that tenants' routes may attach to. Default: none.
    pub gateways: Vec<ObjectName>,
    /// The hostnames that tenants' Ingresses and routes may have. A leading `*.` matches any depth, and `{name}` and
    /// `{namespace}` stand for the VirtualCluster's. Default: any that no other tenant uses.
    #[schemars(inner(pattern(r"^(\*\.)?([-a-z0-9.]|\{name\}|\{namespace\})+$")))]
    pub host_names: Option<Vec<String>>,
    /// Which of `NodePort` and `LoadBalancer` tenants' Services may be. Default: both.
    #[schemars(inner(pattern(r"^(NodePort|LoadBalancer)$")))]
    pub service_types: Option<Vec<String>>,
    /// Disables the NetworkPolicies that isolate tenants from each other.
    pub unisolated: bool,
    /// The host namespaces whose pods may reach tenants' pods, such as those of ingress and monitoring.
    #[schemars(inner(pattern(NAME_PATTERN)))]
    pub trusted_namespaces: Vec<String>,
    /// Private CIDRs that tenants' pods may exchange traffic with, besides all public IPs. Leave out the host's pod
    /// CIDR. Default: none.
    #[schemars(length(max = 64), inner(length(max = 43)))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self.all(range, isCIDR(range))",
        "message": "each entry is a CIDR, such as 192.0.2.0/24",
    }]))]
    pub private_ranges: Vec<String>,
    /// The public CIDRs of the host's pods, nodes and Services, as with global IPv6. They are blocked for tenants like
    /// private ones. Default: none.
    #[schemars(length(max = 64), inner(length(max = 43)))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self.all(range, isCIDR(range))",
        "message": "each entry is a CIDR, such as 192.0.2.0/24",
    }]))]
    pub host_ranges: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ObjectName {
    /// The object's namespace.
    #[schemars(pattern(NAME_PATTERN))]
    pub namespace: String,
    /// The object's name.
    #[schemars(pattern(NAME_PATTERN))]
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SyncSettings {
    /// The annotations that reach the host, besides Sublet's list of safe ones. A final `*` matches any
    /// ending. Host controllers act on annotations, so allow only those that cannot reach beyond the tenant.
    pub allowed_annotations: Vec<String>,
    /// The annotations that have no effect on this host, besides Sublet's own list of those. They are left off the copy
    /// of an Ingress, a route or an exposed Service, which would otherwise be refused. A final `*` matches any ending.
    /// Default: none.
    pub ignored_annotations: Vec<String>,
    /// Requests and limits for each tenant's syncer.
    pub resources: Option<Resources>,
    /// The host's custom resources that tenants may use, and how each is translated. Default: none.
    #[schemars(length(max = 64))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub custom_resources: Vec<crate::CustomResourceGrant>,
    /// The host's objects that tenants may import. Default: none.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub imports: Vec<crate::ImportGrant>,
    /// Lets a tenant ask for `sync.exports`. Default: false.
    pub allow_exports: bool,
    /// Labels for each workload namespace, by which the host's admission policies can select it. Default: none.
    #[schemars(extend("maxProperties" = 32, "additionalProperties" = {
        "type": "string",
        "pattern": "^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$",
    }, "x-kubernetes-validations" = [{
        "rule": "self.all(key, !format.qualifiedName().validate(key).hasValue())",
        "message": "each key is a label key, such as example.com/rules",
    }]))]
    pub namespace_labels: std::collections::BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Drain {
    /// How long a tenant's pod may stay on a cordoned node before its PodDisruptionBudgets, webhooks, grace period and
    /// autoscaler annotations stop protecting it. Default: no limit, as on a plain cluster.
    pub max_hold_seconds: Option<u32>,
    /// How long evictions of pods that a PodDisruptionBudget (PDB) covers are refused while the tenant cannot evaluate
    /// them. After that, the PDB's mirror on the host decides. Default: 30.
    pub unreachable_grace_seconds: Option<u32>,
}
