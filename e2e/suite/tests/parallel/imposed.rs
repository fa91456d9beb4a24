//! Sidecars and user namespaces, as one tenant's class changes. The webhook fixture stands in for Istio on both sides.

use sublet_e2e::prelude::*;

use crate::support::{Hook, ephemeral, oversized};

const PROXY: &str = "istio-proxy";
const INJECT: &str = "sidecar.istio.io/inject";
/// Makes the stand-in's sidecar Ready.
const OPEN: &str = "httpd -p 15021";

fn containers(pod: &Value) -> Vec<&str> {
    pod.items("spec.containers").iter().map(|container| container.text("name")).collect()
}

/// Waits until the tenant's admission refuses a pod with these words, or with none accepts it.
async fn until_judged(space: &Space, changes: &Value, words: Option<&str>) -> Result<()> {
    eventually(&format!("a pod with {changes} is refused with {words:?}"), async || {
        let refusal = space.create(POD, &unique("try"), oversized(changes.clone())).await.err().map(|e| e.to_string());
        let is_right = words.map_or(refusal.is_none(), |words| refusal.as_ref().is_some_and(|why| why.contains(words)));
        ensure!(is_right, "it got {refusal:?}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn the_class_says_who_injects_sidecars_and_forces_user_namespaces_on_new_pods_only() -> Result<()> {
    let host = Cluster::host().await?;
    let class = host.class(json!({"workloads": {"sidecarInjection": "Host"}})).await?;
    let mut spec = ephemeral();
    spec.set("className", class.as_str());
    let (tenant, mesh) = tokio::try_join!(Tenant::own("imposed", spec), host.space("mesh"))?;
    let (space, own) = tokio::try_join!(tenant.space("meshed"), tenant.space("own-mesh"))?;
    let (hosts, tenants) = tokio::try_join!(Hook::start(&mesh), Hook::start(&own))?;
    tenant.create(&MUTATING_WEBHOOKS.at("", "mesh"), tenants.admission("/add-sidecar", POD, &own).await?).await?;
    // As Istio's is for a workload namespace that the class has labelled.
    let mut webhook = hosts.admission("/add-sidecar", POD, &mesh).await?;
    webhook["webhooks"][0]["namespaceSelector"] = json!({"matchLabels": {"kubernetes.io/metadata.name": tenant.id}});
    webhook["webhooks"][0]["objectSelector"] =
        json!({"matchExpressions": [{"key": INJECT, "operator": "NotIn", "values": ["false"]}]});
    host.create(&MUTATING_WEBHOOKS.at("", &mesh.name), webhook).await?;

    let running = Box::pin(by_the_host(&tenant, &space, &own)).await?;
    let change = async |workloads: Value| {
        host.api.merge(&CLASS.at("", &class), &json!({"spec": {"workloads": workloads}})).await
    };
    change(json!({"sidecarInjection": "Tenant"})).await?;
    Box::pin(by_the_tenant(&tenant, &own)).await?;
    change(json!({"forceUserNamespaces": true})).await?;
    Box::pin(user_namespaces(&tenant, &space)).await?;

    let now = host.get(&POD.of(&running)).await?;
    let kept = ["metadata.uid", "metadata.labels", "spec", "status.containerStatuses"];
    assert_eq!(now.pick(&kept), running.pick(&kept));
    Ok(())
}

/// Returns the copy of a running pod.
async fn by_the_host(tenant: &Tenant, space: &Space, own: &Space) -> Result<Value> {
    let asked = json!({"labels": {"istio-injection": "enabled"}, "annotations": {"linkerd.io/inject": "enabled"}});
    tenant.api.merge(&NAMESPACE.at("", &space.name), &json!({"metadata": asked})).await?;
    eventually("the host injects", async || {
        let copy = tenant.copy(POD, &space.create(POD, &unique("try"), oversized(json!({}))).await?).await?;
        ensure!(containers(&copy) == ["main", PROXY], "{copy}");
        assert_eq!((copy.label(INJECT), copy.annotation("linkerd.io/inject")), (Some("true"), Some("enabled")));
        Ok(())
    })
    .await?;
    let exempt = space.create(POD, "exempt", oversized(json!({"metadata": {"labels": {INJECT: "false"}}}))).await?;
    assert_eq!(containers(&tenant.copy(POD, &exempt).await?), ["main"]);
    until_judged(own, &json!({}), Some("has the host inject sidecars")).await?;

    let tuned = json!({"metadata": {"annotations": {"sidecar.istio.io/proxyCPU": "1"}}});
    space.create(POD, "app", pod("echo serving; sleep 3600", tuned)).await?;
    let waits = |pod: &Value| {
        let said = pod.condition("Ready").map_or("", |ready| ready.text("message"));
        said.ends_with("[istio-proxy]; the host has added istio-proxy (Running)")
    };
    space.until(POD, "app", waits).await?;
    space.exec("app", OPEN).await?;
    let app = space.until(POD, "app", |pod| pod.is_condition_true("Ready")).await?;
    assert_eq!(app.each("status.containerStatuses[].name"), ["main"]);
    assert_eq!(space.kubectl(&["logs", "app"]).await?, "serving\n");
    assert!(space.until_event("app", "NotHonored").await?.text("message").contains("proxyCPU"));
    tenant.copy(POD, &app).await
}

async fn by_the_tenant(tenant: &Tenant, own: &Space) -> Result<()> {
    until_judged(own, &json!({}), None).await?;
    let app = own.run("app", pod(&format!("{OPEN} -f"), json!({}))).await?;
    assert_eq!(containers(&tenant.copy(POD, &app).await?), ["main", PROXY]);
    assert_eq!(app.each("status.containerStatuses[].name"), [PROXY, "main"]);
    assert_eq!(own.kubectl(&["logs", "app", "--container", PROXY]).await?, "proxying\n");
    Ok(())
}

async fn user_namespaces(tenant: &Tenant, space: &Space) -> Result<()> {
    until_judged(space, &json!({"spec": {"hostUsers": true}}), Some("cannot ask for hostUsers")).await?;
    // The tenant's admin can get past its own admission.
    let syncer = format!("--as={}", names::SYNCER_USER);
    let opposite = r#"--overrides={"spec": {"hostUsers": true}}"#;
    space.kubectl(&["run", "past", "--image", BUSYBOX, opposite, &syncer, "--as-group=system:masters"]).await?;
    assert!(space.until_event("past", "Unsupported").await?.text("message").contains("cannot ask for hostUsers"));

    let account = format!("--as=system:serviceaccount:{OPERATOR_NAMESPACE}:{}", tenant.id);
    let direct = ["run", "direct", "--namespace", &tenant.id, "--image", BUSYBOX, "--dry-run=server", &account];
    let refusal = tenant.host.kubectl(&direct).await.err().context("the host takes a pod without one")?;
    assert!(refusal.to_string().contains("forces user namespaces"), "{refusal}");

    let walled = space.create(POD, "walled", pod("sleep 3600", json!({}))).await?;
    assert_eq!(tenant.copy(POD, &walled).await?["spec"]["hostUsers"], false);
    // The local host's runtime has no user namespaces, and a newer one has.
    eventually("the pod runs in a user namespace, or is told why not", async || {
        if let Ok(map) = space.exec("walled", "cat /proc/self/uid_map").await {
            assert_ne!(map.split_whitespace().nth(1), Some("0"), "{map}");
            return Ok(());
        }
        let events = space.events("walled").await?;
        let is_told = |event: &Value| event.text("message").contains("does not support user namespaces");
        ensure!(events.iter().any(is_told), "it has {events:?}");
        Ok(())
    })
    .await
}
