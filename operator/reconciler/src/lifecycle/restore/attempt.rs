//! Carries out a restore, with the tenant stopped: save the old data, prepare the new, swap them, and start one member.
//!
//! Before the swap, a failure or a withdrawal ends the attempt, and the tenant starts as it was. From then on only the
//! first member's PV can tell which data it has, so the swap is repeated until it is known to have succeeded. In an
//! external etcd the swap rewrites the tenant's prefix, which is of no use until that has succeeded.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, PersistentVolumeClaim};
use serde_json::json;
use sublet_backup::{Outcome, PrefixStep, Step, Task};
use sublet_core::json::difference;
use sublet_core::names;
use sublet_core::reason::Reason;
use sublet_core::report::{Problem, Report};
use sublet_core::resource::{CONFIG_MAP, Key, SECRET};
use sublet_crds::BackupDestination;
use sublet_runtime::epoch;

use super::volumes::{self, SKIP_SAVE};
use crate::control_plane::{MAX_REPLICAS, members_data};
use crate::decision::Decision;
use crate::encryption::{KEY, RETIRED, replace_key};
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::lifecycle::backup_job::{self, JobState};
use crate::lifecycle::volume_data;
use crate::names::{BACKUP, CONTROL_PLANE, SYNCER};
use crate::observe::Observed;
use crate::pods::PodExt;
use crate::records::{RestoreAttempt, RestoreRecord, RestoreRequest, RestoreStage, Saved};
use crate::resolve::Config;
use crate::resources::configuration::DATA;
use crate::write::{Query, Write};

pub const ASK_AGAIN: &str = "To ask again, run `sublet restore`, or remove spec.backups.restore and add it again";

pub struct Attempt<'a> {
    pub config: &'a Config<'a>,
    pub observed: &'a Observed<'a>,
    pub workloads: &'a Namespace,
    pub record: &'a RestoreRecord,
    /// The record's attempt.
    pub progress: &'a RestoreAttempt,
    pub decision: &'a mut Decision,
    /// The Job that is to stay.
    pub job: &'a mut Option<Key>,
}

fn replacing(how: impl Into<String>) -> Problem {
    Reason::Replacing.because(how)
}

fn being_replaced(pvc: &Key) -> Problem {
    replacing(format!("the PVC {} is being replaced", pvc.name))
}

fn have_ended(observed: &Observed<'_>, component: &str) -> bool {
    observed.pods(component).iter().all(PodExt::is_finished)
}

/// The pod of a Job that was deleted may still be writing to a PV, so it counts too.
fn is_stopped(observed: &Observed<'_>) -> bool {
    let plane = &observed.control_plane;
    plane.set.is_some()
        && plane.replicas.is_empty()
        && plane.is_observed()
        && observed.is_syncer_scaled_down()
        && [BACKUP, CONTROL_PLANE, SYNCER].into_iter().all(|component| have_ended(observed, component))
}

/// The restored etcd knows nothing of the PVCs made since, and their copies must not be deleted for that.
fn mark_copies(observed: &Observed<'_>) -> Result<Vec<Write>, ReadError> {
    let mut marks = Vec::new();
    for resource in epoch::RESOURCES {
        let query = Query::list(resource, observed.names.id.as_str(), names::NAMESPACE);
        let copies = match observed.history.answer(query) {
            Err(ReadError::Failed(failure)) if failure.is_not_found() => continue,
            copies => copies?,
        };
        marks.extend(copies.iter().filter_map(|copy| Some(Write::patch(resource.of(copy), epoch::mark(copy)?))));
    }
    Ok(marks)
}

/// Gives the API server the backup's encryption key, and the syncer its etcd's identity. `None` without the key.
fn adopt(observed: &Observed<'_>, outcome: &Outcome) -> Option<[Write; 2]> {
    let (names, mut cas) = (&observed.names, observed.keys(&observed.names.cas()));
    let key = outcome.store_key(cas.get(KEY))?;
    replace_key(&mut cas, key);
    let retired = Some(cas.base64(RETIRED)).filter(|keys| !keys.is_empty());
    let report = Report { store: outcome.origin.store.clone(), ..observed.report.clone() };
    Some([
        Write::patch(SECRET.keyed(&names.cas()), json!({"data": {KEY: cas.base64(KEY), RETIRED: retired}})),
        Write::patch(CONFIG_MAP.keyed(&names.report()), report.data()),
    ])
}

/// The restored etcd has one member, and etcd's maintenance adds the others as it does to a new tenant. It may have the
/// cluster ID of the old one, so no old member must ever start. The size goes first, or their PVCs would come back.
fn forget_other_members(observed: &Observed<'_>) -> Vec<Write> {
    let names = &observed.names;
    let size = observed.get::<ConfigMap>(&names.members()).and_then(|members| {
        let change = difference(&json!(members.data), &json!(members_data(1, None)))?;
        Some(Write::patch_version(&members, json!({"data": change})))
    });
    let others = (1..MAX_REPLICAS).filter_map(|member| observed.get::<PersistentVolumeClaim>(&names.pvc(member)));
    size.into_iter().chain(others.flat_map(|pvc| Write::discard(&pvc))).collect()
}

impl Attempt<'_> {
    pub fn advance(&mut self) -> Result<Problem, ReadError> {
        let (config, observed, progress) = (self.config, self.observed, self.progress);
        let is_swapping = matches!(progress.stage, RestoreStage::Swap(_));
        if is_swapping {
            if let Some(cause) = self.loss_of_new_data()? {
                return Ok(cause);
            }
        } else if RestoreRequest::of(config.spec).as_ref() != Some(&progress.request) {
            if have_ended(observed, BACKUP) {
                self.write(&RestoreRecord { attempt: None, ..self.record.clone() });
            }
            return Ok(Reason::Stopping.because("the request was changed, and its Job is stopping"));
        }
        let (key, task) = self.task();
        *self.job = Some(key.clone());
        let task = match self.placed(task) {
            Ok(task) => task,
            Err(why) if is_swapping => return Ok(replacing(why)),
            Err(why) => return Ok(self.fail(&why)),
        };
        let (has_job, mut first) = (backup_job::exists(observed, &key), vec![self.fence()]);
        if !has_job {
            if let Some(cause) = self.obstacle(&key, &task)? {
                return Ok(cause);
            } else if is_swapping {
                first.extend(mark_copies(observed)?);
            }
        }
        Ok(match backup_job::run(self.decision, config, observed, (&key, &task), first)? {
            JobState::Creating => replacing(""),
            JobState::Running(how) => {
                if has_job && !progress.had_job {
                    self.note(RestoreAttempt { had_job: true, ..progress.clone() });
                }
                replacing(how)
            }
            JobState::Failed(why) if is_swapping => {
                *self.job = None;
                replacing(why)
            }
            JobState::Failed(why) if matches!(progress.stage, RestoreStage::Save { .. }) => {
                self.fail(&format!("the present objects could not be saved: {why}. {SKIP_SAVE}"))
            }
            JobState::Failed(why) => self.fail(&why),
            JobState::Done(outcome) => match self.install_volumes()? {
                Some(how) => replacing(how),
                None => self.conclude_stage(outcome),
            },
        })
    }

    /// Once etcd's data is replaced. Returns what is left to do.
    fn install_volumes(&mut self) -> Result<Option<String>, ReadError> {
        let progress = self.progress;
        if progress.volumes.is_none() || !matches!(progress.stage, RestoreStage::Swap(_)) {
            return Ok(None);
        }
        let replaced = match &progress.saved {
            Some(Saved::File(saved)) => saved.file.clone(),
            _ => progress.began.to_string(),
        };
        let file = &self.record.source(&progress.request).file;
        volume_data::install(self.decision, self.config, self.observed, file, Some(&replaced))
    }

    fn is_external(&self) -> bool {
        self.config.external_etcd().is_some()
    }

    /// A deleted PVC's successor may have the same PV, so only that successor can tell. It is read from the API server,
    /// since a cache that lags must not end an attempt whose swap may have happened.
    fn loss_of_new_data(&mut self) -> Result<Option<Problem>, ReadError> {
        if self.is_external() {
            return Ok(None);
        }
        let key = self.observed.names.pvc(0);
        Ok(match self.observed.read::<PersistentVolumeClaim>(&key)?.filter(|pvc| !pvc.is_terminating()) {
            None => Some(being_replaced(&key)),
            Some(pvc) if volumes::identity(&pvc) == self.progress.first_volume && !volumes::is_lost(&pvc) => None,
            Some(_) => Some(self.fail(&format!("the PVC {} has lost the PV with the new data", key.name))),
        })
    }

    /// The stage's Job, and what it does.
    fn task(&self) -> (Key, Task) {
        let (progress, volume) = (self.progress, DATA.to_owned());
        let source = self.record.source(&progress.request);
        let with = |step, request: &RestoreRequest| Task {
            destination: request.destination.clone(),
            file: request.file.clone(),
            ..Task::without_file(step)
        };
        let (suffix, task) = match (&progress.stage, source.from_member) {
            (RestoreStage::Save { member, .. }, _) => {
                let step = Step::SaveMember { member: *member, origin: backup_job::origin(self.config, self.observed) };
                let task = match &progress.saved {
                    Some(Saved::File(saved)) => with(step, saved.as_ref()),
                    // No attempt is recorded so, and a Job without a destination fails.
                    _ => with(step, &RestoreRequest::default()),
                };
                (format!(" save {member}"), task)
            }
            (RestoreStage::Check(member), _) => (" check".into(), with(Step::CheckMember { member: *member }, source)),
            (RestoreStage::Prepare, Some(member)) => (String::new(), with(Step::CopyMember { member, volume }, source)),
            (RestoreStage::Prepare, None) => {
                (String::new(), with(Step::Fetch { volume, checksum: progress.checksum.clone() }, source))
            }
            (RestoreStage::Swap(_), _) => {
                // For its pull secrets. The swap depends on nothing else of the destination.
                let service_account_name = source.destination.service_account_name.clone();
                let destination = BackupDestination { service_account_name, ..BackupDestination::default() };
                (" swap".into(), Task { destination, ..Task::without_file(Step::Swap { volume }) })
            }
        };
        let task = self.external_task(&task).unwrap_or(task);
        (backup_job::key(self.config, "restore", &format!("{}{suffix}", progress.began)), task)
    }

    /// A file that has no destination is at the class's.
    fn placed(&self, task: Task) -> Result<Task, String> {
        if task.file.is_empty() {
            return Ok(task);
        }
        Ok(self.config.place(Some(&task.destination), &task.file)?.task(task.step, &task.file))
    }

    /// What takes the place of `task` in an external etcd.
    fn external_task(&self, task: &Task) -> Option<Task> {
        let (checksum, mut task) = (self.progress.checksum.clone(), task.clone());
        let step = match &task.step {
            Step::SaveMember { origin, .. } => PrefixStep::SaveKeys { origin: origin.clone(), expire: Vec::new() },
            Step::Fetch { .. } => PrefixStep::FetchKeys { checksum },
            Step::Swap { .. } => {
                // This step cannot be given up, so the spec may name another place for its file. The checksum holds.
                let source = self.record.source(&self.progress.request);
                let asked = RestoreRequest::of(self.config.spec).filter(|asked| asked.file == source.file);
                let source = asked.unwrap_or_else(|| source.clone());
                (task.destination, task.file) = (source.destination, source.file);
                PrefixStep::WriteKeys { checksum }
            }
            _ => return None,
        };
        Some(Task { step: backup_job::external(self.config, self.observed, step)?, ..task })
    }

    /// Why the stage's Job, which no cache has, is not created now.
    fn obstacle(&mut self, key: &Key, task: &Task) -> Result<Option<Problem>, ReadError> {
        let (observed, progress) = (self.observed, self.progress);
        if progress.had_job && !matches!(progress.stage, RestoreStage::Swap(_)) {
            let is_at_operator =
                task.folder.is_some() && observed.read::<Job>(&observed.names.at_operator(key))?.is_some();
            return Ok(Some(if is_at_operator || observed.read::<Job>(key)?.is_some() {
                replacing("")
            } else {
                self.fail(&format!("the Job {} was deleted before its result was read", key.name))
            }));
        } else if !is_stopped(observed) {
            let how = "the control plane and the syncer are stopping; the tenant's pods keep running";
            return Ok(Some(Reason::Stopping.because(how)));
        }
        match &progress.stage {
            RestoreStage::Save { member, .. } => {
                Ok(volumes::obstacle_to_saving(observed, &task.destination, *member)?.map(|why| self.fail(&why)))
            }
            RestoreStage::Prepare if !self.is_external() => self.renew_first_pvc(),
            _ => Ok(None),
        }
    }

    /// Deletes the first member's PVC if the Job could not mount it, once at most. It is then created as any missing one
    /// is, and its PV is provisioned where the Job runs. By now the member to recover from has passed its check.
    fn renew_first_pvc(&mut self) -> Result<Option<Problem>, ReadError> {
        let (observed, progress, names) = (self.observed, self.progress, &self.observed.names);
        let waiting = being_replaced(&names.pvc(0));
        let Some(pvc) = volumes::first_pvc(observed).filter(|pvc| !pvc.is_terminating()) else {
            return Ok(Some(waiting));
        };
        let is_apart = match progress.request.from_member {
            Some(member) if member > 0 => volumes::are_apart(observed, &[names.pvc(0), names.pvc(member)])?,
            _ => false,
        };
        if volumes::identity(&pvc) != progress.first_volume || !is_apart && !volumes::is_lost(&pvc) {
            return Ok(None);
        }
        let writes = [self.fence()].into_iter().chain(Write::discard(&pvc));
        self.decision.write(observed, writes);
        Ok(Some(waiting))
    }

    fn conclude_stage(&mut self, outcome: Box<Outcome>) -> Problem {
        let (observed, progress) = (self.observed, self.progress);
        let first_volume = volumes::first_volume(observed);
        let mut next =
            RestoreAttempt { stage: RestoreStage::Prepare, had_job: false, first_volume, ..progress.clone() };
        match &progress.stage {
            RestoreStage::Save { others, .. } if outcome.checksum.is_empty() => match others.split_first() {
                Some((&member, others)) => next.stage = RestoreStage::Save { member, others: others.to_vec() },
                None if self.is_external() => {
                    next.saved = Some(Saved::Nothing("the external etcd had none of the tenant's objects".into()));
                }
                None => next.saved = Some(Saved::Nothing("etcd's PVs had none of the tenant's objects".into())),
            },
            RestoreStage::Save { .. } | RestoreStage::Check(_) => {}
            RestoreStage::Prepare if progress.request.from_member.is_none() && adopt(observed, &outcome).is_none() => {
                return self.fail("the Job did not hand over the key to the backup's Secrets");
            }
            RestoreStage::Prepare => next.stage = RestoreStage::Swap(outcome),
            RestoreStage::Swap(prepared) => return self.finish(prepared),
        }
        self.note(next);
        replacing("the Job is done")
    }

    /// Each write can be repeated, and the tenant stays stopped until the last.
    fn finish(&mut self, prepared: &Outcome) -> Problem {
        let (observed, progress) = (self.observed, self.progress);
        let members = if self.is_external() { 0 } else { observed.etcd_size() };
        if members > 1 && !observed.has::<ConfigMap>(&observed.names.members()) {
            return replacing("the ConfigMap of etcd's members is missing");
        }
        // The PV of a PVC that someone else deleted may be waiting for its next PVC, and would bring an old member back.
        let is_leaving = |key: &Key| observed.get::<PersistentVolumeClaim>(key).is_none_or(|pvc| pvc.is_terminating());
        if let Some(key) = (1..members).map(|member| observed.names.pvc(member)).find(is_leaving) {
            return being_replaced(&key);
        }
        let (id, mut writes) = (progress.request.id(), vec![self.fence()]);
        let (restored_at, saved) = (Some(observed.now), progress.saved.clone());
        let mut record = RestoreRecord { done: id.clone(), restored_at, saved, ..RestoreRecord::default() };
        record.volumes = progress.volumes;
        if progress.request.from_member.is_none() {
            if let Some(adoption) = adopt(observed, prepared) {
                writes.extend(adoption);
            } else {
                let why = "etcd's data was replaced, but the tenant's encryption key changed meanwhile, so its Secrets \
                           cannot be read";
                record.refused = Some((id, Reason::Failed.because(format!("{why}. {ASK_AGAIN}"))));
            }
        }
        writes.extend(forget_other_members(observed));
        writes.push(record.write(self.workloads));
        self.decision.write(observed, writes);
        replacing("the Job is done")
    }

    /// Ends the attempt, and so starts the tenant again.
    fn fail(&mut self, why: &str) -> Problem {
        let cause = Reason::Failed.because(format!("{why}. Nothing was restored. {ASK_AGAIN}"));
        let refused = Some((self.progress.request.id(), cause.clone()));
        self.write(&RestoreRecord { attempt: None, refused, ..self.record.clone() });
        cause
    }

    /// It changes nothing, but ends its chain if the record is no longer the one that was planned from.
    fn fence(&self) -> Write {
        self.record.write(self.workloads)
    }

    fn note(&mut self, progress: RestoreAttempt) {
        self.write(&RestoreRecord { attempt: Some(progress), ..self.record.clone() });
    }

    fn write(&mut self, record: &RestoreRecord) {
        self.decision.write(self.observed, [record.write(self.workloads)]);
    }
}
