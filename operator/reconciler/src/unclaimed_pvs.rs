//! The host's PVs that have no claim, for the classes that offer some. They are watched only once a tenant asks.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::PV;
use sublet_runtime::api::Api;
use sublet_runtime::cache::{Cache, Keep, Notice};
use tokio::sync::Notify;

const CLAIM: &str = "spec.claimRef.name";

pub struct UnclaimedPvs {
    cache: Cache,
    /// Shared by all tenants' reconciles, until a PV changes.
    parsed: Arc<Mutex<Option<Arc<[Value]>>>>,
    wanted: Notify,
}

/// Any change of an unclaimed PV has to reach the tenants, so only the others are trimmed.
fn trim(pv: &mut Value) {
    if !pv.text(CLAIM).is_empty() {
        *pv = pv.pick(&["metadata.name", CLAIM]);
    }
}

impl Default for UnclaimedPvs {
    fn default() -> Self {
        let parsed = Arc::new(Mutex::new(None::<Arc<[Value]>>));
        let outdated = parsed.clone();
        let listener = Box::new(move |_: Notice<'_>| *outdated.lock() = None);
        let cache = Cache::new(PV, "", "", Keep::Trimmed(trim), listener).indexed_by(CLAIM);
        Self { cache, parsed, wanted: Notify::new() }
    }
}

impl UnclaimedPvs {
    pub async fn watch(&self, api: &Api) {
        self.wanted.notified().await;
        Box::pin(self.cache.run(api)).await;
    }

    /// `None` until the watch has begun, and while it fails.
    pub fn get(&self) -> Option<Arc<[Value]>> {
        self.wanted.notify_one();
        let brief = |pv: &Value| {
            pv.pick(&["metadata.name", "metadata.labels", "metadata.resourceVersion", "metadata.deletionTimestamp"])
        };
        let parse = || self.cache.find("").iter().filter(|pv| !pv.has("spec.claimRef")).map(brief).collect();
        self.cache.is_current().then(|| self.parsed.lock().get_or_insert_with(parse).clone())
    }
}
