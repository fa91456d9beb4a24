use std::time::Duration;

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::kinds::ROUTES;
use sublet_core::names::SERVICE_NAME;
use sublet_core::resource::{Address, ENDPOINT_SLICE, INGRESS, NETWORK_POLICY, POD, SERVICE};
use sublet_core::sleep::{SLEEP_REQUESTED, WAKE_REQUESTED};

use super::host::{Host, install};
use crate::names::WAKE_POLICY;

/// Makes a Service that an Ingress and a route each use one port of, and returns where its slice would be.
fn put_site(host: &Host, name: &str) -> Address {
    let service = host.put_copy(SERVICE, name);
    let ports = json!([{"name": "http", "port": 80}, {"name": "grpc", "port": 90}, {"name": "admin", "port": 99}]);
    host.api.put(&service, json!({"spec": {"selector": {"app": name}, "ports": ports}}));
    let backend = json!({"service": {"name": service.key.name, "port": {"name": "http"}}});
    host.api.put(&host.put_copy(INGRESS, name), json!({"spec": {"defaultBackend": backend}}));
    let rule = json!({"backendRefs": [{"name": service.key.name, "port": 90}]});
    host.api.put(&host.put_copy(ROUTES[0], name), json!({"spec": {"rules": [rule]}}));
    ENDPOINT_SLICE.at(&service.key.namespace, &format!("{}-wake", service.key.name))
}

async fn asleep(class: Value) -> (Host, Address) {
    let mut host = Host::running(json!({}), class).await;
    let (slice, pod) = (put_site(&host, "web"), host.put_copy(POD, "web"));
    host.annotate(SLEEP_REQUESTED, &host.now.to_string());
    host.step_until(|host| host.api.get(&slice).is_some()).await;
    assert!(host.api.get(&pod).is_some(), "the Service had no endpoint for a while");
    host.run_until("Asleep", "Requested").await;
    (host, slice)
}

async fn wake(host: &mut Host) {
    host.annotate(WAKE_REQUESTED, &host.now.to_string());
    let (labels, ready) = (json!({SERVICE_NAME: "dev"}), json!({"conditions": {"ready": true}}));
    host.api.put(&ENDPOINT_SLICE.at("team", "dev-x"), json!({"metadata": {"labels": labels}, "endpoints": [ready]}));
    host.run_until("Asleep", "Awake").await;
}

fn policy(host: &Host) -> Value {
    host.get(&NETWORK_POLICY.keyed(&host.names.in_workloads(WAKE_POLICY)))
}

#[tokio::test(start_paused = true)]
async fn a_backend_leads_to_the_operator_from_before_its_pods_stop_until_one_is_ready_again() {
    let (mut host, slice) = asleep(json!({})).await;
    let written = host.get(&slice);
    assert_eq!(written.each("ports[].name"), ["grpc", "http"]);
    assert_eq!(written.each("endpoints[].addresses[]"), ["10.244.9.9"]);
    host.step().await;
    host.api.requests();
    host.step().await;
    assert_eq!(host.api.requests(), [""; 0], "a sleeping tenant costs no request");

    wake(&mut host).await;
    let pod = POD.at(host.names.id.as_str(), "new");
    let manager = "endpointslice-controller.k8s.io";
    let computed = json!({
        "metadata": {"labels": {SERVICE_NAME: written.label(SERVICE_NAME), "endpointslice.kubernetes.io/managed-by": manager}},
        "ports": [{"name": "http", "port": 8080}],
        "endpoints": [{"addresses": ["10.244.2.2"], "conditions": {"ready": true}, "targetRef": {"name": "new"}}],
    });
    host.api.put(&ENDPOINT_SLICE.at(host.names.id.as_str(), "web-x"), computed);
    host.step().await;
    assert!(host.api.get(&slice).is_some(), "the endpoint is of a pod that is gone");
    host.api.put(&pod, json!({}));
    host.step_until(|host| host.api.get(&slice).is_none()).await;

    host.api.remove(&pod);
    host.step().await;
    assert!(host.api.get(&slice).is_none() && !policy(&host).is_null());
    tokio::time::sleep(Duration::from_mins(1)).await;
    host.step_until(|host| policy(host).is_null()).await;
}

#[tokio::test(start_paused = true)]
async fn a_new_leader_takes_the_slices_over_and_gives_up_on_a_backend_that_never_starts() {
    let (mut host, slice) = asleep(json!({})).await;
    for (ip, wakes) in [("10.244.9.10", false), ("10.244.9.11", true)] {
        if wakes {
            wake(&mut host).await;
        }
        host.api.put(&POD.at("sublet-system", "operator"), json!({"status": {"podIPs": [{"ip": ip}]}}));
        host.restart_operator(install());
        host.step_until(|host| host.get(&slice).each("endpoints[].addresses[]") == [ip]).await;
    }
    host.now += Duration::from_mins(10);
    host.step().await;
    assert_eq!(host.api.get(&slice), None);
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_opts_out_or_is_paused_has_no_slice() {
    let (mut host, slice) = asleep(json!({})).await;
    for (off, on) in [
        (json!({"sleep": {"wakeOnTraffic": false}}), json!({"sleep": {"wakeOnTraffic": true}})),
        (json!({"paused": true}), json!({"paused": false})),
    ] {
        host.edit(off);
        host.step().await;
        assert!(host.api.get(&slice).is_none() && policy(&host).is_null());
        host.edit(on);
        host.step_until(|host| host.api.get(&slice).is_some()).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_operators_policy_isolates_no_pod_that_was_open() {
    let (host, _) = asleep(json!({"network": {"unisolated": true}})).await;
    assert_eq!(policy(&host).each("spec.podSelector.matchExpressions[].key"), ["sublet.dev/ingress-policy"]);
}

#[tokio::test(start_paused = true)]
async fn backends_beyond_the_limit_get_no_port_and_an_event() {
    let mut host = Host::running(json!({}), json!({})).await;
    let slices: Vec<_> = (10..27).map(|index| put_site(&host, &format!("web{index}"))).collect();
    host.annotate(SLEEP_REQUESTED, &host.now.to_string());
    host.run_until("Asleep", "Requested").await;
    assert_eq!(slices.iter().position(|slice| host.api.get(slice).is_none()), Some(16));
    let events = host.api.list(sublet_core::resource::Resource::new("events.k8s.io/v1", "Event", "events"));
    assert!(events.iter().any(|event| event["reason"] == "TooManyBackends"), "{events:?}");
}
