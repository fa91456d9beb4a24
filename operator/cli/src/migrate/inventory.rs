//! Reads all of a cluster's objects.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::{API_SERVICE, Address, DEFINITION, Resource};
use sublet_core::sharing::interned;
use sublet_runtime::api::{Api, Filter};

use super::waiter::all;

/// What describes the running cluster and its machines, and not what users have put into it.
const NOT_READ: &str = "componentstatuses. events. nodes. events.events.k8s.io leases.coordination.k8s.io \
    leasecandidates.coordination.k8s.io csinodes.storage.k8s.io csistoragecapacities.storage.k8s.io \
    volumeattachments.storage.k8s.io ipaddresses.networking.k8s.io servicecidrs.networking.k8s.io \
    certificatesigningrequests.certificates.k8s.io podcertificaterequests.certificates.k8s.io \
    resourceslices.resource.k8s.io storageversions.internal.apiserver.k8s.io";

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Item {
    pub plural: String,
    /// Whether it is of a CRD with the subresource `status`.
    pub has_own_status: bool,
    pub object: Value,
}

impl Item {
    pub fn new(resource: Resource, object: Value) -> Self {
        Self { plural: resource.plural.to_owned(), has_own_status: false, object: resource.of(&object).object(object) }
    }

    pub fn resource(&self) -> Resource {
        Resource::new(
            interned(self.object.text("apiVersion")),
            interned(self.object.text("kind")),
            interned(&self.plural),
        )
    }

    pub fn address(&self) -> Address {
        self.resource().of(&self.object)
    }

    pub fn group(&self) -> &str {
        self.object.text("apiVersion").split_once('/').map_or("", |(group, _)| group)
    }

    pub fn is(&self, resource: Resource) -> bool {
        self.plural == resource.plural && self.group() == resource.group()
    }

    /// Its kind, unless that is a custom resource's, which may be named like any other.
    pub fn built_in_kind(&self) -> &str {
        let group = self.group();
        if !group.contains('.') || group.ends_with(".k8s.io") { self.object.text("kind") } else { "" }
    }
}

/// The source is not trusted, and these names become parts of URLs.
fn checked(name: &str) -> Result<&'static str> {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c))
    };
    ensure!(name.splitn(2, '/').all(is_word), "the source serves an API with the name {name:?}");
    Ok(interned(name))
}

/// Each resource once, and whether it is a CRD's with a status. That of a CRD is in the version that is stored, which
/// needs no conversion webhook.
async fn discover(api: &Api) -> Result<Vec<(Resource, bool)>> {
    let (mut found, mut seen) = (Vec::new(), BTreeSet::new());
    for definition in api.list(DEFINITION, "", Filter::ALL).await? {
        let served = definition.items("spec.versions").iter().filter(|version| version.is("served"));
        let Some(version) = served.max_by_key(|version| version.is("storage")) else { continue };
        let api_version = checked(&format!("{}/{}", definition.text("spec.group"), version.text("name")))?;
        let names = definition.at("spec.names");
        let resource = Resource::new(api_version, interned(names.text("kind")), checked(names.text("plural"))?);
        if definition.is_condition_true("Established") && seen.insert(definition.name().to_owned()) {
            found.push((resource, version.has("subresources.status")));
        }
    }
    let (services, groups) = (api.list(API_SERVICE, "", Filter::ALL).await?, api.get_path("/apis").await?);
    let aggregated: Vec<_> = services.iter().filter(|service| service.has("spec.service")).collect();
    let is_local = |version: &&Value| {
        let of = |service: &&Value| format!("{}/{}", service.text("spec.group"), service.text("spec.version"));
        !aggregated.iter().any(|service| of(service) == version.text(""))
    };
    // A group's preferred version is its first.
    let versions = groups.each("groups[].versions[].groupVersion");
    for version in ["v1"].into_iter().chain(versions.into_iter().filter(is_local).map(|version| version.text(""))) {
        let (version, root) = (checked(version)?, if version == "v1" { "api" } else { "apis" });
        let list = api.get_path(&format!("/{root}/{version}")).await;
        for entry in list.with_context(|| format!("cannot discover {version}"))?.items("resources") {
            if ["list", "create"].iter().all(|verb| entry.texts("verbs").any(|known| known == *verb)) {
                let resource = Resource::new(version, interned(entry.text("kind")), checked(entry.text("name"))?);
                let name = format!("{}.{}", resource.plural, resource.group());
                if !NOT_READ.split_whitespace().any(|skipped| skipped == name) && seen.insert(name) {
                    found.push((resource, false));
                }
            }
        }
    }
    Ok(found)
}

async fn list(api: &Api, resource: Resource, has_own_status: bool) -> Result<Vec<Item>> {
    let objects = api.list(resource, "", Filter::ALL).await;
    let objects = objects.with_context(|| format!("cannot list {} of {}", resource.plural, resource.api_version))?;
    Ok(objects.into_iter().map(|object| Item { has_own_status, ..Item::new(resource, object) }).collect())
}

pub async fn read(api: &Api) -> Result<Vec<Item>> {
    let resources = discover(api).await.context("cannot read the source's API")?;
    let lists = all(resources.into_iter().map(|(resource, has_status)| list(api, resource, has_status))).await?;
    Ok(lists.into_iter().flatten().collect())
}

/// What tells one cluster from another.
pub fn identity(items: &[Item]) -> &str {
    let is_system = |item: &&Item| item.built_in_kind() == "Namespace" && item.object.name() == "kube-system";
    items.iter().find(is_system).map_or("", |item| item.object.uid())
}
