//! The data on the StatefulSet's volumes: numbered records, which the pods log once they have written them.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use sublet_core::json::Json;
use sublet_core::names;
use sublet_core::resource::{POD, PVC};
use sublet_runtime::api::Filter;

use super::load::REPLICAS;
use super::report::{Invariant, Violation};
use super::{REQUEST_DEADLINE, Stage};
use crate::disruption::{APP, APP_LABEL};
use crate::{Cluster, within};

/// Each start of a container numbers its records under a new ID, so that an empty volume cannot catch up unnoticed.
pub const WRITER: &str = r#"trap 'exit 0' TERM; id=$(cat /proc/sys/kernel/random/uuid); n=0
while true; do n=$((n + 1)); echo "$id $n" >> /data/records && echo "$id $n"; sleep 1 & wait; done"#;

/// For each writer on one volume, the last number that it logged, and when that was read.
#[derive(Default)]
pub struct Records(BTreeMap<String, (usize, Timestamp)>);

impl Records {
    fn note(&mut self, line: &str) {
        if let Some((writer, number)) = line.trim().split_once(' ')
            && let Ok(number) = number.parse()
        {
            self.0.insert(writer.to_owned(), (number, Timestamp::now()));
        }
    }

    fn count(&self) -> usize {
        self.0.values().map(|(last, _)| *last).sum()
    }

    /// The first record of each writer that the file lacks.
    fn missing(&self, file: &str) -> Vec<String> {
        let (lines, mut missing) = (file.lines().collect::<HashSet<_>>(), Vec::new());
        for (writer, (last, seen)) in &self.0 {
            if let Some(first) = (1..=*last).find(|number| !lines.contains(format!("{writer} {number}").as_str())) {
                missing.push(format!("record {first} of the {last} that {writer} had written by {seen:.0}"));
            }
        }
        missing
    }
}

/// The name of the PVC of one of the StatefulSet's pods.
pub fn pvc_name(ordinal: usize) -> String {
    format!("data-{APP}-{ordinal}")
}

impl Stage {
    /// Reads the logs on the host, which outlasts the tenant's API.
    pub(super) async fn note_records(&self) -> Result<()> {
        let (api, id) = (self.tenant.host.api.clone().with_limits(REQUEST_DEADLINE, 64 << 20), &self.tenant.id);
        // The PVCs come first, so that no record of a replaced PVC is expected on its successor.
        let pvcs = api.list(PVC, id, Filter::labels(&self.copies())).await?;
        for copy in api.list(POD, id, Filter::labels(&format!("{APP_LABEL},{}", self.copies()))).await? {
            let mounted = copy.each("spec.volumes[].persistentVolumeClaim.claimName");
            let pvc = pvcs.iter().find(|pvc| mounted.contains(&pvc.at("metadata.name")));
            if let Some(uid) = pvc.and_then(|pvc| pvc.annotation(names::UID))
                && let Ok(line) = api.get_path(&format!("{}/log?tailLines=1", POD.of(&copy).path())).await
            {
                self.ledger.lock().records.entry(uid.to_owned()).or_default().note(line.text(""));
            }
        }
        Ok(())
    }

    /// Reads each volume through the tenant. Returns how many records were looked for, and what is missing.
    pub(super) async fn read_back(&self, client: &Cluster) -> (usize, Vec<Violation>) {
        let (mut count, mut found) = (0, Vec::new());
        for ordinal in 0..REPLICAS {
            let (address, pod) = (self.space.at(PVC, &pvc_name(ordinal)), format!("{APP}-{ordinal}"));
            let exec = ["exec", "--namespace", &self.space.name, &pod, "--", "cat", "/data/records"];
            let read = within(Duration::from_secs(30), "the volume can be read", async || {
                let file = client.kubectl(&exec).await?;
                ensure!(!file.is_empty(), "it has no record");
                Ok(file)
            });
            let file = Box::pin(read).await;
            let ledger = self.ledger.lock();
            let records = ledger.present.get(&address).and_then(|pvc| ledger.records.get(pvc.uid()));
            match (file, records) {
                (Ok(file), Some(records)) => {
                    count += records.count();
                    found.extend(records.missing(&file).into_iter().map(|what| format!("{address} lacks {what}")));
                }
                (Ok(_), None) => {}
                (Err(error), _) => found.push(format!("{address}: {error:#}")),
            }
        }
        (count, found.into_iter().map(|what| (Invariant::Volumes, what)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_record_up_to_the_last_that_was_logged_must_be_on_the_volume() {
        let mut records = Records::default();
        for line in ["a 1\n", "a 2\n", "b 1\n", "", "sh: cannot create /data/records"] {
            records.note(line);
        }
        assert_eq!(records.count(), 3);
        assert!(records.missing("a 1\nb 1\na 2\nb 2\n").is_empty());
        assert_eq!(records.missing("a 2\nb 1\n").len(), 1);
        assert_eq!(records.missing("c 1\nc 2\nc 3\n").len(), 2);
    }
}
