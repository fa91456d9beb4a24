//! Edits to a pod that has a copy.
//!
//! Host admission may have rewritten an image or filled in resources, so the copy's own spec cannot show whether the
//! tenant has made an edit. An annotation holds a short hash of each value that the copy was last given.

use serde_json::{Value, json};

use super::{fields::TABLE, imposed, room, translate};
use crate::json::Json;
use crate::names::hash;
use crate::resource::POD;
use crate::sync::{Context, Side, Verb, fields};
use crate::workload::is_extended;

const GIVEN: &str = "sublet.dev/given";
const POD_RESOURCES: &str = "podResources";
pub(super) const POD_RESIZE_SINCE: u32 = 36;
const LISTS: [&str; 2] = ["initContainers", "containers"];

fn digest(value: &Value) -> Value {
    hash(&[&value.to_string()])[..6].into()
}

fn given(copy: &Value) -> Value {
    copy.annotation(GIVEN).and_then(|text| serde_json::from_str(text).ok()).unwrap_or(json!({}))
}

fn digests(pod: &Value, field: &str) -> Value {
    let containers = LISTS.iter().flat_map(|list| pod["spec"].items(list));
    containers.map(|container| (container.text("name"), digest(&container[field]))).collect()
}

pub fn record(copy: &mut Value, pod: &Value, placement: &Value) {
    let mut given =
        json!({"placement": digest(placement), "image": digests(pod, "image"), "resources": digests(pod, "resources")});
    if pod.has("spec.resources") {
        given.set(POD_RESOURCES, digest(pod.at("spec.resources")));
    }
    copy.set_annotation(GIVEN, given.to_string());
}

pub fn is_placed_by(copy: &Value, placement: &Value) -> bool {
    given(copy)["placement"] == digest(placement)
}

/// Says whether the copy has every edit of the pod's spec already.
pub fn plan(cx: &mut Context<'_>, pod: &Value, copy: &Value) -> bool {
    let address = POD.of(copy);
    let metadata = translate::metadata(cx, pod, Some(copy));
    cx.ensure(Side::Host, address.clone(), Some(copy), metadata);

    let before = cx.plan.chains.len();
    let mut given = given(copy);
    let resized = pod_resize(cx, pod, &given);
    let mut record = |field: &str, beside: Option<Value>| {
        let mut patch = edited_containers(pod, field, &given[field]).or(beside.as_ref().map(|_| json!({})))?;
        given.set(field, digests(pod, field));
        // In one request, since the host checks the pod's resources against its containers'.
        if let Some(resources) = beside {
            given.set(POD_RESOURCES, digest(&resources));
            patch.set("spec.resources", resources);
        }
        patch.set_annotation(GIVEN, given.to_string());
        Some(for_pod(copy, patch))
    };
    let (images, resources) = (record("image", None), record("resources", resized));
    cx.in_order(|cx| {
        if let Some(mut patch) = images {
            patch.visit("spec", &mut |spec| imposed::rewrite_images(&cx.settings.bounds, spec));
            cx.write(Side::Host, address.clone(), Verb::MergeLists(patch));
        }
        if let Some(mut patch) = resources {
            super::runtime::keep_overhead(pod, copy, &mut patch);
            // They cannot be resized, and the copy lacks those that only the tenant has.
            patch.visit("spec", &mut |spec| room::leave_out(spec, &is_extended));
            // The subresource ignores metadata.
            cx.write(Side::Host, address.clone().part("resize"), Verb::MergeLists(patch.clone()));
            cx.write(Side::Host, address.clone(), Verb::MergeLists(patch.pick(&["metadata"])));
        }
    });
    if let Some(spec) = limits(pod, copy) {
        cx.write(Side::Host, address.clone(), Verb::MergeLists(for_pod(copy, json!({"spec": spec}))));
    }
    let running = copy.each("spec.ephemeralContainers[].name");
    let mut added = pod.items("spec.ephemeralContainers").to_vec();
    added.retain(|container| !running.contains(&&container["name"]));
    if !added.is_empty() && fields::check(TABLE, pod).inspect_err(|why| cx.warn(POD, pod, "Unsupported", why)).is_ok() {
        for container in &mut added {
            translate::container(cx, pod, container);
        }
        let mut patch = for_pod(copy, json!({"spec": {"ephemeralContainers": added}}));
        patch.visit("spec", &mut |spec| imposed::rewrite_images(&cx.settings.bounds, spec));
        cx.write(Side::Host, address.part("ephemeralcontainers"), Verb::MergeLists(patch));
    }
    cx.plan.chains.len() == before
}

/// The pod's own `resources`, if they were edited. A copy from before they were recorded is given them once, where the
/// host can take them.
fn pod_resize(cx: &Context<'_>, pod: &Value, given: &Value) -> Option<Value> {
    let resources = pod["spec"].get("resources")?;
    let could_differ = given.has(POD_RESOURCES) || cx.settings.minor.min(cx.settings.host_minor) >= POD_RESIZE_SINCE;
    (could_differ && given[POD_RESOURCES] != digest(resources)).then(|| resources.clone())
}

fn edited_containers(pod: &Value, field: &str, given: &Value) -> Option<Value> {
    let mut patch = json!({});
    for list in LISTS {
        for container in
            pod["spec"].items(list).iter().filter(|found| given[found.text("name")] != digest(&found[field]))
        {
            patch.push(&format!("spec.{list}"), container.pick(&["name", field]));
        }
    }
    patch.has("spec").then_some(patch)
}

/// A deadline can be set or shortened, and tolerations added or given another time.
fn limits(pod: &Value, copy: &Value) -> Option<Value> {
    let mut spec = json!({});
    let deadline = pod.int("spec.activeDeadlineSeconds");
    if deadline.is_some_and(|wanted| copy.int("spec.activeDeadlineSeconds").is_none_or(|held| wanted < held)) {
        spec.set("activeDeadlineSeconds", deadline);
    }
    let (wanted, held) = (pod.items("spec.tolerations"), copy.items("spec.tolerations"));
    let subject = |toleration: &Value| toleration.pick(&["key", "operator", "value", "effect"]);
    if wanted.iter().any(|toleration| !held.contains(toleration)) {
        let hosts = held.iter().filter(|held| !wanted.iter().any(|toleration| subject(toleration) == subject(held)));
        spec.set("tolerations", wanted.iter().chain(hosts).cloned().collect::<Vec<_>>());
    }
    (spec != json!({})).then_some(spec)
}

/// A patch that applies to this pod in any version.
pub fn for_pod(pod: &Value, mut fields: Value) -> Value {
    fields.set("metadata.uid", pod.uid());
    fields
}
