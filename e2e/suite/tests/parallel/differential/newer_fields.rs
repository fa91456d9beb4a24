//! What differs between minor versions. The host, of the tenant's own version, gives the right answer for each.

use sublet_e2e::prelude::*;

use super::{ZONE, compare};
use crate::support::until_quiet;

async fn topology(space: &Space) -> Result<Value> {
    let zone = json!({"name": "ZONE", "valueFrom": {"fieldRef": {"fieldPath": format!("metadata.labels['{ZONE}']")}}});
    let placed = space
        .run("placed", pod(WEB, json!({"spec": {"nodeSelector": {ZONE: "b"}}, "container": {"env": [zone]}})))
        .await?;
    Ok(json!({"label": placed.label(ZONE), "variable": space.exec("placed", "echo $ZONE").await?}))
}

#[tokio::test]
async fn a_pod_learns_its_zone_where_the_binding_tells_it() -> Result<()> {
    let seen = compare("zone", topology).await?;
    assert_eq!(seen.text("label"), seen.text("variable"));
    Ok(())
}

#[tokio::test]
async fn a_pods_own_resources_and_their_resize_reach_the_host_where_it_takes_them() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let (space, plain) = tokio::try_join!(tenant.space("whole"), tenant.host.space("whole"))?;
    let amounts =
        |memory: &str| json!({"spec": {"resources": {"requests": {"memory": memory}, "limits": {"memory": memory}}}});
    // A kubelet that manages no cgroups panics at such a resize, so these pods fit no node.
    let mut waiting = pod(WEB, amounts("64Mi"));
    waiting.set("spec.nodeSelector", json!({ZONE: "absent"}));
    let original = space.create(POD, "whole", waiting.clone()).await?;
    tokio::try_join!(tenant.copy(POD, &original), plain.create(POD, "whole", waiting))?;
    let resize = async |space: &Space| {
        space.cluster.api.merge_lists(&space.at(POD, "whole").part("resize"), &amounts("96Mi")).await.is_ok()
    };
    assert_eq!(resize(&space).await, resize(&plain).await);
    let expected = plain.get(POD, "whole").await?["spec"]["resources"].take();
    let follows = |copy: &Value| copy["spec"]["resources"] == expected;
    tenant.host.until(&tenant.copy_address(POD, &original), &format!("has {expected}"), follows).await.map(drop)
}

#[tokio::test]
async fn a_tenant_with_a_mounted_claim_falls_quiet() -> Result<()> {
    let tenant = Tenant::own("quiet", crate::support::ephemeral()).await?;
    let space = tenant.space("claim").await?;
    space.run_with_claim("keeper").await?;
    until_quiet(&tenant).await
}

/// `has_copy` waits until the host's scheduler could have bound a pod.
async fn gang(space: &Space, has_copy: impl AsyncFn(&Value) -> Result<()>) -> Result<Value> {
    let member = || pod(WEB, json!({"spec": {"schedulingGroup": {"podGroupName": "gang"}}}));
    space.create(POD_GROUP, "gang", json!({"spec": {"schedulingPolicy": {"gang": {"minCount": 2}}}})).await?;
    has_copy(&space.create(POD, "first", member()).await?).await?;
    space.run("alone", pod(WEB, json!({}))).await?;
    ensure!(!space.get(POD, "first").await?.has("spec.nodeName"), "a pod was bound without the rest of its gang");
    space.run("second", member()).await?;
    space.until(POD, "first", |pod| pod.is_condition_true("Ready")).await?;
    let is_scheduled = |group: &Value| group["status"]["conditions"][0]["status"] == "True";
    let group = space.until(POD_GROUP, "gang", is_scheduled).await?;
    space.kubectl(&["delete", "pods,podgroups.scheduling.k8s.io", "--all"]).await?;
    Ok(group["status"]["conditions"][0].pick(&["type", "status", "reason"]))
}

#[tokio::test]
async fn a_gang_is_bound_together_where_the_host_serves_pod_groups() -> Result<()> {
    let host = Cluster::host().await?;
    if let Err(absent) = host.api.list(POD_GROUP, "default", Filter::ALL).await {
        assert_eq!(absent.code(), Some(404));
        let listed = Tenant::shared().await?.api.list(POD_GROUP, "default", Filter::ALL).await;
        assert_eq!(listed.err().and_then(|error| error.code()), Some(404));
        return Ok(());
    }
    let tenant = Tenant::own("gang", json!({"controlPlane": {"featureGates": {"GenericWorkload": true}}})).await?;
    let (space, plain) = tokio::try_join!(tenant.space("gang"), host.space("gang"))?;
    let expected = Box::pin(gang(&plain, async |_| Ok(()))).await?;
    assert_eq!(Box::pin(gang(&space, async |pod| tenant.copy(POD, pod).await.map(drop))).await?, expected);
    tenant
        .host
        .until_gone(&POD_GROUP.at(&tenant.id, names::HostName::of(&Key::new(&space.name, "gang")).as_str()))
        .await
}
