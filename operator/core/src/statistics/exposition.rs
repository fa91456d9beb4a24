//! The allow-lists of series and labels in Prometheus' text format.

use super::subjects::{Subject, Subjects};
use crate::names::hash;

/// The node's totals. They keep no label but `node`.
const OF_NODE: [&str; 8] = [
    "container_scrape_error",
    "kubelet_node_name",
    "machine_cpu_cores",
    "machine_memory_bytes",
    "node_cpu_usage_seconds_total",
    "node_memory_working_set_bytes",
    "node_swap_usage_bytes",
    "resource_scrape_error",
];
const OF_PVCS: &str = "kubelet_volume_stats_";
const PREFIXES: [&str; 4] = ["container_", "pod_", "prober_", OF_PVCS];
/// Labels whose values name nothing of the host's.
const UNCHANGED: [&str; 13] = [
    "container",
    "cpu",
    "failure_type",
    "interface",
    "le",
    "major",
    "minor",
    "operation",
    "probe_type",
    "result",
    "scope",
    "state",
    "ulimit",
];

struct Sample<'a> {
    name: &'a str,
    /// The values are still escaped.
    labels: Vec<(&'a str, &'a str)>,
    /// The value, and perhaps a timestamp.
    figures: &'a str,
}

impl<'a> Sample<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (name, mut rest) = line.split_at(line.find(['{', ' '])?);
        if !is_allowed(name) {
            return None;
        }
        let mut labels = Vec::new();
        if let Some(inside) = rest.strip_prefix('{') {
            rest = inside;
            while !rest.starts_with('}') {
                let (key, tail) = rest.split_once("=\"")?;
                let mut is_escaped = false;
                let end = tail.find(|character: char| {
                    let closes = character == '"' && !is_escaped;
                    is_escaped = character == '\\' && !is_escaped;
                    closes
                })?;
                labels.push((key, &tail[..end]));
                rest = tail[end + 1..].trim_start_matches(',');
            }
            rest = &rest[1..];
        }
        let figures = rest.trim();
        figures.split(' ').all(|figure| figure.parse::<f64>().is_ok()).then_some(Self { name, labels, figures })
    }

    fn label(&self, wanted: &str) -> &'a str {
        self.labels.iter().find(|(key, _)| *key == wanted).map_or("", |(_, value)| *value)
    }

    /// With the labels that `translate` gives. A label that it does not know hides the series, since two series that
    /// differ only in that label would otherwise collide.
    fn render(&self, translate: impl Fn(&str, &str) -> Option<String>) -> Option<String> {
        let mut labels = Vec::new();
        for &(key, value) in &self.labels {
            match translate(key, value) {
                Some(value) => labels.push(format!("{key}=\"{value}\"")),
                None if value.is_empty() => {}
                None => return None,
            }
        }
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        Some(format!("{}{labels} {}\n", self.name, self.figures))
    }
}

fn is_allowed(name: &str) -> bool {
    OF_NODE.contains(&name) || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

fn is_description(line: &str) -> bool {
    let described = line.strip_prefix("# HELP ").or_else(|| line.strip_prefix("# TYPE "));
    described.and_then(|rest| rest.split(' ').next()).is_some_and(is_allowed)
}

/// Whether every tenant gets this line.
pub fn is_shared(line: &str) -> bool {
    is_description(line) || line.split(['{', ' ']).next().is_some_and(|name| OF_NODE.contains(&name))
}

/// The host namespace that an allowed series is about.
pub fn namespace(line: &str) -> Option<&str> {
    Some(Sample::parse(line)?.label("namespace"))
}

pub fn translate(subjects: &Subjects, line: &str) -> Option<String> {
    if is_description(line) {
        return Some(format!("{line}\n"));
    }
    let mut sample = Sample::parse(line)?;
    if OF_NODE.contains(&sample.name) {
        sample.labels.retain(|(key, _)| *key == "node");
        return sample.render(|_, value| Some(value.to_owned()));
    }
    if sample.name.starts_with(OF_PVCS) {
        let pvc = subjects.pvc(sample.label("namespace"), sample.label("persistentvolumeclaim"))?;
        return sample.render(|key, _| match key {
            "namespace" => Some(escape(&pvc.namespace)),
            "persistentvolumeclaim" => Some(escape(&pvc.name)),
            _ => None,
        });
    }
    let pod = subjects.pod(sample.label("namespace"), sample.label("pod"))?;
    let image = match sample.label("container") {
        // The pod's own cgroup, or its sandbox.
        "" | "POD" => "pause",
        container => pod.images.get(container)?.as_str(),
    };
    sample.render(|key, value| label_of_pod(pod, image, key, value))
}

fn label_of_pod(pod: &Subject, image: &str, key: &str, value: &str) -> Option<String> {
    let disk = value.strip_prefix("/dev/dm-").or_else(|| value.strip_prefix("/dev/"));
    let is_disk = || disk.is_some_and(|name| name.bytes().all(|b| b.is_ascii_alphanumeric()));
    Some(match key {
        _ if UNCHANGED.contains(&key) => value.to_owned(),
        "device" | "id" | "image" | "name" if value.is_empty() => String::new(),
        "device" if is_disk() => value.to_owned(),
        // Host paths and container IDs. Series differ in nothing else while a container restarts.
        "device" | "id" | "name" => hash(&[&pod.uid, value]),
        "image" => escape(image),
        "namespace" => escape(&pod.key.namespace),
        "pod" => escape(&pod.key.name),
        "pod_uid" => escape(&pod.uid),
        _ => return None,
    })
}

fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
