//! Whether the host's NetworkPolicies let a caller reach a tenant's pod.
//!
//! A pod sees the operator as the source of what it passes on, so the network plugin cannot judge the real caller.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::kinds::pod::is_finished;
use sublet_core::network::{Block, Direction, EGRESS, INGRESS, covers_port};
use sublet_core::resource::{NAMESPACE, NETWORK_POLICY, POD};
use sublet_core::selector::Selector;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::apply::Applier;
use crate::names::WAKE_POLICY;
use crate::write::{Failure, Query};

/// How long an answer of the host's is used, so that a flood of connections is no flood of reads.
const FRESH_FOR: Duration = Duration::from_secs(2);
/// The policy that a workload namespace has unless its class is unisolated.
const DENY_ALL: &str = "sublet-deny";

type Objects = Arc<Vec<Value>>;
type Answer = Arc<OnceCell<Result<Objects, Failure>>>;

/// One end of a connection.
#[derive(Default)]
pub struct Party {
    ip: String,
    /// Null for what is outside the pod network.
    pod: Value,
    namespace: Value,
    /// Those of its namespace.
    policies: Objects,
}

pub struct Access {
    applier: Applier,
    answers: Mutex<BTreeMap<Query, (Instant, Answer)>>,
}

impl Access {
    pub fn new(applier: Applier) -> Self {
        Self { applier, answers: Mutex::default() }
    }

    async fn read(&self, query: Query) -> io::Result<Objects> {
        let answer = {
            let mut answers = self.answers.lock();
            answers.retain(|_, (asked, answer)| asked.elapsed() < FRESH_FOR || Arc::strong_count(answer) > 1);
            answers.entry(query.clone()).or_insert_with(|| (Instant::now(), Answer::default())).1.clone()
        };
        let read = answer.get_or_init(|| async { self.applier.read(&query).await.map(Arc::new) }).await;
        read.clone().map_err(io::Error::other)
    }

    async fn party(&self, ip: IpAddr, namespace: &str, pod: Value) -> io::Result<Party> {
        let policies = self.read(Query::list(NETWORK_POLICY, namespace, "")).await?;
        let namespace = self.read(Query::Get(NAMESPACE.at("", namespace))).await?.first().cloned().unwrap_or_default();
        Ok(Party { ip: ip.to_string(), pod, namespace, policies })
    }

    /// Whoever may be calling from this IP. Two pods can show one IP for a moment.
    pub async fn callers(&self, ip: IpAddr) -> io::Result<Vec<Party>> {
        let (namespace, labels, fields) = (String::new(), String::new(), format!("status.podIP={ip}"));
        let pods = self.read(Query::List { resource: POD, namespace, labels, fields }).await?;
        let mut callers = Vec::new();
        for pod in pods.iter() {
            if has_own_ip(pod, ip) {
                callers.push(self.party(ip, pod.namespace(), pod.clone()).await?);
            }
        }
        if callers.is_empty() {
            callers.push(Party { ip: ip.to_string(), ..Party::default() });
        }
        Ok(callers)
    }

    /// Whether any of the tenant's pods could be open to the callers. Which are is known only once they run.
    pub async fn may_wake(&self, callers: &[Party], namespace: &str) -> io::Result<bool> {
        let policies = self.read(Query::list(NETWORK_POLICY, namespace, "")).await?;
        let is_named = |caller: &Party| {
            let mut rules = in_force(&policies).flat_map(|policy| policy.items("spec.ingress"));
            rules.any(|rule| names(rule, INGRESS, namespace, caller))
        };
        Ok(policies.iter().all(|policy| policy.name() != DENY_ALL) || callers.iter().all(is_named))
    }

    /// Whether this pod of the workload namespace has this address, and the callers could connect to it themselves.
    pub async fn may_reach(&self, callers: &[Party], namespace: &str, pod: &str, at: SocketAddr) -> io::Result<bool> {
        let pod = self.read(Query::Get(POD.at(namespace, pod))).await?.first().cloned().unwrap_or_default();
        if !has_own_ip(&pod, at.ip()) {
            return Ok(false);
        }
        let target = self.party(at.ip(), namespace, pod).await?;
        Ok(callers.iter().all(|caller| may_connect(caller, &target, at.port())))
    }
}

impl Party {
    pub fn is_in(&self, namespace: &str) -> bool {
        self.pod.namespace() == namespace
    }
}

fn has_own_ip(pod: &Value, ip: IpAddr) -> bool {
    let has_ip = pod.items("status.podIPs").iter().any(|own| own.text("ip").parse() == Ok(ip));
    has_ip && !pod.is("spec.hostNetwork") && !is_finished(pod)
}

/// Without the one that admits the operator, which is there only for the sake of the callers that the others admit.
fn in_force(policies: &[Value]) -> impl Iterator<Item = &Value> {
    policies.iter().filter(|policy| policy.name() != WAKE_POLICY)
}

/// Whether a rule of a policy in `namespace` has `other` among its peers.
fn names(rule: &Value, direction: Direction, namespace: &str, other: &Party) -> bool {
    let is_other = |peer: &Value| {
        if peer.has("ipBlock") {
            return Block::of(&peer["ipBlock"]).is_some_and(|block| block.contains(&other.ip));
        }
        let is_in_namespace = match &peer["namespaceSelector"] {
            Value::Null => other.is_in(namespace),
            namespaces => Selector::of(namespaces).matches(other.namespace.labels()),
        };
        !other.pod.is_null() && is_in_namespace && Selector::of(&peer["podSelector"]).matches(other.pod.labels())
    };
    let peers = rule.items(direction.peers);
    peers.is_empty() || peers.iter().any(is_other)
}

fn may_connect(caller: &Party, target: &Party, port: u16) -> bool {
    let declared = target.pod.each("spec.containers[].ports[]");
    let covers = |entry: &Value| match entry["port"].as_str() {
        Some(name) => {
            let is_it = |declared: &&Value| declared["name"] == name && declared["containerPort"] == port;
            matches!(entry.text("protocol"), "" | "TCP") && declared.iter().any(is_it)
        }
        None => covers_port(entry, port.into(), "TCP"),
    };
    let allows = |direction: Direction, own: &Party, other: &Party| {
        let selects = |policy: &&Value| {
            policy.texts("spec.policyTypes").any(|type_| type_ == direction.policy_type)
                && Selector::of(policy.at("spec.podSelector")).matches(own.pod.labels())
        };
        let admits = |rule: &Value| {
            let ports = rule.items("ports");
            names(rule, direction, own.pod.namespace(), other) && (ports.is_empty() || ports.iter().any(covers))
        };
        let selecting: Vec<_> = in_force(&own.policies).filter(selects).collect();
        selecting.is_empty() || selecting.iter().flat_map(|policy| policy["spec"].items(direction.rules)).any(admits)
    };
    allows(EGRESS, caller, target) && allows(INGRESS, target, caller)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn party(namespace: &str, ip: &str, policies: &[Value]) -> Party {
        let container = json!({"ports": [{"name": "http", "containerPort": 8080}]});
        let fields = json!({"metadata": {"labels": {"app": namespace}}, "spec": {"containers": [container]}});
        Party {
            ip: ip.into(),
            pod: POD.at(namespace, "pod").object(fields),
            namespace: json!({"metadata": {"labels": {"name": namespace}}}),
            policies: Arc::new(policies.to_vec()),
        }
    }

    fn policy(direction: Direction, rule: &Value) -> Value {
        json!({"spec": {"podSelector": {}, "policyTypes": [direction.policy_type], direction.rules: [rule]}})
    }

    #[test]
    fn a_caller_reaches_a_pod_only_as_its_ingress_policies_allow() {
        let (pod, outsider) = (party("edge", "10.0.0.1", &[]), Party { ip: "10.0.0.1".into(), ..Party::default() });
        let edge = json!({"matchLabels": {"name": "edge"}});
        for (rule, reached) in [
            (json!({}), [true, true]),
            (json!({"from": [{"podSelector": {}}]}), [false, false]),
            (json!({"from": [{"namespaceSelector": {}}]}), [true, false]),
            (json!({"from": [{"namespaceSelector": edge}]}), [true, false]),
            (json!({"from": [{"namespaceSelector": edge, "podSelector": edge}]}), [false, false]),
            (json!({"from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]}), [true, true]),
            (json!({"from": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.0.0.0/24"]}}]}), [false, false]),
            (json!({"ports": [{"port": "http"}]}), [true, true]),
            (json!({"ports": [{"port": 8000, "endPort": 9000}]}), [true, true]),
            (json!({"ports": [{"port": "admin"}, {"port": 80}, {"port": 8080, "protocol": "UDP"}]}), [false, false]),
        ] {
            let target = party("shop", "10.0.1.1", &[policy(INGRESS, &rule)]);
            assert_eq!([&pod, &outsider].map(|caller| may_connect(caller, &target, 8080)), reached, "{rule}");
        }
    }

    #[test]
    fn the_callers_own_egress_policies_apply() {
        let target = party("shop", "10.0.1.1", &[]);
        for (namespace, reached) in [("shop", true), ("sublet-system", false)] {
            let rule = json!({"to": [{"namespaceSelector": {"matchLabels": {"name": namespace}}}]});
            assert_eq!(may_connect(&party("edge", "10.0.0.1", &[policy(EGRESS, &rule)]), &target, 8080), reached);
        }
    }
}
