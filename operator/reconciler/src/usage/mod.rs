//! Signs of use that no request to a tenant's API shows. The leader gathers them for all tenants at once, outside any
//! reconcile, and `lifecycle::usage` decides what they mean for one.

pub mod deployers;
pub mod gitops;
pub mod prometheus;
pub mod signals;
pub mod traffic;
