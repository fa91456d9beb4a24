//! A tenant's cordon, labels and taints, carried to the host nodes that are dedicated to it.

use sublet_e2e::nodes::Restore;
use sublet_e2e::placement::{has_taint, idle, until_running_on};
use sublet_e2e::prelude::*;

const DEDICATED: &str = "node3";
const POOL: &str = "e2e.sublet.test/pool";
/// Keys of both a label and a taint.
const HOSTS: &str = "e2e.sublet.test/host";
const TENANTS: &str = "e2e.sublet.test/tenant";

/// Which of the tenant's cordon, label and taint a node has.
fn overlay(node: &Value) -> [bool; 3] {
    [node.is("spec.unschedulable"), node.label(TENANTS).is_some(), has_taint(node, TENANTS)]
}

async fn set_overlay(tenant: &Tenant) -> Result<()> {
    tenant.kubectl(&["cordon", DEDICATED]).await?;
    tenant.kubectl(&["label", "node", DEDICATED, &format!("{TENANTS}=yes")]).await?;
    tenant.kubectl(&["taint", "node", DEDICATED, &format!("{TENANTS}:NoSchedule")]).await?;
    Ok(())
}

async fn until_host_has(host: &Cluster, expected: [bool; 3]) -> Result<Value> {
    let what = format!("has the cordon, label and taint: {expected:?}");
    host.until(&NODE.at("", DEDICATED), &what, |node| overlay(node) == expected).await
}

#[tokio::test]
async fn write_back_is_refused_unless_the_class_grants_it() -> Result<()> {
    let host = Cluster::host().await?;
    let space = host.space("write-back").await?;
    let eager = json!({"spec": {"nodes": {"writeBack": true}}});
    let refused = space.create(VIRTUAL_CLUSTER, "eager", eager).await.unwrap_err();
    assert!(refused.to_string().contains("allowWriteBack"), "{refused}");
    Ok(())
}

#[tokio::test]
async fn an_overlay_reaches_a_dedicated_node_on_request_and_leaves_with_the_tenant() -> Result<()> {
    let host = Cluster::host().await?;
    let _restore = Restore::new(&host);
    host.kubectl(&["label", "node", DEDICATED, &format!("{POOL}=dedicated"), &format!("{HOSTS}=yes")]).await?;
    host.kubectl(&["taint", "node", DEDICATED, &format!("{HOSTS}:PreferNoSchedule")]).await?;
    let class = host.class(json!({"nodes": {"selector": format!("{POOL}=dedicated"), "allowWriteBack": true}})).await?;
    let tenant = Tenant::own("write-back", json!({"className": class})).await?;

    the_grant_alone_writes_nothing(&tenant).await?;
    tenant.edit(json!({"nodes": {"writeBack": true}})).await?;
    until_host_has(&host, [true; 3]).await?;
    the_tenant_takes_back_only_what_it_set(&tenant).await?;
    the_hosts_cordon_is_not_the_tenants_to_lift(&tenant).await?;

    set_overlay(&tenant).await?;
    until_host_has(&host, [true; 3]).await?;
    let cluster = host.get(&tenant.address).await?;
    host.api.delete(&tenant.address, cluster.uid(), None).await?;
    host.until_gone(&tenant.address).await?;
    let node = until_host_has(&host, [false; 3]).await?;
    assert!(node.label(HOSTS).is_some() && has_taint(&node, HOSTS), "{node}");
    assert!(!node.at("metadata.annotations").to_string().contains(&tenant.id), "{node}");
    Ok(())
}

async fn the_grant_alone_writes_nothing(tenant: &Tenant) -> Result<()> {
    let space = tenant.space("write-back").await?;
    set_overlay(tenant).await?;
    // This pod runs only once the overlay is in force.
    let spec = json!({"nodeSelector": {TENANTS: "yes"}, "tolerations": [{"operator": "Exists"}]});
    space.create(POD, "steered", idle(&spec)).await?;
    until_running_on(&space, "steered", DEDICATED).await?;
    let node = tenant.host.get(&NODE.at("", DEDICATED)).await?;
    ensure!(overlay(&node) == [false; 3], "the host's node is {node}");
    Ok(())
}

/// By now the host's node has the overlay too, which must not make it the host's own.
async fn the_tenant_takes_back_only_what_it_set(tenant: &Tenant) -> Result<()> {
    for key in [HOSTS, TENANTS] {
        tenant.kubectl(&["label", "node", DEDICATED, &format!("{key}-")]).await?;
        tenant.kubectl(&["taint", "node", DEDICATED, &format!("{key}-")]).await?;
    }
    tenant.kubectl(&["uncordon", DEDICATED]).await?;
    let node = until_host_has(&tenant.host, [false; 3]).await?;
    ensure!(node.label(HOSTS).is_some() && has_taint(&node, HOSTS), "the host's node is {node}");
    let clear = |mirror: &Value| overlay(mirror) == [false; 3] && has_taint(mirror, HOSTS);
    tenant.until(&NODE.of(&node), "has only the host's taint", clear).await?;
    Ok(())
}

async fn the_hosts_cordon_is_not_the_tenants_to_lift(tenant: &Tenant) -> Result<()> {
    let node = NODE.at("", DEDICATED);
    tenant.host.kubectl(&["cordon", DEDICATED]).await?;
    tenant.until(&node, "is cordoned", |mirror| mirror.is("spec.unschedulable")).await?;
    // The label's arrival shows that the write with the uncordon was read.
    let uncordon = json!({"metadata": {"labels": {TENANTS: "yes"}}, "spec": {"unschedulable": null}});
    tenant.api.merge(&node, &uncordon).await?;
    until_host_has(&tenant.host, [true, true, false]).await?;
    tenant.until(&node, "is cordoned again", |mirror| mirror.is("spec.unschedulable")).await?;

    tenant.host.kubectl(&["uncordon", DEDICATED]).await?;
    tenant.until(&node, "is uncordoned", |mirror| !mirror.is("spec.unschedulable")).await?;
    Ok(())
}
