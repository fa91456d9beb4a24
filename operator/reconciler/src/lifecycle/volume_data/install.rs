//! Puts filled volumes to use, by binding each PV to the name of its PVC's copy. No data is copied or overwritten.
//!
//! A PV moves in three writes: a PVC that names it, its `claimRef`, and the deletion of its old PVC. It has a PVC
//! throughout, so it is never reclaimed. The volume that a copy had moves to a PVC that waits for the restore of the
//! file with the replaced objects, so an undo brings it back in the same way.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};
use sublet_core::json::{Json, merge};
use sublet_core::names::{self, HostName, hash};
use sublet_core::pod_spec::default;
use sublet_core::resource::{Key, POD, PV, PVC};
use sublet_runtime::epoch;

use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::lifecycle::retention::volume_name;
use crate::names::{VOLUMES, WORKLOADS};
use crate::observe::Observed;
use crate::resolve::Config;
use crate::resources::desired::MetadataExt;
use crate::write::{Query, Verb, Write};

/// Label on a PVC that waits for a restore: the hash of that restore's file. Its copy gets it as an annotation.
const FOR_FILE: &str = "sublet.dev/volume-for";
/// Annotation on it: the tenant's PVC whose data it has, as `namespace/name`.
const DATA_OF: &str = "sublet.dev/data-of";
/// Annotation on it once all the data is there.
pub const FILLED: &str = "sublet.dev/filled";

pub fn marked(metadata: ObjectMeta, file: &str, original: &Key, uid: &str) -> ObjectMeta {
    let metadata = metadata.with_labels([(FOR_FILE, hash(&[file]))]);
    metadata.with_annotations([(DATA_OF, original.to_string().as_str()), (names::UID, uid)])
}

/// The filled PVCs for a file, including those that are on their way out.
pub fn all(observed: &Observed<'_>, file: &str) -> Vec<PersistentVolumeClaim> {
    let label = hash(&[file]);
    let is_its = |pvc: &PersistentVolumeClaim| {
        pvc.key().namespace == observed.names.id.as_str()
            && pvc.label(FOR_FILE) == Some(label.as_str())
            && pvc.annotation(FILLED).is_some()
    };
    observed.list().filter(is_its).collect()
}

/// How many volumes a restore of this file would put to use now.
pub fn waiting(observed: &Observed<'_>, file: &str) -> usize {
    all(observed, file).iter().filter(|pvc| !pvc.is_terminating()).count()
}

/// Whether [`install`] made this copy for the file, and the syncer has yet to adopt it.
pub fn was_made_for(copy: &Value, file: &str) -> bool {
    copy.annotation(FOR_FILE) == Some(hash(&[file]).as_str()) && epoch::mark(copy).is_none()
}

/// Whether this copy was filled for the restore of a namespace, and no PVC has ever had it.
pub fn is_unused(copy: &PersistentVolumeClaim) -> bool {
    matches!(copy.annotation(names::UID), Some(names::UNADOPTED | names::ABANDONED))
}

/// Has the syncer delete those, since only it can tell whether the tenant has a PVC that is about to adopt one.
pub fn abandon(copies: &[PersistentVolumeClaim]) -> Vec<Write> {
    let unadopted = copies.iter().filter(|copy| copy.annotation(names::UID) == Some(names::UNADOPTED));
    let mark = json!({"metadata": {"annotations": {names::UID: names::ABANDONED}}});
    unadopted.map(|copy| Write::patch_version(copy, mark.clone())).collect()
}

/// Returns what is left to do, if anything is. With the name of the file that has the `replaced` objects, it takes the
/// place of existing copies, and the syncer must be stopped. Without, those stay as they are.
pub fn install(
    decision: &mut Decision,
    config: &Config<'_>,
    observed: &Observed<'_>,
    file: &str,
    replaced: Option<&str>,
) -> Result<Option<String>, ReadError> {
    let copies = |resource| observed.history.answer(Query::list(resource, config.names.id.as_str(), names::NAMESPACE));
    let mut obstacle = None;
    for new in all(observed, file).iter().filter(|pvc| !pvc.is_terminating()) {
        let Some((namespace, name)) = new.annotation(DATA_OF).and_then(|key| key.split_once('/')) else { continue };
        let original = Key::new(namespace, name);
        let key = config.names.in_workloads(HostName::of(&original).as_str());
        let copy = copies(PVC)?.iter().find(|copy| copy.name() == key.name).and_then(PersistentVolumeClaim::parse);
        let writes = match (copy, replaced) {
            (None, _) => [vec![create_copy(config, new, &original, &key)], hand_over(new, &key)].concat(),
            (Some(copy), _) if volume_name(&copy) == volume_name(new) => hand_over(new, &key),
            (Some(_), None) => vec![Write::delete(new, None)],
            (Some(copy), Some(replaced)) => {
                let mounts_it = |pod: &&Value| {
                    pod.each("spec.volumes[].persistentVolumeClaim.claimName").iter().any(|claim| **claim == key.name)
                };
                let pods = copies(POD)?.iter().filter(mounts_it).filter(|pod| !pod.is_terminating());
                let stop = pods.map(|pod| Write::delete_at(POD.of(pod), pod.uid(), None));
                set_aside(config, observed, &copy, (&original, replaced)).into_iter().chain(stop).collect()
            }
        };
        decision.is_busy = true;
        match decision.try_write(observed, writes) {
            Some(failure) => obstacle = Some(failure.to_string()),
            None => obstacle = obstacle.or(Some(format!("the PVC {original} is getting its new volume"))),
        }
    }
    Ok(obstacle)
}

/// A PVC that asks for the PV of `holder`.
fn successor(holder: &PersistentVolumeClaim, metadata: ObjectMeta) -> PersistentVolumeClaim {
    let PersistentVolumeClaimSpec { access_modes, resources, storage_class_name, volume_mode, volume_name, .. } =
        holder.spec.clone().unwrap_or_default();
    let spec = PersistentVolumeClaimSpec {
        access_modes,
        resources,
        storage_class_name,
        volume_mode,
        volume_name,
        ..default()
    };
    PersistentVolumeClaim { metadata, spec: Some(spec), status: None }
}

/// The last two writes of a move.
fn hand_over(holder: &PersistentVolumeClaim, to: &Key) -> Vec<Write> {
    let claim = json!({"namespace": to.namespace, "name": to.name, "uid": null, "resourceVersion": null});
    let bind = |pv| Write::patch(PV.at("", pv), json!({"spec": {"claimRef": claim}}));
    volume_name(holder).map(bind).into_iter().chain([Write::delete(holder, None)]).collect()
}

/// It is marked as of an earlier etcd, so that the syncer never deletes it for want of an original.
fn create_copy(config: &Config<'_>, new: &PersistentVolumeClaim, original: &Key, key: &Key) -> Write {
    let uid = new.annotation(names::UID).unwrap_or_default();
    let metadata = ObjectMeta { labels: Some(config.cost_labels(WORKLOADS)), ..default() };
    let metadata = metadata.with_labels([(names::NAMESPACE, &original.namespace)]);
    let metadata =
        metadata.with_annotations([(names::NAME, &*original.name), (names::KIND, PVC.kind), (names::UID, uid)]);
    let mut copy = PVC.keyed(key).object(json!(successor(new, metadata)));
    copy.set_annotation(FOR_FILE, new.label(FOR_FILE));
    if let Some(mark) = epoch::mark(&copy) {
        merge(&mut copy, &mark);
    }
    Write::new(PVC.keyed(key), Verb::Create, copy)
}

fn set_aside(
    config: &Config<'_>,
    observed: &Observed<'_>,
    copy: &PersistentVolumeClaim,
    (original, file): (&Key, &str),
) -> Vec<Write> {
    let key = config.names.in_workloads(HostName::beside(original, &format!("replaced/{file}")).as_str());
    let is_lost = copy.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Lost"));
    if copy.is_terminating() {
        Vec::new()
    } else if observed.has::<PersistentVolumeClaim>(&key) {
        hand_over(copy, &key)
    } else if is_lost || volume_name(copy).is_none() {
        vec![Write::delete(copy, None)]
    } else {
        let uid = copy.annotation(names::UID).unwrap_or_default();
        let metadata = marked(config.metadata(VOLUMES, key.clone()), file, original, uid);
        let kept = successor(copy, metadata.with_annotations([(FILLED, "true")]));
        [vec![Write::create(&kept)], hand_over(copy, &key)].concat()
    }
}
