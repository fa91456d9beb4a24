//! Holds every background task and listener. They end when it is dropped, which is when the Lease is lost.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use sublet_core::json::Json;
use sublet_core::names::COMPONENT;
use sublet_core::resource::{Address, Key, POD};
use sublet_runtime::api::Credentials;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::Instrument;

use super::bootstrap::Bootstrap;
use super::etcd::Maintenance;
use super::etcd_user::EtcdUser;
use super::rewrite::Rewrite;
use super::status::{ListenerStatus, TaskKind, TaskStatus, Tasks};
use super::volumes::VolumeTask;
use super::wake_listener::{Listen, WakeListener};
use super::waker::{WakerSpec, Wakers};
use crate::apply::Applier;
use crate::etcd_cluster::EtcdCluster;
use crate::kinds::Kind;
use crate::names::SYNCER;
use crate::store::WorkItem;
use crate::tenant_client::Connect;

/// The limit for each kind but etcd's maintenance and hooks. A login costs a shared etcd a bcrypt, and tenants' manifests take
/// memory.
const TASKS_AT_ONCE: usize = 4;

pub struct BackgroundTask {
    /// See [`TaskStatus::input`].
    pub input: String,
    pub work: Work,
}

pub enum Work {
    MaintainEtcd(Box<EtcdCluster>, Credentials),
    CreateEtcdUser(Box<EtcdUser>),
    DeleteEtcdUser(Box<EtcdUser>),
    Bootstrap(Box<Bootstrap>),
    RewriteSecrets(Rewrite),
    Volumes(VolumeTask),
}

#[derive(Default)]
struct Tenant {
    tasks: BTreeMap<TaskKind, (Arc<Mutex<TaskStatus>>, DropGuard)>,
    listener: Option<Result<WakeListener, String>>,
}

pub struct Runner {
    applier: Applier,
    connect: Connect,
    leading_since: Timestamp,
    tenants: Mutex<HashMap<Key, Tenant>>,
    permits: Arc<[Semaphore; 3]>,
    wakers: Wakers,
    own_addresses: OnceCell<Vec<String>>,
    stop: CancellationToken,
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

impl Runner {
    pub fn new(applier: Applier, connect: Connect, now: Timestamp) -> Self {
        let permits = Arc::new([TASKS_AT_ONCE; 3].map(Semaphore::new));
        let (tenants, own_addresses, stop) = Default::default();
        Self {
            wakers: Wakers::new(applier.clone()),
            applier,
            connect,
            leading_since: now,
            tenants,
            permits,
            own_addresses,
            stop,
        }
    }

    /// Runs something whose result nobody needs, until the guard is dropped.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> DropGuard {
        let stop = self.stop.child_token();
        tokio::spawn(stop.clone().run_until_cancelled_owned(task.in_current_span()));
        stop.drop_guard()
    }

    pub fn tasks(&self, key: &Key) -> Tasks {
        let tenants = self.tenants.lock();
        let (tenant, addresses) = (tenants.get(key), || self.own_addresses.get().cloned().unwrap_or_default());
        let statuses =
            tenant.iter().flat_map(|tenant| &tenant.tasks).map(|(kind, (status, _))| (*kind, status.lock().clone()));
        let status = |open: &WakeListener| ListenerStatus {
            addresses: addresses(),
            port: open.port,
            last_request: open.last_request(),
        };
        let listener =
            tenant.and_then(|tenant| Some(tenant.listener.as_ref()?.as_ref().map(status).map_err(Clone::clone)));
        Tasks {
            statuses: statuses.collect(),
            listener,
            waker: self.wakers.status(key),
            leading_since: self.leading_since,
        }
    }

    /// Replaces the tenant's task of the same kind.
    pub fn start(&self, key: &Key, BackgroundTask { input, work }: BackgroundTask, now: Timestamp) {
        let kind = match work {
            Work::MaintainEtcd(..) => TaskKind::Etcd,
            Work::CreateEtcdUser(_) | Work::DeleteEtcdUser(_) => TaskKind::ExternalEtcd,
            Work::Bootstrap(_) => TaskKind::Bootstrap,
            Work::RewriteSecrets(_) => TaskKind::Secrets,
            Work::Volumes(_) => TaskKind::Volumes,
        };
        let mut last = TaskStatus { is_running: true, ..self.tasks(key).last(kind, &input) };
        last.input = input;
        let (status, began) = (Arc::new(Mutex::new(last.clone())), Instant::now());
        let (applier, connect, permits) = (self.applier.clone(), self.connect.clone(), self.permits.clone());
        let (shared, item) = (status.clone(), WorkItem::Cluster(key.clone()));
        let guard = self.spawn(async move {
            let _permit = match kind {
                TaskKind::Etcd | TaskKind::Volumes => None,
                TaskKind::ExternalEtcd => permits[0].acquire().await.ok(),
                TaskKind::Bootstrap => permits[1].acquire().await.ok(),
                TaskKind::Secrets => permits[2].acquire().await.ok(),
            };
            let (mut etcd, mut next_page) = (last.etcd.clone(), last.next_page.clone());
            let (mut found, mut survey) = (Vec::new(), None);
            let result = match work {
                Work::Volumes(task) => Box::pin(task.run(&connect, &mut found)).await,
                Work::MaintainEtcd(cluster, credentials) => {
                    let maintenance = Maintenance { applier: &applier, connect, credentials, cluster: *cluster };
                    Box::pin(maintenance.run(&mut etcd, now)).await
                }
                Work::CreateEtcdUser(user) => user.create(&applier, &connect).await,
                Work::DeleteEtcdUser(user) => user.delete(&applier, &connect).await,
                Work::Bootstrap(bootstrap) => Box::pin(bootstrap.run(&applier, &connect, &mut survey)).await,
                Work::RewriteSecrets(rewrite) => rewrite.run(&connect, &mut next_page).await,
            };
            let problem = result.err();
            if let Some(problem) = problem.as_ref().filter(|_| problem != last.problem) {
                tracing::info!(task = ?kind, error = problem.message, "a background task failed");
            }
            // The operator does not trust etcd's answers, which must not be able to keep it spinning.
            let is_urgent = kind != TaskKind::Etcd || etcd.took_step && !last.etcd.took_step;
            let (ended, failures) =
                (Some(now + began.elapsed()), if problem.is_some() { last.failures + 1 } else { 0 });
            *shared.lock() = TaskStatus {
                input: last.input,
                is_running: false,
                ended,
                problem,
                failures,
                etcd,
                next_page,
                found,
                survey,
            };
            if is_urgent {
                applier.store.enqueue(item, 1);
            }
        });
        self.tenants.lock().entry(key.clone()).or_default().tasks.insert(kind, (status, guard));
    }

    pub fn cancel(&self, key: &Key, kind: TaskKind) {
        self.tenants.lock().get_mut(key).map(|tenant| tenant.tasks.remove(&kind));
    }

    pub fn forget(&self, key: &Key) {
        self.tenants.lock().remove(key);
        self.wakers.forget(key);
    }

    /// Says whether the waker's ports changed, so that the controller has to plan again.
    pub async fn set_waker(&self, key: &Key, spec: WakerSpec) -> bool {
        let addresses = if spec.backends.is_empty() {
            Ok(Vec::new())
        } else {
            self.own_addresses.get_or_try_init(|| self.prepare_to_listen()).await.cloned()
        };
        self.wakers.set(key, spec, addresses).await
    }

    /// Says whether the listener's state changed, so that the controller has to plan again.
    pub async fn listen(&self, key: &Key, listen: Listen) -> bool {
        let before = self.tasks(key).listener.map(|listener| listener.is_ok());
        let needs_one = matches!(listen, Listen::Hold(..)) && before != Some(true);
        let opened = if needs_one { Some(self.open_listener(key).await) } else { None };
        let is_news = opened.as_ref().is_some_and(|opened| before != Some(opened.is_ok()));
        let mut tenants = self.tenants.lock();
        let listener = &mut tenants.entry(key.clone()).or_default().listener;
        *listener = opened.or(listener.take());
        listener.iter().flatten().for_each(|open| open.set(&listen, &self.connect));
        listener.take_if(|_| matches!(listen, Listen::Close(_)));
        is_news
    }

    async fn open_listener(&self, key: &Key) -> Result<WakeListener, String> {
        self.own_addresses.get_or_try_init(|| self.prepare_to_listen()).await?;
        let (store, item) = (self.applier.store.clone(), WorkItem::Cluster(key.clone()));
        let (names, pods) = (store.names(key), store.clone());
        let id = names.id.clone();
        let is_syncer = move |ip: IpAddr| {
            let is_near = |at: &Address| at.resource == POD && at.key.namespace == names.operator_namespace;
            let mut near = pods.owned_by(&names).into_iter().filter(is_near).filter_map(|at| pods.json(&at));
            near.any(|pod| {
                pod.label(COMPONENT) == Some(SYNCER)
                    && pod.items("status.podIPs").iter().any(|own| own.text("ip").parse() == Ok(ip))
            })
        };
        let on_request = move || store.enqueue(item.clone(), 0);
        let opened = WakeListener::open(id.as_str(), on_request, is_syncer, self.stop.child_token()).await;
        opened.map_err(|error| format!("the operator cannot listen: {error}"))
    }

    /// Returns the IPs of this process's pod.
    async fn prepare_to_listen(&self) -> Result<Vec<String>, String> {
        // Each listener is an open file, and some runtimes limit a process to 1,024.
        if let Err(error) = rlimit::increase_nofile_limit(1 << 20) {
            tracing::warn!(%error, "cannot raise the limit on open files");
        }
        let install = &self.applier.store.install;
        let pod =
            self.applier.get(&POD.at(&install.namespace, &install.pod)).await.map_err(|error| error.to_string())?;
        let addresses =
            pod.as_ref().and_then(Pod::parse).and_then(|pod| pod.status?.pod_ips).filter(|all| !all.is_empty());
        Ok(addresses.ok_or("the operator's pod shows no pod IP yet")?.into_iter().map(|address| address.ip).collect())
    }
}
