use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::{VirtualCluster, VirtualClusterClass};

const SCHEMA: &str = "/spec/versions/0/schema/openAPIV3Schema";

/// The `CustomResourceDefinition` of each type.
pub fn all_definitions() -> Vec<Value> {
    definitions().into_iter().chain([pool(), claim(), login()]).collect()
}

/// Those of VirtualCluster, VirtualClusterClass and VirtualClusterBackup.
pub fn definitions() -> [Value; 3] {
    let mut cluster = with_optional_spec(json!(VirtualCluster::crd()));
    if let Some(schema) = cluster.pointer_mut(SCHEMA) {
        // kstatus treats a status with no observedGeneration as reconciled.
        schema["properties"]["status"]["default"] = json!({"observedGeneration": -1});
        let ephemeral = "?spec.?controlPlane.?storage.?ephemeral.orValue(false)";
        let external = "?spec.?controlPlane.?storage.?external.orValue(false)";
        // With `orValue`, the API server would not see the length's bound, and refuse the rule as too costly.
        let has_domain = "?spec.?clusterDomain.hasValue()";
        schema["x-kubernetes-validations"] = json!([
            {
                "rule": "self.metadata.name.matches('^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$')",
                "message": "metadata.name becomes a Service's name: use at most 40 lower-case letters, digits and \
                            dashes, starting with a letter",
            },
            {
                "rule": format!("self.{ephemeral} == oldSelf.{ephemeral}"),
                "message": "cannot change, because the tenant's objects would be lost",
                "fieldPath": ".spec.controlPlane.storage.ephemeral",
            },
            {
                "rule": format!("!(self.{ephemeral} && self.?spec.?sleep.hasValue())"),
                "message": "a tenant with an ephemeral store cannot sleep, because its objects would be lost",
                "fieldPath": ".spec.sleep",
            },
            {
                "rule": format!(
                    "self.{has_domain} ? oldSelf.{has_domain} && self.spec.clusterDomain == oldSelf.spec.clusterDomain \
                     : !oldSelf.{has_domain}"
                ),
                "message": "cannot change, because running pods have it in their search paths and tokens. Restore a \
                            backup into a new VirtualCluster instead",
                "fieldPath": ".spec.clusterDomain",
            },
            {
                "rule": format!("self.{external} == oldSelf.{external}"),
                "message": "cannot change, because the tenant's objects would be lost",
                "fieldPath": ".spec.controlPlane.storage.external",
            },
            {
                "rule": format!(
                    "!self.{external} || !self.?spec.?backups.?restore.?fromMember.hasValue()"
                ),
                "message": "only its admin can recover an external etcd from a member",
                "fieldPath": ".spec.backups",
            },
        ]);
    }
    let backup = with_status(json!(crate::VirtualClusterBackup::crd()), &[]);
    [cluster, with_optional_spec(json!(VirtualClusterClass::crd())), backup]
}

/// The template has none of a VirtualCluster's rules on changes, since a changed template makes new tenants.
fn pool() -> Value {
    let name = json!({
        "rule": "self.metadata.name.matches('^[a-z]([-a-z0-9]{0,30}[a-z0-9])?$')",
        "message": "metadata.name starts each tenant's name: use at most 32 lower-case letters, digits and dashes, \
                    starting with a letter",
    });
    with_status(json!(crate::VirtualClusterPool::crd()), &[name])
}

fn claim() -> Value {
    let name = json!({
        "rule": "size(self.metadata.name) <= 242",
        "message": "metadata.name starts a Secret's name: use at most 242 characters",
    });
    with_status(json!(crate::VirtualClusterClaim::crd()), &[name])
}

fn login() -> Value {
    let mut definition = json!(crate::VirtualClusterLogin::crd());
    if let Some(properties) = definition.pointer_mut(&format!("{SCHEMA}/properties")) {
        tidy(properties);
    }
    definition
}

fn with_status(mut definition: Value, rules: &[Value]) -> Value {
    if let Some(schema) = definition.pointer_mut(SCHEMA) {
        tidy(&mut schema["properties"]);
        schema["properties"]["status"]["default"] = json!({"observedGeneration": -1});
        if !rules.is_empty() {
            schema["x-kubernetes-validations"] = json!(rules);
        }
    }
    definition
}

fn with_optional_spec(mut definition: Value) -> Value {
    if let Some(Value::Object(schema)) = definition.pointer_mut(SCHEMA) {
        schema.remove("required");
        if let Some(properties) = schema.get_mut("properties") {
            tidy(properties);
            properties["spec"]["default"] = json!({});
        }
    }
    definition
}

/// Drops the defaults that serde implies, which the API server would write into every stored spec.
fn tidy(properties: &mut Value) {
    for property in properties.as_object_mut().into_iter().flat_map(|map| map.values_mut()) {
        let Some(property) = property.as_object_mut() else { continue };
        property.remove("default");
        property.remove("nullable");
        // The API server does not know this format, and warns whoever applies it.
        if property.get("format").is_some_and(|format| format == "uint32") {
            property.insert("format".into(), json!("int64"));
        }
        if let Some(nested) = property.get_mut("properties") {
            tidy(nested);
        }
        if let Some(nested) = property.get_mut("items").and_then(|items| items.get_mut("properties")) {
            tidy(nested);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn definitions_fit_the_annotation_of_a_client_side_apply() {
        for definition in all_definitions() {
            assert!(definition.to_string().len() < 200_000);
        }
    }

    #[test]
    fn definitions_have_no_format_that_the_api_server_warns_of() {
        for definition in all_definitions() {
            assert!(!definition.to_string().contains(r#""format":"uint"#), "{}", definition["metadata"]);
        }
    }

    #[test]
    fn every_field_of_a_pools_template_can_change() {
        assert!(!pool().to_string().contains("oldSelf"));
    }

    #[test]
    fn only_spec_and_status_have_defaults() {
        let [cluster, class, _] = definitions().map(|definition| definition.to_string());
        assert_eq!(cluster.matches("\"default\":").count(), 2);
        assert_eq!(class.matches("\"default\":").count(), 1);
    }
}
