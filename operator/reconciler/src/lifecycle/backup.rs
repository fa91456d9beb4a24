//! Takes a tenant's backups one at a time, creates the scheduled ones, and deletes the old ones.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde_json::json;
use sublet_backup::{Coverage, DeletedTenants, Outcome, PrefixStep, Retention, Step};
use sublet_core::json::{difference, without_nulls};
use sublet_core::names::hash;
use sublet_core::pod_spec::{default, labels};
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::{Key, VIRTUAL_CLUSTER};
use sublet_core::risk::BACKED_UP;
use sublet_core::schedule::Schedule;
use sublet_core::sleep::State;
use sublet_crds::{
    Conditions, VirtualClusterBackup as Backup, VirtualClusterBackupSpec, VirtualClusterBackupStatus,
    VolumeBackupPhase, VolumeBackupStatus,
};

use super::backup_job::{self, JobState};
use super::encryption::is_rotating;
use super::namespace_restore;
use super::volume_data::{self, Progress};
use crate::condition::{CONTROL_PLANE_READY, Condition, READY, STALLED, is_restoring};
use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::{ETCD_CLIENT_PORT, hostname};
use crate::observe::Observed;
use crate::resolve::{Config, resolve_for_backups};
use crate::write::{Failure, Query, Write};

const VERB: &str = "backup";
/// Label on a backup that the schedule made, and that counts towards `keep`.
const SCHEDULED: &str = "sublet.dev/scheduled";
const LATE: Duration = Duration::from_hours(1);
const TIME: &str = "%Y%m%dT%H%M%SZ";
const DEFAULT_KEEP: u32 = 7;
/// The expired files' names must fit in a termination message.
const EXPIRED_AT_ONCE: usize = 10;
/// Their hashes must fit in a variable of the Job.
const MOST_SPARED: usize = 4000;
const NOT_INCLUDED: &str = "The data in the tenant's volumes and volume snapshots, the VirtualCluster and its class, \
                            and the tenant's CAs and token signing key.";

const NOT_INCLUDED_WITH_VOLUMES: &str = "The data in the volumes that status.volumes does not list as Completed and in \
                                         volume snapshots, the VirtualCluster and its class, and the tenant's CAs and \
                                         token signing key.";

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let mut decision = Decision::default();
    let mut backups: Vec<Backup> = observed.list().filter(|backup: &Backup| !backup.is_terminating()).collect();
    backups.sort_by_key(Kind::created);
    if let Some(schedule) = &config.backup_schedule {
        let failure = follow(&mut decision, config, observed, schedule, &backups);
        let problem = failure.as_ref().map(Failure::problem).or_else(|| overdue(config, observed, schedule, &backups));
        decision.conditions.push(summary(&backups, problem));
    }
    let mut open: Vec<_> = backups.iter().filter(|backup| !is_finished(backup)).collect();
    open.sort_by_key(|backup| !has_begun(config, observed, backup));
    for backup in open.iter().skip(1) {
        let waiting = Reason::Waiting.because("an earlier backup goes first");
        decision.write(observed, report(observed, backup, waiting, default()));
    }
    if let Some(first) = open.first() {
        let writes = take(&mut decision, config, observed, first, &backups)?;
        decision.write(observed, writes);
    }
    volume_data::tidy(&mut decision, observed, open.first().map(|first| first.uid()));
    // A Job stays until its backup's status has its result.
    backup_job::prune(&mut decision, observed, &[VERB], open.first().map(|first| job_key(config, first)).as_ref());
    Ok(decision)
}

/// A stalled tenant goes on serving, so it goes on being backed up. One that sleeps cannot wake for it.
pub fn while_stalled(observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let is_awake = !State::current(&observed.cluster).is_resting();
    match resolve_for_backups(observed) {
        Some(config) if is_awake && observed.control_plane.set.is_some() => decide(&config, observed),
        _ => Ok(Decision::default()),
    }
}

/// Whether a Job is reading etcd's data, or is about to.
pub fn is_running(config: &Config<'_>, observed: &Observed<'_>) -> bool {
    let mut open = observed.list().filter(|backup: &Backup| !is_finished(backup) && !backup.is_terminating());
    open.any(|backup| obstacle(observed).is_none() || has_begun(config, observed, &backup))
}

fn has_begun(config: &Config<'_>, observed: &Observed<'_>, backup: &Backup) -> bool {
    backup_job::exists(observed, &job_key(config, backup)) || volume_data::is_started(observed, backup.uid())
}

fn is_finished(backup: &Backup) -> bool {
    backup.is_condition_true(READY) || backup.is_condition_true(STALLED)
}

fn is_scheduled(backup: &Backup) -> bool {
    backup.label(SCHEDULED).is_some()
}

fn file_of(backup: &Backup) -> Option<&String> {
    backup.status.as_ref()?.file.as_ref()
}

fn job_key(config: &Config<'_>, backup: &Backup) -> Key {
    backup_job::key(config, VERB, backup.uid())
}

/// Why no backup can start now.
fn obstacle(observed: &Observed<'_>) -> Option<&'static str> {
    if observed.restore().attempt.is_some() {
        Some("the tenant is being restored")
    } else if is_rotating(observed) {
        Some("the key that encrypts the tenant's Secrets is being rotated")
    } else if !observed.cluster.is_condition_true(CONTROL_PLANE_READY) || observed.report.store.is_empty() {
        Some("the tenant's control plane is not Ready")
    } else {
        let is_foreign = observed.report.problem.as_ref().is_some_and(|problem| problem.reason == Reason::StoreChanged);
        is_foreign.then_some("the tenant's etcd is empty or not its own")
    }
}

/// Creates the backup that is due. Several missed times result in one backup.
fn follow(
    decision: &mut Decision,
    config: &Config<'_>,
    observed: &Observed<'_>,
    schedule: &Schedule,
    backups: &[Backup],
) -> Option<Failure> {
    let (finished, open): (Vec<_>, Vec<_>) =
        backups.iter().filter(|backup| is_scheduled(backup)).partition(|backup| is_finished(backup));
    // A failure is kept until a later backup has finished.
    for failed in finished.iter().rev().skip(1).filter(|backup| backup.is_condition_true(STALLED)) {
        decision.write(observed, [Write::delete(*failed, None)]);
    }
    let key = config.names.suffixed(&schedule.last_before(observed.now)?.strftime("%Y%m%d-%H%M").to_string());
    // The backup will wake it. One that has never run has nothing to save.
    let is_asleep = State::current(config.cluster).is_resting() && !observed.report.store.is_empty();
    if !open.is_empty() || observed.has::<Backup>(&key) || !is_asleep && obstacle(observed).is_some() {
        return None;
    }
    let (labels, namespace, name) = (Some(labels(&[(SCHEDULED, "true")])), Some(key.namespace), Some(key.name));
    let spec = VirtualClusterBackupSpec {
        cluster_name: config.names.key.name.clone(),
        destination: config.backups.destination.clone(),
    };
    let backup = Backup { metadata: ObjectMeta { labels, namespace, name, ..default() }, spec, status: None };
    decision.try_write(observed, [Write::create(&backup)])
}

/// What keeps a backup that was due long ago from starting.
fn overdue(config: &Config<'_>, observed: &Observed<'_>, schedule: &Schedule, backups: &[Backup]) -> Option<Problem> {
    let why = obstacle(observed).filter(|_| !State::current(config.cluster).is_resting())?;
    let last = backups.iter().rfind(|backup| backup.is_condition_true(READY))?.created()?;
    let due = schedule.last_before(observed.now - LATE).filter(|due| *due > last)?;
    Some(Reason::Overdue.because(format!("the backup that was due at {due} cannot start: {why}")))
}

/// How the last scheduled backup went.
fn summary(backups: &[Backup], refusal: Option<Problem>) -> Condition {
    let last = backups.iter().rfind(|backup| is_scheduled(backup) && is_finished(backup)).and_then(|backup| {
        let ready = backup.condition(READY)?;
        Some(Problem { reason: ready.reason.clone(), message: format!("{}: {}", backup.name(), ready.message) })
    });
    let cause = refusal.or(last).unwrap_or_else(|| Reason::Waiting.because("no scheduled backup has finished yet"));
    Condition::new(BACKED_UP, cause.reason == Reason::Completed, cause)
}

fn coverage(volumes: &[VolumeBackupStatus]) -> Coverage {
    let those = |phase: VolumeBackupPhase| -> Vec<String> {
        let volumes = volumes.iter().filter(|volume| volume.phase == phase);
        volumes.map(|volume| format!("{}/{}", volume.namespace, volume.name)).collect()
    };
    Coverage { saved: those(VolumeBackupPhase::Completed), left_out: those(VolumeBackupPhase::LeftOut) }
}

/// The files that expire once `backup` completes. Those of another etcd are not among them: a tenant that was lost and
/// came back empty must not push out the backups that it is to be restored from.
fn surplus(backups: &[Backup], (backup, own): (&Backup, Coverage), store: &str, keep: u32) -> Vec<String> {
    let is_alike = |other: &&Backup| {
        is_scheduled(backup)
            && is_scheduled(other)
            && other.is_condition_true(READY)
            && other.status.as_ref().is_some_and(|status| status.store.as_deref() == Some(store))
            && other.spec.destination == backup.spec.destination
    };
    let (keep, mut newer, mut expired) = (usize::try_from(keep).unwrap_or(usize::MAX), vec![own], Vec::new());
    for other in backups.iter().rev().filter(is_alike) {
        let covered = other.status.as_ref().map(|status| coverage(&status.volumes)).unwrap_or_default();
        if newer.len() >= keep && !covered.is_needed(&newer, keep) {
            expired.extend(file_of(other).cloned());
        }
        newer.push(covered);
    }
    expired.truncate(EXPIRED_AT_ONCE);
    expired
}

/// The name sorts by time, and is unique even in a shared destination.
fn file_name(backup: &Backup) -> String {
    let created = backup.created().unwrap_or_default().strftime(TIME);
    format!("{}_{}_{created}_{}.sublet", backup.key().namespace, backup.spec.cluster_name, hash(&[backup.uid()]))
}

/// A class keeps the backups of its last `keep` scheduled times, however many the tenant's admin takes meanwhile.
fn retention(config: &Config<'_>, observed: &Observed<'_>, keep: u32) -> Retention {
    let keep = usize::try_from(keep).unwrap_or(usize::MAX);
    let since = config.backup_schedule.as_ref().and_then(|schedule| {
        let earlier = |time: &jiff::Timestamp| schedule.last_before(*time - Duration::from_secs(1));
        std::iter::successors(schedule.last_before(observed.now), earlier).take(keep).last()
    });
    Retention { keep, since: since.map(|time| time.strftime(TIME).to_string()) }
}

/// The tenants that exist are read from the API server, since a folder is deleted for want of one.
fn deleted_tenants(config: &Config<'_>, observed: &Observed<'_>) -> Result<Option<DeletedTenants>, ReadError> {
    let policy = &config.class.backups;
    let Some(days) = policy.keep_deleted_days else { return Ok(None) };
    let existing = observed.history.answer(Query::list(VIRTUAL_CLUSTER, "", ""))?;
    let spared = existing.iter().map(|cluster| Key::of(cluster).to_string());
    let spared = spared.chain(policy.clones.iter().map(|grant| grant.from.clone()));
    let class = config.spec.class_name().to_owned();
    let rule = DeletedTenants { class, days, spared: spared.map(|tenant| hash(&[&tenant])).collect() };
    Ok((rule.spared.len() <= MOST_SPARED).then_some(rule))
}

/// Runs a backup's Job, and returns the writes that record its status.
fn take(
    decision: &mut Decision,
    config: &Config<'_>,
    observed: &Observed<'_>,
    backup: &Backup,
    backups: &[Backup],
) -> Result<Vec<Write>, ReadError> {
    let (settings, key, store) = (&config.backups, job_key(config, backup), &observed.report.store);
    let only = |reason: Reason, message: &str| {
        Ok(report(observed, backup, reason.because(message), default()).into_iter().collect())
    };
    let place =
        match config.place(backup.spec.destination.as_ref().or(settings.destination.as_ref()), &file_name(backup)) {
            Ok(place) => place,
            Err(why) => return only(Reason::Failed, &why),
        };
    let (is_new, is_in_folder) = (!backup_job::exists(observed, &key), place.folder.is_some());
    if let Some(why) = obstacle(observed).filter(|_| !has_begun(config, observed, backup)) {
        return only(Reason::Waiting, why);
    }
    let keep = settings.keep.unwrap_or(DEFAULT_KEEP);
    // Volumes can take hours to fill, and their file may be the next to expire.
    let may_expire = !is_restoring(config.cluster) && namespace_restore::under_way(observed).is_none();
    // In a folder, the name says which etcd a file is of.
    let file = |store: &str| {
        let plain = file_name(backup);
        if is_in_folder { format!("{}_{}.sublet", plain.trim_end_matches(".sublet"), hash(&[store])) } else { plain }
    };
    let (mut origin, target) = (backup_job::origin(config, observed), (&place, &*file(store)));
    let (progress, volumes) = if volume_data::is_started(observed, backup.uid()) || is_new && settings.volumes.is_some()
    {
        volume_data::save(decision, (config, observed), backup.uid(), target)?
    } else {
        (Progress::Done(Vec::new()), Vec::new())
    };
    let status = VirtualClusterBackupStatus { volumes, ..default() };
    let only = |reason: Reason, message: &str| {
        Ok(report(observed, backup, reason.because(message), status.clone()).into_iter().collect())
    };
    match (progress, obstacle(observed).filter(|_| is_new)) {
        (Progress::Running(how), _) => return only(Reason::Running, &how),
        (Progress::Failed(why), _) => return only(Reason::Failed, &why),
        (Progress::Done(_), Some(why)) => return only(Reason::Waiting, why),
        // Without any of its own, it still frees the space of those that earlier backups saved.
        (Progress::Done(saved), None) => {
            let had_any = |one: &Backup| one.status.as_ref().is_some_and(|status| !status.volumes.is_empty());
            origin.volumes =
                (settings.volumes.is_some() || !saved.is_empty() || backups.iter().any(had_any)).then_some(saved);
        }
    }
    let own = coverage(&status.volumes);
    origin.left_out.clone_from(&own.left_out);
    let expire = if is_in_folder || !may_expire { Vec::new() } else { surplus(backups, (backup, own), store, keep) };
    let of_prefix = PrefixStep::SaveKeys { origin: origin.clone(), expire: expire.clone() };
    let step = backup_job::external(config, observed, of_prefix).unwrap_or_else(|| Step::Save {
        etcd: format!("https://{}:{ETCD_CLIENT_PORT}", hostname(&config.names.members())),
        expire,
        origin,
    });
    let mut task = place.task(step, &file(store));
    task.retention = (is_in_folder && is_new && may_expire).then(|| retention(config, observed, keep));
    if is_in_folder && is_new {
        task.deleted = deleted_tenants(config, observed)?;
    }
    match backup_job::run(decision, config, observed, (&key, &task), Vec::new())? {
        JobState::Creating => Ok(Vec::new()),
        JobState::Running(how) => only(Reason::Running, &how),
        JobState::Failed(why) => only(Reason::Failed, &why),
        JobState::Done(outcome) if outcome.checksum.is_empty() => {
            only(Reason::Failed, "etcd has none of the tenant's objects")
        }
        JobState::Done(mut outcome) => {
            // A restore waits, with the API down, for the Job that serves the repository to end.
            if outcome.needs_prune && observed.restore().attempt.is_none() {
                match volume_data::prune(decision, (config, observed), backup.uid(), target)? {
                    Progress::Running(how) => return only(Reason::Running, &format!("expired data is pruned; {how}")),
                    Progress::Failed(why) => outcome.warning = format!("Expired data was not pruned: {why}"),
                    Progress::Done(()) => {}
                }
            }
            let status = VirtualClusterBackupStatus { file: Some(file(&outcome.origin.store)), ..status.clone() };
            Ok(complete(config, observed, backup, backups, status, *outcome))
        }
    }
}

fn complete(
    config: &Config<'_>,
    observed: &Observed<'_>,
    backup: &Backup,
    backups: &[Backup],
    status: VirtualClusterBackupStatus,
    outcome: Outcome,
) -> Vec<Write> {
    let is_expired = |old: &&Backup| file_of(old).is_some_and(|file| outcome.expired.contains(file));
    let mut writes: Vec<_> = backups.iter().filter(is_expired).map(|old| Write::delete(old, None)).collect();
    let message = format!(
        "It holds the tenant's objects, and {}. {}",
        volume_data::summary(config.backups.volumes.as_ref(), &status.volumes),
        outcome.warning
    );
    let not_included = if status.volumes.is_empty() { NOT_INCLUDED } else { NOT_INCLUDED_WITH_VOLUMES };
    let status = VirtualClusterBackupStatus {
        checksum: Some(outcome.checksum),
        size_bytes: outcome.size.try_into().ok(),
        completed_at: Some(Time(observed.now)),
        version: Some(outcome.origin.version),
        store: Some(outcome.origin.store),
        not_included: Some(not_included.into()),
        ..status
    };
    writes.extend(report(observed, backup, Reason::Completed.because(message.trim()), status));
    writes
}

fn report(
    observed: &Observed<'_>,
    backup: &Backup,
    cause: Problem,
    mut status: VirtualClusterBackupStatus,
) -> Option<Write> {
    let (is_ready, is_stalled) = (cause.reason == Reason::Completed, cause.reason == Reason::Failed);
    let conditions = Condition::new(READY, is_ready, cause).with_kstatus(!is_ready && !is_stalled, is_stalled);
    status.conditions = conditions.iter().map(|condition| condition.on(backup, observed.now)).collect();
    status.observed_generation = backup.metadata.generation.unwrap_or_default();
    let change = difference(&without_nulls(json!(backup.status)), &without_nulls(json!(status)))?;
    Some(Write::patch_status(backup, &change))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control_plane::tests::typed;

    fn scheduled(file: &str, store: &str, condition: &str) -> Backup {
        let conditions = json!([{"type": condition, "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}]);
        let status = json!({"file": file, "store": store, "conditions": conditions});
        typed(json!({"metadata": {"labels": {SCHEDULED: "true"}}, "spec": {"clusterName": "dev"}, "status": status}))
    }

    #[test]
    fn only_complete_scheduled_backups_of_the_same_etcd_and_destination_expire() {
        let mut backups = ["manual", "elsewhere", "a", "b", "c"].map(|file| scheduled(file, "this", "Ready")).to_vec();
        backups[0].metadata.labels = None;
        backups[1].spec.destination = Some(default());
        backups.extend([scheduled("foreign", "lost", "Ready"), scheduled("", "this", "Stalled")]);
        let new = scheduled("", "", "Reconciling");
        assert_eq!(surplus(&backups, (&new, default()), "this", 2), ["b", "a"]);
        assert!(surplus(&backups, (&new, default()), "this", 4).is_empty());
        assert!(surplus(&backups, (&backups[0], default()), "this", 1).is_empty());
    }

    #[test]
    fn a_backup_that_left_a_pvc_out_does_not_count_against_those_that_have_its_data() {
        use VolumeBackupPhase::{Completed, LeftOut};
        let data = |phase| vec![VolumeBackupStatus { name: "data".into(), phase, ..default() }];
        let backups = [("a", Completed), ("b", Completed), ("c", LeftOut), ("d", LeftOut)].map(|(file, phase)| {
            let mut backup = scheduled(file, "this", "Ready");
            backup.status.as_mut().unwrap().volumes = data(phase);
            backup
        });
        let new = scheduled("", "", "Reconciling");
        let expired = |volumes: &[VolumeBackupStatus]| surplus(&backups, (&new, coverage(volumes)), "this", 2);
        assert_eq!(expired(&data(LeftOut)), ["c"]);
        assert_eq!(expired(&data(Completed)), ["c", "a"]);
        // The PVC was deleted, and goes the way of any deleted object.
        assert_eq!(expired(&[]), ["c", "a"]);
    }

    #[test]
    fn a_files_name_says_whose_it_is_and_from_when() {
        let metadata = json!({"namespace": "team", "uid": "1", "creationTimestamp": "2026-01-02T03:04:05Z"});
        let name = file_name(&typed(json!({"metadata": metadata, "spec": {"clusterName": "dev"}})));
        assert_eq!(name, format!("team_dev_20260102T030405Z_{}.sublet", hash(&["1"])));
    }
}
