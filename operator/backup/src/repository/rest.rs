//! [restic's REST protocol](https://restic.readthedocs.io/en/stable/100_references.html#rest-backend), version 2, over
//! an object store. The files are where restic itself would put them in a bucket.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use futures::TryStreamExt;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, RANGE};
use http::{Method, StatusCode};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::{Body, Frame};
use object_store::path::Path;
use object_store::{Error, GetOptions, GetRange, ObjectStore, ObjectStoreExt, Result};
use ring::digest;
use serde_json::{Value, json};
use sublet_runtime::server::{self, Request, Response, text};
use tokio::sync::{Mutex, Semaphore};

use crate::objects;
use crate::volumes::Access;

const KINDS: [&str; 5] = ["data", "index", "keys", "locks", "snapshots"];
/// restic's are about 16 MiB.
const LARGEST_FILE: usize = 128 << 20;
/// An upload is held there, to be checked against its name.
const FILES_IN_MEMORY: usize = 5;

pub struct Service {
    store: Arc<dyn ObjectStore>,
    access: Access,
    /// The folder in which each new snapshot is noted.
    markers: String,
    in_memory: Semaphore,
    /// Held while a key or the config is written.
    initialising: Mutex<()>,
}

/// The kind of a file, and its path in the store. A name is a SHA-256, so no URL leads out of the repository.
fn locate(url: &str) -> Option<(&str, Path)> {
    if url == "/config" {
        return Some(("config", "config".into()));
    }
    let (kind, id) = url.strip_prefix('/')?.split_once('/')?;
    let is_id = id.len() == 64 && id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    let path = || if kind == "data" { format!("data/{}/{id}", &id[..2]) } else { format!("{kind}/{id}") };
    (is_id && KINDS.contains(&kind)).then(|| (kind, path().into()))
}

fn may_delete(access: Access, kind: &str) -> bool {
    match access {
        Access::Read => false,
        Access::Append => kind == "locks",
        Access::Prune => ["data", "index", "locks"].contains(&kind),
    }
}

/// `None` is the whole file.
fn range(header: &str) -> Option<GetRange> {
    let (first, last) = header.strip_prefix("bytes=")?.split_once('-')?;
    match (first.parse().ok()?, last.parse::<u64>()) {
        (first, Ok(last)) => Some(GetRange::Bounded(first..last.saturating_add(1))),
        (0, Err(_)) => None,
        (first, Err(_)) => Some(GetRange::Offset(first)),
    }
}

fn with_length(mut response: Response, length: u64) -> Response {
    response.headers_mut().insert(CONTENT_LENGTH, length.into());
    response
}

/// An upload and its SHA-256. Each piece is hashed and copied as it arrives, into one buffer that never grows.
async fn receive(request: Request) -> Option<(Vec<u8>, String)> {
    let length = usize::try_from(request.body().size_hint().lower()).ok().filter(|length| *length <= LARGEST_FILE)?;
    let (mut content, mut hash) = (Vec::with_capacity(length), digest::Context::new(&digest::SHA256));
    let mut pieces = Limited::new(request.into_body(), LARGEST_FILE).into_data_stream();
    while let Some(piece) = pieces.try_next().await.ok()? {
        hash.update(&piece);
        content.extend_from_slice(&piece);
    }
    Some((content, hex::encode(hash.finish())))
}

impl Service {
    pub fn new(store: Arc<dyn ObjectStore>, access: Access, markers: String) -> Self {
        Self { store, access, markers, in_memory: Semaphore::new(FILES_IN_MEMORY), initialising: Mutex::new(()) }
    }

    pub async fn answer(self: Arc<Self>, request: Request) -> Response {
        match Box::pin(self.route(request)).await {
            Ok(response) => response,
            Err(Error::NotFound { .. }) => text(404, ""),
            Err(error) => {
                // restic reports only the code.
                eprintln!("{error}");
                text(if matches!(error, Error::PermissionDenied { .. }) { 403 } else { 502 }, "")
            }
        }
    }

    async fn route(&self, request: Request) -> Result<Response> {
        let (url, method) = (request.uri().path().to_owned(), request.method().clone());
        let Some((kind, path)) = locate(&url) else {
            return match (method, url.trim_matches('/')) {
                (Method::GET, kind) if KINDS.contains(&kind) => self.list(kind).await,
                // It asks for the folders to be created.
                (Method::POST, "") => Ok(text(200, "")),
                _ => Ok(text(404, "")),
            };
        };
        match method {
            Method::HEAD => Ok(with_length(text(200, ""), self.store.head(&path).await?.size)),
            Method::GET => {
                let asked = request.headers().get(RANGE).and_then(|header| range(header.to_str().ok()?));
                self.get(&path, asked).await
            }
            Method::POST if self.access != Access::Read => self.put(kind, &path, request).await,
            Method::DELETE if may_delete(self.access, kind) => self.store.delete(&path).await.map(|()| text(200, "")),
            _ => Ok(text(403, "")),
        }
    }

    async fn list(&self, kind: &str) -> Result<Response> {
        let objects = self.store.list(Some(&kind.into()));
        let files = objects.map_ok(|object| json!({"name": object.location.filename(), "size": object.size}));
        let mut response = server::json(200, &Value::Array(files.try_collect().await?));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/vnd.x.restic.rest.v2"));
        Ok(response)
    }

    async fn get(&self, path: &Path, range: Option<GetRange>) -> Result<Response> {
        let found = match (self.store.get_opts(path, GetOptions::default().with_range(range.clone())).await, &range) {
            (Err(_), Some(range)) => return self.slice(path, range).await,
            (found, _) => found?,
        };
        let length = found.range.end - found.range.start;
        let body = StreamBody::new(found.into_stream().map_ok(Frame::data).map_err(io::Error::other));
        let mut response = Response::new(body.boxed_unsync());
        *response.status_mut() = if range.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
        Ok(with_length(response, length))
    }

    /// Cuts a range out of the whole file. rclone's S3 server answers a range with 200, which `object_store` refuses.
    /// And restic would retry any code but 416 for a quarter of an hour, if the file is truncated.
    async fn slice(&self, path: &Path, range: &GetRange) -> Result<Response> {
        let _permit = self.in_memory.acquire().await;
        let file = self.store.get(path).await?.bytes().await?;
        let part = range.as_range(file.len() as u64).ok().and_then(|Range { start, end }| {
            Some(file.slice(usize::try_from(start).ok()?..usize::try_from(end).ok()?))
        });
        Ok(part.map_or_else(|| text(416, ""), |part| text(206, part)))
    }

    /// A file is named after its content, so none can be replaced with another.
    async fn put(&self, kind: &str, path: &Path, request: Request) -> Result<Response> {
        let _permit = self.in_memory.acquire().await;
        let Some((content, id)) = receive(request).await else { return Ok(text(400, "")) };
        if kind != "config" && path.filename() != Some(id.as_str()) {
            return Ok(text(400, ""));
        } else if ["config", "keys"].contains(&kind) {
            return self.initialise(kind, path, content).await;
        } else if kind == "snapshots" {
            self.store.put(&format!("{}/{id}", self.markers).into(), "".into()).await?;
        }
        self.store.put(path, content.into()).await.map(|_| text(200, ""))
    }

    /// `restic init` writes a key, and then the config. Several may run at once, and no key but its own would open the
    /// config, so only the first is taken.
    async fn initialise(&self, kind: &str, path: &Path, content: Vec<u8>) -> Result<Response> {
        let _alone = self.initialising.lock().await;
        let keys = objects::list(&*self.store, "keys").await?;
        let is_second_key = kind == "keys" && keys.iter().any(|key| key.location != *path);
        if is_second_key || objects::exists(&*self.store, "config").await? {
            return Ok(text(403, ""));
        }
        self.store.put(path, content.into()).await.map(|_| text(200, ""))
    }
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;
    use sha2::{Digest, Sha256};
    use tokio::net::TcpListener;
    use tokio_util::sync::CancellationToken;

    use super::*;

    /// The code of each request in turn.
    async fn codes(store: &Arc<InMemory>, access: Access, requests: &[(&str, &str, &str)]) -> Vec<u16> {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, mut codes) = (listener.local_addr().unwrap(), Vec::new());
        let service = Arc::new(Service::new(store.clone(), access, "sublet/file".into()));
        let handler = move |request| service.clone().answer(request);
        tokio::spawn(server::serve(listener, None, CancellationToken::new(), handler));
        for (method, url, body) in requests {
            let (mut stream, mut reply) = (tokio::net::TcpStream::connect(address).await.unwrap(), String::new());
            let head = format!("{method} {url} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}", body.len());
            stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await.unwrap();
            stream.read_to_string(&mut reply).await.unwrap();
            codes.push(reply[9..12].parse().unwrap());
        }
        codes
    }

    #[tokio::test]
    async fn a_backup_cannot_remove_or_replace_anything_and_a_restore_cannot_write() {
        let (store, id) = (Arc::new(InMemory::new()), hex::encode(Sha256::digest("x")));
        let [pack, key, snapshot] = ["data", "keys", "snapshots"].map(|kind| format!("/{kind}/{id}"));
        let adding = [("POST", "/config", "x"), ("POST", &*pack, "x"), ("POST", &*snapshot, "x")];
        assert_eq!(codes(&store, Access::Read, &adding).await, [403; 3]);
        assert_eq!(codes(&store, Access::Append, &adding).await, [200; 3]);
        assert!(store.head(&format!("sublet/file/{id}").into()).await.is_ok());
        let harming = [("POST", "/config", "y"), ("POST", &*key, "x"), ("POST", &*pack, "y"), ("DELETE", &*pack, "")];
        assert_eq!(codes(&store, Access::Append, &harming).await, [403, 403, 400, 403]);
        let pruning = [("DELETE", &*snapshot, ""), ("GET", &*pack, ""), ("DELETE", &*pack, ""), ("GET", &*pack, "")];
        assert_eq!(codes(&store, Access::Prune, &pruning).await, [403, 200, 200, 404]);
    }

    #[tokio::test]
    async fn of_two_pods_that_initialise_a_repository_only_the_first_stores_its_key() {
        let [first, second] = ["x", "y"].map(|content| format!("/keys/{}", hex::encode(Sha256::digest(content))));
        let both = [("POST", &*first, "x"), ("POST", &*second, "y"), ("POST", &*first, "x"), ("POST", "/config", "x")];
        assert_eq!(codes(&Arc::new(InMemory::new()), Access::Append, &both).await, [200, 403, 200, 200]);
    }

    #[test]
    fn only_restics_own_files_have_a_path() {
        let id = "ab".repeat(32);
        assert_eq!(locate(&format!("/data/{id}")).unwrap().1.as_ref(), format!("data/ab/{id}"));
        for url in [format!("/sublet/{id}"), format!("/../{id}"), "/data/../config".into(), "/keys/".into()] {
            assert!(locate(&url).is_none(), "{url}");
        }
    }
}
