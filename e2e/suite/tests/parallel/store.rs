//! A persistent store: it survives its control plane, and its loss deletes nothing on the host.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use sublet_core::report::Report;
use sublet_e2e::prelude::*;

use crate::support::{until_answer, web_service};

/// The steps share one tenant, because a new one is the costliest thing in the suite.
#[tokio::test]
async fn workloads_outlive_the_control_plane_and_even_its_store() -> Result<()> {
    let tenant = Tenant::own("store", json!({})).await?;
    let space = tenant.space("app").await?;
    let probe = json!({"httpGet": {"path": "/index.html", "port": 8080}, "periodSeconds": 1, "failureThreshold": 2});
    let template = pod(WEB, json!({"container": {"readinessProbe": probe}}));
    space.create(SERVICE, "web", web_service("web")).await?;
    let (web, keeper) = tokio::try_join!(space.deploy("web", 1, template), space.run_with_claim("keeper"))?;
    let workloads = tenant.workloads(&space.name).await?;

    kills_lose_no_acknowledged_write(&tenant, &space).await?;
    status_catches_up_after_an_eviction(&tenant, &space, &web[0]).await?;
    a_deleted_pvc_loses_nothing(&tenant, &space).await?;
    assert_eq!(tenant.workloads(&space.name).await?, workloads);

    an_empty_store_deletes_nothing(&tenant, &space).await?;
    accepting_the_new_store_keeps_the_old_claims(&tenant, &keeper).await?;
    a_rollback_needs_its_own_acceptance_and_keeps_newer_claims(&tenant).await
}

async fn kills_lose_no_acknowledged_write(tenant: &Tenant, space: &Space) -> Result<()> {
    let (acknowledged, done) = (RefCell::new(BTreeSet::new()), Cell::new(false));
    let api = tenant.api.clone().with_limits(Duration::from_secs(2), 1 << 20);
    let write = async {
        while !done.get() {
            let address = space.at(CONFIG_MAP, &unique("write"));
            if let Ok(written) = api.create(&address, &address.object(json!({}))).await {
                acknowledged.borrow_mut().insert(written.uid().to_owned());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        anyhow::Ok(())
    };
    let until_writing = async || {
        let count = acknowledged.borrow().len();
        eventually("writes are acknowledged", async || {
            ensure!(acknowledged.borrow().len() >= count + 10, "too few are");
            Ok(())
        })
        .await
    };
    let kill = async {
        for container in ["etcd", "kube-apiserver"] {
            until_writing().await?;
            tenant.host.crash(&tenant.control_plane_address(), container).await?;
        }
        until_writing().await?;
        done.set(true);
        anyhow::Ok(())
    };
    tokio::try_join!(write, kill)?;

    let stored: BTreeSet<_> = space.list(CONFIG_MAP, "").await?.iter().map(|map| map.uid().to_owned()).collect();
    let lost = acknowledged.borrow().difference(&stored).count();
    ensure!(lost == 0, "{lost} acknowledged writes are lost");
    tenant.until_condition("StoreIntact", "Intact").await.map(drop)
}

async fn status_catches_up_after_an_eviction(tenant: &Tenant, space: &Space, web: &Value) -> Result<()> {
    let (host, copy) = (&tenant.host, tenant.copy(POD, web).await?);
    let before = host.get(&tenant.control_plane_address()).await?;
    host.evict(&before, json!({})).await?;
    // The pod turns unready while there is no tenant to tell.
    host.until(&tenant.control_plane_address(), "is replaced", |pod| pod.uid() != before.uid()).await?;
    host.kubectl(&["exec", "--namespace", &tenant.id, copy.name(), "--", "rm", "/tmp/index.html"]).await?;
    until_readiness(space, web, false).await?;

    tenant.until_ready().await?;
    eventually("exec works again", async || space.exec(web.name(), "hostname > /tmp/index.html").await).await?;
    until_readiness(space, web, true).await?;
    until_answer(space, "keeper", "web", web.name()).await
}

async fn until_readiness(space: &Space, web: &Value, ready: bool) -> Result<()> {
    space.until(POD, web.name(), |pod| pod.is_condition_true("Ready") == ready).await?;
    eventually("the endpoints agree with the pod", async || {
        let slices = Value::from(space.list(ENDPOINT_SLICE, "kubernetes.io/service-name=web").await?);
        ensure!(slices.each("[].endpoints[].conditions.ready") == [ready], "{slices}");
        Ok(())
    })
    .await
}

async fn a_deleted_pvc_loses_nothing(tenant: &Tenant, space: &Space) -> Result<()> {
    let (host, Key { namespace, name }) = (&tenant.host, &tenant.address.key);
    let written = space.create(CONFIG_MAP, "before-the-deletion", json!({})).await?;
    let old = host.get(&PVC.at(namespace, &format!("data-{name}-0"))).await?;
    let delete = ["delete", "pvc", old.name(), "--namespace", namespace, "--wait=false"];
    let warning = String::from_utf8(host.command("kubectl").args(delete).output().await?.stderr)?;
    ensure!(warning.contains("Warning") && warning.contains("discard-data"), "{warning}");
    tenant.until_condition("DataSafe", "VolumeDeleted").await?;

    let is_next = |pvc: &Value| pvc.uid() != old.uid() && pvc.text("status.phase") == "Bound";
    assert_eq!(
        host.until(&PVC.of(&old), "is replaced", is_next).await?.at("spec.volumeName"),
        old.at("spec.volumeName")
    );
    tenant.until(&CONFIG_MAP.of(&written), "is kept", |kept| kept.uid() == written.uid()).await?;
    tenant.until_holding(&["Ready", "DataSafe", "StoreIntact"]).await.map(drop)
}

async fn an_empty_store_deletes_nothing(tenant: &Tenant, space: &Space) -> Result<()> {
    let (host, Key { namespace, name }) = (&tenant.host, &tenant.address.key);
    let copies = tenant.copied_workloads(&space.name).await?;
    let service = tenant.copy(SERVICE, &space.get(SERVICE, "web").await?).await?;
    let volume = PVC.at(namespace, &format!("data-{name}-0"));
    let given_up =
        host.api.merge(&volume, &json!({"metadata": {"annotations": {"sublet.dev/discard-data": "true"}}})).await?;
    host.api.delete(&volume, given_up.uid(), None).await?;

    let condition = tenant.until_condition("StoreIntact", "StoreChanged").await?;
    let store = tenant.until(&NAMESPACE.at("", "kube-system"), "exists", |_| true).await?;
    ensure!(condition["status"] == "False" && condition.text("message").contains(store.uid()), "{condition}");
    ensure!(tenant.api.get(&NAMESPACE.at("", &space.name)).await?.is_none(), "the store is not empty");

    // A new syncer has never seen the old store, and must know it from the host alone.
    replace_syncer(tenant).await?;
    tenant.until_condition("SyncerReady", "StoreChanged").await?;
    throughout(Duration::from_secs(5), "the copies stay", async || {
        ensure!(tenant.copied_workloads(&space.name).await? == copies);
        ensure!(host.get(&SERVICE.of(&service)).await?.uid() == service.uid());
        ensure!(!host.get(&tenant.address).await?.is_condition_true("Ready"));
        Ok(())
    })
    .await
}

async fn accepting_the_new_store_keeps_the_old_claims(tenant: &Tenant, keeper: &Value) -> Result<()> {
    let store = tenant.get(&NAMESPACE.at("", "kube-system")).await?;
    accept(tenant, store.uid()).await?;
    tenant.host.until_gone(&tenant.copy_address(POD, keeper)).await?;
    tenant.until_syncing().await?;
    // The claim has its pod's name.
    ensure!(!tenant.host.get(&tenant.copy_address(PVC, keeper)).await?.is_terminating());
    Ok(())
}

/// A real rollback takes two more starts of the control plane, so this writes the record that a syncer makes of one.
async fn a_rollback_needs_its_own_acceptance_and_keeps_newer_claims(tenant: &Tenant) -> Result<()> {
    let (host, address) = (&tenant.host, PVC.at("default", "newer"));
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
    let claim = tenant.create(&address, json!({"spec": spec})).await?;
    let copy = tenant.copy(PVC, &claim).await?;

    let record = CONFIG_MAP.at(&tenant.id, names::REPORT);
    let mut report = Report::read(&host.get(&record).await?).context("there is no report")?;
    report.store += "@1000000";
    host.api.merge(&record, &report.data()).await?;
    replace_syncer(tenant).await?;
    let condition = tenant.until_condition("StoreIntact", "StoreChanged").await?;
    ensure!(condition.text("message").ends_with(&report.store), "{condition}");
    tenant.api.delete(&address, claim.uid(), None).await?;
    tenant.until_gone(&address).await?;

    accept(tenant, &report.store).await?;
    let reports_it = |cluster: &Value| cluster["status"].to_string().contains("default/newer");
    host.until(&tenant.address, "reports the kept claim", reports_it).await?;
    ensure!(!host.get(&PVC.of(&copy)).await?.is_terminating());
    Ok(())
}

async fn replace_syncer(tenant: &Tenant) -> Result<()> {
    let labels = format!("--selector={}={}", names::TENANT, tenant.id);
    let delete = ["delete", "pods", "--namespace", OPERATOR_NAMESPACE, &labels, "--timeout=2m"];
    tenant.host.kubectl(&delete).await.map(drop)
}

async fn accept(tenant: &Tenant, store: &str) -> Result<()> {
    let accept = json!({"metadata": {"annotations": {"sublet.dev/accept-store": store}}});
    tenant.host.api.merge(&tenant.address, &accept).await?;
    tenant.until_ready().await.map(drop)
}
