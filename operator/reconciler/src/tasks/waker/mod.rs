//! The ports that stand in for the backends of sleeping tenants' Ingresses and routes.
//!
//! Each backend has a port of its own, so nothing in a request chooses where it goes.

mod access;
mod connection;
mod request;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use parking_lot::Mutex;
use sublet_core::json::Json;
use sublet_core::names::SERVICE_NAME;
use sublet_core::resource::{ENDPOINT_SLICE, Key};
use sublet_core::sleep::Phase;
use sublet_runtime::cache::{Cache, Keep, Notice};
use sublet_runtime::server;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

use self::access::Access;
use self::connection::{Targets, Tenant};
use crate::apply::Applier;
use crate::backends::{Backend, Reference};
use crate::store::WorkItem;

/// Apart from those of tenants' APIs, so that a policy can open these to ingress controllers alone.
const PORTS: Range<u16> = 11_000..20_000;
/// For all tenants, held or spliced.
const CONNECTIONS: usize = 2048;
/// No tenant can write such a slice, and so choose an address that the operator connects to.
const COMPUTED_BY_HOST: &str = "endpointslice.kubernetes.io/managed-by=endpointslice-controller.k8s.io";

/// What a plan wants of a tenant's waker.
#[derive(Clone, Default)]
pub struct WakerSpec {
    pub phase: Phase,
    pub backends: BTreeSet<Backend>,
    /// While the tenant rests: what `backends` were found from.
    pub references: BTreeSet<Reference>,
    pub awake_since: Option<Timestamp>,
}

pub struct WakerStatus {
    pub spec: WakerSpec,
    /// The IPs of the operator's pod.
    pub addresses: Vec<String>,
    pub ports: BTreeMap<Backend, u16>,
    /// Why a backend has no port.
    pub failure: Option<String>,
    /// One Ready pod of each Service that has any.
    pub ready_pods: BTreeMap<String, String>,
    /// The last request that should wake the tenant.
    pub last_request: Option<Timestamp>,
    /// Whether a port or a connection is still open.
    pub is_in_use: bool,
}

struct Waker {
    spec: WakerSpec,
    tenant: Arc<Tenant>,
    addresses: Vec<String>,
    ports: BTreeMap<Backend, (u16, DropGuard)>,
    failure: Option<String>,
    /// Of the workload namespace's EndpointSlices. A tenant that is asleep has none.
    watch: Option<AbortOnDropHandle<()>>,
}

pub struct Wakers {
    applier: Applier,
    access: Arc<Access>,
    limit: Arc<Semaphore>,
    /// The ports in the last leader's slices, each with its [`label`]. This pod may have been that leader, and one
    /// tenant's requests must not arrive at a port that is now another's.
    inherited: OnceLock<HashMap<u16, String>>,
    by_tenant: Mutex<HashMap<Key, Waker>>,
}

fn label(namespace: &str, service: &str, port: &str) -> String {
    format!("{namespace}/{service}/{port}")
}

impl Waker {
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.tenant) > 1
    }
}

impl Wakers {
    pub fn new(applier: Applier) -> Self {
        let (access, limit) = (Arc::new(Access::new(applier.clone())), Arc::new(Semaphore::new(CONNECTIONS)));
        Self { applier, access, limit, inherited: OnceLock::new(), by_tenant: Mutex::default() }
    }

    pub fn status(&self, key: &Key) -> Option<WakerStatus> {
        let all = self.by_tenant.lock();
        let waker = all.get(key)?;
        let targets = waker.tenant.targets.borrow();
        let last_request = *waker.tenant.last_request.lock();
        Some(WakerStatus {
            spec: waker.spec.clone(),
            addresses: waker.addresses.clone(),
            ports: waker.ports.iter().map(|(backend, (port, _))| (backend.clone(), *port)).collect(),
            failure: waker.failure.clone(),
            ready_pods: targets.values().flatten().map(|target| (target.service.clone(), target.pod.clone())).collect(),
            last_request,
            is_in_use: waker.is_in_use(),
        })
    }

    pub fn forget(&self, key: &Key) {
        self.by_tenant.lock().remove(key);
    }

    /// Says whether the ports have changed. `addresses` are the operator's, or why it has none.
    pub async fn set(&self, key: &Key, spec: WakerSpec, addresses: Result<Vec<String>, String>) -> bool {
        let before = self.by_tenant.lock().remove(key);
        if spec.backends.is_empty() && spec.references.is_empty() && !before.as_ref().is_some_and(Waker::is_in_use) {
            return false;
        }
        let mut waker = before.unwrap_or_else(|| self.waker(key));
        let (had_ports, had_failed) = (waker.ports.len(), waker.failure.is_some());
        waker.ports.retain(|backend, _| spec.backends.contains(backend));
        waker.failure = addresses.as_ref().err().cloned();
        waker.addresses = addresses.unwrap_or_default();
        for backend in &spec.backends {
            if waker.ports.contains_key(backend) || waker.failure.is_some() {
                continue;
            }
            match self.listen(&label(&waker.tenant.namespace, &backend.service, &backend.port)).await {
                Ok((port, listener)) => {
                    let closed = CancellationToken::new();
                    tokio::spawn(connection::accept(listener, waker.tenant.clone(), backend.clone(), closed.clone()));
                    waker.ports.insert(backend.clone(), (port, closed.drop_guard()));
                }
                Err(error) => waker.failure = Some(format!("the operator cannot listen: {error}")),
            }
        }
        if spec.phase == Phase::Asleep {
            waker.watch = None;
            waker.tenant.targets.send_replace(Targets::new());
        } else if waker.watch.is_none() {
            waker.watch = Some(self.watch(key, &waker.tenant));
        }
        let has_changed = waker.spec.backends != spec.backends
            || (had_ports, had_failed) != (waker.ports.len(), waker.failure.is_some());
        self.by_tenant.lock().insert(key.clone(), Waker { spec, ..waker });
        has_changed
    }

    fn waker(&self, key: &Key) -> Waker {
        let (store, item) = (self.applier.store.clone(), WorkItem::Cluster(key.clone()));
        let tenant = Arc::new(Tenant {
            namespace: store.names(key).id.to_string(),
            access: self.access.clone(),
            on_request: Box::new(move || store.enqueue(item.clone(), 0)),
            last_request: Mutex::default(),
            targets: watch::Sender::new(Targets::new()),
            limits: [Arc::new(Semaphore::new(connection::CONNECTIONS)), self.limit.clone()],
        });
        let (spec, addresses, ports) = Default::default();
        Waker { spec, tenant, addresses, ports, failure: None, watch: None }
    }

    fn read_inherited(&self) -> HashMap<u16, String> {
        let mut inherited = HashMap::new();
        for key in self.applier.store.keys(ENDPOINT_SLICE) {
            let slice = self.applier.store.json(&ENDPOINT_SLICE.keyed(&key)).unwrap_or_default();
            // Anyone can put Sublet's labels on a slice elsewhere.
            let is_ours = self.applier.store.cluster_for(&key.namespace).is_some();
            for port in slice.items("ports").iter().filter(|_| is_ours) {
                let owner = label(&key.namespace, slice.label(SERVICE_NAME).unwrap_or_default(), port.text("name"));
                inherited.extend(port.int("port").and_then(|port| u16::try_from(port).ok()).map(|port| (port, owner)));
            }
        }
        inherited
    }

    async fn listen(&self, label: &str) -> io::Result<(u16, TcpListener)> {
        let inherited = self.inherited.get_or_init(|| self.read_inherited());
        for port in candidates(label, inherited) {
            match server::listen(port).await {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                listener => return Ok((port, listener?)),
            }
        }
        Err(io::ErrorKind::AddrInUse.into())
    }

    fn watch(&self, key: &Key, tenant: &Tenant) -> AbortOnDropHandle<()> {
        let (store, item, targets) =
            (self.applier.store.clone(), WorkItem::Cluster(key.clone()), tenant.targets.clone());
        let listener = Box::new(move |notice: Notice<'_>| {
            let (name, ready) = match notice {
                Notice::Changed(slice) => (slice.name(), connection::targets(slice)),
                Notice::Removed(slice) => (slice.name(), Vec::new()),
                Notice::Listed => return,
            };
            let update = |all: &mut Targets| {
                let before = all.remove(name).unwrap_or_default();
                all.extend((!ready.is_empty()).then(|| (name.to_owned(), ready.clone())));
                before != ready
            };
            if targets.send_if_modified(update) {
                store.enqueue(item.clone(), 1);
            }
        });
        let cache = Cache::new(ENDPOINT_SLICE, &tenant.namespace, COMPUTED_BY_HOST, Keep::Whole, listener);
        let api = self.applier.api().clone();
        AbortOnDropHandle::new(tokio::spawn(async move { cache.run(&api).await }))
    }
}

/// The port that a backend had under the last leader, and then those that no backend had.
fn candidates(label: &str, inherited: &HashMap<u16, String>) -> Vec<u16> {
    let mut hasher = DefaultHasher::new();
    label.hash(&mut hasher);
    let first = usize::try_from(hasher.finish() >> 32).unwrap_or_default() % PORTS.len();
    let own = inherited.iter().filter(|(port, owner)| *owner == label && PORTS.contains(*port)).map(|(port, _)| *port);
    own.chain(PORTS.cycle().skip(first).take(PORTS.len()).filter(|port| !inherited.contains_key(port))).collect()
}
