//! Restores a backup's volumes into new PVCs that nothing uses yet. restic checks all that it reads, so a piece that is
//! missing or corrupt shows here, while the tenant is still untouched.

use std::collections::BTreeMap;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::{Value, json};
use sublet_backup::{Access, SavedVolume};
use sublet_core::bounds::Offer;
use sublet_core::json::Json;
use sublet_core::names::{self, HostName};
use sublet_core::resource::{Key, POD, PVC};

use super::copy::claim_spec;
use super::install::{self, FILLED};
use super::session::{Progress, Session, close, run_of};
use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::observe::Observed;
use crate::resolve::Config;
use crate::resolve::backups::Place;
use crate::resources::restic::{self, RUN, Restic};
use crate::write::{Query, Write};

/// The verb of the restore of a tenant, whose identity is its file.
pub const RESTORE: &str = "fill";
/// The verb of the restore of one namespace.
pub const NAMESPACE: &str = "fillns";
/// Few enough for any node to attach.
const UNUSED_PER_JOB: usize = 8;
/// Its arguments are pairs of a snapshot and a target. restic goes on after an error, and then fails to set the owner
/// of each file that it could not write. The kubelet would report only the last of those lines.
pub const RESTORE_EACH: &str = r#"while [ $# -gt 0 ]; do
  restic restore --json --no-lock --exclude-xattr security.selinux --target "$2" -- "$1" 2>/tmp/errors || {
    code=$?
    head -n 1000 /tmp/errors >&2
    { grep -m 1 '"message_type":"error"' /tmp/errors; tail -n 1 /tmp/errors; } >/dev/termination-log
    exit $code
  }
  shift 2
done"#;

pub struct Source<'a> {
    pub place: &'a Place,
    pub file: &'a str,
    /// This host's StorageClass for each of the backup's that it replaces.
    pub storage_classes: &'a BTreeMap<String, String>,
}

fn key_of(volume: &SavedVolume) -> Key {
    Key::new(&volume.namespace, &volume.name)
}

/// Fills a PVC for each of the file's volumes. [`install::install`] then puts them to use.
pub fn fill(
    decision: &mut Decision,
    config: &Config<'_>,
    observed: &Observed<'_>,
    source: &Source<'_>,
) -> Result<Progress<()>, ReadError> {
    let target = (source.place, source.file);
    match Session::open(decision, (config, observed), (RESTORE, source.file), target, Access::Read)?.done() {
        Ok(session) => fill_all(decision, &session, source, (source.file, session.greeting.volumes.clone())),
        Err(unready) => Ok(unready),
    }
}

/// Leaves the volumes of the file's namespace `from` on the host, for new PVCs in `to` to adopt.
pub fn restore_namespace(
    decision: &mut Decision,
    config: &Config<'_>,
    observed: &Observed<'_>,
    source: &Source<'_>,
    (from, to): (&str, &str),
) -> Result<Progress<()>, ReadError> {
    let (identity, target) = (format!("{} {from} {to}", source.file), (source.place, source.file));
    let session =
        match Session::open(decision, (config, observed), (NAMESPACE, &identity), target, Access::Read)?.done() {
            Ok(session) => session,
            Err(unready) => return Ok(unready),
        };
    let copies = observed.history.answer(Query::list(PVC, config.names.id.as_str(), names::NAMESPACE))?;
    let theirs = session.greeting.volumes.iter().filter(|volume| volume.namespace == from);
    let moved =
        |volume: &SavedVolume| SavedVolume { namespace: to.into(), uid: names::UNADOPTED.into(), ..volume.clone() };
    let mut volumes: Vec<_> = theirs.map(moved).collect();
    let copy_of =
        |volume: &SavedVolume| copies.iter().find(|copy| copy.name() == HostName::of(&key_of(volume)).as_str());
    let is_foreign = |copy: &&Value| copy.is_terminating() || !install::was_made_for(copy, &identity);
    if let Some(copy) = volumes.iter().filter_map(copy_of).find(is_foreign) {
        let why = format!("the host still has the volume of an earlier PVC, as {}", Key::of(copy));
        return Ok(if copy.is_terminating() { Progress::Running(why) } else { Progress::Failed(why) });
    }
    volumes.retain(|volume| copy_of(volume).is_none());
    // A PVC that has just been put to use is not in that list yet.
    let is_installing = install::all(observed, &identity).iter().any(Kind::is_terminating);
    if !is_installing && let Err(unready) = fill_all(decision, &session, source, (&identity, volumes))?.done() {
        return Ok(unready);
    }
    let obstacle = install::install(decision, config, observed, &identity, None)?;
    let obstacle = obstacle.or(is_installing.then(|| "the new volumes are being bound".to_owned()));
    Ok(obstacle.map_or(Progress::Done(()), Progress::Running))
}

/// Ends the Jobs of [`restore_namespace`], which goes on later with the PVCs that it has.
pub fn interrupt_namespace(decision: &mut Decision, observed: &Observed<'_>) {
    let is_its = |run: &str| run.split('-').next() == Some(NAMESPACE);
    decision.prune(observed, |at, object| ![POD, PVC].contains(&at.resource) && object.label(RUN).is_some_and(is_its));
}

fn fill_all(
    decision: &mut Decision,
    session: &Session<'_>,
    source: &Source<'_>,
    (identity, mut volumes): (&str, Vec<SavedVolume>),
) -> Result<Progress<()>, ReadError> {
    for volume in &mut volumes {
        if let Some(class) = source.storage_classes.get(&volume.storage_class) {
            volume.storage_class.clone_from(class);
        }
        if let Some(why) = misfit(session, &volume.storage_class)? {
            let advice = "name another in the restore's storageClasses";
            return Ok(Progress::Failed(format!("the PVC {}: {why}; {advice}", key_of(volume))));
        }
    }
    let (mut filled, mut how) = (0, None);
    for group in groups(&volumes, restic::is_root(session.config)) {
        match fill_group(decision, session, identity, &group)? {
            Progress::Done(()) => filled += group.len(),
            Progress::Running(what) => how = how.or(Some(what)),
            Progress::Failed(why) => {
                let names: Vec<_> = group.iter().map(|volume| key_of(volume).to_string()).collect();
                return Ok(Progress::Failed(format!(
                    "the data of {:.300} cannot be restored: {why}",
                    names.join(", ")
                )));
            }
        }
    }
    let running = |how| Progress::Running(format!("{filled} of {} new volumes are filled; {how}", volumes.len()));
    Ok(how.map_or(Progress::Done(()), running))
}

fn misfit(session: &Session<'_>, class: &str) -> Result<Option<String>, ReadError> {
    if let Err(why) = Offer(session.config.class.workloads.storage_classes.clone()).check("StorageClass", class) {
        return Ok(Some(why));
    }
    if class.is_empty() {
        return Ok(None);
    }
    Ok(match session.observed.read::<StorageClass>(&Key::new("", class))? {
        None => Some(format!("the host has no StorageClass {class}")),
        Some(found) => (found.provisioner == "kubernetes.io/no-provisioner")
            .then(|| format!("the StorageClass {class} provisions no volumes, and a restore fills only new ones")),
    })
}

/// The volumes that each Job mounts. Those that shared a node do so again, since a volume may be tied to its node.
fn groups(volumes: &[SavedVolume], is_root: bool) -> Vec<Vec<&SavedVolume>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for volume in volumes {
        groups.entry((&volume.node, (!is_root).then_some(volume.owner))).or_default().push(volume);
    }
    let size = |node: &String| if node.is_empty() { UNUSED_PER_JOB } else { usize::MAX };
    groups.iter().flat_map(|((node, _), group)| group.chunks(size(node)).map(<[_]>::to_vec)).collect()
}

fn fill_group(
    decision: &mut Decision,
    session: &Session<'_>,
    identity: &str,
    group: &[&SavedVolume],
) -> Result<Progress<()>, ReadError> {
    let (config, observed) = (session.config, session.observed);
    let (mut empty, mut unready) = (Vec::new(), None);
    let mut restic = Restic { script: RESTORE_EACH, writes: true, ..Restic::default() };
    for (index, volume) in group.iter().enumerate() {
        let key = session.key(&key_of(volume).to_string());
        match observed.get::<PersistentVolumeClaim>(&key) {
            Some(pvc) if pvc.is_terminating() => unready = Some(Progress::Running(format!("{key} is being deleted"))),
            Some(pvc) => empty.extend(pvc.annotation(FILLED).is_none().then_some(pvc)),
            None => {
                let metadata = restic::metadata(config, &session.run, key.clone());
                let metadata = install::marked(metadata, identity, &key_of(volume), &volume.uid);
                let pvc = PersistentVolumeClaim { metadata, spec: Some(claim_spec(volume)), status: None };
                unready = Some(session.create(decision, Write::create(&pvc)));
            }
        }
        // Only root can give the volume's own directory its owner and mode.
        let (snapshot, parent) = (&volume.snapshot, format!("/volumes/{index}"));
        restic.mounts.push((key.name, format!("{parent}/data")));
        restic.arguments.extend(if restic::is_root(config) {
            [snapshot.clone(), parent]
        } else {
            [format!("{snapshot}:/data"), format!("{parent}/data")]
        });
        (restic.owner, restic.near) = (volume.owner, volume.node.clone());
    }
    if let Some(unready) = unready.or(empty.is_empty().then_some(Progress::Done(()))) {
        return Ok(unready);
    }
    // By their UIDs, so that no Job that filled earlier PVCs of these names counts.
    let pvcs = restic.mounts.iter().filter_map(|(name, _)| observed.json(&PVC.keyed(&config.names.in_workloads(name))));
    let part: String = pvcs.map(Json::uid).collect();
    if let Err(unready) = session.restic(decision, &part, restic)?.done() {
        return Ok(unready);
    }
    let mark = |pvc: &PersistentVolumeClaim| {
        Write::patch(pvc.address(), json!({"metadata": {"uid": pvc.uid(), "annotations": {FILLED: "true"}}}))
    };
    // Even a pod that has ended keeps its PVCs from being deleted.
    let job = observed.get::<Job>(&session.key(&part)).map(|job| Write::delete(&job, None));
    decision.write(observed, empty.iter().map(mark).chain(job));
    Ok(Progress::Running("the Job is done".into()))
}

/// Ends the Jobs of a restore whose PVCs are filled.
pub fn finish(decision: &mut Decision, observed: &Observed<'_>, file: &str) {
    close(decision, observed, &run_of(RESTORE, file));
}

#[cfg(test)]
mod tests {
    use sublet_backup::Owner;

    use super::*;

    #[test]
    fn volumes_of_one_node_are_filled_by_one_job_unless_that_cannot_be_root() {
        let volume = |node: &str, user| SavedVolume {
            node: node.into(),
            owner: Owner { user: Some(user), ..Owner::default() },
            ..<_>::default()
        };
        let mut volumes = vec![volume("", 1); 9];
        volumes.extend([volume("a", 1), volume("b", 1), volume("a", 2)]);
        let sizes = |is_root| groups(&volumes, is_root).iter().map(Vec::len).collect::<Vec<_>>();
        assert_eq!((sizes(true), sizes(false)), (vec![8, 1, 2, 1], vec![8, 1, 1, 1, 1]));
    }
}
