//! A ClusterIP for each mirrored node, at which the tenant's pods reach the syncer as that node's kubelet.
//!
//! A scraper tells nothing of the node that it means but the IP that it dials, so each node needs its own.

use serde_json::{Value, json};

use crate::json::Json;
use crate::names::{self, HostName};
use crate::resource::{ENDPOINT_SLICE, Key, SERVICE};
use crate::settings::{SCRAPE_PORT, SYNCER_PORT};
use crate::sync::{Context, Side};

/// The Services' [`names::ROLE`]. Each has its node's name in [`names::NAME`].
pub const ROLE: &str = "kubelet";

/// Keeps the node's Service while it is wanted, and returns its ClusterIP.
pub(super) fn keep(cx: &mut Context<'_>, node: &Key, is_shown: bool) -> Option<String> {
    let name = HostName::beside(node, ROLE);
    let [service, slice] = [SERVICE, ENDPOINT_SLICE].map(|resource| cx.on_host(resource, &name));
    let [held_service, held_slice] = [&service, &slice].map(|address| cx.get(Side::Host, address));
    if !(is_shown && cx.settings.nodes.kubelet_addresses) {
        for (resource, held) in [(SERVICE, held_service), (ENDPOINT_SLICE, held_slice)] {
            if let Some(held) = held.filter(|held| !held.is_terminating()) {
                cx.delete(Side::Host, resource, &held, None);
            }
        }
        return None;
    }
    let labels = json!({names::TENANT: cx.settings.id, names::ROLE: ROLE});
    let port = json!({"name": ROLE, "protocol": "TCP", "port": SYNCER_PORT, "targetPort": SCRAPE_PORT});
    let mut wanted = json!({"metadata": {"labels": labels}, "spec": {"ports": [port]}});
    wanted.set_annotation(names::NAME, node.name.as_str());
    cx.ensure(Side::Host, service, held_service.as_ref(), wanted);

    // A Service cannot select the syncer, which is in another namespace.
    let ip = &cx.settings.syncer_ip;
    let mut wanted: Value = json!({
        "metadata": {"labels": labels},
        "addressType": if ip.contains(':') { "IPv6" } else { "IPv4" },
        "ports": [{"name": ROLE, "protocol": "TCP", "port": SCRAPE_PORT}],
        "endpoints": [{"addresses": [ip], "conditions": {"ready": true}}],
    });
    wanted.set_label(names::SERVICE_NAME, name.as_str());
    wanted.set_label(super::endpoints::MANAGED_BY, "sublet.dev");
    cx.ensure(Side::Host, slice, held_slice.as_ref(), wanted);
    Some(held_service?.text("spec.clusterIP").to_owned()).filter(|address| !address.is_empty())
}

#[cfg(test)]
mod tests {
    use sublet_crds::ShownNodes;

    use super::*;
    use crate::kinds::node::kind;
    use crate::resource::NODE;
    use crate::testing::World;

    #[test]
    fn a_mirror_lists_its_services_ip_first_for_as_long_as_the_tenant_asks() {
        let (mut world, node) = (World::new(), NODE.at("", "node1"));
        world.settings.nodes.show = ShownNodes::All;
        let real = json!({"type": "InternalIP", "address": "192.0.2.1"});
        world.put(Side::Host, &node, json!({"status": {"addresses": [real]}}));
        assert_eq!(world.writes(&kind(), &node.key), ["tenant create Node"]);

        world.settings.nodes.kubelet_addresses = true;
        let service = world.context().on_host(SERVICE, &HostName::beside(&node.key, ROLE));
        world.put(Side::Host, &service, json!({"spec": {"clusterIP": "10.96.0.9"}}));
        world.create_planned(&kind(), &node.key);
        let shown = world.objects[&(Side::Tenant, node.clone())].items("status.addresses");
        assert_eq!(shown[..2], [json!({"type": "InternalIP", "address": "10.96.0.9"}), real]);

        world.settings.nodes.kubelet_addresses = false;
        assert_eq!(world.writes(&kind(), &node.key)[..2], ["host delete Service", "host delete EndpointSlice"]);
    }
}
