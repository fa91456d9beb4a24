//! Simulated nodes, of the host or of a tenant: a kubelet's writes to the API, with no kubelet. No container runs.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use jiff::Timestamp;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::{Value, json};
use sublet_core::json::{Json, merge, timestamp};
use sublet_core::resource::{LEASE, NODE, POD, Resource};
use sublet_runtime::api::Filter;

use crate::{Cluster, LABEL};

/// The key of the `NoSchedule` taint that keeps other tests' pods away.
pub const TAINT: &str = "e2e.sublet.test/simulated";
const LEASE_NAMESPACE: &str = "kube-node-lease";
const CSR: Resource =
    Resource::new("certificates.k8s.io/v1", "CertificateSigningRequest", "certificatesigningrequests");

/// A Ready node with these labels. Unless [`renew`] is called, the cluster soon takes it for dead.
pub async fn create(cluster: &Cluster, name: &str, labels: Value) -> Result<Value> {
    let now = timestamp(Timestamp::now());
    let resources = json!({"cpu": "8", "memory": "32Gi", "ephemeral-storage": "100Gi", "pods": "110"});
    // All that a kubelet reports, or the cluster would add the rest as Unknown once the node falls silent.
    let conditions = [
        ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
        ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
        ("PIDPressure", "False", "KubeletHasSufficientPID"),
        ("Ready", "True", "KubeletReady"),
    ]
    .map(|(kind, status, reason)| {
        json!({"type": kind, "status": status, "reason": reason, "lastHeartbeatTime": now, "lastTransitionTime": now})
    });
    let mut node = json!({
        "metadata": {"labels": {LABEL: "true", "kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}},
        "spec": {"taints": [{"key": TAINT, "effect": "NoSchedule"}]},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": conditions,
            "addresses": [{"type": "Hostname", "address": name}],
            "nodeInfo": {"operatingSystem": "linux", "kubeletVersion": "v1.34.3"},
        },
    });
    if labels.is_object() {
        merge(&mut node, &json!({"metadata": {"labels": labels}}));
    }
    let node = cluster.create(&NODE.at("", name), node).await?;
    let lease = LEASE.at(LEASE_NAMESPACE, name);
    let fields = json!({
        "metadata": {"labels": node.labels(), "ownerReferences": [NODE.owner(name, node.uid(), false)]},
        "spec": {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": renewal()},
    });
    cluster.api.apply(&lease, &lease.object(fields)).await?;
    Ok(node)
}

/// A kubelet's heartbeat. It does not make a node Ready again once the cluster has given it up.
pub async fn renew(cluster: &Cluster, name: &str) -> Result<()> {
    cluster.api.merge(&LEASE.at(LEASE_NAMESPACE, name), &json!({"spec": {"renewTime": renewal()}})).await?;
    Ok(())
}

/// Reports a pod as Running and Ready.
pub async fn start_pod(cluster: &Cluster, pod: &Value) -> Result<Value> {
    let now = timestamp(Timestamp::now());
    let conditions = ["PodScheduled", "Initialized", "ContainersReady", "Ready"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
    let running = |container: &Value| {
        let state = json!({"running": {"startedAt": now}});
        json!({"name": container["name"], "image": container["image"], "ready": true, "started": true, "state": state})
    };
    let containers: Vec<_> = pod.items("spec.containers").iter().map(running).collect();
    let status =
        json!({"phase": "Running", "startTime": now, "conditions": conditions, "containerStatuses": containers});
    Ok(cluster.api.merge_lists(&POD.of(pod).part("status"), &json!({"status": status})).await?)
}

/// A kubelet's serving certificate from the cluster's CSR API, followed by its key, as PEM.
pub async fn serving_certificate(cluster: &Cluster, name: &str, address: &str) -> Result<String> {
    let key = KeyPair::generate()?;
    let mut parameters = CertificateParams::new([address.to_owned()])?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    parameters.distinguished_name.push(DnType::CommonName, format!("system:node:{name}"));
    let spec = json!({
        "request": BASE64_STANDARD.encode(parameters.serialize_request(&key)?.pem()?),
        "signerName": "kubernetes.io/kubelet-serving",
        "usages": ["digital signature", "server auth"],
    });
    let request = CSR.at("", name);
    cluster.create(&request, json!({"spec": spec})).await?;
    cluster.kubectl(&["certificate", "approve", name]).await?;
    let issued = cluster.until(&request, "is issued", |issued| issued.has("status.certificate")).await?;
    let certificate = String::from_utf8(BASE64_STANDARD.decode(issued.text("status.certificate"))?)?;
    Ok(format!("{certificate}{}", key.serialize_pem()))
}

/// Deletes every simulated node, with its Lease and its pods.
pub async fn remove_all(host: &Cluster) -> Result<()> {
    remove_labelled(host, LABEL).await
}

/// [`remove_all`], for those that match a label selector.
pub async fn remove_labelled(host: &Cluster, labels: &str) -> Result<()> {
    let nodes = host.api.list(NODE, "", Filter::labels(labels)).await?;
    let names: BTreeSet<_> = nodes.iter().map(Json::name).collect();
    // A collection is deleted one object at a time, which is slow for a benchmark's thousand.
    let patient = host.api.clone().with_limits(Duration::from_mins(2), 64 << 20);
    for collection in [NODE.path(""), LEASE.path(LEASE_NAMESPACE)] {
        let path = format!("{collection}?labelSelector={labels}");
        patient.call(Method::DELETE, &path, "application/json", &Value::Null).await?;
    }
    // The host would take a minute to collect these.
    for pod in host.api.list(POD, "", Filter::fields("status.phase=Pending")).await? {
        if names.contains(pod.text("spec.nodeName")) {
            host.api.delete(&POD.of(&pod), pod.uid(), Some(0)).await?;
        }
    }
    Ok(())
}

/// A Lease's time must have exactly six decimals.
fn renewal() -> String {
    format!("{:.6}", Timestamp::now())
}
