//! A host as strict as OpenShift: the restricted Pod Security level, and a user that admission chooses.

use sublet_e2e::prelude::*;

use super::confined;
use crate::support::{ASSIGNED_USER, ENFORCE, Hook, restrict};

/// Has every pod of one tenant assigned a user: its control plane, its syncer and its copies.
pub async fn harden(home: &Space, hook: &Hook, id: &str) -> Result<()> {
    let mut configuration = hook.admission("/assign-user", POD, home).await?;
    let homes = [home.name.as_str(), OPERATOR_NAMESPACE, id];
    let homes = json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": homes});
    configuration.visit("webhooks[]", &mut |webhook| {
        webhook.set("namespaceSelector", json!({"matchExpressions": [homes]}));
        webhook.set("objectSelector", json!({"matchLabels": {names::TENANT: id}}));
    });
    let labels = format!("--labels={}={id}", names::TENANT);
    restrict(home, configuration, &[labels.as_str()]).await
}

pub async fn everything_runs_restricted(tenant: &Tenant, home: &Space, space: &Space) -> Result<()> {
    let host = &tenant.host;
    ensure!(host.get(&NAMESPACE.at("", &tenant.id)).await?.label(ENFORCE) == Some("restricted"));
    let lax = space.create(POD, "lax", pod("true", json!({}))).await.err().context("a lax pod is admitted")?;
    ensure!(lax.to_string().contains("restricted"), "{lax}");

    // A subdomain gives the copy Sublet's init container.
    let named = space.run("named", confined(&json!({"spec": {"subdomain": "peers"}}))).await?;
    ensure!(space.exec("named", "id -u").await? == ASSIGNED_USER.to_string());
    ensure!(space.exec("named", "cat /etc/hosts").await?.contains(&format!("named.peers.{}.svc", space.name)));
    eventually("the tenant's DNS answers", async || {
        let answer =
            space.exec("named", "KUBERNETES_SERVICE_HOST=kubernetes.default.svc /fixture call /version").await?;
        ensure!(answer.starts_with("200 "), "{answer}");
        Ok(())
    })
    .await?;

    let (copy, syncer) = (tenant.copy(POD, &named).await?, tenant.syncer_pod().await?);
    ensure!(copy.each("spec.initContainers[].name") == ["sublet"]);
    let dns = host.api.list(POD, &tenant.id, Filter::labels("k8s-app=kube-dns")).await?;
    let control_plane = host.get(&tenant.control_plane_address()).await?;
    for pod in [&copy, &syncer, &control_plane, dns.first().context("the DNS has no copy")?] {
        let own =
            ["initContainers", "containers"].map(|list| pod.each(&format!("spec.{list}[].securityContext.runAsUser")));
        let assigned = pod.int("spec.securityContext.runAsUser") == Some(ASSIGNED_USER);
        ensure!(assigned && own.iter().all(Vec::is_empty), "{}", pod["spec"]);
    }

    // Other tests share the operator's namespace, so its pods are tried in the restricted one.
    let operators = Filter::labels("app.kubernetes.io/component=operator");
    let operator = host.api.list(POD, OPERATOR_NAMESPACE, operators).await?.pop().context("there is no operator")?;
    for pod in [operator, syncer] {
        let mut trial = home.at(POD, "trial").object(pod.pick(&["spec"]));
        trial.unset("spec.topologySpreadConstraints");
        trial.unset("spec.serviceAccount");
        trial.set("spec.serviceAccountName", "default");
        host.kubectl_with_input(&["create", "--dry-run=server", "--filename=-"], &trial.to_string()).await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_chart_can_leave_every_user_to_the_host() -> Result<()> {
    let template = ["template", "sublet", CHART, "--show-only=templates/operator.yaml", "--set=runAsUser=null"];
    let rendered = Cluster::host().await?.helm(&template).await?;
    assert!(rendered.contains("runAsNonRoot: true"), "{rendered}");
    assert!(!rendered.contains("runAsUser") && !rendered.contains("--run-as-user"), "{rendered}");
    Ok(())
}
