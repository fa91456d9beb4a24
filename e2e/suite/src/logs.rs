//! Log shippers in tenants.

use anyhow::Result;
use serde_json::{Value, json};
use sublet_core::json::Json;

use crate::Cluster;
use crate::placement::HOSTNAME;

/// Where the shippers and all that writes logs run, whichever cluster's they are.
pub const LOGGING_NODE: &str = "node3";

/// The spec of a tenant whose class lets it read its logs.
pub async fn granted(host: &Cluster) -> Result<Value> {
    let class = host.class(json!({"workloads": {"containerLogs": true}})).await?;
    Ok(json!({"className": class, "controlPlane": {"storage": {"ephemeral": true}}}))
}

pub fn on_logging_node(mut pod: Value) -> Value {
    pod.set("spec.nodeSelector", json!({HOSTNAME: LOGGING_NODE}));
    pod
}

/// A DaemonSet whose pods have the label `app=shipper`, and mount each of these hostPaths where the node has it.
pub fn shipper(mut template: Value, host_paths: &[Value]) -> Value {
    for (index, host_path) in host_paths.iter().enumerate() {
        let (name, path) = (format!("node-{index}"), host_path.text("path"));
        template.push("spec.volumes", json!({"name": name, "hostPath": host_path.pick(&["path", "type"])}));
        let mount = json!({"name": name, "mountPath": path, "readOnly": host_path.is("readOnly")});
        template["spec"]["containers"][0].push("volumeMounts", mount);
    }
    template.set_label("app", "shipper");
    json!({"spec": {"selector": {"matchLabels": {"app": "shipper"}}, "template": on_logging_node(template)}})
}
