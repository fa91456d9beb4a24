//! Makes every write to the host, and the reads that plans ask for.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use kube_runtime::events::{Event, Recorder, Reporter};
use serde_json::Value;
use sublet_core::json::Json;
use sublet_core::pod_spec::default;
use sublet_core::resource::Address;
use sublet_runtime::api::{Api, Filter, Result, ignore_not_found};

use crate::history::History;
use crate::names::cluster_of;
use crate::options::NAME;
use crate::store::Store;
use crate::write::{Failure, Query, Verb, Write};

const JSON: &str = "application/json";
const EVENT_TIMEOUT: Duration = Duration::from_secs(5);
/// A list of custom resources may wait on a conversion webhook, and must not hold a worker for long.
const CUSTOM_LIST_TIMEOUT: Duration = Duration::from_secs(3);
const CUSTOM_LIST_LIMIT: usize = 8 << 20;

#[derive(Clone)]
pub struct Applier {
    api: Api,
    pub store: Arc<Store>,
    recorder: Recorder,
}

/// Whether an existing object was made for the same VirtualCluster as a wanted one. The operator adopts no other.
pub fn is_same_owner(existing: &Value, wanted: &Value) -> bool {
    let controllers = existing.controller().zip(wanted.controller());
    controllers.is_some_and(|(one, other)| one["uid"] == other["uid"]) || cluster_of(existing) == cluster_of(wanted)
}

impl Applier {
    pub fn new(api: Api, store: Arc<Store>) -> Self {
        let reporter = Reporter { controller: NAME.into(), instance: Some(store.install.pod.clone()) };
        Self { recorder: Recorder::new(api.client(), reporter), api, store }
    }

    /// For a watch.
    pub fn api(&self) -> &Api {
        &self.api
    }

    pub async fn get(&self, address: &Address) -> Result<Option<Value>> {
        self.api.get(address).await
    }

    pub async fn read(&self, query: &Query) -> std::result::Result<Vec<Value>, Failure> {
        match query {
            Query::Get(address) => {
                let object =
                    self.get(address).await.map_err(|error| Failure::new(address, address.resource, &error))?;
                Ok(object.into_iter().collect())
            }
            Query::List { resource, namespace, labels, fields } => {
                let mut api = self.api.clone();
                if resource.group().contains('.') && !resource.group().ends_with(".k8s.io") {
                    api = api.with_limits(CUSTOM_LIST_TIMEOUT, CUSTOM_LIST_LIMIT);
                }
                let objects = api.list(*resource, namespace, Filter { labels, fields }).await;
                objects.map_err(|error| Failure::new(&format!("a list of {}", resource.plural), *resource, &error))
            }
        }
    }

    /// Returns the reply, and also puts it in the caches.
    pub async fn write(&self, Write { address, verb, body, .. }: &Write) -> Result<Value> {
        let reply = match verb {
            Verb::Create => self.api.create(address, body).await?,
            Verb::MergePatch => self.api.merge(address, body).await?,
            Verb::StrategicMergePatch => self.api.merge_lists(address, body).await?,
            Verb::Delete => match self.api.call(Method::DELETE, &address.path(), JSON, body).await {
                // Another object has the name by now.
                Err(error) if error.code() == Some(409) && !body.has("preconditions.resourceVersion") => Value::Null,
                reply => ignore_not_found(reply)?.filter(Value::is_terminating).unwrap_or_default(),
            },
            Verb::DeleteCollection => {
                self.api.call(Method::DELETE, &address.resource.path(&address.key.namespace), JSON, body).await?
            }
            Verb::Event { type_, reason, message } => {
                tracing::info!(object = %address, reason, message);
                let (reason, note) = (reason.clone(), Some(message.clone()));
                let event = Event { type_: *type_, reason, note, action: "Reconcile".into(), secondary: None };
                self.record(&event, address, body.text("")).await;
                Value::Null
            }
        };
        self.store.remember(address.resource, &reply);
        Ok(reply)
    }

    /// In order, up to the first that fails. A patch of a deleted object is skipped.
    pub async fn write_all(&self, writes: impl IntoIterator<Item = Write>) -> Result<()> {
        for write in writes {
            ignore_not_found(self.write(&write).await)?;
        }
        Ok(())
    }

    /// An Event is not worth a retry.
    async fn record(&self, event: &Event, Address { resource, key, .. }: &Address, uid: &str) {
        let regarding = ObjectReference {
            api_version: Some(resource.api_version.into()),
            kind: Some(resource.kind.into()),
            namespace: Some(key.namespace.clone()),
            name: Some(key.name.clone()),
            uid: Some(uid.into()),
            ..default()
        };
        if let Ok(Err(error)) = tokio::time::timeout(EVENT_TIMEOUT, self.recorder.publish(event, &regarding)).await {
            tracing::debug!(%error, "cannot record an Event");
        }
    }

    /// Makes a write of a reconcile, and notes the result for its next plan. Says whether it succeeded.
    pub async fn attempt(&self, write: &Write, history: &mut History, now: Timestamp) -> bool {
        let (address, creates) = (write.address.resource.keyed(&write.address.key), write.verb == Verb::Create);
        let error = match self.write(write).await {
            Ok(reply) => {
                history.succeeded(write, reply);
                return true;
            }
            Err(error) => error,
        };
        let is_stale = error.code() == Some(409) || error.code() == Some(404) && !creates;
        match if is_stale { self.get(&address).await } else { Err(error) } {
            Ok(Some(live)) if creates && !is_same_owner(&live, &write.body) => {
                history.failed(write, Failure::NameConflict(address), Duration::ZERO, now);
            }
            Ok(live) => history.was_stale(address, live),
            Err(error) => {
                history.failed(write, Failure::new(&address, address.resource, &error), error.retry_after(), now);
            }
        }
        false
    }
}
