//! Damaging the mirror of a PodDisruptionBudget, which the host lets only Sublet do.

use anyhow::Result;
use sublet_core::resource::Address;

use crate::{Cluster, OPERATOR_NAMESPACE};

/// Runs a kubectl command, such as `delete`, on a mirror as the operator.
pub async fn force_on_mirror(host: &Cluster, mirror: &Address, command: &[&str]) -> Result<()> {
    let operator = format!("--as=system:serviceaccount:{OPERATOR_NAMESPACE}:sublet");
    let target = [&operator, "--request-timeout=10s", "--namespace", &mirror.key.namespace, "pdb", &mirror.key.name];
    host.kubectl(&[command, &target].concat()).await.map(drop)
}
