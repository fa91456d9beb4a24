//! How long a quiet tenant's pod takes while another tenant creates many at once.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::time::{MissedTickBehavior, interval};

use super::batch::{Batch, from_clients, oversized, unsynced};
use super::figures::{NEIGHBOUR, NEIGHBOUR_SLOWEST, NEIGHBOURED_BURST, Sample, median_milliseconds};
use super::stage::{Stage, remove, renew_syncer, settle};
use crate::Space;

const CALM_PODS: u32 = 20;
/// The quiet tenant's pods go by the clock. If each waited for the last, a slow phase would have few samples.
const PERIOD: Duration = Duration::from_millis(250);

struct Waits {
    median: f64,
    slowest: f64,
}

pub async fn measure(stage: &Stage, pods: u32) -> Result<Vec<Sample>> {
    let ((quiet_tenant, quiet), (noisy_tenant, noisy)) =
        tokio::try_join!(Box::pin(stage.tenant()), Box::pin(stage.new_tenant()))?;
    let mut samples = Vec::new();
    for run in 0..stage.runs {
        if run > 0 {
            renew_syncer(&noisy_tenant).await?;
        }
        tokio::try_join!(settle(quiet_tenant), settle(&noisy_tenant))?;
        let singles = Batch::new(&stage.host, quiet).await?;
        let calm = singles.one_at_a_time(0..CALM_PODS).await?.round_trip;
        singles.clear().await?;

        let contained = Batch::new(&stage.host, &noisy).await?;
        let creation = from_clients(pods, |index| contained.create(index, unsynced()));
        let ((), floor) = beside(stage, quiet, Box::pin(creation)).await?;
        contained.clear().await?;
        tokio::try_join!(settle(quiet_tenant), settle(&noisy_tenant))?;

        let burst = Batch::new(&stage.host, &noisy).await?;
        let (rates, waits) = beside(stage, quiet, Box::pin(burst.burst(pods))).await?;
        burst.clear().await?;
        samples.extend([
            NEIGHBOUR.beside(waits.median, calm).above(floor.median),
            NEIGHBOUR_SLOWEST.beside(waits.slowest, calm).above(floor.slowest),
            NEIGHBOURED_BURST.alone(rates.round_trip),
        ]);
    }
    remove(&stage.host, &noisy_tenant.address).await?;
    Ok(samples)
}

/// The round trips, in milliseconds, of the pods that are created in `quiet` for as long as `work` runs.
async fn beside<T>(stage: &Stage, quiet: &Space, work: impl Future<Output = Result<T>>) -> Result<(T, Waits)> {
    let batch = Batch::new(&stage.host, quiet).await?;
    let mut starts = Vec::new();
    let mut ticks = interval(PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let is_over = Cell::new(false);
    let probe = async {
        for index in 0..u32::MAX {
            ticks.tick().await;
            if is_over.get() {
                break;
            }
            starts.push((index, Instant::now()));
            batch.create(index, oversized()).await?;
        }
        anyhow::Ok(())
    };
    let work = async { work.await.inspect(|_| is_over.set(true)) };
    let (result, ()) = tokio::try_join!(work, probe)?;
    let mut times = Vec::new();
    for (index, began) in starts {
        times.push(batch.verdicts.one(index).await?.duration_since(began));
    }
    batch.clear().await?;
    let slowest = times.iter().max().map_or(0.0, |time| time.as_secs_f64() * 1000.0);
    Ok((result, Waits { median: median_milliseconds(&times)?, slowest }))
}
