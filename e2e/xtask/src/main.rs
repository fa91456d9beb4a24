//! Builds, installs and tests Sublet on a local host.

mod demo;
mod generate;
mod host;
mod image;
mod install;
mod interop;
mod process;
mod suite;
mod workspace;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::host::{Choice, Host};
use crate::process::{Run, step};
use crate::workspace::{Profile, Workspace};

/// Builds, installs and tests Sublet on a local host: a real Kubernetes cluster on this machine.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Creates a tenant, deploys an application in it, and drains the host's nodes
    Demo {
        #[command(flatten)]
        profile: Profile,
        #[command(flatten)]
        choice: Choice,
    },
    /// Runs the unit tests and the end-to-end tests
    Test(suite::Arguments),
    /// Runs the demo, a backup and a restore on each minor version of Kubernetes, as host and as tenant
    Interop(interop::Arguments),
    /// Starts the local host and deploys the current code on it
    Up(Profile),
    /// Stops the local host and removes its state
    Down,
    /// Runs a command on the local host's network, with KUBECONFIG set and kubectl, helm and sublet on the PATH
    Run {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Puts an image archive on every node of the local host
    Load { archive: PathBuf },
    /// Writes Sublet's image as an archive for `kind load image-archive` or skopeo, and prints its path
    Image {
        /// Default: images/sublet.tar in cargo's target directory
        archive: Option<PathBuf>,
    },
    /// Measures a release build on the local host
    Bench {
        /// Passed on to `scenario bench`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Injects seeded faults into a tenant under load, and checks that nothing was lost
    Chaos {
        /// Passed on to `scenario chaos`: --seed N, --faults N (default 500), --replicas 1|3, --short
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Writes the CRDs, the API reference and config/install.yaml
    Generate {
        /// Changes nothing, and fails if a file is out of date
        #[arg(long)]
        check: bool,
    },
}

fn main() -> ExitCode {
    if let Err(error) = perform(Task::parse()) {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn perform(task: Task) -> Result<()> {
    let workspace = Workspace::find()?;
    match task {
        Task::Demo { profile, choice } => demo::run(&Host::new(&workspace, profile, choice)?, profile),
        Task::Test(arguments) => suite::run(&workspace, arguments),
        Task::Interop(arguments) => interop::run(&workspace, arguments),
        Task::Up(profile) => {
            let host = Host::local(&workspace, profile)?;
            host.start()?;
            install::deploy(&host, &workspace.programs(profile)?)?;
            step("Sublet is installed. Try: cargo xtask run -- kubectl get nodes");
            Ok(())
        }
        Task::Down => workspace.local_host("down").run(),
        Task::Run { command } => {
            let error = Host::local(&workspace, Profile::DEV)?.enter().args(command).exec();
            Err(error).context("cannot start e2e/host/local-host")
        }
        Task::Load { archive } => workspace.local_host("load").arg(archive).run(),
        Task::Image { archive } => {
            let archive = archive.unwrap_or_else(|| image::archive(&workspace, "sublet"));
            image::sublet(&workspace, workspace.release_sublet()?.get("sublet")?, &archive)?;
            println!("{}", archive.display());
            Ok(())
        }
        Task::Bench { arguments } => bench(&workspace, &arguments),
        Task::Chaos { arguments } => chaos(&workspace, &arguments),
        Task::Generate { check } => generate::run(&workspace, check),
    }
}

fn bench(workspace: &Workspace, arguments: &[OsString]) -> Result<()> {
    let host = Host::local(workspace, Profile::RELEASE)?;
    host.start()?;
    let programs = workspace.programs(Profile::DEV)?.overridden_by(workspace.release_sublet()?);
    install::deploy(&host, &programs)?;
    if arguments.iter().any(|argument| argument == "volumes") {
        workspace.local_host("load-restic").read()?;
    }
    workspace.local_host("timers").arg("exact").run()?;
    step("Measuring");
    host.command(programs.get("scenario")?).arg("bench").args(arguments).current_dir(&workspace.root).run()
}

fn chaos(workspace: &Workspace, arguments: &[OsString]) -> Result<()> {
    let host = Host::local(workspace, Profile::DEV)?;
    host.start()?;
    let programs = workspace.programs(Profile::DEV)?;
    install::deploy(&host, &programs)?;
    if !arguments.iter().any(|argument| argument == "--short") {
        step("Loading the versions to upgrade from");
        workspace.local_host("load-minor").args(["1.32", "1.33"]).run()?;
    }
    step("Injecting faults");
    // In this process's place, so that an interrupt leaves it time to undo its faults.
    let error = host.command(programs.get("scenario")?).arg("chaos").args(arguments).exec();
    Err(error).context("cannot start e2e/host/local-host")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parses(line: &str) -> bool {
        Task::try_parse_from(line.split(' ')).is_ok()
    }

    #[test]
    fn an_existing_cluster_needs_both_a_kubeconfig_and_an_image() {
        for task in ["demo", "test"] {
            assert!(parses(&format!("xtask {task}")));
            assert!(parses(&format!("xtask {task} --kubeconfig file --image example.com/sublet:1")));
            assert!(!parses(&format!("xtask {task} --kubeconfig file")));
            assert!(!parses(&format!("xtask {task} --image example.com/sublet:1")));
        }
    }

    #[test]
    fn interop_takes_minor_versions_or_a_suite() {
        for line in
            ["", " 1.33 1.37", " programs flux", " conformance", " conformance --kubernetes 1.37 tenant --failed"]
        {
            assert!(parses(&format!("xtask interop{line}")), "{line}");
        }
        assert!(!parses("xtask interop 1.33 conformance"));
    }

    #[test]
    fn the_flags_of_a_command_to_run_are_its_own() {
        let task = Task::try_parse_from(["xtask", "run", "--", "kubectl", "--help"]).unwrap();
        assert!(matches!(task, Task::Run { command } if command == ["kubectl", "--help"]));
    }
}
