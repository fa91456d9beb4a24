//! Reads and writes the keys below a prefix. Callers see each key without the prefix and its slash.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Client, Error, Header, Result, TIMEOUT, range};

const BULK_TIMEOUT: Duration = Duration::from_secs(30);
/// Several times the largest value that etcd accepts by default.
const PAGE_LIMIT: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

pub struct Page {
    /// In the order of their keys. Those that have a lease are left out.
    pub entries: Vec<Entry>,
    /// The revision that it was read at.
    pub revision: String,
    /// The key that the next page begins at, unless this is the last.
    pub next: Option<Vec<u8>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct KeyValue {
    key: String,
    value: String,
    lease: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Range {
    header: Header,
    kvs: Vec<KeyValue>,
    more: bool,
    count: Option<String>,
}

fn encode_key(prefix: &str, key: &[u8]) -> String {
    BASE64_STANDARD.encode([prefix.as_bytes(), b"/".as_slice(), key].concat())
}

fn decode(text: &str) -> Result<Vec<u8>> {
    BASE64_STANDARD.decode(text).map_err(|error| Error::BadReply(error.to_string()))
}

impl Client {
    /// At most `limit` keys, beginning at `from`. With no `revision`, they are read at the current one.
    pub async fn page(&self, prefix: &str, from: &[u8], revision: Option<&str>, limit: usize) -> Result<Page> {
        let mut request = range(prefix);
        request["key"] = json!(encode_key(prefix, from));
        request["limit"] = json!(limit.to_string());
        request["revision"] = json!(revision.unwrap_or("0"));
        let reply: Range = self.call_within("kv/range", request, BULK_TIMEOUT, PAGE_LIMIT).await?;
        // The header has the current revision, whichever was asked for.
        let revision = revision.map_or(reply.header.revision, str::to_owned);
        let (mut page, start) = (Page { entries: Vec::new(), revision, next: None }, format!("{prefix}/"));
        for found in reply.kvs {
            let whole = decode(&found.key)?;
            let key = whole.strip_prefix(start.as_bytes());
            let key = key.ok_or_else(|| Error::BadReply("it has a key of another prefix".into()))?;
            page.next = reply.more.then(|| [key, b"\0".as_slice()].concat());
            if matches!(found.lease.as_str(), "" | "0") {
                page.entries.push(Entry { key: key.to_vec(), value: decode(&found.value)? });
            }
        }
        Ok(page)
    }

    pub async fn count(&self, prefix: &str) -> Result<usize> {
        let mut request = range(prefix);
        request["count_only"] = json!(true);
        let reply: Range = self.call("kv/range", request, TIMEOUT).await?;
        reply.count.as_deref().unwrap_or("0").parse().map_err(|_| Error::BadReply("its count is no number".into()))
    }

    /// In one transaction, which etcd limits to 128 operations and 1.5 MiB by default.
    pub async fn put_all(&self, prefix: &str, entries: &[Entry]) -> Result<()> {
        let put = |Entry { key, value }: &Entry| json!({"request_put": {"key": encode_key(prefix, key), "value": BASE64_STANDARD.encode(value)}});
        let puts: Vec<Value> = entries.iter().map(put).collect();
        self.call::<IgnoredAny>("kv/txn", json!({"success": puts}), BULK_TIMEOUT).await.map(drop)
    }
}
