//! `deletionPolicy` and `deletionProtection`.

use sublet_e2e::prelude::*;

async fn start(home: &Space, class: &str, size: &str) -> Result<Tenant> {
    let spec = json!({"className": class, "controlPlane": {"optimizeFor": "Speed", "storage": {"size": size}}});
    home.create(VIRTUAL_CLUSTER, "dev", json!({"spec": spec})).await?;
    let tenant = Tenant::open(&home.cluster, &home.at(VIRTUAL_CLUSTER, "dev")).await?;
    tenant.until_ready().await?;
    Ok(tenant)
}

/// A StatefulSet whose pod `db-0` has the claim `data-db-0` at `/data`.
fn database() -> Value {
    let labels = json!({"app": "db"});
    let mounts = json!([{"name": "data", "mountPath": "/data"}]);
    let template = pod("sleep 3600", json!({"metadata": {"labels": labels}, "container": {"volumeMounts": mounts}}));
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
    json!({"spec": {
        "selector": {"matchLabels": labels},
        "template": template,
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
    }})
}

async fn deletion_is_refused(home: &Space) -> Result<()> {
    for target in [["virtualcluster", "dev"], ["namespace", home.name.as_str()]] {
        eventually("the deletion is refused", async || {
            let outcome = home.kubectl(&["delete", target[0], target[1], "--dry-run=server"]).await;
            ensure!(outcome.as_ref().is_err_and(|error| error.to_string().contains("is protected")), "{outcome:?}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn the_retained_pv_grows_and_cannot_shrink(home: &Space, before: &Value) -> Result<()> {
    ensure!(before.text("spec.resources.requests.storage") == "2Gi", "{before}");
    let pvc = home.until(PVC, before.name(), |pvc| pvc.text("status.capacity.storage") == "5Gi").await?;
    ensure!(pvc.at("spec.volumeName") == before.at("spec.volumeName"), "{pvc}");
    let smaller = json!({"spec": {"controlPlane": {"storage": {"size": "2Gi"}}}}).to_string();
    let patch = ["patch", "virtualcluster", "dev", "--dry-run=server", "--type=merge", "--patch", smaller.as_str()];
    // The webhook reads the PVC from a cache.
    eventually("a smaller size is refused", async || {
        let outcome = home.kubectl(&patch).await;
        ensure!(outcome.as_ref().is_err_and(|error| error.to_string().contains("cannot shrink")), "{outcome:?}");
        Ok(())
    })
    .await
}

#[tokio::test]
#[ignore = "long"]
async fn a_retained_tenant_returns_after_its_namespace_and_a_deleted_one_leaves_nothing() -> Result<()> {
    let host = Cluster::host().await?;
    let class = host.class(json!({"deletionPolicy": "Retain"})).await?;
    let first_home = host.space("retain").await?;
    let first = start(&first_home, &class, "2Gi").await?;
    // It goes with its tenant, whose API will not be there to be asked.
    let space = std::mem::ManuallyDrop::new(first.space("app").await?);
    space.create(SECRET, "password", json!({"stringData": {"word": "kept"}})).await?;
    space.create(STATEFUL_SET, "db", database()).await?;
    space.ready_pods("app=db", 1).await?;
    space.exec("db-0", "echo written > /data/file").await?;
    host.until_reason(&first.address, "Retained", "Retain").await?;
    let authority = first_home.get(SECRET, "dev-kubeconfig").await?["data"]["ca.crt"].clone();
    let store = first_home.get(PVC, "data-dev-0").await?;
    let data = first.copy(PVC, &space.get(PVC, "data-db-0").await?).await?;

    first.edit(json!({"deletionProtection": true})).await?;
    let refused = deletion_is_refused(&first_home).await;
    first.edit(json!({"deletionProtection": false})).await?;
    refused?;
    eventually("the namespace can be deleted", async || {
        host.kubectl(&["delete", "namespace", &first_home.name, "--wait=false"]).await
    })
    .await?;
    host.until_gone(&NAMESPACE.at("", &first_home.name)).await?;
    eventually("a retained tenant runs no pod", async || {
        ensure!(host.api.list(POD, &first.id, Filter::ALL).await?.is_empty());
        Ok(())
    })
    .await?;

    let home = host.space_named(&first_home.name).await?;
    let second = start(&home, &class, "5Gi").await?;
    let space = std::mem::ManuallyDrop::new(Space { cluster: Cluster::clone(&second), name: space.name.clone() });
    assert_eq!(home.get(SECRET, "dev-kubeconfig").await?["data"]["ca.crt"], authority);
    assert_eq!(space.get(SECRET, "password").await?.text("data.word"), "a2VwdA==");
    let read = eventually("the pod is back", async || space.exec("db-0", "cat /data/file").await).await?;
    assert_eq!(read, "written");
    let address = home.get(SERVICE, "dev").await?;
    assert_eq!(space.exec("db-0", "echo $KUBERNETES_SERVICE_HOST").await?, address.text("spec.clusterIP"));
    the_retained_pv_grows_and_cannot_shrink(&home, &store).await?;

    second.edit(json!({"deletionPolicy": "Delete"})).await?;
    home.delete(VIRTUAL_CLUSTER, "dev").await?;
    for address in [
        second.address.clone(),
        NAMESPACE.at("", &second.id),
        SECRET.at(OPERATOR_NAMESPACE, &format!("{}-authority", second.id)),
        PV.at("", store.text("spec.volumeName")),
        PV.at("", data.text("spec.volumeName")),
    ] {
        host.until_gone(&address).await?;
    }
    Ok(())
}
