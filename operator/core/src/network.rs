//! Who may exchange traffic with a tenant's pods.
//!
//! Network policies only add up, so a tenant's policy could never narrow a blanket one. The blanket policy of each
//! direction therefore covers only the pods that no policy of the tenant's selects, and the tenant's policies are cut
//! down to what it would have allowed.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::json::{Json, without_nulls};
use crate::names::{self, TenantId};
use crate::resource::NETWORK_POLICY;
use crate::selector::{Operator, Selector};

/// Where pods, nodes and clouds' metadata services live.
const NOT_PUBLIC: [&str; 8] = [
    "10.0.0.0/8",
    "100.64.0.0/10",
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "fc00::/7",
    "fe80::/10",
];
pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Direction {
    pub policy_type: &'static str,
    pub rules: &'static str,
    pub peers: &'static str,
    /// Label on the copies of pods that a policy of the tenant's selects in this direction.
    pub label: &'static str,
}

pub const INGRESS: Direction =
    Direction { policy_type: "Ingress", rules: "ingress", peers: "from", label: "sublet.dev/ingress-policy" };
pub const EGRESS: Direction =
    Direction { policy_type: "Egress", rules: "egress", peers: "to", label: "sublet.dev/egress-policy" };

/// What the class allows beyond the tenant's own pods.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Isolation {
    pub control_plane_namespace: String,
    pub trusted_namespaces: Vec<String>,
    pub private_ranges: Vec<IpNet>,
    /// Public by their numbers, but not to be taken for the internet.
    pub host_ranges: Vec<IpNet>,
}

/// A range of addresses, with holes.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    range: IpNet,
    except: Vec<IpNet>,
}

impl Block {
    pub fn of(ip_block: &Value) -> Option<Self> {
        let range = |text: &str| text.parse::<IpNet>().ok().map(|range| range.trunc());
        Some(Self {
            range: range(ip_block.text("cidr"))?,
            except: ip_block.texts("except").filter_map(range).collect(),
        })
    }

    pub fn contains(&self, address: &str) -> bool {
        address.parse::<std::net::IpAddr>().is_ok_and(|address| {
            self.range.contains(&address) && !self.except.iter().any(|hole| hole.contains(&address))
        })
    }

    fn within(&self, other: &Self) -> Option<Self> {
        let (wide, narrow) = if self.range.contains(&other.range) { (self, other) } else { (other, self) };
        let (range, holes) = (narrow.range, || self.except.iter().chain(&other.except));
        let open = wide.range.contains(&range) && !holes().any(|hole| hole.contains(&range));
        open.then(|| Self { range, except: holes().filter(|hole| range.contains(*hole)).copied().collect() })
    }

    fn peer(&self) -> Value {
        let except = Some(&self.except).filter(|except| !except.is_empty());
        without_nulls(json!({"ipBlock": {"cidr": self.range, "except": except}}))
    }
}

/// Selects pods in other host namespaces.
pub fn peer_in(namespaces: &[&str], pods: &Value) -> Value {
    let namespaces = Selector::default().with(NAMESPACE_NAME, Operator::In, namespaces).structured();
    json!({"namespaceSelector": namespaces, "podSelector": pods})
}

/// Selects the pods of one of a tenant's components.
pub fn component(id: &TenantId, component: &str) -> Value {
    json!({"matchLabels": {names::TENANT: id, names::COMPONENT: component}})
}

impl Isolation {
    fn blocks(&self) -> Vec<Block> {
        let hosts = self.host_ranges.iter().map(IpNet::to_string);
        let holes: Vec<_> = NOT_PUBLIC.map(str::to_owned).into_iter().chain(hosts).collect();
        let public = ["0.0.0.0/0", "::/0"].map(|all| Block::of(&json!({"cidr": all, "except": holes})));
        let private = self.private_ranges.iter().map(|range| Block { range: range.trunc(), except: Vec::new() });
        // A block within itself keeps only the holes of its own family.
        public.into_iter().flatten().filter_map(|block| block.within(&block)).chain(private).collect()
    }

    /// The peers that stand for the allowed part of a tenant's `ipBlock`.
    pub fn peers_within(&self, block: &Block) -> Vec<Value> {
        self.blocks().iter().filter_map(|allowed| allowed.within(block)).map(|block| block.peer()).collect()
    }

    pub fn control_plane(&self, id: &TenantId) -> Value {
        peer_in(&[&self.control_plane_namespace], &component(id, "control-plane"))
    }

    /// The peers that stand for "everyone".
    pub fn peers(&self, id: &TenantId, direction: Direction) -> Vec<Value> {
        let mut peers = vec![json!({"podSelector": {}}), self.control_plane(id)];
        peers.extend(self.blocks().iter().map(Block::peer));
        if direction == INGRESS && !self.trusted_namespaces.is_empty() {
            peers.push(peer_in(&self.trusted_namespaces.iter().map(String::as_str).collect::<Vec<_>>(), &json!({})));
        }
        peers
    }

    /// The policies that the operator keeps in the workload namespace.
    pub fn policies(&self, id: &TenantId) -> Vec<Value> {
        let policy = |name: &str, spec: Value| NETWORK_POLICY.at(id.as_str(), name).object(json!({"spec": spec}));
        let blanket = |direction: Direction| {
            let unselected = Selector::default().with(direction.label, Operator::DoesNotExist, &[]);
            let mut rules = vec![json!({direction.peers: self.peers(id, direction)})];
            if direction == EGRESS {
                // The tenant's DNS forwards to the node's resolver, whose address is private and unknown.
                rules.push(json!({"ports": [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}]}));
            }
            let spec = json!({
                "podSelector": unselected.structured(),
                "policyTypes": [direction.policy_type],
                direction.rules: rules,
            });
            policy(&format!("sublet-{}", direction.rules), spec)
        };
        let deny = policy("sublet-deny", json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}));
        vec![deny, blanket(INGRESS), blanket(EGRESS)]
    }
}
