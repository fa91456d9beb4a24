//! An etcd that knows only its members. The pod with the ordinal N has the address 10.244.0.N.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_runtime::api::Api;

use crate::tenant_client::Connect;

#[derive(Clone)]
pub struct FakeEtcd(pub Arc<Mutex<State>>);

pub struct State {
    /// By ordinal: whether the member is a learner.
    pub members: BTreeMap<u64, bool>,
    /// Such as `add 1`.
    pub changes: Vec<String>,
    /// The member that takes the cluster for unhealthy.
    pub doubter: Option<u64>,
    pub alarms: Value,
    pub db_size: u64,
    /// Compactions and defragmentations.
    pub reclaims: u32,
}

impl Default for FakeEtcd {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(State {
            members: [(0, false)].into(),
            changes: Vec::new(),
            doubter: None,
            alarms: json!([]),
            db_size: 0,
            reclaims: 0,
        })))
    }
}

fn peer_url(ordinal: u64) -> String {
    format!("https://dev-{ordinal}.dev-members.team.svc:2380")
}

impl State {
    fn answer(&mut self, asked: Option<u64>, path: &str, body: &Value) -> (u16, Value) {
        let Some(asked) = asked.filter(|asked| self.members.contains_key(asked)) else { return (503, json!({})) };
        let named = (0..3).find(|one| body.text("ID").parse() == Ok(*one) || body["peerURLs"][0] == peer_url(*one));
        let verb = path.rsplit('/').next().unwrap();
        match (verb, named) {
            ("status", _) => {
                return (
                    200,
                    json!({"header": {"member_id": asked.to_string()}, "leader": "0", "dbSize": self.db_size.to_string(), "dbSizeInUse": self.db_size.to_string()}),
                );
            }
            ("alarm", _) => return (200, json!({"alarms": self.alarms})),
            ("compaction" | "defragment", _) => {
                self.reclaims += 1;
                return (200, json!({}));
            }
            ("list", _) => {
                let entry = |(one, is_learner): (&u64, &bool)| json!({"ID": one.to_string(), "peerURLs": [peer_url(*one)], "isLearner": is_learner});
                return (200, json!({"members": self.members.iter().map(entry).collect::<Vec<_>>()}));
            }
            _ if self.doubter == Some(asked) => return (503, json!({"message": "etcdserver: unhealthy cluster"})),
            ("add", Some(named)) => self.members.insert(named, body.is("isLearner")),
            ("promote", Some(named)) => self.members.insert(named, false),
            ("remove", Some(named)) => self.members.remove(&named),
            _ => panic!("etcd was asked for {path} with {body}"),
        };
        self.changes.push(format!("{verb} {}", named.unwrap()));
        (200, json!({}))
    }
}

impl FakeEtcd {
    pub fn connect(&self) -> Connect {
        let state = self.0.clone();
        Arc::new(move |url, _, _| {
            let (state, asked) = (state.clone(), (0..3).find(|one| url.contains(&format!("10.244.0.{one}:"))));
            Ok(Api::from_client(sublet_testing::client(move |path, body| state.lock().answer(asked, path, &body))))
        })
    }

    pub fn changes(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().changes)
    }
}
