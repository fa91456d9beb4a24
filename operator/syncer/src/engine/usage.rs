//! What the tenant's pods and PVCs request on the host.

use std::collections::BTreeMap;
use std::time::Duration;

use sublet_core::resource::{POD, PVC};
use sublet_core::sync::Side;
use sublet_core::sync::copy::original_key;
use sublet_core::usage::Total;
use sublet_core::workload::is_finished;
use tokio::time::Instant;

use super::Engine;

const PERIOD: Duration = Duration::from_secs(10);
/// A count reads every pod, so a large tenant is counted less often.
const PERIOD_A_POD: Duration = Duration::from_millis(10);

/// When the last count was, and how many objects each cache had then, of which newest version.
#[derive(Default)]
pub struct LastCount(Option<(Instant, [(usize, u64); 3])>);

impl Engine<'_> {
    /// `None` if it is too early to count again, or nothing has changed.
    pub async fn count_requests(&self, last: &mut LastCount) -> Option<BTreeMap<String, String>> {
        let cache = |side, resource| self.cache(side, resource).map(|(.., cache)| cache);
        let (pods, copies, pvcs) = (cache(Side::Tenant, POD)?, cache(Side::Host, POD)?, cache(Side::Host, PVC)?);
        let period = PERIOD.max(PERIOD_A_POD.saturating_mul(u32::try_from(copies.count()).unwrap_or(u32::MAX)));
        if !self.has_started() || last.0.is_some_and(|(at, _)| at.elapsed() < period) {
            return None;
        }
        let states = [pods, copies, pvcs].map(|cache| (cache.count(), cache.newest_version()));
        if last.0.replace((Instant::now(), states)).is_some_and(|(_, before)| before == states) {
            return None;
        }
        let mut total = Total::default();
        for key in copies.keys() {
            // The cache of copies leaves out their containers.
            let original = copies.get(&key).filter(|copy| !is_finished(copy)).and_then(|copy| original_key(&copy));
            original.and_then(|key| pods.get(&key)).iter().for_each(|pod| total.add_pod(pod));
            tokio::task::consume_budget().await;
        }
        pvcs.keys().iter().filter_map(|key| pvcs.get(key)).for_each(|pvc| total.add_pvc(&pvc));
        Some(total.quantities())
    }
}
