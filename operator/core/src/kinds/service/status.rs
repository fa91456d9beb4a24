//! The status of a Service or an Ingress. It is the host's, but a controller in the tenant may write what the host has
//! not: conditions of its own, and an address while the host gives none.

use std::cell::LazyCell;

use serde_json::{Value, json};

use crate::json::Json;
use crate::resource::{Resource, SERVICE};
use crate::sync::fields::NOT_HONORED;
use crate::sync::{Context, copy};

const ADDRESSES: &str = "loadBalancer.ingress";

pub fn carry_up(cx: &mut Context<'_>, resource: Resource, original: &Value, held: &Value) {
    let (status, notices) = merged(cx, resource, original, held);
    for notice in notices {
        cx.warn(resource, original, NOT_HONORED, &notice);
    }
    cx.set_status(resource, original, &status);
}

/// The status, and what to tell the tenant of it.
fn merged(cx: &Context<'_>, resource: Resource, original: &Value, held: &Value) -> (Value, Vec<String>) {
    let (mut status, own, mut notices) = (copy::status(cx, original, held), &original["status"], Vec::new());
    // What the syncer wrote itself must go when the host withdraws it.
    let others = LazyCell::new(|| copy::status_of_others(cx, resource, original));
    let is_written = |parent: &str, field: &str| others[parent].get(field).is_some();
    let replaced = |what: &str| format!("what was written to {what} is replaced: a controller on the host sets it");

    let addresses = own.items(ADDRESSES);
    if !addresses.is_empty() && addresses != status.items(ADDRESSES) && is_written("f:loadBalancer", "f:ingress") {
        if status.items(ADDRESSES).is_empty() {
            status.set(ADDRESSES, addresses.to_vec());
            // On the copy, it would take over the traffic of any pod of the host's to that IP.
            let routed = addresses.iter().filter(|address| address.has("ip") && address["ipMode"] != "Proxy");
            notices.extend(routed.filter(|_| resource == SERVICE).map(|address| {
                format!(
                    "the nodes do not route {} to this Service, since the host did not assign it",
                    address.text("ip")
                )
            }));
        } else {
            notices.push(replaced("status.loadBalancer"));
        }
    }
    for condition in own.items("conditions") {
        let hosts = status.items("conditions").iter().find(|hosts| hosts["type"] == condition["type"]).cloned();
        let key = format!("k:{}", json!({"type": condition["type"]}));
        if hosts.as_ref() != Some(condition) && is_written("f:conditions", &key) {
            match hosts {
                None => status.push("conditions", condition.clone()),
                Some(_) => notices.push(replaced(&format!("the condition {}", condition.text("type")))),
            }
        }
    }
    (status, notices)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::Side;
    use crate::testing::World;

    /// What comes of a tenant's status that `manager` wrote, and the text of the Events.
    fn outcome(manager: &str, tenants: &Value, hosts: &Value) -> (Value, String) {
        let fields = json!({"f:loadBalancer": {"f:ingress": {}}, "f:conditions": {r#"k:{"type":"Own"}"#: {}}});
        let metadata = json!({"managedFields": [{"manager": manager, "fieldsV1": {"f:status": fields}}]});
        let mut world = World::new();
        let service = json!({"metadata": metadata, "status": tenants});
        let service = world.put(Side::Tenant, &SERVICE.at("shop", "web"), service).clone();
        let (status, notices) = merged(&world.context(), SERVICE, &service, &json!({"status": hosts}));
        (status, notices.concat())
    }

    fn at(address: &Value) -> Value {
        json!({"loadBalancer": {"ingress": [address]}})
    }

    #[test]
    fn what_a_controller_in_the_tenant_wrote_stays_and_what_the_host_withdrew_goes() {
        let (mut written, empty) = (at(&json!({"hostname": "a.test"})), json!({"loadBalancer": {}}));
        written.push("conditions", json!({"type": "Own", "status": "True"}));
        assert_eq!(outcome("controller", &written, &empty), (written.clone(), String::new()));
        assert_eq!(outcome("sublet", &written, &empty), (empty, String::new()));
    }

    #[test]
    fn an_address_that_is_not_routed_or_that_the_host_replaces_is_reported() {
        let (written, hosts) = (at(&json!({"ip": "192.0.2.1"})), at(&json!({"ip": "192.0.2.2"})));
        let (status, told) = outcome("controller", &written, &json!({"loadBalancer": {}}));
        assert!(status == written && told.contains("do not route 192.0.2.1"), "{status} {told}");
        let (status, told) = outcome("controller", &written, &hosts);
        assert!(status == hosts && told.contains("status.loadBalancer is replaced"), "{status} {told}");
    }
}
