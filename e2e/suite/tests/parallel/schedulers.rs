//! Pods that the tenant places itself: by a scheduler of its own, by `nodeName`, or from behind a gate.

use sublet_e2e::placement::{ZONE, idle, requiring, until_running_on, until_unplaced};
use sublet_e2e::prelude::*;

/// All that a scheduler does to place a pod.
async fn bind(space: &Space, name: &str, node: &str) -> Result<()> {
    let target = json!({"kind": "Node", "name": node});
    let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": target});
    space.cluster.api.create(&space.at(POD, name).part("binding"), &binding).await?;
    Ok(())
}

/// A copy that was created with a `nodeName` would have no such Event.
async fn until_bound_by_the_host(tenant: &Tenant, original: &Value) -> Result<()> {
    let copy = tenant.copy(POD, original).await?;
    ensure!(copy.at("spec.nodeName") == original.at("spec.nodeName"), "the copy is {copy}");
    let fields = format!("involvedObject.uid={},reason=Scheduled", copy.uid());
    eventually("the host's scheduler says that it bound the copy", async || {
        ensure!(!tenant.host.api.list(EVENT, &tenant.id, Filter::fields(&fields)).await?.is_empty(), "it has not");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_pod_waits_for_the_tenants_own_scheduler_and_runs_where_that_binds_it() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("scheduler").await?;
    let waiting = space.create(POD, "custom", idle(&json!({"schedulerName": "custom"}))).await?;
    // By the time that a later pod runs, the syncer has passed over the first.
    space.run("later", idle(&json!({}))).await?;
    assert!(!space.get(POD, "custom").await?.has("spec.nodeName"));
    assert_eq!(tenant.host.api.get(&tenant.copy_address(POD, &waiting)).await?, None);

    bind(&space, "custom", "node3").await?;
    until_bound_by_the_host(&tenant, &until_running_on(&space, "custom", "node3").await?).await
}

#[tokio::test]
async fn a_pod_with_a_node_name_is_bound_there_by_the_host() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("node-name").await?;
    space.create(POD, "named", idle(&json!({"nodeName": "node2"}))).await?;
    until_bound_by_the_host(&tenant, &until_running_on(&space, "named", "node2").await?).await
}

#[tokio::test]
async fn a_pod_that_does_not_fit_the_chosen_node_says_so() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("no-fit").await?;
    let huge =
        |spec: Value| pod("true", json!({"spec": spec, "container": {"resources": {"requests": {"cpu": "1000"}}}}));
    space.create(POD, "named", huge(json!({"nodeName": "node1"}))).await?;
    space.create(POD, "bound", huge(json!({"schedulerName": "custom"}))).await?;
    bind(&space, "bound", "node1").await?;

    let named = space.until(POD, "named", |named| named.text("status.phase") == "Failed").await?;
    assert_eq!(named.text("status.reason"), "OutOfcpu");
    tenant.host.until_gone(&tenant.copy_address(POD, &named)).await?;

    let event = space.until_event("bound", "FailedScheduling").await?;
    assert!(event.text("message").contains("Insufficient cpu"), "{event}");
    let bound = space.get(POD, "bound").await?;
    assert_eq!(bound.text("status.phase"), "Pending");
    assert!(!tenant.copy(POD, &bound).await?.has("spec.nodeName"));
    Ok(())
}

#[tokio::test]
async fn a_gated_pod_waits_and_then_follows_the_placement_that_it_was_given() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("gates").await?;
    let (quota, topology) = (json!({"name": "example.com/quota"}), json!({"name": "example.com/topology"}));
    space.create(POD, "stepwise", idle(&json!({"schedulingGates": [quota, topology]}))).await?;
    space.create(POD, "at-once", idle(&json!({"schedulingGates": [quota]}))).await?;
    let affinity = requiring(&json!([{"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["b"]}]}]));
    space.merge(POD, "stepwise", json!({"spec": {"schedulingGates": [topology], "affinity": affinity}})).await?;

    // Kueue admits a pod so: one write both places it and lifts the gate.
    let mut admitted = space.get(POD, "at-once").await?.pick(&["spec.tolerations"]);
    admitted.push("spec.tolerations", json!({"key": "example.com/flavor", "operator": "Exists"}));
    admitted.set("spec.nodeSelector", json!({ZONE: "c"}));
    admitted.set("spec.schedulingGates", Value::Null);
    space.merge(POD, "at-once", admitted).await?;
    let copy = tenant.copy(POD, &until_running_on(&space, "at-once", "node3").await?).await?;
    assert!(copy.items("spec.tolerations").iter().any(|toleration| toleration["key"] == "example.com/flavor"));

    assert_eq!(until_unplaced(&space, "stepwise").await?["reason"], "SchedulingGated");
    space.merge(POD, "stepwise", json!({"spec": {"schedulingGates": null}})).await?;
    until_running_on(&space, "stepwise", "node2").await?;
    Ok(())
}
