//! Watches the objects of Flux and Argo CD, while the host has their CRDs and a tenant uses sleep.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::resource::{Address, DEFINITION, Key, Resource, VIRTUAL_CLUSTER, VIRTUAL_CLUSTER_CLAIM};
use sublet_core::sleep::is_used;
use sublet_crds::VirtualCluster;
use sublet_runtime::api::Api;
use sublet_runtime::cache::{Cache, Keep, Notice};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::deployers::{self, APPLICATION, HELM_RELEASE, KUSTOMIZATION, SOURCES};
use super::signals::Deployer;
use crate::controller::Controller;
use crate::store::{Store, WorkItem};

const PERIOD: Duration = Duration::from_secs(10);
const DEBOUNCE: Duration = Duration::from_secs(1);
/// Each may have an entry in the tenant's status.
const MOST_DEPLOYERS: usize = 256;

#[derive(Default)]
struct News {
    changed: Notify,
    /// For each Application that was refreshed while it was Unknown, a value that is new each time.
    refreshes: Mutex<HashMap<Key, String>>,
}

pub async fn run(controller: &Controller, api: &Api) {
    loop {
        let (resources, news) = (wanted(controller.store()), Arc::<News>::default());
        let caches: Vec<_> = resources.iter().map(|resource| cache(*resource, news.clone())).collect();
        let until_others_are_wanted = async {
            while wanted(controller.store()) == resources {
                sleep(PERIOD).await;
            }
        };
        let watch = join_all(caches.iter().map(|cache| cache.run(api)));
        tokio::select! {
            _ = futures::future::join(watch, follow(controller, &caches, &news)) => {}
            () = until_others_are_wanted => {}
        }
    }
}

fn wanted(store: &Store) -> Vec<Resource> {
    let is_defined = |resource: &Resource| {
        store.json(&DEFINITION.at("", &format!("{}.{}", resource.plural, resource.group()))).is_some()
    };
    let defined: Vec<_> =
        [KUSTOMIZATION, HELM_RELEASE, APPLICATION].into_iter().chain(SOURCES).filter(is_defined).collect();
    let sleeps = |key: &Key| store.get::<VirtualCluster>(key).is_some_and(|cluster| is_used(&cluster));
    if !defined.is_empty() && store.keys(VIRTUAL_CLUSTER).iter().any(sleeps) { defined } else { Vec::new() }
}

fn cache(resource: Resource, news: Arc<News>) -> Cache {
    let listener = Box::new(move |notice: Notice<'_>| {
        match notice {
            Notice::Changed(object) if object["sync"] == "Unknown" => {
                let refresh = object.is("isRefreshed").then(|| (Key::of(object), rand::random::<u64>().to_string()));
                news.refreshes.lock().extend(refresh);
            }
            Notice::Changed(object) | Notice::Removed(object) if resource == APPLICATION => {
                news.refreshes.lock().remove(&Key::of(object));
            }
            _ => {}
        }
        news.changed.notify_one();
    });
    let trim: fn(&mut Value) = match resource {
        KUSTOMIZATION | HELM_RELEASE => deployers::trim_flux,
        APPLICATION => deployers::trim_application,
        _ => deployers::trim_source,
    };
    Cache::new(resource, "", "", Keep::Trimmed(trim), listener)
}

async fn follow(controller: &Controller, caches: &[Cache], news: &News) {
    // A kind that cannot be watched is logged by its cache, and must not hide the others.
    for cache in caches {
        while timeout(DEBOUNCE, cache.synced()).await.is_err() && cache.failure().is_none() {}
    }
    loop {
        publish(controller, by_tenant(controller.store(), caches, news));
        sleep(DEBOUNCE).await;
        // Claims and classes change too.
        let _ = timeout(PERIOD, news.changed.notified()).await;
    }
}

fn publish(controller: &Controller, found: HashMap<Key, Vec<Deployer>>) {
    let mut shared = controller.shared.lock();
    for (key, deployers) in &found {
        let before = shared.signals.deployers.as_ref().and_then(|all| all.get(key));
        let is_new = |one: &Deployer| one.waiting.is_some() && before.is_none_or(|before| !before.contains(one));
        if deployers.iter().any(is_new) {
            controller.store().enqueue(WorkItem::Cluster(key.clone()), 0);
        }
    }
    shared.signals.deployers = Some(found);
}

fn by_tenant(store: &Store, caches: &[Cache], news: &News) -> HashMap<Key, Vec<Deployer>> {
    let get = |address: &Address| caches.iter().find(|cache| cache.resource() == address.resource)?.get(&address.key);
    let of_flux = |resource: Resource, object: &Value| {
        let (named, deployer) = (deployers::flux_target(object)?, deployers::of_flux(resource, object, &get)?);
        let claimed = || {
            let claim = store.json(&VIRTUAL_CLUSTER_CLAIM.keyed(&named))?;
            store.get::<VirtualCluster>(&Key::new(&named.namespace, claim.text("status.virtualClusterName")))
        };
        let cluster = store.get::<VirtualCluster>(&named).or_else(claimed).filter(is_used)?;
        Some((Key::new(&named.namespace, &cluster.metadata.name?), deployer))
    };
    // Anyone can create an Application in a namespace of their own, and write its status.
    let of_argocd = |object: &Value| {
        let key = deployers::argocd_target(object)?;
        let cluster = store.get::<VirtualCluster>(&key).filter(is_used)?;
        let is_trusted = object.namespace() == key.namespace
            || store.class_of(&cluster).argocd.is_some_and(|argocd| argocd.namespace == object.namespace());
        let refresh = news.refreshes.lock().get(&Key::of(object)).cloned();
        is_trusted.then(|| (key, deployers::of_argocd(object, refresh.as_deref())))
    };
    let mut found = HashMap::<Key, Vec<Deployer>>::new();
    for cache in caches.iter().filter(|cache| !SOURCES.contains(&cache.resource())) {
        for object in cache.keys().iter().filter_map(|key| cache.get(key)) {
            let one =
                if cache.resource() == APPLICATION { of_argocd(&object) } else { of_flux(cache.resource(), &object) };
            if let Some((key, deployer)) = one {
                found.entry(key).or_default().push(deployer);
            }
        }
    }
    for deployers in found.values_mut() {
        deployers.truncate(MOST_DEPLOYERS);
    }
    found
}
