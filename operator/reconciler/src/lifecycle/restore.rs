//! Decides whether a request to restore is carried out, and sees that it is only once. Nothing is stopped until then.

mod attempt;
pub mod held;
mod volumes;

use std::time::Duration;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Namespace;
use serde_json::json;
use sublet_backup::{Origin, Payload, PrefixStep, Step};
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::Key;
use sublet_core::sleep::State;
use sublet_crds::{BackupDestination, BackupRestore, Conditions};

use self::attempt::{ASK_AGAIN, Attempt};
use super::backup;
use super::backup_job::{self, JobState};
use super::encryption::is_rotating;
use super::volume_data::{self, Progress, Source};
use crate::condition::{Condition, RESTORED, has_reason};
use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::observe::Observed;
use crate::records::{RestoreAttempt, RestoreRecord, RestoreRequest, RestoreStage, Saved};
use crate::resolve::Config;
use crate::versions::minor;

/// A restore that waited longer would take its author by surprise.
const LONGEST_WAIT: Duration = Duration::from_hours(1);

struct Restore<'a> {
    config: &'a Config<'a>,
    observed: &'a Observed<'a>,
    workloads: &'a Namespace,
    record: RestoreRecord,
    decision: Decision,
    /// The Job that is to stay.
    job: Option<Key>,
}

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let Some(workloads) = &observed.workloads else { return Ok(Decision::default()) };
    let (record, request) = (observed.restore(), RestoreRequest::of(config.spec));
    let mut restore =
        Restore { config, observed, workloads, record: record.clone(), decision: Decision::default(), job: None };
    let had_stopped = has_reason(config.cluster, RESTORED, &[Reason::Stopping, Reason::Replacing]);
    let stopped_at = config.cluster.condition(RESTORED).map(|restored| restored.last_transition_time.0);
    let id = request.as_ref().map(RestoreRequest::id);
    // A refusal or a failure is final. Else a restore would destroy data long after it was asked for, when its obstacle
    // went.
    let refusal = record.refused.clone().filter(|(refused, _)| Some(refused) == id.as_ref()).map(|(_, why)| why);
    let asked = record.attempt.as_ref().map(|attempt| &attempt.request).or(request.as_ref());
    let (file, has_begun) = (asked.map(|asked| record.source(asked).file.clone()), record.attempt.is_some());
    let cause = match (&record.attempt, request) {
        (Some(attempt), _) => {
            let (decision, job) = (&mut restore.decision, &mut restore.job);
            Some(Attempt { config, observed, workloads, record: &record, progress: attempt, decision, job }.advance()?)
        }
        _ if refusal.is_some() => refusal,
        (None, Some(request)) if request.id() == record.done => Some(restored(&request, &record)),
        _ if had_stopped && record.restored_at < stopped_at => {
            Some(Reason::Withdrawn.because("the request was changed before it was carried out"))
        }
        (None, Some(request)) => Some(restore.verify_once(&request)?),
        (None, None) if record.done.is_empty() && record.refused.is_none() => None,
        (None, None) => {
            restore
                .decision
                .write(observed, [RestoreRecord { done: String::new(), refused: None, ..record }.write(workloads)]);
            None
        }
    };
    let Restore { mut decision, job, .. } = restore;
    backup_job::prune(&mut decision, observed, &["verify", "restore"], job.as_ref());
    let file = file.filter(|_| has_begun || cause.as_ref().is_some_and(|cause| cause.reason == Reason::Verifying));
    volume_data::sweep(&mut decision, observed, volume_data::RESTORE, file.as_deref());
    if let Some(file) = file.filter(|_| has_begun) {
        volume_data::finish(&mut decision, observed, &file);
    }
    decision.conditions.extend(cause.map(|cause| Condition::new(RESTORED, cause.reason == Reason::Restored, cause)));
    Ok(decision)
}

fn restored(request: &RestoreRequest, record: &RestoreRecord) -> Problem {
    let source = match request.from_member {
        Some(member) => format!("of etcd's member {member}"),
        None if request.undo => "from before the last restore".into(),
        None => format!("of {}", request.file),
    };
    let undo = match &record.saved {
        Some(Saved::File(saved)) => format!(
            " The objects that were replaced are saved in {}: `sublet restore --undo`, or spec.backups.restore.undo, \
             brings them back.",
            saved.file
        ),
        Some(Saved::Nothing(why)) => format!(" This cannot be undone. Nothing was saved first, because {why}."),
        None => String::new(),
    };
    let data = record.volumes.map_or_else(
        || "The data in PVs was not restored".to_owned(),
        |count| {
            let pvcs = if count == 1 { "one PVC".to_owned() } else { format!("{count} PVCs") };
            format!("So is the data of {pvcs}, and no earlier volume was overwritten. As for the others")
        },
    );
    let message = format!(
        "The objects are those {source}. {data}: a PVC whose PV this tenant \
         still has is attached to it as it is now, and any other is Lost.{undo}"
    );
    Reason::Restored.because(message)
}

fn refused(why: impl Into<String>) -> Problem {
    Reason::BackupRefused.because(why)
}

/// etcd's data can be read by the minor version that wrote it, and by the next.
fn misfit(origin: &Origin, version: &str) -> Option<String> {
    let written = minor(&origin.version);
    (!(written..=written.saturating_add(1)).contains(&minor(version))).then(|| {
        format!(
            "the backup is of Kubernetes {0:.20}, which {version} cannot take up: use a VirtualCluster with spec.version {0:.20}",
            origin.version
        )
    })
}

/// An etcd cannot read the data of a newer one, though etcdutl restores it.
fn etcd_misfit(origin: &Origin, present: Option<u32>) -> Option<String> {
    let (written, present) = origin.etcd_minor.zip(present).filter(|(written, present)| written > present)?;
    Some(format!(
        "the backup is of etcd 3.{written}, and this tenant runs 3.{present}: edit spec.version to upgrade it first"
    ))
}

fn payload_misfit(payload: Payload, is_external: bool) -> Option<&'static str> {
    match (payload, is_external) {
        (Payload::Snapshot, true) => Some(
            "the backup is a snapshot of a tenant's own etcd, and this tenant is in an external etcd: use a \
             VirtualCluster without storage.external",
        ),
        (Payload::Keys, false) => Some(
            "the backup is of a tenant in an external etcd, and this tenant has its own: use a VirtualCluster with \
             storage.external",
        ),
        _ => None,
    }
}

impl Restore<'_> {
    fn verify_once(&mut self, request: &RestoreRequest) -> Result<Problem, ReadError> {
        let storage = &self.config.spec.control_plane.storage;
        let mut cause = if storage.ephemeral {
            Reason::Unsupported.because("an ephemeral etcd cannot be restored")
        } else if storage.external && request.from_member.is_some() {
            Reason::Unsupported.because("only its admin can recover an external etcd from a member")
        } else if !storage.external && self.observed.pvcs().is_empty() {
            Reason::Verifying.because("etcd has no PVC yet")
        } else if let Some(member) = request.from_member {
            self.verify_member(request, member)
        } else {
            self.verify_file(request)?
        };
        if cause.reason != Reason::Verifying {
            cause.message = format!("{}. Nothing was changed. {ASK_AGAIN}", cause.message);
            let record = RestoreRecord { refused: Some((request.id(), cause.clone())), ..self.record.clone() };
            self.decision.write(self.observed, [record.write(self.workloads)]);
        }
        Ok(cause)
    }

    /// It changes no key, so it does not wait for a rotation, which could not finish without a quorum.
    fn verify_member(&mut self, request: &RestoreRequest, member: usize) -> Problem {
        let plane = &self.observed.control_plane;
        if State::current(self.config.cluster).is_resting() {
            return refused("the tenant is asleep, so etcd may have its quorum: wake it first");
        } else if plane.serving() * 2 > plane.replicas.len() {
            return refused("etcd has its quorum, and the operator replaces a member that has failed");
        } else if !volumes::members_with_data(self.observed).contains(&member) {
            return refused(format!("etcd has no member {member} with a bound PVC"));
        }
        let saved = Saved::Nothing("the objects are those that this member had".into());
        self.begin(request, "", RestoreStage::Check(member), saved)
    }

    fn verify_file(&mut self, request: &RestoreRequest) -> Result<Problem, ReadError> {
        let Self { config, observed, .. } = *self;
        let source = self.record.source(request).clone();
        if source.file.is_empty() {
            return Ok(refused(match &self.record.saved {
                Some(Saved::Nothing(why)) => format!("nothing was saved before the last restore, because {why}"),
                _ => "nothing was saved before any restore of this tenant".into(),
            }));
        }
        let key = backup_job::key(config, "verify", &json!(source).to_string());
        let step = backup_job::external(config, observed, PrefixStep::VerifyKeys).unwrap_or(Step::Verify);
        let place = match config.place(Some(&source.destination), &source.file) {
            Ok(place) => place,
            Err(why) => return Ok(refused(why)),
        };
        let task = place.task(step, &source.file);
        self.job = Some(key.clone());
        let outcome = match backup_job::run(&mut self.decision, config, observed, (&key, &task), Vec::new())? {
            JobState::Creating => return Ok(Reason::Verifying.because("")),
            JobState::Running(how) => return Ok(Reason::Verifying.because(how)),
            JobState::Failed(why) => return Ok(refused(why)),
            JobState::Done(outcome) => outcome,
        };
        let (origin, versions) = (&outcome.origin, &config.versions);
        let is_external = config.external_etcd().is_some();
        let version = if config.rolled_back().is_some() { &config.in_use.0 } else { &versions.kubernetes };
        let has_waited = observed
            .get::<Job>(&key)
            .or_else(|| observed.get(&config.names.at_operator(&key)))
            .as_ref()
            .and_then(Kind::created)
            .is_some_and(|since| since + LONGEST_WAIT < observed.now);
        if let Some(why) = payload_misfit(outcome.payload, is_external) {
            return Ok(refused(why));
        } else if let Some(why) = misfit(origin, version).or_else(|| etcd_misfit(origin, versions.etcd_minor())) {
            return Ok(refused(why));
        } else if volumes::is_out_of_reach(observed, &source.destination, 0)? {
            return Ok(refused(
                "no node can mount both the backups' PVC and etcd's; copy the file to another PVC in etcd's zone",
            ));
        } else if backup::is_running(config, observed) {
            return Ok(Reason::Verifying.because("a backup that is under way goes first"));
        } else if is_rotating(observed) && has_waited {
            return Ok(refused("the rotation of the key that encrypts Secrets has not finished within an hour"));
        } else if is_rotating(observed) {
            return Ok(Reason::Verifying.because("the rotation of the key that encrypts Secrets goes first"));
        }
        if let Some(asked) = self.with_volumes().filter(|_| outcome.volumes > 0) {
            let source = Source { place: &place, file: &source.file, storage_classes: &asked.storage_classes };
            match volume_data::fill(&mut self.decision, config, observed, &source)? {
                Progress::Running(how) => return Ok(Reason::Verifying.because(how)),
                Progress::Failed(why) => return Ok(refused(why)),
                Progress::Done(()) => {}
            }
        }
        let members = if is_external { vec![0] } else { volumes::members_with_data(observed) };
        let (stage, saved) = match members.split_first() {
            _ if request.skip_save => (RestoreStage::Prepare, Saved::Nothing("skipSave was set".into())),
            None => (RestoreStage::Prepare, Saved::Nothing("etcd had no bound PVC".into())),
            Some((&member, others)) => {
                // The file's destination may be another tenant's, or only be readable.
                let destination = config.backups.destination.clone();
                let of_class = config.class.backups.destination.as_ref().map(|_| BackupDestination::default());
                let destination = destination.or(of_class).unwrap_or(source.destination);
                if let Some(why) = volumes::obstacle_to_saving(observed, &destination, member)? {
                    return Ok(refused(why));
                }
                let (Key { namespace, name }, time) = (&config.names.key, observed.now.strftime("%Y%m%dT%H%M%SZ"));
                let file = format!("{namespace}_{name}_{time}_before-restore.sublet");
                let saved = RestoreRequest { file, destination, ..RestoreRequest::default() };
                (RestoreStage::Save { member, others: others.to_vec() }, Saved::File(Box::new(saved)))
            }
        };
        Ok(self.begin(request, &outcome.checksum, stage, saved))
    }

    /// The request, unless it is for objects alone.
    fn with_volumes(&self) -> Option<BackupRestore> {
        self.config.spec.backups.restore.clone().filter(|restore| restore.skip_volumes != Some(true))
    }

    /// Records the attempt, which stops the tenant.
    fn begin(&mut self, request: &RestoreRequest, checksum: &str, stage: RestoreStage, saved: Saved) -> Problem {
        let filled =
            self.with_volumes().map(|_| volume_data::waiting(self.observed, &self.record.source(request).file));
        let attempt = Some(RestoreAttempt {
            volumes: filled.filter(|count| *count > 0),
            request: request.clone(),
            checksum: format!("{checksum:.64}"),
            began: self.observed.now,
            stage,
            had_job: false,
            first_volume: volumes::first_volume(self.observed),
            saved: Some(saved),
        });
        let record = RestoreRecord { attempt, refused: None, ..self.record.clone() };
        self.decision.write(self.observed, [record.write(self.workloads)]);
        Reason::Verifying.because("the request has passed its checks")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_fits_its_own_minor_version_and_the_next() {
        let origin = Origin { version: "1.33.4".into(), ..Origin::default() };
        let fits = ["1.32.9", "1.33.0", "1.34.3", "1.35.0"].map(|version| misfit(&origin, version).is_none());
        assert_eq!(fits, [false, true, true, false]);
    }

    #[test]
    fn a_backup_of_a_newer_etcd_does_not_fit() {
        let fits = [None, Some(5), Some(6), Some(7)]
            .map(|etcd_minor| etcd_misfit(&Origin { etcd_minor, ..Origin::default() }, Some(6)).is_none());
        assert_eq!(fits, [true, true, true, false]);
    }
}
