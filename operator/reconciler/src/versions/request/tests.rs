use serde::Deserialize;
use serde_json::{Value, json};
use sublet_core::json::Json;

use super::*;
use crate::control_plane::tests::typed;

/// On a host of 1.36. `running` is a VirtualCluster's status.
fn resolve(version: Option<&str>, class: &Value, running: &Value) -> Result<Versions, String> {
    let (class, running) = (
        Deserialize::deserialize(class).unwrap(),
        Running::of(None, &typed(json!({"metadata": {}, "spec": {}, "status": running}))),
    );
    let request = Request {
        version,
        class: &class,
        class_name: "c",
        running: running.as_ref(),
        host_minor: 36,
        keeps_data: true,
    };
    request.resolve().map_err(|problem| problem.message)
}

/// Kubernetes, each etcd in order, and CoreDNS.
fn summary(version: Option<&str>, class: &Value, running: &Value) -> String {
    let Versions { kubernetes, etcd, etcd_steps, dns, .. } = resolve(version, class, running).unwrap();
    let images = [vec![etcd], etcd_steps, vec![dns]].concat();
    images.iter().filter_map(|image| catalogue::tag(image)).fold(kubernetes, |line, tag| line + " " + tag)
}

#[test]
fn a_new_tenant_gets_the_hosts_minor_version_within_what_its_class_allows() {
    let new = |class: Value| summary(None, &class, &Value::Null);
    assert_eq!(new(json!({})), "1.36.8 v3.6.14 v1.14.2");
    assert_eq!(new(json!({"defaultVersion": "1.33"})), "1.33.13 v3.5.33 v1.12.0");
    assert_eq!(new(json!({"allowedVersions": ["1.33", "v1.34.3", "1.37"]})), "1.34.3 v3.6.14 v1.12.1");
    assert_eq!(new(json!({"versions": [{"minor": "1.36", "kubernetes": "1.36.3"}]})), "1.36.3 v3.6.14 v1.14.2");
    assert_eq!(summary(Some("v1.35"), &json!({}), &Value::Null), "1.35.12 v3.6.14 v1.13.1");
}

#[test]
fn a_tenant_newer_than_the_host_needs_the_classs_word_unless_it_runs_already() {
    assert!(resolve(Some("1.37"), &json!({}), &Value::Null).unwrap_err().contains("allowNewerThanHost"));
    assert!(resolve(Some("1.37"), &json!({}), &json!({"version": "1.36.1"})).is_err());
    assert!(resolve(Some("1.37"), &json!({"allowNewerThanHost": true}), &Value::Null).is_ok());
    assert!(resolve(Some("1.37.2"), &json!({}), &json!({"version": "1.37.1"})).is_ok());
}

#[test]
fn a_version_moves_only_on_request_and_by_one_minor() {
    let class = json!({"defaultVersion": "1.34.1"});
    let from = |running: &str, asked| resolve(asked, &class, &json!({"version": running})).map(|to| to.kubernetes);
    assert_eq!(from("1.32.3", None).unwrap(), "1.32.3");
    assert_eq!(from("1.32.3", Some("v1.33.4")).unwrap(), "1.33.4");
    assert_eq!(from("1.33.99", Some("1.33")).unwrap(), "1.33.99");
    assert!(from("1.32.3", Some("1.34")).unwrap_err().contains("to 1.33 first"));
    assert!(from("1.33.4", Some("1.32.3")).unwrap_err().contains("downgrade"));
    assert!(resolve(Some("1.20.0"), &class, &Value::Null).unwrap_err().contains("older"));
    assert!(resolve(Some("1.99"), &class, &Value::Null).unwrap_err().contains("has no 1.99"));
}

#[test]
fn a_refused_version_comes_with_those_that_would_work() {
    let class = json!({"allowedVersions": ["1.31.9", "1.33", "1.33.13", "v1.34.3", "1.37"]});
    for version in ["1.20.0", "1.37", "1.99"] {
        let refusal = resolve(Some(version), &class, &Value::Null).unwrap_err();
        assert!(refusal.ends_with("the versions on offer are 1.33.13, 1.34.3"), "{refusal}");
    }
}

#[test]
fn a_tenant_of_the_first_release_keeps_its_versions_until_it_asks() {
    let (class, running) = (json!({}), json!({"version": "1.34.3"}));
    for unedited in [None, Some("1.34.3"), Some("v1.34.3")] {
        assert_eq!(summary(unedited, &class, &running), "1.34.3 3.5.16-0 v1.8.4");
    }
    assert_eq!(summary(Some("1.34"), &class, &running), "1.34.13 3.5.16-0 v3.5.33 v3.6.14 v1.12.1");
}

#[test]
fn a_newer_catalogue_moves_no_tenant_and_an_older_one_no_etcd_back() {
    let components = json!({"requestedVersion": "1.35", "etcd": "etcd:v3.7.0", "dns": "dns:v1.0.0"});
    let running = json!({"version": "1.35.1", "components": components});
    assert_eq!(summary(Some("1.35"), &json!({}), &running), "1.35.1 v3.7.0 v1.0.0");
    assert_eq!(summary(Some("1.36"), &json!({}), &running), "1.36.8 v3.7.0 v1.14.2");
}

#[test]
fn the_etcd_that_a_class_names_is_reached_safely_or_not_at_all() {
    let running = json!({"version": "1.35.1", "components": {"etcd": "etcd:v3.6.5", "dns": "dns:v1.0.0"}});
    let naming = |etcd: &str| json!({"images": {"etcd": etcd}});
    assert_eq!(summary(None, &naming("etcd:v3.7.1"), &running), "1.35.1 v3.6.5 v3.6.14 v3.7.1 v1.0.0");
    assert!(resolve(None, &naming("etcd:v3.5.33"), &running).unwrap_err().contains("downgrade"));
}

#[test]
fn a_class_that_changed_beside_the_first_release_does_not_tell_what_a_tenant_ran() {
    let mut set =
        json!({"spec": {"template": {"spec": {"containers": [{"name": "etcd", "image": "r.test/etcd:3.5.16-0"}]}}}});
    set.set_annotation(VERSION, "1.34.3");
    let class = Deserialize::deserialize(json!({"images": {"etcd": "etcd:v3.6.14", "dns": "dns:v1.12.9"}})).unwrap();
    let running = Running::of(Some(&typed(set)), &VirtualCluster::default());
    let request = Request {
        version: None,
        class: &class,
        class_name: "c",
        running: running.as_ref(),
        host_minor: 36,
        keeps_data: true,
    };
    let Versions { etcd, etcd_steps, dns, own_dns, .. } = request.resolve().unwrap();
    assert_eq!((etcd.as_str(), etcd_steps.join(" ").as_str()), ("r.test/etcd:3.5.16-0", "etcd:v3.5.33 etcd:v3.6.14"));
    assert_eq!([dns, own_dns], ["dns:v1.12.9", "coredns/coredns:v1.12.1"]);
}
