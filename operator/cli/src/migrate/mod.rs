//! `sublet migrate`: moves a running vcluster into a VirtualCluster, or imports the objects of any other cluster.
//!
//! The new tenant is paused while it is filled, so nothing runs in it until the vcluster's pods have gone. Every step
//! can be repeated, and the journal says which is next.

mod clusters;
mod import;
mod inventory;
mod journal;
mod plan;
mod rollback;
mod select;
mod settings;
mod steps;
mod tenant;
#[cfg(test)]
mod tests;
mod translate;
mod vcluster;
mod volumes;
mod waiter;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clusters::{Clusters, Forwarded};
use journal::{Journal, Step, Store};
use serde_json::Value;
use steps::Migration;
use sublet_core::resource::Key;
use sublet_runtime::api::Api;
use waiter::Waiter;

use crate::doctor::operator_namespace;
use crate::host::Host;
use crate::{create, output, wait};

#[derive(clap::Args)]
pub struct Arguments {
    /// The vcluster. With --from-kubeconfig, the VirtualCluster to create
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
    #[command(flatten)]
    action: Action,
    /// Imports the objects of this kubeconfig's cluster, and changes nothing there
    #[arg(long, value_name = "FILE")]
    from_kubeconfig: Option<PathBuf>,
    /// That kubeconfig's context
    #[arg(long, value_name = "NAME", requires = "from_kubeconfig")]
    from_context: Option<String>,
    #[command(flatten)]
    options: Options,
    /// Goes on without the objects that the tenant refuses
    #[arg(long)]
    skip_refused: bool,
    /// How long each wait may take, such as 90s or 1h. 0 is for ever
    #[arg(long, default_value = "10m", value_parser = wait::duration)]
    timeout: Duration,
}

#[derive(clap::Args)]
#[group(multiple = false)]
struct Action {
    /// Carries out the plan, or resumes. Default: only prints the plan, or how far the migration is
    #[arg(long)]
    apply: bool,
    /// Deletes the VirtualCluster, and gives the vcluster its volumes back and starts it
    #[arg(long)]
    rollback: bool,
    /// Ends the migration for good. It cannot be rolled back afterwards
    #[arg(long)]
    confirm: bool,
}

/// What shapes the plan. The journal fixes it.
#[derive(clap::Args, Default, PartialEq)]
pub struct Options {
    /// The VirtualCluster's name, which cannot be the vcluster's. Default: NAME-sublet
    #[arg(long, value_name = "NAME", conflicts_with = "from_kubeconfig")]
    to: Option<String>,
    /// An existing VirtualClusterClass. Default: `default`, or a copy of it with what the settings need
    #[arg(long, value_name = "NAME")]
    class: Option<String>,
    /// Agrees to the class that the plan shows with this code
    #[arg(long, value_name = "CODE", conflicts_with = "class")]
    grant: Option<String>,
    /// The vcluster.yaml. Default: the values of the vcluster's Helm release
    #[arg(long, value_name = "FILE")]
    values: Option<PathBuf>,
    /// A field of the VirtualCluster's spec, such as version=1.34. The value is YAML
    #[arg(long, value_name = "FIELD=VALUE", value_parser = create::setting)]
    set: Vec<(String, Value)>,
    /// A namespace to leave out. Repeat it for more
    #[arg(long, value_name = "NAME")]
    exclude_namespace: Vec<String>,
}

pub async fn run(host: &Host, arguments: Arguments) -> Result<()> {
    let clusters = Forwarded {
        host: host.api.clone(),
        vcluster: Key::new(&host.namespace, &arguments.name),
        kubeconfig: arguments.from_kubeconfig.clone(),
        context: arguments.from_context.clone(),
        waiter: Waiter(arguments.timeout),
    };
    Box::pin(command(&host.api, &host.namespace, &clusters, &arguments)).await
}

fn print(lines: Vec<String>) -> Result<()> {
    output::show(None, &Value::Null, || lines)
}

async fn command(host: &Api, namespace: &str, clusters: &impl Clusters, arguments: &Arguments) -> Result<()> {
    let (key, action) = (Key::new(namespace, &arguments.name), &arguments.action);
    let (line, is_import) =
        (format!("sublet migrate {} -n {namespace}", key.name), arguments.from_kubeconfig.is_some());
    let home = operator_namespace(host).await;
    let mut store = Store::new(host, &home, &key);
    let journal = if let Some(journal) = store.load().await? {
        ensure!(journal.is_import() || !is_import, "the vcluster {key} is being migrated; import under another name");
        if arguments.options != Options::default() {
            output::note("The migration has begun, so it keeps its first plan. For another, roll it back first.");
        }
        journal
    } else {
        ensure!(!action.rollback && !action.confirm, "no migration of {key} is under way");
        let plan = Box::pin(plan::make(host, clusters, &key, is_import, &arguments.options)).await?;
        print(plan.lines())?;
        ensure!(plan.blockers.is_empty(), "the migration cannot begin: {}", plan.blockers.join("; "));
        let grant = plan.grant.as_ref().map(|code| format!(" --grant {code}")).unwrap_or_default();
        if !action.apply {
            return print(vec![format!("Nothing was changed. To carry this out, add --apply{grant}")]);
        }
        let is_granted = plan.grant.is_none() || plan.grant == arguments.options.grant;
        ensure!(is_granted, "read the class above, and agree to it with{grant}, or name another with --class");
        plan.journal
    };
    if !(action.apply || action.rollback || action.confirm) {
        return print(state(&journal, &line));
    }
    let (waiter, skips_refused) = (Waiter(arguments.timeout), arguments.skip_refused);
    let mut migration = Migration { host, clusters, home: &home, store, journal, waiter, skips_refused };
    let result = if action.rollback {
        Box::pin(rollback::run(&mut migration)).await
    } else {
        Box::pin(migration.advance(action.confirm)).await
    };
    let journal = &migration.journal;
    if result.is_err() {
        output::note(&state(journal, &line).join("\n"));
        return result.context("the migration has stopped");
    }
    let warnings = journal.warnings.iter().map(|warning| format!("warning: {warning}"));
    print(warnings.chain(outcome(journal, &line)).collect())
}

/// Where a migration is, and how it goes on.
fn state(journal: &Journal, line: &str) -> Vec<String> {
    let (step, tenant) = (journal.step, journal.tenant());
    let undo = format!("To undo it: {line} --rollback");
    if journal.undo.is_some() {
        vec![format!("The migration is being rolled back. To go on: {line} --rollback")]
    } else if journal.is_confirmed {
        vec![format!("The migration is being confirmed. To go on: {line} --confirm")]
    } else if step == Step::Migrated && journal.is_import() {
        let first = format!("The objects are in {tenant}, which is paused, so nothing runs there yet.");
        vec![first, format!("Stop the source's workloads, fill the volumes, and start it: {line} --confirm"), undo]
    } else if step == Step::Migrated {
        let first = format!("The workloads run in {tenant}: sublet connect {} -n {}", tenant.name, tenant.namespace);
        vec![first, format!("Once you have checked them: {line} --confirm"), undo]
    } else {
        let effect = match step {
            _ if journal.is_import() || step < Step::Import => "",
            Step::Import => " The vcluster's workloads run, but its API may be read-only.",
            _ => " The workloads may be down.",
        };
        vec![format!("The migration is at the step {step:?}.{effect}"), format!("To go on: {line} --apply"), undo]
    }
}

fn outcome(journal: &Journal, line: &str) -> Vec<String> {
    if journal.undo.is_some() {
        vec!["The migration is rolled back.".to_owned()]
    } else if !journal.is_confirmed {
        state(journal, line)
    } else if let Some(Key { namespace, name }) = journal.vcluster() {
        let removal = format!("helm uninstall {name} -n {namespace}");
        vec![format!("The migration is confirmed. Never start the vcluster again. To remove it: {removal}")]
    } else {
        vec![format!("The import is confirmed, and {} runs.", journal.tenant())]
    }
}
