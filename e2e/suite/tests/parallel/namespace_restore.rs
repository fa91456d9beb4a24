//! One namespace of a backup, restored into its running tenant.

use std::mem::ManuallyDrop;

use sublet_e2e::prelude::*;

use crate::backups::{serve_s3, start};
use crate::support::{sublet, try_sublet, until_answer};

const WIDGET: Resource = Resource::new("example.com/v1", "Widget", "widgets");

async fn fill(shop: &Space) -> Result<()> {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": schema}]);
    let names = json!({"kind": WIDGET.kind, "plural": WIDGET.plural});
    let spec = json!({"group": WIDGET.group(), "scope": "Namespaced", "names": names, "versions": versions});
    shop.cluster.create(&DEFINITION.at("", "widgets.example.com"), json!({"spec": spec})).await?;
    let apply = ["apply", "--namespace=shop", "--server-side", "--field-manager=gitops", "--filename=-"];
    shop.cluster.kubectl_with_input(&apply, include_str!("../data/namespace.yaml")).await?;
    tokio::try_join!(shop.deploy("web", 1, pod(WEB, json!({}))), shop.run_with_claim("keeper"))?;
    shop.exec("keeper", "echo written > /data/file").await?;
    let widget = shop.create(WIDGET, "widget", json!({"spec": {"size": 3}})).await?;
    let owned = json!({"metadata": {"ownerReferences": [WIDGET.owner("widget", widget.uid(), true)]}});
    shop.merge(SECRET, "password", owned).await?;
    shop.until(PVC, "scratch", |pvc| pvc.text("status.phase") == "Bound").await?;
    // etcd has both of these revisions, and the deletion.
    shop.create(CONFIG_MAP, "deleted", json!({})).await?;
    shop.delete(CONFIG_MAP, "deleted").await?;
    shop.until(JOB, "done", |job| job.is_condition_true("Complete")).await.map(drop)
}

/// From now on, the tenant's admission refuses that ConfigMap.
async fn refuse_one_object(tenant: &Tenant) -> Result<()> {
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["CREATE"]});
    let validations = json!([{"expression": "object.metadata.name != 'refused'", "message": "not this one"}]);
    let spec = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": validations});
    tenant.create(&ADMISSION_POLICY.at("", "refuse"), json!({"spec": spec})).await?;
    let spec = json!({"policyName": "refuse", "validationActions": ["Deny"]});
    tenant.create(&ADMISSION_POLICY_BINDING.at("", "refuse"), json!({"spec": spec})).await.map(drop)
}

#[tokio::test]
#[ignore = "long"]
async fn one_namespace_is_restored_beside_its_original_which_keeps_running() -> Result<()> {
    let home = Cluster::host().await?.space("alone").await?;
    home.create(SECRET, "backup-key", json!({"stringData": {"key": "0123456789abcdef".repeat(2)}})).await?;
    let spec = json!({"controlPlane": {"optimizeFor": "Speed"}});
    let (bucket, tenant) = tokio::try_join!(serve_s3(&home), start(&home, "dev", spec))?;
    tenant.edit(json!({"backups": {"destination": bucket, "volumes": {"selector": "!scratch"}}})).await?;
    // These go with their tenant.
    let shop = ManuallyDrop::new(tenant.space_named("shop").await?);
    let old = ManuallyDrop::new(Space { cluster: Cluster::clone(&tenant), name: "old".into() });
    fill(&shop).await?;
    refuse_one_object(&tenant).await?;
    sublet(&home.cluster, &home.name, "backup dev").await?;
    shop.merge(SECRET, "password", json!({"stringData": {"word": "newer"}})).await?;
    shop.exec("keeper", "echo newer > /data/file").await?;
    let control_plane = tenant.host.get(&tenant.control_plane_address()).await?;
    let copies = tenant.copied_workloads("shop").await?;

    for (flags, words) in [
        ("shop", "the namespace exists"),
        ("shop --into old", "Missing: ConfigMap refused, PersistentVolumeClaim scratch."),
    ] {
        let line = format!("restore dev --latest --only-namespace {flags}");
        let (code, _, errors) = try_sublet(&home.cluster, &home.name, &line).await?;
        ensure!(code == Some(1) && errors.contains(words), "{flags}: it exits with {code:?}: {errors}");
    }
    let report = old.get(CONFIG_MAP, "sublet-restore").await?;
    ensure!(report.text("data.missing").contains("not this one") && report.text("data.leftOut").contains("Job done"));
    ensure!(report.text("data.changed").contains("Service web"), "{report}");
    has_the_backups_objects(&old).await?;

    ensure!(shop.get(SECRET, "password").await?.text("data.word") == "bmV3ZXI=");
    ensure!(shop.exec("keeper", "cat /data/file").await? == "newer");
    ensure!(tenant.copied_workloads("shop").await? == copies, "a pod or a PVC of the original was touched");
    ensure!(tenant.host.get(&tenant.control_plane_address()).await?.uid() == control_plane.uid());
    Ok(())
}

async fn has_the_backups_objects(old: &Space) -> Result<()> {
    let (password, widget) = (old.get(SECRET, "password").await?, old.get(WIDGET, "widget").await?);
    ensure!(password.text("data.word") == "a2VwdA==" && widget.int("spec.size") == Some(3));
    ensure!(password.controller().is_some_and(|owner| owner["uid"] == widget.uid()), "{password}");
    ensure!(password.each("metadata.managedFields[].manager").contains(&&json!("gitops")), "{password}");
    ensure!(old.get(SERVICE_ACCOUNT, "default").await?["imagePullSecrets"] == json!([{"name": "registry"}]));
    ensure!(old.get(ROLE_BINDING, "shop:view").await?["subjects"][0]["namespace"] == "old");
    old.until(SECRET, "token", |token| token.text("data.namespace") == "b2xk").await?;
    old.get(QUOTA, "quota").await?;
    let jobs = old.list(JOB, "").await?;
    ensure!(jobs.iter().map(Json::name).eq(["waiting"]), "{jobs:?}");
    ensure!(old.cluster.api.get(&old.at(CONFIG_MAP, "deleted")).await?.is_none());
    old.until(PVC, "scratch", |pvc| pvc.text("status.phase") == "Lost").await?;
    old.until(POD, "keeper", |pod| pod.is_condition_true("Ready")).await?;
    ensure!(old.exec("keeper", "cat /data/file").await? == "written");
    let web = old.ready_pods("app=web", 1).await?;
    until_answer(old, "keeper", "web", web[0].name()).await
}
