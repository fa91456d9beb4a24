//! `sublet completions`, and the answers that its script asks this program for.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory, FromArgMatches};
use clap_complete::aot::Shell;
use clap_complete::env::{CompleteEnv, Shells};
use clap_complete::{ArgValueCandidates, CompletionCandidate};
use sublet_core::json::Json;
use sublet_core::resource::{Resource, VIRTUAL_CLUSTER, VIRTUAL_CLUSTER_CLAIM, VIRTUAL_CLUSTER_POOL};
use sublet_runtime::api::Filter;

use crate::host::Flags;
use crate::{Line, output};

const VARIABLE: &str = "SUBLET_COMPLETE";
/// The shell takes no input meanwhile.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Arguments {
    shell: Shell,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (shells, mut script) = (Shells::builtins(), Vec::new());
    let shell = shells.completer(&arguments.shell.to_string()).context("there is no script for this shell")?;
    shell.write_registration(VARIABLE, "sublet", "sublet", "sublet", &mut script)?;
    output::print(&String::from_utf8_lossy(&script))
}

/// If the script has started this process, answers it and exits. No runtime may be running yet.
pub fn answer() {
    CompleteEnv::with_factory(Line::command).var(VARIABLE).complete();
}

/// A claim's name stands for its tenant's.
pub fn tenants() -> ArgValueCandidates {
    names_of(&[VIRTUAL_CLUSTER, VIRTUAL_CLUSTER_CLAIM])
}

pub fn pools() -> ArgValueCandidates {
    names_of(&[VIRTUAL_CLUSTER_POOL])
}

/// An error would garble the line that is being typed, so it only leaves names out.
fn names_of(resources: &'static [Resource]) -> ArgValueCandidates {
    ArgValueCandidates::new(move || -> Vec<CompletionCandidate> {
        let words = std::env::args_os().skip_while(|word| word != "--").skip(1);
        let names = typed_flags(Line::command(), words).and_then(|flags| list(&flags, resources));
        names.unwrap_or_default().into_iter().map(CompletionCandidate::new).collect()
    })
}

fn typed_flags(line: Command, words: impl Iterator<Item = std::ffi::OsString>) -> Result<Flags> {
    Ok(Flags::from_arg_matches(&line.ignore_errors(true).try_get_matches_from(words)?)?)
}

fn list(flags: &Flags, resources: &[Resource]) -> Result<Vec<String>> {
    let names = async {
        let (host, mut names) = (flags.connect().await?, Vec::new());
        for resource in resources {
            let objects = host.api.list(*resource, &host.namespace, Filter::ALL).await.unwrap_or_default();
            names.extend(objects.iter().map(|object| object.name().to_owned()));
        }
        anyhow::Ok(names)
    };
    crate::runtime()?.block_on(async { tokio::time::timeout(TIMEOUT, Box::pin(names)).await })?
}
