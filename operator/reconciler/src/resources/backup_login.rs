//! What a tenant's Jobs log in to an external etcd with. It is a Secret of its own, which no control plane mounts.

use k8s_openapi::api::core::v1::Secret;
use sublet_backup::etcd_password;
use sublet_core::resource::Key;

use super::desired::{Desired, secret};
use crate::names::{CONTROL_PLANE, Names};
use crate::observe::Observed;
use crate::pki::{Error, Keys, Leaf};
use crate::records::EtcdAccount;
use crate::resolve::Config;
use crate::resolve::external_etcd::admin_keys;
use crate::tasks::TaskKind;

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
    let (admin, mut keys) = (admin_keys(observed, etcd).unwrap_or_default(), Keys::default());
    // The gateway refuses a certificate that has a common name.
    let leaf = Leaf::client("tls", "client-ca", "", Some("sublet"));
    keys.issue(&leaf, &admin, &observed.keys(&key), observed.now, config.certificate_lifetime())?;
    keys.set("ca.crt", admin.get("ca.crt"));
    keys.set(
        "password",
        etcd_password(admin.get("client-ca.key"), &EtcdAccount::wanted(etcd, workloads).backup_user()),
    );
    Ok(Some(Desired::of(&secret(config.metadata(CONTROL_PLANE, key), &keys))))
}
