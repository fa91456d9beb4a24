//! Restores of a paused or Stalled tenant.

use serde_json::{Value, json};
use sublet_core::resource::{JOB, NAMESPACE};

use super::{UNTIL_SWAP, ask, file, pass, restore, until_job, withdraw};
use crate::tests::backups::{destination, with_destination};
use crate::tests::host::{Host, install};

/// Each edit, with the word for the state that it causes.
fn holds() -> [(Value, &'static str); 2] {
    [(json!({"paused": true}), "paused"), (json!({"className": "missing"}), "Stalled")]
}

fn release(host: &Host) {
    host.edit(json!({"paused": false, "className": null}));
}

async fn assert_stays_refused(host: &mut Host, state: &str) {
    host.restart_operator(install());
    release(host);
    host.run_until("Ready", "Ready").await;
    host.step().await;
    host.assert_condition("Restored", "BackupRefused", &format!("the tenant was {state}"));
    assert!(host.api.list(JOB).is_empty() && host.replicas() == [1, 1], "{state}");
}

#[tokio::test(start_paused = true)]
async fn a_restore_of_a_paused_or_stalled_tenant_is_refused_until_it_is_asked_for_again() {
    for (hold, state) in holds() {
        let mut host = with_destination().await;
        host.edit(hold);
        ask(&host, file());
        host.step().await;
        host.assert_condition("Restored", "BackupRefused", state);
        assert_stays_refused(&mut host, state).await;
        withdraw(&mut host).await;
        restore(&mut host, file()).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_that_has_stopped_nothing_yet_is_refused_by_a_pause_or_a_stall() {
    for (hold, state) in holds() {
        let mut host = with_destination().await;
        ask(&host, file());
        until_job(&mut host, "Verify").await;
        host.edit(hold);
        host.step().await;
        assert!(host.api.list(JOB).is_empty(), "{state}");
        assert_stays_refused(&mut host, state).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_is_refused_although_the_operator_sees_it_only_after_the_pause_or_the_stall() {
    for (hold, state) in holds() {
        let mut host = with_destination().await;
        host.edit(hold);
        host.step().await;
        ask(&host, file());
        assert_stays_refused(&mut host, state).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_is_refused_although_there_is_no_workload_namespace_to_record_that() {
    for (hold, state) in holds() {
        let mut host = with_destination().await;
        host.edit(hold);
        host.api.remove(&NAMESPACE.keyed(&host.names.cluster_scoped()));
        ask(&host, file());
        host.step().await;
        assert_stays_refused(&mut host, state).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_that_has_begun_or_is_done_is_not_refused_by_a_pause_or_a_stall() {
    for (hold, state) in holds() {
        let mut host = with_destination().await;
        ask(&host, file());
        pass(&mut host, &UNTIL_SWAP).await;
        until_job(&mut host, "Swap").await;
        host.edit(hold.clone());
        host.step().await;
        release(&host);
        pass(&mut host, &["Swap"]).await;
        host.run_until("Ready", "Ready").await;

        host.edit(hold);
        host.step().await;
        release(&host);
        host.step().await;
        assert!(host.reason("Restored") == "Restored" && host.api.list(JOB).is_empty(), "{state}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_tenant_that_is_paused_or_stalled_at_first_still_starts_from_its_backup() {
    for (hold, _) in holds() {
        let mut host = Host::new(json!({"backups": {"destination": destination(), "restore": file()}}), json!({}));
        host.edit(hold);
        host.step().await;
        release(&host);
        pass(&mut host, &UNTIL_SWAP).await;
        pass(&mut host, &["Swap"]).await;
        host.run_until("Restored", "Restored").await;
    }
}
