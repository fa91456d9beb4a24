//! Sublet's decisions, as pure functions. Nothing here can reach a network or a clock.

pub mod access;
pub mod activity;
pub mod bounds;
pub mod catalogue;
pub mod certificate_apis;
mod deprecated;
pub mod drain;
pub mod eviction;
pub mod host_names;
pub mod json;
pub mod kinds;
pub mod logs;
pub mod names;
pub mod network;
pub mod overlay;
pub mod patch;
pub mod plugin;
pub mod pod_spec;
pub mod quantity;
pub mod reason;
pub mod redact;
pub mod report;
pub mod resource;
pub mod risk;
pub mod schedule;
pub mod selector;
pub mod settings;
pub mod sharing;
pub mod sleep;
pub mod statistics;
pub mod sync;
#[cfg(test)]
mod testing;
pub mod text;
pub mod usage;
pub mod volumes;
pub mod workload;
