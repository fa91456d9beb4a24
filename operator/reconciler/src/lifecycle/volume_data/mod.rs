//! The data in a tenant's volumes. restic copies it, in the workload namespace, to and from a Job that has the
//! destination's credentials and serves it the tenant's repository.

mod copy;
mod failure;
mod fill;
mod install;
mod record;
mod save;
mod session;

pub use fill::{NAMESPACE, RESTORE, Source, fill, finish, interrupt_namespace, restore_namespace};
pub use install::{abandon, install, is_unused, waiting};
pub use save::{is_started, prune, save, summary, tidy};
pub use session::{Progress, sweep};
