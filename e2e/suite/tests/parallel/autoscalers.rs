//! The objects that Karpenter and the cluster autoscaler read. `cargo xtask interop programs` runs Karpenter itself.

use sublet_e2e::disruption::{APP, APP_LABEL, GUARD, idle, pinned, protect, until_allows};
use sublet_e2e::nodes::NODES;
use sublet_e2e::prelude::*;

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

/// The copy of a pod that is too big to run, made by a controller of this kind or, for [`POD`], by none.
async fn copy_of(tenant: &Tenant, space: &Space, kind: Resource, name: &str, mut changes: Value) -> Result<Value> {
    changes.set("container.resources.requests.cpu", "1000");
    changes.set_label("app", name);
    let mut template = idle(&changes);
    let fields = match kind.kind {
        "Pod" => template,
        "Job" => {
            template.set("spec.restartPolicy", "Never");
            json!({"spec": {"template": template}})
        }
        _ => json!({"spec": {"selector": {"matchLabels": {"app": name}}, "template": template}}),
    };
    space.create(kind, name, fields).await?;
    let find = async || space.list(POD, &format!("app={name}")).await?.pop().context("it has none");
    tenant.copy(POD, &eventually(&format!("{name} has a pod"), find).await?).await
}

fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

#[tokio::test]
async fn only_pods_that_a_plain_cluster_would_move_are_marked_safe_to_evict() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("movable").await?;
    for (kind, name) in [(DEPLOYMENT, "stateless"), (STATEFUL_SET, "stateful"), (JOB, "batch")] {
        let copy = copy_of(&tenant, &space, kind, name, json!({})).await?;
        assert_eq!(copy.annotation(SAFE_TO_EVICT), Some("true"), "for {name}");
        let owner = copy.controller().context("the copy has no controller")?;
        assert_eq!((owner.text("kind"), owner.text("name")), ("Namespace", tenant.id.as_str()));
        assert!(!owner.is("blockOwnerDeletion"));
    }

    let bare = copy_of(&tenant, &space, POD, "bare", json!({})).await?;
    assert_eq!(bare.controller(), None);
    assert_ne!(bare.annotation(SAFE_TO_EVICT), Some("true"));

    let volume = json!({"spec": {"volumes": [{"name": "scratch", "emptyDir": {}}]}});
    let scratch = copy_of(&tenant, &space, DEPLOYMENT, "scratch", volume).await?;
    assert_ne!(scratch.annotation(SAFE_TO_EVICT), Some("true"));
    Ok(())
}

#[tokio::test]
async fn the_tenants_own_annotations_win() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("annotated").await?;
    let cases = [
        (DEPLOYMENT, "unsafe", SAFE_TO_EVICT, "false"),
        (POD, "safe", SAFE_TO_EVICT, "true"),
        (DEPLOYMENT, "undisturbed", DO_NOT_DISRUPT, "true"),
    ];
    for (kind, name, key, value) in cases {
        let copy = copy_of(&tenant, &space, kind, name, annotated(key, value)).await?;
        assert_eq!(copy.annotation(key), Some(value), "for {name}");
    }

    // Operators set these on a live pod, while it leads or holds a session.
    let edited = space.merge(POD, "safe", annotated(SAFE_TO_EVICT, "false")).await?;
    let follows = |copy: &Value| copy.annotation(SAFE_TO_EVICT) == Some("false");
    tenant.host.until(&tenant.copy_address(POD, &edited), "follows the edit", follows).await?;
    Ok(())
}

/// The autoscaler skips its own check of budgets for a pod that is marked safe.
#[tokio::test]
async fn a_pod_is_marked_safe_to_evict_only_while_its_budget_is_open() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("closing").await?;
    let only = space.deploy(APP, 1, idle(&json!({}))).await?.remove(0);
    let address = tenant.copy_address(POD, &only);
    let safe = |copy: &Value| copy.annotation(SAFE_TO_EVICT) == Some("true");
    let first = tenant.host.until(&address, "is marked safe", safe).await?;

    protect(&space, json!({"maxUnavailable": 0})).await?;
    until_allows(&tenant, &space, 0).await?;
    tenant.host.until(&address, "is not marked safe", |copy| !safe(copy)).await?;

    space.merge(PDB, GUARD, json!({"spec": {"maxUnavailable": 1}})).await?;
    until_allows(&tenant, &space, 1).await?;
    let last = tenant.host.until(&address, "is marked safe again", safe).await?;
    assert_eq!(last.uid(), first.uid());
    Ok(())
}

/// Both autoscalers call a node empty when a DaemonSet owns each of its pods.
#[tokio::test]
async fn a_tenants_daemon_pod_does_not_keep_a_node_alive() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("daemon").await?;
    let spec = json!({"selector": {"matchLabels": {"app": APP}}, "template": pinned(APP, NODES[1])});
    space.create(DAEMON_SET, APP, json!({"spec": spec})).await?;
    let daemon = space.ready_pods(APP_LABEL, 1).await?.remove(0);
    let copy = tenant.copy(POD, &daemon).await?;
    let placeholder = tenant.host.get(&DAEMON_SET.at(&tenant.id, names::DAEMON_OWNER)).await?;
    assert_eq!(placeholder.int("status.desiredNumberScheduled").unwrap_or_default(), 0);

    // The host's DaemonSet controller disowns or deletes pods that it does not expect.
    throughout(Duration::from_secs(2), "the placeholder controls the copy", async || {
        let now = tenant.host.get(&POD.of(&copy)).await?;
        ensure!(now.uid() == copy.uid() && !now.is_terminating(), "the copy was deleted");
        let owner = now.controller().context("the copy has no controller")?;
        let daemon_set = owner.text("apiVersion") == "apps/v1" && owner.text("kind") == "DaemonSet";
        ensure!(daemon_set && owner.text("uid") == placeholder.uid(), "its controller is {owner}");
        Ok(())
    })
    .await
}
