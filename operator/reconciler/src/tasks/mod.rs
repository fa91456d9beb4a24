//! Work that has to reach a tenant or its etcd. It runs in the background, so that one which hangs holds up no reconcile.

mod bootstrap;
mod charts;
mod etcd;
mod etcd_user;
mod manifests;
mod rewrite;
mod runner;
mod sources;
mod status;
mod volumes;
mod wake_listener;
mod waker;

pub use bootstrap::Bootstrap;
pub use charts::Charts;
pub use etcd_user::EtcdUser;
pub use rewrite::Rewrite;
pub use runner::{BackgroundTask, Runner, Work};
pub use sources::resource_of;
pub use status::{ListenerStatus, TaskKind, Tasks};
pub use volumes::{Exec, VolumeTask, VolumeWork};
pub use wake_listener::{Listen, Starting};
pub use waker::{WakerSpec, WakerStatus};
