//! Watches the host nodes that are being drained: reports what blocks each drain, and enforces the class's time limit.

use std::collections::{BTreeSet, HashMap};
use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube_runtime::events::EventType;
use serde_json::{Value, json};
use sublet_core::drain::{self, HELD, Hold};
use sublet_core::json::Json;
use sublet_core::kinds::pdb;
use sublet_core::kinds::pod::node_name;
use sublet_core::names;
use sublet_core::resource::{Address, EVENT, Key, NODE, PDB, POD};
use sublet_core::sync::copy::{is_copy, original_key};
use sublet_core::sync::event;
use sublet_crds::{DrainHold, HoldReason};
use sublet_runtime::api::{Api, Filter, Result};
use sublet_runtime::metrics::{self, IntGaugeVec};

use crate::controller::Controller;
use crate::store::WorkItem;
use crate::tenant_client::Endpoint;
use crate::write::Write;

const LIMIT_REACHED: &str = "DrainLimitReached";
const PERIOD: Duration = Duration::from_secs(2);
const SHOWN_HOLDS: usize = 20;

static HOLDS: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    metrics::gauge("sublet_drain_holds", "Tenants' pods that hold up the drain of a node.", &["reason"])
});

/// The copies on a node, in one workload namespace or in all.
pub async fn copies_on(api: &Api, node: &str, namespace: &str) -> Result<Vec<Value>> {
    let mut copies =
        api.list(POD, namespace, Filter { labels: names::NAMESPACE, fields: &format!("spec.nodeName={node}") }).await?;
    copies.retain(|copy| is_copy(POD, copy));
    Ok(copies)
}

pub(crate) async fn run(controller: &Controller, api: &Api) {
    let (mut before, mut miscounted) = (None, Vec::new());
    loop {
        // The host recounts a PDB's pods when the PDB changes or gains a pod, but not when a label removes one.
        for mirror in std::mem::take(&mut miscounted) {
            let touch = json!({"metadata": {"annotations": {names::OVERDUE: Timestamp::now()}}});
            let _ = controller.applier.write(&Write::patch(mirror, touch)).await;
        }
        let nodes = controller.store().list_json(NODE, "");
        let draining: BTreeSet<_> =
            nodes.iter().filter(|node| drain::is_draining(node)).map(|node| node.name().to_owned()).collect();
        drop(nodes);
        let some_ended = before.as_ref().is_none_or(|before: &BTreeSet<_>| !before.is_subset(&draining));
        // Anyone can give a pod the label, and too many such pods must not keep the limits from being enforced.
        let is_released = !some_ended || release(controller, api, &draining).await.is_ok();
        publish(controller, find_holds(controller, api, &draining, &mut miscounted).await);
        before = is_released.then_some(draining);
        tokio::time::sleep(PERIOD).await;
    }
}

/// Unmarks the copies whose nodes are no longer being drained.
async fn release(controller: &Controller, api: &Api, draining: &BTreeSet<String>) -> Result<()> {
    let mut held = api.list(POD, "", Filter::labels(HELD)).await?;
    held.retain(|copy| {
        !draining.contains(node_name(copy)) && controller.store().cluster_for(copy.namespace()).is_some()
    });
    let patches: Vec<_> = held.iter().map(|copy| Write::patch(POD.of(copy), drain::release(copy))).collect();
    controller.applier.write_all(patches).await
}

async fn find_holds(
    controller: &Controller,
    api: &Api,
    draining: &BTreeSet<String>,
    miscounted: &mut Vec<Address>,
) -> HashMap<Key, Vec<DrainHold>> {
    let mut holds = HashMap::<Key, Vec<DrainHold>>::new();
    for node in draining {
        let copies = copies_on(api, node, "").await;
        for copy in
            copies.inspect_err(|error| tracing::warn!(node, %error, "cannot list a node's pods")).unwrap_or_default()
        {
            let Some(cluster) = controller.store().cluster_for(copy.namespace()) else { continue };
            match examine(controller, &cluster, &copy, miscounted).await {
                Ok(Some(hold)) => holds.entry(cluster).or_default().push(hold),
                Ok(None) => {}
                Err(error) => tracing::debug!(%cluster, %error, "cannot mark a pod that holds up a drain"),
            }
        }
    }
    holds
}

async fn examine(
    controller: &Controller,
    cluster: &Key,
    copy: &Value,
    miscounted: &mut Vec<Address>,
) -> Result<Option<DrainHold>> {
    let (applier, now, address) = (&controller.applier, Timestamp::now(), POD.of(copy));
    let mirrors = applier.store.list_json(PDB, copy.namespace());
    let node = applier.store.json(&NODE.at("", node_name(copy))).unwrap_or_default();
    let Some(Hold { reason, message }) = drain::hold_on(&node, copy, &mirrors, now) else { return Ok(None) };
    let deadline = drain::deadline(copy, applier.store.drain_limit(cluster), now);
    let is_overdue = copy.label(names::OVERDUE).is_some();
    // On a node too busy to stop pods in time, every copy is late. Without a limit, none needs to be timed.
    let mark = drain::mark_held(copy, None, now).filter(|_| deadline.is_some() || !copy.is_terminating());
    applier.write_all(mark.map(|patch| Write::patch(address.clone(), patch))).await?;
    if deadline.is_some_and(|deadline| deadline <= now) && !is_overdue {
        applier.write(&Write::patch(address, drain::mark_overdue(copy))).await?;
        miscounted.extend(mirrors.iter().filter(|mirror| pdb::covers(mirror, copy)).map(|mirror| PDB.of(mirror)));
        announce_limit(controller, cluster, copy, &message).await?;
    } else if is_overdue && deadline.is_some_and(|deadline| drain::has_had_last_grace(copy, deadline, now)) {
        applier.write(&Write::delete_at(address, copy.uid(), Some(0))).await?;
    }
    let (node, pod) = (node_name(copy).to_owned(), original_key(copy).unwrap_or_default().to_string());
    // In whole seconds, as the status has it, so that the same hold compares equal.
    let deadline = deadline.and_then(|deadline| Timestamp::from_second(deadline.as_second()).ok()).map(Time);
    Ok((!is_overdue).then_some(DrainHold { node, pod, reason, message, deadline }))
}

async fn announce_limit(controller: &Controller, cluster: &Key, copy: &Value, cause: &str) -> Result<()> {
    let message = format!(
        "the pod has held up the drain of {} for as long as the class allows, and may now be evicted: {cause}",
        node_name(copy)
    );
    let original = POD
        .keyed(&original_key(copy).unwrap_or_default())
        .object(json!({"metadata": {"uid": copy.annotation(names::UID)}}));
    let event = event(POD, &original, "Warning", LIMIT_REACHED, &message, Timestamp::now());
    if let Ok(tenant) = Endpoint::of(controller.store(), cluster).and_then(|endpoint| endpoint.connect()) {
        // A tenant that does not answer must not slow the watch on the others.
        controller.runner.spawn(async move { drop(tenant.create(&EVENT.of(&event), &event).await) }).disarm();
    }
    controller
        .applier
        .write_all([Write::event(POD.of(copy), copy.uid(), EventType::Warning, LIMIT_REACHED, &message)])
        .await
}

fn publish(controller: &Controller, mut holds: HashMap<Key, Vec<DrainHold>>) {
    for reason in [HoldReason::Budget, HoldReason::Refused, HoldReason::GracePeriod, HoldReason::Annotation] {
        metrics::set(
            &HOLDS,
            &[&format!("{reason:?}")],
            holds.values().flatten().filter(|hold| hold.reason == reason).count(),
        );
    }
    for own in holds.values_mut() {
        own.truncate(SHOWN_HOLDS);
    }
    let before = std::mem::replace(&mut controller.shared.lock().drain_holds, holds.clone());
    for cluster in before.keys().chain(holds.keys()).filter(|cluster| before.get(cluster) != holds.get(cluster)) {
        controller.store().enqueue(WorkItem::Cluster(cluster.clone()), 1);
    }
}
