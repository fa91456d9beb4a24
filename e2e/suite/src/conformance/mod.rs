//! Runs upstream's unmodified conformance suite. Ginkgo's reports are the only state, so an interrupted run resumes.

mod left_out;
mod results;

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::{Value, json};
use sublet_core::json::Json;
use tokio::process::Command;

use self::results::Results;
use crate::{Cluster, Tenant};

const CLASS: &str = include_str!("../../../../config/samples/conformance.yaml");
const PROCESSES: usize = 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// Default: all
    targets: Vec<Target>,
    /// Runs only the tests whose last result is a failure
    #[arg(long, conflicts_with = "restart")]
    failed: bool,
    /// Forgets the earlier results
    #[arg(long)]
    restart: bool,
    /// The directory that has ginkgo and e2e.test
    #[arg(long)]
    suite: PathBuf,
    /// The directory for Ginkgo's reports
    #[arg(long)]
    reports: PathBuf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Target {
    /// The local host itself, as the control
    Host,
    /// A tenant with an empty spec, of the class in config/samples/conformance.yaml
    Tenant,
    /// A tenant with an empty spec, of the class `default`, which refuses what some tests need
    DefaultClass,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let listed = list(&arguments).await?;
    let targets = if arguments.targets.is_empty() { Target::value_variants() } else { &arguments.targets };
    let (mut summary, mut passed) = (Vec::new(), true);
    for target in targets {
        let name = target.to_possible_value().context("a target has no name")?.get_name().to_owned();
        let directory = arguments.reports.join(&name);
        if arguments.restart && directory.exists() {
            std::fs::remove_dir_all(&directory)?;
        }
        std::fs::create_dir_all(&directory)?;
        let earlier = with_reports(listed.clone(), &directory)?;
        let wanted = earlier.wanted(arguments.failed);
        if !wanted.is_empty() {
            println!("Running {} tests on {name}. The reports and logs are in {}", wanted.len(), directory.display());
            test(&arguments.suite, *target, &wanted, &directory).await?;
        }
        let results = with_reports(listed.clone(), &directory)?;
        passed &= results.all_runnable_passed() || *target == Target::DefaultClass && results.wanted(false).is_empty();
        summary.push(format!("{name}: {results}"));
    }
    println!("{}", summary.join("\n"));
    ensure!(passed, "not every test has passed");
    Ok(())
}

fn read(report: &Path) -> Result<Value> {
    serde_json::from_slice(&std::fs::read(report)?).with_context(|| format!("cannot read {}", report.display()))
}

async fn list(Arguments { suite, reports, .. }: &Arguments) -> Result<Results> {
    std::fs::create_dir_all(reports)?;
    let report = reports.join("tests.json");
    let mut dry_run = Command::new(suite.join("e2e.test"));
    dry_run.args(["--ginkgo.dry-run", "--ginkgo.label-filter=Conformance", "--ginkgo.json-report"]).arg(&report);
    let output = dry_run.output().await.context("cannot start e2e.test")?;
    ensure!(output.status.success(), "cannot list the tests: {}", String::from_utf8_lossy(&output.stderr));
    Ok(Results::listed_in(&read(&report)?))
}

/// The reports are named by their time, so the newest result of a test wins.
fn with_reports(mut results: Results, directory: &Path) -> Result<Results> {
    let mut files = std::fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.sort();
    for report in files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "json")) {
        results.add(&read(report)?);
    }
    Ok(results)
}

async fn tenant(host: &Cluster, target: Target) -> Result<Option<Tenant>> {
    let spec = match target {
        Target::Host => return Ok(None),
        Target::DefaultClass => json!({}),
        Target::Tenant => {
            let mut class: Value = serde_saphyr::from_str(CLASS)?;
            class.unset("spec.namespaceSelector");
            json!({"className": host.class(class["spec"].take()).await?})
        }
    };
    Tenant::own_untuned("conformance", spec).await.map(Some)
}

async fn test(suite: &Path, target: Target, wanted: &[&str], directory: &Path) -> Result<()> {
    let host = Cluster::host().await?;
    let tenant = tenant(&host, target).await?;
    let cluster = tenant.as_deref().unwrap_or(&host);
    let (serial, parallel): (Vec<&str>, Vec<&str>) = wanted.iter().partition(|name| name.contains("[Serial]"));
    for (names, processes) in [(parallel, PROCESSES), (serial, 1)].iter().filter(|(names, _)| !names.is_empty()) {
        let stem = directory.join(jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S").to_string());
        let (report, log) = (stem.with_extension("json"), std::fs::File::create(stem.with_extension("log"))?);
        // Without `kill_on_drop`, so that Ginkgo writes its report after an interrupt.
        let mut ginkgo = Command::new(suite.join("ginkgo"));
        ginkgo.args(["--no-color", "--silence-skips", "--timeout=6h", "--label-filter=Conformance"]);
        ginkgo.arg(format!("--procs={}", names.len().min(*processes))).arg("--json-report").arg(&report);
        ginkgo.args(names.iter().map(|name| format!("--focus={}$", regex::escape(name))));
        ginkgo.arg(suite.join("e2e.test")).args(["--", "--provider=skeleton", "--kubeconfig"]).arg(&cluster.kubeconfig);
        ginkgo
            .stdin(Stdio::null())
            .stderr(log.try_clone()?)
            .stdout(log)
            .status()
            .await
            .context("cannot start ginkgo")?;
        ensure!(report.exists(), "ginkgo wrote no report: see {}", stem.with_extension("log").display());
    }
    Ok(())
}
