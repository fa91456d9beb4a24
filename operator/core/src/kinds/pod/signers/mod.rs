//! The projections `clusterTrustBundle` and `podCertificate`. A node would fill them from the host's signers, so the
//! syncer fills host Secrets from the tenant's, and the copy mounts those.

mod certificate;
mod pem;
mod projections;
#[cfg(test)]
mod tests;
mod trust;

use projections::{CERTIFICATE, FAILED_MOUNT, TRUST_BUNDLE, sources};
use serde_json::{Value, json};

use super::owned_secret::OwnedSecret;
use super::token;
use crate::certificate_apis::{requests, trust_bundles};
use crate::json::Json;
use crate::names::HostName;
use crate::resource::POD;
use crate::settings::Settings;
use crate::sync::{Context, Kind, Side, Watch};
use crate::workload::is_finished;

/// Adds a watch for each of the two kinds that the tenant serves.
pub fn watching(settings: &Settings, mut pods: Kind) -> Kind {
    let (minor, gates) = (settings.minor, &settings.certificate_gates);
    let bundles = trust_bundles(minor, gates).map(|resource| Watch::new(Side::Tenant, resource).trimmed(trust::trim));
    pods.watches.extend(bundles);
    pods.watches.extend(requests(minor, gates).map(|resource| Watch::changes(Side::Tenant, resource)));
    pods
}

/// Why the syncer could not fill the pod's volumes.
pub fn check(settings: &Settings, pod: &Value) -> Result<(), String> {
    let (minor, gates) = (settings.minor, &settings.certificate_gates);
    let types = [
        (TRUST_BUNDLE, trust_bundles(minor, gates), "1.33 or later with the gate ClusterTrustBundle", trust::MOST),
        (CERTIFICATE, requests(minor, gates), "1.36 or later with the gate PodCertificateRequest", certificate::MOST),
    ];
    for (field, served, needs, most) in types {
        let count = sources(pod, field).len();
        if count > 0 && served.is_none() {
            return Err(format!("in a tenant, a {field} projection needs Kubernetes {needs}"));
        } else if count > most {
            return Err(format!("in a tenant, a pod can have at most {most} {field} projections"));
        }
    }
    let mut key_types = sources(pod, CERTIFICATE).into_iter().map(|(_, source)| source.text("keyType"));
    match key_types.find(|key_type| !certificate::KEY_TYPES.contains(key_type)) {
        Some(unknown) => Err(format!("this release of Sublet does not know the keyType {unknown:.40}")),
        None => Ok(()),
    }
}

pub fn redirect(pod: &Value, spec: &mut Value) {
    let mut index = 0;
    spec.visit("volumes[].projected", &mut |volume| {
        let defaults = volume.pick(&["defaultMode", "defaultUser"]);
        volume.visit("sources[]", &mut |source| {
            let item = |from: &Value, key: &str, path: &str| {
                json!({"key": key, "path": from[path], "user": from["user"], "mode": token::mode(pod, &defaults, from)})
            };
            if let Some(from) = source.unset(TRUST_BUNDLE).filter(|from| !from.is_null()) {
                let items = [item(&from, &trust::file(&from), "path")];
                source.set("secret", json!({"name": trust::secret_name(pod), "items": items}));
            }
            if let Some(from) = source.unset(CERTIFICATE).filter(|from| !from.is_null()) {
                let files = certificate::FILES.into_iter().filter(|(path, _)| !from.text(path).is_empty());
                let items: Vec<_> = files.map(|(path, key)| item(&from, key, path)).collect();
                // With no items, a kubelet would mount every entry of the Secret.
                if !items.is_empty() {
                    source.set("secret", json!({"name": certificate::secret_name(pod, index), "items": items}));
                }
                index += 1;
            }
        });
    });
}

pub fn secret_names(pod: &Value) -> Vec<HostName> {
    let trust = (!sources(pod, TRUST_BUNDLE).is_empty()).then(|| trust::secret_name(pod));
    let certificates = (0..sources(pod, CERTIFICATE).len()).map(|index| certificate::secret_name(pod, index));
    certificates.chain(trust).collect()
}

/// For a bound pod only, because a request names its node.
pub fn keep(cx: &mut Context<'_>, pod: &Value, copy: &Value) {
    if is_finished(copy) {
        for name in secret_names(pod) {
            OwnedSecret::read(cx, pod, copy, &name).delete(cx);
        }
        return;
    }
    let settings = cx.settings;
    if let Err(why) = check(settings, pod) {
        return cx.warn(POD, pod, FAILED_MOUNT, &why);
    }
    if let Some(resource) = trust_bundles(settings.minor, &settings.certificate_gates) {
        trust::keep(cx, resource, pod, copy);
    }
    if let Some(resource) = requests(settings.minor, &settings.certificate_gates) {
        certificate::keep(cx, resource, pod, copy);
    }
}
