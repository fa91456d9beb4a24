//! Starts the Job of a backup or a restore, and reports its state.

use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, Secret, ServiceAccount};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use sublet_backup::{Origin, Outcome, Prefix, PrefixStep, Step, Task};
use sublet_core::names::hash;
use sublet_core::reason::Reason;
use sublet_core::resource::{JOB, Key, NETWORK_POLICY, SECRET};

use crate::decision::{Decision, component};
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::BACKUP;
use crate::observe::Observed;
use crate::pods::{PodExt, is_waiting, last_line, terminated};
use crate::records::EtcdAccount;
use crate::resolve::Config;
use crate::resources::backup_job::{TRANSFER, job};
use crate::resources::{backup_login, network_policies};
use crate::write::Write;

/// Label by which the owner of a ServiceAccount agrees to its use. Without it, the right to create a VirtualCluster
/// would be the right to act as any ServiceAccount of the namespace.
const FOR_BACKUPS: &str = "sublet.dev/backups";
/// How long a Job may be complete before its pod is seen to have succeeded.
const LAG: Duration = Duration::from_mins(1);

pub enum JobState {
    /// This reconcile is about to create it.
    Creating,
    Running(String),
    Failed(String),
    Done(Box<Outcome>),
}

/// `verb` has at most seven letters, which keeps the name within a label.
pub fn key(config: &Config<'_>, verb: &str, identity: &str) -> Key {
    config.names.suffixed(&format!("{verb}-{}", hash(&[identity])))
}

/// Whether a Job of this key exists, in either namespace.
pub fn exists(observed: &Observed<'_>, key: &Key) -> bool {
    observed.has::<Job>(key) || observed.has::<Job>(&observed.names.at_operator(key))
}

/// What a backup that is taken now is of.
pub fn origin(config: &Config<'_>, observed: &Observed<'_>) -> Origin {
    Origin {
        cluster: config.names.key.to_string(),
        store: observed.report.store.clone(),
        version: config.in_use.0.clone(),
        etcd_minor: config.versions.etcd_minor().filter(|_| config.external_etcd().is_none()),
        ..Origin::default()
    }
}

/// The step on the tenant's prefix, if it is in an external etcd.
pub fn external(config: &Config<'_>, observed: &Observed<'_>, step: PrefixStep) -> Option<Step> {
    let account = EtcdAccount::wanted(config.external_etcd()?, observed.workloads.as_ref()?);
    let (user, prefix) = (account.backup_user(), EtcdAccount::prefix(&config.names.id));
    Some(Step::External { etcd: Prefix { endpoints: account.etcd.endpoints, prefix, user }, step })
}

/// Deletes the Jobs with these verbs, except `kept`, and what was made for them under their names.
pub fn prune(decision: &mut Decision, observed: &Observed<'_>, verbs: &[&str], kept: Option<&Key>) {
    let has_verb = |name: &str| name.rsplit('-').nth(1).is_some_and(|verb| verbs.contains(&verb));
    let kept: Vec<_> = kept.into_iter().flat_map(|key| [key.clone(), observed.names.at_operator(key)]).collect();
    decision.prune(observed, |address, object| {
        [JOB, SECRET, NETWORK_POLICY].contains(&address.resource)
            && component(object) == BACKUP
            && has_verb(&address.key.name)
            && !kept.contains(&address.key)
    });
}

/// Unless the Job exists, creates it after the writes in `first`.
///
/// A class's destination is opened only in the operator's namespace, and etcd's PVCs are in the VirtualCluster's. So a
/// step that needs both has a Job in each, and that of the operator's namespace gives the outcome.
pub fn run(
    decision: &mut Decision,
    config: &Config<'_>,
    observed: &Observed<'_>,
    (key, task): (&Key, &Task),
    mut first: Vec<Write>,
) -> Result<JobState, ReadError> {
    if task.folder.is_none() {
        return run_one(decision, config, observed, (key, task), first);
    }
    let peer = pod_ip(observed, key);
    let (near, far) = match task.step.clone() {
        Step::Fetch { volume, checksum } => (Step::Receive { volume }, peer.map(|to| Step::Send { to, checksum })),
        Step::SaveMember { member, origin } => {
            (Step::Offer { member }, peer.map(|from| Step::SaveOffered { from, origin }))
        }
        Step::Verify => (Step::Nothing, Some(Step::Verify)),
        _ => return run_at_operator(decision, config, observed, (key, task), first),
    };
    if !matches!(near, Step::Nothing) && !observed.has::<Job>(key) {
        if exists(observed, key) {
            return Ok(JobState::Failed(format!("the Job {} was deleted before its result was read", key.name)));
        } else if !observed.has::<NetworkPolicy>(key) && !config.class.network.unisolated {
            first.push(Write::create(&network_policies::for_relay(config, key)));
        }
    }
    let near = run_one(decision, config, observed, (key, &Task::without_file(near)), first)?;
    // A pod that has ended may have no address any more.
    let far = match (observe(observed, &config.names.at_operator(key)), far) {
        (Some(state), _) => state,
        (None, Some(step)) if !matches!(near, JobState::Failed(_)) => {
            run_at_operator(decision, config, observed, (key, &Task { step, ..task.clone() }), Vec::new())?
        }
        (None, _) if matches!(near, JobState::Done(_)) => JobState::Failed(format!("{} ended alone", key.name)),
        (None, _) => return Ok(near),
    };
    Ok(match (near, far) {
        (JobState::Failed(near), JobState::Failed(far)) => JobState::Failed(format!("{far}; beside etcd's PV: {near}")),
        // If the other is still running, it is about to fail too, and may know the cause.
        (_, failed @ JobState::Failed(_)) => failed,
        (JobState::Done(_), done @ JobState::Done(_)) => done,
        (near, JobState::Done(_)) => near,
        (_, far) => far,
    })
}

fn run_at_operator(
    decision: &mut Decision,
    config: &Config<'_>,
    observed: &Observed<'_>,
    (key, task): (&Key, &Task),
    mut first: Vec<Write>,
) -> Result<JobState, ReadError> {
    let key = config.names.at_operator(key);
    if !observed.has::<Secret>(&key) && !observed.has::<Job>(&key) && !matches!(task.step, Step::Serve(_)) {
        match backup_login::at_operator(config, observed, key.clone(), &task.step) {
            Ok(login) => first.push(Write::create(&login)),
            Err(error) => return Ok(JobState::Failed(format!("the Job's certificate cannot be issued: {error}"))),
        }
    }
    run_one(decision, config, observed, (&key, task), first)
}

/// Oldest first.
fn pods_of(observed: &Observed<'_>, job: &Job) -> Vec<Pod> {
    let mut pods = observed.pods(BACKUP);
    pods.retain(|pod| pod.metadata.namespace == job.metadata.namespace);
    pods.retain(|pod| pod.metadata.owner_references.iter().flatten().any(|owner| owner.uid == job.uid()));
    pods.sort_by_key(Kind::created);
    pods
}

fn pod_ip(observed: &Observed<'_>, key: &Key) -> Option<IpAddr> {
    pods_of(observed, &observed.get::<Job>(key)?).pop()?.status?.pod_ip?.parse().ok()
}

fn observe(observed: &Observed<'_>, key: &Key) -> Option<JobState> {
    observed.get::<Job>(key).map(|job| state(&job, &pods_of(observed, &job), observed.now))
}

fn run_one(
    decision: &mut Decision,
    config: &Config<'_>,
    observed: &Observed<'_>,
    (key, task): (&Key, &Task),
    mut first: Vec<Write>,
) -> Result<JobState, ReadError> {
    if let Some(state) = observe(observed, key) {
        return Ok(state);
    }
    if let Some(name) = &task.destination.service_account_name {
        let account = observed.read::<ServiceAccount>(&Key::new(&key.namespace, name))?;
        if account.is_none_or(|account| account.label(FOR_BACKUPS) != Some("true")) {
            return Ok(JobState::Failed(format!(
                "there is no ServiceAccount {name} with the label {FOR_BACKUPS}=true"
            )));
        }
    }
    first.push(Write::create(&job(config, observed.control_plane.template(), key.clone(), task)));
    Ok(decision.try_write(observed, first).map_or(JobState::Creating, |failure| JobState::Running(failure.to_string())))
}

/// In the order in which they run. The host's admission may have added containers of its own.
fn containers(pod: &Pod) -> impl DoubleEndedIterator<Item = &ContainerStatus> {
    let init = pod.status.iter().filter_map(|status| status.init_container_statuses.as_ref()).flatten();
    init.chain(pod.container_statuses())
}

fn outcome(pod: &Pod) -> Option<Outcome> {
    serde_json::from_str(terminated(containers(pod).find(|status| status.name == TRANSFER)?)?.message.as_ref()?).ok()
}

/// `pods` are the Job's, oldest first.
fn state(job: &Job, pods: &[Pod], now: Timestamp) -> JobState {
    if let Some(outcome) = pods.iter().filter(|pod| pod.has_succeeded()).find_map(outcome) {
        return JobState::Done(Box::new(outcome));
    }
    let failure = pods.iter().flat_map(containers).filter_map(terminated).rfind(|end| end.exit_code != 0);
    let failure = failure.map(|end| format!("{:.1000}", last_line(end).or(end.reason.as_deref()).unwrap_or_default()));
    let status = job.status.clone().unwrap_or_default();
    if let Some(failed) =
        status.conditions.into_iter().flatten().find(|one| one.type_ == "Failed" && one.status == "True")
    {
        return JobState::Failed(failure.or(failed.message).unwrap_or_default());
    } else if status.completion_time.is_some_and(|ended| ended.0 + LAG < now) {
        return JobState::Failed("the pod was removed before its result was read".into());
    }
    // A container that cannot start is reported in the same way whether or not it is an init container.
    let stuck = pods.last().map(|pod| {
        let mut waiting = pod.clone();
        waiting.status.get_or_insert_default().container_statuses =
            Some(containers(pod).filter(|one| is_waiting(one)).cloned().collect());
        waiting.problem()
    });
    JobState::Running(
        match stuck.filter(|problem| problem.reason != Reason::Starting).map(|problem| problem.message).or(failure) {
            Some(cause) => format!("the Job {} is held up: {cause}", job.name()),
            None => format!("the Job {} is at work", job.name()),
        },
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::control_plane::tests::typed;

    fn ended(phase: &str, code: i32, message: &str) -> Pod {
        let injected = json!({"name": "istio-init", "state": {"terminated": {"exitCode": 0}}});
        let transfer = json!({"name": TRANSFER, "state": {"terminated": {"exitCode": code, "message": message}}});
        typed(json!({"status": {"phase": phase, "initContainerStatuses": [injected, transfer]}}))
    }

    #[test]
    fn a_job_is_done_only_when_its_whole_pod_has_succeeded() {
        let (job, now, outcome) = (Job::default(), Timestamp::UNIX_EPOCH, r#"{"checksum": "abc"}"#);
        assert!(matches!(state(&job, &[ended("Pending", 0, outcome)], now), JobState::Running(_)));
        let pods = [ended("Failed", 1, "no route"), ended("Succeeded", 0, outcome)];
        assert!(matches!(state(&job, &pods, now), JobState::Done(outcome) if outcome.checksum == "abc"));
    }

    #[test]
    fn a_job_is_done_as_soon_as_all_its_containers_are() {
        let is_done = |etcdutl: serde_json::Value| {
            let transfer = json!({"name": TRANSFER, "state": {"terminated": {"exitCode": 0, "message": "{}"}}});
            let statuses = json!([transfer, {"name": "etcdutl", "state": etcdutl}]);
            let pod = typed(json!({"status": {"phase": "Running", "containerStatuses": statuses}}));
            matches!(state(&Job::default(), &[pod], Timestamp::UNIX_EPOCH), JobState::Done(_))
        };
        assert!(is_done(json!({"terminated": {"exitCode": 0}})));
        assert!(!is_done(json!({"terminated": {"exitCode": 1}})) && !is_done(json!({"running": {}})));
    }

    #[test]
    fn a_failure_is_told_in_the_pods_words_and_is_final_only_when_the_job_says_so() {
        let (pods, now) = ([ended("Failed", 3, "the file is corrupt")], Timestamp::UNIX_EPOCH);
        assert!(matches!(state(&Job::default(), &pods, now), JobState::Running(why) if why.ends_with("is corrupt")));
        let job = typed(json!({"status": {"conditions": [{"type": "Failed", "status": "True"}]}}));
        assert!(matches!(state(&job, &pods, now), JobState::Failed(why) if why == "the file is corrupt"));
    }
}
