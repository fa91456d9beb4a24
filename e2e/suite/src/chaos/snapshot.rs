//! Both sides at one moment, and what is wrong with them if they are meant to be at rest.

use std::collections::BTreeMap;

use serde_json::Value;
use sublet_core::json::{Json, contains, without_nulls};
use sublet_core::kinds::pod::{is_finished, is_healthy};
use sublet_core::names::{self, HostName};
use sublet_core::resource::{Address, CONFIG_MAP, PDB, POD, PV, PVC, Resource, SECRET, SERVICE};
use sublet_core::sync::copy::{is_copy_of, original_key};

use super::load::Ledger;
use super::report::{Invariant, Violation};

/// The kinds that are compared, with what an original and its copy must have in common.
pub const COMPARED: [(Resource, &[&str]); 6] = [
    (POD, &["spec.nodeName", "status.phase", "status.podIP"]),
    (PVC, &["spec.volumeName", "status.phase"]),
    (SERVICE, &["spec.clusterIP", "spec.ports[].port"]),
    (PDB, &["spec.minAvailable", "status.currentHealthy", "status.disruptionsAllowed"]),
    (CONFIG_MAP, &["data"]),
    (SECRET, &["data"]),
];
const REFERENCES: [(Resource, &str); 5] = [
    (CONFIG_MAP, "spec.containers[].envFrom[].configMapRef.name"),
    (CONFIG_MAP, "spec.volumes[].configMap.name"),
    (CONFIG_MAP, "spec.volumes[].projected.sources[].configMap.name"),
    (SECRET, "spec.volumes[].secret.secretName"),
    (SECRET, "spec.volumes[].projected.sources[].secret.name"),
];
/// What tells when an object was made, and what holds it.
const HISTORY: [&str; 3] = ["creationTimestamp", "deletionTimestamp", "finalizers"];

#[derive(Default)]
pub struct Snapshot {
    /// The workload namespace.
    pub id: String,
    pub tenant: BTreeMap<Address, Value>,
    pub host: BTreeMap<Address, Value>,
}

fn is_on_demand(resource: Resource) -> bool {
    [CONFIG_MAP, SECRET].contains(&resource)
}

fn of_kind(objects: &BTreeMap<Address, Value>, resource: Resource) -> impl Iterator<Item = (&Address, &Value)> {
    objects.iter().filter(move |(address, _)| address.resource == resource)
}

impl Snapshot {
    /// `is_condemned` tells the UIDs that were deleted on purpose, with or without an acknowledgement.
    pub fn lost_writes(&self, ledger: &Ledger, is_condemned: impl Fn(&str) -> bool) -> Vec<Violation> {
        let mut found = Vec::new();
        for (address, written) in ledger.present.iter().filter(|(_, written)| !is_condemned(written.uid())) {
            match self.tenant.get(address) {
                None => found.push(format!("{address} is gone: it had {}", written["metadata"])),
                Some(held) if !contains(held, written) => {
                    let lacking = sublet_core::json::difference(held, written).unwrap_or_default();
                    found.push(format!("{address} lacks what was written: {}", without_nulls(lacking)));
                }
                Some(_) => {}
            }
        }
        let undead = ledger.deleted.iter().filter(|&address| self.tenant.contains_key(address));
        found.extend(undead.map(|address| format!("{address} outlasted its deletion or a restore")));
        found.into_iter().map(|what| (Invariant::Writes, what)).collect()
    }

    /// The ConfigMaps and Secrets that the host's pods name.
    fn needed(&self) -> Vec<Address> {
        let mut needed = Vec::new();
        for (_, pod) in of_kind(&self.host, POD) {
            for (resource, path) in REFERENCES {
                needed.extend(pod.each(path).into_iter().map(|name| resource.at(&self.id, name.text(""))));
            }
        }
        needed
    }

    pub fn orphans(&self) -> Vec<Violation> {
        let (needed, mut found) = (self.needed(), Vec::new());
        for (address, held) in self.host.iter().filter(|(_, held)| held.label(names::NAMESPACE).is_some()) {
            let original = original_key(held).and_then(|key| self.tenant.get(&address.resource.keyed(&key)));
            let stands_beside = matches!(held.label(names::ROLE), Some("token" | "links"));
            if !stands_beside && original.is_none_or(|original| !is_copy_of(held, original)) {
                found.push(format!("the host's {address} has no original: {}", held["metadata"].pick(&HISTORY)));
            } else if is_on_demand(address.resource) && !needed.contains(address) {
                found.push(format!("no pod uses the host's {address}: {}", held["metadata"].pick(&HISTORY)));
            }
        }
        for (address, volume) in of_kind(&self.tenant, PV) {
            if !of_kind(&self.tenant, PVC).any(|(_, claim)| claim.text("spec.volumeName") == volume.name()) {
                found.push(format!("the tenant's {address} has no claim"));
            }
        }
        found.into_iter().map(|what| (Invariant::Orphans, what)).collect()
    }

    pub fn disagreements(&self) -> Vec<Violation> {
        let missing = self.needed().into_iter().filter(|address| !self.host.contains_key(address));
        let mut found: Vec<_> = missing.map(|address| format!("a pod needs the host's {address}")).collect();
        for (resource, paths) in COMPARED {
            for (address, original) in of_kind(&self.tenant, resource) {
                let copy = self.host.get(&resource.at(&self.id, HostName::of(&address.key).as_str()));
                found.extend(difference(resource, paths, original, copy).map(|what| format!("{address} {what}")));
            }
        }
        found.into_iter().map(|what| (Invariant::Agreement, what)).collect()
    }

    /// What has been written since `earlier`.
    pub fn changes(&self, earlier: &Self) -> Vec<String> {
        let mut changed = Vec::new();
        for (now, then) in [(&self.tenant, &earlier.tenant), (&self.host, &earlier.host)] {
            let all = now.keys().chain(then.keys().filter(|&address| !now.contains_key(address)));
            changed.extend(all.filter(|&address| now.get(address) != then.get(address)).map(ToString::to_string));
        }
        changed
    }
}

fn difference(resource: Resource, paths: &[&str], original: &Value, copy: Option<&Value>) -> Option<String> {
    if original.is_terminating() || copy.is_some_and(Json::is_terminating) {
        let paths = [
            "metadata.deletionTimestamp",
            "metadata.deletionGracePeriodSeconds",
            "metadata.finalizers",
            "status.phase",
        ];
        let state = |object: &Value| object.pick(&paths);
        return Some(format!(
            "is still terminating: {}, with the copy {}",
            state(original),
            copy.map(state).unwrap_or_default()
        ));
    }
    let Some(copy) = copy else {
        return (!is_on_demand(resource) && !is_finished(original)).then(|| "has no copy".into());
    };
    // A mirror has a `minAvailable` whatever the form of its PDB, and that of DNS has a `maxUnavailable`.
    let mut paths = paths.iter().filter(|path| **path != "spec.minAvailable" || original.has(path));
    if let Some(path) = paths.find(|path| original.each(path) != copy.each(path)) {
        let [ours, theirs] =
            [original, copy].map(|object| format!("{:.200}", serde_json::json!(object.each(path)).to_string()));
        return Some(format!("has {ours} in {path}, and its copy {theirs}"));
    }
    let at_rest = match resource.kind {
        "Pod" => is_healthy(original) && is_healthy(copy),
        "PersistentVolumeClaim" => original.text("status.phase") == "Bound",
        "PodDisruptionBudget" => original.int("status.disruptionsAllowed") > Some(0),
        _ => true,
    };
    (!at_rest).then(|| format!("has not recovered: {}", original["status"].pick(&["phase", "conditions"])))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A Service and its copy, and their addresses.
    fn agreeing() -> (Snapshot, Address, Address) {
        let original = SERVICE.at("shop", "web");
        let copy = SERVICE.at("id", HostName::of(&original.key).as_str());
        let mut held = json!({"metadata": {"uid": "1"}, "spec": {"clusterIP": "10.96.0.2"}});
        let tenant = BTreeMap::from([(original.clone(), held.clone())]);
        held.set_label(names::NAMESPACE, "shop");
        held.set_annotation(names::NAME, "web");
        held.set_annotation(names::UID, "1");
        (Snapshot { id: "id".into(), tenant, host: BTreeMap::from([(copy.clone(), held)]) }, original, copy)
    }

    #[test]
    fn a_copy_must_exist_agree_and_have_its_original() {
        let counts = |snapshot: &Snapshot| (snapshot.orphans().len(), snapshot.disagreements().len());
        let (mut snapshot, original, copy) = agreeing();
        assert_eq!(counts(&snapshot), (0, 0));
        snapshot.tenant.get_mut(&original).unwrap().set("spec.clusterIP", "10.96.0.3");
        assert_eq!(counts(&snapshot), (0, 1));
        snapshot.tenant.get_mut(&original).unwrap().set("metadata.uid", "2");
        assert_eq!(counts(&snapshot), (1, 1));
        snapshot.host.remove(&copy);
        assert_eq!(counts(&snapshot), (0, 1));
        assert_eq!(snapshot.changes(&agreeing().0).len(), 2);
    }

    #[test]
    fn an_acknowledged_write_must_be_there_unless_it_was_deleted_on_purpose() {
        let (snapshot, original, _) = agreeing();
        let mut ledger = Ledger::default();
        ledger.present.insert(original.clone(), json!({"metadata": {"uid": "1"}}));
        ledger.present.insert(POD.at("shop", "lost"), json!({"metadata": {"uid": "2"}}));
        assert_eq!(snapshot.lost_writes(&ledger, |_| false).len(), 1);
        assert!(snapshot.lost_writes(&ledger, |uid| uid == "2").is_empty());
        ledger.deleted.insert(original);
        assert_eq!(snapshot.lost_writes(&ledger, |_| true).len(), 1);
    }
}
