//! Tenants that sleep, wake and expire.

use std::mem::ManuallyDrop;

use jiff::Timestamp;
use sublet_core::sleep::{ASLEEP, SLEEP_REQUESTED};
use sublet_e2e::prelude::*;

use crate::backups::{small_claim, start};
use crate::gitops::health::until_health;
use crate::support::{ephemeral, sublet, web_service};

/// One read in Argo CD's name, and all that it printed. kubectl takes its user agent from the name it runs under.
async fn poll_like_gitops(tenant: &Tenant) -> Result<String> {
    let mut kubectl = tenant.command("kubectl");
    let output = kubectl.arg0("argocd-application-controller").args(["get", "--raw=/api"]).output().await?;
    Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
}

#[tokio::test]
async fn an_idle_tenant_sleeps_and_kubectl_wakes_it_with_nothing_lost() -> Result<()> {
    let tenant = Tenant::own("sleep", json!({"sleep": {"afterIdleSeconds": 30}})).await?;
    let (host, space) = (&tenant.host, tenant.space("app").await?);
    let service = space.create(SERVICE, "web", web_service("web")).await?;
    let (web, bare) = tokio::try_join!(space.deploy("web", 1, pod(WEB, json!({}))), space.run_with_claim("bare"))?;
    let (bare, claim) = (tenant.copy(POD, &bare).await?, tenant.copy(PVC, &space.get(PVC, "bare").await?).await?);
    let closed = json!({"spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}}});
    let mirror = tenant.copy_address(PDB, &space.create(PDB, "web", closed).await?);
    host.until(&mirror, "guards a pod", guards_a_pod).await?;
    host.until(&CONFIG_MAP.at(&tenant.id, names::REPORT), "records the use", |map| map.has("data.activeAt")).await?;

    eventually("sleep is due in spite of polling", async || {
        tokio::time::sleep(Duration::from_secs(2)).await;
        ensure!(poll_like_gitops(&tenant).await?.contains("APIVersions"));
        let condition = host.get(&tenant.address).await?.condition(ASLEEP).cloned().unwrap_or_default();
        ensure!(condition["reason"] == "PutOff" && condition.text("message").contains("/bare"), "{condition}");
        Ok(())
    })
    .await?;
    // A deletion in the tenant would count as use.
    host.api.delete(&POD.of(&bare), bare.uid(), None).await?;
    tenant.until_condition(ASLEEP, "Idle").await?;
    it_costs_nothing_and_looks_healthy(&tenant).await?;
    no_budget_could_hold_a_drain(&tenant).await?;
    // An AWS load balancer with IP targets goes by the pod that an endpoint names.
    let slice = host.get(&ENDPOINT_SLICE.at(&tenant.address.key.namespace, &tenant.id)).await?;
    let endpoint = &slice["endpoints"][0];
    let named = host.get(&POD.at(endpoint.text("targetRef.namespace"), endpoint.text("targetRef.name"))).await?;
    assert_eq!(named["status"]["podIP"], endpoint["addresses"][0]);

    space.kubectl(&["create", "configmap", "first", "--from-literal=a=b"]).await?;
    tenant.until_condition(ASLEEP, "Awake").await?;
    eventually("the Deployment has a new pod", async || {
        ensure!(space.ready_pods("app=web", 1).await?[0].uid() != web[0].uid(), "the old one still shows");
        Ok(())
    })
    .await?;
    assert_eq!(space.get(CONFIG_MAP, "first").await?.text("data.a"), "b");
    assert_eq!(host.get(&PVC.of(&claim)).await?.uid(), claim.uid());
    assert_eq!(tenant.copy(SERVICE, &service).await?.at("spec.clusterIP"), service.at("spec.clusterIP"));
    host.until_gone(&ENDPOINT_SLICE.at(&tenant.address.key.namespace, &tenant.id)).await?;

    // It is woken before its control plane has stopped, which spares a start.
    let Key { namespace, name } = &tenant.address.key;
    sublet(host, namespace, &format!("sleep {name} --wait=false")).await?;
    tenant.until_condition(ASLEEP, "FallingAsleep").await?;
    let printed = sublet(host, namespace, &format!("wake {name} --timeout 3m")).await?;
    ensure!(printed.contains("is awake"), "wake prints {printed}");
    tenant.until_condition(ASLEEP, "Awake").await?;
    tenant.until_condition("Ready", "Ready").await?;
    connecting_wakes_it(&tenant).await
}

/// With `--user`, which takes the same steps as `sublet kubeconfig --user` first.
async fn connecting_wakes_it(tenant: &Tenant) -> Result<()> {
    let Key { namespace, name } = &tenant.address.key;
    sublet(&tenant.host, namespace, &format!("sleep {name} --timeout 3m")).await?;
    let printed = sublet(&tenant.host, namespace, &format!("connect {name} --user ada -- kubectl auth whoami")).await?;
    ensure!(printed.contains("ada"), "kubectl prints {printed}");
    tenant.until_condition(ASLEEP, "Awake").await.map(drop)
}

fn guards_a_pod(budget: &Value) -> bool {
    budget.int("status.currentHealthy") > Some(0)
}

/// Mirrors stay while a tenant sleeps, with no pod to guard.
async fn no_budget_could_hold_a_drain(tenant: &Tenant) -> Result<()> {
    let (host, labels) = (&tenant.host, format!("{}={}", names::TENANT, tenant.id));
    eventually("no budget guards a pod", async || {
        let mut budgets = host.api.list(PDB, &tenant.id, Filter::ALL).await?;
        budgets.extend(host.api.list(PDB, "", Filter::labels(&labels)).await?);
        ensure!(!budgets.iter().any(guards_a_pod), "they are {budgets:?}");
        Ok(())
    })
    .await
}

async fn it_costs_nothing_and_looks_healthy(tenant: &Tenant) -> Result<()> {
    until_health(&tenant.host, &tenant.address, "Healthy").await?;
    let labels = format!("{}={}", names::TENANT, tenant.id);
    eventually("no pod is left", async || {
        let pods = tenant.host.api.list(POD, "", Filter::labels(&labels)).await?;
        ensure!(pods.is_empty(), "{:?} are", pods.iter().map(Json::name).collect::<Vec<_>>());
        Ok(())
    })
    .await?;
    eventually("polling is turned away", async || {
        let printed = poll_like_gitops(tenant).await?;
        ensure!(printed.contains("is asleep"), "{printed}");
        Ok(())
    })
    .await?;
    throughout(Duration::from_secs(1), "the tenant sleeps and is Ready", async || {
        let cluster = tenant.host.get(&tenant.address).await?;
        ensure!(
            cluster.is_condition_true(ASLEEP)
                && cluster.is_condition_true("Ready")
                && !cluster.is_condition_true("Reconciling"),
            "{cluster}"
        );
        Ok(())
    })
    .await
}

/// The steps share one tenant, because a new one is the costliest thing in the suite.
#[tokio::test]
#[ignore = "long"]
async fn a_tenant_sleeps_on_schedule_after_its_job_and_is_backed_up_upgraded_and_deleted_asleep() -> Result<()> {
    let home = Cluster::host().await?.space("night").await?;
    let new = &home.cluster.versions("1.34").await?.kubernetes;
    let tenant = start(&home, "dev", json!({"version": "1.33", "controlPlane": {"optimizeFor": "Speed"}})).await?;
    let host = &tenant.host;
    // It goes with its tenant.
    let space = ManuallyDrop::new(tenant.space("app").await?);

    a_job_puts_off_a_scheduled_sleep(&tenant, &space).await?;
    a_backup_leaves_it_asleep(&home, &tenant).await?;
    an_upgrade_leaves_it_asleep(&tenant, new).await?;

    tenant.edit(json!({"sleep": null})).await?;
    let served = tenant.kubectl(&["get", "--raw=/version"]).await?;
    ensure!(served.contains(new), "the tenant runs {served}");
    tenant.until_condition(ASLEEP, "Awake").await?;
    let job = space.until(JOB, "batch", |job| job.is_condition_true("Complete")).await?;
    ensure!(!job.has("status.failed"), "the Job has {}", job["status"]);

    sublet(host, &home.name, "sleep dev --timeout 3m").await?;
    home.delete(VIRTUAL_CLUSTER, "dev").await?;
    host.until_gone(&tenant.address).await?;
    host.until_gone(&NAMESPACE.at("", &tenant.id)).await?;
    host.until_gone(&home.at(PVC, "data-dev-0")).await?;
    host.until_gone(&home.at(ENDPOINT_SLICE, &tenant.id)).await
}

async fn a_job_puts_off_a_scheduled_sleep(tenant: &Tenant, space: &Space) -> Result<()> {
    // The last second lets the exec that ends it return.
    let script = "until [ -f /tmp/done ]; do sleep 1; done; sleep 1";
    let template = pod(script, json!({"spec": {"restartPolicy": "Never"}}));
    space.create(JOB, "batch", json!({"spec": {"backoffLimit": 0, "template": template}})).await?;
    let worker = space.ready_pods("batch.kubernetes.io/job-name=batch", 1).await?.remove(0);

    // Every minute of this hour and the next in Tokyo, which is nine hours ahead of UTC all year.
    let hour = Timestamp::now().as_second() / 3600 + 9;
    let cron = format!("* {},{} * * *", hour % 24, (hour + 1) % 24);
    tenant.edit(json!({"sleep": {"schedule": {"sleep": cron, "timeZone": "Asia/Tokyo"}}})).await?;
    let put_off = tenant.until_condition(ASLEEP, "PutOff").await?;
    ensure!(put_off.text("message").contains(worker.name()), "{put_off}");

    space.exec(worker.name(), "touch /tmp/done").await?;
    tenant.until_condition(ASLEEP, "Scheduled").await?;
    let copy = tenant.copy(POD, &worker).await?;
    ensure!(copy.text("status.phase") == "Succeeded", "the Job's pod has {}", copy["status"]);
    Ok(())
}

async fn a_backup_leaves_it_asleep(home: &Space, tenant: &Tenant) -> Result<()> {
    home.create(SECRET, "backup-key", json!({"stringData": {"key": "0123456789abcdef".repeat(2)}})).await?;
    home.create(PVC, "backups", small_claim()).await?;
    let destination = json!({"keySecretName": "backup-key", "volume": {"claimName": "backups"}});
    tenant.edit(json!({"backups": {"destination": destination}})).await?;
    sublet(&home.cluster, &home.name, "backup dev --name nightly --timeout 3m").await?;
    let backup = home.get(BACKUP, "nightly").await?;
    ensure!(
        backup.is_condition_true("Ready") && backup.int("status.sizeBytes") > Some(0),
        "the backup has {}",
        backup["status"]
    );
    tenant.until_condition(ASLEEP, "Scheduled").await.map(drop)
}

async fn an_upgrade_leaves_it_asleep(tenant: &Tenant, new: &str) -> Result<()> {
    tenant.edit(json!({"version": new})).await?;
    let has_run = |cluster: &Value| cluster.text("status.version") == new;
    // Two API servers start, with a snapshot between them.
    let cluster = within(Duration::from_mins(5), "the new version runs", async || {
        let cluster = tenant.host.get(&tenant.address).await?;
        ensure!(has_run(&cluster) || cluster.text("status.sleep.phase") == "FallingAsleep", "{}", cluster["status"]);
        Ok(cluster)
    })
    .await?;
    ensure!(has_run(&cluster), "it falls asleep in the middle of the upgrade: {}", cluster["status"]);
    tenant.until_condition(ASLEEP, "Scheduled").await?;
    let cluster = tenant.until_ready().await?;
    ensure!(has_run(&cluster) && cluster.condition("Upgraded").is_none(), "{}", cluster["status"]);
    Ok(())
}

/// The tenant is born asleep, so it never costs the host a pod.
#[tokio::test]
async fn a_sleeping_tenant_expires_within_the_limit_of_its_class() -> Result<()> {
    let host = Cluster::host().await?;
    let space = host.space("expiry").await?;
    let class = host.class(json!({"ttl": {"defaultSeconds": 600, "maxSeconds": 3600}})).await?;
    let mut forgetful = ephemeral();
    forgetful.set("sleep.afterIdleSeconds", 60);
    for (spec, complaint) in [
        (json!({"sleep": {"schedule": {"sleep": "0 25 * * *"}}}), "hour"),
        (json!({"sleep": {"schedule": {"sleep": "@daily", "timeZone": "Mars/Olympus"}}}), "time zone"),
        (forgetful, "ephemeral"),
    ] {
        let refusal = space.create(VIRTUAL_CLUSTER, "wrong", json!({"spec": spec})).await.err();
        ensure!(refusal.as_ref().is_some_and(|error| error.to_string().contains(complaint)), "{refusal:?}");
    }

    let mut fields = json!({"metadata": {"annotations": {SLEEP_REQUESTED: Timestamp::now()}}});
    fields.set("spec.className", class.as_str());
    fields.set("spec.sleep.schedule", json!({"sleep": "0 20 * * mon-fri", "timeZone": "Europe/Berlin"}));
    space.create(VIRTUAL_CLUSTER, "preview", fields).await?;
    let address = space.at(VIRTUAL_CLUSTER, "preview");
    let cluster = host
        .until(&address, "is asleep", |cluster| cluster.is_condition_true(ASLEEP) && cluster.is_condition_true("Ready"))
        .await?;
    let made = cluster.time("metadata.creationTimestamp").context("it has no age")?;
    assert_eq!(cluster.time("status.expiresAt"), Some(made + Duration::from_mins(10)));
    let printed = sublet(&host, &space.name, "sleep preview --timeout 2m").await?;
    ensure!(printed.contains("is asleep"), "sleep prints {printed}");
    assert!(space.list(POD, "").await?.is_empty());

    let refusal = space.merge(VIRTUAL_CLUSTER, "preview", json!({"spec": {"ttlSeconds": 3601}})).await.err();
    ensure!(refusal.as_ref().is_some_and(|error| error.to_string().contains("ttl.maxSeconds")), "{refusal:?}");
    space.merge(VIRTUAL_CLUSTER, "preview", json!({"spec": {"ttlSeconds": 3600}})).await?;
    space.merge(VIRTUAL_CLUSTER, "preview", json!({"spec": {"ttlSeconds": 1, "paused": true}})).await?;
    host.until_gone(&address).await?;
    space.until_event("preview", "Expired").await?;
    let workloads = cluster.text("status.workloadNamespace");
    host.until_gone(&NAMESPACE.at("", workloads)).await?;
    host.until_gone(&space.at(ENDPOINT_SLICE, workloads)).await
}
