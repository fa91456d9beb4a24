mod external;
mod held;
mod spares;

use std::time::Duration;

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{BACKUP, CONFIG_MAP, JOB, NAMESPACE, NODE, POD, PV, PVC, SECRET};
use sublet_core::sleep::{SLEEP_REQUESTED, WAKE_REQUESTED};

use super::backups::{destination, outcome, with_destination};
use super::host::{Host, install};
use crate::encryption;
use crate::pki::Keys;
use crate::records::RESTORE;
use crate::rotation::Stage;

const UNTIL_SWAP: [&str; 3] = ["Verify", "SaveMember", "Fetch"];

fn ask(host: &Host, request: impl Into<Value>) {
    host.edit(json!({"backups": {"restore": request.into()}}));
}

fn file() -> Value {
    json!({"file": "f.sublet"})
}

async fn withdraw(host: &mut Host) {
    ask(host, Value::Null);
    host.step_until(|host| host.condition("Restored").is_null()).await;
}

/// Returns the Job that takes this step, as text.
async fn until_job(host: &mut Host, step: &str) -> String {
    let text = |host: &Host| json!(host.api.list(JOB)).to_string();
    host.step_until(|host| text(host).contains(step)).await;
    text(host)
}

/// Lets each step's Job succeed.
async fn pass(host: &mut Host, steps: &[&str]) {
    for step in steps {
        until_job(host, step).await;
        host.end_job(0, &outcome(host));
        if *step == "Swap" {
            host.etcd.0.lock().members = [(0, false)].into();
        }
    }
}

async fn restore(host: &mut Host, request: Value) {
    ask(host, request);
    pass(host, &UNTIL_SWAP).await;
    pass(host, &["Swap"]).await;
    host.run_until("Restored", "Restored").await;
}

async fn until_three_vote(host: &mut Host) {
    host.run_until("HighlyAvailable", "Ready").await;
    host.step_until(|host| host.etcd.0.lock().members.values().filter(|is_learner| !**is_learner).count() == 3).await;
}

async fn replicated() -> Host {
    let mut host = with_destination().await;
    host.edit(json!({"controlPlane": {"replicas": 3}}));
    until_three_vote(&mut host).await;
    host.etcd.changes();
    host
}

/// The UID of each member's PVC.
fn pvcs(host: &Host) -> [String; 3] {
    [0, 1, 2].map(|member| host.get(&PVC.keyed(&host.names.pvc(member))).uid().to_owned())
}

/// Whether each member still has the PVC that it had.
fn kept(host: &Host, before: &[String; 3]) -> [bool; 3] {
    let now = pvcs(host);
    [0_usize, 1, 2].map(|member| now[member] == before[member])
}

/// Loses the workload namespace and the CA Secret at once, and checks that `file` is not restored a second time.
async fn assert_outlives_the_operators_records(host: &mut Host) {
    let workloads = NAMESPACE.keyed(&host.names.cluster_scoped());
    host.api.remove(&workloads);
    host.api.remove(&SECRET.keyed(&host.names.cas()));
    for _ in 0..5 {
        host.step().await;
        assert!(host.api.list(JOB).is_empty(), "it is restored again");
    }
    let record: Value = host.get(&workloads).annotation(RESTORE).unwrap().parse().unwrap();
    assert_eq!(record.text("done"), "f.sublet");
}

/// Only the last member's pod stays Ready.
fn lose_quorum(host: &Host) {
    host.etcd.0.lock().members.clear();
    for member in [0, 1] {
        let conditions = json!([{"type": "Ready", "status": "False", "lastTransitionTime": host.now}]);
        host.api.put(&POD.keyed(&host.names.pod(member)), json!({"status": {"conditions": conditions}}));
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_verifies_stops_replaces_and_starts_whatever_the_operator_forgets() {
    let mut host = with_destination().await;
    let copy = host.put_copy(PVC, "data");
    let unmarked = host.get(&copy);
    ask(&host, file());
    host.run_until("Restored", "Verifying").await;
    assert_eq!(host.replicas(), [1, 1]);

    host.end_job(0, &outcome(&host));
    host.run_until("Restored", "Stopping").await;
    assert_eq!((host.replicas(), host.api.list(JOB).len()), ([0, 0], 0));
    for step in ["SaveMember", "Fetch", "Swap"] {
        host.restart_operator(install());
        pass(&mut host, &[step]).await;
        assert_eq!((host.reason("Restored").as_str(), host.replicas()), ("Replacing", [0, 0]));
    }
    assert_ne!(host.get(&copy), unmarked, "the restored etcd's syncer would delete the PVC");

    host.reconcile().await;
    assert_eq!((host.reason("Restored").as_str(), host.replicas()), ("Restored", [1, 1]));
    host.restart_operator(install());
    host.run_until("Ready", "Ready").await;
    assert!(host.api.list(JOB).is_empty(), "it is restored again");
}

#[tokio::test(start_paused = true)]
async fn a_file_that_fails_its_check_stops_nothing() {
    let mut host = with_destination().await;
    ask(&host, file());
    host.run_until("Restored", "Verifying").await;
    host.end_job(3, "the file is corrupt");
    host.step().await;
    host.assert_condition("Restored", "BackupRefused", "the file is corrupt");
    assert_eq!((host.reason("Ready").as_str(), host.replicas()), ("Ready", [1, 1]));
}

#[tokio::test(start_paused = true)]
async fn a_restore_that_was_refused_runs_only_if_it_is_asked_for_again() {
    let mut host = with_destination().await;
    ask(&host, file());
    until_job(&mut host, "Verify").await;
    host.end_job(3, "the file was written with another key");
    host.run_until("Restored", "BackupRefused").await;
    host.edit(json!({"backups": {"destination": {"keySecretName": "renamed"}}}));
    host.step().await;
    assert!(host.reason("Restored") == "BackupRefused" && host.api.list(JOB).is_empty());

    withdraw(&mut host).await;
    ask(&host, file());
    host.run_until("Restored", "Verifying").await;
}

#[tokio::test(start_paused = true)]
async fn a_restore_is_not_repeated_while_any_member_has_its_data() {
    let mut host = replicated().await;
    restore(&mut host, file()).await;
    until_three_vote(&mut host).await;
    host.api.remove(&NAMESPACE.keyed(&host.names.cluster_scoped()));
    host.api.remove(&PVC.keyed(&host.names.pvc(0)));
    host.step().await;
    assert!(host.reason("Restored") == "Restored" && host.api.list(JOB).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_restore_is_not_repeated_when_the_workload_namespace_is_lost() {
    let mut host = with_destination().await;
    restore(&mut host, file()).await;
    host.run_until("Ready", "Ready").await;
    host.api.remove(&NAMESPACE.keyed(&host.names.cluster_scoped()));
    host.step().await;
    assert!(host.reason("Restored") == "Restored" && host.api.list(JOB).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_restore_is_not_repeated_when_the_workload_namespace_and_the_ca_secret_are_lost_together() {
    let mut host = with_destination().await;
    restore(&mut host, file()).await;
    assert_outlives_the_operators_records(&mut host).await;
}

#[tokio::test(start_paused = true)]
async fn three_replicas_are_restored_as_they_are_wherever_the_last_writes_are_interrupted() {
    let writes =
        [("PATCH", "-authority$"), ("PATCH", "dev-members$"), ("DELETE", "data-dev-1$"), ("DELETE", "data-dev-2$")];
    for (method, path) in writes {
        let mut host = replicated().await;
        let before = pvcs(&host);
        ask(&host, file());
        pass(&mut host, &UNTIL_SWAP).await;
        pass(&mut host, &["Swap"]).await;
        assert_eq!(pvcs(&host), before);

        host.api.refuse(method, path, 403, "not now");
        host.step().await;
        assert_eq!(host.replicas(), [0, 0], "{path}");
        host.api.allow_all();
        host.restart_operator(install());
        host.run_until("Restored", "Restored").await;
        assert_eq!((host.replicas()[0], kept(&host, &before)), (1, [true, false, false]), "{path}");
        until_three_vote(&mut host).await;
        assert_eq!(host.etcd.changes(), ["add 1", "promote 1", "add 2", "promote 2"], "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_tenant_of_three_replicas_starts_from_its_backup() {
    let backups = json!({"destination": destination(), "restore": file()});
    let mut host = Host::new(json!({"controlPlane": {"replicas": 3}, "backups": backups}), json!({}));
    pass(&mut host, &["Verify"]).await;
    until_job(&mut host, "SaveMember").await;
    host.end_job(0, "{}");
    pass(&mut host, &["Fetch", "Swap"]).await;
    assert_eq!(host.replicas(), [0, 0]);
    until_three_vote(&mut host).await;
    host.assert_condition("Restored", "Restored", "because etcd's PVs had none of the tenant's objects");

    ask(&host, json!({"file": null, "undo": true}));
    host.run_until("Restored", "BackupRefused").await;
    host.assert_condition("Restored", "BackupRefused", "nothing was saved before the last restore");
}

#[tokio::test(start_paused = true)]
async fn a_restore_that_fails_is_withdrawn_or_loses_its_job_is_over_and_every_member_starts_as_it_was() {
    for (index, step) in UNTIL_SWAP.into_iter().enumerate().skip(1) {
        for end in ["failed", "deleted", "withdrawn"] {
            let mut host = replicated().await;
            let before = pvcs(&host);
            ask(&host, file());
            pass(&mut host, &UNTIL_SWAP[..index]).await;
            until_job(&mut host, step).await;
            match end {
                "failed" => host.end_job(3, "the disk failed"),
                "deleted" => host.api.remove(&JOB.of(&host.api.list(JOB)[0])),
                _ => ask(&host, Value::Null),
            }
            host.step_until(|host| host.replicas() == [3, 2]).await;
            host.restart_operator(install());
            host.step().await;
            assert!(host.api.list(JOB).is_empty() && pvcs(&host) == before, "{step} {end}");
            if end != "withdrawn" {
                host.assert_condition("Restored", "Failed", end);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_swap_that_may_have_happened_is_finished_whatever_becomes_of_its_job_and_its_request() {
    let mut host = replicated().await;
    let before = pvcs(&host);
    ask(&host, file());
    pass(&mut host, &UNTIL_SWAP).await;
    until_job(&mut host, "Swap").await;
    ask(&host, Value::Null);
    host.api.remove(&JOB.of(&host.api.list(JOB)[0]));
    until_job(&mut host, "Swap").await;
    host.end_job(137, "killed");
    pass(&mut host, &["Swap"]).await;
    assert_eq!(host.replicas(), [0, 0]);
    host.step().await;
    assert_eq!((host.replicas()[0], kept(&host, &before)), (1, [true, false, false]));
}

#[tokio::test(start_paused = true)]
async fn the_other_members_keep_their_data_if_the_restored_pvc_is_lost() {
    let mut host = replicated().await;
    let before = pvcs(&host);
    ask(&host, file());
    pass(&mut host, &UNTIL_SWAP).await;
    until_job(&mut host, "Swap").await;
    host.end_job(0, "{}");
    host.api.remove(&PVC.keyed(&host.names.pvc(0)));
    host.run_until("Restored", "Failed").await;
    assert_eq!((host.replicas()[0], kept(&host, &before)), (3, [false, true, true]));
}

#[tokio::test(start_paused = true)]
async fn an_undo_restores_once_the_file_that_the_condition_named() {
    let mut host = with_destination().await;
    restore(&mut host, file()).await;
    let message = host.condition("Restored").text("message").to_owned();
    let saved = message.split([' ', ':']).find(|word| word.ends_with("_before-restore.sublet")).unwrap();
    withdraw(&mut host).await;

    ask(&host, json!({"undo": true}));
    pass(&mut host, &["Verify", "SaveMember"]).await;
    assert!(until_job(&mut host, "Fetch").await.contains(saved));
    pass(&mut host, &["Fetch", "Swap"]).await;
    host.run_until("Ready", "Ready").await;
    host.assert_condition("Restored", "Restored", "from before the last restore");
    assert!(host.api.list(JOB).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_restore_skips_the_save_only_if_asked_and_says_so() {
    let mut host = with_destination().await;
    ask(&host, json!({"file": "f.sublet", "skipSave": true}));
    pass(&mut host, &["Verify", "Fetch", "Swap"]).await;
    host.run_until("Restored", "Restored").await;
    host.assert_condition("Restored", "Restored", "This cannot be undone");
}

#[tokio::test(start_paused = true)]
async fn without_a_quorum_the_survivor_is_saved_and_a_lost_pvc_is_replaced() {
    let mut host = replicated().await;
    let before = pvcs(&host);
    lose_quorum(&host);
    host.api.put(&PVC.keyed(&host.names.pvc(0)), json!({"status": {"phase": "Lost"}}));
    ask(&host, file());
    pass(&mut host, &["Verify"]).await;
    assert!(until_job(&mut host, "SaveMember").await.contains("data-dev-2"));
    host.end_job(0, "{}");
    assert!(until_job(&mut host, "SaveMember").await.contains("data-dev-1"), "an empty member is passed over");
    pass(&mut host, &["SaveMember", "Fetch"]).await;
    assert_eq!(kept(&host, &before), [false, true, true]);
    pass(&mut host, &["Swap"]).await;
    until_three_vote(&mut host).await;
    host.assert_condition("Restored", "Restored", "_before-restore.sublet");
}

#[tokio::test(start_paused = true)]
async fn a_surviving_member_is_checked_and_then_copied_to_a_first_pvc_that_its_node_can_mount() {
    let mut host = replicated().await;
    for (member, zone) in [(0, "a"), (2, "b")] {
        let term = json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]});
        host.api.put(&NODE.at("", zone), json!({"metadata": {"labels": {"zone": zone}}}));
        host.api.put(&PV.at("", zone), json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}}));
        host.api.put(&PVC.keyed(&host.names.pvc(member)), json!({"spec": {"volumeName": zone}}));
    }
    let (before, request) = (pvcs(&host), json!({"fromMember": 2}));
    host.edit(json!({"backups": {"destination": null, "restore": request}}));
    host.run_until("Restored", "BackupRefused").await;
    lose_quorum(&host);
    host.step().await;
    host.assert_condition("Restored", "BackupRefused", "etcd has its quorum");

    withdraw(&mut host).await;
    ask(&host, request);
    pass(&mut host, &["CheckMember"]).await;
    assert_eq!(pvcs(&host), before);
    let job = until_job(&mut host, "CopyMember").await;
    assert!(job.contains("data-dev-0") && job.contains("data-dev-2") && !job.contains("secretKeyRef"), "{job}");
    pass(&mut host, &["CopyMember", "Swap"]).await;
    assert_eq!(kept(&host, &before), [false, true, true]);
    until_three_vote(&mut host).await;
    assert_eq!(kept(&host, &before), [false; 3]);
    host.assert_condition("Restored", "Restored", "of etcd's member 2");
}

#[tokio::test(start_paused = true)]
async fn a_member_that_fails_its_check_replaces_nothing() {
    let mut host = replicated().await;
    let before = pvcs(&host);
    lose_quorum(&host);
    ask(&host, json!({"fromMember": 1}));
    until_job(&mut host, "CheckMember").await;
    host.end_job(3, "that member of etcd has none of the tenant's objects");
    host.run_until("Restored", "Failed").await;
    assert_eq!((host.replicas()[0], pvcs(&host)), (3, before));
}

#[tokio::test(start_paused = true)]
async fn a_restore_waits_for_a_rotation_of_the_key_until_no_api_server_has_served_for_five_minutes() {
    let mut host = with_destination().await;
    // No tenant answers here, so its Secrets are never rewritten.
    host.edit(json!({"controlPlane": {"keyGenerations": {"encryption": 1}}}));
    host.step_until(|host| host.keys(&host.names.pki()).0.contains_key("encryption.retired")).await;
    ask(&host, file());
    pass(&mut host, &["Verify"]).await;
    host.api.put(&JOB.of(&host.api.list(JOB)[0]), json!({"metadata": {"creationTimestamp": host.now}}));
    for minutes in [0, 0, 0, 6] {
        host.now += Duration::from_mins(minutes);
        host.step().await;
    }
    host.assert_condition("Restored", "Verifying", "the rotation of the key");

    let conditions = json!([{"type": "Ready", "status": "False", "lastTransitionTime": host.now}]);
    host.api.put(&POD.keyed(&host.names.pod(0)), json!({"status": {"conditions": conditions}}));
    for minutes in [0, 4] {
        host.now += Duration::from_mins(minutes);
        host.reconcile().await;
        host.assert_condition("Restored", "Verifying", "the rotation of the key");
    }
    host.now += Duration::from_mins(1);
    host.reconcile().await;
    assert_eq!((host.reason("Restored").as_str(), host.replicas()), ("Stopping", [0, 0]));
}

#[tokio::test(start_paused = true)]
async fn a_rotation_that_is_stuck_has_a_restore_refused_and_a_scheduled_backup_reported() {
    let mut host = with_destination().await;
    let completed = json!({"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": host.now}]});
    host.api.put(&BACKUP.at("team", "last"), json!({"spec": {"clusterName": "dev"}, "status": completed}));
    host.edit(json!({"controlPlane": {"keyGenerations": {"encryption": 1}}}));
    host.step_until(|host| host.keys(&host.names.pki()).0.contains_key("encryption.retired")).await;
    host.edit(json!({"backups": {"schedule": "@daily", "restore": file()}}));
    pass(&mut host, &["Verify"]).await;
    host.run_until("Restored", "BackupRefused").await;
    host.assert_condition("Restored", "BackupRefused", "within an hour");
    host.assert_condition("BackedUp", "Overdue", "is being rotated");
}

#[tokio::test(start_paused = true)]
async fn a_record_on_a_pvc_starts_no_restore() {
    let mut host = with_destination().await;
    ask(&host, file());
    pass(&mut host, &UNTIL_SWAP).await;
    until_job(&mut host, "Swap").await;
    let forged = host.get(&PVC.keyed(&host.names.pvc(0))).annotation(RESTORE).unwrap().to_owned();

    let mut host = with_destination().await;
    host.api.put(&PVC.keyed(&host.names.pvc(0)), json!({"metadata": {"annotations": {RESTORE: forged}}}));
    host.step().await;
    assert_eq!((host.replicas(), host.api.list(JOB).len()), ([1, 1], 0));
}

#[tokio::test(start_paused = true)]
async fn a_sleeping_tenant_is_not_recovered_from_a_member_and_wakes_although_its_restore_was_refused() {
    for request in [json!({"fromMember": 0}), file()] {
        let mut host = with_destination().await;
        host.annotate(SLEEP_REQUESTED, &host.now.to_string());
        host.step_until(|host| host.replicas() == [0, 0]).await;
        ask(&host, request.clone());
        if request == file() {
            until_job(&mut host, "Verify").await;
            host.end_job(3, "the file is corrupt");
        }
        host.run_until("Restored", "BackupRefused").await;
        host.api.remove(&CONFIG_MAP.keyed(&host.names.report()));
        host.annotate(WAKE_REQUESTED, &host.now.to_string());
        host.step_until(|host| host.replicas() == [1, 1]).await;
    }
}

#[test]
fn the_key_that_a_restore_replaces_is_rotated_again_if_an_undo_brings_it_back() {
    let mut keys = Keys::default();
    keys.set(encryption::KEY, "second");
    encryption::record(&mut keys, 1, Stage::Rotated);
    for (key, rotates) in [("of the backup", None), ("second", Some(1))] {
        encryption::replace_key(&mut keys, key.into());
        assert_eq!(encryption::requested(&keys, Some(1)), rotates);
    }
}
