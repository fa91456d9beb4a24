//! How each field of a synced kind is handled. The syncer's own check and the tenant's admission policy are both
//! derived from this one classification.

use k8s_openapi::api::admissionregistration::v1::Validation;
use serde_json::Value;

#[expect(deprecated)]
pub use crate::deprecated::fields::validations;
use crate::json::Json;
use crate::settings::Settings;

/// The reason of an Event about a write that the tenant's API accepted, and that has no effect or another one.
pub(crate) const NOT_HONORED: &str = "NotHonored";

/// The fields of one struct. Lists are names separated by white space.
pub struct Fields {
    /// Where in the object the struct is.
    pub paths: &'static [&'static str],
    pub passed: &'static str,
    pub translated: &'static str,
    /// With the reason.
    pub refused: &'static [(&'static str, &'static str)],
}

impl Fields {
    fn refusals(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.refused.iter().flat_map(|(names, reason)| names.split_whitespace().map(move |name| (name, *reason)))
    }

    pub fn is_copied(&self, name: &str) -> bool {
        self.passed.split_whitespace().chain(self.translated.split_whitespace()).any(|known| known == name)
    }
}

fn refusal(path: &str, name: &str, reason: &str) -> String {
    format!("{path}.{name} is not supported in a tenant: {reason}")
}

/// Finds a field that is refused, or that this release does not know and so cannot assume to be safe.
pub fn check(table: &[Fields], object: &Value) -> Result<(), String> {
    for (fields, path) in table.iter().flat_map(|fields| fields.paths.iter().map(move |path| (fields, path))) {
        let mut present = object.each(path).into_iter().flat_map(|found| found.entries(""));
        if let Some((name, _)) = present.find(|(name, value)| !value.is_null() && !fields.is_copied(name)) {
            let reason = fields.refusals().find(|(refused, _)| *refused == name).map(|(_, reason)| reason);
            return Err(refusal(path, name, reason.unwrap_or("this release of Sublet does not know the field")));
        }
    }
    Ok(())
}

pub fn validation(expression: impl Into<String>, message: impl Into<String>) -> Validation {
    Validation { expression: expression.into(), message: Some(message.into()), ..Validation::default() }
}

/// The `validations` of an admission policy that refuses the refused fields.
pub fn field_validations(table: &[Fields]) -> Vec<Validation> {
    let mut validations = Vec::new();
    for (fields, path) in table.iter().flat_map(|fields| fields.paths.iter().map(move |path| (fields, path))) {
        for (names, reason) in fields.refused {
            let names: Vec<_> = names.split_whitespace().collect();
            let shown = if let [name] = names[..] { name.to_owned() } else { format!("{{{}}}", names.join(",")) };
            validations.push(validation(absent("object", path, &names), refusal(path, &shown, reason)));
        }
    }
    validations
}

/// A field that an API server silently drops before 1.`since`, where its feature gate is first on by default.
pub struct Newer {
    pub since: u32,
    pub paths: &'static [&'static str],
    pub name: &'static str,
}

/// The fields that the tenant accepts and its host would drop: each path and name, with the message.
fn skewed<'a>(table: &'a [Newer], settings: &'a Settings) -> impl Iterator<Item = (&'a str, &'a str, String)> {
    let lost = table.iter().filter(|field| (settings.host_minor + 1..=settings.minor).contains(&field.since));
    lost.flat_map(|Newer { since, paths, name }| {
        let reason = format!("the host runs Kubernetes 1.{}, and would drop it before 1.{since}", settings.host_minor);
        paths.iter().map(move |path| (*path, *name, refusal(path, name, &reason)))
    })
}

pub fn check_skew(table: &[Newer], settings: &Settings, object: &Value) -> Result<(), String> {
    let mut present =
        skewed(table, settings).filter(|(path, name, _)| object.each(path).iter().any(|found| found.has(name)));
    present.next().map_or(Ok(()), |(_, _, message)| Err(message))
}

pub fn skew_validations(table: &[Newer], settings: &Settings) -> Vec<Validation> {
    skewed(table, settings).map(|(path, name, message)| validation(absent("object", path, &[name]), message)).collect()
}

/// CEL that is true when no struct at `path` under `root` has any of the fields.
fn absent(root: &str, path: &str, names: &[&str]) -> String {
    let optional =
        |path: &str| path.split('.').filter(|step| !step.is_empty()).fold(root.to_owned(), |to, step| to + ".?" + step);
    if let Some((list, rest)) = path.split_once("[]") {
        let item = format!("{root}_item");
        return format!("{}.orValue([]).all({item}, {})", optional(list), absent(&item, rest, names));
    }
    names.iter().map(|name| format!("!{}.?{name}.hasValue()", optional(path))).collect::<Vec<_>>().join(" && ")
}

/// Fails unless the table classifies every field of `T`, which is the struct at `path`, exactly once.
#[cfg(test)]
pub(crate) fn assert_classified<T: schemars::JsonSchema>(table: &[Fields], path: &str) {
    let fields = table.iter().find(|fields| fields.paths.contains(&path)).unwrap();
    let schema = schemars::schema_for!(T).to_value();
    let verdicts =
        |name: &str| usize::from(fields.is_copied(name)) + fields.refusals().filter(|(n, _)| *n == name).count();
    let unclear: Vec<_> =
        schema.entries("properties").map(|(name, _)| name).filter(|name| verdicts(name) != 1).collect();
    assert!(schema.has("properties") && unclear.is_empty(), "classify these fields of {path}: {unclear:?}");
}
