//! Tenants other than the usual shared one.

use sublet_core::json::merge;
use sublet_e2e::prelude::*;

use super::setup::keep;

/// The host Gateway that the granted tenant may attach routes to, as namespace and name.
pub const GATEWAY: (&str, &str) = ("e2e-gateways", "public");

/// The host namespace whose pods may reach those of the granted tenant.
pub const EDGE: &str = "e2e-edge";

/// A shared tenant whose class grants what the default one withholds.
pub async fn granted() -> Result<Tenant> {
    let host = Cluster::host().await?;
    for (name, value) in [("e2e-low", 100), ("e2e-high", 1000)] {
        keep(&host, &PRIORITY_CLASS.at("", name), json!({"value": value, "preemptionPolicy": "Never"})).await?;
    }
    let mut class = host.get(&CLASS.at("", "default")).await?.pick(&["spec"]);
    let grants = json!({
        "priorityClasses": ["e2e-low", "e2e-high"],
        "network": {"endpointRanges": ["192.0.2.0/24"], "trustedNamespaces": [EDGE], "gateways": [{"namespace": GATEWAY.0, "name": GATEWAY.1}]},
        "sync": {"allowedAnnotations": ["example.com/*", "nginx.ingress.kubernetes.io/auth-secret"]},
    });
    merge(&mut class["spec"], &grants);
    keep(&host, &CLASS.at("", "e2e-granted"), class).await?;
    Tenant::shared_as("granted", json!({"className": "e2e-granted", "controlPlane": {"optimizeFor": "Speed"}})).await
}

/// A neighbour of the shared tenant, for what would disturb other tests there.
pub async fn second_tenant() -> Result<Tenant> {
    Tenant::shared_as("neighbour", json!({"controlPlane": {"optimizeFor": "Speed"}})).await
}

pub fn ephemeral() -> Value {
    json!({"controlPlane": {"optimizeFor": "Speed", "storage": {"ephemeral": true}}})
}
