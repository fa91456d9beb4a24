//! How long `sublet migrate` takes to cut over ten PVCs, from a stand-in for vcluster. One run.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use sublet_core::json::Json;
use sublet_core::resource::POD;
use sublet_runtime::api::Filter;

use super::figures::{CUT_OVER, Sample};
use super::stage::Stage;
use crate::programs::vcluster::{SHOP, StandIn, until_step};
use crate::{Tenant, eventually};

const VOLUMES: usize = 10;

pub async fn measure(stage: &Stage) -> Result<Vec<Sample>> {
    let charts = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data");
    let stand_in = Box::pin(StandIn::start(&stage.host, &charts, VOLUMES)).await?;
    let mut run = stand_in.spawn("dev --apply")?;
    until_step(&mut run, "StopSource").await?;
    let began = Instant::now();
    let output = run.wait_with_output().await?;
    let steps = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "sublet migrate: {steps}");
    println!("{steps}The command ended {:.0?} after StopSource", began.elapsed());
    let tenant = Tenant::open(&stage.host, &stand_in.tenant()).await?;
    eventually("every pod is Ready in the tenant", async || {
        let pods = tenant.api.list(POD, SHOP, Filter::ALL).await?;
        ensure!(pods.iter().filter(|pod| pod.is_condition_true("Ready")).count() == VOLUMES + 1);
        Ok(())
    })
    .await?;
    let took = began.elapsed().as_secs_f64();
    stand_in.migrate("dev --confirm").await?;
    stage.afterwards(stand_in.remove());
    Ok(vec![CUT_OVER.alone(took)])
}
