//! A tenant that has one of everything, at each stage from its objects' creation to their end.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::json::{Json, merge};
use crate::kinds::{self, all};
use crate::names::{HostName, hash, marked};
use crate::resource::{CONFIG_MAP, DEFINITION, EVENT, Key, NODE, POD, PV, PVC, ROLE_BINDING, SECRET, SERVICE};
use crate::settings::Settings;
use crate::sharing::{IMPORT, import_parcel, mirror_parcel, pack};
use crate::sync::{Action, Kind, Plan, Side, Topic, Verb};
use crate::testing::World;

fn with_every_feature(settings: &Settings) -> Settings {
    let served = json!({"apiVersion": "example.com/v1", "kind": "Car", "plural": "cars", "namespaced": true});
    let grant = json!({
        "name": "cars.example.com",
        "references": [{"path": "spec.keys[].name", "kind": "Secret"}, {"path": "spec.papers", "kind": "Secret"}],
        "creates": [{"path": "spec.papers", "kind": "Secret"}, {"kind": "ConfigMap"}, {"kind": "Service"}],
        "selectors": [{"path": "spec.drivers"}],
        "bounds": [{"path": "spec.plates[]", "values": ["*.a.test"]}],
    });
    let roads = json!({
        "served": {"apiVersion": "example.com/v1", "kind": "Road", "plural": "roads"},
        "grant": {"name": "roads.example.com", "mirror": {}},
    });
    let mut all = json!(Settings { isolation: Some(<_>::default()), minor: 35, host_minor: 35, ..settings.clone() });
    let features = json!({
        "nodes": {"own_nodes": true, "show": "All"},
        "gateways": [{"namespace": "edge", "name": "public"}],
        "endpoint_ranges": ["192.0.2.0/24"],
        "plugins": {"notes": []},
        "cloud_identity": {},
        "device_classes": [{"name": "gpu.example.com"}],
        "pod_groups": true,
        "sharing": {"resources": [{"served": served, "grant": grant}, roads], "retired": []},
    });
    merge(&mut all, &features);
    serde_json::from_value(all).unwrap()
}

/// Plans every key that the engine would, each with the name of its kind.
pub fn plans(world: &World, kinds: &[Kind]) -> Vec<(&'static str, Plan)> {
    let mut plans = Vec::new();
    for kind in kinds {
        let mut keys: BTreeSet<_> = kind.standing.iter().cloned().collect();
        for watch in &kind.watches {
            let watched =
                world.objects.iter().filter(|((side, at), _)| (*side, at.resource) == (watch.side, watch.resource));
            keys.extend(watched.filter_map(|(_, object)| (watch.key)(object)));
        }
        keys.extend(world.facts.iter().filter_map(|(topic, _)| match topic {
            Topic::Use(used, key) if *used == kind.name => Some(key.clone()),
            _ => None,
        }));
        plans.extend(keys.iter().map(|key| (kind.name, world.plan(kind, key))));
    }
    plans
}

fn stored(mut object: Value) -> Value {
    let uid = hash(&[object.text("kind"), object.name()]);
    merge(
        &mut object,
        &json!({"metadata": {"uid": uid, "generation": 1, "creationTimestamp": "2027-01-01T00:00:00Z"}}),
    );
    object
}

fn carry_out(world: &mut World, Action { side, address, verb }: Action, outcomes: &Value) {
    let place = (side, address.resource.keyed(&address.key));
    match (verb, world.objects.get_mut(&place)) {
        (Verb::Create(binding), Some(pod)) => pod.set("spec.nodeName", binding.at("target.name").clone()),
        (Verb::Create(mut object), None) => {
            if let Some(outcome) =
                outcomes.get(address.resource.kind).filter(|_| side == Side::Host || address.resource == DEFINITION)
            {
                merge(&mut object, outcome);
            }
            world.put(side, &address, stored(object));
        }
        (Verb::Merge(patch), Some(object)) => merge(object, &patch),
        (Verb::Delete { .. }, Some(object)) => object.set("metadata.deletionTimestamp", "2027-01-15T08:00:00Z"),
        _ => {}
    }
}

/// Each is what the plans of the one before have led to, or an edit of that.
pub fn stages() -> Vec<World> {
    let (mut world, script) = (World::new(), serde_saphyr::from_str::<Value>(include_str!("objects.yaml")).unwrap());
    world.settings = with_every_feature(&world.settings);
    let (kinds, id) = (all(&world.settings), world.settings.id.to_string());
    for (side, namespace) in [(Side::Tenant, "shop"), (Side::Host, "")] {
        for object in script.items(side.name()) {
            let mut resources = kinds.iter().flat_map(|kind| &kind.watches).map(|watch| watch.resource);
            let resource = resources.rfind(|resource| object["kind"] == resource.kind).unwrap();
            let namespace = object.at("metadata.namespace").as_str().unwrap_or(namespace);
            world.put(side, &resource.at(namespace, object.name()), stored(object.clone()));
        }
    }
    let [pod, pvc] = ["web", "data"].map(|name| HostName::of(&Key::new("shop", name)).to_string());
    let subject = json!({"kind": "Pod", "name": pod, "uid": stored(POD.at(&id, &pod).object(json!({}))).uid()});
    let event = json!({"involvedObject": subject, "type": "Normal", "reason": "Pulled", "message": pod, "count": 1});
    world.put(Side::Host, &EVENT.at(&id, "pulled"), event);
    world.put(Side::Host, &PV.at("", "pv1"), json!({"spec": {"claimRef": {"namespace": id, "name": pvc}}}));
    world.put(Side::Host, &ROLE_BINDING.at(&id, kinds::cloud_identity::GRANT), json!({}));

    let [papers, van] = ["papers", "van"].map(|name| HostName::of(&Key::new("shop", name)).to_string());
    for made in [SECRET.at(&id, &papers), CONFIG_MAP.at(&id, &van), SERVICE.at(&id, &van)] {
        world.put(Side::Host, &made, json!({"data": {"a": "Yg=="}, "spec": {"clusterIP": "10.96.0.9"}}));
    }
    let shown = marked(json!({"metadata": {"name": "a"}, "data": {"a": "b"}}), &stored(json!({})));
    let import = SECRET.at(&id, import_parcel(CONFIG_MAP, &Key::new("shop", "a")).as_str());
    world.put(Side::Host, &import, pack(&shown)).set_annotation(IMPORT, "shop/a");
    let roads = SECRET.at(&id, mirror_parcel(&world.settings.sharing.resources[1]).as_str());
    world.put(Side::Host, &roads, pack(&json!([shown])));

    let resized = json!({"name": "main", "image": "app:2", "resources": {"requests": {"cpu": "1"}}});
    let debugged = json!({"containers": [resized], "ephemeralContainers": [{"name": "debug", "image": "sh"}]});
    let ended = json!({"metadata": {"deletionTimestamp": "2027-01-15T08:00:30Z", "deletionGracePeriodSeconds": 30}});
    let failed = json!({"phase": "Failed", "conditions": [{"type": "DisruptionTarget", "status": "True"}]});
    let edits = [
        (Side::Tenant, CONFIG_MAP.at("shop", "web"), json!({"data": {"a": "c"}})),
        (Side::Tenant, SERVICE.at("shop", "legacy"), json!({"spec": {"ports": [{"port": 81}]}})),
        (Side::Tenant, NODE.at("", "node1"), json!({"spec": {"unschedulable": true}})),
        (Side::Tenant, POD.at("shop", "web"), json!({"spec": debugged})),
        (Side::Host, POD.at(&id, &pod), ended.clone()),
        (Side::Host, POD.at(&id, &pod), json!({"status": failed})),
        (Side::Tenant, PVC.at("shop", "data"), ended),
    ];
    let mut stages = Vec::new();
    for edit in std::iter::repeat_n(None, 7).chain(edits.map(Some)) {
        if let Some((side, address, fields)) = edit {
            merge(world.objects.get_mut(&(side, address)).unwrap(), &fields);
        }
        stages.push(world.clone());
        let plans: Vec<_> = plans(&world, &kinds).into_iter().map(|(_, plan)| plan).collect();
        world.facts = plans.iter().flat_map(|plan| plan.facts.clone()).collect();
        for action in plans.into_iter().flat_map(|plan| plan.chains).flatten() {
            carry_out(&mut world, action, &script["outcomes"]);
        }
    }
    stages
}

#[test]
fn every_kind_has_something_to_do_in_it() {
    let stages = stages();
    let kinds = all(&stages[0].settings);
    let plans = stages.iter().flat_map(|world| plans(world, &kinds));
    let busy: BTreeSet<_> = plans.filter(|(_, plan)| !plan.chains.is_empty()).map(|(name, _)| name).collect();
    let idle: Vec<_> = kinds.iter().map(|kind| kind.name).filter(|name| !busy.contains(name)).collect();
    assert_eq!(idle, [""; 0]);
}
