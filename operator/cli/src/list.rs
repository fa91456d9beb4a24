//! `sublet list`.

mod watch;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::risk::risks;
use sublet_crds::DEFAULT_CLASS;

use crate::host::Host;
use crate::output::{self, row};
use crate::usage;

#[derive(clap::Args, Default)]
pub struct Arguments {
    /// Lists the tenants of every host namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Only those with these labels
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// The output's format
    #[arg(short, long, value_parser = ["json", "yaml", "wide", "name"])]
    output: Option<String>,
    /// Leaves out the table's first line
    #[arg(long)]
    no_headers: bool,
    /// Goes on, and prints each change
    #[arg(short, long)]
    watch: bool,
}

/// The message is last, since it has spaces.
const COLUMNS: [&str; 17] = [
    "NAMESPACE",
    "NAME",
    "READY",
    "REASON",
    "VERSION",
    "AGE",
    "CLASS",
    "WORKLOADS",
    "AT-RISK",
    "PODS",
    "CPU",
    "MEMORY",
    "STORAGE",
    "LAST-USE",
    "LAST-BACKUP",
    "EXPIRES",
    "MESSAGE",
];
const NARROW: usize = 6;
/// The column, and its text, that show a deletion.
const DELETED: (usize, &str) = (3, "Deleted");

impl Arguments {
    fn labels(&self) -> &str {
        self.selector.as_deref().unwrap_or_default()
    }

    /// Those of a row's cells that are shown.
    fn columns(&self, row: &[String]) -> Vec<String> {
        let end = if self.output.as_deref() == Some("wide") { COLUMNS.len() } else { NARROW };
        row[usize::from(!self.all_namespaces)..end].to_vec()
    }

    fn header(&self) -> Option<Vec<String>> {
        (!self.no_headers).then(|| self.columns(&row(&COLUMNS)))
    }
}

fn name(cluster: &Value) -> String {
    format!("virtualcluster.sublet.dev/{}", cluster.name())
}

fn cells(cluster: &Value, now: Timestamp) -> Vec<String> {
    let ready = cluster.condition("Ready").cloned().unwrap_or_default();
    let (is_ready, reason) =
        if cluster.is_terminating() { ("False", "Terminating") } else { (ready.text("status"), ready.text("reason")) };
    let age = output::age(cluster.time("metadata.creationTimestamp"), now);
    let since = |path| cluster.time(path).map(|time| output::age(Some(time), now)).unwrap_or_default();
    let (last_use, last_backup) = (since("status.lastUsedAt"), since("status.lastBackupAt"));
    let expires = cluster.time("status.expiresAt").map(|time| output::age(Some(now), time)).unwrap_or_default();
    let at_risk = risks(cluster).map(|condition| condition.text("type")).collect::<Vec<_>>().join(",");
    let [pods, cpu, memory, storage] = usage::cells(cluster);
    let cells = [
        cluster.namespace(),
        cluster.name(),
        is_ready,
        reason,
        cluster.text("status.version"),
        age.as_str(),
        cluster.at("spec.className").as_str().unwrap_or(DEFAULT_CLASS),
        cluster.text("status.workloadNamespace"),
        &at_risk,
        &pods,
        &cpu,
        &memory,
        &storage,
        &last_use,
        &last_backup,
        &expires,
        ready.text("message"),
    ];
    // An empty cell would shift the columns for awk.
    row(&cells.map(|cell| if cell.is_empty() { "<none>" } else { cell }))
}

pub async fn run(host: &Host, arguments: Arguments) -> Result<()> {
    let (format, everywhere) = (arguments.output.as_deref(), arguments.all_namespaces);
    let clusters = host.clusters(everywhere, arguments.labels()).await?;
    if arguments.watch {
        return watch::run(host, &arguments, &clusters).await;
    }
    let clusters: Vec<_> = clusters.into_iter().map(output::tidy).collect();
    output::show(format, &json!({"apiVersion": "v1", "kind": "List", "items": clusters}), || {
        if format == Some("name") {
            return clusters.iter().map(name).collect();
        } else if clusters.is_empty() {
            host.note_none_found(everywhere);
            return Vec::new();
        }
        let rows = clusters.iter().map(|cluster| arguments.columns(&cells(cluster, Timestamp::now())));
        output::table(&arguments.header().into_iter().chain(rows).collect::<Vec<_>>())
    })
}
