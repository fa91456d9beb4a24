//! Keeps the host's binder and scheduler from giving a tenant's PVC an unclaimed PV that is not offered to it. No field
//! of a PVC that is to be provisioned can exclude such a PV.

use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::NAMESPACE;
use sublet_core::volumes;
use sublet_crds::VirtualCluster;
use sublet_runtime::admission::Verdict;

use crate::resources::restic;
use crate::store::Store;

/// `request` is an update that gives a PV its first `claimRef`.
pub fn judge(store: &Store, request: &Value) -> Verdict {
    let (pv, namespace) = (&request["oldObject"], request["object"].text("spec.claimRef.namespace"));
    let is_allowed = match store.cluster_for(namespace) {
        Some(_) if restic::needs_new_pv(request["object"].text("spec.claimRef.name")) => {
            tracing::warn!(
                pv = pv.name(),
                namespace,
                "a PV fits a PVC of a backup or a restore, which needs a new one"
            );
            let message = "an unclaimed PV of the host fits this PVC, and a backup or a restore needs a new one; the \
                           host's admin can reserve it with a claimRef";
            return Verdict::deny(403, message);
        }
        Some(key) => {
            let offer = store
                .get::<VirtualCluster>(&key)
                .and_then(|cluster| volumes::offer(&store.class_of(&cluster), &key).ok()?);
            volumes::is_offered(offer.as_ref(), pv)
        }
        // One that the cache does not have yet may be a tenant's.
        None => store.json(&NAMESPACE.at("", namespace)).is_some(),
    };
    if is_allowed {
        return Verdict::Allow;
    }
    // The message reaches the tenant, so only the log names the PV.
    tracing::warn!(pv = pv.name(), namespace, "a PV fits a tenant's PVC, but is not offered to that tenant");
    let message = "an unclaimed PV of the host fits this PVC, and the VirtualClusterClass does not offer it; the \
                   host's admin can offer it, or reserve it with a claimRef";
    Verdict::deny(403, message)
}
