//! A pool's template: what it may hold, and the VirtualCluster that is made from it.

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::hash;
use sublet_core::resource::VIRTUAL_CLUSTER;
use sublet_crds::{DeletionPolicy, ExposeType, POOL_LABEL, Sleep, VirtualClusterPool, VirtualClusterPoolSpec};

use crate::kinds::Kind;

/// Label on a pool's VirtualCluster: a hash of the template that it was made from.
pub const TEMPLATE_HASH: &str = "sublet.dev/pool-template";

/// Refuses what cannot work for many tenants that are each thrown away.
pub fn check(pool: &VirtualClusterPoolSpec) -> Result<(), String> {
    let (metadata, spec) = (&pool.template.metadata, &pool.template.spec);
    let is_reserved =
        |key: &&String| key.split_once('/').is_some_and(|(domain, _)| format!(".{domain}").ends_with(".sublet.dev"));
    if let Some(key) = metadata.labels.keys().chain(metadata.annotations.keys()).find(is_reserved) {
        return Err(format!("spec.template.metadata: the key {key} is Sublet's own"));
    }
    let (is_ephemeral, destroyed) =
        (spec.control_plane.storage.ephemeral, "a pool's tenant is destroyed with its claim");
    let loses = "a tenant with an ephemeral store cannot sleep, because its objects would be lost";
    let has_address =
        spec.expose.as_ref().is_some_and(|one| one.kind == ExposeType::LoadBalancer && one.address.is_some());
    let needs_past = spec.backups.restore.as_ref().is_some_and(|restore| restore.file.is_empty());
    let refusals = [
        (spec.deletion_protection, "template.spec.deletionProtection", destroyed),
        (spec.deletion_policy == Some(DeletionPolicy::Retain), "template.spec.deletionPolicy", destroyed),
        (spec.paused, "template.spec.paused", "a paused tenant never starts"),
        (is_ephemeral && pool.asleep > 0, "asleep", loses),
        (is_ephemeral && spec.sleep != Sleep::default(), "template.spec.sleep", loses),
        (has_address, "template.spec.expose.address", "each tenant's LoadBalancer has an address of its own"),
        (
            !spec.sync.exports.is_empty(),
            "template.spec.sync.exports",
            "every tenant would make a Service of the same name",
        ),
        (needs_past, "template.spec.backups.restore", "a new tenant can be restored only from a file"),
        (
            is_ephemeral && spec.backups.restore.is_some(),
            "template.spec.backups.restore",
            "an ephemeral etcd cannot be restored",
        ),
    ];
    let refusal = refusals.into_iter().find(|(applies, ..)| *applies);
    refusal.map_or(Ok(()), |(_, field, why)| Err(format!("spec.{field}: {why}")))
}

/// What all of a pool's tenants have in common. It is made from the template as it is stored, so that a release with
/// new fields changes no hash.
pub struct Template(Value);

impl Template {
    pub fn of(pool: &Value) -> Self {
        let mut cluster = pool.at("spec.template").pick(&["metadata.labels", "metadata.annotations", "spec"]);
        // The claim counts this from its own creation.
        cluster.unset("spec.ttlSeconds");
        // The class's default may be `Retain`.
        cluster.set("spec.deletionPolicy", "Delete");
        // A new tenant has no objects, and a Job would take seconds to find that out.
        if cluster.has("spec.backups.restore") && !cluster.has("spec.backups.restore.skipSave") {
            cluster.set("spec.backups.restore.skipSave", true);
        }
        cluster.set_label(POOL_LABEL, pool.name());
        let hash = hash(&[&cluster.to_string()]);
        cluster.set_label(TEMPLATE_HASH, hash);
        Self(cluster)
    }

    pub fn hash(&self) -> Option<&str> {
        self.0.label(TEMPLATE_HASH)
    }

    pub fn cluster<K: Kind>(&self, name: &str, owner: &K) -> Value {
        let mut cluster = VIRTUAL_CLUSTER.at(&owner.key().namespace, name).object(self.0.clone());
        cluster.set("metadata.ownerReferences", json!([K::RESOURCE.owner(owner.name(), owner.uid(), true)]));
        cluster
    }
}

/// At most 40 characters, of which 35 bits come from `unique`.
pub fn tenant_name(pool: &VirtualClusterPool, unique: &str) -> String {
    format!("{}-{:.7}", pool.name(), hash(&[pool.uid(), unique]))
}
