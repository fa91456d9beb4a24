//! Renews the certificates of a stalled tenant. Its spec cannot be applied, so each is issued again as it was.
//!
//! The pods are restarted by the annotation and the hashes of [`crate::resources`], which therefore finds nothing to
//! replace when the stall ends.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use serde_json::{Value, json};
use sublet_core::json::{Json, merge};
use sublet_core::names::COMPONENT;
use sublet_core::patch::with_resource_version;
use sublet_core::reason::Reason;
use sublet_core::resource::{Address, Key, STATEFUL_SET};

use super::upgrade::to_replace;
use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::{ARGOCD, INPUTS};
use crate::observe::Observed;
use crate::pki::{Error, Keys, Leaf};
use crate::records::EtcdAccount;
use crate::resolve::external_etcd::admin_keys;
use crate::resources::inputs::{of_control_plane, of_keys};
use crate::write::Write;

/// Annotation on a Secret that was renewed here: the [`INPUTS`] that its pods are to have. It carries a renewal over a
/// crash, and tells it from any other change of their files, which restarts nothing while the tenant is stalled.
const RENEWED: &str = "sublet.dev/renewed";
/// The CA of a shared etcd, which signs for other tenants too.
const SHARED_CA: &str = "client-ca";

pub fn decide(observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let (mut decision, names, plane) = (Decision::default(), &observed.names, &observed.control_plane);
    let files = observed.get::<ConfigMap>(&names.suffixed("config"));
    let (has_files, files) = (files.is_some(), files.unwrap_or_default());
    let with_files = |keys: &Keys| of_control_plane(&files, keys);
    // A new pod would not start without its files.
    if let Some(inputs) = renew(&mut decision, observed, &names.pki(), with_files).filter(|_| has_files) {
        if let Some(write) = restart(observed, STATEFUL_SET.keyed(&names.key), &inputs) {
            decision.write(observed, [write]);
        } else if plane.pods().any(|pod| pod.annotation(INPUTS) != Some(inputs.as_str())) {
            let delete = |pod: &Pod| Write::delete(pod, None);
            decision.write(observed, to_replace(plane, observed.now).into_iter().map(delete));
        }
    }

    // The syncer and each plugin have a Secret of their Deployment's name.
    for deployment in observed.list::<Deployment>().filter(|one| one.key().namespace == names.operator_namespace) {
        let inputs = renew(&mut decision, observed, &deployment.key(), of_keys);
        decision.write(observed, inputs.and_then(|inputs| restart(observed, deployment.address(), &inputs)));
    }
    if renew(&mut decision, observed, &names.kubeconfig(), of_keys).is_some() {
        decision.write(observed, update_argocd(observed));
    }
    Ok(decision)
}

/// Renews what is due in a Secret. Once that is written, returns the [`INPUTS`] that `inputs` makes of its keys.
fn renew(
    decision: &mut Decision,
    observed: &Observed<'_>,
    key: &Key,
    inputs: impl Fn(&Keys) -> String,
) -> Option<String> {
    let (secret, stored) = (observed.get::<Secret>(key)?, observed.keys(key));
    let keys = match renewed(observed, &stored) {
        Ok(keys) => keys,
        Err(error) => {
            let message = format!("the certificates in {} cannot be renewed: {error}", secret.address());
            decision.problems.push(Reason::InvalidKeys.because(message));
            return None;
        }
    };
    let (data, wanted) = (keys.data(), inputs(&keys));
    if keys == stored {
        return (secret.annotation(RENEWED) == Some(wanted.as_str())).then_some(wanted);
    }
    let write = Write::patch_version(&secret, json!({"metadata": {"annotations": {RENEWED: wanted}}, "data": data}));
    // Each plan makes new keys, and so a new annotation, for what is the same write.
    decision.write(observed, [Write { id: Write::patch_version(&secret, json!({})).id, ..write }]);
    None
}

fn renewed(observed: &Observed<'_>, stored: &Keys) -> Result<Keys, Error> {
    let mut cas = observed.keys(&observed.names.cas());
    let account = observed.workloads.as_ref().and_then(EtcdAccount::on);
    if let Some(admin) = account.as_ref().and_then(|account| admin_keys(observed, &account.etcd).ok()) {
        cas.0.extend(admin.0.into_iter().filter(|(entry, _)| entry.starts_with(SHARED_CA)));
    }
    let is_own = |leaf: &Leaf<'_>| leaf.ca != SHARED_CA || account.as_ref().is_some_and(|own| own.user == leaf.user);
    stored.renewed(&cas, observed.now, is_own)
}

/// The write that gives a workload's pod template these inputs, unless it has them.
fn restart(observed: &Observed<'_>, address: Address, inputs: &str) -> Option<Write> {
    let workload = observed.json(&address)?;
    let patch = json!({"spec": {"template": {"metadata": {"annotations": {INPUTS: inputs}}}}});
    (workload.at("spec.template").annotation(INPUTS) != Some(inputs))
        .then(|| Write::patch(address, with_resource_version(workload, patch)))
}

/// Argo CD's cluster Secret has the certificate of the admin kubeconfig.
fn update_argocd(observed: &Observed<'_>) -> Option<Write> {
    let secret = observed.list::<Secret>().find(|secret| secret.label(COMPONENT) == Some(ARGOCD))?;
    let (mut entries, admin) = (observed.keys(&secret.key()), observed.keys(&observed.names.kubeconfig()));
    let stored: Value = entries.get("config").parse().ok()?;
    let (mut config, [certificate, key]) = (stored.clone(), ["tls.crt", "tls.key"].map(|entry| admin.base64(entry)));
    merge(&mut config, &json!({"tlsClientConfig": {"certData": certificate, "keyData": key}}));
    entries.set("config", config.to_string());
    (config != stored).then(|| Write::patch_version(&secret, json!({"data": entries.data()})))
}
