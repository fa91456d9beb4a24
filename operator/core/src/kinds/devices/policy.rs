//! Tells a client at once what the syncer would refuse, or the host's scheduler ignore.

use serde_json::{Value, json};

use super::fields::{ADMIN_ACCESS, configurable};
use super::offer::{is_synced, offered};
use crate::bounds::refusal;
use crate::names::SYNCER_USER;
use crate::resource::{ADMISSION_POLICY, ADMISSION_POLICY_BINDING, RESOURCE_CLAIM};
use crate::sync::fields::validation;
use crate::sync::{Context, mirror};

/// Of a claim or a template.
const DEVICES: &str = "(has(object.spec.spec) ? object.spec.spec : object.spec).?devices.orValue({})";

pub fn keep_policies(cx: &mut Context<'_>) {
    if !is_synced(cx.settings) {
        return;
    }
    // With nodes of its own, a tenant can have drivers and DeviceClasses of its own.
    let exempt = cx.settings.nodes.own_nodes;
    let all_requests = |test: &str| {
        format!(
            "{exempt} || {DEVICES}.?requests.orValue([]).all(outer, \
             (has(outer.exactly) ? [outer.exactly] : outer.?firstAvailable.orValue([])).all(inner, {test}))"
        )
    };
    let (classes, drivers) = (offered(cx.settings), configurable(cx.settings));
    let known_class = all_requests(&format!("inner.deviceClassName in {}", json!(classes)));
    let known_driver =
        format!("{exempt} || {DEVICES}.?config.orValue([]).all(one, one.opaque.driver in {})", json!(drivers));
    let refusals = json!([
        validation(all_requests("!inner.?adminAccess.orValue(false)"), ADMIN_ACCESS),
        validation(known_class, refusal("this DeviceClass", &classes)),
        validation(known_driver, refusal("config for this driver", &drivers)),
    ]);
    keep(cx, "sublet-resourceclaims", "Deny", &[RESOURCE_CLAIM.plural, "resourceclaimtemplates"], &refusals);
    let ignored =
        validation(exempt.to_string(), "the host's scheduler allocates devices, and does not see this object");
    keep(cx, "sublet-devices", "Warn", &["deviceclasses", "devicetaintrules", "resourceslices"], &json!([ignored]));
}

fn keep(cx: &mut Context<'_>, name: &str, action: &str, resources: &[&str], validations: &Value) {
    let groups = [RESOURCE_CLAIM.group()];
    let rule = json!({"apiGroups": groups, "apiVersions": ["v1"], "operations": ["CREATE"], "resources": resources});
    let from_user =
        json!({"name": "from-a-user", "expression": format!("request.userInfo.username != '{SYNCER_USER}'")});
    let policy = json!({
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [from_user],
        "validations": validations,
    });
    mirror::fix(cx, ADMISSION_POLICY.at("", name), json!({"spec": policy}));
    let binding = json!({"policyName": name, "validationActions": [action]});
    mirror::fix(cx, ADMISSION_POLICY_BINDING.at("", name), json!({"spec": binding}));
}
