//! Preparations that outlast a request, and how they are cleared away.

use sublet_e2e::prelude::*;

/// Creates an object for the rest of the run, unless another test already has.
pub(super) async fn keep(host: &Cluster, address: &Address, mut fields: Value) -> Result<()> {
    fields.set_label(LABEL, "true");
    host.create_if_absent(address, fields).await
}

/// Metadata for a cluster-scoped object that goes when the test's namespace does.
pub async fn owned_by(space: &Space) -> Result<Value> {
    let namespace = space.cluster.get(&NAMESPACE.at("", &space.name)).await?;
    Ok(json!({"ownerReferences": [NAMESPACE.owner(&space.name, namespace.uid(), false)]}))
}

/// Creates a cluster-scoped object that is collected when `namespace` goes, however the test ends.
pub async fn create_for(cluster: &Cluster, namespace: &str, address: &Address, mut fields: Value) -> Result<Value> {
    let owner = cluster.get(&NAMESPACE.at("", namespace)).await?;
    fields.push("metadata.ownerReferences", NAMESPACE.owner(namespace, owner.uid(), false));
    fields.set_label(LABEL, "true");
    cluster.create(address, fields).await
}

/// Installs CRDs on the host, and waits until the tenant serves `resources` too.
pub async fn define(tenant: &Tenant, definitions: &str, resources: &[Resource]) -> Result<()> {
    for definition in serde_saphyr::from_multiple::<Value>(definitions)? {
        keep(&tenant.host, &DEFINITION.of(&definition), definition).await?;
    }
    for &resource in resources {
        eventually(&format!("the tenant serves {}", resource.plural), async || {
            Ok(tenant.api.list(resource, "default", Filter::ALL).await?)
        })
        .await?;
    }
    Ok(())
}

/// Creates a quota, and waits until it is in force.
pub async fn impose_quota(cluster: &Cluster, address: &Address, hard: Value) -> Result<Value> {
    cluster.create(address, json!({"spec": {"hard": hard}})).await?;
    cluster.until(address, "is counted", |quota| quota.has("status.used")).await
}

/// Waits until a tenant's namespace shows its class's quota, with none of it in use.
pub async fn until_quota_is_free(space: &Space) -> Result<()> {
    let is_free = |quota: &Value| quota.has("status.used") && quota.entries("status.used").all(|(_, used)| used == "0");
    space.until(QUOTA, "sublet-tenant", is_free).await.map(drop)
}
