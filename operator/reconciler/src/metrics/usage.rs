//! What each tenant runs and takes of the host, as its status has it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::json;
use sublet_core::quantity::units;
use sublet_crds::VirtualCluster;
use sublet_runtime::metrics::{self, GaugeVec, IntGaugeVec};

const CLUSTER: &str = "virtual_cluster";

static INFO: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    metrics::gauge("sublet_tenant_info", "A tenant's class and version.", &[CLUSTER, "class", "version"])
});
static REQUESTS: LazyLock<GaugeVec> = LazyLock::new(|| {
    metrics::amount("sublet_tenant_requests", "What a tenant's pods and PVCs request.", &[CLUSTER, "part", "resource"])
});
static QUOTA: LazyLock<GaugeVec> = LazyLock::new(|| {
    metrics::amount("sublet_tenant_quota", "A tenant's quota, and its use.", &[CLUSTER, "type", "resource"])
});
static LAST_USE: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    metrics::gauge("sublet_tenant_last_use_timestamp_seconds", "When a tenant was last used.", &[CLUSTER])
});
static EXPIRY: LazyLock<IntGaugeVec> =
    LazyLock::new(|| metrics::gauge("sublet_tenant_expiry_timestamp_seconds", "When a tenant is deleted.", &[CLUSTER]));

pub fn reset() {
    for gauge in [&INFO, &LAST_USE, &EXPIRY] {
        gauge.reset();
    }
    REQUESTS.reset();
    QUOTA.reset();
}

pub fn publish(name: &str, cluster: &VirtualCluster) {
    metrics::set(&INFO, &[name, cluster.spec.class_name(), cluster.running_version().unwrap_or_default()], 1);
    let Some(status) = &cluster.status else { return };
    let set = |gauge: &GaugeVec, label: &str, amounts: &BTreeMap<String, String>| {
        for (resource, amount) in amounts {
            gauge.with_label_values(&[name, label, resource]).set(units(&json!(amount)).unwrap_or_default());
        }
    };
    set(&QUOTA, "hard", &status.quota);
    if let Some(usage) = &status.usage {
        set(&QUOTA, "used", &usage.quota);
        set(&REQUESTS, "workloads", &usage.workloads);
        set(&REQUESTS, "control-plane", &usage.control_plane);
    }
    for (gauge, time) in [(&LAST_USE, &status.last_used_at), (&EXPIRY, &status.expires_at)] {
        if let Some(time) = time {
            gauge.with_label_values(&[name]).set(time.0.as_second());
        }
    }
}
