//! Everything that the operator keeps on the host for one tenant, as pure functions of its [`Config`].

pub mod attempt;
mod audit_policy;
pub mod backup_job;
pub mod backup_login;
mod component_metrics;
pub mod configuration;
pub mod containers;
pub mod desired;
pub mod expose;
mod first_release;
pub mod helm;
pub mod inputs;
mod issuer;
pub mod network_policies;
pub mod plugins;
mod previous;
pub mod replicas;
pub mod restic;
pub mod secrets;
mod services;
mod settings;
pub mod stateful_set;
pub mod syncer;
pub mod workloads;

use desired::{Desired, Group};
use replicas::Replicas;

use crate::observe::Observed;
use crate::pki;
use crate::resolve::Config;

/// What the rest is built from: the API's ClusterIP, the CAs, and the workload namespace's UID.
pub fn foundations(config: &Config<'_>, observed: &Observed<'_>) -> Result<[Desired; 3], pki::Error> {
    let service = services::api(config, &Replicas::new(config, observed));
    Ok([
        Desired::of(&service),
        Desired::of(&secrets::cas(config, observed)?),
        Desired::of(&workloads::namespace(config)),
    ])
}

/// The rest, in the order that gets a tenant up soonest. The foundations must exist.
pub fn all(config: &Config<'_>, observed: &Observed<'_>) -> Result<Vec<Group>, pki::Error> {
    let (replicas, issued) = (Replicas::new(config, observed), secrets::issue(config, observed)?);
    let mut groups = stateful_set::objects(config, observed, &replicas, &issued);
    groups.extend(services::members(config).map(|service| vec![Desired::of(&service)]));
    groups.push(vec![Desired::of(&secrets::kubeconfig(config, observed, &issued))]);
    groups.extend(backup_login::desired(config, observed)?.map(|login| vec![login]));
    groups.extend(workloads::fixtures(config).into_iter().map(|object| vec![object]));
    groups.extend(syncer::objects(config, &replicas, &issued, &settings::settings(config, observed, &issued)));
    groups.extend(plugins::objects(config, observed, &replicas, &issued)?);
    let rest = [replicas.pdbs(config), workloads::bounds(config, observed), network_policies::policies(config)];
    groups.extend(rest.into_iter().flatten().map(|object| vec![object]));
    Ok(groups)
}
