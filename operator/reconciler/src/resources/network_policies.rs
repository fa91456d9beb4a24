//! NetworkPolicies that keep others from a tenant's etcd and its syncer. Both also authenticate their callers.

use k8s_openapi::api::networking::v1::{
    NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use sublet_core::network::NAMESPACE_NAME;
use sublet_core::pod_spec::{default, labels, match_labels, port_number, strings};
use sublet_core::resource::Key;
use sublet_core::selector::{Operator, Selector};
use sublet_core::settings::{API_PORT, SCRAPE_PORT, SYNCER_PORT};
use sublet_core::{names, plugin};
use sublet_runtime::process::HEALTH_PORT;

use super::desired::Desired;
use crate::names::{BACKUP, CONTROL_PLANE, ETCD_CLIENT_PORT, ETCD_HEALTH_PORT, PLUGIN, SYNCER};
use crate::resolve::Config;

/// With no namespaces, the pods are in the policy's own.
pub fn peer(namespaces: &[&str], pods: LabelSelector) -> NetworkPolicyPeer {
    let selector = Selector::default().with(NAMESPACE_NAME, Operator::In, namespaces);
    let namespace_selector = (!namespaces.is_empty()).then(|| selector.to_label_selector());
    NetworkPolicyPeer { namespace_selector, pod_selector: Some(pods), ip_block: None }
}

pub fn operator_peer(config: &Config<'_>) -> NetworkPolicyPeer {
    let operator = labels(&[("app.kubernetes.io/name", "sublet"), ("app.kubernetes.io/component", "operator")]);
    peer(&[config.install.namespace.as_str()], match_labels(operator))
}

fn allow(from: Option<NetworkPolicyPeer>, port: Option<u16>) -> NetworkPolicyIngressRule {
    let ports = port.map(|port| vec![NetworkPolicyPort { port: Some(port_number(port)), ..default() }]);
    NetworkPolicyIngressRule { from: from.map(|peer| vec![peer]), ports }
}

/// Lets the tenant's Job in the operator's namespace reach this one, also in a namespace that denies all by default.
pub fn for_relay(config: &Config<'_>, job: &Key) -> NetworkPolicy {
    let from = peer(&[config.install.namespace.as_str()], match_labels(config.selector(BACKUP)));
    let spec = NetworkPolicySpec {
        pod_selector: Some(match_labels(labels(&[("batch.kubernetes.io/job-name", &job.name)]))),
        policy_types: Some(strings(&["Ingress"])),
        ingress: Some(vec![allow(Some(from), Some(sublet_backup::RELAY_PORT))]),
        egress: None,
    };
    NetworkPolicy { metadata: config.metadata(BACKUP, job.clone()), spec: Some(spec) }
}

pub fn policies(config: &Config<'_>) -> Vec<Desired> {
    if config.class.network.unisolated {
        return Vec::new();
    }
    let (home, system) = (config.names.key.namespace.as_str(), config.install.namespace.as_str());
    let pods_of = |component| match_labels(config.selector(component));
    let own_pods = peer(&[home, system], match_labels(labels(&[(names::TENANT, config.names.id.as_str())])));
    // The API authenticates its callers, who may be anywhere.
    let mut to_control_plane = vec![allow(None, Some(API_PORT)), allow(Some(own_pods), None)];
    // On the nodes' network the operator has a node's IP, which not every CNI can match with a peer.
    to_control_plane.extend(config.install.host_network.then(|| allow(None, Some(ETCD_CLIENT_PORT))));
    let mut to_syncer = vec![
        allow(Some(peer(&[home], pods_of(CONTROL_PLANE))), Some(SYNCER_PORT)),
        allow(Some(peer(&[], pods_of(PLUGIN))), Some(plugin::PORT)),
    ];
    let workloads = peer(&[config.names.id.as_str()], default());
    to_syncer.extend(config.spec.nodes.kubelet_addresses.then(|| allow(Some(workloads), Some(SCRAPE_PORT))));
    let policy = |component, key, mut rules: Vec<_>, metrics_port| {
        rules.push(allow(Some(operator_peer(config)), None));
        let trusted: Vec<_> = config.class.network.trusted_namespaces.iter().map(String::as_str).collect();
        rules.extend((!trusted.is_empty()).then(|| allow(Some(peer(&trusted, default())), Some(metrics_port))));
        let (pod_selector, policy_types) = (Some(pods_of(component)), Some(strings(&["Ingress"])));
        let spec = Some(NetworkPolicySpec { pod_selector, policy_types, ingress: Some(rules), egress: None });
        Desired::of(&NetworkPolicy { metadata: config.metadata(component, key), spec })
    };
    vec![
        policy(CONTROL_PLANE, config.names.suffixed(CONTROL_PLANE), to_control_plane, ETCD_HEALTH_PORT),
        policy(SYNCER, config.names.syncer(), to_syncer, HEALTH_PORT),
    ]
}
