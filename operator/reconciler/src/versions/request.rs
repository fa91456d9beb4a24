//! Which Kubernetes, etcd and CoreDNS a tenant is to run. It keeps what it has until `spec.version` is edited.

#[cfg(test)]
mod tests;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Namespace;
use sublet_core::catalogue::{self, Catalogue};
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::settings::OLDEST_MINOR;
use sublet_crds::{Components, VirtualCluster, VirtualClusterClassSpec};

use super::etcd;
use crate::kinds::Kind;
use crate::pods::{ETCD, container};

/// Annotation on the StatefulSet and on a retained workload namespace: the Kubernetes that last began to serve.
pub const VERSION: &str = "sublet.dev/version";
/// Annotation beside it: [`Components`].
pub const COMPONENTS: &str = "sublet.dev/components";
/// The etcd and CoreDNS of a tenant without that annotation, unless its class names others.
const UNRECORDED: (&str, &str) = ("etcd:3.5.16-0", "coredns/coredns:v1.8.4");

/// What an existing tenant runs.
#[derive(Clone, Debug)]
pub struct Running {
    pub kubernetes: String,
    pub components: Option<Components>,
    /// The full name of etcd's image, if there is a StatefulSet to tell it.
    pub etcd: Option<String>,
}

impl Running {
    /// The StatefulSet records it too, because a backup of the host may be restored without status.
    pub fn of(set: Option<&StatefulSet>, cluster: &VirtualCluster) -> Option<Self> {
        let annotated = set.and_then(|set| {
            let etcd = container(set.spec.template.spec.as_ref(), ETCD);
            Some(Self { etcd: etcd.and_then(|etcd| etcd.image.clone()), ..Self::annotated_on(set)? })
        });
        annotated.or_else(|| {
            let status = cluster.status.as_ref()?;
            Some(Self { kubernetes: status.version.clone()?, components: status.components.clone(), etcd: None })
        })
    }

    /// The same, or else what last wrote to the data that an earlier tenant of this name retained.
    pub fn or_retained(
        set: Option<&StatefulSet>,
        cluster: &VirtualCluster,
        workloads: Option<&Namespace>,
    ) -> Option<Self> {
        Self::of(set, cluster).or_else(|| Self::annotated_on(workloads?))
    }

    fn annotated_on(object: &impl Kind) -> Option<Self> {
        let components = object.annotation(COMPONENTS).and_then(|text| serde_json::from_str(text).ok());
        Some(Self { kubernetes: object.annotation(VERSION)?.to_owned(), components, etcd: None })
    }
}

pub fn minor(version: &str) -> u32 {
    catalogue::minor(version).unwrap_or_default()
}

/// What is to run. Images are named as in a class.
#[derive(Debug)]
pub struct Versions {
    /// A release, without a leading `v`.
    pub kubernetes: String,
    /// The Kubernetes version that last began to serve, unless the tenant is new.
    pub running: Option<String>,
    /// `spec.version`, without a leading `v`.
    pub requested: Option<String>,
    /// Whether that is an edit which has yet to be carried out.
    pub is_edited: bool,
    /// The etcd that suits the data as it is now.
    pub etcd: String,
    /// The etcd images to upgrade to next, in order.
    pub etcd_steps: Vec<String>,
    pub etcdutl: String,
    pub dns: String,
    /// What `dns` would be if the class had no `images.dns`.
    pub own_dns: String,
    pub recorded: Components,
}

impl Versions {
    pub fn etcd_minor(&self) -> Option<u32> {
        etcd::release(&self.etcd).map(|(minor, _)| minor)
    }
}

pub struct Request<'a> {
    pub version: Option<&'a str>,
    pub class: &'a VirtualClusterClassSpec,
    pub class_name: &'a str,
    pub running: Option<&'a Running>,
    pub host_minor: u32,
    /// Whether the tenant's own etcd has data that outlasts its pod.
    pub keeps_data: bool,
}

/// An entry is a minor version, or one release.
pub fn covers(entry: &str, version: &str) -> bool {
    version.strip_prefix(entry.trim_start_matches('v')).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn invalid(message: String) -> Problem {
    Reason::InvalidSpec.because(message)
}

/// The releases that a class names, oldest first: the catalogue's, or those that it allows in their place.
fn offered(class: &VirtualClusterClassSpec, catalogue: &Catalogue) -> Vec<String> {
    let known = catalogue.0.values().map(|entry| entry.kubernetes.as_str());
    let Some(allowed) = &class.allowed_versions else { return known.map(str::to_owned).collect() };
    let named = allowed.iter().map(|entry| entry.trim_start_matches('v'));
    let mut releases: Vec<_> = known.chain(named.filter(|entry| catalogue::patch(entry).is_some())).collect();
    releases.retain(|release| allowed.iter().any(|entry| covers(entry, release)));
    releases.sort_by_key(|release| (minor(release), catalogue::patch(release)));
    releases.dedup();
    releases.into_iter().map(str::to_owned).collect()
}

impl Request<'_> {
    /// The releases that a new tenant of this class can have on this host, oldest first.
    pub fn available(class: &VirtualClusterClassSpec, host_minor: u32) -> Vec<String> {
        let mut releases =
            Catalogue::with(&class.versions).map(|catalogue| offered(class, &catalogue)).unwrap_or_default();
        let newest = if class.allow_newer_than_host { u32::MAX } else { host_minor };
        releases.retain(|release| (OLDEST_MINOR..=newest).contains(&minor(release)));
        releases
    }

    /// The same, for a message. Whoever gets it may not read the class.
    pub fn offer(class: &VirtualClusterClassSpec, host_minor: u32) -> String {
        let releases = Self::available(class, host_minor);
        if releases.is_empty() {
            "no version is on offer".to_owned()
        } else {
            format!("the versions on offer are {}", releases.join(", "))
        }
    }

    pub fn resolve(&self) -> Result<Versions, Problem> {
        let invalid_class = |why: String| invalid(format!("the class {}: {why}", self.class_name));
        let catalogue = Catalogue::with(&self.class.versions).map_err(invalid_class)?;
        let requested = self.version.map(|version| version.trim_start_matches('v').to_owned());
        let recorded = self.recorded(requested.as_ref());
        let is_edited = self.running.is_some() && requested.is_some() && requested != recorded.requested_version;
        let kubernetes = self.kubernetes(&catalogue, requested.as_deref(), is_edited)?;
        let entry = catalogue.nearest(minor(&kubernetes)).ok_or_else(|| invalid_class("no version is known".into()))?;

        let images = &self.class.images;
        let kept_etcd = recorded.etcd.as_ref().filter(|held| !is_edited || etcd::is_downgrade(held, &entry.etcd));
        let wanted = images.etcd.as_ref().or(kept_etcd).unwrap_or(&entry.etcd);
        let etcd = recorded.etcd.as_ref().filter(|_| self.keeps_data).unwrap_or(wanted);
        let own_dns = recorded.dns.as_ref().filter(|_| !is_edited).unwrap_or(&entry.dns).clone();
        Ok(Versions {
            etcd_steps: etcd::steps(&catalogue, etcd, wanted).map_err(invalid_class)?,
            etcdutl: etcd::with_etcdutl(&catalogue, etcd).to_owned(),
            etcd: etcd.clone(),
            dns: images.dns.as_ref().unwrap_or(&own_dns).clone(),
            own_dns,
            kubernetes,
            running: self.running.map(|running| running.kubernetes.clone()),
            requested,
            is_edited,
            recorded,
        })
    }

    fn recorded(&self, requested: Option<&String>) -> Components {
        let Some(running) = self.running else { return Components::default() };
        let images = &self.class.images;
        // The class may have changed since the pod was made.
        let presumed = images.etcd.as_deref().unwrap_or(UNRECORDED.0);
        let other = running.etcd.as_deref().filter(|image| !image.ends_with(presumed));
        running.components.clone().unwrap_or_else(|| Components {
            requested_version: requested.filter(|requested| **requested == running.kubernetes).cloned(),
            etcd: Some(other.unwrap_or(presumed).to_owned()),
            dns: images.dns.is_none().then(|| UNRECORDED.1.to_owned()),
        })
    }

    fn kubernetes(&self, catalogue: &Catalogue, requested: Option<&str>, is_edited: bool) -> Result<String, Problem> {
        let running = self.running.map(|running| running.kubernetes.as_str());
        let wanted = match (requested, running) {
            (Some(release), _) if catalogue::patch(release).is_some() => release.to_owned(),
            (_, Some(running)) if !is_edited => running.to_owned(),
            (Some(line), _) => {
                let release = self.release(catalogue, line)?;
                let is_ahead =
                    |running: &&str| covers(line, running) && catalogue::patch(running) > catalogue::patch(&release);
                running.filter(is_ahead).map_or(release.clone(), str::to_owned)
            }
            (None, _) => self.default(catalogue)?,
        };
        let (to, host) = (minor(&wanted), self.host_minor);
        match running.map(|running| (running, minor(running))) {
            _ if to < OLDEST_MINOR => Err(invalid(format!(
                "spec.version: {wanted} is older than 1.{OLDEST_MINOR}, the oldest that works; {}",
                Self::offer(self.class, host)
            ))),
            Some((running, from)) if to < from => Err(invalid(format!(
                "spec.version: {wanted} would be a downgrade from {running}, which Kubernetes does not support"
            ))),
            Some((running, from)) if to > from + 1 => Err(invalid(format!(
                "spec.version: {wanted} would skip a minor version; go from {running} to 1.{} first",
                from + 1
            ))),
            // What runs already is not stopped.
            Some((_, from)) if to == from => Ok(wanted),
            _ if to > host && !self.class.allow_newer_than_host => Err(Reason::NotAllowed.because(format!(
                "the class {} does not allow the version {wanted}, since the host runs 1.{host} and would drop the \
                     newer fields of pods, and its allowNewerThanHost is not set; {}",
                self.class_name,
                Self::offer(self.class, host)
            ))),
            _ => Ok(wanted),
        }
    }

    /// One that the class does not allow is resolved all the same, so that its refusal can name it.
    fn release(&self, catalogue: &Catalogue, line: &str) -> Result<String, Problem> {
        let newest = offered(self.class, catalogue).into_iter().rfind(|release| covers(line, release));
        newest.or_else(|| Some(catalogue.0.get(&minor(line))?.kubernetes.clone())).ok_or_else(|| {
            let offer = Self::offer(self.class, self.host_minor);
            invalid(format!("spec.version: the version catalogue has no {line}; {offer}"))
        })
    }

    fn default(&self, catalogue: &Catalogue) -> Result<String, Problem> {
        match self.class.default_version.as_deref().map(|version| version.trim_start_matches('v')) {
            Some(release) if catalogue::patch(release).is_some() => Ok(release.to_owned()),
            Some(line) => self.release(catalogue, line),
            None => {
                let offered = offered(self.class, catalogue);
                let fitting = offered.iter().rfind(|release| minor(release) <= self.host_minor).or(offered.first());
                fitting.cloned().map_or_else(|| self.release(catalogue, &format!("1.{}", self.host_minor)), Ok)
            }
        }
    }
}
