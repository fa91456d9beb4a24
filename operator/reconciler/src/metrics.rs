//! The leader's metrics of its reconciles, and of the state of each tenant and its backups.
//!
//! Most are counted anew from the caches, so a tenant that stalls is still reported, and one that goes leaves no series.

mod usage;

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use sublet_core::reason::Reason;
use sublet_core::resource::{Key, VIRTUAL_CLUSTER};
use sublet_core::risk::is_risk;
use sublet_core::schedule::Schedule;
use sublet_crds::{Backups, Conditions, VirtualCluster, VirtualClusterBackup as Backup};
use sublet_runtime::metrics::{self, IntCounterVec, IntGaugeVec};

use crate::condition::{self, ANNOTATIONS_HONORED, STALLED};
use crate::kinds::Kind;
use crate::pools;
use crate::resolve::backups::in_force;
use crate::store::Store;

const PERIOD: Duration = Duration::from_secs(10);
const CLUSTER: &str = "virtual_cluster";

static RECONCILES: LazyLock<IntCounterVec> =
    LazyLock::new(|| metrics::counter("sublet_reconciles_total", "Reconciles of VirtualClusters.", &["result"]));
static EXPIRY: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "When the first of a tenant's certificates expires.";
    metrics::gauge("sublet_certificate_expiry_timestamp_seconds", help, &[CLUSTER, "kind"])
});
static DEPTH: LazyLock<IntGaugeVec> =
    LazyLock::new(|| metrics::gauge("sublet_queue_depth", "Reconciles that wait for a worker.", &[]));
static READY: LazyLock<IntGaugeVec> =
    LazyLock::new(|| metrics::gauge("sublet_tenant_ready", "Whether a tenant is Ready.", &[CLUSTER, "reason"]));
static DROPPED: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "Whether something of a tenant's is served without annotations that may restrict it.";
    metrics::gauge("sublet_tenant_annotations_dropped", help, &[CLUSTER])
});
static AT_RISK: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "Whether a tenant's data is at risk, or its redundancy gone.";
    metrics::gauge("sublet_tenant_at_risk", help, &[CLUSTER])
});
static SUCCEEDED: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    metrics::gauge("sublet_backup_last_success_timestamp_seconds", "When a backup last completed.", &[CLUSTER])
});
static FAILED: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    metrics::gauge("sublet_backup_last_failed", "Whether the last backup that finished has failed.", &[CLUSTER])
});
static OVERDUE: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    metrics::gauge("sublet_backup_overdue", "Whether no backup has completed since one was last due.", &[CLUSTER])
});
static REQUIRED: LazyLock<IntGaugeVec> =
    LazyLock::new(|| metrics::gauge("sublet_backup_required", "Set if a tenant's class requires backups.", &[CLUSTER]));

pub fn count_reconcile(is_ok: bool) {
    RECONCILES.with_label_values(&[if is_ok { "ok" } else { "error" }]).inc();
}

/// The earliest expiry of a CA, and that of any other certificate.
pub fn set_expiries(cluster: &Key, expiries: [Option<i64>; 2]) {
    for (kind, expiry) in ["authority", "leaf"].into_iter().zip(expiries) {
        let labels = [&*cluster.to_string(), kind];
        match expiry {
            Some(expiry) => EXPIRY.with_label_values(&labels).set(expiry),
            None => drop(EXPIRY.remove_label_values(&labels)),
        }
    }
}

/// Removes the series when it is dropped, so that a former leader exports nothing stale.
struct Published;

impl Drop for Published {
    fn drop(&mut self) {
        for gauge in [&DEPTH, &READY, &DROPPED, &AT_RISK, &SUCCEEDED, &FAILED, &OVERDUE, &REQUIRED] {
            gauge.reset();
        }
        pools::metrics::reset();
        usage::reset();
    }
}

/// It has to run on the thread that serves the metrics.
pub async fn run(store: &Store) {
    loop {
        // Nothing is awaited between the reset and the next count, so no scrape comes between them.
        let _published = publish(store);
        tokio::time::sleep(PERIOD).await;
    }
}

fn publish(store: &Store) -> Published {
    metrics::set(&DEPTH, &[], store.indexes.queue.depth());
    pools::metrics::publish(store);
    let mut backups = HashMap::<Key, Vec<Backup>>::new();
    for backup in store.list::<Backup>("") {
        backups.entry(Key::new(&backup.key().namespace, &backup.spec.cluster_name)).or_default().push(backup);
    }
    for key in store.keys(VIRTUAL_CLUSTER) {
        let Some(cluster) = store.get::<VirtualCluster>(&key) else { continue };
        let name = key.to_string();
        usage::publish(&name, &cluster);
        let reason = cluster.condition(condition::READY).map_or(Reason::Starting.as_str(), |ready| &ready.reason);
        metrics::set(&READY, &[name.as_str(), reason], cluster.is_condition_true(condition::READY).into());
        metrics::set(&DROPPED, &[name.as_str()], cluster.condition(ANNOTATIONS_HONORED).is_some().into());
        let is_at_risk = cluster.conditions().iter().any(|one| is_risk(&one.type_, &one.status, &one.reason));
        metrics::set(&AT_RISK, &[name.as_str()], is_at_risk.into());
        let (policy, mut taken) = (store.class_of(&cluster).backups, backups.remove(&key).unwrap_or_default());
        if policy.required {
            metrics::set(&REQUIRED, &[name.as_str()], 1);
            // One at a destination of the tenant's own does not meet the requirement.
            taken.retain(|backup| backup.spec.destination.is_none());
        }
        let figures = standing(&in_force(&cluster.spec.backups, &policy), &taken, Timestamp::now());
        for (gauge, figure) in [&SUCCEEDED, &FAILED, &OVERDUE].into_iter().zip(figures) {
            if let Some(figure) = figure {
                gauge.with_label_values(&[name.as_str()]).set(figure);
            }
        }
    }
    Published
}

/// When a backup last completed, whether the last one failed, and whether one is overdue, where each applies.
fn standing(settings: &Backups, backups: &[Backup], now: Timestamp) -> [Option<i64>; 3] {
    let succeeded = backups.iter().filter_map(|backup| Some(backup.status.as_ref()?.completed_at.as_ref()?.0)).max();
    let finished =
        backups.iter().filter(|backup| backup.is_condition_true(condition::READY) || backup.is_condition_true(STALLED));
    let zone = settings.time_zone.as_deref().unwrap_or_default();
    let due = settings.schedule.as_ref().and_then(|cron| Schedule::parse(cron, zone).ok()?.last_before(now));
    [
        succeeded.map(Timestamp::as_second),
        finished.max_by_key(|backup| backup.created()).map(|backup| i64::from(backup.is_condition_true(STALLED))),
        due.map(|due| i64::from(succeeded.is_none_or(|succeeded| succeeded < due))),
    ]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::control_plane::tests::typed;

    fn backup(time: &str, condition: &str) -> Backup {
        let conditions = json!([{"type": condition, "status": "True", "lastTransitionTime": time}]);
        let status = json!({"completedAt": (condition == "Ready").then_some(time), "conditions": conditions});
        typed(json!({"metadata": {"creationTimestamp": time}, "spec": {"clusterName": "dev"}, "status": status}))
    }

    #[test]
    fn a_backup_is_overdue_until_one_completes_after_its_time() {
        let second = |time: &str| Some(time.parse::<Timestamp>().unwrap().as_second());
        let now: Timestamp = "2026-01-02T12:00:00Z".parse().unwrap();
        let nightly = Backups { schedule: Some("0 3 * * *".into()), ..Backups::default() };
        assert_eq!(standing(&Backups::default(), &[], now), [None; 3]);
        assert_eq!(standing(&nightly, &[], now), [None, None, Some(1)]);

        let (yesterday, today) = ("2026-01-01T03:01:00Z", "2026-01-02T09:00:00Z");
        let mut backups =
            vec![backup("2026-01-02T03:00:00Z", "Stalled"), backup(yesterday, "Ready"), backup(today, "Reconciling")];
        assert_eq!(standing(&nightly, &backups, now), [second(yesterday), Some(1), Some(1)]);
        backups[2] = backup(today, "Ready");
        assert_eq!(standing(&nightly, &backups, now), [second(today), Some(0), Some(0)]);
    }
}
