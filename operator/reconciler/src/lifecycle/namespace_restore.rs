//! Restores one namespace of a backup, once: a Job checks the request, its volumes are filled, and another Job creates
//! the objects.
//!
//! The tenant keeps running, and the namespace must not exist. So a request that is carried out late destroys nothing.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sublet_backup::{NamespaceRestore, Outcome, Step};
use sublet_core::names::{self, hash};
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::Key;
use sublet_crds::{BackupNamespaceRestore, Conditions};

use super::backup_job::{self, JobState};
use super::volume_data::{self, Progress, Source};
use crate::condition::{CONTROL_PLANE_READY, Condition};
use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::BACKUP;
use crate::observe::Observed;
use crate::pods::PodExt;
use crate::resolve::Config;
use crate::write::Write;

const CONDITION: &str = "NamespaceRestored";
/// Annotation on the workload namespace, with the [`Record`].
const RECORD: &str = "sublet.dev/namespace-restore";
/// The label that a Job gives its pods.
const JOB_NAME: &str = "batch.kubernetes.io/job-name";
const VERB: &str = "extract";
const ASK_AGAIN: &str = "To ask again, run `sublet restore`, or remove spec.backups.restoreNamespace and add it again";

/// This is a stored format.
#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Record {
    /// Identifies the request.
    id: String,
    /// The file's, once the request has passed its check.
    checksum: Option<String>,
    /// Whether the file has volumes that are yet to be filled.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_filling: bool,
    /// Once it is over.
    result: Option<Problem>,
}

fn target(request: &BackupNamespaceRestore) -> &String {
    request.as_name.as_ref().unwrap_or(&request.name)
}

fn recorded(observed: &Observed<'_>) -> Option<Record> {
    serde_json::from_str(observed.workloads.as_ref()?.annotation(RECORD)?).ok()
}

/// The spec's request, and how far it has got.
fn current<'a>(observed: &'a Observed<'_>) -> Option<(&'a BackupNamespaceRestore, Record)> {
    let request = observed.cluster.spec.backups.restore_namespace.as_ref()?;
    let id = hash(&[&request.file, &request.name, target(request)]);
    Some((request, recorded(observed).filter(|record| record.id == id).unwrap_or(Record { id, ..Record::default() })))
}

/// Why the tenant has to be awake, if it has.
pub fn under_way(observed: &Observed<'_>) -> Option<String> {
    let (request, _) = current(observed).filter(|(_, record)| record.result.is_none())?;
    Some(format!("the restore of the namespace {} has not finished", target(request)))
}

fn job_key(config: &Config<'_>, record: &Record) -> Key {
    backup_job::key(config, VERB, &json!([record.id, record.checksum]).to_string())
}

/// Whether the Job of this key may still create objects, even if it was deleted.
fn has_pod(observed: &Observed<'_>, key: &Key) -> bool {
    let jobs = [key.name.clone(), observed.names.at_operator(key).name];
    let mut running = observed.pods(BACKUP).into_iter().filter(|pod| !pod.is_finished());
    running.any(|pod| jobs.iter().any(|job| pod.label(JOB_NAME) == Some(job.as_str())))
}

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let (mut decision, mut job, mut next) = (Decision::default(), None, None);
    let Some(workloads) = &observed.workloads else { return Ok(decision) };
    // The request that may have put volumes on the host.
    let open = recorded(observed).filter(|record| record.checksum.is_some() && record.result.is_none());
    let asked = current(observed);
    let withdrawn = open.as_ref().filter(|open| asked.as_ref().is_none_or(|(_, record)| record.id != open.id));
    // A PVC that it created after its volume was deleted would get an empty disk.
    if withdrawn.is_some_and(|record| has_pod(observed, &job_key(config, record))) {
        let cause = Reason::Verifying.because("the Job of the earlier request is stopping");
        decision.conditions.extend(asked.map(|_| Condition::new(CONDITION, false, cause)));
        decision.is_busy = true;
        backup_job::prune(&mut decision, observed, &[VERB], None);
        return Ok(decision);
    }
    if let Some((request, mut record)) = asked {
        let cause = if let Some(result) = record.result.clone() {
            result
        } else {
            let key = job_key(config, &record);
            advance(&mut decision, config, observed, (job.insert(key), request), &mut record)?
        };
        decision.conditions.push(Condition::new(CONDITION, cause.reason == Reason::Restored, cause));
        next = Some(record);
    }
    if !next.as_ref().is_some_and(|record| record.is_filling && record.result.is_none()) {
        volume_data::sweep(&mut decision, observed, volume_data::NAMESPACE, None);
    }
    // A restore of the whole tenant waits, with the API down, for these Jobs to end.
    if observed.restore().attempt.is_some() {
        volume_data::interrupt_namespace(&mut decision, observed);
        job = None;
    }
    if next != recorded(observed) {
        let mut writes = Vec::new();
        if withdrawn.is_some() || open.is_some() && next.as_ref().is_some_and(|record| record.result.is_some()) {
            let copies: Vec<PersistentVolumeClaim> = observed.read_list(config.names.id.as_str(), names::NAMESPACE)?;
            writes = volume_data::abandon(&copies);
        }
        let annotations = json!({RECORD: next.map(|record| json!(record).to_string())});
        writes.push(Write::patch_version(workloads, json!({"metadata": {"annotations": annotations}})));
        decision.write(observed, writes);
    }
    backup_job::prune(&mut decision, observed, &[VERB], job.as_ref());
    Ok(decision)
}

fn advance(
    decision: &mut Decision,
    config: &Config<'_>,
    observed: &Observed<'_>,
    (key, request): (&Key, &BackupNamespaceRestore),
    record: &mut Record,
) -> Result<Problem, ReadError> {
    let is_checked = record.checksum.is_some();
    let busy = if is_checked && !record.is_filling { Reason::Restoring } else { Reason::Verifying };
    let is_serving = observed.cluster.is_condition_true(CONTROL_PLANE_READY) && observed.restore().attempt.is_none();
    if !is_serving && !backup_job::exists(observed, key) {
        return Ok(busy.because("the tenant's control plane is not Ready"));
    }
    let step = Step::Namespace(NamespaceRestore {
        api: config.names.api_url(),
        from: request.name.clone(),
        to: target(request).clone(),
        storage_classes: request.storage_classes.clone(),
        checksum: record.checksum.clone(),
    });
    let state = match config.place(request.destination.as_ref().or(config.backups.destination.as_ref()), &request.file)
    {
        Ok(place) if record.is_filling => {
            let source = Source { place: &place, file: &request.file, storage_classes: &request.storage_classes };
            let names = (request.name.as_str(), target(request).as_str());
            match volume_data::restore_namespace(decision, config, observed, &source, names)? {
                Progress::Running(how) => JobState::Running(how),
                Progress::Failed(why) => JobState::Failed(why),
                Progress::Done(()) => {
                    record.is_filling = false;
                    JobState::Running("the new volumes are filled".into())
                }
            }
        }
        Ok(place) => backup_job::run(decision, config, observed, (key, &place.task(step, &request.file)), Vec::new())?,
        Err(why) => JobState::Failed(why),
    };
    let result = match state {
        JobState::Running(_) if is_checked && observed.restore().attempt.is_some() => {
            Reason::Failed.because(format!("a restore of the whole tenant has interrupted it. {ASK_AGAIN}"))
        }
        JobState::Creating => return Ok(busy.because("")),
        JobState::Running(how) => return Ok(busy.because(how)),
        JobState::Done(outcome) if !is_checked => {
            // A restored PVC would get the volume of an earlier PVC of its name, in place of the backup's data.
            let (id, labels) = (config.names.id.as_str(), format!("{}={}", names::NAMESPACE, target(request)));
            let earlier: Vec<PersistentVolumeClaim> =
                if outcome.volumes == 0 { Vec::new() } else { observed.read_list(id, &labels)? };
            if earlier.is_empty() {
                record.checksum = Some(format!("{:.64}", outcome.checksum));
                record.is_filling = outcome.volumes > 0;
                return Ok(busy.because("the request has passed its checks"));
            } else if earlier.iter().all(|copy| copy.is_terminating() || volume_data::is_unused(copy)) {
                decision.write(observed, volume_data::abandon(&earlier));
                decision.is_busy = true;
                return Ok(busy.because("the host is still deleting the PVCs of an earlier namespace of that name"));
            }
            refused(
                "the host keeps PVCs of an earlier namespace of that name: give another name, with --into or in `as`",
            )
        }
        JobState::Done(outcome) => restored(request, &outcome),
        JobState::Failed(why) if is_checked && !record.is_filling => Reason::Failed.because(format!(
            "{why}. If this created the namespace {}, it is not complete. {ASK_AGAIN}",
            target(request)
        )),
        JobState::Failed(why) => refused(&why),
    };
    Ok(record.result.insert(result).clone())
}

fn refused(why: &str) -> Problem {
    Reason::BackupRefused.because(format!("{why}. Nothing was changed. {ASK_AGAIN}"))
}

fn restored(request: &BackupNamespaceRestore, outcome: &Outcome) -> Problem {
    let BackupNamespaceRestore { name, file, .. } = request;
    let (to, count, notes) = (target(request), outcome.size, &outcome.warning);
    let message = format!("The namespace {to} has {count} objects of {name} in {file}. {notes:.1600}");
    if outcome.missing == 0 { Reason::Restored } else { Reason::PartlyRestored }.because(message.trim())
}
