//! A vcluster as its host has it: how it is made read-only, stopped and started again.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use sublet_core::json::{Json, difference, without_nulls};
use sublet_core::kinds::{ROUTES, TLS_ROUTE};
use sublet_core::names::{self, TenantId};
use sublet_core::resource::{
    ADMISSION_POLICY, ADMISSION_POLICY_BINDING, CONFIG_MAP, DEPLOYMENT, INGRESS, Key, POD, Resource, SERVICE,
    STATEFUL_SET,
};
use sublet_core::settings::API_PORT;
use sublet_core::workload::is_finished;
use sublet_runtime::api::{Api, Filter, ignore_not_found};

use super::import::{create, create_service, dry_run, is_refusal};
use super::inventory::Item;
use super::waiter::{Waiter, all, delete, done_if};

pub const PORT: u16 = 8443;
/// The admission policy that keeps the source as it was read.
pub const FREEZE: &str = "sublet-migration";
/// The copies that would compete with the tenant's for ClusterIPs, node ports and hostnames.
const ADDRESSED: [Resource; 4] = [SERVICE, INGRESS, ROUTES[0], TLS_ROUTE];

/// Selects the vcluster's copies on the host.
pub fn marker(vcluster: &Key) -> String {
    format!("vcluster.loft.sh/managed-by={}", vcluster.name)
}

/// The object in the vcluster that a copy stands for.
pub fn original(copy: &Value) -> Key {
    let part = |key: &str| copy.annotation(key).unwrap_or_default();
    Key::new(part("vcluster.loft.sh/object-namespace"), part("vcluster.loft.sh/object-name"))
}

pub async fn control_plane(host: &Api, vcluster: &Key) -> Result<Item> {
    for resource in [STATEFUL_SET, DEPLOYMENT] {
        let found = host.get(&resource.keyed(vcluster)).await?;
        if let Some(found) = found.filter(|found| found.label("app") == Some("vcluster")) {
            return Ok(Item::new(resource, found.pick(&["metadata.name", "metadata.namespace", "spec.replicas"])));
        }
    }
    bail!("there is no vcluster {vcluster}: no StatefulSet or Deployment of that name has the label app=vcluster")
}

pub async fn control_plane_pods(host: &Api, vcluster: &Key) -> Result<Vec<Value>> {
    let labels = format!("app=vcluster,release={}", vcluster.name);
    let mut pods = host.list(POD, &vcluster.namespace, Filter::labels(&labels)).await?;
    pods.retain(|pod| !is_finished(pod));
    Ok(pods)
}

async fn until_frozen(source: &Api, is_wanted: bool, waiter: Waiter) -> Result<()> {
    let probe = CONFIG_MAP.at("default", FREEZE);
    let check = async || {
        let refusal = dry_run(source, &probe, &probe.object(json!({}))).await?;
        let is_frozen = refusal.is_some_and(|refusal| refusal.contains(&format!("Policy '{FREEZE}'")));
        Ok(done_if(is_frozen == is_wanted, "the vcluster's API server to notice its admission policy"))
    };
    waiter.until(check).await
}

/// Refuses the writes that would be lost. Status, Leases, tokens and what vcluster writes as it starts still pass.
pub async fn freeze(source: &Api, waiter: Waiter) -> Result<()> {
    let rule = |groups: &[&str], resources: &[&str]| {
        let operations = ["CREATE", "UPDATE", "DELETE"];
        json!({"apiGroups": groups, "apiVersions": ["*"], "resources": resources, "operations": operations})
    };
    let passed = [
        rule(&["", "events.k8s.io"], &["events", "nodes", "persistentvolumes"]),
        rule(&["coordination.k8s.io", "authentication.k8s.io", "authorization.k8s.io"], &["*"]),
    ];
    let is_vclusters = "has(request.name) && request.name in \
        ['kubernetes', 'kube-system', 'coredns', 'kube-dns', 'system:coredns', 'vcluster-deploy']";
    let is_kubernetes = "request.userInfo.username == 'system:apiserver' \
        || request.userInfo.username.startsWith('system:serviceaccount:kube-system:endpoint')";
    let policy = json!({"spec": {
        "matchConstraints": {"resourceRules": [rule(&["*"], &["*", "*/scale"])], "excludeResourceRules": passed},
        "validations": [{
            "expression": format!("{is_vclusters} || {is_kubernetes}"),
            "message": "this cluster is being migrated to Sublet, and takes no changes",
            "reason": "Forbidden",
        }],
    }});
    let binding = json!({"spec": {"policyName": FREEZE, "validationActions": ["Deny"]}});
    for (resource, fields) in [(ADMISSION_POLICY, policy), (ADMISSION_POLICY_BINDING, binding)] {
        let address = resource.at("", FREEZE);
        create(source, &address, &address.object(fields)).await.context("cannot make the vcluster read-only")?;
    }
    until_frozen(source, true, waiter).await
}

pub async fn unfreeze(source: &Api, waiter: Waiter) -> Result<()> {
    for resource in [ADMISSION_POLICY_BINDING, ADMISSION_POLICY] {
        if let Some(found) = source.get(&resource.at("", FREEZE)).await? {
            delete(source, resource, &found).await?;
        }
    }
    until_frozen(source, false, waiter).await
}

/// With the annotations of `vcluster pause`, so that its own command shows the state.
async fn scale(host: &Api, control_plane: &Item, is_paused: bool) -> Result<()> {
    let replicas = control_plane.object.int("spec.replicas").unwrap_or(1);
    let [paused, earlier] = ["true".to_owned(), replicas.to_string()].map(|text| is_paused.then_some(text));
    let patch = json!({
        "metadata": {"annotations": {"loft.sh/paused": paused, "loft.sh/paused-replicas": earlier}},
        "spec": {"replicas": if is_paused { 0 } else { replicas }},
    });
    let address = control_plane.address();
    host.merge(&address, &patch).await.with_context(|| format!("cannot scale {address}"))?;
    Ok(())
}

/// While its syncer runs, deleting a copy deletes the original.
pub async fn stop(host: &Api, control_plane: &Item, waiter: Waiter) -> Result<()> {
    scale(host, control_plane, true).await?;
    let key = Key::of(&control_plane.object);
    let is_stopped = async || Ok(done_if(control_plane_pods(host, &key).await?.is_empty(), "the vcluster to stop"));
    waiter.until(is_stopped).await
}

pub async fn start(host: &Api, control_plane: &Item) -> Result<()> {
    scale(host, control_plane, false).await
}

/// An object of the host, as it can be created again.
pub fn saved(resource: Resource, object: &Value) -> Item {
    let mut kept = object.pick(&["spec"]);
    kept.set("metadata", object["metadata"].pick(&["name", "namespace", "labels", "annotations", "ownerReferences"]));
    kept.unset("spec.ephemeralContainers");
    Item::new(resource, kept)
}

/// The host may not serve the kinds of route.
async fn list(host: &Api, resource: Resource, namespace: &str, labels: &str) -> Result<Vec<Value>> {
    Ok(ignore_not_found(host.list(resource, namespace, Filter::labels(labels)).await)?.unwrap_or_default())
}

/// What the cut-over deletes, and a rollback creates again. Without its copy, vcluster would delete a started pod.
pub async fn copies(host: &Api, vcluster: &Key) -> Result<Vec<Item>> {
    let mut copies = Vec::new();
    for resource in ADDRESSED.into_iter().chain([POD]) {
        let objects = list(host, resource, &vcluster.namespace, &marker(vcluster)).await?;
        let live = objects.iter().filter(|object| !object.is_terminating() && !is_finished(object));
        copies.extend(live.map(|object| saved(resource, object)));
    }
    Ok(copies)
}

/// Deletes the Services, Ingresses and routes that have these labels.
pub async fn free_addresses(host: &Api, namespace: &str, labels: &str, waiter: Waiter) -> Result<()> {
    for resource in ADDRESSED {
        if !list(host, resource, namespace, labels).await?.is_empty() {
            waiter.remove_all(host, resource, namespace, labels).await?;
        }
    }
    Ok(())
}

async fn restore_one(host: &Api, copy: &Item, waiter: Waiter) -> Result<Option<String>> {
    let address = copy.address();
    if let Some(leaving) = host.get(&address).await?.filter(Json::is_terminating) {
        waiter.remove(host, &address, leaving.uid()).await?;
    }
    let created = if copy.is(SERVICE) {
        create_service(host, copy.object.clone()).await
    } else {
        create(host, &address, &copy.object).await
    };
    match created {
        Err(error) if is_refusal(&error) => Ok(Some(format!("{address} is left to vcluster to create again: {error}"))),
        result => result.map(|_| None).with_context(|| format!("cannot create {address} again")),
    }
}

/// Returns a warning for each that the host refuses.
pub async fn restore(host: &Api, copies: &[Item], waiter: Waiter) -> Result<Vec<String>> {
    Ok(all(copies.iter().map(|copy| restore_one(host, copy, waiter))).await?.into_iter().flatten().collect())
}

/// Points the vcluster's Service at the tenant's API, or back. Its IPs, its node port and any Ingress stay as they are.
pub async fn redirect(host: &Api, service: &Value, to: Option<&TenantId>) -> Result<()> {
    if service.is_null() {
        return Ok(());
    }
    let Some(current) = host.get(&SERVICE.of(service)).await? else { return Ok(()) };
    let mut wanted = service.pick(&["spec.selector", "spec.ports"]);
    if let Some(id) = to {
        wanted.set("spec.selector", json!({names::TENANT: id, names::COMPONENT: "control-plane"}));
        wanted.visit("spec.ports[].targetPort", &mut |port| {
            if *port == PORT || *port == "https" {
                *port = API_PORT.into();
            }
        });
    }
    if let Some(patch) = difference(&current.pick(&["spec.selector", "spec.ports"]), &without_nulls(wanted)) {
        host.merge(&SERVICE.of(service), &patch).await?;
    }
    Ok(())
}
