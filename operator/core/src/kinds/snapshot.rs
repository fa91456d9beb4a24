//! VolumeSnapshots of the tenant's PVCs, taken by the host.

use serde_json::{Value, json};

use super::definition;
use crate::json::{Json, merge};
use crate::names;
use crate::resource::{Key, Resource};
use crate::sync::copy::{self, Translation};
use crate::sync::{Context, Kind, Side, mirror};

pub const SNAPSHOT: Resource = Resource::new("snapshot.storage.k8s.io/v1", "VolumeSnapshot", "volumesnapshots");
pub const CLASS: Resource = Resource::new("snapshot.storage.k8s.io/v1", "VolumeSnapshotClass", "volumesnapshotclasses");
const SOURCE: &str = "spec.source.persistentVolumeClaimName";
const TAKEN: &str = "status.boundVolumeSnapshotContentName";
const GONE: &str = "the snapshot is gone from the host, and taking it again would give other data";
const NAME_TAKEN: &str = "the host keeps another snapshot of this name, which etcd no longer has. Once this \
                          VolumeSnapshot is deleted, a PVC can name the kept one as its dataSource";

pub fn kinds() -> [Kind; 2] {
    [Kind::copied(SNAPSHOT, plan), mirror::kind(CLASS, |_, class| Some(class.pick(&["driver", "deletionPolicy"])))]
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
        _ => copy::keep_with_status(cx, SNAPSHOT, key, translate),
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

fn fail(cx: &mut Context<'_>, snapshot: &Value, message: &str) {
    cx.warn(SNAPSHOT, snapshot, "Unsupported", message);
    let mut status = snapshot["status"].clone();
    merge(&mut status, &json!({"readyToUse": false, "error": {"message": message}}));
    cx.set_status(SNAPSHOT, snapshot, &status);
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

fn translate(_: &mut Context<'_>, snapshot: &Value, mut copy: Value) -> Translation {
    if !snapshot.has(SOURCE) {
        return Err(
            "spec.source.volumeSnapshotContentName is not supported in a tenant: the contents are the host's".into()
        );
    }
    copy.set("spec", snapshot["spec"].pick(&["source.persistentVolumeClaimName", "volumeSnapshotClassName"]));
    copy.visit(SOURCE, &mut |name| copy::rename(snapshot.namespace(), name));
    Ok(Some(copy))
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
