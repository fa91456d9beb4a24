//! The log agent. On its node it keeps, for each tenant with a log shipper there, that tenant's container logs under
//! the names of a plain cluster. Each container's directory is a read-only bind mount, so the kubelet's rotation shows
//! at once, also while the agent is down. It opens no log file, and keeps no state but that directory.
#![cfg(target_os = "linux")]

mod apply;
mod directory;
mod plan;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sublet_core::logs::NODE_DIRECTORY;
use sublet_core::names;
use sublet_core::resource::{Keep, POD};
use sublet_runtime::api::Api;
use sublet_runtime::cache::{Cache, Notice};
use sublet_runtime::process::Process;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::directory::Directory;

/// Where the agent's pod mounts the kubelet's `podLogsDir`.
const KUBELET_LOGS: &str = "/var/log/pods";
/// No event says that the kubelet has deleted a log.
const RESYNC: Duration = Duration::from_secs(10);
const DEBOUNCE: Duration = Duration::from_millis(100);

pub async fn run(process: &Process, node: &str) -> Result<()> {
    let open = |path: &str| Directory::open(Path::new(path)).with_context(|| format!("cannot open {path}"));
    let (logs, views) = (open(KUBELET_LOGS)?, open(NODE_DIRECTORY)?);
    // A bind mount inherits this, and keeps it wherever it propagates.
    ensure!(logs.is_read_only()?, "{KUBELET_LOGS} must be mounted read-only, or tenants could write to it");

    let (api, changed) = (Api::infer().await?, Arc::new(Notify::new()));
    let notify = changed.clone();
    let listener = Box::new(move |_: Notice<'_>| notify.notify_one());
    let pods = Cache::new(POD, "", names::NAMESPACE, Keep::Trimmed(plan::trim), listener)
        .with_fields(&format!("spec.nodeName={node}"));
    let work = async {
        pods.synced().await;
        process.set_ready();
        let mut reported = BTreeSet::new();
        loop {
            let failures = apply::apply(&logs, &views, &plan::plan(&pods.list("")));
            for failure in failures.difference(&reported) {
                tracing::warn!("{failure}");
            }
            reported = failures;
            let _ = timeout(RESYNC, changed.notified()).await;
            sleep(DEBOUNCE).await;
        }
    };
    tokio::select! { () = pods.run(&api) => {}, () = work => {}, () = process.stop.cancelled() => {} }
    Ok(())
}
