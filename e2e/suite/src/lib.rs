//! The harness of the end-to-end tests, the drain demo and the benchmark.

pub mod bench;
pub mod bucket;
pub mod chaos;
mod cluster;
pub mod conformance;
pub mod devices;
pub mod disruption;
pub mod fake_kubelet;
pub mod fake_node;
mod fault;
pub mod lists;
pub mod logs;
pub mod metrics;
pub mod mirrors;
mod network;
pub mod nodes;
pub mod placement;
pub mod programs;
pub mod rolling_drain;
mod space;
mod tenant;
pub mod traefik;
pub mod troubleshooting;
pub mod upgrades;
mod wait;

pub use cluster::Cluster;
pub use network::Forward;
pub use space::{Space, WEB, pod};
pub use tenant::Tenant;
pub use wait::{eventually, throughout, within};

pub const CHART: &str = "../../charts/sublet";
pub const OPERATOR_NAMESPACE: &str = "sublet-system";
pub const BUSYBOX: &str = "busybox:1.35";
/// Holds `e2e/fixture` as its entrypoint, and busybox.
pub const FIXTURE: &str = "sublet.test/fixture:dev";
/// Marks what the suite makes on the host, so that the next run can clear it away.
pub const LABEL: &str = "e2e.sublet.test/owned";

/// What nearly every test uses.
pub mod prelude {
    pub use std::time::Duration;

    pub use anyhow::{Context, Result, bail, ensure};
    pub use serde_json::{Value, json};
    pub use sublet_core::json::Json;
    pub use sublet_core::names;
    pub use sublet_core::resource::*;
    pub use sublet_runtime::api::{Api, Filter};

    pub use crate::*;
}

/// Objects within each other, which an API server takes to any depth and `serde_json` reads to 128.
pub fn nested(depth: usize) -> serde_json::Value {
    (0..depth).fold(serde_json::json!("x"), |inner, _| serde_json::json!({"a": inner}))
}

/// A name that no other test has.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:05x}", rand::random::<u32>() >> 12)
}
