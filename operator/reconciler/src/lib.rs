//! The operator: reconciles VirtualClusters, and answers for tenants when the host evicts their pods.

mod apply;
mod backends;
mod charts;
mod condition;
mod control_plane;
mod controller;
mod decision;
pub mod drains;
mod encryption;
mod etcd_cluster;
mod health;
mod history;
mod identity;
mod install;
mod kinds;
mod lifecycle;
mod limiter;
mod metrics;
mod names;
mod node_labels;
mod observe;
mod oidc;
mod options;
mod pki;
mod plan;
mod pods;
mod pools;
mod records;
mod resolve;
mod resources;
mod rollback;
mod rotation;
mod run;
mod scrapers;
mod statistics;
mod status;
mod store;
mod tasks;
mod tenant_client;
#[cfg(test)]
mod tests;
mod versions;
mod webhooks;
mod write;

pub use options::Install;
pub use run::run;
