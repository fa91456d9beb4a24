use std::fs::{self, File};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sublet_core::json::Json;

use super::bolt;
use super::contents::Contents;
use super::protobuf::Message;
use crate::task::Payload;

fn scratch(name: &str, bytes: &[u8]) -> std::path::PathBuf {
    let path = std::env::temp_dir().join(format!("sublet-{name}-{}", std::process::id()));
    fs::write(&path, bytes).unwrap();
    path
}

fn message(fields: &[(u64, &[u8])]) -> Vec<u8> {
    let mut message = Message::default();
    for (field, bytes) in fields {
        message.set(*field, *bytes);
    }
    message.encode()
}

fn built_in(kind: &str, namespace: &str, name: &str) -> Vec<u8> {
    stored(kind, &[(1, name.as_bytes()), (3, namespace.as_bytes())])
}

fn fixture(kind: &str, namespace: &str, name: &str) -> Vec<u8> {
    let label = message(&[(1, b"sublet.dev/fixture"), (2, b"true")]);
    stored(kind, &[(1, name.as_bytes()), (3, namespace.as_bytes()), (11, &label)])
}

fn stored(kind: &str, metadata: &[(u64, &[u8])]) -> Vec<u8> {
    let object = message(&[(1, &message(metadata))]);
    [&b"k8s\0"[..], &message(&[(1, &message(&[(1, b"v1"), (2, kind.as_bytes())])), (2, &object)])].concat()
}

fn custom(name: &str, mut metadata: Value) -> Vec<u8> {
    metadata.set("name", name);
    metadata.set("uid", name);
    json!({"apiVersion": "example.com/v1", "kind": "Pod", "metadata": metadata}).to_string().into()
}

#[test]
fn only_the_namespaces_objects_are_taken_and_each_comes_before_what_uses_or_owns_it() {
    let owned = |owner: &str| json!({"namespace": "shop", "ownerReferences": [{"uid": owner, "controller": true}]});
    let keys = [
        ("/configmaps/other/shop", built_in("ConfigMap", "other", "shop")),
        ("/configmaps/shop/kube-root-ca.crt", built_in("ConfigMap", "shop", "kube-root-ca.crt")),
        ("/example.com/pods/shop/a", custom("a", json!({"namespace": "shop"}))),
        ("/example.com/pods/shop/b", custom("b", owned("a"))),
        ("/example.com/pods/shop/c", custom("c", owned("b"))),
        ("/example.com/pods/shop/gone", custom("gone", json!({"namespace": "shop", "deletionTimestamp": "now"}))),
        ("/example.com/shop/cluster-scoped", custom("cluster-scoped", json!({}))),
        ("/limitranges/shop/sublet-tenant", fixture("LimitRange", "shop", "sublet-tenant")),
        ("/namespaces/shop", built_in("Namespace", "", "shop")),
        ("/resourcequotas/shop/quota", built_in("ResourceQuota", "shop", "quota")),
        ("/secrets/shop/password", built_in("Secret", "shop", "password")),
        ("/secrets/shop/sealed", [&b"k8s:enc:secretbox:v1:sublet:"[..], &[7; 80]].concat()),
    ];
    let line = |(key, value): &(&str, Vec<u8>)| {
        json!({"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(value)}).to_string() + "\n"
    };
    let path = scratch("keys", keys.iter().map(line).collect::<String>().as_bytes());
    let contents = Contents::of(&path, Payload::Keys, "shop", BASE64_STANDARD.encode([1; 32])).unwrap();
    let names: Vec<_> =
        contents.order.iter().map(|place| contents.get(*place).unwrap().head.name().to_owned()).collect();
    assert_eq!(names, ["password", "c", "b", "a", "quota"]);
    assert_eq!(contents.left_out, [("Pod gone".to_owned(), "it was being deleted")]);
    assert_eq!(contents.unreadable, ["/secrets/shop/sealed"]);
    assert!(contents.namespace.is_some());
    assert!(Contents::of(&path, Payload::Keys, "other", String::new()).unwrap().namespace.is_none());
    for path in [path.with_extension("own"), path] {
        fs::remove_file(path).unwrap();
    }
}

#[test]
fn what_is_no_database_is_refused() {
    for bytes in [&[][..], &[0; 8192], &[0xff; 8192]] {
        let path = scratch("bolt", bytes);
        let error = bolt::scan(&File::open(&path).unwrap(), |_, _| Ok(())).unwrap_err();
        assert_eq!(error.to_string(), "the snapshot in the file cannot be read");
        fs::remove_file(path).unwrap();
    }
}
