//! Runs the next step of a survey in a Job, one at a time. A Job that has failed stays until the next attempt: it is
//! the record of the back-off, and has Helm's log.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::{Job, JobCondition};
use k8s_openapi::api::core::v1::{Pod, Secret};
use serde_json::json;
use sublet_core::json::Json;
use sublet_core::names::{COMPONENT, hash};
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::{EVENT, JOB, POD};
use sublet_core::sleep::has_stopped;
use sublet_crds::{ChartState, ChartStatus};
use sublet_runtime::backoff;

use crate::charts::{Step, release_of};
use crate::decision::{Decision, component};
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::HELM;
use crate::observe::Observed;
use crate::pods::{PodExt, terminated};
use crate::resolve::Config;
use crate::resources::desired::MetadataExt;
use crate::resources::helm;
use crate::write::{Query, Write};

// Annotations on a Job.
const RELEASE: &str = "sublet.dev/release";
/// Equal for two attempts at the same thing.
const STEP: &str = "sublet.dev/step";
/// How many attempts have failed before it.
const FAILURES: &str = "sublet.dev/failures";
/// Why the last of those did.
const LAST_ERROR: &str = "sublet.dev/last-error";

const FIRST_RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_mins(10);
/// A pod takes a moment to be created and started, which is not worth a report.
const STARTS_WITHIN: Duration = Duration::from_secs(15);

/// A Job, and its pod.
struct Run {
    job: Job,
    pod: Option<Pod>,
}

/// What Helm is doing for a tenant, or has last done.
pub struct Runs {
    last: Option<Run>,
    /// Whether no Helm can still be writing to the tenant.
    pub is_idle: bool,
}

impl Run {
    fn ending(&self) -> Option<&JobCondition> {
        let is_end = |one: &&JobCondition| {
            one.status == "True" && ["Complete", "Failed", "FailureTarget"].contains(&one.type_.as_str())
        };
        self.job.status.as_ref()?.conditions.as_ref()?.iter().find(is_end)
    }

    fn has_ended(&self) -> bool {
        self.ending().is_some() || self.pod.as_ref().is_some_and(PodExt::is_finished)
    }

    fn ended_at(&self) -> Option<Timestamp> {
        let exit = self.pod.as_ref().and_then(|pod| terminated(pod.container_status(HELM)?)?.finished_at.as_ref());
        let time = exit.or_else(|| self.ending()?.last_transition_time.as_ref());
        time.map(|time| time.0).or(self.job.created())
    }

    fn failures_before(&self) -> u32 {
        self.job.annotation(FAILURES).and_then(|count| count.parse().ok()).unwrap_or_default()
    }

    /// Why the step is still due although this has ended, unless that went with the pod.
    fn error(&self, step: &Step) -> Option<String> {
        if let Some(late) = self.ending().filter(|ending| ending.reason.as_deref() == Some("DeadlineExceeded")) {
            return Some(format!("Helm did not finish: {}", late.message.as_deref().unwrap_or_default()));
        }
        let pod = self.pod.as_ref()?;
        let Some(exit) = pod.container_status(HELM).and_then(terminated) else {
            return pod.status.as_ref()?.message.clone();
        };
        let (said, reason) = (exit.message.as_deref().unwrap_or_default(), exit.reason.as_deref().unwrap_or_default());
        let error = said.strip_prefix("Error: ").or_else(|| Some(said.split_once("\nError: ")?.1));
        Some(match (exit.exit_code, error) {
            (0, _) => "Helm succeeded, but something else has changed the release since".into(),
            (_, Some(error)) => step.inputs.redact(error),
            (code, None) => step.inputs.redact(&format!("Helm ended with the code {code} ({reason}). {said}")),
        })
    }

    /// Why Helm has not started.
    fn obstacle(&self, observed: &Observed<'_>) -> Result<String, ReadError> {
        let is_late = self.job.created().is_some_and(|created| created + STARTS_WITHIN < observed.now);
        Ok(match &self.pod {
            Some(pod) if is_late && pod.phase() == Some("Pending") => {
                format!("the pod {} is pending: {}", pod.key(), pod.problem().message)
            }
            None if is_late => {
                let fields = format!("involvedObject.uid={},reason=FailedCreate", self.job.uid());
                let namespace = self.job.key().namespace;
                let query = Query::List { resource: EVENT, namespace, labels: String::new(), fields };
                observed.history.answer(query)?.last().map(|event| event.text("message").to_owned()).unwrap_or_default()
            }
            _ => String::new(),
        })
    }
}

/// Deletes every Job of Helm, and its Secret.
pub fn stop(decision: &mut Decision, observed: &Observed<'_>) {
    decision.prune(observed, |address, object| address.resource != POD && component(object) == HELM);
}

impl Runs {
    pub fn of(observed: &Observed<'_>) -> Self {
        let workloads = observed.names.id.as_str();
        let is_helms =
            |object: &&serde_json::Value| object.namespace() == workloads && object.label(COMPONENT) == Some(HELM);
        let pods: Vec<_> = observed.list_json::<Pod>().filter(is_helms).collect();
        let runs = observed.list_json::<Job>().filter(is_helms).filter_map(Job::parse).map(|job| {
            let pod = pods.iter().find(|pod| pod.controller().is_some_and(|owner| owner["uid"] == job.uid()));
            Run { pod: pod.and_then(|pod| Pod::parse(pod)), job }
        });
        let last = runs.max_by_key(|run| (!run.has_ended(), run.job.created(), run.failures_before()));
        let is_idle = last.as_ref().is_none_or(Run::has_ended) && pods.iter().all(|pod| has_stopped(pod, observed.now));
        Self { last, is_idle }
    }

    /// It changes whenever Helm starts or ends, which is when the last survey stops being true.
    pub fn token(&self) -> String {
        format!("{} {}", self.last.as_ref().map_or("", |run| run.job.uid()), self.is_idle)
    }

    /// A Job that runs is left to end.
    pub fn tidy(&self, decision: &mut Decision, observed: &Observed<'_>) {
        if self.is_idle {
            stop(decision, observed);
        }
    }

    /// Starts, watches or repeats the step, and describes it in `status`. Returns the cause for the condition.
    pub fn advance(
        &self,
        decision: &mut Decision,
        (config, observed): (&Config<'_>, &Observed<'_>),
        step: &Step,
        status: &mut ChartStatus,
    ) -> Result<Problem, ReadError> {
        let settings = json!([config.class.images.helm, config.class.bootstrap.resources]).to_string();
        let (id, release) = (hash(&[&step.id, &settings]), step.release.to_string());
        let same = self.last.as_ref().filter(|run| run.job.annotation(STEP) == Some(id.as_str()));
        let (mut failures, mut is_due) = (same.map_or(0, Run::failures_before), self.is_idle);
        status.state = if step.chart.is_some() { ChartState::Installing } else { ChartState::Uninstalling };
        match same {
            Some(run) if run.has_ended() => {
                failures += 1;
                let mut reported = config.cluster.status.iter().flat_map(|status| &status.charts);
                let reported = reported.find(|one| release_of(one) == step.release && one.failures == Some(failures));
                let error = run.error(step).or_else(|| reported.map(|one| one.message.clone()));
                status.message = error.unwrap_or_else(|| "Helm's pod was deleted before it ended".into());
                status.state = ChartState::Failed;
                let wait = backoff::exponential(FIRST_RETRY, failures, LONGEST_RETRY);
                is_due &= run.ended_at().is_none_or(|ended| ended + wait <= observed.now);
            }
            Some(run) => {
                let obstacle = Some(run.obstacle(observed)?).filter(|why| !why.is_empty());
                status.message =
                    obstacle.or_else(|| run.job.annotation(LAST_ERROR).map(Into::into)).unwrap_or_default();
            }
            None => {}
        }
        status.failures = (failures > 0).then_some(failures);
        let key = config.names.in_workloads(&format!("helm-{id}-{failures}"));
        // What Helm is at for this release is no longer wanted, and may be waiting out its timeout.
        let is_wanted = |run: &&Run| same.is_some() || run.job.annotation(RELEASE) != Some(release.as_str());
        let kept = self.last.as_ref().filter(is_wanted);
        decision.prune(observed, |address, object| {
            let is_kept =
                kept.is_some_and(|run| run.job.key() == address.key && (address.resource == JOB || !run.has_ended()));
            let is_next = address.key == key && is_due;
            address.resource != POD && component(object) == HELM && !is_kept && !is_next
        });
        if is_due {
            let mut job = helm::job(config, key.clone(), step, failures > 0);
            let notes =
                [(RELEASE, &release), (STEP, &id), (FAILURES, &failures.to_string()), (LAST_ERROR, &status.message)];
            job.metadata = job.metadata.with_annotations(notes);
            let secret = (!observed.has::<Secret>(&key)).then(|| helm::secret(config, observed, key, step)).transpose();
            let secret = match secret {
                Ok(secret) => secret.as_ref().map(Write::create),
                Err(error) => return Ok(Reason::InvalidKeys.because(format!("Helm gets no certificate: {error}"))),
            };
            if let Some(failure) = decision.try_write(observed, secret.into_iter().chain([Write::create(&job)])) {
                status.message = failure.to_string();
                return Ok(failure.problem());
            }
        }
        let verb = if step.chart.is_some() { "installed" } else { "uninstalled" };
        let details = if status.message.is_empty() { String::new() } else { format!(": {}", status.message) };
        Ok(if failures > 0 {
            Reason::ChartFailed.because(format!("the release {release} could not be {verb}{details}"))
        } else {
            Reason::ChartInstalling.because(format!("the release {release} is being {verb}{details}"))
        })
    }
}
