//! Applies a plan, and tells the tenant what the host refused.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::{EVENT, POD};
use sublet_core::sync::{Action, Side, Verb, copy, dropped};
use sublet_runtime::api::Error;
use sublet_runtime::metrics::{self, IntCounterVec};
use sublet_runtime::queue::Next;

use super::graph::Task;
use super::pacer::{LONG_SILENCE, SILENT_MESSAGE, SILENT_REASON};
use super::repeats::Advice;
use super::reverts::{Applied, leaves};
use super::view::Pass;
use super::{Engine, namespaces};

static WRITES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    metrics::counter("sublet_syncer_writes_total", "Writes that an API server took.", &["side", "kind"])
});

const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(10);

enum Setback {
    /// Likely to be transient.
    Passing,
    /// The pod waits for its turn at the host's scheduler.
    Held,
    Refused(Side, String),
    Contested {
        fields: String,
        delay: Duration,
    },
}

/// Whether a patch has left the object as it was.
fn is_futile(verb: &Verb, reply: &Value) -> bool {
    let version = "metadata.resourceVersion";
    matches!(verb, Verb::Merge(patch) if patch.at(version) == reply.at(version))
}

impl Engine<'_> {
    #[tracing::instrument(name = "plan", skip_all, fields(kind = self.kinds[task.kind()].name, key = %task.key()))]
    pub(super) async fn reconcile(&self, task: &Task) -> Next {
        let pass = Pass::new(self, task);
        let next = self.attempt(task, &pass).await.unwrap_or_else(|error| {
            tracing::debug!(%error, "cannot plan");
            Next::Retry
        });
        if !matches!(next, Next::Deferred(_)) {
            self.pacer.withdraw(task);
        }
        if !matches!(next, Next::Retry) {
            pass.forget_deleted();
        }
        pass.finish();
        next
    }

    async fn attempt(&self, task: &Task, pass: &Pass<'_>) -> Result<Next, Error> {
        let kind = &self.kinds[task.kind()];
        let mut plan = pass.plan_fully(&kind.plan).await?;
        self.graph.state(task, std::mem::take(&mut plan.facts));
        let (mut failed, mut is_held) = (pass.went_unanswered(), false);
        let (mut applied, mut not_honored) = (Vec::new(), Vec::new());
        for chain in &plan.chains {
            let Err(setback) = self.apply_chain(task, chain, &mut applied, &mut not_honored).await else { continue };
            let (reason, message) = match setback {
                Setback::Passing => {
                    failed = true;
                    continue;
                }
                Setback::Held => {
                    is_held = true;
                    continue;
                }
                Setback::Refused(side, message) => {
                    failed = true;
                    (if side == Side::Host { "HostRefused" } else { "TenantRefused" }, message)
                }
                Setback::Contested { fields, delay } => {
                    plan.wake_after = Some(plan.wake_after.map_or(delay, |earlier| earlier.min(delay)));
                    ("Contested", format!("something on the host keeps changing {fields} of this object's copy"))
                }
            };
            let report = pass.plan_fully(|cx, key| kind.report(cx, key, reason, &message)).await?;
            for chain in &report.chains {
                let _ = self.apply_chain(task, chain, &mut Vec::new(), &mut not_honored).await;
            }
            plan.events.extend(report.events);
        }
        let reverted = self.graph.memory(task, |memory| memory.reverts.note(&plan, &applied, Timestamp::now()));
        plan.events.extend(reverted);
        plan.events.extend(not_honored);
        if is_held && !failed {
            // The plan that creates the copy has the same Events.
            if self.pacer.is_scheduler_silent() {
                let report = pass.plan(|cx, key| kind.report(cx, key, SILENT_REASON, SILENT_MESSAGE));
                self.send_events(task, report.events).await;
            }
            return Ok(Next::Deferred(plan.wake_after.map_or(LONG_SILENCE, |delay| delay.min(LONG_SILENCE))));
        }
        self.send_events(task, plan.events).await;
        Ok(if failed { Next::Retry } else { plan.wake_after.map_or(Next::Rest, Next::After) })
    }

    /// The Event for an original whose copy the host has just created or patched without some of its fields.
    fn dropped_fields(&self, action: &Action, stored: &Value) -> Option<Value> {
        let (Side::Host, Verb::Create(sent) | Verb::Merge(sent) | Verb::MergeLists(sent)) = (action.side, &action.verb)
        else {
            return None;
        };
        let resource = action.address.resource;
        let key = copy::original_key(stored).filter(|_| sent.has("spec") && copy::is_copy(resource, stored))?;
        let original = self.cached(Side::Tenant, &resource.keyed(&key))?;
        dropped::event(resource, &original, sent, stored, Timestamp::now())
    }

    async fn send_events(&self, task: &Task, events: Vec<Value>) {
        let names = events.iter().map(|event| event.name().to_owned()).collect();
        let sent = self.graph.memory(task, |memory| std::mem::replace(&mut memory.events, names));
        for event in events.into_iter().filter(|event| !sent.iter().any(|name| name == event.name())) {
            let _ = self
                .apply(task, &Action { side: Side::Tenant, address: EVENT.of(&event), verb: Verb::Create(event) })
                .await;
        }
    }

    async fn apply_chain<'p>(
        &self,
        task: &Task,
        chain: &'p [Action],
        applied: &mut Vec<Applied<'p>>,
        not_honored: &mut Vec<Value>,
    ) -> Result<(), Setback> {
        for action in chain {
            let reply = self.apply_in_turn(task, action).await?;
            // A patch that changed nothing counts too: the host may have dropped all of it.
            not_honored.extend(reply.as_ref().and_then(|stored| self.dropped_fields(action, stored)));
            applied.push((action, reply.filter(|reply| !is_futile(&action.verb, reply))));
        }
        Ok(())
    }

    /// The same as [`Self::apply`], but a pod's copy is created only in its turn.
    async fn apply_in_turn(&self, task: &Task, action: &Action) -> Result<Option<Value>, Setback> {
        let copy = match &action.verb {
            Verb::Create(copy) if (action.side, action.address.resource) == (Side::Host, POD) => Some(copy),
            _ => None,
        };
        let pod = || self.cached(Side::Tenant, &POD.keyed(task.key())).unwrap_or_default();
        if copy.is_some_and(|copy| !self.pacer.request(task, copy, pod)) {
            return Err(Setback::Held);
        }
        let result = self.apply(task, action).await;
        if let Some(copy) = copy {
            self.pacer.sent(copy, matches!(result, Ok(Some(_))));
        }
        result
    }

    /// Returns the API server's reply, unless there was nothing to write.
    async fn apply(&self, task: &Task, Action { side, address, verb }: &Action) -> Result<Option<Value>, Setback> {
        if *side == Side::Host {
            self.admit(address, verb).await.map_err(|cause| Setback::Refused(Side::Host, cause))?;
        }
        let api = self.link.api(*side);
        let result = match verb {
            Verb::Create(object) => api.create(address, object).await,
            Verb::MergeLists(patch) => api.merge_lists(address, patch).await,
            Verb::Merge(patch) => {
                match self.graph.memory(task, |memory| memory.repeats.advise(address, patch, Instant::now())) {
                    Advice::Futile => return Ok(None),
                    Advice::Contested(delay) => {
                        return Err(Setback::Contested { fields: leaves(patch, "").join(", "), delay });
                    }
                    Advice::Send => {}
                }
                let note = |reply: &Value| {
                    self.graph.memory(task, |memory| memory.repeats.note(address, patch, reply, Instant::now()));
                };
                api.merge(address, patch).await.inspect(note)
            }
            Verb::Delete { uid, grace_seconds } => {
                let lingers = |reply: &Value| reply.int("metadata.deletionGracePeriodSeconds") > Some(0);
                api.delete(address, uid, *grace_seconds).await.map(|reply| reply.filter(lingers).unwrap_or_default())
            }
        };
        let error = match result {
            Ok(reply) => {
                WRITES.with_label_values(&[side.name(), address.resource.kind]).inc();
                self.cache(*side, address.resource).into_iter().for_each(|(_, _, cache)| cache.remember(reply.clone()));
                return Ok(Some(reply));
            }
            // The watch will deliver the change.
            Err(Error::Refused { status, .. }) if status["reason"] == "AlreadyExists" => return Ok(None),
            Err(error) => error,
        };
        let lacks_namespace = *side == Side::Tenant && namespaces::is_deleted(&error);
        // An Event's object goes with the namespace. Anything else may be wanted in the next namespace of that name.
        if lacks_namespace && address.resource == EVENT {
            return Ok(None);
        }
        if lacks_namespace || error.is_transient() || matches!(error.code(), Some(404 | 409)) {
            tracing::debug!(side = side.name(), %address, %error, "a write will be tried again");
            // It holds one of the few workers, which slows all writes to a server that is shedding load.
            tokio::time::sleep(error.retry_after().min(LONGEST_RETRY_AFTER)).await;
            return Err(Setback::Passing);
        }
        let cause = sublet_core::redact::refusal(address.resource, error.code(), &error.to_string());
        tracing::warn!(side = side.name(), %address, cause, "a write was refused");
        Err(Setback::Refused(*side, cause))
    }
}
