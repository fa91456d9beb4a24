//! `sublet convert`: from vcluster's settings to a VirtualCluster and its class.

mod access;
mod charts;
mod day_two;
mod rules;
mod sharing;
#[cfg(test)]
mod tests;

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rules::{RULES, Rule};
use serde_json::{Value, json};
use sublet_core::json::{Json, merge};
use sublet_core::names::BOOTSTRAP;
use sublet_core::network::NAMESPACE_NAME;
use sublet_core::resource::{CLASS, Key, SECRET, VIRTUAL_CLUSTER};
use sublet_core::text::decode;
use sublet_crds::{VirtualClusterClassSpec, VirtualClusterSpec};

use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// The vcluster.yaml, or - for standard input
    file: PathBuf,
    /// The VirtualCluster's name
    #[arg(long, default_value = "vcluster")]
    name: String,
    /// The output's format
    #[arg(short, long, value_parser = ["json", "yaml"], default_value = "yaml")]
    output: String,
}

#[derive(Clone)]
pub struct Converted {
    key: Key,
    /// The two specs.
    pub cluster: Value,
    pub class: Value,
    /// What is to be kept applied in the tenant.
    manifests: Option<String>,
    /// The charts' files of values.
    values: serde_json::Map<String, Value>,
    /// Each setting that has no equivalent or needs more work, and a hint. Never its value, which may be a password.
    pub unmatched: Vec<(String, &'static str)>,
}

/// Later documents override earlier ones.
pub fn parse(bytes: &[u8]) -> Result<Value> {
    let mut settings = json!({});
    for document in serde_saphyr::from_multiple::<Value>(&decode(bytes).context("it is not text")?)?
        .iter()
        .filter(|document| !document.is_null())
    {
        ensure!(document.is_object(), "it is not a mapping of settings");
        ensure!(!document.has("apiVersion"), "it is a Kubernetes object; give the values of vcluster's chart");
        merge(&mut settings, document);
    }
    Ok(settings)
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty)
}

fn rule(path: &str) -> Option<Rule> {
    RULES.iter().find(|(setting, _)| *setting == path).map(|(_, rule)| *rule).or_else(|| rules::legacy(path))
}

/// Whether a section asks for nothing, because it is empty or switched off.
fn is_idle(path: &str, value: &Value) -> bool {
    let Value::Object(fields) = value else { return is_blank(value) };
    let is_void = rules::is_off(value) && matches!(rule(&format!("{path}.enabled")), None | Some(Rule::Given));
    is_void || fields.iter().all(|(name, field)| is_idle(&format!("{path}.{name}"), field))
}

impl Converted {
    pub fn of(key: Key, mut settings: Value) -> Self {
        // vcluster shows only the nodes that are in use, unless it is told otherwise.
        let cluster = json!({"nodes": {"show": "InUse"}});
        let (manifests, values, unmatched) = Default::default();
        let mut converted = Self { key, cluster, class: json!({}), manifests, values, unmatched };
        rules::before(&mut settings, &mut converted);
        for (name, value) in settings.entries("") {
            converted.take(name, value);
        }
        rules::after(&settings, &mut converted);
        converted
    }

    fn take(&mut self, path: &str, value: &Value) {
        if is_idle(path, value) {
            return;
        }
        match rule(path) {
            Some(rule) => {
                let mut trial = self.clone();
                match rule.apply(value, &mut trial).and_then(|()| trial.check()) {
                    Ok(()) => *self = trial,
                    Err(hint) => self.list(path, hint),
                }
            }
            None if value.is_object() => self.take_rest(path, value, &[]),
            None => self.list(path, "Sublet has no equivalent, or vcluster has no such setting"),
        }
    }

    /// Converts the fields of a section, except those that its rule has used.
    fn take_rest(&mut self, path: &str, section: &Value, used: &[&str]) {
        let mut rest = section.clone();
        for field in used {
            rest.unset(field);
        }
        for (name, field) in rest.entries("") {
            self.take(&format!("{path}.{name}"), field);
        }
    }

    fn list(&mut self, path: &str, hint: &'static str) {
        self.unmatched.push((path.to_owned(), hint));
    }

    fn bootstrap_name(&self) -> String {
        format!("{}-bootstrap", self.key.name)
    }

    fn values_name(&self) -> String {
        format!("{}-values", self.key.name)
    }

    fn check(&self) -> Result<(), &'static str> {
        let fits = serde_json::from_value::<VirtualClusterSpec>(self.cluster.clone()).is_ok()
            && serde_json::from_value::<VirtualClusterClassSpec>(self.class.clone()).is_ok();
        if fits { Ok(()) } else { Err(rules::MISFIT) }
    }

    /// The class comes first, and is for this namespace alone.
    pub fn objects(&self) -> Vec<Value> {
        let Key { namespace, name } = &self.key;
        let class_name = format!("{namespace}-{name}");
        let mut class = CLASS.at("", &class_name).object(json!({"spec": self.class}));
        class.set("spec.namespaceSelector", format!("{NAMESPACE_NAME}={namespace}"));
        let mut cluster = VIRTUAL_CLUSTER.at(namespace, name).object(json!({"spec": self.cluster}));
        cluster.set("spec.className", class_name);
        let source = self.manifests.as_ref().map(|manifests| {
            let metadata = json!({"labels": {BOOTSTRAP: "true"}});
            let fields = json!({"metadata": metadata, "stringData": {"manifests.yaml": manifests}});
            SECRET.at(namespace, &self.bootstrap_name()).object(fields)
        });
        let values = (!self.values.is_empty()).then(|| {
            let fields = json!({"metadata": {"labels": {BOOTSTRAP: "true"}}, "stringData": self.values});
            SECRET.at(namespace, &self.values_name()).object(fields)
        });
        [class, cluster].into_iter().chain(source).chain(values).collect()
    }
}

pub fn read(file: &Path) -> Result<Value> {
    let mut bytes = Vec::new();
    if file == Path::new("-") {
        std::io::stdin().read_to_end(&mut bytes)?;
    } else {
        bytes = std::fs::read(file)?;
    }
    parse(&bytes)
}

pub fn run(namespace: &str, arguments: &Arguments) -> Result<()> {
    let file = &arguments.file;
    let settings = read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let converted = Converted::of(Key::new(namespace, &arguments.name), settings);
    let objects = converted.objects();
    if arguments.output == "json" {
        output::print(&format!("{:#}", json!({"apiVersion": "v1", "kind": "List", "items": objects})))?;
    } else {
        let mut documents = Vec::new();
        for object in &objects {
            documents.push(output::yaml(object)?.trim_end().to_owned());
        }
        output::print(&documents.join("\n---\n"))?;
    }
    if !converted.unmatched.is_empty() {
        output::note("These settings were left out, or need more from you:");
    }
    for (path, hint) in &converted.unmatched {
        output::note(&format!("  {path}: {hint}"));
    }
    Ok(())
}
