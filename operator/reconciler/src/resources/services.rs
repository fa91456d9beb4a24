//! The control plane's Services.

use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use sublet_core::pod_spec::{default, port_number};
use sublet_core::settings::API_PORT;
use sublet_crds::ExposeType;

use super::desired::MetadataExt;
use super::expose;
use super::replicas::Replicas;
use crate::names::{CONTROL_PLANE, ETCD_CLIENT_PORT, ETCD_PEER_PORT};
use crate::resolve::Config;

/// No pod has this label. A Service that lost its selector instead would keep its last endpoints for ever.
const NO_POD: &str = "sublet.dev/asleep";

pub fn port(name: &str, port: u16) -> ServicePort {
    ServicePort { name: Some(name.into()), port: port.into(), ..default() }
}

pub fn api(config: &Config<'_>, replicas: &Replicas) -> Service {
    let exposed = config.spec.expose.as_ref().filter(|expose| !expose::is_routed(expose.kind));
    let type_ = match exposed.map(|expose| expose.kind) {
        Some(ExposeType::NodePort) => "NodePort",
        Some(_) => "LoadBalancer",
        None => "ClusterIP",
    };
    let mut selector = config.selector(CONTROL_PLANE);
    selector.extend(replicas.is_diverted.then(|| (NO_POD.into(), "true".into())));
    let spec = ServiceSpec {
        type_: Some(type_.into()),
        selector: Some(selector),
        ports: Some(vec![ServicePort { target_port: Some(port_number(API_PORT)), ..port("https", 443) }]),
        // With no other replica to prefer, a start need not wait for a probe.
        publish_not_ready_addresses: Some(!replicas.is_replicated),
        load_balancer_source_ranges: exposed.map(|expose| expose.source_ranges.clone()).filter(|all| !all.is_empty()),
        ..default()
    };
    let annotations = expose::annotations(config).filter(|_| exposed.is_some());
    let metadata = config.metadata(CONTROL_PLANE, config.names.key.clone()).with_annotations(annotations);
    Service { metadata, spec: Some(spec), status: None }
}

/// The headless Service that names each replica, for the tenant's own etcd and for `controlPlane.metrics`.
pub fn members(config: &Config<'_>) -> Option<Service> {
    let spec = ServiceSpec {
        cluster_ip: Some("None".into()),
        selector: Some(config.selector(CONTROL_PLANE)),
        ports: Some(vec![port("etcd", ETCD_CLIENT_PORT), port("etcd-peer", ETCD_PEER_PORT)]),
        publish_not_ready_addresses: Some(true),
        ..default()
    };
    let metadata = config.metadata(CONTROL_PLANE, config.names.members());
    let is_needed = config.external_etcd().is_none() || config.spec.control_plane.metrics;
    is_needed.then_some(Service { metadata, spec: Some(spec), status: None })
}
