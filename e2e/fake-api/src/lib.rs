//! An API server in memory, for unit tests of what talks to one.
//!
//! It is as strict as the real one about resource versions, UIDs, generations, finalizers and selectors. It has no
//! schemas, admission or controllers, and no default but a ClusterIP: what rests on those is tested on the local host.

mod seeded;
mod storage;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use http::{Request, Response};
use http_body_util::StreamBody;
use hyper::body::Frame;
use parking_lot::Mutex;
pub use seeded::{Trace, seeds};
use serde_json::{Value, json};
use storage::{Place, Refusal, Selection, Storage};
use sublet_core::json::Json;
use sublet_core::resource::{Address, Resource};

type Body = StreamBody<BoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

/// On a paused clock, returns once every other task is idle.
pub async fn settle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

/// A client whose requests `answer` serves, given their paths and bodies.
pub fn client(answer: impl Fn(&str, Value) -> (u16, Value) + Clone + Send + 'static) -> kube::Client {
    serve(move |_, target, body| {
        let (code, reply) = answer(target, body);
        (code, stream::iter([reply]).boxed())
    })
}

/// A client whose replies never end. `witness` lives for as long as the client does, or a reply is awaited.
pub fn silent_client(witness: impl Clone + Send + 'static) -> kube::Client {
    serve(move |_, _, _| (200, stream::pending().zip(stream::repeat(witness.clone())).map(|(line, _)| line).boxed()))
}

fn serve(
    answer: impl Fn(&str, &str, Value) -> (u16, BoxStream<'static, Value>) + Clone + Send + 'static,
) -> kube::Client {
    let service = tower::service_fn(move |request: Request<kube::client::Body>| {
        let answer = answer.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = serde_json::from_slice(&body.collect_bytes().await.unwrap_or_default()).unwrap_or_default();
            let (code, lines) = answer(head.method.as_str(), &head.uri.to_string(), body);
            let text = |line: Value| line.as_str().map_or_else(|| line.to_string(), str::to_owned) + "\n";
            let body: Body = StreamBody::new(lines.map(move |line| Ok(Frame::data(text(line).into()))).boxed());
            Response::builder().status(code).body(body)
        }
    });
    kube::Client::new(service, "default")
}

#[derive(Clone, Default)]
pub struct FakeApi {
    storage: Arc<Mutex<Storage>>,
    connection: Arc<Mutex<Connection>>,
}

#[derive(Default)]
struct Connection {
    /// A method, a part of the path with `$` for its end, and the answer.
    refusals: Vec<(String, String, Refusal)>,
    /// Without a number, there is no limit.
    writes_left: Option<usize>,
    requests: Vec<String>,
}

impl FakeApi {
    /// To the same objects, with refusals and a log of its own.
    #[must_use]
    pub fn other_connection(&self) -> Self {
        Self { storage: self.storage.clone(), connection: Arc::default() }
    }

    pub fn client(&self) -> kube::Client {
        let server = self.clone();
        serve(move |method, target, body| match server.answer(method, target, body) {
            Ok(lines) => (200, lines),
            Err(refusal) => (refusal.code, stream::iter([refusal.status()]).boxed()),
        })
    }

    /// Refuses the requests with this method, or `LIST` or `WATCH`, whose path has `part` in it, until
    /// [`Self::allow_all`]. A `$` stands for the end of the path.
    pub fn refuse(&self, method: &str, part: &str, code: u16, message: &str) {
        self.connection.lock().refusals.push((method.into(), part.into(), Refusal::new(code, "", message)));
    }

    /// Takes this many more writes, and then none until [`Self::allow_all`]. So the objects are left as a crash of the
    /// client would leave them.
    pub fn refuse_writes_after(&self, count: usize) {
        self.connection.lock().writes_left = Some(count);
    }

    pub fn allow_all(&self) {
        let mut connection = self.connection.lock();
        connection.refusals.clear();
        connection.writes_left = None;
    }

    /// The `creationTimestamp` of new objects. Until this is called they are from long ago, and late for any deadline.
    pub fn set_time(&self, now: &str) {
        self.storage.lock().now = Some(now.into());
    }

    pub fn end_watches(&self) {
        self.storage.lock().watchers.clear();
    }

    /// The requests since this was last asked, such as `PATCH /api/v1/nodes/a`. Lists and watches have those verbs.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.connection.lock().requests)
    }

    /// Creates an object or merges `fields` into it, status and all.
    pub fn put(&self, address: &Address, fields: Value) {
        self.storage.lock().put(&Place::parse(&address.path()), &address.object(fields));
    }

    /// Removes an object, whatever its finalizers.
    pub fn remove(&self, address: &Address) {
        self.storage.lock().remove(&Place::parse(&address.path()));
    }

    /// Deletes an object as a client would.
    pub fn delete(&self, address: &Address) {
        let _ = self.storage.lock().delete(&Place::parse(&address.path()), &Value::Null);
    }

    pub fn get(&self, address: &Address) -> Option<Value> {
        self.storage.lock().get(&Place::parse(&address.path())).ok()
    }

    pub fn list(&self, resource: Resource) -> Vec<Value> {
        self.storage.lock().list(&Selection::new(Place::parse(&resource.path("")), "", ""))
    }

    /// Of every resource.
    pub fn objects(&self) -> Vec<Value> {
        self.storage.lock().objects()
    }

    /// It rises with each change to any object.
    pub fn revision(&self) -> usize {
        self.storage.lock().revision()
    }

    /// Deletes the objects whose owners are all gone, as one pass of the garbage collector would.
    pub fn collect_garbage(&self) {
        self.storage.lock().collect_garbage();
    }

    fn answer(&self, method: &str, target: &str, body: Value) -> Result<BoxStream<'static, Value>, Refusal> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let query: HashMap<_, _> = form_urlencoded::parse(query.as_bytes()).collect();
        let parameter = |name: &str| query.get(name).map_or("", |value| value);
        let place = Place::parse(path);
        let verb = match method {
            "GET" if parameter("watch") == "true" => "WATCH",
            "GET" if place.name.is_empty() => "LIST",
            method => method,
        };
        let mut connection = self.connection.lock();
        let named = if verb == "POST" { format!("{path}/{}", body.name()) } else { path.to_owned() };
        connection.requests.push(format!("{verb} {named}"));
        if let Some((.., refusal)) = connection
            .refusals
            .iter()
            .find(|(of, part, _)| [method, verb].contains(&of.as_str()) && format!("{named}$").contains(part))
        {
            return Err(refusal.clone());
        }
        if let Some(left) = connection.writes_left.as_mut().filter(|_| method != "GET") {
            *left = left.checked_sub(1).ok_or_else(|| Refusal::new(503, "", "no more writes are taken"))?;
        }
        let mut storage = self.storage.lock();
        let selection = || Selection::new(place.clone(), parameter("labelSelector"), parameter("fieldSelector"));
        let reply = match verb {
            "POST" if path.ends_with("/binding") => storage.bind(&place, &body)?,
            "POST" if path.ends_with("/token") => {
                let token = format!("{} for {}", storage.get(&place)?.name(), body.text("spec.boundObjectRef.uid"));
                json!({"status": {"token": token}})
            }
            "WATCH" => return Ok(storage.watch(selection(), parameter("resourceVersion").parse().unwrap_or_default())),
            "LIST" => {
                let metadata = json!({"resourceVersion": storage.revision().to_string()});
                json!({"apiVersion": "v1", "kind": "List", "metadata": metadata, "items": storage.list(&selection())})
            }
            "GET" => storage.get(&place)?,
            "POST" if path.ends_with("/eviction") => {
                storage.delete(&place, &body["deleteOptions"]).map(|_| json!({}))?
            }
            "POST" => storage.create(&place, body)?,
            "PUT" | "PATCH" => storage.update(&place, &body, verb == "PUT")?,
            _ if place.name.is_empty() => storage.delete_all(&selection()),
            _ => storage.delete(&place, &body)?,
        };
        Ok(stream::iter([reply]).boxed())
    }
}
