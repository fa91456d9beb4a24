//! The tenant's quota and LimitRange, in each of its namespaces.
//!
//! The quota is for the whole tenant, and a ResourceQuota for one namespace. So each namespace is given what the others
//! leave, and the tenant's own admission and controllers do the rest. The host still enforces the whole.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::pod::room::{Amounts, add, amounts};
use crate::json::Json;
use crate::quantity::{canonical, thousandths};
use crate::resource::{Address, Key, LIMIT_RANGE, NAMESPACE, QUOTA};
use crate::sync::{Context, Kind, Side, mirror};

const NAME: &str = "sublet-tenant";
const DESCRIPTION: &str = "What the other namespaces leave of the quota of the whole virtual cluster.";

pub fn kind() -> Kind {
    let watches = [mirror::fixtures(QUOTA), mirror::fixtures(LIMIT_RANGE)];
    Kind::new("Quota", watches, plan).standing([Key::default()])
}

fn plan(cx: &mut Context<'_>, _: &Key) {
    let Some(settings) = &cx.settings.quota else { return };
    let mut total = Amounts::new();
    for quota in cx.view().list(Side::Tenant, QUOTA, "").iter().filter(|quota| quota.name() == NAME) {
        add(&mut total, amounts(quota.at("status.used")));
    }
    for namespace in cx.view().list(Side::Tenant, NAMESPACE, "").iter().filter(|one| !one.is_terminating()) {
        let address = QUOTA.at(namespace.name(), NAME);
        let current = cx.get(Side::Tenant, &address).unwrap_or_default();
        let hard = remainder(&settings.hard, &total, &current);
        let quota =
            json!({"metadata": {"annotations": {"kubernetes.io/description": DESCRIPTION}}, "spec": {"hard": hard}});
        // A quota on CPU refuses the pods that get their requests from the LimitRange, so that comes first.
        cx.in_order(|cx| {
            let range = settings.limit_range.as_ref().map(|spec| json!({"spec": spec}));
            keep(cx, LIMIT_RANGE.at(namespace.name(), NAME), range);
            keep(cx, address, (!settings.hard.is_empty()).then_some(quota));
        });
    }
}

/// An unchanged amount keeps the API server's spelling, so that it causes no patch.
fn remainder(hard: &BTreeMap<String, String>, total: &Amounts, current: &Value) -> BTreeMap<String, String> {
    let own = amounts(current.at("status.used"));
    let left = |(name, most): (&String, &String)| {
        let [total, own] = [total, &own].map(|used| used.get(name).copied().unwrap_or_default());
        let left = thousandths(&json!(most))?.saturating_sub(total.saturating_sub(own));
        let stored = current.at("spec.hard")[name].as_str().filter(|stored| thousandths(&json!(stored)) == Some(left));
        Some((name.clone(), stored.map_or_else(|| canonical(left), str::to_owned)))
    };
    hard.iter().filter_map(left).collect()
}

fn keep(cx: &mut Context<'_>, address: Address, wanted: Option<Value>) {
    if let Some(wanted) = wanted {
        mirror::fix(cx, address, wanted);
    } else if let Some(left) = cx.get(Side::Tenant, &address).filter(|left| !left.is_terminating()) {
        cx.delete(Side::Tenant, address.resource, &left, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::QuotaSettings;
    use crate::testing::World;

    fn hard() -> BTreeMap<String, String> {
        [("pods", "10"), ("requests.cpu", "2")].map(|(name, most)| (name.to_owned(), most.to_owned())).into()
    }

    #[test]
    fn a_namespace_gets_what_the_others_leave_and_never_less_than_nothing() {
        let total = amounts(&json!({"pods": "15", "requests.cpu": "1500m"}));
        let current = json!({"status": {"used": {"pods": "3", "requests.cpu": "1"}}});
        assert_eq!(json!(remainder(&hard(), &total, &current)), json!({"pods": "0", "requests.cpu": "1500m"}));
    }

    #[test]
    fn each_namespace_has_the_quota_for_as_long_as_the_tenant_does() {
        let (mut world, key) = (World::new(), Key::default());
        world.put(Side::Tenant, &NAMESPACE.at("", "shop"), json!({}));
        world.put(
            Side::Tenant,
            &NAMESPACE.at("", "old"),
            json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}),
        );
        world.settings.quota = Some(QuotaSettings { hard: hard(), limit_range: None });
        assert_eq!(world.writes(&kind(), &key), ["tenant create ResourceQuota"; 2]);
        world.create_planned(&kind(), &key);
        assert!(world.writes(&kind(), &key).is_empty());
        world.settings.quota = Some(QuotaSettings::default());
        assert_eq!(world.writes(&kind(), &key), ["tenant delete ResourceQuota"; 2]);
    }
}
