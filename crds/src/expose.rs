use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{NAME_PATTERN, ObjectName};

const DOMAIN_PATTERN: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";
/// A hostname, or an IPv4 or IPv6 address.
const ADDRESS_PATTERN: &str =
    r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*|([0-9a-fA-F]{0,4}:){2,7}[0-9a-fA-F]{1,4})$";
/// The same, or a wildcard.
pub(crate) const SAN_PATTERN: &str = r"^((\*\.)?[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*|([0-9a-fA-F]{0,4}:){2,7}[0-9a-fA-F]{1,4})$";

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.address) || self.type == 'NodePort' || self.type == 'LoadBalancer'",
    "message": "only NodePort and LoadBalancer take an address; the others get a name in the class's domain",
    "fieldPath": ".address",
}, {
    "rule": "!has(self.sourceRanges) || size(self.sourceRanges) == 0 || self.type == 'LoadBalancer'",
    "message": "only LoadBalancer takes sourceRanges",
    "fieldPath": ".sourceRanges",
}]))]
pub struct Expose {
    /// `NodePort`, `LoadBalancer`, `Ingress`, `TLSRoute`, or OpenShift's `Route`. The class must allow it.
    #[serde(rename = "type")]
    pub kind: ExposeType,
    /// The hostname or IP that clients connect to, without a port. Default: the class's `expose.nodeAddress` for
    /// `NodePort`, and the Service's external hostname or IP for `LoadBalancer`.
    #[schemars(length(max = 253), pattern(ADDRESS_PATTERN))]
    pub address: Option<String>,
    /// The source CIDRs that a `LoadBalancer` allows. Default: all.
    #[serde(default)]
    #[schemars(length(max = 64), inner(length(max = 43)))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self.all(range, isCIDR(range))",
        "message": "each entry is a CIDR, such as 192.0.2.0/24",
    }]))]
    pub source_ranges: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum ExposeType {
    NodePort,
    LoadBalancer,
    Ingress,
    #[serde(rename = "TLSRoute")]
    TlsRoute,
    Route,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ExposeGrants {
    /// What a tenant's `expose.type` may be. Default: none.
    #[schemars(length(max = 5))]
    pub types: Vec<ExposeType>,
    /// For `NodePort`: a hostname or IP that reaches the host's nodes. Default: each tenant gives its own.
    #[schemars(length(max = 253), pattern(ADDRESS_PATTERN))]
    pub node_address: Option<String>,
    /// `Ingress`, `TLSRoute` and `Route` need it: a tenant's API is at `NAME.NAMESPACE.DOMAIN`. Default: none.
    #[schemars(length(max = 125), pattern(DOMAIN_PATTERN))]
    pub domain: Option<String>,
    /// A tenant's hostname in place of that in `domain`, by its VirtualCluster's `NAMESPACE/NAME`. Default: none.
    #[schemars(extend("maxProperties" = 256, "additionalProperties" = {
        "type": "string", "maxLength": 253, "pattern": DOMAIN_PATTERN,
    }))]
    pub hostnames: BTreeMap<String, String>,
    /// The port at which clients reach the hostnames in `domain`. Default: 443.
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<u32>,
    /// For `Ingress`: a class whose controller passes TLS through. Default: the host's default.
    #[schemars(pattern(NAME_PATTERN))]
    pub ingress_class_name: Option<String>,
    /// `TLSRoute` needs it: a Gateway with a TLS listener in `Passthrough` mode. Default: none.
    pub gateway: Option<ObjectName>,
    /// For the object that exposes a tenant: its Service, Ingress or route. Default: none.
    pub annotations: BTreeMap<String, String>,
}
