//! What a tenant's Jobs log in to etcd with, where the control plane's Secret will not do: for an external etcd, and in
//! the operator's namespace.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Namespace, Secret};
use sublet_backup::{Step, etcd_password};
use sublet_core::resource::Key;
use sublet_crds::ExternalEtcd;

use super::desired::{Desired, secret};
use crate::names::{BACKUP, CONTROL_PLANE, Names};
use crate::observe::Observed;
use crate::pki::{Error, Keys, Leaf};
use crate::records::EtcdAccount;
use crate::resolve::Config;
use crate::resolve::external_etcd::admin_keys;
use crate::rotation::trusted;
use crate::tasks::TaskKind;

/// Far longer than a Job may run.
const JOB_LIFE: Duration = Duration::from_hours(7 * 24);

pub fn key(names: &Names) -> Key {
    names.suffixed("etcd-backup-login")
}

/// There is none until the user has been made, which also shows that the certificate alone grants nothing.
pub fn desired(config: &Config<'_>, observed: &Observed<'_>) -> Result<Option<Desired>, Error> {
    let Some((etcd, workloads)) = config.external_etcd().zip(observed.workloads.as_ref()) else { return Ok(None) };
    let key = key(config.names);
    let is_enrolled =
        observed.tasks.statuses.iter().any(|(kind, task)| *kind == TaskKind::ExternalEtcd && task.is_complete());
    if !is_enrolled && !observed.has::<Secret>(&key) {
        return Ok(None);
    }
    let keys = external(config, observed, etcd, workloads, &observed.keys(&key))?;
    Ok(Some(Desired::of(&secret(config.metadata(CONTROL_PLANE, key), &keys))))
}

/// For a Job in the operator's namespace, whose name it has. Its entries are named as in the Secrets that a Job in the
/// VirtualCluster's namespace uses.
pub fn at_operator(config: &Config<'_>, observed: &Observed<'_>, job: Key, step: &Step) -> Result<Secret, Error> {
    let (cas, none) = (observed.keys(&config.names.cas()), Keys::default());
    let mut keys = match config.external_etcd().zip(observed.workloads.as_ref()) {
        Some((etcd, workloads)) => external(config, observed, etcd, workloads, &none)?,
        None => Keys::default(),
    };
    keys.issue(&Leaf::client("etcd-client", "etcd-ca", "sublet-backup", None), &cas, &none, observed.now, JOB_LIFE)?;
    keys.set("etcd-ca.crt", trusted(&cas, "etcd-ca.crt"));
    if let Step::Namespace(_) = step {
        keys.issue(
            &Leaf::client("tls", "ca", "sublet:restore", Some("system:masters")),
            &cas,
            &none,
            observed.now,
            JOB_LIFE,
        )?;
        keys.set("ca.crt", trusted(&cas, "ca.crt"));
    }
    Ok(secret(config.metadata(BACKUP, job), &keys))
}

fn external(
    config: &Config<'_>,
    observed: &Observed<'_>,
    etcd: &ExternalEtcd,
    workloads: &Namespace,
    earlier: &Keys,
) -> Result<Keys, Error> {
    let (admin, mut keys) = (admin_keys(observed, etcd).unwrap_or_default(), Keys::default());
    // The gateway refuses a certificate that has a common name.
    let leaf = Leaf::client("tls", "client-ca", "", Some("sublet"));
    keys.issue(&leaf, &admin, earlier, observed.now, config.certificate_lifetime())?;
    keys.set("ca.crt", admin.get("ca.crt"));
    keys.set(
        "password",
        etcd_password(admin.get("client-ca.key"), &EtcdAccount::wanted(etcd, workloads).backup_user()),
    );
    Ok(keys)
}
