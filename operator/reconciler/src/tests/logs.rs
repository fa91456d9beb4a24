use serde_json::json;
use sublet_core::json::Json;
use sublet_core::logs::POD_LOGS;
use sublet_core::resource::{PV, PVC};

use super::host::{Host, install};
use crate::options::Install;

#[tokio::test(start_paused = true)]
async fn the_volumes_for_logs_come_and_go_with_the_grant_and_outlast_a_deleted_pvc() {
    let mut host = Host::running(json!({}), json!({})).await;
    let pvc = PVC.keyed(&host.names.in_workloads(POD_LOGS.pvc));
    assert_eq!(host.api.get(&pvc), None);

    host.edit_class(json!({"workloads": {"containerLogs": true}}));
    host.step_until(|host| host.condition("Reconciled").text("message").contains("logAgent.enabled")).await;
    assert_eq!(host.api.get(&pvc), None);
    host.restart_operator(Install { log_agent: true, ..install() });
    host.step_until(|host| host.api.get(&pvc).is_some()).await;
    let pv = PV.at("", host.get(&pvc).text("spec.volumeName"));
    let is_reserved =
        |host: &Host| host.api.get(&pvc).is_some_and(|pvc| host.get(&pv).text("spec.claimRef.uid") == pvc.uid());
    host.step_until(is_reserved).await;
    assert_eq!(host.get(&pv).text("spec.hostPath.path"), format!("/run/sublet/logs/{}/pods", host.names.id));
    host.api.remove(&pvc);
    host.step_until(is_reserved).await;

    host.edit_class(json!({"workloads": {"containerLogs": false}}));
    host.step_until(|host| host.api.get(&pvc).is_none() && host.api.get(&pv).is_none()).await;
}
