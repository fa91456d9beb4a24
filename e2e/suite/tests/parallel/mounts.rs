//! The ConfigMaps and Secrets that pods use.

use sublet_e2e::prelude::*;

/// Waits until each mounted file holds `expected`.
async fn until_files(tenant: &Tenant, space: &Space, reader: &Value, expected: &str) -> Result<()> {
    let script = "for f in /map/word /secret/word /both/map /both/secret; do cat $f || printf absent; echo; done";
    eventually(&format!("every file is {expected}"), async || {
        tenant.refresh_volumes(reader).await?;
        let files = space.exec(reader.name(), script).await?;
        ensure!(files.lines().eq([expected; 4]), "they are {files}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn optional_mounts_follow_creation_edits_and_deletion() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("mounts").await?;
    let source = |path: &str| json!({"name": "late", "optional": true, "items": [{"key": "word", "path": path}]});
    let volumes = json!([
        {"name": "map", "configMap": {"name": "late", "optional": true}},
        {"name": "secret", "secret": {"secretName": "late", "optional": true}},
        {"name": "both", "projected": {"sources": [{"configMap": source("map")}, {"secret": source("secret")}]}},
    ]);
    let mounts = ["map", "secret", "both"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    let mounted = json!({"spec": {"volumes": volumes}, "container": {"volumeMounts": mounts}});
    let reader = space.run("reader", pod("sleep 3600", mounted)).await?;
    until_files(&tenant, &space, &reader, "absent").await?;

    space.create(CONFIG_MAP, "late", json!({"data": {"word": "created"}})).await?;
    space.create(SECRET, "late", json!({"stringData": {"word": "created"}})).await?;
    until_files(&tenant, &space, &reader, "created").await?;

    space.merge(CONFIG_MAP, "late", json!({"data": {"word": "edited"}})).await?;
    space.merge(SECRET, "late", json!({"stringData": {"word": "edited"}})).await?;
    until_files(&tenant, &space, &reader, "edited").await?;

    space.delete(CONFIG_MAP, "late").await?;
    space.delete(SECRET, "late").await?;
    until_files(&tenant, &space, &reader, "absent").await
}

#[tokio::test]
async fn a_secret_is_on_the_host_only_while_a_pod_refers_to_it() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("unused").await?;
    let ignored = space.create(SECRET, "spare", json!({"stringData": {"A": "1"}})).await?;
    let used = space.create(SECRET, "used", json!({"stringData": {"B": "2"}})).await?;
    let container = json!({"envFrom": [{"secretRef": {"name": "used"}}], "resources": {"requests": {"cpu": "1000"}}});
    space.create(POD, "reader", pod("true", json!({"container": container}))).await?;
    assert_eq!(tenant.copy(SECRET, &used).await?["data"], used["data"]);
    assert_eq!(tenant.host.api.get(&tenant.copy_address(SECRET, &ignored)).await?, None);

    space.delete(POD, "reader").await?;
    tenant.host.until_gone(&tenant.copy_address(SECRET, &used)).await?;
    assert_eq!(space.get(SECRET, "used").await?, used);
    Ok(())
}
