use k8s_openapi::api::resource::v1 as api;
use serde_json::{Value, json};
use sublet_crds::DeviceClassGrant;

use super::*;
use crate::json::{Json, merge};
use crate::kinds::{dns, pod};
use crate::names::{HostName, MIRROR};
use crate::resource::{Address, Key, NODE, POD, SERVICE};
use crate::selector::Selector;
use crate::sync::fields::assert_classified;
use crate::sync::{Side, Verb};
use crate::testing::World;

const GPU: &str = "gpu.example.com";

fn world() -> World {
    let mut world = World::new();
    world.settings.device_classes = Some(vec![DeviceClassGrant { name: GPU.into(), ..<_>::default() }]);
    let dns = world.context().copy_address(SERVICE, &dns::key());
    world.put(Side::Host, &dns, json!({"spec": {"clusterIP": "10.96.0.53"}}));
    world
}

fn claim(request: &Value) -> Value {
    json!({"metadata": {"uid": "claim-uid"}, "spec": {"devices": {"requests": [request]}}})
}

fn key() -> Key {
    Key::new("shop", "web-gpu-x")
}

fn edit(world: &mut World, side: Side, address: Address, patch: &Value) {
    merge(world.objects.get_mut(&(side, address)).unwrap(), patch);
}

fn edit_copy(world: &mut World, patch: &Value) {
    let address = world.context().copy_address(RESOURCE_CLAIM, &key());
    edit(world, Side::Host, address, patch);
}

/// Applies the claim's patches until there are none. Returns how many there were, and the claim.
fn settle(world: &mut World) -> (usize, Value) {
    let kind = kinds(&world.settings).remove(0);
    for writes in 0..5 {
        let Some(action) = world.plan(&kind, &key()).chains.concat().pop() else {
            return (writes, world.objects[&(Side::Tenant, RESOURCE_CLAIM.keyed(&key()))].clone());
        };
        let Verb::Merge(patch) = &action.verb else { panic!("{action:?}") };
        edit(world, action.side, RESOURCE_CLAIM.keyed(&action.address.key), patch);
    }
    panic!("the claim never settles")
}

/// A pod and its claim from a template, neither with a copy.
fn with_pod() -> World {
    let mut world = world();
    let mut made = claim(&json!({"name": "gpu", "exactly": {"deviceClassName": GPU}}));
    made.push("metadata.ownerReferences", POD.owner("web", "pod-uid", true));
    world.put(Side::Tenant, &RESOURCE_CLAIM.keyed(&key()), made);
    let spec = json!({
        "schedulerName": "default-scheduler",
        "containers": [{"name": "main", "resources": {"claims": [{"name": "gpu"}]}}],
        "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "one"}],
    });
    let status = json!({"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": key().name}]});
    let pod = json!({"metadata": {"uid": "pod-uid"}, "spec": spec, "status": status});
    world.put(Side::Tenant, &POD.at("shop", "web"), pod);
    world
}

fn copy_claim(world: &mut World) {
    world.create_planned(&kinds(&world.settings).remove(0), &key());
}

/// The pod's copy, or why it has none.
fn copy_pod(world: &mut World) -> Result<Value, String> {
    let key = Key::new("shop", "web");
    let said = world.plan(&pod::kind(), &key).events.first().map(|event| event.text("message").to_owned());
    world.create_planned(&pod::kind(), &key);
    let held = world.objects.get(&(Side::Host, world.context().copy_address(POD, &key)));
    held.cloned().ok_or(said.unwrap_or_default())
}

fn allocated(device: &str, consumer: &Value) -> Value {
    let results = json!([{"request": "gpu", "driver": GPU, "pool": "node1", "device": device}]);
    let config = json!([{"source": "FromClass", "opaque": {"parameters": "secret"}}]);
    json!({"status": {
        "allocation": {"devices": {"results": results, "config": config}},
        "reservedFor": [{"name": consumer.name(), "uid": consumer.uid()}, {"name": "no-copy", "uid": "other"}],
    }})
}

#[test]
fn every_field_of_a_claim_is_classified() {
    assert_classified::<api::ResourceClaimSpec>(fields::TABLE, "spec");
    assert_classified::<api::DeviceClaim>(fields::TABLE, "spec.devices");
    assert_classified::<api::DeviceRequest>(fields::TABLE, "spec.devices.requests[]");
    assert_classified::<api::ExactDeviceRequest>(fields::TABLE, "spec.devices.requests[].exactly");
    assert_classified::<api::DeviceSubRequest>(fields::TABLE, "spec.devices.requests[].firstAvailable[]");
    assert_classified::<api::DeviceConstraint>(fields::TABLE, "spec.devices.constraints[]");
    assert_classified::<api::DeviceClaimConfiguration>(fields::TABLE, "spec.devices.config[]");
}

#[test]
fn a_claim_gets_no_admin_access_and_only_the_classes_and_config_on_offer() {
    let mut settings = world().settings;
    let exactly = |more: Value| {
        let mut request = json!({"deviceClassName": GPU});
        merge(&mut request, &more);
        claim(&json!({"exactly": request}))
    };
    let mut configured = exactly(json!({"adminAccess": false}));
    assert_eq!(fields::check(&settings, &configured), Ok(()));
    configured.set("spec.devices.config", json!([{"opaque": {"driver": GPU}}]));
    let tolerant = exactly(json!({"tolerations": [{"operator": "Exists"}]}));
    settings.minor = 36;
    for (refused, words) in [
        (exactly(json!({"adminAccess": true})), "adminAccess"),
        (exactly(json!({"deviceClassName": "other"})), "DeviceClass other; it offers gpu.example.com"),
        (claim(&json!({"firstAvailable": [{"deviceClassName": GPU}, {"deviceClassName": "b"}]})), "DeviceClass b"),
        (exactly(json!({"future": 1})), "does not know the field"),
        (configured.clone(), "config for the driver gpu.example.com; it offers none"),
        (tolerant.clone(), "would drop it before 1.36"),
    ] {
        let why = fields::check(&settings, &refused).unwrap_err();
        assert!(why.contains(words), "{why}");
    }
    settings.host_minor = 36;
    settings.device_classes.as_mut().unwrap()[0].allow_config = true;
    assert_eq!([configured, tolerant].map(|claim| fields::check(&settings, &claim)), [Ok(()), Ok(())]);
}

#[test]
fn without_dra_nothing_is_watched_and_a_pod_is_told_why() {
    for (minor, host_minor, is_offered, words) in
        [(34, 33, true, "the host runs"), (33, 34, true, "this cluster runs"), (34, 34, false, "deviceClasses")]
    {
        let mut world = with_pod();
        (world.settings.minor, world.settings.host_minor) = (minor, host_minor);
        world.settings.device_classes.take_if(|_| !is_offered);
        assert!(kinds(&world.settings).is_empty());
        let why = copy_pod(&mut world).unwrap_err();
        assert!(why.contains(words), "{why}");
    }
}

#[test]
fn a_resource_that_is_named_after_a_device_class_needs_that_class_on_offer() {
    let asking = |class: &str| {
        let limits = json!({(format!("deviceclass.resource.kubernetes.io/{class}")): "1"});
        pods::check(&world().settings, &json!({"spec": {"initContainers": [{"resources": {"limits": limits}}]}}))
    };
    assert_eq!(asking(GPU), Ok(()));
    assert!(asking("other").unwrap_err().contains("DeviceClass other"));
}

#[test]
fn a_pod_is_copied_after_its_own_claim_and_names_that_copy() {
    let mut world = with_pod();
    assert!(copy_pod(&mut world).unwrap_err().contains("has no copy on the host"));
    copy_claim(&mut world);
    for (metadata, words) in [
        (json!({"uid": "successor"}), "has no copy on the host"),
        (json!({"ownerReferences": null}), "was not created for this pod"),
        (json!({"deletionTimestamp": "2027-01-01T00:00:00Z"}), "is being deleted"),
    ] {
        let mut other = world.clone();
        edit(&mut other, Side::Tenant, RESOURCE_CLAIM.keyed(&key()), &json!({"metadata": metadata}));
        assert!(copy_pod(&mut other).unwrap_err().contains(words), "{words}");
    }
    let held = copy_pod(&mut world).unwrap();
    assert_eq!(held["spec"]["resourceClaims"], json!([{"name": "gpu", "resourceClaimName": HostName::of(&key())}]));

    let (address, deletion) = (POD.at("shop", "web"), "host delete(1) Pod".to_owned());
    assert!(!world.writes(&pod::kind(), &address.key).contains(&deletion));
    let remade = json!({"status": {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "web-gpu-y"}]}});
    edit(&mut world, Side::Tenant, address.clone(), &remade);
    assert_eq!(world.writes(&pod::kind(), &address.key), [deletion]);
}

#[test]
fn a_claim_follows_the_hosts_allocation_under_the_tenants_names() {
    let mut world = with_pod();
    copy_claim(&mut world);
    let held = copy_pod(&mut world).unwrap();
    edit_copy(&mut world, &allocated("gpu-0", &held));
    let (writes, shown) = settle(&mut world);
    assert_eq!((writes, shown.at("metadata.finalizers")), (2, &json!([claim::FINALIZER])));
    assert_eq!(shown.at("status.reservedFor"), &json!([{"resource": "pods", "name": "web", "uid": "pod-uid"}]));
    assert!(!shown.to_string().contains("secret"), "{shown}");

    // It is cleared first, since an allocation cannot be edited.
    edit_copy(&mut world, &allocated("gpu-1", &held));
    let (writes, shown) = settle(&mut world);
    assert_eq!(writes, 2);
    assert_eq!(shown.each("status.allocation.devices.results[].device"), ["gpu-1"]);

    edit_copy(&mut world, &json!({"status": null}));
    let (_, shown) = settle(&mut world);
    assert_eq!((&shown["status"], shown.at("metadata.finalizers")), (&json!({}), &json!([])));
}

#[test]
fn what_the_tenants_controller_and_schedulers_write_is_not_undone() {
    let mut world = with_pod();
    copy_claim(&mut world);
    let elsewhere = allocated("own-0", &json!({"metadata": {"name": "on-own-node", "uid": "own"}}));
    let mut scheduled = world.clone();
    edit(&mut scheduled, Side::Tenant, RESOURCE_CLAIM.keyed(&key()), &elsewhere);
    assert_eq!(settle(&mut scheduled).0, 0);

    // The tenant's controller has freed the claim of a finished pod before the host's has.
    let held = copy_pod(&mut world).unwrap();
    edit_copy(&mut world, &allocated("gpu-0", &held));
    assert_eq!(settle(&mut world.clone()).0, 2);
    edit(&mut world, Side::Tenant, POD.at("shop", "web"), &json!({"status": {"phase": "Succeeded"}}));
    assert_eq!(settle(&mut world).0, 0);
}

#[test]
fn a_slice_shows_only_what_the_tenants_nodes_reach_and_names_no_other_node() {
    let mut world = world();
    world.settings.minor = 36;
    world.settings.nodes.selector = Selector::equal_to(&json!({"pool": "ours"}));
    for (name, pool) in [("ours", "ours"), ("unshown", "ours"), ("foreign", "theirs")] {
        let node = json!({"metadata": {"labels": {"pool": pool, "kubernetes.io/hostname": name}}});
        world.put(Side::Host, &NODE.at("", name), node);
    }
    // The second has left the selection, and still runs a pod.
    for name in ["ours", "foreign"] {
        world.put(Side::Tenant, &NODE.at("", name), json!({})).set_label(MIRROR, "true");
    }
    let show = |mut spec: Value| {
        spec.map_mut("").entry("driver").or_insert(GPU.into());
        mirrors::show_slice(&world.context(), &json!({"spec": spec})).map(|shown| shown.to_string())
    };
    let among = |names: Value| {
        let named = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": names});
        json!({"nodeSelector": {"nodeSelectorTerms": [{"matchExpressions": [named]}]}})
    };
    for hidden in [
        json!({"nodeName": "foreign"}),
        json!({"nodeName": "unshown"}),
        json!({"nodeName": "ours", "driver": "other"}),
        among(json!(["foreign"])),
    ] {
        assert_eq!(show(hidden), None);
    }
    let devices = json!([{"name": "a", "nodeName": "ours"}, {"name": "foreign-b", "nodeName": "foreign"}]);
    for (spec, kept) in [
        (json!({"nodeName": "ours"}), "ours"),
        (json!({"allNodes": true}), MIRROR),
        (among(json!(["foreign", "ours"])), r#"["ours"]"#),
        (json!({"perDeviceNodeSelection": true, "devices": devices}), r#""a""#),
    ] {
        let shown = show(spec).unwrap();
        assert!(shown.contains(kept) && !shown.contains("foreign") && !shown.contains("allNodes"), "{shown}");
    }
}

#[test]
fn a_pod_goes_to_a_scheduler_of_the_host_only_if_the_class_names_it() {
    let mut world = world();
    let spec = json!({"schedulerName": "batch", "containers": [{"name": "main"}]});
    world.put(Side::Tenant, &POD.at("shop", "web"), json!({"metadata": {"uid": "pod-uid"}, "spec": spec}));
    assert_eq!(copy_pod(&mut world), Err(String::new()));
    world.settings.schedulers.push("batch".into());
    assert_eq!(copy_pod(&mut world).unwrap().text("spec.schedulerName"), "batch");
}
