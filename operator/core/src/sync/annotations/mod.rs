//! Filters annotations for the host. One may configure authentication or restrict access, so an exposed object is
//! refused unless each of its annotations is either copied or known to have no effect there.

pub mod lists;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use k8s_openapi::api::admissionregistration::v1::{Validation, Variable};
use lists::{INERT, READ_BY_NODES, READ_FROM_BACKENDS, READ_IN_TENANT, SAFE};
use regex::Regex;
use serde_json::{Map, Value, json};

use super::fields::NOT_HONORED;
use super::labels::{RESERVED_DOMAINS, is_reserved};
use super::{Context, Side, Topic};
use crate::json::Json;
use crate::names::{self, matches_pattern};
use crate::resource::{Key, Resource, SERVICE};
use crate::settings::Settings;

const REMEDY: &str = "The host's admin can list it in the VirtualClusterClass: in sync.allowedAnnotations to pass it to \
                      the host, or in sync.ignoredAnnotations if it means nothing there";

/// CEL for the value of the annotation `key`, and for whether this request adds it.
const VALUE: &str = "object.metadata.annotations[key]";
const IS_NEW: &str = "(oldObject == null || !oldObject.metadata.?annotations[?key].hasValue())";

/// Each safe key, and what its value must match.
static RULES: LazyLock<Vec<(String, Option<&str>)>> = LazyLock::new(|| {
    let groups = SAFE.iter().flat_map(|(_, groups)| *groups);
    groups
        .flat_map(|safe| safe.names.split_whitespace().map(|name| (format!("{}{name}", safe.prefix), safe.value)))
        .collect()
});

/// Compiled once, when a value first has to match one.
static PATTERNS: LazyLock<BTreeMap<&str, Regex>> = LazyLock::new(|| {
    let patterns = SAFE.iter().flat_map(|(_, groups)| *groups).filter_map(|safe| safe.value);
    patterns.filter_map(|pattern| Some((pattern, Regex::new(pattern).ok()?))).collect()
});

fn is_safe(key: &str, value: &Value) -> bool {
    let fits = |pattern: &str| PATTERNS.get(pattern).is_some_and(|pattern| pattern.is_match(value.text("")));
    RULES.iter().any(|(name, pattern)| matches_pattern(name, key) && pattern.is_none_or(fits))
}

fn is_passed(settings: &Settings, key: &str, value: &Value) -> bool {
    !is_reserved(key)
        && key != "kubectl.kubernetes.io/last-applied-configuration"
        && (settings.allowed_annotations.iter().any(|pattern| matches_pattern(pattern, key)) || is_safe(key, value))
}

fn ignored(settings: &Settings) -> impl Iterator<Item = &str> {
    INERT.split_whitespace().chain(settings.ignored_annotations.iter().map(String::as_str))
}

/// The annotations of an object that may reach the host.
pub fn passed(settings: &Settings, original: &Value) -> Map<String, Value> {
    let passed = original.entries("metadata.annotations").filter(|(key, value)| is_passed(settings, key, value));
    passed.map(|(key, value)| (key.to_owned(), value.clone())).collect()
}

fn is_unvouched(settings: &Settings, key: &str, value: &Value) -> bool {
    let is_inert = || is_reserved(key) || ignored(settings).any(|pattern| matches_pattern(pattern, key));
    !is_passed(settings, key, value) && !is_inert()
}

fn unvouched<'a>(settings: &'a Settings, object: &'a Value) -> impl Iterator<Item = &'a str> {
    let annotations = object.entries("metadata.annotations");
    annotations.filter(move |(key, value)| is_unvouched(settings, key, value)).map(|(key, _)| key)
}

fn is_listed(list: &str, key: &str) -> bool {
    list.split_whitespace().any(|pattern| matches_pattern(pattern, key))
}

/// The annotations that an ingress controller would read from the copy of this Service.
pub(crate) fn read_from_backend(settings: &Settings, service: &Value) -> Vec<String> {
    passed(settings, service).into_iter().map(|(key, _)| key).filter(|key| is_listed(READ_FROM_BACKENDS, key)).collect()
}

/// Tells the author of an object that is not exposed which annotations its copy would have needed.
pub(crate) fn warn_of_dropped(cx: &mut Context<'_>, resource: Resource, original: &Value) {
    warn_of(cx, resource, original, |key| is_listed(READ_BY_NODES, key));
}

/// [`warn_of_dropped`] for a PVC or a VolumeSnapshot. The host's provisioner may read any annotation, so all count but
/// those of the tenant's own tools. These count too if a template in the parameters of the host's `class` reads them,
/// in the form of the CSI provisioner or of the NFS one.
pub(crate) fn warn_of_dropped_from_storage(cx: &mut Context<'_>, resource: Resource, original: &Value, class: &Value) {
    let is_in_template = |key: &str| {
        let forms = [format!("annotations['{key}']"), format!("annotations.{key}}}")];
        class.entries("parameters").any(|(_, value)| forms.iter().any(|form| value.text("").contains(form.as_str())))
    };
    warn_of(cx, resource, original, |key| !is_listed(READ_IN_TENANT, key) || is_in_template(key));
}

fn warn_of(cx: &mut Context<'_>, resource: Resource, original: &Value, is_read: impl Fn(&str) -> bool) {
    // In this order, an annotation that the host does not read costs one look at a short list.
    let annotations = original.entries("metadata.annotations").filter(|(key, _)| is_read(key));
    let lost: Vec<_> =
        annotations.filter(|(key, value)| is_unvouched(cx.settings, key, value)).map(|(key, _)| key).collect();
    if !lost.is_empty() {
        let [before, after] = dropped();
        cx.warn(resource, original, NOT_HONORED, &format!("{before}{}{after}", lost.join(", ")));
    }
}

/// The message text before and after the annotations' keys.
fn dropped() -> [String; 2] {
    ["the annotation ".to_owned(), format!(" does not reach the host, and so has no effect. {REMEDY}")]
}

/// Refuses to serve `original` without an annotation that it or one of its `backends` has, unless `served`, its copy
/// so far, has been served without it since before annotations were checked. That is recorded in `wanted`.
pub fn vet(
    cx: &mut Context<'_>,
    resource: Resource,
    original: &Value,
    backends: &BTreeSet<Key>,
    served: Option<&Value>,
    wanted: &mut Value,
) -> Result<(), String> {
    let mut lost: Vec<_> = unvouched(cx.settings, original).map(str::to_owned).collect();
    for backend in backends {
        let service = cx.get(Side::Tenant, &SERVICE.keyed(backend)).unwrap_or_default();
        let is_read = |key: &&str| is_listed(READ_FROM_BACKENDS, key);
        lost.extend(
            unvouched(cx.settings, &service).filter(is_read).map(|key| format!("{key} of the Service {backend}")),
        );
    }
    let tolerated =
        match served.filter(|served| names::is_copy_of(served, original)).map(|copy| copy.annotation(names::DROPPED)) {
            Some(None) => lost.clone(),
            Some(Some(record)) => serde_json::from_str(record).unwrap_or_default(),
            None => Vec::new(),
        };
    let refused: Vec<_> = lost.iter().filter(|key| !tolerated.contains(key)).map(String::as_str).collect();
    if !refused.is_empty() {
        let [before, after] = refusal();
        return Err(format!("{before}{}{after}", refused.join(", ")));
    }
    wanted.set_annotation(names::DROPPED, json!(lost).to_string());
    if !lost.is_empty() {
        let lost = lost.join(", ");
        let message =
            format!("this is served without the annotation {lost}, and so without what it asks for. {REMEDY}");
        cx.warn(resource, original, "AnnotationsDropped", &message);
        cx.state(Topic::DroppedAnnotations, format!("{} {}: {lost}", resource.kind, Key::of(original)).into());
    }
    Ok(())
}

/// The message text before and after the annotations' keys.
fn refusal() -> [String; 2] {
    [
        "Sublet cannot vouch for the annotation ".to_owned(),
        format!(", or for its value, and does not expose an object without it. {REMEDY}"),
    ]
}

/// CEL that is true if `key` matches one of the patterns.
fn matches_any<'a>(patterns: impl Iterator<Item = &'a str>) -> String {
    let (open, exact): (Vec<_>, Vec<_>) = patterns.partition(|pattern| pattern.ends_with('*'));
    let prefixes: Vec<_> = open.iter().filter_map(|pattern| pattern.strip_suffix('*')).collect();
    format!("key in {} || {}.exists(prefix, key.startsWith(prefix))", json!(exact), json!(prefixes))
}

/// CEL that is true if the annotation `key` is passed or inert: the opposite of [`is_unvouched`].
fn vouched(settings: &Settings) -> String {
    let free = RULES.iter().filter(|(_, pattern)| pattern.is_none()).map(|(name, _)| name.as_str());
    let mut tests = vec![
        matches_any(free.chain(settings.allowed_annotations.iter().map(String::as_str)).chain(ignored(settings))),
        format!(
            "{}.exists(domain, key.startsWith(domain + '/') || key.contains('.' + domain + '/'))",
            json!(RESERVED_DOMAINS)
        ),
    ];
    tests.extend(RULES.iter().filter_map(|(name, pattern)| {
        Some(format!("key == {} && {VALUE}.matches({})", json!(name), json!((*pattern)?)))
    }));
    tests.join(" || ")
}

/// The variable `name`, with each annotation's `key` for which the CEL `test` is true, and a validation that fails
/// unless there is none. Its message has the keys between the two `texts`.
fn none_where(name: &str, test: &str, texts: [String; 2]) -> (Variable, Validation) {
    let keys = format!("object.metadata.?annotations.orValue({{}}).filter(key, {test})");
    let [before, after] = texts.map(|text| json!(text));
    let message = format!("{before} + variables.{name}.map(key, string(key)).join(', ') + {after}");
    let (expression, message_expression) = (format!("size(variables.{name}) == 0"), Some(message));
    (
        Variable { name: name.into(), expression: keys },
        Validation { expression, message_expression, ..Validation::default() },
    )
}

/// The validation of an admission policy that refuses what [`vet`] would. `was_served` is CEL that tells whether
/// `oldObject` was exposed in the same way: it may keep the annotations that it had.
pub fn validation(settings: &Settings, was_served: &str) -> (Variable, Validation) {
    let kept =
        format!("oldObject != null && ({was_served}) && oldObject.metadata.?annotations[?key] == optional.of({VALUE})");
    none_where("refused", &format!("!({} || {kept})", vouched(settings)), refusal())
}

/// The validation of an admission policy that warns when an annotation of `list` is written that will be dropped.
pub(crate) fn warning(settings: &Settings, list: &str) -> (Variable, Validation) {
    let listed = matches_any(settings.allowed_annotations.iter().map(String::as_str).chain(ignored(settings)));
    none_where("dropped", &format!("({}) && {IS_NEW} && !({listed})", matches_any(list.split_whitespace())), dropped())
}

/// [`warning`] for a PVC or a VolumeSnapshot, of every annotation but those of the tenant's own tools.
pub(crate) fn storage_warning(settings: &Settings) -> (Variable, Validation) {
    let own = matches_any(READ_IN_TENANT.split_whitespace());
    none_where("dropped", &format!("{IS_NEW} && !({own} || {})", vouched(settings)), dropped())
}
