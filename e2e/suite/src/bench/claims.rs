//! From a claim on a full pool to a kubeconfig that works, and to the first Ready pod.

use std::time::Instant;

use anyhow::Result;
use sublet_core::resource::POD;

use super::figures::{CLAIM_KUBECONFIG, CLAIM_POD, CLAIM_POD_REFILLING, Sample};
use super::pool::Pool;
use super::stage::{Stage, remove};
use super::start::run_pod;
use crate::Tenant;

pub async fn measure(stage: &Stage) -> Result<Vec<Sample>> {
    let pool = Pool::empty(stage, stage.spec.clone()).await?;
    let (cold, _) = time_kubeconfig(&pool, 0).await?;
    // No tenant is deleted before the end, since that takes processor time too.
    pool.fill(stage.runs + 1).await?;
    pool.hold_refill().await?;
    let mut samples = Vec::new();
    for run in 1..=stage.runs {
        let direct = time_direct_pod(stage).await?;
        let (kubeconfig, pod) = time_claim(&pool, run).await?;
        samples.extend([CLAIM_KUBECONFIG.beside(kubeconfig * 1000.0, cold * 1000.0), CLAIM_POD.beside(pod, direct)]);
    }
    pool.fill(1).await?;
    pool.allow_refill().await?;
    let direct = time_direct_pod(stage).await?;
    samples.push(CLAIM_POD_REFILLING.beside(time_claim(&pool, stage.runs + 1).await?.1, direct));
    Ok(samples)
}

async fn time_direct_pod(stage: &Stage) -> Result<f64> {
    let (address, began) = (stage.direct.at(POD, "first"), Instant::now());
    run_pod(&stage.host, &address).await?;
    let seconds = began.elapsed().as_secs_f64();
    remove(&stage.host, &address).await?;
    Ok(seconds)
}

/// The seconds until the tenant has answered a request with the claim's kubeconfig.
async fn time_kubeconfig(pool: &Pool, index: u32) -> Result<(f64, Tenant)> {
    let began = Instant::now();
    pool.claim(index).await?;
    pool.ready.one(index).await?;
    let (tenant, _) = pool.open(index).await?;
    Ok((began.elapsed().as_secs_f64(), tenant))
}

/// The seconds until the kubeconfig works, and until a pod is Ready.
async fn time_claim(pool: &Pool, index: u32) -> Result<(f64, f64)> {
    let began = Instant::now();
    let (kubeconfig, tenant) = time_kubeconfig(pool, index).await?;
    run_pod(&tenant, &POD.at("default", "first")).await?;
    Ok((kubeconfig, began.elapsed().as_secs_f64()))
}
