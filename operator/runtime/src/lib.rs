//! What the operator and the syncer both run on: a client, caches, a work queue, servers and a lease.

pub mod admission;
pub mod api;
pub mod backoff;
pub mod cache;
mod deprecated;
pub mod epoch;
pub mod etcd;
pub mod leader;
pub mod lines;
pub mod metrics;
mod parse;
pub mod process;
pub mod queue;
pub mod server;
mod watched;
