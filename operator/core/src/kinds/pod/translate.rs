//! A tenant's pod as the host is to run it.

use serde_json::{Value, json};

use super::fields::{FULL_HOSTNAME, NEWER, TABLE};
use super::{affinity, disruption, downward, identity, references, runtime, signers, token};
use crate::json::{Json, merge};
use crate::kinds::{links, network_policy};
use crate::names;
use crate::resource::{Key, NAMESPACE, POD};
use crate::settings::PriorityClass;
use crate::sync::copy::{self, Translation};
use crate::sync::{Context, Side, fields, labels};

/// What the tenant's API server or the syncer has already acted on, and the host would act on again.
const SPENT: [&str; 11] = [
    "affinity.nodeAffinity",
    "ephemeralContainers",
    "nodeName",
    "nodeSelector",
    "overhead",
    "preemptionPolicy",
    "priority",
    "priorityClassName",
    "schedulerName",
    "schedulingGates",
    "serviceAccount",
];

/// No copy yet while the tenant's DNS has no ClusterIP.
pub fn pod(cx: &Context<'_>, pod: &Value, placement: &Value) -> Translation {
    fields::check(TABLE, pod)?;
    fields::check_skew(NEWER, cx.settings, pod)?;
    signers::check(cx.settings, pod)?;
    if pod.is("spec.setHostnameAsFQDN") && pod.has("spec.subdomain") {
        return Err(FULL_HOSTNAME.1.to_owned());
    }
    let mut spec = pod["spec"].clone();
    for path in SPENT {
        spec.unset(path);
    }
    merge(&mut spec, placement);
    merge(
        &mut spec,
        &json!({
            "serviceAccountName": names::WORKLOAD_ACCOUNT,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "schedulerName": super::placement::named_scheduler(cx, pod),
            "priorityClassName": priority_class(cx, pod).map(|class| &class.name),
        }),
    );
    let runtime = runtime::select(cx, pod, &mut spec)?;
    super::imposed::apply(&cx.settings.bounds, &mut spec)?;
    crate::kinds::user_namespaces::apply(&cx.settings.bounds, &mut spec)?;
    references::rename_in_spec(pod, &mut spec);
    crate::kinds::devices::pods::translate(pod, &mut spec);
    spec.visit("schedulingGroup.podGroupName", &mut |name| copy::rename(pod.namespace(), name));
    downward::redirect_volumes(cx.settings, &mut spec);
    token::redirect(pod, &mut spec);
    signers::redirect(pod, &mut spec);
    super::logs::redirect(cx, pod, &mut spec)?;
    affinity::translate(cx, pod, &mut spec);
    for list in ["initContainers[]", "containers[]"] {
        spec.visit(list, &mut |found| container(cx, pod, found));
    }
    if !identity::translate(cx, pod, &mut spec) {
        return Ok(None);
    }
    // Only its metadata is recorded, because its spec is not kept by patching.
    let mut copy = crate::patch::recorded(cx.copy_address(POD, &Key::of(pod)).object(metadata(cx, pod, None)));
    copy.set("spec", crate::json::without_nulls(spec));
    runtime::apply(cx, pod, &runtime, &mut copy);
    super::mesh::apply(cx, pod, &mut copy)?;
    Ok(Some(copy))
}

pub fn container(cx: &Context<'_>, pod: &Value, container: &mut Value) {
    references::rename_in_container(pod.namespace(), container);
    downward::redirect_environment(cx.settings, container);
    super::logs::redirect_mounts(cx.settings, pod, container);
    // First, so that the container's own variables win. It also hides the ClusterIP of the host's API.
    let links = json!({"configMapRef": {"name": links::name(&links::key_for(pod))}});
    let sources: Vec<_> = [links].into_iter().chain(container.items("envFrom").iter().cloned()).collect();
    container.set("envFrom", sources);
}

/// The part of a copy that stays in sync with its pod after creation.
pub fn metadata(cx: &Context<'_>, pod: &Value, copy: Option<&Value>) -> Value {
    let mut wanted = copy::blank(cx, POD, pod);
    let namespace = cx.get(Side::Tenant, &NAMESPACE.at("", pod.namespace())).unwrap_or_default();
    wanted.map_mut("metadata.labels").extend(labels::of_namespace(namespace.labels()));
    wanted.set_label(names::COMPONENT, "workloads");
    affinity::label_siblings(pod, &mut wanted);
    network_policy::label_pod(cx, pod, &mut wanted);
    downward::annotate(pod, &mut wanted);
    identity::annotate(cx.settings.cluster_domain(), pod, copy, &mut wanted);
    super::logs::annotate(cx.settings, pod, copy, &mut wanted);
    disruption::describe(cx, pod, copy, &mut wanted);
    wanted
}

/// The highest allowed PriorityClass that does not exceed the pod's own priority.
pub fn priority_class<'a>(cx: &Context<'a>, pod: &Value) -> Option<&'a PriorityClass> {
    let (priority, may_preempt) = (pod.int("spec.priority").unwrap_or(0), pod.text("spec.preemptionPolicy") != "Never");
    let offered = cx.settings.priority_classes.iter();
    let fitting = offered.filter(|class| class.value <= priority && (may_preempt || !class.preempts));
    fitting.max_by_key(|class| (class.value, class.preempts))
}
