//! PVs that exist before their PVC: the host's, retained ones, and a tenant's own.

use sublet_core::json::merge;
use sublet_core::volumes::POLICY;
use sublet_e2e::prelude::*;

use crate::support::{claim, create_for};

const FOR: &str = "e2e.sublet.test/for";
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

/// No other test asks for this access mode, so none can get these PVs.
fn read_only(mut spec: Value) -> Value {
    spec.set("accessModes", json!(["ReadOnlyMany"]));
    spec
}

fn mounting(script: &str, pvcs: &[&str]) -> Value {
    let mut changes = json!({});
    for name in pvcs {
        changes.push("spec.volumes", json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
        changes.push("container.volumeMounts", json!({"name": name, "mountPath": format!("/{name}")}));
    }
    pod(&format!("{script}; exec sleep 3600"), changes)
}

async fn driver(host: &Cluster) -> Result<String> {
    Ok(host.get(&STORAGE_CLASS.at("", "standard")).await?.text("provisioner").to_owned())
}

/// Creates a cluster-scoped object that goes with the namespace, and returns its name.
async fn create(space: &Space, resource: Resource, suffix: &str, fields: Value) -> Result<String> {
    let address = resource.at("", &format!("{}-{suffix}", space.name));
    create_for(&space.cluster, &space.name, &address, fields).await?;
    Ok(address.key.name)
}

/// Creates a PV with the label `way=SUFFIX`, for the VirtualCluster of this name.
async fn static_pv(space: &Space, suffix: &str, cluster: &str, changes: Value) -> Result<String> {
    let csi = json!({"driver": driver(&space.cluster).await?, "volumeHandle": suffix});
    let mut spec = read_only(json!({"capacity": {"storage": "1Gi"}, "csi": csi}));
    merge(&mut spec, &changes);
    create(space, PV, suffix, json!({"metadata": {"labels": {FOR: cluster, "way": suffix}}, "spec": spec})).await
}

async fn until_phase(cluster: &Cluster, pv: &str, phase: &str) -> Result<Value> {
    cluster.until(&PV.at("", pv), &format!("is {phase}"), |pv| pv.text("status.phase") == phase).await
}

/// Returns the name of its PV.
async fn until_bound(space: &Space, pvc: &str) -> Result<String> {
    let bound = space.until(PVC, pvc, |pvc| pvc.text("status.phase") == "Bound").await?;
    Ok(bound.text("spec.volumeName").to_owned())
}

/// A PV of the host for each way of binding one, with the way's name and the spec of a PVC that asks in that way.
async fn each_way(host: &Space, cluster: &str) -> Result<Vec<(&'static str, String, Value)>> {
    let dynamic = json!({"provisioner": driver(&host.cluster).await?});
    let late = json!({"provisioner": NO_PROVISIONER, "volumeBindingMode": "WaitForFirstConsumer"});
    let mut ways = Vec::new();
    for (way, class) in [
        ("name", format!("{}-manual", host.name)),
        ("selector", format!("{}-manual", host.name)),
        ("class", create(host, STORAGE_CLASS, "dynamic", dynamic).await?),
        ("late", create(host, STORAGE_CLASS, "late", late).await?),
        ("classless", String::new()),
    ] {
        // Both tests have a PV with no StorageClass, and the PVC of the host must get the larger.
        let size = if way == "classless" && cluster == "nobody" { "2Gi" } else { "1Gi" };
        let mut spec = read_only(json!({"storageClassName": class}));
        let pv =
            static_pv(host, way, cluster, json!({"storageClassName": class, "capacity": {"storage": size}})).await?;
        spec.set("resources.requests.storage", size);
        match way {
            "name" => spec.set("volumeName", pv.as_str()),
            "selector" => spec.set("selector.matchLabels.way", way),
            _ => {}
        }
        ways.push((way, pv, claim(&spec)));
    }
    Ok(ways)
}

#[tokio::test]
async fn a_pv_that_is_not_offered_is_bound_in_no_way_that_binds_it_on_the_host() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let (host, space) = (tenant.host.space("unoffered").await?, tenant.space("unoffered").await?);
    let ways = each_way(&host, "nobody").await?;
    for (way, pv, pvc) in &ways {
        until_phase(&tenant.host, pv, "Available").await?;
        space.create(PVC, way, pvc.clone()).await?;
    }
    space.create(POD, "user", mounting("true", &["late"])).await?;
    for way in ["name", "selector"] {
        space.until_event(way, "FailedBinding").await?;
    }
    let is_told =
        |pod: &Value| pod.condition("PodScheduled").is_some_and(|why| why.text("message").contains("not offer"));
    space.until(POD, "user", is_told).await?;
    assert!(until_bound(&space, "class").await?.starts_with("pvc-"), "it has no PV that was provisioned for it");
    tenant.copy(PVC, &space.get(PVC, "classless").await?).await?;

    host.create(POD, "user", mounting("true", &["late"])).await?;
    for (way, pv, pvc) in &ways {
        host.create(PVC, way, pvc.clone()).await?;
        assert_eq!(&until_bound(&host, way).await?, pv);
        assert_eq!(tenant.api.get(&PV.at("", pv)).await?, None);
        assert_eq!(space.get(PVC, way).await?.text("status.phase") == "Bound", *way == "class", "{way}");
    }
    Ok(())
}

async fn offered(tenant: &Tenant, space: &Space) -> Result<()> {
    let host = tenant.host.space("offered").await?;
    let foreign = static_pv(&host, "foreign", "another", json!({"storageClassName": host.name})).await?;
    let ways = each_way(&host, &tenant.address.key.name).await?;
    for (way, pv, pvc) in &ways {
        until_phase(tenant, pv, "Available").await?;
        space.create(PVC, way, pvc.clone()).await?;
    }
    space.until_event("late", "WaitForFirstConsumer").await?;
    space.create(POD, "scheduled", mounting("true", &["late"])).await?;
    for (way, pv, _) in &ways {
        assert_eq!(&until_bound(space, way).await?, pv);
        assert_eq!(until_phase(tenant, pv, "Bound").await?.text("spec.claimRef.name"), *way);
        assert_eq!(until_phase(&tenant.host, pv, "Bound").await?.text("spec.claimRef.namespace"), tenant.id);
    }
    assert_eq!(tenant.api.get(&PV.at("", &foreign)).await?, None);

    // The host's admin has set Retain, which a tenant cannot undo.
    let pv = &ways[0].1;
    space.delete(PVC, "name").await?;
    until_phase(tenant, pv, "Released").await?;
    tenant.api.merge(&PV.at("", pv), &json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}})).await?;
    tenant.until(&PV.at("", pv), "is retained again", |pv| pv.text(POLICY) == "Retain").await?;
    assert_eq!(tenant.host.get(&PV.at("", pv)).await?.text(POLICY), "Retain");
    tenant.host.api.merge(&PV.at("", pv), &json!({"spec": {"claimRef": null}})).await?;
    until_phase(tenant, pv, "Available").await?;
    Ok(())
}

/// Leaves the PVC `again` bound to the PV that `data` had.
async fn retained(tenant: &Tenant, space: &Space, pv: &str) -> Result<()> {
    let address = PV.at("", pv);
    until_phase(tenant, pv, "Bound").await?;
    let unclaim = json!({"spec": {"claimRef": null}});
    ensure!(tenant.api.merge(&address, &unclaim).await.is_err(), "a Bound mirror can lose its claimRef");
    tenant.api.merge(&address, &json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}})).await?;
    space.delete(PVC, "data").await?;
    until_phase(tenant, pv, "Released").await?;
    until_phase(&tenant.host, pv, "Released").await?;
    let syncer = tenant.syncer_pod().await?;
    tenant.host.api.delete(&POD.of(&syncer), syncer.uid(), None).await?;
    tenant.host.until_gone(&POD.of(&syncer)).await?;

    tenant.api.merge(&address, &unclaim).await?;
    until_phase(tenant, pv, "Available").await?;
    assert_eq!(tenant.host.get(&address).await?.text("spec.claimRef.namespace"), tenant.id);
    space.create(PVC, "again", claim(&json!({"volumeName": pv}))).await?;
    assert_eq!(until_bound(space, "again").await?, pv);
    Ok(())
}

async fn provisioned(tenant: &Tenant, space: &Space) -> Result<()> {
    space.create(PVC, "data", claim(&json!({}))).await?;
    space.run("writer", mounting("echo kept > /data/file", &["data"])).await?;
    eventually("the pod has written", async || space.exec("writer", "test -s /data/file").await).await?;
    space.delete(POD, "writer").await?;
    // The clone's directory stands for a volume that exists in the storage system.
    space.create(PVC, "clone", claim(&json!({"dataSource": {"kind": PVC.kind, "name": "data"}}))).await?;
    let (pv, clone) = (until_bound(space, "data").await?, until_bound(space, "clone").await?);
    let handle = tenant.host.get(&PV.at("", &clone)).await?.text("spec.csi.volumeHandle").to_owned();
    retained(tenant, space, &pv).await?;

    let node = tenant.syncer_pod().await?.text("spec.nodeName").to_owned();
    let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
    let affinity = json!({"required": {"nodeSelectorTerms": [term]}});
    for (name, handle) in [("own", handle.as_str()), ("beyond", "another")] {
        let spec = json!({"csi": {"volumeHandle": handle}, "mountOptions": ["noexec"], "nodeAffinity": affinity});
        let own = static_pv(space, name, "", spec).await?;
        space.create(PVC, name, claim(&read_only(json!({"storageClassName": "", "volumeName": own})))).await?;
    }
    space.create(POD, "refused", mounting("true", &["beyond"])).await?;
    let reader = space.run("reader", mounting("true", &["again", "own"])).await?;
    assert_eq!(reader.text("spec.nodeName"), node);
    assert_eq!(space.exec("reader", "cat /again/file /own/file").await?, "kept\nkept");
    assert_eq!(space.exec("reader", "awk '/noexec/ && $2 ~ /again|own/ {print $2}' /proc/mounts").await?, "/own");
    let refusal = tenant.until_reason(&space.at(POD, "refused"), "PodScheduled", "Unsupported").await?;
    assert!(refusal.text("message").contains(r#"the volumeHandle "another""#), "{refusal}");
    assert_eq!(tenant.host.api.get(&tenant.copy_address(PVC, &space.get(PVC, "beyond").await?)).await?, None);

    let copy = tenant.copy(PVC, &space.get(PVC, "own").await?).await?;
    tenant.api.merge(&PV.at("", &pv), &json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}})).await?;
    tenant.host.until(&PV.at("", &pv), "has its own policy again", |pv| pv.text(POLICY) == "Delete").await?;
    space.delete(POD, "reader").await?;
    space.delete(PVC, "own").await?;
    tenant.host.until_gone(&PV.at("", copy.text("spec.volumeName"))).await
}

#[tokio::test]
async fn a_tenant_binds_offered_pvs_in_each_way_and_reads_a_retained_pv_and_its_own() -> Result<()> {
    let host = Cluster::host().await?;
    let csi = json!({"driver": driver(&host).await?, "volumeHandles": ["pvc-*"]});
    let workloads = json!({
        "hostVolumes": {"selector": format!("{FOR}={{name}}"), "allowRetain": true},
        "volumeSources": {"csi": [csi], "mountOptions": ["noexec"]},
    });
    let class = host.class(json!({"workloads": workloads})).await?;
    let tenant = Tenant::own("storage", json!({"className": class})).await?;
    let space = tenant.space("storage").await?;
    tokio::try_join!(Box::pin(offered(&tenant, &space)), Box::pin(provisioned(&tenant, &space)))?;
    Ok(())
}
