//! The observed state of a tenant's control plane.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, PodSpec};
use sublet_core::settings::API_PORT;

use crate::kinds::Kind;
use crate::pods::PodExt;

pub const MAX_REPLICAS: usize = 3;
/// Annotation on the StatefulSet: a second copy of the number in the members' ConfigMap.
pub const MEMBERS: &str = "sublet.dev/members";
/// Annotation on the StatefulSet: why it is not yet what the spec asks for.
pub const AWAITED: &str = "sublet.dev/awaited";
pub const REVISION: &str = "controller-revision-hash";

/// The data of the members' ConfigMap, from which a replicated tenant's etcd takes its environment. etcd reads it only
/// when its PV is empty: it then joins `peers`, or without them fails rather than start a second cluster.
pub fn members_data(size: usize, peers: Option<String>) -> BTreeMap<String, String> {
    let state = (size > 1).then(|| ("ETCD_INITIAL_CLUSTER_STATE".to_owned(), "existing".to_owned()));
    let peers = peers.map(|peers| ("ETCD_INITIAL_CLUSTER".to_owned(), peers));
    [("MEMBERS".to_owned(), size.to_string())].into_iter().chain(state).chain(peers).collect()
}

/// How many pods etcd needs as it is now. It follows the spec one member at a time.
pub fn etcd_size(members: Option<&ConfigMap>, set: Option<&StatefulSet>, has_pvc: impl Fn(usize) -> bool) -> usize {
    let recorded = members.and_then(|members| members.data.as_ref()?.get("MEMBERS")?.parse::<usize>().ok());
    let size = recorded.or_else(|| match set {
        Some(set) => set.annotation(MEMBERS)?.parse().ok(),
        // With no StatefulSet, only leftover PVCs show how many members there were.
        None => (1..=MAX_REPLICAS).rev().find(|size| has_pvc(size - 1)),
    });
    size.unwrap_or(1).clamp(1, MAX_REPLICAS)
}

#[derive(Default)]
pub struct ControlPlane {
    pub set: Option<StatefulSet>,
    /// By ordinal, one for each of the StatefulSet's replicas.
    pub replicas: Vec<Option<Pod>>,
}

impl ControlPlane {
    pub fn new(set: Option<StatefulSet>, pod: impl Fn(usize) -> Option<Pod>) -> Self {
        let count = set.as_ref().and_then(|set| usize::try_from(set.spec.replicas?).ok());
        Self { set, replicas: (0..count.unwrap_or_default().min(MAX_REPLICAS)).map(pod).collect() }
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> + Clone {
        self.replicas.iter().flatten()
    }

    pub fn template(&self) -> Option<&PodSpec> {
        self.set.as_ref()?.spec.template.spec.as_ref()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.set.as_ref()?.annotation(key)
    }

    /// Whether the StatefulSet's status describes its spec as it is now.
    pub fn is_observed(&self) -> bool {
        let observed = |set: &StatefulSet| set.status.as_ref().and_then(|status| status.observed_generation);
        self.set.as_ref().is_none_or(|set| observed(set) >= set.metadata.generation)
    }

    pub fn is_outdated(&self, pod: &Pod) -> bool {
        let revision = self.set.as_ref().and_then(|set| set.status.as_ref()?.update_revision.as_deref());
        revision.is_none() || pod.label(REVISION) != revision
    }

    fn is_current(&self) -> bool {
        self.is_observed() && !self.pods().any(|pod| self.is_outdated(pod))
    }

    pub fn serving(&self) -> usize {
        self.pods().filter(|pod| pod.is_serving()).count()
    }

    /// Whether every replica is up to date and serves.
    pub fn is_settled(&self) -> bool {
        !self.replicas.is_empty() && self.is_current() && self.serving() == self.replicas.len()
    }

    /// Whether all are up to date, and most serve.
    pub fn is_available(&self) -> bool {
        self.is_current() && self.serving() * 2 > self.replicas.len()
    }

    /// The first replica that does not serve, or else the first of all. `None` if that one is missing.
    pub fn suspect(&self) -> Option<&Pod> {
        let is_down = |replica: &&Option<Pod>| !replica.as_ref().is_some_and(Pod::is_serving);
        self.replicas.iter().find(is_down).or(self.replicas.first())?.as_ref()
    }

    /// The address of an API server that is Ready.
    pub fn ready_api_server(&self) -> Option<SocketAddr> {
        let mut serving = self.pods().filter(|pod| self.is_observed() && pod.is_serving());
        serving.find_map(|pod| Some(SocketAddr::new(pod.ip()?.parse().ok()?, API_PORT)))
    }

    /// That of the first pod that has an IP, Ready or not.
    pub fn starting_api_server(&self) -> Option<SocketAddr> {
        let mut living = self.pods().filter(|pod| self.is_observed() && !pod.is_terminating());
        living.find_map(|pod| Some(SocketAddr::new(pod.ip()?.parse().ok()?, API_PORT)))
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};
    use sublet_core::json::merge;

    use super::*;

    /// An object with these fields.
    pub fn typed<K: serde::de::DeserializeOwned>(fields: Value) -> K {
        serde_json::from_value(fields).unwrap()
    }

    /// Merges fields into an object.
    pub fn edit<K: Kind>(object: &mut Option<K>, fields: impl Into<Value>) {
        let fields = fields.into();
        let mut whole = json!(object);
        merge(&mut whole, &fields);
        *object = Some(typed(whole));
    }

    /// A letter for each pod: `n` is new and `o` outdated, in capitals if it is Ready; `-` is missing.
    pub fn sketch(pods: &str) -> ControlPlane {
        let pod = |(ordinal, letter): (usize, char)| {
            let ready = if letter.is_uppercase() { "True" } else { "False" };
            let ready = json!({"type": "Ready", "status": ready, "lastTransitionTime": "1970-01-01T00:00:00Z"});
            let metadata = json!({"name": ordinal.to_string(), "labels": {REVISION: letter.to_ascii_lowercase()}});
            (letter != '-').then(|| typed(json!({"metadata": metadata, "status": {"conditions": [ready]}})))
        };
        let set = Some(typed(json!({"status": {"updateRevision": "n"}})));
        ControlPlane { set, replicas: pods.chars().enumerate().map(pod).collect() }
    }

    #[test]
    fn a_control_plane_is_available_while_it_is_up_to_date_and_has_a_quorum() {
        for available in ["N", "NNN", "NnN", "-NN"] {
            assert!(sketch(available).is_available(), "{available}");
        }
        for (pods, suspect) in [("", ""), ("-", ""), ("O", "0"), ("Nn", "1"), ("Nnn", "1"), ("OOn", "2")] {
            let plane = sketch(pods);
            assert_eq!((plane.is_available(), plane.suspect().map_or("", Kind::name)), (false, suspect), "{pods}");
        }
    }

    #[test]
    fn the_size_outlives_its_config_map_and_pvcs_count_only_without_a_stateful_set() {
        let set = |annotations: Value| typed::<StatefulSet>(json!({"metadata": {"annotations": annotations}}));
        let members = typed(json!({"data": members_data(2, None)}));
        assert_eq!(etcd_size(None, None, |_| false), 1);
        assert_eq!(etcd_size(Some(&members), Some(&set(json!({MEMBERS: "3"}))), |_| false), 2);
        assert_eq!(etcd_size(None, Some(&set(json!({MEMBERS: "300"}))), |_| false), 3);
        assert_eq!(etcd_size(None, Some(&set(json!({}))), |ordinal| ordinal == 2), 1);
        assert_eq!(etcd_size(None, None, |ordinal| ordinal == 2), 3);
    }
}
