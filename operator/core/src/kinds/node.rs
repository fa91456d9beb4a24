//! Nodes: mirrors of the host's, with the tenant's overlay applied. The tenant's own nodes are left alone.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sublet_crds::ShownNodes;

use super::kubelet_address;
use crate::drain::is_draining;
use crate::json::{Json, difference, merge, without_nulls};
use crate::names;
use crate::overlay::{Overlay, WrittenBack};
use crate::patch::with_resource_version;
use crate::resource::{Key, LEASE, NODE};
use crate::settings::SYNCER_PORT;
use crate::sync::{Context, Kind, Lane, Scope, Side, Topic, Verb, Watch};
use crate::workload::{is_extended, is_tolerated};

pub const ZONE: &str = "topology.kubernetes.io/zone";
/// Annotation on a mirror: a [`Record`].
pub(super) const RECORD: &str = "sublet.dev/host-state";
/// Taint on a node that has left the selection, and is shown only until the tenant's pods have left it too.
const DESELECTED: &str = "sublet.dev/deselected";
const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";
const IMMUTABLE: [&str; 3] = ["spec.podCIDR", "spec.podCIDRs", "spec.providerID"];
/// Fields that a tenant's API server drops before this minor version, so that writing them has no effect.
const NEWER_STATUS: [(u32, &str); 2] =
    [(36, "status.declaredFeatures"), (37, "status.nodeInfo.runningInUserNamespace")];
const AMOUNTS: [&str; 2] = ["status.capacity", "status.allocatable"];
const LEASE_NAMESPACE: &str = "kube-node-lease";
const LEASE_RENEWAL: Duration = Duration::from_secs(15);

/// What the mirror last showed of the host. All else that it has is the tenant's overlay.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Record {
    host: Overlay,
    /// The tenant's cordon, which cannot be distinguished from the host's while both are set.
    cordon: bool,
    /// The host's extended resources, until they have left the mirror's status. The others there are the tenant's.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    resources: BTreeSet<String>,
}

/// A host node that looks different in the tenant.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Altered {
    pub name: String,
    pub host_labels: Value,
    pub labels: Value,
    /// Only the tenant's taints, including its cordon.
    pub taints: Vec<Value>,
    pub overlay: Overlay,
    /// A node of the tenant's own has this name.
    pub shadowed: bool,
}

pub fn kind() -> Kind {
    let watches = [Watch::each(Side::Host, NODE).trimmed(trim_host), Watch::each(Side::Tenant, NODE).trimmed(trim)];
    Kind::new(NODE.kind, watches, plan)
}

/// Heartbeats are no change.
fn trim(node: &mut Value) {
    node.visit("status.conditions[]", &mut |condition| drop(condition.unset("lastHeartbeatTime")));
    *node = without_nulls(node.take());
}

/// Drops everything that reveals other tenants.
fn trim_host(node: &mut Value) {
    trim(node);
    node.map_mut("metadata.annotations").retain(|key, _| key == names::WRITTEN_BACK);
    for path in ["status.images", "status.volumesAttached", "status.volumesInUse", "status.config"] {
        node.unset(path);
    }
}

fn is_mirror(node: &Value) -> bool {
    node.annotation(RECORD).is_some() || node.label(names::MIRROR).is_some()
}

/// Whether the tenant has registered a node of this name itself.
pub fn is_own(cx: &Context<'_>, name: &str) -> bool {
    cx.view().is_stated(&Topic::OwnNodes)
        && cx.get(Side::Tenant, &NODE.at("", name)).is_some_and(|node| !is_mirror(&node))
}

pub fn is_selected(cx: &Context<'_>, host: &Value) -> bool {
    cx.settings.nodes.selector.matches(host.labels())
}

fn plan(cx: &mut Context<'_>, key: &Key) {
    let address = NODE.keyed(key);
    let (host, mirror) = (cx.get(Side::Host, &address), cx.get(Side::Tenant, &address));
    let mut hosts_resources = host.as_ref().map(extended_resources).unwrap_or_default();
    for name in &hosts_resources {
        cx.state(Topic::HostResource(name.clone()), Value::Null);
    }
    if let Some(own) = mirror.as_ref().filter(|node| !is_mirror(node)) {
        cx.state(Topic::OwnNodes, own.pick(&["metadata.name", "metadata.labels", "spec.taints"]));
        if let Some(host) = host {
            let shadowed = Altered {
                name: key.name.clone(),
                host_labels: host.labels().clone(),
                shadowed: true,
                ..Altered::default()
            };
            cx.state(Topic::Overlays, json!(shadowed));
        }
        kubelet_address::keep(cx, key, false);
        return;
    }
    let overlay = mirror.as_ref().map(overlay_of).unwrap_or_default();
    let selected = host.as_ref().is_some_and(|host| is_selected(cx, host));
    if selected && host.as_ref().is_some_and(|host| host.label(ZONE).is_some()) {
        cx.state(Topic::Zones, Value::Null);
    }
    let mut added = BTreeSet::new();
    if let Some(mirror) = &mirror
        && let Some(record) = record_of(mirror)
    {
        let shown = extended_resources(mirror);
        hosts_resources.extend(shown.intersection(&record.resources).cloned());
        added.extend(shown.difference(&hosts_resources).cloned());
    }
    let listed = selected && (cx.settings.nodes.show == ShownNodes::All || !overlay.is_empty() || !added.is_empty());
    let host = host.filter(|_| listed || cx.is_used(NODE.kind, key));
    let kubelet = kubelet_address::keep(cx, key, host.is_some());
    let Some(host) = host else {
        return mirror.iter().for_each(|mirror| cx.delete(Side::Tenant, NODE, mirror, None));
    };
    let mut wanted = wanted(cx, &host, &overlay, selected, hosts_resources);
    if let Some(kubelet) = kubelet {
        // Scrapers take the first of a type.
        let first = json!({"type": "InternalIP", "address": kubelet});
        let addresses = [&[first][..], wanted.items("status.addresses")].concat();
        wanted.set("status.addresses", addresses);
    }
    for name in added {
        for path in AMOUNTS {
            if let Some(amount) = mirror.as_ref().and_then(|mirror| mirror.at(path).get(&name)) {
                wanted.map_mut(path).insert(name.clone(), amount.clone());
            }
        }
        cx.state(Topic::TenantResource(name), Value::Null);
    }
    if !overlay.is_empty() {
        let taints = overlay.taints.iter().cloned().chain(overlay.cordon.then(cordon_taint)).collect();
        let (host_labels, labels) = (host.labels().clone(), wanted.labels().clone());
        cx.state(
            Topic::Overlays,
            json!(Altered { name: key.name.clone(), host_labels, labels, taints, overlay, shadowed: false }),
        );
    }
    match mirror {
        None => {
            cx.maintains(&address, &Value::Null);
            cx.write(Side::Tenant, address.clone(), Verb::Create(address.object(wanted)));
        }
        Some(mirror) if IMMUTABLE.iter().any(|path| mirror.has(path) && mirror.at(path) != wanted.at(path)) => {
            cx.delete(Side::Tenant, NODE, &mirror, None);
        }
        Some(mirror) => update(cx, &mirror, &wanted),
    }
}

fn update(cx: &mut Context<'_>, mirror: &Value, wanted: &Value) {
    let ours = |node: &Value| {
        let mut ours = node.pick(&["metadata.labels", "spec"]);
        ours.set_annotation(RECORD, node.annotation(RECORD));
        ours
    };
    cx.maintains(&NODE.of(mirror), &ours(wanted));
    if let Some(patch) = difference(&ours(mirror), &ours(wanted)) {
        cx.write(Side::Tenant, NODE.of(mirror), Verb::Merge(with_resource_version(mirror, patch)));
    } else {
        cx.maintains(&NODE.of(mirror).part("status"), &wanted["status"]);
        let mut status = wanted["status"].clone();
        status.visit("conditions[]", &mut |condition| drop(condition.unset("lastHeartbeatTime")));
        if difference(&mirror["status"], &status).is_some() {
            cx.set_status(NODE, mirror, &wanted["status"]);
        }
    }
}

pub fn cordon_taint() -> Value {
    json!({"key": CORDON_TAINT, "effect": "NoSchedule"})
}

fn extended_resources(node: &Value) -> BTreeSet<String> {
    let names = AMOUNTS.into_iter().flat_map(|path| node.entries(path)).map(|(name, _)| name.to_owned());
    names.filter(|name| is_extended(name)).collect()
}

fn record_of(mirror: &Value) -> Option<Record> {
    serde_json::from_str(mirror.annotation(RECORD)?).ok()
}

fn overlay_of(mirror: &Value) -> Overlay {
    let Some(record) = record_of(mirror) else {
        // Without its record, the tenant's changes to the mirror cannot be identified.
        return Overlay::default();
    };
    let mut overlay = Overlay::of(mirror).without(&record.host).settable();
    overlay.cordon |= record.cordon && mirror.is("spec.unschedulable");
    overlay
}

fn wanted(cx: &Context<'_>, host: &Value, overlay: &Overlay, selected: bool, resources: BTreeSet<String>) -> Value {
    // What was written back to the host came from the overlay, and must be removed with it.
    let echo = WrittenBack::on(host).filter(|written| written.tenant == cx.settings.id).unwrap_or_default().overlay;
    let mut hosts = Overlay::of(host).without(&echo);
    hosts.cordon = is_draining(&hosts.fields());
    hosts.taints.retain(|taint| taint["key"] != CORDON_TAINT);
    hosts.taints.retain(|taint| !is_tolerated(&cx.settings.bounds, taint));
    hosts.taints.extend((!selected).then(|| json!({"key": DESELECTED, "effect": "NoSchedule"})));
    let record = json!(Record { host: hosts.clone(), cordon: overlay.cordon, resources }).to_string();

    let mut shown = hosts.under(overlay);
    shown.taints.extend(shown.cordon.then(cordon_taint));
    let mut wanted = shown.fields();
    merge(&mut wanted, &host.pick(&[&IMMUTABLE[..], &["status"]].concat()));
    // A tenant refuses a resize that its node does not declare, and the syncer does not sync this kind of resize.
    wanted.retain("status.declaredFeatures", |feature| feature != "InPlacePodVerticalScalingMemoryBackedVolumes");
    for (_, path) in NEWER_STATUS.into_iter().filter(|(since, _)| cx.settings.minor < *since) {
        wanted.unset(path);
    }
    wanted.set_label(names::MIRROR, "true");
    wanted.set_annotation(RECORD, record);
    // The tenant's API server prefers this address type, and so connects to the syncer as the node's kubelet.
    wanted.retain("status.addresses", |address| address["type"] != "InternalDNS");
    wanted.push("status.addresses", json!({"type": "InternalDNS", "address": cx.settings.syncer_name}));
    wanted.set("status.daemonEndpoints.kubeletEndpoint.Port", SYNCER_PORT);
    wanted.visit("status.conditions[]", &mut |condition| {
        condition.set("lastHeartbeatTime", condition["lastTransitionTime"].clone());
    });
    without_nulls(wanted)
}

/// A Lease for each mirror, which `kubectl describe node` looks for. It is renewed only where the tenant's node
/// lifecycle controller runs, for its own nodes, and would otherwise mark the mirrors unreachable.
pub fn leases() -> Kind {
    let nodes = Watch { lane: Lane::Status, ..Watch::each(Side::Tenant, NODE) };
    let leases = Watch { scope: Scope::Namespace(LEASE_NAMESPACE), ..Watch::new(Side::Tenant, LEASE) };
    Kind::new(LEASE.kind, [nodes, leases], plan_lease)
}

fn plan_lease(cx: &mut Context<'_>, key: &Key) {
    let Some(mirror) = cx.get(Side::Tenant, &NODE.keyed(key)).filter(is_mirror) else { return };
    let address = LEASE.at(LEASE_NAMESPACE, &key.name);
    let lease = cx.get(Side::Tenant, &address);
    let due = lease.as_ref().and_then(|lease| lease.time("spec.renewTime")?.checked_add(LEASE_RENEWAL).ok());
    if let Some(due) = due.filter(|due| *due > cx.now) {
        return cx.wake_at(due);
    }
    let renewed = cx.settings.nodes.own_nodes.then(|| format!("{:.6}", cx.now));
    let wanted = json!({
        "metadata": {"ownerReferences": [NODE.owner(&key.name, mirror.uid(), false)]},
        "spec": {"holderIdentity": key.name, "leaseDurationSeconds": 40, "renewTime": renewed},
    });
    cx.ensure(Side::Tenant, address, lease.as_ref(), wanted);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::World;

    #[test]
    fn an_extended_resource_stays_on_a_mirror_if_the_tenant_added_it_and_goes_if_the_host_drops_it() {
        let (mut world, address) = (World::new(), NODE.at("", "node1"));
        world.settings.nodes.show = ShownNodes::All;
        world.put(Side::Host, &address, json!({"status": {"capacity": {"example.com/gpu": "1"}}}));
        world.create_planned(&kind(), &address.key);
        let mirror = world.objects.get_mut(&(Side::Tenant, address.clone())).unwrap();
        merge(mirror, &json!({"status": {"capacity": {"example.com/seat": "2"}}}));
        assert!(world.writes(&kind(), &address.key).is_empty());

        world.put(Side::Host, &address, json!({}));
        let actions = world.plan(&kind(), &address.key).chains.concat();
        let Verb::Merge(patch) = &actions[0].verb else { panic!("{actions:?}") };
        assert_eq!(patch.at("status.capacity"), &json!({"example.com/gpu": null}));
    }

    #[test]
    fn a_mirror_has_a_lease_that_is_renewed_only_beside_the_tenants_own_nodes() {
        for own_nodes in [false, true] {
            let (mut world, key) = (World::new(), Key::new("", "node1"));
            world.settings.nodes.own_nodes = own_nodes;
            world.put(Side::Tenant, &NODE.keyed(&key), json!({})).set_label(names::MIRROR, "true");
            assert_eq!(world.writes(&leases(), &key), ["tenant create Lease"]);
            world.create_planned(&leases(), &key);
            let plan = world.plan(&leases(), &key);
            assert_eq!((plan.chains.len(), plan.wake_after), (0, own_nodes.then_some(LEASE_RENEWAL)));
        }
    }
}
