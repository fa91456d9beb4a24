//! Copies one volume to the repository: from the clone of a CSI snapshot, or live on the node that has it mounted.

use std::time::Duration;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{
    PersistentVolumeClaim, PersistentVolumeClaimSpec, Pod, Secret, TypedLocalObjectReference,
    VolumeResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::{Value, json};
use sublet_backup::SavedVolume;
use sublet_core::json::Json;
use sublet_core::kinds::snapshot::SNAPSHOT;
use sublet_core::names::{self, HostName};
use sublet_core::pod_spec::default;
use sublet_core::resource::{Key, POD, SECRET};
use sublet_core::volumes::{POLICY, RETAIN};
use sublet_crds::VolumeBackupPhase as Phase;

use super::record::{Entry, has_mounted};
use super::session::{Progress, Session};
use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::lifecycle::retention::bound_pv;
use crate::resources::restic::{self, RUN, Restic};
use crate::write::{Query, Verb, Write};

/// An application may be quiesced meanwhile. Making the snapshot ready to use can take longer.
const CUT_WITHIN: Duration = Duration::from_mins(5);
const BACKUP: &str = r#"exec restic backup --json --exclude /data/lost+found "$@" /data"#;
/// Each pod of a first backup tries `init`, which saves a Job. The server takes one key, and the others wait for that
/// pod's repository. 10 says that there is none.
const FIRST_BACKUP: &str = r#"for _ in $(seq 10); do
  restic cat config --no-lock >/dev/null 2>&1
  if [ $? != 10 ] || restic init >/dev/null; then exec restic backup --json --exclude /data/lost+found "$@" /data; fi
  sleep 1
done
exit 1"#;

/// What a new PVC needs to take a volume's place.
pub fn claim_spec(volume: &SavedVolume) -> PersistentVolumeClaimSpec {
    let requests = Some([("storage".to_owned(), Quantity(volume.capacity.clone()))].into());
    PersistentVolumeClaimSpec {
        access_modes: Some(volume.access_modes.clone()),
        storage_class_name: Some(volume.storage_class.clone()).filter(|class| !class.is_empty()),
        resources: Some(VolumeResourceRequirements { requests, limits: None }),
        ..default()
    }
}

fn place(session: &Session<'_>, entry: &Entry) -> Key {
    session.key(&entry.key().to_string())
}

fn snapshot<'a>(session: &Session<'a>, entry: &Entry) -> Result<Option<&'a Value>, ReadError> {
    if entry.status.volume_snapshot_class_name.is_none() {
        return Ok(None);
    }
    let key = place(session, entry);
    let all = session.observed.history.answer(Query::list(SNAPSHOT, &key.namespace, RUN))?;
    Ok(all.iter().find(|snapshot| snapshot.name() == key.name))
}

/// Takes the CSI snapshot. It is done once the volume may be written again, and says whether it can be cloned.
pub fn capture(
    decision: &mut Decision,
    session: &Session<'_>,
    entry: &Entry,
    may_take: bool,
) -> Result<Progress<bool>, ReadError> {
    let (config, observed, key) = (session.config, session.observed, place(session, entry));
    let Some(snapshot) = snapshot(session, entry)? else {
        if !may_take {
            return Ok(Progress::Failed("its VolumeSnapshot was deleted".into()));
        }
        let source = json!({"persistentVolumeClaimName": HostName::of(&entry.key())});
        let spec = json!({"volumeSnapshotClassName": entry.status.volume_snapshot_class_name, "source": source});
        let metadata = restic::metadata(config, &session.run, key.clone());
        let mut snapshot = SNAPSHOT.keyed(&key).object(json!({"metadata": metadata, "spec": spec}));
        // The operator does not watch snapshots, so the host deletes those that a failure leaves.
        let owner = observed.get::<Secret>(&config.names.in_workloads(&session.run)).unwrap_or_default();
        snapshot.push("metadata.ownerReferences", SECRET.owner(owner.name(), owner.uid(), false));
        return Ok(session.create(decision, Write::new(SNAPSHOT.keyed(&key), Verb::Create, snapshot)));
    };
    if snapshot.has("status.creationTime") || snapshot.is("status.readyToUse") {
        return Ok(Progress::Done(snapshot.is("status.readyToUse")));
    }
    let why = format!("the VolumeSnapshot {key} has not been taken. {}", snapshot.text("status.error.message"));
    let is_late = snapshot.time("metadata.creationTimestamp").is_some_and(|time| time + CUT_WITHIN < observed.now);
    Ok(if is_late { Progress::Failed(why) } else { Progress::Running(why) })
}

/// Keeps the entry's status up to date. `file` is the backup's.
pub fn copy(
    decision: &mut Decision,
    session: &Session<'_>,
    entry: &mut Entry,
    (file, may_take): (&str, bool),
) -> Result<Progress<()>, ReadError> {
    let (observed, key, part) = (session.observed, place(session, entry), entry.key().to_string());
    let mut claim = HostName::of(&entry.key()).to_string();
    // With one host for each PVC, restic finds the last snapshot, and reads only the files that have changed since.
    let arguments = vec![format!("--host={part}"), format!("--tag={file}")];
    let SavedVolume { owner, node, .. } = entry.volume.clone();
    let script = if session.greeting.is_new { FIRST_BACKUP } else { BACKUP };
    let mut restic = Restic { script, arguments, owner, near: node, ..Restic::default() };
    if entry.status.volume_snapshot_class_name.is_some() {
        if let Err(unready) = clone(decision, session, entry, may_take)?.done() {
            return Ok(unready);
        }
        claim.clone_from(&key.name);
        restic.arguments.push("--ignore-inode".into());
    } else if !observed.has::<Job>(&key) {
        let labels = format!("{}={}", names::NAMESPACE, entry.volume.namespace);
        let pods = observed.history.answer(Query::list(POD, &key.namespace, &labels))?;
        restic.beside = pods.iter().find(|pod| has_mounted(pod, &claim)).and_then(|pod| Pod::parse(pod)?.spec);
    }
    restic.mounts.push((claim, "/data".into()));
    let progress = session.restic(decision, &part, restic)?;
    let (said, status) = (session.report(decision, &part).unwrap_or_default(), &mut entry.status);
    if progress != Progress::Done(()) {
        status.phase = Phase::Copying;
        (status.size_bytes, status.done_bytes) = (said.int("total_bytes"), said.int("bytes_done"));
        return Ok(progress);
    } else if said.text("snapshot_id").is_empty() {
        return Ok(Progress::Running(format!("the log of the Job {key} cannot be read")));
    }
    entry.volume.snapshot = format!("{:.64}", said.text("snapshot_id"));
    let size = said.int("total_bytes_processed");
    (status.phase, status.size_bytes, status.done_bytes) = (Phase::Completed, size, size);
    (status.added_bytes, status.restic_snapshot) = (said.int("data_added_packed"), Some(entry.volume.snapshot.clone()));
    Ok(progress)
}

fn clone(
    decision: &mut Decision,
    session: &Session<'_>,
    entry: &Entry,
    may_take: bool,
) -> Result<Progress<()>, ReadError> {
    let key = place(session, entry);
    if let Some(pvc) = session.observed.get::<PersistentVolumeClaim>(&key) {
        // A StorageClass that retains would leave a PV behind at every backup. One that was there before stays.
        let provisioned = bound_pv(session.observed, &pvc)?.filter(|pv| pv.name().ends_with(pvc.uid()));
        if let Some(pv) = provisioned.filter(|pv| json!(pv).text(POLICY) == RETAIN) {
            let patch = json!({"metadata": {"uid": pv.uid()}, "spec": {"persistentVolumeReclaimPolicy": "Delete"}});
            decision.write(session.observed, [Write::patch(pv.address(), patch)]);
        }
        return Ok(Progress::Done(()));
    }
    Ok(match capture(decision, session, entry, may_take)?.done() {
        Err(unready) => unready,
        Ok(false) => Progress::Running(format!("the VolumeSnapshot {key} is not ready to use")),
        Ok(true) => {
            let (api_group, kind) = (Some(SNAPSHOT.group().into()), SNAPSHOT.kind.into());
            let data_source = Some(TypedLocalObjectReference { api_group, kind, name: key.name.clone() });
            let spec = Some(PersistentVolumeClaimSpec { data_source, ..claim_spec(&entry.volume) });
            let metadata = restic::metadata(session.config, &session.run, key);
            session.create(decision, Write::create(&PersistentVolumeClaim { metadata, spec, status: None }))
        }
    })
}

/// Frees the quota that a finished volume's Job, clone and snapshot take.
pub fn release(decision: &mut Decision, session: &Session<'_>, entry: &Entry) -> Result<(), ReadError> {
    let key = place(session, entry);
    decision.prune(session.observed, |address, _| address.key == key);
    let snapshot = snapshot(session, entry)?.filter(|snapshot| !snapshot.is_terminating());
    decision.write(session.observed, snapshot.map(|one| Write::delete_at(SNAPSHOT.of(one), one.uid(), None)));
    Ok(())
}
