//! `sublet top`.

use std::cmp::Reverse;

use anyhow::Result;
use serde_json::{Value, json};
use sublet_core::json::Json;

use crate::host::Host;
use crate::output::{self, row};
use crate::usage::{self, RESOURCES, amount, requested};

#[derive(clap::Args)]
pub struct Arguments {
    /// Shows the tenants of every host namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Only those with these labels
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Puts first those that take most of this
    #[arg(long, value_parser = ["pods", "cpu", "memory", "storage", "quota"], default_value = "cpu")]
    sort_by: String,
    /// Leaves out the table's first line, and the totals
    #[arg(long)]
    no_headers: bool,
    /// The output's format
    #[arg(short, long, value_parser = ["json", "yaml"])]
    output: Option<String>,
}

/// Of the workloads, and then of the control planes, which have no quota.
fn totals(clusters: &[Value]) -> Vec<String> {
    let sum =
        |part, resource| amount(resource, clusters.iter().map(|cluster| requested(cluster, part, resource)).sum());
    let own = RESOURCES[1..].iter().map(|resource| sum("controlPlane", resource)).collect::<Vec<_>>().join(",");
    RESOURCES.map(|resource| sum("workloads", resource)).into_iter().chain([own]).collect()
}

fn lines(clusters: &[Value], arguments: &Arguments) -> Vec<String> {
    let cells = |cluster: &Value| {
        let fullest = usage::fullest(cluster).filter(|(share, _)| *share > 0);
        let fullest = fullest.map_or("<none>".into(), |(share, name)| format!("{name}={share}%"));
        let own = totals(std::slice::from_ref(cluster)).pop().unwrap_or_default();
        [row(&[cluster.namespace(), cluster.name()]), usage::cells(cluster).into(), vec![own, fullest]].concat()
    };
    let mut rows: Vec<_> = clusters.iter().map(cells).collect();
    if !arguments.no_headers {
        rows.insert(
            0,
            [&["NAMESPACE", "NAME"][..], &usage::COLUMNS, &["CONTROL-PLANE", "FULLEST-QUOTA"]].map(row).concat(),
        );
        rows.push([row(&["", "(total)"]), totals(clusters)].concat());
    }
    output::table(&rows.iter().map(|row| row[usize::from(!arguments.all_namespaces)..].to_vec()).collect::<Vec<_>>())
}

pub async fn run(host: &Host, arguments: Arguments) -> Result<()> {
    let mut clusters =
        host.clusters(arguments.all_namespaces, arguments.selector.as_deref().unwrap_or_default()).await?;
    clusters.sort_by_cached_key(|cluster| match arguments.sort_by.as_str() {
        "quota" => Reverse(usage::fullest(cluster).unwrap_or_default().0),
        resource => Reverse(requested(cluster, "workloads", resource)),
    });
    let fields = ["metadata.namespace", "metadata.name", "status.quota", "status.usage"];
    let items: Vec<_> = clusters.iter().map(|cluster| cluster.pick(&fields)).collect();
    output::show(arguments.output.as_deref(), &json!({"items": items}), || {
        if clusters.is_empty() {
            host.note_none_found(arguments.all_namespaces);
            return Vec::new();
        }
        lines(&clusters, &arguments)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_ends_with_the_totals() {
        let cluster = |name: &str, cpu: &str| {
            let own = json!({"cpu": "460m", "memory": "656Mi", "storage": "10Gi"});
            let usage = json!({"workloads": {"pods": "2", "cpu": cpu}, "controlPlane": own, "quota": {"pods": "2"}});
            json!({"metadata": {"name": name}, "status": {"quota": {"pods": "8"}, "usage": usage}})
        };
        let arguments =
            Arguments { all_namespaces: false, selector: None, sort_by: "cpu".into(), no_headers: false, output: None };
        let expected = [
            "NAME      PODS   CPU     MEMORY   STORAGE   CONTROL-PLANE      FULLEST-QUOTA",
            "a         2/8    1500m   0        0         460m,656Mi,10Gi    pods=25%",
            "b         2/8    500m    0        0         460m,656Mi,10Gi    pods=25%",
            "(total)   4      2       0        0         920m,1312Mi,20Gi",
        ];
        assert_eq!(lines(&[cluster("a", "1500m"), cluster("b", "500m")], &arguments), expected);
    }
}
