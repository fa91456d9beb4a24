//! What a pod takes of a node, and what the host's scheduler says that it lacks.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::json::Json;
use crate::quantity::thousandths;

/// By resource, in thousandths.
pub type Amounts = BTreeMap<String, u128>;

/// The kubelet's reason for a host port that is taken.
pub const NODE_PORTS: &str = "NodePorts";

pub fn amounts(list: &Value) -> Amounts {
    list.entries("").filter_map(|(name, amount)| Some((name.to_owned(), thousandths(amount)?))).collect()
}

pub fn add(total: &mut Amounts, more: Amounts) {
    for (name, amount) in more {
        let sum = total.entry(name).or_default();
        *sum = sum.saturating_add(amount);
    }
}

/// As a scheduler counts them, with one of the node's `pods`.
pub fn requests(pod: &Value) -> Amounts {
    let (mut total, mut starting) = (Amounts::new(), Amounts::new());
    for container in pod.items("spec.initContainers") {
        let mut own = amounts(container.at("resources.requests"));
        if container["restartPolicy"] == "Always" {
            add(&mut total, own);
        } else {
            add(&mut own, total.clone());
            raise(&mut starting, own);
        }
    }
    for container in pod.items("spec.containers") {
        add(&mut total, amounts(container.at("resources.requests")));
    }
    raise(&mut total, starting);
    total.extend(amounts(pod.at("spec.resources.requests")));
    add(&mut total, amounts(pod.at("spec.overhead")));
    total.insert("pods".to_owned(), 1000);
    total.retain(|_, amount| *amount > 0);
    total
}

fn raise(peak: &mut Amounts, other: Amounts) {
    for (name, amount) in other {
        let most = peak.entry(name).or_default();
        *most = amount.max(*most);
    }
}

/// Takes resources out of every container of a spec, or of a patch of one.
pub fn leave_out(spec: &mut Value, is_left_out: &dyn Fn(&str) -> bool) {
    for list in ["initContainers", "containers"] {
        for part in ["requests", "limits"] {
            spec.visit(&format!("{list}[].resources.{part}"), &mut |asked| {
                asked.map_mut("").retain(|name, _| !is_left_out(name));
            });
        }
    }
}

pub fn host_ports(pod: &Value) -> Vec<&Value> {
    let mut ports = pod.each("spec.containers[].ports[]");
    let sidecars = pod.items("spec.initContainers").iter().filter(|container| container["restartPolicy"] == "Always");
    ports.extend(sidecars.flat_map(|container| container.items("ports")));
    ports.retain(|port| port.int("hostPort") > Some(0));
    ports
}

pub fn share_a_port(pod: &Value, other: &Value) -> bool {
    let is_wildcard = |port: &Value| matches!(port.text("hostIP"), "" | "0.0.0.0");
    host_ports(pod).into_iter().any(|ours| {
        host_ports(other).into_iter().any(|theirs| {
            ours["hostPort"] == theirs["hostPort"]
                && ours["protocol"] == theirs["protocol"]
                && (is_wildcard(ours) || is_wildcard(theirs) || ours["hostIP"] == theirs["hostIP"])
        })
    })
}

/// Why the host's scheduler turned a copy down. Empty if it has not, or is making room itself.
pub fn verdict(copy: &Value) -> &str {
    let scheduled = copy.condition("PodScheduled").filter(|scheduled| scheduled["reason"] == "Unschedulable");
    let message = scheduled.filter(|_| !copy.has("status.nominatedNodeName")).map_or("", |found| found.text("message"));
    message.split_once(" preemption:").map_or(message, |(filters, _)| filters)
}

pub fn lacks_ports(verdict: &str) -> bool {
    verdict.contains("didn't have free ports")
}

/// Whether room is lacking, and no node was turned down for what the tenant cannot see. The message names no nodes, so
/// victims could be taken from such a one.
pub fn lacks_only_room(verdict: &str) -> bool {
    let unseen =
        ["anti-affinity", "available disk", "available persistent volumes", "free storage", "max volume count"];
    (lacks_ports(verdict) || !lacking(verdict).is_empty()) && !unseen.into_iter().any(|words| verdict.contains(words))
}

/// The resources of which some node has too little.
pub fn lacking(verdict: &str) -> Vec<&str> {
    let names = verdict.split("Insufficient ").skip(1).filter_map(|rest| rest.split([' ', ',']).next());
    names.map(|name| name.trim_end_matches('.')).chain(verdict.contains("Too many pods").then_some("pods")).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_init_container_counts_only_beside_the_sidecars_before_it() {
        let asking =
            |cpu: &str, policy: &str| json!({"restartPolicy": policy, "resources": {"requests": {"cpu": cpu}}});
        let total = |init: &str| {
            let first = [asking("1", "Always"), asking(init, "")];
            requests(&json!({"spec": {"initContainers": first, "containers": [asking("2", "")]}}))["cpu"]
        };
        assert_eq!([total("1"), total("5")], [3000, 6000]);
    }

    #[test]
    fn the_schedulers_message_names_what_is_lacking() {
        let message = "0/3 nodes are available: 1 Too many pods, 1 Insufficient cpu, 2 Insufficient example.com/a.";
        assert_eq!(lacking(message), ["cpu", "example.com/a", "pods"]);
        assert!(lacks_only_room(message) && !lacks_only_room(""));
        assert!(!lacks_only_room("0/2 nodes are available: 1 Insufficient cpu, 1 node(s) exceed max volume count."));
    }
}
