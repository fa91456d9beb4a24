//! What each tenant's directory should hold, going by the copies on this node.
//!
//! Which logs a directory gets depends only on each pod's namespace, name and UID, which the host's API server vouches
//! for. The syncer's labels and annotations only choose among those logs, and name them within that directory.

use std::collections::BTreeMap;

use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::logs::{CONTAINERS, POD_LOGS};
use sublet_core::names;

const STATUSES: [&str; 3] =
    ["status.initContainerStatuses", "status.containerStatuses", "status.ephemeralContainerStatuses"];
/// The kubelet cuts a link's name to this, before `.log`.
const LONGEST_LINK: usize = 251;

#[derive(Debug, Default, PartialEq)]
pub struct Tenant {
    /// By the name of the pod's directory in the tenant.
    pub pods: BTreeMap<String, Pod>,
    /// Each link's name, and its file as `POD/CONTAINER/N.log`.
    pub links: BTreeMap<String, String>,
}

#[derive(Debug, PartialEq)]
pub struct Pod {
    /// The name of the copy's directory.
    pub source: String,
    pub containers: Vec<String>,
}

/// By workload namespace. Only a tenant with a shipper on this node has an entry.
pub type Plan = BTreeMap<String, Tenant>;

pub fn trim(pod: &mut Value) {
    *pod = pod.pick(&["metadata", "spec.volumes", STATUSES[0], STATUSES[1], STATUSES[2]]);
    pod.retain("spec.volumes", is_view);
}

fn is_view(volume: &Value) -> bool {
    volume.text("persistentVolumeClaim.claimName") == POD_LOGS.pvc
}

/// Whether it can be part of a path. `_` separates the parts of the kubelet's names, so no part may have one.
fn is_name(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.starts_with(is_plain) && text.chars().all(|c| is_plain(c) || c == '-' || c == '.')
}

pub fn plan(copies: &[Value]) -> Plan {
    let shippers = copies.iter().filter(|copy| copy.items("spec.volumes").iter().any(is_view));
    let namespaces = shippers.map(Json::namespace).filter(|namespace| is_name(namespace));
    let mut plan: Plan = namespaces.map(|namespace| (namespace.to_owned(), Tenant::default())).collect();
    for copy in copies {
        if let Some(tenant) = plan.get_mut(copy.namespace()) {
            tenant.add(copy);
        }
    }
    plan
}

impl Tenant {
    fn add(&mut self, copy: &Value) {
        let original = [copy.label(names::NAMESPACE), copy.annotation(names::NAME), copy.annotation(names::UID)];
        let original @ [namespace, name, _] = original.map(Option::unwrap_or_default);
        let own = [copy.namespace(), copy.name(), copy.uid()];
        if !original.into_iter().chain(own).all(is_name) {
            return;
        }
        let directory = original.join("_");
        let containers = copy.annotation(CONTAINERS).unwrap_or_default().split(',').filter(|one| is_name(one));
        let containers: Vec<_> = containers.map(str::to_owned).collect();
        for status in STATUSES.iter().flat_map(|list| copy.items(list)) {
            let container = status.text("name");
            for (id, attempt) in attempts(status).filter(|_| containers.iter().any(|own| own == container)) {
                let mut link = format!("{name}_{namespace}_{container}-{id}");
                link.truncate(LONGEST_LINK);
                self.links.insert(link + ".log", format!("{directory}/{container}/{attempt}.log"));
            }
        }
        self.pods.insert(directory, Pod { source: own.join("_"), containers });
    }
}

/// The ID and the number of the container before the last restart, and of the present one. While a container waits
/// for its restart, these are the same one, and the later number is right.
fn attempts(status: &Value) -> impl Iterator<Item = (&str, i64)> {
    let restarts = status.int("restartCount").unwrap_or_default();
    let both = [("lastState.terminated.containerID", restarts - 1), ("containerID", restarts)];
    both.into_iter().filter_map(move |(path, attempt)| {
        let (_, id) = status.text(path).split_once("://")?;
        (is_name(id) && attempt >= 0).then_some((id, attempt))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn copy(namespace: &str, name: &str) -> Value {
        let before = json!({"terminated": {"containerID": "containerd://old"}});
        let mut copy = json!({
            "metadata": {
                "namespace": namespace, "name": format!("{name}-copy"), "uid": "h1",
                "labels": {names::NAMESPACE: "shop"},
                "annotations": {names::NAME: name, names::UID: "t1", CONTAINERS: "main"},
            },
            "spec": {"volumes": [{"persistentVolumeClaim": {"claimName": name}}]},
            "status": {"containerStatuses": [
                {"name": "main", "containerID": "containerd://new", "restartCount": 3, "lastState": before},
                {"name": "mesh", "containerID": "containerd://added", "restartCount": 0},
            ]},
        });
        trim(&mut copy);
        copy
    }

    #[test]
    fn a_tenant_with_a_shipper_gets_its_own_containers_under_its_own_names() {
        let mut shipper = copy("a", POD_LOGS.pvc);
        shipper.unset("metadata.annotations");
        let plan = plan(&[copy("a", "web"), copy("b", "other"), shipper]);
        let pod = Pod { source: "a_web-copy_h1".into(), containers: vec!["main".into()] };
        let links = [("new", 3), ("old", 2)]
            .map(|(id, n)| (format!("web_shop_main-{id}.log"), format!("shop_web_t1/main/{n}.log")));
        let tenant = Tenant { pods: [("shop_web_t1".into(), pod)].into(), links: links.into() };
        assert_eq!(plan, Plan::from([("a".into(), tenant)]));
    }

    #[test]
    fn a_name_that_could_lead_elsewhere_reaches_no_path() {
        let directories = |key: &str, text: &str| {
            let mut copy = copy("a", POD_LOGS.pvc);
            copy.set_annotation(key, text);
            plan(&[copy])["a"].pods.values().map(|pod| pod.containers.len()).sum::<usize>()
        };
        for key in [names::NAME, names::UID, CONTAINERS] {
            assert_eq!(directories(key, "fine-1.x"), 1);
            for text in ["", ".", "..", "../b", "a/../../b", "/etc", "a_b", "a\0", "a\n", "é"] {
                assert_eq!(directories(key, text), 0, "{key}: {text:?}");
            }
        }
    }
}
