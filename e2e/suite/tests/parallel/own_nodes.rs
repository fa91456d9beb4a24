//! Nodes that a tenant registers itself. The test writes what their kubelet would; logs and exec need a real one, and
//! are in the scenario `virtual-kubelet`.

use sublet_e2e::nodes::{NODES, signal};
use sublet_e2e::placement::{has_taint, idle};
use sublet_e2e::prelude::*;

const OWN: &str = "own";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
const HEARTBEAT: Duration = Duration::from_secs(5);

/// A pod that tolerates the own node's taint, with `spec` besides.
fn tolerant(spec: &Value) -> Value {
    let mut fields = idle(spec);
    fields.set("spec.tolerations", json!([{"key": fake_node::TAINT, "operator": "Exists"}]));
    fields
}

/// Registers the node and renews its Lease during `test`, which must leave it Ready and at its address.
async fn with_own_node(tenant: &Tenant, test: impl AsyncFnOnce(&Value) -> Result<()>) -> Result<()> {
    let registered = fake_node::create(tenant, OWN, json!({"type": OWN})).await?;
    tokio::select! {
        outcome = Box::pin(test(&registered)) => outcome?,
        () = heartbeats(tenant) => bail!("the heartbeats ended"),
    }
    let node = tenant.get(&NODE.of(&registered)).await?;
    ensure!(node.uid() == registered.uid() && node.is_condition_true("Ready"), "the node is {node}");
    ensure!(node.at("status.addresses") == registered.at("status.addresses"), "the node is {node}");
    Ok(())
}

async fn heartbeats(tenant: &Tenant) {
    let mut ticks = tokio::time::interval(HEARTBEAT);
    loop {
        ticks.tick().await;
        // The API server may be restarting.
        let _ = fake_node::renew(tenant, OWN).await;
    }
}

/// Waits until a pod is bound, which must be to the own node, and starts it there.
async fn start(tenant: &Tenant, space: &Space, name: &str) -> Result<Value> {
    let bound = space.until(POD, name, |pod| pod.has("spec.nodeName")).await?;
    ensure!(bound.text("spec.nodeName") == OWN, "{name} is bound to {}", bound.text("spec.nodeName"));
    let running = fake_node::start_pod(tenant, &bound).await?;
    ensure_left_alone(tenant, space, &running).await?;
    Ok(running)
}

/// The pod must be unchanged and have no copy. The copy of a later pod shows that the syncer has seen it.
async fn ensure_left_alone(tenant: &Tenant, space: &Space, written: &Value) -> Result<()> {
    let later = space.create(POD, &unique("later"), idle(&json!({"nodeSelector": {"type": "none"}}))).await?;
    tenant.copy(POD, &later).await?;
    let now = tenant.get(&POD.of(written)).await?;
    ensure!(now.at("metadata.resourceVersion") == written.at("metadata.resourceVersion"), "the pod is {now}");
    let copy = tenant.host.api.get(&tenant.copy_address(POD, written)).await?;
    ensure!(copy.is_none(), "{} was sent to the host", written.name());
    Ok(())
}

#[tokio::test]
#[ignore = "long"]
async fn a_tenant_keeps_its_own_node_and_the_pods_on_it() -> Result<()> {
    let tenant = Tenant::own("own-nodes", json!({})).await?;
    let space = tenant.space("own-nodes").await?;
    with_own_node(&tenant, async |registered| {
        let issued = fake_node::serving_certificate(&tenant, OWN, OWN).await?;
        assert!(issued.starts_with("-----BEGIN CERTIFICATE-----"), "no certificate was issued");

        space.create(POD, "selecting", tolerant(&json!({"nodeSelector": {"type": OWN}}))).await?;
        let event = space.until_event("selecting", "OwnNodesDisabled").await?;
        assert!(event.text("message").contains("ownNodes"), "{event}");

        a_pod_that_names_the_node_is_left_to_its_kubelet(&tenant, &space).await?;
        let version = "metadata.resourceVersion";
        assert_eq!(tenant.get(&NODE.of(registered)).await?.at(version), registered.at(version));

        tenant.edit(json!({"nodes": {"ownNodes": true}})).await?;
        tenant.until_ready().await?;
        start(&tenant, &space, "selecting").await?;
        // It fits both sides, and the tenant's scheduler has the first go.
        space.create(POD, "either", tolerant(&json!({}))).await?;
        start(&tenant, &space, "either").await?;
        a_silent_node_turns_not_ready_but_a_silent_syncer_evicts_nothing(&tenant, &space).await
    })
    .await
}

async fn a_pod_that_names_the_node_is_left_to_its_kubelet(tenant: &Tenant, space: &Space) -> Result<()> {
    space.create(POD, "named", tolerant(&json!({"nodeName": OWN}))).await?;
    let running = start(tenant, space, "named").await?;
    space.delete(POD, "named").await?;
    ensure_left_alone(tenant, space, &space.get(POD, "named").await?).await?;
    tenant.api.delete(&POD.of(&running), running.uid(), Some(0)).await?;
    tenant.until_gone(&POD.of(&running)).await
}

/// The tenant's node lifecycle controller runs, and would evict from any node that it took for dead.
async fn a_silent_node_turns_not_ready_but_a_silent_syncer_evicts_nothing(
    tenant: &Tenant,
    space: &Space,
) -> Result<()> {
    let impatient = json!([
        {"key": UNREACHABLE, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0},
        {"key": "node.kubernetes.io/not-ready", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0},
    ]);
    let before = space.run("impatient", idle(&json!({"tolerations": impatient}))).await?;

    let syncer = tenant.syncer_pod().await?;
    signal(&syncer, "syncer", "STOP").await?;
    let outage = outlast_the_grace_period(tenant, space).await;
    let resumed = signal(&syncer, "syncer", "CONT").await;
    outage.and(resumed)?;

    tenant.until_ready().await?;
    for node in NODES {
        tenant
            .until(&NODE.at("", node), "is Ready", |node| node.is_condition_true("Ready") && !node.has("spec.taints"))
            .await?;
    }
    let after = space.until(POD, "impatient", |pod| pod.is_condition_true("Ready")).await?;
    ensure!(after.uid() == before.uid() && !after.is_terminating(), "the pod is {after}");
    Ok(())
}

/// A node that falls silent after the syncer did is the clock: once it is given up, the mirrors would have been.
async fn outlast_the_grace_period(tenant: &Tenant, space: &Space) -> Result<()> {
    let silent = NODE.at("", "silent");
    tenant.create(&silent, json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}})).await?;
    tenant
        .until(&silent, "is NotReady", |node| !node.is_condition_true("Ready") && has_taint(node, UNREACHABLE))
        .await?;
    // Taints that evict follow in the controller's next pass, and it makes one every five seconds.
    throughout(Duration::from_secs(7), "the pod stays", async || {
        ensure!(!space.get(POD, "impatient").await?.is_terminating(), "it was evicted");
        Ok(())
    })
    .await
}
