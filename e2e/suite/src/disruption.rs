//! Pods, budgets and checks that the tests of evictions and drains share.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sublet_core::json::{Json, merge};
use sublet_core::names;
use sublet_core::resource::{PDB, POD};
use sublet_runtime::api::{self, Api};
use sublet_runtime::cache::{Cache, Keep, Notice};

use crate::{Cluster, Space, Tenant, eventually, throughout};

/// The name of a test's workload.
pub const APP: &str = "app";
/// Selects the pods of that workload.
pub const APP_LABEL: &str = "app=app";
/// The name of its budget.
pub const GUARD: &str = "guard";
/// A script that does nothing, and ends on SIGTERM.
pub const IDLE: &str = "trap 'exit 0' TERM; sleep 86400 & wait";
const LINGERING_GRACE: i64 = 90;

/// A pod of the workload that does nothing. `changes` is as for [`crate::pod`].
pub fn idle(changes: &Value) -> Value {
    let mut fields = json!({"metadata": {"labels": {"app": APP}}});
    merge(&mut fields, changes);
    crate::pod(IDLE, fields)
}

/// An [`idle`] pod with this `app` label that only this node can run.
pub fn pinned(app: &str, node: &str) -> Value {
    idle(&json!({"metadata": {"labels": {"app": app}}, "spec": {"nodeSelector": {"kubernetes.io/hostname": node}}}))
}

/// A pod of the workload that is not Ready until [`make_ready`], so that a test decides when a budget reopens.
pub fn gated() -> Value {
    let probe = json!({"httpGet": {"path": "/ready", "port": 8080}, "periodSeconds": 1, "timeoutSeconds": 10});
    let changes = json!({"metadata": {"labels": {"app": APP}}, "container": {"readinessProbe": probe}});
    crate::pod(&format!("httpd -p 8080 -h /tmp; {IDLE}"), changes)
}

/// A pod whose preStop hook lasts until [`until_disrupted`] has looked at it.
pub fn lingering() -> Value {
    let hook =
        json!({"exec": {"command": ["sh", "-c", "touch /tmp/stopping; until [ -f /tmp/go ]; do sleep 1; done"]}});
    let container = json!({"lifecycle": {"preStop": hook}});
    idle(&json!({"spec": {"terminationGracePeriodSeconds": LINGERING_GRACE}, "container": container}))
}

/// Waits until the workload has `count` running pods, Ready or not.
pub async fn until_running(space: &Space, count: usize) -> Result<Vec<Value>> {
    eventually(&format!("{count} pods run in {}", space.name), async || {
        let mut pods = space.list(POD, APP_LABEL).await?;
        pods.retain(|pod| pod.text("status.phase") == "Running" && !pod.is_terminating());
        ensure!(pods.len() == count, "{} do", pods.len());
        Ok(pods)
    })
    .await
}

/// Lets the workload's `count` [`gated`] pods become Ready.
pub async fn make_ready(space: &Space, count: usize) -> Result<Vec<Value>> {
    for pod in until_running(space, count).await?.iter().filter(|pod| !pod.is_condition_true("Ready")) {
        space.exec(pod.name(), "touch /tmp/ready").await?;
    }
    space.ready_pods(APP_LABEL, count).await
}

/// A Deployment of [`gated`] pods, of which the first are Ready and their replacements will not be.
pub async fn deploy_gated(space: &Space, replicas: usize) -> Result<Vec<Value>> {
    let (pods, _) = tokio::try_join!(space.deploy(APP, replicas, gated()), make_ready(space, replicas))?;
    Ok(pods)
}

/// Creates the budget [`GUARD`]. Unless `spec` has a selector, it covers the workload.
pub async fn protect(space: &Space, mut spec: Value) -> Result<Value> {
    if !spec.has("selector") {
        spec.set("selector.matchLabels.app", APP);
    }
    space.create(PDB, GUARD, json!({"spec": spec})).await
}

/// Whether a budget's status is up to date and allows this many disruptions.
pub fn allows(budget: &Value, disruptions: i64) -> bool {
    budget.at("status.observedGeneration") == budget.at("metadata.generation")
        && budget.int("status.disruptionsAllowed") == Some(disruptions)
}

/// Waits until [`GUARD`] and its mirror count the same healthy pods and allow this many disruptions.
/// Returns the mirror.
pub async fn until_allows(tenant: &Tenant, space: &Space, disruptions: i64) -> Result<Value> {
    eventually(&format!("the budget in {} and its mirror allow {disruptions}", space.name), async || {
        let budget = space.get(PDB, GUARD).await?;
        let mirror = tenant.host.get(&tenant.copy_address(PDB, &budget)).await?;
        let agree = budget.at("status.currentHealthy") == mirror.at("status.currentHealthy");
        let settled = agree && allows(&budget, disruptions) && allows(&mirror, disruptions);
        ensure!(settled, "the budget has {}, and the mirror {}", budget["status"], mirror.pick(&["spec", "status"]));
        Ok(mirror)
    })
    .await
}

/// Asks the host once to evict the copy of a tenant's pod, with these `deleteOptions`.
pub async fn evict_copy(tenant: &Tenant, pod: &Value, options: Value) -> api::Result<Value> {
    tenant.host.evict(&tenant.copy_address(POD, pod).object(json!({})), options).await
}

/// The message of an answer that must be a refusal with this code.
pub fn refusal(answer: api::Result<Value>, code: u16) -> Result<String> {
    let error = answer.err().with_context(|| format!("the eviction was granted, not refused with {code}"))?;
    ensure!(error.code() == Some(code), "the eviction ended with {:?}, not {code}: {error}", error.code());
    Ok(error.to_string())
}

/// Whether this very pod still exists and is not terminating.
pub async fn stays(cluster: &Cluster, pod: &Value) -> Result<bool> {
    Ok(cluster.api.get(&POD.of(pod)).await?.is_some_and(|now| now.uid() == pod.uid() && !now.is_terminating()))
}

/// [`stays`], for the pod's copy.
pub async fn copy_stays(tenant: &Tenant, pod: &Value) -> Result<bool> {
    let copy = tenant.host.api.get(&tenant.copy_address(POD, pod)).await?;
    Ok(copy.is_some_and(|copy| copy.annotation(names::UID) == Some(pod.uid()) && !copy.is_terminating()))
}

pub async fn ensure_untouched(tenant: &Tenant, pod: &Value) -> Result<()> {
    ensure!(stays(tenant, pod).await?, "{} is leaving the tenant", pod.name());
    ensure!(copy_stays(tenant, pod).await?, "the copy of {} is leaving the host", pod.name());
    Ok(())
}

/// Evicts the copy, which must get 429 and change nothing. Returns the message.
pub async fn ensure_refused(tenant: &Tenant, pod: &Value) -> Result<String> {
    let message = refusal(evict_copy(tenant, pod, json!({})).await, 429).with_context(|| POD.of(pod))?;
    ensure_untouched(tenant, pod).await?;
    Ok(message)
}

/// Evicts the copy, which must succeed at the first try and on both sides.
pub async fn ensure_evicted(tenant: &Tenant, pod: &Value) -> Result<()> {
    evict_copy(tenant, pod, json!({})).await.with_context(|| format!("cannot evict the copy of {}", pod.name()))?;
    ensure!(!stays(tenant, pod).await?, "the host evicted {}, and the tenant did not", pod.name());
    ensure!(!copy_stays(tenant, pod).await?, "the copy of {} is not terminating", pod.name());
    Ok(())
}

/// Sees a [`lingering`] pod out: the tenant must learn why it goes, and its hook and grace period must not be cut.
pub async fn until_disrupted(tenant: &Tenant, space: &Space, pod: &Value, reason: &str) -> Result<()> {
    let told = |now: &Value| {
        now.is_condition_true("DisruptionTarget")
            && now.condition("DisruptionTarget").is_some_and(|why| why["reason"] == reason)
    };
    let graceful = |now: &Value| now.int("metadata.deletionGracePeriodSeconds") == Some(LINGERING_GRACE);
    let (original, copy) = (POD.of(pod), tenant.copy_address(POD, pod));
    tenant.until(&original, &format!("is terminating for {reason}"), |now| told(now) && graceful(now)).await?;
    tenant.host.until(&copy, "is terminating with its whole grace period", graceful).await?;
    // Longer than the two seconds that a kubelet grants even to a pod that is deleted by force.
    throughout(Duration::from_secs(3), "the pod waits for its hook", async || {
        let (original, copy) = (tenant.get(&original).await?, tenant.host.get(&copy).await?);
        ensure!(told(&original) && graceful(&original), "the pod is {original}");
        ensure!(graceful(&copy), "the copy is {copy}");
        Ok(())
    })
    .await?;
    eventually("the hook is running", async || space.exec(pod.name(), "test -f /tmp/stopping").await).await?;
    eventually("the pod goes once its hook has ended", async || {
        // This ends the container that it runs in, so its own result says nothing.
        let released = space.exec(pod.name(), "touch /tmp/go").await;
        ensure!(tenant.api.get(&original).await?.is_none(), "it is still there after {released:?}");
        Ok(())
    })
    .await?;
    tenant.host.until_gone(&copy).await
}

/// Follows every change to the copies of a workload's pods. It watches the host, which outlasts the tenant's API.
pub struct Watcher {
    api: Api,
    cache: Cache,
    tally: Arc<Mutex<Tally>>,
}

#[derive(Default)]
struct Tally {
    healthy: HashSet<String>,
    left: HashSet<String>,
    /// Absent until the first list is complete.
    fewest: Option<usize>,
}

impl Tally {
    fn note(&mut self, notice: Notice<'_>) {
        match notice {
            Notice::Changed(pod) if pod.is_condition_true("Ready") && !pod.is_terminating() => {
                self.healthy.insert(pod.uid().to_owned());
            }
            Notice::Changed(pod) | Notice::Removed(pod) => self.left.extend(self.healthy.take(pod.uid())),
            Notice::Listed => self.fewest = self.fewest.or(Some(usize::MAX)),
        }
        self.fewest = self.fewest.map(|fewest| fewest.min(self.healthy.len()));
    }
}

impl Watcher {
    pub fn new(tenant: &Tenant, space: &Space) -> Self {
        Self::on(&tenant.host, &tenant.id, &format!("{APP_LABEL},{}={}", names::NAMESPACE, space.name))
    }

    /// Follows the pods themselves, for as long as the tenant's API stays up.
    pub fn in_tenant(space: &Space) -> Self {
        Self::on(&space.cluster, &space.name, APP_LABEL)
    }

    fn on(cluster: &Cluster, namespace: &str, labels: &str) -> Self {
        let tally = Arc::new(Mutex::new(Tally::default()));
        let shared = tally.clone();
        let listener = Box::new(move |notice: Notice<'_>| shared.lock().note(notice));
        Self { api: cluster.api.clone(), cache: Cache::new(POD, namespace, labels, Keep::Whole, listener), tally }
    }

    /// Watches from before `work` starts until it ends.
    pub async fn during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let watched = async {
            self.cache.synced().await;
            work.await
        };
        tokio::select! {
            result = watched => result,
            () = self.cache.run(&self.api) => bail!("the watch of the copies ended"),
        }
    }

    /// The fewest pods that were Ready and not terminating at any moment.
    pub fn fewest_healthy(&self) -> usize {
        self.tally.lock().fewest.unwrap_or_default()
    }

    /// How many pods were healthy and then left.
    pub fn departures(&self) -> usize {
        self.tally.lock().left.len()
    }
}
