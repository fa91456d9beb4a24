//! What a backup of volumes needs of the tenant's API: its PVCs, and the hooks in its pods.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::AttachParams;
use serde::{Deserialize, Serialize};
use sublet_core::json::Json;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::{Key, PVC, escape};
use sublet_core::selector::Selector;
use sublet_runtime::api::{Api, Credentials};

use crate::tenant_client::Connect;

const REQUEST_DEADLINE: Duration = Duration::from_secs(15);
const REPLY_LIMIT: usize = 4 << 20;
/// Of 100 PVCs each.
const PAGES: usize = 200;
/// Their list has to fit in one variable of a Job.
const MOST_VOLUMES: usize = 200;

pub struct VolumeTask {
    /// The URL of the tenant's API.
    pub url: String,
    pub credentials: Credentials,
    pub work: VolumeWork,
}

pub enum VolumeWork {
    /// Finds the PVCs that this selects. The host knows only of those that have a copy.
    List(Selector),
    /// Runs these up to the first that fails.
    Quiesce(Vec<Exec>),
    /// Runs all of these, whichever fail.
    Resume(Vec<Exec>),
}

/// A command in one of the tenant's pods.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Exec {
    pub namespace: String,
    pub pod: String,
    pub container: Option<String>,
    pub command: Vec<String>,
    pub timeout_seconds: u32,
}

impl VolumeTask {
    pub(super) async fn run(self, connect: &Connect, found: &mut Vec<Key>) -> Result<(), Problem> {
        let failed = |why: String| Reason::Failed.because(format!("{why:.500}"));
        let api = connect(&self.url, "kubernetes", &self.credentials).map_err(|error| failed(error.to_string()))?;
        let (hook, commands) = match &self.work {
            VolumeWork::List(selector) => {
                *found = list(&api.with_limits(REQUEST_DEADLINE, REPLY_LIMIT), selector).await.map_err(failed)?;
                return Ok(());
            }
            VolumeWork::Quiesce(commands) => ("pre", commands),
            VolumeWork::Resume(commands) => ("post", commands),
        };
        let mut result = Ok(());
        for exec in commands {
            let limit = Duration::from_secs(exec.timeout_seconds.into());
            let ended = tokio::time::timeout(limit, Box::pin(exec.run(&api))).await;
            let ended = ended.unwrap_or_else(|_| Err(format!("it did not end within {limit:?}")));
            let Exec { namespace, pod, .. } = exec;
            result = result.and(ended.map_err(|why| failed(format!("the {hook} hook in {namespace}/{pod}: {why}"))));
            if result.is_err() && matches!(self.work, VolumeWork::Quiesce(_)) {
                break;
            }
        }
        result
    }
}

async fn list(api: &Api, selector: &Selector) -> Result<Vec<Key>, String> {
    let (mut found, mut token) = (Vec::new(), String::new());
    for _ in 0..PAGES {
        let page = api.get_path(&format!("{}?limit=100&continue={}", PVC.path(""), escape(&token))).await;
        let page = page.map_err(|error| format!("the tenant's PVCs cannot be listed: {error}"))?;
        found.extend(page.items("items").iter().filter(|pvc| selector.matches(pvc.labels())).map(Key::of));
        page.text("metadata.continue").clone_into(&mut token);
        if found.len() > MOST_VOLUMES {
            return Err(format!("spec.backups.volumes.selector picks more than {MOST_VOLUMES} PVCs"));
        } else if token.is_empty() {
            return Ok(found);
        }
    }
    Err("the tenant has too many PVCs to list".into())
}

impl Exec {
    /// Its output is discarded: more people can read a backup's status than a pod's data.
    async fn run(&self, api: &Api) -> Result<(), String> {
        let pods = kube::Api::<Pod>::namespaced(api.client(), &self.namespace);
        let options = AttachParams { container: self.container.clone(), stdout: false, ..AttachParams::default() };
        let mut process = pods.exec(&self.pod, &self.command, &options).await.map_err(|error| error.to_string())?;
        let (mut output, status) = process.stderr().zip(process.take_status()).ok_or("it has no streams")?;
        let _ = tokio::io::copy(&mut output, &mut tokio::io::sink()).await;
        let status = status.await.ok_or("its connection broke")?;
        if status.status.as_deref() == Some("Success") { Ok(()) } else { Err(status.message.unwrap_or_default()) }
    }
}
