//! Writes and reads backups, in a Job in the VirtualCluster's namespace, or for a class's destination in the operator's.
//!
//! So the operator holds no user's credential and dials no user's URL. It gives a container a [`Task`], and reads its
//! [`Outcome`] from the termination message.

mod archive;
mod deleted;
mod invalid;
mod legacy;
mod member;
mod namespace;
mod objects;
mod prefix;
mod relay;
mod repository;
mod retention;
mod steps;
mod storage;
mod task;
mod volumes;

pub use retention::Coverage;
pub use steps::run;
pub use storage::secret_variables;
pub use task::*;
pub use volumes::{Access, Greeting, Owner, REPOSITORY_PORT, SESSION_VARIABLES, SavedVolume, Serve};
