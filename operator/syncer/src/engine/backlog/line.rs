//! The order of a tenant's held pods: by priority, and within one, each controller in turn.
//!
//! So the replacement of an evicted pod does not wait for all of some Job's pods.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use sublet_core::json::Json;

#[derive(Clone, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Rank {
    priority: Reverse<i64>,
    /// The UID of the pod's controller, or else its namespace.
    owner: String,
}

impl Rank {
    pub fn of(pod: &Value) -> Self {
        let owner = pod.controller().map_or(pod.namespace(), |controller| controller.text("uid"));
        Self { priority: Reverse(pod.int("spec.priority").unwrap_or(0)), owner: owner.to_owned() }
    }
}

/// Numbers come from one counter, so a lower one is older.
pub struct Line<T> {
    counter: u64,
    places: BTreeMap<T, (Rank, u64)>,
    /// The pods of each rank, and the number of its turn.
    groups: BTreeMap<Rank, (u64, BTreeMap<u64, T>)>,
    turns: BTreeSet<(Reverse<i64>, u64, Rank)>,
}

impl<T: Clone + Ord> Line<T> {
    pub fn new() -> Self {
        Self { counter: 0, places: BTreeMap::new(), groups: BTreeMap::new(), turns: BTreeSet::new() }
    }

    pub fn count(&self) -> usize {
        self.places.len()
    }

    /// A pod that is in the line keeps its place.
    pub fn join(&mut self, pod: &T, rank: impl FnOnce() -> Rank) {
        if self.places.contains_key(pod) {
            return;
        }
        self.counter += 1;
        let (rank, number) = (rank(), self.counter);
        let (turn, pods) = self.groups.entry(rank.clone()).or_insert((number, BTreeMap::new()));
        pods.insert(number, pod.clone());
        self.turns.insert((rank.priority, *turn, rank.clone()));
        self.places.insert(pod.clone(), (rank, number));
    }

    pub fn leave(&mut self, pod: &T) {
        let Some((rank, number)) = self.places.remove(pod) else { return };
        let Some((turn, pods)) = self.groups.get_mut(&rank) else { return };
        pods.remove(&number);
        if pods.is_empty() {
            self.turns.remove(&(rank.priority, *turn, rank.clone()));
            self.groups.remove(&rank);
        }
    }

    pub fn take_first(&mut self) -> Option<T> {
        let (priority, _, rank) = self.turns.pop_first()?;
        let (turn, pods) = self.groups.get_mut(&rank)?;
        let pod = pods.values().next()?.clone();
        self.counter += 1;
        *turn = self.counter;
        self.turns.insert((priority, *turn, rank));
        self.leave(&pod);
        Some(pod)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn line(pods: &[(&'static str, &str, i64)]) -> Line<&'static str> {
        let mut line = Line::new();
        for (name, owner, priority) in pods {
            let owners = json!([{"uid": owner, "controller": true}]);
            let pod = json!({"metadata": {"ownerReferences": owners}, "spec": {"priority": priority}});
            line.join(name, || Rank::of(&pod));
        }
        line
    }

    #[test]
    fn higher_priorities_go_first_and_controllers_take_turns() {
        let jobs = [("job-1", "job", 0), ("job-2", "job", 0), ("job-3", "job", 0), ("job-1", "job", 0)];
        let mut line = line(&[&[("spare", "a", -1)][..], &jobs[..], &[("web", "set", 0), ("dns", "b", 9)]].concat());
        let order: Vec<_> = std::iter::from_fn(|| line.take_first()).collect();
        assert_eq!(order, ["dns", "job-1", "web", "job-2", "job-3", "spare"]);
    }

    #[test]
    fn a_pod_that_leaves_leaves_nothing() {
        let mut line = line(&[("job-1", "job", 0), ("job-2", "job", 0), ("web", "set", 0)]);
        for pod in ["job-1", "web", "stranger"] {
            line.leave(&pod);
        }
        assert_eq!(line.take_first(), Some("job-2"));
        assert!(line.places.is_empty() && line.groups.is_empty() && line.turns.is_empty());
    }
}
