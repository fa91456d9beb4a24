//! Reservations: host Services that select nothing, and hold a ClusterIP or node ports for a request to the tenant that
//! is still being admitted and may yet be refused.

use std::time::Duration;

use serde_json::{Value, json};

use crate::json::Json;
use crate::names::{self, HostName, TenantId};
use crate::patch;
use crate::resource::{Key, SERVICE};
use crate::settings::Settings;
use crate::sync::{Context, Side, labels};

const ROLE: &str = "reservation";
const LIFETIME: Duration = Duration::from_secs(10);
const FAMILY_FIELDS: [&str; 4] = ["clusterIP", "clusterIPs", "ipFamilies", "ipFamilyPolicy"];
const HEALTH_CHECK: &str = "healthCheckNodePort";

pub fn ports_name(key: &Key) -> HostName {
    HostName::beside(key, "ports")
}

fn reservation(id: &TenantId, key: &Key, name: &HostName, spec: &Value) -> Value {
    patch::recorded(SERVICE.at(id.as_str(), name.as_str()).object(json!({
        "metadata": {
            "labels": {names::TENANT: id, names::NAMESPACE: key.namespace, names::ROLE: ROLE},
            "annotations": {names::NAME: key.name, names::KIND: SERVICE.kind},
        },
        "spec": spec,
    })))
}

/// Whether a host Service has outlived any request that it could be waiting for. If not yet, requeues it.
pub fn has_lapsed(cx: &mut Context<'_>, held: &Value) -> bool {
    let end = held
        .time("metadata.creationTimestamp")
        .filter(|_| held.label(names::ROLE) == Some(ROLE))
        .and_then(|made| made.checked_add(LIFETIME).ok());
    end.filter(|end| *end > cx.now).map(|end| cx.wake_at(end)).is_none()
}

fn node_ports(service: &Value) -> Vec<&Value> {
    [service.each("spec.ports[].nodePort"), service["spec"].each(HEALTH_CHECK)].concat()
}

pub fn is_taken_up(ports: &Value, service: &Value) -> bool {
    node_ports(service).iter().any(|port| node_ports(ports).contains(port))
}

/// The host Service under the name of the copy, and the reservation of node ports.
///
/// The cache may lag behind the webhook, and the host would refuse what a reservation holds as taken. So what `service`
/// needs, and the cache does not show, is read live.
pub(super) fn held(cx: &Context<'_>, key: &Key, service: Option<&Value>) -> (Option<Value>, Option<Value>) {
    let (copy_at, ports_at) = (cx.copy_address(SERVICE, key), cx.on_host(SERVICE, &ports_name(key)));
    let (mut copy, mut ports) = (cx.get(Side::Host, &copy_at), cx.get(Side::Host, &ports_at));
    let Some(service) = service else { return (copy, ports) };
    if copy.is_none() && !matches!(service.text("spec.clusterIP"), "" | "None") {
        copy = cx.view().live(Side::Host, &copy_at);
    }
    let known: Vec<_> = copy.iter().chain(&ports).flat_map(node_ports).collect();
    if node_ports(service).iter().any(|port| !known.contains(port)) {
        ports = cx.view().live(Side::Host, &ports_at);
    }
    (copy, ports)
}

/// The reservation of a ClusterIP, unless the request needs no new one. It becomes the Service's copy.
pub fn for_address(id: &TenantId, service: &Value, old: &Value) -> Option<Value> {
    let has_address =
        |service: &Value| service.text("spec.type") != "ExternalName" && service.text("spec.clusterIP") != "None";
    (has_address(service) && (old.is_null() || old.text("spec.type") == "ExternalName")).then(|| {
        let mut spec = service["spec"].pick(&FAMILY_FIELDS);
        spec.set("ports", json!([{"port": 1}]));
        reservation(id, &Key::of(service), &HostName::of(&Key::of(service)), &spec)
    })
}

/// A LoadBalancer Service to create on the host as a dry run, unless the request names its class itself.
///
/// A controller such as AWS's takes over a Service by setting that class when it is created, and a copy is created as a
/// reservation of another type.
pub fn balancer_sample(settings: &Settings, service: &Value) -> Option<Value> {
    (service.text("spec.type") == "LoadBalancer" && !service.has("spec.loadBalancerClass")).then(|| {
        let name = HostName::beside(&Key::of(service), "sample");
        let labels = labels::translate(service.labels(), service.namespace());
        SERVICE.at(settings.id.as_str(), name.as_str()).object(json!({
            "metadata": {"labels": labels, "annotations": crate::sync::annotations::passed(settings, service)},
            "spec": {"type": "LoadBalancer", "allocateLoadBalancerNodePorts": false, "ports": [{"port": 1}]},
        }))
    })
}

/// Whether a copy or an earlier reservation has a ClusterIP that the request can use.
pub fn can_reuse(held: &Value, service: &Value) -> bool {
    let agrees = |field: &str| !service["spec"].has(field) || service["spec"][field] == held["spec"][field];
    held.text("spec.clusterIP") != "None" && FAMILY_FIELDS.into_iter().all(agrees)
}

/// Gives the request's Service the ClusterIP that the host has reserved for it.
pub fn take_address(service: &mut Value, held: &Value) {
    for field in FAMILY_FIELDS {
        service.set(&format!("spec.{field}"), held["spec"][field].clone());
    }
}

/// Whether an update adds a second IP family, whose ClusterIP can only be allocated on the copy itself.
pub fn adds_family(service: &Value, old: &Value) -> bool {
    let dual = |service: &Value| service.text("spec.ipFamilyPolicy").ends_with("DualStack");
    dual(service)
        && !dual(old)
        && !matches!(old.text("spec.clusterIP"), "" | "None")
        && service.text("spec.type") != "ExternalName"
}

/// The reservation of the node ports that the request needs and `held` lacks. Each of its ports is named after the
/// place that it is for.
pub fn for_ports(id: &TenantId, service: &Value, held: &Value) -> Option<Value> {
    let balanced = service.text("spec.type") == "LoadBalancer";
    let allocates = service.text("spec.type") == "NodePort"
        || balanced && service.at("spec.allocateLoadBalancerNodePorts") != false;
    let is_new = |asked: &Value, kept: bool| if asked.is_null() { !kept } else { !node_ports(held).contains(&asked) };
    let mut ports = Vec::new();
    for (index, port) in service.items("spec.ports").iter().enumerate() {
        // An update that leaves a node port out keeps that of the port with the same name.
        let kept = held.items("spec.ports").iter().any(|old| old["name"] == port["name"] && old.has("nodePort"));
        if (allocates || balanced && port.has("nodePort")) && is_new(&port["nodePort"], kept) {
            let mut port = port.pick(&["port", "protocol", "nodePort"]);
            port.set("name", format!("p{index}"));
            ports.push(port);
        }
    }
    let check = &service["spec"][HEALTH_CHECK];
    if balanced
        && service.text("spec.externalTrafficPolicy") == "Local"
        && is_new(check, held["spec"].has(HEALTH_CHECK))
    {
        let free = (1..=65535).find(|number| !ports.iter().any(|port| port["port"] == *number));
        ports.push(json!({"name": "health", "port": free, "nodePort": check}));
    }
    let key = Key::of(service);
    (!ports.is_empty()).then(|| reservation(id, &key, &ports_name(&key), &json!({"type": "NodePort", "ports": ports})))
}

/// Gives the request's Service the node ports that the host holds for it.
pub fn take_ports(service: &mut Value, held: &Value) {
    for port in held.items("spec.ports") {
        let place =
            port.text("name").strip_prefix('p').and_then(|index| service.pointer_mut(&format!("/spec/ports/{index}")));
        match place {
            Some(place) => place.set("nodePort", port["nodePort"].clone()),
            None => service.set(&format!("spec.{HEALTH_CHECK}"), port["nodePort"].clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_reserves_only_the_node_ports_that_it_lacks() {
        let old = json!({"spec": {"type": "NodePort", "ports": [{"name": "a", "port": 1, "nodePort": 30001}]}});
        let ports = json!([{"name": "a", "port": 1}, {"name": "b", "port": 2}]);
        let mut new = json!({"spec": {"type": "LoadBalancer", "externalTrafficPolicy": "Local", "ports": ports}});
        let mut held = for_ports(&TenantId::default(), &new, &old).unwrap();
        assert_eq!(held.each("spec.ports[].name"), ["p1", "health"]);

        let mut next = 31000..;
        held.visit("spec.ports[]", &mut |port| port.set("nodePort", next.next()));
        take_ports(&mut new, &held);
        assert_eq!(node_ports(&new), [31000, 31001]);
        assert_eq!(for_ports(&TenantId::default(), &old, &old), None);
    }
}
