//! What a migration will do, and what will not carry over. Making a plan changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use http::header::{CONTENT_TYPE, WARNING};
use http::{Method, Request};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::kinds::{check_pod, check_service};
use sublet_core::names::TenantId;
use sublet_core::resource::{Key, NAMESPACE, PVC, VIRTUAL_CLUSTER};
use sublet_runtime::api::Api;

use super::clusters::Clusters;
use super::import::dry_run;
use super::inventory::{self, Item};
use super::journal::{Journal, MIGRATION};
use super::select::{Selection, select};
use super::settings::{self, Target};
use super::waiter::all;
use super::{Options, translate, vcluster, volumes};
use crate::output;

/// The first that serves ValidatingAdmissionPolicy.
const OLDEST_VCLUSTER_MINOR: u32 = 30;
const ALWAYS_LOST: [&str; 3] = [
    "the CA and the key that signs tokens: clients need a new kubeconfig, and tokens from the source are not valid",
    "UIDs, creation times, Events, Leases, logs, and the revisions that `kubectl rollout undo` goes back to",
    "what pods keep outside PVCs, and their IPs",
];

#[derive(Default)]
pub struct Plan {
    pub journal: Journal,
    pub grant: Option<String>,
    pub blockers: Vec<String>,
    settings: Vec<String>,
    carried: Vec<String>,
    volumes: Vec<String>,
    recreated: Vec<String>,
    lost: Vec<String>,
    changes: Vec<String>,
}

impl Plan {
    pub fn lines(&self) -> Vec<String> {
        let volumes = if self.journal.is_import() {
            "Volumes. Their data is NOT copied: before --confirm, stop the source's workloads, and fill each of these \
             PVCs from a pod on the host (see docs/admins/migrate.md)"
        } else {
            "Volumes, which are rebound and not copied"
        };
        let sections = [
            ("To create on the host", &self.settings),
            ("Carried over", &self.carried),
            (volumes, &self.volumes),
            ("Left to the tenant and its controllers to create again", &self.recreated),
            ("NOT carried over", &self.lost),
            ("Different afterwards", &self.changes),
            ("In the way", &self.blockers),
        ];
        let mut lines = Vec::new();
        for (title, entries) in sections.into_iter().filter(|(_, entries)| !entries.is_empty()) {
            lines.push(format!("{title}:"));
            lines.extend(entries.iter().map(|entry| format!("  {entry}")));
            lines.push(String::new());
        }
        lines
    }

    fn describe_objects(&mut self, selection: Selection) {
        let counted =
            |counts: BTreeMap<String, usize>| counts.into_iter().map(|(kind, count)| format!("{count} {kind}"));
        let (mut kinds, mut releases) = (BTreeMap::<String, usize>::new(), BTreeSet::new());
        let uids: BTreeSet<_> = selection.carried.iter().map(|item| item.object.uid()).collect();
        for item in &selection.carried {
            let (object, address) = (&item.object, item.address());
            *kinds.entry(object.text("kind").to_owned()).or_default() += 1;
            if object.text("type") == "helm.sh/release.v1" {
                releases.insert(Key::new(object.namespace(), object.label("name").unwrap_or_default()));
            }
            let owners =
                object.items("metadata.ownerReferences").iter().filter(|owner| !uids.contains(owner.text("uid")));
            let named =
                |owner: &Value| format!("{address} loses its owner, {} {}", owner.text("kind"), owner.text("name"));
            self.changes.extend(owners.map(named));
            self.changes.extend(change(item).map(|change| format!("{address} {change}")));
            let check = match item.built_in_kind() {
                "Service" => check_service(object),
                _ => translate::sample_pod(item).map_or(Ok(()), |pod| check_pod(&pod)),
            };
            self.lost.extend(check.err().map(|reason| format!("{address} will be refused: {reason}")));
        }
        self.carried.extend(counted(kinds));
        self.carried.extend(releases.iter().map(|release| format!("the Helm release {release}, with its history")));
        self.recreated.extend(counted(selection.recreated));
        self.lost.extend(selection.lost);
        self.lost.extend(ALWAYS_LOST.map(str::to_owned));
    }

    async fn describe_volumes(&mut self, host: &Api, items: &mut [Item]) -> Result<()> {
        let id = TenantId::of(&self.journal.tenant());
        let Some(vcluster) = self.journal.vcluster() else {
            self.changes.extend(volumes::fit_classes(host, items).await?);
            for item in items.iter().filter(|item| item.is(PVC) && item.object.text("status.phase") == "Bound") {
                let (key, size) = (Key::of(&item.object), item.object.text("spec.resources.requests.storage"));
                self.volumes.push(format!("{key} ({size}): fill {}", volumes::copy_address(&id, &key)));
            }
            return Ok(());
        };
        let found = volumes::find(host, &vcluster).await?;
        self.blockers.extend(volumes::match_up(items, &found));
        for (key, volume) in &found {
            if items.iter().any(|item| item.is(PVC) && Key::of(&item.object) == *key) {
                self.volumes.push(format!("{key}: {}, which is retained until --confirm", volume.pv()));
            } else {
                self.lost.push(format!("the host's {}: no PVC that is carried over has it", PVC.of(&volume.claim)));
            }
        }
        Ok(())
    }

    async fn describe_target(&mut self, host: &Api, target: &mut Target) -> Result<()> {
        let yaml = |value: &Value| {
            output::yaml(value).map(|text| text.lines().map(|line| format!("  {line}")).collect::<Vec<_>>())
        };
        let address = VIRTUAL_CLUSTER.of(&target.cluster);
        self.settings.push(format!("{address}, with the spec:"));
        self.settings.extend(yaml(&target.cluster["spec"])?);
        self.settings.extend(target.prerequisites.iter().map(|item| item.address().to_string()));
        if let Some(asked) = &target.asked {
            self.settings.push(match target.grant {
                Some(_) => {
                    "The class is like `default`, but for what the team's settings ask. Read this with care:".into()
                }
                None => "The class of --class is not changed. The settings ask this of it:".into(),
            });
            self.settings.extend(yaml(asked)?);
        }
        self.lost.append(&mut target.unmatched);
        let cluster = Item::new(VIRTUAL_CLUSTER, target.cluster.clone());
        for item in target.prerequisites.iter().chain([&cluster]) {
            let address = item.address();
            if host.get(&address).await?.is_some() {
                self.blockers.push(format!("{address} exists; choose another name"));
            // The host can judge a VirtualCluster only by a class that it has.
            } else if target.grant.is_none() || !item.is(VIRTUAL_CLUSTER) {
                let refusal = dry_run(host, &address, &item.object).await?;
                self.blockers.extend(refusal.map(|refusal| format!("the host refuses {address}: {refusal}")));
            }
        }
        // The new tenant would adopt what an earlier one has retained, and a rollback would delete that.
        let workloads = NAMESPACE.at("", TenantId::of(&address.key).as_str());
        if host.get(&workloads).await?.is_some() {
            self.blockers.push(format!("{workloads} holds the data of a tenant of that name; choose another name"));
        }
        let spec = &target.cluster["spec"];
        if spec.text("expose.type") == "NodePort"
            && !spec.has("expose.address")
            && !target.class.has("expose.nodeAddress")
        {
            self.blockers.push("a NodePort needs --set expose.address=ADDRESS, with an address of the nodes".into());
        }
        if spec.is("controlPlane.storage.ephemeral") {
            self.blockers.push("a control plane without a PVC loses its objects when it stops".into());
        }
        if !target.class.is("network.unisolated") {
            self.changes
                .push("pods cannot reach the host's pods or private addresses, unless the class allows it".into());
        }
        Ok(())
    }
}

fn change(item: &Item) -> Option<&'static str> {
    let version = item.object.text("apiVersion");
    let is_built_in = !item.built_in_kind().is_empty();
    match item.built_in_kind() {
        "Pod" => Some("has no controller, and starts again from its beginning"),
        "Job" if !translate::is_finished_job(item) => Some("has not finished, so its running pods start again"),
        "Service" if item.object.text("spec.type") == "LoadBalancer" => {
            Some("gets a new load balancer, and perhaps another external address")
        }
        "Secret" if translate::is_token(item) => Some("gets a new token"),
        "APIService" => Some("is carried over, but not the objects that its server keeps in the source's etcd"),
        _ if is_built_in && !item.has_own_status && (version.contains("alpha") || version.contains("beta")) => {
            Some("is of an API that the tenant may not serve")
        }
        _ => None,
    }
}

/// The API server names the pods that a Pod Security level would refuse, in answer to a dry run.
async fn insecure_pods(source: &Api, namespace: &str, level: &str) -> Result<Vec<String>> {
    let patch = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}});
    let request =
        Request::builder().method(Method::PATCH).uri(format!("{}?dryRun=All", NAMESPACE.at("", namespace).path()));
    let request = request.header(CONTENT_TYPE, "application/merge-patch+json").body(patch.to_string().into_bytes());
    let reply = source.send(request).await?;
    if !reply.status().is_success() {
        return Ok(vec![format!("the pods in {namespace} may be refused: their Pod Security could not be checked")]);
    }
    let warnings = reply.headers().get_all(WARNING).iter().filter_map(|warning| warning.to_str().ok());
    let pods = warnings.map(|warning| warning.trim_start_matches("299 - ").trim_matches('"'));
    let refused = |pod: &str| format!("Pod {namespace}/{pod} (the class's podSecurity is {level})");
    Ok(pods.filter(|pod| !pod.starts_with("existing pods")).map(refused).collect())
}

fn unsupported_modes(settings: &Value, minor: u32) -> Vec<String> {
    let modes = [
        (settings.is("sync.toHost.namespaces.enabled"), "its copies are in several host namespaces"),
        (settings.is("privateNodes.enabled"), "its pods run on nodes of its own"),
        (minor < OLDEST_VCLUSTER_MINOR, "before Kubernetes 1.30 it cannot be made read-only"),
    ];
    let applying = modes.into_iter().filter(|(applies, _)| *applies);
    applying.map(|(_, reason)| format!("{reason}; import it with --from-kubeconfig")).collect()
}

pub async fn make(host: &Api, clusters: &impl Clusters, key: &Key, is_import: bool, options: &Options) -> Result<Plan> {
    let (mut plan, vcluster) = (Plan::default(), (!is_import).then_some(key));
    plan.journal.id = format!("{:016x}", rand::random::<u64>());
    plan.journal.excluded_namespaces.clone_from(&options.exclude_namespace);
    let mut tenant = key.clone();
    if is_import {
        // It runs that cluster's nodes, network and storage.
        plan.journal.excluded_namespaces.push("kube-system".into());
    } else {
        let control_plane = vcluster::control_plane(host, key).await?;
        ensure!(control_plane.object.int("spec.replicas") != Some(0), "the vcluster {key} is paused; resume it first");
        plan.journal.control_plane = Some(control_plane);
        tenant.name = options.to.clone().unwrap_or_else(|| format!("{}-sublet", key.name));
        ensure!(
            tenant != *key,
            "--to must be another name, since the vcluster's Service and StatefulSet have this one"
        );
    }
    let source = clusters.source(is_import).await?;
    let version = source.api.get_path("/version").await.context("the source does not answer")?;
    let minor: u32 = version.text("minor").trim_end_matches('+').parse().context("the source tells no version")?;
    let settings = settings::read(host, vcluster, options).await?;
    plan.blockers.extend(vcluster.map(|_| unsupported_modes(&settings, minor)).unwrap_or_default());
    let mut target = settings::target(host, &tenant, vcluster, settings, minor, options).await?;
    plan.describe_target(host, &mut target).await?;
    for object in target.prerequisites.iter_mut().map(|item| &mut item.object).chain([&mut target.cluster]) {
        object.set_annotation(MIGRATION, plan.journal.id.as_str());
    }
    (plan.grant, plan.journal.cluster, plan.journal.prerequisites) =
        (target.grant, target.cluster, target.prerequisites);

    let items = inventory::read(&source.api).await?;
    inventory::identity(&items).clone_into(&mut plan.journal.source_uid);
    for name in &options.exclude_namespace {
        let exists = items.iter().any(|item| item.is(NAMESPACE) && item.object.name() == name);
        ensure!(exists, "--exclude-namespace: the source has no namespace {name}");
    }
    let mut selection = select(items, &plan.journal.excluded_namespaces);
    plan.describe_volumes(host, &mut selection.carried).await?;
    let level = target.class["podSecurity"].as_str().unwrap_or("baseline");
    let namespaces = selection.carried.iter().filter(|item| item.is(NAMESPACE) && level != "privileged");
    let insecure = all(namespaces.map(|item| insecure_pods(&source.api, item.object.name(), level))).await?;
    plan.lost.extend(insecure.into_iter().flatten());
    plan.describe_objects(selection);
    Ok(plan)
}
