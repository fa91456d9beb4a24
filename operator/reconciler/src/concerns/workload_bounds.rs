//! What a class allows a tenant's workloads. The host enforces the quota and the LimitRange, and the syncer the rest.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sublet_core::bounds::{Bounds, Limits, Offer};
use sublet_core::json::Json;
use sublet_core::quantity::{self, thousandths};
use sublet_core::resource::{Key, LIMIT_RANGE, QUOTA};
use sublet_crds::{ContainerRange, Quantity, VirtualClusterClassSpec};

use super::Concern;
use crate::objects::{Draft, Host, WORKLOADS};
use crate::tenant::Tenant;

const NAME: &str = "sublet";
/// What is scarce on the host. Pods are left to the syncer's count, since a quota costs the host a write for each.
const DEFAULT_QUOTA: [(&str, &str); 4] = [
    ("persistentvolumeclaims", "2k"),
    ("services", "2k"),
    ("services.loadbalancers", "50"),
    ("services.nodeports", "200"),
];

pub struct Bounded;

impl Concern for Bounded {
    fn shape(&self, tenant: &Tenant<'_>, host: &Host<'_>, draft: &mut Draft) -> Result<(), crate::pki::Error> {
        let (id, workloads) = (tenant.id.as_str(), &tenant.class.workloads);
        let current = (host.get)(&QUOTA.at(id, NAME)).unwrap_or_default();
        let quota = json!({"spec": {"hard": hard(&workloads.quota, current.at("spec.hard"))}});
        draft.objects.push(tenant.wanted(WORKLOADS, QUOTA.at(id, NAME), quota));
        if workloads.limit_range != ContainerRange::default() {
            let range = json!({"spec": {"limits": [container_range(&workloads.limit_range)]}});
            draft.objects.push(tenant.wanted(WORKLOADS, LIMIT_RANGE.at(id, NAME), range));
        }
        draft.settings.bounds = bounds(&tenant.class, &tenant.key);
        Ok(())
    }
}

/// Every copy changes a quota's status, which must not have the tenant reconciled.
pub fn trim_quota(quota: &mut Value) {
    quota.unset("status");
}

fn amounts(written: &BTreeMap<String, Quantity>) -> Value {
    written.iter().map(|(name, amount)| (name.as_str(), quantity::text(&json!(amount)))).collect()
}

/// An amount that the host has already is spelt as the host has it.
fn hard(written: &BTreeMap<String, Quantity>, current: &Value) -> Value {
    let written = amounts(written);
    let defaults = DEFAULT_QUOTA.into_iter().map(|(name, amount)| (name, json!(amount)));
    let all = defaults.chain(written.entries("").map(|(name, amount)| (name, amount.clone())));
    all.map(|(name, amount)| {
        let same = thousandths(&amount).is_some_and(|amount| thousandths(&current[name]) == Some(amount));
        (name, if same { current[name].clone() } else { amount })
    })
    .collect()
}

fn container_range(range: &ContainerRange) -> Value {
    json!({
        "type": "Container",
        "default": amounts(&range.defaults.limits),
        "defaultRequest": amounts(&range.defaults.requests),
        "min": amounts(&range.min),
        "max": amounts(&range.max),
    })
}

fn bounds(class: &VirtualClusterClassSpec, cluster: &Key) -> Bounds {
    let (workloads, limits, usual) = (&class.workloads, &class.limits, Limits::default());
    let bytes = |size: Option<&Quantity>| usize::try_from(thousandths(&json!(size?))? / 1000).ok();
    let fill = |pattern: &String| pattern.replace("{name}", &cluster.name).replace("{namespace}", &cluster.namespace);
    Bounds {
        tolerations: workloads.tolerations.iter().map(|toleration| json!(toleration)).collect(),
        runtime_class: workloads.runtime_class_name.clone(),
        image_rewrites: workloads.image_rewrites.clone(),
        storage_classes: Offer(workloads.storage_classes.clone()),
        ingress_classes: Offer(workloads.ingress_classes.clone()),
        service_types: Offer(class.network.service_types.clone()),
        host_names: class.network.host_names.as_ref().map(|patterns| patterns.iter().map(fill).collect()),
        limits: Limits {
            requests_per_second: limits.requests_per_second.unwrap_or(usual.requests_per_second),
            pod_burst: limits.pod_burst.unwrap_or(usual.pod_burst),
            objects: limits.objects.and_then(|count| usize::try_from(count).ok()).unwrap_or(usual.objects),
            object_size: bytes(limits.object_size.as_ref()).unwrap_or(usual.object_size),
            total_size: bytes(limits.total_size.as_ref()).unwrap_or(usual.total_size),
        },
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[test]
    fn a_class_is_laid_over_the_defaults() {
        let written = json!({
            "workloads": {"quota": {"pods": 1000, "services": 5}},
            "network": {"hostNames": ["*.{name}.{namespace}.test"]},
            "limits": {"totalSize": "1Mi"},
        });
        let (class, key) = (VirtualClusterClassSpec::deserialize(&written).unwrap(), Key::new("team", "dev"));
        let quota = hard(&class.workloads.quota, &json!({"pods": "1k", "services": "2k"}));
        assert_eq!([&quota["pods"], &quota["services"], &quota["services.nodeports"]], ["1k", "5", "200"]);
        let resolved = bounds(&class, &key);
        assert_eq!(resolved.host_names.unwrap(), ["*.dev.team.test"]);
        assert_eq!(resolved.limits, Limits { total_size: 1 << 20, ..Limits::default() });
        assert_eq!(bounds(&VirtualClusterClassSpec::default(), &key), Bounds::default());
    }
}
