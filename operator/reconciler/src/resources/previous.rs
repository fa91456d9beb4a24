//! The record of the last control plane that worked, for as long as a change to it is unproven or has failed.

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;
use sublet_core::json::Json;
use sublet_core::patch;
use sublet_core::pod_spec::default;

use super::desired::{Desired, TEMPLATE};
use crate::control_plane::MAX_REPLICAS;
use crate::kinds::Kind;
use crate::names::SYNCER;
use crate::observe::Observed;
use crate::pods::{CONTROLLER_MANAGER, container, has_flag};
use crate::resolve::Config;
use crate::rollback::{ENTRY, Previous, failure, is_proven};

/// `set` and `files` are what is about to be written.
pub fn record(config: &Config<'_>, observed: &Observed<'_>, set: &StatefulSet, files: &ConfigMap) -> Option<Desired> {
    let present = observed.get::<ConfigMap>(&files.key()).and_then(|present| present.data);
    let change = patch::towards(observed.json(&set.address())?, Desired::of(set).object).unwrap_or_default();
    let is_pending = change.annotation(TEMPLATE).is_some();
    // New keys alone are no change: there is no going back to the old ones.
    let is_change = is_pending && (change.has("spec.template.spec") || present != files.data);
    let previous = match config.previous.clone() {
        Some(previous) if previous.failure.is_some() || is_pending || !is_proven(observed) => previous,
        // A control plane that has never served, or does not start either, is not worth going back to.
        None if is_change && !observed.report.store.is_empty() && failure(observed, default()).is_none() => {
            let pod = observed.control_plane.template()?.clone();
            let is_replicated = has_flag(container(Some(&pod), CONTROLLER_MANAGER), "--leader-elect=true");
            let replicas = if is_replicated { MAX_REPLICAS } else { 1 };
            Previous { pod, files: present?, replicas, since: observed.now, failure: None }
        }
        _ => return None,
    };
    let data = Some([(ENTRY.to_owned(), json!(previous).to_string())].into());
    Some(Desired::of(&ConfigMap { metadata: config.metadata(SYNCER, config.names.previous()), data, ..default() }))
}
