//! A pod's RuntimeClass and overhead. The syncer cannot create a RuntimeClass on the host, and the host refuses an
//! `overhead` that is not its own RuntimeClass's, so what is missing there is added to the copy's resources.

use serde_json::{Value, json};

use crate::bounds::refusal;
use crate::json::Json;
use crate::kinds::host_classes::{self, Runtime};
use crate::quantity::thousandths;
use crate::resource::{POD, RUNTIME_CLASS};
use crate::sync::{Context, Side};

/// Annotation on a copy: the overhead that its resources include, as a JSON object.
const OVERHEAD: &str = "sublet.dev/overhead";
/// A ConfigMap that never exists, since every copy's name ends in a hash. The kubelet's Events quote it.
const NO_HANDLER: &str = "sublet-runtime-handler-is-missing";

/// Names the host's RuntimeClass in the copy's spec.
pub fn select(cx: &Context<'_>, pod: &Value, spec: &mut Value) -> Result<Runtime, String> {
    let name = pod.text("spec.runtimeClassName");
    if name.is_empty() {
        return Ok(Runtime::NodeDefault);
    }
    let address = RUNTIME_CLASS.at("", name);
    // A pod can reach the cache before the RuntimeClass that it was created with.
    let class = cx.get(Side::Tenant, &address).or_else(|| cx.view().live(Side::Tenant, &address));
    let class = class.ok_or_else(|| format!("the RuntimeClass {name} was not found"))?;
    let runtime = host_classes::runtime_of(cx, &class);
    match (&runtime, &cx.settings.bounds.runtime_class) {
        (Runtime::Class(hosts), _) => spec.set("runtimeClassName", hosts.as_str()),
        (_, None) => drop(spec.unset("runtimeClassName")),
        (_, Some(forced)) => {
            let asked = format!("the RuntimeClass {name} with the handler {}", class.text("handler"));
            return Err(refusal(&asked, std::slice::from_ref(forced)));
        }
    }
    Ok(runtime)
}

/// Gives a new copy its overhead. One without a handler is scheduled and never starts, as on a plain cluster: a
/// kubelet creates no sandbox before it has mounted every volume.
pub fn apply(cx: &Context<'_>, pod: &Value, runtime: &Runtime, copy: &mut Value) {
    let hosts = match runtime {
        Runtime::Class(name) => cx.get(Side::Host, &RUNTIME_CLASS.at("", name)).unwrap_or_default(),
        Runtime::NodeDefault | Runtime::Missing(_) => Value::Null,
    };
    let missing = pod.entries("spec.overhead").filter_map(|(name, amount)| {
        let reserved = thousandths(&hosts.at("overhead.podFixed")[name]).unwrap_or(0);
        let rest = thousandths(amount)?.saturating_sub(reserved);
        (rest > 0).then(|| (name, quantity(rest)))
    });
    let missing: Value = missing.collect();
    if missing != json!({}) {
        copy.set_annotation(OVERHEAD, missing.to_string());
        add_overhead(pod, &missing, copy);
    }
    if matches!(runtime, Runtime::Missing(_)) {
        copy.push("spec.volumes", json!({"name": NO_HANDLER, "configMap": {"name": NO_HANDLER}}));
        let mount = json!({"name": NO_HANDLER, "mountPath": format!("/{NO_HANDLER}")});
        copy.visit("spec.containers[]", &mut |container| container.push("volumeMounts", mount.clone()));
    }
}

/// Keeps the overhead in a patch that resizes a copy.
pub fn keep_overhead(pod: &Value, copy: &Value, patch: &mut Value) {
    if let Some(overhead) = copy.annotation(OVERHEAD).and_then(|text| serde_json::from_str::<Value>(text).ok()) {
        add_overhead(pod, &overhead, patch);
    }
}

/// Sends the Event that a kubelet would for a handler that it lacks.
pub fn warn_of_missing_handler(cx: &mut Context<'_>, pod: &Value) {
    if let Ok(Runtime::Missing(why)) = select(cx, pod, &mut Value::Null) {
        cx.warn(POD, pod, "FailedCreatePodSandBox", &format!("this pod will never start: {why}"));
    }
}

/// A pod counts as its own `resources`, or else as the larger of its containers' sum and each init container that runs
/// to completion. So each of these grows by the overhead once.
fn add_overhead(pod: &Value, overhead: &Value, target: &mut Value) {
    let ending = pod.items("spec.initContainers").iter().filter(|container| container["restartPolicy"] != "Always");
    let carriers: Vec<_> = ending.chain(pod.items("spec.containers").first()).map(|found| found.text("name")).collect();
    for list in ["spec.initContainers[]", "spec.containers[]"] {
        target.visit(list, &mut |container| {
            if carriers.contains(&container.text("name")) {
                for (name, amount) in overhead.entries("") {
                    // Extended resources and huge pages need a limit that equals the request.
                    let needs_limit = !["cpu", "memory", "ephemeral-storage"].contains(&name);
                    raise(container, "resources.requests", name, amount, true);
                    raise(container, "resources.limits", name, amount, needs_limit);
                }
            }
        });
    }
    for (name, amount) in overhead.entries("") {
        for path in ["spec.resources.requests", "spec.resources.limits"] {
            raise(target, path, name, amount, false);
        }
    }
}

fn raise(object: &mut Value, path: &str, name: &str, by: &Value, even_if_absent: bool) {
    if let Some(before) = thousandths(&object.at(path)[name]).or(even_if_absent.then_some(0)) {
        let after = before.saturating_add(thousandths(by).unwrap_or(0));
        object.map_mut(path).insert(name.to_owned(), quantity(after).into());
    }
}

fn quantity(amount: u128) -> String {
    if amount.is_multiple_of(1000) { (amount / 1000).to_string() } else { format!("{amount}m") }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::merge;
    use crate::kinds::dns;
    use crate::resource::SERVICE;
    use crate::sync::{Verb, mirror};
    use crate::testing::World;

    /// The tenant has the RuntimeClass `own` with this handler, and a pod of it. The host has `sandbox`.
    fn world_with(handler: &str, spec: &Value) -> World {
        let mut world = World::new();
        let dns = world.context().copy_address(SERVICE, &dns::key());
        world.put(Side::Host, &dns, json!({"spec": {"clusterIP": "10.96.0.53"}}));
        let hosts = json!({"handler": "runsc", "overhead": {"podFixed": {"cpu": "100m", "memory": "1Mi"}}});
        world.put(Side::Host, &RUNTIME_CLASS.at("", "sandbox"), hosts);
        world.put(Side::Tenant, &RUNTIME_CLASS.at("", "own"), json!({"handler": handler}));
        let base =
            json!({"schedulerName": "default-scheduler", "runtimeClassName": "own", "containers": [{"name": "a"}]});
        let pod = world.put(Side::Tenant, &POD.at("shop", "web"), json!({"metadata": {"uid": "uid"}, "spec": base}));
        merge(&mut pod["spec"], spec);
        world
    }

    /// The copy that would be created, or null, and the messages of the Events.
    fn outcome(world: &World) -> (Value, String) {
        let plan = world.plan(&crate::kinds::pod::kind(), &POD.at("shop", "web").key);
        let told: String = plan.events.iter().map(|event| event.text("message")).collect();
        let copy = plan.chains.into_iter().flatten().find_map(|action| match action.verb {
            Verb::Create(copy) if action.address.resource == POD => Some(copy),
            _ => None,
        });
        (copy.unwrap_or_default(), told)
    }

    #[test]
    fn a_handler_runs_under_the_hosts_runtime_class_that_has_it_and_runc_needs_none() {
        for (handler, expected) in [("runsc", "sandbox"), ("runc", "")] {
            let (copy, told) = outcome(&world_with(handler, &json!({})));
            assert!(copy.has("spec") && !copy.has("spec.volumes") && told.is_empty(), "{copy} {told}");
            assert_eq!(copy.text("spec.runtimeClassName"), expected);
        }
    }

    #[test]
    fn a_pod_whose_handler_is_missing_is_scheduled_but_cannot_start_and_is_told() {
        let mut world = world_with("kata", &json!({}));
        world.put(Side::Host, &RUNTIME_CLASS.at("", "own"), json!({"handler": "runc"}));
        let (copy, told) = outcome(&world);
        assert!(!copy.has("spec.runtimeClassName"), "the host's class of that name is weaker");
        assert_eq!(copy.each("spec.volumes[].configMap.name"), [NO_HANDLER]);
        assert_eq!(copy.each("spec.containers[].volumeMounts[].name"), [NO_HANDLER]);
        assert!(told.contains("never start") && told.contains("kata"), "{told}");
    }

    #[test]
    fn a_pod_whose_runtime_class_is_gone_gets_no_copy() {
        let (copy, told) = outcome(&world_with("runc", &json!({"runtimeClassName": "gone"})));
        assert!(copy.is_null() && told.contains("gone was not found"), "{copy} {told}");
    }

    #[test]
    fn no_runtime_class_of_the_tenants_escapes_an_imposed_one() {
        let mut world = world_with("runsc", &json!({}));
        world.settings.bounds.runtime_class = Some("sandbox".into());
        world.put(Side::Host, &RUNTIME_CLASS.at("", "own"), json!({"handler": "runc"}));
        assert_eq!(outcome(&world).0.text("spec.runtimeClassName"), "sandbox");
        let forged = mirror::marked(json!({"handler": "runsc"}), &json!({}));
        for class in [json!({"handler": "runc"}), json!({"handler": "kata"}), forged] {
            world.put(Side::Tenant, &RUNTIME_CLASS.at("", "own"), class);
            let (copy, told) = outcome(&world);
            assert!(copy.is_null() && told.contains("does not allow the RuntimeClass own"), "{copy} {told}");
        }
    }

    #[test]
    fn overhead_beyond_the_hosts_is_reserved_once_and_survives_a_resize() {
        let sized = |name: &str, cpu: &str| json!({"name": name, "resources": {"requests": {"cpu": cpu}, "limits": {"cpu": cpu}}});
        let spec = json!({
            "overhead": {"cpu": "250m", "memory": "1Mi"},
            "initContainers": [{"name": "sidecar", "restartPolicy": "Always"}, sized("setup", "2")],
            "containers": [sized("a", "850m"), sized("b", "1")],
        });
        let (copy, _) = outcome(&world_with("runsc", &spec));
        assert!(!copy.has("spec.overhead") && !copy.has("spec.resources"), "{copy}");
        assert_eq!(copy.each("spec.initContainers[].resources.requests.cpu"), ["2150m"]);
        let whole = json!({"requests": {"cpu": "1"}, "limits": {"cpu": "1"}});
        assert_eq!(copy.each("spec.containers[].resources"), [&whole, &whole]);

        let mut patch = json!({"spec": {"containers": [sized("a", "2")], "resources": {"requests": {"cpu": "4"}}}});
        keep_overhead(&json!({"spec": spec}), &copy, &mut patch);
        assert_eq!(
            patch["spec"],
            json!({"containers": [sized("a", "2150m")], "resources": {"requests": {"cpu": "4150m"}}})
        );
    }
}
