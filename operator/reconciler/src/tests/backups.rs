use std::time::Duration;

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::names::hash;
use sublet_core::resource::{Address, BACKUP, JOB, SERVICE_ACCOUNT};
use sublet_core::sleep::SLEEP_REQUESTED;

use super::host::Host;

pub fn destination() -> Value {
    json!({"s3": {"endpoint": "https://s3.test", "bucket": "b", "credentialsSecretName": "s3"}, "keySecretName": "key"})
}

pub async fn with_destination() -> Host {
    Host::running(json!({"backups": {"destination": destination()}}), json!({})).await
}

fn ask_for_backup(host: &Host, name: &str, cluster: &str) -> Address {
    host.api.put(&BACKUP.at("team", name), json!({"spec": {"clusterName": cluster}}));
    BACKUP.at("team", name)
}

fn reason(host: &Host, backup: &Address) -> String {
    host.get(backup).items("status.conditions").first().map_or("", |ready| ready.text("reason")).into()
}

pub fn outcome(host: &Host) -> String {
    let origin = json!({"cluster": "team/dev", "store": "second", "version": host.cluster().at("status.version")});
    let key_hash = hash(&[host.keys(&host.names.cas()).get("encryption.key")]);
    json!({"origin": origin, "checksum": "abc", "key_hash": key_hash}).to_string()
}

#[tokio::test(start_paused = true)]
async fn backups_run_one_at_a_time_and_each_records_its_result() {
    let mut host = with_destination().await;
    let backups = ["a", "b"].map(|name| ask_for_backup(&host, name, "dev"));
    let reasons = |host: &Host| backups.each_ref().map(|backup| reason(host, backup));
    host.step().await;
    assert_eq!(reasons(&host), ["Running", "Waiting"]);
    host.end_job(0, &outcome(&host));
    host.step().await;
    assert_eq!(reasons(&host), ["Completed", "Running"]);
    assert_eq!(host.get(&backups[0]).text("status.checksum"), "abc");
    host.end_job(3, "no such bucket");
    host.step().await;
    assert_eq!(reasons(&host), ["Completed", "Failed"]);
    assert!(host.api.list(JOB).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_backup_runs_as_a_service_account_only_if_that_has_the_label() {
    let mut host = with_destination().await;
    host.edit(json!({"backups": {"destination": {"serviceAccountName": "cloud"}}}));
    host.api.put(&SERVICE_ACCOUNT.at("team", "cloud"), json!({}));
    let refused = ask_for_backup(&host, "a", "dev");
    host.step().await;
    assert!(reason(&host, &refused) == "Failed" && host.api.list(JOB).is_empty());
    host.api.put(&SERVICE_ACCOUNT.at("team", "cloud"), json!({"metadata": {"labels": {"sublet.dev/backups": "true"}}}));
    ask_for_backup(&host, "b", "dev");
    host.step().await;
    assert_eq!(host.api.list(JOB)[0].text("spec.template.spec.serviceAccountName"), "cloud");
}

#[tokio::test(start_paused = true)]
async fn only_its_own_backup_wakes_a_tenant() {
    let mut host = with_destination().await;
    ask_for_backup(&host, "a", "other");
    host.annotate(SLEEP_REQUESTED, &host.now.to_string());
    host.run_until("Asleep", "Requested").await;
    ask_for_backup(&host, "b", "dev");
    host.run_until("Asleep", "Waking").await;
}

async fn backed_up_daily() -> Host {
    let mut host = with_destination().await;
    host.edit(json!({"backups": {"schedule": "@daily"}}));
    host.step_until(|host| !host.api.list(JOB).is_empty()).await;
    host.end_job(0, &outcome(&host));
    host.run_until("BackedUp", "Completed").await;
    host
}

#[tokio::test(start_paused = true)]
async fn a_stalled_tenant_takes_its_scheduled_backups_of_the_version_that_it_runs() {
    for mistake in [json!({"controlPlane": {"priorityClassName": "missing"}}), json!({"version": "1.20.0"})] {
        let mut host = backed_up_daily().await;
        let templates = host.templates();
        host.edit(mistake);
        host.run_until("Stalled", "InvalidSpec").await;
        host.now += Duration::from_hours(24);
        host.step_until(|host| !host.api.list(JOB).is_empty()).await;
        let job = host.api.list(JOB)[0].to_string();
        assert!(job.contains(host.cluster().text("status.version")) && !job.contains("1.20.0"), "{job}");
        host.end_job(0, &outcome(&host));
        host.step().await;
        assert_eq!(host.api.list(BACKUP).iter().filter(|backup| backup.is_condition_true("Ready")).count(), 2);
        assert!(host.reason("BackedUp") == "Completed" && host.cluster().is_condition_true("Stalled"));
        assert_eq!(host.templates(), templates);
    }
}

#[tokio::test(start_paused = true)]
async fn no_backup_is_taken_in_a_namespace_that_the_class_no_longer_admits() {
    let mut host = backed_up_daily().await;
    host.edit_class(json!({"namespaceSelector": "tier=gold"}));
    host.now += Duration::from_hours(24);
    host.run_until("Stalled", "NotAllowed").await;
    host.assert_condition("BackedUp", "Waiting", "Stalled");
    assert_eq!((host.api.list(BACKUP).len(), host.api.list(JOB).len()), (1, 0));
}
