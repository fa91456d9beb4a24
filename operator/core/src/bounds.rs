//! What a class imposes on a tenant's objects, as its syncer applies it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sublet_crds::ImageRewrite;

use crate::json::Json;
use crate::resource::{CONFIG_MAP, Resource, SECRET};

/// The fields of a Service that only NodePort and LoadBalancer have.
const EXPOSING: [&str; 5] = [
    "allocateLoadBalancerNodePorts",
    "externalTrafficPolicy",
    "healthCheckNodePort",
    "loadBalancerClass",
    "loadBalancerSourceRanges",
];

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Bounds {
    pub tolerations: Vec<Value>,
    pub runtime_class: Option<String>,
    #[serde(default)]
    pub force_user_namespaces: bool,
    pub sidecar_injection: Option<sublet_crds::SidecarInjection>,
    pub image_rewrites: Vec<ImageRewrite>,
    pub storage_classes: Offer,
    /// With the tenant's name and namespace filled in.
    #[serde(default)]
    pub volume_sources: sublet_crds::VolumeSources,
    /// Selects the host's unclaimed PVs that the tenant may bind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offered_volumes: Option<crate::selector::Selector>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_retain: bool,
    /// Whether the host holds copies to the Pod Security level `restricted`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub restricted: bool,
    pub ingress_classes: Offer,
    pub service_types: Offer,
    /// With the tenant's name and namespace filled in.
    pub host_names: Option<Vec<String>>,
    pub limits: Limits,
}

/// The names that a tenant may choose from. Without a list, any name is allowed.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Offer(pub Option<Vec<String>>);

/// Sizes are in bytes.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Limits {
    pub requests_per_second: u32,
    pub pod_burst: u32,
    /// Whether the class sets `podBurst`. Otherwise it is only for the pods of PodGroups and of other schedulers.
    #[serde(default)]
    pub any_pod_bursts: bool,
    pub objects: usize,
    pub object_size: usize,
    pub total_size: usize,
}

/// A write to the host, and what the tenant has there already.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// The object's size before the write, if it exists.
    pub before: Option<usize>,
    pub after: usize,
    /// How many objects of this kind exist.
    pub objects: usize,
    pub total: usize,
}

/// What a tenant stores of one synced kind.
#[derive(Clone, Copy)]
pub struct Stock {
    pub resource: Resource,
    pub objects: usize,
    pub bytes: usize,
}

/// The error message for a tenant. `offered` lists the allowed values.
pub fn refusal(what: &str, offered: &[String]) -> String {
    let offered = if offered.is_empty() { "none".to_owned() } else { offered.join(", ") };
    format!("the VirtualClusterClass does not allow {what}; it offers {offered}")
}

impl Offer {
    pub fn includes(&self, name: &str) -> bool {
        self.0.as_ref().is_none_or(|offered| offered.iter().any(|offered| offered == name))
    }

    pub fn check(&self, kind: &str, name: &str) -> Result<(), String> {
        if self.includes(name) {
            return Ok(());
        }
        let what = if name.is_empty() { format!("leaving out the {kind}") } else { format!("the {kind} {name}") };
        Err(refusal(&what, self.0.as_deref().unwrap_or_default()))
    }
}

impl Bounds {
    /// A Service keeps the type that it had `before`: downgrading a LoadBalancer would lose its external IP.
    pub fn check_service(&self, service: &Value, before: &Value) -> Result<(), String> {
        match service.text("spec.type") {
            kind @ ("NodePort" | "LoadBalancer") if kind != before.text("spec.type") => {
                let always = ["ClusterIP", "ExternalName"].map(str::to_owned);
                let listed = self.service_types.0.as_deref();
                Offer(listed.map(|listed| [always.as_slice(), listed].concat())).check("Service type", kind)
            }
            _ => Ok(()),
        }
    }
}

/// Makes a Service reachable only from within the host.
pub fn confine(service: &mut Value) {
    service.set("spec.type", "ClusterIP");
    service.map_mut("spec").retain(|field, _| !EXPOSING.contains(&field.as_str()));
    service.visit("spec.ports[]", &mut |port| drop(port.unset("nodePort")));
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            requests_per_second: 200,
            pod_burst: 1000,
            any_pod_bursts: false,
            objects: 20_000,
            object_size: 512 << 10,
            total_size: 128 << 20,
        }
    }
}

impl Load {
    pub fn growth(self) -> usize {
        self.after.saturating_sub(self.before.unwrap_or_default())
    }
}

impl Limits {
    /// Existing objects may exceed a size limit by an eighth, so that a full tenant's pods can still be updated.
    pub fn check(self, resource: Resource, load: Load) -> Result<(), String> {
        let room = |limit: usize| if load.before.is_some() { limit.saturating_add(limit / 8) } else { limit };
        let Resource { kind, plural, .. } = resource;
        let (field, excess) = if load.growth() == 0 {
            return Ok(());
        } else if load.before.is_none() && load.objects >= self.objects {
            ("objects", format!("this cluster has {} {plural} on the host", self.objects))
        } else if load.after > room(self.object_size) && ![CONFIG_MAP, SECRET].contains(&resource) {
            ("objectSize", format!("the {kind} is larger than {} KiB", self.object_size >> 10))
        } else if load.total + load.growth() > room(self.total_size) {
            let limit = self.total_size >> 10;
            ("totalSize", format!("the {kind} would take this cluster's objects on the host past {limit} KiB"))
        } else {
            return Ok(());
        };
        Err(format!("{excess}, which is the VirtualClusterClass's limits.{field}"))
    }

    /// The resources of which the tenant's API should refuse new objects, and why: it has twice the host's limit.
    pub fn overfull(self, stocks: &[Stock]) -> Option<Value> {
        let too_large = stocks.iter().map(|stock| stock.bytes).sum::<usize>() / 2 >= self.total_size;
        let full: Vec<_> = stocks.iter().filter(|stock| too_large || stock.objects / 2 >= self.objects).collect();
        let field = if too_large { "totalSize" } else { "objects" };
        (!full.is_empty()).then(|| {
            json!({
                "groups": full.iter().map(|stock| stock.resource.group()).collect::<BTreeSet<_>>(),
                "resources": full.iter().map(|stock| stock.resource.plural).collect::<BTreeSet<_>>(),
                "message": format!("this cluster stores twice the VirtualClusterClass's limits.{field}; delete some first"),
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resource::{POD, SERVICE};

    #[test]
    fn a_service_gets_only_an_offered_type_and_keeps_the_one_it_has() {
        let bounds = Bounds { service_types: Offer(Some(vec!["NodePort".into()])), ..Bounds::default() };
        let of = |kind: &str| json!({"spec": {"type": kind}});
        let why = bounds.check_service(&of("LoadBalancer"), &of("NodePort")).unwrap_err();
        assert!(why.ends_with("offers ClusterIP, ExternalName, NodePort"), "{why}");
        for (kind, before) in [("ClusterIP", ""), ("NodePort", ""), ("LoadBalancer", "LoadBalancer")] {
            assert_eq!(bounds.check_service(&of(kind), &of(before)), Ok(()));
        }
        let ports = json!([{"port": 1, "nodePort": 30001}]);
        let mut service = json!({"spec": {"type": "NodePort", "externalTrafficPolicy": "Local", "ports": ports}});
        confine(&mut service);
        assert_eq!(service, json!({"spec": {"type": "ClusterIP", "ports": [{"port": 1}]}}));
    }

    #[test]
    fn a_tenant_is_overfull_at_twice_a_limit() {
        let limits = Limits { objects: 10, total_size: 100, ..Limits::default() };
        let refused = |pods, bytes| {
            let stocks =
                [Stock { resource: POD, objects: pods, bytes }, Stock { resource: SERVICE, objects: 1, bytes: 1 }];
            limits.overfull(&stocks).unwrap_or_default()["resources"].clone()
        };
        assert_eq!(refused(19, 198), Value::Null);
        assert_eq!(refused(20, 198), json!(["pods"]));
        assert_eq!(refused(1, 199), json!(["pods", "services"]));
    }

    #[test]
    fn a_full_tenant_gets_nothing_new_but_can_update_and_shrink_what_it_has() {
        let limits = Limits { objects: 2, object_size: 80, total_size: 800, ..Limits::default() };
        let check = |resource, before, after, objects, total| {
            let verdict = limits.check(resource, Load { before, after, objects, total });
            verdict.err().unwrap_or_default().rsplit('.').next().unwrap().to_owned()
        };
        assert_eq!(check(POD, None, 80, 1, 720), "");
        assert_eq!(check(POD, None, 80, 2, 0), "objects");
        assert_eq!(check(POD, None, 81, 0, 0), "objectSize");
        assert_eq!(check(SECRET, None, 81, 0, 0), "");
        assert_eq!(check(SECRET, None, 81, 0, 720), "totalSize");
        assert_eq!(check(POD, Some(80), 90, 2, 800), "");
        assert_eq!(check(SECRET, Some(80), 200, 2, 800), "totalSize");
        assert_eq!(check(POD, Some(500), 400, 9, 9000), "");
    }
}
