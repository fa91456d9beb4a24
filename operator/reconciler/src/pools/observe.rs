//! All that a plan may know: a snapshot of one namespace's pools, claims and tenants, and the time.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, Secret};
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::{
    Address, Key, Resource, SECRET, VIRTUAL_CLUSTER, VIRTUAL_CLUSTER_CLAIM, VIRTUAL_CLUSTER_POOL,
};
use sublet_crds::{
    CLAIM_UID_LABEL, VirtualCluster, VirtualClusterClaim, VirtualClusterClass, VirtualClusterClassSpec,
    VirtualClusterPool,
};

use super::step::Standing;
use super::template::{self, Template};
use crate::kinds::{Kind, parse_leniently};
use crate::resolve::allowed;
use crate::store::Store;

/// Annotation on a claim: the VirtualCluster that it is about to take, or has.
pub const RESERVED: &str = "sublet.dev/reserved";

/// What the leader knows of a namespace that is not in the caches. Losing it does no harm.
#[derive(Default)]
pub struct Memory {
    /// What the API server has answered in this reconcile.
    pub live: BTreeMap<Address, Option<Value>>,
    /// By the UID of the pool or claim.
    pub failures: HashMap<String, Failed>,
    /// The next spares' names come from it. It stays while the host refuses them, and so does the message.
    pub seed: u64,
}

pub struct Failed {
    /// None if the status itself cannot be settled.
    pub standing: Option<Standing>,
    pub retry_at: Timestamp,
}

pub struct Pool {
    pub object: VirtualClusterPool,
    pub template: Template,
    /// Empty if it is missing.
    pub class: VirtualClusterClassSpec,
    /// Why no tenant can be made from the template.
    pub obstacle: Option<Problem>,
}

pub struct Observed<'a> {
    pub now: Timestamp,
    pub memory: &'a Memory,
    pub pools: Vec<Pool>,
    /// Oldest first.
    pub claims: Vec<VirtualClusterClaim>,
    pub clusters: Vec<VirtualCluster>,
    /// The kubeconfig Secrets of claims and of claimed tenants.
    secrets: BTreeMap<Key, Secret>,
}

/// Of a claim or a VirtualCluster.
pub fn kubeconfig_key(object: &impl Kind) -> Key {
    Key::new(&object.key().namespace, &format!("{}-kubeconfig", object.name()))
}

pub fn bound_name(claim: &VirtualClusterClaim) -> Option<&str> {
    claim.status.as_ref()?.virtual_cluster_name.as_deref()
}

/// The claim's author can write this too, so it is only a preference among the pool's spares.
pub fn reserved(claim: &VirtualClusterClaim) -> Option<&str> {
    let is_of_pool = |name: &&str| name.rsplit_once('-').is_some_and(|(pool, _)| pool == claim.spec.pool_name);
    claim.annotation(RESERVED).filter(is_of_pool)
}

impl Memory {
    fn newest(&self, address: &Address, cached: Option<Value>) -> Option<Value> {
        let Some(live) = self.live.get(address) else { return cached };
        let version = |object: &Value| object.text("metadata.resourceVersion").parse::<u64>().ok();
        live.as_ref().map(|live| cached.filter(|cached| version(cached) > version(live)).unwrap_or(live.clone()))
    }

    fn list(&self, store: &Store, resource: Resource, namespace: &str) -> Vec<Value> {
        let read = self.live.keys().filter(|address| address.resource == resource);
        let mut all: BTreeMap<Address, Option<Value>> = read.map(|address| (address.clone(), None)).collect();
        all.extend(store.list_json(resource, namespace).into_iter().map(|one| (resource.of(&one), Some(one))));
        all.into_iter().filter_map(|(address, cached)| self.newest(&address, cached)).collect()
    }
}

impl Pool {
    fn new(store: &Store, stored: &Value) -> Option<Self> {
        let (object, invalid) = parse_leniently::<VirtualClusterPool>(stored);
        let object = object?;
        let (spec, invalid) = (&object.spec.template.spec, invalid.or_else(|| template::check(&object.spec).err()));
        let name = spec.class_name();
        let class = store.get::<VirtualClusterClass>(&Key::new("", name)).map(|class| class.spec);
        let home = store.get::<Namespace>(&Key::new("", stored.namespace())).unwrap_or_default();
        let others = || allowed::usable_classes(store.list::<VirtualClusterClass>(""), &home);
        let not_allowed = |what: &str| Reason::NotAllowed.because(format!("the class {name} does not allow {what}"));
        let obstacle = match (invalid, &class) {
            (Some(why), _) => Some(Reason::InvalidSpec.because(why)),
            (None, None) => Some(Reason::ClassMissing.because(format!("there is no class {name}; {}", others()))),
            (None, Some(class)) if !allowed::admits(class, &home) => Some(not_allowed(&format!(
                "VirtualClusters in {}, by its namespaceSelector; {}",
                home.name(),
                others()
            ))),
            (None, Some(class)) => allowed::excesses(class, spec).first().map(|what| not_allowed(what)),
        };
        Some(Self { template: Template::of(stored), class: class.unwrap_or_default(), obstacle, object })
    }

    pub fn class_name(&self) -> &str {
        self.object.spec.template.spec.class_name()
    }

    /// For a claim that sets none.
    pub fn default_ttl(&self) -> Option<u32> {
        self.object.spec.template.spec.ttl_seconds.or(self.class.ttl.default_seconds)
    }

    pub fn limit_reached(&self) -> Problem {
        Reason::TenantLimit.because(format!(
            "the class {} allows no more than {} VirtualClusters in this namespace, by its maxTenantsPerNamespace",
            self.class_name(),
            self.class.max_tenants_per_namespace.unwrap_or_default()
        ))
    }
}

impl<'a> Observed<'a> {
    /// None if the namespace has neither a pool nor a claim.
    pub fn new(store: &Store, namespace: &str, memory: &'a Memory, now: Timestamp) -> Option<Self> {
        let list = |resource| memory.list(store, resource, namespace);
        let pools: Vec<_> = list(VIRTUAL_CLUSTER_POOL).iter().filter_map(|pool| Pool::new(store, pool)).collect();
        let mut claims: Vec<_> = list(VIRTUAL_CLUSTER_CLAIM).iter().filter_map(VirtualClusterClaim::parse).collect();
        if pools.is_empty() && claims.is_empty() {
            return None;
        }
        claims.sort_by_key(Kind::created);
        let clusters: Vec<_> = list(VIRTUAL_CLUSTER).iter().filter_map(VirtualCluster::parse).collect();
        let held = clusters.iter().filter(|cluster| cluster.label(CLAIM_UID_LABEL).is_some());
        let secret = |key: Key| {
            let address = SECRET.keyed(&key);
            Some((key, Secret::parse(&memory.newest(&address, store.json(&address))?)?))
        };
        let secrets = claims.iter().map(kubeconfig_key).chain(held.map(kubeconfig_key)).filter_map(secret).collect();
        Some(Self { now, memory, pools, claims, clusters, secrets })
    }

    /// An error is the address to read before the plan may rely on what it sees there.
    pub fn confirm(&self, address: Address) -> Result<(), Address> {
        if self.memory.live.contains_key(&address) { Ok(()) } else { Err(address) }
    }

    pub fn pool_of(&self, claim: &VirtualClusterClaim) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.object.name() == claim.spec.pool_name && !pool.object.is_terminating())
    }

    pub fn kubeconfig(&self, object: &impl Kind) -> Option<&Secret> {
        self.secrets.get(&kubeconfig_key(object))
    }
}

/// What the plans of one round have already given out.
pub struct Ledger {
    /// The names of the spares that claims are about to take.
    pub reserved: Vec<String>,
    /// The class of each tenant, those that are about to be created included. One counts until it has gone.
    classes: Vec<String>,
}

impl Ledger {
    pub fn new(observed: &Observed<'_>) -> Self {
        let open = observed.claims.iter().filter(|claim| !claim.is_terminating() && bound_name(claim).is_none());
        Self {
            reserved: open.filter_map(reserved).map(str::to_owned).collect(),
            classes: observed.clusters.iter().map(|cluster| cluster.spec.class_name().to_owned()).collect(),
        }
    }

    pub fn has_room(&self, pool: &Pool) -> bool {
        let count = self.classes.iter().filter(|class| *class == pool.class_name()).count();
        pool.class.max_tenants_per_namespace.is_none_or(|most| count < most as usize)
    }

    /// Says whether the class allows one more tenant, and if so counts it.
    pub fn admit(&mut self, pool: &Pool) -> bool {
        let has_room = self.has_room(pool);
        self.classes.extend(has_room.then(|| pool.class_name().to_owned()));
        has_room
    }
}
