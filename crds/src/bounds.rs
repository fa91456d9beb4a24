use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Toleration;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{NAME_PATTERN, Quantity, Resources, Selector};

const SERVER_PATTERN: &str = r"^[A-Za-z0-9:][-A-Za-z0-9.:]*$";
/// No step is `.` or `..`.
const EXPORT_PATTERN: &str = r"^/(\.*([-A-Za-z0-9_@+=]|\{name\}|\{namespace\})\.*/?)*$";
/// The form of a registry, with any path.
const REPOSITORY_PATTERN: &str = r"^[A-Za-z0-9][-A-Za-z0-9.]*(:[0-9]{1,5})?(/[-a-z0-9._]+)*$";

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ControlPlaneBounds {
    /// The pool that runs control planes and syncers, within which a tenant may choose: a label selector, as a
    /// string or in structured form. Default: all nodes.
    pub node_selector: Option<Selector>,
    /// Given to every control plane and syncer. Default: none.
    #[schemars(length(max = 32))]
    pub tolerations: Vec<Toleration>,
    /// The taint keys that a tenant's `controlPlane.tolerations` may name. Default: any.
    pub allowed_taints: Option<Vec<String>>,
    /// The host's PriorityClass for syncers, and for control planes that set none. Default: none.
    #[schemars(pattern(NAME_PATTERN))]
    pub priority_class_name: Option<String>,
    /// The other PriorityClasses that a tenant's `controlPlane.priorityClassName` may name. Default: any.
    #[schemars(inner(pattern(NAME_PATTERN)))]
    pub allowed_priority_classes: Option<Vec<String>>,
    /// Requests and limits for each component for which a tenant sets none. Default: Sublet's requests.
    pub resources: crate::ControlPlaneResources,
    /// The highest request or limit of each component. A component with no `cpu` or `memory` limit gets this one.
    /// Default: no bound.
    pub max_resources: BTreeMap<String, Quantity>,
    /// The largest `controlPlane.storage.size`. Default: no bound.
    pub max_storage: Option<Quantity>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadBounds {
    /// Given to every new pod. The host taints that they tolerate are hidden from the tenant. Default: none.
    #[schemars(length(max = 32))]
    pub tolerations: Vec<Toleration>,
    /// The host's RuntimeClass that every new pod gets. A pod that asks for another handler is refused. Default: the
    /// pod's own.
    #[schemars(pattern(NAME_PATTERN))]
    pub runtime_class_name: Option<String>,
    /// Gives every new pod `hostUsers: false`, which the nodes must support. A pod that cannot have it is refused.
    /// Default: false.
    pub force_user_namespaces: bool,
    /// Whose Istio or Linkerd injects sidecars into new pods. `Tenant` keeps the host's from doing so. With `Host`, the
    /// tenant's labels and annotations steer the host's. Default: either, and the tenant cannot steer the host's.
    pub sidecar_injection: Option<SidecarInjection>,
    /// Where images are pulled from instead. The first entry that matches applies. Default: none.
    #[schemars(length(max = 64))]
    pub image_rewrites: Vec<ImageRewrite>,
    /// The host's StorageClasses that tenants see and may use. Default: all.
    #[schemars(inner(pattern(NAME_PATTERN)))]
    pub storage_classes: Option<Vec<String>>,
    /// The sources of a tenant's own PVs that its pods may mount. Default: none.
    pub volume_sources: VolumeSources,
    /// What tenants may do with PVs that exist on the host.
    pub host_volumes: crate::HostVolumes,
    /// The host's IngressClasses that tenants see and may use. Default: all.
    #[schemars(inner(pattern(NAME_PATTERN)))]
    pub ingress_classes: Option<Vec<String>>,
    /// Gives a pod that mounts `/var/log` its tenant's container logs. It needs the chart's `logAgent.enabled`. The
    /// tenants' API servers restart, and then only warn of `podSecurity`, which the host still enforces. Default: false.
    pub container_logs: bool,
    /// The host's DeviceClasses that tenants see, and that their ResourceClaims may name. Default: none.
    #[schemars(length(max = 64))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub device_classes: Vec<crate::DeviceClassGrant>,
    /// The host's schedulers, besides the default one, that a pod's `schedulerName` may name. A pod with any other
    /// name waits for a scheduler in its tenant. Default: none.
    #[schemars(length(max = 16), inner(pattern(NAME_PATTERN)))]
    pub schedulers: Vec<String>,
    /// As `spec.hard` of a ResourceQuota, for each tenant as a whole. It is merged over the default: 2000 `services`,
    /// 200 `services.nodeports`, 50 `services.loadbalancers` and 2000 `persistentvolumeclaims`.
    pub quota: BTreeMap<String, Quantity>,
    /// Other quotas, of which a tenant may choose one with `spec.size`. Default: none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub sizes: Vec<crate::Size>,
    /// How far a tenant may raise each amount with `spec.quota`. Default: not at all.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub max_quota: BTreeMap<String, Quantity>,
    /// A LimitRange for each container. Default: none.
    pub limit_range: ContainerRange,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeSources {
    /// The NFS exports. A node mounts them from its own address, whatever NetworkPolicy says. Default: none.
    #[schemars(length(max = 64))]
    pub nfs: Vec<NfsExport>,
    /// The volumes of the host's CSI drivers. A PV must be within one entry, and can refer to no Secret. Default: none.
    #[schemars(length(max = 64))]
    pub csi: Vec<crate::CsiVolumes>,
    /// The `mountOptions` that a PV may have. A final `*` stands for any ending, as in `rsize=*`. Default: none.
    #[schemars(length(max = 64))]
    pub mount_options: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct NfsExport {
    /// The server's hostname or IP address, as a PV must spell it.
    #[schemars(pattern(SERVER_PATTERN))]
    pub server: String,
    /// An absolute path, in which `{name}` and `{namespace}` stand for the tenant's.
    #[schemars(pattern(EXPORT_PATTERN))]
    pub path: String,
    /// Also allows the paths below it, where a tenant's symbolic link can lead to the server's other exports.
    /// Default: false.
    #[serde(default)]
    pub subdirectories: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum SidecarInjection {
    Tenant,
    Host,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ImageRewrite {
    /// A registry, with any path, such as `docker.io`. The image `nginx` counts as `docker.io/library/nginx`.
    #[schemars(pattern(REPOSITORY_PATTERN))]
    pub from: String,
    /// What takes its place, such as `mirror.example.com/docker`.
    #[schemars(pattern(REPOSITORY_PATTERN))]
    pub to: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default)]
pub struct ContainerRange {
    /// For a container that sets none. Default: none, or the limits in `max`.
    pub defaults: Resources,
    /// The least that a container may request. Default: no bound.
    pub min: BTreeMap<String, Quantity>,
    /// The highest limit that a container may have. Default: no bound.
    pub max: BTreeMap<String, Quantity>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FloodLimits {
    /// How many requests a second a syncer makes of the host, on average over 20 seconds. A write counts once more
    /// for every 8 KiB of its object. Default: 200.
    #[schemars(range(min = 5, max = 100_000))]
    pub requests_per_second: Option<u32>,
    /// How many pods a tenant may queue at the host's scheduler out of turn, where other tenants' pods wait behind
    /// them. The allowance refills over ten minutes. Beyond it, pods are created on the host only as fast as the
    /// scheduler processes them. Default: 1000 pods of PodGroups or for other schedulers, and no other pod.
    pub pod_burst: Option<u32>,
    /// How many objects of one kind a tenant may have on the host. Default: 20000.
    #[schemars(range(min = 20))]
    pub objects: Option<u32>,
    /// The largest object on the host, as JSON. ConfigMaps and Secrets have Kubernetes' own limit. Default: `512Ki`.
    pub object_size: Option<Quantity>,
    /// The size of all of a tenant's objects on the host, as JSON. The syncer holds them in memory, so raise
    /// `sync.resources` with it. Default: `128Mi`.
    pub total_size: Option<Quantity>,
}
