//! The kinds that the operator reads and writes, as types.

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{
    ConfigMap, Event, LimitRange, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, ResourceQuota, Secret,
    Service, ServiceAccount,
};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::{NetworkPolicy, ServiceCIDR};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding};
use k8s_openapi::api::scheduling::v1::PriorityClass;
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use sublet_core::json::{Json, UNREADABLE};
use sublet_core::resource::{self, Address, Key, Resource};
use sublet_crds::{
    VirtualCluster, VirtualClusterBackup, VirtualClusterClaim, VirtualClusterClass, VirtualClusterLogin,
    VirtualClusterPool,
};

pub trait Kind: kube::Resource<DynamicType = ()> + Clone + DeserializeOwned + Serialize {
    const RESOURCE: Resource;

    fn parse(object: &Value) -> Option<Self> {
        Self::deserialize(object).ok()
    }

    fn name(&self) -> &str {
        self.meta().name.as_deref().unwrap_or_default()
    }

    fn uid(&self) -> &str {
        self.meta().uid.as_deref().unwrap_or_default()
    }

    fn key(&self) -> Key {
        Key::new(self.meta().namespace.as_deref().unwrap_or_default(), self.name())
    }

    fn address(&self) -> Address {
        Self::RESOURCE.keyed(&self.key())
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.meta().labels.as_ref()?.get(key).map(String::as_str)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.meta().annotations.as_ref()?.get(key).map(String::as_str)
    }

    fn created(&self) -> Option<Timestamp> {
        self.meta().creation_timestamp.as_ref().map(|time| time.0)
    }

    fn is_terminating(&self) -> bool {
        self.meta().deletion_timestamp.is_some()
    }
}

/// A kind that the operator has a cache of. Any other has to be read from the API server.
pub trait Watched: Kind {}

macro_rules! kinds {
    (watched: $($watched:ty = $w:ident),+; own: $($own:ty = $o:ident),+; read: $($read:ty = $r:ident),+;) => {
        $(impl Kind for $watched { const RESOURCE: Resource = resource::$w; })+
        $(impl Kind for $read { const RESOURCE: Resource = resource::$r; })+
        $(impl Kind for $own {
            const RESOURCE: Resource = resource::$o;

            fn parse(object: &Value) -> Option<Self> {
                parse_leniently(object).0
            }
        })+
        $(impl Watched for $watched {})+
        $(impl Watched for $own {})+
        pub const WATCHED: &[Resource] = &[$(resource::$w,)+ $(resource::$o),+];
    };
}

kinds! {
    watched: ClusterRole = CLUSTER_ROLE, ClusterRoleBinding = CLUSTER_ROLE_BINDING, ConfigMap = CONFIG_MAP,
        CustomResourceDefinition = DEFINITION, DaemonSet = DAEMON_SET, Deployment = DEPLOYMENT,
        EndpointSlice = ENDPOINT_SLICE, Job = JOB, Lease = LEASE, LimitRange = LIMIT_RANGE, Namespace = NAMESPACE,
        NetworkPolicy = NETWORK_POLICY, Node = NODE, PersistentVolumeClaim = PVC, Pod = POD, PodDisruptionBudget = PDB,
        PriorityClass = PRIORITY_CLASS, ResourceQuota = QUOTA, Role = ROLE, RoleBinding = ROLE_BINDING, Secret = SECRET,
        Service = SERVICE, ServiceAccount = SERVICE_ACCOUNT, ServiceCIDR = SERVICE_CIDR, StatefulSet = STATEFUL_SET;
    own: VirtualCluster = VIRTUAL_CLUSTER, VirtualClusterBackup = BACKUP, VirtualClusterClass = CLASS,
        VirtualClusterClaim = VIRTUAL_CLUSTER_CLAIM, VirtualClusterLogin = VIRTUAL_CLUSTER_LOGIN,
        VirtualClusterPool = VIRTUAL_CLUSTER_POOL;
    read: Event = EVENT, PersistentVolume = PV, StorageClass = STORAGE_CLASS;
}

/// Leaves out each field of `spec` or `status` that does not fit its type, and says what is wrong with the spec. The
/// other fields still count: a tenant with one bad field must keep its `deletionPolicy`.
pub fn parse_leniently<K: DeserializeOwned>(object: &Value) -> (Option<K>, Option<String>) {
    let unreadable = object[UNREADABLE].as_str();
    let mut invalid = unreadable.map(|fields| format!("{fields}: it is nested too deeply for Sublet to read"));
    let mut rest = std::borrow::Cow::Borrowed(object);
    loop {
        let error = match serde_path_to_error::deserialize(&*rest) {
            Ok(parsed) => return (Some(parsed), invalid),
            Err(error) => error,
        };
        let field: Vec<_> = error.path().iter().take(2).map(ToString::to_string).collect();
        if field.first().is_none_or(|first| first != "status") {
            invalid.get_or_insert_with(|| error.to_string());
        }
        if rest.to_mut().unset(&field.join(".")).is_none() {
            return (None, invalid);
        }
    }
}
