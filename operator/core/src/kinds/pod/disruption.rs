//! How a copy looks to `kubectl drain`, Karpenter and the cluster autoscaler: as its pod would on a plain cluster.

use serde_json::Value;

use super::is_daemon;
use crate::json::Json;
use crate::kinds::pdb;
use crate::names;
use crate::resource::{DAEMON_SET, NAMESPACE, PDB};
use crate::sync::{Context, Side};

pub const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
/// Annotation on a copy: a PodDisruptionBudget that selects its pod. It shows when that one's mirror is missing.
pub const GUARDED_BY: &str = "sublet.dev/guarded-by";
const SAFE_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";

pub fn describe(cx: &Context<'_>, pod: &Value, copy: Option<&Value>, wanted: &mut Value) {
    let id = cx.settings.id.as_str();
    // These tools skip a pod only if an existing DaemonSet controls it.
    let placeholder = is_daemon(pod).then(|| cx.get(Side::Host, &DAEMON_SET.at(id, names::DAEMON_OWNER))).flatten();
    if let Some(placeholder) = &placeholder {
        wanted.push("metadata.ownerReferences", DAEMON_SET.owner(names::DAEMON_OWNER, placeholder.uid(), true));
    }
    if pod.controller().is_some() {
        wanted.push("metadata.ownerReferences", NAMESPACE.owner(id, &cx.settings.namespace_uid, placeholder.is_none()));
    }
    let mut pdbs = cx.view().list(Side::Tenant, PDB, pod.namespace());
    pdbs.retain(|found| pdb::covers(found, pod));
    wanted.set_annotation(GUARDED_BY, pdbs.iter().map(Json::name).min());
    if copy.is_some_and(|copy| copy.label(names::OVERDUE).is_some()) {
        wanted.set_annotation(DO_NOT_DISRUPT, Value::Null);
        wanted.set_annotation(SAFE_TO_EVICT, "true");
    } else if pod.annotation(SAFE_TO_EVICT).is_none() && is_movable(pod) && pdbs.iter().all(pdb::is_open) {
        wanted.set_annotation(SAFE_TO_EVICT, "true");
    }
}

/// The autoscaler evicts a pod that a Namespace controls only if it is marked safe to evict, and then skips all its own
/// checks. So they are repeated here.
fn is_movable(pod: &Value) -> bool {
    let replicated = ["ReplicaSet", "ReplicationController", "Job", "StatefulSet"];
    let waived = |volume: &Value| {
        pod.annotation(SAFE_VOLUMES).is_some_and(|list| list.split(',').any(|name| volume["name"] == name))
    };
    let local =
        |volume: &Value| volume.has("hostPath") || volume.has("emptyDir") && volume.text("emptyDir.medium") != "Memory";
    pod.controller().is_some_and(|owner| replicated.contains(&owner.text("kind")))
        && pod.items("spec.volumes").iter().all(|volume| !local(volume) || waived(volume))
}
