//! The operator's own settings.

use k8s_openapi::api::core::v1::LocalObjectReference;
use serde_json::Value;

/// The name of the operator's Service, Lease and webhook configurations.
pub const NAME: &str = "sublet";
pub const WEBHOOK_PORT: u16 = 9443;

/// How Sublet is installed.
#[derive(Clone, Debug, Default)]
pub struct Install {
    pub namespace: String,
    pub pod: String,
    /// Sublet's own image, which also runs the syncers.
    pub image: String,
    pub image_pull_policy: String,
    /// Secrets in the operator's namespace.
    pub image_pull_secrets: Vec<String>,
    /// The user that Sublet's pods run as, unless the host assigns one.
    pub run_as: Option<u32>,
    /// The spec of the class `default`, if the operator is to manage that class.
    pub default_class: Option<Value>,
    /// Whether the operator's pods are on their nodes' network.
    pub host_network: bool,
    /// Whether the chart has installed the log agent.
    pub log_agent: bool,
    /// Default: 9443.
    pub webhook_port: Option<u16>,
    /// Whether kubelets are read although the host's CA has not signed their certificates.
    pub kubelet_insecure_tls: bool,
}

impl Install {
    pub(crate) fn pull_secrets(&self) -> Vec<LocalObjectReference> {
        self.image_pull_secrets.iter().map(|name| LocalObjectReference { name: name.clone() }).collect()
    }
}
