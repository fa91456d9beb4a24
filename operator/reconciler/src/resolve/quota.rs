//! A tenant's quota: Sublet's default, then the class's, then that of its size, then its own.

use std::collections::BTreeMap;

use serde_json::json;
use sublet_core::quantity::{exceeds, text};
use sublet_crds::{Quantity, VirtualClusterClassSpec, VirtualClusterSpec};

/// What is scarce on the host. Pods are left to the syncer's count, since a quota costs the host a write for each.
pub const DEFAULT: [(&str, &str); 4] = [
    ("persistentvolumeclaims", "2k"),
    ("services", "2k"),
    ("services.loadbalancers", "50"),
    ("services.nodeports", "200"),
];

/// The names without a slash that a ResourceQuota takes, besides those of huge pages.
const STANDARD: &str = "configmaps cpu ephemeral-storage limits.cpu limits.ephemeral-storage limits.memory memory \
    persistentvolumeclaims pods replicationcontrollers requests.cpu requests.ephemeral-storage requests.memory \
    requests.storage resourcequotas secrets services services.loadbalancers services.nodeports";

/// The names in a class for which the host would refuse its tenants' whole ResourceQuota.
pub fn unknown_names(class: &VirtualClusterClassSpec) -> Vec<&String> {
    let workloads = &class.workloads;
    let lists =
        [&workloads.quota, &workloads.max_quota].into_iter().chain(workloads.sizes.iter().map(|size| &size.quota));
    let is_known = |name: &str| {
        name.contains('/')
            || name.trim_start_matches("requests.").starts_with("hugepages-")
            || STANDARD.split(' ').any(|known| known == name)
    };
    lists.flat_map(BTreeMap::keys).filter(|name| !is_known(name)).collect()
}

fn written(amount: &Quantity) -> String {
    text(&json!(amount))
}

/// Without the tenant's own amounts.
fn given(class: &VirtualClusterClassSpec, spec: &VirtualClusterSpec) -> BTreeMap<String, String> {
    let size = class.workloads.sizes.iter().filter(|size| Some(&size.name) == spec.size.as_ref());
    let amounts = class.workloads.quota.iter().chain(size.flat_map(|size| &size.quota));
    amounts.map(|(name, amount)| (name.clone(), written(amount))).collect()
}

/// The most that a tenant may set. `None` if nothing bounds this amount.
fn most(class: &VirtualClusterClassSpec, spec: &VirtualClusterSpec, name: &str) -> Option<String> {
    let default = DEFAULT.iter().find(|(known, _)| *known == name).map(|(_, amount)| (*amount).to_owned());
    let bounds =
        given(class, spec).remove(name).or(default).into_iter().chain(class.workloads.max_quota.get(name).map(written));
    bounds.reduce(|one, other| if exceeds(&json!(other), &json!(one)) { other } else { one })
}

/// Without Sublet's default. An amount is cut to its bound, so that a class which is tightened takes effect.
pub fn chosen(class: &VirtualClusterClassSpec, spec: &VirtualClusterSpec) -> BTreeMap<String, String> {
    // A bound that left a tenant with no amount unbounded would be none.
    let unset = class.workloads.max_quota.iter().filter(|(name, _)| DEFAULT.iter().all(|(known, _)| known != name));
    let mut amounts: BTreeMap<_, _> = unset.map(|(name, amount)| (name.clone(), written(amount))).collect();
    amounts.extend(given(class, spec));
    for (name, own) in spec.quota.iter().filter(|(name, _)| is_settable(class, spec, name)) {
        let most = most(class, spec, name).filter(|most| exceeds(&json!(own), &json!(most)));
        amounts.insert(name.clone(), most.unwrap_or_else(|| written(own)));
    }
    amounts
}

/// The host refuses a whole ResourceQuota for one misspelt name, so only the class's names can be set.
fn is_settable(class: &VirtualClusterClassSpec, spec: &VirtualClusterSpec, name: &str) -> bool {
    most(class, spec, name).is_some()
}

/// They stall no tenant, since a stalled one would keep its quota.
pub fn excesses(class: &VirtualClusterClassSpec, spec: &VirtualClusterSpec) -> Vec<String> {
    let sizes: Vec<_> = class.workloads.sizes.iter().map(|size| size.name.as_str()).collect();
    let offer = if sizes.is_empty() { "is empty".to_owned() } else { format!("has only {}", sizes.join(", ")) };
    let unknown = spec.size.iter().filter(|name| !sizes.contains(&name.as_str()));
    let above = spec.quota.iter().filter_map(|(name, own)| match most(class, spec, name) {
        Some(most) => exceeds(&json!(own), &json!(most))
            .then(|| format!("a spec.quota of {} {name}: the most is {most}", written(own))),
        None => Some(format!("{name} in spec.quota: neither its quota nor its workloads.maxQuota has that name")),
    });
    unknown.map(|name| format!("the spec.size {name}: its workloads.sizes {offer}")).chain(above).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::control_plane::tests::typed;

    fn outcome(spec: Value) -> (Value, Vec<String>) {
        let sizes = json!([{"name": "large", "quota": {"pods": 50}}]);
        let workloads =
            json!({"quota": {"pods": 10, "cpu": 2}, "sizes": sizes, "maxQuota": {"cpu": 8, "memory": "1Gi"}});
        let (class, spec) = (typed(json!({"workloads": workloads})), typed(spec));
        (json!(chosen(&class, &spec)), excesses(&class, &spec))
    }

    #[test]
    fn a_misspelt_name_is_found_wherever_it_is() {
        let quota = json!({"request.cpu": 1, "requests.cpu": 1, "requests.hugepages-2Mi": 1, "count/jobs.batch": 1});
        let workloads =
            json!({"quota": quota, "maxQuota": {"storage": 1}, "sizes": [{"name": "a", "quota": {"pod": 1}}]});
        assert_eq!(unknown_names(&typed(json!({"workloads": workloads}))), ["request.cpu", "storage", "pod"]);
    }

    #[test]
    fn a_size_and_the_tenants_own_amounts_are_laid_over_the_classs() {
        assert_eq!(outcome(json!({})), (json!({"pods": "10", "cpu": "2", "memory": "1Gi"}), vec![]));
        let own = json!({"size": "large", "quota": {"cpu": "8000m", "services": 5}});
        assert_eq!(outcome(own), (json!({"pods": "50", "cpu": "8000m", "memory": "1Gi", "services": "5"}), vec![]));
    }

    #[test]
    fn what_is_beyond_the_bounds_is_named_and_not_given() {
        let (amounts, excesses) =
            outcome(json!({"size": "huge", "quota": {"cpu": 9, "pods": 11, "services": "3k", "cpus": 1}}));
        assert_eq!(amounts, json!({"pods": "10", "cpu": "8", "memory": "1Gi", "services": "2k"}));
        let words =
            ["has only large", "9 cpu: the most is 8", "cpus in spec.quota", "the most is 10", "the most is 2k"];
        assert!(
            excesses.len() == 5 && excesses.iter().zip(words).all(|(one, words)| one.contains(words)),
            "{excesses:?}"
        );
    }
}
