//! What a namespace admin, with exactly those rights, can and cannot have. No control plane runs here.

use sublet_core::json::merge;
use sublet_e2e::prelude::*;

use crate::support::try_sublet;

const POOL: &str = "e2e.sublet.test/pool";

/// A host namespace in which the users `admin`, `edit` and `view` have the roles of those names.
pub async fn team(host: &Cluster) -> Result<Space> {
    let home = host.space("team").await?;
    for role in ["admin", "edit", "view"] {
        let binding = json!({
            "roleRef": {"apiGroup": CLUSTER_ROLE.group(), "kind": CLUSTER_ROLE.kind, "name": role},
            "subjects": [{"kind": "User", "name": role}],
        });
        home.create(ROLE_BINDING, role, binding).await?;
    }
    eventually("the roles are in force", async || home.kubectl(&["--as=view", "get", "virtualclusters"]).await).await?;
    Ok(home)
}

pub async fn create_as(home: &Space, user: &str, name: &str, spec: &Value) -> Result<Address> {
    let address = home.at(VIRTUAL_CLUSTER, name);
    let manifest = address.object(json!({"spec": spec})).to_string();
    home.cluster.kubectl_with_input(&["--as", user, "create", "--filename=-"], &manifest).await?;
    Ok(address)
}

async fn edit_as_admin(home: &Space, name: &str, spec: &Value) -> Result<String> {
    let patch = json!({"spec": spec}).to_string();
    home.kubectl(&["--as=admin", "patch", "virtualcluster", name, "--type=merge", "--patch", &patch]).await
}

async fn until_not_allowed(home: &Space, name: &str, cause: &str) -> Result<Value> {
    let explains = |stalled: &Value| stalled["reason"] == "NotAllowed" && stalled.text("message").contains(cause);
    home.until(VIRTUAL_CLUSTER, name, |cluster| cluster.condition("Stalled").is_some_and(explains)).await
}

/// A class whose pool has no node, with `changes` in its spec, and a spec that uses it.
pub async fn idle_spec(host: &Cluster, mut changes: Value) -> Result<Value> {
    changes.set("controlPlane.nodeSelector", format!("{POOL}=none"));
    Ok(json!({"className": host.class(changes).await?, "controlPlane": {"storage": {"ephemeral": true}}}))
}

#[tokio::test]
async fn the_usual_roles_cover_tenants_up_to_the_number_that_the_class_allows() -> Result<()> {
    let host = Cluster::host().await?;
    let (home, spec) = (team(&host).await?, idle_spec(&host, json!({"maxTenantsPerNamespace": 1})).await?);
    let refused = create_as(&home, "view", "none", &spec).await.unwrap_err().to_string();
    assert!(refused.contains("forbidden"), "{refused}");
    let class = spec.text("className");
    let refused = host.kubectl(&["--as=admin", "label", "virtualclusterclass", class, "a=b"]).await.unwrap_err();
    assert!(refused.to_string().contains("forbidden"), "{refused}");

    create_as(&home, "admin", "older", &json!({"className": "missing"})).await?;
    let first = create_as(&home, "edit", "first", &spec).await?;
    host.until_reason(&first, "ControlPlaneReady", "Unschedulable").await?;
    // `kubectl patch` would read the status first, and be refused for that.
    let (status, whole) = (first.clone().part("status").path(), host.get(&first).await?.to_string());
    let refused = host.kubectl_with_input(&["--as=admin", "replace", "--raw", &status, "--filename=-"], &whole).await;
    assert!(refused.unwrap_err().to_string().contains("cannot update resource"));

    // A stalled tenant keeps running, so neither leaving the class nor being older makes room.
    edit_as_admin(&home, "first", &json!({"className": "missing"})).await?;
    edit_as_admin(&home, "older", &json!({"className": class})).await?;
    let second = create_as(&home, "admin", "second", &spec).await?;
    until_not_allowed(&home, "older", "maxTenantsPerNamespace").await?;
    until_not_allowed(&home, "second", "maxTenantsPerNamespace").await?;
    assert_eq!(home.list(STATEFUL_SET, "").await?.iter().map(Json::name).collect::<Vec<_>>(), ["first"]);

    home.kubectl(&["--as=edit", "delete", "virtualcluster", "older", "--wait=false"]).await?;
    home.kubectl(&["--as=edit", "delete", "virtualcluster", "first", "--wait=false"]).await?;
    host.until_reason(&second, "ControlPlaneReady", "Unschedulable").await.map(drop)
}

#[tokio::test]
async fn a_control_plane_gets_the_place_of_its_class_and_nothing_more() -> Result<()> {
    let host = Cluster::host().await?;
    let toleration = json!({"key": POOL, "operator": "Exists"});
    let bounds = json!({
        "tolerations": [toleration], "allowedTaints": [], "allowedPriorityClasses": [],
        "maxResources": {"memory": "1Gi"},
    });
    let class = json!({"allowedVersions": ["1.33"], "controlPlane": bounds});
    let (home, spec) = (team(&host).await?, idle_spec(&host, class).await?);
    let address = create_as(&home, "admin", "dev", &spec).await?;
    let id = names::TenantId::of(&address.key).to_string();
    let syncer = host.until(&DEPLOYMENT.at(OPERATOR_NAMESPACE, &id), "exists", |_| true).await?;
    let set = home.get(STATEFUL_SET, "dev").await?;
    let (plane, syncer) = (set.at("spec.template"), syncer.at("spec.template"));
    for template in [plane, syncer] {
        assert!(template.at("spec.affinity").to_string().contains(POOL), "{template}");
        assert!(template.items("spec.tolerations").contains(&toleration), "{template}");
    }
    assert_eq!(plane.each("spec.containers[].resources.limits.memory"), ["1Gi"; 3]);

    let excesses = [
        ("version", json!("1.34.0"), "the versions on offer are 1.33."),
        ("controlPlane.tolerations", json!([{"operator": "Exists"}]), "allowedTaints"),
        ("controlPlane.priorityClassName", json!("system-node-critical"), "allowedPriorityClasses"),
        ("controlPlane.resources", json!({"etcd": {"limits": {"memory": "2Gi"}}}), "memory 1Gi"),
    ];
    for (field, value, cause) in excesses {
        let mut edit = json!({});
        edit.set(field, value);
        let refused = edit_as_admin(&home, "dev", &edit).await.unwrap_err().to_string();
        assert!(refused.contains("does not allow") && refused.contains(cause), "{refused}");
    }

    // The class drops the tenant's version, which stalls it and leaves it editable.
    let tighter = json!({"spec": {"allowedVersions": ["1.34"]}});
    host.api.merge(&CLASS.at("", spec.text("className")), &tighter).await?;
    until_not_allowed(&home, "dev", "the versions on offer are 1.34.").await?;
    edit_as_admin(&home, "dev", &json!({"ttlSeconds": 3600})).await?;
    let (_, printed, _) = try_sublet(&host, &home.name, "status dev").await?;
    assert!(printed.contains("On offer:") && printed.contains("services.nodeports=200"), "{printed}");
    assert_eq!(home.get(STATEFUL_SET, "dev").await?["spec"], set["spec"]);
    Ok(())
}

#[tokio::test]
async fn what_the_class_withholds_is_refused_at_apply_and_in_a_dry_run() -> Result<()> {
    let host = Cluster::host().await?;
    let class = json!({"controlPlane": {"maxStorage": "1Gi"}, "ttl": {"maxSeconds": 3600}});
    let (home, spec) = (team(&host).await?, idle_spec(&host, class).await?);
    let closed = idle_spec(&host, json!({"namespaceSelector": format!("{POOL}=none")})).await?;
    let requests = [
        ("uninvited", closed, "namespaceSelector"),
        ("big", json!({"controlPlane": {"storage": {"ephemeral": null, "size": "2Gi"}}}), "storage.size"),
        ("extended", json!({"plugins": [{"name": "cars"}]}), "the plugin cars"),
        ("eager", json!({"nodes": {"writeBack": true}}), "allowWriteBack"),
        ("exposed", json!({"expose": {"type": "NodePort"}}), "expose.types"),
        ("registered", json!({"argocd": {}}), "spec.argocd"),
        ("external", json!({"controlPlane": {"storage": {"ephemeral": null, "external": true}}}), "externalEtcd"),
        ("lasting", json!({"ttlSeconds": 3601}), "ttl.maxSeconds"),
    ];
    for (name, changes, cause) in requests {
        let mut asking = spec.clone();
        merge(&mut asking, &changes);
        let refused = create_as(&home, "admin", name, &asking).await.unwrap_err().to_string();
        assert!(refused.contains("does not allow") && refused.contains(cause), "{refused}");
    }
    let old = host.class(json!({"allowedVersions": ["1.33"]})).await?;
    for (version, wanted) in [("1.33", 0), ("1.34", 1)] {
        let line = format!("create dev --class {old} --version {version} --dry-run=server");
        let (code, _, errors) = try_sublet(&host, &home.name, &line).await?;
        assert_eq!(code, Some(wanted), "{version}: {errors}");
    }
    Ok(())
}
