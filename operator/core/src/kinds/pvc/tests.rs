use super::state::UNUSED;
use super::*;
use crate::kinds::pv;
use crate::resource::Address;
use crate::sync::{Action, Plan};
use crate::testing::{STORE, World};

#[test]
fn the_tenant_owns_the_unused_condition_of_a_pvc() {
    let conditions = |unused: &str| json!({"conditions": [{"type": UNUSED, "status": unused}, {"type": "Resizing"}]});
    let pvc = json!({"status": conditions("True")});
    assert_eq!(with_tenants_conditions(&pvc, conditions("False")), pvc["status"]);
    assert_eq!(with_tenants_conditions(&json!({}), conditions("False")), json!({"conditions": [{"type": "Resizing"}]}));
}

#[test]
fn every_field_of_a_pvc_is_classified() {
    fields::assert_classified::<k8s_openapi::api::core::v1::PersistentVolumeClaimSpec>(TABLE, "spec");
}

fn key() -> Key {
    Key::new("shop", "data")
}

fn copy_address(world: &World) -> Address {
    world.context().copy_address(PVC, &key())
}

fn bound(uid: &str, volume: &str, size: &str) -> Value {
    PVC.keyed(&key()).object(json!({
        "metadata": {"uid": uid, "annotations": {BOUND: "yes"}},
        "spec": {"storageClassName": "fast", "volumeName": volume, "resources": {"requests": {"storage": size}}},
        "status": {"phase": "Bound", "capacity": {"storage": size}},
    }))
}

/// The tenant has the PVC of a backup, and the host the copy of the one that the tenant had until the restore.
fn restored(backed_up: Value, latest: &Value) -> World {
    let mut world = World::new();
    world.put(Side::Tenant, &NAMESPACE.at("", "shop"), json!({}));
    for side in [Side::Host, Side::Tenant] {
        world.put(side, &STORAGE_CLASS.at("", "fast"), json!({"allowVolumeExpansion": true}));
    }
    let (mut held, address) = (copy::blank(&world.context(), PVC, latest), copy_address(&world));
    merge(&mut held, &latest.pick(&["spec"]));
    held.unset("spec.volumeName");
    let mut held = crate::patch::recorded(held);
    merge(&mut held, &latest.pick(&["spec.volumeName", "status"]));
    held.set_annotation(names::STORE, "before-restore");
    world.put(Side::Host, &address, held);
    let volume = json!({
        "metadata": {"uid": latest.text("spec.volumeName")},
        "spec": {"claimRef": {"namespace": address.key.namespace, "name": address.key.name}},
    });
    world.put(Side::Host, &PV.at("", latest.text("spec.volumeName")), volume);
    world.put(Side::Tenant, &PVC.keyed(&key()), backed_up);
    world
}

/// Applies the PVC's patches until its plan has none, and returns that plan.
fn settle(world: &mut World) -> Plan {
    for _ in 0..5 {
        let plan = world.plan(&kind(), &key());
        if plan.chains.is_empty() {
            world.facts.clone_from(&plan.facts);
            return plan;
        }
        for Action { side, address, verb } in plan.chains.into_iter().flatten() {
            let Verb::Merge(patch) = verb else { panic!("{address} gets {verb:?}") };
            merge(world.objects.get_mut(&(side, PVC.keyed(&address.key))).unwrap(), &patch);
        }
    }
    panic!("the plan keeps writing")
}

fn original(world: &mut World) -> &mut Value {
    world.objects.get_mut(&(Side::Tenant, PVC.keyed(&key()))).unwrap()
}

fn held(world: &World) -> Value {
    world.objects[&(Side::Host, copy_address(world))].clone()
}

#[test]
fn a_restored_pvc_that_is_about_to_go_leaves_a_newer_pvcs_volume_on_the_host() {
    let deleted = json!({"metadata": {"deletionTimestamp": "2027-01-01T00:00:00Z"}});
    let owned = json!({"metadata": {"ownerReferences": [POD.owner("web", "pod-uid", true)]}});
    for (of_pvc, of_namespace) in [(&deleted, &json!({})), (&owned, &json!({})), (&json!({}), &deleted)] {
        let mut world = restored(bound("old", "pv1", "1Gi"), &bound("new", "pv2", "1Gi"));
        merge(original(&mut world), of_pvc);
        world.put(Side::Tenant, &NAMESPACE.at("", "shop"), of_namespace.clone());
        assert_eq!(world.writes(&kind(), &key()), [""; 0]);

        world.objects.remove(&(Side::Tenant, PVC.keyed(&key())));
        assert_eq!(settle(&mut world).facts, [(Topic::KeptClaims, json!("shop/data"))]);
    }
}

#[test]
fn a_volume_that_a_namespaces_restore_has_abandoned_is_adopted_by_its_pvc_or_else_deleted() {
    let mut world = restored(bound("new", "pv1", "1Gi"), &bound(names::ABANDONED, "pv1", "1Gi"));
    settle(&mut world);
    assert_eq!(held(&world).annotation(names::UID), Some("new"));

    for (uid, deletions) in [(names::ABANDONED, 1), (names::UNADOPTED, 0)] {
        let mut world = restored(bound("new", "pv1", "1Gi"), &bound(uid, "pv1", "1Gi"));
        world.objects.remove(&(Side::Tenant, PVC.keyed(&key())));
        let writes = world.writes(&kind(), &key());
        assert_eq!(writes.len(), deletions, "{uid}");
        assert!(writes.iter().all(|write| write.to_lowercase().contains("delete")), "{writes:?}");
    }
}

#[test]
fn a_restored_pvc_takes_the_size_that_its_volume_has_grown_to() {
    let mut world = restored(bound("same", "pv1", "1Gi"), &bound("same", "pv1", "2Gi"));
    settle(&mut world);
    assert_eq!(request(&held(&world)), "2Gi");
    assert_eq!(held(&world).annotation(names::STORE), Some(STORE));
    assert_eq!(request(original(&mut world)), "2Gi");
}

#[test]
fn a_restore_changes_no_spec_of_a_recreated_pvcs_copy_and_a_later_expansion_does() {
    for size in ["1Gi", "4Gi"] {
        let mut latest = bound("new", "pv2", size);
        latest.set("spec.storageClassName", "slow");
        latest.set("spec.dataSource", json!({"kind": PVC.kind, "name": "other"}));
        let mut world = restored(bound("old", "pv1", "2Gi"), &latest);
        assert_eq!(world.plan(&kind(), &key()).events[0]["reason"], "Adopted");
        settle(&mut world);
        assert_eq!(held(&world)["spec"], latest["spec"]);
        assert_eq!(original(&mut world).text("status.capacity.storage"), size);

        original(&mut world).set("spec.resources.requests.storage", "8Gi");
        settle(&mut world);
        assert_eq!(request(&held(&world)), "8Gi");
    }
}

#[test]
fn an_expansion_that_is_not_done_can_be_taken_back() {
    let mut latest = bound("same", "pv1", "1Gi");
    latest.set("spec.resources.requests.storage", "9Gi");
    let mut world = restored(latest.clone(), &latest);
    settle(&mut world);
    original(&mut world).set("spec.resources.requests.storage", "2Gi");
    settle(&mut world);
    assert_eq!(request(&held(&world)), "2Gi");
}

#[test]
fn the_pv_that_a_restored_pvc_names_is_replaced_by_a_mirror_of_the_volume_that_it_has_now() {
    let (mut world, address) = (restored(bound("old", "pv1", "1Gi"), &bound("new", "pv2", "1Gi")), PV.at("", "pv1"));
    // The earlier volume is retained on the host, and still names the copy.
    let mut retained = world.objects[&(Side::Host, PV.at("", "pv2"))].clone();
    retained.set("metadata.uid", "pv1");
    world.put(Side::Tenant, &address, names::marked(json!({"status": {"phase": "Bound"}}), &retained));
    world.put(Side::Host, &address, retained);
    settle(&mut world);

    assert_eq!(world.writes(&pv::kind(), &address.key), ["tenant merge PersistentVolume/status"]);
    let place = (Side::Tenant, address.clone());
    world.objects.get_mut(&place).unwrap().set("status.phase", "Released");
    assert_eq!(world.writes(&pv::kind(), &address.key), ["tenant delete PersistentVolume"]);
    world.objects.remove(&place);
    world.create_planned(&pv::kind(), &address.key);
    assert_eq!(world.objects[&place].text("spec.csi.volumeHandle"), "pv2");
    assert_eq!(world.objects[&place].text("spec.claimRef.uid"), "old");
}

#[test]
fn a_bound_pvc_with_no_copy_is_lost_and_reported() {
    let mut world = World::new();
    world.put(Side::Tenant, &PVC.keyed(&key()), bound("old", "pv1", "1Gi"));
    assert_eq!(settle(&mut world).facts, [(Topic::LostClaims, json!("shop/data"))]);
    assert_eq!(original(&mut world).text("status.phase"), "Lost");
}

#[test]
fn a_pvc_of_a_class_that_only_the_tenant_has_is_told_that_nothing_provisions_it() {
    let mut world = World::new();
    world.put(Side::Tenant, &STORAGE_CLASS.at("", "mine"), json!({"provisioner": "example.com/mine"}));
    world.put(Side::Tenant, &PVC.keyed(&key()), json!({"spec": {"storageClassName": "mine"}}));
    let plan = world.plan(&kind(), &key());
    assert!(plan.chains.is_empty() && plan.events[0].text("message").contains("only in the tenant"), "{plan:?}");

    world.put(Side::Host, &STORAGE_CLASS.at("", "mine"), json!({}));
    world.create_planned(&kind(), &key());
    assert!(world.plan(&kind(), &key()).events[0].text("message").contains("the host uses its own"));
}

#[test]
fn the_annotation_that_names_a_storage_class_is_obeyed() {
    let mut world = World::new();
    world.put(Side::Tenant, &PVC.keyed(&key()), json!({"spec": {}})).set_annotation(LEGACY_CLASS, "slow");
    world.create_planned(&kind(), &key());
    assert_eq!(held(&world).text("spec.storageClassName"), "slow");
    assert!(settle(&mut world).events.is_empty());
}

#[test]
fn an_annotation_that_the_hosts_provisioner_would_read_is_reported_and_a_tools_is_not() {
    let parameters =
        json!({"secret": "${pvc.annotations['example.com/key']}", "path": "${.PVC.annotations.nfs.io/path}"});
    for (annotation, is_reported) in [
        ("ebs.csi.aws.com/iops", true),
        ("example.com/key", true),
        ("nfs.io/path", true),
        ("example.com/note", true),
        ("helm.sh/resource-policy", false),
        ("argocd.argoproj.io/sync-options", false),
        ("kubectl.kubernetes.io/last-applied-configuration", false),
        ("volume.kubernetes.io/storage-provisioner", false),
    ] {
        let mut world = World::new();
        world.put(Side::Host, &STORAGE_CLASS.at("", "fast"), json!({"parameters": parameters}));
        let fields = json!({"spec": {"storageClassName": "fast"}});
        world.put(Side::Tenant, &PVC.keyed(&key()), fields).set_annotation(annotation, "x");
        world.create_planned(&kind(), &key());
        let events = world.plan(&kind(), &key()).events;
        assert_eq!(events.len(), usize::from(is_reported), "{annotation}");
        assert!(events.iter().all(|event| event.text("message").contains(annotation)), "{events:?}");
        world.settings.allowed_annotations.push(annotation.into());
        assert!(world.plan(&kind(), &key()).events.is_empty(), "{annotation}");
    }
}
