//! PVs that a tenant creates itself.

use sublet_e2e::prelude::*;

use crate::support::{claim, owned_by};

#[tokio::test]
async fn a_tenants_own_pv_binds_and_is_released_and_a_pod_is_told_why_it_cannot_mount_it() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("own-pv").await?;
    let pvc = space.create(PVC, "data", claim(&json!({"storageClassName": space.name}))).await?;
    let address = PV.at("", &space.name);
    let spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "2Gi"},
        "storageClassName": space.name,
        "csi": {"driver": "none.sublet.test", "volumeHandle": "data"},
    });
    let metadata = owned_by(&space).await?;
    tenant.create(&address, json!({"metadata": metadata, "spec": spec})).await?;
    let bound = space.until(PVC, "data", |pvc| pvc.text("status.phase") == "Bound").await?;
    assert_eq!([bound.text("spec.volumeName"), bound.text("status.capacity.storage")], [space.name.as_str(), "2Gi"]);
    tenant.until(&address, "is Bound", |pv| pv.text("status.phase") == "Bound").await?;
    assert_eq!(tenant.host.api.get(&tenant.copy_address(PVC, &pvc)).await?, None);

    let volume = json!({"name": "data", "persistentVolumeClaim": {"claimName": "data"}});
    space.create(POD, "mounter", pod("true", json!({"spec": {"volumes": [volume]}}))).await?;
    let condition = tenant.until_reason(&space.at(POD, "mounter"), "PodScheduled", "Unsupported").await?;
    assert!(condition.text("message").contains("the CSI driver none.sublet.test"), "{condition}");
    space.until_event("mounter", "Unsupported").await?;

    space.delete(POD, "mounter").await?;
    space.delete(PVC, "data").await?;
    let pv = tenant.until(&address, "is Released", |pv| pv.text("status.phase") == "Released").await?;
    tenant.api.delete(&address, pv.uid(), None).await?;
    tenant.until_gone(&address).await
}
