//! The user namespace that a class can force on every new pod.

use k8s_openapi::api::admissionregistration::v1::Validation;
use serde_json::Value;

use crate::bounds::Bounds;
use crate::json::Json;
use crate::resource::NODE;
use crate::sync::fields::validation;
use crate::sync::{Context, Side};
use crate::workload::node_name;

/// The fields of a pod's spec that cannot be true. Kubernetes refuses the last three beside `hostUsers: false`.
const OF_NODE: [&str; 4] = ["hostUsers", "hostNetwork", "hostPID", "hostIPC"];
const LISTS: [&str; 2] = ["initContainers", "containers"];
const DEVICES: &str = "volumeDevices";

fn refusal(field: &str) -> String {
    format!("the VirtualClusterClass runs every pod in a user namespace, so a pod cannot ask for {field}")
}

pub fn apply(bounds: &Bounds, spec: &mut Value) -> Result<(), String> {
    if !bounds.force_user_namespaces {
        return Ok(());
    }
    let has_devices = LISTS.iter().flat_map(|list| spec.items(list)).any(|found| !found.items(DEVICES).is_empty());
    if let Some(field) = OF_NODE.into_iter().find(|field| spec.is(field)).or(has_devices.then_some(DEVICES)) {
        return Err(refusal(field));
    }
    spec.set("hostUsers", false);
    Ok(())
}

/// What [`apply`] refuses, for the tenant's admission policy.
pub fn validations(bounds: &Bounds) -> Vec<Validation> {
    let of_node = OF_NODE.map(|field| validation(format!("!object.spec.?{field}.orValue(false)"), refusal(field)));
    let no_devices = LISTS.map(|list| format!("object.spec.?{list}.orValue([]).all(one, !has(one.{DEVICES}))"));
    let all = of_node.into_iter().chain([validation(no_devices.join(" && "), refusal(DEVICES))]);
    all.filter(|_| bounds.force_user_namespaces).collect()
}

/// Why a pod will not start, if its node has no user namespaces. The kubelet says so only in an Event.
pub fn missing_on_node(cx: &Context<'_>, pod: &Value) -> Option<String> {
    if !cx.settings.bounds.force_user_namespaces || pod.is_condition_true("PodReadyToStartContainers") {
        return None;
    }
    let node = cx.get(Side::Host, &NODE.at("", node_name(pod)))?;
    let is_supported = node.items("status.runtimeHandlers").iter().any(|handler| handler.is("features.userNamespaces"));
    (!is_supported).then(|| {
        let (pod, node) = (pod.name(), node.name());
        format!("pod {pod} cannot start: the class forces user namespaces, and the node {node} does not support them")
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::World;

    #[test]
    fn a_pod_gets_a_user_namespace_or_is_refused_only_if_the_class_forces_one() {
        let forced = Bounds { force_user_namespaces: true, ..Bounds::default() };
        let mut plain = json!({"hostPID": false});
        assert_eq!(apply(&forced, &mut plain), Ok(()));
        assert_eq!(plain["hostUsers"], false);
        let devices = (DEVICES, json!({"initContainers": [{DEVICES: [{"name": "disk"}]}]}));
        for (field, spec) in OF_NODE.map(|field| (field, json!({field: true}))).into_iter().chain([devices]) {
            let mut copy = spec.clone();
            assert_eq!((apply(&Bounds::default(), &mut copy), &copy), (Ok(()), &spec));
            assert!(apply(&forced, &mut copy).unwrap_err().ends_with(field));
        }
        assert!(validations(&Bounds::default()).is_empty());
    }

    #[test]
    fn only_a_node_without_support_is_blamed_and_only_for_a_pod_that_has_no_sandbox() {
        let (mut world, mut pod) = (World::new(), json!({"spec": {"nodeName": "a"}}));
        let handlers = |on: bool| json!({"status": {"runtimeHandlers": [{"features": {"userNamespaces": on}}]}});
        world.put(Side::Host, &NODE.at("", "a"), handlers(false));
        assert_eq!(missing_on_node(&world.context(), &pod), None);
        world.settings.bounds.force_user_namespaces = true;
        assert!(missing_on_node(&world.context(), &pod).unwrap().contains("the node a does not support"));
        let mut newer = world.clone();
        newer.put(Side::Host, &NODE.at("", "a"), handlers(true));
        assert_eq!(missing_on_node(&newer.context(), &pod), None);
        pod.push("status.conditions", json!({"type": "PodReadyToStartContainers", "status": "True"}));
        assert_eq!(missing_on_node(&world.context(), &pod), None);
    }
}
