//! A pod preempts the tenant's own pods of lower priority.

use sublet_e2e::placement::idle;
use sublet_e2e::prelude::*;

const SEAT: &str = "example.com/seat";

#[tokio::test]
async fn a_pod_preempts_a_lower_one_for_a_resource_that_only_the_tenant_has() -> Result<()> {
    let tenant = Tenant::own("preemption", json!({})).await?;
    let space = tenant.space("seats").await?;
    let class = PRIORITY_CLASS.at("", "preemption-urgent");
    tenant.api.create(&class, &class.object(json!({"value": 1000}))).await?;
    let (node, seats) = (NODE.at("", "node2"), json!({SEAT: "1"}));
    tenant.until(&node, "is mirrored", |_| true).await?;
    tenant.api.merge(&node.part("status"), &json!({"status": {"capacity": seats, "allocatable": seats}})).await?;
    let seated = |spec: Value| {
        let mut fields = idle(&spec);
        fields.visit("spec.containers[]", &mut |container| container.set("resources.limits", seats.clone()));
        fields
    };

    let mut victim = seated(json!({}));
    victim.set("metadata.finalizers", json!(["example.com/keep"]));
    space.run("victim", victim).await?;
    // The API server's admission learns of the PriorityClass a moment after its creation.
    let urgent = seated(json!({"priorityClassName": "preemption-urgent"}));
    eventually("the preemptor is admitted", async || space.create(POD, "urgent", urgent.clone()).await).await?;
    let running = space.until(POD, "urgent", |found| found.is_condition_true("Ready")).await?;
    assert_eq!(running.text("spec.nodeName"), "node2");

    let victim = space.get(POD, "victim").await?;
    assert!(victim.is_terminating());
    assert_eq!(victim.condition("DisruptionTarget").map(|found| found.text("reason")), Some("PreemptionByScheduler"));
    space.until_event("victim", "Preempted").await?;
    space.merge(POD, "victim", json!({"metadata": {"finalizers": null}})).await?;
    Ok(())
}
