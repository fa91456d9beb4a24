use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::NAME_PATTERN;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default)]
pub struct ArgoCd {
    /// For the cluster Secret. The class's `argocd.allowedLabels` must list each key. Default: none.
    #[schemars(extend("maxProperties" = 32))]
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ArgoCdGrant {
    /// The namespace that Argo CD runs in.
    #[schemars(pattern(NAME_PATTERN))]
    pub namespace: String,
    /// The project that the clusters belong to. `{name}` and `{namespace}` stand for the VirtualCluster's.
    /// Default: none.
    #[schemars(length(max = 253), pattern(r"^([-a-z0-9.]|\{name\}|\{namespace\})+$"))]
    pub project: Option<String>,
    /// For every cluster Secret. They override a tenant's. Default: none.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// The label keys that a tenant may set, and so choose which `ApplicationSets` deploy to it. Default: none.
    #[serde(default)]
    pub allowed_labels: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default)]
pub struct Bootstrap {
    /// ConfigMaps and Secrets of this namespace, each entry of which is a YAML or JSON file. They must have the label
    /// `sublet.dev/bootstrap=true`. Default: none.
    #[schemars(length(max = 16))]
    pub sources: Vec<BootstrapSource>,
    /// Helm releases, installed in this order after the sources. The ConfigMaps and Secrets that they name are in this
    /// namespace, and need the same label. Default: none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), extend("x-kubernetes-validations" = [{
        "rule": "self.all(one, self.exists_one(other, other.name == one.name))",
        "message": "two charts have the same name",
    }]))]
    pub charts: Vec<crate::Chart>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct BootstrapSource {
    /// `ConfigMap` or `Secret`.
    pub kind: BootstrapKind,
    /// The object's name.
    #[schemars(pattern(NAME_PATTERN))]
    pub name: String,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum BootstrapKind {
    ConfigMap,
    Secret,
}
