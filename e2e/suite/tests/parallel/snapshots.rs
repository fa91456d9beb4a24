//! The sources of a PVC's data.

use sublet_core::kinds::snapshot::{CLASS, SNAPSHOT};
use sublet_e2e::prelude::*;

use crate::support::{claim, copy_name, refusal};

const CONTENT: Resource =
    Resource::new("snapshot.storage.k8s.io/v1", "VolumeSnapshotContent", "volumesnapshotcontents");

/// The shared tenant, once it has mirrored the host's CRDs and its default class.
async fn tenant_with_snapshots() -> Result<Tenant> {
    let tenant = Tenant::shared().await?;
    eventually("the tenant can take snapshots", async || {
        tenant.api.list(SNAPSHOT, "default", Filter::ALL).await?;
        tenant.get(&CLASS.at("", "standard")).await
    })
    .await?;
    Ok(tenant)
}

/// Creates a PVC, and a pod of the same name that mounts it at `/data`.
async fn mount(space: &Space, name: &str, changes: &Value) -> Result<()> {
    space.create(PVC, name, claim(changes)).await?;
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
    let mounts = json!([{"name": "data", "mountPath": "/data"}]);
    space.run(name, pod(WEB, json!({"spec": {"volumes": volumes}, "container": {"volumeMounts": mounts}}))).await?;
    Ok(())
}

fn snapshot_of(pvc: &str) -> Value {
    json!({"spec": {"source": {"persistentVolumeClaimName": pvc}}})
}

#[tokio::test]
async fn a_pvc_restored_from_a_snapshot_has_the_data_of_that_time() -> Result<()> {
    let tenant = tenant_with_snapshots().await?;
    let space = tenant.space("snapshot").await?;
    mount(&space, "data", &json!({})).await?;
    space.exec("data", "echo monday > /data/day").await?;

    space.create(SNAPSHOT, "monday", snapshot_of("data")).await?;
    let ready = space.until(SNAPSHOT, "monday", |snapshot| snapshot.is("status.readyToUse")).await?;
    assert!(ready.has("status.restoreSize") && ready.has("status.creationTime"), "{ready}");
    space.exec("data", "echo tuesday > /data/day && touch /data/newer").await?;

    let source = json!({"apiGroup": SNAPSHOT.group(), "kind": SNAPSHOT.kind, "name": "monday"});
    mount(&space, "restored", &json!({"storageClassName": "late", "dataSource": source})).await?;
    assert_eq!(space.exec("restored", "ls /data; cat /data/day").await?, "day\nmonday");
    assert_eq!(space.exec("data", "cat /data/day").await?, "tuesday");

    let copy = tenant.copy(SNAPSHOT, &ready).await?;
    let content = tenant.host.get(&CONTENT.at("", copy.text("status.boundVolumeSnapshotContentName"))).await?;
    space.delete(SNAPSHOT, "monday").await?;
    tenant.host.until_gone(&SNAPSHOT.of(&copy)).await?;
    tenant.host.until_gone(&CONTENT.of(&content)).await
}

#[tokio::test]
async fn a_snapshot_of_an_unbound_pvc_says_so_in_the_tenants_names_and_is_taken_once_it_is_bound() -> Result<()> {
    let tenant = tenant_with_snapshots().await?;
    let space = tenant.space("unbound").await?;
    let pvc = space.create(PVC, "waiting", claim(&json!({"storageClassName": "late"}))).await?;
    tenant.copy(PVC, &pvc).await?;
    space.create(SNAPSHOT, "early", snapshot_of("waiting")).await?;
    let says_why = |snapshot: &Value| snapshot.text("status.error.message").contains("PVC waiting is not yet bound");
    let failed = space.until(SNAPSHOT, "early", says_why).await?;
    assert!(!failed.text("status.error.message").contains(&copy_name(&pvc)), "{failed}");

    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "waiting"}}]);
    space.create(POD, "user", pod(WEB, json!({"spec": {"volumes": volumes}}))).await?;
    let ready = space.until(SNAPSHOT, "early", |snapshot| snapshot.is("status.readyToUse")).await?;
    assert!(!ready.has("status.error"), "{ready}");
    Ok(())
}

/// Such content is cluster-scoped on the host, so it could be anyone's.
#[tokio::test]
async fn a_snapshot_of_existing_host_content_is_refused() -> Result<()> {
    let tenant = tenant_with_snapshots().await?;
    let space = tenant.space("content").await?;
    let fields = json!({"spec": {"source": {"volumeSnapshotContentName": "someone-elses"}}});
    let reason = refusal(&tenant, &space.at(SNAPSHOT, "imported"), fields).await?;
    assert!(reason.contains("volumeSnapshotContentName"), "{reason}");
    Ok(())
}

/// The host has no such object, so its provisioner would wait for ever or hand out an empty disk.
#[tokio::test]
async fn a_claim_to_be_filled_from_a_custom_resource_is_refused_with_the_reason() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("populator").await?;
    let source = json!({"apiGroup": "example.com", "kind": "DiskImage", "name": "golden"});
    let fields = claim(&json!({"storageClassName": "late", "dataSourceRef": source}));
    let reason = refusal(&tenant, &space.at(PVC, "filled"), fields).await?;
    assert!(reason.contains("dataSource"), "{reason}");
    Ok(())
}
