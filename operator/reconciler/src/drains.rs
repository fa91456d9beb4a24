//! Watches the host nodes that are being drained: says what holds each drain up, and ends holds at the class's limit.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use sublet_core::drain::{self, HELD};
use sublet_core::json::{Json, timestamp};
use sublet_core::kinds::budget;
use sublet_core::kinds::pod::node_name;
use sublet_core::names;
use sublet_core::resource::{Address, BUDGET, EVENT, Key, NODE, POD, VIRTUAL_CLUSTER};
use sublet_core::sync::copy::{is_copy, original_key};
use sublet_core::sync::event;
use sublet_crds::{DrainHold, HoldReason};
use sublet_runtime::api::{Api, Filter, Result, found};
use sublet_runtime::metrics::{self, IntGaugeVec};

use crate::operator::{Chore, Operator};
use crate::{status, webhook};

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

pub(crate) fn limit_of(operator: &Operator, cluster: &Key) -> Option<Duration> {
    let cluster = operator.get(&VIRTUAL_CLUSTER.keyed(cluster))?;
    operator.class_of(&cluster).drain.max_hold_seconds.map(|seconds| Duration::from_secs(seconds.into()))
}

pub(crate) async fn watch(operator: &Operator) {
    let (mut before, mut miscounted) = (None, Vec::new());
    loop {
        // The host counts a budget's pods again when one joins it, or it changes, but not when one leaves by a label.
        for mirror in std::mem::take(&mut miscounted) {
            let touch = json!({"metadata": {"annotations": {names::OVERDUE: Timestamp::now()}}});
            let _ = operator.api.merge(&mirror, &touch).await;
        }
        let draining: BTreeSet<_> = operator
            .list(NODE, "")
            .iter()
            .filter(|node| drain::is_draining(node))
            .map(|node| node.name().to_owned())
            .collect();
        let ended = before.as_ref().is_none_or(|before: &BTreeSet<_>| !before.is_subset(&draining));
        match look(operator, &draining, ended, &mut miscounted).await {
            Ok(released) => before = released.then_some(draining),
            Err(error) => tracing::warn!(%error, "cannot look at the nodes that are being drained"),
        }
        tokio::time::sleep(PERIOD).await;
    }
}

/// Says whether every pod that should have been released has been.
async fn look(
    operator: &Operator,
    draining: &BTreeSet<String>,
    some_ended: bool,
    miscounted: &mut Vec<Address>,
) -> Result<bool> {
    let mut released = true;
    if some_ended {
        // Anyone can give a pod this label, and too many such pods must not keep the limits from being enforced.
        let held = operator.api.list(POD, "", Filter::labels(HELD)).await;
        released = held.is_ok();
        for copy in held.unwrap_or_default() {
            if !draining.contains(node_name(&copy)) && operator.cluster_for(copy.namespace()).is_some() {
                found(operator.api.merge(&POD.of(&copy), &drain::release(&copy)).await)?;
            }
        }
    }
    let mut holds: HashMap<Key, Vec<DrainHold>> = HashMap::new();
    for node in draining {
        for copy in copies_on(&operator.api, node, "").await? {
            let Some(cluster) = operator.cluster_for(copy.namespace()) else { continue };
            match examine(operator, &cluster, &copy, miscounted).await {
                Ok(hold) => holds.entry(cluster).or_default().extend(hold),
                Err(error) => tracing::debug!(%cluster, %error, "cannot mark a pod that holds up a drain"),
            }
        }
    }
    publish(operator, holds);
    Ok(released)
}

async fn examine(
    operator: &Operator,
    cluster: &Key,
    copy: &Value,
    miscounted: &mut Vec<Address>,
) -> Result<Option<DrainHold>> {
    let (now, address) = (Timestamp::now(), POD.of(copy));
    let deadline = drain::deadline(copy, limit_of(operator, cluster), now);
    let overdue = copy.label(names::OVERDUE).is_some();
    let mirrors = operator.list(BUDGET, copy.namespace());
    let Some(hold) = drain::hold(copy, &mirrors, now) else { return Ok(None) };
    // On a node too busy to stop pods in time, every copy is late. Without a limit, none needs a clock.
    if let Some(patch) = drain::mark_held(copy, None, now).filter(|_| deadline.is_some() || !copy.is_terminating()) {
        operator.api.merge(&address, &patch).await?;
    }
    if deadline.is_some_and(|deadline| deadline <= now) && !overdue {
        operator.api.merge(&address, &drain::mark_overdue(copy)).await?;
        miscounted.extend(mirrors.iter().filter(|mirror| budget::covers(mirror, copy)).map(|mirror| BUDGET.of(mirror)));
        announce_limit(operator, cluster, copy, &hold.message).await;
    }
    if overdue && deadline.is_some_and(|deadline| drain::has_had_last_grace(copy, deadline, now)) {
        operator.api.delete(&address, copy.uid(), Some(0)).await?;
    }
    let hold = json!({
        "node": node_name(copy),
        "pod": original_key(copy).unwrap_or_default().to_string(),
        "reason": hold.reason,
        "message": hold.message,
        "deadline": deadline.map(timestamp),
    });
    Ok(serde_json::from_value(hold).ok().filter(|_| !overdue))
}

async fn announce_limit(operator: &Operator, cluster: &Key, copy: &Value, cause: &str) {
    let message = format!(
        "the pod has held up the drain of {} for as long as the class allows, and may now be evicted: {cause}",
        node_name(copy)
    );
    let tell = |pod: &Value| event(POD, pod, "Warning", "DrainLimitReached", &message, Timestamp::now());
    status::announce(operator, tell(copy)).await;
    let original = POD
        .keyed(&original_key(copy).unwrap_or_default())
        .object(json!({"metadata": {"uid": copy.annotation(names::UID)}}));
    if let (Ok(tenant), event) = (webhook::connect(operator, cluster), tell(&original)) {
        // A tenant that does not answer must not slow the watch on the others.
        tokio::spawn(async move { tenant.create(&EVENT.of(&event), &event).await });
    }
}

fn publish(operator: &Operator, mut holds: HashMap<Key, Vec<DrainHold>>) {
    let mut counts = BTreeMap::from(
        [HoldReason::Budget, HoldReason::Refused, HoldReason::GracePeriod, HoldReason::Annotation]
            .map(|reason| (reason, 0)),
    );
    holds.values().flatten().for_each(|hold| *counts.entry(hold.reason).or_default() += 1);
    for (reason, count) in counts {
        metrics::set(&HOLDS, &[&format!("{reason:?}")], count);
    }
    for (cluster, notes) in operator.notes.lock().iter_mut() {
        let mut own = holds.remove(cluster).unwrap_or_default();
        own.truncate(SHOWN_HOLDS);
        if notes.holds != own {
            notes.holds = own;
            operator.queue.add(Chore::Cluster(cluster.clone()), 1);
        }
    }
}
