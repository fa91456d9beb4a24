use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use sublet_core::json::Json;
use sublet_core::resource::{PDB, POD, PVC};
use sublet_runtime::api::Api;
use sublet_testing::settle;

use super::host::Host;
use crate::controller::Controller;

pub async fn replicated() -> Host {
    let mut host = Host::running(json!({}), json!({})).await;
    host.edit(json!({"controlPlane": {"replicas": 3}}));
    host.run_until("HighlyAvailable", "Ready").await;
    host.step_until(|host| host.etcd.0.lock().members.values().filter(|is_learner| !**is_learner).count() == 3).await;
    host
}

async fn shrink(host: &mut Host) {
    host.edit(json!({"controlPlane": {"replicas": 1}}));
    host.step_until(|host| host.api.list(PVC).len() == 1 && host.api.list(PDB).is_empty()).await;
}

#[tokio::test(start_paused = true)]
async fn members_join_one_at_a_time_as_learners_and_leave_before_their_volumes() {
    let mut host = replicated().await;
    assert_eq!(host.etcd.changes(), ["add 1", "promote 1", "add 2", "promote 2"]);
    assert_eq!((host.replicas(), host.api.list(PDB).len()), ([3, 2], 2));
    shrink(&mut host).await;
    assert_eq!(host.etcd.changes(), ["remove 2", "remove 1"]);
    assert_eq!(host.replicas(), [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_change_that_the_leader_refuses_is_asked_of_another_voter() {
    let mut host = replicated().await;
    host.etcd.0.lock().doubter = Some(0);
    shrink(&mut host).await;
    assert_eq!(host.etcd.0.lock().members.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_etcd_that_hangs_holds_up_no_reconcile_and_its_task_ends_with_the_lease() {
    let (mut host, waiting) = (Host::running(json!({}), json!({})).await, Arc::new(()));
    let held = Arc::downgrade(&waiting);
    let connect = move |_: &str, _: &str, _: &_| Ok(Api::from_client(sublet_testing::silent_client(held.upgrade())));
    host.controller = Controller::new(host.controller.applier.clone(), Arc::new(connect), host.now);
    host.now += Duration::from_mins(2);
    let began = tokio::time::Instant::now();
    host.reconcile().await;
    assert!(began.elapsed() < Duration::from_secs(1) && Arc::strong_count(&waiting) > 1);
    drop(host.controller);
    settle().await;
    assert_eq!(Arc::strong_count(&waiting), 1);
}

#[tokio::test(start_paused = true)]
async fn the_worst_alarm_is_reported_until_etcd_says_that_it_is_over() {
    let mut host = Host::running(json!({}), json!({})).await;
    let reason_after_a_while = async |host: &mut Host| {
        for _ in 0..2 {
            host.now += Duration::from_mins(2);
            host.step().await;
        }
        host.reason("StoreWritable")
    };
    host.etcd.0.lock().alarms = json!([{"alarm": "NOSPACE"}, {"alarm": "CORRUPT"}]);
    assert_eq!(reason_after_a_while(&mut host).await, "Corrupt");
    let members = std::mem::take(&mut host.etcd.0.lock().members);
    assert_eq!(reason_after_a_while(&mut host).await, "Corrupt");
    host.etcd.0.lock().members = members;
    host.etcd.0.lock().alarms = json!([]);
    assert_eq!(reason_after_a_while(&mut host).await, "");
}

#[tokio::test(start_paused = true)]
async fn an_etcd_that_fills_is_watched_closely_and_takes_ready_away_before_any_alarm() {
    let mut host = Host::running(json!({}), json!({})).await;
    host.etcd.0.lock().db_size = (2 << 30) - (20 << 20);
    host.now += Duration::from_mins(1);
    host.step().await;
    assert_eq!(host.reason("Ready"), "Ready");
    host.etcd.0.lock().db_size = 2 << 30;
    host.step().await;
    assert_eq!(host.etcd.0.lock().reclaims, 0, "the status would wait for the defragmentation");
    host.step().await;
    assert_ne!(host.etcd.0.lock().reclaims, 0);
    assert_eq!([host.reason("Ready"), host.reason("ControlPlaneReady")], ["NoSpace", "Ready"]);
    host.etcd.0.lock().db_size = 1 << 20;
    host.run_until("Ready", "Ready").await;
}

#[tokio::test(start_paused = true)]
async fn a_scale_down_that_waits_for_a_dead_node_names_it() {
    let mut host = replicated().await;
    let mut stuck = host.pod(2);
    stuck.set("metadata.deletionTimestamp", json!(host.now));
    stuck.set("spec.nodeName", "node3");
    host.api.put(&PVC.keyed(&host.names.pvc(2)), json!({"metadata": {"finalizers": ["kubernetes.io/pvc-protection"]}}));
    host.edit(json!({"controlPlane": {"replicas": 1}}));
    host.step_until(|host| host.replicas() == [1, 1]).await;
    stuck.set("metadata.finalizers", json!(["test/no-kubelet"]));
    host.api.put(&POD.of(&stuck), stuck);
    host.reconcile().await;
    host.assert_condition("Ready", "Starting", "dev-2 on the node node3 has not stopped");
}
