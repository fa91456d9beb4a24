use super::*;
use crate::kinds::pvc;
use crate::selector::Selector;
use crate::sync::{Plan, copy};
use crate::testing::World;
use crate::volumes::{NO_PVC, POLICY, Request};

fn key() -> Key {
    Key::new("", "pv1")
}

/// The host has a PV whose copy was in `namespace` and is gone, and the tenant a mirror of it.
fn released(namespace: Option<&str>, policy: &str) -> World {
    let mut world = World::new();
    let namespace = namespace.map_or(world.settings.id.to_string(), str::to_owned);
    let claim_ref = json!({"namespace": namespace, "name": "copy", "uid": "copy-uid"});
    let spec = json!({"claimRef": claim_ref, "persistentVolumeReclaimPolicy": policy});
    let host = world.put(Side::Host, &PV.keyed(&key()), json!({"metadata": {"uid": "pv-uid"}, "spec": spec})).clone();
    let claim_ref = json!({"namespace": "shop", "name": "data", "uid": "pvc-uid"});
    let mut mirror = crate::patch::recorded(shown::show(&mut world.context(), None, &host, claim_ref));
    mirror.set("status.phase", "Released");
    world.put(Side::Tenant, &PV.keyed(&key()), mirror);
    world
}

fn pv(world: &mut World, side: Side) -> &mut Value {
    world.objects.get_mut(&(side, PV.keyed(&key()))).unwrap()
}

fn requests(plan: &Plan) -> Vec<Request> {
    let fact = plan.facts.iter().find(|(topic, _)| *topic == Topic::VolumeRequests);
    fact.map(|(_, fact)| serde_json::from_value(fact.clone()).unwrap()).unwrap_or_default()
}

#[test]
fn a_mirror_outlives_its_pvc_only_if_the_host_retains_the_pv_for_this_tenant() {
    assert_eq!(released(None, "Retain").writes(&kind(), &key()), [""; 0]);
    for world in [released(None, "Delete"), released(Some("another"), "Retain")] {
        assert_eq!(world.writes(&kind(), &key()), ["tenant delete PersistentVolume"]);
    }
}

#[test]
fn the_hosts_claim_ref_follows_the_mirrors_and_is_never_removed() {
    let mut world = released(None, "Retain");
    pv(&mut world, Side::Tenant).unset("spec.claimRef");
    assert_eq!(requests(&world.plan(&kind(), &key())), []);

    pv(&mut world, Side::Tenant).set("spec.claimRef", json!({"namespace": "shop", "name": "next"}));
    let copy = world.context().copy_address(PVC, &Key::new("shop", "next")).key;
    assert_eq!(requests(&world.plan(&kind(), &key())), [Request::Reserve { pv: "pv1".into(), pvc: copy.name.clone() }]);
    pv(&mut world, Side::Host).set("spec.claimRef", json!({"namespace": copy.namespace, "name": copy.name}));
    assert_eq!(requests(&world.plan(&kind(), &key())), []);

    pv(&mut world, Side::Tenant).unset("spec.claimRef");
    assert_eq!(requests(&world.plan(&kind(), &key())), [Request::Reserve { pv: "pv1".into(), pvc: NO_PVC.into() }]);
}

#[test]
fn a_pvc_gets_a_copy_that_names_the_hosts_pv_only_once_that_is_reserved_for_it() {
    let (mut world, data) = (released(None, "Retain"), Key::new("shop", "data"));
    world.put(Side::Tenant, &PVC.keyed(&data), json!({"metadata": {"uid": "pvc-uid"}, "spec": {"volumeName": "pv1"}}));
    let copy = world.context().copy_address(PVC, &data);
    for (namespace, is_copied) in [("another", false), (copy.key.namespace.as_str(), true)] {
        pv(&mut world, Side::Host).set("spec.claimRef", json!({"namespace": namespace, "name": copy.key.name}));
        world.create_planned(&pvc::kind(), &data);
        let named = world.objects.get(&(Side::Host, copy.clone())).map(|copy| copy.text("spec.volumeName"));
        assert_eq!(named, is_copied.then_some("pv1"));
    }
}

#[test]
fn a_listed_pv_is_mirrored_only_while_it_is_unclaimed_and_selected() {
    let mut world = World::new();
    world.settings.bounds.offered_volumes = Some(Selector::equal_to(&json!({"for": "dev"})));
    world.facts.push((Topic::Use(PV.kind, key()), json!("7")));
    for (cluster, claim_ref, writes) in [("dev", Value::Null, 1), ("prod", Value::Null, 0), ("dev", json!({}), 0)] {
        world.put(Side::Host, &PV.keyed(&key()), json!({"spec": {"claimRef": claim_ref}})).set_label("for", cluster);
        assert_eq!(world.writes(&kind(), &key()).len(), writes);
    }
}

#[test]
fn a_copy_stays_until_the_host_has_the_retain_that_the_tenant_has_set() {
    let (mut world, data) = (released(None, "Delete"), Key::new("shop", "data"));
    world.settings.bounds.allow_retain = true;
    let address = world.context().copy_address(PVC, &data);
    let mut held = copy::blank(&world.context(), PVC, &PVC.keyed(&data).object(json!({})));
    held.set("spec.volumeName", "pv1");
    world.put(Side::Host, &address, held);
    let deleted = ["host delete PersistentVolumeClaim"];
    assert_eq!(world.writes(&pvc::kind(), &data), deleted);

    pv(&mut world, Side::Tenant).set(POLICY, "Retain");
    assert_eq!(world.writes(&pvc::kind(), &data), [""; 0]);
    assert_eq!(
        requests(&world.plan(&kind(), &key())),
        [Request::Reclaim { pv: "pv1".into(), policy: "Retain".into() }]
    );
    pv(&mut world, Side::Host).set(POLICY, "Retain");
    assert_eq!(world.writes(&pvc::kind(), &data), deleted);
}
