//! What a syncer tells the operator, through a ConfigMap in the workload namespace.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::json::Json;
use crate::overlay::Overlay;
use crate::reason::Reason;

/// A condition's reason and message. The reason is text, because a syncer may be of another release than its operator.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Problem {
    pub reason: String,
    pub message: String,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem { reason: self.to_string(), message: message.into() }
    }
}

/// What the syncer knows of a plugin that has called it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Standing {
    /// The revision of the plugin's declaration, so that an earlier image's error is not reported for this one.
    pub revision: String,
    pub protocols: Vec<u32>,
    pub version: String,
    pub problem: Option<Problem>,
}

/// `store` must outlive upgrades, so this is a stored format.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    /// The pod that reports.
    pub pod: String,
    /// The identity of the etcd data that the copies come from: the UID of the tenant's `kube-system`.
    pub store: String,
    /// When an ephemeral etcd last started empty.
    pub store_reset_at: Option<String>,
    /// Why the tenant is not being synced.
    pub problem: Option<Problem>,
    /// Whether the tenant's API may have taken writes that no syncer has read, so that a PDB may lack its mirror.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub missed_changes: bool,
    /// Why names do not resolve in the tenant.
    pub dns_problem: Option<Problem>,
    /// Which node has run every DNS pod for some minutes, and what happens next.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_colocation: Option<String>,
    /// PVCs from before etcd lost its data, as `namespace/name`, that no current PVC has adopted.
    pub kept_claims: Vec<String>,
    /// PVCs that are Lost, as `namespace/name`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lost_claims: Vec<String>,
    /// The writes to the host's PVs that the syncer waits for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<crate::volumes::Request>,
    /// By node, and only with write-back.
    pub overlays: BTreeMap<String, Overlay>,
    /// The host nodes that look different in the tenant.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub altered_nodes: Option<Vec<String>>,
    /// What is served without some of its annotations, and which these are.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dropped_annotations: Vec<String>,
    /// The plugins that have tried to register with this pod.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub plugins: BTreeMap<String, Standing>,
    /// Why custom resources or imports are not shared.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sharing: Vec<Problem>,
    /// What the copies of pods and PVCs request, as quantities.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: BTreeMap<String, String>,
}

impl Report {
    pub fn read(config_map: &Value) -> Option<Self> {
        serde_json::from_str(config_map.text("data.report")).ok()
    }

    pub fn data(&self) -> Value {
        json!({"data": {"report": json!(self).to_string()}})
    }
}
