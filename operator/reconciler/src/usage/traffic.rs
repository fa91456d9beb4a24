//! Asks each class's source of metrics which of its tenants have traffic, while one of them could sleep for idleness.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use sublet_core::names::TenantId;
use sublet_core::resource::{Key, SECRET, VIRTUAL_CLUSTER};
use sublet_core::sleep::{State, can_sleep};
use sublet_crds::{TrafficMetrics, VirtualCluster, VirtualClusterClass};

use super::prometheus;
use crate::controller::Controller;
use crate::kinds::Kind;
use crate::pki::Keys;
use crate::store::Store;

const PERIOD: Duration = Duration::from_secs(15);

pub async fn run(controller: &Controller) {
    loop {
        poll(controller, Timestamp::now()).await;
        tokio::time::sleep(PERIOD).await;
    }
}

pub async fn poll(controller: &Controller, now: Timestamp) {
    let classes = candidates(controller.store());
    controller.shared.lock().signals.traffic.retain(|class, _| classes.contains_key(class));
    join_all(classes.iter().map(|(class, (source, tenants))| async move {
        let reading = read(controller, source).await.map(|labels| named_in(&labels, tenants));
        let mut shared = controller.shared.lock();
        let traffic = shared.signals.traffic.entry(class.clone()).or_default();
        if let Some(error) = reading.as_ref().err().filter(|error| Some(*error) != traffic.problem()) {
            tracing::warn!(%class, %error, "cannot read trafficMetrics, so no tenant of the class sleeps for idleness");
        }
        traffic.record(reading, now);
        traffic.retain(|key| tenants.contains(key));
    }))
    .await;
}

/// By class: its source, and its tenants that could fall asleep for idleness, if there are any.
fn candidates(store: &Store) -> HashMap<String, (TrafficMetrics, HashSet<Key>)> {
    let with_source =
        |class: VirtualClusterClass| Some((class.metadata.name?, (class.spec.traffic_metrics?, HashSet::new())));
    let mut classes: HashMap<String, (TrafficMetrics, HashSet<Key>)> =
        store.list("").into_iter().filter_map(with_source).collect();
    let keys = if classes.is_empty() { Vec::new() } else { store.keys(VIRTUAL_CLUSTER) };
    for cluster in keys.iter().filter_map(|key| store.get::<VirtualCluster>(key)) {
        let defaults = store.class_of(&cluster).defaults;
        let cluster = crate::imposed::in_force(cluster, &defaults);
        let could_idle = cluster.spec.sleep.after_idle_seconds.is_some()
            && can_sleep(&cluster)
            && !cluster.spec.paused
            && !State::current(&cluster).is_resting();
        if let Some((_, tenants)) = classes.get_mut(cluster.spec.class_name()).filter(|_| could_idle) {
            tenants.insert(cluster.key());
        }
    }
    classes.retain(|_, (_, tenants)| !tenants.is_empty());
    classes
}

async fn read(controller: &Controller, source: &TrafficMetrics) -> Result<Vec<String>, String> {
    let mut keys = Keys::default();
    if let Some(name) = &source.secret_name {
        let address = SECRET.at(&controller.store().install.namespace, name);
        let secret = controller.applier.get(&address).await.map_err(|error| format!("{address}: {error}"))?;
        keys = Keys::of(Secret::parse(&secret.ok_or_else(|| format!("{address} does not exist"))?));
    }
    prometheus::busy_labels(source, &keys).await
}

/// Controllers join a namespace to other names with `-`, `_` or `/`, and Traefik writes `--` as `-`.
fn words(name: &str) -> Vec<&str> {
    name.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect()
}

/// The tenants whose workload namespace is part of one of these values. A value that names two counts for both, so
/// that no tenant can choose a name that takes another's traffic away.
fn named_in(labels: &[String], tenants: &HashSet<Key>) -> Vec<Key> {
    let ids: Vec<_> = tenants.iter().map(|key| (TenantId::of(key), key)).collect();
    let by_hash: HashMap<_, _> = ids
        .iter()
        .filter_map(|(id, key)| {
            let id = words(id.as_str());
            Some((*id.last()?, (id, *key)))
        })
        .collect();
    let mut named = HashSet::new();
    for label in labels.iter().map(|label| words(label)) {
        for (index, word) in label.iter().enumerate() {
            named.extend(by_hash.get(word).filter(|(id, _)| label[..=index].ends_with(id)).map(|(_, key)| *key));
        }
    }
    named.into_iter().cloned().collect()
}

#[cfg(test)]
mod tests {
    use sublet_core::names::HostName;

    use super::*;

    #[test]
    fn a_label_names_a_tenant_alone_or_within_a_longer_name() {
        let (ours, other) = (Key::new("team--a", "dev"), Key::new("team--a", "dev-2"));
        let (id, tenants) = (TenantId::of(&ours).to_string(), HashSet::from([ours.clone(), other]));
        let traefik = format!("{}-web-default-abcdefghijkl-http@kubernetes", id.replace("--", "-"));
        for label in [id.clone(), traefik, format!("httproute/{id}/web/rule/0"), format!("{id}_web_80")] {
            assert_eq!(named_in(&[label], &tenants), std::slice::from_ref(&ours));
        }
        // The copy of another tenant's Service `team--a/dev` ends with the same hash.
        for label in [format!("elsewhere-{}-80", HostName::of(&ours)), format!("{id}x"), String::new()] {
            assert!(named_in(&[label], &tenants).is_empty());
        }
    }
}
