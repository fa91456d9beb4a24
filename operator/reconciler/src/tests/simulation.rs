//! Random histories of edits, deletions and crashes. The checks are of outcomes, and assume no order of steps.

mod controllers;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::COMPONENT;
use sublet_core::reason::Reason;
use sublet_core::resource::{Address, CLASS, CONFIG_MAP, ENDPOINT_SLICE, JOB, NAMESPACE, PV, PVC, STATEFUL_SET};
use sublet_core::sleep::{SLEEP_REQUESTED, WAKE_REQUESTED};
use sublet_testing::{Trace, seeds};

use super::host::{Host, install};
use crate::control_plane::MAX_REPLICAS;
use crate::names::{BACKUP, cluster_of};

const SEEDS: u64 = 8;
const ACTIONS_IN_A_HISTORY: usize = 16;
const FIRST_VERSION: &str = "1.33.4";
const STEP: Duration = Duration::from_secs(30);
/// So many steps without a write are longer than any of the operator's periods.
const QUIET_STEPS: usize = 5;
const MAX_STEPS: usize = 100;
/// The reasons that promise progress, and so must not last.
const IN_PROGRESS: [&str; 13] = [
    "FallingAsleep",
    "Growing",
    "HostUnavailable",
    "NamespaceTerminating",
    "PutOff",
    "Replacing",
    "Rolling",
    "Snapshotting",
    "Starting",
    "Stopping",
    "Terminating",
    "Verifying",
    "Waking",
];

#[derive(Clone, Copy)]
enum Action {
    Scale,
    Resize,
    SetRetention,
    SleepOrWake,
    Pause,
    Upgrade,
    SetFeatureGates,
    Restore,
    WithdrawRestore,
    EditClass,
    DeleteAnyObject,
    DeleteObjectWithState,
    DeleteAndReapply,
}

/// Each with its weight.
const ACTIONS: [(Action, usize); 13] = [
    (Action::Scale, 4),
    (Action::Resize, 1),
    (Action::SetRetention, 2),
    (Action::SleepOrWake, 2),
    (Action::Pause, 1),
    (Action::Upgrade, 1),
    (Action::SetFeatureGates, 2),
    (Action::Restore, 3),
    (Action::WithdrawRestore, 1),
    (Action::EditClass, 2),
    (Action::DeleteAnyObject, 2),
    (Action::DeleteObjectWithState, 2),
    (Action::DeleteAndReapply, 2),
];

/// Where one of etcd's members has its data.
struct Volume {
    pv: String,
    /// The PVC's UID, unless that goes with a VirtualCluster that was deleted.
    pvc: Option<String>,
}

struct Simulation {
    host: Host,
    random: Xoshiro256PlusPlus,
    trace: Trace,
    /// By ordinal.
    volumes: BTreeMap<usize, Volume>,
    /// The PVs that a user has asked to be rid of.
    given_up: BTreeSet<String>,
    /// By the file of each request to restore: the UIDs of the Jobs that fetch it to replace etcd's data.
    replacements: BTreeMap<String, BTreeSet<String>>,
    /// Whether fetched data awaits its swap, which is repeated until it is known to have succeeded.
    may_swap: bool,
    is_deleting: bool,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let s3 = json!({"endpoint": "https://s3.test", "bucket": "b", "credentialsSecretName": "s3"});
        let backups = json!({"destination": {"s3": s3, "keySecretName": "key"}});
        let policy = if seed.is_multiple_of(2) { "Retain" } else { "Delete" };
        let host = Host::new(json!({"version": FIRST_VERSION, "backups": backups}), json!({"deletionPolicy": policy}));
        // A tenant that wakes waits for its Service to have an endpoint.
        let (labels, ready) = (json!({"kubernetes.io/service-name": "dev"}), json!({"conditions": {"ready": true}}));
        let slice = json!({"metadata": {"labels": labels}, "endpoints": [ready]});
        host.api.put(&ENDPOINT_SLICE.at("team", "dev-x"), slice);
        let mut trace = Trace::new(seed);
        trace.note(format!("create the VirtualCluster at {FIRST_VERSION}, in a class with the policy {policy}"));
        Self {
            host,
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
            trace,
            volumes: BTreeMap::new(),
            given_up: BTreeSet::new(),
            replacements: BTreeMap::new(),
            may_swap: false,
            is_deleting: false,
        }
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.random.random_range(0..items.len())].clone()
    }

    fn edit(&mut self, spec: Value) {
        self.trace.note(format!("edit the spec: {spec}"));
        self.host.edit(spec);
    }

    fn edit_class(&mut self, spec: Value) {
        self.trace.note(format!("edit the class: {spec}"));
        self.host.edit_class(spec);
    }

    fn workloads(&self) -> Address {
        NAMESPACE.keyed(&self.host.names.cluster_scoped())
    }

    async fn act(&mut self) {
        let actions: Vec<_> =
            ACTIONS.iter().flat_map(|(action, weight)| std::iter::repeat_n(*action, *weight)).collect();
        self.host.now += Duration::from_secs(1);
        // Or a pause would take up most of its history.
        if self.host.cluster().is("spec.paused") && self.random.random_ratio(1, 3) {
            self.edit(json!({"paused": false}));
        }
        match self.pick(&actions) {
            Action::Scale => {
                let replicas = if self.wanted_replicas() == 1 { 3 } else { 1 };
                self.edit(json!({"controlPlane": {"replicas": replicas}}));
            }
            Action::Resize => {
                let size = self.pick(&["5Gi", "20Gi", "30Gi"]);
                self.edit(json!({"controlPlane": {"storage": {"size": size}}}));
            }
            Action::SetRetention => {
                let policy = self.pick(&[Some("Retain"), Some("Delete"), None]);
                self.edit(json!({"deletionPolicy": policy}));
            }
            Action::SleepOrWake => {
                let request = self.pick(&[SLEEP_REQUESTED, WAKE_REQUESTED]);
                self.trace.note(format!("annotate with {request}"));
                self.host.annotate(request, &self.host.now.to_string());
            }
            Action::Pause => self.edit(json!({"paused": true})),
            Action::Upgrade => {
                let version = self.pick(&["1.33.13", "1.34.3", "1.34"]);
                self.edit(json!({"version": version}));
            }
            Action::SetFeatureGates => {
                let (good, bad) = (self.pick(&[true, false]), self.pick(&[Some(true), None, None]));
                self.edit(json!({"controlPlane": {"featureGates": {"WatchList": good, controllers::BAD_GATE: bad}}}));
            }
            Action::Restore => {
                let file = format!("backup-{}.sublet", self.replacements.len());
                self.edit(json!({"backups": {"restore": {"file": file}}}));
                self.replacements.insert(file, BTreeSet::new());
            }
            Action::WithdrawRestore => self.edit(json!({"backups": {"restore": null}})),
            Action::EditClass => self.edit_class_at_random(),
            Action::DeleteAnyObject => {
                // To delete a restore's Job is to ask for it again.
                let is_made = |object: &Value| cluster_of(object).is_some() && object.label(COMPONENT) != Some(BACKUP);
                let made = controllers::find(&self.host, is_made);
                self.delete_one_of(made);
            }
            Action::DeleteObjectWithState => {
                let (set, members) = (STATEFUL_SET.keyed(&self.host.names.key), self.host.names.members());
                self.delete_one_of(vec![set, CONFIG_MAP.keyed(&members), self.workloads()]);
            }
            Action::DeleteAndReapply => self.delete_and_reapply().await,
        }
        self.check();
    }

    fn edit_class_at_random(&mut self) {
        let mut edits = vec![
            json!({"podSecurity": "restricted"}),
            json!({"podSecurity": "baseline"}),
            json!({"deletionPolicy": "Retain"}),
            json!({"deletionPolicy": "Delete"}),
        ];
        // Only a tenant that has run is given notice, and no history is as long as that.
        if self.host.cluster().has("status.version") {
            edits.push(json!({"ttl": {"maxSeconds": 600}}));
        }
        let edit = self.pick(&edits);
        self.edit_class(edit);
    }

    fn delete_one_of(&mut self, mut addresses: Vec<Address>) {
        addresses.retain(|address| address.resource != PVC);
        if !addresses.is_empty() {
            let address = self.pick(&addresses);
            self.trace.note(format!("delete {address}"));
            self.host.api.delete(&address);
        }
    }

    async fn delete_and_reapply(&mut self) {
        controllers::run(&self.host);
        self.check();
        let (mut spec, class) = (self.host.cluster()["spec"].clone(), self.host.get(&CLASS.at("", "default")));
        let retains = spec["deletionPolicy"].as_str().unwrap_or(class.text("spec.deletionPolicy")) == "Retain";
        let file = spec.text("backups.restore.file");
        let is_restored = !file.is_empty()
            && self.host.reason("Restored") == "Restored"
            && self.host.condition("Restored").text("message").contains(file);
        // The spec is about to be applied again. That is a new request, unless the data has been restored and is kept.
        let asked_again = (!retains || !is_restored).then(|| file.to_owned());
        for volume in self.volumes.values_mut() {
            volume.pvc = None;
            self.given_up.extend((!retains).then(|| volume.pv.clone()));
        }
        self.trace.note(format!("delete the VirtualCluster, which is {}retained", if retains { "" } else { "not " }));
        self.is_deleting = true;
        self.host.api.delete(&self.host.address());
        for _ in 0..MAX_STEPS {
            if self.host.cluster().is_null() {
                break;
            }
            self.step_or_crash().await;
        }
        assert!(self.host.cluster().is_null(), "the deletion does not end: {}", self.host.cluster()["status"]);
        self.is_deleting = false;
        // A swap's result may have gone with its Job.
        self.may_swap |= !is_restored;
        if let Some(jobs) = asked_again.and_then(|file| self.replacements.get_mut(&file)) {
            jobs.clear();
        }
        // A new tenant is given no notice.
        self.edit_class(json!({"ttl": null}));
        spec.unset("paused");
        self.trace.note(format!("create the VirtualCluster again: {spec}"));
        self.host.edit(spec);
    }

    async fn step_or_crash(&mut self) {
        // Most reconciles make a few writes, and some make dozens.
        let most: usize = self.pick(&[3, 3, 24]);
        let crash_after = self.random.random_ratio(1, 4).then(|| self.random.random_range(0..most));
        self.step(crash_after).await;
    }

    /// A reconcile, and the host's answer to it. Says whether the operator wrote.
    async fn step(&mut self, crash_after: Option<usize>) -> bool {
        if let Some(count) = crash_after {
            self.host.api.refuse_writes_after(count);
        }
        self.host.reconcile().await;
        let mut writes = self.host.writes();
        let members = self.host.etcd.changes();
        let wrote = !writes.is_empty() || !members.is_empty();
        if let Some(count) = crash_after {
            writes.truncate(count);
            writes.push("and the operator crashes".into());
            self.host.restart_operator(install());
            self.host.api.allow_all();
        }
        let reasons = ["Ready", "Restored", "Upgraded", "Asleep"].map(|type_| self.host.reason(type_));
        self.trace.note(format!("  {}: {reasons:?} after {writes:?}, and in etcd {members:?}", self.host.now));
        for job in controllers::running_jobs(&self.host) {
            if self.random.random_ratio(2, 3) {
                let succeeds = self.random.random_ratio(7, 8);
                self.trace.note(format!("  the Job {} {}", job.name(), if succeeds { "succeeds" } else { "fails" }));
                controllers::end_job(&self.host, &job, succeeds, FIRST_VERSION);
                self.may_swap |= succeeds && controllers::fetches(&job);
                if succeeds && controllers::swaps(&job) {
                    assert!(std::mem::take(&mut self.may_swap), "etcd's data is replaced a second time");
                }
            }
        }
        controllers::run(&self.host);
        self.check();
        self.host.now += STEP;
        wrote
    }

    fn wanted_replicas(&self) -> i64 {
        self.host.cluster().int("spec.controlPlane.replicas").unwrap_or(1)
    }

    fn check(&mut self) {
        let cluster = self.host.cluster();
        assert!(self.is_deleting || !cluster.is_null() && !cluster.is_terminating(), "the tenant was deleted unasked");
        // Both ask for an etcd that has only the first member's data.
        let needs_only_the_first =
            !cluster.is_null() && (self.wanted_replicas() == 1 || cluster.has("spec.backups.restore"));
        for ordinal in 0..MAX_REPLICAS {
            self.check_volume(ordinal);
            let spare = self.volumes.get(&ordinal).filter(|_| ordinal > 0 && needs_only_the_first);
            self.given_up.extend(spare.map(|volume| volume.pv.clone()));
        }
        for job in self.host.api.list(JOB).into_iter().filter(controllers::fetches) {
            let text = job["spec"].to_string();
            let request = self.replacements.iter_mut().find(|(file, _)| text.contains(file.as_str()));
            let Some((file, jobs)) = request else { panic!("nobody asked for the Job {}", job.name()) };
            jobs.insert(job.uid().to_owned());
            assert_eq!(jobs.len(), 1, "{file} is restored a second time");
        }
    }

    fn check_volume(&mut self, ordinal: usize) {
        let address = PVC.keyed(&self.host.names.pvc(ordinal));
        let pvc = self.host.get(&address);
        let bound = pvc.text("spec.volumeName");
        if let Some(Volume { pv, pvc: uid }) = self.volumes.get(&ordinal).filter(|one| !self.given_up.contains(&one.pv))
        {
            assert!(self.host.api.get(&PV.at("", pv)).is_some(), "the PV {pv} of {address} was deleted unasked");
            let is_kept = uid.as_deref().is_none_or(|uid| uid == pvc.uid() && !pvc.is_terminating());
            assert!(is_kept, "{address} was deleted unasked");
            assert!(bound.is_empty() || bound == pv.as_str(), "{address} has the PV {bound} in place of {pv}");
        }
        if !bound.is_empty() && !self.is_deleting {
            self.volumes.insert(ordinal, Volume { pv: bound.to_owned(), pvc: Some(pvc.uid().to_owned()) });
        }
    }

    /// Whether the tenant is as its spec asks, or its status says why not.
    fn has_converged(&self) -> bool {
        let (cluster, [replicas, _]) = (self.host.cluster(), self.host.replicas());
        let conditions = cluster.items("status.conditions");
        let is_in_progress = |condition: &Value| IN_PROGRESS.contains(&condition.text("reason"));
        let names_a_cause = |condition: &Value| {
            let mut harmless = Reason::HEALTHY.iter().chain([&Reason::Asleep]);
            condition["status"] == "False"
                && !condition.text("message").is_empty()
                && !is_in_progress(condition)
                && !harmless.any(|reason| reason.as_str() == condition.text("reason"))
                // A restore that came to nothing explains only why a tenant is stopped.
                && (condition["type"] != "Restored" || replicas == 0)
        };
        let runs_as_asked = replicas == self.wanted_replicas()
            && cluster.text("status.version").starts_with(cluster.text("spec.version"));
        let is_ready = cluster.is_condition_true("Ready")
            && !conditions.iter().any(is_in_progress)
            && (runs_as_asked || cluster.is_condition_true("Asleep"));
        cluster.is_observed() && (is_ready || conditions.iter().any(names_a_cause))
    }

    async fn converge(&mut self) {
        let mut quiet = 0;
        for _ in 0..MAX_STEPS {
            quiet = if self.step(None).await { 0 } else { quiet + 1 };
            if quiet >= QUIET_STEPS && self.has_converged() {
                return;
            }
        }
        panic!("it does not converge, and last wrote {quiet} steps ago: {:#}", self.host.cluster());
    }
}

#[tokio::test(start_paused = true)]
async fn no_history_loses_a_volume_or_repeats_a_restore_and_every_one_converges() {
    let mut restores = 0;
    for seed in seeds(SEEDS) {
        let mut simulation = Simulation::new(seed);
        for _ in 0..ACTIONS_IN_A_HISTORY {
            for _ in 0..simulation.pick(&[0, 1, 1, 2, 3, 6]) {
                simulation.step_or_crash().await;
            }
            simulation.act().await;
        }
        simulation.trace.note("the history ends");
        simulation.converge().await;
        // A paused tenant has converged wherever it was, and must be able to go on from there.
        if simulation.host.cluster().is("spec.paused") {
            simulation.edit(json!({"paused": false}));
            simulation.converge().await;
        }
        restores += simulation.replacements.values().filter(|jobs| !jobs.is_empty()).count();
    }
    assert!(restores > 0, "no history has come as far as to replace etcd's data");
}
