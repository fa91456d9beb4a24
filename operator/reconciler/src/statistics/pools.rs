//! Each tenant's nodes, as its syncer was told. Every scrape of every node asks, so a Deployment is read only once.

use std::collections::HashMap;

use k8s_openapi::api::apps::v1::Deployment;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::DEPLOYMENT;
use sublet_core::selector::Selector;

use crate::resources::syncer::given_settings;
use crate::store::Store;

/// By tenant, with the version of the Deployment.
#[derive(Default)]
pub struct Pools(Mutex<HashMap<String, (u64, Option<Selector>)>>);

impl Pools {
    pub fn has(&self, store: &Store, id: &str, node: &Value) -> bool {
        let syncer = |id: &str| DEPLOYMENT.at(&store.install.namespace, id);
        let Some(version) = store.version(&syncer(id)) else { return false };
        let mut pools = self.0.lock();
        if pools.get(id).is_none_or(|(known, _)| *known != version) {
            let settings = store.get::<Deployment>(&syncer(id).key).as_ref().and_then(given_settings);
            let pool = Selector::deserialize(settings.unwrap_or_default().at("nodes.selector")).ok();
            pools.retain(|other, _| store.version(&syncer(other)).is_some());
            pools.insert(id.to_owned(), (version, pool));
        }
        pools.get(id).and_then(|(_, pool)| pool.as_ref()).is_some_and(|pool| pool.matches(node.labels()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use sublet_core::selector::Operator;

    use super::*;
    use crate::options::Install;

    #[test]
    fn a_pool_follows_its_syncers_deployment() {
        let (store, pools) = (Store::new(Install::default()), Pools::default());
        let node = json!({"metadata": {"labels": {"pool": "a"}}});
        assert!(!pools.has(&store, "id", &node));
        for (version, pool) in [("1", "a"), ("2", "b")] {
            let settings = json!({"nodes": {"selector": Selector::default().with("pool", Operator::In, &[pool])}});
            let container =
                json!({"name": "syncer", "env": [{"name": "SUBLET_SETTINGS", "value": settings.to_string()}]});
            let spec = json!({"selector": {}, "template": {"spec": {"containers": [container]}}});
            let fields = json!({"metadata": {"resourceVersion": version}, "spec": spec});
            store.remember(DEPLOYMENT, &DEPLOYMENT.at(&store.install.namespace, "id").object(fields));
            assert_eq!(pools.has(&store, "id", &node), pool == "a");
        }
    }
}
