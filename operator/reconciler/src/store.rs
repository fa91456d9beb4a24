//! The operator's caches of the host. Every replica has them, since every replica answers evictions.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::core::v1::Namespace;
use parking_lot::Mutex;
use serde_json::Value;
use sublet_core::host_names::Registry;
use sublet_core::json::Json;
use sublet_core::kinds::{ROUTES, TLS_ROUTE};
use sublet_core::names::{self, TenantId};
use sublet_core::overlay::WrittenBack;
use sublet_core::resource::{self, Address, Key, Resource};
use sublet_crds::{VirtualCluster, VirtualClusterClass, VirtualClusterClassSpec};
use sublet_runtime::api::Api;
use sublet_runtime::cache::{Cache, Keep, Notice};
use sublet_runtime::queue::Queue;

use crate::kinds::{Kind, WATCHED, Watched};
use crate::names::{ADMITTED_BY, Names, WAKE_SLICES, cluster_of};
use crate::options::Install;
use crate::unclaimed_pvs::UnclaimedPvs;

/// Selects the operator's objects, and none of the syncers' copies.
const OURS: &str = "sublet.dev/component,!sublet.dev/namespace";
/// The resources whose copies have hostnames.
pub const ROUTED: [Resource; 5] = [resource::INGRESS, ROUTES[0], ROUTES[1], ROUTES[2], TLS_ROUTE];

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum WorkItem {
    Install,
    Cluster(Key),
    NodeLabels,
    FleetUpgrades,
}

/// State that is updated on each change in the caches.
#[derive(Default)]
pub struct Indexes {
    pub queue: Queue<WorkItem>,
    /// The namespaces whose pools and claims are to be reconciled.
    pub pools: Queue<String>,
    pub logins: Queue<Key>,
    /// A standby queues nothing, or it would remember every tenant that it has ever seen.
    is_leading: AtomicBool,
    /// The objects that say they are a tenant's, so that a reconcile reads only its own.
    by_cluster: Mutex<HashMap<Key, Vec<Address>>>,
    /// The host nodes that carry a tenant's overlay.
    pub written_back: Mutex<HashMap<String, TenantId>>,
    pub hostnames: Mutex<Registry>,
}

pub struct Store {
    pub install: Install,
    /// The host's Kubernetes is 1.`host_minor`.
    pub host_minor: AtomicU32,
    /// The CA of the operator's own server, as PEM.
    pub own_ca: OnceLock<String>,
    pub indexes: Arc<Indexes>,
    pub unclaimed_pvs: UnclaimedPvs,
    caches: Vec<Cache>,
}

/// Changes are queued for as long as this lives.
pub struct Leading<'a>(&'a Store);

impl Drop for Leading<'_> {
    fn drop(&mut self) {
        self.0.indexes.is_leading.store(false, Ordering::SeqCst);
    }
}

impl Indexes {
    fn enqueue(&self, item: WorkItem, lane: usize) {
        if self.is_leading.load(Ordering::SeqCst) {
            self.queue.add(item, lane);
        }
    }

    fn enqueue_pools(&self, namespace: &str) {
        if self.is_leading.load(Ordering::SeqCst) {
            self.pools.add(namespace.to_owned(), 0);
        }
    }

    fn update(&self, resource: Resource, object: &Value, exists: bool) {
        if resource == resource::VIRTUAL_CLUSTER
            || resource == resource::SECRET && object.name().ends_with("-kubeconfig")
        {
            self.enqueue_pools(object.namespace());
        }
        match resource {
            resource::VIRTUAL_CLUSTER_CLAIM | resource::VIRTUAL_CLUSTER_POOL => self.enqueue_pools(object.namespace()),
            resource::VIRTUAL_CLUSTER => {
                self.enqueue(WorkItem::Cluster(Key::of(object)), 0);
                self.enqueue(WorkItem::Install, 0);
            }
            resource::BACKUP => {
                self.enqueue(WorkItem::Cluster(Key::new(object.namespace(), object.text("spec.clusterName"))), 0);
            }
            resource::CLASS => {
                self.enqueue(WorkItem::Install, 0);
                self.enqueue(WorkItem::FleetUpgrades, 1);
            }
            resource::VIRTUAL_CLUSTER_LOGIN => {
                if self.is_leading.load(Ordering::SeqCst) {
                    self.logins.add(Key::of(object), 0);
                }
            }
            resource::NODE => drop(match WrittenBack::on(object).filter(|_| exists) {
                Some(record) => self.written_back.lock().insert(object.name().to_owned(), record.tenant),
                None => self.written_back.lock().remove(object.name()),
            }),
            resource::CLUSTER_ROLE | resource::DEFINITION | resource::PRIORITY_CLASS | resource::SERVICE_CIDR => {}
            _ if ROUTED.contains(&resource) && exists => self.hostnames.lock().insert(resource, object),
            _ if ROUTED.contains(&resource) => self.hostnames.lock().remove(&resource.of(object)),
            _ => {
                let Some(key) = cluster_of(object) else { return };
                let mut index = self.by_cluster.lock();
                let addresses = index.entry(key.clone()).or_default();
                addresses.retain(|address| *address != resource.of(object));
                addresses.extend(exists.then(|| resource.of(object)));
                if addresses.is_empty() {
                    index.remove(&key);
                }
                // A Lease changes every few seconds, and a quota with every copy. Both are looked at on a timer.
                if ![resource::LEASE, resource::QUOTA].contains(&resource) || !exists {
                    self.enqueue(WorkItem::Cluster(key), 1);
                }
            }
        }
    }
}

fn trim_node(node: &mut Value) {
    *node = node.pick(&["metadata.name", "metadata.uid", "metadata.labels", "metadata.annotations", "spec"]);
    node.map_mut("metadata.annotations").retain(|key, _| key == names::WRITTEN_BACK);
}

/// Drops the schemas, which are nearly all of a CRD.
fn trim_crd(crd: &mut Value) {
    *crd = crd.pick(&["metadata.name", "spec.names.kind", "spec.scope", "spec.versions", "status.conditions"]);
    crd.visit("spec.versions[]", &mut |version| drop(version.unset("schema")));
}

fn cache(resource: Resource, indexes: Arc<Indexes>) -> Cache {
    use resource::{
        BACKUP, CLASS, NAMESPACE, PRIORITY_CLASS, SERVICE_CIDR, VIRTUAL_CLUSTER, VIRTUAL_CLUSTER_CLAIM,
        VIRTUAL_CLUSTER_POOL,
    };
    let listener = Box::new(move |notice: Notice<'_>| match notice {
        Notice::Changed(object) => indexes.update(resource, object, true),
        Notice::Removed(object) => indexes.update(resource, object, false),
        Notice::Listed => {}
    });
    let (labels, keep) = match resource {
        BACKUP
        | CLASS
        | NAMESPACE
        | PRIORITY_CLASS
        | SERVICE_CIDR
        | VIRTUAL_CLUSTER
        | VIRTUAL_CLUSTER_CLAIM
        | resource::VIRTUAL_CLUSTER_LOGIN
        | VIRTUAL_CLUSTER_POOL => ("", Keep::Whole),
        resource::NODE => ("", Keep::Trimmed(trim_node)),
        resource::DEFINITION => ("", Keep::Trimmed(trim_crd)),
        resource::PDB => (names::TENANT, Keep::Whole),
        resource::ENDPOINT_SLICE => (WAKE_SLICES, Keep::Whole),
        resource::POD => (OURS, Keep::Whole),
        resource::QUOTA => (OURS, Keep::Trimmed(|quota| drop(quota.unset("status.hard")))),
        _ if ROUTED.contains(&resource) => (names::TENANT, Keep::Trimmed(crate::backends::trim)),
        _ => return Cache::new(resource, "", OURS, Keep::Whole, listener).compressed(),
    };
    Cache::new(resource, "", labels, keep, listener)
}

impl Store {
    pub fn new(install: Install) -> Self {
        let indexes = Arc::<Indexes>::default();
        let caches = WATCHED.iter().chain(&ROUTED).map(|resource| cache(*resource, indexes.clone())).collect();
        Self {
            install,
            host_minor: AtomicU32::default(),
            own_ca: OnceLock::new(),
            indexes,
            unclaimed_pvs: UnclaimedPvs::default(),
            caches,
        }
    }

    pub async fn watch(&self, api: &Api) {
        tokio::join!(join_all(self.caches.iter().map(|cache| cache.run(api))), self.unclaimed_pvs.watch(api));
    }

    pub async fn synced(&self) {
        join_all(self.caches.iter().map(Cache::synced)).await;
    }

    /// A new leader starts with all the work that there is.
    pub fn lead(&self) -> Leading<'_> {
        self.indexes.is_leading.store(true, Ordering::SeqCst);
        let with_objects: Vec<_> = self.indexes.by_cluster.lock().keys().cloned().collect();
        self.enqueue(WorkItem::Install, 0);
        for key in self.keys(resource::VIRTUAL_CLUSTER).into_iter().chain(with_objects) {
            self.enqueue(WorkItem::Cluster(key), 1);
        }
        for key in [resource::VIRTUAL_CLUSTER_CLAIM, resource::VIRTUAL_CLUSTER_POOL]
            .into_iter()
            .flat_map(|kind| self.keys(kind))
        {
            self.indexes.enqueue_pools(&key.namespace);
        }
        self.keys(resource::VIRTUAL_CLUSTER_LOGIN).into_iter().for_each(|key| self.indexes.logins.add(key, 0));
        self.enqueue(WorkItem::NodeLabels, 2);
        self.enqueue(WorkItem::FleetUpgrades, 2);
        Leading(self)
    }

    pub fn enqueue(&self, item: WorkItem, lane: usize) {
        self.indexes.enqueue(item, lane);
    }

    fn cache(&self, resource: Resource) -> Option<&Cache> {
        self.caches.iter().find(|cache| cache.resource() == resource)
    }

    pub fn get<K: Watched>(&self, key: &Key) -> Option<K> {
        K::parse(&self.json(&K::RESOURCE.keyed(key))?)
    }

    pub fn list<K: Watched>(&self, namespace: &str) -> Vec<K> {
        self.list_json(K::RESOURCE, namespace).iter().filter_map(K::parse).collect()
    }

    pub fn json(&self, address: &Address) -> Option<Value> {
        self.cache(address.resource)?.get(&address.key)
    }

    pub fn version(&self, address: &Address) -> Option<u64> {
        self.cache(address.resource)?.version(&address.key)
    }

    pub fn list_json(&self, resource: Resource, namespace: &str) -> Vec<Value> {
        self.cache(resource).map(|cache| cache.list(namespace)).unwrap_or_default()
    }

    pub fn keys(&self, resource: Resource) -> Vec<Key> {
        self.cache(resource).map(Cache::keys).unwrap_or_default()
    }

    pub fn count(&self, resource: Resource) -> usize {
        self.cache(resource).map_or(0, Cache::count)
    }

    /// Puts the reply to a write in the cache.
    pub fn remember(&self, resource: Resource, reply: &Value) {
        self.cache(resource).into_iter().for_each(|cache| cache.remember(reply.clone()));
    }

    pub fn host_minor(&self) -> u32 {
        self.host_minor.load(Ordering::Relaxed)
    }

    pub fn names(&self, cluster: &Key) -> Names {
        Names::new(cluster, &self.install.namespace)
    }

    /// Where a tenant's objects are. One that claims to be the tenant's from someone else's namespace is left out.
    pub fn owned_by(&self, names: &Names) -> Vec<Address> {
        let homes = ["", &names.key.namespace, &names.operator_namespace, names.id.as_str()];
        let mut addresses = self.indexes.by_cluster.lock().get(&names.key).cloned().unwrap_or_default();
        // The class that named Argo CD's namespace may have changed, or be gone.
        addresses.retain(|Address { resource, key, .. }| {
            homes.contains(&key.namespace.as_str())
                || *resource == resource::SECRET && key.name == names.argocd_secret()
        });
        addresses
    }

    /// The VirtualCluster whose workload namespace this is. Anyone can put Sublet's labels on objects elsewhere.
    pub fn cluster_for(&self, namespace: &str) -> Option<Key> {
        let cluster = cluster_of(&self.json(&resource::NAMESPACE.at("", namespace))?);
        cluster.filter(|key| TenantId::of(key).as_str() == namespace)
    }

    /// How long a tenant's pod may hold up a drain.
    pub fn drain_limit(&self, cluster: &Key) -> Option<Duration> {
        self.class_of(&self.get(cluster)?).drain.max_hold_seconds.map(|seconds| Duration::from_secs(seconds.into()))
    }

    /// The spec of the class that a tenant runs under, or of an empty one if that is missing. Naming another class
    /// changes nothing here until that class has admitted the tenant.
    pub fn class_of(&self, cluster: &VirtualCluster) -> VirtualClusterClassSpec {
        let namespace = self.get::<Namespace>(&self.names(&cluster.key()).cluster_scoped());
        let name = namespace.as_ref().and_then(|namespace| namespace.annotation(ADMITTED_BY));
        let class = self.get::<VirtualClusterClass>(&Key::new("", name.unwrap_or(cluster.spec.class_name())));
        class.map(|class| class.spec).unwrap_or_default()
    }
}
