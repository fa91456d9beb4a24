//! Removes a tenant from the host. Nothing here needs the tenant's API.

use sublet_core::json::Json;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::{Address, DEPLOYMENT, NAMESPACE, POD, SECRET, STATEFUL_SET, VIRTUAL_CLUSTER};

use super::finalizer::{has_finalizer, set_finalizer};
use super::{etcd_volumes, external_etcd, retention, write_back};
use crate::decision::{Decision, component};
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::{ARGOCD, SYNCER};
use crate::observe::Observed;
use crate::tasks::{Listen, TaskKind};
use crate::write::Write;

/// Stops the tenant's background tasks and listener, and reverts its changes to host nodes.
fn wind_down(observed: &Observed<'_>) -> Decision {
    let cancel = vec![TaskKind::Etcd, TaskKind::Bootstrap];
    let mut decision =
        Decision { cancel, listen: Some(Listen::Close(None)), is_busy: true, ..write_back::carry(observed, None) };
    // A retained workload namespace must not keep their credentials.
    super::helm::stop(&mut decision, observed);
    decision
}

/// Lets a workload namespace go that was deleted under a live tenant. An error says that it has not gone yet.
pub fn release_namespace(observed: &Observed<'_>, decision: &mut Decision) -> Result<(), Problem> {
    let Some(namespace) = observed.workloads.as_ref().filter(|namespace| namespace.is_terminating()) else {
        return Ok(());
    };
    for address in observed.owned.iter().filter(|address| address.key.namespace == namespace.name()) {
        decision.write(observed, set_finalizer(observed, address, false));
    }
    let message =
        format!("the workload namespace {} was deleted, and is created again once it has gone", namespace.name());
    Err(Reason::NamespaceTerminating.because(message))
}

pub fn finalize(observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let policy = retention::follow_policy(observed)?;
    if policy.has_work() || !policy.problems.is_empty() {
        return Ok(Decision { is_busy: true, ..policy });
    }
    let (mut decision, retains) = (wind_down(observed), retention::retains(observed));
    // What records where an external etcd is stays until the tenant is erased from that.
    let is_enrolled = !retains && external_etcd::is_enrolled(observed);
    let is_removed = remove(&mut decision, observed, observed.owned.iter().collect(), retains || is_enrolled);
    if is_removed && is_enrolled {
        decision.include(Ok(external_etcd::erase(observed)));
    } else if is_removed && !decision.has_work() && decision.problems.is_empty() {
        let mut writes = if retains { Vec::new() } else { etcd_volumes::release(observed)? };
        writes.extend(set_finalizer(observed, &VIRTUAL_CLUSTER.keyed(&observed.names.key), false));
        decision.write(observed, writes);
        decision.is_busy = false;
    }
    Ok(decision)
}

/// Stops a tenant whose VirtualCluster has gone without its finalizer. Nobody asked for its data to go, so that stays.
pub fn collect_orphans(observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let key = &observed.names.key;
    // What is in the VirtualCluster's own namespace is left to the host's garbage collector.
    let is_elsewhere = |address: &Address| {
        address.key.namespace != key.namespace || observed.json(address).map(component) == Some(ARGOCD)
    };
    let orphans: Vec<_> =
        observed.owned.iter().filter(|address| is_elsewhere(address) && !is_retained(observed, address)).collect();
    let releases: Vec<_> =
        observed.pvcs().iter().filter_map(|pvc| set_finalizer(observed, &pvc.address(), false)).collect();
    if orphans.is_empty() && releases.is_empty() || observed.read_json(VIRTUAL_CLUSTER.keyed(key))?.is_some() {
        return Ok(Decision::default());
    }
    let mut decision = wind_down(observed);
    decision.write(observed, releases);
    remove(&mut decision, observed, orphans, true);
    Ok(decision)
}

/// Says whether nothing is left to remove.
fn remove(decision: &mut Decision, observed: &Observed<'_>, mut remaining: Vec<&Address>, retains: bool) -> bool {
    let workloads = observed.names.id.as_str();
    // A tenant's grace periods must not hold up its own removal, and the kubelet does not shorten one that has begun.
    let stop_pods = || Write::delete_pods(workloads, 1);
    // The syncer goes first, or it would tell the tenant that its copies are being removed.
    let is_syncing = !observed.pods(SYNCER).is_empty();
    remaining.retain(|address| !retains || !is_retained(observed, address));
    let is_due = |address: &&&Address| {
        address.resource != POD && (!is_syncing || [DEPLOYMENT, STATEFUL_SET].contains(&address.resource))
    };
    for address in remaining.iter().filter(is_due) {
        let mut writes = Vec::from_iter((retains && !is_syncing).then(stop_pods));
        writes.extend(set_finalizer(observed, address, false));
        // What is in the workload namespace goes with it.
        if let Some(object) =
            observed.json(address).filter(|object| !object.is_terminating() && address.key.namespace != workloads)
        {
            writes.extend((address.resource == NAMESPACE).then(stop_pods));
            writes.push(Write::delete_at((*address).clone(), object.uid(), None));
        }
        decision.write(observed, writes);
    }
    remaining.is_empty()
}

/// The CAs' Secret, the workload namespace, and the objects in it that do not have Sublet's finalizer.
fn is_retained(observed: &Observed<'_>, address: &Address) -> bool {
    address.resource == NAMESPACE
        || *address == SECRET.keyed(&observed.names.cas())
        || address.key.namespace == observed.names.id.as_str() && !observed.json(address).is_some_and(has_finalizer)
}
