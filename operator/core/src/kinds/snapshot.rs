//! VolumeSnapshots of the tenant's PVCs, taken by the host.

use serde_json::{Value, json};

use super::pvc::own::has_own_pv;
use super::{definition, host_classes};
use crate::json::{Json, merge};
use crate::names;
use crate::resource::{Key, PVC, Resource, STORAGE_CLASS};
use crate::sync::copy::{self, Translation};
use crate::sync::{Context, Kind, Side, annotations, mirror};

pub const SNAPSHOT: Resource = Resource::new("snapshot.storage.k8s.io/v1", "VolumeSnapshot", "volumesnapshots");
pub const CLASS: Resource = Resource::new("snapshot.storage.k8s.io/v1", "VolumeSnapshotClass", "volumesnapshotclasses");
const SOURCE: &str = "spec.source.persistentVolumeClaimName";
const CLASS_NAME: &str = "volumeSnapshotClassName";
const TAKEN: &str = "status.boundVolumeSnapshotContentName";
pub(super) const FOREIGN_CONTENT: &str =
    "spec.source.volumeSnapshotContentName is not supported in a tenant: the contents are the host's";
const GONE: &str = "the snapshot is gone from the host, and taking it again would give other data";
const OWN_PV: &str = "only the host takes snapshots, and the PV of this snapshot's PVC is the tenant's own";
const NAME_TAKEN: &str = "the host keeps another snapshot of this name, which etcd no longer has. Once this \
                          VolumeSnapshot is deleted, a PVC can name the kept one as its dataSource";

pub fn kinds() -> [Kind; 2] {
    let classes = mirror::kind_with_advice(
        CLASS,
        |cx, class| Some(host_classes::shown(cx, CLASS, class, &["driver", "deletionPolicy"])),
        |cx, class| host_classes::own_class(cx, CLASS, class),
    );
    [Kind::copied(SNAPSHOT, plan), classes]
}

fn plan(cx: &mut Context<'_>, key: &Key) {
    if !definition::is_shared(cx, SNAPSHOT) {
        return;
    }
    let (original, copy) = pair(cx, key);
    match (original, copy) {
        (None, Some(copy)) if is_inherited(cx, &copy) => {}
        (Some(original), Some(copy)) if is_anothers(cx, &copy, &original) => fail(cx, &original, NAME_TAKEN),
        (Some(original), None) if original.has(TAKEN) => fail(cx, &original, GONE),
        (Some(original), None) if is_of_own_pv(cx, &original) => fail(cx, &original, OWN_PV),
        (Some(original), None) if lacks_class(cx, &original) => {
            let class = original["spec"].text(CLASS_NAME);
            fail(cx, &original, &format!("the host has no VolumeSnapshotClass {class:?}"));
        }
        _ => {
            if let Some((original, copy)) = copy::keep(cx, SNAPSHOT, key, translate) {
                let status = copy::status(cx, &original, &copy);
                mirror::set_status(cx, SNAPSHOT, &original, &status);
            }
        }
    }
}

fn pair(cx: &Context<'_>, key: &Key) -> (Option<Value>, Option<Value>) {
    (cx.get(Side::Tenant, &SNAPSHOT.keyed(key)), cx.get(Side::Host, &cx.copy_address(SNAPSHOT, key)))
}

/// Like a PVC, a snapshot from before etcd lost its data was never deleted by a user.
fn is_inherited(cx: &Context<'_>, copy: &Value) -> bool {
    copy.annotation(names::STORE) != Some(cx.store)
}

/// Unlike a PVC, a snapshot adopts nothing: it would stand for the data of another time.
fn is_anothers(cx: &Context<'_>, copy: &Value, original: &Value) -> bool {
    is_inherited(cx, copy) && !copy::is_copy_of(copy, original)
}

/// The host has no copy of such a PVC, or under that name the kept copy of another.
fn is_of_own_pv(cx: &Context<'_>, snapshot: &Value) -> bool {
    cx.get(Side::Tenant, &PVC.at(snapshot.namespace(), snapshot.text(SOURCE))).is_some_and(|pvc| has_own_pv(&pvc))
}

/// The host's snapshot controller does not notice when such a snapshot is deleted. It would leave its finalizer on the
/// PVC's copy, where the tenant cannot remove it.
fn lacks_class(cx: &Context<'_>, snapshot: &Value) -> bool {
    let name = snapshot["spec"].text(CLASS_NAME);
    !name.is_empty() && cx.get(Side::Host, &CLASS.at("", name)).is_none()
}

fn fail(cx: &mut Context<'_>, snapshot: &Value, message: &str) {
    cx.warn(SNAPSHOT, snapshot, "Unsupported", message);
    let mut status = snapshot["status"].clone();
    merge(&mut status, &json!({"readyToUse": false, "error": {"message": message}}));
    mirror::set_status(cx, SNAPSHOT, snapshot, &status);
}

/// Refuses to fill a PVC from a restored snapshot whose name stands for a newer one on the host.
pub(super) fn check_source(cx: &Context<'_>, key: &Key) -> Result<(), String> {
    match pair(cx, key) {
        (Some(original), Some(copy)) if original.has(TAKEN) && is_anothers(cx, &copy, &original) => {
            Err(format!("the VolumeSnapshot {} cannot be used: {NAME_TAKEN}", key.name))
        }
        _ => Ok(()),
    }
}

fn translate(cx: &mut Context<'_>, snapshot: &Value, mut copy: Value) -> Translation {
    if !snapshot.has(SOURCE) {
        return Err(FOREIGN_CONTENT.into());
    }
    copy.set("spec", snapshot["spec"].pick(&["source.persistentVolumeClaimName", "volumeSnapshotClassName"]));
    if !snapshot["spec"].has(CLASS_NAME) {
        let held = copy::held(cx, SNAPSHOT, snapshot);
        let class = held.map_or_else(|| default_class(cx, snapshot), |held| held["spec"][CLASS_NAME].clone());
        copy.map_mut("spec").insert(CLASS_NAME.to_owned(), class);
    }
    let class = cx.get(Side::Host, &CLASS.at("", copy["spec"].text(CLASS_NAME))).unwrap_or_default();
    annotations::warn_of_dropped_from_storage(cx, SNAPSHOT, snapshot, &class);
    copy.visit(SOURCE, &mut |name| copy::rename(snapshot.namespace(), name));
    Ok(Some(copy))
}

/// The name of the tenant's default among the host's classes for the PVC's driver. Without one, the host chooses.
fn default_class(cx: &Context<'_>, snapshot: &Value) -> Value {
    let pvc = cx.get(Side::Tenant, &PVC.at(snapshot.namespace(), snapshot.text(SOURCE))).unwrap_or_default();
    let storage = cx.get(Side::Tenant, &STORAGE_CLASS.at("", pvc.text("spec.storageClassName"))).unwrap_or_default();
    let is_default = |class: &&Value| {
        mirror::is_mirror(class)
            && class["driver"] == storage["provisioner"]
            && class.annotation(host_classes::DEFAULT_SNAPSHOT_CLASS) == Some("true")
    };
    json!(cx.view().list(Side::Tenant, CLASS, "").iter().find(is_default).map(Json::name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::{Topic, Verb};
    use crate::testing::World;

    fn key() -> Key {
        Key::new("shop", "monday")
    }

    fn world_with(fields: Value) -> World {
        let mut world = World::new();
        world.facts.push((Topic::Shared("volumesnapshots.snapshot.storage.k8s.io".into()), json!(["v1"])));
        world.put(Side::Tenant, &SNAPSHOT.keyed(&key()), fields).set(SOURCE, "data");
        world
    }

    #[test]
    fn a_snapshot_of_an_own_pv_fails_and_gets_no_copy() {
        let (mut world, [kind, _]) = (world_with(json!({})), kinds());
        let annotations = json!({"pv.kubernetes.io/bind-completed": "yes", "sublet.dev/own-volume": "true"});
        world.put(Side::Tenant, &PVC.at("shop", "data"), json!({"metadata": {"annotations": annotations}}));
        assert_eq!(world.writes(&kind, &key()), ["tenant merge VolumeSnapshot/status"]);
        assert_eq!(world.plan(&kind, &key()).events[0]["message"], OWN_PV);
    }

    #[test]
    fn a_snapshot_gets_no_copy_until_the_host_has_its_class() {
        let (mut world, [kind, _]) = (world_with(json!({"spec": {CLASS_NAME: "nope"}})), kinds());
        assert_eq!(world.writes(&kind, &key()), ["tenant merge VolumeSnapshot/status"]);
        assert!(world.plan(&kind, &key()).events[0].text("message").contains("no VolumeSnapshotClass \"nope\""));
        world.put(Side::Host, &CLASS.at("", "nope"), json!({}));
        assert_eq!(world.writes(&kind, &key()), ["host create VolumeSnapshot"]);
    }

    #[test]
    fn a_snapshot_gets_the_tenants_default_class_for_its_driver_and_keeps_it() {
        let (mut world, [kind, _]) = (world_with(json!({})), kinds());
        world.put(Side::Tenant, &PVC.at("shop", "data"), json!({"spec": {"storageClassName": "fast"}}));
        world.put(Side::Tenant, &STORAGE_CLASS.at("", "fast"), json!({"provisioner": "disk"}));
        for (name, driver) in [("files", "file"), ("nightly", "disk")] {
            let class =
                world.put(Side::Tenant, &CLASS.at("", name), names::marked(json!({"driver": driver}), &json!({})));
            class.set_annotation(host_classes::DEFAULT_SNAPSHOT_CLASS, "true");
        }
        world.create_planned(&kind, &key());
        assert_eq!(pair(&world.context(), &key()).1.unwrap()["spec"][CLASS_NAME], "nightly");
        world.objects.remove(&(Side::Tenant, CLASS.at("", "nightly")));
        assert_eq!(world.writes(&kind, &key()), [""; 0]);
    }

    #[test]
    fn an_annotation_for_the_hosts_driver_is_reported_and_a_tools_is_not() {
        let [kind, _] = kinds();
        for (annotation, events) in [("csi.hpe.com/description", 1), ("key", 1), ("helm.sh/hook", 0)] {
            let mut world =
                world_with(json!({"metadata": {"annotations": {annotation: "x"}}, "spec": {CLASS_NAME: "fast"}}));
            let parameters = json!({"secret": "${volumesnapshot.annotations['key']}"});
            world.put(Side::Host, &CLASS.at("", "fast"), json!({"parameters": parameters}));
            assert_eq!(world.plan(&kind, &key()).events.len(), events, "{annotation}");
        }
    }

    #[test]
    fn a_restored_snapshot_that_is_gone_or_was_taken_again_is_not_ready_and_the_newer_one_is_kept() {
        let status = json!({"readyToUse": true, "boundVolumeSnapshotContentName": "content"});
        let mut world = world_with(json!({"metadata": {"uid": "old"}, "status": status}));
        let [kind, _] = kinds();
        let failure = |world: &World| {
            assert_eq!(world.writes(&kind, &key()), ["tenant merge VolumeSnapshot/status"]);
            let plan = world.plan(&kind, &key());
            let Verb::Merge(patch) = &plan.chains[0][0].verb else { panic!("{plan:?}") };
            assert_eq!(patch.at("status.readyToUse"), false);
            patch.text("status.error.message").to_owned()
        };
        assert_eq!(failure(&world), GONE);

        let newer = SNAPSHOT.keyed(&key()).object(json!({"metadata": {"uid": "new"}}));
        let (held, address) =
            (copy::blank(&world.context(), SNAPSHOT, &newer), world.context().copy_address(SNAPSHOT, &key()));
        world.put(Side::Host, &address, held).set_annotation(names::STORE, "before-restore");
        assert_eq!(failure(&world), NAME_TAKEN);
        assert!(check_source(&world.context(), &key()).is_err());

        world.objects.remove(&(Side::Tenant, SNAPSHOT.keyed(&key())));
        assert_eq!(world.writes(&kind, &key()), [""; 0]);
        assert_eq!(check_source(&world.context(), &key()), Ok(()));
    }
}
