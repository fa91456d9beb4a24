//! What gives access to an API: RBAC objects, and a kubeconfig.

use k8s_openapi::api::rbac::v1::{PolicyRule, RoleRef, Subject};
use serde_json::{Value, json};
use sublet_crds::PluginRule;

#[expect(deprecated)]
pub use crate::deprecated::access::{account, binding};
use crate::pod_spec::{default, strings};
use crate::resource::{Key, Resource, SERVICE_ACCOUNT};

/// What a tenant calls a user or a group of the host. Without the prefix, the host's `system:masters` and its
/// ServiceAccounts would be the tenant's.
pub fn from_host(name: &str) -> String {
    format!("host:{name}")
}

/// `role` is `ROLE` or `CLUSTER_ROLE`.
pub fn role_ref(role: Resource, name: &str) -> RoleRef {
    RoleRef { api_group: role.group().to_owned().into(), kind: role.kind.into(), name: name.into() }
}

pub fn service_account(Key { namespace, name }: Key) -> Subject {
    Subject { kind: SERVICE_ACCOUNT.kind.into(), name, namespace: Some(namespace), api_group: None }
}

pub fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> PolicyRule {
    let (api_groups, resources) = (Some(strings(&[group])), Some(strings(resources)));
    PolicyRule { api_groups, resources, verbs: strings(verbs), ..default() }
}

pub fn plugin_rules(rules: &[PluginRule]) -> Vec<PolicyRule> {
    let convert = |rule: PluginRule| PolicyRule {
        api_groups: Some(rule.api_groups),
        resources: Some(rule.resources),
        resource_names: Some(rule.resource_names).filter(|names| !names.is_empty()),
        verbs: rule.verbs,
        non_resource_urls: None,
    };
    rules.iter().cloned().map(convert).collect()
}

/// A kubeconfig whose one cluster and one context are both called `name`.
pub fn kubeconfig(name: &str, cluster: &Value, user: &str, credentials: &Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": user, "user": credentials}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": user}}],
        "current-context": name,
    })
}
