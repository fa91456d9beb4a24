//! Judges each pod and claim that leaves the host, as it leaves: who asked for that, and whether the budget held.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::kinds::pod::is_healthy;
use sublet_core::names;

use super::deck::Fault;
use super::load::FLOOR;
use super::report::{Invariant, Report, Tally};
use crate::disruption::APP;

/// How far a budget's status may lag behind its pods, as it does on a plain cluster.
const LAG: Duration = Duration::from_secs(3);
/// A violation names the faults that ended this many seconds before it, too: what they broke may not be back yet.
const AFTERMATH_SECONDS: i64 = 15;

/// Takes in a copy, and whether it has been removed.
pub type See = fn(&mut Witness, &Value, bool);

/// What left the host during an operation that takes every pod.
#[derive(Default)]
pub struct Sweep {
    takes_pvcs: bool,
    /// The originals, by UID, of the copies that had run.
    pub pods: HashSet<String>,
    /// The names of the PVs that the copies of PVCs had.
    pub pvs: HashSet<String>,
}

#[derive(Default)]
pub struct Witness {
    sweep: Option<Sweep>,
    /// The originals, by UID, that the load has deleted or whose copies a fault has.
    condemned: HashSet<String>,
    /// For each original, the first request for its eviction that may have taken effect.
    asked: HashMap<String, Instant>,
    /// When each node that was stopped came back.
    outages: HashMap<String, Timestamp>,
    /// Each fault, with when it began and ended.
    faults: Vec<(Fault, Timestamp, Timestamp)>,
    /// For each original, the host's answers to the requests for its eviction.
    answers: HashMap<String, Vec<String>>,
    /// For each original of a pod, when its last copy was created.
    created: HashMap<String, Timestamp>,
    /// The restart count of each copy that has run, by its own UID.
    running: HashMap<String, i64>,
    /// The healthy copies under the budget, by their own UID.
    healthy: HashSet<String>,
    /// When one of those was lost to anything but an eviction.
    losses: Vec<Instant>,
    evictions: Tally,
    /// The first finding about each subject, which for a copy is its original's UID.
    violations: BTreeMap<(Invariant, String), String>,
}

fn original(copy: &Value) -> &str {
    copy.annotation(names::UID).unwrap_or_default()
}

impl Witness {
    pub fn condemn(&mut self, uid: &str) {
        self.condemned.insert(uid.to_owned());
    }

    /// A restore deletes the pods that its backup lacks, and their copies are newer than the backup.
    pub fn condemn_pods_since(&mut self, since: Timestamp) {
        let newer = self.created.iter().filter(|(_, created)| created.as_second() >= since.as_second());
        self.condemned.extend(newer.map(|(uid, _)| uid.clone()));
    }

    pub fn is_condemned(&self, uid: &str) -> bool {
        self.condemned.contains(uid)
    }

    /// Until [`Self::end_sweep`], every pod's copy may go.
    pub fn begin_sweep(&mut self, takes_pvcs: bool) {
        self.sweep = Some(Sweep { takes_pvcs, ..Sweep::default() });
    }

    pub fn end_sweep(&mut self) -> Sweep {
        self.sweep.take().unwrap_or_default()
    }

    pub fn is_sweeping(&self) -> bool {
        self.sweep.is_some()
    }

    pub fn outage(&mut self, node: &str, until: Timestamp) {
        self.outages.insert(node.to_owned(), until);
    }

    /// Returns the number for [`Self::end`].
    pub fn begin(&mut self, fault: Fault) -> usize {
        self.faults.push((fault, Timestamp::now(), Timestamp::MAX));
        self.faults.len() - 1
    }

    pub fn end(&mut self, number: usize, injected: bool) {
        self.faults[number].2 = if injected { Timestamp::now() } else { Timestamp::MIN };
    }

    pub fn ask(&mut self, copy: &Value) {
        self.asked.entry(original(copy).to_owned()).or_insert_with(Instant::now);
    }

    /// Only a refusal by the tenant's own budget proves that the pod stays. After any other, it may have been evicted.
    pub fn hear(&mut self, copy: &Value, refusal: Option<&str>) {
        self.evictions.count(refusal.is_none());
        let answer = format!("{} {}", Timestamp::now().strftime("%T"), refusal.unwrap_or("granted"));
        self.answers.entry(original(copy).to_owned()).or_default().push(answer);
        if refusal.is_some_and(|why| why.contains("VirtualCluster") && why.contains("would violate")) {
            self.asked.remove(original(copy));
        }
    }

    pub fn see_claim(&mut self, copy: &Value, removed: bool) {
        let leaving = removed || copy.is_terminating();
        if let Some(sweep) = self.sweep.as_mut().filter(|sweep| leaving && sweep.takes_pvcs) {
            sweep.pvs.insert(copy.text("spec.volumeName").to_owned());
            self.condemn(original(copy));
        }
        if leaving && !self.is_condemned(original(copy)) {
            self.blame(Invariant::Claims, copy, "was deleted, and nobody asked for that");
        }
    }

    pub fn see_pod(&mut self, copy: &Value, removed: bool) {
        let leaving = removed || copy.is_terminating();
        self.created.extend(copy.time("metadata.creationTimestamp").map(|time| (original(copy).to_owned(), time)));
        if let Some(sweep) = self.sweep.as_mut().filter(|_| leaving) {
            sweep.pods.extend(self.running.contains_key(copy.uid()).then(|| original(copy).to_owned()));
            self.condemn(original(copy));
        }
        let condemned = self.is_condemned(original(copy));
        let asked = self.asked.get(original(copy)).copied();
        // Until a copy runs, the syncer is free to replace it.
        if leaving {
            if self.running.remove(copy.uid()).is_some() && !condemned && asked.is_none() {
                self.blame(Invariant::Pods, copy, "was deleted while it ran, and nobody asked for that");
            }
        } else if copy.text("status.phase") == "Running" {
            let restarts: i64 =
                copy.items("status.containerStatuses").iter().filter_map(|status| status.int("restartCount")).sum();
            let before = self.running.insert(copy.uid().to_owned(), restarts);
            let node_back = self.outages.get(copy.text("spec.nodeName")).copied();
            if before.is_some_and(|before| before < restarts) && copy.time("metadata.creationTimestamp") > node_back {
                self.blame(Invariant::Pods, copy, "restarted, and its node had not stopped");
            }
        }

        if !removed && is_healthy(copy) && copy.label("app") == Some(APP) {
            self.healthy.insert(copy.uid().to_owned());
        } else if self.healthy.remove(copy.uid()) {
            match asked {
                Some(asked) if leaving && !condemned => self.judge_eviction(copy, asked),
                _ => self.losses.push(Instant::now()),
            }
        }
    }

    /// The pods that faults have taken since the request still count: the budget could not know of them.
    fn judge_eviction(&mut self, copy: &Value, asked: Instant) {
        let left = self.healthy.len();
        if left + self.losses.iter().filter(|lost| **lost + LAG >= asked).count() >= FLOOR {
            return;
        }
        let waited = asked.elapsed();
        let what = format!("was evicted {waited:.1?} after the request, which left {left} of the {FLOOR} needed");
        self.blame(Invariant::Budgets, copy, &what);
    }

    fn blame(&mut self, invariant: Invariant, copy: &Value, what: &str) {
        let state = copy.pick(&["metadata.uid", "metadata.creationTimestamp", "spec.nodeName"]);
        self.record(invariant, original(copy), &format!("the copy {} {what}: {state}", copy.name()));
    }

    /// Notes a violation with its time and the faults in force.
    pub fn record(&mut self, invariant: Invariant, subject: &str, what: &str) {
        let now = Timestamp::now();
        let mut lines = vec![format!("at {now:.1}, {what}")];
        for (fault, began, ended) in &self.faults {
            if ended.as_second() + AFTERMATH_SECONDS >= now.as_second() {
                let end = if *ended > now { "now".to_owned() } else { ended.strftime("%T").to_string() };
                lines.push(format!("fault: {fault}, from {} until {end}", began.strftime("%T")));
            }
        }
        self.violations.entry((invariant, subject.to_owned())).or_insert(lines.join("\n      "));
    }

    pub fn testify(&self, report: &mut Report) {
        report.evictions = self.evictions;
        for ((invariant, subject), what) in &self.violations {
            // The answer to an eviction can arrive after the watch has shown its effect.
            let answers = self.answers.get(subject).into_iter().flatten().rev().take(3);
            let mut lines = vec![what.clone()];
            lines.extend(answers.map(|answer| format!("eviction: {answer}")));
            report.violations.insert((*invariant, lines.join("\n      ")));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn copy(name: &str) -> Value {
        json!({
            "metadata": {
                "name": name, "uid": format!("copy-{name}"), "creationTimestamp": "2020-01-01T00:00:00Z",
                "labels": {"app": APP}, "annotations": {names::UID: name},
            },
            "spec": {"nodeName": name},
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
        })
    }

    /// What is broken after `events` have befallen the healthy pods a, b and c.
    fn broken(events: impl FnOnce(&mut Witness)) -> Vec<Invariant> {
        let mut witness = Witness::default();
        for name in ["a", "b", "c"] {
            witness.see_pod(&copy(name), false);
        }
        events(&mut witness);
        witness.violations.keys().map(|(invariant, _)| *invariant).collect()
    }

    fn evict(witness: &mut Witness, name: &str) {
        witness.ask(&copy(name));
        witness.see_pod(&copy(name), true);
    }

    #[test]
    fn only_what_was_asked_for_may_go() {
        assert_eq!(broken(|witness| witness.see_pod(&copy("a"), true)), [Invariant::Pods]);
        assert_eq!(broken(|witness| witness.see_claim(&copy("a"), true)), [Invariant::Claims]);
        let refused = |witness: &mut Witness| {
            witness.ask(&copy("a"));
            witness.hear(&copy("a"), Some("the VirtualCluster a/b refuses: it would violate the budget"));
            witness.see_pod(&copy("a"), true);
        };
        assert_eq!(broken(refused), [Invariant::Pods]);
    }

    #[test]
    fn a_second_eviction_breaks_the_budget_but_a_fault_that_races_with_one_does_not() {
        let twice = |witness: &mut Witness| {
            evict(witness, "a");
            evict(witness, "b");
        };
        assert_eq!(broken(twice), [Invariant::Budgets]);
        let race = |witness: &mut Witness| {
            witness.ask(&copy("b"));
            witness.condemn("a");
            witness.see_pod(&copy("a"), true);
            witness.see_pod(&copy("b"), true);
        };
        assert!(broken(race).is_empty());
    }

    #[test]
    fn an_eviction_over_budget_is_a_violation_that_names_the_faults_in_force() {
        let (mut witness, mut report) = (Witness::default(), Report::default());
        let missed = witness.begin(Fault::KillEtcd);
        witness.end(missed, false);
        witness.begin(Fault::DeleteBudgetMirror);
        witness.see_pod(&copy("a"), false);
        evict(&mut witness, "a");
        witness.hear(&copy("a"), None);
        witness.testify(&mut report);
        let (invariant, what) = report.violations.first().unwrap();
        assert_eq!(*invariant, Invariant::Budgets);
        assert!(what.contains("delete-budget-mirror") && what.contains("granted"), "{what}");
        assert!(!what.contains("kill-etcd"), "{what}");
    }

    #[test]
    fn a_sweep_excuses_only_what_it_takes_and_only_while_it_lasts() {
        let swept = |takes_pvcs: bool| {
            broken(|witness| {
                witness.begin_sweep(takes_pvcs);
                witness.see_pod(&copy("a"), true);
                witness.see_claim(&copy("data"), true);
                assert_eq!(witness.end_sweep().pods, HashSet::from(["a".to_owned()]));
                witness.see_pod(&copy("b"), true);
            })
        };
        assert_eq!(swept(true), [Invariant::Pods]);
        assert_eq!(swept(false), [Invariant::Claims, Invariant::Pods]);
    }

    #[test]
    fn a_restore_excuses_only_the_pods_that_are_newer_than_its_backup() {
        let restored = |backup: &str| {
            broken(|witness| {
                witness.condemn_pods_since(backup.parse().unwrap());
                witness.see_pod(&copy("a"), true);
            })
        };
        assert!(restored("2020-01-01T00:00:00.5Z").is_empty());
        assert_eq!(restored("2020-01-01T00:00:01Z"), [Invariant::Pods]);
    }

    #[test]
    fn only_a_stopped_node_excuses_a_restart() {
        let restart = |witness: &mut Witness, name: &str| {
            let mut restarted = copy(name);
            restarted.push("status.containerStatuses", json!({"restartCount": 1}));
            witness.outage("a", Timestamp::now());
            witness.see_pod(&restarted, false);
        };
        assert!(broken(|witness| restart(witness, "a")).is_empty());
        assert_eq!(broken(|witness| restart(witness, "b")), [Invariant::Pods]);
    }
}
