//! What to do for one tenant: a pure function of what was observed.
//!
//! A plan either has work for the controller, which does it and plans again, or it has the report that ends the
//! reconcile. So a status always describes the state after the writes, failed ones included.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::patch;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::{Address, ENDPOINT_SLICE, NAMESPACE, POD, PVC, SECRET, SERVICE};
use sublet_core::sleep::{ASLEEP, State};

use crate::condition::{CONTROL_PLANE_READY, RECONCILING, has_reason};
use crate::decision::{Decision, component, was_applied};
use crate::health::Health;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::lifecycle::finalizer::set_finalizer;
use crate::lifecycle::restore::held;
use crate::lifecycle::{self, deletion, etcd_volumes, expiry, external_etcd, plugins, retention, saved_records};
use crate::names::{ARGOCD, SHARING, WAKER};
use crate::observe::Observed;
use crate::pki;
use crate::resolve::{Config, quota, resolve};
use crate::resources::desired::Desired;
use crate::resources::plugins::PLUGIN_NAME;
use crate::resources::{self, syncer};
use crate::rollback::Previous;
use crate::status::{self, Outcome};
use crate::write::{Failure, Limit, Verb, Write};

pub struct Plan {
    pub decision: Decision,
    /// Whether the class has admitted the tenant.
    pub is_admitted: bool,
    /// There is none while the decision has work.
    pub report: Option<Report>,
}

pub struct Report {
    /// The status, and its Events.
    pub writes: Vec<Write>,
    pub state: TenantState,
}

/// It decides when the tenant is reconciled next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TenantState {
    Gone,
    /// It waits for other tenants.
    Queued,
    /// Its control plane is starting, which takes a slot.
    Starting,
    Changing,
    Settled,
    Asleep,
}

#[tracing::instrument(skip_all, level = "debug")]
pub fn plan(observed: &Observed<'_>) -> Plan {
    let mut plan = Plan { decision: Decision::default(), is_admitted: false, report: None };
    let outcome = plan.decide(observed).err().unwrap_or(Outcome::Applied);
    match &outcome {
        Outcome::Paused => plan.decision.include(Ok(held::refuse(observed, "paused"))),
        // The features of a tenant that was rolled back have decided as usual.
        Outcome::Stalled(problem) if problem.reason != Reason::RolledBack => {
            plan.decision.include(Ok(held::refuse(observed, "Stalled")));
            plan.decision.include(lifecycle::backup::while_stalled(observed));
        }
        _ => {}
    }
    let is_stalled = matches!(&outcome, Outcome::Stalled(problem) if problem.reason != Reason::RolledBack);
    if is_stalled || matches!(outcome, Outcome::Paused | Outcome::Terminating) {
        plan.decision.include(Ok(lifecycle::wake_on_traffic::withdraw(observed)));
    }
    if !plan.decision.has_work() {
        plan.report = report(observed, &outcome, &mut plan.decision);
    }
    plan
}

fn invalid_keys(error: &pki::Error) -> Outcome {
    Outcome::Stalled(Reason::InvalidKeys.because(format!("the tenant's CA Secret cannot be used: {error}")))
}

impl Plan {
    /// An error is why the tenant is not as its spec asks.
    fn decide(&mut self, observed: &Observed<'_>) -> Result<(), Outcome> {
        let cluster = &observed.cluster;
        // Until every feature has decided.
        self.decision.is_partial = true;
        saved_records::keep(observed, &mut self.decision).map_or(Ok(()), Err)?;
        self.await_work()?;
        if !observed.exists || cluster.is_terminating() {
            let delete = if observed.exists { deletion::finalize } else { deletion::collect_orphans };
            self.decision.include(delete(observed));
            return Err(Outcome::Terminating);
        }
        let finalizer = set_finalizer(observed, &cluster.address(), true);
        self.decision.try_write(observed, finalizer).map_or(Ok(()), Err)?;
        self.await_work()?;
        // Before a restored etcd starts, and before a new namespace is taken to know of no restore.
        saved_records::keep_beside_data(observed, &mut self.decision).map_or(Ok(()), Err)?;
        self.await_work()?;
        self.decision.include(Ok(expiry::decide(observed)));
        self.decision.include(etcd_volumes::decide(observed));
        self.decision.include(Ok(held::refuse_unseen(observed)));
        self.await_work()?;
        if cluster.spec.paused {
            self.decision.write(observed, pause(observed));
            return Err(Outcome::Paused);
        }
        let config = resolve(observed)
            .inspect_err(|_| self.decision.include(lifecycle::renewal::decide(observed)))
            .map_err(Outcome::Stalled)?;
        let config = resources::attempt::recall(config, observed);
        self.is_admitted = true;
        let queued = observed.history.current.queued;
        if queued == Some(Limit::Start) {
            return Err(Outcome::Queued);
        }
        deletion::release_namespace(observed, &mut self.decision).map_err(Outcome::Waiting)?;
        let failure = self.apply_foundations(&config, observed)?;
        self.prepare_storage(&config, observed)?;
        let failure = failure.or(self.apply_resources(&config, observed)?);
        self.decision.is_partial = false;
        for feature in lifecycle::FEATURES {
            self.decision.include(feature(&config, observed));
        }
        let overridden = [observed.overridden.clone(), quota::excesses(config.class, config.spec)].concat();
        self.decision.problems.extend(overridden.iter().map(|what| config.not_allowed(what)));
        let rolled_back = config.previous.as_ref().and_then(Previous::problem).map(Outcome::Stalled);
        failure.map(Outcome::from).or(rolled_back).or(queued.map(|_| Outcome::Queued)).map_or(Ok(()), Err)
    }

    /// What follows has to see the result of the work so far. A plan with work has no report, so this is never shown.
    fn await_work(&self) -> Result<(), Outcome> {
        if self.decision.has_work() { Err(Outcome::Queued) } else { Ok(()) }
    }

    /// Returns a failure that leaves enough to go on with.
    fn apply_foundations(&mut self, config: &Config<'_>, observed: &Observed<'_>) -> Result<Option<Failure>, Outcome> {
        let foundations = resources::foundations(config, observed).map_err(|error| invalid_keys(&error))?;
        // Running pods reach the API by its ClusterIP, so a Service that was deleted asks for the one that it had. If
        // another has that by now, it is created with a new one.
        if let Some(cluster_ip) =
            observed.syncer.as_ref().filter(|_| observed.service.is_none()).and_then(syncer::given_api_address)
        {
            let mut service = patch::recorded(foundations[0].object.clone());
            service.set("spec.clusterIP", cluster_ip);
            let _ =
                self.decision.try_write(observed, [Write::new(foundations[0].address.clone(), Verb::Create, service)]);
            self.await_work()?;
        }
        let exist = foundations.iter().all(|desired| observed.json(&desired.address).is_some());
        // Nothing is created for a tenant whose name is taken.
        let groups = foundations.chunks(if exist { 1 } else { foundations.len() });
        let failures: Vec<_> = groups.filter_map(|group| self.decision.apply(observed, group)).collect();
        self.await_work()?;
        match worst(failures) {
            Some(failure) if !exist || matches!(failure, Failure::NameConflict(_)) => Err(failure.into()),
            failure => Ok(failure),
        }
    }

    /// What has to be settled before etcd gets its PVC or its key prefix.
    fn prepare_storage(&mut self, config: &Config<'_>, observed: &Observed<'_>) -> Result<(), Outcome> {
        external_etcd::enrol(config, observed, &mut self.decision).map_err(Outcome::Waiting)?;
        let adopted = etcd_volumes::rebind(config, observed).and_then(|writes| {
            let failure = self.decision.try_write(observed, writes).map(|failure| failure.problem());
            Ok(failure.or(retention::adopt(config, observed, &mut self.decision)?))
        });
        match adopted {
            Ok(obstacle) => obstacle.map_or(Ok(()), |obstacle| Err(Outcome::Waiting(obstacle)))?,
            Err(ReadError::NotRead(query)) => self.decision.reads.push(query),
            Err(ReadError::Failed(failure)) => return Err(failure.into()),
        }
        self.decision.write(observed, misfit_pvc(config, observed).map(|pvc| Write::delete(&pvc, None)));
        self.await_work()
    }

    /// Returns a failure that leaves enough to go on with. That of a plugin's object does not count against `Ready`.
    fn apply_resources(&mut self, config: &Config<'_>, observed: &Observed<'_>) -> Result<Option<Failure>, Outcome> {
        let groups = resources::all(config, observed).map_err(|error| invalid_keys(&error))?;
        let (mut failures, mut of_plugins) = (Vec::new(), Vec::<(String, Problem)>::new());
        for group in &groups {
            match (self.decision.apply(observed, group), group[0].object.label(PLUGIN_NAME)) {
                (Some(failure), Some(plugin)) => of_plugins.push((plugin.to_owned(), failure.problem())),
                (failure, _) => failures.extend(failure),
            }
        }
        self.await_work()?;
        let failure = match worst(failures) {
            Some(conflict @ Failure::NameConflict(_)) => return Err(conflict.into()),
            failure => failure,
        };
        let names = config.names;
        let foundations =
            [SERVICE.keyed(&names.key), SECRET.keyed(&names.cas()), NAMESPACE.keyed(&names.cluster_scoped())];
        let is_desired = |address: &Address| {
            foundations.contains(address) || groups.iter().flatten().any(|one: &Desired| one.address == *address)
        };
        self.decision.prune(observed, |address, object| !is_desired(address) && is_prunable(address, object));
        self.decision
            .conditions
            .extend((!config.spec.plugins.is_empty()).then(|| plugins::condition(config, observed, &of_plugins)));
        Ok(failure)
    }
}

/// The first failure that needs a person to act, or else the first of all.
fn worst(failures: Vec<Failure>) -> Option<Failure> {
    failures.into_iter().min_by_key(|failure| !matches!(failure, Failure::NameConflict(_)))
}

/// A PVC holds data, so it is never pruned. The features that have objects of their own prune those.
fn is_prunable(address: &Address, object: &Value) -> bool {
    was_applied(object)
        && ![POD, PVC, ENDPOINT_SLICE].contains(&address.resource)
        && ![SHARING, ARGOCD, WAKER].contains(&component(object))
}

/// Tells a paused tenant's syncer.
fn pause(observed: &Observed<'_>) -> Option<Write> {
    let syncer = observed.syncer.as_ref()?;
    let annotations = syncer.spec.template.metadata.as_ref()?.annotations.as_ref();
    let patch = json!({"spec": {"template": {"metadata": {"annotations": {syncer::PAUSED: "true"}}}}});
    annotations
        .and_then(|all| all.get(syncer::PAUSED))
        .is_none_or(|paused| paused != "true")
        .then(|| Write::patch(syncer.address(), patch))
}

/// A PVC's StorageClass is immutable. An unbound PVC holds no data, and can be created again.
fn misfit_pvc(config: &Config<'_>, observed: &Observed<'_>) -> Option<PersistentVolumeClaim> {
    let pvc = observed.get::<PersistentVolumeClaim>(&config.names.pvc(0))?;
    let (spec, wanted) = (pvc.spec.as_ref()?, &config.spec.control_plane.storage.storage_class_name);
    let was_corrected = has_reason(config.cluster, CONTROL_PLANE_READY, &[Reason::StorageClassMissing])
        && !config.cluster.is_observed();
    let is_misfit = spec.storage_class_name != *wanted && (wanted.is_some() || was_corrected);
    (is_misfit && spec.volume_name.is_none() && !pvc.is_terminating()).then_some(pvc)
}

fn report(observed: &Observed<'_>, outcome: &Outcome, decision: &mut Decision) -> Option<Report> {
    if !observed.exists {
        return Some(Report {
            writes: Vec::new(),
            state: if decision.is_busy { TenantState::Changing } else { TenantState::Gone },
        });
    }
    let health = if matches!(outcome, Outcome::Terminating) {
        Health::all(&Reason::Terminating.because("the tenant is being deleted"))
    } else if decision.sleep.unwrap_or_else(|| State::current(&observed.cluster)).is_resting() {
        Health::all(&Reason::Asleep.because("the tenant is asleep, and a request to its API wakes it"))
    } else {
        Health::of(observed).map_err(|query| decision.reads.push(query)).ok()?
    };
    let conditions = status::conditions(observed, outcome, &health, decision);
    let is_true = |type_| conditions.iter().any(|condition| condition.type_ == type_ && condition.is_true);
    // On a busy node the controller manager gives up waiting for its API server, and is started again.
    let is_stuck = |problem: &Problem| problem.reason != Reason::Starting && problem.reason != Reason::Crashing;
    let state = match outcome {
        Outcome::Queued => TenantState::Queued,
        _ if !decision.is_busy && !is_true(RECONCILING) => {
            if is_true(ASLEEP) {
                TenantState::Asleep
            } else {
                TenantState::Settled
            }
        }
        Outcome::Applied if !health.control_plane.as_ref().is_some_and(is_stuck) => TenantState::Starting,
        _ => TenantState::Changing,
    };
    Some(Report { writes: status::writes(observed, &conditions, decision), state })
}
