//! A Job that serves the repository, and the Jobs of restic that use it.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Pod, Secret};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::Value;
use sublet_backup::{Access, Greeting, Serve, Step};
use sublet_core::json::Json;
use sublet_core::names::hash;
use sublet_core::resource::{Address, EVENT, Key, POD, PVC};

use super::failure::failure;
use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::lifecycle::backup_job::{self, JobState};
use crate::observe::Observed;
use crate::pki::{self, Keys, Leaf, YEAR};
use crate::pods::PodExt;
use crate::resolve::Config;
use crate::resolve::backups::Place;
use crate::resources::desired::secret;
use crate::resources::restic::{self, CONTAINER, RUN, Restic, SERVER_IP, SERVER_NAME};
use crate::write::{Query, Write};

/// A quota takes a moment to count a new namespace, and to notice what was deleted.
const REFUSED_FOR: Duration = Duration::from_mins(2);
/// For a pod to get its volumes, a node and its image.
const PENDING_FOR: Duration = Duration::from_mins(30);

#[derive(Debug, PartialEq)]
pub enum Progress<T> {
    Running(String),
    Failed(String),
    Done(T),
}

impl<T> Progress<T> {
    /// Its result, or else itself, for the caller to return.
    pub fn done<U>(self) -> Result<T, Progress<U>> {
        match self {
            Self::Running(how) => Err(Progress::Running(how)),
            Self::Failed(why) => Err(Progress::Failed(why)),
            Self::Done(result) => Ok(result),
        }
    }
}

pub struct Session<'a> {
    pub config: &'a Config<'a>,
    pub observed: &'a Observed<'a>,
    /// The value of the label [`RUN`], and the name of restic's Secret.
    pub run: String,
    pub greeting: Greeting,
    /// When something last got done.
    pub since: Timestamp,
    server_ip: String,
}

pub fn run_of(verb: &str, identity: &str) -> String {
    format!("{verb}-{}", hash(&[identity]))
}

/// Deletes what the runs with this verb have made, except that of the identity `kept`.
pub fn sweep(decision: &mut Decision, observed: &Observed<'_>, verb: &str, kept: Option<&str>) {
    let kept = kept.map(|identity| run_of(verb, identity));
    let is_over = |run: &str| run.split('-').next() == Some(verb) && Some(run) != kept.as_deref();
    decision.prune(observed, |address, object| address.resource != POD && object.label(RUN).is_some_and(is_over));
}

/// Deletes what a run has made, except its PVCs.
pub fn close(decision: &mut Decision, observed: &Observed<'_>, run: &str) {
    decision.prune(observed, |at, object| ![POD, PVC].contains(&at.resource) && object.label(RUN) == Some(run));
}

/// The newest that is not on its way out.
fn pod_of(observed: &Observed<'_>, job: &Job) -> Option<Pod> {
    let is_its = |pod: &&Value| pod.controller().is_some_and(|owner| owner["uid"] == job.uid());
    let pods = observed.list_json::<Pod>().filter(is_its).filter_map(Pod::parse);
    pods.filter(|pod| !pod.is_terminating()).max_by_key(Kind::created)
}

/// Several can be asked for in one plan. One that cannot be read is asked for again in the next reconcile.
fn log<'a>(decision: &mut Decision, observed: &'a Observed<'_>, address: Address) -> Result<&'a Value, String> {
    match observed.read_json(address) {
        Ok(text) => text.ok_or_else(|| "its pod is gone".to_owned()),
        Err(ReadError::Failed(failure)) => Err(failure.to_string()),
        Err(ReadError::NotRead(query)) => {
            decision.reads.push(query);
            Err(String::new())
        }
    }
}

/// A log of one line of JSON arrives parsed.
fn json_lines(log: &Value) -> Vec<Value> {
    let parse = |text: &str| text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    log.as_str().map_or_else(|| vec![log.clone()], parse)
}

/// The keys for one Job's mutual TLS. The CA's own is not kept.
fn new_keys(now: Timestamp) -> Result<Keys, pki::Error> {
    let (mut ca, mut keys, none) = (Keys::default(), Keys::default(), Keys::default());
    ca.ensure_ca("ca", now)?;
    keys.issue(&Leaf::server("server", "ca", vec![SERVER_NAME.into()]), &ca, &none, now, YEAR)?;
    keys.issue(&Leaf::client("client", "ca", CONTAINER, None), &ca, &none, now, YEAR)?;
    keys.set("ca.crt", ca.get("ca.crt"));
    keys.ensure_random("secret");
    Ok(keys)
}

impl<'a> Session<'a> {
    /// It is done once restic can use the repository. `file` is the backup's.
    pub fn open(
        decision: &mut Decision,
        (config, observed): (&'a Config<'a>, &'a Observed<'a>),
        (verb, identity): (&str, &str),
        (place, file): (&Place, &str),
        access: Access,
    ) -> Result<Progress<Self>, ReadError> {
        let (run, named) = (run_of(verb, identity), backup_job::key(config, verb, identity));
        let key = if place.folder.is_some() { config.names.at_operator(&named) } else { named.clone() };
        let own_keys = restic::keys_of(&key);
        decision.is_busy = true;
        let mut first = Vec::new();
        if !observed.has::<Secret>(&own_keys) {
            let Ok(keys) = new_keys(observed.now) else { return Ok(Progress::Failed("no key can be made".into())) };
            first.push(Write::create(&secret(restic::metadata(config, &run, own_keys.clone()), &keys)));
        }
        let policies = restic::policies(config, &run, &key).into_iter().filter(|_| !config.class.network.unisolated);
        first.extend(policies.filter(|one| !observed.has::<NetworkPolicy>(&one.key())).map(|one| Write::create(&one)));
        let serve = Serve { run: run.clone(), cluster: config.names.key.to_string(), access };
        let task = place.task(Step::Serve(serve), file);
        let how = match backup_job::run(decision, config, observed, (&named, &task), first)? {
            JobState::Failed(why) => return Ok(Progress::Failed(why)),
            JobState::Running(how) => how,
            JobState::Creating | JobState::Done(_) => String::new(),
        };
        let Some(job) = observed.get::<Job>(&key) else { return Ok(Progress::Running(how)) };
        let (since, shared) = (job.created().unwrap_or(observed.now), config.names.in_workloads(&run));
        let waiting = |how| {
            let is_stuck = since + PENDING_FOR < observed.now && !observed.has::<Secret>(&shared);
            Ok(if is_stuck { Progress::Failed(how) } else { Progress::Running(how) })
        };
        let Some(pod) = pod_of(observed, &job).filter(|pod| pod.phase() == Some("Running")) else {
            return waiting(how);
        };
        let lines = match log(decision, observed, pod.address().part("log?container=transfer&limitBytes=262144")) {
            Ok(text) => json_lines(text),
            Err(why) => return waiting(why),
        };
        let greeting = lines.into_iter().find_map(|line| serde_json::from_value::<Greeting>(line).ok());
        let Some((greeting, server_ip)) = greeting.zip(pod.ip().map(str::to_owned)) else { return waiting(how) };
        let session = Self { config, observed, run, greeting, since, server_ip };
        let ready = session.share_keys(decision, &observed.keys(&own_keys));
        Ok(ready.done().map_or_else(|unready| unready, |()| Progress::Done(session)))
    }

    fn share_keys(&self, decision: &mut Decision, own: &Keys) -> Progress<()> {
        let (key, mut keys) = (self.config.names.in_workloads(&self.run), Keys::default());
        if self.observed.has::<Secret>(&key) {
            return Progress::Done(());
        }
        let Some(password) = self.greeting.password(own.get("secret")) else {
            return Progress::Failed("the Secret of the Job that serves the repository was changed".into());
        };
        keys.set("password", password);
        keys.set("ca.crt", own.get("ca.crt"));
        keys.set("client.pem", [own.get("client.crt"), own.get("client.key")].concat());
        self.create(decision, Write::create(&secret(restic::metadata(self.config, &self.run, key), &keys)))
    }

    /// Where the objects for one part of the run are.
    pub fn key(&self, part: &str) -> Key {
        self.config.names.in_workloads(&format!("{}-{}", self.run, hash(&[part])))
    }

    pub fn create<T>(&self, decision: &mut Decision, write: Write) -> Progress<T> {
        let creating = format!("{} is being created", write.address);
        match decision.try_write(self.observed, [write]) {
            Some(failure) => self.held_up(failure.to_string(), self.since, REFUSED_FOR),
            None => Progress::Running(creating),
        }
    }

    /// While another restic is at work, this one may be waiting for its share of a quota or a node.
    fn held_up<T>(&self, why: String, since: Timestamp, patience: Duration) -> Progress<T> {
        let is_at_work = |pod: &Value| {
            pod.namespace() == self.config.names.id.as_str()
                && pod.label(RUN) == Some(self.run.as_str())
                && pod.text("status.phase") == "Running"
        };
        let is_late = since.max(self.since) + patience < self.observed.now;
        if is_late && !self.observed.list_json::<Pod>().any(is_at_work) {
            Progress::Failed(why)
        } else {
            Progress::Running(why)
        }
    }

    /// Runs restic, once for each `part`.
    pub fn restic(&self, decision: &mut Decision, part: &str, restic: Restic) -> Result<Progress<()>, ReadError> {
        let (Self { config, observed, .. }, key) = (self, self.key(part));
        let Some(job) = observed.get::<Job>(&key) else {
            let job = restic::job(config, &self.run, key, &self.server_ip, restic);
            return Ok(self.create(decision, Write::create(&job)));
        };
        let (pod, created) = (pod_of(observed, &job), job.created().unwrap_or(observed.now));
        let at_work = Progress::Running(format!("the Job {key} is at work"));
        let mut conditions = job.status.iter().flat_map(|status| &status.conditions).flatten();
        let failed = conditions.find(|condition| condition.type_ == "Failed" && condition.status == "True");
        Ok(match pod {
            Some(pod) if pod.has_succeeded() => Progress::Done(()),
            // Its server has moved, or its result was removed before it was read.
            _ if job.annotation(SERVER_IP) != Some(self.server_ip.as_str())
                || pod.is_none() && job.status.as_ref().is_some_and(|status| status.completion_time.is_some()) =>
            {
                decision.write(observed, [Write::delete(&job, None)]);
                at_work
            }
            _ if failed.is_some() => {
                let why = pod.as_ref().and_then(failure).or_else(|| failed?.message.clone());
                Progress::Failed(format!("restic failed: {:.1000}", why.unwrap_or_default()))
            }
            Some(pod) if pod.phase() == Some("Pending") => {
                let why = format!("the pod {} is pending: {}", pod.key(), pod.problem().message);
                self.held_up(why, pod.created().unwrap_or(created), PENDING_FOR)
            }
            None if created + REFUSED_FOR < observed.now => {
                let fields = format!("involvedObject.uid={},reason=FailedCreate", job.uid());
                let query = Query::List { resource: EVENT, namespace: key.namespace, labels: String::new(), fields };
                match observed.history.answer(query)?.last() {
                    Some(event) => self.held_up(event.text("message").to_owned(), created, REFUSED_FOR),
                    None => at_work,
                }
            }
            _ => at_work,
        })
    }

    /// The last thing that `restic --json` has said.
    pub fn report(&self, decision: &mut Decision, part: &str) -> Option<Value> {
        let pod = pod_of(self.observed, &self.observed.get(&self.key(part))?)?;
        let address = pod.address().part("log?container=restic&tailLines=10&limitBytes=262144");
        let lines = json_lines(log(decision, self.observed, address).ok()?);
        lines.into_iter().rfind(|line| ["status", "summary"].contains(&line.text("message_type")))
    }
}
