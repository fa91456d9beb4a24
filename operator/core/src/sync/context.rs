//! What a plan can read, and what it can ask for.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::json::{Json, difference, timestamp};
use crate::names::{HostName, hash};
use crate::patch;
use crate::resource::{Address, EVENT, Key, Resource};
use crate::settings::Settings;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Side {
    Tenant,
    Host,
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tenant => "tenant",
            Self::Host => "host",
        }
    }
}

/// Something that plans tell each other, where finding it out would mean reading every object of a kind.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Topic {
    /// The object of this kind and key is in use. It is planned when its first use appears and when its last goes.
    Use(&'static str, Key),
    /// The mirrored nodes that the tenant has changed.
    Overlays,
    /// Some selected node has a zone.
    Zones,
    /// The nodes that the tenant has registered itself.
    OwnNodes,
    /// The labels of the healthy pods on such nodes, by namespace.
    PodsElsewhere(String),
    /// A pod of the tenant has this IP.
    Address(String),
    /// The host has the CRD of this name, and serves these versions.
    Shared(String),
    /// Why a custom resource or an import is not shared.
    Sharing,
    /// What the tenant stores far more of than it may have on the host, as [`crate::bounds::Limits::overfull`] says.
    Overfull,
    /// What is served without some of its annotations.
    DroppedAnnotations,
    KeptClaims,
    /// The PVCs that are Lost.
    LostClaims,
    /// What the operator is asked to do to the host's PVs.
    VolumeRequests,
    /// The names of the tenant's PVs of this StorageClass that have no `claimRef`.
    FreePvs(String),
    /// The names of the tenant's PVs whose `claimRef` names this PVC.
    ReservedPvs(Key),
    DnsPods,
    /// The names of the pods of a replicated tenant's CoreDNS.
    DnsReplicas,
    /// Which node runs all of those, and what happens next.
    DnsColocation,
    /// A host node has this extended resource.
    HostResource(String),
    /// The tenant has added this extended resource to a mirrored node.
    TenantResource(String),
    /// Some pod has a priority below zero, so a pod without a priority could preempt it.
    NegativePriority,
    /// The pods that could preempt others, or need the tenant's own extended resources.
    Waiting,
    /// The node that is chosen for the waiting pod with this UID.
    Nominated(String),
    /// The nodes where a preemptor is making room, each with its priority.
    HeldNodes,
    /// Until when the plan of preemption only repeats its facts.
    PreemptionPause,
    /// A copy is terminating on the node of this name.
    Leaving(String),
    /// The second at which the pod with this UID fails, if its node still has no room.
    RejectedAt(String),
}

/// A new key, as DER.
#[derive(Clone)]
pub struct KeyPair {
    /// In PKCS #8.
    pub private_key: Vec<u8>,
    /// An empty PKCS #10 request that the key has signed.
    pub stub_request: Vec<u8>,
}

/// The state of both sides, as far as the engine knows it.
///
/// What has to be fetched reads as absent at first. The engine then drops the plan, fetches it and plans again.
pub trait View {
    /// With `follow`, a change to the object requeues the key.
    fn get(&self, side: Side, address: &Address, follow: bool) -> Option<Value>;
    fn list(&self, side: Side, resource: Resource, namespace: &str) -> Vec<Value>;
    /// The object as the API server has it now.
    fn live(&self, side: Side, address: &Address) -> Option<Value>;
    /// The tenant's response to a request that persists nothing. If it fails, the plan goes ahead without it.
    fn ask(&self, address: &Address, body: &Value) -> Option<Value>;
    fn facts(&self, topic: &Topic) -> Vec<Value>;
    fn is_stated(&self, topic: &Topic) -> bool;
    /// The last state of the key's copy, if it has just gone.
    fn departed(&self) -> Option<Value>;
    /// A new key of a `podCertificate`'s key type, unless none is ready yet. A plan gets one key for each purpose.
    fn key_pair(&self, _purpose: &str, _key_type: &str) -> Option<KeyPair> {
        None
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verb {
    Create(Value),
    Merge(Value),
    /// A strategic merge patch.
    MergeLists(Value),
    Delete {
        uid: String,
        grace_seconds: Option<i64>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Action {
    pub side: Side,
    pub address: Address,
    pub verb: Verb,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// Chains of actions. A failure ends its own chain, and no other.
    pub chains: Vec<Vec<Action>>,
    /// They replace those of the key's last plan. Facts must not depend on what is fetched.
    pub facts: Vec<(Topic, Value)>,
    /// For the tenant. One that the last plan also had is not sent again.
    pub events: Vec<Value>,
    pub wake_after: Option<Duration>,
    /// What Sublet owns in the tenant, each with a hash of what is wanted there. See [`Context::maintains`].
    pub maintained: Vec<(Address, String)>,
}

pub struct Context<'a> {
    view: &'a dyn View,
    pub settings: &'a Settings,
    /// The identity of the tenant's etcd data.
    pub store: &'a str,
    pub now: Timestamp,
    pub plan: Plan,
}

impl<'a> Context<'a> {
    pub fn new(view: &'a dyn View, settings: &'a Settings, store: &'a str, now: Timestamp) -> Self {
        Self { view, settings, store, now, plan: Plan::default() }
    }

    pub fn view(&self) -> &'a dyn View {
        self.view
    }

    pub fn get(&self, side: Side, address: &Address) -> Option<Value> {
        self.view.get(side, address, true)
    }

    pub fn on_host(&self, resource: Resource, name: &HostName) -> Address {
        resource.at(self.settings.id.as_str(), name.as_str())
    }

    pub fn copy_address(&self, resource: Resource, key: &Key) -> Address {
        self.on_host(resource, &HostName::of(key))
    }

    pub fn state(&mut self, topic: Topic, fact: Value) {
        self.plan.facts.push((topic, fact));
    }

    pub fn uses(&mut self, kind: &'static str, key: Key) {
        self.state(Topic::Use(kind, key), Value::Null);
    }

    pub fn is_used(&self, kind: &'static str, key: &Key) -> bool {
        self.view.is_stated(&Topic::Use(kind, key.clone()))
    }

    pub fn wake_at(&mut self, time: Timestamp) {
        let delay = time.duration_since(self.now).try_into().unwrap_or(Duration::ZERO);
        self.plan.wake_after = Some(self.plan.wake_after.map_or(delay, |earlier| earlier.min(delay)));
    }

    pub fn write(&mut self, side: Side, address: Address, verb: Verb) {
        self.plan.chains.push(vec![Action { side, address, verb }]);
    }

    /// Runs `steps`, and makes each of their writes depend on the one before.
    pub fn in_order(&mut self, steps: impl FnOnce(&mut Self)) {
        let first = self.plan.chains.len();
        steps(self);
        let chain: Vec<_> = self.plan.chains.drain(first..).flatten().collect();
        self.plan.chains.extend((!chain.is_empty()).then_some(chain));
    }

    pub fn delete(&mut self, side: Side, resource: Resource, object: &Value, grace_seconds: Option<i64>) {
        self.write(side, resource.of(object), Verb::Delete { uid: object.uid().to_owned(), grace_seconds });
    }

    /// Creates `wanted`, or patches `current` towards it. Returns whether it was already up to date.
    pub fn ensure(&mut self, side: Side, address: Address, current: Option<&Value>, wanted: Value) -> bool {
        let verb = match current {
            None => Some(Verb::Create(patch::recorded(address.object(wanted)))),
            Some(current) => patch::towards(current, wanted).map(Verb::Merge),
        };
        verb.map(|verb| self.write(side, address, verb)).is_none()
    }

    /// Declares an object or status in the tenant as Sublet's. If it had what is `wanted`, and needs a write although
    /// `wanted` is the same, the tenant has changed it. The engine then gives it the Event `Reverted`.
    pub fn maintains(&mut self, address: &Address, wanted: &Value) {
        self.plan.maintained.push((address.clone(), hash(&[&wanted.to_string()])));
    }

    /// Replaces the status of a tenant's object, unless it is equal.
    pub fn set_status(&mut self, resource: Resource, object: &Value, status: &Value) {
        let or_empty = |status: &Value| if status.is_null() { json!({}) } else { status.clone() };
        if let Some(change) = difference(&or_empty(&object["status"]), &or_empty(status)) {
            let patch = patch::with_resource_version(object, json!({"status": change}));
            self.write(Side::Tenant, resource.of(object).part("status"), Verb::Merge(patch));
        }
    }

    /// A Warning Event on a tenant's object.
    pub fn warn(&mut self, resource: Resource, object: &Value, reason: &str, message: &str) {
        self.plan.events.push(event(resource, object, "Warning", reason, message, self.now));
    }
}

/// An Event whose name is derived from its content, so that emitting it twice stores it once.
pub fn event(resource: Resource, object: &Value, severity: &str, reason: &str, message: &str, now: Timestamp) -> Value {
    let namespace = if object.namespace().is_empty() { "default" } else { object.namespace() };
    let prefix = object.name().get(..200).unwrap_or(object.name()).trim_end_matches(['-', '.']);
    let mut involved = object["metadata"].pick(&["name", "namespace", "uid"]);
    involved.set("apiVersion", resource.api_version);
    involved.set("kind", resource.kind);
    EVENT.at(namespace, &format!("{prefix}.{}", hash(&[object.uid(), reason, message]))).object(json!({
        "involvedObject": involved,
        "type": severity,
        "reason": reason,
        "message": message,
        "source": {"component": "sublet"},
        "count": 1,
        "firstTimestamp": timestamp(now),
        "lastTimestamp": timestamp(now),
    }))
}
