//! Checks that mark a tenant Stalled before any of its objects is changed.

use k8s_openapi::api::core::v1::Node;
use serde_json::json;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::sleep;
use sublet_crds::ExposeType;

use super::config::Config;
use super::external_etcd::admin_keys;
use crate::kinds::Kind;
use crate::observe::{Observed, Sibling};
use crate::records::EtcdAccount;
use crate::versions::stage::version_of;
use crate::versions::{VERSION, minor};
use crate::{oidc, scrapers};

type Check = fn(&Config<'_>, &Observed<'_>) -> Result<(), Problem>;

pub const ALL: &[Check] = &[spec, external_etcd, version_skew, cloud_identity, tenant_count, expose, monitoring];

fn invalid(why: impl Into<String>) -> Result<(), Problem> {
    Err(Reason::InvalidSpec.because(why))
}

fn monitoring(config: &Config<'_>, _: &Observed<'_>) -> Result<(), Problem> {
    let scrapers = config.class.monitoring.client_certificates.as_deref();
    scrapers.map_or(Ok(()), scrapers::check).map_err(|why| config.invalid_class(&why))
}

/// Errors that the schema cannot catch.
fn spec(config: &Config<'_>, _: &Observed<'_>) -> Result<(), Problem> {
    if config.replicas > 1 && config.spec.control_plane.storage.ephemeral {
        return invalid("spec.controlPlane.replicas: an ephemeral etcd has one replica");
    }
    oidc::check(&config.spec.access.oidc, &config.issuer()).or_else(invalid)?;
    sleep::parse_schedules(&config.spec.sleep).map(drop).or_else(invalid)
}

/// A tenant stays with the etcd that has its data.
pub fn external_etcd(config: &Config<'_>, observed: &Observed<'_>) -> Result<(), Problem> {
    let refuse = |why: &str| invalid(format!("spec.controlPlane.storage.external: {why}"));
    let recorded = observed.workloads.as_ref().and_then(EtcdAccount::on);
    if !config.spec.control_plane.storage.external {
        return recorded.map_or(Ok(()), |_| refuse("the retained data of this name is in an external etcd"));
    }
    let missing = || config.not_allowed("spec.controlPlane.storage.external: it has no externalEtcd");
    let etcd = config.external_etcd().ok_or_else(missing)?;
    let is_retained = observed.workloads.as_ref().is_some_and(|namespace| namespace.annotation(VERSION).is_some());
    match recorded.map(|account| account.etcd.secret_name) {
        Some(secret) if secret != etcd.secret_name => {
            refuse(&format!("the data is in the etcd of the Secret {secret}, and the class names another"))
        }
        None if is_retained && observed.control_plane.set.is_none() => {
            refuse("the retained data of this name is not in an external etcd")
        }
        _ => admin_keys(observed, etcd)
            .map(drop)
            .map_err(|why| config.invalid_class(&format!("spec.externalEtcd: {why}"))),
    }
}

fn version_skew(config: &Config<'_>, observed: &Observed<'_>) -> Result<(), Problem> {
    let wanted = &config.versions.kubernetes;
    let behind = observed.control_plane.pods().filter_map(version_of).find(|old| minor(old) + 1 < minor(wanted));
    behind.map_or(Ok(()), |old| {
        invalid(format!("spec.version: a replica still runs {old}; finish the last upgrade before {wanted}"))
    })
}

/// On other clouds the IP of GKE's metadata server gives out the node's own credentials.
fn cloud_identity(config: &Config<'_>, observed: &Observed<'_>) -> Result<(), Problem> {
    if !config.class.cloud_identity.as_ref().is_some_and(|identity| identity.gke_metadata_server) {
        return Ok(());
    }
    let is_foreign = |node: &Node| {
        node.spec.as_ref().and_then(|spec| spec.provider_id.as_ref()).is_some_and(|id| !id.starts_with("gce://"))
    };
    observed.list().find(is_foreign).map_or(Ok(()), |node| {
        Err(config
            .invalid_class(&format!("cloudIdentity.gkeMetadataServer is for GKE, and the node {} is not", node.name())))
    })
}

/// A stalled tenant keeps running, so age alone would not do: an older VirtualCluster could move into the class and run
/// beside the one that it displaced. A tenant therefore counts towards a class until another admits it, or it goes.
fn tenant_count(config: &Config<'_>, observed: &Observed<'_>) -> Result<(), Problem> {
    let Some(most) = config.class.max_tenants_per_namespace else { return Ok(()) };
    let class = config.spec.class_name();
    // `false` sorts first.
    let rank = |Sibling { cluster, has_started, counted_by }: &Sibling| {
        let is_counted = counted_by.iter().any(|counting| counting == class);
        let competes = is_counted || cluster.spec.class_name() == class && !cluster.is_terminating();
        competes.then(|| (!is_counted, !is_counted && !has_started, cluster.created(), cluster.key()))
    };
    let ranks: Vec<_> = observed.siblings.iter().filter_map(rank).collect();
    let own = ranks.iter().find(|(.., key)| *key == config.names.key);
    let ahead = ranks.iter().filter(|rank| own.is_none_or(|own| *rank < own)).count();
    if u32::try_from(ahead).is_ok_and(|ahead| ahead < most) {
        return Ok(());
    }
    let namespace = &config.names.key.namespace;
    Err(config.not_allowed(&format!(
        "more than {most} VirtualClusters in the namespace {namespace}, by its maxTenantsPerNamespace"
    )))
}

fn expose(config: &Config<'_>, _: &Observed<'_>) -> Result<(), Problem> {
    let (Some(asked), grants) = (&config.spec.expose, &config.class.expose) else { return Ok(()) };
    let what = format!("spec.expose.type {}", json!(asked.kind));
    let has_hostname = grants.domain.is_some() || grants.hostnames.contains_key(&config.names.key.to_string());
    let lacking = match asked.kind {
        ExposeType::Ingress | ExposeType::TlsRoute | ExposeType::Route if !has_hostname => "expose.domain",
        ExposeType::TlsRoute if grants.gateway.is_none() => "expose.gateway",
        ExposeType::NodePort if asked.address.is_none() && grants.node_address.is_none() => {
            "spec.expose.address, or expose.nodeAddress"
        }
        _ => return Ok(()),
    };
    invalid(format!("{what} needs {lacking} in the class {}", config.spec.class_name()))
}
