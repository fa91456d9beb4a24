//! A write to a mirror, or to what Sublet installs, is honoured, refused or answered.

use sublet_e2e::prelude::*;

use crate::support::{claim, create_for};

/// Waits until kubectl prints `expected`, as output, warning or error, since admission reads its rules from a cache.
async fn until_says(tenant: &Tenant, line: &str, expected: &str) -> Result<String> {
    eventually(&format!("kubectl {line} says {expected}"), async || {
        let output = tenant.command("kubectl").args(line.split(' ')).output().await?;
        let said = String::from_utf8([output.stdout, output.stderr].concat())?;
        ensure!(said.contains(expected), "it says {said}");
        Ok(said)
    })
    .await
}

/// The Events of cluster-scoped objects are in `default`.
async fn until_event(tenant: &Tenant, name: &str, reason: &str) -> Result<()> {
    let line = format!("get events -n default -o name --field-selector involvedObject.name={name},reason={reason}");
    until_says(tenant, &line, "event/").await.map(drop)
}

#[tokio::test]
async fn a_write_that_will_be_undone_gets_a_warning_and_one_that_is_honoured_gets_none() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let dns = tenant.api.list(POD, "kube-system", Filter::labels("k8s-app=kube-dns")).await?;
    let node = dns.first().context("there is no DNS pod")?.text("spec.nodeName");
    for (line, expected) in [
        (format!("label node {node} kubernetes.io/os-"), "Sublet puts them back"),
        (format!("taint node {node} node.kubernetes.io/x:NoSchedule"), "Sublet puts them back"),
        ("delete storageclass late".to_owned(), "Sublet creates it again"),
        (r#"patch storageclass late -p {"mountOptions":["ro"]}"#.to_owned(), "only its labels and annotations"),
        ("-n kube-system set image deployment/coredns coredns=other".to_owned(), "puts back the fields"),
        (r#"patch clusterrole system:coredns -p {"rules":null}"#.to_owned(), "puts back the fields"),
    ] {
        until_says(&tenant, &format!("{line} --dry-run=server"), expected).await?;
    }
    for line in [
        format!("label node {node} example.com/mine=yes"),
        format!("taint node {node} example.com/mine:NoSchedule"),
        "annotate --overwrite storageclass late storageclass.kubernetes.io/is-default-class=true".to_owned(),
        r#"-n kube-system patch deployment coredns -p {"spec":{"replicas":3}}"#.to_owned(),
    ] {
        let said = until_says(&tenant, &format!("{line} --dry-run=server -o name"), "/").await?;
        assert_eq!(said.lines().count(), 1, "{said}");
        assert!(!said.contains("Sublet") && !said.contains("rror"), "{said}");
    }
    until_says(&tenant, &format!("describe node {node}"), "HolderIdentity").await.map(drop)
}

#[tokio::test]
async fn an_ingress_class_is_installed_over_a_mirror_only_once_the_tenant_has_taken_it() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let edge = tenant.host.space("edge").await?;
    let (class, fields) = (INGRESS_CLASS.at("", &edge.name), json!({"spec": {"controller": "example.com/none"}}));
    create_for(&tenant.host, &edge.name, &class, fields.clone()).await?;
    tenant.until(&class, "is mirrored", |_| true).await?;
    let manifest = class.object(fields).to_string();
    for side in ["--server-side=false", "--server-side=true"] {
        eventually("the installation is refused", async || {
            let outcome =
                tenant.kubectl_with_input(&["apply", side, "--dry-run=server", "--filename=-"], &manifest).await;
            ensure!(
                outcome.as_ref().is_err_and(|error| error.to_string().contains("host's controller")),
                "{outcome:?}"
            );
            Ok(())
        })
        .await?;
    }

    tenant.delete_until_replaced(&class).await?;
    until_event(&tenant, &edge.name, "Reverted").await?;

    tenant.kubectl(&["label", "ingressclass", &edge.name, &format!("{}-", names::MIRROR)]).await?;
    tenant.kubectl_with_input(&["apply", "--filename=-"], &manifest).await?;
    assert_eq!(tenant.get(&class).await?.label(names::MIRROR), None);
    tenant.kubectl(&["delete", "ingressclass", &edge.name]).await.map(drop)
}

#[tokio::test]
async fn a_storage_class_of_the_tenants_own_and_its_pvcs_are_told_that_nothing_provisions_them() -> Result<()> {
    let tenant = Tenant::shared().await?;
    let space = tenant.space("own-class").await?;
    let address = STORAGE_CLASS.at("", &space.name);
    create_for(&tenant, &space.name, &address, json!({"provisioner": "example.com/none"})).await?;
    until_event(&tenant, &space.name, "Unsupported").await?;

    let pvc = space.at(PVC, "data").object(claim(&json!({"storageClassName": space.name})));
    let create = ["create", "--dry-run=server", "--warnings-as-errors", "--filename=-"];
    for (object, warning) in [
        (STORAGE_CLASS.at("", "other").object(json!({"provisioner": "example.com/none"})), "nothing will act on"),
        (pvc.clone(), "nothing will provision it"),
    ] {
        eventually("admission warns", async || {
            let outcome = tenant.kubectl_with_input(&create, &object.to_string()).await;
            ensure!(outcome.as_ref().is_err_and(|error| error.to_string().contains(warning)), "{outcome:?}");
            Ok(())
        })
        .await?;
    }
    space.create(PVC, "data", pvc).await?;
    let event = space.until_event("data", "Unsupported").await?;
    assert!(event.text("message").contains("exists only in the tenant"), "{event}");
    Ok(())
}
