use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::VIRTUAL_CLUSTER;

use super::world::{World, condition, pool};
use crate::pools::template::check;

fn from_backup() -> Value {
    let backups = json!({"restore": {"file": "f.sublet"}, "restoreNamespace": {"file": "g.sublet", "name": "shop"}});
    let spec = json!({"backups": backups, "controlPlane": {"keyGenerations": {"encryption": 1}}});
    json!({"size": 1, "template": {"spec": spec}})
}

/// A pool whose spare is Ready, and is through with all but this step.
async fn with_step(type_: &str, reason: &str) -> World {
    let world = World::new(from_backup(), json!({}));
    world.reconcile().await;
    let spare = world.spares().remove(0);
    let conditions = ["Ready", "Restored", "EncryptionKeyRotated", "NamespaceRestored"]
        .map(|one| condition(one, one != type_, if one == type_ { reason } else { "Ready" }));
    let status = json!({"observedGeneration": spare.int("metadata.generation"), "conditions": conditions});
    world.api.put(&VIRTUAL_CLUSTER.of(&spare), json!({"status": status}));
    world.reconcile().await;
    world
}

#[tokio::test(start_paused = true)]
async fn a_spare_from_a_backup_is_ready_only_when_every_step_is_done() {
    with_step("", "").await.assert_ready(&pool(), "Ready", "1 of 1");
    for (type_, reason, of_pool) in [
        ("Restored", "Replacing", "Filling"),
        ("Restored", "BackupRefused", "SpareBroken"),
        ("EncryptionKeyRotated", "Trusting", "Filling"),
        ("NamespaceRestored", "Restoring", "Filling"),
        ("NamespaceRestored", "PartlyRestored", "SpareBroken"),
    ] {
        let world = with_step(type_, reason).await;
        world.assert_ready(&pool(), of_pool, reason);
        assert_eq!(world.counts()[0], 0, "{reason}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_spare_has_nothing_to_save_before_its_restore() {
    assert!(with_step("", "").await.spares()[0].is("spec.backups.restore.skipSave"));
}

#[test]
fn a_template_that_restores_into_an_ephemeral_etcd_is_refused() {
    let mut spec = from_backup();
    assert_eq!(check(&serde_json::from_value(spec.clone()).unwrap()), Ok(()));
    spec.set("template.spec.controlPlane.storage.ephemeral", true);
    assert!(check(&serde_json::from_value(spec).unwrap()).unwrap_err().contains("ephemeral"));
}
