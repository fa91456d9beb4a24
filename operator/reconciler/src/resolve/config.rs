//! The defaults of a spec and its class, settled once.

use std::fmt::Display;
use std::time::Duration;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use serde_json::json;
use sublet_core::network::Isolation;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::Key;
use sublet_core::schedule::Schedule;
use sublet_core::selector::{Invalid, Selector};
use sublet_core::volumes;
use sublet_crds::{
    BackupDestination, Backups, CloudIdentity, Components, ExternalEtcd, Plugin, VirtualCluster,
    VirtualClusterClassSpec, VirtualClusterSpec,
};

use super::backups::{self, Place};
use crate::control_plane::MAX_REPLICAS;
use crate::names::Names;
use crate::observe::Observed;
use crate::options::Install;
use crate::pki::YEAR;
use crate::rollback::Previous;
use crate::versions::stage::{Stage, Upgrade, full_name};
use crate::versions::{self, Versions};

const DEFAULT_KEY_OVERLAP: Duration = Duration::from_hours(24);

pub struct Config<'a> {
    pub install: &'a Install,
    pub names: &'a Names,
    pub cluster: &'a VirtualCluster,
    pub spec: &'a VirtualClusterSpec,
    pub class: &'a VirtualClusterClassSpec,
    pub versions: Versions,
    /// How far the pod template has got on its way to `versions`.
    pub stage: Stage,
    /// The versions that have served.
    pub in_use: (String, Components),
    /// A hash of the control plane that is asked for. `resources::attempt::recall` sets it, and `previous`.
    pub attempt: String,
    /// While a change to the control plane's pods is unproven, or has failed.
    pub previous: Option<Previous>,
    /// As many as the spec asks for, unless that was part of a change that failed.
    pub replicas: usize,
    /// For the tenant's pods, within the class's.
    pub nodes: Selector,
    pub syncer_nodes: Selector,
    pub control_plane_nodes: Selector,
    /// Selects the host's unclaimed PVs that the tenant may bind.
    pub offered_volumes: Option<Selector>,
    pub service_ranges: Vec<String>,
    /// `spec.backups` under the class's policy.
    pub backups: Backups,
    pub backup_schedule: Option<Schedule>,
}

/// The selector in a field, if it has one.
pub fn parse_selector(field: &str, written: Option<&sublet_crds::Selector>) -> Result<Option<Selector>, Invalid> {
    written.map(|written| Selector::parse(field, &written.0)).transpose()
}

fn invalid(why: impl Display) -> Problem {
    Reason::InvalidSpec.because(why.to_string())
}

fn invalid_class(spec: &VirtualClusterSpec, why: impl Display) -> Problem {
    invalid(format!("the class {}: {why}", spec.class_name()))
}

fn not_allowed(spec: &VirtualClusterSpec, what: &str) -> Problem {
    Reason::NotAllowed.because(format!("the class {} does not allow {what}", spec.class_name()))
}

fn parse_ranges(written: &[String]) -> Vec<IpNet> {
    written.iter().filter_map(|range| range.parse().ok()).collect()
}

impl<'a> Config<'a> {
    /// `version` stands for `spec.version`.
    pub(super) fn new(observed: &'a Observed<'_>, version: Option<&str>) -> Result<Self, Problem> {
        let (cluster, names, spec) = (&observed.cluster, &observed.names, &observed.cluster.spec);
        observed.invalid_spec.as_ref().map_or(Ok(()), |why| Err(invalid(why)))?;
        observed.invalid_class.as_ref().map_or(Ok(()), |why| Err(invalid_class(spec, why)))?;
        let missing = || {
            let home = observed.get::<Namespace>(&Key::new("", &names.key.namespace)).unwrap_or_default();
            let others = super::allowed::usable_classes(observed.list::<sublet_crds::VirtualClusterClass>(), &home);
            let name = spec.class_name();
            Reason::ClassMissing.because(format!("the VirtualClusterClass {name} does not exist; {others}"))
        };
        let class = &observed.class.as_ref().ok_or_else(missing)?.spec;
        let own = |field, written| parse_selector(field, written).map(Option::unwrap_or_default).map_err(invalid);
        let of_class = |field, written| parse_selector(field, written).map_err(|why| invalid_class(spec, why));

        let labels =
            observed.get::<Namespace>(&Key::new("", &names.key.namespace)).and_then(|home| home.metadata.labels);
        let admitted = of_class("spec.namespaceSelector", class.namespace_selector.as_ref())?;
        if !admitted.is_some_and(|selector| selector.matches(&json!(labels))) {
            let what = format!("VirtualClusters in the namespace {}, by its namespaceSelector", names.key.namespace);
            return Err(not_allowed(spec, &what));
        }
        let node_pool = of_class("spec.nodes.selector", class.nodes.selector.as_ref())?.unwrap_or_default();
        let syncer_nodes =
            of_class("spec.controlPlane.nodeSelector", class.control_plane.node_selector.as_ref())?.unwrap_or_default();
        let control_plane_nodes = own("spec.controlPlane.nodeSelector", spec.control_plane.node_selector.as_ref())?;

        let (running, storage) = (observed.running(), &spec.control_plane.storage);
        let request = versions::Request {
            version,
            class,
            class_name: spec.class_name(),
            running: running.as_ref(),
            host_minor: observed.host_minor,
            keeps_data: !storage.ephemeral && !storage.external,
        };
        let versions = request.resolve()?;
        let upgrade = Upgrade { cluster, images: &class.images, versions: &versions, plane: &observed.control_plane };
        let stage = upgrade.stage(observed.now);
        let in_use = upgrade.in_use(&stage);
        let replicas = if spec.control_plane.replicas > Some(1) { MAX_REPLICAS } else { 1 };

        let too_old =
            || Reason::HostTooOld.because("the host has no ServiceCIDR: it must run Kubernetes 1.33 or later");
        let service_cidr = observed.get::<ServiceCIDR>(&Key::new("", "kubernetes")).ok_or_else(too_old)?;
        let backups = backups::in_force(&spec.backups, &class.backups);
        let zone = backups.time_zone.as_deref().unwrap_or_default();
        let backup_schedule = backups.schedule.as_deref().map(|cron| Schedule::parse(cron, zone)).transpose();
        Ok(Self {
            install: observed.install,
            names,
            cluster,
            spec,
            class,
            in_use,
            attempt: String::new(),
            previous: None,
            versions,
            stage,
            replicas,
            nodes: node_pool.and(own("spec.nodes.selector", spec.nodes.selector.as_ref())?),
            control_plane_nodes: syncer_nodes.clone().and(control_plane_nodes),
            syncer_nodes,
            offered_volumes: volumes::offer(class, &names.key).map_err(|why| invalid_class(spec, why))?,
            service_ranges: service_cidr.spec.and_then(|spec| spec.cidrs).unwrap_or_default(),
            backup_schedule: backup_schedule.map_err(|why| {
                let why = format!("spec.backups: {why}");
                let has_own_zone = backups.time_zone.is_some() && backups.time_zone == spec.backups.time_zone;
                if has_own_zone || backups.schedule == spec.backups.schedule {
                    invalid(why)
                } else {
                    invalid_class(spec, why)
                }
            })?,
            backups,
        })
    }

    /// See [`Place::of`].
    pub fn place(&self, given: Option<&BackupDestination>, file: &str) -> Result<Place, String> {
        Place::of(&self.names.key, &self.class.backups, given, file)
    }

    /// Why the tenant is Stalled, if it asks for `what` and may not.
    pub fn not_allowed(&self, what: &str) -> Problem {
        not_allowed(self.spec, what)
    }

    pub fn invalid_class(&self, why: &str) -> Problem {
        invalid_class(self.spec, why)
    }

    /// The control plane that runs in place of the one that the spec and the class describe.
    pub fn rolled_back(&self) -> Option<&Previous> {
        self.previous.as_ref().filter(|previous| previous.failure.is_some())
    }

    pub fn image(&self, name: &str) -> String {
        full_name(&self.class.images, name)
    }

    /// Fills `{name}` and `{namespace}` in a pattern of the class's.
    pub fn fill(&self, pattern: &str) -> String {
        volumes::fill(pattern, &self.names.key)
    }

    pub fn volume_sources(&self) -> sublet_crds::VolumeSources {
        volumes::sources::filled(&self.class.workloads.volume_sources, |pattern| self.fill(pattern))
    }

    pub fn cluster_domain(&self) -> &str {
        self.spec.cluster_domain.as_deref().unwrap_or(sublet_core::settings::CLUSTER_DOMAIN)
    }

    /// Of service-account tokens. It is in every token, so it never changes.
    pub fn issuer(&self) -> String {
        format!("https://kubernetes.default.svc.{}", self.cluster_domain())
    }

    pub fn external_etcd(&self) -> Option<&'a ExternalEtcd> {
        self.class.external_etcd.as_ref().filter(|_| self.spec.control_plane.storage.external)
    }

    pub fn plugins(&self) -> Vec<&'a Plugin> {
        let declared = |name: &String| self.class.plugins.iter().find(|plugin| plugin.name == *name);
        self.spec.plugins.iter().filter_map(|enabled| declared(&enabled.name)).collect()
    }

    pub fn certificate_lifetime(&self) -> Duration {
        self.class.certificates.lifetime_seconds.map_or(YEAR, |seconds| Duration::from_secs(seconds.into()))
    }

    pub fn key_overlap(&self) -> Duration {
        self.class
            .certificates
            .overlap_seconds
            .map_or(DEFAULT_KEY_OVERLAP, |seconds| Duration::from_secs(seconds.into()))
    }

    pub fn endpoint_ranges(&self) -> Vec<IpNet> {
        parse_ranges(&self.class.network.endpoint_ranges)
    }

    pub fn isolation(&self) -> Option<Isolation> {
        let network = &self.class.network;
        (!network.unisolated).then(|| Isolation {
            control_plane_namespace: self.names.key.namespace.clone(),
            trusted_namespaces: network.trusted_namespaces.clone(),
            host_ranges: parse_ranges(&network.host_ranges),
            private_ranges: [parse_ranges(&network.private_ranges), self.endpoint_ranges()].concat(),
            service_ranges: parse_ranges(&self.service_ranges),
            credential_servers: self.class.cloud_identity.as_ref().map(credential_servers).unwrap_or_default(),
            scraped_in: self.spec.nodes.kubelet_addresses.then(|| self.install.namespace.clone()),
        })
    }
}

/// EKS Pod Identity's agent, and GKE's metadata server. On other hosts nothing answers at these.
fn credential_servers(identity: &CloudIdentity) -> Vec<(IpNet, u16)> {
    let always = [("169.254.170.23/32", 80), ("fd00:ec2::23/128", 80), ("169.254.169.252/32", 988)];
    let servers = always.into_iter().chain(identity.gke_metadata_server.then_some(("169.254.169.254/32", 80)));
    servers.filter_map(|(range, port)| Some((range.parse().ok()?, port))).collect()
}
