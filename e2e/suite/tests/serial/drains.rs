//! `kubectl drain`, and the other ways in which a node is cleared.

use sublet_e2e::disruption::{
    APP, APP_LABEL, GUARD, Watcher, ensure_refused, ensure_untouched, idle, lingering, pinned, protect, stays,
    until_allows, until_disrupted,
};
use sublet_e2e::nodes::{NODES, Restore};
use sublet_e2e::prelude::*;
use sublet_e2e::rolling_drain;

const DRAINED: &str = NODES[2];
const OPERATOR: &str = "app.kubernetes.io/component=operator";

/// The flag that keeps a drain to one test's pods, which saves moving every control plane on the node.
fn only(space: &Space) -> String {
    format!("--pod-selector={}={}", names::NAMESPACE, space.name)
}

/// The exit code of `sublet drain-check`, and what it prints.
async fn drain_check(host: &Cluster, arguments: &[&str]) -> Result<(Option<i32>, String)> {
    let output = host.command("sublet").arg("drain-check").args(arguments).output().await?;
    Ok((output.status.code(), String::from_utf8(output.stdout)?))
}

async fn until_drain_check_names(tenant: &Tenant, pod: &Value) -> Result<()> {
    let (cluster, name) = (tenant.address.key.to_string(), Key::of(pod).to_string());
    eventually("drain-check names the pod", async || {
        let (code, output) = drain_check(&tenant.host, &[DRAINED, "-o", "json"]).await?;
        let blockers: Vec<Value> = serde_json::from_str(&output)?;
        let ours = blockers.iter().find(|blocker| blocker["pod"] == name).with_context(|| output.clone())?;
        ensure!(code == Some(1), "it exits with {code:?}");
        ensure!(ours["cluster"] == cluster && ours["reason"] == "Budget", "it says {ours}");
        ensure!(ours.text("message").contains(GUARD), "it says {ours}");
        Ok(())
    })
    .await?;
    let (code, output) = drain_check(&tenant.host, &[DRAINED]).await?;
    let complete = [cluster.as_str(), pod.name(), GUARD].into_iter().all(|part| output.contains(part));
    ensure!(code == Some(1) && complete, "drain-check exits with {code:?} and prints: {output}");
    Ok(())
}

/// Whether an operator replica's metrics count a hold by a budget.
async fn metrics_show_a_hold(host: &Cluster) -> Result<bool> {
    for replica in host.api.list(POD, OPERATOR_NAMESPACE, Filter::labels(OPERATOR)).await? {
        let metrics = host.api.get_path(&format!("{}:8080/proxy/metrics", POD.of(&replica).path())).await?;
        let series = |line: &str| line.starts_with("sublet_drain_holds{") && line.contains(r#"reason="Budget""#);
        if metrics.text("").lines().any(|line| series(line) && !line.ends_with(" 0")) {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn until_metrics_show_a_hold(host: &Cluster, wanted: bool) -> Result<()> {
    eventually(&format!("it is {wanted} that the metrics show a hold"), async || {
        ensure!(metrics_show_a_hold(host).await? == wanted, "it is not");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_closed_budget_holds_a_drain_visibly_until_it_is_loosened() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let (host, space) = (&tenant.host, tenant.space("held").await?);
    let _restore = Restore::new(host);
    host.cordon_all_but(DRAINED, true).await?;
    let pods = space.deploy(APP, 2, idle(&json!({}))).await?;
    host.cordon_all_but(DRAINED, false).await?;
    protect(&space, json!({"minAvailable": 2})).await?;
    until_allows(&tenant, &space, 0).await?;
    until_drain_check_names(&tenant, &pods[0]).await?;

    let (node, name) = (NODE.at("", DRAINED), Key::of(&pods[0]).to_string());
    let hold = |cluster: &Value| cluster.items("status.drainHolds").iter().find(|hold| hold["pod"] == name).cloned();
    let loosen = async {
        tenant.until(&node, "shows as cordoned", |node| node.is("spec.unschedulable")).await?;
        let cluster = host.until(&tenant.address, "shows the hold", |cluster| hold(cluster).is_some()).await?;
        let shown = hold(&cluster).unwrap_or_default();
        ensure!(shown["node"] == DRAINED && shown["reason"] == "Budget", "the hold is {shown}");
        ensure!(shown.text("message").contains(GUARD) && !shown.has("deadline"), "the hold is {shown}");
        until_metrics_show_a_hold(host, true).await?;
        for pod in &pods {
            ensure_refused(&tenant, pod).await?;
        }
        space.merge(PDB, GUARD, json!({"spec": {"minAvailable": 0}})).await
    };
    let selector = only(&space);
    let flags = [selector.as_str()];
    tokio::try_join!(host.drain(DRAINED, &flags), Box::pin(loosen))?;

    for replacement in space.ready_pods(APP_LABEL, 2).await? {
        assert_ne!(replacement.text("spec.nodeName"), DRAINED);
    }
    host.until(&tenant.address, "shows no hold", |cluster| hold(cluster).is_none()).await?;
    until_metrics_show_a_hold(host, false).await?;
    eventually("drain-check finds nothing", async || {
        let (code, output) = drain_check(host, &[DRAINED]).await?;
        ensure!(code == Some(0), "it exits with {code:?} and prints: {output}");
        Ok(())
    })
    .await?;
    host.cordon(DRAINED, false).await?;
    tenant.until(&node, "shows as schedulable", |node| !node.is("spec.unschedulable")).await?;
    Ok(())
}

#[tokio::test]
async fn a_drain_needs_just_the_flags_that_a_plain_cluster_needs() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let (host, space) = (&tenant.host, tenant.space("flags").await?);
    let _restore = Restore::new(host);
    // A pod with a subdomain is the one to which Sublet adds a volume.
    space.create(SERVICE, "stateful", json!({"spec": {"clusterIP": "None", "selector": {"app": "stateful"}}})).await?;
    let kinds =
        [(DEPLOYMENT, "stateless"), (STATEFUL_SET, "stateful"), (DAEMON_SET, "daemon"), (DEPLOYMENT, "scratch")];
    for (kind, name) in kinds {
        let mut spec = json!({"selector": {"matchLabels": {"app": name}}, "template": pinned(name, DRAINED)});
        match name {
            "stateful" => spec.set("serviceName", name),
            "scratch" => spec.set("template.spec.volumes", json!([{"name": "scratch", "emptyDir": {}}])),
            _ => {}
        }
        space.create(kind, name, json!({"spec": spec})).await?;
    }
    let bare = space.run("bare", pinned("bare", DRAINED)).await?;
    let managed = space.ready_pods("app in (stateless,stateful)", 2).await?;
    let daemon = space.ready_pods("app=daemon", 1).await?.remove(0);
    let scratch = space.ready_pods("app=scratch", 1).await?.remove(0);

    for (app, flag) in [("bare", "--force"), ("scratch", "--delete-emptydir-data")] {
        let error = host.drain(DRAINED, &[&format!("{},app={app}", only(&space))]).await.unwrap_err().to_string();
        assert!(error.contains(flag), "{error}");
    }

    let rest = format!("{},app notin (bare,scratch)", only(&space));
    host.drain(DRAINED, &[&rest, "--dry-run=server"]).await?;
    for pod in managed.iter().chain([&bare, &scratch]) {
        ensure_untouched(&tenant, pod).await?;
    }
    host.drain(DRAINED, &[&rest]).await?;
    for pod in &managed {
        assert!(!stays(&tenant, pod).await?, "{} stays", pod.name());
    }

    host.drain(DRAINED, &[&only(&space), "--force", "--delete-emptydir-data"]).await?;
    assert!(!stays(&tenant, &scratch).await?);
    tenant.until_gone(&POD.of(&bare)).await?;
    host.until_gone(&tenant.copy_address(POD, &bare)).await?;
    ensure_untouched(&tenant, &daemon).await?;
    assert_eq!(space.list(POD, "app=daemon").await?.len(), 1);
    Ok(())
}

#[tokio::test]
async fn a_tenants_own_drain_moves_its_pods_and_leaves_the_host_node_open() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("inside").await?;
    let _restore = Restore::new(&tenant);
    // With this preference, only the tenant's cordon keeps the host's scheduler from putting the pod straight back.
    let here = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [DRAINED]}]});
    let affinity = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": here}]});
    let first = space.deploy(&space.name, 1, idle(&json!({"spec": {"affinity": {"nodeAffinity": affinity}}}))).await?;
    assert_eq!(first[0].text("spec.nodeName"), DRAINED);

    let labels = format!("app={}", space.name);
    tenant.drain(DRAINED, &["--pod-selector", &labels]).await?;
    assert_ne!(space.ready_pods(&labels, 1).await?[0].text("spec.nodeName"), DRAINED);
    assert!(!tenant.host.get(&NODE.at("", DRAINED)).await?.is("spec.unschedulable"));
    Ok(())
}

#[tokio::test]
async fn a_pod_removed_by_a_no_execute_taint_is_told_why() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let (host, space) = (&tenant.host, tenant.space("tainted").await?);
    // The taint removes every pod from the node, and these two are needed to see it happen.
    let needed = [host.get(&tenant.control_plane_address()).await?, tenant.syncer_pod().await?];
    let node = NODES.into_iter().find(|node| needed.iter().all(|pod| pod.text("spec.nodeName") != *node)).unwrap();
    let mut fields = lingering();
    fields.set("spec.nodeSelector", json!({"kubernetes.io/hostname": node}));
    let victim = space.run("victim", fields).await?;

    let healthy = host.healthy().await?;
    let restore = Restore::new(host);
    host.kubectl(&["taint", "node", node, "e2e.sublet.test/failing:NoExecute"]).await?;
    until_disrupted(&tenant, &space, &victim, "DeletionByTaintManager").await?;
    drop(restore);
    host.until_recovered(&healthy).await
}

/// Deletes the operator's pods on other nodes, which are cordoned, and waits until those that run are on this one.
async fn gather_the_operator(host: &Cluster) -> Result<()> {
    eventually(&format!("the operator runs on {DRAINED} alone"), async || {
        let pods = host.api.list(POD, OPERATOR_NAMESPACE, Filter::labels(OPERATOR)).await?;
        let elsewhere: Vec<_> = pods.iter().filter(|pod| !["", DRAINED].contains(&pod.text("spec.nodeName"))).collect();
        for pod in elsewhere.iter().filter(|pod| !pod.is_terminating()) {
            host.api.delete(&POD.of(pod), pod.uid(), None).await?;
        }
        ensure!(elsewhere.is_empty(), "{} replicas are elsewhere", elsewhere.len());
        ensure!(pods.iter().any(|pod| pod.is_condition_true("Ready")), "no replica is Ready");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_node_with_the_operator_a_whole_tenant_and_its_volume_drains_within_budget() -> Result<()> {
    let host = Cluster::host().await?;
    host.until_drainable().await?;
    let healthy = host.healthy().await?;
    let _restore = Restore::new(&host);
    host.cordon_all_but(DRAINED, true).await?;
    gather_the_operator(&host).await?;
    let tenant = Tenant::own("crowded", json!({"controlPlane": {"storage": {"storageClassName": "late"}}})).await?;
    let space = tenant.space("crowded").await?;
    let mut crowd = space.deploy(APP, 2, idle(&json!({}))).await?;
    protect(&space, json!({"maxUnavailable": 1})).await?;
    until_allows(&tenant, &space, 1).await?;
    crowd.extend([host.get(&tenant.control_plane_address()).await?, tenant.syncer_pod().await?]);
    for pod in &crowd {
        assert_eq!(pod.text("spec.nodeName"), DRAINED, "for {}", pod.name());
    }
    host.cordon_all_but(DRAINED, false).await?;

    let watcher = Watcher::new(&tenant, &space);
    let drain_and_return = async {
        host.drain(DRAINED, &[]).await?;
        // Its volume is on the drained node, so the control plane waits for that node to come back.
        tenant.until_condition("ControlPlaneReady", "Unschedulable").await?;
        host.cordon(DRAINED, false).await?;
        tenant.until_ready().await?;
        space.ready_pods(APP_LABEL, 2).await
    };
    watcher.during(Box::pin(drain_and_return)).await?;
    assert_eq!((watcher.fewest_healthy(), watcher.departures()), (1, 2));
    tenant.until_condition("StoreIntact", "Intact").await?;
    host.until_recovered(&healthy).await
}

/// The second round meets pods and control planes that the first has only just moved.
#[tokio::test]
async fn draining_every_node_twice_breaks_no_budget_and_fails_no_request() -> Result<()> {
    const ROUNDS: usize = 2;
    let host = Cluster::host().await?;
    let report = Box::pin(rolling_drain::run(&host, ROUNDS, |step| println!("{step}"))).await?;
    println!("{report}");
    assert!(report.is_clean());
    // Nothing would be harmed either if nothing had happened.
    assert_eq!((report.drains.len(), report.workloads.len()), (ROUNDS * NODES.len(), 3));
    assert!(report.workloads.iter().all(|outcome| outcome.moves >= outcome.replicas));
    assert!(report.closures > 0 && report.requests > 0);
    Ok(())
}
