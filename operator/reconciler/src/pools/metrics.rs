//! The leader's metrics of pools and claims.

use std::sync::LazyLock;

use sublet_crds::{Conditions, VirtualClusterClaim, VirtualClusterPool};
use sublet_runtime::metrics::{self, IntCounterVec, IntGaugeVec};

use crate::condition::{READY, STALLED};
use crate::kinds::Kind;
use crate::store::Store;

static BINDINGS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    metrics::counter("sublet_claims_bound_total", "Claims that got a tenant, by what that was.", &["source"])
});
static TENANTS: LazyLock<IntGaugeVec> =
    LazyLock::new(|| metrics::gauge("sublet_pool_tenants", "A pool's tenants in each state.", &["pool", "state"]));
static SIZE: LazyLock<IntGaugeVec> =
    LazyLock::new(|| metrics::gauge("sublet_pool_size", "How many spares a pool is to keep ready.", &["pool"]));
static IS_STALLED: LazyLock<IntGaugeVec> =
    LazyLock::new(|| metrics::gauge("sublet_pool_stalled", "Whether a pool cannot fill.", &["pool"]));
static WAITING: LazyLock<IntGaugeVec> =
    LazyLock::new(|| metrics::gauge("sublet_pool_claims_waiting", "A pool's claims that are not Ready.", &["pool"]));

pub fn count_binding(source: &str) {
    BINDINGS.with_label_values(&[source]).inc();
}

pub fn reset() {
    for gauge in [&TENANTS, &SIZE, &IS_STALLED, &WAITING] {
        gauge.reset();
    }
}

pub fn publish(store: &Store) {
    for pool in store.list::<VirtualClusterPool>("") {
        let (name, status) = (pool.key().to_string(), pool.status.clone().unwrap_or_default());
        let counts = [
            ("ready", status.ready),
            ("asleep", status.asleep),
            ("starting", status.starting),
            ("claimed", status.claimed),
        ];
        for (state, count) in counts {
            TENANTS.with_label_values(&[name.as_str(), state]).set(count.into());
        }
        SIZE.with_label_values(&[name.as_str()]).set(pool.spec.size.into());
        metrics::set(&IS_STALLED, &[name.as_str()], pool.is_condition_true(STALLED).into());
        let claims = store.list::<VirtualClusterClaim>(&pool.key().namespace);
        let waiting =
            claims.iter().filter(|claim| claim.spec.pool_name == pool.name() && !claim.is_condition_true(READY));
        metrics::set(&WAITING, &[name.as_str()], waiting.count());
    }
}
