//! A client of etcd's JSON gateway, which writes 64-bit numbers as strings.

mod keys;
mod snapshot;

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Request;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
pub use keys::{Entry, Page};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
pub use snapshot::Snapshot;
use sublet_core::json::Json;

use crate::api::{self, Api};

const TIMEOUT: Duration = Duration::from_secs(5);
/// For what rewrites the database.
const LONG_TIMEOUT: Duration = Duration::from_mins(2);
const REPLY_LIMIT: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The member does not believe that a quorum would survive the change.
    #[error("etcdserver: unhealthy cluster")]
    Unhealthy,
    #[error("{0}")]
    NotFound(String),
    #[error("the revision has been compacted")]
    Compacted,
    #[error("{0}")]
    Api(api::Error),
    #[error("etcd's reply cannot be used: {0}")]
    BadReply(String),
}

pub type Result<T> = std::result::Result<T, Error>;

/// etcd has one status code for most refusals, so only their messages tell them apart.
impl From<api::Error> for Error {
    fn from(error: api::Error) -> Self {
        match error.to_string() {
            words if words.contains("unhealthy cluster") => Self::Unhealthy,
            words if words.contains("name not found") => Self::NotFound(words),
            words if words.contains("has been compacted") => Self::Compacted,
            _ => Self::Api(error),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Header {
    pub member_id: String,
    pub revision: String,
}

/// The status that a member reports.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub header: Header,
    pub leader: Option<String>,
    pub db_size: String,
    pub db_size_in_use: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Member {
    #[serde(rename = "ID")]
    pub id: String,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    pub is_learner: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Alarm {
    #[serde(rename = "memberID")]
    pub member_id: Option<String>,
    pub alarm: String,
}

/// The lists that replies hold. etcd leaves out an empty one.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Lists {
    members: Vec<Member>,
    alarms: Vec<Alarm>,
    perm: Vec<Value>,
    roles: Vec<String>,
}

pub struct Client {
    api: Api,
    token: Option<String>,
}

/// The keys below a prefix. `0` follows `/`, so a longer name's are not among them.
fn range(prefix: &str) -> Value {
    let [key, end] = ['/', '0'].map(|last| BASE64_STANDARD.encode(format!("{prefix}{last}")));
    json!({"key": key, "range_end": end})
}

fn ignore_not_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::NotFound(_)) => Ok(None),
        result => result.map(Some),
    }
}

impl Client {
    pub fn new(api: Api) -> Self {
        Self { api, token: None }
    }

    async fn call<T: DeserializeOwned>(&self, path: &str, body: Value, timeout: Duration) -> Result<T> {
        self.call_within(path, body, timeout, REPLY_LIMIT).await
    }

    async fn call_within<T: DeserializeOwned>(
        &self,
        path: &str,
        body: Value,
        timeout: Duration,
        reply_limit: usize,
    ) -> Result<T> {
        let mut request = Request::post(format!("/v3/{path}")).header(CONTENT_TYPE, "application/json");
        if let Some(token) = &self.token {
            request = request.header(AUTHORIZATION, token.as_str());
        }
        let api = self.api.clone().with_limits(timeout, reply_limit);
        let reply = api.exchange(request.body(body.to_string().into_bytes())).await?;
        serde_json::from_value(reply).map_err(|error| Error::BadReply(error.to_string()))
    }

    async fn send(&self, path: &str, body: Value) -> Result<()> {
        self.call::<IgnoredAny>(path, body, TIMEOUT).await.map(drop)
    }

    async fn lists(&self, path: &str, body: Value) -> Result<Lists> {
        self.call(path, body, TIMEOUT).await
    }

    pub async fn status(&self) -> Result<Status> {
        self.call("maintenance/status", json!({}), TIMEOUT).await
    }

    /// As a quorum confirms them.
    pub async fn members(&self) -> Result<Vec<Member>> {
        Ok(self.lists("cluster/member/list", json!({"linearizable": true})).await?.members)
    }

    pub async fn add_learner(&self, peer_url: &str) -> Result<()> {
        self.send("cluster/member/add", json!({"peerURLs": [peer_url], "isLearner": true})).await
    }

    pub async fn promote(&self, id: &str) -> Result<()> {
        self.send("cluster/member/promote", json!({"ID": id})).await
    }

    pub async fn remove(&self, id: &str) -> Result<()> {
        self.send("cluster/member/remove", json!({"ID": id})).await
    }

    pub async fn move_leader(&self, id: &str) -> Result<()> {
        self.send("maintenance/transfer-leadership", json!({"targetID": id})).await
    }

    pub async fn alarms(&self) -> Result<Vec<Alarm>> {
        Ok(self.lists("maintenance/alarm", json!({"action": "GET"})).await?.alarms)
    }

    pub async fn disarm(&self, Alarm { member_id, alarm }: &Alarm) -> Result<()> {
        self.send("maintenance/alarm", json!({"action": "DEACTIVATE", "memberID": member_id, "alarm": alarm})).await
    }

    pub async fn compact(&self, revision: &str) -> Result<()> {
        let request = json!({"revision": revision, "physical": true});
        match self.call::<IgnoredAny>("kv/compaction", request, LONG_TIMEOUT).await {
            Err(Error::Compacted) => Ok(()),
            result => result.map(drop),
        }
    }

    pub async fn defragment(&self) -> Result<()> {
        self.call::<IgnoredAny>("maintenance/defragment", json!({}), LONG_TIMEOUT).await.map(drop)
    }

    pub async fn snapshot(&self) -> Result<Snapshot> {
        let reply = self.api.send(Request::post("/v3/maintenance/snapshot").body(b"{}".to_vec())).await?;
        let code = reply.status();
        if !code.is_success() {
            let status = json!({"message": format!("etcd refuses a snapshot: {code}")});
            return Err(Error::Api(api::Error::Refused { code: code.as_u16(), status }));
        }
        Ok(Snapshot::new(reply.into_body()))
    }

    /// An etcd with authentication off refuses this.
    pub async fn authenticate(&mut self, name: &str, password: &str) -> Result<()> {
        self.token = None;
        let reply: Value =
            self.call("auth/authenticate", json!({"name": name, "password": password}), TIMEOUT * 2).await?;
        let token = reply["token"].as_str().ok_or_else(|| Error::BadReply("it has no token".into()))?;
        self.token = Some(token.to_owned());
        Ok(())
    }

    /// Makes a user with no password, and a role of the same name for the keys below `prefix`. It reads before it
    /// writes, because any change of rights can fail other users' requests that are under way.
    pub async fn ensure_user(&self, user: &str, prefix: &str) -> Result<()> {
        let mut permission = range(prefix);
        permission.set("permType", "READWRITE");
        let role = ignore_not_found(self.lists("auth/role/get", json!({"role": user})).await)?;
        if role.is_none() {
            self.send("auth/role/add", json!({"name": user})).await?;
        }
        if !role.is_some_and(|role| role.perm.contains(&permission)) {
            self.send("auth/role/grant", json!({"name": user, "perm": permission})).await?;
        }
        let existing = ignore_not_found(self.lists("auth/user/get", json!({"name": user})).await)?;
        if existing.is_none() {
            self.send("auth/user/add", json!({"name": user, "options": {"no_password": true}})).await?;
        }
        if !existing.is_some_and(|existing| existing.roles.iter().any(|role| role == user)) {
            self.send("auth/user/grant", json!({"user": user, "role": user})).await?;
        }
        Ok(())
    }

    /// Makes a user with this password and an existing role. It too reads before it writes.
    pub async fn ensure_password_user(&self, user: &str, password: &str, role: &str) -> Result<()> {
        let login = json!({"name": user, "password": password});
        let existing = ignore_not_found(self.lists("auth/user/get", json!({"name": user})).await)?;
        if existing.is_none() {
            self.send("auth/user/add", login).await?;
        } else if let Err(error) = self.send("auth/authenticate", login.clone()).await {
            if !error.to_string().contains("authentication failed") {
                return Err(error);
            }
            self.send("auth/user/changepw", login).await?;
        }
        if !existing.is_some_and(|existing| existing.roles.iter().any(|granted| granted == role)) {
            self.send("auth/user/grant", json!({"user": user, "role": role})).await?;
        }
        Ok(())
    }

    /// With the role of its name, if there is one.
    pub async fn delete_user(&self, user: &str) -> Result<()> {
        ignore_not_found(self.send("auth/user/delete", json!({"name": user})).await)?;
        ignore_not_found(self.send("auth/role/delete", json!({"role": user})).await).map(drop)
    }

    pub async fn delete_prefix(&self, prefix: &str) -> Result<()> {
        self.call::<IgnoredAny>("kv/deleterange", range(prefix), LONG_TIMEOUT).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_holds_its_own_keys_and_not_those_of_a_longer_name() {
        let range = range("/sublet/a");
        let [from, to] = ["key", "range_end"].map(|field| BASE64_STANDARD.decode(range.text(field)).unwrap());
        let holds = |key: &str| (from.as_slice()..to.as_slice()).contains(&key.as_bytes());
        assert!(holds("/sublet/a/pods/x"));
        assert_eq!(["/sublet/a-b/x", "/sublet/a0/x", "/sublet/ab/x"].map(holds), [false; 3]);
    }
}
