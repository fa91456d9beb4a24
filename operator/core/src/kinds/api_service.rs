//! `default/kubernetes`. The tenant's API server gives it the Service CIDR's first IP, which is the ClusterIP of the
//! host's own API.

use k8s_openapi::api::core::v1::{
    EndpointAddress, EndpointPort, EndpointSubset, Endpoints, Service, ServicePort, ServiceSpec,
};
use k8s_openapi::api::discovery::v1 as discovery;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use crate::json::Json;
use crate::names::SERVICE_NAME;
use crate::pod_spec::{default, labels, port_number};
use crate::resource::{ENDPOINT_SLICE, ENDPOINTS, Key, SERVICE};
use crate::settings::API_PORT;
use crate::sync::{Context, Kind, Side, Verb, mirror};

pub fn key() -> Key {
    Key::new("default", "kubernetes")
}

pub fn kind() -> Kind {
    Kind::new("KubernetesService", [mirror::fixtures(ENDPOINTS)], plan).standing([key()])
}

pub fn wanted(cx: &Context<'_>) -> Value {
    let (name, protocol, target_port) = (Some("https".into()), Some("TCP".into()), Some(port_number(API_PORT)));
    let ports = Some(vec![ServicePort { name, port: 443, protocol, target_port, ..default() }]);
    SERVICE.keyed(&key()).object(json!(Service {
        metadata: labelled(&[("component", "apiserver"), ("provider", "kubernetes")]),
        spec: Some(ServiceSpec { cluster_ip: Some(cx.settings.api_address.clone()), ports, ..default() }),
        status: None,
    }))
}

fn labelled(pairs: &[(&str, &str)]) -> ObjectMeta {
    ObjectMeta { labels: Some(labels(pairs)), ..default() }
}

fn plan(cx: &mut Context<'_>, key: &Key) {
    let (address, api) = (SERVICE.keyed(key), &cx.settings.api_address);
    let current = cx.get(Side::Tenant, &address);
    if current.as_ref().is_none_or(|current| current.text("spec.clusterIP") != api) {
        cx.in_order(|cx| {
            if let Some(current) = &current {
                cx.delete(Side::Tenant, SERVICE, current, None);
            }
            cx.write(Side::Tenant, address, Verb::Create(wanted(cx)));
        });
        return;
    }
    if let Some(current) = &current {
        warn_of_edits(cx, current);
    }
    // Prometheus and others find the API server through these.
    let (name, protocol) = (Some("https".to_owned()), Some("TCP".to_owned()));
    let subset = EndpointSubset {
        addresses: Some(vec![EndpointAddress { ip: api.clone(), ..default() }]),
        ports: Some(vec![EndpointPort { name: name.clone(), port: 443, protocol: protocol.clone(), ..default() }]),
        ..default()
    };
    let metadata = labelled(&[("endpointslice.kubernetes.io/skip-mirror", "true")]);
    mirror::fix(cx, ENDPOINTS.keyed(key), json!(Endpoints { metadata, subsets: Some(vec![subset]) }));
    let conditions = Some(discovery::EndpointConditions { ready: Some(true), ..default() });
    let slice = discovery::EndpointSlice {
        metadata: labelled(&[(SERVICE_NAME, &key.name)]),
        address_type: if api.contains(':') { "IPv6" } else { "IPv4" }.into(),
        endpoints: Some(vec![discovery::Endpoint { addresses: vec![api.clone()], conditions, ..default() }]),
        ports: Some(vec![discovery::EndpointPort { name, port: Some(443), protocol, ..default() }]),
    };
    mirror::fix(cx, ENDPOINT_SLICE.keyed(key), json!(slice));
}

/// It has no copy, so no edit of it reaches the host.
fn warn_of_edits(cx: &mut Context<'_>, service: &Value) {
    let has_other_ports = !service.each("spec.ports[].port").into_iter().map(Value::as_i64).eq([Some(443)]);
    let is_exposed = matches!(service.text("spec.type"), "NodePort" | "LoadBalancer");
    if has_other_ports || is_exposed || service.has("spec.selector") {
        let message = "this Service stands for the tenant's API on port 443, and edits of its spec have no effect";
        cx.warn(SERVICE, service, "Unsupported", message);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kinds::links;
    use crate::sync::Topic;
    use crate::testing::World;

    #[test]
    fn an_edit_of_the_service_gets_an_event() {
        let mut world = World::new();
        world.create_planned(&kind(), &key());
        assert!(world.plan(&kind(), &key()).events.is_empty());
        world.objects.get_mut(&(Side::Tenant, SERVICE.keyed(&key()))).unwrap().set("spec.type", "LoadBalancer");
        assert_eq!(world.plan(&kind(), &key()).events.len(), 1);
    }

    #[test]
    fn the_service_and_the_variables_of_pods_follow_a_new_cluster_ip_of_the_api() {
        let mut world = World::new();
        let variables = links::key_for(&json!({"metadata": {"namespace": "shop"}}));
        world.facts.push((Topic::Use(links::KIND, variables.clone()), Value::Null));
        world.create_planned(&kind(), &key());
        world.create_planned(&links::kind(), &variables);

        world.settings.api_address = "10.96.0.99".into();
        assert_eq!(world.writes(&kind(), &key()), ["tenant delete Service", "tenant create Service"]);
        let plan = world.plan(&links::kind(), &variables);
        let Verb::Merge(patch) = &plan.chains[0][0].verb else { panic!("{plan:?}") };
        assert_eq!(patch.text("data.KUBERNETES_SERVICE_HOST"), "10.96.0.99");
    }
}
