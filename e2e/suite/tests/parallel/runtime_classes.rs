//! RuntimeClasses that the tenant makes itself.

use sublet_e2e::prelude::*;

use crate::support::create_for;

#[tokio::test]
async fn a_pod_of_the_tenants_runtime_class_has_its_overhead_and_starts_only_if_the_handler_exists() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("runtime").await?;
    for handler in ["runc", "absent"] {
        let class = format!("{}-{handler}", space.name);
        let fields = json!({"handler": handler, "overhead": {"podFixed": {"cpu": "10m"}}});
        create_for(&tenant, &space.name, &RUNTIME_CLASS.at("", &class), fields).await?;
        let changes = json!({
            "spec": {"runtimeClassName": class, "restartPolicy": "Never"},
            "container": {"resources": {"requests": {"cpu": "5m"}}},
        });
        let original = space.create(POD, handler, pod("true", changes)).await?;
        let copy = tenant.copy(POD, &original).await?;
        assert_eq!(copy.each("spec.containers[].resources.requests.cpu"), ["15m"]);
    }
    space.until(POD, "runc", |found| found.text("status.phase") == "Succeeded").await?;

    let event = space.until_event("absent", "FailedCreatePodSandBox").await?;
    assert!(event.text("message").contains("the handler absent"), "{event}");
    // The kubelet's own word that it has come to the volume and stopped there.
    space.until_event("absent", "FailedMount").await?;
    let held = space.until(POD, "absent", |found| found.has("spec.nodeName")).await?;
    assert_eq!(held.text("status.phase"), "Pending");
    Ok(())
}
