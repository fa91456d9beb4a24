//! `sublet list --watch`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::{Key, VIRTUAL_CLUSTER};
use sublet_runtime::cache::{Cache, Keep, Notice};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::timeout;

use super::{Arguments, DELETED, cells, name};
use crate::host::Host;
use crate::output;

/// How often a quiet watch is asked whether it is failing.
const PERIOD: Duration = Duration::from_secs(1);

/// Turns changes into what is printed for them.
struct Printer<'a> {
    arguments: &'a Arguments,
    /// As wide as the widest cell so far, in each column.
    widest: Vec<String>,
    last: BTreeMap<Key, Vec<String>>,
}

impl<'a> Printer<'a> {
    /// Also returns the table's first line.
    fn new(arguments: &'a Arguments, present: &[Value], now: Timestamp) -> (Self, Option<String>) {
        let mut printer = Self { arguments, widest: Vec::new(), last: BTreeMap::new() };
        for cluster in present {
            printer.aligned(arguments.columns(&cells(cluster, now)));
        }
        let is_table = matches!(arguments.output.as_deref(), None | Some("wide"));
        let header = arguments.header().filter(|_| is_table).map(|header| printer.aligned(header));
        (printer, header)
    }

    fn aligned(&mut self, row: Vec<String>) -> String {
        self.widest.resize(row.len(), String::new());
        for (widest, cell) in self.widest.iter_mut().zip(&row).filter(|(widest, cell)| cell.len() > widest.len()) {
            widest.clone_from(cell);
        }
        output::plain(&output::table(&[row, self.widest.clone()]).swap_remove(0))
    }

    /// A table gets no line for a change that it does not show.
    fn change(&mut self, mut cluster: Value, is_deleted: bool, now: Timestamp) -> Result<Option<String>> {
        let row = |now| {
            let mut row = cells(&cluster, now);
            if is_deleted {
                DELETED.1.clone_into(&mut row[DELETED.0]);
            }
            self.arguments.columns(&row)
        };
        let (ageless, row) = (row(Timestamp::UNIX_EPOCH), row(now));
        let key = Key::of(&cluster);
        let before = if is_deleted { self.last.remove(&key) } else { self.last.insert(key, ageless.clone()) };
        cluster.set("apiVersion", VIRTUAL_CLUSTER.api_version);
        cluster.set("kind", VIRTUAL_CLUSTER.kind);
        Ok(match self.arguments.output.as_deref() {
            Some("json") => Some(format!("{:#}", output::tidy(cluster))),
            Some("yaml") => Some(format!("---\n{}", output::yaml(&output::tidy(cluster))?)),
            _ if before == Some(ageless) => None,
            Some("name") => Some(name(&cluster)),
            _ => Some(self.aligned(row)),
        })
    }
}

/// Ends when its reader has gone, or the watch keeps failing. `present` only gives the columns their widths.
pub async fn run(host: &Host, arguments: &Arguments, present: &[Value]) -> Result<()> {
    let (sender, changes) = unbounded_channel();
    let listener = move |notice: Notice<'_>| {
        if let Notice::Changed(cluster) | Notice::Removed(cluster) = notice {
            let _ = sender.send((cluster.clone(), matches!(notice, Notice::Removed(_))));
        }
    };
    let namespace = if arguments.all_namespaces { "" } else { host.namespace.as_str() };
    let cache = Cache::new(VIRTUAL_CLUSTER, namespace, arguments.labels(), Keep::Whole, Box::new(listener));
    tokio::select! {
        result = print(arguments, present, &cache, changes) => result,
        () = Box::pin(cache.run(&host.api)) => bail!("the watch ended"),
    }
}

async fn print(
    arguments: &Arguments,
    present: &[Value],
    cache: &Cache,
    mut changes: UnboundedReceiver<(Value, bool)>,
) -> Result<()> {
    let (mut printer, mut text) = Printer::new(arguments, present, Timestamp::now());
    while text.take().map_or(Ok(true), |text| output::offer(&text))? {
        if let Ok(Some((cluster, is_deleted))) = timeout(PERIOD, changes.recv()).await {
            text = printer.change(cluster, is_deleted, Timestamp::now())?;
        } else if let Some(failure) = cache.failure() {
            bail!(failure);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_table_gets_a_line_for_each_change_that_it_shows() {
        let cluster = |reason: &str, note: &str| {
            let metadata = json!({"name": "payments", "creationTimestamp": "2026-01-01T00:00:00Z"});
            let conditions = json!([{"type": "Ready", "status": "False", "reason": reason, "message": note}]);
            json!({"metadata": metadata, "status": {"conditions": conditions}})
        };
        let at = |second: &str| format!("2026-01-01T00:00:{second}Z").parse().unwrap();
        let arguments = Arguments::default();
        let (mut printer, header) = Printer::new(&arguments, &[cluster("Starting", "")], at("00"));
        let changes = [
            ("Starting", "a", false, "01"),
            ("Starting", "b", false, "02"),
            ("Asleep", "", false, "03"),
            ("Asleep", "", true, "04"),
        ];
        let lines = changes.map(|(reason, note, is_deleted, time)| {
            printer.change(cluster(reason, note), is_deleted, at(time)).unwrap()
        });
        let expected = [
            "NAME       READY   REASON     VERSION   AGE",
            "payments   False   Starting   <none>    1s",
            "payments   False   Asleep     <none>    3s",
            "payments   False   Deleted    <none>    4s",
        ];
        assert_eq!([header].into_iter().chain(lines).flatten().collect::<Vec<_>>(), expected);
    }
}
