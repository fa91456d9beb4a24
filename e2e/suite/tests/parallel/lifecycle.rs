//! A VirtualCluster's settings, status and changes.

use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use sublet_e2e::metrics::{scrape, sum};
use sublet_e2e::prelude::*;

use crate::gateway::{HTTP_ROUTE, define_routes, own_route};
use crate::support::{ENFORCE, GATEWAY, oversized, owned_by, second_tenant};

#[tokio::test]
async fn a_ready_tenant_reports_as_kstatus_expects() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let Key { namespace, name } = &tenant.address.key;
    let cluster = tenant.until_ready().await?;
    for concern in ["ControlPlaneReady", "SyncerReady", "DNSReady", "StoreIntact"] {
        assert!(cluster.is_condition_true(concern), "{concern}: {}", cluster["status"]);
    }
    assert!(
        !cluster.is_condition_true("Reconciling") && !cluster.is_condition_true("Stalled"),
        "{}",
        cluster["status"]
    );
    assert_eq!(cluster.text("status.kubeconfigSecret"), format!("{name}-kubeconfig"));
    assert_eq!(cluster.text("status.workloadNamespace"), tenant.id);
    assert!(cluster.text("status.endpoint").starts_with(&format!("https://{name}.{namespace}.svc")));

    let served = tenant.api.get_path("/version").await?;
    let version = served.text("gitVersion").trim_start_matches('v');
    assert!(version.starts_with(cluster.text("status.version").trim_start_matches('v')), "{served}");
    let table = tenant.host.kubectl(&["get", "vc", "--namespace", namespace, name, "--no-headers"]).await?;
    let columns: Vec<_> = table.split_whitespace().take(4).collect();
    assert_eq!(columns, [name.as_str(), "True", "Ready", cluster.text("status.version")]);
    Ok(())
}

#[tokio::test]
async fn a_syncer_exports_its_writes_its_queue_and_its_delay() -> Result<()> {
    let tenant = Tenant::shared().await?;
    tenant.until_syncing().await?;
    let text = scrape(&tenant.host, &tenant.syncer_pod().await?).await?;
    assert!(sum(&text, "sublet_syncer_writes_total", r#"kind="Pod""#) > 0.0, "{text}");
    assert!(sum(&text, "sublet_syncer_writes_total", r#"side="host""#) > 0.0, "{text}");
    assert!(sum(&text, "sublet_syncer_delay_seconds_count", r#"kind="Pod""#) > 0.0, "{text}");
    assert!(text.contains("\nsublet_syncer_queue_depth"), "{text}");
    Ok(())
}

/// How long this takes is for the benchmark to say.
#[tokio::test]
#[ignore = "long"]
async fn bursts_of_pods_come_and_go_while_another_tenant_is_served() -> Result<()> {
    const BURST: usize = 100;
    let (tenant, quiet) = tokio::try_join!(Tenant::shared(), second_tenant())?;
    let space = tenant.space("burst").await?;
    let names: Vec<_> = (0..BURST).map(|index| format!("burst-{index}")).collect();
    for _ in 0..2 {
        let creations = stream::iter(&names).map(|name| space.create(POD, name, oversized(json!({}))));
        let burst = creations.buffer_unordered(8).try_collect::<Vec<_>>();
        tokio::try_join!(Box::pin(burst), Box::pin(quiet.until_syncing()))?;
        eventually("every pod has the verdict of the host's scheduler", async || {
            let pods = Value::from(space.list(POD, "").await?);
            let reasons = pods.each("[].status.conditions[].reason");
            ensure!(reasons == ["Unschedulable"; BURST], "they have {reasons:?}");
            Ok(())
        })
        .await?;

        tenant.api.call(Method::DELETE, &POD.path(&space.name), "application/json", &json!({})).await?;
        eventually("the copies are gone", async || {
            let left = tenant.copied_workloads(&space.name).await?.len();
            ensure!(left == 0, "{left} are left");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn what_a_changed_spec_no_longer_wants_is_pruned() -> Result<()> {
    let home = Cluster::host().await?.space("prune").await?;
    let address = home.unschedulable_tenant("dev", json!({})).await?;
    home.cluster.until_reason(&address, "ControlPlaneReady", "Unschedulable").await?;
    let parts = async || -> Result<Value> {
        let (files, keys) = (home.get(CONFIG_MAP, "dev-config").await?, home.get(SECRET, "dev-pki").await?);
        let entries: Vec<_> = files.entries("data").chain(keys.entries("data")).map(|(key, _)| key).collect();
        Ok(json!([entries, home.get(STATEFUL_SET, "dev").await?.at("spec.template.spec")]))
    };
    let before = parts().await?;
    // The pod is never Ready, so a StatefulSet's ordered update would not replace it.
    let has_scheduler = |pod: &Value| pod.each("spec.containers[].name").iter().any(|name| **name == "kube-scheduler");

    home.merge(VIRTUAL_CLUSTER, "dev", json!({"spec": {"nodes": {"ownNodes": true}}})).await?;
    home.until(POD, "dev-0", has_scheduler).await?;

    home.merge(VIRTUAL_CLUSTER, "dev", json!({"spec": {"nodes": {"ownNodes": null}}})).await?;
    home.until(POD, "dev-0", |pod| !has_scheduler(pod)).await?;
    eventually("nothing of the scheduler is left", async || {
        let after = parts().await?;
        ensure!(after == before, "{before} became {after}");
        Ok(())
    })
    .await
}

/// The steps share one tenant, because a new one is the costliest thing in the suite.
#[tokio::test]
#[ignore = "long"]
async fn a_running_tenant_follows_its_spec_and_its_class() -> Result<()> {
    let host = Cluster::host().await?;
    let home = host.space("settings").await?;
    let priority = json!({"metadata": owned_by(&home).await?, "value": 0, "preemptionPolicy": "Never"});
    host.create(&PRIORITY_CLASS.at("", &home.name), priority).await?;
    let granted = json!({"allowedPriorityClasses": [home.name], "allowedTaints": ["e2e.sublet.test/tolerated"]});
    let network = json!({"gateways": [{"namespace": GATEWAY.0, "name": GATEWAY.1}]});
    let class =
        host.class(json!({"priorityClasses": [home.name], "controlPlane": granted, "network": network})).await?;
    let spec = json!({
        "className": class,
        "nodes": {"selector": "topology.kubernetes.io/zone in (a,b)"},
        "controlPlane": {
            "storage": {"size": "1Gi", "storageClassName": "late"},
            "resources": {"etcd": {"requests": {"cpu": "17m"}, "limits": {"memory": "777Mi"}}},
            "priorityClassName": home.name,
            "nodeSelector": "topology.kubernetes.io/zone=b",
            "tolerations": [{"key": "e2e.sublet.test/tolerated", "operator": "Exists"}],
            "featureGates": {"PodDeletionCost": false},
        },
    });
    home.create(VIRTUAL_CLUSTER, "dev", json!({"spec": spec})).await?;
    let tenant = Tenant::open(&host, &home.at(VIRTUAL_CLUSTER, "dev")).await?;
    tenant.until_ready().await?;
    let space = tenant.space("app").await?;
    tokio::try_join!(Box::pin(space.run_with_claim("keeper")), Box::pin(define_routes(&tenant)))?;
    let (workloads, control_plane) = (tenant.workloads(&space.name).await?, host.identities(&home.name, "").await?);

    settings_reach_the_control_plane(&tenant, &home).await?;
    a_syncer_setting_takes_effect(&tenant).await?;
    a_new_default_version_changes_nothing(&tenant, &class).await?;
    a_pause_holds_back_repairs_and_copies(&tenant, &home).await?;
    drift_is_repaired(&tenant, &home).await?;
    assert_eq!(host.identities(&home.name, "").await?, control_plane, "the control plane restarted");

    // The Service may come back with another address, so the tenant is opened again.
    host.delete_until_replaced(&home.at(SERVICE, "dev")).await?;
    let reopened = Tenant::open(&host, &tenant.address).await?;
    reopened.until_syncing().await?;
    reopened.until_ready().await?;
    assert_eq!(eventually("the tenant answers", async || reopened.workloads(&space.name).await).await?, workloads);
    Ok(())
}

async fn settings_reach_the_control_plane(tenant: &Tenant, home: &Space) -> Result<()> {
    let pod = home.get(POD, "dev-0").await?;
    ensure!(pod.text("spec.nodeName") == "node2");
    ensure!(pod.text("spec.priorityClassName") == home.name);
    ensure!(pod.items("spec.tolerations").iter().any(|toleration| toleration["key"] == "e2e.sublet.test/tolerated"));
    let containers = [pod.items("spec.initContainers"), pod.items("spec.containers")].concat();
    let etcd = containers.iter().find(|container| container["name"] == "etcd").context("there is no etcd")?;
    ensure!(etcd.text("resources.requests.cpu") == "17m" && etcd.text("resources.limits.memory") == "777Mi", "{etcd}");

    let claim = home.get(PVC, "data-dev-0").await?;
    ensure!(claim.text("spec.storageClassName") == "late");
    ensure!(claim.text("spec.resources.requests.storage") == "1Gi");

    let metrics = tenant.api.get_path("/metrics").await?;
    let gate = r#"kubernetes_feature_enabled{name="PodDeletionCost""#;
    let line = metrics.text("").lines().find(|line| line.starts_with(gate)).context("the gate is unknown")?;
    ensure!(line.ends_with(" 0"), "{line}");
    Ok(())
}

async fn a_syncer_setting_takes_effect(tenant: &Tenant) -> Result<()> {
    let unselected = NODE.at("", "node3");
    ensure!(tenant.api.get(&unselected).await?.is_none(), "a node outside the selector is shown");
    let edited = tenant.edit(json!({"nodes": {"selector": null}})).await?;
    ensure!(tenant.until_ready().await?.at("status.observedGeneration") == edited.at("metadata.generation"));
    tenant.until(&unselected, "is shown", |_| true).await.map(drop)
}

async fn a_new_default_version_changes_nothing(tenant: &Tenant, class: &str) -> Result<()> {
    let before = tenant.until_ready().await?;
    let oldest = "1.32";
    ensure!(!before.text("status.version").starts_with(oldest));

    // The syncer's new resources show that the operator has seen the same edit of the class.
    let edit = json!({"defaultVersion": oldest, "sync": {"resources": {"requests": {"cpu": "13m"}}}});
    tenant.host.api.merge(&CLASS.at("", class), &json!({"spec": edit})).await?;
    eventually("the syncer has its new resources", async || {
        ensure!(tenant.syncer_pod().await?.each("spec.containers[].resources.requests.cpu") == ["13m"]);
        Ok(())
    })
    .await?;
    ensure!(tenant.until_ready().await?.text("status.version") == before.text("status.version"));
    Ok(())
}

async fn a_pause_holds_back_repairs_and_copies(tenant: &Tenant, home: &Space) -> Result<()> {
    // A route is planned only once its CRD is known to be shared, which a syncer that starts has yet to learn.
    let old_route = tenant.create(&HTTP_ROUTE.at("default", "old"), own_route()).await?;
    let published = HTTP_ROUTE.of(&tenant.copy(HTTP_ROUTE, &old_route).await?);
    tenant.edit(json!({"paused": true})).await?;
    tenant.until_condition("Ready", "Paused").await?;
    tenant.until_condition("SyncerReady", "Paused").await?;
    home.delete(SECRET, "dev-kubeconfig").await?;
    let waiting = tenant.create(&POD.at("default", "waiting"), pod("sleep 3600", json!({}))).await?;
    let new_route = tenant.create(&HTTP_ROUTE.at("default", "new"), own_route()).await?;
    tenant.api.delete(&HTTP_ROUTE.of(&old_route), old_route.uid(), None).await?;
    let held_back = [
        home.at(SECRET, "dev-kubeconfig"),
        tenant.copy_address(POD, &waiting),
        tenant.copy_address(HTTP_ROUTE, &new_route),
    ];
    throughout(Duration::from_secs(3), "nothing is written while paused", async || {
        for address in &held_back {
            ensure!(tenant.host.api.get(address).await?.is_none(), "{address} exists");
        }
        tenant.host.get(&published).await.map(drop)
    })
    .await?;

    tenant.edit(json!({"paused": false})).await?;
    home.until(SECRET, "dev-kubeconfig", |secret| secret.has("data.value")).await?;
    tenant.copy(POD, &waiting).await?;
    tenant.copy(HTTP_ROUTE, &new_route).await?;
    tenant.host.until_gone(&published).await?;
    tenant.until_ready().await.map(drop)
}

async fn drift_is_repaired(tenant: &Tenant, home: &Space) -> Result<()> {
    let host = &tenant.host;
    let workloads = NAMESPACE.at("", &tenant.id);
    host.api.merge(&workloads, &json!({"metadata": {"labels": {ENFORCE: null}}})).await?;
    host.until(&workloads, "enforces baseline again", |namespace| namespace.label(ENFORCE) == Some("baseline")).await?;

    let syncer = DEPLOYMENT.at(OPERATOR_NAMESPACE, &tenant.id);
    host.api.merge(&syncer, &json!({"spec": {"replicas": 0}})).await?;
    host.until(&syncer, "is scaled up again", |deployment| deployment.int("spec.replicas") == Some(1)).await?;

    for address in [home.at(CONFIG_MAP, "dev-config"), CLUSTER_ROLE_BINDING.at("", &tenant.id)] {
        host.delete_until_replaced(&address).await?;
    }
    let kept_in_tenant = [
        MUTATING_WEBHOOKS.at("", "sublet"),
        ADMISSION_POLICY.at("", "sublet-pods"),
        ADMISSION_POLICY_BINDING.at("", "sublet-pods"),
        DEPLOYMENT.at("kube-system", "coredns"),
    ];
    for address in &kept_in_tenant {
        tenant.delete_until_replaced(address).await?;
    }
    tenant.until_syncing().await?;
    tenant.until_ready().await.map(drop)
}
