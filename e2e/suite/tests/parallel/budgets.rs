//! The host's answer to an eviction is the tenant's, for every form of budget, and the mirror shows the same allowance.

use futures::future::{join_all, try_join_all};
use sublet_e2e::disruption::{
    APP, GUARD, allows, deploy_gated, ensure_evicted, ensure_refused, ensure_untouched, evict_copy, gated, idle,
    make_ready, protect, refusal, stays, until_allows, until_running,
};
use sublet_e2e::mirrors::force_on_mirror;
use sublet_e2e::prelude::*;

const HERD: Resource = Resource::new("budgets.e2e.sublet.test/v1", "Herd", "herds");

/// Runs this many pods of the workload, with no controller to replace them.
async fn run_pods(space: &Space, count: usize, changes: &Value) -> Result<Vec<Value>> {
    let names: Vec<_> = (0..count).map(|index| format!("pod-{index}")).collect();
    try_join_all(names.iter().map(|name| space.run(name, idle(changes)))).await
}

async fn edit(space: &Space, spec: Value) -> Result<Value> {
    space.merge(PDB, GUARD, json!({"spec": spec})).await
}

#[tokio::test]
async fn max_unavailable_allows_one_eviction_until_the_replacement_is_ready() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("budget").await?;
    let pods = deploy_gated(&space, 3).await?;
    protect(&space, json!({"maxUnavailable": 1})).await?;
    let mirror = until_allows(&tenant, &space, 1).await?;
    assert_eq!(mirror.int("spec.minAvailable"), Some(2));

    ensure_evicted(&tenant, &pods[0]).await?;
    let message = ensure_refused(&tenant, &pods[1]).await?;
    for name in [tenant.address.key.to_string().as_str(), space.name.as_str(), GUARD] {
        assert!(message.contains(name), "{name} is not named in: {message}");
    }

    until_running(&space, 3).await?;
    until_allows(&tenant, &space, 0).await?;
    ensure_refused(&tenant, &pods[1]).await?;

    make_ready(&space, 3).await?;
    until_allows(&tenant, &space, 1).await?;
    ensure_evicted(&tenant, &pods[1]).await
}

#[tokio::test]
async fn percentage_budgets_follow_the_scale_of_the_deployment() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("percent").await?;
    let pods = deploy_gated(&space, 3).await?;
    protect(&space, json!({"minAvailable": "50%"})).await?;
    until_allows(&tenant, &space, 1).await?;
    ensure_evicted(&tenant, &pods[0]).await?;
    ensure_refused(&tenant, &pods[1]).await?;

    space.merge(DEPLOYMENT, APP, json!({"spec": {"replicas": 4}})).await?;
    let pods = make_ready(&space, 4).await?;
    until_allows(&tenant, &space, 2).await?;

    // A percentage is rounded up, and here of the pods that are wanted, not of those that are Ready.
    edit(&space, json!({"minAvailable": null, "maxUnavailable": "51%"})).await?;
    until_allows(&tenant, &space, 3).await?;
    for pod in &pods[..3] {
        ensure_evicted(&tenant, pod).await?;
    }
    ensure_refused(&tenant, &pods[3]).await?;
    until_allows(&tenant, &space, 0).await?;
    Ok(())
}

#[tokio::test]
async fn a_custom_controller_is_counted_by_its_scale_subresource() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("scale").await?;
    let version = json!({
        "name": "v1",
        "served": true,
        "storage": true,
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
        "subresources": {"scale": {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}},
    });
    let naming = json!({"kind": HERD.kind, "plural": HERD.plural});
    let spec = json!({"group": HERD.group(), "scope": "Namespaced", "names": naming, "versions": [version]});
    let definition = DEFINITION.at("", &format!("{}.{}", HERD.plural, HERD.group()));
    tenant.api.apply(&definition, &definition.object(json!({"spec": spec}))).await?;
    let create = async || space.create(HERD, APP, json!({"spec": {"replicas": 2}})).await;
    let herd = eventually("the kind is served", create).await?;
    let owned = json!({"metadata": {"ownerReferences": [HERD.owner(APP, herd.uid(), true)]}});
    let pods = run_pods(&space, 2, &owned).await?;
    protect(&space, json!({"maxUnavailable": 1})).await?;

    // The controller manager learns of a new kind only every 30 s, and does not retry a budget unless it changes.
    eventually("the tenant can read the scale", async || {
        let nudge = json!({"metadata": {"annotations": {"e2e.sublet.test/nudge": unique("at")}}});
        let budget = space.merge(PDB, GUARD, nudge).await?;
        ensure!(allows(&budget, 1), "the budget has {}", budget["status"]);
        Ok(())
    })
    .await?;
    until_allows(&tenant, &space, 1).await?;
    ensure_evicted(&tenant, &pods[0]).await?;
    ensure_refused(&tenant, &pods[1]).await?;
    Ok(())
}

#[tokio::test]
async fn a_budget_that_cannot_be_computed_blocks_on_both_sides() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("unscaled").await?;
    let bare = space.run("bare", idle(&json!({}))).await?;
    // Bare pods have no scale, so this budget desires no healthy pod and still allows nothing.
    protect(&space, json!({"maxUnavailable": 1})).await?;
    space.until(PDB, GUARD, |budget| budget.int("status.currentHealthy") == Some(1)).await?;
    until_allows(&tenant, &space, 0).await?;
    ensure_refused(&tenant, &bare).await?;
    Ok(())
}

#[tokio::test]
async fn the_same_labels_in_other_namespaces_and_tenants_do_not_count() -> Result<()> {
    let (tenant, neighbour) = (Tenant::shared().await?, crate::support::second_tenant().await?);
    let (one, other) = (tenant.space("same").await?, tenant.space("same").await?);
    let abroad = neighbour.space_named(&one.name).await?;
    let plain = json!({});
    let (lone, pair, foreign) =
        tokio::try_join!(run_pods(&one, 1, &plain), run_pods(&other, 2, &plain), run_pods(&abroad, 1, &plain))?;

    protect(&one, json!({"minAvailable": 1})).await?;
    assert_eq!(until_allows(&tenant, &one, 0).await?.int("status.expectedPods"), Some(1));
    ensure_refused(&tenant, &lone[0]).await?;
    ensure_evicted(&neighbour, &foreign[0]).await?;

    protect(&other, json!({"minAvailable": 1})).await?;
    assert_eq!(until_allows(&tenant, &other, 1).await?.int("status.expectedPods"), Some(2));
    ensure_refused(&tenant, &lone[0]).await?;
    // The host checks its own budgets after a dry run, so this would fail if both mirrors selected the pod.
    evict_copy(&tenant, &pair[0], json!({"dryRun": ["All"]})).await?;
    ensure_evicted(&tenant, &pair[0]).await?;
    let message = ensure_refused(&tenant, &pair[1]).await?;
    assert!(message.contains(&other.name) && !message.contains(&one.name), "{message}");
    Ok(())
}

#[tokio::test]
async fn empty_and_negative_selectors_cover_their_own_namespace_only() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let (space, elsewhere) = (tenant.space("empty").await?, tenant.space("empty").await?);
    let plain = json!({});
    let (covered, free) = tokio::try_join!(run_pods(&space, 1, &plain), run_pods(&elsewhere, 2, &plain))?;
    let negative = json!({"matchExpressions": [{"key": "tier", "operator": "DoesNotExist"}]});

    for (selector, free) in [json!({}), negative].into_iter().zip(&free) {
        let budget = protect(&space, json!({"minAvailable": 1, "selector": selector})).await?;
        assert_eq!(until_allows(&tenant, &space, 0).await?.int("status.expectedPods"), Some(1));
        ensure_refused(&tenant, &covered[0]).await?;
        ensure_evicted(&tenant, free).await?;
        space.delete(PDB, GUARD).await?;
        tenant.host.until_gone(&tenant.copy_address(PDB, &budget)).await?;
    }

    // An absent selector, unlike an empty one, selects nothing.
    space.create(PDB, GUARD, json!({"spec": {"minAvailable": 1}})).await?;
    ensure_evicted(&tenant, &covered[0]).await
}

#[tokio::test]
async fn two_budgets_on_one_pod_fail_as_on_a_plain_cluster() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("double").await?;
    let twice = space.run("twice", idle(&json!({}))).await?;
    let first = protect(&space, json!({"minAvailable": 0})).await?;
    space.create(PDB, "second", first.pick(&["spec"])).await?;

    let in_tenant = refusal(tenant.evict(&twice, json!({})).await, 500)?;
    let on_host = refusal(evict_copy(&tenant, &twice, json!({})).await, 500)?;
    assert!(on_host.contains(&in_tenant), "the tenant says {in_tenant:?}, and the host {on_host:?}");
    ensure_untouched(&tenant, &twice).await
}

#[tokio::test]
async fn an_edited_policy_for_unhealthy_pods_takes_effect() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("unhealthy").await?;
    space.create(POD, "sick", gated()).await?;
    let sick = until_running(&space, 1).await?.remove(0);
    let budget = protect(&space, json!({"minAvailable": 1})).await?;
    until_allows(&tenant, &space, 0).await?;
    ensure_refused(&tenant, &sick).await?;

    edit(&space, json!({"unhealthyPodEvictionPolicy": "AlwaysAllow"})).await?;
    let edited = |mirror: &Value| mirror.text("spec.unhealthyPodEvictionPolicy") == "AlwaysAllow";
    tenant.host.until(&tenant.copy_address(PDB, &budget), "has the new policy", edited).await?;
    ensure_evicted(&tenant, &sick).await
}

#[tokio::test]
async fn a_budget_made_or_tightened_a_moment_ago_holds() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("tighten").await?;
    let only = space.run("only", idle(&json!({}))).await?;
    protect(&space, json!({"minAvailable": 1})).await?;
    ensure_refused(&tenant, &only).await?;
    for _ in 0..8 {
        edit(&space, json!({"minAvailable": 0})).await?;
        until_allows(&tenant, &space, 1).await?;
        edit(&space, json!({"minAvailable": 1})).await?;
        ensure_refused(&tenant, &only).await?;
    }
    Ok(())
}

#[tokio::test]
async fn evictions_racing_from_both_sides_spend_one_budget() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("race").await?;
    let mut pods = run_pods(&space, 5, &json!({})).await?;
    protect(&space, json!({"minAvailable": 5})).await?;

    // The host's way is longer, so a growing delay in the tenant lets each side arrive first.
    for delay in [0, 5, 15, 40].map(Duration::from_millis) {
        edit(&space, json!({"minAvailable": pods.len() - 1})).await?;
        until_allows(&tenant, &space, 1).await?;
        let ask = async |index: usize, pod: &Value| {
            if index.is_multiple_of(2) {
                return evict_copy(&tenant, pod, json!({})).await;
            }
            tokio::time::sleep(delay).await;
            tenant.evict(pod, json!({})).await
        };
        let answers = join_all(pods.iter().enumerate().map(|(index, pod)| ask(index, pod))).await;
        assert_eq!(answers.iter().filter(|answer| answer.is_ok()).count(), 1, "{answers:?}");

        for (pod, answer) in std::mem::take(&mut pods).into_iter().zip(answers) {
            if answer.is_ok() {
                assert!(!stays(&tenant, &pod).await?, "{} was granted and stays", pod.name());
            } else {
                refusal(answer, 429)?;
                ensure_untouched(&tenant, &pod).await?;
                pods.push(pod);
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn deleting_or_editing_a_mirror_leaves_the_budget_in_force() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("mirror").await?;
    let only = space.run("only", idle(&json!({}))).await?;
    let budget = protect(&space, json!({"minAvailable": 1})).await?;
    let mirror = until_allows(&tenant, &space, 0).await?;
    let (host, address) = (&tenant.host, PDB.of(&mirror));

    let loosen = json!({"spec": {"minAvailable": 0}});
    let unlabel = json!({"metadata": {"labels": {names::NAMESPACE: null}}});
    for refusal in [
        host.api.delete(&address, mirror.uid(), None).await.err(),
        host.api.merge(&address, &loosen).await.err(),
        host.api.merge(&address, &unlabel).await.err(),
    ] {
        ensure!(refusal.as_ref().is_some_and(|why| why.to_string().contains("maxHoldSeconds")), "{refusal:?}");
    }

    force_on_mirror(host, &address, &["delete"]).await?;
    ensure_refused(&tenant, &only).await?;
    host.until(&address, "is back", |now| now.uid() != mirror.uid()).await?;

    force_on_mirror(host, &address, &["patch", "--type=merge", "--patch", &loosen.to_string()]).await?;
    ensure_refused(&tenant, &only).await?;
    host.until(&address, "is put right", |now| now.int("spec.minAvailable") == Some(1)).await?;

    let now = space.get(PDB, GUARD).await?;
    assert_eq!((now.uid(), &now["spec"]), (budget.uid(), &budget["spec"]));
    Ok(())
}
