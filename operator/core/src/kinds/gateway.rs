//! Gateway API routes that attach to the host's Gateways. The others are for a controller in the tenant.

use std::collections::BTreeSet;

use serde_json::Value;

use super::definition;
use super::service::backend;
use crate::json::Json;
use crate::names::HostName;
use crate::resource::{Key, Resource};
use crate::settings::Settings;
use crate::sync::copy::{self, Translation};
use crate::sync::fields::NOT_HONORED;
use crate::sync::{Context, Kind, Side, Watch, annotations};

const GRANT: Resource = Resource::new("gateway.networking.k8s.io/v1beta1", "ReferenceGrant", "referencegrants");
pub const ROUTES: [Resource; 3] = [
    Resource::new("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes"),
    Resource::new("gateway.networking.k8s.io/v1", "GRPCRoute", "grpcroutes"),
    Resource::new("gateway.networking.k8s.io/v1alpha2", "TLSRoute", "tlsroutes"),
];
/// Gateway API 1.5 and later serve only this one in their standard channel.
pub const TLS_ROUTE: Resource = Resource::new("gateway.networking.k8s.io/v1", "TLSRoute", "tlsroutes");
pub const RESOURCES: [Resource; 4] = [ROUTES[0], ROUTES[1], ROUTES[2], GRANT];
const COPIED: [&str; 3] = ["hostnames", "parentRefs", "rules"];
const FILTERS: [&str; 2] = ["spec.rules[].filters[]", "spec.rules[].backendRefs[].filters[]"];
const BACKENDS: [&str; 3] = [
    "spec.rules[].backendRefs[]",
    "spec.rules[].filters[].requestMirror.backendRef",
    "spec.rules[].backendRefs[].filters[].requestMirror.backendRef",
];
/// The filters that refer to no object, or only to a backend.
const KNOWN_FILTERS: [&str; 6] =
    ["RequestHeaderModifier", "ResponseHeaderModifier", "RequestRedirect", "URLRewrite", "RequestMirror", "CORS"];

pub fn kinds(settings: &Settings) -> Vec<Kind> {
    let kind = |resource: Resource| {
        let kind = Kind::copied(resource, move |cx, key| plan(cx, resource, key));
        kind.watching(Watch::new(Side::Tenant, GRANT))
    };
    // With no Gateway granted, the copies from an earlier grant must still be deleted.
    let sweeper = |resource: Resource| {
        Kind::new(resource.kind, [Watch::copies(resource)], move |cx, key| {
            drop(copy::keep(cx, resource, key, |_, _, _| Ok(None)));
        })
    };
    ROUTES.into_iter().chain([TLS_ROUTE]).map(if settings.gateways.is_empty() { sweeper } else { kind }).collect()
}

fn is_hosts(cx: &Context<'_>, route: &Value, parent: &Value) -> bool {
    let namespace = parent["namespace"].as_str().unwrap_or(route.namespace());
    matches!(parent.text("kind"), "" | "Gateway")
        && cx.settings.gateways.iter().any(|gateway| gateway.namespace == namespace && parent["name"] == *gateway.name)
}

/// CEL that is true if the route that `root` names has a parent that [`is_hosts`].
pub(super) fn is_hosts_cel(cx: &Context<'_>, root: &str) -> String {
    let gateways: Value =
        cx.settings.gateways.iter().map(|gateway| format!("{}/{}", gateway.namespace, gateway.name)).collect();
    format!(
        "{root}.?spec.?parentRefs.orValue([]).exists(parent, parent.?kind.orValue('') in ['', 'Gateway'] \
         && parent[?'namespace'].orValue(request.namespace) + '/' + parent.?name.orValue('') in {gateways})"
    )
}

fn plan(cx: &mut Context<'_>, resource: Resource, key: &Key) {
    if !definition::is_shared(cx, resource) || resource == ROUTES[2] && definition::is_shared(cx, TLS_ROUTE) {
        return;
    }
    let Some((route, copy)) = copy::keep(cx, resource, key, |cx, route, copy| translate(cx, resource, route, copy))
    else {
        return;
    };
    // Each parent's controller owns its own entry.
    let own = route.items("status.parents").iter().filter(|parent| !is_hosts(cx, &route, &parent["parentRef"]));
    let parents: Vec<_> = own.chain(copy::status(cx, &route, &copy).items("parents")).cloned().collect();
    if parents != route.items("status.parents") {
        let is_dropped = |entry: &Value| {
            let same = |kept: &Value| kept["controllerName"] == entry["controllerName"];
            is_hosts(cx, &route, &entry["parentRef"]) && !copy.items("status.parents").iter().any(same)
        };
        if route.items("status.parents").iter().any(is_dropped)
            && copy::status_of_others(cx, resource, &route).get("f:parents").is_some()
        {
            let message = "an entry of status.parents is removed: only the host reports on the host's Gateways";
            cx.warn(resource, &route, NOT_HONORED, message);
        }
        cx.set_status(resource, &route, &serde_json::json!({"parents": parents}));
    }
}

fn translate(cx: &mut Context<'_>, resource: Resource, route: &Value, mut copy: Value) -> Translation {
    copy.set("spec", route["spec"].pick(&COPIED));
    copy.retain("spec.parentRefs", |parent| is_hosts(cx, route, parent));
    if !copy.has("spec.parentRefs") {
        return Ok(None);
    }
    for (field, _) in route.entries("spec").filter(|(field, _)| !COPIED.contains(field)) {
        cx.warn(resource, route, NOT_HONORED, &format!("spec.{field} has no effect on the host's Gateways"));
    }
    crate::host_names::check(cx.settings.bounds.host_names.as_deref(), resource, route)?;
    copy.visit("spec.parentRefs[]", &mut |parent| {
        parent.map_mut("").entry("namespace").or_insert_with(|| route.namespace().into());
    });
    let mut filters = FILTERS.iter().flat_map(|path| route.each(path)).map(|filter| filter.text("type"));
    if let Some(filter) = filters.find(|filter| !KNOWN_FILTERS.contains(filter)) {
        return Err(format!("the filter {filter} is not supported in a tenant: it would name an object of the host's"));
    }
    let mut backends = BTreeSet::new();
    for path in BACKENDS {
        route.each(path).into_iter().try_for_each(|backend| check_backend(cx, resource, route, backend))?;
        copy.visit(path, &mut |reference| backends.extend(redirect(cx, resource, route, reference)));
    }
    let served = copy::held(cx, resource, route);
    annotations::vet(cx, resource, route, &backends, served.as_ref(), &mut copy)?;
    Ok(Some(copy))
}

/// Points a backend at a copy. Returns the Service that it names, and the one that serves it.
fn redirect(cx: &mut Context<'_>, resource: Resource, route: &Value, reference: &mut Value) -> [Key; 2] {
    let named = Key::new(reference["namespace"].as_str().unwrap_or(route.namespace()), reference.text("name"));
    // Otherwise an ExternalName would be a way round the other namespace's ReferenceGrants.
    let granted = backend::resolve(cx, &named).and_then(|target| {
        let direct = serde_json::json!({"namespace": target.namespace, "name": target.name});
        check_backend(cx, resource, route, &direct).map(|()| target)
    });
    let target = granted.unwrap_or_else(|why| {
        cx.warn(resource, route, NOT_HONORED, &backend::unserved(&named, &why));
        named.clone()
    });
    reference.unset("namespace");
    reference.set("name", HostName::of(&target).as_str());
    [named, target]
}

/// All copies share a namespace, so the host cannot check the tenant's ReferenceGrants.
fn check_backend(cx: &Context<'_>, resource: Resource, route: &Value, backend: &Value) -> Result<(), String> {
    let (name, namespace) = (backend.text("name"), backend["namespace"].as_str().unwrap_or(route.namespace()));
    if name.is_empty() {
        return Err(format!("the backend {:.100} has no name", backend.to_string()));
    } else if !matches!(backend.text("kind"), "" | "Service") || !backend.text("group").is_empty() {
        return Err(format!("the backend {name} is not supported in a tenant: only a Service is"));
    }
    let grants = |grant: &Value| {
        grant
            .items("spec.from")
            .iter()
            .any(|from| from["kind"] == resource.kind && from["namespace"] == route.namespace())
            && grant
                .items("spec.to")
                .iter()
                .any(|to| to["kind"] == "Service" && (!to.has("name") || to["name"] == name))
    };
    if namespace == route.namespace() || cx.view().list(Side::Tenant, GRANT, namespace).iter().any(grants) {
        return Ok(());
    }
    Err(format!("no ReferenceGrant in {namespace} allows the backend {name}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::resource::SERVICE;
    use crate::testing::World;

    fn world() -> World {
        let mut world = World::new();
        world.settings.gateways = serde_json::from_value(json!([{"namespace": "edge", "name": "public"}])).unwrap();
        world
    }

    fn route() -> Value {
        let rule = json!({"backendRefs": [{"name": "alias", "port": 80}]});
        let spec = json!({"parentRefs": [{"namespace": "edge", "name": "public"}], "rules": [rule]});
        ROUTES[0].at("shop", "site").object(json!({"spec": spec}))
    }

    /// The copy, and the text of the Events.
    fn translated(world: &World, route: &Value) -> (Value, String) {
        let mut cx = world.context();
        let copy = translate(&mut cx, ROUTES[0], route, json!({})).unwrap().unwrap();
        (copy, cx.plan.events.iter().map(|event| event.text("message")).collect())
    }

    #[test]
    fn a_field_that_is_not_copied_gets_an_event() {
        let mut route = route();
        route.set("spec.useDefaultGateways", "All");
        let (copy, told) = translated(&world(), &route);
        assert!(!copy.has("spec.useDefaultGateways") && told.contains("spec.useDefaultGateways"), "{copy} {told}");
    }

    #[test]
    fn a_route_follows_an_external_name_only_where_a_reference_grant_allows() {
        let mut world = world();
        let alias = json!({"spec": {"type": "ExternalName", "externalName": "web.other.svc.cluster.local"}});
        world.put(Side::Tenant, &SERVICE.at("shop", "alias"), alias);
        let leads_to = |copy: &Value, key: &Key| {
            copy.each("spec.rules[].backendRefs[]") == [&json!({"name": HostName::of(key), "port": 80})]
        };
        let (copy, told) = translated(&world, &route());
        assert!(leads_to(&copy, &Key::new("shop", "alias")) && told.contains("ReferenceGrant"), "{copy} {told}");

        let grant = json!({"from": [{"kind": "HTTPRoute", "namespace": "shop"}], "to": [{"kind": "Service"}]});
        world.put(Side::Tenant, &GRANT.at("other", "shop"), json!({"spec": grant}));
        let (copy, told) = translated(&world, &route());
        assert!(leads_to(&copy, &Key::new("other", "web")) && told.is_empty(), "{copy} {told}");
    }
}
