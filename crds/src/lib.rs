//! The API group `sublet.dev/v1alpha1`: its types, and the definitions generated from them.

mod access;
mod backup;
mod backup_policy;
mod backup_volumes;
mod bounds;
mod charts;
mod claim;
mod class;
mod cluster;
mod defaults;
mod definition;
mod deletion;
mod devices;
mod expose;
mod external_etcd;
mod gitops;
mod keys;
mod login;
mod monitoring;
mod offer;
mod plugin;
mod pool;
mod selector;
mod sharing;
mod sleep;
mod status;
mod upgrades;
mod usage;
mod versions;
mod volumes;

pub use access::*;
pub use backup::*;
pub use backup_policy::*;
pub use backup_volumes::*;
pub use bounds::*;
pub use charts::*;
pub use claim::*;
pub use class::*;
pub use cluster::*;
pub use defaults::*;
pub use definition::{all_definitions, definitions};
pub use deletion::DeletionPolicy;
pub use devices::DeviceClassGrant;
pub use expose::*;
pub use external_etcd::ExternalEtcd;
pub use gitops::*;
pub use keys::*;
pub use login::*;
pub use monitoring::*;
pub use offer::*;
pub use plugin::*;
pub use pool::*;
pub use selector::Selector;
pub use sharing::*;
pub use sleep::*;
pub use status::*;
pub use upgrades::*;
pub use usage::*;
pub use versions::*;
pub use volumes::*;

/// The form of a Kubernetes version: a minor version, or one release.
const VERSION_PATTERN: &str = r"^v?1\.[0-9]{1,3}(\.[0-9]{1,3})?$";
/// The form of an object's name.
const NAME_PATTERN: &str = r"^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$";
