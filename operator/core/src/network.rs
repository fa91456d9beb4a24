//! Who may exchange traffic with a tenant's pods.
//!
//! NetworkPolicies are additive, so a tenant's policy could never narrow a default one. The default policy of each
//! direction therefore covers only the pods that no policy of the tenant's selects, and the tenant's policies are
//! restricted to what it would have allowed.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::json::{Json, without_nulls};
use crate::names::{self, TenantId};
use crate::resource::NETWORK_POLICY;
use crate::selector::{Operator, Selector};

/// The CIDRs of pods, nodes and clouds' metadata services.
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
    /// Public CIDRs that are not to be treated as the internet.
    pub host_ranges: Vec<IpNet>,
    /// The host's CIDRs, which give its IP families: Azure's policy manager ignores a policy with a block of another.
    #[serde(default)]
    pub service_ranges: Vec<IpNet>,
    /// Where a cloud's agent on each node hands out credentials, with the TCP port.
    #[serde(default)]
    pub credential_servers: Vec<(IpNet, u16)>,
    /// The syncer's namespace, if pods are to scrape it. Its own policy admits them to one port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scraped_in: Option<String>,
}

/// A port that pods may connect to although its IP is private.
struct Opening {
    /// `None` is any IP.
    range: Option<IpNet>,
    port: u16,
    protocol: &'static str,
}

/// A CIDR, with exceptions.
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

    /// With no `except`, which the VPC CNI treats as a denial that overrides what other rules allow.
    pub fn peers(&self) -> Vec<Value> {
        without(self.range, &self.except).into_iter().map(|range| json!({"ipBlock": {"cidr": range}})).collect()
    }

    pub fn is_everything(&self) -> bool {
        self.range.prefix_len() == 0 && self.except.is_empty()
    }
}

/// The fewest ranges that cover `range` but none of the `holes`.
fn without(range: IpNet, holes: &[IpNet]) -> Vec<IpNet> {
    if holes.iter().any(|hole| hole.contains(&range)) {
        return Vec::new();
    } else if !holes.iter().any(|hole| range.contains(hole)) {
        return vec![range];
    }
    range.subnets(range.prefix_len() + 1).into_iter().flatten().flat_map(|half| without(half, holes)).collect()
}

/// Whether an entry of a rule's `ports` covers a port number.
pub fn covers_port(entry: &Value, port: i64, protocol: &str) -> bool {
    let covered = entry.int("port").map(|first| first..=entry.int("endPort").unwrap_or(first));
    entry["protocol"].as_str().unwrap_or("TCP") == protocol
        && (!entry.has("port") || covered.is_some_and(|covered| covered.contains(&port)))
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
        public.into_iter().flatten().chain(private).filter(|block| self.has_family(block.range)).collect()
    }

    pub(crate) fn has_family(&self, range: IpNet) -> bool {
        let same = |known: &IpNet| known.addr().is_ipv4() == range.addr().is_ipv4();
        self.service_ranges.is_empty() || self.service_ranges.iter().any(same)
    }

    /// The egress rules for those private ports that `rule` would allow on a plain cluster.
    pub fn openings_within(&self, rule: &Value) -> Vec<Value> {
        // The tenant's DNS forwards to the node's resolver, whose IP is private and unknown.
        let resolver = ["UDP", "TCP"].map(|protocol| Opening { range: None, port: 53, protocol });
        let servers = self.credential_servers.iter().filter(|(range, _)| self.has_family(*range));
        let servers = servers.map(|&(range, port)| Opening { range: Some(range), port, protocol: "TCP" });
        let (ports, peers) = (rule.items("ports"), rule.items("to"));
        let asked =
            || peers.iter().filter_map(|peer| Block::of(&peer["ipBlock"])).filter(|block| self.has_family(block.range));
        let open = |Opening { range, port, protocol }| {
            let server = range.map(|range| Block { range, except: Vec::new() });
            let to: Vec<_> = match &server {
                _ if peers.is_empty() => server.iter().flat_map(Block::peers).collect(),
                Some(server) => {
                    asked().filter_map(|block| block.within(server)).flat_map(|block| block.peers()).collect()
                }
                None => asked().flat_map(|block| block.peers()).collect(),
            };
            let has_port = ports.is_empty() || ports.iter().any(|entry| covers_port(entry, port.into(), protocol));
            let rule = json!({"ports": [{"port": port, "protocol": protocol}], "to": (!to.is_empty()).then_some(&to)});
            (has_port && (peers.is_empty() || !to.is_empty())).then(|| without_nulls(rule))
        };
        resolver.into_iter().chain(servers).filter_map(open).collect()
    }

    /// The peers that stand for the allowed part of a tenant's `ipBlock`.
    pub fn peers_within(&self, block: &Block) -> Vec<Value> {
        self.blocks().iter().filter_map(|allowed| allowed.within(block)).flat_map(|block| block.peers()).collect()
    }

    pub fn control_plane(&self, id: &TenantId) -> Value {
        peer_in(&[&self.control_plane_namespace], &component(id, "control-plane"))
    }

    /// The peers that stand for "everyone".
    pub fn peers(&self, id: &TenantId, direction: Direction) -> Vec<Value> {
        let mut peers = vec![json!({"podSelector": {}}), self.control_plane(id)];
        peers.extend(self.blocks().iter().flat_map(Block::peers));
        if let Some(namespace) = self.scraped_in.as_deref().filter(|_| direction == EGRESS) {
            peers.push(peer_in(&[namespace], &component(id, "syncer")));
        }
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
                rules.extend(self.openings_within(&Value::Null));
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
