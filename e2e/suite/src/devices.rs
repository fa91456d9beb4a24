//! ResourceClaims, and pods that use them.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{RESOURCE_CLAIM, Resource};

use crate::placement::idle;
use crate::{Space, eventually};

pub const TEMPLATE: Resource = Resource::new("resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates");

/// A claim, or a template's spec, for one device of this class.
pub fn one_device(class: &str) -> Value {
    json!({"spec": {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": class}}]}}})
}

/// An idle pod that uses a claim. `field` is `resourceClaimName` or `resourceClaimTemplateName`.
pub fn consumer(field: &str, name: &str) -> Value {
    let mut pod = idle(&json!({"resourceClaims": [{"name": "gpu", field: name}]}));
    pod.visit("spec.containers[]", &mut |container| container.set("resources.claims", json!([{"name": "gpu"}])));
    pod
}

/// The claim that was made from a template for this pod.
pub fn made_claim(pod: &Value) -> &str {
    pod["status"]["resourceClaimStatuses"][0].text("resourceClaimName")
}

pub fn device(claim: &Value) -> &str {
    claim.at("status.allocation.devices.results")[0].text("device")
}

/// Waits until the claim is reserved for exactly these pods. For none, until it has no allocation and no finalizer.
pub async fn until_reserved(space: &Space, name: &str, pods: &[&Value]) -> Result<Value> {
    eventually(&format!("{name} is reserved for {} pods", pods.len()), async || {
        let claim = space.get(RESOURCE_CLAIM, name).await?;
        let entries = claim.items("status.reservedFor");
        let is_listed =
            |pod: &&Value| entries.contains(&json!({"resource": "pods", "name": pod.name(), "uid": pod.uid()}));
        ensure!(entries.len() == pods.len() && pods.iter().all(is_listed), "it is {claim}");
        let marks = [claim.has("status.allocation"), claim.has("metadata.finalizers")];
        ensure!(marks == [!pods.is_empty(); 2], "it is {claim}");
        Ok(claim)
    })
    .await
}
