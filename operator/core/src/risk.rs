//! The conditions of a VirtualCluster that are `False` while its data is at risk or its redundancy is gone.

use serde_json::Value;

use crate::json::Json;
use crate::reason::Reason;

pub const BACKED_UP: &str = "BackedUp";
pub const DATA_SAFE: &str = "DataSafe";
pub const HIGHLY_AVAILABLE: &str = "HighlyAvailable";
pub const STORE_INTACT: &str = "StoreIntact";
pub const STORE_WRITABLE: &str = "StoreWritable";
pub const VOLUMES_BOUND: &str = "VolumesBound";
pub const TYPES: [&str; 6] = [BACKED_UP, DATA_SAFE, HIGHLY_AVAILABLE, STORE_INTACT, STORE_WRITABLE, VOLUMES_BOUND];

/// An ephemeral etcd is meant to start empty, and a schedule's first backup has to run before it can fail.
pub fn is_risk(type_: &str, status: &str, reason: &str) -> bool {
    let is_expected = matches!(Reason::parse(reason), Some(Reason::StoreReset | Reason::Waiting));
    TYPES.contains(&type_) && status == "False" && !is_expected
}

/// The conditions that show a risk now.
pub fn risks(cluster: &Value) -> impl Iterator<Item = &Value> {
    let conditions = cluster.items("status.conditions").iter();
    conditions.filter(|condition| is_risk(condition.text("type"), condition.text("status"), condition.text("reason")))
}
