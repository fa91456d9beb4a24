//! The rules of eviction, over random interleavings in a model of both sides.

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

const PODS: usize = 4;

#[derive(Clone, Copy, Debug)]
enum Step {
    EvictOnHost(usize),
    EvictInTenant(usize),
    /// The PDB's `maxUnavailable`.
    Edit(i64),
    /// The tenant's disruption controller computes the PDB's status.
    Compute,
    Crash(usize),
    Replace(usize),
    SyncPods,
    SyncBudget,
    ToggleTenant,
    ToggleOperator,
    GraceTimeEnds,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (0..PODS).prop_map(Step::EvictOnHost),
        2 => (0..PODS).prop_map(Step::EvictInTenant),
        1 => (0..3_i64).prop_map(Step::Edit),
        1 => (0..PODS).prop_map(Step::Crash),
        3 => (0..PODS).prop_map(Step::Replace),
        6 => prop::sample::select(&[Step::Compute, Step::SyncPods, Step::SyncBudget][..]),
        1 => prop::sample::select(&[Step::ToggleTenant, Step::ToggleOperator, Step::GraceTimeEnds][..]),
    ]
}

struct Model {
    /// Which copies are healthy.
    running: [bool; PODS],
    /// Which pods the tenant believes are healthy.
    believed: [bool; PODS],
    /// Evicted in the tenant, and not yet on the host.
    leaving: [bool; PODS],
    pdb: Value,
    mirrored: i64,
    /// How long the tenant has been unreachable: not at all, within the grace period, or beyond it.
    in_grace: Option<bool>,
    operator_is_up: bool,
}

fn count(pods: [bool; PODS]) -> i64 {
    pods.into_iter().map(i64::from).sum()
}

impl Model {
    fn new() -> Self {
        let pdb = json!({"metadata": {"generation": 1}, "spec": {"maxUnavailable": 1}});
        let (running, believed, leaving) = ([true; PODS], [true; PODS], [false; PODS]);
        let mut model = Self { running, believed, leaving, pdb, mirrored: 0, in_grace: None, operator_is_up: true };
        model.take(Step::Compute);
        model.take(Step::SyncBudget);
        model
    }

    fn needed(&self) -> i64 {
        count([true; PODS]) - self.pdb.int("spec.maxUnavailable").unwrap()
    }

    /// As the tenant's API server does it.
    fn evict_in_tenant(&mut self, pod: usize) -> Answer {
        if self.believed[pod] {
            if !pdb::is_open(&self.pdb) {
                return Answer::Refused {
                    code: 429,
                    status: json!({"details": {"causes": [{"reason": "DisruptionBudget"}]}}),
                };
            }
            let allowed = self.pdb.int("status.disruptionsAllowed").unwrap();
            self.pdb.set("status.disruptionsAllowed", allowed - 1);
        }
        (self.believed[pod], self.leaving[pod]) = (false, true);
        Answer::Evicted
    }

    /// As the webhook does it.
    fn ruling(&mut self, pod: usize) -> Ruling {
        let mirror = json!({"status": {"currentHealthy": count(self.running)}});
        let original = json!({
            "metadata": {"uid": "a", "deletionTimestamp": self.leaving[pod].then_some("2027-01-01T00:00:00Z")},
            "status": {"conditions": [{"type": "Ready", "status": if self.believed[pod] { "True" } else { "False" }}]},
        });
        let copy = json!({"metadata": {"annotations": {names::UID: "a"}}});
        let answer = match self.in_grace {
            Some(_) => Answer::Unfit("away".into()),
            None if pdb_status_is_stale(&mirror, &self.pdb) => Answer::Unfit("stale".into()),
            None if readiness_is_stale(&copy, &original) => Answer::Unfit("behind".into()),
            None => self.evict_in_tenant(pod),
        };
        rule(answer, &["shop/web".into()], self.in_grace != Some(false))
    }

    fn evict_on_host(&mut self, pod: usize) {
        let (before, spent_before) = (self.pdb.clone(), self.leaving[pod]);
        let in_step = self.in_grace.is_none() && self.running == self.believed && self.operator_is_up;
        let ruling = if self.operator_is_up { self.ruling(pod) } else { Ruling::Defer };
        match ruling {
            Ruling::Evict => {
                self.running[pod] = false;
                assert!(spent_before || count(self.running) >= self.needed(), "the PDB is violated on the host");
            }
            Ruling::Defer => {
                assert!(!self.operator_is_up || self.in_grace == Some(false), "the mirror decides too early");
                self.running[pod] = count(self.running) <= self.mirrored;
            }
            Ruling::Refuse { code, .. } => {
                assert_eq!((code, &self.pdb), (429, &before), "a refusal spends nothing, and can be retried");
                let computed = before.int("status.disruptionsAllowed") == Some(count(self.believed) - self.needed());
                assert!(!(in_step && computed && pdb::is_open(&before)), "the tenant was overruled");
            }
        }
    }

    fn take(&mut self, step: Step) {
        let reachable = self.in_grace.is_none();
        match step {
            Step::EvictOnHost(pod) if self.running[pod] => self.evict_on_host(pod),
            Step::EvictInTenant(pod) if reachable => drop(self.evict_in_tenant(pod)),
            Step::Edit(unavailable) if reachable => {
                self.pdb.set("spec.maxUnavailable", unavailable);
                self.pdb.set("metadata.generation", self.pdb.int("metadata.generation").unwrap() + 1);
            }
            Step::Compute if reachable => self.pdb.set(
                "status",
                json!({
                    "observedGeneration": self.pdb.at("metadata.generation"),
                    "expectedPods": PODS,
                    "desiredHealthy": self.needed(),
                    "disruptionsAllowed": (count(self.believed) - self.needed()).max(0),
                }),
            ),
            Step::Crash(pod) => self.running[pod] = false,
            Step::Replace(pod) if reachable && !self.leaving[pod] => self.running[pod] = true,
            Step::SyncPods if reachable => {
                self.running = std::array::from_fn(|pod| self.running[pod] && !self.leaving[pod]);
                (self.believed, self.leaving) = (self.running, [false; PODS]);
            }
            Step::SyncBudget if reachable => {
                self.mirrored = pdb::min_available(&self.pdb, 0);
                assert!(self.mirrored >= self.needed(), "the mirror is laxer than the PDB");
            }
            Step::ToggleTenant => self.in_grace = reachable.then_some(true),
            Step::ToggleOperator => self.operator_is_up = !self.operator_is_up,
            Step::GraceTimeEnds => self.in_grace = self.in_grace.and(Some(false)),
            _ => {}
        }
    }
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn no_interleaving_violates_a_pdb_or_overrules_the_tenant(steps in prop::collection::vec(step(), 0..60)) {
        let mut model = Model::new();
        for step in steps { model.take(step); }
    }
}

#[test]
fn only_a_pod_under_two_pdbs_gets_another_code_than_429() {
    let code = |code, status| match rule(Answer::Refused { code, status }, &[], true) {
        Ruling::Refuse { code, .. } => Some(code),
        _ => None,
    };
    assert_eq!(code(500, json!({"message": "This pod has more than one PodDisruptionBudget"})), Some(500));
    assert_eq!(code(500, json!({"message": "failed calling webhook"})), Some(429));
    assert_eq!(code(404, json!({"message": "a webhook said so"})), Some(429));
    for kind in ["pods", "namespaces"] {
        assert_eq!(code(404, json!({"details": {"kind": kind}})), None);
    }
}

#[test]
fn a_control_plane_waits_without_limit_only_for_budgeted_pods_and_only_if_it_cannot_move() {
    let copies =
        [json!({"metadata": {"labels": {"app": "db"}}}), json!({}), json!({"metadata": {"deletionTimestamp": "x"}})];
    let mirrors = [json!({"spec": {"selector": {"matchLabels": {"app": "db"}}}})];
    let counts = [
        (false, Duration::ZERO),
        (true, Duration::ZERO),
        (false, CONTROL_PLANE_TIMEOUT),
        (true, CONTROL_PLANE_TIMEOUT),
    ];
    assert_eq!(counts.map(|(tied, waited)| awaited(&copies, &mirrors, tied, waited)), [2, 3, 0, 1]);
}

#[test]
fn readiness_is_stale_until_the_tenant_sees_the_pod_ready() {
    let copy = json!({"metadata": {"annotations": {names::UID: "a"}}});
    let original = |uid: &str, ready: &str| json!({"metadata": {"uid": uid}, "status": {"conditions": [{"type": "Ready", "status": ready}]}});
    let mut leaving = original("a", "False");
    leaving.set("metadata.deletionTimestamp", "2027-01-01T00:00:00Z");
    let pending = json!({"metadata": {"uid": "a"}, "status": {"phase": "Pending"}});
    let originals = [pending, original("a", "False"), original("a", "True"), original("b", "False"), leaving];
    assert_eq!(originals.map(|original| readiness_is_stale(&copy, &original)), [true, true, false, false, false]);
}

#[test]
fn a_pod_whose_pdb_has_no_mirror_is_evicted_only_by_its_tenant() {
    let named =
        |name: &str| json!({"metadata": {"labels": {names::NAMESPACE: "shop"}, "annotations": {names::NAME: name}}});
    let mut copy = named("web-0");
    assert_eq!(unmirrored(&copy, &[]), None);
    copy.set_annotation(pod::disruption::GUARDED_BY, "web");
    assert_eq!(unmirrored(&copy, &[named("web")]), None);
    let pdb = unmirrored(&copy, &[named("other")]).unwrap();
    assert_eq!(pdb, Key::new("shop", "web"));
    assert!(matches!(rule_without_mirror(Answer::Unfit("away".into()), &pdb), Ruling::Refuse { code: 429, .. }));
    assert_eq!(rule_without_mirror(Answer::Evicted, &pdb), Ruling::Evict);
}

#[test]
fn mirrors_are_current_only_if_the_syncer_outlasted_the_tenants_api() {
    let now = Timestamp::UNIX_EPOCH + Duration::from_hours(1);
    let (fresh, stale) = (Some(now - Duration::from_secs(4)), Some(now - Duration::from_secs(14)));
    let unreachable = Report { problem: Some(Reason::TenantUnreachable.because("away")), ..Report::default() };
    let started_later = Report { missed_changes: true, ..unreachable.clone() };
    for (report, renewed, expected) in [
        (&Report::default(), fresh, true),
        (&Report::default(), stale, false),
        (&Report::default(), None, false),
        (&unreachable, stale, true),
        (&started_later, fresh, false),
    ] {
        assert_eq!(
            mirrors_are_current(report, renewed, Duration::from_mins(1), now),
            expected,
            "{report:?} {renewed:?}"
        );
    }
    // A syncer that was killed a moment before the API stopped still holds its Lease.
    assert!(!mirrors_are_current(&Report::default(), fresh, Duration::from_secs(3), now));
}

#[test]
fn a_tenant_fails_since_the_last_change_of_its_control_plane_or_its_syncer() {
    let at = |minutes: u64| Timestamp::UNIX_EPOCH + Duration::from_mins(minutes);
    let since = |control_plane: &str, syncer: &str| {
        let parts = [("ControlPlaneReady", control_plane, 2), ("SyncerReady", syncer, 1), ("DNSReady", "False", 3)];
        failing_since(&parts.map(|(type_, status, minutes)| {
            let time = crate::json::timestamp(at(minutes));
            let condition =
                json!({"type": type_, "status": status, "lastTransitionTime": time, "reason": "", "message": ""});
            serde_json::from_value::<Condition>(condition).unwrap()
        }))
    };
    assert_eq!(since("True", "True"), None);
    assert_eq!(since("False", "False"), Some(at(2)));
    // The API has come back since the syncer went, so what it could not decide before says nothing of now.
    assert_eq!(since("True", "False"), Some(at(2)));
}

#[test]
fn stale_mirrors_hold_a_running_pod_for_a_limited_time_and_never_overrule_the_tenant() {
    let in_phase = |phase: &str| json!({"status": {"phase": phase}});
    let (away, running) = (Answer::Unfit("away".into()), in_phase("Running"));
    let held = hold_for_stale_mirrors(&away, &running, Duration::from_mins(9));
    assert!(matches!(held, Some(Ruling::Refuse { code: 429, by_budget: false, .. })), "{held:?}");
    assert_eq!(hold_for_stale_mirrors(&away, &running, STALE_MIRRORS_TIMEOUT), None);
    assert_eq!(hold_for_stale_mirrors(&Answer::Evicted, &running, Duration::ZERO), None);
    for phase in ["Pending", "Succeeded"] {
        assert_eq!(hold_for_stale_mirrors(&away, &in_phase(phase), Duration::ZERO), None);
    }
}
