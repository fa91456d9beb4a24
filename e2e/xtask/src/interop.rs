//! The main job on each minor version of Kubernetes, and upstream's conformance suite. They need long builds, so they
//! are no part of `cargo xtask test`.

use std::ffi::OsString;

use anyhow::{Result, ensure};

use crate::host::{Choice, Host};
use crate::process::{Run, step};
use crate::workspace::{Profile, Workspace};
use crate::{demo, install};

const MINORS: [&str; 5] = ["1.33", "1.34", "1.35", "1.36", "1.37"];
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
}

pub fn run(workspace: &Workspace, Arguments { minors, suite }: Arguments) -> Result<()> {
    match suite {
        Some(Suite::Conformance { kubernetes, arguments }) => conformance(workspace, &kubernetes, &arguments),
        None => main_job(workspace, &minors),
    }
}

fn conformance(workspace: &Workspace, minor: &str, arguments: &[OsString]) -> Result<()> {
    let host = Host::new(workspace, Profile::DEV, Choice::local(minor))?;
    host.start()?;
    let programs = workspace.programs(Profile::DEV)?;
    install::deploy(&host, &programs)?;
    step("Loading the suite's images");
    let suite = workspace.local_host("load-conformance").read()?;
    let reports = workspace.target.join("conformance").join(minor);
    let mut scenario = host.command(programs.get("scenario")?);
    scenario.args(["conformance", "--suite", suite.trim(), "--reports"]).arg(reports).args(arguments).run()
}

fn main_job(workspace: &Workspace, minors: &[String]) -> Result<()> {
    let mut failed = Vec::new();
    for minor in minors {
        step(&format!("Kubernetes {minor}, as host and as tenant"));
        match run_on(workspace, minor) {
            Ok(()) => step(&format!("Kubernetes {minor} passed")),
            Err(error) => failed.push(format!("{minor}: {error:#}")),
        }
    }
    ensure!(failed.is_empty(), "{}", failed.join("; "));
    Ok(())
}

fn run_on(workspace: &Workspace, minor: &str) -> Result<()> {
    let host = Host::new(workspace, Profile::DEV, Choice::local(minor))?;
    host.start()?;
    let programs = workspace.programs(Profile::DEV)?;
    install::deploy(&host, &programs)?;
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
