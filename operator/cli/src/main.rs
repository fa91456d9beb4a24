//! `sublet`: the command line, and in the image also the operator and the syncer.

mod access;
mod advice;
mod backup;
mod claim;
mod completions;
mod connect;
mod convert;
mod create;
mod delete;
mod doctor;
mod drain_check;
mod host;
mod kubeconfig;
mod list;
mod locate;
mod migrate;
mod output;
mod redact;
mod serve;
mod sleep;
mod status;
mod support_bundle;
mod top;
mod uninstall;
mod usage;
mod wait;

use std::process::ExitCode;

use clap::Parser;
use tokio::runtime::{Builder, Runtime};

#[derive(Parser)]
#[command(name = "sublet", version, about)]
struct Line {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: host::Flags,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Creates a tenant and waits until it is Ready, or prints its YAML
    Create(create::Arguments),
    /// Takes a tenant from a pool, and can run a command in it and let it go
    Claim(claim::Arguments),
    /// Deletes claims, and so destroys their tenants
    Release(delete::Arguments),
    /// Lists tenants
    #[command(visible_alias = "ls")]
    List(list::Arguments),
    /// Shows what tenants request of the host, against their quotas
    Top(top::Arguments),
    /// Shows how a tenant is doing, what is wrong and what to do
    Status(status::Arguments),
    /// Opens a shell, or runs a command, with KUBECONFIG set to a tenant
    Connect(connect::Arguments),
    /// Prints a tenant's kubeconfig: the admin's, your own, or a short-lived one for a user
    Kubeconfig(kubeconfig::Arguments),
    /// The credential plugin that a kubeconfig of `kubeconfig --login` runs
    #[command(hide = true)]
    Credential(access::login::Arguments),
    /// Finds the host's copy of a tenant's object, or the original of a copy
    Locate(locate::Arguments),
    /// Stops all of a tenant's pods, and keeps its objects and PVCs
    Sleep(sleep::Arguments),
    /// Starts a sleeping tenant, and waits until it is Ready
    Wake(sleep::Arguments),
    /// Deletes tenants, with their pods and, unless they are retained, their PVCs
    Delete(delete::Arguments),
    /// Backs up a tenant's objects, and the data of the PVCs that its spec or its class selects
    Backup(backup::Save),
    /// Replaces all of a tenant's objects with those of a backup, or of etcd's surviving member
    Restore(backup::Restore),
    /// Shows which tenants' pods would hold up the drain of a host node, and why
    DrainCheck(drain_check::Arguments),
    /// Checks a host, before or after Sublet is installed
    Doctor(doctor::Arguments),
    /// Gathers status and logs in a directory, without secrets
    SupportBundle(support_bundle::Arguments),
    /// Prints the VirtualCluster and class that match a vcluster.yaml
    Convert(convert::Arguments),
    /// Moves a running vcluster into a VirtualCluster, or imports another cluster's objects. Prints a plan first
    Migrate(migrate::Arguments),
    /// Prints a shell's completion script
    #[command(alias = "completion")]
    Completions(completions::Arguments),
    #[command(flatten)]
    Serve(serve::Program),
}

async fn run(Line { command, flags }: Line) -> anyhow::Result<ExitCode> {
    let host = || flags.connect();
    match command {
        Command::Status(arguments) => return status::run(&host().await?, arguments).await,
        Command::Connect(arguments) => return connect::run(&host().await?, &flags, arguments).await,
        Command::Claim(arguments) => return Box::pin(claim::run(&host().await?, arguments)).await,
        Command::DrainCheck(arguments) => return drain_check::run(&host().await?, arguments).await,
        Command::Doctor(arguments) => return doctor::run(&host().await?, arguments).await,
        Command::Create(arguments) => create::run(&flags, arguments).await?,
        Command::List(arguments) => list::run(&host().await?, arguments).await?,
        Command::Kubeconfig(arguments) => kubeconfig::run(&host().await?, &flags, arguments).await?,
        Command::Top(arguments) => top::run(&host().await?, arguments).await?,
        Command::Credential(arguments) => access::login::run(&flags, arguments).await?,
        Command::Locate(arguments) => locate::run(&host().await?, arguments).await?,
        Command::Sleep(arguments) => sleep::sleep(&host().await?, arguments).await?,
        Command::Wake(arguments) => sleep::wake(&host().await?, arguments).await?,
        Command::Delete(arguments) => delete::run(&host().await?, arguments).await?,
        Command::Release(arguments) => delete::release(&host().await?, arguments).await?,
        Command::SupportBundle(arguments) => support_bundle::run(&host().await?, arguments).await?,
        Command::Backup(arguments) => backup::save(&host().await?, arguments).await?,
        Command::Restore(arguments) => backup::restore(&host().await?, arguments).await?,
        Command::Convert(arguments) => convert::run(&flags.namespace().await, &arguments)?,
        Command::Migrate(arguments) => Box::pin(migrate::run(&host().await?, arguments)).await?,
        Command::Completions(arguments) => completions::run(&arguments)?,
        Command::Serve(program) => program.run().await?,
    }
    Ok(ExitCode::SUCCESS)
}

fn runtime() -> anyhow::Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

fn main() -> ExitCode {
    completions::answer();
    runtime().and_then(|runtime| runtime.block_on(Box::pin(run(Line::parse())))).unwrap_or_else(|error| {
        output::note(&format!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_flags_of_all_commands_fit_together() {
        Line::command().debug_assert();
    }
}
