//! Saves a tenant's volumes for a backup, between its hooks, and frees the space of the backups that have expired.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;
use sublet_backup::{Access, SavedVolume};
use sublet_core::pod_spec::default;
use sublet_core::resource::Key;
use sublet_crds::{BackupVolumes, VolumeBackupPhase as Phase, VolumeBackupStatus};
use sublet_runtime::api::url;

use super::copy;
use super::record::{Hooks, QUIESCED, Record};
use super::session::{Progress, Session, sweep};
use crate::decision::Decision;
use crate::history::ReadError;
use crate::names::VOLUMES;
use crate::observe::Observed;
use crate::resolve::backups::{Place, check_volumes};
use crate::resolve::{Config, parse_selector};
use crate::resources::restic::Restic;
use crate::tasks::{BackgroundTask, TaskKind, VolumeTask, VolumeWork, Work};
use crate::write::Write;

const COPY: &str = "copy";
const PRUNE: &str = "prune";
const COPIES_AT_ONCE: usize = 4;
/// For what can be repeated: listing PVCs, and resuming an application.
const ATTEMPTS: u32 = 5;
const RETRY_AFTER: Duration = Duration::from_secs(5);

fn stored(observed: &Observed<'_>) -> Option<(ConfigMap, Record)> {
    let stored = observed.get::<ConfigMap>(&Record::key(&observed.names))?;
    let record = Record::of(&stored);
    Some((stored, record))
}

/// Whether the backup with this UID has begun to save volumes.
pub fn is_started(observed: &Observed<'_>, backup: &str) -> bool {
    stored(observed).is_some_and(|(_, record)| record.backup == backup)
}

/// Removes what no backup but `current` needs. An application that a deleted backup has quiesced is resumed first.
pub fn tidy(decision: &mut Decision, observed: &Observed<'_>, current: Option<&str>) {
    let stored = stored(observed);
    let is_copying = stored.as_ref().is_some_and(|(_, record)| Some(&*record.backup) == current && record.is_copying());
    sweep(decision, observed, COPY, current.filter(|_| is_copying));
    sweep(decision, observed, PRUNE, current);
    let Some((stored, mut record)) = stored.filter(|(_, record)| Some(&*record.backup) != current) else { return };
    if record.hooks == Hooks::Over {
        return decision.write(observed, [Write::delete(&stored, None)]);
    }
    record.failure.get_or_insert_with(|| "the backup was deleted".into());
    follow_hooks(decision, observed, &mut record);
    update(decision, observed, &stored, record);
}

/// Copies the volumes of the backup with this UID, and says how each is doing.
pub fn save(
    decision: &mut Decision,
    (config, observed): (&Config<'_>, &Observed<'_>),
    backup: &str,
    target: (&Place, &str),
) -> Result<(Progress<Vec<SavedVolume>>, Vec<VolumeBackupStatus>), ReadError> {
    let Some((stored, before)) = stored(observed) else {
        let settings = config.backups.volumes.clone().unwrap_or_default();
        return Ok((begin(decision, (config, observed), backup, &settings)?, Vec::new()));
    };
    if before.backup != backup {
        return Ok((Progress::Running("the hooks of an earlier backup are being undone".into()), Vec::new()));
    }
    let (mut record, mut how) = (before.clone(), "the hooks are running".to_owned());
    if observed.restore().attempt.is_some() && record.is_copying() {
        record.failure = Some("the tenant is being restored".into());
    }
    follow_hooks(decision, observed, &mut record);
    if record == before && record.is_copying() {
        match advance(decision, (config, observed), &mut record, target)? {
            Progress::Failed(why) => record.failure = Some(why),
            Progress::Running(what) => how = what,
            Progress::Done(()) => {}
        }
    }
    let statuses = record.entries.iter().map(|entry| entry.status.clone()).collect();
    // Only the result of a copy is recorded.
    let copying = record.entries.iter_mut().zip(&before.entries).filter(|(now, _)| now.status.phase == Phase::Copying);
    copying.for_each(|(now, earlier)| now.clone_from(earlier));
    update(decision, observed, &stored, record);
    let completed = before.entries.iter().filter(|entry| entry.status.phase == Phase::Completed);
    let progress = match &before.failure {
        _ if before.hooks != Hooks::Over || before.is_copying() => Progress::Running(how),
        Some(why) => Progress::Failed(why.clone()),
        None => Progress::Done(completed.map(|entry| entry.volume.clone()).collect()),
    };
    Ok((progress, statuses))
}

fn update(decision: &mut Decision, observed: &Observed<'_>, stored: &ConfigMap, record: Record) {
    if record != Record::of(stored) {
        let data = Record { changed_at: observed.now, ..record }.data();
        decision.write(observed, [Write::patch_version(stored, json!({"data": data}))]);
    }
}

/// Has a background task done once, or tried `attempts` times.
fn task(
    decision: &mut Decision,
    observed: &Observed<'_>,
    input: String,
    (work, attempts): (VolumeWork, u32),
) -> Progress<Vec<Key>> {
    let last = observed.tasks.last(TaskKind::Volumes, &input);
    if last.is_complete() {
        return Progress::Done(last.found);
    } else if let Some(problem) = last.problem.as_ref().filter(|_| last.failures >= attempts) {
        return Progress::Failed(problem.message.clone());
    } else if last.is_due(RETRY_AFTER, observed.now) && !observed.tasks.is_running(TaskKind::Volumes) {
        let credentials = observed.keys(&observed.names.syncer()).credentials("ca.crt", "client");
        let task = VolumeTask { url: url(observed.cluster_ip().unwrap_or_default(), 443), credentials, work };
        decision.start.push(BackgroundTask { input, work: Work::Volumes(task) });
    }
    decision.is_busy = true;
    Progress::Running(last.problem.map_or_else(|| "the tenant's PVCs are being listed".into(), |last| last.message))
}

fn begin<T>(
    decision: &mut Decision,
    (config, observed): (&Config<'_>, &Observed<'_>),
    backup: &str,
    settings: &BackupVolumes,
) -> Result<Progress<T>, ReadError> {
    if let Err(why) = check_volumes(Some(settings)) {
        return Ok(Progress::Failed(why));
    }
    let selector = parse_selector("", settings.selector.as_ref()).ok().flatten().unwrap_or_default();
    let picked = match task(decision, observed, format!("list {backup}"), (VolumeWork::List(selector), ATTEMPTS)).done()
    {
        Ok(picked) => picked,
        Err(unready) => return Ok(unready),
    };
    let record = Record { backup: backup.into(), ..Record::plan(observed, settings, &picked)? };
    let metadata = config.metadata(VOLUMES, Record::key(config.names));
    let write = Write::create(&ConfigMap { metadata, data: Some(record.data()), ..default() });
    Ok(Progress::Running(decision.try_write(observed, [write]).map(|failure| failure.to_string()).unwrap_or_default()))
}

/// The part that needs no repository, so that nothing that is wrong with that keeps an application quiesced.
fn follow_hooks(decision: &mut Decision, observed: &Observed<'_>, record: &mut Record) {
    let has_failed = record.failure.is_some();
    let (input, work, next) = match record.hooks {
        Hooks::Due if has_failed => return record.hooks = Hooks::Over,
        Hooks::Quiescing | Hooks::Quiesced if has_failed => return record.hooks = Hooks::Resuming,
        Hooks::Quiescing => ("pre", (VolumeWork::Quiesce(record.pre.clone()), 1), Hooks::Quiesced),
        Hooks::Resuming => ("post", (VolumeWork::Resume(record.post.clone()), ATTEMPTS), Hooks::Over),
        Hooks::Due | Hooks::Quiesced | Hooks::Over => return,
    };
    match task(decision, observed, format!("{input} {}", record.backup), work) {
        Progress::Running(_) => {}
        Progress::Done(_) => record.hooks = next,
        Progress::Failed(why) => {
            record.failure = Some(record.failure.iter().cloned().chain([why]).collect::<Vec<_>>().join("; "));
            record.hooks = if next == Hooks::Over { next } else { Hooks::Resuming };
        }
    }
}

fn advance(
    decision: &mut Decision,
    tenant: (&Config<'_>, &Observed<'_>),
    record: &mut Record,
    target: (&Place, &str),
) -> Result<Progress<()>, ReadError> {
    let mut session = match Session::open(decision, tenant, (COPY, &record.backup), target, Access::Append)?.done() {
        Ok(session) => session,
        Err(unready) => return Ok(unready),
    };
    session.since = session.since.max(record.changed_at);
    if matches!(record.hooks, Hooks::Due | Hooks::Quiescing) {
        record.hooks = Hooks::Quiescing;
        return Ok(Progress::Done(()));
    }
    let (is_quiesced, mut is_captured, mut copies, mut how) = (record.hooks == Hooks::Quiesced, true, 0, None);
    let (count, finished) = (record.entries.len(), record.entries.iter().filter(|entry| !entry.is_open()).count());
    for entry in &mut record.entries {
        let mut progress = Progress::Done(());
        if !entry.is_open() {
            copy::release(decision, &session, entry)?;
            continue;
        } else if entry.is_hooked && is_quiesced {
            let is_live = entry.status.volume_snapshot_class_name.is_none();
            if !is_live {
                progress = copy::capture(decision, &session, entry, true)?.done().map_or_else(|no| no, |_| progress);
            }
            is_captured &= !is_live && progress == Progress::Done(());
        }
        copies += 1;
        if copies <= COPIES_AT_ONCE && progress == Progress::Done(()) {
            let may_take = is_quiesced || !entry.is_hooked;
            progress = copy::copy(decision, &session, entry, (target.1, may_take))?;
        }
        match progress {
            Progress::Failed(why) => return Ok(Progress::Failed(format!("the PVC {}: {why}", entry.key()))),
            Progress::Running(what) => how = how.or(Some(what)),
            Progress::Done(()) => {}
        }
    }
    if is_quiesced
        && (is_captured || !record.entries.iter().any(|entry| entry.is_hooked && is_unfinished(&entry.status)))
    {
        record.hooks = Hooks::Resuming;
    }
    let how = how.filter(|how| !how.is_empty()).map(|how| format!("; {how}")).unwrap_or_default();
    Ok(Progress::Running(format!("{finished} of {count} volumes are done{how}")))
}

fn is_unfinished(status: &VolumeBackupStatus) -> bool {
    matches!(status.phase, Phase::Pending | Phase::Copying)
}

/// What a complete backup holds of volumes, and which selector has found nothing, as a misspelt one does.
pub fn summary(settings: Option<&BackupVolumes>, volumes: &[VolumeBackupStatus]) -> String {
    let (left_out, saved): (Vec<_>, Vec<_>) = volumes.iter().partition(|volume| volume.phase == Phase::LeftOut);
    let left_out: Vec<_> = left_out.iter().map(|volume| format!("{}/{}", volume.namespace, volume.name)).collect();
    let mut data = match saved.len() {
        0 if volumes.is_empty() && settings.is_some() => "no volume, since volumes.selector matched no PVC".to_owned(),
        0 => "not the data in its PVs".to_owned(),
        1 => "the data of one PVC".to_owned(),
        count => format!("the data of {count} PVCs"),
    };
    let has_hook = settings.is_some_and(|settings| settings.hooks.iter().any(|hook| hook.pre.is_some()));
    if has_hook && !saved.is_empty() && saved.iter().all(|volume| volume.consistency.as_deref() != Some(QUIESCED)) {
        data += ". No volume was quiesced: the hooks' selectors did not match the running pods that mount them";
    }
    if left_out.is_empty() { data } else { format!("{data}. These are left out: {:.1000}", left_out.join(", ")) }
}

/// Removes the data that no snapshot needs any more, at the end of the backup with this UID.
pub fn prune(
    decision: &mut Decision,
    tenant: (&Config<'_>, &Observed<'_>),
    backup: &str,
    target: (&Place, &str),
) -> Result<Progress<()>, ReadError> {
    match Session::open(decision, tenant, (PRUNE, backup), target, Access::Prune)?.done() {
        Ok(session) => session.restic(decision, PRUNE, Restic { script: "exec restic prune", ..Restic::default() }),
        Err(unready) => Ok(unready),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selector_that_matched_nothing_is_named() {
        let settings = serde_json::from_value(json!({"hooks": [{"selector": "app=wbe", "pre": ["sync"]}]})).unwrap();
        let saved = |consistency: &str| {
            [VolumeBackupStatus { phase: Phase::Completed, consistency: Some(consistency.into()), ..default() }]
        };
        assert_eq!(summary(None, &[]), "not the data in its PVs");
        assert!(summary(Some(&settings), &[]).ends_with("matched no PVC"));
        assert!(summary(Some(&settings), &saved("Crash")).contains("No volume was quiesced"));
        assert_eq!(summary(Some(&settings), &saved(QUIESCED)), "the data of one PVC");
    }
}
