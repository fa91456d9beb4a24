//! Which volumes a backup saves, how, and how far it has got. The hooks have to be undone even if the backup is deleted,
//! so this is a ConfigMap in the operator's namespace.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::storage::v1::StorageClass;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sublet_backup::{Owner, SavedVolume};
use sublet_core::json::Json;
use sublet_core::kinds::snapshot;
use sublet_core::names::{self, HostName};
use sublet_core::resource::{Key, POD, PVC};
use sublet_core::selector::{Operator, Selector};
use sublet_core::sync::labels;
use sublet_crds::{BackupHook, BackupVolumes, VolumeBackupPhase as Phase, VolumeBackupStatus};

use crate::history::ReadError;
use crate::names::Names;
use crate::observe::Observed;
use crate::tasks::Exec;
use crate::write::Query;

const DEFAULT_HOOK_SECONDS: u32 = 30;
const DEFAULT_CLASS: &str = "snapshot.storage.kubernetes.io/is-default-class";
pub const QUIESCED: &str = "Application";

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    /// The UID of the VirtualClusterBackup.
    pub backup: String,
    pub entries: Vec<Entry>,
    pub pre: Vec<Exec>,
    pub post: Vec<Exec>,
    pub hooks: Hooks,
    pub failure: Option<String>,
    pub changed_at: Timestamp,
}

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entry {
    pub volume: SavedVolume,
    pub status: VolumeBackupStatus,
    /// Whether it is captured between the hooks.
    pub is_hooked: bool,
}

/// Each is recorded before it is acted on.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub enum Hooks {
    Due,
    Quiescing,
    Quiesced,
    Resuming,
    #[default]
    Over,
}

impl Entry {
    pub fn key(&self) -> Key {
        Key::new(&self.status.namespace, &self.status.name)
    }

    pub fn is_open(&self) -> bool {
        self.status.phase == Phase::Pending
    }
}

impl Record {
    pub fn key(names: &Names) -> Key {
        Key::new(&names.operator_namespace, &format!("{}-volumes", names.id))
    }

    pub fn of(stored: &ConfigMap) -> Self {
        stored.data.iter().find_map(|data| serde_json::from_str(data.get("record")?).ok()).unwrap_or_default()
    }

    pub fn data(&self) -> std::collections::BTreeMap<String, String> {
        [("record".to_owned(), json!(self).to_string())].into()
    }

    /// Whether restic has more to do.
    pub fn is_copying(&self) -> bool {
        self.failure.is_none() && self.entries.iter().any(Entry::is_open)
    }

    /// For the tenant's PVCs in `picked`.
    pub fn plan(observed: &Observed<'_>, settings: &BackupVolumes, picked: &[Key]) -> Result<Self, ReadError> {
        let copies =
            |resource| observed.history.answer(Query::list(resource, observed.names.id.as_str(), names::NAMESPACE));
        let mut record = Self::from_copies(settings, picked, copies(PVC)?, copies(POD)?);
        let open = record.entries.iter_mut().filter(|entry| entry.is_open());
        for Entry { volume, status, .. } in open.filter(|_| settings.use_snapshots != Some(false)) {
            status.volume_snapshot_class_name = snapshot_class(observed, &volume.storage_class)?;
        }
        record.settle();
        Ok(Self { changed_at: observed.now, ..record })
    }

    fn from_copies(settings: &BackupVolumes, picked: &[Key], pvcs: &[Value], pods: &[Value]) -> Self {
        let (mut record, mut hooked) = (Self::default(), Vec::<&Value>::new());
        for key in picked {
            let name = HostName::of(key);
            let users: Vec<_> = pods.iter().filter(|pod| has_mounted(pod, name.as_str())).collect();
            let mut entry = entry(key, pvcs.iter().find(|copy| copy.name() == name.as_str()), users.first().copied());
            if entry.is_open() {
                let hooks = |pod| settings.hooks.iter().filter(move |hook| runs_in(hook, pod));
                entry.is_hooked = users.iter().any(|pod| hooks(*pod).next().is_some());
                let is_quiesced = entry.is_hooked && users.iter().all(|pod| hooks(*pod).any(|hook| hook.pre.is_some()));
                entry.status.consistency = is_quiesced.then(|| QUIESCED.into());
                hooked.extend(users);
            }
            record.entries.push(entry);
        }
        hooked.sort_by_key(|pod| pod.name().to_owned());
        hooked.dedup_by_key(|pod| pod.name().to_owned());
        for hook in &settings.hooks {
            for pod in hooked.iter().filter(|pod| runs_in(hook, pod)) {
                record.pre.extend(hook.pre.as_ref().map(|command| exec(hook, pod, command)));
                record.post.extend(hook.post.as_ref().map(|command| exec(hook, pod, command)));
            }
        }
        record.post.reverse();
        record
    }

    /// What follows from which volumes have a CSI snapshot.
    fn settle(&mut self) {
        for Entry { volume, status, .. } in self.entries.iter_mut().filter(|entry| entry.is_open()) {
            let is_live = status.volume_snapshot_class_name.is_none();
            if is_live && !volume.node.is_empty() && volume.access_modes == ["ReadWriteOncePod"] {
                (status.phase, status.consistency) = (Phase::LeftOut, None);
                status.message = Some("it is ReadWriteOncePod and in use, so it needs a CSI snapshot".into());
            } else {
                status.consistency.get_or_insert_with(|| if is_live { "None" } else { "Crash" }.into());
            }
        }
        // An application stays quiesced until its live volumes are copied, so those go first.
        self.entries.sort_by_key(|entry| (!entry.is_hooked, entry.status.volume_snapshot_class_name.is_some()));
        if self.entries.iter().any(|entry| entry.is_hooked && entry.is_open()) {
            self.hooks = Hooks::Due;
        }
    }
}

/// Whether the copy of a pod is using the host's PVC of this name.
pub fn has_mounted(pod: &Value, claim: &str) -> bool {
    let is_it = |volume: &Value| volume.text("persistentVolumeClaim.claimName") == claim;
    let is_placed = pod.has("spec.nodeName") && !["Succeeded", "Failed"].contains(&pod.text("status.phase"));
    is_placed && pod.items("spec.volumes").iter().any(is_it)
}

fn runs_in(hook: &BackupHook, pod: &Value) -> bool {
    let selects = |selector| {
        let mut selector = labels::across(selector, Selector::default());
        if let Some(namespace) = &hook.namespace {
            selector = selector.with(names::NAMESPACE, Operator::In, &[namespace]);
        }
        selector.matches(pod.labels())
    };
    pod.text("status.phase") == "Running" && Selector::parse("", &hook.selector.0).is_ok_and(selects)
}

fn exec(hook: &BackupHook, pod: &Value, command: &[String]) -> Exec {
    Exec {
        namespace: pod.label(names::NAMESPACE).unwrap_or_default().into(),
        pod: pod.annotation(names::NAME).unwrap_or_default().into(),
        container: hook.container.clone(),
        command: command.to_vec(),
        timeout_seconds: hook.timeout_seconds.unwrap_or(DEFAULT_HOOK_SECONDS),
    }
}

fn entry(key: &Key, copy: Option<&Value>, user: Option<&Value>) -> Entry {
    let Key { namespace, name } = key.clone();
    let status = VolumeBackupStatus { namespace: namespace.clone(), name: name.clone(), ..<_>::default() };
    let left_out = |why: &str| Entry {
        status: VolumeBackupStatus { phase: Phase::LeftOut, message: Some(why.into()), ..status.clone() },
        ..Entry::default()
    };
    let copy = match copy {
        None => return left_out("the host has no volume for it: it is Lost or refused, or its PV is the tenant's own"),
        Some(copy) if sublet_core::volumes::names_own_pv(copy) => return left_out("its PV is the tenant's own"),
        Some(copy) if copy.is_terminating() => return left_out("it is being deleted"),
        Some(copy) if copy.text("status.phase") != "Bound" => return left_out("it is not bound"),
        Some(copy) if copy.text("spec.volumeMode") == "Block" => {
            return left_out("it is a block volume, with no files");
        }
        Some(copy) => copy,
    };
    let volume = SavedVolume {
        namespace,
        name,
        uid: copy.annotation(names::UID).unwrap_or_default().into(),
        snapshot: String::new(),
        storage_class: copy.text("spec.storageClassName").into(),
        capacity: copy.at("status.capacity")["storage"].text("").into(),
        access_modes: copy.texts("spec.accessModes").map(str::to_owned).collect(),
        node: user.map_or("", |pod| pod.text("spec.nodeName")).into(),
        owner: user.map(|pod| owner(pod, copy.name())).unwrap_or_default(),
    };
    Entry { volume, status, is_hooked: false }
}

fn owner(pod: &Value, claim: &str) -> Owner {
    let volume = pod.items("spec.volumes").iter().find(|one| one.text("persistentVolumeClaim.claimName") == claim);
    let is_it = |mount: &Value| volume.is_some_and(|volume| volume["name"] == mount["name"]);
    let container = pod.items("spec.containers").iter().find(|one| one.items("volumeMounts").iter().any(is_it));
    let id = |field: &str| {
        let path = format!("securityContext.{field}");
        container.and_then(|container| container.int(&path)).or_else(|| pod["spec"].int(&path))
    };
    Owner { user: id("runAsUser"), group: id("runAsGroup"), fs_group: id("fsGroup") }
}

/// One that retains its snapshots would leave one behind at every backup.
fn snapshot_class(observed: &Observed<'_>, storage_class: &str) -> Result<Option<String>, ReadError> {
    let classes = match observed.history.answer(Query::list(snapshot::CLASS, "", "")) {
        Err(ReadError::Failed(failure)) if failure.is_not_found() => return Ok(None),
        classes => classes?,
    };
    if storage_class.is_empty() {
        return Ok(None);
    }
    let driver = json!(observed.read::<StorageClass>(&Key::new("", storage_class))?);
    let fits = |class: &&Value| class["driver"] == driver["provisioner"] && class["deletionPolicy"] == "Delete";
    let best = classes.iter().filter(fits).min_by_key(|class| class.annotation(DEFAULT_CLASS) != Some("true"));
    Ok(best.map(|class| class.name().to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pvc(name: &str, spec: &Value) -> Value {
        let name = HostName::of(&Key::new("app", name));
        json!({"metadata": {"name": name}, "spec": spec, "status": {"phase": "Bound"}})
    }

    fn pod(name: &str, app: &str, claims: &[&str]) -> Value {
        let volume =
            |claim: &&str| json!({"persistentVolumeClaim": {"claimName": HostName::of(&Key::new("app", claim))}});
        let labels = json!({"app": app, names::NAMESPACE: "app"});
        json!({
            "metadata": {"name": name, "labels": labels, "annotations": {names::NAME: name}},
            "spec": {"nodeName": "node1", "volumes": claims.iter().map(volume).collect::<Vec<_>>()},
            "status": {"phase": "Running"},
        })
    }

    #[test]
    fn a_volume_is_consistent_only_if_all_its_pods_are_quiesced_and_one_that_is_left_out_says_why() {
        let hooks = json!([
            {"selector": "app=db", "pre": ["freeze"], "post": ["thaw"]},
            {"selector": "app=web", "namespace": "other", "pre": ["never"]},
        ]);
        let settings = serde_json::from_value(json!({"hooks": hooks})).unwrap();
        let picked = ["block", "data", "nfs", "only", "shared", "wal"].map(|name| Key::new("app", name));
        let mut pvcs = ["data", "shared", "wal", "unpicked"].map(|name| pvc(name, &json!({}))).to_vec();
        pvcs.push(pvc("block", &json!({"volumeMode": "Block"})));
        pvcs.push(pvc("only", &json!({"accessModes": ["ReadWriteOncePod"]})));
        let pods = [
            pod("db-0", "db", &["data", "wal", "shared"]),
            pod("db-1", "db", &["unpicked"]),
            pod("web", "web", &["shared", "only"]),
        ];
        let mut record = Record::from_copies(&settings, &picked, &pvcs, &pods);
        record.settle();
        let told = |Entry { status, .. }: &Entry| {
            format!("{}: {:.20}", status.name, status.consistency.as_ref().or(status.message.as_ref()).unwrap())
        };
        let expected = [
            "data: Application",
            "shared: None",
            "wal: Application",
            "block: it is a block volume",
            "nfs: the host has no volu",
            "only: it is ReadWriteOnceP",
        ];
        assert_eq!(record.entries.iter().map(told).collect::<Vec<_>>(), expected);
        let pods = [&record.pre, &record.post].map(|all| all.iter().map(|exec| &*exec.pod).collect::<Vec<_>>());
        assert_eq!((pods, record.hooks), ([vec!["db-0"], vec!["db-0"]], Hooks::Due));
    }
}
