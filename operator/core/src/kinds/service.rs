//! Services. A copy has the same ClusterIPs and node ports as its original, which the host has allocated.

pub(super) mod backend;
pub(super) mod status;

use serde_json::{Value, json};

use super::{api_service, dns, exposure, readdress, reservation};
use crate::json::Json;
use crate::resource::{Key, SERVICE};
use crate::sync::fields::{self, Fields};
use crate::sync::{Context, Kind, Side, annotations, copy, labels};

pub const TABLE: &[Fields] = &[Fields {
    paths: &["spec"],
    passed: "allocateLoadBalancerNodePorts clusterIP clusterIPs externalTrafficPolicy healthCheckNodePort \
             internalTrafficPolicy ipFamilies ipFamilyPolicy loadBalancerClass loadBalancerSourceRanges ports \
             publishNotReadyAddresses sessionAffinity sessionAffinityConfig trafficDistribution type",
    translated: "externalName selector",
    refused: &[("externalIPs loadBalancerIP", "it could take over an IP address that is someone else's")],
}];

pub fn kind() -> Kind {
    Kind { refused: readdress::refused, ..Kind::copied(SERVICE, plan) }
}

fn plan(cx: &mut Context<'_>, key: &Key) {
    if *key == api_service::key() {
        return;
    }
    let address = cx.copy_address(SERVICE, key);
    let service = cx.get(Side::Tenant, &SERVICE.keyed(key));
    let (held, ports) = reservation::held(cx, key, service.as_ref());
    if held.as_ref().is_some_and(|held| !copy::is_copy(SERVICE, held)) {
        copy::pair(cx, SERVICE, key);
        return;
    } else if readdress::plan(cx, service.as_ref(), held.as_ref(), translate) {
        return;
    }
    // The tenant's DNS answers for an ExternalName by itself.
    let wanted = service.as_ref().filter(|service| service.text("spec.type") != "ExternalName");
    let has_address =
        |held: &Value| wanted.is_some_and(|service| held.at("spec.clusterIP") == service.at("spec.clusterIP"));
    match (wanted, &held) {
        (Some(service), held) if held.as_ref().is_none_or(has_address) => {
            let copy = translate(cx, service, held.as_ref());
            let mut current = false;
            cx.in_order(|cx| {
                // The host gives a node port to one Service at a time.
                if let Some(ports) = ports.as_ref().filter(|ports| reservation::is_taken_up(ports, service)) {
                    cx.delete(Side::Host, SERVICE, ports, None);
                }
                current = cx.ensure(Side::Host, address, held.as_ref(), copy);
            });
            if let Some(held) = held.as_ref().filter(|_| current) {
                status::carry_up(cx, SERVICE, service, held);
            }
        }
        // Running pods have this ClusterIP in resolv.conf.
        (None, Some(_)) if *key == dns::key() => {}
        (_, Some(held)) if wanted.is_some() || reservation::has_lapsed(cx, held) => {
            copy::collect(cx, SERVICE, key, service.as_ref(), held);
        }
        _ => {}
    }
    if let Some(ports) = ports.filter(|ports| reservation::has_lapsed(cx, ports)) {
        cx.delete(Side::Host, SERVICE, &ports, None);
    }
}

/// A Service that asks for something disallowed keeps working without that part.
fn translate(cx: &mut Context<'_>, service: &Value, held: Option<&Value>) -> Value {
    if let Err(reason) = fields::check(TABLE, service) {
        cx.warn(SERVICE, service, "Unsupported", &reason);
    }
    let mut copy = copy::blank(cx, SERVICE, service);
    let passed = service.entries("spec").filter(|(name, _)| TABLE[0].is_copied(name) && *name != "externalName");
    copy.set("spec", passed.map(|(name, value)| (name, value.clone())).collect::<Value>());
    copy.visit("spec.selector", &mut |selector| *selector = json!(labels::translate(selector, service.namespace())));
    if !exposure::is_exposed(service) {
        annotations::warn_of_dropped(cx, SERVICE, service);
    } else if !service.has("spec.selector") && cx.settings.isolation.is_some() {
        let message = "a Service without a selector lets no traffic from outside through to this cluster's pods";
        cx.warn(SERVICE, service, fields::NOT_HONORED, message);
    }
    let offered = cx.settings.bounds.check_service(service, held.unwrap_or(&Value::Null));
    let served = held.filter(|held| held.at("spec.type") == service.at("spec.type"));
    let offered = match offered {
        Ok(()) if exposure::is_exposed(service) => {
            annotations::vet(cx, SERVICE, service, &[].into(), served, &mut copy)
        }
        offered => offered,
    };
    let offered = offered.inspect_err(|reason| cx.warn(SERVICE, service, "Unsupported", reason));
    // `externalIPs` gives a ClusterIP Service a traffic policy, which the host would refuse on its own.
    if offered.is_err() || service.text("spec.type") == "ClusterIP" {
        crate::bounds::confine(&mut copy);
    }
    copy
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::contains;
    use crate::resource::POD;
    use crate::testing::World;

    #[test]
    fn every_field_of_a_service_is_classified() {
        fields::assert_classified::<k8s_openapi::api::core::v1::ServiceSpec>(TABLE, "spec");
    }

    #[test]
    fn reservations_that_the_cache_has_not_seen_yet_are_taken_up_and_not_allocated_again() {
        let (mut world, address) = (World::new(), SERVICE.at("shop", "web"));
        let spec = json!({"type": "NodePort", "clusterIP": "10.96.0.9", "ports": [{"port": 80, "nodePort": 30080}]});
        let service = world.put(Side::Tenant, &address, json!({"spec": spec})).clone();
        assert_eq!(world.writes(&kind(), &address.key), ["host create Service"]);

        let id = world.settings.id.clone();
        let reserved = [
            reservation::for_address(&id, &service, &Value::Null),
            reservation::for_ports(&id, &service, &Value::Null),
        ];
        for mut reserved in reserved.into_iter().flatten() {
            reserved.set("metadata.creationTimestamp", world.context().now.to_string());
            world.live.insert((Side::Host, SERVICE.of(&reserved)), Some(reserved));
        }
        assert_eq!(world.writes(&kind(), &address.key), ["host delete Service", "host merge Service"]);
    }

    /// The copy is a stored format. If this fails, an upgrade of Sublet cuts Services off from their pods.
    #[test]
    fn a_copy_of_the_first_release_needs_no_write_and_selects_a_new_pod() {
        const TENANT: &str = "sublet-team-dev-vbpjtijvfyum";
        let labels = json!({"app": "web", "app.kubernetes.io/instance": "shop"});
        let selector =
            json!({"app": "web", "label.sublet.dev/instance-na6ioz46ovwd": "shop", "sublet.dev/namespace": "shop"});
        let spec = |selector: &Value| json!({"type": "ClusterIP", "clusterIP": "10.96.0.9", "ports": [{"port": 80}], "selector": selector});
        let record = json!({
            "metadata": {"annotations": {}, "labels": {"sublet.dev/namespace": 0, "sublet.dev/tenant": 0}},
            "spec": {"clusterIP": 0, "ports": "wj2k4uuftjid", "type": 0},
        });
        let metadata = json!({
            "labels": {"sublet.dev/namespace": "shop", "sublet.dev/tenant": TENANT},
            "annotations": {
                "sublet.dev/fields": record.to_string(),
                "sublet.dev/kind": "Service",
                "sublet.dev/name": "web",
                "sublet.dev/store": "store-1",
                "sublet.dev/uid": "service-uid",
            },
        });
        let (mut world, address) = (World::new(), SERVICE.at("shop", "web"));
        world.put(Side::Tenant, &address, json!({"metadata": {"uid": "service-uid"}, "spec": spec(&labels)}));
        let stored = SERVICE.at(TENANT, "web-shop-4qyegykxrrr6");
        world.put(Side::Host, &stored, json!({"metadata": metadata, "spec": spec(&selector)}));
        assert_eq!(world.writes(&kind(), &address.key), [""; 0]);

        let pod = POD.at("shop", "web-1").object(json!({"metadata": {"labels": labels}}));
        assert!(contains(copy::blank(&world.context(), POD, &pod).labels(), &selector));
    }
}
