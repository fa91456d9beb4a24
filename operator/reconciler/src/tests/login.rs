use std::time::Duration;

use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, PublicKeyData};
use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::VIRTUAL_CLUSTER_LOGIN;
use sublet_testing::settle;
use x509_parser::pem::parse_x509_pem;

use super::host::Host;
use crate::login::plan;

/// The login after the operator has looked at it this long after its creation.
async fn answered(host: &Host, spec: Value, after: u64) -> Value {
    let address = VIRTUAL_CLUSTER_LOGIN.at("team", "login");
    host.api.remove(&address);
    host.api.set_time(&host.now.to_string());
    host.api.put(&address, json!({"spec": spec}));
    settle().await;
    let (write, _) = plan(host.controller.store(), &address.key, host.now + Duration::from_secs(after));
    host.controller.applier.write_all(write).await.unwrap();
    host.get(&address)
}

#[tokio::test(start_paused = true)]
async fn a_certificate_names_the_user_and_every_group_under_a_prefix_and_lasts_five_minutes_from_the_request() {
    let (host, key) =
        (Host::running(json!({}), json!({})).await, KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).unwrap());
    let groups = ["system:masters", "é, O=x", &"g".repeat(300)];
    let spec = json!({"clusterName": "dev", "username": "ada", "groups": groups, "publicKey": key.public_key_pem()});
    let login = answered(&host, spec, 30).await;
    let [leaf, ca] = ["status.certificate", "status.certificateAuthority"]
        .map(|path| parse_x509_pem(login.text(path).as_bytes()).unwrap().1);
    let (leaf, ca) = (leaf.parse_x509().unwrap(), ca.parse_x509().unwrap());
    leaf.verify_signature(Some(ca.public_key())).unwrap();
    assert_eq!(leaf.public_key().raw, key.subject_public_key_info());
    assert_eq!(leaf.subject().iter_common_name().next().unwrap().as_str().unwrap(), "host:ada");
    let found: Vec<_> = leaf.subject().iter_organization().map(|group| group.as_str().unwrap()).collect();
    assert_eq!(found, groups.map(|group| format!("host:{group}")));
    assert_eq!(leaf.validity().not_after.timestamp(), host.now.as_second() + 300);
    assert!(!leaf.is_ca());
}

#[tokio::test(start_paused = true)]
async fn a_login_that_cannot_be_granted_says_why_and_an_old_one_is_deleted_unanswered() {
    let host = Host::running(json!({}), json!({})).await;
    let spec = |cluster| json!({"clusterName": cluster, "username": "ada", "publicKey": "text"});
    assert!(answered(&host, spec("dev"), 0).await.text("status.refusal").starts_with("spec.publicKey"));
    assert!(answered(&host, spec("other"), 0).await.text("status.refusal").contains("no VirtualCluster team/other"));
    assert!(answered(&host, spec("dev"), 61).await.is_null());
}
