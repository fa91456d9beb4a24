//! The short form of `cargo xtask chaos`.

use sublet_e2e::chaos::{self, Arguments};
use sublet_e2e::prelude::*;
use tokio_util::sync::CancellationToken;

#[tokio::test]
#[ignore = "long"]
async fn nothing_is_lost_in_a_short_run_of_faults() -> Result<()> {
    let arguments = Arguments { seed: Some(1), faults: 14, short: true, replicas: None };
    let report = Box::pin(chaos::run(&arguments, &CancellationToken::new())).await?;
    ensure!(report.is_clean(), "{report}");
    ensure!(report.writes.granted > 0 && report.evictions.asked > 0, "there was no load:\n{report}");
    ensure!(report.records > 0, "no record was read back:\n{report}");
    Ok(())
}
