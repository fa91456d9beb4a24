//! Random histories in which the operator dies between two writes, and one with an old cache takes over.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use sublet_core::json::Json;
use sublet_core::resource::{VIRTUAL_CLUSTER, VIRTUAL_CLUSTER_CLAIM};
use sublet_crds::CLAIM_UID_LABEL;
use sublet_testing::{Trace, seeds, settle};

use super::world::{Operator, World, pool, secret};

/// Every binding that was ever seen: the claim's UID by the tenant's.
#[derive(Default)]
struct Bindings(BTreeMap<String, String>);

impl Bindings {
    fn check(&mut self, world: &World) {
        for tenant in world.tenants() {
            let holder = tenant.label(CLAIM_UID_LABEL);
            if let Some(earlier) = self.0.get(tenant.uid()) {
                assert_eq!(holder, Some(earlier.as_str()), "{} is used again", tenant.name());
            } else if let Some(holder) = holder {
                let claims = world.api.list(VIRTUAL_CLUSTER_CLAIM);
                let is_open = claims.iter().any(|claim| claim.uid() == holder && !claim.is_terminating());
                assert!(!is_open || self.0.values().all(|other| other != holder), "{holder} has a second tenant");
                self.0.insert(tenant.uid().into(), holder.into());
            }
        }
    }

    /// Lets all settle. Each claim then has a tenant and a Secret, and there is no tenant but theirs and the pool's.
    async fn finish(&mut self, world: &mut World, spares: usize) {
        world.api.allow_all();
        world.operator = Operator::new(&world.api);
        world.run().await;
        self.check(world);
        let claims = world.api.list(VIRTUAL_CLUSTER_CLAIM);
        for claim in &claims {
            let address = VIRTUAL_CLUSTER_CLAIM.of(claim);
            world.assert_ready(&address, "Ready", "");
            let tenant = world.tenant_of(&address);
            assert_eq!(tenant.label(CLAIM_UID_LABEL), Some(claim.uid()));
            assert_eq!(world.get(&secret(claim.name()))["data"], world.get(&secret(tenant.name()))["data"]);
        }
        assert_eq!(world.tenants().len(), claims.len() + spares);
        world.assert_ready(&pool(), "Ready", "");
    }
}

/// One whose caches stay as the host is now.
async fn frozen(world: &World) -> Operator {
    let operator = Operator::new(&world.api);
    settle().await;
    operator.watches.abort();
    operator
}

#[tokio::test(start_paused = true)]
async fn twenty_claims_at_once_get_the_twenty_spares_wherever_the_operator_dies() {
    for writes in [1, 10, 25, 40, 55, 70, 90] {
        let (mut world, mut bindings) = (World::full(json!({"size": 20}), json!({})).await, Bindings::default());
        let spares = world.tenants();
        for index in 0..20 {
            world.add_claim(&format!("job-{index}"));
        }
        let standby = frozen(&world).await;
        world.api.refuse_writes_after(writes);
        world.reconcile().await;
        bindings.check(&world);
        world.api.allow_all();
        world.operator = standby;
        world.reconcile().await;
        bindings.check(&world);
        bindings.finish(&mut world, 20).await;
        assert!(spares.iter().all(|spare| bindings.0.contains_key(spare.uid())), "after {writes} writes");
    }
}

#[tokio::test(start_paused = true)]
async fn no_history_gives_a_claim_two_tenants_or_a_tenant_two_claims() {
    for seed in seeds(4) {
        let (mut random, mut trace) = (Xoshiro256PlusPlus::seed_from_u64(seed), Trace::new(seed));
        let (mut world, mut bindings) =
            (World::full(json!({"size": 2, "asleep": 1}), json!({})).await, Bindings::default());
        let mut standby = frozen(&world).await;
        for turn in 0..40 {
            let (action, number) = (random.random_range(0..8), random.random_range(0..6_usize));
            trace.note(format!("action {action} with {number}"));
            match action {
                0..=2 => drop(world.add_claim(&format!("job-{turn}"))),
                3 => {
                    if let Some(claim) = world.api.list(VIRTUAL_CLUSTER_CLAIM).get(number) {
                        world.api.delete(&VIRTUAL_CLUSTER_CLAIM.of(claim));
                    }
                }
                4 => world.edit(&pool(), json!({"template": {"metadata": {"labels": {"turn": turn.to_string()}}}})),
                5 => world.spares().iter().take(1).for_each(|spare| world.api.delete(&VIRTUAL_CLUSTER.of(spare))),
                _ => world.tenants().iter().for_each(|tenant| world.start(tenant)),
            }
            let next = frozen(&world).await;
            world.api.refuse_writes_after(number);
            world.reconcile().await;
            bindings.check(&world);
            world.api.allow_all();
            // It knows what the host held before this reconcile, or before the last.
            let stale = if random.random_bool(0.5) { next } else { std::mem::replace(&mut standby, next) };
            stale.controller.reconcile("team", world.now).await;
            bindings.check(&world);
            world.api.collect_garbage();
            world.now += Duration::from_secs(2);
        }
        bindings.finish(&mut world, 3).await;
    }
}
