//! `sublet support-bundle`. It writes plain files, so that they can be read before they are sent.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::{self, TenantId};
use sublet_core::resource::{self as kinds, Key, Resource};
use sublet_runtime::api::{Api, Filter};

use crate::host::Host;
use crate::{doctor, output, redact};

const LOG_LIMITS: &str = "timestamps=true&tailLines=2000&limitBytes=4194304";
const OPERATOR: &str = "app.kubernetes.io/name=sublet";
const NODE_FIELDS: [&str; 7] = [
    "metadata.name",
    "metadata.labels",
    "spec.taints",
    "spec.unschedulable",
    "status.allocatable",
    "status.conditions",
    "status.nodeInfo",
];
/// A tenant's pods are private, so only these fields are gathered.
const COPY_FIELDS: [&str; 5] =
    ["metadata.name", "metadata.deletionTimestamp", "spec.nodeName", "status.phase", "status.conditions"];

#[derive(clap::Args)]
pub struct Arguments {
    /// The tenant, or its claim. Default: all in the namespace
    #[arg(add = crate::completions::tenants())]
    name: Option<String>,
    /// Gathers the tenants of every host namespace
    #[arg(short = 'A', long, conflicts_with = "name")]
    all_namespaces: bool,
    /// The directory to make. Default: sublet-support-TIME
    #[arg(long)]
    directory: Option<PathBuf>,
}

struct Bundle<'a> {
    api: &'a Api,
    root: PathBuf,
    /// What could not be read. Few users may read everything, and the rest is still of use.
    gaps: Vec<String>,
}

impl Bundle<'_> {
    fn write(&self, file: &str, content: &str) -> Result<()> {
        let path = self.root.join(file);
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))
    }

    fn save(&self, file: &str, mut value: Value) -> Result<()> {
        redact::object(&mut value);
        self.write(&format!("{file}.yaml"), &output::yaml(&value)?)
    }

    async fn list(&mut self, resource: Resource, namespace: &str, filter: Filter<'_>) -> Vec<Value> {
        self.api.list(resource, namespace, filter).await.unwrap_or_else(|error| {
            self.gaps.push(format!("{}: {error}", resource.path(namespace)));
            Vec::new()
        })
    }

    /// One part of Sublet: its objects, their Events and its pods' logs.
    async fn part(&mut self, directory: &str, namespace: &str, labels: &str, resources: &[Resource]) -> Result<()> {
        let mut subjects = Vec::new();
        for resource in resources {
            let objects = self.list(*resource, namespace, Filter::labels(labels)).await;
            subjects.extend(objects.iter().map(|object| object.name().to_owned()));
            for pod in objects.iter().filter(|_| *resource == kinds::POD) {
                self.logs(directory, pod).await?;
            }
            self.save(&format!("{directory}/{}", resource.plural), objects.into())?;
        }
        let mut events = self.list(kinds::EVENT, namespace, Filter::ALL).await;
        events.retain(|event| subjects.iter().any(|name| name == event.text("involvedObject.name")));
        self.save(&format!("{directory}/events"), events.into())
    }

    async fn logs(&mut self, directory: &str, pod: &Value) -> Result<()> {
        for container in [pod.items("status.initContainerStatuses"), pod.items("status.containerStatuses")].concat() {
            let name = container.text("name");
            let runs = [(false, "log"), (true, "previous.log")];
            for (previous, ending) in runs.into_iter().filter(|run| !run.0 || container.has("lastState.terminated")) {
                let path = kinds::POD.of(pod).part("log").path();
                match self.api.get_path(&format!("{path}?container={name}&previous={previous}&{LOG_LIMITS}")).await {
                    Ok(log) => {
                        self.write(
                            &format!("{directory}/{}.{name}.{ending}", pod.name()),
                            &redact::text(log.text("")),
                        )?;
                    }
                    Err(error) => self.gaps.push(format!("{path}, {name}: {error}")),
                }
            }
        }
        Ok(())
    }

    async fn host(&mut self, home: &str) -> Result<()> {
        let nodes = self.list(kinds::NODE, "", Filter::ALL).await;
        self.save("host/nodes", nodes.iter().map(|node| node.pick(&NODE_FIELDS)).collect())?;
        let ours = Filter::fields("metadata.name=sublet");
        let wanted = [
            (kinds::CLASS, Filter::ALL),
            (kinds::STORAGE_CLASS, Filter::ALL),
            (kinds::VALIDATING_WEBHOOKS, ours),
            (kinds::MUTATING_WEBHOOKS, ours),
        ];
        for (resource, filter) in wanted {
            let mut objects = self.list(resource, "", filter).await;
            for object in &mut objects {
                // Some storage drivers take their credentials here.
                object.unset("parameters");
            }
            self.save(&format!("host/{}", resource.plural), objects.into())?;
        }
        self.part("operator", home, OPERATOR, &[kinds::DEPLOYMENT, kinds::POD]).await
    }

    /// Pools and claims, with their Events. One that cannot fill has no tenant to show for it.
    async fn pools(&mut self, namespace: &str) -> Result<()> {
        for resource in [kinds::VIRTUAL_CLUSTER_POOL, kinds::VIRTUAL_CLUSTER_CLAIM] {
            let objects = self.list(resource, namespace, Filter::ALL).await;
            if !objects.is_empty() {
                let fields = format!("involvedObject.kind={}", resource.kind);
                let events = self.list(kinds::EVENT, namespace, Filter::fields(&fields)).await;
                self.save(&format!("pools/{}", resource.plural), objects.into())?;
                self.save(&format!("pools/{}.events", resource.plural), events.into())?;
            }
        }
        Ok(())
    }

    async fn tenant(&mut self, cluster: Value, home: &str) -> Result<()> {
        let key = Key::of(&cluster);
        let (id, directory) = (TenantId::of(&key), format!("tenants/{key}"));
        let labels = format!("{}={id}", names::TENANT);
        self.save(&format!("{directory}/virtualcluster"), cluster)?;
        let mut backups = self.list(kinds::BACKUP, &key.namespace, Filter::ALL).await;
        backups.retain(|backup| backup.text("spec.clusterName") == key.name);
        self.save(&format!("{directory}/backups"), backups.into())?;
        // The VirtualCluster's own Events come along, since its Service has its name.
        let resources = [kinds::STATEFUL_SET, kinds::SERVICE, kinds::PVC, kinds::JOB, kinds::POD];
        self.part(&format!("{directory}/control-plane"), &key.namespace, &labels, &resources).await?;
        self.part(&format!("{directory}/syncer"), home, &labels, &[kinds::DEPLOYMENT, kinds::POD]).await?;
        let copies = self.list(kinds::POD, id.as_str(), Filter::ALL).await;
        self.save(&format!("{directory}/workloads"), copies.iter().map(|copy| copy.pick(&COPY_FIELDS)).collect())
    }
}

pub async fn run(host: &Host, arguments: Arguments) -> Result<()> {
    let findings = Box::pin(doctor::findings(host)).await?;
    let (clusters, gaps) = match &arguments.name {
        Some(name) => match host.cluster_or_claim(name).await?.with_context(|| host.lacks(name))? {
            (kinds::VIRTUAL_CLUSTER, cluster) => (vec![cluster], Vec::new()),
            (_, claim) => (host.held_by(&claim).await?.into_iter().collect(), Vec::new()),
        },
        None => match host.clusters(arguments.all_namespaces, "").await {
            Ok(clusters) => (clusters, Vec::new()),
            Err(error) => (Vec::new(), vec![error.to_string()]),
        },
    };
    let now = Timestamp::now();
    let root =
        arguments.directory.unwrap_or_else(|| format!("sublet-support-{}", now.strftime("%Y%m%d-%H%M%S")).into());
    fs::DirBuilder::new().mode(0o700).create(&root).with_context(|| format!("cannot make {}", root.display()))?;
    let mut bundle = Bundle { api: &host.api, root, gaps };
    let home = doctor::operator_namespace(&host.api).await;
    Box::pin(bundle.host(&home)).await?;
    Box::pin(bundle.pools(if arguments.all_namespaces { "" } else { &host.namespace })).await?;
    for cluster in clusters {
        output::note(&format!("Gathering {}", Key::of(&cluster)));
        Box::pin(bundle.tenant(cluster, &home)).await?;
    }
    let version = env!("CARGO_PKG_VERSION");
    bundle.save("summary", json!({"sublet": version, "time": now, "doctor": findings, "unread": bundle.gaps}))?;
    if !bundle.gaps.is_empty() {
        output::note(&format!("{} things could not be read; summary.yaml lists them.", bundle.gaps.len()));
    }
    output::print(&bundle.root.to_string_lossy())
}
