mod absence;
mod pacing;
mod stories;

use serde_json::{Value, json};
use sublet_core::kinds::ROUTES;
use sublet_core::names::TenantId;
use sublet_core::resource::{DEFINITION, EVENT, Key, PDB, PVC, STORAGE_CLASS};
use sublet_core::settings::Settings;
use sublet_runtime::api::Api;
use sublet_testing::FakeApi;
use tokio_util::task::AbortOnDropHandle;

use super::*;

struct Session {
    tenant: FakeApi,
    host: FakeApi,
    id: String,
    settings: Settings,
    running: Option<AbortOnDropHandle<()>>,
}

impl Session {
    async fn start(settings: Settings) -> Self {
        let (tenant, host, id) = (FakeApi::default(), FakeApi::default(), TenantId::of(&Key::new("team", "dev")));
        tenant.put(&NAMESPACE.at("", "kube-system"), json!({"metadata": {"uid": "first"}}));
        host.put(&CONFIG_MAP.at(id.as_str(), names::REPORT), json!({}));
        let settings = Settings { id: id.clone(), api_address: "10.96.0.7".into(), ..settings };
        let mut session = Self { tenant, host, id: id.to_string(), settings, running: None };
        session.start_syncer();
        session.add_service("web");
        session.until(|session| session.has_copy("web") && session.report().problem.is_none()).await;
        session
    }

    fn start_syncer(&mut self) {
        let [tenant, host] = [&self.tenant, &self.host].map(|side| Api::from_client(side.client()));
        let link = Link::new(self.settings.clone(), tenant, host, false);
        let session = async move { Box::pin(run(&link, "syncer", false)).await };
        self.running = Some(AbortOnDropHandle::new(tokio::spawn(session)));
    }

    fn add_service(&self, name: &str) {
        let spec = json!({"type": "ClusterIP", "clusterIP": "None", "selector": {"app": name}});
        self.tenant.put(&SERVICE.at("shop", name), json!({"spec": spec}));
    }

    fn has_copy(&self, name: &str) -> bool {
        self.host.get(&SERVICE.at(&self.id, HostName::of(&Key::new("shop", name)).as_str())).is_some()
    }

    fn report(&self) -> Report {
        self.host.get(&CONFIG_MAP.at(&self.id, names::REPORT)).as_ref().and_then(Report::read).unwrap_or_default()
    }

    fn has_problem(&self, reason: Reason) -> bool {
        self.report().problem.is_some_and(|problem| problem.reason == reason)
    }

    /// The clock is paused, so this takes no time.
    async fn until(&self, is_done: impl Fn(&Self) -> bool) {
        let wait = async {
            while !is_done(self) {
                sleep(Duration::from_millis(100)).await;
            }
        };
        assert!(timeout(Duration::from_mins(1), wait).await.is_ok(), "it stays at {:?}", self.report());
    }

    /// As if etcd had started empty. No watch reports that.
    fn replace_etcd(&self) {
        self.tenant.refuse("GET", "/", 503, "restarting");
        self.tenant.end_watches();
        self.tenant.remove(&SERVICE.at("shop", "web"));
        self.tenant.put(&NAMESPACE.at("", "kube-system"), json!({"metadata": {"uid": "second"}}));
        self.tenant.allow_all();
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_the_tenants_api_is_reported_and_what_was_missed_is_synced() {
    let session = Session::start(Settings::default()).await;
    assert_eq!((session.report().store.as_str(), session.report().pod.as_str()), ("first", "syncer"));
    session.tenant.refuse("GET", "/", 503, "restarting");
    session.tenant.end_watches();
    session.tenant.remove(&SERVICE.at("shop", "web"));
    session.until(|session| session.has_problem(Reason::TenantUnreachable)).await;
    assert!(session.has_copy("web"));
    session.tenant.allow_all();
    session.until(|session| !session.has_copy("web") && session.report().problem.is_none()).await;
}

#[tokio::test(start_paused = true)]
async fn changes_count_as_missed_only_if_the_syncer_stopped_before_the_tenants_api() {
    for stops_first in [true, false] {
        let mut session = Session::start(Settings::default()).await;
        if stops_first {
            session.running = None;
        }
        session.tenant.refuse("GET", "/", 503, "restarting");
        session.tenant.end_watches();
        if stops_first {
            session.start_syncer();
        }
        session.until(|session| session.has_problem(Reason::TenantUnreachable)).await;
        assert_eq!(session.report().missed_changes, stops_first);
        session.tenant.allow_all();
        session.until(|session| session.report().problem.is_none()).await;
        assert!(!session.report().missed_changes);
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_deleted_for_an_etcd_that_is_not_the_one_the_copies_came_from() {
    let session = Session::start(Settings::default()).await;
    session.replace_etcd();
    session.until(|session| session.has_problem(Reason::StoreChanged)).await;
    sleep(Duration::from_mins(1)).await;
    assert!(session.has_copy("web") && session.report().store == "first");
}

#[tokio::test(start_paused = true)]
async fn a_new_etcd_is_followed_if_it_is_ephemeral_or_accepted() {
    let accepted = Settings { accepted_store: Some("second".into()), ..Settings::default() };
    for settings in [accepted, Settings { ephemeral: true, ..Settings::default() }] {
        let (is_reset, session) = (settings.ephemeral, Session::start(settings).await);
        session.replace_etcd();
        session.until(|session| !session.has_copy("web") && session.report().store == "second").await;
        assert_eq!(session.report().store_reset_at.is_some(), is_reset);
    }
}

#[tokio::test(start_paused = true)]
async fn an_object_that_cannot_be_parsed_gets_an_event_and_stops_no_other() {
    let session = Session::start(Settings::default()).await;
    let nested = (0..140).fold(Value::Null, |inner, _| json!([inner]));
    session.tenant.put(&PDB.at("shop", "deep"), json!({"spec": {"selector": nested}}));
    session.tenant.put(&DEFINITION.at("", "deep.example.com"), json!({"spec": {"versions": nested}}));
    session.add_service("next");
    let is_told =
        |event: &Value| event.text("involvedObject.name") == "deep" && event.text("message").contains("nested");
    session.until(|session| session.has_copy("next") && session.tenant.list(EVENT).iter().any(is_told)).await;
    assert_eq!(session.report().problem, None);
}

#[tokio::test(start_paused = true)]
async fn routes_that_came_and_went_while_the_syncer_was_away_are_followed() {
    let gateways = serde_json::from_value(json!([{"namespace": "edge", "name": "public"}])).unwrap();
    let mut session = Session::start(Settings { gateways, ..Settings::default() }).await;
    let crd = json!({"spec": {"versions": [{"name": "v1", "served": true}]}});
    session.host.put(&DEFINITION.at("", "httproutes.gateway.networking.k8s.io"), crd);
    let route = json!({"spec": {"parentRefs": [{"namespace": "edge", "name": "public"}]}});
    let is_copied = |session: &Session, name: &str| {
        json!(session.host.list(ROUTES[0]))
            .each("[].metadata.annotations")
            .iter()
            .map(|all| &all[names::NAME])
            .eq([name])
    };
    session.tenant.put(&ROUTES[0].at("shop", "old"), route.clone());
    session.until(|session| is_copied(session, "old")).await;

    session.running = None;
    session.tenant.remove(&ROUTES[0].at("shop", "old"));
    session.tenant.put(&ROUTES[0].at("shop", "new"), route);
    session.start_syncer();
    session.until(|session| is_copied(session, "new")).await;
}

#[tokio::test(start_paused = true)]
async fn a_lost_pvc_is_reported_until_it_is_deleted() {
    let (session, address) = (Session::start(Settings::default()).await, PVC.at("shop", "data"));
    let metadata = json!({"annotations": {"pv.kubernetes.io/bind-completed": "yes"}});
    session.tenant.put(&address, json!({"metadata": metadata, "spec": {"volumeName": "pv1"}}));
    session.until(|session| session.report().lost_claims == ["shop/data"]).await;
    session.tenant.remove(&address);
    session.until(|session| session.report().lost_claims.is_empty()).await;
}

#[tokio::test(start_paused = true)]
async fn only_what_the_tenant_did_to_a_mirror_gives_it_an_event() {
    let (session, address) = (Session::start(Settings::default()).await, STORAGE_CLASS.at("", "fast"));
    let has_policy = |session: &Session, policy: &str| {
        session.tenant.get(&address).is_some_and(|class| class["reclaimPolicy"] == policy)
    };
    let reverted =
        |session: &Session| session.tenant.list(EVENT).iter().filter(|one| one["reason"] == "Reverted").count();
    for policy in ["Delete", "Retain"] {
        session.host.put(&address, json!({"reclaimPolicy": policy}));
        session.until(|session| has_policy(session, policy)).await;
    }
    assert_eq!(reverted(&session), 0);
    session.tenant.put(&address, json!({"reclaimPolicy": "Delete"}));
    session.until(|session| has_policy(session, "Retain") && reverted(session) == 1).await;
    session.tenant.remove(&address);
    session.until(|session| has_policy(session, "Retain") && reverted(session) == 2).await;
}
