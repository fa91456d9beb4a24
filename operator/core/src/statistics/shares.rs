//! A kubelet's reply, divided by workload namespace.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::exposition;
use crate::json::Json;

/// Every [`crate::names::TenantId`] starts so. What is in other namespaces is never held.
const TENANT_PREFIX: &str = "sublet-";

/// Each namespace's lines, among those that are for every tenant, in their first order.
#[derive(Debug, Default)]
pub struct Shares {
    common: String,
    by_namespace: HashMap<String, String>,
    size: usize,
}

impl Shares {
    /// The key of the share for a tenant that has nothing on the node.
    pub const COMMON: &str = "";
    /// The bytes of all shares. The common lines are in each, so the reply's own limit does not bound them.
    pub const LIMIT: usize = 32 << 20;

    /// A line for the node, and then one for each pod.
    pub fn of_summary(summary: &Value) -> Self {
        let mut shares = Self::default();
        shares.push_common(&json!({"node": super::summary::node(summary.at("node"))}).to_string());
        for pod in summary.items("pods") {
            shares.push(pod.text("podRef.namespace"), &pod.to_string());
        }
        shares
    }

    /// Takes a line in Prometheus' text format.
    pub fn add(&mut self, line: &str) {
        if exposition::is_shared(line) {
            self.push_common(line);
        } else if let Some(namespace) = exposition::namespace(line) {
            self.push(namespace, line);
        }
    }

    fn has_room(&mut self, bytes: usize) -> bool {
        self.size = self.size.saturating_add(bytes);
        self.size <= Self::LIMIT
    }

    fn push_common(&mut self, line: &str) {
        if self.has_room((line.len() + 1) * (self.by_namespace.len() + 1)) {
            for share in self.by_namespace.values_mut().chain([&mut self.common]) {
                share.extend([line, "\n"]);
            }
        }
    }

    fn push(&mut self, namespace: &str, line: &str) {
        let copied = if self.by_namespace.contains_key(namespace) { 0 } else { self.common.len() };
        if namespace.starts_with(TENANT_PREFIX) && self.has_room(copied + line.len() + 1) {
            self.by_namespace.entry(namespace.to_owned()).or_insert_with(|| self.common.clone()).extend([line, "\n"]);
        }
    }

    /// By namespace, or `None` if they exceed [`Self::LIMIT`].
    pub fn finish(mut self) -> Option<HashMap<String, String>> {
        self.by_namespace.insert(Self::COMMON.to_owned(), self.common);
        (self.size <= Self::LIMIT).then_some(self.by_namespace)
    }
}
