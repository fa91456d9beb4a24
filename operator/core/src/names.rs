//! Object names, labels and annotations on the host. All are a stored format: a change breaks running tenants.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::json::Json;
use crate::resource::Key;

pub const CLUSTER_DOMAIN: &str = "cluster.local";
/// Label on an EndpointSlice.
pub const SERVICE_NAME: &str = "kubernetes.io/service-name";
/// Label on all that belongs to a tenant on the host: its [`TenantId`].
pub const TENANT: &str = "sublet.dev/tenant";
/// Label on what the operator runs for a tenant: `control-plane`, `syncer` or `workloads`.
pub const COMPONENT: &str = "sublet.dev/component";
/// Annotation on the operator's objects: their VirtualCluster, as `namespace/name`.
pub const CLUSTER: &str = "sublet.dev/virtual-cluster";
/// Label on a tenant's pods and PVCs, for cost reports: the namespace of their VirtualCluster.
pub const CLUSTER_NAMESPACE: &str = "sublet.dev/cluster-namespace";
/// Label on a tenant's pods and PVCs, for cost reports: [`label_value`] of their VirtualCluster's name.
pub const CLUSTER_NAME: &str = "sublet.dev/cluster-name";
/// Label on a copy: its namespace in the tenant.
pub const NAMESPACE: &str = "sublet.dev/namespace";
/// Annotation on a copy: its name in the tenant.
pub const NAME: &str = "sublet.dev/name";
/// Annotation on a copy: its kind, so that an object that inherits a copy's metadata is not mistaken for a copy.
pub const KIND: &str = "sublet.dev/kind";
/// Label on what the syncer makes beside copies: `token`, `links`, `reservation`, `exposed` or `kubelet`.
pub const ROLE: &str = "sublet.dev/role";
/// Annotation on a copy: its UID in the tenant. On a mirror: its UID on the host.
pub const UID: &str = "sublet.dev/uid";
/// The [`UID`] on a volume that was filled for a namespace's restore, until a PVC adopts it.
pub const UNADOPTED: &str = "unadopted";
/// The same once that restore is over. The syncer deletes it, unless the tenant has its PVC.
pub const ABANDONED: &str = "abandoned";
/// Annotation on a copy: the identity of the etcd data that held its original.
pub const STORE: &str = "sublet.dev/store";
/// Annotation on a copy or a mirror: the fields that the syncer owns.
pub const FIELDS: &str = "sublet.dev/fields";
/// Annotation on the copy of an Ingress, a route or an exposed Service: the annotations, as a JSON list, that it was
/// served without before they were checked. A copy that lacks it is from before then.
pub const DROPPED: &str = "sublet.dev/dropped-annotations";
/// Label on a mirror in the tenant.
pub const MIRROR: &str = "sublet.dev/mirror";
/// Label on a host node that some tenant has changed in its own view: [`label_value`] of its name.
pub const NODE: &str = "sublet.dev/node";
/// Label on a pod's copy that has exceeded the class's drain limit.
pub const OVERDUE: &str = "sublet.dev/overdue";

/// Annotation on a host node: the overlay that the operator has written to it.
pub const WRITTEN_BACK: &str = "sublet.dev/written-back";
/// Annotation on a PodDisruptionBudget's mirror: how many of its healthy pods run on the tenant's own nodes.
pub const ELSEWHERE: &str = "sublet.dev/healthy-elsewhere";
/// Label by which the writer of a bootstrap source agrees to its use. Without it, the right to create a VirtualCluster
/// would be the right to read the namespace's Secrets: the operator reads them, and the tenant can show what it gets.
pub const BOOTSTRAP: &str = "sublet.dev/bootstrap";

/// The ConfigMap and the Lease in the workload namespace through which the syncer reports.
pub const REPORT: &str = "sublet-syncer";
/// The ServiceAccount, with no rights and no mounted token, that copies of pods run as.
pub const WORKLOAD_ACCOUNT: &str = "sublet-workload";
/// The DaemonSet that owns the copies of DaemonSet pods.
pub const DAEMON_OWNER: &str = "sublet-daemon-pods";
/// The tenant user that the syncer acts as.
pub const SYNCER_USER: &str = "system:sublet:syncer";

const HASH_LENGTH: usize = 12;
const ALPHABET: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";
const MAX_LENGTH: usize = 63;

/// A tenant's name on the host: that of its workload namespace, and of its syncer in the operator's namespace.
#[derive(Clone, Debug, Default, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub struct TenantId(String);

/// The name of a copy in the workload namespace.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub struct HostName(String);

impl TenantId {
    pub fn of(cluster: &Key) -> Self {
        let Key { namespace, name } = cluster;
        // The syncer's Deployment appends to this, and a pod's name is cut at 63.
        Self(readable(&format!("sublet-{namespace}-{name}"), &[namespace, name], 50))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl HostName {
    pub fn of(key: &Key) -> Self {
        Self(readable(&format!("{}-{}", key.name, key.namespace), &[&key.namespace, &key.name], MAX_LENGTH))
    }

    /// The name of something that the syncer makes beside a copy, which no copy can have.
    pub fn beside(key: &Key, role: &str) -> Self {
        let prefix = format!("{}-{}-{}", role.split('/').next().unwrap_or(role), key.name, key.namespace);
        Self(readable(&prefix, &[&key.namespace, &key.name, role], MAX_LENGTH))
    }

    /// The readable prefix of a word that has the form of a copy's name.
    pub fn prefix(word: &str) -> Option<&str> {
        let (prefix, hash) = word.rsplit_once('-')?;
        (hash.len() == HASH_LENGTH && hash.bytes().all(|byte| ALPHABET.contains(&byte))).then_some(prefix)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for TenantId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Sixty bits of SHA-256 over unambiguously delimited parts.
pub fn hash(parts: &[&str]) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_be_bytes());
        hasher.update(part);
    }
    hasher.finalize().iter().take(HASH_LENGTH).map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
}

/// A name that is valid for every kind, a Service included: a readable prefix and always a hash.
fn readable(prefix: &str, identity: &[&str], length: usize) -> String {
    let lead = if prefix.starts_with(|first: char| first.is_ascii_lowercase()) { "" } else { "x" };
    let safe = prefix.chars().map(|c| if c.is_ascii_lowercase() || c.is_ascii_digit() { c } else { '-' });
    let prefix: String = lead.chars().chain(safe).take(length - HASH_LENGTH - 1).collect();
    format!("{}-{}", prefix.trim_end_matches('-'), hash(identity))
}

/// An object's name as a label value: itself where it fits.
pub fn label_value(name: &str) -> String {
    if name.len() < MAX_LENGTH { name.to_owned() } else { readable(name, &[name], MAX_LENGTH) }
}

/// Whether a label, annotation or taint key is under `sublet.dev`.
pub fn is_sublets(key: &str) -> bool {
    is_under(key, "sublet.dev")
}

/// Whether a key's prefix is this domain or one below it.
pub fn is_under(key: &str, domain: &str) -> bool {
    let rest = key.split_once('/').and_then(|(prefix, _)| prefix.strip_suffix(domain));
    rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// A key under `<space>.sublet.dev` that stands for another one.
pub fn escaped_key(space: &str, key: &str) -> String {
    let name = key.rsplit('/').next().unwrap_or(key).to_ascii_lowercase();
    format!("{space}.sublet.dev/{}", readable(&name, &[key], MAX_LENGTH))
}

/// Whether `text` matches a pattern whose final `*`, if it has one, stands for any ending.
pub fn matches_pattern(pattern: &str, text: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == text, |prefix| text.starts_with(prefix))
}

/// Marks `fields` as the mirror of a host object.
pub fn marked(mut fields: Value, host: &Value) -> Value {
    fields.set_label(MIRROR, "true");
    fields.set_annotation(UID, host.uid());
    fields
}

pub fn is_copy_of(copy: &Value, original: &Value) -> bool {
    copy.annotation(UID) == Some(original.uid())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn names_are_a_stored_format() {
        let key = Key::new("shop", "web.v1");
        let names = [
            TenantId::of(&Key::new("team-a", "dev")).0,
            HostName::of(&key).0,
            HostName::beside(&key, "token/1234").0,
            HostName::of(&Key::new("default", &"7".repeat(253))).0,
            escaped_key("label", "app.kubernetes.io/instance"),
            label_value(&"n".repeat(100)),
        ];
        insta::assert_snapshot!(names.join("\n"));
    }

    #[test]
    fn moving_the_separator_gives_another_name() {
        let (one, other) = (Key::new("c", "a-x-b"), Key::new("b-c", "a-x"));
        assert_ne!(HostName::of(&one), HostName::of(&other));
        assert_ne!(TenantId::of(&Key::new("a-b", "c")), TenantId::of(&Key::new("a", "b-c")));
    }

    #[test]
    fn only_whole_domains_are_sublets() {
        assert!(is_sublets("sublet.dev/name") && is_sublets("label.sublet.dev/x"));
        assert!(!is_sublets("mysublet.dev/name") && !is_sublets("sublet.dev"));
    }

    fn key() -> impl Strategy<Value = Key> {
        ("[ab-]{1,4}|[a-z0-9]{63}", "[ab.-]{1,4}|a{60}[ab]{1,3}|\\PC{1,253}").prop_map(|(a, b)| Key::new(&a, &b))
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn distinct_objects_get_distinct_valid_names(one in key(), other in key()) {
            prop_assert_eq!(one == other, HostName::of(&one) == HostName::of(&other));
            prop_assert_eq!(one == other, TenantId::of(&one) == TenantId::of(&other));
            prop_assert_ne!(HostName::of(&one), HostName::beside(&other, "ports"));
            for name in [HostName::of(&one).0, TenantId::of(&one).0] {
                prop_assert!(name.len() <= 63 && name.starts_with(|c: char| c.is_ascii_lowercase()), "{}", name);
                prop_assert!(name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-'));
                prop_assert!(!name.ends_with('-'));
            }
        }
    }
}
