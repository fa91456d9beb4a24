//! Karpenter adds host nodes for a tenant's pods, consolidates them within the tenant's PDB, and removes them.

mod install;

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::kinds::pod::disruption::DO_NOT_DISRUPT;
use sublet_core::names;
use sublet_core::resource::{Address, CLASS, DAEMON_SET, DEPLOYMENT, NODE, PDB, POD, Resource};
use sublet_runtime::api::Filter;

use self::install::{NODE_CLAIM, Programs, nodes};
use crate::cluster::discard;
use crate::disruption::{APP, APP_LABEL, GUARD, IDLE, Watcher, allows, ensure_untouched, protect, until_allows};
use crate::nodes::KARPENTER_TAINT;
use crate::{Cluster, Space, Tenant, eventually, fake_node, pod};

const NODE_POOL: Resource = Resource::new("karpenter.sh/v1", "NodePool", "nodepools");
const NODE_CLASS: Resource = Resource::new("karpenter.kwok.sh/v1alpha1", "KWOKNodeClass", "kwoknodeclasses");
const POOL: &str = "e2e";
/// Has room for one pod.
const SMALL: &str = "m-2x-amd64-linux";
/// Has room for three pods. It costs less than two small nodes, or Karpenter would not go on to try three.
const MEDIUM: &str = "c-4x-amd64-linux";
/// Has room for all seven, so that Karpenter would move them at once if nothing protected them.
const LARGE: &str = "c-8x-amd64-linux";
const REPLICAS: usize = 3;
/// A Deployment like [`APP`], with no PDB.
const UNPROTECTED: &str = "unprotected";
/// A pod with `karpenter.sh/do-not-disrupt`.
const ANNOTATED: &str = "annotated";
/// A DaemonSet on all of Karpenter's nodes.
const DAEMON: &str = "daemon";

/// `loaded` has Karpenter's program and its module's directory, and then the same of kwok, one to a line.
pub async fn run(loaded: &str) -> Result<()> {
    let (programs, host) = (Programs::parse(loaded)?, Cluster::host().await?);
    programs.uninstall(&host).await?;
    let class = CLASS.at("", &host.class(json!({})).await?);
    let outcome = programs.during(&host, Box::pin(scenario(&host, &class))).await;
    let removed = programs.uninstall(&host).await;
    discard(&host, &class);
    outcome.and(removed)
}

async fn scenario(host: &Cluster, class: &Address) -> Result<()> {
    create_pool(host).await?;
    let tenant = Tenant::own("karpenter", json!({"className": class.key.name})).await?;
    let space = tenant.space_named(APP).await?;
    Box::pin(provision(&tenant, &space)).await?;
    Box::pin(leave_protected_pods(&tenant, &space)).await?;
    Box::pin(consolidate(&tenant, &space)).await?;
    Box::pin(remove_every_node(&tenant, &space, class)).await?;
    let address = tenant.address.clone();
    drop(space);
    drop(tenant);
    host.until_gone(&address).await
}

fn requirements(instance_types: &[&str]) -> Value {
    json!([
        {"key": "node.kubernetes.io/instance-type", "operator": "In", "values": instance_types},
        // By default, Karpenter does not replace one spot node with another.
        {"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]},
    ])
}

async fn create_pool(host: &Cluster) -> Result<()> {
    host.create(&NODE_CLASS.at("", POOL), json!({})).await?;
    let node = json!({
        "nodeClassRef": {"group": NODE_CLASS.group(), "kind": NODE_CLASS.kind, "name": POOL},
        "requirements": requirements(&[SMALL]),
        "taints": [{"key": fake_node::TAINT, "effect": "NoSchedule"}],
    });
    // With no budget of Karpenter's own, only the tenant's PDB keeps it from evicting every pod at once.
    let disruption = json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]});
    let spec = json!({"template": {"spec": node}, "disruption": disruption});
    host.create(&NODE_POOL.at("", POOL), json!({"spec": spec})).await.map(drop)
}

/// A pod that only Karpenter's nodes can run.
fn template(app: &str, cpu: &str) -> Value {
    let spec = json!({
        "nodeSelector": {"karpenter.sh/nodepool": POOL},
        "tolerations": [{"key": fake_node::TAINT, "operator": "Exists"}],
    });
    let container = json!({"resources": {"requests": {"cpu": cpu}}});
    pod(IDLE, json!({"metadata": {"labels": {"app": app}}, "spec": spec, "container": container}))
}

fn node_names(pods: &[Value]) -> BTreeSet<&str> {
    pods.iter().map(|pod| pod.text("spec.nodeName")).collect()
}

/// Waits until Karpenter has this many nodes, and the tenant a mirror of each and of no other.
async fn until_nodes(tenant: &Tenant, count: usize) -> Result<()> {
    eventually(&format!("Karpenter has {count} nodes, all mirrored"), async || {
        let (real, mirrors) = (nodes(&tenant.host).await?, nodes(tenant).await?);
        let [real, mirrors] = [&real, &mirrors].map(|list| list.iter().map(Json::name).collect::<BTreeSet<_>>());
        ensure!(real.len() == count && real == mirrors, "the host has {real:?}, and the tenant {mirrors:?}");
        Ok(())
    })
    .await
}

async fn cordon(tenant: &Tenant, node: &str, unschedulable: bool) -> Result<()> {
    tenant.api.merge(&NODE.at("", node), &json!({"spec": {"unschedulable": unschedulable}})).await?;
    Ok(())
}

/// The Deployments start while the tenant has cordoned a node, so that their copies have the overlay's affinity.
async fn provision(tenant: &Tenant, space: &Space) -> Result<()> {
    let daemons = json!({"selector": {"matchLabels": {"app": DAEMON}}, "template": template(DAEMON, "10m")});
    space.create(DAEMON_SET, DAEMON, json!({"spec": daemons})).await?;
    protect(space, json!({"maxUnavailable": 0})).await?;
    let mut annotated = template(ANNOTATED, "1");
    annotated.set_annotation(DO_NOT_DISRUPT, "true");
    let annotated = space.run(ANNOTATED, annotated).await?;
    let first = annotated.text("spec.nodeName");
    cordon(tenant, first, true).await?;

    let began = Instant::now();
    let (pods, _) = tokio::try_join!(
        space.deploy(APP, REPLICAS, template(APP, "1")),
        space.deploy(UNPROTECTED, REPLICAS, template(UNPROTECTED, "1")),
    )?;
    let (took, count) = (began.elapsed(), 2 * REPLICAS + 1);
    let affinity = tenant.copy(POD, &pods[0]).await?.at("spec.affinity").to_string();
    ensure!(affinity.contains(names::NODE), "the tenant's cordon is not in a copy's affinity: {affinity}");
    // Karpenter has met that affinity with a random value, which must not pass for the operator's label.
    let second = pods[0].text("spec.nodeName");
    cordon(tenant, second, true).await?;
    let is_labelled = |node: &Value| node.label(names::NODE) == Some(names::label_value(second).as_str());
    tenant.host.until(&NODE.at("", second), "is labelled with its name", is_labelled).await?;
    for node in [first, second] {
        cordon(tenant, node, false).await?;
    }
    until_nodes(tenant, count).await?;
    space.ready_pods(&format!("app={DAEMON}"), count).await?;
    println!("Karpenter added {count} nodes. Two Deployments were Ready on them after {took:.0?}");
    Ok(())
}

/// The unprotected pods show that Karpenter has consolidated all that it could.
async fn leave_protected_pods(tenant: &Tenant, space: &Space) -> Result<()> {
    let host = &tenant.host;
    let protected = space.ready_pods(&format!("app in ({APP},{ANNOTATED})"), REPLICAS + 1).await?;
    until_allows(tenant, space, 0).await?;
    eventually("Karpenter takes every node for consolidatable", async || {
        let claims = host.api.list(NODE_CLAIM, "", Filter::ALL).await?;
        let waiting = claims.iter().filter(|claim| !claim.is_condition_true("Consolidatable")).count();
        ensure!(waiting == 0, "{waiting} are not");
        Ok(())
    })
    .await?;
    let began = Instant::now();
    let node = json!({"requirements": requirements(&[SMALL, MEDIUM, LARGE])});
    host.api.merge(&NODE_POOL.at("", POOL), &json!({"spec": {"template": {"spec": node}}})).await?;
    until_on_one_node(space, &format!("app={UNPROTECTED}")).await?;
    until_nodes(tenant, protected.len() + 1).await?;
    for pod in &protected {
        ensure_untouched(tenant, pod).await?;
        // The webhook would refuse the evictions. The mirror and the annotation must keep Karpenter from trying.
        let node = host.get(&NODE.at("", pod.text("spec.nodeName"))).await?;
        let is_disrupted = node.items("spec.taints").iter().any(|taint| taint["key"] == KARPENTER_TAINT);
        ensure!(!is_disrupted && !node.is_terminating(), "Karpenter is draining the node of {}", pod.name());
    }
    println!(
        "In {:.0?} it moved {REPLICAS} unprotected pods to one node, and left the nodes of {} protected ones",
        began.elapsed(),
        protected.len()
    );
    Ok(())
}

async fn until_on_one_node(space: &Space, labels: &str) -> Result<()> {
    eventually(&format!("the pods with {labels} are Ready on one node"), async || {
        let pods = space.list(POD, labels).await?;
        let ready = pods.iter().filter(|pod| pod.is_condition_true("Ready") && !pod.is_terminating()).count();
        let used = node_names(&pods);
        ensure!(ready == REPLICAS && used.len() == 1, "{ready} are Ready, on {used:?}");
        Ok(())
    })
    .await
}

async fn consolidate(tenant: &Tenant, space: &Space) -> Result<()> {
    // A PDB that opens does not make Karpenter look again for five minutes. The removal of the empty node does.
    space.merge(DEPLOYMENT, UNPROTECTED, json!({"spec": {"replicas": 0}})).await?;
    space.ready_pods(&format!("app={UNPROTECTED}"), 0).await?;
    let before = space.ready_pods(APP_LABEL, REPLICAS).await?;
    let drained = node_names(&before);
    let began = Instant::now();
    let (originals, copies) = (Watcher::in_tenant(space), Watcher::new(tenant, space));
    let work = Box::pin(async {
        space.merge(PDB, GUARD, json!({"spec": {"maxUnavailable": 1}})).await?;
        eventually("Karpenter drains more nodes at once than the PDB allows, which show as cordoned", async || {
            let mirrors = nodes(tenant).await?;
            let cordoned = mirrors.iter().filter(|node| drained.contains(node.name()) && node.is("spec.unschedulable"));
            ensure!(cordoned.count() > 1, "it does not");
            Ok(())
        })
        .await?;
        until_on_one_node(space, APP_LABEL).await
    });
    originals.during(Box::pin(copies.during(work))).await?;
    let took = began.elapsed();
    until_nodes(tenant, 2).await?;
    for (side, watcher) in [("in the tenant", &originals), ("on the host", &copies)] {
        let (fewest, moved) = (watcher.fewest_healthy(), watcher.departures());
        println!(
            "With maxUnavailable 1 it moved {moved} pods in {took:.0?}. Fewest Ready {side}: {fewest} of {REPLICAS}"
        );
        ensure!(fewest == REPLICAS - 1 && moved == REPLICAS, "the pods did not move one at a time {side}");
    }
    Ok(())
}

/// One node is left with only the DaemonSet's pod. The other is deleted, as when it expires, while two pods hold it.
async fn remove_every_node(tenant: &Tenant, space: &Space, class: &Address) -> Result<()> {
    let host = &tenant.host;
    space.merge(DEPLOYMENT, APP, json!({"spec": {"replicas": 0}})).await?;
    let annotated = space.get(POD, ANNOTATED).await?;
    let node = annotated.text("spec.nodeName");
    let daemons = space.list(POD, &format!("app={DAEMON}")).await?;
    let daemon = daemons.iter().find(|pod| pod.text("spec.nodeName") == node).context("no daemon pod is on it")?;
    space.merge(POD, daemon.name(), json!({"metadata": {"annotations": {DO_NOT_DISRUPT: "true"}}})).await?;
    let copy = tenant.copy_address(POD, daemon);
    host.until(&copy, "has the annotation", |copy| copy.annotation(DO_NOT_DISRUPT).is_some()).await?;
    let closed = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": ANNOTATED}}});
    let closed = space.create(PDB, ANNOTATED, json!({"spec": closed})).await?;
    host.until(&tenant.copy_address(PDB, &closed), "allows nothing", |mirror| allows(mirror, 0)).await?;

    host.kubectl(&["delete", "node", node, "--wait=false"]).await?;
    for (pod, reason) in [(&annotated, "Budget"), (daemon, "Annotation")] {
        let name = format!("{}/{}", space.name, pod.name());
        let is_shown = |hold: &Value| hold.text("pod") == name && hold["reason"] == reason;
        let shows = |cluster: &Value| cluster.items("status.drainHolds").iter().any(is_shown);
        host.until(&tenant.address, &format!("shows that {name} holds the drain"), shows).await?;
        ensure_untouched(tenant, pod).await?;
    }
    let began = Instant::now();
    host.api.merge(class, &json!({"spec": {"drain": {"maxHoldSeconds": 2}}})).await?;
    host.until_gone(&NODE.at("", node)).await?;
    println!("A node that two pods held went {:.0?} after the class set a limit", began.elapsed());
    for pod in [&annotated, daemon] {
        space.until_event(pod.name(), "DrainLimitReached").await?;
        tenant.until_gone(&POD.of(pod)).await?;
    }
    until_nodes(tenant, 0).await?;
    println!("The node with only a DaemonSet's pod is gone too, and so are all the mirrors");
    Ok(())
}
