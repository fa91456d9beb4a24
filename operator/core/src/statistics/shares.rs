//! A kubelet's reply, divided by workload namespace.

use serde_json::{Value, json};

use super::exposition;
use crate::json::Json;

/// Every [`crate::names::TenantId`] starts so. What is in other namespaces is never held.
const TENANT_PREFIX: &str = "sublet-";

/// Runs of whole lines in their first order, each with its namespace, or none if it is for every tenant.
#[derive(Debug, Default)]
pub struct Shares(Vec<(Option<String>, String)>);

impl Shares {
    /// A line for the node, and then one for each pod.
    pub fn of_summary(summary: &Value) -> Self {
        let mut shares = Self::default();
        shares.push(None, &json!({"node": super::summary::node(summary.at("node"))}).to_string());
        for pod in summary.items("pods") {
            shares.push(Some(pod.text("podRef.namespace")), &pod.to_string());
        }
        shares
    }

    /// Takes a line in Prometheus' text format.
    pub fn add(&mut self, line: &str) {
        if exposition::is_shared(line) {
            self.push(None, line);
        } else if let Some(namespace) = exposition::namespace(line) {
            self.push(Some(namespace), line);
        }
    }

    fn push(&mut self, namespace: Option<&str>, line: &str) {
        if namespace.is_some_and(|namespace| !namespace.starts_with(TENANT_PREFIX)) {
            return;
        }
        match self.0.last_mut() {
            Some((last, run)) if last.as_deref() == namespace => run.extend([line, "\n"]),
            _ => self.0.push((namespace.map(str::to_owned), format!("{line}\n"))),
        }
    }

    /// The first run from this position on that is for the tenant, and the position after it.
    pub fn run_from(&self, position: usize, id: &str) -> Option<(&str, usize)> {
        let mut runs = self.0.get(position..)?.iter().zip(position + 1..);
        let ((_, run), after) = runs.find(|((namespace, _), _)| namespace.as_deref().is_none_or(|own| own == id))?;
        Some((run.as_str(), after))
    }

    /// The bytes that it holds.
    pub fn size(&self) -> usize {
        self.0.iter().map(|(namespace, run)| namespace.as_ref().map_or(0, String::len) + run.capacity()).sum()
    }
}
