//! An accepted write takes effect, or its author is told. The rows are in `tests/data/writes.yaml`.

use futures::future::join_all;
use http::header::{CONTENT_TYPE, WARNING};
use http::{Method, Request};
use sublet_core::json::contains;
use sublet_e2e::prelude::*;

use crate::support::{create_for, oversized};

const RESOURCES: [Resource; 9] = [POD, SERVICE, ENDPOINT_SLICE, INGRESS, NETWORK_POLICY, PDB, CONFIG_MAP, SECRET, PVC];
/// How long every row must hold, so that a write that is put back a moment later fails.
const SETTLED_FOR: Duration = Duration::from_secs(3);

struct Sides {
    tenant: Tenant,
    /// A namespace of the host, as a plain cluster.
    plain: Space,
    /// The tenant's namespace of the same name.
    own: Space,
}

fn resource(row: &Value) -> Result<Resource> {
    RESOURCES.into_iter().find(|resource| row["kind"] == resource.kind).context("its kind is unknown")
}

fn fields(row: &Value) -> Value {
    match (row.text("kind"), row["object"].clone()) {
        ("Pod", changes) if row.is("running") => pod(WEB, changes),
        ("Pod", changes) => oversized(changes),
        (_, object) => object,
    }
}

/// In a controller's name: this client's user agent is the syncer's too.
async fn edit(cluster: &Cluster, address: &Address, step: &Value) -> Result<()> {
    let part = step["subresource"].as_str().map(|part| format!("/{part}")).unwrap_or_default();
    let path = format!("{}{part}?fieldManager=controller", address.path());
    let form = if address.resource == POD { "strategic-merge" } else { "merge" };
    cluster.api.call(Method::PATCH, &path, &format!("application/{form}-patch+json"), &step["patch"]).await?;
    Ok(())
}

/// The warnings for a dry run of an object's creation.
async fn warnings(cluster: &Cluster, address: &Address, object: Value) -> Result<String> {
    let path = format!("{}?dryRun=All", address.resource.path(&address.key.namespace));
    let body = address.object(object).to_string().into_bytes();
    let reply = cluster.api.send(Request::post(path).header(CONTENT_TYPE, "application/json").body(body)).await?;
    Ok(reply.headers().get_all(WARNING).iter().filter_map(|warning| warning.to_str().ok()).collect())
}

/// Makes a row's writes on both sides.
async fn write(Sides { tenant, plain, own }: &Sides, row: &Value) -> Result<()> {
    let (resource, name) = (resource(row)?, row.text("name"));
    let address = own.at(resource, name);
    plain.create(resource, name, fields(row)).await.context("on the host")?;
    if let Some(words) = row["warned"].as_str() {
        let warned = warnings(tenant, &address, fields(row)).await?;
        ensure!(warned.contains(words), "its warnings are {warned:?}");
    }
    let created = own.create(resource, name, fields(row)).await;
    if let Some(words) = row["refused"].as_str() {
        let refusal = created.err().context("it was accepted")?.to_string();
        ensure!(refusal.contains(words), "it was refused with {refusal}");
        return Ok(());
    }
    let original = created?;
    if row.has("edits") {
        tenant.copy(resource, &original).await?;
    }
    for space in [plain, own].into_iter().filter(|_| row.is("running")) {
        space.until(POD, name, |found| found.is_condition_true("ContainersReady")).await?;
    }
    let copy = tenant.copy_address(resource, &original);
    for step in row.items("edits") {
        edit(&plain.cluster, &address, step).await.context("on the host")?;
        if step.is("byHost") {
            edit(&tenant.host, &copy, step).await?;
        } else {
            edit(tenant, &address, step).await?;
        }
    }
    Ok(())
}

/// With its conditions as a map from type to status, since their order and times differ.
fn comparable(mut object: Value) -> Value {
    let conditions = object.items("status.conditions").iter();
    let conditions: Value = conditions.map(|each| (each.text("type"), each["status"].clone())).collect();
    object.set("status.conditions", conditions);
    object.unset("metadata.managedFields");
    object
}

/// Reads a row back.
async fn check(Sides { tenant, plain, own }: &Sides, row: &Value) -> Result<()> {
    let (resource, name) = (resource(row)?, row.text("name"));
    ensure!(["equal", "kept", "reported", "refused"].iter().any(|outcome| row.has(outcome)), "it expects nothing");
    if let Some(words) = row["reported"].as_str() {
        let events = own.events(name).await?;
        let warned = events.iter().filter(|event| event["type"] == "Warning").map(|event| event.text("message"));
        let warned: Vec<_> = warned.collect();
        ensure!(warned.iter().any(|message| message.contains(words)), "its Warning Events are {warned:?}");
    }
    for (outcome, places) in [("equal", 3), ("kept", 2)].into_iter().filter(|(outcome, _)| row.has(outcome)) {
        let original = own.get(resource, name).await?;
        let copy = tenant.host.api.get(&tenant.copy_address(resource, &original)).await?.unwrap_or_default();
        let found = [("the host's", plain.get(resource, name).await?), ("the tenant's", original), ("the copy", copy)];
        for (place, object) in found.into_iter().take(places) {
            let object = comparable(object);
            ensure!(contains(&object, &row[outcome]), "{place} lacks {}: {object}", row[outcome]);
        }
    }
    Ok(())
}

fn failure(row: &Value, result: Result<()>) -> Option<String> {
    result.err().map(|error| format!("{} {}: {error:#}", row.text("kind"), row.text("name")))
}

#[tokio::test]
async fn every_write_is_equal_to_the_hosts_or_refused_or_reported() -> Result<()> {
    let (tenant, name) = (Tenant::shared().await?, unique("writes"));
    let (plain, own) = tokio::try_join!(tenant.host.space_named(&name), tenant.space_named(&name))?;
    let class = INGRESS_CLASS.at("", &name);
    create_for(&tenant.host, &name, &class, json!({"spec": {"controller": "example.com/none"}})).await?;
    tenant.until(&class, "is mirrored", |_| true).await?;
    let table = include_str!("../../data/writes.yaml").replace("NAMESPACE", &name);
    let (rows, sides) = (serde_saphyr::from_str::<Vec<Value>>(&table)?, Sides { tenant, plain, own });

    let results = join_all(rows.iter().map(|row| write(&sides, row))).await;
    let (mut written, mut failures) = (Vec::new(), Vec::new());
    for (row, result) in rows.iter().zip(results) {
        match failure(row, result) {
            Some(failed) => failures.push(failed),
            None => written.push(row),
        }
    }
    sides.tenant.until_syncing().await?;
    let settled = within(Duration::from_secs(40), "the syncer has settled", async || {
        throughout(SETTLED_FOR, "every row holds", async || {
            let mut failed = Vec::new();
            for row in &written {
                failed.extend(failure(row, check(&sides, row).await));
            }
            ensure!(failed.is_empty(), "\n{}", failed.join("\n"));
            Ok(())
        })
        .await
    });
    failures.extend(Box::pin(settled).await.err().map(|error| format!("{error:#}")));
    ensure!(failures.is_empty(), "these rows failed:\n{}", failures.join("\n"));
    Ok(())
}
