//! What the operator, the syncer and the log agent agree on. It is a stored format.

use serde::{Deserialize, Serialize};

/// On each node: one directory for each workload namespace, with a subdirectory for each of [`VIEWS`].
pub const NODE_DIRECTORY: &str = "/run/sublet/logs";
/// Annotation on a copy: the containers, separated by commas, that its pod has too. The host may have added others.
pub const CONTAINERS: &str = "sublet.dev/log-containers";

/// A directory under `/var/log`, with only one tenant's logs.
#[derive(Clone, Copy, PartialEq)]
pub struct View {
    pub directory: &'static str,
    /// In the workload namespace. No copy can have this name, which has no hash.
    pub pvc: &'static str,
}

pub const POD_LOGS: View = View { directory: "pods", pvc: "sublet-pod-logs" };
pub const CONTAINER_LOGS: View = View { directory: "containers", pvc: "sublet-container-logs" };
/// Each has a PV of its own, since a `subPath` would leave out the mounts below it.
pub const VIEWS: [View; 2] = [POD_LOGS, CONTAINER_LOGS];

/// What the class says of pods that mount `/var/log`.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Access {
    pub is_granted: bool,
    /// Whether the host admits `hostPath` and `hostPort`.
    pub is_privileged: bool,
}
