use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_runtime::api::Api;

use super::*;

type Keys = BTreeMap<String, String>;

/// An etcd whose keys have a lease if they are Events'.
#[derive(Default)]
struct Etcd {
    /// By revision, from 1.
    history: Vec<Keys>,
    /// Whether the next read of an earlier revision finds it compacted.
    compacts: bool,
    /// The number of the transaction before which the token expires.
    expires_at: Option<usize>,
    /// The operations and the bytes of each.
    transactions: Vec<(usize, usize)>,
}

fn text(body: &Value, path: &str) -> String {
    String::from_utf8(BASE64_STANDARD.decode(body.text(path)).unwrap()).unwrap()
}

impl Etcd {
    fn now(&self) -> Keys {
        self.history.last().unwrap().clone()
    }

    fn answer(&mut self, path: &str, body: &Value) -> (u16, Value) {
        let (mut keys, range) = (self.now(), text(body, "key")..text(body, "range_end"));
        let reply = match path.rsplit('/').next().unwrap() {
            "authenticate" => json!({"token": "t"}),
            "range" if body.is("count_only") => json!({"count": keys.range(range).count().to_string()}),
            "range" => {
                let [asked, limit] = ["revision", "limit"].map(|field| body.text(field).parse::<usize>().unwrap());
                if asked > 0 && std::mem::take(&mut self.compacts) {
                    return (400, json!({"message": "etcdserver: mvcc: required revision has been compacted"}));
                }
                let read = &self.history[if asked > 0 { asked } else { self.history.len() } - 1];
                let entry = |(key, value): (&String, &String)| {
                    let lease = if key.contains("/events/") { "7" } else { "0" };
                    json!({"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(value), "lease": lease})
                };
                let kvs: Vec<Value> = read.range(range.clone()).take(limit).map(entry).collect();
                // The tenant goes on writing.
                keys.insert("/sublet/a/z".into(), self.history.len().to_string());
                let header = json!({"revision": self.history.len().to_string()});
                json!({"header": header, "kvs": kvs, "more": read.range(range).count() > limit})
            }
            "deleterange" => {
                keys.retain(|key, _| !range.contains(key));
                json!({})
            }
            _ if self.expires_at == Some(self.transactions.len()) => {
                self.expires_at = None;
                return (401, json!({"message": "etcdserver: invalid auth token"}));
            }
            _ => {
                let puts = body.items("success");
                self.transactions.push((puts.len(), body.to_string().len()));
                keys.extend(puts.iter().map(|put| (text(put, "request_put.key"), text(put, "request_put.value"))));
                json!({})
            }
        };
        self.history.push(keys);
        (200, reply)
    }
}

fn etcd() -> Arc<Mutex<Etcd>> {
    let mut keys: Keys = (0..300).map(|index| (format!("/sublet/a/pods/{index:03}"), format!("pod {index}"))).collect();
    keys.extend((0..300).map(|index| (format!("/sublet/a/events/{index}"), String::new())));
    keys.extend(["/sublet/a-b/x", "/sublet/b/stale", "/sublet/b0/x"].map(|key| (key.to_owned(), "other".to_owned())));
    Arc::new(Mutex::new(Etcd { history: vec![keys], ..Etcd::default() }))
}

fn prefix(tenant: &str) -> Prefix {
    Prefix { endpoints: Vec::new(), prefix: format!("/sublet/{tenant}"), user: tenant.into() }
}

async fn open<'a>(etcd: &Arc<Mutex<Etcd>>, prefix: &'a Prefix) -> Session<'a> {
    let etcd = etcd.clone();
    let api = Api::from_client(sublet_testing::client(move |path, body| etcd.lock().unwrap().answer(path, &body)));
    Session::open(prefix, "word".into(), vec![Client::new(api)]).await.unwrap()
}

fn scratch(name: &str) -> PathBuf {
    std::env::temp_dir().join(format!("sublet-keys-{name}-{}", std::process::id()))
}

#[tokio::test]
async fn a_clone_gets_the_keys_of_one_revision_without_leases_and_no_other_prefix_changes() {
    let (etcd, path, [source, clone]) = (etcd(), scratch("clone"), ["a", "b"].map(prefix));
    assert_eq!(open(&etcd, &source).await.export(&path).await.unwrap(), 300);

    let mut wanted = etcd.lock().unwrap().now();
    wanted.remove("/sublet/b/stale");
    wanted.extend((0..300).map(|index| (format!("/sublet/b/pods/{index:03}"), format!("pod {index}"))));
    etcd.lock().unwrap().expires_at = Some(2);
    for _ in 0..2 {
        open(&etcd, &clone).await.import(&path).await.unwrap();
        assert_eq!(etcd.lock().unwrap().now(), wanted);
    }
    assert!(etcd.lock().unwrap().transactions.iter().all(|(operations, _)| *operations <= 128));
    fs::remove_file(&path).unwrap();
}

#[tokio::test]
async fn a_read_whose_revision_is_compacted_begins_again() {
    let (etcd, path, source) = (etcd(), scratch("compacted"), prefix("a"));
    etcd.lock().unwrap().compacts = true;
    // With the key that was written during the first read.
    assert_eq!(open(&etcd, &source).await.export(&path).await.unwrap(), 301);
    assert_eq!(check(&path).unwrap(), 301);
    fs::remove_file(&path).unwrap();
}

#[tokio::test]
async fn large_values_are_spread_over_transactions() {
    let (etcd, path, target) = (etcd(), scratch("large"), prefix("b"));
    let value = BASE64_STANDARD.encode("x".repeat(600 << 10));
    let lines = ["a", "b", "c"].map(|key| json!({"key": BASE64_STANDARD.encode(key), "value": value}).to_string());
    fs::write(&path, lines.join("\n")).unwrap();
    open(&etcd, &target).await.import(&path).await.unwrap();
    assert!(etcd.lock().unwrap().transactions.iter().all(|(_, bytes)| *bytes < 1 << 20));
    fs::remove_file(&path).unwrap();
}

#[tokio::test]
async fn a_file_that_cannot_be_written_whole_deletes_nothing() {
    let (etcd, path, target) = (etcd(), scratch("malformed"), prefix("a"));
    let (before, line) = (etcd.lock().unwrap().now(), r#"{"key":"YQ==","value":""}"#);
    for content in [String::new(), format!("{line}\n{line}\n"), format!("{line}\na snapshot\n")] {
        fs::write(&path, content).unwrap();
        assert!(open(&etcd, &target).await.import(&path).await.unwrap_err().is::<Invalid>());
        assert_eq!(etcd.lock().unwrap().now(), before);
    }
    fs::remove_file(&path).unwrap();
}
