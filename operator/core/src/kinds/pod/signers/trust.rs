//! Fills one Secret per pod with the trust anchors that its `clusterTrustBundle` projections select.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::pem;
use super::projections::{FAILED_MOUNT, TRUST_BUNDLE, sources};
use crate::json::Json;
use crate::kinds::pod::owned_secret::OwnedSecret;
use crate::names::{HostName, hash};
use crate::resource::{Key, POD, Resource};
use crate::selector::Selector;
use crate::sync::{Context, Side};

/// Of one pod: its projections, and the bundles that they select.
pub const MOST: usize = 512;
/// Of those bundles, before duplicates are dropped.
const MOST_SELECTED_BYTES: usize = 4 << 20;
/// The most that a Secret can hold.
const MOST_BYTES: usize = 1 << 20;
const MOST_EVENTS: usize = 8;
/// Annotation on a cached bundle: the hash of its PEM. On the Secret: the hash of those that it was filled from.
const DIGEST: &str = "sublet.dev/digest";
/// Annotation on a cached bundle: the length of its PEM.
const SIZE: &str = "sublet.dev/size";

/// The bundles of each entry of the Secret.
type Selection = BTreeMap<String, Vec<Value>>;

pub fn secret_name(pod: &Value) -> HostName {
    HostName::beside(&Key::of(pod), &format!("trust/{}", pod.uid()))
}

/// The Secret's entry for a projection. Those that select alike share one.
pub fn file(source: &Value) -> String {
    let (selector, optional) = (json!(Selector::of(&source["labelSelector"])), source.is("optional"));
    let selection = json!([source["name"], source["signerName"], source.has("labelSelector"), selector, optional]);
    format!("bundle-{}", hash(&[&selection.to_string()]))
}

/// A bundle can be a megabyte, so its PEM is fetched only when a Secret needs it.
pub fn trim(bundle: &mut Value) {
    let (digest, size) = (digest(bundle), bundle.text("spec.trustBundle").len());
    *bundle = bundle.pick(&["metadata.name", "metadata.labels", "spec.signerName"]);
    bundle.set_annotation(DIGEST, digest);
    bundle.set_annotation(SIZE, size.to_string());
}

fn digest(bundle: &Value) -> String {
    hash(&[bundle.text("spec.trustBundle")])
}

pub fn keep(cx: &mut Context<'_>, resource: Resource, pod: &Value, copy: &Value) {
    if let Err(why) = fill(cx, resource, pod, copy) {
        cx.warn(POD, pod, FAILED_MOUNT, &why);
    }
}

fn fill(cx: &mut Context<'_>, resource: Resource, pod: &Value, copy: &Value) -> Result<(), String> {
    let selection = select(cx, resource, pod)?;
    if selection.is_empty() {
        return Ok(());
    }
    let mut parts = Vec::new();
    for (file, bundles) in &selection {
        parts.push(file.as_str());
        parts.extend(bundles.iter().filter_map(|bundle| bundle.annotation(DIGEST)));
    }
    let (wanted, secret) = (hash(&parts), OwnedSecret::read(cx, pod, copy, &secret_name(pod)));
    if secret.annotation(DIGEST) == Some(wanted.as_str()) {
        return Ok(());
    }
    // Every bundle is asked for before the first is missed, so that all are fetched in one round.
    let files: Vec<_> =
        selection.iter().map(|(file, bundles)| Some((file.as_str(), anchors(cx, resource, bundles)?))).collect();
    let Some(files) = files.into_iter().collect::<Option<Vec<_>>>() else { return Ok(()) };
    if files.iter().map(|(_, text)| text.len()).sum::<usize>() > MOST_BYTES {
        return Err(format!("in a tenant, a pod's trust bundles can have at most {} MiB in all", MOST_BYTES >> 20));
    }
    let data: Value = files.into_iter().map(|(file, text)| (file, BASE64_STANDARD.encode(text))).collect();
    secret.write(cx, &json!({DIGEST: wanted}), &data);
    Ok(())
}

/// Leaves out a required projection that selects nothing. Its pod then waits, or keeps the file that it has.
fn select(cx: &mut Context<'_>, resource: Resource, pod: &Value) -> Result<Selection, String> {
    let view = cx.view();
    let all = LazyCell::new(|| view.list(Side::Tenant, resource, ""));
    let (mut selection, mut missing) = (Selection::new(), Vec::new());
    let (mut count, mut bytes) = (0, 0_usize);
    for (volume, source) in sources(pod, TRUST_BUNDLE) {
        let file = file(source);
        if selection.contains_key(&file) {
            continue;
        }
        let (name, signer) = (source.text("name"), source.text("signerName"));
        let bundles: Vec<Value> = if source.has("name") {
            cx.get(Side::Tenant, &resource.at("", name)).into_iter().collect()
        } else if source.has("labelSelector") {
            let selector = Selector::of(&source["labelSelector"]);
            let of_signer = all.iter().filter(|bundle| bundle.text("spec.signerName") == signer);
            of_signer.filter(|bundle| selector.matches(bundle.labels())).cloned().collect()
        } else {
            Vec::new()
        };
        count += bundles.len();
        let sizes = bundles.iter().filter_map(|bundle| bundle.annotation(SIZE)?.parse::<usize>().ok());
        bytes = sizes.fold(bytes, usize::saturating_add);
        if count > MOST || bytes > MOST_SELECTED_BYTES {
            let most = MOST_SELECTED_BYTES >> 20;
            return Err(format!(
                "in a tenant, a pod can select at most {MOST} ClusterTrustBundles, of {most} MiB in all"
            ));
        }
        if !bundles.is_empty() || source.is("optional") {
            selection.insert(file, bundles);
        } else if source.has("name") {
            missing.push(format!("volume {volume:?}: ClusterTrustBundle {name:?} not found"));
        } else {
            missing.push(format!("volume {volume:?}: no ClusterTrustBundle of {signer:?} matches the labelSelector"));
        }
    }
    for message in missing.iter().take(MOST_EVENTS) {
        cx.warn(POD, pod, FAILED_MOUNT, message);
    }
    Ok(selection)
}

/// Each certificate once. `None` if a bundle is not as the cache has it, and so is about to have the pod planned again.
fn anchors(cx: &Context<'_>, resource: Resource, bundles: &[Value]) -> Option<String> {
    let fetch = |cached: &Value| {
        let live = cx.view().live(Side::Tenant, &resource.at("", cached.name()))?;
        let is_current = cached.annotation(DIGEST) == Some(digest(&live).as_str());
        is_current.then(|| pem::certificates(live.text("spec.trustBundle")))
    };
    let fetched: Vec<_> = bundles.iter().map(fetch).collect();
    let mut unique = BTreeSet::new();
    for certificates in fetched {
        unique.extend(certificates?);
    }
    Some(unique.iter().map(|der| pem::encode(pem::CERTIFICATE, der)).collect())
}
