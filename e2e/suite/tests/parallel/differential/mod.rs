//! Each case runs on the host and in a tenant, in namespaces of the same name, and must see the same in both.
//!
//! The host is the judge of what is right. A test then asserts on what both saw, so that two failures never agree.

mod dns;
mod lifecycle;
mod newer_fields;
mod placement;
mod pods;
mod services;
mod storage;
mod writes;

use std::collections::{BTreeMap, BTreeSet};

use sublet_core::json::difference;
use sublet_e2e::prelude::*;

const ZONE: &str = "topology.kubernetes.io/zone";

/// Runs a case on both sides at once, and returns the observation on which they agree.
async fn compare(prefix: &str, case: impl AsyncFn(&Space) -> Result<Value>) -> Result<Value> {
    let (tenant, name) = (Tenant::shared().await?, unique(prefix));
    let (on_host, in_tenant) =
        tokio::join!(Box::pin(observe(&tenant.host, &name, &case)), Box::pin(observe(&tenant, &name, &case)));
    let (on_host, in_tenant) = (on_host.context("the case failed on the host")?, in_tenant.context("in the tenant")?);
    if let (Some(plain), Some(ours)) = (difference(&in_tenant, &on_host), difference(&on_host, &in_tenant)) {
        bail!("where a plain cluster has\n{plain:#}\nthe tenant has\n{ours:#}");
    }
    Ok(on_host)
}

async fn observe(cluster: &Cluster, name: &str, case: &impl AsyncFn(&Space) -> Result<Value>) -> Result<Value> {
    let space = cluster.space_named(name).await?;
    let mut seen = case(&space).await?;
    Legend::read(&space).await?.apply(&mut seen);
    Ok(seen)
}

/// What the values that differ from run to run denote. A value that denotes nothing on its own side, such as a
/// host UID seen in the tenant, stays as it is and fails the comparison.
struct Legend {
    namespace: String,
    meanings: BTreeMap<String, String>,
}

impl Legend {
    async fn read(space: &Space) -> Result<Self> {
        let mut meanings = BTreeMap::new();
        let mut note = |object: &Value, path: &str, what: &str| {
            if !matches!(object.text(path), "" | "None") {
                meanings.insert(object.text(path).to_owned(), format!("<{what} of {}>", object.name()));
            }
        };
        for pod in space.list(POD, "").await? {
            note(&pod, "metadata.uid", "uid");
            // The address of a finished pod may already be another's.
            if pod.text("status.phase") == "Running" {
                note(&pod, "status.podIP", "address");
            }
        }
        for claim in space.list(PVC, "").await? {
            note(&claim, "metadata.uid", "uid");
            note(&claim, "spec.volumeName", "volume");
        }
        let mut services = space.list(SERVICE, "").await?;
        for address in [SERVICE.at("default", "kubernetes"), SERVICE.at("kube-system", "kube-dns")] {
            services.push(space.cluster.get(&address).await?);
        }
        for service in &services {
            note(service, "spec.clusterIP", "cluster address");
        }
        Ok(Self { namespace: space.name.clone(), meanings })
    }

    fn denote(&self, text: &str) -> String {
        // Whole words only, since one address can be the start of another.
        let separates = |c: char| !c.is_ascii_alphanumeric() && c != '.' && c != '-';
        let words = text.split_inclusive(separates).map(|piece| {
            let word = piece.trim_end_matches(separates);
            self.meanings.get(word).map_or_else(|| piece.to_owned(), |meaning| piece.replacen(word, meaning, 1))
        });
        words.collect::<String>().replace(&self.namespace, "<namespace>")
    }

    fn apply(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.denote(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.apply(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.apply(field)),
            _ => {}
        }
    }
}

/// A pod's status without its times and identifiers.
fn outline(pod: &Value) -> Value {
    const CONTAINER: &[&str] = &[
        "name",
        "image",
        "ready",
        "started",
        "restartCount",
        "state.waiting",
        "state.terminated.exitCode",
        "state.terminated.reason",
        "state.terminated.message",
    ];
    let status = &pod["status"];
    let mut seen = status.pick(&["phase", "reason", "message", "qosClass"]);
    // That condition follows the sandbox, which a kubelet tears down in its own time.
    for condition in status.items("conditions").iter().filter(|each| each["type"] != "PodReadyToStartContainers") {
        let fields = condition.pick(&["status", "reason", "message"]);
        seen.map_mut("conditions").insert(condition.text("type").to_owned(), fields);
    }
    for list in ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"] {
        seen.set(list, status.items(list).iter().map(|container| container.pick(CONTAINER)).collect::<Value>());
    }
    seen
}

/// The distinct Events about an object that have one of these reasons, once there are at least `count`.
async fn events(space: &Space, name: &str, reasons: &[&str], count: usize) -> Result<BTreeSet<String>> {
    eventually(&format!("{name} has {count} Events of {reasons:?}"), async || {
        let all = space.events(name).await?;
        let wanted = all.iter().filter(|event| reasons.contains(&event.text("reason")));
        let fields = ["type", "reason", "involvedObject.kind", "involvedObject.fieldPath", "message"];
        let lines: BTreeSet<_> = wanted.map(|event| fields.map(|field| event.text(field)).join(" | ")).collect();
        ensure!(lines.len() >= count, "it has {lines:?}");
        Ok(lines)
    })
    .await
}

/// The environment of a pod's default container.
async fn environment(space: &Space, name: &str) -> Result<Value> {
    let text = space.exec(name, "env").await?;
    Ok(text.lines().filter_map(|line| line.split_once('=')).collect())
}

/// The entries of a pod's `/etc/hosts`.
async fn hosts(space: &Space, name: &str) -> Result<Vec<String>> {
    let text = space.exec(name, "cat /etc/hosts").await?;
    let entries = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    Ok(entries.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect())
}

/// A pod's `/etc/resolv.conf`.
async fn resolver(space: &Space, name: &str) -> Result<Value> {
    let text = space.exec(name, "cat /etc/resolv.conf").await?;
    let words = |keyword: &str| -> Vec<String> {
        text.lines()
            .filter_map(|line| line.strip_prefix(keyword))
            .flat_map(str::split_whitespace)
            .map(String::from)
            .collect()
    };
    // A known difference: under ClusterFirst, a tenant's pod does not get the search domains of the host's node.
    let mut search = words("search");
    search.retain(|domain| domain.contains("cluster.local") || domain.contains("example.test"));
    // A kubelet writes the options in no fixed order.
    let options: BTreeSet<_> = words("options").into_iter().collect();
    Ok(json!({"nameservers": words("nameserver"), "search": search, "options": options}))
}
