//! What a kubelet reports of its pods, for one tenant.
//!
//! The operator divides a node's reply into [`Shares`], and gives a syncer the lines of its own workload namespace. The
//! syncer's [`Translator`] then passes what is on its allow-lists, under the tenant's names.

mod exposition;
mod shares;
mod subjects;
mod summary;
#[cfg(test)]
mod tests;

use serde_json::Value;
pub use shares::Shares;

use self::subjects::Subjects;
use crate::names::{TenantId, hash};

/// Where the operator serves syncers: this, then `ID/NODE` and a [`Route::path`].
pub const OPERATOR_PATH: &str = "/kubelets/";

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Route {
    Kubelet,
    Cadvisor,
    Probes,
    Resource,
    Summary,
    /// Answered from the tenant's API, and never read from a node.
    Pods,
}

impl Route {
    pub fn of(path: &str) -> Option<Self> {
        let all = [Self::Kubelet, Self::Cadvisor, Self::Probes, Self::Resource, Self::Summary, Self::Pods];
        all.into_iter().find(|route| route.path() == path.trim_end_matches('/'))
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Kubelet => "/metrics",
            Self::Cadvisor => "/metrics/cadvisor",
            Self::Probes => "/metrics/probes",
            Self::Resource => "/metrics/resource",
            Self::Summary => "/stats/summary",
            Self::Pods => "/pods",
        }
    }

    /// A kubelet admits whoever may `get` one of these subresources of its Node.
    pub fn subresources(self) -> &'static [&'static str] {
        match self {
            Self::Summary => &["stats"],
            Self::Pods => &["pods", "proxy"],
            _ => &["metrics"],
        }
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Summary | Self::Pods => "application/json",
            _ => "text/plain; version=0.0.4; charset=utf-8",
        }
    }

    /// What follows the last translated line.
    pub fn ending(self) -> &'static str {
        if self == Self::Summary { "]}\n" } else { "" }
    }
}

/// How a syncer proves to the operator whose it is. Only those two have its client key.
pub fn bearer_token(client_key: &str) -> String {
    ["a", "b", "c"].map(|part| hash(&[OPERATOR_PATH, part, client_key])).concat()
}

/// Turns one tenant's share into a kubelet's reply, line by line.
pub struct Translator {
    route: Route,
    subjects: Subjects,
    has_pod: bool,
}

impl Translator {
    /// `pods` are the tenant's own on the node.
    pub fn new(route: Route, id: &TenantId, pods: &[Value]) -> Self {
        Self { route, subjects: Subjects::new(id, pods), has_pod: false }
    }

    /// `None` if the line is not for the tenant to see.
    pub fn line(&mut self, line: &str) -> Option<String> {
        if self.route != Route::Summary {
            return exposition::translate(&self.subjects, line);
        }
        let part: Value = serde_json::from_str(line).ok()?;
        if let Some(node) = part.get("node") {
            return Some(format!(r#"{{"node":{},"pods":["#, summary::node(node)));
        }
        let pod = summary::pod(&self.subjects, &part)?;
        let separator = if std::mem::replace(&mut self.has_pod, true) { "," } else { "" };
        Some(format!("{separator}{pod}"))
    }
}
