//! Pools of spare tenants, and the claims that take them.

use sublet_e2e::prelude::*;

const PATIENCE: Duration = Duration::from_mins(6);

/// `kubectl create` of a pool or a claim, by a user who has only the roles that the test binds.
async fn create_as(home: &Space, user: &str, resource: Resource, name: &str, spec: &Value) -> Result<String> {
    let object = home.at(resource, name).object(json!({"spec": spec})).to_string();
    home.cluster.kubectl_with_input(&["create", "--as", user, "--filename=-"], &object).await
}

async fn until_ready(home: &Space, resource: Resource, name: &str) -> Result<Value> {
    within(PATIENCE, &format!("{name} is Ready"), async || {
        let object = home.get(resource, name).await?;
        ensure!(object.is_condition_true("Ready"), "it has the status {}", object["status"]);
        Ok(object)
    })
    .await
}

async fn mistakes_are_refused(home: &Space, class: &str) -> Result<()> {
    for (mut spec, words) in [
        (json!({"deletionProtection": true}), "destroyed with its claim"),
        (json!({"sleep": {"schedule": {"sleep": "at night"}}}), "spec.sleep.schedule"),
        (json!({"ttlSeconds": 90_000}), "ttl.maxSeconds"),
    ] {
        spec.set("className", class);
        let pool = json!({"spec": {"size": 0, "template": {"spec": spec}}});
        let error = home.create(VIRTUAL_CLUSTER_POOL, "bad", pool).await.err().context("a bad template was taken")?;
        ensure!(error.to_string().contains(words), "{error}");
    }
    let error = create_as(home, "ci", VIRTUAL_CLUSTER_POOL, "own", &json!({"size": 0})).await.err();
    ensure!(error.as_ref().is_some_and(|error| error.to_string().contains("right to create")), "{error:?}");
    let long = json!({"spec": {"poolName": "ci", "ttlSeconds": 90_000}});
    let error = home.create(VIRTUAL_CLUSTER_CLAIM, "long", long).await.err().context("a long claim was taken")?;
    ensure!(error.to_string().contains("ttl.maxSeconds"), "{error}");
    // It cannot change in a VirtualCluster.
    let patch = json!({"spec": {"template": {"spec": {"clusterDomain": "ci.local"}}}}).to_string();
    home.kubectl(&["patch", "virtualclusterpool", "ci", "--dry-run=server", "--type=merge", "--patch", &patch]).await?;
    Ok(())
}

#[tokio::test]
async fn claims_get_a_ready_spare_and_a_sleeping_one_and_take_them_along_when_they_end() -> Result<()> {
    let host = Cluster::host().await?;
    let home = host.space("pool").await?;
    // The limit also keeps the pool from starting more tenants than this test needs.
    let class = host.class(json!({"maxTenantsPerNamespace": 2, "ttl": {"maxSeconds": 86400}})).await?;
    let add_on = CONFIG_MAP.at("default", "add-on");
    let (labels, manifest) = (json!({"sublet.dev/bootstrap": "true"}), add_on.object(json!({})).to_string());
    home.create(CONFIG_MAP, "base", json!({"metadata": {"labels": labels}, "data": {"a.json": manifest}})).await?;
    home.kubectl(&["create", "rolebinding", "claims", "--clusterrole=sublet-claimer", "--user=ci"]).await?;
    home.kubectl(&["create", "role", "pools", "--verb=create", "--resource=virtualclusterpools.sublet.dev"]).await?;
    home.kubectl(&["create", "rolebinding", "pools", "--role=pools", "--user=ci"]).await?;
    let spec = json!({
        "className": class,
        "controlPlane": {"optimizeFor": "Speed"},
        "bootstrap": {"sources": [{"kind": "ConfigMap", "name": "base"}]},
    });
    home.create(VIRTUAL_CLUSTER_POOL, "ci", json!({"spec": {"size": 1, "asleep": 1, "template": {"spec": spec}}}))
        .await?;
    let pool = until_ready(&home, VIRTUAL_CLUSTER_POOL, "ci").await?;
    assert_eq!((pool.int("status.ready"), pool.int("status.asleep")), (Some(1), Some(1)));
    mistakes_are_refused(&home, &class).await?;

    let mut spares = home.list(VIRTUAL_CLUSTER, "").await?;
    for name in ["first", "second", "third"] {
        create_as(&home, "ci", VIRTUAL_CLUSTER_CLAIM, name, &json!({"poolName": "ci"})).await?;
    }
    host.until_reason(&home.at(VIRTUAL_CLUSTER_CLAIM, "third"), "Ready", "TenantLimit").await?;
    home.delete(VIRTUAL_CLUSTER_POOL, "ci").await?;
    host.until_reason(&home.at(VIRTUAL_CLUSTER_CLAIM, "third"), "Stalled", "PoolMissing").await?;
    for name in ["first", "second"] {
        let claim = until_ready(&home, VIRTUAL_CLUSTER_CLAIM, name).await?;
        let held = claim.text("status.virtualClusterName");
        let index = spares.iter().position(|spare| spare.name() == held).context("it got no spare of its own")?;
        let spare = spares.remove(index);
        assert_eq!(claim.time("status.expiresAt"), spare.time("status.expiresAt"));
        let secret = home.get(SECRET, &format!("{name}-kubeconfig")).await?;
        assert_eq!(secret["data"], home.get(SECRET, &format!("{held}-kubeconfig")).await?["data"]);
        Tenant::open(&host, &VIRTUAL_CLUSTER.of(&spare)).await?.get(&add_on).await?;
    }

    home.kubectl(&["delete", "virtualclusterclaim", "first", "--cascade=orphan", "--wait=false"]).await?;
    home.merge(VIRTUAL_CLUSTER_CLAIM, "second", json!({"spec": {"ttlSeconds": 1}})).await?;
    within(PATIENCE, "the tenants are gone", async || {
        let left = home.list(VIRTUAL_CLUSTER, "").await?;
        ensure!(left.is_empty(), "there is {}", left[0].pick(&["metadata.name", "status.conditions"]));
        Ok(())
    })
    .await?;
    for name in ["first", "second"] {
        host.until_gone(&home.at(VIRTUAL_CLUSTER_CLAIM, name)).await?;
        host.until_gone(&home.at(SECRET, &format!("{name}-kubeconfig"))).await?;
    }
    Ok(())
}
