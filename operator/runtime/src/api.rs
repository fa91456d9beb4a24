//! A Kubernetes client for JSON objects, in which every call has a deadline and every reply a size limit.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::CONTENT_TYPE;
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{Address, Resource};

#[expect(deprecated)]
pub use crate::deprecated::found;

const FIELD_MANAGER: &str = "sublet";
const JSON: &str = "application/json";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The API server answered with this `Status`.
    #[error("{}", status.text("message"))]
    Refused { code: u16, status: Value },
    /// There was no usable answer, so a write may or may not have happened.
    #[error("{0}")]
    Unreachable(String),
    #[error("cannot build a Kubernetes client: {0}")]
    Configuration(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused { code, .. } = self { Some(*code) } else { None }
    }

    /// Whether the server gave no verdict: it was down, overloaded or too slow.
    pub fn is_transient(&self) -> bool {
        self.code().is_none_or(|code| matches!(code, 429 | 502..=504))
    }

    /// An API server repeats its `Retry-After` header in the `Status`.
    pub fn retry_after(&self) -> Duration {
        let Self::Refused { status, .. } = self else { return Duration::ZERO };
        Duration::from_secs(status.at("details.retryAfterSeconds").as_u64().unwrap_or_default())
    }
}

/// An error with all its causes, since the outermost is often just "client error".
fn chain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// A client certificate and the CA that verifies the server, as PEM.
#[derive(Clone, Default, PartialEq)]
pub struct Credentials {
    pub authority: String,
    pub certificate: String,
    pub key: String,
}

/// Narrows a list by label and field selectors.
#[derive(Clone, Copy, Default)]
pub struct Filter<'a> {
    pub labels: &'a str,
    pub fields: &'a str,
}

impl<'a> Filter<'a> {
    pub const ALL: Self = Self { labels: "", fields: "" };

    pub fn labels(labels: &'a str) -> Self {
        Self { labels, fields: "" }
    }

    pub fn fields(fields: &'a str) -> Self {
        Self { labels: "", fields }
    }
}

#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    deadline: Duration,
    reply_limit: usize,
}

impl Api {
    /// The cluster that this process runs in, or that its kubeconfig names.
    pub async fn infer() -> Result<Self> {
        Self::new(kube::Config::infer().await.map_err(|error| Error::Configuration(chain(&error)))?)
    }

    /// A cluster at a computed address. No kubeconfig is read, so no untrusted `exec` command can run.
    pub fn connect(url: &str, server_name: &str, credentials: &Credentials) -> Result<Self> {
        let url = url.parse().map_err(|error| Error::Configuration(format!("{url}: {error}")))?;
        let mut config = kube::Config::new(url);
        let cas = crate::server::certificates(&credentials.authority);
        config.root_cert = Some(cas.iter().map(|certificate| certificate.to_vec()).collect());
        config.tls_server_name = Some(server_name.to_owned());
        config.auth_info.client_certificate_data = Some(BASE64_STANDARD.encode(&credentials.certificate));
        config.auth_info.client_key_data = Some(BASE64_STANDARD.encode(&credentials.key).into());
        Self::new(config)
    }

    pub fn new(mut config: kube::Config) -> Result<Self> {
        // A 429 is an answer here: it is how a PodDisruptionBudget refuses an eviction.
        config.default_retry = false;
        config.connect_timeout = Some(Duration::from_secs(3));
        // Watches and exec sessions are idle for long; `call` has its own deadline.
        (config.read_timeout, config.write_timeout) = (None, None);
        config.headers.push((http::header::USER_AGENT, http::HeaderValue::from_static(FIELD_MANAGER)));
        let client = kube::Client::try_from(config).map_err(|error| Error::Configuration(chain(&error)))?;
        Ok(Self::from_client(client))
    }

    pub fn from_client(client: kube::Client) -> Self {
        Self { client, deadline: Duration::from_secs(30), reply_limit: 64 << 20 }
    }

    /// For kube's own typed APIs, which have neither the deadline nor the limit.
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    #[must_use]
    pub fn with_limits(self, deadline: Duration, reply_limit: usize) -> Self {
        Self { deadline, reply_limit, ..self }
    }

    /// Sends a request and leaves the reply unread, for streams and upgrades.
    pub async fn send(&self, request: http::Result<Request<Vec<u8>>>) -> Result<Response<Body>> {
        let request = request.map_err(|error| Error::Configuration(chain(&error)))?;
        self.client.send(request.map(Body::from)).await.map_err(|error| Error::Unreachable(chain(&error)))
    }

    /// Any request. A reply that is not JSON comes back as a string.
    pub async fn call(&self, method: Method, path: &str, content_type: &str, body: &Value) -> Result<Value> {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        self.exchange(Request::builder().method(method).uri(path).header(CONTENT_TYPE, content_type).body(body)).await
    }

    /// As [`Self::call`], with a body of any type.
    pub async fn exchange(&self, request: http::Result<Request<Vec<u8>>>) -> Result<Value> {
        let exchange = async {
            let (head, body) = self.send(request).await?.into_parts();
            let body = Limited::new(body, self.reply_limit).collect().await;
            Ok((head.status, body.map_err(|error| Error::Unreachable(chain(&*error)))?.to_bytes()))
        };
        let (code, bytes) = tokio::time::timeout(self.deadline, exchange)
            .await
            .map_err(|_| Error::Unreachable(format!("no answer within {:?}", self.deadline)))??;
        match crate::parse::reply(&bytes).unwrap_or_else(|| Value::from(String::from_utf8_lossy(&bytes))) {
            reply if code.is_success() => Ok(reply),
            status if status.has("message") => Err(Error::Refused { code: code.as_u16(), status }),
            other => {
                let status = json!({"message": format!("{code}: {:.200}", other.text("").trim())});
                Err(Error::Refused { code: code.as_u16(), status })
            }
        }
    }

    pub async fn get_path(&self, path: &str) -> Result<Value> {
        self.call(Method::GET, path, JSON, &Value::Null).await
    }

    pub async fn get(&self, address: &Address) -> Result<Option<Value>> {
        ignore_not_found(self.get_path(&address.path()).await)
    }

    /// The objects of one namespace, or of all if it is empty.
    pub async fn list(&self, resource: Resource, namespace: &str, filter: Filter<'_>) -> Result<Vec<Value>> {
        let (mut items, mut page) = (Vec::new(), String::new());
        loop {
            let query = [("labelSelector", filter.labels), ("fieldSelector", filter.fields), ("continue", &page)];
            let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
            let mut list = self.get_path(&format!("{}?limit=100&{query}", resource.path(namespace))).await?;
            if let Some(Value::Array(more)) = list.unset("items") {
                items.extend(more);
            }
            list.text("metadata.continue").clone_into(&mut page);
            if page.is_empty() {
                return Ok(items);
            }
        }
    }

    /// Creates an object, or posts to a subresource.
    pub async fn create(&self, address: &Address, body: &Value) -> Result<Value> {
        let collection = || address.resource.path(&address.key.namespace);
        let path = if address.subresource.is_some() { address.path() } else { collection() };
        self.call(Method::POST, &path, JSON, body).await
    }

    pub async fn replace(&self, address: &Address, body: &Value) -> Result<Value> {
        self.call(Method::PUT, &address.path(), JSON, body).await
    }

    /// A JSON merge patch. A `uid` or `resourceVersion` in its metadata is a precondition.
    pub async fn merge(&self, address: &Address, patch: &Value) -> Result<Value> {
        self.call(Method::PATCH, &address.path(), "application/merge-patch+json", patch).await
    }

    /// A strategic merge patch, which merges lists by their keys.
    pub async fn merge_lists(&self, address: &Address, patch: &Value) -> Result<Value> {
        self.call(Method::PATCH, &address.path(), "application/strategic-merge-patch+json", patch).await
    }

    /// A forced server-side apply.
    pub async fn apply(&self, address: &Address, body: &Value) -> Result<Value> {
        let path = format!("{}?fieldManager={FIELD_MANAGER}&force=true", address.path());
        self.call(Method::PATCH, &path, "application/apply-patch+yaml", body).await
    }

    /// Deletes the object with this UID, if it is still there.
    pub async fn delete(&self, address: &Address, uid: &str, grace_seconds: Option<i64>) -> Result<Option<Value>> {
        let options = json!({
            "preconditions": {"uid": uid},
            "gracePeriodSeconds": grace_seconds,
            "propagationPolicy": "Background",
        });
        match self.call(Method::DELETE, &address.path(), JSON, &options).await {
            Err(error) if error.code() == Some(409) => Ok(None),
            result => ignore_not_found(result),
        }
    }
}

/// The URL of a server at an address of either family.
pub fn url(address: &str, port: u16) -> String {
    if address.contains(':') { format!("https://[{address}]:{port}") } else { format!("https://{address}:{port}") }
}

/// Turns a 404 into `None`.
pub fn ignore_not_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == Some(404) => Ok(None),
        result => result.map(Some),
    }
}
