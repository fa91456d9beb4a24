//! What becomes of each kind in a namespace that is restored alone. The numbers are those of Kubernetes' protobuf.

use std::collections::BTreeSet;

use sublet_core::json::Json;
use sublet_core::sync::mirror::FIXTURE;

use super::object::{ANNOTATIONS, LABELS, METADATA, Object};
use super::protobuf::Message;
use crate::task::NamespaceRestore;

/// The ConfigMap that lists what was not restored as it was.
pub const REPORT: &str = "sublet-restore";
const SPEC: u64 = 2;
const STATUS: u64 = 3;
const BOUND: &str = "pv.kubernetes.io/bind-completed";
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// The syncer puts it on a PVC that it has bound to a PV of the tenant's own.
const OWN_VOLUME: &str = "sublet.dev/own-volume";
const WORKLOADS: [&str; 8] =
    ["Pod", "ReplicationController", "ReplicaSet", "Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob"];

#[derive(Debug, PartialEq)]
pub enum Fate {
    Create,
    /// Its controller makes another.
    Regenerated,
    LeftOut(&'static str),
}

pub fn fate(object: &Object) -> Fate {
    let head = &object.head;
    let is_managed = |label| head.label(label).is_some_and(|manager| manager.starts_with("endpoint"));
    let has_ended = |job: &Message| {
        job.child(STATUS).children(1).any(|one| ["Complete", "Failed"].contains(&one.text(1)) && one.text(2) == "True")
    };
    match object.built_in() {
        Some(("Event" | "PodCertificateRequest", _)) => Fate::Regenerated,
        Some(("ConfigMap", _)) if ["kube-root-ca.crt", REPORT].contains(&head.name()) => Fate::Regenerated,
        // The syncer keeps those of the class's quota and of `hostRoles`.
        Some(("LimitRange" | "ResourceQuota" | "RoleBinding", _)) if head.label(FIXTURE).is_some() => Fate::Regenerated,
        Some(("Endpoints", _)) if is_managed("endpoints.kubernetes.io/managed-by") => Fate::Regenerated,
        Some(("EndpointSlice", _)) if is_managed("endpointslice.kubernetes.io/managed-by") => Fate::Regenerated,
        Some(("Pod", _)) if head.controller().is_some() => Fate::Regenerated,
        _ if head.is_terminating() => Fate::LeftOut("it was being deleted"),
        _ if head.controller().is_some_and(|owner| owner["kind"] == "Pod") => Fate::LeftOut("it lives with its pod"),
        Some(("Pod", pod)) if ["Succeeded", "Failed"].contains(&pod.child(STATUS).text(1)) => {
            Fate::LeftOut("it had ended, and would run again")
        }
        Some(("Job", job)) if has_ended(job) => Fate::LeftOut("it had ended, and would run again"),
        None if head.text("apiVersion").starts_with("snapshot.storage.k8s.io/") => {
            Fate::LeftOut("it would be taken again, of other data")
        }
        _ => Fate::Create,
    }
}

/// Lower ones are created first, so that nothing runs before what it uses exists.
pub fn tier(object: &Object) -> u8 {
    match object.built_in() {
        Some(("ServiceAccount", _)) => 0,
        // Until its usage is counted, a quota refuses everything.
        Some(("ResourceQuota", _)) => 3,
        Some((kind, _)) if !WORKLOADS.contains(&kind) => 1,
        _ => 2,
    }
}

/// Takes out what belongs to the original. `filled` are the PVCs whose data is restored. Returns what is missing then.
pub fn adapt(object: &mut Object, restore: &NamespaceRestore, filled: &BTreeSet<String>) -> Option<&'static str> {
    let (head, message) = (&object.head, object.message.as_mut()?);
    match head.text("kind") {
        // nodeName and ephemeralContainers.
        "Pod" => message.edit(SPEC, |spec| spec.remove(&[10, 34])),
        // Without manualSelector, the selector and the template's labels have the Job's UID.
        "Job" if !message.child(SPEC).is(5) => {
            let uid = ["controller-uid", "batch.kubernetes.io/controller-uid"];
            let unlabel = |one: &mut Message| one.edit(METADATA, |metadata| metadata.remove_entries(LABELS, &uid));
            unlabel(message);
            message.edit(SPEC, |spec| {
                spec.remove(&[4]);
                spec.edit(6, unlabel);
            });
        }
        // The token in its data is that of the old ServiceAccount.
        "Secret" if message.text(3) == "kubernetes.io/service-account-token" => {
            message.remove(&[2]);
            unannotate(message, &["kubernetes.io/service-account.uid"]);
        }
        // Its subjects' namespace.
        "RoleBinding" => message.edit(2, |subject| {
            if subject.text(4) == restore.from {
                subject.set(4, restore.to.as_str());
            }
        }),
        "PersistentVolumeClaim" => {
            let (is_own, is_filled) = (head.annotation(OWN_VOLUME).is_some(), filled.contains(head.name()));
            if head.annotation(BOUND).is_some() && !is_own && !is_filled {
                return Some("the backup does not have its data, so it is Lost");
            }
            unannotate(message, &[BOUND, "pv.kubernetes.io/bound-by-controller", SELECTED_NODE, OWN_VOLUME]);
            if is_own {
                return Some("it waits for its PV, which is the tenant's own: remove that PV's claimRef, or create it");
            } else if is_filled {
                message.edit(SPEC, |spec| {
                    // volumeName, selector, dataSource and dataSourceRef; and then storageClassName.
                    spec.remove(&[3, 4, 7, 8]);
                    if let Some(class) = restore.storage_classes.get(spec.text(5)) {
                        spec.set(5, class.as_str());
                    }
                });
            }
        }
        _ => {}
    }
    None
}

fn unannotate(object: &mut Message, keys: &[&str]) {
    object.edit(METADATA, |metadata| metadata.remove_entries(ANNOTATIONS, keys));
}

/// For a Service that was refused, since another may have its ClusterIPs and node ports by now.
pub fn readdress(service: &mut Message) {
    service.edit(SPEC, |spec| {
        if spec.text(3) != "None" {
            spec.remove(&[3, 18]);
        }
        spec.remove(&[12]);
        spec.edit(1, |port| port.remove(&[5]));
    });
}
