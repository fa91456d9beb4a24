//! All that a plan may know: a snapshot of one tenant and its surroundings, and the time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, PersistentVolumeClaim, Pod, Secret, Service};
use serde_json::Value;
use sublet_core::host_names::Holder;
use sublet_core::json::Json;
use sublet_core::names::COMPONENT;
use sublet_core::reason::Reason;
use sublet_core::report::Report;
use sublet_core::resource::{self, Address, Key};
use sublet_core::risk::HIGHLY_AVAILABLE;
use sublet_core::sleep::State;
use sublet_crds::{DrainHold, VirtualCluster, VirtualClusterClass, VirtualClusterClassSpec};

use crate::backends::{self, Reference};
use crate::condition::has_reason;
use crate::control_plane::{ControlPlane, etcd_size};
use crate::history::{History, ReadError};
use crate::imposed;
use crate::kinds::{Kind, Watched, parse_leniently};
use crate::names::{BACKUP, COUNTED_BY, Names, PLUGIN, SYNCER};
use crate::options::Install;
use crate::pki::Keys;
use crate::records::{EtcdAccount, RestoreRecord};
use crate::store::{ROUTED, Store};
use crate::tasks::Tasks;
use crate::usage::signals::{Signals, TenantSignals};
use crate::versions::Running;
use crate::write::Query;

/// What the leader knows of its tenants that is not on the host.
#[derive(Default)]
pub struct Shared {
    pub drain_holds: HashMap<Key, Vec<DrainHold>>,
    pub signals: Signals,
    /// The class that each tenant counts towards, even before the annotation that records it is written.
    pub counted_by: HashMap<Key, String>,
}

/// A VirtualCluster in the same namespace, the tenant's own included.
pub struct Sibling {
    pub cluster: VirtualCluster,
    pub has_started: bool,
    /// The classes whose `maxTenantsPerNamespace` it counts towards.
    pub counted_by: Vec<String>,
}

pub struct Observed<'a> {
    pub install: &'a Install,
    pub names: Names,
    pub now: Timestamp,
    /// The host's Kubernetes is 1.`host_minor`.
    pub host_minor: u32,
    /// See [`Store::own_ca`].
    pub operator_ca: Option<&'a String>,
    /// Whether the VirtualCluster exists. If not, `cluster` is empty.
    pub exists: bool,
    /// With what its class imposes.
    pub cluster: VirtualCluster,
    /// See [`imposed::overridden`].
    pub overridden: Vec<String>,
    /// Why a field of the spec could not be read, and is left out.
    pub invalid_spec: Option<String>,
    /// The class that the spec names.
    pub class: Option<VirtualClusterClass>,
    pub invalid_class: Option<String>,
    /// See [`Store::class_of`].
    pub admitting_class: VirtualClusterClassSpec,
    pub workloads: Option<Namespace>,
    /// The Service of the tenant's API.
    pub service: Option<Service>,
    pub control_plane: ControlPlane,
    pub syncer: Option<Deployment>,
    pub report: Report,
    /// Empty unless the class has `maxTenantsPerNamespace`.
    pub siblings: Vec<Sibling>,
    /// The tenant's copies with a hostname that another tenant's older copy already has.
    pub late_hostnames: BTreeSet<Holder>,
    /// The backends of its Ingresses and routes. Empty unless the tenant is asleep or falling asleep.
    pub routed: BTreeSet<Reference>,
    /// The host's PVs that have no claim. `None` unless the class offers some, and they are being watched.
    pub unclaimed_pvs: Option<Arc<[Value]>>,
    pub drain_holds: Vec<DrainHold>,
    pub signals: TenantSignals,
    pub tasks: Tasks,
    pub history: &'a History,
    /// What the operator has made for the tenant.
    pub owned: BTreeSet<Address>,
    /// Those, and the host's objects that the tenant's spec and class refer to.
    objects: BTreeMap<Address, Value>,
}

/// Reads the caches, unless the API server has since given something newer.
struct Source<'a>(&'a Store, &'a History);

impl Source<'_> {
    fn get(&self, address: &Address) -> Option<Value> {
        let cached = self.0.json(address);
        let Some(fresh) = self.1.current.fresh.get(address) else { return cached };
        let version = |object: &Value| object.text("metadata.resourceVersion").parse::<u64>().ok();
        fresh.as_ref().map(|fresh| cached.filter(|cached| version(cached) > version(fresh)).unwrap_or(fresh.clone()))
    }
}

impl<'a> Observed<'a> {
    pub fn new(
        store: &'a Store,
        key: &Key,
        history: &'a History,
        shared: &Shared,
        tasks: Tasks,
        now: Timestamp,
    ) -> Self {
        let (source, names) = (Source(store, history), store.names(key));
        let stored = source.get(&resource::VIRTUAL_CLUSTER.keyed(key));
        let (cluster, invalid_spec) = stored.as_ref().map(parse_leniently::<VirtualCluster>).unwrap_or_default();
        let cluster = cluster.unwrap_or_default();
        let admitting_class = store.class_of(&cluster);
        let class = source.get(&resource::CLASS.at("", cluster.spec.class_name()));
        let (class, invalid_class) = class.as_ref().map(parse_leniently::<VirtualClusterClass>).unwrap_or_default();
        let defaults = class.as_ref().map_or(&admitting_class.defaults, |class| &class.spec.defaults);
        let overridden = imposed::overridden(&cluster.spec, defaults);
        let cluster = imposed::in_force(cluster, defaults);

        let mut owned: BTreeSet<_> = store.owned_by(&names).into_iter().collect();
        let is_ours = |object: &Value| crate::names::cluster_of(object).as_ref() == Some(key);
        let written = history.current.fresh.iter().filter(|(_, object)| object.as_ref().is_some_and(is_ours));
        owned.extend(
            written.map(|(address, _)| address.clone()).filter(|at| crate::kinds::WATCHED.contains(&at.resource)),
        );
        let related = related(store, &names, &cluster, class.as_ref().map(|class| &class.spec));
        let objects = owned.iter().cloned().chain(related).filter_map(|at| source.get(&at).map(|object| (at, object)));
        let mut objects: BTreeMap<_, _> = objects.collect();
        objects.extend(stored.map(|stored| (resource::VIRTUAL_CLUSTER.keyed(key), stored)));
        owned.retain(|address| objects.contains_key(address));

        let is_limited = class.as_ref().is_some_and(|class| class.spec.max_tenants_per_namespace.is_some());
        let offers_pvs = class.as_ref().is_some_and(|class| class.spec.workloads.host_volumes.selector.is_some());
        let is_tenant = |namespace: &str| store.cluster_for(namespace).is_some();
        let report = objects.get(&resource::CONFIG_MAP.keyed(&names.report())).and_then(Report::read);
        Self {
            install: &store.install,
            now,
            host_minor: store.host_minor(),
            operator_ca: store.own_ca.get(),
            exists: objects.contains_key(&resource::VIRTUAL_CLUSTER.keyed(key)),
            admitting_class,
            workloads: get(&objects, &names.cluster_scoped()),
            service: get(&objects, key),
            control_plane: ControlPlane::new(get(&objects, key), |ordinal| get(&objects, &names.pod(ordinal))),
            syncer: get(&objects, &names.syncer()),
            report: report.unwrap_or_default(),
            siblings: if is_limited { siblings(store, &key.namespace, shared) } else { Vec::new() },
            late_hostnames: store.indexes.hostnames.lock().latecomers(names.id.as_str(), &is_tenant),
            routed: if State::current(&cluster).is_resting() { routed(store, &names) } else { BTreeSet::new() },
            unclaimed_pvs: if offers_pvs { store.unclaimed_pvs.get() } else { None },
            drain_holds: shared.drain_holds.get(key).cloned().unwrap_or_default(),
            signals: shared.signals.of(key, cluster.spec.class_name(), now),
            names,
            cluster,
            overridden,
            invalid_spec,
            class,
            invalid_class,
            tasks,
            history,
            owned,
            objects,
        }
    }

    pub fn get<K: Watched>(&self, key: &Key) -> Option<K> {
        get(&self.objects, key)
    }

    pub fn has<K: Watched>(&self, key: &Key) -> bool {
        self.objects.contains_key(&K::RESOURCE.keyed(key))
    }

    pub fn list<K: Watched>(&self) -> impl Iterator<Item = K> {
        self.list_json::<K>().filter_map(K::parse)
    }

    /// For a three-way patch, which has to see every field.
    pub fn json(&self, address: &Address) -> Option<&Value> {
        self.objects.get(address)
    }

    pub fn list_json<K: Watched>(&self) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(|(address, _)| address.resource == K::RESOURCE).map(|(_, object)| object)
    }

    /// From the API server, since no cache has it or none is recent enough.
    pub fn read<K: Kind>(&self, key: &Key) -> Result<Option<K>, ReadError> {
        Ok(self.read_json(K::RESOURCE.keyed(key))?.and_then(K::parse))
    }

    pub fn read_json(&self, address: Address) -> Result<Option<&Value>, ReadError> {
        Ok(self.history.answer(Query::Get(address))?.first())
    }

    pub fn read_list<K: Kind>(&self, namespace: &str, labels: &str) -> Result<Vec<K>, ReadError> {
        Ok(self.history.answer(Query::list(K::RESOURCE, namespace, labels))?.iter().filter_map(K::parse).collect())
    }

    pub fn keys(&self, secret: &Key) -> Keys {
        Keys::of(self.get(secret))
    }

    /// A component's pods, sorted by name.
    pub fn pods(&self, component: &str) -> Vec<Pod> {
        let names = &self.names;
        let home = if [SYNCER, PLUGIN].contains(&component) { &names.operator_namespace } else { &names.key.namespace };
        // A Job that opens a class's destination runs in the operator's namespace.
        let is_home =
            |namespace: &str| namespace == home || component == BACKUP && namespace == names.operator_namespace;
        let is_its = |pod: &&Value| is_home(pod.namespace()) && pod.label(COMPONENT) == Some(component);
        self.list_json::<Pod>().filter(is_its).filter_map(Pod::parse).collect()
    }

    /// etcd's PVCs.
    pub fn pvcs(&self) -> Vec<PersistentVolumeClaim> {
        self.list::<PersistentVolumeClaim>().filter(|pvc| pvc.key().namespace == self.names.key.namespace).collect()
    }

    pub fn etcd_size(&self) -> usize {
        let has_pvc = |ordinal| self.has::<PersistentVolumeClaim>(&self.names.pvc(ordinal));
        etcd_size(self.get::<ConfigMap>(&self.names.members()).as_ref(), self.control_plane.set.as_ref(), has_pvc)
    }

    pub fn restore(&self) -> RestoreRecord {
        RestoreRecord::on(self.workloads.as_ref(), &self.pvcs())
    }

    pub fn running(&self) -> Option<Running> {
        Running::or_retained(self.control_plane.set.as_ref(), &self.cluster, self.workloads.as_ref())
    }

    pub fn cluster_ip(&self) -> Option<&str> {
        self.service.as_ref()?.spec.as_ref()?.cluster_ip.as_deref()
    }

    /// Whether the `observedGeneration` of the syncer's Deployment is current.
    pub fn is_syncer_observed(&self) -> bool {
        let observed = |syncer: &Deployment| syncer.status.as_ref().and_then(|status| status.observed_generation);
        self.syncer.as_ref().is_none_or(|syncer| observed(syncer) >= syncer.metadata.generation)
    }

    pub fn is_syncer_scaled_down(&self) -> bool {
        let replicas = self.syncer.as_ref().and_then(|syncer| syncer.spec.replicas);
        replicas == Some(0) && self.is_syncer_observed()
    }
}

fn get<K: Watched>(objects: &BTreeMap<Address, Value>, key: &Key) -> Option<K> {
    K::parse(objects.get(&K::RESOURCE.keyed(key))?)
}

/// The host's objects that a plan reads besides the tenant's own.
fn related(
    store: &Store,
    names: &Names,
    cluster: &VirtualCluster,
    class: Option<&VirtualClusterClassSpec>,
) -> Vec<Address> {
    let (spec, namespace) = (&cluster.spec, &names.key.namespace);
    let mut addresses = vec![resource::NAMESPACE.at("", namespace), resource::SERVICE_CIDR.at("", "kubernetes")];
    let all = |resource: resource::Resource| store.keys(resource).into_iter().map(move |key| resource.keyed(&key));
    addresses.extend(all(resource::PRIORITY_CLASS));
    // The status then names those that the tenant could use.
    if class.is_none() {
        addresses.extend(all(resource::CLASS));
    }
    let backups = store.list_json(resource::BACKUP, namespace);
    let backups = backups.iter().filter(|backup| backup.text("spec.clusterName") == names.key.name);
    addresses.extend(backups.map(|backup| resource::BACKUP.of(backup)));
    addresses.extend(spec.sync.custom_resources.iter().map(|shared| resource::DEFINITION.at("", &shared.name)));

    let recorded = match store.get::<Namespace>(&names.cluster_scoped()) {
        Some(workloads) => EtcdAccount::on(&workloads),
        None => store.get::<Secret>(&names.cas()).as_ref().and_then(EtcdAccount::on),
    };
    let etcds =
        class.and_then(|class| class.external_etcd.clone()).into_iter().chain(recorded.map(|account| account.etcd));
    addresses.extend(etcds.map(|etcd| resource::SECRET.at(&names.operator_namespace, &etcd.secret_name)));

    // A large host has thousands of nodes, and few features read them.
    let is_gke = class.and_then(|class| class.cloud_identity.as_ref()).is_some_and(|cloud| cloud.gke_metadata_server);
    let is_colocated = has_reason(cluster, HIGHLY_AVAILABLE, &[Reason::Colocated]);
    if is_gke || is_colocated || spec.nodes.write_back || spec.backups.restore.is_some() {
        addresses.extend(all(resource::NODE));
    }
    let written_back = store.indexes.written_back.lock();
    addresses
        .extend(written_back.iter().filter(|(_, id)| **id == names.id).map(|(node, _)| resource::NODE.at("", node)));
    addresses
}

fn routed(store: &Store, names: &Names) -> BTreeSet<Reference> {
    let objects = ROUTED.into_iter().flat_map(|resource| store.list_json(resource, names.id.as_str()));
    objects.flat_map(|object| backends::references(&object)).collect()
}

fn siblings(store: &Store, namespace: &str, shared: &Shared) -> Vec<Sibling> {
    let sibling = |cluster: VirtualCluster| {
        let workloads = store.get::<Namespace>(&store.names(&cluster.key()).cluster_scoped());
        let annotated = workloads.as_ref().and_then(|workloads| workloads.annotation(COUNTED_BY)).map(str::to_owned);
        let counted_by = annotated.into_iter().chain(shared.counted_by.get(&cluster.key()).cloned()).collect();
        Sibling { cluster, has_started: workloads.is_some(), counted_by }
    };
    store.list(namespace).into_iter().map(sibling).collect()
}
