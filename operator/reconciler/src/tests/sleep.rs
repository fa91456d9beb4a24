use serde_json::json;
use sublet_core::json::Json;
use sublet_core::resource::{ENDPOINT_SLICE, POD};
use sublet_core::sleep::{SLEEP_REQUESTED, WAKE_REQUESTED};

use super::host::Host;

#[tokio::test(start_paused = true)]
async fn a_tenant_stops_its_syncer_then_its_pods_then_its_api_and_starts_its_api_and_syncer_together() {
    let mut host = Host::running(json!({}), json!({})).await;
    let (copy, slice) = (host.put_copy(POD, "web"), ENDPOINT_SLICE.keyed(&host.names.wake_slice()));

    host.annotate(SLEEP_REQUESTED, &host.now.to_string());
    host.step_until(|host| host.replicas() != [1, 1]).await;
    assert_eq!((host.replicas(), host.api.get(&copy).is_some()), ([1, 0], true));
    host.step_until(|host| host.replicas() != [1, 0]).await;
    assert_eq!((host.replicas(), host.api.get(&copy)), ([0, 0], None));
    assert_eq!(host.get(&slice).each("endpoints[].addresses[]"), ["10.244.9.9"]);
    host.run_until("Asleep", "Requested").await;
    assert_eq!((host.condition("Ready").text("status"), host.reason("Ready").as_str()), ("True", "Asleep"));

    host.annotate(WAKE_REQUESTED, &host.now.to_string());
    host.step_until(|host| host.replicas() != [0, 0]).await;
    assert_eq!(host.replicas(), [1, 1]);
    host.step().await;
    assert!(host.api.get(&slice).is_some(), "the Service would have no endpoint");
    let (labels, ready) = (json!({"kubernetes.io/service-name": "dev"}), json!({"conditions": {"ready": true}}));
    host.api.put(&ENDPOINT_SLICE.at("team", "dev-x"), json!({"metadata": {"labels": labels}, "endpoints": [ready]}));
    host.run_until("Asleep", "Awake").await;
    assert_eq!(host.api.get(&slice), None);
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_would_lose_its_objects_stays_awake() {
    let mut host = Host::running(json!({"controlPlane": {"storage": {"ephemeral": true}}}), json!({})).await;
    host.annotate(SLEEP_REQUESTED, &host.now.to_string());
    host.run_until("Asleep", "EphemeralStore").await;
    host.step().await;
    assert_eq!(host.replicas(), [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_spare_neither_idles_nor_expires_by_default_and_its_idle_time_starts_at_the_claim() {
    let owned_by = |kind: &str| {
        let owner = json!({"apiVersion": "sublet.dev/v1alpha1", "kind": kind, "name": "ci", "uid": "1"});
        json!({"metadata": {"ownerReferences": [owner]}})
    };
    let mut host = Host::new(json!({"sleep": {"afterIdleSeconds": 60}}), json!({"ttl": {"defaultSeconds": 60}}));
    host.api.put(&host.address(), owned_by("VirtualClusterPool"));
    host.run_until("Ready", "Ready").await;
    host.now += std::time::Duration::from_hours(1);
    host.step().await;
    assert_eq!((host.reason("Asleep").as_str(), host.cluster().has("status.expiresAt")), ("Awake", false));

    host.api.put(&host.address(), owned_by("VirtualClusterClaim"));
    host.annotate(WAKE_REQUESTED, &host.now.to_string());
    host.step().await;
    assert_eq!(host.reason("Asleep"), "Awake");
    host.run_until("Asleep", "Idle").await;
}
