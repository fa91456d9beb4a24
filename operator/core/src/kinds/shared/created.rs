//! What the host's controller creates for a custom object, mirrored beside that object in the tenant.

use serde_json::{Value, json};

use crate::json::Json;
use crate::names::HostName;
use crate::resource::{Address, CONFIG_MAP, Key, Resource, SECRET, SERVICE};
use crate::sharing::{Shared, resource_of, shown_in};
use crate::sync::{Context, Kind, Side, Topic, Watch, copy, mirror};

/// Annotation on such a mirror: its name on the host.
const CREATED: &str = "sublet.dev/created-as";

pub fn kinds() -> [Kind; 3] {
    [CONFIG_MAP, SECRET, SERVICE]
        .map(|resource| Kind::new(kind_name(resource), Vec::<Watch>::new(), move |cx, key| plan(cx, resource, key)))
}

fn kind_name(resource: Resource) -> &'static str {
    match resource.kind {
        "ConfigMap" => "CreatedConfigMap",
        "Secret" => "CreatedSecret",
        _ => "CreatedService",
    }
}

/// Whether the tenant's object is a mirror of the host object that has its copy's name. It then needs no copy.
pub fn is_in_place(cx: &Context<'_>, resource: Resource, key: &Key) -> bool {
    cx.get(Side::Tenant, &resource.keyed(key)).is_some_and(|found| mirrors(&found, HostName::of(key).as_str()))
}

fn mirrors(object: &Value, host_name: &str) -> bool {
    mirror::is_mirror(object) && object.annotation(CREATED) == Some(host_name)
}

/// Each object's key in the tenant and name on the host. That name has a hash, so it cannot match an unrelated object.
fn expected(shared: &Shared, original: &Value) -> Vec<(Address, String)> {
    let mut expected = Vec::new();
    for created in &shared.grant.creates {
        let names = original.each(created.path.as_deref().unwrap_or("metadata.name"));
        for name in names.into_iter().filter_map(Value::as_str).filter(|name| !name.is_empty()) {
            let (namespace, suffix) = (original.namespace(), &created.suffix);
            let address = resource_of(created.kind).at(namespace, &format!("{name}{suffix}"));
            expected.push((address, format!("{}{suffix}", HostName::of(&Key::new(namespace, name)))));
        }
    }
    expected
}

pub(super) fn state(cx: &mut Context<'_>, shared: &Shared, original: &Value) {
    if original.is_terminating() {
        return;
    }
    let owner = shared.served.resource().owner(original.name(), original.uid(), false);
    for (address, name) in expected(shared, original) {
        cx.state(Topic::Use(kind_name(address.resource), address.key), json!({"name": name, "owner": owner}));
    }
}

/// The tenant could not delete what the controller leaves behind, and it would conflict with the tenant's objects.
pub(super) fn remove(cx: &mut Context<'_>, shared: &Shared, original: &Value) {
    for (address, name) in expected(shared, original) {
        let (resource, topic) = (address.resource, Topic::Use(kind_name(address.resource), address.key.clone()));
        if cx.view().facts(&topic).iter().any(|maker| maker.text("owner.uid") != original.uid()) {
            continue;
        }
        if let Some(host) = on_host(cx, resource, &name) {
            cx.delete(Side::Host, resource, &host, None);
        }
        if let Some(found) = cx.get(Side::Tenant, &address).filter(|found| mirrors(found, &name)) {
            cx.delete(Side::Tenant, resource, &found, None);
        }
    }
}

fn on_host(cx: &Context<'_>, resource: Resource, name: &str) -> Option<Value> {
    cx.get(Side::Host, &resource.at(cx.settings.id.as_str(), name)).filter(|host| !copy::is_copy(resource, host))
}

/// A mirror that nothing asks for any more is left to its owner, so that ending the sharing deletes nothing.
fn plan(cx: &mut Context<'_>, resource: Resource, key: &Key) {
    let makers = cx.view().facts(&Topic::Use(kind_name(resource), key.clone()));
    let Some(maker) = makers.first() else { return };
    let (address, name) = (resource.keyed(key), maker.text("name"));
    let mut wanted =
        on_host(cx, resource, name).and_then(|host| shown_in(cx.settings.cluster_domain(), resource, &host));
    if let Some(own) = cx.get(Side::Tenant, &address).filter(|found| !mirrors(found, name)) {
        if wanted.is_some() {
            cx.warn(resource, &own, "Contested", "this object hides one that the host has made under its name");
        }
        return;
    }
    if let Some(wanted) = &mut wanted {
        wanted.set_annotation(CREATED, name);
        wanted.push("metadata.ownerReferences", maker["owner"].clone());
    }
    mirror::keep(cx, address, wanted);
}
