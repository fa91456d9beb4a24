//! ConfigMaps and Secrets, copied while a copy refers to them. The others cost the syncer nothing.

use serde_json::Value;

use crate::json::{Json, merge};
use crate::resource::{Key, Resource, SECRET};
use crate::sync::{Context, Kind, Side, Watch, copy};

/// The host's controllers would fill these with the host's own credentials, or act on them.
const ACTIVE_TYPES: [&str; 2] = ["kubernetes.io/service-account-token", "bootstrap.kubernetes.io/token"];

pub fn kind(resource: Resource) -> Kind {
    let plan = move |cx: &mut Context<'_>, key: &Key| {
        if cx.is_used(resource.kind, key) {
            self::copy(cx, resource, key);
        } else if cx.get(Side::Host, &cx.copy_address(resource, key)).is_some() {
            copy::keep(cx, resource, key, |_, _, _| Ok(None));
        }
    };
    let copies = Watch::copies(resource);
    let copies = if resource == SECRET { copies.trimmed(super::pod::token::trim) } else { copies };
    let watches = [Watch::changes(Side::Tenant, resource), copies];
    Kind { subject: Some(resource), ..Kind::new(resource.kind, watches, plan) }
}

pub fn copy(cx: &mut Context<'_>, resource: Resource, key: &Key) {
    if super::shared::created::is_in_place(cx, resource, key) {
        return;
    }
    copy::keep(cx, resource, key, |_, original, mut copy| {
        merge(&mut copy, &original.pick(&["data", "binaryData", "immutable", "type"]));
        if ACTIVE_TYPES.contains(&original.text("type")) {
            copy.set("type", "Opaque");
        }
        // Labels are how host controllers, such as a dashboard loader or Argo CD, find configuration to act on.
        copy.map_mut("metadata.labels").retain(|key, _: &mut Value| crate::names::is_sublets(key));
        Ok(Some(copy))
    });
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::resource::{CONFIG_MAP, DEFINITION, Keep};
    use crate::sync::Topic;
    use crate::testing::World;

    #[test]
    fn what_no_pod_uses_is_neither_held_in_memory_nor_copied() {
        let mut world = World::new();
        for watch in crate::kinds::all(&world.settings).into_iter().flat_map(|kind| kind.watches) {
            if watch.side == Side::Tenant && [CONFIG_MAP, SECRET, DEFINITION].contains(&watch.resource) {
                assert!(matches!(watch.keep, Keep::Nothing), "{} are held", watch.resource.plural);
            }
        }
        for resource in [CONFIG_MAP, SECRET] {
            let address = resource.at("shop", "spare");
            world.put(Side::Tenant, &address, json!({"data": {"a": "Yg=="}}));
            assert_eq!(world.writes(&kind(resource), &address.key), [""; 0]);
            world.facts.push((Topic::Use(resource.kind, address.key.clone()), Value::Null));
            assert_eq!(world.writes(&kind(resource), &address.key), [format!("host create {}", resource.kind)]);
        }
    }
}
