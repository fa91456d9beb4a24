//! Observe, plan, apply, report. There is one controller for each term as the leader.

use std::collections::HashMap;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use parking_lot::Mutex;
use sublet_core::names;
use sublet_core::resource::{Key, NODE, VIRTUAL_CLUSTER};
use sublet_runtime::queue::Next;

use crate::apply::Applier;
use crate::decision::Decision;
use crate::history::{History, Progress};
use crate::kinds::Kind;
use crate::limiter::RolloutLimiter;
use crate::metrics;
use crate::observe::{Observed, Shared};
use crate::plan::{Plan, Report, TenantState, plan};
use crate::resources::secrets::first_expiries;
use crate::store::{Store, WorkItem};
use crate::tasks::Runner;
use crate::tenant_client::Connect;
use crate::write::{Limit, Write};

/// How often Leases, certificates and the host's classes are checked. A reconcile with no work makes no request.
const PERIOD: Duration = Duration::from_secs(10);
/// The period of a sleeping or queued tenant is this times the number of tenants, up to `LONGEST_PERIOD`.
const PERIOD_A_TENANT: Duration = Duration::from_millis(60);
const LONGEST_PERIOD: Duration = Duration::from_mins(1);
const UNSETTLED_PERIOD: Duration = Duration::from_secs(2);
/// Creating a tenant takes five plans. More than this many mean that something on the host keeps undoing a write.
const MAX_PLANS: usize = 20;
/// How many tenants at once roll out a change of their class or of Sublet. At least as many can start at once.
const AT_ONCE: usize = 3;

pub struct Controller {
    pub applier: Applier,
    pub runner: Runner,
    pub shared: Mutex<Shared>,
    histories: Mutex<HashMap<Key, History>>,
    pub rollouts: RolloutLimiter,
    starts: RolloutLimiter,
}

impl Controller {
    pub fn new(applier: Applier, connect: Connect, now: Timestamp) -> Self {
        let (shared, histories, rollouts, starts) = Default::default();
        Self { runner: Runner::new(applier.clone(), connect, now), applier, shared, histories, rollouts, starts }
    }

    pub fn store(&self) -> &Store {
        &self.applier.store
    }

    /// It talks only to the host, so no tenant can make it wait.
    #[tracing::instrument(skip_all, fields(cluster = %key))]
    pub async fn reconcile(&self, key: &Key, now: Timestamp) -> Next {
        let mut history = self.histories.lock().remove(key).unwrap_or_default();
        history.begin(now);
        let (mut plans, mut listener_changed) = (0, false);
        let (decision, report) = loop {
            plans += 1;
            history.current.is_exhausted = plans > MAX_PLANS;
            let Plan { mut decision, report, .. } = self.observe_and_plan(key, &history, now);
            let has_news = match decision.listen.take().filter(|_| report.is_some()) {
                Some(listen) => {
                    self.runner.listen(key, listen).await && !std::mem::replace(&mut listener_changed, true)
                }
                None => false,
            };
            let has_new_ports = match decision.waker.take() {
                Some(waker) => self.runner.set_waker(key, waker).await && plans <= MAX_PLANS,
                None => false,
            };
            match report {
                Some(report) if !has_news && !has_new_ports => break (decision, report),
                _ => self.apply(key, decision, &mut history, now).await,
            }
        };
        decision.cancel.into_iter().for_each(|kind| self.runner.cancel(key, kind));
        decision.start.into_iter().for_each(|task| self.runner.start(key, task, now));
        self.report(key, report, history, now).await
    }

    /// Nothing is awaited in here, so two tenants cannot both take the last place that a class allows.
    fn observe_and_plan(&self, key: &Key, history: &History, now: Timestamp) -> Plan {
        let (store, mut shared) = (self.store(), self.shared.lock());
        let observed = Observed::new(store, key, history, &shared, self.runner.tasks(key), now);
        let plan = plan(&observed);
        let limiting = observed.class.as_ref().filter(|class| class.spec.max_tenants_per_namespace.is_some());
        if let Some(class) = limiting.filter(|_| plan.is_admitted) {
            shared.counted_by.insert(key.clone(), class.name().to_owned());
        } else if plan.is_admitted || !observed.exists || observed.cluster.is_terminating() {
            shared.counted_by.remove(key);
        }
        if plan.report.is_some() {
            metrics::set_expiries(key, if observed.exists { first_expiries(&observed) } else { [None; 2] });
            let lacks_label = |name: &String| {
                let wanted = names::label_value(name);
                store
                    .get::<Node>(&Key::new("", name))
                    .is_some_and(|node| node.label(names::NODE) != Some(wanted.as_str()))
            };
            if observed.report.altered_nodes.iter().flatten().any(lacks_label) {
                store.enqueue(WorkItem::NodeLabels, 1);
            }
        }
        plan
    }

    async fn apply(&self, key: &Key, Decision { reads, chains, .. }: Decision, history: &mut History, now: Timestamp) {
        if !reads.is_empty() {
            let answers = join_all(reads.iter().map(|query| self.applier.read(query))).await;
            return reads.into_iter().zip(answers).for_each(|(query, answer)| history.answered(query, answer));
        }
        for chain in &chains {
            while let Progress::Due(write) = history.progress(chain) {
                if !self.may_write(key, write, now) {
                    history.current.queued = write.limit;
                    return;
                } else if !self.applier.attempt(write, history, now).await {
                    break;
                }
            }
        }
    }

    fn may_write(&self, key: &Key, write: &Write, now: Timestamp) -> bool {
        match write.limit {
            None => true,
            Some(Limit::Rollout) => self.rollouts.acquire(key, AT_ONCE, now),
            // A start takes seconds of a core. Too many on one node starve each other of CPU, and time out.
            Some(Limit::Start) => {
                let usual = self.store().count(NODE).max(AT_ONCE);
                // So one namespace's many tenants cannot keep another's waiting.
                self.starts.acquire(key, if self.starts.is_taken_in(&key.namespace) { usual } else { usual * 2 }, now)
            }
        }
    }

    /// Every reconcile ends here.
    async fn report(&self, key: &Key, Report { writes, state }: Report, mut history: History, now: Timestamp) -> Next {
        let written = self.applier.write_all(writes).await;
        metrics::count_reconcile(written.is_ok() && !history.current.was_host_unavailable);
        if let Some(error) = written.as_ref().err().filter(|error| error.code() != Some(409)) {
            tracing::warn!(%error, "cannot write the status");
        }
        let next_in_line = match state {
            TenantState::Gone => [self.starts.leave(key), self.rollouts.leave(key)],
            TenantState::Settled | TenantState::Asleep => [self.starts.release(key), self.rollouts.release(key)],
            TenantState::Changing | TenantState::Queued => [self.starts.release(key), None],
            TenantState::Starting => [None, None],
        };
        next_in_line.into_iter().flatten().for_each(|next| self.store().enqueue(WorkItem::Cluster(next), 1));
        let period = match state {
            TenantState::Gone => {
                self.runner.forget(key);
                return Next::Rest;
            }
            TenantState::Starting | TenantState::Changing => UNSETTLED_PERIOD,
            TenantState::Settled => PERIOD,
            TenantState::Queued | TenantState::Asleep => {
                let tenants = u32::try_from(self.store().count(VIRTUAL_CLUSTER)).unwrap_or(u32::MAX);
                PERIOD_A_TENANT.saturating_mul(tenants).clamp(PERIOD, LONGEST_PERIOD)
            }
        };
        let retry = history.next_retry().map(|retry_at| now.duration_until(retry_at).unsigned_abs());
        history.current = <_>::default();
        self.histories.lock().insert(key.clone(), history);
        if written.is_ok() { Next::After(retry.map_or(period, |retry| retry.min(period))) } else { Next::Retry }
    }
}
