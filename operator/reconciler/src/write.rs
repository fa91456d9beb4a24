//! A write to the host, or a read of it, as a value.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::api::policy::v1::Eviction;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{DeleteOptions, ObjectMeta, Preconditions};
use kube_runtime::events::EventType;
use serde_json::{Value, json};
use sublet_core::json::{Json, without_nulls};
use sublet_core::names::hash;
use sublet_core::pod_spec::default;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::{Address, POD, Resource, SECRET};
use sublet_runtime::api;

use crate::kinds::Kind;
use crate::names::DISCARD_DATA;

#[derive(Clone, Debug, PartialEq)]
pub enum Verb {
    Create,
    MergePatch,
    StrategicMergePatch,
    Delete,
    DeleteCollection,
    /// An Event about the object.
    Event {
        type_: EventType,
        reason: String,
        message: String,
    },
}

/// What only a few tenants may do at once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    /// Start a new control plane.
    Start,
    /// Replace pods for a change that the tenant did not ask for.
    Rollout,
}

#[derive(Clone, Debug)]
pub struct Write {
    pub address: Address,
    pub verb: Verb,
    pub body: Value,
    pub limit: Option<Limit>,
    /// Equal for two attempts at the same write.
    pub id: String,
}

impl Write {
    pub fn new(address: Address, verb: Verb, body: Value) -> Self {
        // Each plan makes new keys for a Secret that it could not write yet.
        let content = if address.resource == SECRET { body.at("metadata") } else { &body };
        let id = hash(&[&address.path(), &format!("{verb:?}"), &content.to_string()]);
        Self { address, verb, body, limit: None, id }
    }

    pub fn create(object: &impl Kind) -> Self {
        Self::new(object.address(), Verb::Create, without_nulls(json!(object)))
    }

    pub fn patch(address: Address, patch: Value) -> Self {
        Self::new(address, Verb::MergePatch, patch)
    }

    /// A merge patch for this version of the object, and no later one.
    pub fn patch_version(object: &impl Kind, mut patch: Value) -> Self {
        patch.set("metadata.resourceVersion", object.meta().resource_version.clone());
        Self::patch(object.address(), patch)
    }

    pub fn patch_status(object: &impl Kind, change: &Value) -> Self {
        let patch = json!({"metadata": {"resourceVersion": object.meta().resource_version}, "status": change});
        Self::patch(object.address().part("status"), patch)
    }

    pub fn delete(object: &impl Kind, grace_seconds: Option<i64>) -> Self {
        Self::delete_at(object.address(), object.uid(), grace_seconds)
    }

    pub fn delete_at(address: Address, uid: &str, grace_seconds: Option<i64>) -> Self {
        Self::delete_if(address, Preconditions { uid: Some(uid.into()), resource_version: None }, grace_seconds)
    }

    pub fn delete_if(address: Address, preconditions: Preconditions, grace_period_seconds: Option<i64>) -> Self {
        let (preconditions, propagation_policy) = (Some(preconditions), Some("Background".into()));
        let options = DeleteOptions { preconditions, grace_period_seconds, propagation_policy, ..default() };
        Self::new(address, Verb::Delete, json!(options))
    }

    /// A deletion that the pod's PodDisruptionBudget may refuse.
    pub fn evict(pod: &Pod) -> Self {
        let preconditions = Some(Preconditions { uid: Some(pod.uid().into()), resource_version: None });
        let metadata =
            ObjectMeta { name: pod.metadata.name.clone(), namespace: pod.metadata.namespace.clone(), ..default() };
        let eviction = Eviction { metadata, delete_options: Some(DeleteOptions { preconditions, ..default() }) };
        Self::new(pod.address().part("eviction"), Verb::Create, json!(eviction))
    }

    /// The deletion of one of etcd's PVCs, with its data.
    pub fn discard(pvc: &PersistentVolumeClaim) -> [Self; 2] {
        let mark = json!({"metadata": {"uid": pvc.uid(), "annotations": {DISCARD_DATA: "true"}}});
        [Self::patch(pvc.address(), mark), Self::delete(pvc, None)]
    }

    pub fn delete_pods(namespace: &str, grace_seconds: i64) -> Self {
        let options = DeleteOptions { grace_period_seconds: Some(grace_seconds), ..default() };
        Self::new(POD.at(namespace, ""), Verb::DeleteCollection, json!(options))
    }

    pub fn event(address: Address, uid: &str, type_: EventType, reason: &str, message: &str) -> Self {
        // The API limits an Event's note to 1 KiB.
        let message = message[..message.floor_char_boundary(1024)].to_owned();
        Self::new(address, Verb::Event { type_, reason: reason.into(), message }, uid.into())
    }
}

/// A read that no cache can answer.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Query {
    Get(Address),
    List { resource: Resource, namespace: String, labels: String, fields: String },
}

impl Query {
    pub fn list(resource: Resource, namespace: &str, labels: &str) -> Self {
        Self::List { resource, namespace: namespace.into(), labels: labels.into(), fields: String::new() }
    }
}

/// Why a write or a read did not succeed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// By a quota, a policy, a webhook or a missing right. It may be allowed later.
    #[error("the host refused {what}: {message}")]
    Refused { what: String, code: u16, message: String },
    #[error("the host gave no answer about {what}: {message}")]
    Unavailable { what: String, message: String },
    /// It lasts until a person acts.
    #[error("{0} exists and is not this VirtualCluster's; remove it, or choose another name")]
    NameConflict(Address),
}

impl Failure {
    pub fn new(what: &impl ToString, resource: Resource, error: &api::Error) -> Self {
        let (what, message) = (what.to_string(), error.to_string());
        let message =
            error.code().map_or(message.clone(), |code| sublet_core::redact::refusal(resource, Some(code), &message));
        match error.code().filter(|_| !error.is_transient()) {
            Some(code) => Self::Refused { what, code, message },
            None => Self::Unavailable { what, message },
        }
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused { code: 404, .. })
    }

    pub fn problem(&self) -> Problem {
        let reason = match self {
            Self::Refused { .. } => Reason::HostRefused,
            Self::Unavailable { .. } => Reason::HostUnavailable,
            Self::NameConflict(_) => Reason::NameConflict,
        };
        reason.because(self.to_string())
    }
}
