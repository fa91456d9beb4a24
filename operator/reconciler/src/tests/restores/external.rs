//! Backups and restores of a tenant in an external etcd.

use std::sync::Arc;

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{BACKUP, JOB, Key, NAMESPACE, PVC, SECRET};
use sublet_runtime::api::{Api, Credentials};

use super::{ask, assert_outlives_the_operators_records, file, until_job, withdraw};
use crate::controller::Controller;
use crate::pki::Keys;
use crate::resources::backup_login;
use crate::tenant_client::Connect;
use crate::tests::backups::{destination, outcome, with_destination};
use crate::tests::host::Host;

fn admin_secret() -> Key {
    Key::new("sublet-system", "etcd")
}

/// Its etcd accepts every request, but answers one for keys, which comes with no login, with this code.
fn external(restore: &Value, code: u16) -> Host {
    let backups = json!({"destination": destination(), "restore": restore});
    let spec = json!({"controlPlane": {"replicas": 3, "storage": {"external": true}}, "backups": backups});
    let class = json!({"externalEtcd": {"endpoints": ["https://a:1"], "secretName": "etcd"}});
    let (mut host, mut keys) = (Host::new(sublet_core::json::without_nulls(spec), class), Keys::default());
    keys.ensure_ca("ca", host.now).unwrap();
    keys.ensure_ca("client-ca", host.now).unwrap();
    keys.set("username", "root");
    keys.set("password", "word");
    let metadata = json!({"labels": {"sublet.dev/component": "etcd"}});
    host.api.put(&SECRET.keyed(&admin_secret()), json!({"metadata": metadata, "data": keys.data()}));
    let connect: Connect = Arc::new(move |_: &str, _: &str, _: &Credentials| {
        Ok(Api::from_client(sublet_testing::client(move |path, _| {
            (if path.ends_with("kv/range") { code } else { 200 }, json!({"token": "t"}))
        })))
    });
    host.controller = Controller::new(host.controller.applier.clone(), connect, host.now);
    host
}

async fn running() -> Host {
    let mut host = external(&Value::Null, 403);
    host.run_until("Ready", "Ready").await;
    host
}

fn outcome_of_keys(host: &Host) -> String {
    let mut outcome: Value = outcome(host).parse().unwrap();
    outcome["payload"] = json!("keys");
    outcome.to_string()
}

async fn pass(host: &mut Host, steps: &[&str]) {
    for step in steps {
        until_job(host, step).await;
        host.end_job(0, &outcome_of_keys(host));
    }
}

#[tokio::test(start_paused = true)]
async fn a_backup_logs_in_with_a_secret_that_has_nothing_of_the_admins_and_restarts_nothing() {
    let mut host = running().await;
    let (login, templates) = (backup_login::key(&host.names), host.templates());
    let (before, pki) = (host.keys(&login), host.keys(&host.names.pki()));
    host.api.put(&BACKUP.at("team", "a"), json!({"spec": {"clusterName": "dev"}}));
    let job = until_job(&mut host, "SaveKeys").await;
    assert!(job.contains(&login.name) && job.contains(&format!("/sublet/{}", host.names.id)), "{job}");
    host.end_job(0, &outcome_of_keys(&host));
    host.step().await;
    assert!(host.get(&BACKUP.at("team", "a")).is_condition_true("Ready"));
    assert!(host.keys(&login) == before, "the certificate is issued again and again");

    host.api.remove(&SECRET.keyed(&login));
    host.step().await;
    let (own, admin) = (host.keys(&login), host.keys(&admin_secret()));
    assert_eq!((own.get("password"), own.get("password").len()), (before.get("password"), 64));
    assert!(own.0.values().all(|entry| entry != admin.get("client-ca.key") && entry != admin.get("password")));
    assert!(host.templates() == templates && host.keys(&host.names.pki()) == pki);
}

#[tokio::test(start_paused = true)]
async fn no_certificate_is_issued_for_a_gateway_that_needs_no_login() {
    let mut host = external(&Value::Null, 200);
    host.step_until(|host| host.condition("StoreEnrolled").text("message").contains("without a login")).await;
    assert!(host.api.get(&SECRET.keyed(&backup_login::key(&host.names))).is_none());
}

#[tokio::test(start_paused = true)]
async fn the_keys_are_written_until_that_succeeds_and_an_undo_writes_those_that_were_saved() {
    let mut host = running().await;
    ask(&host, file());
    pass(&mut host, &["VerifyKeys", "SaveKeys", "FetchKeys"]).await;
    assert!(until_job(&mut host, "WriteKeys").await.contains("f.sublet"));
    host.end_job(1, "etcdserver: no leader");
    pass(&mut host, &["WriteKeys"]).await;
    assert_eq!(host.replicas(), [0, 0]);
    host.run_until("Restored", "Restored").await;
    host.step_until(|host| host.replicas() == [3, 2]).await;
    assert!(host.api.list(PVC).is_empty());

    withdraw(&mut host).await;
    ask(&host, json!({"undo": true}));
    pass(&mut host, &["VerifyKeys", "SaveKeys", "FetchKeys"]).await;
    assert!(until_job(&mut host, "WriteKeys").await.contains("_before-restore.sublet"));
}

#[tokio::test(start_paused = true)]
async fn a_clone_starts_from_its_backup_and_is_not_restored_again_when_its_workload_namespace_is_lost() {
    let mut host = external(&file(), 403);
    pass(&mut host, &["VerifyKeys"]).await;
    until_job(&mut host, "SaveKeys").await;
    host.end_job(0, "{}");
    pass(&mut host, &["FetchKeys", "WriteKeys"]).await;
    assert_eq!(host.replicas(), [0, 0]);
    host.run_until("Restored", "Restored").await;
    host.run_until("Ready", "Ready").await;

    host.api.remove(&NAMESPACE.keyed(&host.names.cluster_scoped()));
    host.step().await;
    assert!(host.reason("Restored") == "Restored" && host.api.list(JOB).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_backup_of_the_other_kind_of_etcd_is_refused() {
    let (mut shared, mut own) = (running().await, with_destination().await);
    let (snapshot, keys) = (outcome(&shared), outcome_of_keys(&own));
    for (host, result, advice) in
        [(&mut shared, snapshot, "without storage.external"), (&mut own, keys, "with storage.external")]
    {
        ask(host, file());
        until_job(host, "Verify").await;
        host.end_job(0, &result);
        host.run_until("Restored", "BackupRefused").await;
        host.assert_condition("Restored", "BackupRefused", advice);
        assert_eq!(host.reason("Ready"), "Ready");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_with_no_pvc_is_not_restored_again_when_its_workload_namespace_and_ca_secret_are_lost() {
    let mut host = running().await;
    ask(&host, file());
    pass(&mut host, &["VerifyKeys", "SaveKeys", "FetchKeys", "WriteKeys"]).await;
    host.run_until("Restored", "Restored").await;
    assert_outlives_the_operators_records(&mut host).await;
}
