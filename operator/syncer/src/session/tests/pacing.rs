//! A whole syncer with more new pods than the host's scheduler has answered.

use sublet_core::resource::{POD, SERVICE_ACCOUNT};

use super::*;
use crate::session::tests::stories::Change;

/// Much less than a copy takes to stall.
const BRIEFLY: Duration = Duration::from_millis(100);

async fn with_pods(count: u32) -> Session {
    let settings = stories::settings();
    let (tenant, host, id) = (FakeApi::default(), FakeApi::default(), settings.id.to_string());
    for change in stories::scenery() {
        if let Change::Create(side, address, fields) = change {
            let api = if side == Side::Tenant { &tenant } else { &host };
            api.put(&address, fields(0));
        }
    }
    tenant.put(&SERVICE_ACCOUNT.at("default", "default"), json!({}));
    let mut session = Session { tenant, host, id, settings, running: None };
    session.start_syncer();
    session.add_service("web");
    session.until(|session| session.has_copy("web")).await;
    for number in 0..count {
        add_pod(&session, &format!("pod-{number}"), 0);
    }
    sleep(BRIEFLY).await;
    session
}

fn add_pod(session: &Session, name: &str, priority: i64) {
    let spec = json!({
        "schedulerName": "default-scheduler",
        "serviceAccountName": "default",
        "dnsPolicy": "ClusterFirst",
        "priority": priority,
        "containers": [{"name": "main", "image": "app"}],
    });
    session.tenant.put(&POD.at("shop", name), json!({"spec": spec}));
}

/// Returns the names of the pods whose copies it has answered.
async fn schedule(session: &Session) -> Vec<String> {
    let mut names = Vec::new();
    for copy in session.host.list(POD).iter().filter(|copy| copy.condition("PodScheduled").is_none()) {
        let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        session.host.put(&POD.of(copy), json!({"status": {"conditions": [condition]}}));
        names.extend(copy.annotation(names::NAME).map(str::to_owned));
    }
    sleep(BRIEFLY).await;
    names
}

fn told_to_wait(session: &Session) -> usize {
    session.tenant.list(EVENT).iter().filter(|event| event["reason"] == "WaitingForScheduler").count()
}

#[tokio::test(start_paused = true)]
async fn held_pods_follow_the_schedulers_answers_by_priority_and_hold_up_nothing_else() {
    let session = with_pods(30).await;
    add_pod(&session, "urgent", 100);
    session.add_service("next");
    session.tenant.remove(&POD.at("shop", "pod-20"));
    sleep(BRIEFLY).await;
    assert!(session.has_copy("next"));
    assert_eq!(schedule(&session).await.len(), 2);
    assert!(schedule(&session).await.contains(&"urgent".to_owned()));
    for _ in 0..13 {
        schedule(&session).await;
    }
    assert_eq!((session.host.list(POD).len(), told_to_wait(&session)), (30, 0));
}

#[tokio::test(start_paused = true)]
async fn without_a_scheduler_held_pods_say_why_and_all_reach_the_host_across_a_restart() {
    let mut session = with_pods(80).await;
    sleep(Duration::from_secs(20)).await;
    assert_eq!(told_to_wait(&session), 0);
    session.until(|session| told_to_wait(session) > 0).await;
    session.start_syncer();
    session.until(|session| session.host.list(POD).len() == 80).await;
}

#[tokio::test(start_paused = true)]
async fn pods_that_the_host_refuses_keep_no_place() {
    let session = with_pods(0).await;
    session.host.refuse("POST", &POD.path(&session.id), 403, "exceeded quota");
    for number in 0..10 {
        add_pod(&session, &format!("pod-{number}"), 0);
    }
    sleep(BRIEFLY).await;
    assert_eq!(session.tenant.list(EVENT).iter().filter(|event| event["reason"] == "HostRefused").count(), 10);
}
