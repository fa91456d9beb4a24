//! The Service ports that a tenant's Ingresses and routes send traffic to.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sublet_core::host_names;
use sublet_core::json::Json;

const OF_INGRESS: [&str; 2] = ["spec.defaultBackend.service", "spec.rules[].http.paths[].backend.service"];
/// A mirrored request is nobody's to answer, so a filter's backend is not among them.
const OF_ROUTE: &str = "spec.rules[].backendRefs[]";
const KEPT: &str = "backends";

/// A Service on the host, and the name or the number of its port, as an Ingress or a route gives them.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Reference(String, String);

/// A port of a Service on the host.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Backend {
    pub service: String,
    /// Its name, which is empty if it is the Service's only port.
    pub port: String,
    pub is_v6: bool,
}

/// Keeps only the hostnames and the backends of an Ingress or a route.
pub fn trim(object: &mut Value) {
    let reference = |backend: &Value| {
        let number = backend.int("port").or(backend.int("port.number"));
        let port = number.map_or_else(|| backend.text("port.name").to_owned(), |number| number.to_string());
        Reference(backend.text("name").to_owned(), port)
    };
    let all: BTreeSet<_> =
        OF_INGRESS.into_iter().chain([OF_ROUTE]).flat_map(|path| object.each(path)).map(reference).collect();
    host_names::trim(object);
    object.set(KEPT, json!(all));
}

/// What [`trim`] has kept.
pub fn references(trimmed: &Value) -> Vec<Reference> {
    Vec::deserialize(trimmed.at(KEPT)).unwrap_or_default()
}

/// The ports of a Service that are referred to. One with no selector has endpoints of its own, which sleep leaves.
pub fn of(service: &Value, references: &BTreeSet<Reference>) -> Vec<Backend> {
    let is_referred_to = |port: &&Value| {
        let forms = [port.text("name").to_owned(), port["port"].to_string()];
        service.has("spec.selector")
            && matches!(port.text("protocol"), "" | "TCP")
            && forms.into_iter().any(|form| references.contains(&Reference(service.name().to_owned(), form)))
    };
    let is_v6 = service.texts("spec.ipFamilies").next() == Some("IPv6");
    let backend = |port: &Value| Backend { service: service.name().into(), port: port.text("name").into(), is_v6 };
    service.items("spec.ports").iter().filter(is_referred_to).map(backend).collect()
}
