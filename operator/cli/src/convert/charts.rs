//! vcluster's Helm releases, as `bootstrap.charts`.

use serde_json::{Value, json};
use sublet_core::json::{Json, contains, without_nulls};

use super::Converted;
use super::rules::{MISFIT, Outcome};
use crate::wait::duration;

const CARRIED: [&str; 7] =
    ["chart.name", "chart.repo", "chart.version", "release.name", "release.namespace", "timeout", "values"];
const BY_HAND: &str = "write bootstrap.charts by hand, since only a repository's charts with values and a timeout are \
    converted; see docs/tenants/bootstrap.md";

/// All or none, since a release may need those before it. Values go in a Secret, since they may hold passwords.
pub fn releases(all: &Value, to: &mut Converted) -> Outcome {
    for release in all.as_array().ok_or(MISFIT)? {
        let text = |path: &str| Some(release.text(path)).filter(|text| !text.is_empty());
        let is_text = |path: &&str| !release.has(path) || release.at(path).is_string();
        if !CARRIED.iter().all(is_text) {
            return Err(MISFIT);
        } else if !contains(&release.pick(&CARRIED), &asked(release)) {
            return Err(BY_HAND);
        }
        let (chart, repository) = text("chart.name").zip(text("chart.repo")).ok_or(BY_HAND)?;
        let name = text("release.name").unwrap_or(chart);
        let timeout = text("timeout").map(duration).transpose().map_err(|_| MISFIT)?;
        let mut entry = without_nulls(json!({
            "name": name,
            "namespace": text("release.namespace"),
            "repository": repository,
            "chart": chart,
            "version": text("chart.version"),
            "timeoutSeconds": timeout.map(|timeout| timeout.as_secs()),
        }));
        if to.cluster.items("bootstrap.charts").iter().any(|other| other["name"] == name) {
            return Err("two releases have one name, and each of bootstrap.charts needs its own");
        }
        if let Some(values) = text("values") {
            let key = format!("{name}.yaml");
            entry.push("valuesFrom", json!({"kind": "Secret", "name": to.values_name(), "key": key}));
            to.values.insert(key, values.into());
        }
        to.cluster.push("bootstrap.charts", entry);
    }
    Ok(())
}

/// Without the fields that are empty or off.
fn asked(value: &Value) -> Value {
    let Value::Object(fields) = value else { return value.clone() };
    let is_set = |field: &Value| ![json!(null), json!(""), json!(false), json!({})].contains(field);
    fields.iter().map(|(name, field)| (name.clone(), asked(field))).filter(|(_, field)| is_set(field)).collect()
}
