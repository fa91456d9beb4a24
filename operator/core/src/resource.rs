//! Where objects live in a Kubernetes API.

use std::fmt::{self, Write};

use serde_json::{Value, json};

#[expect(deprecated)]
pub use crate::deprecated::resource::{BUDGET, CLAIM, VOLUME};
use crate::json::{Json, merge};

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Resource {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

/// An object's namespace, empty if it is cluster-scoped, and its name.
#[derive(Clone, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

/// One object, or one of its subresources.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Address {
    pub resource: Resource,
    pub key: Key,
    pub subresource: Option<&'static str>,
}

/// What a cache holds of each object.
#[derive(Clone, Copy)]
pub enum Keep {
    Whole,
    /// What this function keeps. A change to anything else triggers no plan.
    Trimmed(fn(&mut Value)),
    /// Nothing: only metadata is watched, and changes trigger plans.
    Nothing,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }

    pub fn of(object: &Value) -> Self {
        Self::new(object.namespace(), object.name())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() { f.write_str(&self.name) } else { write!(f, "{}/{}", self.namespace, self.name) }
    }
}

impl Resource {
    pub const fn new(api_version: &'static str, kind: &'static str, plural: &'static str) -> Self {
        Self { api_version, kind, plural }
    }

    pub fn group(self) -> &'static str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    pub fn at(self, namespace: &str, name: &str) -> Address {
        Address { resource: self, key: Key::new(namespace, name), subresource: None }
    }

    pub fn keyed(self, key: &Key) -> Address {
        self.at(&key.namespace, &key.name)
    }

    /// The address of an object of this resource.
    pub fn of(self, object: &Value) -> Address {
        self.at(object.namespace(), object.name())
    }

    /// The URL path of the objects in one namespace, or in all if it is empty.
    pub fn path(self, namespace: &str) -> String {
        let root = if self.group().is_empty() { "api" } else { "apis" };
        let Self { api_version, plural, .. } = self;
        match namespace {
            "" => format!("/{root}/{api_version}/{plural}"),
            _ => format!("/{root}/{api_version}/namespaces/{}/{plural}", escape(namespace)),
        }
    }

    /// An owner reference to an object of this resource.
    pub fn owner(self, name: &str, uid: &str, controller: bool) -> Value {
        json!({"apiVersion": self.api_version, "kind": self.kind, "name": name, "uid": uid, "controller": controller})
    }
}

impl Address {
    #[must_use]
    pub fn part(self, subresource: &'static str) -> Self {
        Self { subresource: Some(subresource), ..self }
    }

    pub fn path(&self) -> String {
        let object = format!("{}/{}", self.resource.path(&self.key.namespace), escape(&self.key.name));
        self.subresource.map_or_else(|| object.clone(), |subresource| format!("{object}/{subresource}"))
    }

    /// An object at this address, with the fields of `body`.
    pub fn object(&self, mut body: Value) -> Value {
        let namespace = Some(&self.key.namespace).filter(|namespace| !namespace.is_empty());
        let metadata = json!({"name": self.key.name, "namespace": namespace});
        merge(&mut body, &json!({"apiVersion": self.resource.api_version, "kind": self.resource.kind}));
        merge(&mut body, &json!({"metadata": metadata}));
        body
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.resource.kind, self.key)
    }
}

/// Keeps a name one segment of a URL path, whatever it holds.
pub fn escape(name: &str) -> String {
    name.bytes().fold(String::new(), |mut segment, byte| {
        if byte.is_ascii_alphanumeric() || b"-._:".contains(&byte) {
            segment.push(char::from(byte));
        } else {
            let _ = write!(segment, "%{byte:02X}");
        }
        segment
    })
}

macro_rules! resources {
    ($($api_version:literal: $($constant:ident $kind:literal $plural:literal),+;)+) => {
        $($(pub const $constant: Resource = Resource::new($api_version, $kind, $plural);)+)+
    };
}

resources! {
    "v1":
        PVC "PersistentVolumeClaim" "persistentvolumeclaims",
        CONFIG_MAP "ConfigMap" "configmaps",
        ENDPOINTS "Endpoints" "endpoints",
        EVENT "Event" "events",
        LIMIT_RANGE "LimitRange" "limitranges",
        NAMESPACE "Namespace" "namespaces",
        NODE "Node" "nodes",
        POD "Pod" "pods",
        QUOTA "ResourceQuota" "resourcequotas",
        SECRET "Secret" "secrets",
        SERVICE "Service" "services",
        SERVICE_ACCOUNT "ServiceAccount" "serviceaccounts",
        PV "PersistentVolume" "persistentvolumes";
    "admissionregistration.k8s.io/v1":
        ADMISSION_POLICY "ValidatingAdmissionPolicy" "validatingadmissionpolicies",
        ADMISSION_POLICY_BINDING "ValidatingAdmissionPolicyBinding" "validatingadmissionpolicybindings",
        MUTATING_WEBHOOKS "MutatingWebhookConfiguration" "mutatingwebhookconfigurations",
        VALIDATING_WEBHOOKS "ValidatingWebhookConfiguration" "validatingwebhookconfigurations";
    "apiextensions.k8s.io/v1": DEFINITION "CustomResourceDefinition" "customresourcedefinitions";
    "apiregistration.k8s.io/v1": API_SERVICE "APIService" "apiservices";
    "apps/v1":
        DAEMON_SET "DaemonSet" "daemonsets",
        DEPLOYMENT "Deployment" "deployments",
        REPLICA_SET "ReplicaSet" "replicasets",
        STATEFUL_SET "StatefulSet" "statefulsets";
    "batch/v1": JOB "Job" "jobs";
    "coordination.k8s.io/v1": LEASE "Lease" "leases";
    "discovery.k8s.io/v1": ENDPOINT_SLICE "EndpointSlice" "endpointslices";
    "metrics.k8s.io/v1beta1": NODE_METRICS "NodeMetrics" "nodes", POD_METRICS "PodMetrics" "pods";
    "networking.k8s.io/v1":
        INGRESS "Ingress" "ingresses",
        INGRESS_CLASS "IngressClass" "ingressclasses",
        NETWORK_POLICY "NetworkPolicy" "networkpolicies",
        SERVICE_CIDR "ServiceCIDR" "servicecidrs";
    "node.k8s.io/v1": RUNTIME_CLASS "RuntimeClass" "runtimeclasses";
    "policy/v1": PDB "PodDisruptionBudget" "poddisruptionbudgets";
    "rbac.authorization.k8s.io/v1":
        CLUSTER_ROLE "ClusterRole" "clusterroles",
        CLUSTER_ROLE_BINDING "ClusterRoleBinding" "clusterrolebindings",
        ROLE "Role" "roles",
        ROLE_BINDING "RoleBinding" "rolebindings";
    "resource.k8s.io/v1":
        DEVICE_CLASS "DeviceClass" "deviceclasses",
        RESOURCE_CLAIM "ResourceClaim" "resourceclaims",
        RESOURCE_SLICE "ResourceSlice" "resourceslices";
    "scheduling.k8s.io/v1beta1": POD_GROUP "PodGroup" "podgroups";
    "scheduling.k8s.io/v1": PRIORITY_CLASS "PriorityClass" "priorityclasses";
    "storage.k8s.io/v1": STORAGE_CLASS "StorageClass" "storageclasses";
    "sublet.dev/v1alpha1":
        BACKUP "VirtualClusterBackup" "virtualclusterbackups",
        CLASS "VirtualClusterClass" "virtualclusterclasses",
        VIRTUAL_CLUSTER "VirtualCluster" "virtualclusters",
        VIRTUAL_CLUSTER_CLAIM "VirtualClusterClaim" "virtualclusterclaims",
        VIRTUAL_CLUSTER_LOGIN "VirtualClusterLogin" "virtualclusterlogins",
        VIRTUAL_CLUSTER_POOL "VirtualClusterPool" "virtualclusterpools";
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_path_segment() {
        assert_eq!(POD.at("a", "../x?y").part("log").path(), "/api/v1/namespaces/a/pods/..%2Fx%3Fy/log");
        assert_eq!(STORAGE_CLASS.at("", "fast").path(), "/apis/storage.k8s.io/v1/storageclasses/fast");
    }
}
