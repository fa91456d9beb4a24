//! A VirtualCluster and its class, checked against each other and resolved into what is to run.

pub mod allowed;
pub mod backups;
mod bounds;
mod checks;
mod config;
pub mod external_etcd;
pub mod quota;
pub mod sharing;

pub use config::{Config, parse_selector};
use sublet_core::report::Problem;

use crate::observe::Observed;

/// An error is why the tenant is Stalled.
pub fn resolve<'a>(observed: &'a Observed<'_>) -> Result<Config<'a>, Problem> {
    let config = Config::new(observed, observed.cluster.spec.version.as_deref())?;
    bounds::check(&config, observed)?;
    checks::ALL.iter().try_for_each(|check| check(&config, observed))?;
    Ok(config)
}

/// For a stalled tenant, at the version that it runs. It is checked only as far as a backup needs: build nothing else
/// from it.
pub fn resolve_for_backups<'a>(observed: &'a Observed<'_>) -> Option<Config<'a>> {
    Config::new(observed, None).ok().filter(|config| checks::external_etcd(config, observed).is_ok())
}
