//! What admins do on purpose: drains, sleeps, key rotations and upgrades.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use jiff::Timestamp;
use serde_json::{Value, json};
use sublet_core::json::{Json, timestamp};
use sublet_core::kinds::pod::is_finished;
use sublet_core::names;
use sublet_core::resource::POD;
use sublet_core::sleep::{ASLEEP, SLEEP_REQUESTED, WAKE_REQUESTED};
use sublet_runtime::api::Filter;
use tokio::time::sleep;

use super::{Stage, log};
use crate::disruption::APP;
use crate::nodes::NODES;
use crate::{OPERATOR_NAMESPACE, eventually};

/// The fields of `keyGenerations`, with their conditions.
static KEYS: [(&str, &str); 3] = [
    ("authority", "AuthorityRotated"),
    ("serviceAccount", "ServiceAccountKeyRotated"),
    ("encryption", "EncryptionKeyRotated"),
];

impl Stage {
    pub(super) async fn drain(&self, roll: u16) -> Result<()> {
        let (host, node) = (&self.tenant.host, NODES[usize::from(roll) % NODES.len()]);
        let what = format!("{node} is drained");
        log(&format!("  draining {node}"));
        let drained = self.until_done(&what, async || {
            host.cordon(node, true).await?;
            self.evict_from(node).await
        });
        let drained = drained.await;
        let uncordoned = eventually("the node is uncordoned", async || host.cordon(node, false).await).await;
        drained.and(uncordoned)
    }

    /// One round of a drain, which fails while a pod is left. What others have on the host stays.
    async fn evict_from(&self, node: &str) -> Result<()> {
        let (host, id) = (&self.tenant.host, self.tenant.id.as_str());
        let is_ours = |pod: &Value| {
            let is_operator = pod.label("app.kubernetes.io/component") == Some("operator");
            pod.namespace() == id
                || pod.label(names::TENANT) == Some(id)
                || is_operator && pod.namespace() == OPERATOR_NAMESPACE
        };
        let mut pods = host.api.list(POD, "", Filter::fields(&format!("spec.nodeName={node}"))).await?;
        pods.retain(|pod| is_ours(pod) && !is_finished(pod));
        join_all(pods.iter().filter(|pod| !pod.is_terminating()).map(|pod| self.evict_any(pod))).await;
        ensure!(pods.is_empty(), "it still has {:?}", pods.iter().map(Json::name).collect::<Vec<_>>());
        Ok(())
    }

    /// The next round repeats an eviction that is refused.
    async fn evict_any(&self, pod: &Value) {
        if pod.label("app") == Some(APP) {
            return self.evict_copy(pod).await;
        }
        if let Some(original) = pod.annotation(names::UID) {
            self.witness.lock().condemn(original);
        }
        let _ = self.tenant.host.evict(pod, json!({"preconditions": {"uid": pod.uid()}})).await;
    }

    /// The load goes on meanwhile: it has Sublet's own user agent, which wakes no tenant.
    pub(super) async fn sleep_and_wake(&self, roll: u16) -> Result<()> {
        self.witness.lock().begin_sweep(false);
        let slept = self.fall_asleep().await;
        // The request to wake must be of a later second.
        sleep(Duration::from_secs(3)).await;
        let sweep = self.witness.lock().end_sweep();
        let by_annotation = slept.is_err() || roll.is_multiple_of(2);
        if by_annotation {
            eventually("waking is asked for", async || self.request(WAKE_REQUESTED).await).await?;
        }
        slept?;
        self.until_done("the tenant is awake", async || {
            if !by_annotation {
                let _ = self.client().kubectl(&["get", "--raw=/version", "--request-timeout=5s"]).await;
            }
            self.ensure_sleep_reason("Awake").await
        })
        .await?;
        self.until_done("the pods that ran are gone", async || self.ensure_gone(&sweep).await).await
    }

    async fn fall_asleep(&self) -> Result<()> {
        self.until_done("sleep is asked for", async || self.request(SLEEP_REQUESTED).await).await?;
        self.until_done("the tenant is asleep", async || self.ensure_sleep_reason("Requested").await).await
    }

    async fn request(&self, annotation: &str) -> Result<()> {
        let mut patch = json!({});
        patch.set_annotation(annotation, timestamp(Timestamp::now()));
        self.tenant.host.api.merge(&self.tenant.address, &patch).await?;
        Ok(())
    }

    async fn ensure_sleep_reason(&self, reason: &str) -> Result<()> {
        let cluster = self.tenant.host.get(&self.tenant.address).await?;
        let condition = cluster.condition(ASLEEP).context("the tenant has no such condition")?;
        ensure!(condition.text("reason") == reason, "{condition}");
        Ok(())
    }

    /// All three keys in one edit, or one of them.
    pub(super) async fn rotate_keys(&self, roll: u16) -> Result<()> {
        let (tenant, one) = (&self.tenant, usize::from(roll / 2) % KEYS.len());
        let keys = if roll.is_multiple_of(2) { KEYS.as_slice() } else { &KEYS[one..=one] };
        let before =
            self.until_done("the generations are read", async || tenant.host.get(&tenant.address).await).await?;
        let mut changes = json!({});
        for (key, _) in keys {
            let path = format!("controlPlane.keyGenerations.{key}");
            changes.set(&path, before["spec"].int(&path).unwrap_or_default() + 1);
        }
        let asked = Timestamp::now().as_second();
        self.until_done(&format!("the spec has {changes}"), async || tenant.edit(changes.clone()).await).await?;
        self.until_done("the keys are rotated", async || {
            let cluster = tenant.host.get(&tenant.address).await?;
            for (_, kind) in keys {
                let condition = cluster.condition(kind).with_context(|| format!("there is no condition {kind}"))?;
                // At first it is still True from the rotation before.
                let is_new = condition.time("lastTransitionTime").is_some_and(|time| time.as_second() > asked);
                ensure!(is_new && cluster.is_condition_true(kind), "{condition}");
            }
            Ok(())
        })
        .await
    }

    /// It does not wait for Ready, which the other faults seldom allow.
    pub(super) async fn upgrade(&self, minor: &str) -> Result<()> {
        let tenant = &self.tenant;
        let wanted = self
            .until_done(&format!("the spec has the version {minor}"), async || {
                tenant.edit(json!({"version": minor})).await?;
                tenant.host.versions(minor).await
            })
            .await?;
        self.until_done(&format!("the tenant runs {minor}"), async || {
            let cluster = tenant.host.get(&tenant.address).await?;
            let (version, etcd) = (cluster.text("status.version"), cluster.text("status.components.etcd"));
            ensure!(
                cluster.is_observed() && version == wanted.kubernetes && etcd == wanted.etcd,
                "it has {version} and {etcd}"
            );
            ensure!(
                cluster.condition("Upgraded").is_none() || cluster.is_condition_true("Upgraded"),
                "pods are being replaced"
            );
            Ok(())
        })
        .await
    }
}
