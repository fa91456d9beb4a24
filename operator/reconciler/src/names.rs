//! Where a tenant's objects are on the host, and the labels and annotations on them. This is a stored format.

use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::names::{CLUSTER, REPORT, TenantId, hash};
use sublet_core::resource::Key;

// The values of the label `sublet.dev/component`.
pub const CONTROL_PLANE: &str = "control-plane";
pub const SYNCER: &str = "syncer";
pub const WORKLOADS: &str = "workloads";
pub const PLUGIN: &str = "plugin";
pub const BACKUP: &str = "backup";
pub const VOLUMES: &str = "volumes";
pub const HELM: &str = "helm";
pub const SHARING: &str = "sharing";
pub const ARGOCD: &str = "argocd";
pub const LOGS: &str = "logs";
pub const WAKER: &str = "waker";

pub const FINALIZER: &str = "sublet.dev/cleanup";
/// Annotation on the workload namespace: the class that last admitted the tenant.
pub const ADMITTED_BY: &str = "sublet.dev/class";
/// Annotation on the workload namespace: the class whose `maxTenantsPerNamespace` the tenant counts towards.
pub const COUNTED_BY: &str = "sublet.dev/seat";
/// Annotation on a VirtualCluster: the identity of a different etcd that the copies are to follow.
pub const ACCEPT_STORE: &str = "sublet.dev/accept-store";
/// Annotation on a PVC of etcd: `true` lets its deletion take the data along.
pub const DISCARD_DATA: &str = "sublet.dev/discard-data";
/// Annotation on a pod template: a hash of the files that its pods read once, at their start.
pub const INPUTS: &str = "sublet.dev/inputs";
/// The label of the EndpointSlices that send a sleeping tenant's traffic to the operator.
pub const WAKE_SLICES: &str = "endpointslice.kubernetes.io/managed-by=sleep.sublet.dev";
/// The NetworkPolicy in a workload namespace that lets the operator pass on the requests that it has held.
pub const WAKE_POLICY: &str = "sublet-wake";

/// A separate user in the tenant: the syncer's is exempt from admission, and the admin's requests keep it awake.
pub const BOOTSTRAP_USER: &str = "system:sublet:bootstrap";

pub const ETCD_CLIENT_PORT: u16 = 2379;
pub const ETCD_PEER_PORT: u16 = 2380;
pub const ETCD_HEALTH_PORT: u16 = 2381;

/// The VirtualCluster that one of the operator's objects says it is for.
pub fn cluster_of(object: &Value) -> Option<Key> {
    let (namespace, name) = object.annotation(CLUSTER)?.split_once('/')?;
    Some(Key::new(namespace, name))
}

#[derive(Clone)]
pub struct Names {
    /// The key of the VirtualCluster, its StatefulSet and its API's Service.
    pub key: Key,
    pub id: TenantId,
    pub operator_namespace: String,
}

impl Names {
    pub fn new(key: &Key, operator_namespace: &str) -> Self {
        Self { key: key.clone(), id: TenantId::of(key), operator_namespace: operator_namespace.into() }
    }

    /// `NAME-suffix` in the VirtualCluster's namespace.
    pub fn suffixed(&self, suffix: &str) -> Key {
        Key::new(&self.key.namespace, &format!("{}-{suffix}", self.key.name))
    }

    /// What a Job of [`Self::suffixed`] is called in the operator's namespace. Its name ends with a hash, and so does
    /// this, within the length of a label.
    pub fn at_operator(&self, job: &Key) -> Key {
        let verb = job.name.rsplit('-').nth(1).unwrap_or_default();
        let unique = hash(&[&job.namespace, &self.key.name, &job.name]);
        Key::new(&self.operator_namespace, &format!("{:.40}-{verb}-{unique}", self.id.as_str()))
    }

    pub fn pod(&self, ordinal: usize) -> Key {
        self.suffixed(&ordinal.to_string())
    }

    pub fn pvc(&self, ordinal: usize) -> Key {
        Key::new(&self.key.namespace, &format!("data-{}-{ordinal}", self.key.name))
    }

    /// The headless Service, and the ConfigMap that records etcd's members.
    pub fn members(&self) -> Key {
        self.suffixed("members")
    }

    /// The control plane's Secret.
    pub fn pki(&self) -> Key {
        self.suffixed("pki")
    }

    pub fn kubeconfig(&self) -> Key {
        self.suffixed("kubeconfig")
    }

    pub fn wake_slice(&self) -> Key {
        Key::new(&self.key.namespace, self.id.as_str())
    }

    /// The syncer's Deployment, Service, Secret and ServiceAccount.
    pub fn syncer(&self) -> Key {
        Key::new(&self.operator_namespace, self.id.as_str())
    }

    /// The Secret with the tenant's CAs.
    pub fn cas(&self) -> Key {
        Key::new(&self.operator_namespace, &format!("{}-authority", self.id))
    }

    /// The ConfigMap with the last control plane that worked.
    pub fn previous(&self) -> Key {
        Key::new(&self.operator_namespace, &format!("{}-previous", self.id))
    }

    pub fn plugin(&self, plugin: &str) -> Key {
        Key::new(&self.operator_namespace, &format!("{}-plugin-{plugin}", self.id))
    }

    pub fn argocd_secret(&self) -> String {
        format!("{}-{ARGOCD}", self.id)
    }

    /// The workload namespace, and the syncer's ClusterRoleBinding.
    pub fn cluster_scoped(&self) -> Key {
        Key::new("", self.id.as_str())
    }

    pub fn in_workloads(&self, name: &str) -> Key {
        Key::new(self.id.as_str(), name)
    }

    /// The syncer's ConfigMap and Lease.
    pub fn report(&self) -> Key {
        self.in_workloads(REPORT)
    }

    pub fn api_url(&self) -> String {
        format!("https://{}", hostname(&self.key))
    }

    /// Without a port.
    pub fn member_url(&self, pod: &str) -> String {
        format!("https://{pod}.{}", hostname(&self.members()))
    }
}

/// A Service's hostname in the host's DNS.
pub fn hostname(service: &Key) -> String {
    format!("{}.{}.svc", service.name, service.namespace)
}
