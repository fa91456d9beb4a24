//! What a tenant's admin can and cannot have under a strict class. One tenant serves all checks.

use sublet_e2e::prelude::*;

use crate::classes::{create_as, team};
use crate::ingress::ingress;
use crate::support::{claim, create_for, oversized, refusal, until_quota_is_free, web_service};

const OBJECTS: usize = 20;
const HIDDEN: &str = "e2e-hidden";

#[tokio::test]
async fn a_tenants_admin_gets_only_what_the_class_offers() -> Result<()> {
    let host = Cluster::host().await?;
    let home = team(&host).await?;
    // The host's IngressClass and RuntimeClass on offer have the name of the namespace.
    let offered = home.name.as_str();
    for name in [offered, HIDDEN] {
        create_for(&host, offered, &RUNTIME_CLASS.at("", name), json!({"handler": "runc"})).await?;
        let controller = json!({"spec": {"controller": "example.com/none"}});
        create_for(&host, offered, &INGRESS_CLASS.at("", name), controller).await?;
    }
    let class = json!({
        "workloads": {
            "runtimeClassName": offered,
            "imageRewrites": [{"from": "upstream.test", "to": "mirror.test/upstream"}],
            "storageClasses": ["late"],
            "ingressClasses": [offered],
            "quota": {"requests.storage": "1Gi"},
            "limitRange": {"defaults": {"requests": {"memory": "7Mi"}}},
        },
        "network": {"hostNames": ["*.{name}.{namespace}.test"], "serviceTypes": ["NodePort"]},
        "limits": {"objects": OBJECTS, "objectSize": "64Ki", "totalSize": "768Ki", "requestsPerSecond": 20},
    });
    let spec = json!({"className": host.class(class).await?, "controlPlane": {"storage": {"ephemeral": true}}});
    let tenant = Tenant::open(&host, &create_as(&home, "admin", "dev", &spec).await?).await?;
    tenant.until_ready().await?;
    let space = tenant.space("bounded").await?;
    space.until(LIMIT_RANGE, "sublet-tenant", |_| true).await?;

    // The steps are independent, so one that fails need not hide the others.
    let outcomes = [
        ("mirrors", Box::pin(mirrors(&tenant, offered)).await),
        ("pods", Box::pin(pods(&tenant, &space, offered)).await),
        ("claims", Box::pin(claims(&tenant, &space)).await),
        ("host names", Box::pin(host_names(&tenant, &space, offered)).await),
        ("services", Box::pin(services(&tenant, &space)).await),
        ("floods", Box::pin(floods(&tenant, &space)).await),
    ];
    let failures: Vec<_> = outcomes
        .into_iter()
        .filter_map(|(step, outcome)| outcome.err().map(|error| format!("{step}: {error:#}")))
        .collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

async fn mirrors(tenant: &Tenant, offered: &str) -> Result<()> {
    for (resource, shown) in [(STORAGE_CLASS, "late"), (INGRESS_CLASS, offered), (RUNTIME_CLASS, offered)] {
        tenant.until(&resource.at("", shown), "is mirrored", |_| true).await?;
        let count = tenant.api.list(resource, "", Filter::ALL).await?.len();
        ensure!(count == 1, "the tenant sees {count} {}", resource.plural);
    }
    Ok(())
}

async fn pods(tenant: &Tenant, space: &Space, runtime: &str) -> Result<()> {
    let original = space.create(POD, "app", oversized(json!({"container": {"image": "upstream.test/app:1"}}))).await?;
    let copy = tenant.copy(POD, &original).await?;
    ensure!(copy.text("spec.runtimeClassName") == runtime, "{copy}");
    ensure!(copy.each("spec.containers[].image") == ["mirror.test/upstream/app:1"], "{copy}");
    ensure!(copy.each("spec.containers[].resources.requests.memory") == ["7Mi"], "{copy}");

    let address = POD.of(&original);
    let edit = json!({"spec": {"containers": [{"name": "main", "image": "upstream.test/app:2"}]}});
    tenant.api.merge_lists(&address, &edit).await?;
    let debug = json!({"spec": {"ephemeralContainers": [{"name": "debug", "image": "upstream.test/tools"}]}});
    tenant.api.merge_lists(&address.part("ephemeralcontainers"), &debug).await?;
    let rewritten = |copy: &Value| {
        copy.each("spec.containers[].image") == ["mirror.test/upstream/app:2"]
            && copy.each("spec.ephemeralContainers[].image") == ["mirror.test/upstream/tools"]
    };
    tenant.host.until(&POD.of(&copy), "has the rewritten images", rewritten).await?;

    tenant.create(&RUNTIME_CLASS.at("", HIDDEN), json!({"handler": "other"})).await?;
    let other = oversized(json!({"spec": {"runtimeClassName": HIDDEN}}));
    let reason = refusal(tenant, &space.at(POD, "other-runtime"), other).await?;
    ensure!(reason.contains("does not allow the RuntimeClass"), "{reason}");
    Ok(())
}

async fn claims(tenant: &Tenant, space: &Space) -> Result<()> {
    // Without a class, the host would give the claim its default one.
    for (name, class) in [("named", json!("standard")), ("unnamed", Value::Null)] {
        until_quota_is_free(space).await?;
        let reason = refusal(tenant, &space.at(PVC, name), claim(&json!({"storageClassName": class}))).await?;
        ensure!(reason.contains("it offers late"), "{reason}");
        space.kubectl(&["delete", "pvc", name, "--ignore-not-found"]).await?;
    }
    let quota =
        tenant.host.until(&QUOTA.at(&tenant.id, "sublet"), "is counted", |quota| quota.has("status.used")).await?;
    ensure!(quota["spec"]["hard"]["services.nodeports"] == "200", "the default quota is gone: {quota}");
    until_quota_is_free(space).await?;
    let late = claim(&json!({"storageClassName": "late"}));
    tenant.copy(PVC, &space.create(PVC, "within", late.clone()).await?).await?;
    let refused = space.create(PVC, "beyond", late.clone()).await.err().context("it was admitted")?;
    ensure!(refused.to_string().contains("exceeded quota"), "{refused}");
    // The tenant's admin can get past its own ResourceQuota, but not past the host's.
    eventually("the tenant admits it", async || {
        let shown = space.get(QUOTA, "sublet-tenant").await?;
        tenant
            .api
            .merge(&QUOTA.of(&shown).part("status"), &json!({"status": {"used": {"requests.storage": "0"}}}))
            .await?;
        space.create(PVC, "beyond", late.clone()).await
    })
    .await?;
    let event = space.until_event("beyond", "HostRefused").await?;
    ensure!(event.text("message").contains("exceeded quota"), "{event}");
    Ok(())
}

fn site(class: &str, name: &str) -> Value {
    let mut fields = ingress(class);
    fields.visit("spec.rules[]", &mut |rule| rule.set("host", name));
    fields
}

async fn host_names(tenant: &Tenant, space: &Space, class: &str) -> Result<()> {
    let own = format!("shop.dev.{}.test", tenant.address.key.namespace);
    let refused = [
        ("hidden", site(HIDDEN, &own), "the IngressClass"),
        ("foreign", site(class, "bank.test"), "the host name bank.test"),
        ("everything", ingress(class), "every host name"),
    ];
    for (name, fields, cause) in refused {
        let reason = refusal(tenant, &space.at(INGRESS, name), fields).await?;
        ensure!(reason.contains(cause), "{reason}");
    }
    tenant.copy(INGRESS, &space.create(INGRESS, "shop", site(class, &own)).await?).await?;

    // The neighbour's class allows every name, so only the holder keeps it from this one.
    let neighbour = Tenant::shared().await?;
    let rival = neighbour.space("rival").await?;
    let mut wanted = rival.create(INGRESS, "shop", site(class, &own.replace("shop.", "*."))).await?;
    let event = rival.until_event("shop", "HostRefused").await?;
    ensure!(event.text("message").contains("another tenant holds the host name"), "{event}");
    ensure!(tenant.host.api.get(&neighbour.copy_address(INGRESS, &wanted)).await?.is_none());

    space.delete(INGRESS, "shop").await?;
    wanted = rival.merge(INGRESS, "shop", site(class, &own)).await?;
    neighbour.copy(INGRESS, &wanted).await.map(drop)
}

async fn services(tenant: &Tenant, space: &Space) -> Result<()> {
    let mut fields = web_service("web");
    fields.set("spec.type", "LoadBalancer");
    let refused = space.create(SERVICE, "web", fields.clone()).await.err().context("a LoadBalancer was admitted")?;
    ensure!(refused.to_string().contains("does not allow the Service type LoadBalancer"), "{refused}");
    fields.set("spec.type", "NodePort");
    let original = space.create(SERVICE, "web", fields).await?;
    let address = tenant.copy_address(SERVICE, &original);
    tenant.host.until(&address, "has node ports", |copy| copy.text("spec.type") == "NodePort").await?;

    // The tenant's admin can act as the syncer, whom the webhook lets pass.
    let as_syncer = ["--as", names::SYNCER_USER, "--as-group=system:masters", "patch", "service", "web"];
    space.kubectl(&[&as_syncer[..], &["--patch", r#"{"spec": {"type": "LoadBalancer"}}"#]].concat()).await?;
    tenant.host.until(&address, "is confined", |copy| copy.text("spec.type") == "ClusterIP").await?;
    space.until_event("web", "Unsupported").await.map(drop)
}

async fn floods(tenant: &Tenant, space: &Space) -> Result<()> {
    space.create(CONFIG_MAP, "heavy", json!({"data": {"ballast": "x".repeat(900 << 10)}})).await?;
    let huge = json!({"container": {"env": [{"name": "BALLAST", "value": "x".repeat(100 << 10)}]}});
    let heavy = json!({"spec": {"volumes": [{"name": "heavy", "configMap": {"name": "heavy"}}]}});
    for (name, changes, limit) in [("huge", huge, "limits.objectSize"), ("heavy", heavy, "limits.totalSize")] {
        space.create(POD, name, oversized(changes)).await?;
        let condition = tenant.until_reason(&space.at(POD, name), "PodScheduled", "HostRefused").await?;
        ensure!(condition.text("message").contains(limit), "{condition}");
        space.delete(POD, name).await?;
    }
    for index in 0..OBJECTS + 10 {
        space.create(POD, &format!("many-{index}"), oversized(json!({}))).await?;
    }
    eventually("a pod is refused for their number", async || {
        let pods = space.list(POD, "").await?;
        ensure!(pods.iter().any(|pod| pod["status"].to_string().contains("limits.objects")), "none is");
        Ok(())
    })
    .await?;

    // Each request for a LoadBalancer reaches the syncer and is refused there, first for its type.
    let mut churn = web_service("web");
    churn.set("spec.type", "LoadBalancer");
    for _ in 0..1000 {
        let refused = space.create(SERVICE, "churn", churn.clone()).await.err().context("it was admitted")?;
        if refused.to_string().contains("limits.requestsPerSecond") {
            return Ok(());
        }
    }
    bail!("no request was refused for their rate")
}
