//! Whether the control plane that a spec and its class ask for is one that has failed already.

use serde_json::json;
use sublet_core::names::hash;
use sublet_core::pod_spec::default;

use super::replicas::Replicas;
use super::secrets::Issued;
use super::{configuration, stateful_set};
use crate::kinds::Kind;
use crate::observe::Observed;
use crate::resolve::Config;
use crate::rollback::{Previous, RETRY};
use crate::versions::stage::Stage;

/// Completes a `config` that is as the spec asks with what is known of its rollout.
pub fn recall<'a>(mut config: Config<'a>, observed: &Observed<'_>) -> Config<'a> {
    // A rollback changes how far an upgrade or a scaling has got, and must not look like an edit. Nor must a rotation.
    let versions = &config.versions;
    let target = Stage {
        kubernetes: versions.kubernetes.clone(),
        etcd: versions.etcd_steps.first().unwrap_or(&versions.etcd).clone(),
        next_etcd: None,
        empties_log: false,
        wait: None,
    };
    let replicas = Replicas { is_replicated: config.replicas > 1, ..Replicas::new(&config, observed) };
    let no_keys = Issued { cas: default(), control_plane: default(), syncer: default(), admin: default() };
    let stage = std::mem::replace(&mut config.stage, target);
    let pod = json!(stateful_set::pod(&config, observed, &replicas, &no_keys)).to_string();
    let files = json!(configuration::files(&config)).to_string();
    config.stage = stage;

    config.attempt = hash(&[&pod, &files, observed.cluster.annotation(RETRY).unwrap_or_default()]);
    config.previous = Previous::observe(observed, &config.in_use, &config.attempt);
    config.replicas = config.rolled_back().map_or(config.replicas, |previous| previous.replicas);
    config
}
