use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::STATEFUL_SET;

use super::host::Host;

const FLAG: &str = "--service-account-jwks-uri=";
const ISSUER: &str = "--service-account-issuer=https://kubernetes.default.svc.cluster.local";
const INTERNAL: &str = "https://kubernetes.default.svc.cluster.local/openid/v1/jwks";

fn jwks_uri(host: &Host) -> Option<String> {
    let [template, _] = host.templates();
    let words = template.each("spec.containers[].command[]");
    assert!(words.iter().any(|word| word.text("") == ISSUER), "existing tokens have another issuer");
    words.iter().find_map(|word| word.text("").strip_prefix(FLAG)).map(str::to_owned)
}

#[tokio::test(start_paused = true)]
async fn discovery_names_the_keys_at_the_external_address_if_there_is_one() {
    let grants = json!({"expose": {"types": ["Ingress", "LoadBalancer"], "domain": "apis.test", "port": 8443}});
    for (expose, wanted) in [
        (Value::Null, INTERNAL),
        (json!({"type": "LoadBalancer"}), INTERNAL),
        (json!({"type": "Ingress"}), "https://dev.team.apis.test:8443/openid/v1/jwks"),
    ] {
        let host = Host::new(json!({"expose": expose}), grants.clone());
        host.reconcile().await;
        assert_eq!(jwks_uri(&host).as_deref(), Some(wanted));
    }
}

#[tokio::test(start_paused = true)]
async fn a_control_plane_without_a_jwks_uri_is_not_restarted_for_it_until_its_version_is_edited() {
    let mut host = Host::running(json!({}), json!({})).await;
    let [mut template, _] = host.templates();
    template.visit("spec.containers[]", &mut |container| {
        container.retain("command", |word| !word.text("").starts_with(FLAG));
    });
    host.api.put(&STATEFUL_SET.keyed(&host.names.key), json!({"spec": {"template": template}}));
    for _ in 0..2 {
        host.step().await;
        assert_eq!(host.templates()[0], template);
    }
    host.edit(json!({"version": "1.34"}));
    host.step_until(|host| jwks_uri(host).is_some()).await;
    for _ in 0..3 {
        host.step().await;
        assert_eq!(jwks_uri(&host).as_deref(), Some(INTERNAL));
    }
}

#[tokio::test(start_paused = true)]
async fn the_issuer_is_in_the_cluster_domain_and_no_oidc_provider_can_have_it() {
    let own = "https://kubernetes.default.svc.corp.test";
    let mut host = Host::running(json!({"clusterDomain": "corp.test"}), json!({})).await;
    let template = host.templates()[0].to_string();
    assert!(template.contains(&format!("--service-account-issuer={own}")) && !template.contains("cluster.local"));
    host.edit(json!({"access": {"oidc": [{"issuer": own, "audiences": ["kubectl"]}]}}));
    host.run_until("Stalled", "InvalidSpec").await;
}
