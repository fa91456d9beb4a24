//! Evictions while one of Sublet's parts is away.

use sublet_e2e::disruption::{
    APP, GUARD, allows, copy_stays, deploy_gated, ensure_evicted, ensure_refused, ensure_untouched, evict_copy, idle,
    make_ready, protect, refusal, until_allows,
};
use sublet_e2e::mirrors::force_on_mirror;
use sublet_e2e::nodes::signal;
use sublet_e2e::prelude::*;

/// Runs `work` while a container of a host pod is stopped. It must not panic, or the container stays so.
async fn while_frozen(pod: &Value, container: &str, work: impl Future<Output = Result<()>>) -> Result<()> {
    signal(pod, container, "STOP").await?;
    let result = work.await;
    let thawed = signal(pod, container, "CONT").await;
    result.and(thawed)
}

fn labelled(app: &str) -> Value {
    idle(&json!({"metadata": {"labels": {"app": app}}}))
}

#[tokio::test]
async fn while_the_tenants_api_is_away_its_budgets_hold_and_its_other_pods_go() -> Result<()> {
    let host = Cluster::host().await?;
    let class = host.class(json!({"drain": {"unreachableGraceSeconds": 3600}})).await?;
    let tenant = Tenant::own("away", json!({"className": class})).await?;
    let space = tenant.space("away").await?;
    let (pods, free) = tokio::try_join!(space.deploy(APP, 2, idle(&json!({}))), space.run("free", labelled("free")))?;
    protect(&space, json!({"maxUnavailable": 1})).await?;
    let mirror = PDB.of(&until_allows(&tenant, &space, 1).await?);
    let evict = async |pod: &Value| evict_copy(&tenant, pod, json!({})).await;

    let outage = async {
        // That pod goes once the syncer has shown that it outlasted the API, and so has missed no PDB.
        let unbudgeted = within(Duration::from_secs(40), "it is evicted", async || Ok(evict(&free).await?));
        let (unbudgeted, budgeted) = tokio::join!(unbudgeted, evict(&pods[0]));
        unbudgeted.context("a pod with no budget was held")?;
        let message = refusal(budgeted, 429)?;
        ensure!(message.contains(&tenant.address.key.to_string()), "the tenant is not named in: {message}");
        ensure!(copy_stays(&tenant, &pods[0]).await?, "a refused eviction removed the copy");

        // Lowering the grace time passes it, however slow the machine was until here.
        host.api.merge(&CLASS.at("", &class), &json!({"spec": {"drain": {"unreachableGraceSeconds": 1}}})).await?;
        eventually("the mirror lets one pod go", async || Ok(evict(&pods[0]).await?)).await?;
        // The second try is past any grace time that the first one started.
        for _ in 0..2 {
            refusal(evict(&pods[1]).await, 429)?;
        }
        let without_mirror = async {
            force_on_mirror(&host, &mirror, &["delete"]).await?;
            let message = refusal(evict(&pods[1]).await, 429)?;
            ensure!(message.contains("no mirror"), "{message}");
            Ok(())
        };
        while_frozen(&tenant.syncer_pod().await?, "syncer", without_mirror).await?;
        ensure!(copy_stays(&tenant, &pods[1]).await?, "the last copy is leaving");
        anyhow::Ok(())
    };
    while_frozen(&host.get(&tenant.control_plane_address()).await?, "kube-apiserver", Box::pin(outage)).await?;

    for gone in [&free, &pods[0]] {
        tenant.until_gone(&POD.of(gone)).await?;
    }
    until_allows(&tenant, &space, 1).await?;
    // The thawed API server finds the requests that were given up on, and must not evict by them.
    ensure_untouched(&tenant, &pods[1]).await
}

/// With the syncer stopped the mirrors are as stale as they can be, in both directions.
#[tokio::test]
async fn while_the_syncer_is_away_the_tenants_budgets_still_decide() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("stale").await?;
    let (first, second, late) = tokio::try_join!(
        space.run("first", labelled(APP)),
        space.run("second", labelled(APP)),
        space.run("late", labelled("late")),
    )?;
    protect(&space, json!({"minAvailable": 2})).await?;
    let mirror = PDB.of(&until_allows(&tenant, &space, 0).await?);

    let outage = async {
        let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "late"}}});
        let unmirrored = space.create(PDB, "unmirrored", json!({"spec": spec})).await?;
        ensure_refused(&tenant, &late).await?;
        ensure!(tenant.host.api.get(&tenant.copy_address(PDB, &unmirrored)).await?.is_none(), "the syncer runs");

        space.merge(PDB, GUARD, json!({"spec": {"minAvailable": 1}})).await?;
        space.until(PDB, GUARD, |budget| allows(budget, 1)).await?;
        ensure!(allows(&tenant.host.get(&mirror).await?, 0), "the mirror has opened");
        ensure_evicted(&tenant, &first).await?;
        ensure_refused(&tenant, &second).await?;

        let without_api = async {
            let message = refusal(evict_copy(&tenant, &late, json!({})).await, 429)?;
            ensure!(message.contains("the host does not know of"), "{message}");
            Ok(())
        };
        while_frozen(&tenant.host.get(&tenant.control_plane_address()).await?, "kube-apiserver", without_api).await
    };
    while_frozen(&tenant.syncer_pod().await?, "syncer", Box::pin(outage)).await?;

    tenant.until_gone(&POD.of(&first)).await?;
    until_allows(&tenant, &space, 0).await?;
    tenant.until_ready().await?;
    Ok(())
}

#[tokio::test]
async fn while_the_operator_is_away_the_mirrors_guard_and_other_pods_are_unaffected() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let host = &tenant.host;
    let (space, on_host) = (tenant.space("alone").await?, host.space("alone").await?);
    let stranger = on_host.run("stranger", labelled(APP)).await?;
    let pods = deploy_gated(&space, 2).await?;
    protect(&space, json!({"maxUnavailable": 1})).await?;
    until_allows(&tenant, &space, 1).await?;

    let operator = DEPLOYMENT.at(OPERATOR_NAMESPACE, "sublet");
    let running = host.get(&operator).await?.pick(&["spec.replicas"]);
    let healthy = host.healthy().await?;
    let outage = async {
        host.api.merge(&operator, &json!({"spec": {"replicas": 0}})).await?;
        eventually("the operator has stopped", async || {
            let labels = Filter::labels("app.kubernetes.io/component=operator");
            let replicas = host.api.list(POD, OPERATOR_NAMESPACE, labels).await?;
            ensure!(replicas.is_empty(), "{} replicas are left", replicas.len());
            Ok(())
        })
        .await?;
        host.evict(&stranger, json!({})).await.context("a pod of the host's own was held")?;

        evict_copy(&tenant, &pods[0], json!({})).await?;
        ensure_refused(&tenant, &pods[1]).await?;
        tenant.until_gone(&POD.of(&pods[0])).await?;
        until_allows(&tenant, &space, 0).await?;
        ensure_refused(&tenant, &pods[1]).await?;

        make_ready(&space, 2).await?;
        until_allows(&tenant, &space, 1).await?;
        evict_copy(&tenant, &pods[1], json!({})).await?;
        tenant.until_gone(&POD.of(&pods[1])).await
    };
    let result = Box::pin(outage).await;
    host.api.merge(&operator, &running).await?;
    result.and(host.until_recovered(&healthy).await)
}
