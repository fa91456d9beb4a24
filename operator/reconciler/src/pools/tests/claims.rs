use std::time::Duration;

use serde_json::json;
use sublet_core::json::Json;
use sublet_core::resource::{CLASS, VIRTUAL_CLUSTER};
use sublet_core::sleep::WAKE_REQUESTED;

use super::world::{World, claim, condition, pool, secret};

#[tokio::test(start_paused = true)]
async fn a_claim_is_ready_after_four_writes_and_its_secret_follows_the_tenants() {
    let world = World::full(json!({"size": 1}), json!({})).await;
    let spare = world.tenants().remove(0);
    world.api.requests();
    let held = world.add_claim("a");
    world.reconcile().await;
    let (requests, name) = (world.writes(), spare.name());
    let ends =
        ["claims/a".to_owned(), format!("clusters/{name}"), "secrets/a-kubeconfig".into(), "claims/a/status".into()];
    assert!(
        requests.len() > 4 && requests.iter().zip(&ends).all(|(one, end)| one.ends_with(end.as_str())),
        "{requests:?}"
    );
    world.assert_ready(&held, "Ready", name);
    let tenant = world.tenant_of(&held);
    assert_eq!(tenant.each("metadata.ownerReferences[].uid"), [world.get(&held).uid()]);
    assert_eq!(tenant.int("metadata.generation"), spare.int("metadata.generation"));
    assert_eq!(world.get(&secret("a"))["data"], world.get(&secret(name))["data"]);

    world.api.put(&secret(name), json!({"data": {"value": null, "external": "bmV3"}}));
    world.reconcile().await;
    assert_eq!(world.get(&secret("a"))["data"], json!({"external": "bmV3"}));
}

#[tokio::test(start_paused = true)]
async fn claims_take_a_ready_spare_then_a_sleeping_one_then_a_new_tenant() {
    let mut world = World::full(json!({"size": 1, "asleep": 1}), json!({})).await;
    let all = ["a", "b", "c"].map(|name| world.add_claim(name));
    world.reconcile().await;
    for (held, reason) in all.iter().zip(["Ready", "Waking", "Starting"]) {
        world.assert_ready(held, reason, "");
    }
    assert_eq!(world.tenant_of(&all[1]).annotation(WAKE_REQUESTED), Some(world.now.to_string().as_str()));
    assert_eq!([world.api.get(&secret("b")), world.api.get(&secret("c"))], [None, None]);

    let (starting, late) = (world.spares(), world.add_claim("d"));
    world.reconcile().await;
    assert!(starting.iter().any(|spare| spare.uid() == world.tenant_of(&late).uid()));
    world.run().await;
    for held in all.iter().chain([&late]) {
        world.assert_ready(held, "Ready", "");
    }
}

#[tokio::test(start_paused = true)]
async fn a_secret_of_someone_elses_is_left_alone() {
    let mut world = World::full(json!({"size": 1}), json!({})).await;
    world.api.put(&secret("a"), json!({"data": {"value": "bWluZQ=="}}));
    let (theirs, held) = (world.get(&secret("a")), world.add_claim("a"));
    world.run().await;
    world.assert_ready(&held, "NameConflict", "a-kubeconfig");
    world.writes();
    world.reconcile().await;
    assert_eq!(world.writes(), [""; 0]);
    world.api.delete(&held);
    world.run().await;
    assert_eq!((world.api.get(&held), world.get(&secret("a"))), (None, theirs));
}

#[tokio::test(start_paused = true)]
async fn a_claim_cannot_name_a_tenant_that_is_not_a_spare() {
    let mut world = World::full(json!({"size": 1}), json!({})).await;
    let other = VIRTUAL_CLUSTER.at("team", "ci-private");
    world.edit(&other, json!({}));
    for (name, wanted) in [("a", "ci-private"), ("b", "ci-retained")] {
        world.api.put(&world.add_claim(name), json!({"metadata": {"annotations": {"sublet.dev/reserved": wanted}}}));
        world.run().await;
        world.assert_ready(&claim(name), "Ready", "");
        assert_ne!(world.tenant_of(&claim(name)).name(), wanted);
    }
    assert!(!world.get(&other).has("metadata.labels"));
}

#[tokio::test(start_paused = true)]
async fn deleting_a_claim_destroys_its_tenant_even_without_the_garbage_collector() {
    let world = World::full(json!({"size": 1}), json!({})).await;
    let held = world.add_claim("a");
    world.reconcile().await;
    let tenant = VIRTUAL_CLUSTER.of(&world.tenant_of(&held));
    assert!(world.api.get(&tenant).is_some());
    world.api.delete(&held);
    world.reconcile().await;
    assert_eq!([&held, &tenant, &secret("a")].map(|address| world.api.get(address)), [None, None, None]);
}

#[tokio::test(start_paused = true)]
async fn a_claim_whose_tenant_was_deleted_gets_no_other() {
    let mut world = World::full(json!({"size": 1}), json!({})).await;
    let held = world.add_claim("a");
    world.run().await;
    world.api.delete(&VIRTUAL_CLUSTER.of(&world.tenant_of(&held)));
    world.run().await;
    world.assert_ready(&held, "TenantLost", "was deleted");
    assert_eq!((world.api.get(&secret("a")), world.counts()), (None, [1, 0, 0, 0, 0]));
}

#[tokio::test(start_paused = true)]
async fn a_claim_ends_by_its_own_ttl_or_by_the_default_at_its_binding() {
    let mut world = World::full(json!({"size": 2}), json!({"ttl": {"defaultSeconds": 100}})).await;
    let (own, usual) = (world.add_claim("a"), world.add_claim("b"));
    world.edit(&own, json!({"ttlSeconds": 200}));
    world.run().await;
    world.edit(&CLASS.at("", "default"), json!({"ttl": {"defaultSeconds": 1}}));
    world.run().await;
    assert_eq!(world.get(&usual).text("status.expiresAt"), "2026-01-01T00:01:40Z");
    for left in [1, 0] {
        world.now += Duration::from_secs(100);
        world.run().await;
        assert_eq!((world.api.get(&usual), world.api.get(&own).is_some()), (None, left == 1));
        assert_eq!(world.counts()[4], left);
    }
}

#[tokio::test(start_paused = true)]
async fn the_end_of_a_tenants_life_bounds_its_claim_and_an_old_spare_is_not_handed_out() {
    let mut world = World::full(json!({"size": 2}), json!({"ttl": {"maxSeconds": 1200}})).await;
    let first = world.tenants();
    for spare in &first {
        world.api.put(&VIRTUAL_CLUSTER.of(spare), json!({"status": {"expiresAt": "2026-01-01T00:20:00Z"}}));
    }
    world.now += Duration::from_mins(6);
    let early = world.add_claim("a");
    world.reconcile().await;
    assert_eq!(world.get(&early).text("status.expiresAt"), "2026-01-01T00:20:00Z");
    assert_eq!(world.counts(), [1, 0, 2, 1, 1]);

    world.now += Duration::from_mins(5);
    let late = world.add_claim("b");
    world.reconcile().await;
    world.assert_ready(&late, "Starting", "");
    assert_eq!(first.iter().filter(|spare| world.api.get(&VIRTUAL_CLUSTER.of(spare)).is_some()).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn at_the_classs_limit_a_claim_waits_for_room_and_gets_it_before_the_pool() {
    let mut world = World::full(json!({"size": 1}), json!({"maxTenantsPerNamespace": 1})).await;
    let (first, second) = (world.add_claim("a"), world.add_claim("b"));
    world.run().await;
    world.assert_ready(&second, "TenantLimit", "maxTenantsPerNamespace");
    world.assert_ready(&pool(), "TenantLimit", "");
    assert!(!world.get(&second).is_condition_true("Stalled"));
    world.api.delete(&first);
    world.run().await;
    world.assert_ready(&second, "Ready", "");
    assert_eq!(world.tenants().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_claim_stalls_once_its_tenants_chart_has_failed_three_times() {
    let world = World::full(json!({"size": 1}), json!({})).await;
    let held = world.add_claim("a");
    world.reconcile().await;
    let mut tenant = world.tenant_of(&held);
    tenant.retain("status.conditions", |one| one["type"] != "Bootstrapped");
    tenant.push("status.conditions", condition("Bootstrapped", false, "ChartFailed"));
    for (failures, is_stalled) in [(2, false), (3, true)] {
        tenant.set("status.charts", json!([{"name": "b", "namespace": "a", "failures": failures}]));
        world.api.put(&VIRTUAL_CLUSTER.of(&tenant), tenant.pick(&["status"]));
        world.reconcile().await;
        world.assert_ready(&held, "ChartFailed", "");
        assert_eq!(world.get(&held).is_condition_true("Stalled"), is_stalled);
    }
}
