//! Decides which of the source's objects are carried over.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::names::MIRROR;
use sublet_core::resource::{Key, NAMESPACE, SERVICE};
use sublet_core::sync::mirror::FIXTURE;
use sublet_core::workload::is_finished;

use super::inventory::Item;
use super::vcluster::FREEZE;

/// What every cluster, or vcluster's own program, creates for itself.
const SYSTEM: [(&str, &str); 12] = [
    ("Service", "default/kubernetes"),
    ("Endpoints", "default/kubernetes"),
    ("EndpointSlice", "default/kubernetes"),
    ("Service", "kube-system/kube-dns"),
    ("Deployment", "kube-system/coredns"),
    ("ServiceAccount", "kube-system/coredns"),
    ("PodDisruptionBudget", "kube-system/coredns"),
    ("ClusterRole", "system:coredns"),
    ("ClusterRoleBinding", "system:coredns"),
    ("ConfigMap", "kube-system/extension-apiserver-authentication"),
    ("ConfigMap", "kube-system/kube-apiserver-legacy-service-account-token-tracking"),
    ("ConfigMap", "kube-system/vcluster-deploy"),
];
const SYSTEM_LABELS: [&str; 5] = [
    "kubernetes.io/bootstrapping",
    "kube-aggregator.kubernetes.io/automanaged",
    "vcluster.loft.sh/fake-pv",
    MIRROR,
    FIXTURE,
];

#[derive(Debug, PartialEq)]
enum Verdict {
    Carried,
    /// A controller or the new cluster creates it again.
    Recreated,
    /// It is in a namespace that is left out.
    Excluded,
    Lost(&'static str),
}

#[derive(Default)]
pub struct Selection {
    pub carried: Vec<Item>,
    /// How many of each kind.
    pub recreated: BTreeMap<String, usize>,
    /// Each object, with the reason.
    pub lost: Vec<String>,
}

struct Surroundings {
    excluded: BTreeSet<String>,
    /// The Services whose endpoints users write.
    selectorless: BTreeSet<Key>,
}

fn is_system(item: &Item) -> bool {
    let (object, kind) = (&item.object, item.built_in_kind());
    let key = Key::of(object).to_string();
    SYSTEM.contains(&(kind, key.as_str()))
        || SYSTEM_LABELS.iter().any(|label| object.label(label).is_some())
        || object.annotation("apf.kubernetes.io/autoupdate-spec") == Some("true")
        || kind == "ConfigMap" && object.name() == "kube-root-ca.crt"
        || kind == "PriorityClass" && object.name().starts_with("system-")
        || kind.starts_with("ValidatingAdmissionPolicy")
            && (object.name() == FREEZE || object.name().starts_with("vcluster-protected-"))
}

fn verdict(item: &Item, around: &Surroundings) -> Verdict {
    let (object, kind) = (&item.object, item.built_in_kind());
    let controller = object.controller().map_or("", |owner| owner.text("kind"));
    let is_excluded = |namespace: &Value| around.excluded.contains(namespace.text(""));
    let mut backends = ["webhooks[].clientConfig.service.namespace", "spec.service.namespace"].into_iter();
    match kind {
        _ if around.excluded.contains(object.namespace()) => Verdict::Excluded,
        "Namespace" if around.excluded.contains(object.name()) => {
            Verdict::Lost("it is left out, with all that is in it")
        }
        _ if is_system(item) => Verdict::Recreated,
        "Pod" if !controller.is_empty() => Verdict::Recreated,
        "ResourceClaim" if controller == "Pod" => Verdict::Recreated,
        "ReplicaSet" if controller == "Deployment" => Verdict::Recreated,
        "ControllerRevision" if ["StatefulSet", "DaemonSet"].contains(&controller) => Verdict::Recreated,
        "Endpoints" if !around.selectorless.contains(&Key::of(object)) => Verdict::Recreated,
        "EndpointSlice" if object.label("endpointslice.kubernetes.io/managed-by").is_some_and(is_kubernetes) => {
            Verdict::Recreated
        }
        _ if object.is_terminating() => Verdict::Lost("it is being deleted"),
        "Pod" if is_finished(object) => Verdict::Lost("it has finished, and would run again"),
        "PersistentVolumeClaim" if controller == "Pod" => {
            Verdict::Lost("it is an ephemeral volume, and goes with its pod")
        }
        "PersistentVolume" if object.text("status.phase") == "Bound" => Verdict::Recreated,
        "PersistentVolume" => Verdict::Lost("no PVC is bound to it"),
        "StorageClass" | "CSIDriver" | "VolumeAttributesClass" | "VolumeSnapshotClass" => {
            Verdict::Lost("a tenant uses the host's storage, and sees its StorageClasses")
        }
        "DeviceClass" => Verdict::Lost("a tenant sees those of the host's that its class offers"),
        "VolumeSnapshot" | "VolumeSnapshotContent" => Verdict::Lost("snapshots are not moved"),
        "ConfigMap" if Key::of(object) == Key::new("kube-system", "coredns") => {
            Verdict::Lost("the tenant has a Corefile of its own; repeat your edits there")
        }
        "APIService" | "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration"
            if backends.any(|path| object.each(path).into_iter().any(is_excluded)) =>
        {
            Verdict::Lost("its Service is in a namespace that is left out")
        }
        _ => Verdict::Carried,
    }
}

fn is_kubernetes(manager: &str) -> bool {
    ["endpointslice-controller.k8s.io", "endpointslicemirroring-controller.k8s.io"].contains(&manager)
}

pub fn select(items: Vec<Item>, excluded_namespaces: &[String]) -> Selection {
    let terminating = items.iter().filter(|item| item.is(NAMESPACE) && item.object.is_terminating());
    let selectorless = items.iter().filter(|item| item.is(SERVICE) && !item.object.has("spec.selector"));
    let around = Surroundings {
        excluded: terminating.map(|item| item.object.name().to_owned()).chain(excluded_namespaces.to_vec()).collect(),
        selectorless: selectorless.map(|item| Key::of(&item.object)).collect(),
    };
    let mut selection = Selection::default();
    for item in items {
        match verdict(&item, &around) {
            Verdict::Carried => selection.carried.push(item),
            Verdict::Recreated => *selection.recreated.entry(item.object.text("kind").to_owned()).or_default() += 1,
            Verdict::Excluded => {}
            Verdict::Lost(reason) => selection.lost.push(format!("{}: {reason}", item.address())),
        }
    }
    selection
}
