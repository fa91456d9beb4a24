//! What the operator and a syncer both know of what a tenant shares with the host.
//!
//! A syncer can read no host object outside its workload namespace. So the operator fetches imports and mirrored
//! objects, and leaves them there in parcels: Secrets that hold the objects as the tenant is to have them.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sublet_crds::{CustomResourceGrant, ShownKind};

use crate::json::Json;
use crate::names::HostName;
use crate::names::{CLUSTER_DOMAIN, marked};
use crate::resource::{CONFIG_MAP, Key, Resource, SECRET, SERVICE};

/// Annotation on an import and on its parcel: its place in the tenant, as `namespace/name`.
pub const IMPORT: &str = "sublet.dev/import";

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Sharing {
    pub resources: Vec<Shared>,
    /// Resources that were shared once, whose objects may still carry the syncer's finalizer.
    pub retired: Vec<Served>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Shared {
    pub served: Served,
    pub grant: CustomResourceGrant,
}

/// How the host serves a custom resource. The operator remembers these in an annotation, so this is a stored format.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Served {
    pub api_version: String,
    pub kind: String,
    pub plural: String,
    pub namespaced: bool,
    /// Whether status is a subresource.
    pub has_status: bool,
}

impl Sharing {
    pub fn is_empty(&self) -> bool {
        self.resources.is_empty() && self.retired.is_empty()
    }

    /// The resources whose objects go to the host.
    pub fn copied(&self) -> impl Iterator<Item = Resource> {
        self.resources.iter().filter(|shared| shared.grant.mirror.is_none()).map(|shared| shared.served.resource())
    }
}

impl Served {
    pub fn resource(&self) -> Resource {
        Resource::new(interned(&self.api_version), interned(&self.kind), interned(&self.plural))
    }

    /// The name of its CRD.
    pub fn name(&self) -> String {
        format!("{}.{}", self.plural, self.resource().group())
    }

    pub fn version(&self) -> &str {
        self.api_version.rsplit('/').next().unwrap_or_default()
    }
}

/// Leaks each text once. Only the names of resources come here, so there are few.
pub fn interned(text: &str) -> &'static str {
    static KNOWN: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    let kept = known.get(text).copied().unwrap_or_else(|| &*String::leak(text.to_owned()));
    known.insert(kept);
    kept
}

pub fn resource_of(kind: ShownKind) -> Resource {
    match kind {
        ShownKind::ConfigMap => CONFIG_MAP,
        ShownKind::Secret => SECRET,
        ShownKind::Service => SERVICE,
    }
}

/// The fields of a custom object that its author writes.
pub fn content(object: &Value) -> impl Iterator<Item = (String, Value)> {
    let written = object.entries("").filter(|(name, _)| !["apiVersion", "kind", "metadata", "status"].contains(name));
    written.map(|(name, value)| (name.to_owned(), value.clone()))
}

/// [`shown_in`] the default cluster domain.
pub fn shown(resource: Resource, host: &Value) -> Option<Value> {
    shown_in(CLUSTER_DOMAIN, resource, host)
}

/// The mirror of a host ConfigMap, Secret or Service. A Service with no ClusterIP has none.
pub fn shown_in(cluster_domain: &str, resource: Resource, host: &Value) -> Option<Value> {
    let mut fields = host.pick(&["data", "binaryData", "type"]);
    if resource == SERVICE {
        let address = match host.text("spec.clusterIP").parse::<IpAddr>().ok()? {
            IpAddr::V4(address) => address.to_string().replace('.', "-"),
            IpAddr::V6(address) => address.segments().map(|segment| format!("{segment:x}")).join("-"),
        };
        // The tenant's DNS would resolve the host Service's hostname in the tenant, but reads the IP out of this one.
        let name = format!("{address}.default.pod.{cluster_domain}");
        fields.set("spec", json!({"type": "ExternalName", "externalName": name}));
    } else if fields.text("type") == "kubernetes.io/service-account-token" {
        fields.set("type", "Opaque");
    }
    Some(marked(fields, host))
}

pub fn import_parcel(resource: Resource, target: &Key) -> HostName {
    HostName::beside(target, &format!("import/{}", resource.kind))
}

pub fn mirror_parcel(shared: &Shared) -> HostName {
    HostName::beside(&Key::new("", &shared.grant.name), "mirror")
}

/// The fields of a parcel.
pub fn pack(content: &Value) -> Value {
    json!({"data": {"content": BASE64_STANDARD.encode(content.to_string())}})
}

pub fn unpack(parcel: &Value) -> Option<Value> {
    serde_json::from_slice(&BASE64_STANDARD.decode(parcel.text("data.content")).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_is_shown_as_a_hostname_for_its_cluster_ip() {
        let name = |address: &str| {
            let shown = shown(SERVICE, &json!({"spec": {"clusterIP": address}}))?;
            Some(shown.text("spec.externalName").to_owned())
        };
        assert_eq!(name("10.96.0.7").unwrap(), "10-96-0-7.default.pod.cluster.local");
        assert_eq!(name("fd00::").unwrap(), "fd00-0-0-0-0-0-0-0.default.pod.cluster.local");
        assert_eq!(name("None"), None);
    }

    #[test]
    fn a_parcel_carries_content_and_none_of_the_hosts_metadata() {
        let host = json!({"metadata": {"uid": "u", "annotations": {"private": "1"}}, "data": {"a": "Yg=="}});
        let carried = unpack(&pack(&shown(SECRET, &host).unwrap())).unwrap();
        assert_eq!(carried["data"], host["data"]);
        assert_eq!(carried.annotation("private"), None);
    }
}
