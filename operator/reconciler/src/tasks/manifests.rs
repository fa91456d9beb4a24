//! Reads the files in a ConfigMap or a Secret as kubectl would, within bounds.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::{SECRET, escape};
use sublet_core::text::decode;

const MOST_OBJECTS: usize = 1000;
const MOST_BYTES: usize = 4 << 20;
/// The most YAML nodes in one file, with its aliases expanded.
const MOST_NODES: usize = 100_000;
/// What `kubectl get` saves, and an apply must not send.
const SERVERS_FIELDS: [&str; 6] = [
    "metadata.creationTimestamp",
    "metadata.generation",
    "metadata.managedFields",
    "metadata.resourceVersion",
    "metadata.uid",
    "status",
];

#[derive(Debug, PartialEq)]
pub struct Manifest {
    pub api_version: String,
    pub kind: String,
    /// `default` if it gives none.
    namespace: String,
    name: String,
    /// As text, which takes a fraction of the memory.
    pub json: String,
    /// Whether it came from a Secret.
    pub is_secret: bool,
}

impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.63} {:.253}", self.kind, self.name)
    }
}

impl Manifest {
    /// The URL path of its group and version.
    pub fn root(&self) -> String {
        match self.api_version.split_once('/') {
            Some((group, version)) => format!("/apis/{}/{}", escape(group), escape(version)),
            None => format!("/api/{}", escape(&self.api_version)),
        }
    }

    /// The plural of its kind and whether that is namespaced, by what [`Self::root`] answers.
    pub fn resource_in(&self, discovery: &Value) -> Option<(String, bool)> {
        let mut resources = discovery.items("resources").iter();
        // A subresource has its parent's kind.
        let resource = resources.find(|found| found.text("kind") == self.kind && !found.text("name").contains('/'))?;
        Some((format!("{:.253}", resource.text("name")), resource.is("namespaced")))
    }

    pub fn path(&self, plural: &str, namespaced: bool) -> String {
        let scope = if namespaced { format!("/namespaces/{}", escape(&self.namespace)) } else { String::new() };
        format!("{}{scope}/{}/{}", self.root(), escape(plural), escape(&self.name))
    }

    pub fn identity(&self, namespaced: bool) -> [String; 4] {
        let group = self.api_version.split_once('/').map_or("", |(group, _)| group);
        let namespace = if namespaced { self.namespace.as_str() } else { "" };
        [group, self.kind.as_str(), namespace, self.name.as_str()].map(str::to_owned)
    }

    fn rank(&self) -> u8 {
        match self.kind.as_str() {
            "Namespace" | "CustomResourceDefinition" => 0,
            "ServiceAccount" | "ConfigMap" | "Secret" | "PriorityClass" => 1,
            // A webhook whose server is not there yet would refuse the rest.
            "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration" | "APIService" => 3,
            _ => 2,
        }
    }
}

#[derive(Default)]
pub struct Bundle {
    manifests: Vec<Manifest>,
    bytes: usize,
}

impl Bundle {
    /// Adds the entries of a ConfigMap or a Secret, in the order of their names.
    pub fn with(mut self, source: &Value) -> Result<Self, String> {
        let is_secret = source["kind"] == SECRET.kind;
        for (name, bytes) in files(source) {
            let place = |why: String| format!("{} {}, entry {name}: {why}", source.text("kind"), source.name());
            for (index, document) in parse(&bytes, is_secret).map_err(place)?.into_iter().enumerate() {
                self.add(document, is_secret).map_err(|why| place(format!("document {} {why}", index + 1)))?;
            }
        }
        Ok(self)
    }

    fn add(&mut self, mut object: Value, is_secret: bool) -> Result<(), String> {
        let (api_version, kind) = (object.text("apiVersion").to_owned(), object.text("kind").to_owned());
        if object.is_null() {
            return Ok(());
        } else if let Some(of_items) = kind.strip_suffix("List")
            && (of_items.is_empty() || object["items"].is_array())
        {
            let Some(Value::Array(items)) = object.unset("items") else { return Ok(()) };
            return items.into_iter().try_for_each(|mut item| {
                // An API server leaves these out of the items of a typed list.
                if item.is_object() && !item.has("kind") {
                    item.set("apiVersion", api_version.as_str());
                    item.set("kind", of_items);
                }
                self.add(item, is_secret)
            });
        }
        if let Some(field) = ["kind", "apiVersion", "metadata.name"].iter().find(|field| object.text(field).is_empty())
        {
            return Err(format!("has an object with no {field}"));
        }
        for field in SERVERS_FIELDS {
            object.unset(field);
        }
        let json = object.to_string();
        self.bytes += json.len();
        if self.bytes > MOST_BYTES || self.manifests.len() >= MOST_OBJECTS {
            return Err(format!("takes the sources past {MOST_OBJECTS} objects or {} MiB", MOST_BYTES >> 20));
        }
        let namespace = if object.namespace().is_empty() { "default" } else { object.namespace() }.to_owned();
        self.manifests.push(Manifest { api_version, kind, namespace, name: object.name().to_owned(), json, is_secret });
        Ok(())
    }

    /// Dependencies come first. Of two manifests of one object only the later is kept, or each would undo the other.
    pub fn in_order(mut self) -> Vec<Manifest> {
        let mut seen = BTreeSet::new();
        self.manifests.reverse();
        self.manifests.retain(|manifest| seen.insert(manifest.identity(true)));
        self.manifests.reverse();
        self.manifests.sort_by_key(Manifest::rank);
        self.manifests
    }
}

/// The entries of a ConfigMap or a Secret.
pub fn files(source: &Value) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for (field, encoded) in [("data", source["kind"] == SECRET.kind), ("binaryData", true)] {
        for (name, content) in source.entries(field) {
            let text = content.text("");
            let bytes = if encoded { BASE64_STANDARD.decode(text).unwrap_or_default() } else { text.into() };
            files.insert(name.to_owned(), bytes);
        }
    }
    files
}

pub fn parse(bytes: &[u8], is_secret: bool) -> Result<Vec<Value>, String> {
    let text = decode(bytes).ok_or("it is neither UTF-8 nor UTF-16")?;
    let budget = serde_saphyr::budget! { max_nodes: MOST_NODES, max_total_scalar_bytes: MOST_BYTES };
    // To Kubernetes, `defaultMode: 0644` is octal.
    let options = serde_saphyr::options! { budget: budget, legacy_octal_numbers: true, with_snippet: false };
    serde_saphyr::from_multiple_with_options::<Value>(&text, options).map_err(|error| match error.location() {
        // The parser's error can quote the file.
        Some(at) if is_secret => format!("the YAML cannot be read at line {}, column {}", at.line(), at.column()),
        None if is_secret => "the YAML cannot be read".to_owned(),
        _ => format!("{:.500}", error.to_string()),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const PLAIN: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\ndata:\n  text: |\n    ---\n    é\n";

    fn read(bytes: impl AsRef<[u8]>) -> Result<Vec<Manifest>, String> {
        let data = json!({"all.yaml": BASE64_STANDARD.encode(bytes)});
        Bundle::default().with(&SECRET.at("team", "base").object(json!({"data": data}))).map(Bundle::in_order)
    }

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        let wanted = read(PLAIN).unwrap();
        let mut object: Value = wanted[0].json.parse().unwrap();
        assert_eq!(object.text("data.text"), "---\né\n");
        let typed = json!({"apiVersion": "v1", "kind": "ConfigMapList", "items": [object.pick(&["metadata", "data"])]});
        object.set("metadata.resourceVersion", "7");
        for text in [
            format!("\u{feff}{}", PLAIN.replace('\n', "\r\n")),
            format!("---\n# nothing\n---\n\u{feff}{PLAIN}---\n"),
            format!("{}---\n{PLAIN}", PLAIN.replace('é', "earlier")),
            format!("{:#}", json!({"apiVersion": "v1", "kind": "List", "items": [object]})),
            typed.to_string(),
            PLAIN.replace('\n', "\r"),
            PLAIN.replacen('\n', "\r\n", 2),
            PLAIN.replace("name: a\n", "name: a  # née 観\n  \n"),
            format!("%YAML 1.1\n---\n{PLAIN}...\n\n"),
        ] {
            assert_eq!(read(&text).unwrap(), wanted, "{text}");
        }
        for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            let wide: Vec<u8> = format!("\u{feff}{PLAIN}").encode_utf16().flat_map(bytes).collect();
            assert_eq!(read(wide).unwrap(), wanted);
        }
        for empty in ["", "# only this\r\n", "kind: List\nitems: []\n"] {
            assert!(read(empty).unwrap().is_empty());
        }
        assert!(read(format!("{PLAIN}mode: 0644\n")).unwrap()[0].json.contains("\"mode\":420"));
    }

    #[test]
    fn definitions_go_first_and_webhooks_last() {
        let kinds = ["ValidatingWebhookConfiguration", "Car", "CustomResourceDefinition"];
        let text =
            kinds.map(|kind| format!("apiVersion: a.test/v1\nkind: {kind}\nmetadata:\n  name: a/b\n")).join("---\n");
        let manifests = read(text).unwrap();
        assert!(manifests.iter().map(|manifest| manifest.kind.as_str()).eq(kinds.into_iter().rev()));
        let served = json!({"resources": [{"name": "cars/status", "kind": "Car"}, {"name": "cars", "kind": "Car"}]});
        assert_eq!(manifests[1].resource_in(&served), Some(("cars".to_owned(), false)));
        assert_eq!(manifests[1].path("cars", true), "/apis/a.test/v1/namespaces/default/cars/a%2Fb");
    }

    #[test]
    fn a_mistake_is_placed_and_a_secret_is_not_quoted() {
        for (text, place) in [
            ("sesame: 1\nsesame: 2\n", "line 2"),
            ("a:\n\tsesame: 1\n", "line 2"),
            ("```yaml\nsesame: 1\n```\n", "line 1"),
            ("sesame", "document 1 has an object with no kind"),
        ] {
            let why = read(text).unwrap_err();
            assert!(why.contains("Secret base, entry all.yaml") && why.contains(place), "{why}");
            assert!(!why.contains("sesame"), "{why}");
        }
    }

    #[test]
    fn aliases_cannot_make_a_small_file_large() {
        let text = format!("big: &big {}\nmany: [{}]\n", "x".repeat(100_000), "*big, ".repeat(90));
        assert!(parse(text.as_bytes(), false).is_err());
    }
}
