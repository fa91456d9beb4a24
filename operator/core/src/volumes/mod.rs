//! What a syncer and the operator both know of the host's PVs. A syncer can neither list nor write those: it asks the
//! operator, which judges each request by the class.

pub mod sources;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sublet_crds::VirtualClusterClassSpec;

use crate::json::Json;
use crate::names::{TenantId, hash};
use crate::resource::Key;
use crate::selector::{Invalid, Selector};

/// The ConfigMap in the workload namespace that has the name and resource version of each PV on offer.
pub const OFFERS: &str = "sublet-offered-volumes";
/// Label on a PV of the host that stands for one of a tenant's own: the tenant's ID.
pub const OWNER: &str = "sublet.dev/own-volume-of";
/// Annotation on a PV of the host that its tenant has set to `Retain`: the reclaim policy that it had.
pub const FORMER_POLICY: &str = "sublet.dev/former-reclaim-policy";
/// The PVC that a PV is reserved for while its tenant keeps it for none. No copy has this name.
pub const NO_PVC: &str = "sublet-none";
pub const POLICY: &str = "spec.persistentVolumeReclaimPolicy";
pub const RETAIN: &str = "Retain";
pub const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
/// How many a report has. Each leaves it once it is granted.
pub const REQUESTS_AT_ONCE: usize = 32;
const OWN_PREFIX: &str = "sublet-own-";

/// `pv` is the name of a PV on the host, and `pvc` that of a copy.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    /// Points the `claimRef` of an offered or retained PV at a copy that need not exist yet.
    Reserve {
        pv: String,
        pvc: String,
    },
    Reclaim {
        pv: String,
        policy: String,
    },
    /// Creates or updates the PV that a copy names, after a PV of the tenant's own.
    Ensure {
        pvc: String,
        spec: Value,
    },
    /// Deletes such a PV, but not its data.
    Delete {
        pv: String,
    },
}

/// Replaces `{name}` and `{namespace}` with a VirtualCluster's.
pub fn fill(pattern: &str, cluster: &Key) -> String {
    pattern.replace("{name}", &cluster.name).replace("{namespace}", &cluster.namespace)
}

/// Selects the PVs that a class offers to a VirtualCluster.
pub fn offer(class: &VirtualClusterClassSpec, cluster: &Key) -> Result<Option<Selector>, Invalid> {
    let parse = |written: &sublet_crds::Selector| {
        let filled = serde_json::from_str(&fill(&written.0.to_string(), cluster)).unwrap_or_default();
        Selector::parse("spec.workloads.hostVolumes.selector", &filled)
    };
    class.workloads.host_volumes.selector.as_ref().map(parse).transpose()
}

pub fn is_offered(offer: Option<&Selector>, pv: &Value) -> bool {
    !pv.has("spec.claimRef") && !pv.is_terminating() && offer.is_some_and(|offer| offer.matches(pv.labels()))
}

/// Whether a PV of the host is bound to, released by or reserved for a PVC of this tenant. It keeps that `claimRef`
/// whatever the tenant does to its mirror, so nobody else can bind it.
pub fn is_held_by(id: &TenantId, pv: &Value) -> bool {
    pv.text("spec.claimRef.namespace") == id.as_str() && pv.label(OWNER).is_none() && !pv.is_terminating()
}

/// The name of the PVC that a PV waits for.
pub fn reservation(pv: &Value) -> Option<&str> {
    pv.at("spec.claimRef.name").as_str().filter(|_| pv.text("spec.claimRef.uid").is_empty())
}

/// A tenant may retain a PV, and take that back. It never undoes the `Retain` of the host's admin.
pub fn may_reclaim(id: &TenantId, pv: &Value, policy: &str) -> bool {
    is_held_by(id, pv) && (policy == RETAIN || pv.annotation(FORMER_POLICY) == Some(policy))
}

/// The name on the host of a tenant's own PV, for the PVC with this UID. A source is immutable, so it counts too.
pub fn own_name(id: &TenantId, pvc_uid: &str, spec: &Value) -> String {
    let source = json!([spec["csi"], spec["nfs"]]).to_string();
    format!("{OWN_PREFIX}{}", hash(&[id.as_str(), pvc_uid, &source]))
}

/// Whether a PVC's copy names a PV that stands for one of the tenant's own.
pub fn names_own_pv(copy: &Value) -> bool {
    copy.text("spec.volumeName").starts_with(OWN_PREFIX)
}

/// What can change in the spec of such a PV, once its copy is bound to it.
pub fn mutable_terms(spec: &Value) -> Value {
    spec.pick(&["mountOptions", "nodeAffinity"])
}
