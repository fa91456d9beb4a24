//! The stages of an upgrade: first Kubernetes, then each version of etcd, and a snapshot before every step.
//!
//! Kubernetes goes first because the same edit may set what only the new one takes, such as a feature gate.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use sublet_core::catalogue::tag;
use sublet_core::names::hash;
use sublet_crds::{Components, Images, VirtualCluster};

use super::etcd;
use super::request::Versions;
use super::snapshot::{self, Snapshot};
use crate::control_plane::ControlPlane;
use crate::kinds::Kind;
use crate::pods::{API_SERVER, ETCD, PodExt, container, has_flag};

const DEFAULT_REGISTRY: &str = "registry.k8s.io";
/// Annotation on a VirtualCluster: the version that it may go to without a snapshot.
const SKIP_SNAPSHOT: &str = "sublet.dev/skip-snapshot";
/// etcd's leader raises the cluster's version, and each member that of its data, on timers of five seconds or less.
const ETCD_SETTLES_WITHIN: Duration = Duration::from_secs(10);

/// What the pod template is to have now.
pub struct Stage {
    pub kubernetes: String,
    pub etcd: String,
    /// The step that is under way, or waited for, once Kubernetes is done.
    pub next_etcd: Option<String>,
    /// See [`etcd::SNAPSHOT_AT_ONCE`].
    pub empties_log: bool,
    /// What the next step waits for.
    pub wait: Option<Wait>,
}

#[derive(Debug, PartialEq)]
pub enum Wait {
    Snapshot(Snapshot),
    /// etcd goes to its next minor version only when all members have run the present one.
    Members,
}

/// The full name of an image: under the class's registry, unless it names one itself.
pub fn full_name(images: &Images, name: &str) -> String {
    let has_registry =
        name.split_once('/').is_some_and(|(first, _)| first.contains(['.', ':']) || first == "localhost");
    let registry = images.registry.as_deref().unwrap_or(DEFAULT_REGISTRY).trim_end_matches('/');
    if has_registry { name.to_owned() } else { format!("{registry}/{name}") }
}

pub fn version_in(spec: Option<&PodSpec>) -> Option<&str> {
    tag(container(spec, API_SERVER)?.image.as_deref()?)?.strip_prefix('v')
}

pub fn version_of(pod: &Pod) -> Option<&str> {
    version_in(pod.spec.as_ref())
}

pub struct Upgrade<'a> {
    pub cluster: &'a VirtualCluster,
    pub images: &'a Images,
    pub versions: &'a Versions,
    pub plane: &'a ControlPlane,
}

impl Upgrade<'_> {
    fn template_has_etcd(&self, image: &str) -> bool {
        container(self.plane.template(), ETCD).is_some_and(|etcd| etcd.image == Some(full_name(self.images, image)))
    }

    fn have_members_settled(&self, now: Timestamp) -> bool {
        let has_settled = |pod: &Pod| pod.ready_changed_at().is_some_and(|since| since + ETCD_SETTLES_WITHIN <= now);
        self.plane.is_settled() && self.plane.pods().all(has_settled)
    }

    fn snapshot(&self, step: &str, now: Timestamp) -> Option<Wait> {
        let (versions, storage) = (self.versions, &self.cluster.spec.control_plane.storage);
        let skipped = self.cluster.annotation(SKIP_SNAPSHOT).map(|version| version.trim_start_matches('v'));
        let is_skipped =
            skipped.is_some() && [Some(&*versions.kubernetes), versions.requested.as_deref()].contains(&skipped);
        if is_skipped || storage.ephemeral || storage.external {
            return None;
        }
        let generation = self.cluster.metadata.generation.unwrap_or_default();
        snapshot::awaited(self.plane, &format!("{generation}{step}"), now).map(Wait::Snapshot)
    }

    pub fn stage(&self, now: Timestamp) -> Stage {
        let Self { versions, plane, .. } = self;
        let (wanted, etcd) = (versions.kubernetes.as_str(), &versions.etcd);
        let running = versions.running.as_deref().unwrap_or(wanted);
        let present = version_in(plane.template()).unwrap_or(running);
        let has_arrived = running == wanted && plane.pods().filter_map(version_of).all(|version| version == wanted);
        let Some(next) = versions.etcd_steps.first().filter(|_| has_arrived) else {
            // Going back from a version that never served needs no snapshot either.
            let wait = if present == wanted || running == wanted { None } else { self.snapshot("", now) };
            let kubernetes = if wait.is_some() { present } else { wanted }.to_owned();
            return Stage { kubernetes, etcd: etcd.clone(), next_etcd: None, empties_log: false, wait };
        };
        let empties_log = etcd::needs_empty_log(etcd, next);
        let is_prepared = !empties_log || has_flag(container(plane.template(), ETCD), etcd::SNAPSHOT_AT_ONCE);
        let changes_minor = versions.etcd_minor() != etcd::release(next).map(|(minor, _)| minor);
        let wait = if self.template_has_etcd(next) {
            None
        } else if changes_minor && !(is_prepared && self.have_members_settled(now)) {
            Some(Wait::Members)
        } else {
            self.snapshot(&format!("etcd{:.6}", hash(&[next])), now)
        };
        let (etcd, empties_log) = if wait.is_some() { (etcd, empties_log) } else { (next, false) };
        Stage { kubernetes: wanted.into(), etcd: etcd.clone(), next_etcd: Some(next.clone()), empties_log, wait }
    }

    /// The versions in use. Until an image has served, the old one is in use, and so an edit can be taken back.
    pub fn in_use(&self, stage: &Stage) -> (String, Components) {
        let Self { versions, plane, .. } = self;
        let mut components = versions.recorded.clone();
        let serves_template = |pod: &Pod| pod.has_served() && plane.is_observed() && !plane.is_outdated(pod);
        let is_external = self.cluster.spec.control_plane.storage.external;
        if self.template_has_etcd(&stage.etcd) && plane.pods().any(serves_template) && !is_external {
            components.etcd = Some(stage.etcd.clone());
        }
        let arrived = plane.pods().any(|pod| pod.has_served() && version_of(pod) == Some(&versions.kubernetes));
        if versions.etcd_steps.is_empty() && (arrived || versions.running.is_none()) {
            components.requested_version.clone_from(&versions.requested);
        }
        // An ephemeral etcd changes in the same pod as Kubernetes, so its previous image must not be recorded.
        if versions.is_edited && versions.etcd_steps.is_empty() && arrived && !is_external {
            components.etcd = Some(versions.etcd.clone());
        }
        if versions.etcd_steps.is_empty() && arrived {
            components.dns = Some(versions.own_dns.clone());
        }
        (versions.running.as_ref().filter(|_| !arrived).unwrap_or(&stage.kubernetes).clone(), components)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use sublet_crds::VirtualClusterClassSpec;

    use super::*;
    use crate::control_plane::tests::{edit, sketch};
    use crate::versions::{Request, Running};

    fn newest() -> String {
        sublet_core::catalogue::Catalogue::shipped().0[&37].kubernetes.clone()
    }

    /// The stage of a tenant that asks for 1.37, whose one pod has been Ready for some seconds with these versions.
    fn stage(kubernetes: &str, etcd: &str, flag: &str, seconds: i64) -> (String, Option<Wait>) {
        let components = Some(Components { etcd: Some(etcd.into()), ..Components::default() });
        let (class, running) =
            (VirtualClusterClassSpec::default(), Running { kubernetes: kubernetes.into(), components, etcd: None });
        let request = Request {
            version: Some("1.37"),
            class: &class,
            class_name: "",
            running: Some(&running),
            host_minor: 37,
            keeps_data: true,
        };
        let spec = json!({"spec": {"containers": [
            {"name": ETCD, "image": full_name(&class.images, etcd), "command": [flag]},
            {"name": API_SERVER, "image": format!("kube-apiserver:v{kubernetes}")},
        ]}});
        let (mut plane, versions) = (sketch("N"), request.resolve().unwrap());
        edit(&mut plane.set, json!({"spec": {"template": spec}}));
        edit(&mut plane.replicas[0], spec);
        let upgrade =
            Upgrade { cluster: &VirtualCluster::default(), images: &class.images, versions: &versions, plane: &plane };
        let stage = upgrade.stage(Timestamp::from_second(seconds).unwrap());
        (format!("{} {} {}", stage.kubernetes, stage.etcd, stage.empties_log), stage.wait)
    }

    #[test]
    fn nothing_moves_before_its_snapshot_and_etcd_not_before_kubernetes() {
        for (kubernetes, etcd) in [("1.36.1", "etcd:v3.6.14"), (newest().as_str(), "etcd:3.5.16-0")] {
            let (template, wait) = stage(kubernetes, etcd, "", 100);
            assert_eq!(template, format!("{kubernetes} {etcd} false"));
            assert!(matches!(wait, Some(Wait::Snapshot(Snapshot::Due { .. }))), "{wait:?}");
        }
    }

    #[test]
    fn etcd_3_7_waits_until_3_6_has_run_for_a_while_with_an_empty_log() {
        let waiting = || (format!("{} etcd:v3.6.14 true", newest()), Some(Wait::Members));
        assert_eq!(stage(&newest(), "etcd:v3.6.14", "", 100), waiting());
        assert_eq!(stage(&newest(), "etcd:v3.6.14", etcd::SNAPSHOT_AT_ONCE, 1), waiting());
        assert!(matches!(stage(&newest(), "etcd:v3.6.14", etcd::SNAPSHOT_AT_ONCE, 100).1, Some(Wait::Snapshot(_))));
    }
}
