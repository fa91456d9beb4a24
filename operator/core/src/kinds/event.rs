//! The host's Events about copies, recreated in the tenant for their originals.

use serde_json::{Value, json};

use super::pod::{HELPER, signers, token};
use crate::json::{Json, merge};
use crate::names::{self, HostName, hash};
use crate::resource::{EVENT, INGRESS, Key, POD, POD_GROUP, PVC, RESOURCE_CLAIM, Resource, SERVICE};
use crate::sync::scrub::Scrubber;
use crate::sync::{Context, Kind, Lane, Scope, Side, Verb, Watch, copy};

/// PodDisruptionBudgets are left out: the tenant's own controller emits Events for them.
const SUBJECTS: [Resource; 7] = [POD, PVC, SERVICE, INGRESS, super::snapshot::SNAPSHOT, RESOURCE_CLAIM, POD_GROUP];
const TOLD: [&str; 7] = ["type", "reason", "message", "count", "firstTimestamp", "lastTimestamp", "source"];

pub fn kind() -> Kind {
    let host = Watch { scope: Scope::Workloads, lane: Lane::Event, ..Watch::each(Side::Host, EVENT).trimmed(trim) };
    let trim_retold = |event: &mut Value| *event = event.pick(&["metadata.name", "metadata.namespace", "count"]);
    let retold = Watch { labels: names::MIRROR, ..Watch::new(Side::Tenant, EVENT).trimmed(trim_retold) };
    Kind::new(EVENT.kind, [host, retold], plan)
}

/// Also converts an `events.k8s.io` Event, as the scheduler writes, to the core form.
fn trim(event: &mut Value) {
    let first = |paths: &[&str]| paths.iter().map(|path| event.at(path)).find(|value| !value.is_null()).cloned();
    let second = |time: Option<Value>| time.and_then(|time| time.time("")).map(crate::json::timestamp);
    let older = json!({
        "count": first(&["series.count", "count"]).unwrap_or(json!(1)),
        "firstTimestamp": second(first(&["firstTimestamp", "eventTime"])),
        "lastTimestamp": second(first(&["series.lastObservedTime", "lastTimestamp", "eventTime"])),
        "source": {"component": first(&["source.component", "reportingComponent"])},
    });
    let subject = ["involvedObject.kind", "involvedObject.name", "involvedObject.uid", "involvedObject.fieldPath"];
    *event = event.pick(&[&TOLD[..], &subject, &["metadata.name", "metadata.namespace"]].concat());
    merge(event, &older);
}

/// Reads without tracking the read, or every change of a pod would have all its Events planned again.
fn plan(cx: &mut Context<'_>, key: &Key) {
    let view = cx.view();
    let Some(event) = view.get(Side::Host, &EVENT.keyed(key), false) else { return };
    let subject = &event["involvedObject"];
    let is_subject = |resource: &Resource| subject["kind"] == resource.kind;
    let Some(resource) = SUBJECTS.into_iter().chain(cx.settings.sharing.copied()).find(is_subject) else { return };
    let copy = view.get(Side::Host, &resource.at(&key.namespace, subject.text("name")), false);
    let Some(copy) = copy.filter(|copy| subject["uid"] == copy.uid()) else { return };
    let original = copy::original_key(&copy).and_then(|key| view.get(Side::Tenant, &resource.keyed(&key), false));
    let Some(original) = original.filter(|original| copy::is_copy_of(&copy, original) && !is_noise(&event, original))
    else {
        return;
    };
    let mut retold = crate::sync::event(resource, &original, "", &hash(&[&key.name]), "", cx.now);
    merge(&mut retold, &event.pick(&TOLD));
    retold.set("message", Scrubber::new(cx, &original).with_uid(&copy).text(event.text("message")));
    merge(&mut retold, &event.pick(&["involvedObject.fieldPath"]));
    retold.set_label(names::MIRROR, "true");
    let address = EVENT.of(&retold);
    match view.get(Side::Tenant, &address, false) {
        None => cx.write(Side::Tenant, address, Verb::Create(retold)),
        Some(told) if told["count"] != retold["count"] => {
            cx.write(Side::Tenant, address, Verb::Merge(retold.pick(&TOLD)));
        }
        Some(_) => {}
    }
}

/// Events that concern only Sublet's internals.
fn is_noise(event: &Value, original: &Value) -> bool {
    let mentions = |name: HostName| event.text("message").contains(name.as_str());
    let of_helper = event.text("involvedObject.fieldPath") == format!("spec.initContainers{{{HELPER}}}")
        && !original.each("spec.initContainers[].name").iter().any(|name| *name == HELPER);
    // These are filled just after the binding, and the kubelet may have tried to mount them first.
    let secrets = || signers::secret_names(original).into_iter().chain([token::secret_name(original)]);
    let early = event["reason"] == "FailedMount" && event.int("count") < Some(4) && secrets().any(mentions);
    of_helper && event["type"] == "Normal" || early
}
