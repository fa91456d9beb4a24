//! The operator's process.
//!
//! The watches, the webhooks and the Lease have the main thread. Reconciles have another, with connections of their
//! own, so that however many there are, no eviction and no renewal waits behind one. Pools, claims and logins have a
//! third, so that none of those does.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use futures::future::join_all;
use jiff::Timestamp;
use sublet_core::json::Json;
use sublet_core::resource::VIRTUAL_CLUSTER;
use sublet_core::statistics::OPERATOR_PATH;
use sublet_runtime::api::{self, Api, ignore_not_found};
use sublet_runtime::leader::Election;
use sublet_runtime::process::Process;
use sublet_runtime::queue::Next;
use sublet_runtime::server;
use tokio::runtime::{Builder, Handle};
use tokio_util::task::AbortOnDropHandle;

use crate::apply::Applier;
use crate::controller::Controller;
use crate::identity::Identity;
use crate::options::{Install, NAME, WEBHOOK_PORT};
use crate::statistics::Statistics;
use crate::store::{Store, WorkItem};
use crate::versions::minor;
use crate::webhooks::{self, Webhooks};
use crate::{drains, fleet_upgrade, install, login, metrics, node_labels, pools, usage};

const WORKERS: usize = 8;
/// The resync period of host-wide work.
const PERIOD: Duration = Duration::from_secs(15);
const VERSION_PERIOD: Duration = Duration::from_mins(1);

/// Runs until the process is told to stop.
pub async fn run(process: &Process, install: Install) -> anyhow::Result<()> {
    let reconciles = Builder::new_multi_thread().worker_threads(1).thread_name("reconciles").enable_all().build()?;
    let claims = Builder::new_multi_thread().worker_threads(1).thread_name("pools").enable_all().build()?;
    let result = Box::pin(serve(process, Arc::new(Store::new(install)), reconciles.handle(), claims.handle())).await;
    claims.shutdown_background();
    reconciles.shutdown_background();
    result
}

async fn serve(process: &Process, store: Arc<Store>, reconciles: &Handle, claims: &Handle) -> anyhow::Result<()> {
    let (api, leaders_api) = (Api::infer().await?, reconciles.spawn(Api::infer()).await??);
    let served = ignore_not_found(api.get_path(&format!("{}?limit=1", VIRTUAL_CLUSTER.path(""))).await)?;
    served.context("the VirtualCluster CRD is not installed")?;
    let (applier, install) = (Applier::new(api.clone(), store.clone()), &store.install);
    let identity = Arc::new(Identity::load(&applier).await.context("cannot set up the webhook's keys")?);
    let (tls, state) = (identity.tls(install)?, Arc::new(Webhooks::new(api.clone(), applier, identity.token())));
    store.own_ca.get_or_init(|| identity.0.get("ca.crt").to_owned());
    let statistics = Arc::new(Statistics::new(leaders_api.clone(), store.clone(), reconciles.clone()));
    read_host_version(&api, &store).await.context("cannot read the host's version")?;
    let for_claims = Applier::new(claims.spawn(Api::infer()).await??, store.clone());

    let term = || async {
        let binding = AbortOnDropHandle::new(claims.spawn(pools::run(for_claims.clone())));
        let logins = AbortOnDropHandle::new(claims.spawn(login::run(for_claims.clone())));
        let work = AbortOnDropHandle::new(reconciles.spawn(lead(leaders_api.clone(), store.clone(), identity.clone())));
        tokio::select! { _ = work => {}, _ = binding => {}, _ = logins => {}, () = metrics::run(&store) => {} }
    };
    let answer_and_lead = async {
        store.synced().await;
        let listener = server::listen(install.webhook_port.unwrap_or(WEBHOOK_PORT)).await?;
        let handler = move |request: server::Request| {
            if request.uri().path().starts_with(OPERATOR_PATH) {
                statistics.clone().answer(request).left_future()
            } else {
                webhooks::route(state.clone(), request).right_future()
            }
        };
        let answer = server::serve(listener, Some(tls), process.close.clone(), handler);
        let lead = Election::new(api.clone(), &install.namespace, NAME, &install.pod).lead(&process.stop, term);
        process.set_ready();
        process.run(futures::future::join(answer, lead).map(drop)).await;
        Ok(())
    };
    let watch = async { tokio::join!(store.watch(&api), follow_host_version(&api, &store)) };
    tokio::select! { _ = watch => Ok(()), result = answer_and_lead => result }
}

/// Keeps the highest version seen, because the host's API servers differ during an upgrade.
async fn read_host_version(api: &Api, store: &Store) -> api::Result<()> {
    let about = api.get_path("/version").await?;
    store.host_minor.fetch_max(minor(about.text("gitVersion")), Ordering::Relaxed);
    Ok(())
}

async fn follow_host_version(api: &Api, store: &Store) {
    loop {
        tokio::time::sleep(VERSION_PERIOD).await;
        if let Err(error) = read_host_version(api, store).await {
            tracing::warn!(%error, "cannot read the host's version");
        }
    }
}

/// One term as the leader. All that it starts ends with it.
async fn lead(api: Api, store: Arc<Store>, identity: Arc<Identity>) {
    let controller =
        Controller::new(Applier::new(api.clone(), store.clone()), Arc::new(Api::connect), Timestamp::now());
    let _leading = store.lead();
    let signs_of_use = futures::future::join(usage::traffic::run(&controller), usage::gitops::run(&controller, &api));
    tokio::join!(
        join_all((0..WORKERS).map(|_| work(&controller, &identity))),
        drains::run(&controller, &api),
        Box::pin(signs_of_use)
    );
}

async fn work(controller: &Controller, identity: &Identity) {
    let (applier, queue) = (&controller.applier, &controller.store().indexes.queue);
    loop {
        let (item, _) = queue.next().await;
        // If the Lease is lost meanwhile, the item is to be done again when it is regained.
        let mut taken = queue.guard(item.clone());
        let result = match &item {
            WorkItem::Cluster(key) => Ok(controller.reconcile(key, Timestamp::now()).await),
            WorkItem::NodeLabels => {
                applier.write_all(node_labels::plan(&applier.store)).await.map(|()| Next::After(PERIOD))
            }
            WorkItem::FleetUpgrades => {
                let writes = fleet_upgrade::plan(&applier.store, Timestamp::now());
                applier.write_all(writes).await.map(|()| Next::After(PERIOD))
            }
            WorkItem::Install => install::reconcile(applier, identity).await.map(|()| Next::After(PERIOD)),
        };
        taken.next = result.inspect_err(|error| tracing::warn!(?item, %error, "will try again")).unwrap_or(Next::Retry);
        // A quiet reconcile awaits nothing, and must not keep the other workers' replies waiting.
        tokio::task::yield_now().await;
    }
}
