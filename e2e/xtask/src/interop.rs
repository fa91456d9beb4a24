//! The main job on each minor version of Kubernetes, upstream's conformance suite, and real programs. They need long
//! builds, so they are no part of `cargo xtask test`.

use std::ffi::OsString;

use anyhow::{Result, ensure};

use crate::host::{Choice, Host};
use crate::process::{Run, step};
use crate::workspace::{Executables, Profile, Workspace};
use crate::{demo, install};

const MINORS: [&str; 5] = ["1.33", "1.34", "1.35", "1.36", "1.37"];
/// Each has a command `load-NAME` of the local host, and a scenario of its name.
const PROGRAMS: [&str; 11] = [
    "cloudnative-pg",
    "dra-example-driver",
    "flux",
    "karpenter",
    "virtual-kubelet",
    "opentelemetry",
    "kube-state-metrics",
    "kueue",
    "metrics-server",
    "migrate",
    "restic",
];
/// The parallel tests of what differs between minor versions. The trial includes a backup and a restore.
const TESTS: [&str; 4] = ["trial::", "newer_fields::", "versions::", "streams::every_stream"];

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Arguments {
    #[arg(value_name = "MINOR", value_parser = MINORS, default_values = MINORS)]
    minors: Vec<String>,
    #[command(subcommand)]
    suite: Option<Suite>,
}

#[derive(clap::Subcommand)]
enum Suite {
    /// Runs upstream's conformance suite against the local host and against tenants, from where it last stopped
    Conformance {
        /// The minor version of the host, the tenants and the suite
        #[arg(long, value_name = "MINOR", value_parser = ["1.34", "1.37"], default_value = "1.34")]
        kubernetes: String,
        /// Passed on to `scenario conformance`: host, tenant, default-class (default: all), --failed, --restart
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Runs real programs with Sublet
    Programs {
        #[arg(value_name = "NAME", value_parser = PROGRAMS, default_values = PROGRAMS)]
        names: Vec<String>,
    },
}

pub fn run(workspace: &Workspace, Arguments { minors, suite }: Arguments) -> Result<()> {
    match suite {
        Some(Suite::Conformance { kubernetes, arguments }) => conformance(workspace, &kubernetes, &arguments),
        Some(Suite::Programs { names }) => {
            let (host, programs) = deploy(workspace, Choice::default())?;
            each(&names, |name| {
                let loaded = workspace.local_host(&format!("load-{name}")).read()?;
                host.command(programs.get("scenario")?).args([name, &loaded]).run()?;
                if name == "restic" { recover_on_a_new_host(workspace) } else { Ok(()) }
            })
        }
        None => each(&minors, |minor| run_on(workspace, minor)),
    }
}

fn deploy(workspace: &Workspace, choice: Choice) -> Result<(Host<'_>, Executables)> {
    let host = Host::new(workspace, Profile::DEV, choice)?;
    host.start()?;
    let programs = workspace.programs(Profile::DEV)?;
    install::deploy(&host, &programs)?;
    Ok((host, programs))
}

fn recover_on_a_new_host(workspace: &Workspace) -> Result<()> {
    workspace.local_host("down").run()?;
    let (host, programs) = deploy(workspace, Choice::default())?;
    workspace.local_host("load-restic").read()?;
    host.command(programs.get("scenario")?).arg("restic-recovery").run()
}

/// A failure does not stop the others.
fn each(names: &[String], run: impl Fn(&str) -> Result<()>) -> Result<()> {
    let mut failed = Vec::new();
    for name in names {
        step(&format!("Trying {name}"));
        match run(name) {
            Ok(()) => step(&format!("{name} passed")),
            Err(error) => failed.push(format!("{name}: {error:#}")),
        }
    }
    ensure!(failed.is_empty(), "{}", failed.join("; "));
    Ok(())
}

fn conformance(workspace: &Workspace, minor: &str, arguments: &[OsString]) -> Result<()> {
    let (host, programs) = deploy(workspace, Choice::local(minor))?;
    step("Loading the suite's images");
    let suite = workspace.local_host("load-conformance").read()?;
    let reports = workspace.target.join("conformance").join(minor);
    let mut scenario = host.command(programs.get("scenario")?);
    scenario.args(["conformance", "--suite", suite.trim(), "--reports"]).arg(reports).args(arguments).run()
}

fn run_on(workspace: &Workspace, minor: &str) -> Result<()> {
    let (host, programs) = deploy(workspace, Choice::local(minor))?;
    let suite = workspace.root.join("e2e/suite");
    let mut tests = host.command(programs.get("parallel")?);
    tests.args(["--test-threads=5", "--include-ignored"]).args(TESTS).current_dir(&suite).run()?;
    host.kubectl(&["delete", "virtualclusters", "--all", "--all-namespaces", "--timeout=3m"]).read()?;
    if MINORS.last() == Some(&minor) {
        step("Upgrading one tenant through every minor version");
        workspace.local_host("load-minor").args(MINORS).run()?;
        host.command(programs.get("scenario")?).arg("upgrades").args(MINORS).run()?;
    }
    demo::run(&host, Profile::DEV)
}
