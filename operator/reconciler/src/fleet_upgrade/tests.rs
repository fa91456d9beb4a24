use serde_json::Value;
use sublet_core::json::{Json, merge};

use super::tenant::STARTED_AT;
use super::*;
use crate::control_plane::tests::typed;
use crate::imposed::CLASS_VERSION;

const NOW: &str = "2026-01-03T02:30:00Z";
const EARLIER: &str = "2026-01-03T02:25:00Z";

fn condition(type_: &str, status: &str, reason: &str, since: &str) -> Value {
    json!({"type": type_, "status": status, "reason": reason, "message": "why", "lastTransitionTime": since})
}

fn tenant(name: &str, version: &str, changes: &Value) -> Value {
    let status = json!({"version": version, "conditions": [condition("Ready", "True", "Ready", EARLIER)]});
    let mut cluster = json!({"metadata": {"namespace": "team", "name": name}, "spec": {}, "status": status});
    merge(&mut cluster, changes);
    cluster
}

/// One that was given a release a moment ago.
fn given(name: &str, running: &str, release: &str, conditions: &[Value]) -> Value {
    let metadata = json!({"labels": {"canary": "true"}, "annotations": {CLASS_VERSION: release, STARTED_AT: EARLIER}});
    let mut cluster = tenant(name, running, &json!({"metadata": metadata}));
    cluster.set("status.components.requestedVersion", (running == release).then_some(release));
    for condition in conditions {
        cluster.push("status.conditions", condition.clone());
    }
    cluster
}

/// The reason, and then each write as `name=release`, and each tenant that is left out.
fn outcome(changes: &Value, clusters: &[Value]) -> Vec<String> {
    let mut upgrade = json!({"version": "1.34", "waves": [{"selector": "canary"}]});
    merge(&mut upgrade, changes);
    let class: VirtualClusterClassSpec = typed(json!({"allowedVersions": ["1.32.1", "1.33.2", "1.34.3", "1.34.4"]}));
    let (upgrade, mut writes, mut skipped) = (typed(upgrade), Vec::new(), Vec::new());
    let (rollout, clusters) = (Rollout::new(&upgrade, &class, 34).unwrap(), clusters.iter().cloned().map(typed));
    let cause = rollout.advance(&class, clusters, NOW.parse().unwrap(), &mut writes, &mut skipped);
    let written = |write: &Write| {
        format!("{}={}", write.address.key.name, write.body.annotation(CLASS_VERSION).unwrap_or_default())
    };
    [cause.reason].into_iter().chain(writes.iter().map(written)).chain(skipped).collect()
}

fn plain(name: &str) -> Value {
    tenant(name, "1.33.2", &json!({}))
}

#[test]
fn a_wave_ends_before_the_next_begins_and_only_so_many_go_at_once() {
    let (three, canary) =
        (json!({"maxConcurrent": 3}), tenant("c", "1.33.2", &json!({"metadata": {"labels": {"canary": ""}}})));
    assert_eq!(outcome(&three, &[plain("a"), canary]), ["Rolling", "c=1.34.4"]);
    assert_eq!(outcome(&three, &[plain("a"), given("c", "1.33.2", "1.34.4", &[])]), ["Rolling"]);
    let rest = [plain("a"), plain("b"), given("c", "1.34.4", "1.34.4", &[])];
    assert_eq!(outcome(&three, &rest), ["Rolling", "a=1.34.4", "b=1.34.4"]);
    assert_eq!(outcome(&json!({}), &rest), ["Rolling", "a=1.34.4"]);
    assert_eq!(outcome(&json!({"waveIntervalSeconds": 301}), &rest), ["OutsideWindow"]);
    assert_eq!(outcome(&three, &rest[2..]), ["Completed"]);
}

#[test]
fn none_begins_outside_the_window() {
    let window = |seconds| json!({"window": {"schedule": "0 3 * * sat", "timeZone": "Europe/Berlin", "durationSeconds": seconds}});
    assert_eq!(outcome(&window(1800), &[plain("a")]), ["OutsideWindow"]);
    assert_eq!(outcome(&window(1801), &[plain("a")]), ["Rolling", "a=1.34.4"]);
}

#[test]
fn each_kind_of_failure_halts_the_rest_until_the_tenant_is_skipped() {
    let mut late = given("c", "1.33.2", "1.34.4", &[]);
    late.set_annotation(STARTED_AT, "2026-01-03T01:00:00Z");
    for failed in [
        given("c", "1.33.2", "1.34.4", &[condition("Upgraded", "False", "SnapshotFailed", EARLIER)]),
        given("c", "1.34.4", "1.34.4", &[condition("Upgraded", "False", "UpgradeFailed", EARLIER)]),
        given("c", "1.33.2", "1.34.4", &[condition("Stalled", "True", "RolledBack", EARLIER)]),
        given("c", "1.34.4", "1.34.4", &[condition("ControlPlaneReady", "False", "Crashing", "2026-01-03T02:00:00Z")]),
        late,
    ] {
        let clusters = [plain("a"), failed];
        assert_eq!(outcome(&json!({"maxConcurrent": 5}), &clusters), ["Halted"]);
        assert_eq!(outcome(&json!({"skip": ["team/c"]}), &clusters)[..2], ["Rolling", "a=1.34.4"]);
    }
}

#[test]
fn a_release_that_never_served_is_taken_back_when_the_class_asks_for_another() {
    let failed = given("c", "1.33.2", "1.34.4", &[condition("Stalled", "True", "RolledBack", EARLIER)]);
    assert_eq!(outcome(&json!({"version": "1.34.3"}), &[failed]), ["Rolling", "c="]);
}

#[test]
fn no_minor_version_is_skipped_and_a_tenants_own_version_is_kept() {
    assert_eq!(outcome(&json!({}), &[tenant("a", "1.32.1", &json!({}))]), ["Rolling", "a=1.33.2"]);
    assert_eq!(
        outcome(&json!({}), &[tenant("a", "1.34.3", &json!({"spec": {"version": "1.34"}}))]),
        ["Rolling", "a=1.34.4"]
    );
    for (changes, words) in [
        (json!({"spec": {"version": "1.33"}}), "spec.version"),
        (json!({"spec": {"controlPlane": {"storage": {"ephemeral": true}}}}), "ephemeral"),
        (json!({"status": {"sleep": {"phase": "Asleep"}}}), "asleep"),
        (json!({"status": {"conditions": []}}), "not Ready"),
    ] {
        let found = outcome(&json!({}), &[tenant("a", "1.33.2", &changes)]);
        assert!(found.len() == 2 && found[0] == "Completed" && found[1].contains(words), "{found:?}");
    }
}

#[test]
fn a_version_that_the_class_does_not_offer_is_refused() {
    let upgrade = typed(json!({"version": "1.35"}));
    let error = Rollout::new(&upgrade, &VirtualClusterClassSpec::default(), 34).err().unwrap();
    assert!(error.starts_with("spec.upgrade.version: the versions on offer are"), "{error}");
}
