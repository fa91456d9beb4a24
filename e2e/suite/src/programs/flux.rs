//! Flux's source and kustomize controllers create a tenant, deploy into it, wake it and prune both, with the manual's YAML.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{DEPLOYMENT, NAMESPACE, POD, Resource, SECRET, SERVICE, VIRTUAL_CLUSTER};
use sublet_core::sleep::{ASLEEP, SLEEP_REQUESTED};
use sublet_runtime::api::Filter;

use crate::{Cluster, Space, Tenant, WEB, pod, throughout, unique, within};

const PAGE: &str = include_str!("../../../../docs/tenants/gitops.md");
const BUCKET: Resource = Resource::new("source.toolkit.fluxcd.io/v1", "Bucket", "buckets");
const KUSTOMIZATION: Resource = Resource::new("kustomize.toolkit.fluxcd.io/v1", "Kustomization", "kustomizations");
const TIMEOUT: Duration = Duration::from_mins(5);

// The manual's names and paths.
const SOURCE: &str = "fleet";
const TENANT: &str = "dev";
const CLUSTER: &str = "dev-cluster";
const APPS: &str = "dev-apps";
const CLUSTER_FILE: &str = "clusters/dev/cluster.yaml";
const APPS_FILE: &str = "apps/dev/web.yaml";

/// `loaded` has the directory of each controller's module, one to a line.
pub async fn run(loaded: &str) -> Result<()> {
    run_steps(loaded, false).await
}

/// [`run`], or only its steps that create the tenant and wake it.
pub async fn run_steps(loaded: &str, only_sleep: bool) -> Result<()> {
    let space = Cluster::host().await?.space("flux").await?;
    let outcome = Box::pin(scenario(&space, loaded, only_sleep)).await;
    let removed = uninstall(&space, loaded).await;
    outcome.and(removed)
}

async fn scenario(space: &Space, loaded: &str, only_sleep: bool) -> Result<()> {
    for module in loaded.lines() {
        install(space, module).await?;
    }
    serve_source(space).await?;
    space.ready_pods("app in (source-controller,kustomize-controller)", 2).await?;
    let tenant = create(space).await?;
    if only_sleep {
        return wake(space, &tenant).await;
    }
    change(space, &tenant).await?;
    reconcile_again(space, &tenant).await?;
    wake(space, &tenant).await?;
    prune(space, &tenant).await
}

/// Applies a module's own manifests, with the controller and its permissions confined to the namespace.
async fn install(space: &Space, module: &str) -> Result<()> {
    let host = &space.cluster;
    let crds = format!("--filename={module}/config/crd/bases");
    host.kubectl(&["apply", "--server-side", &crds]).await?;
    // kubectl fails on a CRD that has no conditions yet.
    let wait = ["wait", "--for=condition=Established", &crds];
    within(TIMEOUT, "the CRDs are established", async || host.kubectl(&wait).await).await?;
    for part in ["rbac", "manager"] {
        let manifests = host.kubectl(&["kustomize", &format!("{module}/config/{part}")]).await?;
        let manifests = manifests
            .replace("kind: ClusterRole", "kind: Role")
            .replace("kind: Role\n  name: cluster-admin", "kind: ClusterRole\n  name: cluster-admin")
            .replace("namespace: system", &format!("namespace: {}", space.name))
            .replace("--watch-all-namespaces", "--watch-all-namespaces=false");
        space.apply(&manifests).await?;
    }
    Ok(())
}

/// Flux's objects have finalizers, so they must go while the controllers run.
async fn uninstall(space: &Space, loaded: &str) -> Result<()> {
    let mut outcome = space.kubectl(&["delete", "kustomizations,buckets", "--all", "--timeout=2m"]).await.map(drop);
    for module in loaded.lines() {
        let crds = format!("--filename={module}/config/crd/bases");
        let deleted = space.cluster.kubectl(&["delete", "--ignore-not-found", "--timeout=1m", &crds]).await;
        outcome = outcome.and(deleted.map(drop));
    }
    outcome
}

/// A Bucket on rclone's S3 server. Its `.keep` files keep the Kustomizations' paths when the manifests are removed.
async fn serve_source(space: &Space) -> Result<()> {
    let script = "for path in /tmp/s3/fleet/clusters/dev /tmp/s3/fleet/apps/dev; do \
                  mkdir -p $path; echo > $path/.keep; done; exec /rclone serve s3 --config /dev/null --addr :9000 \
                  --auth-key user,secret --dir-cache-time 50ms /tmp/s3";
    let probe = json!({"tcpSocket": {"port": 9000}, "periodSeconds": 1});
    let container = json!({"image": "sublet.test/rclone:dev", "readinessProbe": probe});
    let server = space.run("s3", pod(script, json!({"container": container}))).await?;
    space.create(SECRET, "s3", json!({"stringData": {"accesskey": "user", "secretkey": "secret"}})).await?;
    let spec = json!({
        "endpoint": format!("{}:9000", server.text("status.podIP")),
        "insecure": true,
        "bucketName": SOURCE,
        "secretRef": {"name": "s3"},
        "interval": "2s",
    });
    space.create(BUCKET, SOURCE, json!({"spec": spec})).await.map(drop)
}

/// Replaces a file of the source in one step.
async fn publish(space: &Space, path: &str, objects: &[Value]) -> Result<()> {
    let content = objects.iter().map(Value::to_string).collect::<Vec<_>>().join("\n---\n");
    let script = format!("cat > /tmp/new && mv /tmp/new /tmp/s3/{SOURCE}/{path}");
    let exec = ["--namespace", &space.name, "exec", "--stdin", "s3", "--", "sh", "-c", &script];
    space.cluster.kubectl_with_input(&exec, &format!("---\n{content}\n")).await.map(drop)
}

/// The objects of one kind in the manual's section on Flux, moved to the namespace.
fn from_manual(space: &Space, resource: Resource) -> Result<Vec<Value>> {
    let section = PAGE.split("\n## ").find(|section| section.starts_with("Flux\n")).context("no section is on Flux")?;
    let mut objects = Vec::new();
    for block in section.split("```").filter_map(|part| part.strip_prefix("yaml\n")) {
        let documents: Vec<Value> = serde_saphyr::from_multiple(block)?;
        objects.extend(documents.into_iter().filter(|document| document["kind"] == resource.kind));
    }
    ensure!(!objects.is_empty(), "the manual's section on Flux has no {}", resource.kind);
    for object in &mut objects {
        object.set("metadata.namespace", space.name.as_str());
    }
    Ok(objects)
}

/// A Deployment whose pods serve `version`, and its Service.
fn workload(version: &str) -> [Value; 2] {
    let labels = json!({"app": "web"});
    let container = json!({"readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1}});
    let script = format!("echo {version} > /tmp/version; {WEB}");
    let template = pod(&script, json!({"metadata": {"labels": labels}, "container": container}));
    let deployment = json!({"spec": {"selector": {"matchLabels": labels}, "template": template}});
    let service = json!({"spec": {"selector": labels, "ports": [{"port": 80, "targetPort": 8080}]}});
    [DEPLOYMENT.at("default", "web").object(deployment), SERVICE.at("default", "web").object(service)]
}

/// Waits until the workload's Service answers one of the tenant's pods with `version`.
async fn until_served(tenant: &Tenant, version: &str) -> Result<()> {
    let fetch = ["--namespace=default", "exec", "deployment/web", "--", "timeout", "5", "wget", "-qO-", "web/version"];
    within(TIMEOUT, &format!("the Service serves {version}"), async || {
        let served = tenant.kubectl(&fetch).await?;
        ensure!(served.trim() == version, "it serves {served}");
        Ok(())
    })
    .await
}

/// Waits until the Bucket has an artifact other than `before`, and both Kustomizations are Ready with it.
async fn until_applied(space: &Space, before: &str) -> Result<()> {
    within(TIMEOUT, "both Kustomizations have applied the source", async || {
        let current = revision(space).await?;
        ensure!(current != before, "the Bucket has not changed");
        for name in [CLUSTER, APPS] {
            let kustomization = space.get(KUSTOMIZATION, name).await?;
            let applied = kustomization.text("status.lastAppliedRevision") == current;
            ensure!(applied && kustomization.is_condition_true("Ready"), "{name} has {}", kustomization["status"]);
        }
        Ok(())
    })
    .await
}

async fn revision(space: &Space) -> Result<String> {
    let bucket = space.until(BUCKET, SOURCE, |bucket| bucket.has("status.artifact.revision")).await?;
    Ok(bucket.text("status.artifact.revision").to_owned())
}

/// Changes a file of the source, and waits until Flux has fetched it. Returns the revision that it replaced.
async fn commit(space: &Space, path: &str, objects: &[Value]) -> Result<String> {
    let before = revision(space).await?;
    publish(space, path, objects).await?;
    space.until(BUCKET, SOURCE, |bucket| bucket.text("status.artifact.revision") != before).await?;
    Ok(before)
}

async fn create(space: &Space) -> Result<Tenant> {
    commit(space, CLUSTER_FILE, &from_manual(space, VIRTUAL_CLUSTER)?).await?;
    let before = commit(space, APPS_FILE, &workload("one")).await?;
    let began = Instant::now();
    for mut kustomization in from_manual(space, KUSTOMIZATION)? {
        kustomization.set("spec.sourceRef.kind", BUCKET.kind);
        space.apply(&kustomization.to_string()).await?;
    }
    let address = space.at(VIRTUAL_CLUSTER, TENANT);
    // The Kustomization is read first, so one that is Ready beside a tenant that is not was Ready too soon.
    let (mut waited, mut too_soon) = (0_u32, false);
    within(TIMEOUT, "the tenant is Ready", async || {
        let healthy = space.get(KUSTOMIZATION, CLUSTER).await?.is_condition_true("Ready");
        let cluster = space.cluster.get(&address).await?;
        let ready = cluster.is_condition_true("Ready");
        waited += u32::from(!ready);
        too_soon |= healthy && !ready;
        ensure!(ready, "it has {}", cluster["status"]);
        Ok(())
    })
    .await?;
    let tenant_ready = began.elapsed();
    ensure!(waited > 0, "the tenant was never seen starting");
    ensure!(!too_soon, "{CLUSTER} was Ready before the tenant");
    space.until(KUSTOMIZATION, CLUSTER, |kustomization| kustomization.is_condition_true("Ready")).await?;
    let cluster_ready = began.elapsed();
    until_applied(space, &before).await?;
    let apps_ready = began.elapsed();
    println!(
        "Ready: the tenant after {tenant_ready:.0?}, {CLUSTER} after {cluster_ready:.0?}, {APPS} after {apps_ready:.0?}"
    );
    let tenant = Tenant::open(&space.cluster, &address).await?;
    until_served(&tenant, "one").await?;
    Ok(tenant)
}

async fn change(space: &Space, tenant: &Tenant) -> Result<()> {
    let began = Instant::now();
    let before = commit(space, APPS_FILE, &workload("two")).await?;
    until_served(tenant, "two").await?;
    println!("A change in the source was served after {:.0?}", began.elapsed());
    until_applied(space, &before).await
}

/// Flux logs what each apply did to each object, so its own verdict is checked beside the objects.
async fn reconcile_again(space: &Space, tenant: &Tenant) -> Result<()> {
    let before = versions(tenant).await?;
    let began = Instant::now();
    for (name, objects) in [(CLUSTER, 1), (APPS, 2)] {
        let request = unique("again");
        let annotations = json!({"reconcile.fluxcd.io/requestedAt": request});
        space.merge(KUSTOMIZATION, name, json!({"metadata": {"annotations": annotations}})).await?;
        let handled = |kustomization: &Value| {
            kustomization.text("status.lastHandledReconcileAt") == request && kustomization.is_condition_true("Ready")
        };
        space.until(KUSTOMIZATION, name, handled).await?;
        let log = space.kubectl(&["logs", "deployment/kustomize-controller"]).await?;
        let mut lines = log.lines().rev().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let last = lines.find(|line| line["msg"] == "server-side apply completed" && line["name"] == name);
        let last = last.with_context(|| format!("Flux logged no apply of {name}"))?;
        let unchanged = last.entries("output").filter(|(_, action)| *action == "unchanged").count();
        ensure!(unchanged == objects, "{name} found drift: {}", last["output"]);
    }
    let after = versions(tenant).await?;
    ensure!(before == after, "a second reconcile changed {before} to {after}");
    println!("A second reconcile changed nothing, in {:.0?}", began.elapsed());
    Ok(())
}

/// Puts the tenant to sleep, and waits until Flux has found it so.
async fn put_to_sleep(space: &Space, tenant: &Tenant) -> Result<()> {
    let annotations = json!({SLEEP_REQUESTED: Timestamp::now()});
    space.merge(VIRTUAL_CLUSTER, TENANT, json!({"metadata": {"annotations": annotations}})).await?;
    tenant.until_condition(ASLEEP, "Requested").await?;
    let request = unique("poll");
    let annotations = json!({"reconcile.fluxcd.io/requestedAt": request});
    space.merge(KUSTOMIZATION, APPS, json!({"metadata": {"annotations": annotations}})).await?;
    let has_failed = |apps: &Value| {
        apps.text("status.lastHandledReconcileAt") == request
            && apps.condition("Ready").is_some_and(|ready| ready["status"] == "False")
    };
    space.until(KUSTOMIZATION, APPS, has_failed).await.map(drop)
}

/// For longer than one of Flux's retries.
async fn stays_asleep(tenant: &Tenant, despite: &str) -> Result<()> {
    throughout(Duration::from_secs(40), &format!("the tenant sleeps despite {despite}"), async || {
        let cluster = tenant.host.get(&tenant.address).await?;
        ensure!(cluster.is_condition_true(ASLEEP), "it has {}", cluster["status"]);
        Ok(())
    })
    .await?;
    println!("The tenant slept through {despite}");
    Ok(())
}

/// Nothing here calls the tenant's API while it sleeps, since that would wake it.
async fn wake(space: &Space, tenant: &Tenant) -> Result<()> {
    put_to_sleep(space, tenant).await?;
    commit(space, &format!("{}.yaml", unique("elsewhere")), &[]).await?;
    let after = revision(space).await?;
    space.until(KUSTOMIZATION, APPS, |apps| apps.text("status.lastAttemptedRevision") == after).await?;
    stays_asleep(tenant, "polling, and a commit to another path").await?;

    let mut invalid = workload("never");
    invalid[0].set("spec.replicas", -1);
    commit(space, APPS_FILE, &invalid).await?;
    let is_refused =
        |apps: &Value| apps.condition("Ready").is_some_and(|ready| ready.text("message").contains("replicas"));
    within(TIMEOUT, "the tenant has woken and refused the commit", async || {
        let apps = space.get(KUSTOMIZATION, APPS).await?;
        ensure!(is_refused(&apps), "{APPS} has {}", apps["status"]);
        Ok(())
    })
    .await?;
    tenant.until_condition(ASLEEP, "Awake").await?;
    put_to_sleep(space, tenant).await?;
    stays_asleep(tenant, "a commit that has woken it once").await?;

    let began = Instant::now();
    let before = commit(space, APPS_FILE, &workload("awake")).await?;
    until_applied(space, &before).await?;
    println!("A commit woke the tenant, and was applied and healthy after {:.0?}", began.elapsed());
    until_served(tenant, "awake").await?;
    space.until(VIRTUAL_CLUSTER, TENANT, |cluster| !cluster.has("status.gitOps")).await.map(drop)
}

/// What a write by Flux would change, and a write of a status would not.
async fn versions(tenant: &Tenant) -> Result<Value> {
    let cluster = tenant.host.get(&tenant.address).await?;
    let deployment = tenant.get(&DEPLOYMENT.at("default", "web")).await?;
    let service = tenant.get(&SERVICE.at("default", "web")).await?;
    Ok(json!({
        "cluster": cluster["metadata"].pick(&["uid", "generation"]),
        "deployment": deployment["metadata"].pick(&["uid", "generation"]),
        "service": service["metadata"].pick(&["uid", "resourceVersion"]),
    }))
}

async fn prune(space: &Space, tenant: &Tenant) -> Result<()> {
    let host = &space.cluster;
    let pods = tenant.api.list(POD, "default", Filter::labels("app=web")).await?;
    let service = tenant.get(&SERVICE.at("default", "web")).await?;
    let mut copies = vec![SERVICE.of(&tenant.copy(SERVICE, &service).await?)];
    ensure!(!pods.is_empty(), "the workload has no pod");
    copies.extend(pods.iter().map(|original| tenant.copy_address(POD, original)));

    let began = Instant::now();
    let before = commit(space, APPS_FILE, &[]).await?;
    for resource in [DEPLOYMENT, SERVICE] {
        tenant.until_gone(&resource.at("default", "web")).await?;
    }
    for copy in &copies {
        host.until_gone(copy).await?;
    }
    let workload_gone = began.elapsed();
    until_applied(space, &before).await?;
    tenant.until_ready().await?;

    let began = Instant::now();
    commit(space, CLUSTER_FILE, &[]).await?;
    let secret = space.at(SECRET, &format!("{TENANT}-kubeconfig"));
    for address in [tenant.address.clone(), NAMESPACE.at("", &tenant.id), secret, tenant.control_plane_address()] {
        host.until_gone(&address).await?;
    }
    println!("Pruned: the workload after {workload_gone:.0?}, the tenant after another {:.0?}", began.elapsed());
    Ok(())
}
