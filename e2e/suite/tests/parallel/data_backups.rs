//! The data in volumes, where restic cannot be root. `cargo xtask interop programs restic` has the rest.

use std::mem::ManuallyDrop;

use sublet_e2e::prelude::*;

use crate::backups::start;
use crate::support::claim;

#[tokio::test]
#[ignore = "long"]
async fn under_restricted_pod_security_a_restore_gives_a_pvc_its_data_on_a_new_volume() -> Result<()> {
    let home = Cluster::host().await?.space("volumes").await?;
    home.create(SECRET, "backup-key", json!({"stringData": {"key": bucket::KEY}})).await?;
    home.create(PVC, "backups", claim(&json!({}))).await?;
    let destination = json!({"keySecretName": "backup-key", "volume": {"claimName": "backups"}});
    let spec = json!({
        "className": home.cluster.class(json!({"podSecurity": "restricted"})).await?,
        "controlPlane": {"optimizeFor": "Speed"},
        "backups": {"destination": destination, "volumes": {}},
    });
    let tenant = start(&home, "dev", spec).await?;
    let refusal = tenant.edit(json!({"backups": {"volumes": {"selector": "a b"}}})).await.err();
    ensure!(refusal.is_some_and(|error| error.to_string().contains("spec.backups.volumes.selector")));

    // It goes with its tenant.
    let space = ManuallyDrop::new(tenant.space("app").await?);
    let pvc = space.create(PVC, "data", claim(&json!({}))).await?;
    let identity = json!({"runAsUser": 1234, "runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    let container = json!({
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    let changes = json!({"spec": {"securityContext": identity, "volumes": volumes}, "container": container});
    let first = space.deploy("app", 1, pod("sleep 3600", changes)).await?.remove(0);
    space.exec(first.name(), "umask 077; echo saved > /data/file").await?;

    let backup = home.back_up("dev", "first").await?;
    let [volume] = backup.items("status.volumes") else { bail!("{backup}") };
    ensure!(volume["phase"] == "Completed" && volume["consistency"] == "Crash" && volume["sizeBytes"] == 6, "{backup}");
    space.exec(first.name(), "echo later > /data/file").await?;
    let old = tenant.copy(PVC, &pvc).await?;

    tenant.edit(json!({"backups": {"restore": {"file": backup.at("status.file"), "skipSave": true}}})).await?;
    within(bucket::PATIENCE, "a new pod reads the saved file", async || {
        let pods = space.list(POD, "app=app").await?;
        let new = pods.iter().find(|pod| pod.uid() != first.uid()).context("there is none")?;
        let read = space.exec(new.name(), "cat /data/file; stat -c %u /data/file").await?;
        ensure!(read == "saved\n1234", "it reads {read}");
        Ok(())
    })
    .await?;
    let kept = home.cluster.api.list(PVC, &tenant.id, Filter::labels("sublet.dev/volume-for")).await?;
    let kept: Vec<_> = kept.iter().filter(|pvc| !pvc.is_terminating()).map(|pvc| pvc.at("spec.volumeName")).collect();
    ensure!(kept == [old.at("spec.volumeName")], "the old volume is not kept, but {kept:?}");
    Ok(())
}
