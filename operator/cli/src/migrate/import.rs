//! Creates the source's objects in the paused tenant.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use http::Method;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::{Address, DEFINITION, MUTATING_WEBHOOKS, NAMESPACE, POD, SERVICE, SERVICE_ACCOUNT};
use sublet_core::selector::Selector;
use sublet_runtime::api::{self, Api, Error, Filter, ignore_not_found};
use tokio::time::sleep;

use super::inventory::Item;
use super::translate::{self, blank, without_cluster_ips, without_node_ports};
use super::waiter::{Waiter, all, delete, done_if};

const ATTEMPTS: u32 = 20;
const PAUSE: Duration = Duration::from_millis(500);

/// Objects are created in this order.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Rank {
    Namespaces,
    /// What admission looks up. The token controller deletes a Secret whose ServiceAccount is missing.
    Foundations,
    Plain,
    /// After their PVCs, which a StatefulSet would create itself.
    Workloads,
    /// From here on during the cut-over. The host gives a ClusterIP or a node port to one Service at a time.
    Services,
    /// A quota would refuse what is within it, until its controller has counted.
    Quotas,
    /// Their webhooks do not run yet.
    Admission,
}

pub fn rank(item: &Item) -> Rank {
    match item.built_in_kind() {
        "Namespace" => Rank::Namespaces,
        "CustomResourceDefinition" | "ServiceAccount" | "PriorityClass" | "RuntimeClass" => Rank::Foundations,
        "Service" => Rank::Services,
        "ResourceQuota" | "APIService" => Rank::Quotas,
        _ if item.group() == MUTATING_WEBHOOKS.group() => Rank::Admission,
        _ if translate::sample_pod(item).is_some() => Rank::Workloads,
        _ => Rank::Plain,
    }
}

/// Whether an API server has judged the request, so that another attempt would not help.
pub fn is_refusal(error: &Error) -> bool {
    matches!(error.code(), Some(400 | 403 | 404 | 413 | 422))
}

async fn retried(mut request: impl AsyncFnMut() -> api::Result<Value>) -> api::Result<Value> {
    for _ in 1..ATTEMPTS {
        match request().await {
            Err(error) if error.is_transient() || error.code() == Some(500) => sleep(PAUSE).await,
            result => return result,
        }
    }
    request().await
}

/// Creates an object, or returns the one that is there.
pub async fn create(api: &Api, address: &Address, object: &Value) -> api::Result<Value> {
    match retried(async || api.create(address, object).await).await {
        // Admission comes first, so a second attempt can be refused for what the first one has taken.
        Err(error) if error.code() == Some(409) || is_refusal(&error) => api.get(address).await?.ok_or(error),
        result => result,
    }
}

/// Why the object would be refused.
pub async fn dry_run(api: &Api, address: &Address, object: &Value) -> Result<Option<String>> {
    let path = format!("{}?dryRun=All&fieldValidation=Strict", address.resource.path(&address.key.namespace));
    match retried(async || api.call(Method::POST, &path, "application/json", object).await).await {
        Err(error) if is_refusal(&error) => Ok(Some(error.to_string())),
        Err(error) if error.code() != Some(409) => Err(error).with_context(|| format!("cannot try {address}")),
        _ => Ok(None),
    }
}

/// With its ClusterIPs and node ports, as far as the host has them free.
pub async fn create_service(api: &Api, service: Value) -> api::Result<Value> {
    let (address, fresh) = (SERVICE.of(&service), without_cluster_ips(service.clone()));
    for attempt in [&service, &fresh] {
        match create(api, &address, attempt).await {
            Err(error) if is_refusal(&error) => {}
            result => return result,
        }
    }
    create(api, &address, &without_node_ports(fresh)).await
}

pub struct Importer<'a> {
    pub tenant: &'a Api,
    pub waiter: Waiter,
    /// Another cluster's ClusterIPs mean nothing on this host.
    pub keeps_cluster_ips: bool,
    /// The tenant's UID for that of each object in the source.
    pub uids: BTreeMap<String, String>,
    pub refused: Vec<String>,
    pub warnings: Vec<String>,
}

impl Importer<'_> {
    async fn create_one(&self, item: &Item) -> Result<api::Result<Value>> {
        let (tenant, address, object) = (self.tenant, item.address(), blank(item));
        let created = match rank(item) {
            Rank::Services if self.keeps_cluster_ips => create_service(tenant, object.clone()).await,
            Rank::Services => create_service(tenant, without_cluster_ips(object.clone())).await,
            _ => create(tenant, &address, &object).await,
        };
        match created {
            Err(error) if !is_refusal(&error) => Err(error).with_context(|| format!("cannot create {address}")),
            // The tenant has created some of these itself.
            Ok(found)
                if (item.is(NAMESPACE) || item.is(SERVICE_ACCOUNT))
                    && !sublet_core::json::contains(&found, &object) =>
            {
                Ok(Ok(retried(async || tenant.merge(&address, &object).await).await?))
            }
            Ok(found) if item.is(DEFINITION) => {
                let is_served = async || {
                    let found = tenant.get(&address).await?.unwrap_or_default();
                    Ok(done_if(found.is_condition_true("Established"), format!("{address} to be established")))
                };
                self.waiter.until(is_served).await.map(|()| Ok(found))
            }
            result => Ok(result),
        }
    }

    /// Creates these objects, without their owners.
    pub async fn create(&mut self, items: &[&Item]) -> Result<()> {
        let mut ranks = BTreeMap::<Rank, Vec<&Item>>::new();
        for item in items {
            ranks.entry(rank(item)).or_default().push(item);
        }
        for items in ranks.values() {
            let results = all(items.iter().map(|item| self.create_one(item))).await?;
            for (item, result) in items.iter().zip(results) {
                match result {
                    Ok(created) => {
                        self.warnings.extend(new_addresses(item, &created, self.keeps_cluster_ips));
                        self.uids.insert(item.object.uid().to_owned(), created.uid().to_owned());
                    }
                    Err(error) => self.refused.push(format!("{}: {error}", item.address())),
                }
            }
        }
        Ok(())
    }

    async fn complete_one(&self, item: &Item) -> Result<Option<String>> {
        let (address, mut failure) = (item.address(), None);
        let status = translate::status(item).map(|status| serde_json::json!({"status": status}));
        for (address, patch) in
            [(address.clone().part("status"), status), (address, translate::completion(item, &self.uids))]
        {
            // A finished Job without its status stays suspended, or it would run again.
            let Some(patch) = patch.filter(|_| failure.is_none() || !translate::is_finished_job(item)) else {
                continue;
            };
            match ignore_not_found(retried(async || self.tenant.merge(&address, &patch).await).await) {
                Err(error) if is_refusal(&error) => {
                    failure = Some(format!("{address} lacks its status or owners: {error}"));
                }
                result => drop(result.with_context(|| format!("cannot complete {address}"))?),
            }
        }
        Ok(failure)
    }

    /// Gives those of these objects that were created their status, owners and field managers.
    pub async fn complete(&mut self, items: &[&Item]) -> Result<()> {
        let created = items.iter().filter(|item| self.uids.contains_key(item.object.uid()));
        let failures = all(created.map(|item| self.complete_one(item))).await?;
        self.warnings.extend(failures.into_iter().flatten());
        Ok(())
    }

    async fn try_one(&self, item: &Item) -> Result<Option<String>> {
        let address = item.address();
        let refusal = if rank(item) >= Rank::Services {
            let object =
                if item.is(SERVICE) { without_node_ports(without_cluster_ips(blank(item))) } else { blank(item) };
            dry_run(self.tenant, &address, &object).await?
        } else if let Some(pod) = translate::sample_pod(item).filter(|_| !item.is(POD)) {
            let at = POD.at(item.object.namespace(), "sublet-migration-sample");
            // Whatever else is wrong with its pods is so in the source too.
            let is_sublets =
                |refusal: &String| refusal.contains("violates PodSecurity") || refusal.contains("'sublet-");
            dry_run(self.tenant, &at, &at.object(pod)).await?.filter(is_sublets)
        } else {
            None
        };
        Ok(refusal.map(|refusal| format!("{address}: {refusal}")))
    }

    /// Finds now what the tenant would refuse during the cut-over: the late objects, and the workloads' pods.
    async fn try_out(&mut self, items: &[Item]) -> Result<()> {
        let refusals = all(items.iter().map(|item| self.try_one(item))).await?;
        self.refused.extend(refusals.into_iter().flatten());
        Ok(())
    }

    /// Does all that can be done while the source's workloads run. Returns the objects that need more.
    pub async fn before_cut_over(&mut self, items: &[Item]) -> Result<Vec<Item>> {
        let (late, early): (Vec<_>, Vec<_>) = items.iter().partition(|item| rank(item) >= Rank::Services);
        self.create(&early).await?;
        let late_uids: BTreeSet<_> = late.iter().map(|item| item.object.uid()).collect();
        let waits = |item: &&Item| {
            let owners = item.object.items("metadata.ownerReferences");
            translate::is_held(item) && !translate::is_finished_job(item)
                || owners.iter().any(|owner| late_uids.contains(owner.text("uid")))
        };
        let (waiting, ready): (Vec<_>, Vec<_>) = early.into_iter().partition(waits);
        self.complete(&ready).await?;
        self.try_out(items).await?;
        let rest: Vec<_> = late.into_iter().chain(waiting).cloned().collect();
        let owners =
            rest.iter().flat_map(|item| item.object.items("metadata.ownerReferences")).map(|owner| owner.text("uid"));
        let needed: BTreeSet<_> = owners.chain(rest.iter().map(|item| item.object.uid())).collect();
        self.uids.retain(|uid, _| needed.contains(uid.as_str()));
        Ok(rest)
    }

    /// Has the controllers create their pods again, since those were admitted without the tenant's mutating webhooks.
    /// None has run yet. The webhooks' own pods stay, and so do Jobs', whose deletion would count as a failure.
    pub async fn readmit_pods(&mut self, late: &[Item]) -> Result<()> {
        let configurations = late.iter().filter(|item| item.is(MUTATING_WEBHOOKS));
        let rules = configurations.flat_map(|item| item.object.each("webhooks[].rules[].resources[]"));
        if !rules.into_iter().any(|resource| ["pods", "*", "*/*"].contains(&resource.text(""))) {
            return Ok(());
        }
        let backends: Vec<_> =
            late.iter().flat_map(|item| item.object.each("webhooks[].clientConfig.service")).collect();
        let is_backend = |service: &&Value| {
            backends.iter().any(|to| to.text("namespace") == service.namespace() && to.text("name") == service.name())
        };
        let services = late.iter().filter(|item| item.is(SERVICE)).map(|item| &item.object);
        let services: Vec<_> = services.filter(is_backend).collect();
        for pod in self.tenant.list(POD, "", Filter::ALL).await? {
            let selects = |service: &&Value| {
                service.namespace() == pod.namespace()
                    && Selector::equal_to(service.at("spec.selector")).matches(pod.labels())
            };
            let is_replaced = pod.controller().is_some_and(|owner| owner["kind"] != "Job");
            if is_replaced
                && !pod.has("spec.nodeName")
                && !services.iter().any(selects)
                && let Err(error) = delete(self.tenant, POD, &pod).await
            {
                self.warnings.push(format!("{} has missed the mutating webhooks: {error}", POD.of(&pod)));
            }
        }
        Ok(())
    }
}

fn new_addresses(item: &Item, created: &Value, keeps_cluster_ips: bool) -> Option<String> {
    let differs = |path: &str| item.object.each(path) != created.each(path);
    let has_moved = differs("spec.ports[].nodePort") || keeps_cluster_ips && differs("spec.clusterIP");
    (item.is(SERVICE) && has_moved).then(|| format!("{} has a new ClusterIP or node port", item.address()))
}
