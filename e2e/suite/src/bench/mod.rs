//! The benchmark. Each part returns samples, and those replace the part's rows in the docs.

mod batch;
mod burst;
mod claims;
mod click;
mod crowd;
mod drain;
mod evictions;
mod figures;
mod flat;
mod fleet;
mod floor;
mod idle;
mod migrate;
mod nodes;
mod noisy;
mod plot;
mod pods;
mod pool;
mod process;
mod report;
mod rush;
mod scrapes;
mod stage;
mod start;
mod takeover;
mod volumes;
mod wake;
mod watch;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use futures::FutureExt;
use futures::future::LocalBoxFuture;

use self::figures::Sample;
use self::report::Report;
use self::stage::Stage;

/// How long one run of a part may take. It only ends a hang: the slowest needs about a minute.
const RUN_LIMIT: Duration = Duration::from_mins(4);

#[derive(clap::Args)]
pub struct Arguments {
    /// The parts to run. Default: all but `migrate`, `volumes`, `takeover`, `crowd`, `rush`, `fleet`, `sleepers` and `cycles`.
    #[arg(value_enum)]
    parts: Vec<Part>,
    /// How often each figure is measured.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=20))]
    runs: u32,
    /// How many tenants `cycles` creates and deletes. `flat` and `burst` have five times as many objects.
    /// `rush` makes 20 claims, or this many if that is fewer.
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    count: u32,
    /// Runs `pods` in this tenant of the same host, whatever made it, and gives it a table of its own.
    #[arg(long, value_name = "FILE")]
    tenant_kubeconfig: Option<PathBuf>,
    /// The heading of that table.
    #[arg(long, value_name = "NAME", requires = "tenant_kubeconfig")]
    tenant_name: Option<String>,
    /// Gives the tenants `controlPlane.optimizeFor: Speed`, and a table of their own.
    #[arg(long, conflicts_with = "tenant_kubeconfig")]
    speed: bool,
    /// The same with `optimizeFor: Density`.
    #[arg(long, conflicts_with_all = ["tenant_kubeconfig", "speed"])]
    density: bool,
    /// The directory that holds benchmarks.md. Default: this checkout's docs.
    #[arg(long, value_name = "DIRECTORY")]
    docs: Option<PathBuf>,
}

/// Parts run in this order: `idle` needs a tenant that has done nothing yet, and `noisy` leaves one full.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    Start,
    Claims,
    Wake,
    Click,
    Idle,
    Evictions,
    Drain,
    Pods,
    Burst,
    Nodes,
    Scrapes,
    Noisy,
    Flat,
    Migrate,
    Volumes,
    Takeover,
    Crowd,
    Rush,
    Fleet,
    Sleepers,
    Cycles,
}

impl Arguments {
    fn tuning(&self) -> Option<&'static str> {
        self.speed.then_some("Speed").or(self.density.then_some("Density"))
    }

    fn chosen(&self) -> Result<Vec<Part>> {
        if self.tenant_kubeconfig.is_some() {
            ensure!(self.parts.iter().all(|part| *part == Part::Pods), "--tenant-kubeconfig works only with `pods`");
            return Ok(vec![Part::Pods]);
        }
        let all = Part::value_variants().iter().copied();
        Ok(all.filter(|part| self.parts.is_empty() && !part.is_long() || self.parts.contains(part)).collect())
    }
}

impl Part {
    fn is_long(self) -> bool {
        matches!(
            self,
            Self::Migrate
                | Self::Volumes
                | Self::Takeover
                | Self::Crowd
                | Self::Rush
                | Self::Fleet
                | Self::Sleepers
                | Self::Cycles
        )
    }

    fn measure<'a>(
        self,
        stage: &'a Stage,
        peer: Option<&'a Path>,
        count: u32,
    ) -> LocalBoxFuture<'a, Result<Vec<Sample>>> {
        match (self, peer) {
            (Self::Start, _) => start::measure(stage).boxed_local(),
            (Self::Claims, _) => claims::measure(stage).boxed_local(),
            (Self::Idle, _) => idle::measure(stage).boxed_local(),
            (Self::Evictions, _) => evictions::measure(stage).boxed_local(),
            (Self::Drain, _) => drain::measure(stage).boxed_local(),
            (Self::Pods, None) => pods::measure(stage).boxed_local(),
            (Self::Pods, Some(kubeconfig)) => pods::measure_peer(stage, kubeconfig).boxed_local(),
            (Self::Burst, _) => burst::measure(stage, 5 * count).boxed_local(),
            (Self::Nodes, _) => nodes::measure(stage).boxed_local(),
            (Self::Scrapes, _) => scrapes::measure(stage).boxed_local(),
            (Self::Noisy, _) => noisy::measure(stage).boxed_local(),
            (Self::Flat, _) => flat::measure(stage, 5 * count).boxed_local(),
            (Self::Volumes, _) => volumes::measure(stage).boxed_local(),
            (Self::Wake, _) => wake::measure(stage).boxed_local(),
            (Self::Click, _) => click::measure(stage).boxed_local(),
            (Self::Migrate, _) => migrate::measure(stage).boxed_local(),
            (Self::Takeover, _) => takeover::measure(stage).boxed_local(),
            (Self::Crowd, _) => crowd::measure(stage).boxed_local(),
            (Self::Rush, _) => rush::measure(stage, count).boxed_local(),
            (Self::Fleet, _) => fleet::measure(stage).boxed_local(),
            (Self::Sleepers, _) => fleet::sleepers(stage).boxed_local(),
            (Self::Cycles, _) => fleet::cycles(stage, count).boxed_local(),
        }
    }
}

/// Fails if a figure cannot be measured. A goal that is not met shows in the table, and is no failure.
pub async fn run(arguments: Arguments) -> Result<()> {
    let parts = arguments.chosen()?;
    let docs =
        arguments.docs.clone().unwrap_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/reference"));
    let mut report = Report::open(&docs)?;
    let stage = Stage::new(arguments.runs, arguments.tuning()).await?;
    let measured = measure(&parts, &stage, &arguments, &mut report).await;
    println!("Cleaning up");
    let closed = stage.close().await;
    if let (Err(_), Err(error)) = (&measured, &closed) {
        eprintln!("The clean-up failed too: {error:#}");
    }
    measured.and(closed)
}

async fn measure(parts: &[Part], stage: &Stage, arguments: &Arguments, report: &mut Report) -> Result<()> {
    let peer = arguments.tenant_kubeconfig.as_deref();
    let peer_name = peer.map(|_| arguments.tenant_name.as_deref().unwrap_or("Another tenant"));
    let tuned = arguments.tuning().map(|tuning| format!("With `optimizeFor: {tuning}`"));
    let peer_name = peer_name.or(tuned.as_deref());
    for part in parts {
        let (name, began) = (format!("{part:?}").to_lowercase(), Instant::now());
        println!("Measuring `{name}`");
        let limit = RUN_LIMIT * if part.is_long() { arguments.count + 30 } else { stage.runs + 1 };
        let samples = tokio::select! {
            samples = part.measure(stage, peer, arguments.count) => samples.with_context(|| format!("cannot measure `{name}`"))?,
            () = tokio::time::sleep(limit) => bail!("`{name}` did not end within {limit:?}"),
            _ = tokio::signal::ctrl_c() => bail!("interrupted"),
        };
        let table = report.record(peer_name, &samples)?;
        println!("\n{table}\n\n`{name}` took {:.0?}", began.elapsed());
        stage.tidy().await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        arguments: Arguments,
    }

    fn chosen(line: &str) -> Result<Vec<Part>> {
        Command::try_parse_from(line.split(' '))?.arguments.chosen()
    }

    #[test]
    fn parts_run_once_and_in_their_own_order() {
        assert_eq!(
            [
                chosen("bench").unwrap(),
                chosen("bench cycles sleepers fleet rush crowd takeover volumes migrate").unwrap()
            ]
            .concat(),
            Part::value_variants()
        );
        assert_eq!(chosen("bench pods idle pods").unwrap(), [Part::Idle, Part::Pods]);
    }

    #[test]
    fn only_pods_can_be_measured_in_another_tenant() {
        assert_eq!(chosen("bench --tenant-kubeconfig file").unwrap(), [Part::Pods]);
        assert!(chosen("bench idle --tenant-kubeconfig file").is_err());
    }

    #[test]
    fn zero_runs_are_refused() {
        assert!(chosen("bench --runs 0").is_err());
    }
}
