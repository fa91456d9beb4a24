//! How clients reach the tenant's API, and who gets in.

use serde_json::{Value, json};
use sublet_core::json::{Json, without_nulls};

use super::Converted;
use super::rules::{MISFIT, Outcome, feature_gates, is_on};

const INGRESS: &str = "controlPlane.ingress";
const SERVICE: &str = "controlPlane.service";
const TLS_ROUTE: &str = "controlPlane.tlsRoute";
pub const NAMES: &str = "controlPlane.proxy.extraSANs";

fn expose(kind: &str, section: &Value, to: &mut Converted) -> Outcome {
    if to.cluster.has("expose") {
        return Err("a tenant is exposed in one way");
    }
    to.cluster.set("expose.type", kind);
    to.class.set("expose.types", json!([kind]));
    if section.entries("annotations").next().is_some() {
        to.class.set("expose.annotations", section["annotations"].clone());
    }
    Ok(())
}

/// Only the class can give a tenant its hostname.
fn hostname(section: &Value, to: &mut Converted) -> Outcome {
    let host = section["host"].as_str().filter(|host| !host.is_empty());
    let host = host.ok_or("it needs a host, for the class's expose.hostnames")?;
    to.class.map_mut("expose.hostnames").insert(to.key.to_string(), host.into());
    Ok(())
}

pub fn ingress(section: &Value, to: &mut Converted) -> Outcome {
    if is_on(section) {
        expose("Ingress", section, to)?;
        hostname(section, to)?;
        to.take_rest(INGRESS, section, &["enabled", "host", "annotations", "pathType"]);
    }
    Ok(())
}

pub fn tls_route(section: &Value, to: &mut Converted) -> Outcome {
    if is_on(section) {
        let [parent] = section.items("parentRefs") else { return Err("the class's expose.gateway is one Gateway") };
        let namespace = parent["namespace"].as_str().unwrap_or(to.key.namespace.as_str());
        let gateway = json!({"namespace": namespace, "name": parent["name"]});
        to.class.set("expose.gateway", gateway);
        expose("TLSRoute", section, to)?;
        hostname(section, to)?;
        to.take_rest(TLS_ROUTE, section, &["enabled", "host", "annotations", "apiVersion", "parentRefs"]);
    }
    Ok(())
}

pub fn service(section: &Value, to: &mut Converted) -> Outcome {
    let (kind, mut used) = (section.text("spec.type"), Vec::new());
    if matches!(kind, "NodePort" | "LoadBalancer") {
        expose(kind, section, to)?;
        used.extend(["spec.type", "annotations"]);
    }
    let ranges = "spec.loadBalancerSourceRanges";
    if kind == "LoadBalancer" && section.has(ranges) {
        to.cluster.set("expose.sourceRanges", section.at(ranges).clone());
        used.push(ranges);
    }
    to.take_rest(SERVICE, section, &used);
    Ok(())
}

/// The certificate covers `expose.address`, so the first extra SAN is assumed to be what clients dial.
pub fn address(settings: &Value, to: &mut Converted) {
    let kind = to.cluster.text("expose.type").to_owned();
    let mut names = settings.texts(NAMES);
    if matches!(kind.as_str(), "NodePort" | "LoadBalancer") {
        match names.next() {
            Some(name) => to.cluster.set("expose.address", name),
            None if kind == "NodePort" => to.list(SERVICE, "set expose.address to an address of the host's nodes"),
            None => {}
        }
    }
    for name in names {
        to.cluster.push("controlPlane.certSANs", name.into());
    }
}

/// Removes `--name=value`, and returns the value.
fn pull(flags: &mut Vec<Value>, name: &str) -> Option<String> {
    let start = format!("--{name}=");
    let index = flags.iter().position(|flag| flag.text("").starts_with(start.as_str()))?;
    flags.remove(index).text("").strip_prefix(start.as_str()).map(str::to_owned)
}

/// Prefixes are spelt out as the flags imply them, so that the tenant's role bindings name the same users.
fn provider(flags: &mut Vec<Value>) -> Option<Value> {
    let (issuer, client) = (pull(flags, "oidc-issuer-url")?, pull(flags, "oidc-client-id")?);
    let claim = pull(flags, "oidc-username-claim");
    let prefix = match pull(flags, "oidc-username-prefix").filter(|prefix| !prefix.is_empty()) {
        Some(prefix) if prefix != "-" => prefix,
        None if claim.as_deref() != Some("email") => format!("{issuer}#"),
        _ => String::new(),
    };
    let mut provider = json!({"issuer": issuer, "audiences": [client], "username": {"claim": claim, "prefix": prefix}});
    if let Some(claim) = pull(flags, "oidc-groups-claim") {
        let prefix = pull(flags, "oidc-groups-prefix").unwrap_or_default();
        provider.set("groups", json!({"claim": claim, "prefix": prefix}));
    }
    while let Some(required) = pull(flags, "oidc-required-claim") {
        let (claim, value) = required.split_once('=')?;
        provider.map_mut("requiredClaims").insert(claim.into(), value.into());
    }
    Some(without_nulls(provider))
}

pub fn api_server_flags(given: &Value, to: &mut Converted) -> Outcome {
    let all = given.as_array().ok_or(MISFIT)?;
    let mut flags = all.clone();
    match provider(&mut flags) {
        Some(provider) => to.cluster.push("access.oidc", provider),
        None => flags.clone_from(all),
    }
    if pull(&mut flags, "audit-policy-file").is_some() {
        to.cluster.set("access.audit", json!({}));
        to.list("extraArgs --audit-policy-file", "the log is on; write the policy's rules in access.audit.rules");
    }
    feature_gates(&Value::Array(flags), to)
}
