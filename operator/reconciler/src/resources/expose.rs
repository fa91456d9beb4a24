//! How a tenant's API is reached from outside the host. TLS terminates at the API server, which needs clients'
//! certificates.
//!
//! Every type routes to the API's one Service, so a request from outside wakes a sleeping tenant like any other.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::networking::v1::{
    HTTPIngressPath, HTTPIngressRuleValue, IngressBackend, IngressRule, IngressServiceBackend, IngressSpec,
    ServiceBackendPort,
};
use serde_json::json;
use sublet_core::kinds::{ROUTES, TLS_ROUTE};
use sublet_core::pod_spec::default;
use sublet_core::resource::{Address, INGRESS, Resource};
use sublet_crds::ExposeType;
use sublet_runtime::api::url;

use super::desired::{Desired, MetadataExt};
use crate::names::CONTROL_PLANE;
use crate::resolve::Config;

/// A kind's versions are in the order in which they are tried.
pub const ROUTE_RESOURCES: [Resource; 4] =
    [INGRESS, TLS_ROUTE, ROUTES[2], Resource::new("route.openshift.io/v1", "Route", "routes")];
const PASSTHROUGH: [(&str, &str); 2] = [
    ("nginx.ingress.kubernetes.io/ssl-passthrough", "true"),
    ("nginx.ingress.kubernetes.io/backend-protocol", "HTTPS"),
];

/// Whether the API shares an IP with others, and is routed by its hostname.
pub fn is_routed(kind: ExposeType) -> bool {
    !matches!(kind, ExposeType::NodePort | ExposeType::LoadBalancer)
}

pub fn annotations<'a>(config: &Config<'a>) -> impl Iterator<Item = (&'a String, &'a String)> {
    config.class.expose.annotations.iter().filter(|(key, _)| !key.starts_with("sublet.dev/"))
}

/// A tenant does not choose it, so none can take the hostname of another's API.
fn routed_hostname(config: &Config<'_>) -> Option<String> {
    let (key, grants) = (&config.names.key, &config.class.expose);
    let in_domain = || Some(format!("{}.{}.{}", key.name, key.namespace, grants.domain.as_ref()?));
    grants.hostnames.get(&key.to_string()).cloned().or_else(in_domain)
}

/// The external hostnames and IPs for the API's certificate. The kubeconfig has the first.
pub fn hosts(config: &Config<'_>, service: Option<&Service>) -> Vec<String> {
    let Some(asked) = &config.spec.expose else { return Vec::new() };
    let hosts: Vec<String> = match (asked.kind, &asked.address) {
        (kind, _) if is_routed(kind) => routed_hostname(config).into_iter().collect(),
        (_, Some(address)) => vec![address.clone()],
        (ExposeType::NodePort, None) => config.class.expose.node_address.iter().cloned().collect(),
        _ => {
            // The IPs behind a LoadBalancer's hostname may change, and each change would restart the API server.
            let given = service.and_then(|service| service.status.clone()?.load_balancer?.ingress).unwrap_or_default();
            let mut given: Vec<_> = given.into_iter().filter_map(|entry| entry.hostname.or(entry.ip)).collect();
            given.sort_unstable();
            given
        }
    };
    hosts.into_iter().map(canonical).collect()
}

/// A certificate is compared with its hosts as text, so another spelling of an IP would renew it for ever.
pub fn canonical(host: String) -> String {
    host.parse::<IpAddr>().map_or(host, |address| address.to_string())
}

pub fn endpoint(config: &Config<'_>, service: Option<&Service>) -> Option<String> {
    let port = match config.spec.expose.as_ref()?.kind {
        ExposeType::NodePort => service?.spec.as_ref()?.ports.as_ref()?.first()?.node_port?.try_into().ok()?,
        ExposeType::LoadBalancer => 443,
        _ => config.class.expose.port.unwrap_or(443).try_into().ok()?,
    };
    Some(url(hosts(config, service).first()?, port))
}

/// Where a route of this kind may be.
pub fn route_addresses(config: &Config<'_>, kind: &str) -> Vec<Address> {
    let versions = ROUTE_RESOURCES.into_iter().filter(|resource| resource.kind == kind);
    versions.map(|resource| resource.keyed(&config.names.suffixed("api"))).collect()
}

/// The Ingress or route that the tenant asks for, in each version that the host may serve.
pub fn routes(config: &Config<'_>) -> Vec<Desired> {
    let (Some(asked), Some(host)) = (&config.spec.expose, routed_hostname(config)) else { return Vec::new() };
    let (grants, service) = (&config.class.expose, &config.names.key.name);
    // Kubernetes' own types have no `TLSRoute` or Route.
    let (kind, spec) = match asked.kind {
        ExposeType::NodePort | ExposeType::LoadBalancer => return Vec::new(),
        ExposeType::Ingress => {
            let port = Some(ServiceBackendPort { name: Some("https".into()), number: None });
            let backend =
                IngressBackend { service: Some(IngressServiceBackend { name: service.clone(), port }), resource: None };
            let paths = vec![HTTPIngressPath { path: Some("/".into()), path_type: "Prefix".into(), backend }];
            let rules = Some(vec![IngressRule { host: Some(host), http: Some(HTTPIngressRuleValue { paths }) }]);
            (
                "Ingress",
                json!(IngressSpec { ingress_class_name: grants.ingress_class_name.clone(), rules, ..default() }),
            )
        }
        ExposeType::TlsRoute => {
            let rules = json!([{"backendRefs": [{"name": service, "port": 443}]}]);
            ("TLSRoute", json!({"parentRefs": [grants.gateway], "hostnames": [host], "rules": rules}))
        }
        ExposeType::Route => {
            let to = json!({"kind": "Service", "name": service});
            (
                "Route",
                json!({"host": host, "to": to, "port": {"targetPort": "https"}, "tls": {"termination": "passthrough"}}),
            )
        }
    };
    let metadata = config.metadata(CONTROL_PLANE, config.names.suffixed("api"));
    let metadata = metadata.with_annotations(PASSTHROUGH.into_iter().filter(|_| kind == INGRESS.kind));
    let fields = json!({"metadata": metadata.with_annotations(annotations(config)), "spec": spec});
    let route = |address: Address| Desired { object: address.object(fields.clone()), address, only_metadata: false };
    route_addresses(config, kind).into_iter().map(route).collect()
}
