//! Keeps the manifests and the charts of the class's `bootstrap`, and then of the tenant's, in a tenant.

use std::time::Duration;

use serde_json::json;
use sublet_core::names::hash;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::Address;
use sublet_core::sleep::State;
use sublet_crds::{BOOTSTRAPPED, BootstrapSource, Conditions, VirtualCluster};
use sublet_runtime::api::url;
use sublet_runtime::backoff;

use super::helm::{self, Runs};
use crate::charts::{self, Entry};
use crate::condition::{Condition, READY, has_reason, is_restoring};
use crate::decision::Decision;
use crate::history::ReadError;
use crate::observe::Observed;
use crate::resolve::Config;
use crate::tasks::{BackgroundTask, Bootstrap, Charts, TaskKind, Work, resource_of};

const PERIOD: Duration = Duration::from_mins(1);
/// The first failures are usual: a new CRD takes a moment to be served.
const FIRST_RETRY: Duration = Duration::from_secs(1);

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let (cluster, imposed, own) = (config.cluster, &config.class.bootstrap, &config.spec.bootstrap);
    let reported = cluster.status.as_ref().map(|status| status.charts.as_slice()).unwrap_or_default();
    let entries = charts::entries(&imposed.charts, &own.charts, reported);
    let statuses = entries.iter().map(|entry| entry.status.clone()).collect();
    let mut decision = Decision { charts: Some(statuses), ..Decision::default() };
    let is_used = !entries.is_empty() || !imposed.sources.is_empty() || !own.sources.is_empty();
    // A request would wake a sleeping tenant, and what a restore is about to replace needs no work.
    let is_off = !is_used || State::current(cluster).is_resting() || is_restoring(cluster);
    if is_off {
        helm::stop(&mut decision, observed);
    }
    // One that was down may come back empty, so the task starts over.
    if is_off || !has_reason(cluster, READY, &[Reason::Ready]) {
        decision.cancel.push(TaskKind::Bootstrap);
        // Whoever waits for both conditions must not go on before that task has looked. The class may have changed too.
        let is_unproven = !State::current(cluster).is_resting() && cluster.is_condition_true(BOOTSTRAPPED);
        decision.conditions.extend(is_used.then(|| if is_unproven { pending() } else { last_reported(cluster) }));
        return Ok(decision);
    }
    let runs = Runs::of(observed);
    let input = hash(&[&json!([cluster.metadata.generation, imposed]).to_string(), &runs.token()]);
    let last = observed.tasks.last(TaskKind::Bootstrap, &input);
    let wait = if last.failures == 0 { PERIOD } else { backoff::exponential(FIRST_RETRY, last.failures, PERIOD) };
    if last.is_due(wait, observed.now) {
        let work = Work::Bootstrap(Box::new(task(config, observed, entries, runs.is_idle)));
        decision.start.push(BackgroundTask { input, work });
    }
    decision.is_busy = wait < PERIOD;
    // A task that runs may clear an unfinished release, so no Job starts beside it.
    if last.ended.is_none() || last.is_running {
        decision.conditions.push(last_reported(cluster));
        return Ok(decision);
    }
    let mut problem = last.problem;
    if let Some(survey) = &last.survey {
        let mut statuses = survey.statuses.clone();
        match &survey.next {
            Some(step) => {
                problem = Some(runs.advance(&mut decision, (config, observed), step, &mut statuses[step.index])?);
            }
            None => runs.tidy(&mut decision, observed),
        }
        decision.charts = Some(statuses);
    }
    decision.conditions.push(Condition::true_unless(BOOTSTRAPPED, problem));
    Ok(decision)
}

fn task(config: &Config<'_>, observed: &Observed<'_>, entries: Vec<Entry>, is_idle: bool) -> Bootstrap {
    let (class_home, home) = (config.install.namespace.clone(), config.names.key.namespace.clone());
    let addresses = |sources: &[BootstrapSource], home: &str| -> Vec<Address> {
        sources.iter().map(|source| resource_of(source.kind).at(home, &source.name)).collect()
    };
    Bootstrap {
        imposed: addresses(&config.class.bootstrap.sources, &class_home),
        sources: addresses(&config.spec.bootstrap.sources, &home),
        charts: Charts { entries, class_home, home, is_idle },
        cas: observed.keys(&config.names.cas()),
        url: url(observed.cluster_ip().unwrap_or_default(), 443),
    }
}

/// Why the tenant should not fall asleep yet. Between two attempts at a chart that fails, it may.
pub fn under_way(observed: &Observed<'_>) -> Option<String> {
    let cluster = &observed.cluster;
    let has_charts = cluster.status.as_ref().is_some_and(|status| !status.charts.is_empty());
    let has_more = has_reason(cluster, READY, &[Reason::Ready])
        && has_reason(cluster, BOOTSTRAPPED, &[Reason::BootstrapPending, Reason::ChartInstalling]);
    (has_charts && (has_more || !Runs::of(observed).is_idle)).then(|| "its charts are being installed".to_owned())
}

fn pending() -> Condition {
    let why = "the manifests and charts are applied once the tenant is Ready and awake";
    Condition::true_unless(BOOTSTRAPPED, Some(Reason::BootstrapPending.because(why)))
}

/// The last condition for this generation is kept until a task has a new result.
fn last_reported(cluster: &VirtualCluster) -> Condition {
    let Some(said) =
        cluster.condition(BOOTSTRAPPED).filter(|said| said.observed_generation == cluster.metadata.generation)
    else {
        return pending();
    };
    Condition::new(
        BOOTSTRAPPED,
        said.status == "True",
        Problem { reason: said.reason.clone(), message: said.message.clone() },
    )
}
