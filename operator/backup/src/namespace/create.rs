//! Creates a namespace's objects through the tenant's API, so that its admission applies and nothing is replaced.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::header::CONTENT_TYPE;
use http::{Method, Request};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{CONFIG_MAP, NAMESPACE, Resource};
use sublet_runtime::api::{self, Api, Error, ignore_not_found};
use sublet_runtime::backoff;
use tokio::time::sleep;

use super::contents::{Contents, Place};
use super::kinds::{self, REPORT};
use super::object::Object;
use crate::invalid::Invalid;
use crate::task::{NamespaceRestore, Outcome};

const ATTEMPTS: u32 = 9;
const NAMED: usize = 5;
/// Well within a ConfigMap's limit.
const LONGEST_REPORT: usize = 900_000;
pub const EXISTS: Invalid =
    Invalid("the namespace exists: delete it first, or give another name, with --into or in `as`");

pub struct Creator<'a> {
    api: Api,
    restore: &'a NamespaceRestore,
    contents: &'a Contents,
    filled: &'a BTreeSet<String>,
    resources: HashMap<(String, String), Option<Resource>>,
    /// The new UID for each old one.
    uids: HashMap<String, String>,
    /// What is not restored, or not in working order, each with the reason.
    missing: Vec<(String, String)>,
    changed: Vec<(String, String)>,
}

fn title(object: &Object) -> String {
    format!("{} {}", object.kind(), object.head.name())
}

async fn pause(failures: u32) {
    sleep(backoff::exponential(Duration::from_millis(250), failures, Duration::from_secs(15))).await;
}

/// Repeats a request that got no verdict. If one that was repeated finds its object, that is the earlier one's.
async fn send(api: &Api, method: Method, path: &str, body: &(&str, Vec<u8>), own: Option<&str>) -> api::Result<Value> {
    let mut attempts = 0;
    loop {
        attempts += 1;
        let request = Request::builder().method(&method).uri(path).header(CONTENT_TYPE, body.0).body(body.1.clone());
        match (api.exchange(request).await, own) {
            (Err(error), _) if error.is_transient() && attempts < ATTEMPTS => pause(attempts).await,
            (Err(error), Some(own)) if error.code() == Some(409) && attempts > 1 => return api.get_path(own).await,
            (result, _) => return result,
        }
    }
}

async fn get(api: &Api, path: &str) -> api::Result<Option<Value>> {
    ignore_not_found(send(api, Method::GET, path, &("application/json", Vec::new()), None).await)
}

pub async fn ensure_absent(api: &Api, namespace: &str) -> Result<()> {
    let found = get(api, &NAMESPACE.at("", namespace).path()).await.context("cannot reach the tenant's API")?;
    ensure!(found.is_none(), EXISTS);
    Ok(())
}

impl<'a> Creator<'a> {
    pub fn new(api: Api, restore: &'a NamespaceRestore, contents: &'a Contents, filled: &'a BTreeSet<String>) -> Self {
        let missing = contents.unreadable.iter().map(|key| (key.clone(), "it cannot be read".to_owned())).collect();
        Self {
            api,
            restore,
            contents,
            filled,
            resources: HashMap::new(),
            uids: HashMap::new(),
            missing,
            changed: vec![],
        }
    }

    pub async fn run(mut self, namespace: &Object, outcome: Outcome) -> Result<Outcome> {
        let (to, body) = (self.restore.to.as_str(), namespace.request(&self.restore.to));
        let created = send(&self.api, Method::POST, &NAMESPACE.path(""), &body, None).await;
        ensure!(created.as_ref().err().and_then(Error::code) != Some(409), EXISTS);
        let created = created.context("the namespace cannot be created")?;
        self.uids.insert(namespace.head.uid().into(), created.uid().into());

        // A webhook that fails may be one whose pods are only just starting.
        let (mut pending, mut rounds) = (self.contents.order.clone(), 0);
        while !pending.is_empty() {
            rounds += 1;
            for place in std::mem::take(&mut pending) {
                let mut object = self.contents.get(place)?;
                match self.create(&mut object).await {
                    Ok(()) => {}
                    Err(error) if error.code() == Some(500) && rounds < ATTEMPTS => pending.push(place),
                    Err(error @ Error::Unreachable(_)) => return Err(error).context("cannot reach the tenant's API"),
                    Err(error) => self.missing.push((title(&object), error.to_string())),
                }
            }
            if !pending.is_empty() {
                pause(rounds + 2).await;
            }
        }
        for place in &self.contents.order {
            self.link(*place).await?;
        }
        self.report(to, outcome).await
    }

    /// None if the tenant does not serve the kind.
    async fn resource(&mut self, object: &Object) -> api::Result<Option<Resource>> {
        let (version, kind) = (object.head.text("apiVersion"), object.kind());
        let key = (version.to_owned(), kind.to_owned());
        if !self.resources.contains_key(&key) {
            let root = if version.contains('/') { "apis" } else { "api" };
            let served = get(&self.api, &format!("/{root}/{version}")).await?.unwrap_or_default();
            let is_it = |one: &&Value| one["kind"] == kind && one.is("namespaced") && !one.text("name").contains('/');
            let lasting = |text: &str| &*text.to_owned().leak();
            let found = served.items("resources").iter().find(is_it);
            let found = found.map(|one| Resource::new(lasting(version), lasting(kind), lasting(one.text("name"))));
            self.resources.insert(key.clone(), found);
        }
        Ok(self.resources[&key])
    }

    async fn create(&mut self, object: &mut Object) -> api::Result<()> {
        let (to, name) = (self.restore.to.as_str(), title(object));
        let Some(resource) = self.resource(object).await? else {
            let why = format!("the tenant does not serve its kind in {}", object.head.text("apiVersion"));
            self.missing.push((name, why));
            return Ok(());
        };
        let lack = kinds::adapt(object, self.restore, self.filled);
        let (all, own) = (resource.path(to), resource.at(to, object.head.name()).path());
        let mut result = send(&self.api, Method::POST, &all, &object.request(to), Some(&own)).await;
        match (result.as_ref().err().and_then(Error::code), resource.kind, &mut object.message) {
            // Kubernetes has just made it, for the new namespace.
            (Some(409), "ServiceAccount", Some(_)) if object.head.name() == "default" => {
                result = send(&self.api, Method::PUT, &own, &object.request(to), None).await;
            }
            (Some(409), "Endpoints", Some(_)) => return Ok(()),
            (Some(code), "Service", Some(service)) if code != 409 => {
                kinds::readdress(service);
                result = send(&self.api, Method::POST, &all, &object.request(to), Some(&own)).await;
                let what = "it has a new ClusterIP, and new node ports if it had any";
                self.changed.extend(result.is_ok().then(|| (name.clone(), what.to_owned())));
            }
            _ => {}
        }
        self.uids.insert(object.head.uid().into(), result?.uid().into());
        self.missing.extend(lack.map(|why| (name, why.to_owned())));
        Ok(())
    }

    /// Gives an object its owners, now that they exist, and the managers that applied its fields.
    async fn link(&mut self, place: Place) -> Result<()> {
        let object = self.contents.get(place)?;
        if !self.uids.contains_key(object.head.uid()) {
            return Ok(());
        }
        let mut patch = json!({});
        for owner in object.head.items("metadata.ownerReferences") {
            // With a reference to an owner that does not exist, the object would be collected.
            let Some(uid) = self.uids.get(owner.text("uid")) else {
                let what = format!("it has lost its owner, {} {}", owner.text("kind"), owner.text("name"));
                self.changed.push((title(&object), what));
                continue;
            };
            let mut owner = owner.clone();
            owner.set("uid", uid.as_str());
            if owner["kind"] == NAMESPACE.kind {
                owner.set("name", self.restore.to.as_str());
            }
            patch.push("metadata.ownerReferences", owner);
        }
        let managers = object.head.items("metadata.managedFields");
        if managers.iter().any(|manager| manager["operation"] == "Apply") {
            let of_object = managers.iter().filter(|manager| manager.text("subresource").is_empty());
            patch.set("metadata.managedFields", of_object.cloned().collect::<Vec<_>>());
        }
        let Some(resource) = self.resource(&object).await?.filter(|_| patch.has("metadata")) else { return Ok(()) };
        let (own, body) = (resource.at(&self.restore.to, object.head.name()).path(), patch.to_string().into());
        if let Err(error) = send(&self.api, Method::PATCH, &own, &("application/merge-patch+json", body), None).await {
            self.missing.push((title(&object), format!("its owners and field managers cannot be set: {error}")));
        }
        Ok(())
    }

    /// The reasons stay in the tenant, since an admission's message may quote an object.
    async fn report(self, namespace: &str, mut outcome: Outcome) -> Result<Outcome> {
        let left_out: Vec<_> = self.contents.left_out.iter().map(|(name, why)| (name.clone(), (*why).into())).collect();
        let (mut data, mut summary) = (json!({}), Vec::new());
        for (entry, words, lines) in [
            ("missing", "Missing", &self.missing),
            ("leftOut", "Left out", &left_out),
            ("changed", "Changed", &self.changed),
        ] {
            if !lines.is_empty() {
                let text: Vec<_> = lines.iter().map(|(name, why)| format!("{name}: {why:.500}\n")).collect();
                let text = text.concat();
                data.set(entry, &text[..text.floor_char_boundary(LONGEST_REPORT / 3)]);
                let names: Vec<_> = lines.iter().take(NAMED).map(|(name, _)| format!("{name:.80}")).collect();
                let more =
                    if lines.len() > NAMED { format!(" and {} more", lines.len() - NAMED) } else { String::new() };
                summary.push(format!("{words}: {}{more}.", names.join(", ")));
            }
        }
        if !summary.is_empty() {
            let address = CONFIG_MAP.at(namespace, REPORT);
            // The restored namespace's own quota, for one, may refuse it.
            let is_written = self.api.create(&address, &address.object(json!({"data": data}))).await.is_ok();
            let fate = if is_written { "there gives the reasons" } else { "with the reasons was refused" };
            summary.push(format!("The ConfigMap {REPORT} {fate}."));
        }
        (outcome.size, outcome.missing, outcome.warning) = (self.uids.len() - 1, self.missing.len(), summary.join(" "));
        Ok(outcome)
    }
}
