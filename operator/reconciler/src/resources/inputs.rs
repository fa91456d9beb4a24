//! The values of the annotation [`crate::names::INPUTS`]. A change to how they are made replaces every tenant's pods.

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;
use sublet_core::names::hash;

use crate::pki::Keys;

pub fn of_control_plane(files: &ConfigMap, keys: &Keys) -> String {
    hash(&[&json!(files.data).to_string(), &json!(keys.data()).to_string()])
}

/// For the syncer or a plugin, which reads only its Secret.
pub fn of_keys(keys: &Keys) -> String {
    hash(&[&json!(keys.data()).to_string()])
}
