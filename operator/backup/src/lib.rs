//! Writes and reads backups, in a Job in the VirtualCluster's namespace.
//!
//! So the operator holds no user's credential and dials no user's URL. It gives a container a [`Task`], and reads its
//! [`Outcome`] from the termination message.

mod archive;
mod invalid;
mod legacy;
mod member;
mod prefix;
mod steps;
mod storage;
mod task;

pub use steps::run;
pub use storage::secret_variables;
pub use task::*;
