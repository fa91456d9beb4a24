//! Pod affinity and topology spread, for copies that share one namespace and have lost their controllers.

use serde_json::{Value, json};

use crate::json::Json;
use crate::kinds::node::ZONE;
use crate::resource::NAMESPACE;
use crate::selector::{Operator, Selector};
use crate::sync::{Context, Side, Topic, labels};

/// Label on the copies of a ReplicaSet's or StatefulSet's pods: that controller's UID.
const SIBLINGS: &str = "sublet.dev/controller";

fn spreading_controller(pod: &Value) -> Option<&str> {
    let spreads = |owner: &&Value| matches!(owner.text("kind"), "ReplicaSet" | "ReplicationController" | "StatefulSet");
    pod.controller().filter(spreads).map(|owner| owner.text("uid"))
}

/// The tenant can write any text as an owner reference's UID, so it is hashed into a valid label value.
fn siblings(pod: &Value) -> Option<String> {
    spreading_controller(pod).map(|uid| crate::names::hash(&[pod.namespace(), uid]))
}

pub fn label_siblings(pod: &Value, copy: &mut Value) {
    copy.set_label(SIBLINGS, siblings(pod));
}

/// Where a pod's spec has affinity terms.
fn term_paths() -> impl Iterator<Item = String> {
    ["podAffinity", "podAntiAffinity"].into_iter().flat_map(|kind| {
        let required = format!("affinity.{kind}.requiredDuringSchedulingIgnoredDuringExecution[]");
        let preferred = format!("affinity.{kind}.preferredDuringSchedulingIgnoredDuringExecution[].podAffinityTerm");
        [required, preferred]
    })
}

/// Whether a term of the copy lists the namespaces that matched a selector when the copy was created.
pub fn fixes_namespaces(pod: &Value) -> bool {
    let is_fixed = |term: &Value| {
        term.has("labelSelector")
            && !term.items("namespaces").is_empty()
            && term.has("namespaceSelector")
            && !Selector::of(term.at("namespaceSelector")).is_empty()
    };
    term_paths().any(|path| pod["spec"].each(&path).into_iter().any(is_fixed))
}

pub fn translate(cx: &Context<'_>, pod: &Value, spec: &mut Value) {
    for path in term_paths() {
        spec.visit(&path, &mut |found| term(cx, pod, found));
    }
    spec.visit("topologySpreadConstraints[]", &mut |constraint| {
        if let Some(selector) = take_selector(pod, constraint) {
            constraint.set("labelSelector", labels::within(selector, &[pod.namespace()]).structured());
        }
    });
    if let Some(siblings) = siblings(pod).filter(|_| !spec.has("topologySpreadConstraints")) {
        // The scheduler's own defaults. Unlike those, a constraint ignores nodes that lack its key.
        let has_zones = cx.view().is_stated(&Topic::Zones);
        for (key, skew) in [("kubernetes.io/hostname", 3), (ZONE, 5)].into_iter().take(1 + usize::from(has_zones)) {
            spec.push(
                "topologySpreadConstraints",
                json!({
                    "topologyKey": key,
                    "maxSkew": skew,
                    "whenUnsatisfiable": "ScheduleAnyway",
                    "labelSelector": {"matchLabels": {SIBLINGS: siblings}},
                }),
            );
        }
    }
}

/// Merges in the label keys, whose values the host could not look up under their escaped names.
fn take_selector(pod: &Value, holder: &mut Value) -> Option<Selector> {
    let mut selector = holder.unset("labelSelector").map(|written| Selector::of(&written));
    for (field, operator) in [("matchLabelKeys", Operator::In), ("mismatchLabelKeys", Operator::NotIn)] {
        for key in holder.unset(field).unwrap_or_default().texts("") {
            if let Some(value) = pod.label(key) {
                selector = selector.map(|selector| selector.with(key, operator, &[value]));
            }
        }
    }
    selector
}

fn term(cx: &Context<'_>, pod: &Value, term: &mut Value) {
    let listed = term.unset("namespaces").unwrap_or_default();
    let selected = term.unset("namespaceSelector").map(|written| Selector::of(&written));
    let Some(pods) = take_selector(pod, term) else { return };
    let listed: Vec<_> = listed.texts("").collect();
    let selector = match selected {
        None if listed.is_empty() => labels::within(pods, &[pod.namespace()]),
        None => labels::within(pods, &listed),
        Some(selected) if listed.is_empty() || selected.is_empty() => labels::across(pods, selected),
        // One selector cannot say "or", so take the namespaces that match now.
        Some(selected) => {
            let all = cx.view().list(Side::Tenant, NAMESPACE, "");
            let matching = all.iter().filter(|namespace| selected.matches(namespace.labels())).map(Json::name);
            labels::within(pods, &matching.chain(listed).collect::<Vec<_>>())
        }
    };
    term.set("labelSelector", selector.structured());
}
