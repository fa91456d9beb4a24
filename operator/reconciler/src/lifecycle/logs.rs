//! The PVs and PVCs through which copies mount the tenant's directories of the log agent. Pod Security allows a PVC.

use std::path::Path;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::logs::{NODE_DIRECTORY, VIEWS, View};
use sublet_core::reason::Reason;
use sublet_core::resource::{NAMESPACE, PV, PVC};

use crate::decision::Decision;
use crate::history::ReadError;
use crate::kinds::Kind;
use crate::names::LOGS;
use crate::observe::Observed;
use crate::resolve::Config;
use crate::write::{Verb, Write};

/// The API requires a size, which counts towards the quota.
const SIZE: &str = "1";

pub fn decide(config: &Config<'_>, observed: &Observed<'_>) -> Result<Decision, ReadError> {
    let mut decision = Decision::default();
    let is_granted = config.class.workloads.container_logs;
    if is_granted && !config.install.log_agent {
        let message = "the class has workloads.containerLogs, which needs the chart's logAgent.enabled";
        decision.problems.push(Reason::HostRefused.because(message));
    }
    for view in VIEWS {
        decision.write(observed, writes(config, observed, view, is_granted && config.install.log_agent)?);
    }
    Ok(decision)
}

fn writes(config: &Config<'_>, observed: &Observed<'_>, view: View, is_granted: bool) -> Result<Vec<Write>, ReadError> {
    let (id, key) = (config.names.id.as_str(), config.names.in_workloads(view.pvc));
    let namespace_uid = observed.workloads.as_ref().map_or("", Kind::uid);
    let address = PV.at("", &format!("{}-{namespace_uid}", view.pvc));
    let spec = |mut fields: Value| {
        fields.set("accessModes", json!(["ReadOnlyMany"]));
        fields.set("storageClassName", "");
        fields
    };
    let Some(pvc) = observed.get::<PersistentVolumeClaim>(&key) else {
        let spec = spec(json!({"volumeName": address.key.name, "resources": {"requests": {"storage": SIZE}}}));
        let pvc = PVC.keyed(&key).object(json!({"metadata": config.metadata(LOGS, key.clone()), "spec": spec}));
        return Ok(Vec::from_iter(is_granted.then(|| Write::new(PVC.keyed(&key), Verb::Create, pvc))));
    };
    let is_bound = pvc.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Bound");
    if pvc.is_terminating() || is_granted && is_bound {
        return Ok(Vec::new());
    }
    let claim = json!({"namespace": id, "name": view.pvc, "uid": pvc.uid()});
    let pv = observed.read::<PersistentVolume>(&address.key)?;
    if !is_granted {
        let pv = pv.filter(|pv| !pv.is_terminating()).map(|pv| Write::delete(&pv, None));
        return Ok(pv.into_iter().chain([Write::delete(&pvc, None)]).collect());
    }
    if let Some(pv) = pv {
        // The PVC was deleted and created again.
        let is_stale = !pv.is_terminating() && json!(pv).text("spec.claimRef.uid") != pvc.uid();
        return Ok(Vec::from_iter(is_stale.then(|| Write::patch(address, json!({"spec": {"claimRef": claim}})))));
    }
    // With this type, a pod waits until the agent of its node has created the directory.
    let source = json!({"path": Path::new(NODE_DIRECTORY).join(id).join(view.directory), "type": "Directory"});
    let spec = spec(json!({"capacity": {"storage": SIZE}, "claimRef": claim, "hostPath": source}));
    let mut pv = address.object(json!({"metadata": config.metadata(LOGS, address.key.clone()), "spec": spec}));
    // With an owner other than the tenant, no syncer can have it reserved for a copy, or deleted.
    pv.set_label(sublet_core::volumes::OWNER, LOGS);
    pv.push("metadata.ownerReferences", NAMESPACE.owner(id, namespace_uid, false));
    Ok(vec![Write::new(address, Verb::Create, pv)])
}
