//! Every kind that the syncer syncs: one short description each.

mod admission;
mod api_service;
pub mod cloud_identity;
pub mod component_metrics;
mod config;
mod definition;
mod devices;
pub mod dns;
pub mod endpoints;
mod event;
mod exposure;
mod first_namespace;
mod gateway;
mod host_classes;
mod host_roles;
mod ingress;
pub mod kubelet_address;
mod links;
pub mod metrics;
mod network_policy;
pub mod node;
pub mod pdb;
mod plugin_rights;
pub mod pod;
pub mod pod_group;
mod pv;
mod pvc;
mod quota;
mod readdress;
pub mod reservation;
mod service;
mod shared;
pub mod snapshot;
#[cfg(test)]
mod tests;
mod user_namespaces;
mod writes;

pub use admission::SERVICE_WEBHOOK_PATH;
pub use gateway::{ROUTES, TLS_ROUTE};
pub use pvc::SELECTED_NODE;

#[expect(deprecated)]
pub use crate::deprecated::budget;
use crate::resource::{CONFIG_MAP, SECRET};
use crate::settings::Settings;
use crate::sync::Kind;

/// Finds a field of a pod, or of a pod template, that no tenant supports.
pub fn check_pod(pod: &serde_json::Value) -> Result<(), String> {
    crate::sync::fields::check(pod::fields::TABLE, pod)
}

/// Finds a field of a Service that no tenant supports.
pub fn check_service(service: &serde_json::Value) -> Result<(), String> {
    crate::sync::fields::check(service::TABLE, service)
}

pub fn all(settings: &Settings) -> Vec<Kind> {
    let routes = gateway::RESOURCES.into_iter().filter(|_| !settings.gateways.is_empty());
    let mut kinds = vec![
        first_namespace::kind(),
        node::kind(),
        service::kind(),
        api_service::kind(),
        links::kind(),
        config::kind(CONFIG_MAP),
        config::kind(SECRET),
        pod::signers::watching(settings, pod::kind()),
        admission::kind(),
        dns::kind(),
        pdb::kind(),
        pvc::kind(),
        pv::kind(),
        endpoints::kind(),
        ingress::kind(),
        network_policy::kind(),
        exposure::kind(),
        definition::kind([snapshot::SNAPSHOT, snapshot::CLASS].into_iter().chain(routes)),
        metrics::kind(),
        event::kind(),
    ];
    kinds.splice(0..0, cloud_identity::kind(settings));
    kinds.extend(host_classes::kinds(settings));
    kinds.extend(devices::kinds(settings));
    kinds.extend(pod_group::kind(settings));
    kinds.extend(gateway::kinds(settings));
    kinds.extend(snapshot::kinds());
    kinds.extend([node::leases(), writes::kind()]);
    kinds.extend(settings.plugins.as_ref().map(plugin_rights::kind));
    kinds.extend(settings.host_roles.as_deref().map(host_roles::kind));
    kinds.extend(settings.quota.is_some().then(quota::kind));
    kinds.extend(shared::kinds(settings));
    kinds
}
