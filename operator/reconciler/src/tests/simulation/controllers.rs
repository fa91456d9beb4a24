//! Stand-ins for the host's controllers, beyond those of [`Host::run_pods`].

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::hash;
use sublet_core::resource::{Address, JOB, NAMESPACE, POD, PV, PVC};

use crate::control_plane::MAX_REPLICAS;
use crate::kinds::WATCHED;
use crate::resources::backup_job::TRANSFER;
use crate::tests::host::Host;

/// An API server with this feature gate does not start.
pub const BAD_GATE: &str = "Misspelt";

/// All but that of Jobs.
pub fn run(host: &Host) {
    host.api.collect_garbage();
    finalize_namespace(host);
    host.run_pods();
    for ordinal in 0..MAX_REPLICAS {
        run_containers(host, &host.pod(ordinal));
    }
    reclaim_pvs(host);
    for ordinal in 0..MAX_REPLICAS {
        bind_pvc(host, ordinal);
    }
}

/// The objects that `is_wanted` picks, of the resources that the operator watches.
pub fn find(host: &Host, is_wanted: impl Fn(&Value) -> bool) -> Vec<Address> {
    let mut found = Vec::new();
    for resource in WATCHED {
        let objects = host.api.list(*resource);
        found.extend(objects.iter().filter(|object| is_wanted(object)).map(|object| resource.of(object)));
    }
    found
}

/// The workload namespace goes only once it is empty.
fn finalize_namespace(host: &Host) {
    let address = NAMESPACE.keyed(&host.names.cluster_scoped());
    let Some(namespace) = host.api.get(&address) else { return };
    if !namespace.is_terminating() {
        host.api.put(&address, json!({"metadata": {"finalizers": ["kubernetes"]}}));
        return;
    }
    let contents = find(host, |object| object.namespace() == namespace.name());
    for object in &contents {
        host.api.delete(object);
    }
    if contents.is_empty() {
        host.api.remove(&address);
    }
}

/// Every snapshot succeeds, and an API server with [`BAD_GATE`] crashes.
fn run_containers(host: &Host, pod: &Value) {
    let snapshots = pod.each("spec.ephemeralContainers[].name");
    if snapshots != pod.each("status.ephemeralContainerStatuses[].name") {
        let state = json!({"terminated": {"exitCode": 0, "finishedAt": host.now}});
        let statuses: Vec<_> = snapshots.iter().map(|name| json!({"name": name, "state": state})).collect();
        host.api.put(&POD.of(pod), json!({"status": {"ephemeralContainerStatuses": statuses}}));
    }
    if pod.is_condition_true("Ready") && pod["spec"].to_string().contains(BAD_GATE) {
        let crashing = json!({
            "name": "kube-apiserver",
            "ready": false,
            "started": false,
            "restartCount": 5,
            "state": {"waiting": {"reason": "CrashLoopBackOff"}},
            "lastState": {"terminated": {"exitCode": 1, "reason": "Error", "message": "unrecognized feature gate"}},
        });
        let mut statuses = pod.items("status.containerStatuses").to_vec();
        statuses.retain(|status| status["name"] != crashing["name"]);
        statuses.push(crashing);
        let unready = json!({"type": "Ready", "status": "False", "lastTransitionTime": host.now});
        host.api.put(&POD.of(pod), json!({"status": {"conditions": [unready], "containerStatuses": statuses}}));
    }
}

fn reclaim_pvs(host: &Host) {
    for pv in host.api.list(PV) {
        let claim = pv.at("spec.claimRef");
        let pvc = host.get(&PVC.at(claim.text("namespace"), claim.text("name")));
        let is_released = claim.has("uid") && claim.text("uid") != pvc.uid();
        if is_released && pv.text("spec.persistentVolumeReclaimPolicy") == "Delete" {
            host.api.remove(&PV.of(&pv));
        }
    }
}

/// A PVC gets the PV that it names, or a new one, and at once the size that it asks for.
fn bind_pvc(host: &Host, ordinal: usize) {
    let Some(pvc) = host.api.get(&PVC.keyed(&host.names.pvc(ordinal))) else { return };
    let name = pvc.at("spec.volumeName").as_str().map_or_else(|| format!("pv-{}", pvc.uid()), str::to_owned);
    let (pv, size) = (PV.at("", &name), pvc.at("spec.resources.requests"));
    if !pvc.has("spec.volumeName") {
        let spec = json!({"persistentVolumeReclaimPolicy": "Delete", "storageClassName": "standard"});
        host.api.put(&pv, json!({"metadata": {"creationTimestamp": host.now}, "spec": spec}));
        if ordinal == 0 {
            start_etcd_anew(host);
        }
    }
    let claim = pvc["metadata"].pick(&["namespace", "name", "uid"]);
    host.api.put(&pv, json!({"spec": {"claimRef": claim, "capacity": size}}));
    host.api.put(&PVC.of(&pvc), json!({"spec": {"volumeName": name}, "status": {"phase": "Bound", "capacity": size}}));
}

fn start_etcd_anew(host: &Host) {
    host.etcd.0.lock().members = [(0, false)].into();
}

/// Whether a Job puts a backup's data on etcd's PV.
pub fn fetches(job: &Value) -> bool {
    job["spec"].to_string().contains("Fetch")
}

/// Whether a Job puts the fetched data in the place of etcd's own.
pub fn swaps(job: &Value) -> bool {
    job["spec"].to_string().contains("Swap")
}

/// The Jobs that have not ended.
pub fn running_jobs(host: &Host) -> Vec<Value> {
    host.api.list(JOB).into_iter().filter(|job| !job.has("status.conditions")).collect()
}

/// `version` is that of the Kubernetes in the backup file.
pub fn end_job(host: &Host, job: &Value, succeeds: bool, version: &str) {
    let origin = json!({"cluster": "team/dev", "store": "first", "version": version});
    let key_hash = hash(&[host.keys(&host.names.cas()).get("encryption.key")]);
    let (exit_code, message, phase, condition) = if succeeds {
        (0, json!({"origin": origin, "checksum": "abc", "key_hash": key_hash}).to_string(), "Succeeded", "Complete")
    } else {
        (3, "the file is corrupt".to_owned(), "Failed", "Failed")
    };
    let transfer = json!({"name": TRANSFER, "state": {"terminated": {"exitCode": exit_code, "message": message}}});
    let mut pod = job.at("spec.template").clone();
    pod.set("metadata.ownerReferences", json!([JOB.owner(job.name(), job.uid(), true)]));
    pod.set("status", json!({"phase": phase, "containerStatuses": [transfer]}));
    host.api.put(&POD.of(job), pod);
    host.api.put(&JOB.of(job), json!({"status": {"conditions": [{"type": condition, "status": "True"}]}}));
    if succeeds && swaps(job) {
        start_etcd_anew(host);
    }
}
