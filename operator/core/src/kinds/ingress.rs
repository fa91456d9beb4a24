//! Ingresses of the host's IngressClasses. The others are for a controller in the tenant.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::service::{backend, status};
use crate::json::Json;
use crate::names::HostName;
use crate::resource::{INGRESS, INGRESS_CLASS, Key, SECRET};
use crate::sync::copy::{self, Translation};
use crate::sync::fields::{self, Fields};
use crate::sync::{Context, Kind, Side, annotations, mirror};

const BACKENDS: [&str; 2] = ["spec.defaultBackend", "spec.rules[].http.paths[].backend"];
const LEGACY_CLASS: &str = "kubernetes.io/ingress.class";
/// Their value is a Secret's `name` or `namespace/name`.
const SECRET_ANNOTATIONS: [&str; 3] = [
    "nginx.ingress.kubernetes.io/auth-secret",
    "nginx.ingress.kubernetes.io/auth-tls-secret",
    "nginx.ingress.kubernetes.io/proxy-ssl-secret",
];
const TABLE: &[Fields] = &[
    Fields { paths: &["spec"], passed: "ingressClassName", translated: "defaultBackend rules tls", refused: &[] },
    Fields {
        paths: &BACKENDS,
        passed: "",
        translated: "service",
        refused: &[("resource", "it would name an object of the host's")],
    },
];

pub fn kind() -> Kind {
    Kind::copied(INGRESS, |cx, key| {
        if let Some((ingress, held)) = copy::keep(cx, INGRESS, key, translate) {
            status::carry_up(cx, INGRESS, &ingress, &held);
        }
    })
}

/// CEL that is true if the Ingress that `root` names is for the host's controller.
pub(super) fn is_hosts_cel(cx: &Context<'_>, root: &str) -> String {
    let classes = cx.view().list(Side::Tenant, INGRESS_CLASS, "");
    let mirrored: Value = classes.iter().filter(|class| mirror::is_mirror(class)).map(Json::name).collect();
    format!(
        "{root}.metadata.?annotations[?'{LEGACY_CLASS}'].or({root}.?spec.?ingressClassName).orValue('') in {mirrored}"
    )
}

fn translate(cx: &mut Context<'_>, ingress: &Value, mut copy: Value) -> Translation {
    let class = ingress.annotation(LEGACY_CLASS).unwrap_or(ingress.text("spec.ingressClassName"));
    let mirrored = cx.get(Side::Tenant, &INGRESS_CLASS.at("", class)).map(|class| mirror::is_mirror(&class));
    // The tenant can put the label of a mirror on anything.
    if mirrored != Some(false) && !class.is_empty() {
        cx.settings.bounds.ingress_classes.check(INGRESS_CLASS.kind, class)?;
    }
    if mirrored != Some(true) {
        return Ok(None);
    }
    fields::check(TABLE, ingress)?;
    crate::host_names::check(cx.settings.bounds.host_names.as_deref(), INGRESS, ingress)?;
    let namespace = ingress.namespace();
    copy.set("spec", ingress["spec"].clone());
    copy.set("spec.ingressClassName", class);
    copy.set_annotation(LEGACY_CLASS, Value::Null);
    let mut backends = BTreeSet::new();
    for path in BACKENDS {
        copy.visit(&format!("{path}.service"), &mut |service| backends.extend(redirect(cx, ingress, service)));
    }
    let served = copy::held(cx, INGRESS, ingress);
    annotations::vet(cx, INGRESS, ingress, &backends, served.as_ref(), &mut copy)?;
    copy.visit("spec.tls[].secretName", &mut |name| {
        cx.uses(SECRET.kind, Key::new(namespace, name.text("")));
        copy::rename(namespace, name);
    });
    for (annotation, written) in SECRET_ANNOTATIONS.iter().filter_map(|key| Some((key, ingress.annotation(key)?))) {
        let (written_namespace, name) = written.split_once('/').unwrap_or((namespace, written));
        if written_namespace != namespace {
            return Err(format!("the annotation {annotation} can name only a Secret of the Ingress's own namespace"));
        }
        let key = Key::new(namespace, name);
        copy.set_annotation(annotation, format!("{}/{}", cx.settings.id, HostName::of(&key)));
        cx.uses(SECRET.kind, key);
    }
    Ok(Some(copy))
}

/// Points a backend at a copy. Returns the Service that it names, and the one that serves it.
fn redirect(cx: &mut Context<'_>, ingress: &Value, service: &mut Value) -> [Key; 2] {
    let named = Key::new(ingress.namespace(), service.text("name"));
    let target = backend::resolve(cx, &named).unwrap_or_else(|why| {
        cx.warn(INGRESS, ingress, fields::NOT_HONORED, &backend::unserved(&named, &why));
        named.clone()
    });
    // The two Services agree on a port's number, but need not on its name.
    if target != named
        && let Some(number) = backend::port_number(cx, &named, service.text("port.name"))
    {
        service.set("port", json!({"number": number}));
    }
    service.set("name", HostName::of(&target).as_str());
    [named, target]
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::networking::v1::{IngressBackend, IngressSpec};

    use super::*;
    use crate::resource::SERVICE;
    use crate::testing::World;

    #[test]
    fn a_backend_that_is_an_external_name_reaches_its_service_or_gets_an_event() {
        let mut world = World::new();
        world.put(Side::Tenant, &INGRESS_CLASS.at("", "nginx"), mirror::marked(json!({}), &json!({})));
        let service = json!({"name": "alias", "port": {"name": "http"}});
        let spec = json!({"ingressClassName": "nginx", "defaultBackend": {"service": service}});
        let ingress = INGRESS.at("shop", "site").object(json!({"spec": spec}));
        for (hostname, target, port, events) in [
            ("web.other.svc.cluster.local", Key::new("other", "web"), json!({"number": 80}), 0),
            ("example.test", Key::new("shop", "alias"), json!({"name": "http"}), 1),
        ] {
            let alias =
                json!({"type": "ExternalName", "externalName": hostname, "ports": [{"name": "http", "port": 80}]});
            world.put(Side::Tenant, &SERVICE.at("shop", "alias"), json!({"spec": alias}));
            let mut cx = world.context();
            let copy = translate(&mut cx, &ingress, json!({})).unwrap().unwrap();
            assert_eq!(copy.at("spec.defaultBackend.service"), &json!({"name": HostName::of(&target), "port": port}));
            assert_eq!(cx.plan.events.len(), events);
        }
    }

    #[test]
    fn every_field_of_an_ingress_is_classified() {
        fields::assert_classified::<IngressSpec>(TABLE, "spec");
        fields::assert_classified::<IngressBackend>(TABLE, "spec.defaultBackend");
    }
}
