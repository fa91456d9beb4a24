//! Which side's Istio or Linkerd injects a pod's sidecar.
//!
//! All copies share one host namespace, so what a tenant's namespace asks for is said on each copy. It is said once and
//! not recorded: an injector sees only new pods, and a later change must not take a running pod out of a mesh.

use k8s_openapi::api::admissionregistration::v1::Validation;
use serde_json::{Value, json};
use sublet_crds::SidecarInjection;

use super::identity::HELPER;
use crate::bounds::Bounds;
use crate::json::Json;
use crate::names::is_under;
use crate::resource::{NAMESPACE, POD};
use crate::sync::fields::{NOT_HONORED, validation};
use crate::sync::{Context, Side};

const ISTIO: &str = "sidecar.istio.io/inject";
const REVISION: &str = "istio.io/rev";
const LINKERD: &str = "linkerd.io/inject";
const PROXIES: [&str; 2] = ["istio-proxy", "linkerd-proxy"];
const LISTS: [&str; 2] = ["initContainers", "containers"];
const INJECTED_TWICE: &str = "the VirtualClusterClass has the host inject sidecars, so a pod cannot bring its own \
                              istio-proxy or linkerd-proxy: remove the injector from this cluster";

/// Steers the host's injectors, on a new copy.
pub fn apply(cx: &Context<'_>, pod: &Value, copy: &mut Value) -> Result<(), String> {
    let Some(side) = cx.settings.bounds.sidecar_injection else { return Ok(()) };
    let mut containers = LISTS.iter().flat_map(|list| pod["spec"].items(list));
    if side == SidecarInjection::Host && containers.any(|container| PROXIES.contains(&container.text("name"))) {
        return Err(INJECTED_TWICE.to_owned());
    }
    // Both meshes pass over kube-system, and a proxy needs the DNS that runs there.
    if side == SidecarInjection::Tenant || pod.namespace() == "kube-system" {
        copy.set_label(ISTIO, "false");
        copy.set_label("istio.io/dataplane-mode", "none");
        copy.set_annotation(LINKERD, "disabled");
        return Ok(());
    }
    // The cache has no annotations, and may not have a label that was set just before the pod was created.
    let namespace = cx.view().live(Side::Tenant, &NAMESPACE.at("", pod.namespace())).unwrap_or_default();
    for (key, value) in istio_labels(pod, &namespace) {
        copy.set_label(key, value);
    }
    if let Some(asked) = pod.annotation(LINKERD).or(namespace.annotation(LINKERD)) {
        copy.set_annotation(LINKERD, asked);
    }
    Ok(())
}

/// By the selectors of Istio's webhooks. With no label, the workload namespace decides.
fn istio_labels<'a>(pod: &'a Value, namespace: &'a Value) -> Vec<(&'static str, &'a str)> {
    let (own, of_namespace) = (pod.label(ISTIO).or(pod.annotation(ISTIO)), namespace.label("istio-injection"));
    let revision = namespace.label(REVISION).or(pod.label(REVISION));
    match (own, of_namespace, revision) {
        (Some("false"), ..) => vec![(ISTIO, "false")],
        (_, Some(injection), _) => vec![(ISTIO, if injection == "enabled" { "true" } else { "false" })],
        (_, None, Some(revision)) => vec![(ISTIO, "true"), (REVISION, revision)],
        _ => pod.label(ISTIO).map(|asked| (ISTIO, asked)).into_iter().collect(),
    }
}

/// What [`apply`] refuses, for the tenant's admission policy.
pub fn validations(bounds: &Bounds) -> Option<Validation> {
    let none = LISTS.map(|list| format!("object.spec.?{list}.orValue([]).all(one, !(one.name in {}))", json!(PROXIES)));
    (bounds.sidecar_injection == Some(SidecarInjection::Host)).then(|| validation(none.join(" && "), INJECTED_TWICE))
}

/// Tells of the settings for a proxy that the host's injector will not see.
pub fn warn_of_dropped(cx: &mut Context<'_>, pod: &Value, copy: &Value) {
    if cx.settings.bounds.sidecar_injection != Some(SidecarInjection::Host) {
        return;
    }
    let is_of_mesh = |key: &str| key != ISTIO && (is_under(key, "istio.io") || is_under(key, "linkerd.io"));
    let keys = pod.entries("metadata.annotations").map(|(key, _)| key);
    let lost = keys.filter(|key| is_of_mesh(key) && copy.annotation(key).is_none()).collect::<Vec<_>>().join(", ");
    if !lost.is_empty() {
        let remedy = "The host's admin can list it in the class's sync.allowedAnnotations";
        cx.warn(POD, pod, NOT_HONORED, &format!("the annotation {lost:.500} does not reach the host's mesh. {remedy}"));
    }
}

/// A pod's status can list only its own containers, so a condition tells of one that the host has added.
pub fn explain(pod: &Value, copy: &Value, status: &mut Value) {
    let statuses = ["status.initContainerStatuses", "status.containerStatuses"].map(|list| copy.items(list));
    for container in statuses.into_iter().flatten().filter(|container| !container.is("ready")) {
        let name = container.text("name");
        if name.starts_with(HELPER)
            || LISTS.iter().flat_map(|list| pod["spec"].items(list)).any(|own| own["name"] == name)
        {
            continue;
        }
        let reasons = ["state.waiting.reason", "state.terminated.reason"].map(|path| container.text(path));
        let state = reasons.into_iter().find(|reason| !reason.is_empty()).unwrap_or("Running");
        status.visit("conditions[].message", &mut |message| {
            if message.text("").split([' ', '[', ']']).any(|word| word == name) {
                *message = format!("{}; the host has added {name} ({state})", message.text("")).into();
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::World;

    /// The metadata that a copy gets for that of a pod in `shop`, and that of `shop`.
    fn steered(side: Option<SidecarInjection>, pod: &Value, namespace: &Value) -> Value {
        let (mut world, mut copy) = (World::new(), json!({}));
        world.settings.bounds.sidecar_injection = side;
        world.put(Side::Tenant, &NAMESPACE.at("", "shop"), json!({"metadata": namespace}));
        apply(&world.context(), &POD.at("shop", "web").object(json!({"metadata": pod})), &mut copy).unwrap();
        copy["metadata"].clone()
    }

    #[test]
    fn the_hosts_injectors_are_told_what_the_pod_and_its_namespace_ask_for() {
        let label = |key: &str, value: &str| json!({"labels": {key: value}});
        let annotation = |key: &str, value: &str| json!({"annotations": {key: value}});
        let (none, on, off) = (json!({}), label(ISTIO, "true"), label(ISTIO, "false"));
        let (enabled, canary) =
            (label("istio-injection", "enabled"), json!({"labels": {ISTIO: "true", REVISION: "b"}}));
        let linked = annotation(LINKERD, "enabled");
        for (pod, namespace, wanted) in [
            (&none, &none, &Value::Null),
            (&on, &none, &on),
            (&none, &enabled, &on),
            (&off, &enabled, &off),
            (&annotation(ISTIO, "false"), &enabled, &off),
            (&annotation(ISTIO, "true"), &none, &Value::Null),
            (&on, &label("istio-injection", "disabled"), &off),
            (&label(REVISION, "b"), &enabled, &on),
            (&label(REVISION, "b"), &none, &canary),
            (&label(REVISION, "a"), &label(REVISION, "b"), &canary),
            (&none, &linked, &linked),
            (&annotation(LINKERD, "disabled"), &linked, &annotation(LINKERD, "disabled")),
        ] {
            assert_eq!(&steered(Some(SidecarInjection::Host), pod, namespace), wanted, "{pod} in {namespace}");
            assert_eq!(steered(None, pod, namespace), Value::Null);
            let kept_out = steered(Some(SidecarInjection::Tenant), pod, namespace);
            assert_eq!([&kept_out["labels"][ISTIO], &kept_out["annotations"][LINKERD]], ["false", "disabled"]);
        }
    }

    #[test]
    fn a_pod_with_a_proxy_of_its_own_is_refused_only_if_the_host_injects() {
        let (mut world, pod) = (World::new(), json!({"spec": {"initContainers": [{"name": "linkerd-proxy"}]}}));
        for side in [None, Some(SidecarInjection::Tenant), Some(SidecarInjection::Host)] {
            world.settings.bounds.sidecar_injection = side;
            assert_eq!(apply(&world.context(), &pod, &mut json!({})).is_err(), side == Some(SidecarInjection::Host));
        }
    }

    #[test]
    fn a_condition_tells_why_a_container_of_the_hosts_is_not_ready() {
        let crashing = |name: &str| json!({"name": name, "state": {"waiting": {"reason": "CrashLoopBackOff"}}});
        let copy = json!({"status": {"containerStatuses": [crashing("main"), crashing("proxy")]}});
        let mut status = json!({"conditions": [{"message": "unready: [main proxy]"}, {"message": "[proxy-2]"}]});
        explain(&json!({"spec": {"containers": [{"name": "main"}]}}), &copy, &mut status);
        let told = "unready: [main proxy]; the host has added proxy (CrashLoopBackOff)";
        assert_eq!(status.each("conditions[].message"), [told, "[proxy-2]"]);
    }
}
