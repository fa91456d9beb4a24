use super::*;
use crate::json::merge;
use crate::kinds::{pv, pvc};
use crate::names;
use crate::resource::NAMESPACE;
use crate::sync::Action;
use crate::testing::World;

fn key() -> Key {
    Key::new("shop", "data")
}

fn put_pv(world: &mut World, name: &str, changes: &Value) {
    let mut fields = json!({"spec": {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "2Gi"},
        "storageClassName": "manual",
        "csi": {"driver": "example.com", "volumeHandle": name},
    }});
    merge(&mut fields, changes);
    world.put(Side::Tenant, &PV.at("", name), fields);
    gather_facts(world);
}

fn gather_facts(world: &mut World) {
    let pvs = world.objects.keys().filter(|(_, address)| address.resource == PV);
    let facts: Vec<_> = pvs.flat_map(|(_, address)| world.plan(&pv::kind(), &address.key).facts).collect();
    world.facts = facts;
}

fn with_pvc(changes: &Value) -> World {
    let mut fields = json!({
        "metadata": {"uid": "pvc-uid"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, "storageClassName": "manual"},
    });
    merge(&mut fields, changes);
    let mut world = World::new();
    world.put(Side::Tenant, &NAMESPACE.at("", "shop"), json!({}));
    world.put(Side::Tenant, &PVC.keyed(&key()), fields);
    world
}

/// Applies the plans of the PVC and the PVs until they are quiet. They may only patch, and only in the tenant.
fn settle(world: &mut World) {
    for _ in 0..8 {
        gather_facts(world);
        let mut chains = world.plan(&pvc::kind(), &key()).chains;
        for (_, address) in world.objects.keys().filter(|(_, address)| address.resource == PV) {
            chains.extend(world.plan(&pv::kind(), &address.key).chains);
        }
        if chains.is_empty() {
            return;
        }
        for Action { side, address, verb } in chains.into_iter().flatten() {
            let (Side::Tenant, Verb::Merge(patch)) = (side, &verb) else { panic!("{address} gets {verb:?}") };
            merge(world.objects.get_mut(&(side, address.resource.keyed(&address.key))).unwrap(), patch);
        }
    }
    panic!("the plans keep writing")
}

fn pvc_of(world: &mut World) -> &mut Value {
    world.objects.get_mut(&(Side::Tenant, PVC.keyed(&key()))).unwrap()
}

fn pv_of<'a>(world: &'a mut World, name: &str) -> &'a mut Value {
    world.objects.get_mut(&(Side::Tenant, PV.at("", name))).unwrap()
}

fn copy_of(world: &mut World) -> &mut Value {
    let address = world.context().copy_address(PVC, &key());
    world.objects.get_mut(&(Side::Host, address)).unwrap()
}

#[test]
fn a_pvc_gets_the_pv_that_it_names_or_is_reserved_or_selects_or_else_the_smallest() {
    let (none, reserved) = (json!({}), json!({"spec": {"claimRef": {"namespace": "shop", "name": "data"}}}));
    for (of_pvc, of_large, expected) in [
        (json!({}), &none, "small"),
        (json!({"spec": {"volumeName": "large"}}), &none, "large"),
        (json!({"spec": {"selector": {"matchLabels": {"size": "large"}}}}), &none, "large"),
        (json!({"spec": {"storageClassName": "other"}}), &reserved, "large"),
    ] {
        let mut world = with_pvc(&of_pvc);
        put_pv(&mut world, "small", &none);
        put_pv(&mut world, "large", of_large);
        pv_of(&mut world, "large").set("spec.capacity.storage", "9Gi");
        pv_of(&mut world, "large").set_label("size", "large");
        settle(&mut world);
        assert_eq!(pvc_of(&mut world).text("spec.volumeName"), expected);
        assert_eq!(pvc_of(&mut world).text("status.phase"), "Bound");
        for name in ["small", "large"] {
            let phase = if name == expected { "Bound" } else { "Available" };
            assert_eq!(pv_of(&mut world, name).text("status.phase"), phase);
        }
    }
}

#[test]
fn a_pvc_is_told_why_the_pv_that_it_names_does_not_fit() {
    for (spec, fault) in [
        (json!({"capacity": {"storage": "1Mi"}}), "too small"),
        (json!({"storageClassName": "other"}), "storageClassName"),
        (json!({"volumeMode": "Block"}), "volumeMode"),
        (json!({"accessModes": ["ReadOnlyMany"]}), "accessModes"),
        (json!({"claimRef": {"namespace": "shop", "name": "data", "uid": "earlier"}}), "another PVC"),
        (json!({"csi": {"driver": MIRROR_DRIVER}}), "created in the tenant"),
    ] {
        let mut world = with_pvc(&json!({"spec": {"volumeName": "one"}}));
        put_pv(&mut world, "one", &json!({"spec": spec}));
        let plan = world.plan(&pvc::kind(), &key());
        assert!(plan.chains.is_empty() && plan.events[0].text("message").contains(fault), "{plan:?}");
    }
}

#[test]
fn a_pvc_that_names_or_selects_a_pv_of_the_host_gets_no_copy() {
    for spec in [json!({"volumeName": "theirs"}), json!({"selector": {}})] {
        let mut world = with_pvc(&json!({"spec": spec}));
        world.put(Side::Host, &PV.at("", "theirs"), json!({}));
        let plan = world.plan(&pvc::kind(), &key());
        assert!(plan.chains.is_empty() && plan.events[0]["reason"] == "FailedBinding", "{plan:?}");
    }
}

#[test]
fn a_pv_is_released_with_its_pvc_and_available_without_its_claim_ref() {
    let mut world = with_pvc(&json!({}));
    put_pv(&mut world, "one", &json!({}));
    settle(&mut world);
    world.objects.remove(&(Side::Tenant, PVC.keyed(&key())));
    settle(&mut world);
    assert_eq!(pv_of(&mut world, "one").text("status.phase"), "Released");
    pv_of(&mut world, "one").unset("spec.claimRef");
    settle(&mut world);
    assert_eq!(pv_of(&mut world, "one").text("status.phase"), "Available");
}

#[test]
fn what_the_tenant_adds_to_the_status_of_its_own_pv_and_pvc_stays() {
    let mut world = with_pvc(&json!({"status": {"conditions": [{"type": "Patched"}]}}));
    put_pv(&mut world, "one", &json!({"status": {"reason": "Patched"}}));
    settle(&mut world);
    assert!(pvc_of(&mut world).condition("Patched").is_some());
    assert_eq!(pv_of(&mut world, "one")["status"], json!({"phase": "Bound", "reason": "Patched"}));
}

#[test]
fn a_later_pv_replaces_only_a_copy_that_has_no_volume_and_will_get_none() {
    let mut waiting = with_pvc(&json!({}));
    waiting.create_planned(&pvc::kind(), &key());
    put_pv(&mut waiting, "one", &json!({}));
    assert_eq!(waiting.writes(&pvc::kind(), &key()), ["host delete PersistentVolumeClaim"]);

    let [mut provisioning, mut bound, mut just_bound] = [waiting.clone(), waiting.clone(), waiting];
    provisioning.put(Side::Host, &STORAGE_CLASS.at("", "manual"), json!({}));
    copy_of(&mut bound).set("spec.volumeName", "pv1");
    let live = copy_of(&mut bound).clone();
    just_bound.live.insert((Side::Host, PVC.of(&live)), Some(live));
    for world in [provisioning, bound, just_bound] {
        let writes = world.writes(&pvc::kind(), &key());
        assert!(writes.iter().all(|write| !write.contains("delete") && !write.ends_with("Volume")), "{writes:?}");
    }
}

#[test]
fn a_pvc_that_lost_its_host_volume_does_not_take_an_own_pv_of_that_name() {
    let mut world = with_pvc(&json!({"metadata": {"annotations": {BOUND: "yes"}}, "spec": {"volumeName": "pv1"}}));
    put_pv(&mut world, "pv1", &json!({}));
    settle(&mut world);
    assert_eq!(pvc_of(&mut world).text("status.phase"), "Lost");
    assert_eq!(pv_of(&mut world, "pv1").text("status.phase"), "Available");
}

#[test]
fn a_restored_pvc_of_an_own_pv_leaves_a_newer_pvcs_volume_on_the_host() {
    let mut world = with_pvc(&json!({"metadata": {"uid": "newer"}}));
    world.create_planned(&pvc::kind(), &key());
    copy_of(&mut world).set_annotation(names::STORE, "before-restore");
    pvc_of(&mut world).set("metadata.uid", "restored");
    pvc_of(&mut world).set("spec.volumeName", "one");
    put_pv(&mut world, "one", &json!({}));
    settle(&mut world);
    assert_eq!(pvc_of(&mut world).text("status.phase"), "Bound");
    assert_eq!(world.plan(&pvc::kind(), &key()).facts, [(Topic::KeptClaims, json!("shop/data"))]);
}

#[test]
fn a_mirror_gets_its_label_back() {
    let mut world = World::new();
    put_pv(&mut world, "pv1", &json!({"spec": {"csi": {"driver": MIRROR_DRIVER}}}));
    let plan = world.plan(&pv::kind(), &Key::new("", "pv1"));
    assert!(matches!(&plan.chains[0][0].verb, Verb::Merge(patch) if mirror::is_mirror(patch)), "{plan:?}");
}

#[test]
fn a_pv_is_offered_only_to_its_storage_class_or_its_pvc_and_a_mirror_to_none() {
    let mut world = World::new();
    put_pv(&mut world, "free", &json!({}));
    put_pv(&mut world, "mirror", &json!({"spec": {"csi": {"driver": MIRROR_DRIVER}}}));
    put_pv(&mut world, "reserved", &json!({"spec": {"claimRef": {"namespace": "shop", "name": "data"}}}));
    let expected = [(Topic::FreePvs("manual".into()), json!("free")), (Topic::ReservedPvs(key()), json!("reserved"))];
    assert_eq!(world.facts, expected);
}

#[test]
fn a_pvc_that_loses_an_annotation_keeps_its_pv() {
    for annotation in [OWN_VOLUME, BOUND] {
        let mut world = with_pvc(&json!({}));
        put_pv(&mut world, "one", &json!({}));
        settle(&mut world);
        let before = world.objects.clone();
        pvc_of(&mut world).map_mut("metadata.annotations").remove(annotation);
        assert_eq!(world.writes(&pv::kind(), &Key::new("", "one")), [""; 0]);
        settle(&mut world);
        assert_eq!(world.objects, before);
    }
}

#[test]
fn a_pvc_that_was_bound_elsewhere_gets_the_pv_that_it_names_and_that_is_reserved_for_it() {
    let mut world = with_pvc(&json!({"metadata": {"annotations": {BOUND: "yes"}}, "spec": {"volumeName": "one"}}));
    put_pv(&mut world, "one", &json!({"spec": {"claimRef": {"namespace": "shop", "name": "data"}}}));
    settle(&mut world);
    assert!(has_own_pv(pvc_of(&mut world)));
    assert_eq!(pvc_of(&mut world).text("status.phase"), "Bound");
    assert_eq!(pv_of(&mut world, "one").text("status.phase"), "Bound");
}

#[test]
fn a_clone_of_a_pvc_with_an_own_pv_is_refused() {
    let (mut world, clone) = (with_pvc(&json!({})), PVC.at("shop", "clone"));
    put_pv(&mut world, "one", &json!({}));
    settle(&mut world);
    world.put(Side::Tenant, &clone, json!({"spec": {"dataSource": {"kind": PVC.kind, "name": "data"}}}));
    let plan = world.plan(&pvc::kind(), &clone.key);
    assert!(plan.chains.is_empty() && plan.events[0].text("message").contains("cannot be cloned"), "{plan:?}");
}

#[test]
fn a_pvc_is_lost_until_its_pv_is_created_again() {
    let mut world = with_pvc(&json!({}));
    put_pv(&mut world, "one", &json!({}));
    settle(&mut world);
    world.objects.remove(&(Side::Tenant, PV.at("", "one")));
    put_pv(&mut world, "other", &json!({}));
    settle(&mut world);
    assert_eq!(pvc_of(&mut world).text("status.phase"), "Lost");
    put_pv(&mut world, "one", &json!({}));
    settle(&mut world);
    assert_eq!(pvc_of(&mut world).text("status.phase"), "Bound");
    assert_eq!(pv_of(&mut world, "other").text("status.phase"), "Available");
}
