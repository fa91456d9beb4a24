//! Replaces the key that encrypts a tenant's Secrets, so that at no moment an API server lacks the key to one.
//!
//! Every API server first reads with the new key, and then writes with it. The old key is dropped only when every
//! Secret has been rewritten. How far that has come is kept beside the keys, so that one write changes both.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::hash;

use crate::kinds::Kind;
use crate::names::CONTROL_PLANE;
use crate::observe::Observed;
use crate::pki::Keys;
use crate::pods::PodExt;
use crate::rotation::{Rotation, Stage};
use crate::tasks::TaskKind;

/// The key that API servers write with.
pub const KEY: &str = "encryption.key";
const NEXT: &str = "encryption.next";
/// The keys that were replaced, one a line, newest first. Snapshots of etcd from before a rotation need them.
pub const RETIRED: &str = "encryption.retired";
const RECORD: &str = "encryption.rotation";
/// The control plane's Secret has these too, so that a rotation goes on if the CA Secret is lost.
pub const ENTRIES: [&str; 4] = [KEY, NEXT, RETIRED, RECORD];
/// Annotation on the control plane's pod template, which holds the [`stamp`].
pub const ANNOTATION: &str = "sublet.dev/encryption-rotation";
const RETIRED_KEPT: usize = 10;

pub fn rotation(keys: &Keys) -> Option<Rotation> {
    serde_json::from_str(keys.get(RECORD)).ok()
}

pub fn record(keys: &mut Keys, generation: u32, stage: Stage) {
    keys.set(RECORD, json!(Rotation { generation, stage, ..Rotation::default() }).to_string());
}

/// Puts another key in place of the present one, which is kept once there has been a rotation. Data that comes back with
/// that key is then rotated again, and so read with every key that a rotation under way may have left it with.
pub fn replace_key(keys: &mut Keys, new: String) {
    let old = keys.get(KEY).to_owned();
    if old != new && rotation(keys).is_some() {
        let earlier = keys.get(RETIRED).lines().filter(|key| *key != old);
        let retired = std::iter::once(old.as_str()).chain(earlier).collect::<Vec<_>>().join("\n");
        keys.set(RETIRED, retired);
    }
    keys.set(KEY, new);
}

pub fn is_under_way(keys: &Keys) -> bool {
    rotation(keys).is_some_and(|rotation| rotation.stage != Stage::Rotated)
}

/// The encryption providers. An API server writes with the first, and tries each in turn to read, even if
/// their keys have the same name. So the name never changes, and a backup needs to hold only a key.
///
/// A rotation reads with every retired key, so that it also recovers the Secrets of an old snapshot.
pub fn configuration(keys: &Keys) -> String {
    let others = [NEXT, RETIRED].map(|entry| if is_under_way(keys) { keys.get(entry) } else { "" });
    let all = std::iter::once(keys.get(KEY)).chain(others.into_iter().flat_map(str::lines));
    let secretbox = |key: &str| json!({"secretbox": {"keys": [{"name": "sublet", "secret": key}]}});
    let providers: Vec<_> = all.map(secretbox).chain([json!({"identity": {}})]).collect();
    let resources = json!([{"resources": ["secrets"], "providers": providers}]);
    json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources})
        .to_string()
}

/// The annotation's value on the pods that have exactly these keys, while a rotation is under way.
pub fn stamp(keys: &Keys) -> Option<String> {
    Some(format!("{}-{}", rotation(keys)?.stamp()?, hash(&[&configuration(keys)])))
}

/// The generation that a rotation is to begin for. A restore brings back its backup's key, which may be a retired one.
pub fn requested(keys: &Keys, asked: Option<u32>) -> Option<u32> {
    let is_retired = keys.get(RETIRED).lines().any(|key| key == keys.get(KEY));
    asked.filter(|asked| is_retired || rotation(keys).is_none_or(|rotation| rotation.generation != *asked))
}

/// Identifies the API servers, once all of them serve with this stage's keys. It is the input of the task that rewrites
/// Secrets, whose result says nothing about other pods: their etcd may have been restored.
pub fn rollout(keys: &Keys, observed: &Observed<'_>) -> Option<String> {
    let (wanted, plane) = (stamp(keys)?, &observed.control_plane);
    // A pod that is leaving can still write.
    let pods: Vec<Pod> = observed.pods(CONTROL_PLANE).into_iter().filter(|pod| !pod.is_finished()).collect();
    let all_have_it = pods.iter().chain(plane.pods()).all(|pod| pod.annotation(ANNOTATION) == Some(wanted.as_str()));
    let all_serve = !plane.replicas.is_empty() && plane.serving() == plane.replicas.len();
    let identity: Vec<&str> = plane.pods().map(Kind::uid).chain([wanted.as_str()]).collect();
    (all_have_it && all_serve).then(|| hash(&identity))
}

/// That of a backup, or of a restore's check of its file. It reads the key once.
fn has_running_job(observed: &Observed<'_>) -> bool {
    let runs = |job: &Value| !job.is_condition_true("Complete") && !job.is_condition_true("Failed");
    observed.list_json::<Job>().any(runs)
}

/// Takes the next step, if one is due. A rotation always finishes before another begins.
pub fn advance(keys: &mut Keys, asked: Option<u32>, observed: &Observed<'_>) {
    // A restore replaces the key.
    if observed.restore().attempt.is_some() {
        return;
    }
    let Rotation { generation, stage, .. } = rotation(keys).unwrap_or_default();
    let is_rewritten = |input: String| observed.tasks.last(TaskKind::Secrets, &input).is_complete();
    match stage {
        Stage::Rotated => {
            if let Some(asked) = requested(keys, asked).filter(|_| !has_running_job(observed)) {
                keys.ensure_random(NEXT);
                record(keys, asked, Stage::Trusting);
            }
        }
        Stage::Trusting => {
            keys.ensure_random(NEXT);
            if rollout(keys, observed).is_some() {
                let new = keys.0.remove(NEXT).unwrap_or_default();
                replace_key(keys, new);
                record(keys, generation, Stage::Retiring);
            }
        }
        Stage::Retiring => {
            if rollout(keys, observed).is_some_and(is_rewritten) {
                let kept = keys.get(RETIRED).lines().take(RETIRED_KEPT).collect::<Vec<_>>().join("\n");
                keys.set(RETIRED, kept);
                record(keys, generation, Stage::Rotated);
            }
        }
    }
}
