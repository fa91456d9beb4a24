use std::time::Duration;

use serde_json::{Value, json};
use sublet_core::json::Json;
use sublet_core::resource::{CLASS, VIRTUAL_CLUSTER};

use super::world::{World, condition, pool};
use crate::pools::template::check;

#[tokio::test(start_paused = true)]
async fn a_pool_fills_three_at_a_time_puts_its_extra_spares_to_sleep_and_is_then_quiet() {
    let template = json!({"metadata": {"labels": {"team": "a"}}, "spec": {"version": "1.34", "ttlSeconds": 60}});
    let mut world =
        World::new(json!({"size": 4, "asleep": 3, "template": template}), json!({"deletionPolicy": "Retain"}));
    world.reconcile().await;
    assert_eq!(world.counts(), [0, 0, 3, 0, 0]);
    world.assert_ready(&pool(), "Filling", "0 of 4 spares are ready");
    world.run().await;
    assert_eq!(world.counts(), [4, 3, 0, 0, 0]);
    world.assert_ready(&pool(), "Ready", "");
    for spare in world.tenants() {
        assert_eq!(spare["spec"], json!({"version": "1.34", "deletionPolicy": "Delete"}));
        assert_eq!(spare.label("team"), Some("a"));
    }
    world.api.requests();
    world.reconcile().await;
    assert_eq!(world.api.requests(), [""; 0]);

    for (size, asleep) in [(1, 2), (3, 0), (0, 2), (0, 0)] {
        world.edit(&pool(), json!({"size": size, "asleep": asleep}));
        world.run().await;
        assert_eq!(world.counts(), [size, asleep, 0, 0, 0]);
        assert!(world.writes().iter().all(|write| !write.starts_with("POST")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_sleeping_spare_is_woken_in_place_of_a_claimed_one() {
    let mut world = World::full(json!({"size": 1, "asleep": 1}), json!({})).await;
    let is_asleep = |tenant: &Value| tenant.is_condition_true("Asleep");
    let sleeper = VIRTUAL_CLUSTER.of(&world.tenants().into_iter().find(is_asleep).unwrap());
    world.add_claim("a");
    world.reconcile().await;
    world.start(&world.get(&sleeper));
    world.reconcile().await;
    assert_eq!((world.counts(), is_asleep(&world.get(&sleeper))), ([1, 0, 1, 0, 1], false));
    world.run().await;
    assert_eq!(world.counts(), [1, 1, 0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_changed_template_replaces_the_spares_without_emptying_the_pool_and_leaves_claimed_tenants() {
    // With a limit there is no room for one more, so an old spare has to go first.
    for (class, least, most) in [(json!({}), 5, 9), (json!({"maxTenantsPerNamespace": 6}), 4, 6)] {
        let mut world = World::full(json!({"size": 5}), class).await;
        let held = world.add_claim("a");
        world.run().await;
        world.edit(&pool(), json!({"template": {"spec": {"version": "1.33"}}}));
        // At the limit, each of the five takes a step to go and a step to start.
        for _ in 0..12 {
            world.step().await;
            assert!(world.counts()[0] >= least && world.tenants().len() <= most, "{:?}", world.counts());
        }
        assert_eq!(world.counts(), [5, 0, 0, 0, 1]);
        assert!(world.spares().iter().all(|spare| spare.text("spec.version") == "1.33"));
        assert_eq!(world.tenant_of(&held)["spec"], json!({"deletionPolicy": "Delete"}));
    }
}

#[tokio::test(start_paused = true)]
async fn a_template_that_cannot_work_stalls_the_pool_keeps_the_old_spares_and_makes_no_loop() {
    let mut world = World::full(json!({"size": 5}), json!({})).await;
    world.edit(&pool(), json!({"template": {"spec": {"version": "1.33"}}}));
    world.reconcile().await;
    let conditions = [condition("Ready", false, "NameConflict"), condition("Stalled", true, "NameConflict")];
    for spare in world.tenants().iter().filter(|spare| spare.has("spec.version")) {
        world
            .api
            .put(&VIRTUAL_CLUSTER.of(spare), json!({"status": {"observedGeneration": 1, "conditions": conditions}}));
    }
    world.reconcile().await;
    world.assert_ready(&pool(), "SpareBroken", "is NameConflict: why");
    assert!(world.get(&pool()).is_condition_true("Stalled"));
    world.writes();
    world.now += Duration::from_mins(50);
    world.reconcile().await;
    assert_eq!((world.writes().len(), world.counts()), (0, [5, 0, 3, 5, 0]));

    world.edit(&pool(), json!({"template": null}));
    world.reconcile().await;
    assert_eq!(world.counts(), [5, 0, 0, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn what_keeps_a_pool_from_filling_is_its_reason() {
    for (class, reason, words, count) in [
        (json!({"namespaceSelector": "tier=gold"}), "NotAllowed", "namespaceSelector", 0),
        (json!({"maxTenantsPerNamespace": 2}), "TenantLimit", "no more than 2", 2),
        (json!({"ttl": {"maxSeconds": 60}}), "NotAllowed", "ttl.maxSeconds", 0),
    ] {
        let mut world = World::new(json!({"size": 3}), class);
        world.run().await;
        world.assert_ready(&pool(), reason, words);
        assert_eq!((world.get(&pool()).is_condition_true("Stalled"), world.tenants().len()), (true, count));
        world.api.remove(&CLASS.at("", "default"));
        world.run().await;
        world.assert_ready(&pool(), "ClassMissing", "default");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_spare_is_tried_again_slowly_and_the_status_stays() {
    let mut world = World::new(json!({"size": 2}), json!({}));
    world.api.refuse("POST", "/virtualclusters/", 403, "exceeded quota");
    world.reconcile().await;
    world.assert_ready(&pool(), "HostRefused", "exceeded quota");
    world.writes();
    for _ in 0..25 {
        world.step().await;
    }
    assert_eq!(world.writes().len(), 2);
    world.api.allow_all();
    world.now += Duration::from_secs(10);
    world.run().await;
    assert_eq!(world.counts(), [2, 0, 0, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn deleting_a_pool_deletes_its_spares_and_leaves_claimed_tenants() {
    let mut world = World::full(json!({"size": 2}), json!({})).await;
    let held = world.add_claim("a");
    world.run().await;
    world.api.delete(&pool());
    let late = world.add_claim("b");
    world.run().await;
    assert_eq!(world.tenants(), [world.tenant_of(&held)]);
    world.assert_ready(&held, "Ready", "");
    world.assert_ready(&late, "PoolMissing", "ci");
}

#[test]
fn a_template_is_refused_for_what_cannot_work_in_a_pool() {
    let verdict = |template: &Value| {
        check(&serde_json::from_value(json!({"size": 1, "asleep": 1, "template": template})).unwrap())
    };
    let export = json!({"name": "web", "from": {"namespace": "a", "name": "b"}});
    for (template, words) in [
        (json!({"spec": {"deletionProtection": true}}), "deletionProtection"),
        (json!({"spec": {"deletionPolicy": "Retain"}}), "deletionPolicy"),
        (json!({"spec": {"paused": true}}), "paused"),
        (json!({"spec": {"controlPlane": {"storage": {"ephemeral": true}}}}), "spec.asleep"),
        (json!({"spec": {"expose": {"type": "LoadBalancer", "address": "api.example.com"}}}), "address"),
        (json!({"spec": {"sync": {"exports": [export]}}}), "exports"),
        (json!({"spec": {"backups": {"restore": {"undo": true}}}}), "restore"),
        (json!({"metadata": {"labels": {"sublet.dev/claim-uid": "x"}}}), "sublet.dev/claim-uid"),
    ] {
        assert!(verdict(&template).unwrap_err().contains(words), "{template}");
    }
    let spec = json!({"ttlSeconds": 60, "sleep": {"afterIdleSeconds": 60}, "expose": {"type": "Ingress"}});
    assert_eq!(verdict(&json!({"metadata": {"labels": {"notsublet.dev/a": "b"}}, "spec": spec})), Ok(()));
}
