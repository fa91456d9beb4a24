//! The EndpointSlices of Services without a selector. For other Services, each side computes its own.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::json::{Json, merge};
use crate::names::HostName;
pub use crate::names::SERVICE_NAME;
use crate::resource::{ENDPOINT_SLICE, Key, NODE, POD, SERVICE};
use crate::sync::{Context, Kind, Side, Topic, Watch, copy};

pub(super) const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
const HAND_WRITTEN: &str = "endpointslice.kubernetes.io/managed-by!=endpointslice-controller.k8s.io";

pub fn kind() -> Kind {
    let mut kind = Kind::copied(ENDPOINT_SLICE, plan);
    kind.watches.iter_mut().for_each(|watch: &mut Watch| watch.labels = HAND_WRITTEN);
    kind
}

fn plan(cx: &mut Context<'_>, key: &Key) {
    copy::keep(cx, ENDPOINT_SLICE, key, |cx, slice, mut copy| {
        let service = Key::new(&key.namespace, slice.label(SERVICE_NAME).unwrap_or_default());
        if service == super::api_service::key() || cx.get(Side::Tenant, &SERVICE.keyed(&service)).is_none() {
            return Ok(None);
        }
        merge(&mut copy, &slice.pick(&["addressType", "ports"]));
        copy.set_label(SERVICE_NAME, HostName::of(&service).as_str());
        copy.set_label(MANAGED_BY, "sublet.dev");
        let mut endpoints = Vec::new();
        for endpoint in slice.items("endpoints") {
            match endpoint.texts("addresses").find(|address| !is_allowed(cx, address)) {
                None => endpoints.push(translate(cx, slice, endpoint)),
                // The Prometheus Operator lists the nodes so. Only the tenant's API and DNS tell of a headless Service.
                Some(_) if endpoint.text("targetRef.kind") == NODE.kind && is_headless(cx, &service) => {
                    if !cx.settings.nodes.kubelet_addresses {
                        let message = "pods reach a node's kubelet only with the VirtualCluster's \
                                       spec.nodes.kubeletAddresses";
                        let service = cx.get(Side::Tenant, &SERVICE.keyed(&service)).unwrap_or_default();
                        cx.warn(SERVICE, &service, "Unsupported", message);
                    }
                }
                Some(address) => {
                    let message = format!(
                        "the endpoint {address} is left out: it is neither a pod of this cluster nor in the class's \
                         network.endpointRanges"
                    );
                    let service = cx.get(Side::Tenant, &SERVICE.keyed(&service)).unwrap_or_default();
                    cx.warn(SERVICE, &service, "Unsupported", &message);
                }
            }
        }
        copy.set("endpoints", Value::from(endpoints));
        Ok(Some(copy))
    });
}

fn is_headless(cx: &Context<'_>, service: &Key) -> bool {
    cx.get(Side::Tenant, &SERVICE.keyed(service)).is_some_and(|service| service.text("spec.clusterIP") == "None")
}

/// An AWS load balancer with IP targets ignores an endpoint that refers to no pod.
fn translate(cx: &Context<'_>, slice: &Value, endpoint: &Value) -> Value {
    let mut copy = endpoint.pick(&["addresses", "conditions", "hostname", "nodeName", "zone", "hints"]);
    let target = &endpoint["targetRef"];
    if target["kind"] == POD.kind {
        let pod = Key::new(target["namespace"].as_str().unwrap_or(slice.namespace()), target.text("name"));
        copy.set("targetRef", json!({"kind": POD.kind, "namespace": cx.settings.id, "name": HostName::of(&pod)}));
    }
    copy
}

/// Otherwise the host's proxies and ingress controllers would forward the tenant's traffic to any IP.
fn is_allowed(cx: &Context<'_>, address: &str) -> bool {
    let granted = |address: IpAddr| cx.settings.endpoint_ranges.iter().any(|range| range.contains(&address));
    address.parse().is_ok_and(granted) || cx.view().is_stated(&Topic::Address(address.to_owned()))
}
