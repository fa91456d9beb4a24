//! What happens to a tenant once its objects exist. Each feature is a pure function, and none depends on another's
//! decision.
#![expect(clippy::unnecessary_wraps, reason = "every feature has the same signature")]

mod argocd;
pub mod backup;
mod backup_job;
mod bootstrap;
mod certificates;
pub mod deletion;
pub mod encryption;
mod etcd;
pub mod etcd_volumes;
pub mod expiry;
mod expose;
pub mod external_etcd;
pub mod finalizer;
mod helm;
mod hostnames;
mod logs;
mod lost_cas;
mod namespace_restore;
pub mod plugins;
pub mod renewal;
pub mod restore;
pub mod retention;
pub mod saved_records;
mod sharing;
mod sleep;
mod spread;
mod upgrade;
mod usage;
mod volume_data;
mod volumes;
pub mod wake_on_traffic;
mod write_back;

use crate::decision::Decision;
use crate::history::ReadError;
use crate::observe::Observed;
use crate::resolve::Config;

type Feature = fn(&Config<'_>, &Observed<'_>) -> Result<Decision, ReadError>;

pub const FEATURES: &[Feature] = &[
    sharing::decide,
    certificates::decide,
    encryption::decide,
    upgrade::decide,
    lost_cas::decide,
    etcd::decide,
    write_back::decide,
    hostnames::decide,
    volumes::decide,
    expose::decide,
    argocd::decide,
    logs::decide,
    bootstrap::decide,
    retention::decide,
    sleep::decide,
    wake_on_traffic::decide,
    backup::decide,
    restore::decide,
    namespace_restore::decide,
];
