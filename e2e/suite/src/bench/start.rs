//! From the creation of a VirtualCluster to its first Ready pod.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use sublet_core::json::Json;
use sublet_core::resource::{Address, POD, SERVICE};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::batch::sleeper;
use super::figures::{START, Sample};
use super::stage::{Stage, remove};
use super::watch::poll;
use crate::{Cluster, Tenant};

const CONNECT_LIMIT: Duration = Duration::from_millis(30);

pub async fn measure(stage: &Stage) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    for _ in 0..stage.runs {
        let (direct, began) = (stage.direct.at(POD, "first"), Instant::now());
        run_pod(&stage.host, &direct).await?;
        let baseline = began.elapsed().as_secs_f64();

        let began = Instant::now();
        let tenant = stage.request_tenant().await?;
        until_listening(&tenant).await?;
        run_pod(&tenant, &POD.at("default", "first")).await?;
        samples.push(START.beside(began.elapsed().as_secs_f64(), baseline));

        tokio::try_join!(remove(&stage.host, &direct), remove(&stage.host, &tenant.address))?;
    }
    Ok(samples)
}

/// A connection to a Service with no endpoint may hang until TCP tries again, which would add seconds to the figure.
async fn until_listening(tenant: &Tenant) -> Result<()> {
    let service = tenant.host.get(&SERVICE.keyed(&tenant.address.key)).await?;
    poll("the tenant's API listens", async || {
        timeout(CONNECT_LIMIT, TcpStream::connect((service.text("spec.clusterIP"), 443))).await??;
        Ok(())
    })
    .await
}

/// Creates a pod as soon as the API takes it, and waits until it is Ready.
pub async fn run_pod(cluster: &Cluster, address: &Address) -> Result<()> {
    let pod = address.object(sleeper(1));
    poll("the API takes a pod", async || match cluster.api.create(address, &pod).await {
        // An earlier attempt may have lost only its reply.
        Err(error) if error.code() != Some(409) => Err(error.into()),
        _ => Ok(()),
    })
    .await?;
    poll("the pod is Ready", async || {
        let pod = cluster.get(address).await?;
        ensure!(pod.is_condition_true("Ready"), "it has the status {}", pod["status"]);
        Ok(())
    })
    .await
}
