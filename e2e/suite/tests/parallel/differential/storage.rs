//! Claims, their volumes and their classes.

use sublet_e2e::prelude::*;

use super::{compare, events};
use crate::support::claim;

const CLONING_PROTECTION: &str = "provisioner.storage.kubernetes.io/cloning-protection";

/// Changes to a pod that mount a volume at `/mnt`.
fn mounting(mut volume: Value) -> Value {
    volume["name"] = json!("data");
    json!({"spec": {"volumes": [volume]}, "container": {"volumeMounts": [{"name": "data", "mountPath": "/mnt"}]}})
}

fn claimed(name: &str) -> Value {
    mounting(json!({"persistentVolumeClaim": {"claimName": name}}))
}

/// A claim and its volume, once they are bound and have this size.
async fn binding(space: &Space, name: &str, size: &str) -> Result<Value> {
    let is_bound = |object: &Value| object.text("status.phase") == "Bound";
    let bound =
        space.until(PVC, name, |claim| is_bound(claim) && claim.text("status.capacity.storage") == size).await?;
    let fits = |volume: &Value| is_bound(volume) && volume.text("spec.capacity.storage") == size;
    let volume = space.cluster.until(&PV.at("", bound.text("spec.volumeName")), "is bound", fits).await?;
    let terms = ["accessModes", "storageClassName", "volumeMode", "persistentVolumeReclaimPolicy"];
    // A known difference: the finalizer that the provisioner puts on the source of a clone is on the copy alone.
    let finalizers: Vec<_> = bound.texts("metadata.finalizers").filter(|name| *name != CLONING_PROTECTION).collect();
    Ok(json!({
        "claim": bound.pick(&["spec", "status.accessModes", "status.capacity"]),
        "finalizers": finalizers,
        "completed": bound.annotation("pv.kubernetes.io/bind-completed"),
        "volume": volume["spec"].pick(&terms),
        "owner": volume.at("spec.claimRef").pick(&["kind", "namespace", "name", "uid"]),
    }))
}

async fn default_class(space: &Space) -> Result<Value> {
    space.create(PVC, "data", claim(&json!({}))).await?;
    let first = space.deploy("writer", 1, pod("echo started >> /mnt/log; exec sleep 3600", claimed("data"))).await?;
    let first = first.first().context("there is no pod")?;
    let bound = binding(space, "data", "1Gi").await?;
    eventually("the first pod has written", async || space.exec(first.name(), "test -s /mnt/log").await).await?;

    space.delete(POD, first.name()).await?;
    let second = space.ready_pods("app=writer", 1).await?;
    let second = second.first().context("there is no pod")?;
    let twice = async || space.exec(second.name(), "test $(wc -l < /mnt/log) = 2 && cat /mnt/log").await;
    let log = eventually("the second pod has added to the file", twice).await?;

    let source = json!({"dataSource": {"kind": "PersistentVolumeClaim", "name": "data"}});
    space.create(PVC, "clone", claim(&source)).await?;
    space.run("reader", pod(WEB, claimed("clone"))).await?;
    space.merge(PVC, "data", json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}})).await?;
    Ok(json!({
        "bound": bound,
        "log": log,
        "grown": binding(space, "data", "2Gi").await?,
        "clone": binding(space, "clone", "1Gi").await?,
        "cloned log": space.exec("reader", "cat /mnt/log").await?,
    }))
}

#[tokio::test]
async fn a_claim_binds_keeps_its_data_grows_and_can_be_cloned() -> Result<()> {
    let seen = compare("claim", default_class).await?;
    assert_eq!(seen.text("bound.claim.spec.storageClassName"), "standard");
    assert_eq!(seen.text("bound.claim.spec.volumeName"), "<volume of data>");
    assert_eq!(seen.text("bound.owner.uid"), "<uid of data>");
    assert_eq!(seen.text("grown.claim.status.capacity.storage"), "2Gi");
    assert_eq!([&seen["log"], &seen["cloned log"]], ["started\nstarted"; 2]);
    Ok(())
}

async fn late_binding(space: &Space) -> Result<Value> {
    let late = claim(&json!({"storageClassName": "late"}));
    space.create(PVC, "waiting", late.clone()).await?;
    let waiting = events(space, "waiting", &["WaitForFirstConsumer"], 1).await?;
    let before = space.get(PVC, "waiting").await?;

    let mut changes = mounting(json!({"ephemeral": {"volumeClaimTemplate": late}}));
    changes.push("spec.volumes", json!({"name": "kept", "persistentVolumeClaim": {"claimName": "waiting"}}));
    changes.push("container.volumeMounts", json!({"name": "kept", "mountPath": "/kept"}));
    space.run("user", pod(WEB, changes)).await?;
    let written = space.exec("user", "echo here > /mnt/file && cat /mnt/file").await?;
    let generic = space.get(PVC, "user-data").await?;
    binding(space, "user-data", "1Gi").await?;

    space.delete(POD, "user").await?;
    space.cluster.until_gone(&PVC.of(&generic)).await?;
    space.cluster.until_gone(&PV.at("", generic.text("spec.volumeName"))).await?;
    Ok(json!({
        "events": waiting,
        "before": before.text("status.phase"),
        "after": binding(space, "waiting", "1Gi").await?,
        "written": written,
        "owner": generic.controller().map(|owner| owner.pick(&["kind", "name"])),
    }))
}

#[tokio::test]
async fn late_claims_wait_for_a_pod_and_an_ephemeral_one_goes_with_it() -> Result<()> {
    let seen = compare("late", late_binding).await?;
    assert_eq!((seen.text("before"), seen.text("after.owner.name")), ("Pending", "waiting"));
    assert_eq!((seen.text("written"), seen.text("owner.name")), ("here", "user"));
    Ok(())
}

async fn classes(space: &Space) -> Result<Value> {
    space.create(PVC, "classless", claim(&json!({"storageClassName": "absent"}))).await?;
    space.create(POD, "claimless", pod(WEB, claimed("absent"))).await?;
    let mut seen = json!({"events": events(space, "classless", &["ProvisioningFailed"], 1).await?});
    let unscheduled = space.until(POD, "claimless", |pod| pod.condition("PodScheduled").is_some()).await?;
    let why = unscheduled.condition("PodScheduled").map(|condition| condition.text("message")).unwrap_or_default();
    seen["names the claim"] = why.contains(r#"persistentvolumeclaim "absent" not found"#).into();
    for name in ["standard", "late"] {
        let class = space.cluster.get(&STORAGE_CLASS.at("", name)).await?;
        seen[name] = class.pick(&["provisioner", "reclaimPolicy", "volumeBindingMode", "allowVolumeExpansion"]);
        seen[name]["default"] = json!(class.annotation("storageclass.kubernetes.io/is-default-class"));
    }
    Ok(seen)
}

#[tokio::test]
async fn the_hosts_classes_are_visible_and_a_missing_class_or_claim_is_reported() -> Result<()> {
    let seen = compare("classes", classes).await?;
    assert!(seen["events"][0].text("").contains(r#""absent" not found"#), "{seen}");
    assert!(seen.is("names the claim"));
    assert_eq!((seen.text("standard.default"), seen.text("late.volumeBindingMode")), ("true", "WaitForFirstConsumer"));
    Ok(())
}
