use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{BootstrapKind, BootstrapSource, Conditions, NAME_PATTERN, Resources, VirtualCluster};

/// The condition that covers the manifests and the charts of a tenant and of its class.
pub const BOOTSTRAPPED: &str = "Bootstrapped";
const LABEL_PATTERN: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";

impl VirtualCluster {
    /// Whether all that its spec and its class ask to have installed is there and became healthy, or there is nothing.
    /// What the class asks is known only from the status, so check `Ready` too.
    pub fn is_bootstrapped(&self) -> bool {
        let own = &self.spec.bootstrap;
        match self.condition(BOOTSTRAPPED) {
            Some(said) => said.status == "True" && said.observed_generation >= self.metadata.generation,
            None => own.sources.is_empty() && own.charts.is_empty(),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default)]
pub struct ClassBootstrap {
    /// ConfigMaps and Secrets of the operator's namespace, each entry of which is a YAML or JSON file. They must have
    /// the label `sublet.dev/bootstrap=true`. Default: none.
    #[schemars(length(max = 16))]
    pub sources: Vec<BootstrapSource>,
    /// Helm releases, installed in this order after the sources. The ConfigMaps and Secrets that they name are in the
    /// operator's namespace. Default: none.
    #[schemars(length(max = 32), extend("x-kubernetes-validations" = [{
        "rule": "self.all(one, self.exists_one(other, other.name == one.name))",
        "message": "two charts have the same name",
    }]))]
    pub charts: Vec<Chart>,
    /// Requests and limits for the Jobs that run Helm, for tenants' own charts too. Default: requests of `50m` and
    /// `128Mi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.repository) != has(self.configMapName)",
    "message": "a chart has either repository or configMapName",
}, {
    "rule": "has(self.repository) || !(has(self.chart) || has(self.version) || has(self.secretName))",
    "message": "chart, version and secretName go with repository",
}, {
    "rule": "!has(self.plainHTTP) || !self.plainHTTP || has(self.repository) && self.repository.startsWith('oci://')",
    "message": "plainHTTP goes with an oci:// repository",
}]))]
pub struct Chart {
    /// The release's name.
    #[schemars(length(max = 53), pattern(LABEL_PATTERN))]
    pub name: String,
    /// The release's namespace in the tenant, which is created if it is missing. Default: `default`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), pattern(LABEL_PATTERN))]
    pub namespace: Option<String>,
    /// The URL of a chart repository (`https://` or `http://`), or of a path in an OCI registry (`oci://`), without the
    /// chart's name and without credentials.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024), pattern(r"^(https?|oci)://[^\s/@]+(/\S*)?$"))]
    pub repository: Option<String>,
    /// The chart's name in the repository. Default: the release's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), pattern(r"^[A-Za-z0-9][-A-Za-z0-9_.]*$"))]
    pub chart: Option<String>,
    /// The chart's version, or a range. A range is resolved only when the release is installed or changed. Default:
    /// the newest at that time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128), pattern(r"^[-A-Za-z0-9.+_*^~<>=!|, ]+$"))]
    pub version: Option<String>,
    /// A labelled Secret for the repository, with `username` and `password`, or `ca.crt`, or all three. Default: none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(NAME_PATTERN))]
    pub secret_name: Option<String>,
    /// Reaches an OCI registry without TLS. Default: false.
    #[serde(default, rename = "plainHTTP", skip_serializing_if = "std::ops::Not::not")]
    pub plain_http: bool,
    /// In place of a repository, a labelled ConfigMap whose one entry is a chart as `helm package` writes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(NAME_PATTERN))]
    pub config_map_name: Option<String>,
    /// Files of values in labelled ConfigMaps and Secrets. A later one overrides an earlier one. Default: none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub values_from: Vec<ValuesSource>,
    /// Values, which override those of `valuesFrom`. Default: none.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "any_object")]
    pub values: Map<String, Value>,
    /// How long Helm waits for each hook, and for the release's objects to be ready. Default: 300.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 3600))]
    pub timeout_seconds: Option<u32>,
    /// Counts the release as installed before its objects are ready. Default: false.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skip_wait: bool,
    /// Leaves the release installed when this entry is removed. Default: false, so it is uninstalled.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keep: bool,
}

fn any_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

impl Chart {
    pub fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ValuesSource {
    /// `ConfigMap` or `Secret`.
    pub kind: BootstrapKind,
    /// The object's name.
    #[schemars(pattern(NAME_PATTERN))]
    pub name: String,
    /// The entry that holds the file. Default: `values.yaml`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), pattern(r"^[-._A-Za-z0-9]+$"))]
    pub key: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ChartStatus {
    /// The release's name.
    pub name: String,
    /// The release's namespace in the tenant.
    pub namespace: String,
    /// `Pending`, `Installing`, `Installed`, `Uninstalling` or `Failed`.
    pub state: ChartState,
    /// The release's newest revision.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<u32>,
    /// How many attempts have failed in a row.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failures: Option<u32>,
    /// Helm's error, or what else holds the release up.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// Whether the class imposes the chart.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub from_class: bool,
    /// Whether the release stays when its entry is removed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keep: bool,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum ChartState {
    #[default]
    Pending,
    Installing,
    Installed,
    Uninstalling,
    Failed,
}
