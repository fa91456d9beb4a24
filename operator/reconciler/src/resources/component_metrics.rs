//! `spec.controlPlane.metrics`: where the syncer reads the metrics of the control plane's programs.

use sublet_core::kinds::component_metrics::Component;

use crate::names::{ETCD_HEALTH_PORT, hostname};
use crate::pods::{CONTROLLER_MANAGER, ETCD, SCHEDULER};
use crate::resolve::Config;

pub const CONTROLLER_MANAGER_PORT: u16 = 10257;
pub const SCHEDULER_PORT: u16 = 10259;

/// With no kubeconfig to delegate to, the program admits only certificates of `system:masters`, such as the syncer's.
pub fn serving_flags(port: u16, pki: &str) -> [(&'static str, String); 4] {
    [
        ("secure-port", port.to_string()),
        ("tls-cert-file", format!("{pki}/apiserver.crt")),
        ("tls-private-key-file", format!("{pki}/apiserver.key")),
        ("client-ca-file", format!("{pki}/nodes-ca.crt")),
    ]
}

pub fn components(config: &Config<'_>) -> Vec<Component> {
    let programs = [
        // An external etcd's metrics are about other tenants too.
        config.external_etcd().is_none().then_some((ETCD, ETCD_HEALTH_PORT)),
        Some((CONTROLLER_MANAGER, CONTROLLER_MANAGER_PORT)),
        config.spec.nodes.own_nodes.then_some((SCHEDULER, SCHEDULER_PORT)),
    ];
    let of_replica = |ordinal| {
        programs.into_iter().flatten().map(move |(program, port)| Component {
            name: format!("{program}-{ordinal}"),
            hostname: format!("{}.{}", config.names.pod(ordinal).name, hostname(&config.names.members())),
            port,
            has_tls: program != ETCD,
        })
    };
    (0..config.replicas).filter(|_| config.spec.control_plane.metrics).flat_map(of_replica).collect()
}
