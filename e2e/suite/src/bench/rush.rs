//! Claims that empty a pool at once, while the operator's leader is killed.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Context, Result};
use futures::FutureExt;
use futures::future::{join_all, select_ok, try_join_all};
use sublet_core::json::Json;
use sublet_core::resource::{LEASE, POD, VIRTUAL_CLUSTER};
use sublet_runtime::api::Filter;

use super::figures::{RUSH_LOST, RUSH_PENDING, RUSH_READY, Sample};
use super::pool::Pool;
use super::process::Process;
use super::stage::Stage;
use crate::{Cluster, OPERATOR_NAMESPACE};

const CLAIMS: u32 = 20;

pub async fn measure(stage: &Stage, at_most: u32) -> Result<Vec<Sample>> {
    let (count, mut spec) = (CLAIMS.min(at_most), stage.spec.clone());
    // The cheapest tenant to start. A claim takes any in the same way.
    spec.set("controlPlane.optimizeFor", "Speed");
    spec.set("controlPlane.storage.ephemeral", true);
    let pool = Pool::empty(stage, spec).await?;
    pool.fill(count).await?;
    pool.hold_refill().await?;
    let spares = pool.home.list(VIRTUAL_CLUSTER, "").await?;
    let leader = leader(&stage.host).await?;

    let began = Instant::now();
    let kill = async {
        select_ok((0..count).map(|index| pool.ready.one(index).boxed_local())).await?;
        leader.kill().await?;
        anyhow::Ok(Instant::now())
    };
    let (_, killed) = tokio::try_join!(try_join_all((0..count).map(|index| pool.claim(index))), kill)?;
    // A claim that never becomes Ready is part of the figure, and no error.
    let times = join_all((0..count).map(|index| pool.ready.one(index))).await;
    let early = times.iter().flatten().filter(|time| **time < killed).count();

    let mut stores = BTreeSet::new();
    for index in 0..count {
        match pool.open(index).await {
            Ok((tenant, store)) if spares.iter().any(|spare| spare.name() == tenant.address.key.name) => {
                stores.insert(store);
            }
            Ok(_) => println!("Claim {index} has none of the spares"),
            Err(error) => println!("Claim {index} has no tenant that works: {error:#}"),
        }
    }
    let mut samples = vec![
        RUSH_LOST.alone(f64::from(count - u32::try_from(stores.len())?)),
        RUSH_PENDING.alone(f64::from(count - u32::try_from(early)?)),
    ];
    let last = times.into_iter().collect::<Result<Vec<_>>>().ok().and_then(|times| times.into_iter().max());
    samples.extend(last.map(|last| RUSH_READY.alone(last.duration_since(began).as_secs_f64())));
    Ok(samples)
}

/// It is looked up beforehand, since that takes as long as serving the claims.
async fn leader(host: &Cluster) -> Result<Process> {
    let lease = host.get(&LEASE.at(OPERATOR_NAMESPACE, "sublet")).await?;
    let pods = host.api.list(POD, OPERATOR_NAMESPACE, Filter::labels("app.kubernetes.io/component=operator")).await?;
    let pod = pods.iter().find(|pod| lease.text("spec.holderIdentity").starts_with(pod.name()));
    Process::all_of(pod.context("no operator leads")?).await?.pop().context("the leader has no container")
}
