//! Runs the tests.

use anyhow::{Context, Result, ensure};

use crate::host::{Choice, Host};
use crate::process::{Run, step};
use crate::workspace::{self, Executables, Profile, Workspace};
use crate::{image, install};

/// The label on what the tests make on the host.
const OWNED: &str = "e2e.sublet.test/owned";
const TENANT_NAMESPACE: &str = "e2e-tenants";

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Runs only the tests whose names contain one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Runs only this part
    #[arg(long, value_name = "PART")]
    only: Option<Part>,
    /// Leaves out the end-to-end tests that are marked as long
    #[arg(long)]
    skip_long: bool,
    /// Leaves out the end-to-end tests whose names contain this. Repeat it for more
    #[arg(long, value_name = "FILTER")]
    skip: Vec<String>,
    /// Keeps what an earlier run left on the host, such as the shared tenants
    #[arg(long)]
    keep: bool,
    /// A shell command to run beside the serial tests, which mostly wait
    #[arg(long, value_name = "COMMAND")]
    meanwhile: Option<String>,
    #[command(flatten)]
    profile: Profile,
    #[command(flatten)]
    choice: Choice,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
enum Part {
    Unit,
    Parallel,
    Serial,
}

pub fn run(workspace: &Workspace, arguments: Arguments) -> Result<()> {
    let Arguments { filters, only, skip_long, skip, keep, meanwhile, profile, choice } = arguments;
    let host = Host::new(workspace, profile, choice)?;
    ensure!(
        host.is_local() || only != Some(Part::Serial),
        "the serial tests drain and stop nodes, so they run only on the local host"
    );
    let wanted = |part: Part| only.is_none_or(|only| only == part) && (part != Part::Serial || host.is_local());
    let needs_host = only != Some(Part::Unit);

    // Much of a first start is waiting for downloads.
    let (programs, started) =
        side_by_side(|| workspace.programs(profile), || if needs_host { start(&host) } else { Ok(()) });
    let programs = started.and(programs)?;
    if needs_host {
        prepare(&host, &programs, keep)?;
    }
    let end_to_end = |name: &str, threads: &str| {
        step(&format!("Running the {name} tests"));
        let mut command = host.command(programs.get(name)?);
        command.args(["--test-threads", threads]).args(&filters).current_dir(workspace.root.join("e2e/suite"));
        command.args((!skip_long).then_some("--include-ignored"));
        command.args(skip.iter().flat_map(|name| ["--skip", name]));
        command.run().with_context(|| format!("the {name} tests failed"))
    };
    let serial = || {
        if !keep {
            clear_the_way(&host)?;
        }
        end_to_end("serial", "1")
    };
    let unit = || {
        step("Running the unit tests");
        let mut command = workspace.cargo("test", profile);
        command.args(["--tests", "--quiet", "--no-fail-fast", "--"]).args(&filters);
        command.run().context("the unit tests failed")
    };
    let first_release = || workspace.local_host("install-first-release").run();
    let other = |line: &String| workspace::command(&workspace.root, "sh").args(["-c", line]).run();

    let parallel = wanted(Part::Parallel).then(|| end_to_end("parallel", "4"));
    let (serial, rest) = side_by_side(
        || wanted(Part::Serial).then(serial),
        || [wanted(Part::Serial).then(first_release), wanted(Part::Unit).then(unit), meanwhile.as_ref().map(other)],
    );
    let outcomes = [parallel, serial].into_iter().chain(rest).flatten();
    let failures: Vec<_> = outcomes.filter_map(Result::err).map(|error| error.to_string()).collect();
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    step("The tests passed");
    Ok(())
}

fn side_by_side<A, B: Send>(one: impl FnOnce() -> A, other: impl FnOnce() -> B + Send) -> (A, B) {
    std::thread::scope(|scope| {
        let other = scope.spawn(other);
        (one(), other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

fn start(host: &Host) -> Result<()> {
    host.start()?;
    if host.is_local() {
        host.workspace.local_host("timers").arg("coarse").run()?;
        step("Loading the programs that only the tests use");
        host.workspace.local_host("extras").run()
    } else {
        step(&format!("Skipping the serial tests. The others need {} and a route to Services", image::FIXTURE));
        Ok(())
    }
}

fn prepare(host: &Host, programs: &Executables, keep: bool) -> Result<()> {
    // The nodes come first, since Sublet's own pods need them. Its tenants go last, since that needs Sublet.
    if !keep && host.is_local() {
        let schedulable = r#"--patch={"spec": {"unschedulable": null, "taints": null}}"#;
        host.kubectl(&["patch", "node", "node1", "node2", "node3", "--type=merge", schedulable]).read()?;
    }
    install::deploy(host, programs)?;
    if keep { Ok(()) } else { clear_leftovers(host) }
}

/// Whatever the parallel tests left would have to be moved by every drain.
fn clear_the_way(host: &Host) -> Result<()> {
    let except = |name| format!("--field-selector=metadata.name!={name}");
    host.kubectl(&["delete", "virtualclusters", "--namespace", TENANT_NAMESPACE, &except("shared")]).read()?;
    host.kubectl(&["delete", "namespaces", "--selector", OWNED, &except(TENANT_NAMESPACE), "--timeout=3m"]).read()?;
    Ok(())
}

fn clear_leftovers(host: &Host) -> Result<()> {
    step("Clearing what an earlier run left");
    host.kubectl(&["delete", "virtualclusters", "--all", "--namespace", TENANT_NAMESPACE, "--timeout=3m"]).read()?;
    // Namespaces go before the classes and definitions that their objects use.
    for kinds in ["nodes,namespaces", "virtualclusterclasses,storageclasses,priorityclasses,ingressclasses,crds"] {
        host.kubectl(&["delete", kinds, "--selector", OWNED, "--timeout=3m"]).read()?;
    }
    Ok(())
}
