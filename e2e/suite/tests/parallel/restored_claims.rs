//! A restore over PVCs that have changed since its backup.

use std::mem::ManuallyDrop;

use sublet_e2e::prelude::*;

use crate::backups::{small_claim, start};
use crate::support::{claim, sublet};

/// Waits until the PVC asks for this size and has it, and the PV that it names is bound to it. Returns the PV.
async fn until_bound(space: &Space, name: &str, size: &str) -> Result<Value> {
    let has_size = |pvc: &Value| {
        pvc.text("status.capacity.storage") == size && pvc.text("spec.resources.requests.storage") == size
    };
    let pvc = space.until(PVC, name, |pvc| pvc.text("status.phase") == "Bound" && has_size(pvc)).await?;
    let is_its = |pv: &Value| {
        pv.text("status.phase") == "Bound"
            && pv.text("spec.claimRef.uid") == pvc.uid()
            && pv.text("spec.capacity.storage") == size
    };
    space.cluster.until(&PV.at("", pvc.text("spec.volumeName")), "is bound to its PVC", is_its).await
}

async fn remove(space: &Space, kind: &str, name: &str) -> Result<()> {
    space.kubectl(&["delete", kind, name, "--ignore-not-found", "--timeout=1m"]).await.map(drop)
}

#[tokio::test]
#[ignore = "long"]
async fn a_restore_keeps_the_volumes_of_pvcs_that_were_replaced_or_grown_since_its_backup() -> Result<()> {
    let home = Cluster::host().await?.space("claims").await?;
    home.create(SECRET, "backup-key", json!({"stringData": {"key": "0123456789abcdef".repeat(2)}})).await?;
    home.create(PVC, "backups", small_claim()).await?;
    let destination = json!({"keySecretName": "backup-key", "volume": {"claimName": "backups"}});
    let tenant =
        start(&home, "dev", json!({"controlPlane": {"optimizeFor": "Speed"}, "backups": {"destination": destination}}))
            .await?;
    // It goes with its tenant.
    let space = ManuallyDrop::new(tenant.space("app").await?);
    space.create(PVC, "again", claim(&json!({}))).await?;
    tokio::try_join!(space.run_with_claim("data"), space.run_with_claim("grown"), until_bound(&space, "again", "1Gi"))?;
    space.delete(PVC, "data").await?;
    sublet(&home.cluster, &home.name, "backup dev --name before --timeout 2m").await?;

    let larger = json!({"resources": {"requests": {"storage": "2Gi"}}});
    space.merge(PVC, "grown", json!({"spec": larger})).await?;
    tokio::try_join!(remove(&space, "pod", "data"), remove(&space, "pvc", "again"))?;
    tenant.until_gone(&space.at(PVC, "data")).await?;
    space.create(PVC, "again", claim(&larger)).await?;
    space.run_with_claim("data").await?;
    space.exec("data", "echo newer > /data/file").await?;
    let (again, grown) = (until_bound(&space, "again", "2Gi").await?, until_bound(&space, "grown", "2Gi").await?);

    sublet(&home.cluster, &home.name, "restore dev --backup before --timeout 4m").await?;
    tenant.until_ready().await?;
    for (name, before) in [("again", again), ("grown", grown)] {
        let after = until_bound(&space, name, "2Gi").await?;
        assert_eq!(after.at("spec.csi.volumeHandle"), before.at("spec.csi.volumeHandle"));
        let events = space.events(name).await?;
        assert!(events.iter().all(|event| event["reason"] != "HostRefused"), "{events:?}");
    }

    remove(&space, "pod", "data").await?;
    tenant.until_gone(&space.at(PVC, "data")).await?;
    let kept = format!("{}/data", space.name);
    let reports =
        |cluster: &Value| cluster.condition("StoreIntact").is_some_and(|store| store.text("message").contains(&kept));
    tenant.host.until(&tenant.address, "reports the newer PVC", reports).await?;
    space.run_with_claim("data").await?;
    assert_eq!(eventually("exec works", async || space.exec("data", "cat /data/file").await).await?, "newer");
    Ok(())
}
