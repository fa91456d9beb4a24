//! Many tenants: awake at once, asleep at once, and one after another. These take long, so each is run once.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names;
use sublet_core::resource::{self as kinds, NAMESPACE, POD, VIRTUAL_CLUSTER};
use sublet_core::sleep::ASLEEP;
use sublet_runtime::api::Filter;
use tokio::time::sleep;

use super::figures::{
    CYCLES, CYCLES_LEFTOVERS, CYCLES_OPERATOR, FLEET_LIST, FLEET_OPERATOR, FLEET_READY, FLEET_WRITES, Sample,
};
use super::process::{Process, machine_time};
use super::stage::{Stage, remove};
use super::wake::sleep_request;
use crate::{Cluster, OPERATOR_NAMESPACE, Space, within};

const OPERATORS: Filter<'static> = Filter { labels: "app.kubernetes.io/component=operator", fields: "" };
const AWAKE: u32 = 25;
const SLEEPING: u32 = 1000;
/// A cycle mostly waits, so this many go side by side.
const AT_ONCE: usize = 5;
/// One tenant in so many is deleted once it is Ready, and the others at as many points of their start.
const STAGES: u32 = 5;
const STAGE_LENGTH: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_mins(30);
/// For the host's garbage collector, and for the operator to forget.
const AFTERMATH: Duration = Duration::from_secs(15);
const LONGEST_PERIOD: Duration = Duration::from_secs(70);
/// The kinds of what is made for a tenant.
const MADE: [kinds::Resource; 17] = [
    kinds::PDB,
    kinds::PVC,
    kinds::CLUSTER_ROLE_BINDING,
    kinds::CONFIG_MAP,
    kinds::DEPLOYMENT,
    kinds::ENDPOINT_SLICE,
    kinds::LEASE,
    NAMESPACE,
    POD,
    kinds::REPLICA_SET,
    kinds::SECRET,
    kinds::SERVICE,
    kinds::SERVICE_ACCOUNT,
    kinds::STATEFUL_SET,
    kinds::QUOTA,
    kinds::NETWORK_POLICY,
    kinds::ROLE_BINDING,
];

pub async fn measure(stage: &Stage) -> Result<Vec<Sample>> {
    let cores = f64::from(u32::try_from(std::thread::available_parallelism()?.get())?);
    let empty = load_at_rest(stage).await?;
    let start = cost_of_a_start(stage, empty).await?;
    let (space, began) = (stage.host.space("fleet").await?, Instant::now());
    stage.afterwards(clear(stage.host.clone(), space.name.clone()));
    populate(&space, AWAKE, &json!({"spec": stage.spec}), "Ready").await?;
    let seconds = began.elapsed().as_secs_f64();
    let each = (load_at_rest(stage).await? - empty) / f64::from(AWAKE);
    println!("A start takes {start:.1} s of a core. At rest the host takes {empty:.2} cores, and a tenant {each:.3}");
    Ok(vec![FLEET_READY.alone(seconds).above(least_seconds(start, cores - empty, each))])
}

/// Each start has the cores that the tenants before it leave, if any are left.
fn least_seconds(start: f64, cores: f64, each: f64) -> Option<f64> {
    let left = (0..AWAKE).map(|running| cores - each * f64::from(running));
    left.map(|left| (left > 0.0).then_some(start / left)).sum()
}

/// The cores that all processes but Sublet's take, once they have calmed down.
async fn load_at_rest(stage: &Stage) -> Result<f64> {
    sleep(AFTERMATH).await;
    let own = own_processes(stage, Filter::ALL).await?;
    let (before, began) = (time_of_others(&own)?, Instant::now());
    sleep(AFTERMATH).await;
    Ok((time_of_others(&own)? - before) / began.elapsed().as_secs_f64())
}

/// The seconds of processor time that one tenant takes to turn Ready, in all processes but Sublet's.
async fn cost_of_a_start(stage: &Stage, load_at_rest: f64) -> Result<f64> {
    let operators = own_processes(stage, OPERATORS).await?;
    let (before, began) = (time_of_others(&operators)?, Instant::now());
    let tenant = stage.request_tenant().await?;
    tenant.until_ready().await?;
    let spent = time_of_others(&operators)? - before - load_at_rest * began.elapsed().as_secs_f64();
    let syncer = processor_time(&Process::all_of(&tenant.syncer_pod().await?).await?)?;
    remove(&stage.host, &tenant.address).await.and(Ok(spent - syncer))
}

fn time_of_others(own: &[Process]) -> Result<f64> {
    Ok(machine_time()? - processor_time(own)?)
}

fn processor_time(processes: &[Process]) -> Result<f64> {
    processes.iter().map(Process::processor_time).sum()
}

pub async fn sleepers(stage: &Stage) -> Result<Vec<Sample>> {
    let larger = |sizes: Vec<f64>| sizes.into_iter().fold(0.0, f64::max);
    let (space, before) = (stage.host.space("fleet").await?, larger(operator_memory(stage).await?));
    populate_asleep(&space, SLEEPING).await?;
    stage.afterwards(clear(stage.host.clone(), space.name.clone()));
    // Every tenant is reconciled within a minute, and its usage has settled after the first of these.
    sleep(LONGEST_PERIOD).await;
    let versions = versions_of_the_fleet(&stage.host).await?;
    sleep(LONGEST_PERIOD).await;
    let memory = FLEET_OPERATOR.beside(larger(operator_memory(stage).await?), before);
    let later = versions_of_the_fleet(&stage.host).await?;
    let written: BTreeSet<_> = versions.symmetric_difference(&later).map(|(object, _)| object).collect();
    written.iter().take(10).for_each(|object| println!("{object} was written"));
    let own = list_seconds(&stage.host, "sublet", &["list"]).await?;
    let list = FLEET_LIST.beside(own, list_seconds(&stage.host, "kubectl", &["get", "virtualclusters"]).await?);
    Ok(vec![memory, list, FLEET_WRITES.alone(u32::try_from(written.len())?.into())])
}

async fn list_seconds(host: &Cluster, program: &str, command: &[&str]) -> Result<f64> {
    let began = Instant::now();
    let output = host.command(program).args(command).args(["-A", "-o", "wide"]).output().await?;
    let lines = String::from_utf8(output.stdout)?.lines().count();
    ensure!(lines > usize::try_from(SLEEPING)?, "{program} lists {lines}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(began.elapsed().as_secs_f64())
}

/// The VirtualClusters, the classes and all that is made for tenants, each with its resource version.
async fn versions_of_the_fleet(host: &Cluster) -> Result<BTreeSet<(String, String)>> {
    let (mut versions, own) = (BTreeSet::new(), [VIRTUAL_CLUSTER, kinds::CLASS].map(|resource| (resource, "")));
    for (resource, labels) in MADE.map(|resource| (resource, names::TENANT)).into_iter().chain(own) {
        let objects = host.api.list(resource, "", Filter::labels(labels)).await?;
        versions.extend(
            objects.iter().map(|one| (resource.of(one).to_string(), one.text("metadata.resourceVersion").to_owned())),
        );
    }
    Ok(versions)
}

pub async fn cycles(stage: &Stage, count: u32) -> Result<Vec<Sample>> {
    let cycle = async |index: u32| {
        let tenant = stage.request_tenant().await?;
        // A deletion in the midst of a start is the likelier to leave something.
        match index % STAGES {
            0 => drop(tenant.until_ready().await?),
            stage => sleep(STAGE_LENGTH * (stage - 1)).await,
        }
        remove(&stage.host, &tenant.address).await?;
        anyhow::Ok(tenant.id.clone())
    };
    let first = cycle(0).await?;
    let after_first = operator_memory(stage).await?.iter().sum();
    let mut ids: Vec<_> = stream::iter(1..count).map(cycle).buffer_unordered(AT_ONCE).try_collect().await?;
    ids.push(first);
    sleep(AFTERMATH).await;
    let mut left = 0_u32;
    for resource in MADE {
        for object in stage.host.api.list(resource, "", Filter::labels(names::TENANT)).await? {
            if ids.iter().any(|id| object.label(names::TENANT) == Some(id.as_str())) {
                println!("{} is left", resource.of(&object));
                left += 1;
            }
        }
    }
    let memory = CYCLES_OPERATOR.beside(operator_memory(stage).await?.iter().sum(), after_first);
    Ok(vec![CYCLES.alone(count.into()), CYCLES_LEFTOVERS.alone(left.into()), memory])
}

pub async fn populate_asleep(space: &Space, count: u32) -> Result<()> {
    let mut fields = sleep_request();
    // This class makes no volume until a pod asks for it.
    fields.set("spec.controlPlane.storage.storageClassName", "late");
    populate(space, count, &fields, ASLEEP).await
}

/// Creates VirtualClusters with one `kubectl apply`, and waits until a condition holds for them all.
async fn populate(space: &Space, count: u32, fields: &Value, condition: &str) -> Result<()> {
    let cluster = |index| space.at(VIRTUAL_CLUSTER, &format!("tenant-{index}")).object(fields.clone());
    let items: Vec<_> = (0..count).map(cluster).collect();
    space.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()).await?;
    within(PATIENCE, &format!("{count} tenants are {condition}"), async || {
        // Listing them all is itself a load.
        sleep(Duration::from_secs(1) + Duration::from_millis(10) * count).await;
        let done = space
            .list(VIRTUAL_CLUSTER, "")
            .await?
            .iter()
            .filter(|cluster| cluster.is_condition_true(condition))
            .count();
        println!("{done} of {count} are {condition}");
        ensure!(done == items.len(), "{done} are");
        Ok(())
    })
    .await
}

pub async fn clear(host: Cluster, namespace: String) -> Result<()> {
    let address = NAMESPACE.at("", &namespace);
    host.api.delete(&address, host.get(&address).await?.uid(), None).await?;
    within(PATIENCE, "the fleet is gone", async || {
        ensure!(host.api.get(&address).await?.is_none(), "its namespace is still there");
        Ok(())
    })
    .await
}

/// Of the operators and the syncers, whichever `filter` selects.
async fn own_processes(stage: &Stage, filter: Filter<'_>) -> Result<Vec<Process>> {
    let pods = stage.host.api.list(POD, OPERATOR_NAMESPACE, filter).await?;
    let processes = Process::all_in(pods.iter().filter(|pod| !pod.is_terminating())).await?;
    ensure!(!processes.is_empty(), "no operator runs");
    Ok(processes)
}

pub async fn operators(stage: &Stage) -> Result<Vec<Process>> {
    own_processes(stage, OPERATORS).await
}

/// Of each replica, in MiB.
async fn operator_memory(stage: &Stage) -> Result<Vec<f64>> {
    operators(stage).await?.iter().map(Process::memory).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_floor_counts_the_tenants_that_run_already() {
        let floor = |each| least_seconds(8.0, 2.0, each).map(f64::round);
        assert_eq!([0.0, 0.04, 0.1].map(floor), [Some(100.0), Some(137.0), None]);
    }
}
