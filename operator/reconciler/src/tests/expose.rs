use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{INGRESS, SECRET, SERVICE};

use super::host::Host;
use crate::resources::expose::ROUTE_RESOURCES;

fn exposed(asked: &Value) -> Host {
    let grants = json!({
        "types": ["NodePort", "LoadBalancer", "Ingress", "TLSRoute", "Route"],
        "nodeAddress": "nodes.test",
        "domain": "apis.test",
        "port": 8443,
        "gateway": {"namespace": "edge", "name": "tls"},
        "annotations": {"example.com/scheme": "internal"},
    });
    Host::new(json!({"expose": asked}), json!({"expose": grants}))
}

#[tokio::test(start_paused = true)]
async fn a_type_needs_its_grant_and_what_the_class_must_say_for_it() {
    let cases = [("NodePort", "nodeAddress"), ("Ingress", "domain"), ("TLSRoute", "gateway"), ("Route", "domain")];
    for (kind, needed) in cases {
        let host = exposed(&json!({"type": kind}));
        for (lacking, reason) in [(needed, "InvalidSpec"), ("types", "NotAllowed")] {
            host.edit_class(json!({"expose": {lacking: null}}));
            host.reconcile().await;
            host.assert_condition("Stalled", reason, lacking);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_endpoint_follows_the_type() {
    for (asked, wanted) in [
        (json!({"type": "NodePort"}), "https://nodes.test:30001"),
        (json!({"type": "NodePort", "address": "2001:DB8:0::1"}), "https://[2001:db8::1]:30001"),
        (json!({"type": "LoadBalancer"}), "https://lb.test:443"),
        (json!({"type": "LoadBalancer", "address": "mine.test"}), "https://mine.test:443"),
        (json!({"type": "TLSRoute"}), "https://dev.team.apis.test:8443"),
    ] {
        let host = exposed(&asked);
        host.reconcile().await;
        let mut service = host.get(&SERVICE.keyed(&host.names.key));
        service["spec"]["ports"][0]["nodePort"] = 30001.into();
        service.set("status.loadBalancer.ingress", json!([{"ip": "192.0.2.9", "hostname": "lb.test"}]));
        host.api.put(&SERVICE.of(&service), service.clone());
        host.reconcile().await;
        assert_eq!(host.cluster().text("status.externalEndpoint"), wanted);
    }
    let host = exposed(&json!({"type": "LoadBalancer"}));
    host.reconcile().await;
    assert_eq!(host.reason("Exposed"), "AddressPending");
}

#[tokio::test(start_paused = true)]
async fn a_route_leads_the_tenants_hostname_to_its_service_and_goes_with_its_type() {
    let host = exposed(&Value::Null);
    for (kind, hostname, service) in [
        ("Ingress", "spec.rules[].host", "spec.rules[].http.paths[].backend.service.name"),
        ("TLSRoute", "spec.hostnames[]", "spec.rules[].backendRefs[].name"),
        ("Route", "spec.host", "spec.to.name"),
    ] {
        host.edit(json!({"expose": {"type": kind}}));
        host.reconcile().await;
        let resource = ROUTE_RESOURCES.into_iter().find(|resource| resource.kind == kind).unwrap();
        let route = host.get(&resource.at("team", "dev-api"));
        assert_eq!([route.each(hostname)[0], route.each(service)[0]], ["dev.team.apis.test", "dev"]);
        assert_eq!(route.annotation("example.com/scheme"), Some("internal"));
    }
    assert!(host.api.list(INGRESS).is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_class_can_give_one_tenant_a_hostname_outside_its_domain() {
    let host = exposed(&json!({"type": "Ingress"}));
    for (grants, wanted) in [
        (json!({"hostnames": {"team/other": "other.test"}}), "dev.team.apis.test"),
        (json!({"hostnames": {"team/dev": "kept.test"}, "domain": null}), "kept.test"),
    ] {
        host.edit_class(json!({"expose": grants}));
        host.reconcile().await;
        assert_eq!(host.get(&INGRESS.at("team", "dev-api")).each("spec.rules[].host"), [wanted]);
        assert_eq!(host.cluster().text("status.externalEndpoint"), format!("https://{wanted}:8443"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_certificate_is_issued_again_only_for_a_name_that_it_lacks() {
    let host = exposed(&Value::Null);
    let mut certificates = Vec::new();
    for spec in [
        json!({}),
        json!({"controlPlane": {"certSANs": ["dev.team.apis.test", "*.old.test", "2001:DB8:0::1"]}}),
        json!({"expose": {"type": "Ingress"}}),
    ] {
        host.edit(spec);
        host.reconcile().await;
        certificates.push(host.get(&SECRET.keyed(&host.names.pki()))["data"]["apiserver.crt"].clone());
    }
    assert!(certificates[0] != certificates[1] && certificates[1] == certificates[2]);
}
