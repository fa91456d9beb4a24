//! Keeps one pool full: a pure function of what was observed.

use serde_json::json;
use sublet_core::reason::Reason;
use sublet_core::report::Problem;
use sublet_core::resource::VIRTUAL_CLUSTER;
use sublet_crds::{CLAIM_UID_LABEL, POOL_LABEL, VirtualCluster, VirtualClusterPoolStatus};

use super::observe::{Ledger, Observed, Pool};
use super::spare::{self, Age, Phase, Spare};
use super::step::{Standing, Step, delete_unchanged, event};
use super::template::tenant_name;
use crate::kinds::Kind;
use crate::write::{Verb, Write};

/// How many of a pool's spares are installed at once, and how many are woken. Broken ones count as being installed, so
/// a template that cannot work makes no more tenants than this.
const AT_ONCE: usize = 3;
/// With a shorter life, a pool would do little but replace its spares.
const SHORTEST_LIFE_SECONDS: u32 = 600;

struct Stock<'a> {
    pool: &'a Pool,
    /// The best for a claim comes first.
    spares: Vec<Spare<'a>>,
    size: usize,
    asleep: usize,
}

pub fn plan(observed: &Observed<'_>, pool: &Pool, ledger: &mut Ledger) -> Option<Step> {
    let object = &pool.object;
    if object.is_terminating() {
        // The garbage collector deletes the spares, which the pool owns.
        return None;
    }
    let mut spares = spare::spares(observed, pool);
    spares.retain(|spare| ledger.reserved.iter().all(|name| name != spare.cluster.name()));
    let stock = Stock { pool, spares, size: object.spec.size as usize, asleep: object.spec.asleep as usize };
    let standing = if let Some(failed) = observed.memory.failures.get(object.uid()) {
        failed.standing.clone()?
    } else {
        let mut writes = stock.deletions(observed, ledger);
        if writes.is_empty() {
            writes.extend(stock.sleep_requests(observed));
            writes.extend(stock.creations(observed, ledger));
        }
        if !writes.is_empty() {
            return Some(Step::Write(writes));
        }
        stock.standing(observed, ledger)
    };
    let status = json!(stock.status(observed, &standing));
    (status != json!(object.status)).then(|| standing.report(object, &status))
}

impl<'a> Stock<'a> {
    fn current(&self) -> impl Iterator<Item = &Spare<'a>> {
        self.spares.iter().filter(|spare| spare.age == Age::Current)
    }

    fn count(&self, phases: &[Phase]) -> usize {
        self.current().filter(|spare| phases.contains(&spare.phase)).count()
    }

    fn lacking(&self) -> usize {
        (self.size + self.asleep).saturating_sub(self.current().count())
    }

    fn obstacle(&self) -> Option<Problem> {
        let too_short = self.pool.class.ttl.max_seconds.filter(|most| *most < SHORTEST_LIFE_SECONDS).map(|most| {
            Reason::NotAllowed.because(format!(
                "the class {} deletes a tenant after {most} s, by its ttl.maxSeconds, and spares need \
                 {SHORTEST_LIFE_SECONDS} s",
                self.pool.class_name()
            ))
        });
        self.pool.obstacle.clone().or(too_short.filter(|_| self.size + self.asleep > 0))
    }

    /// Whether the class's limit will keep the pool from filling until something else is deleted.
    fn is_at_limit(&self, observed: &Observed<'_>, ledger: &Ledger) -> bool {
        let is_leaving = |one: &VirtualCluster| one.is_terminating() && one.spec.class_name() == self.pool.class_name();
        self.lacking() > 0
            && !ledger.has_room(self.pool)
            && self.count(&[Phase::Installing, Phase::Broken]) == 0
            && !observed.clusters.iter().any(is_leaving)
    }

    /// An outdated spare stays until a current one can take its place.
    fn deletions(&self, observed: &Observed<'_>, ledger: &Ledger) -> Vec<Write> {
        let mut ready = self.size.saturating_sub(self.count(&[Phase::Ready]));
        let mut asleep = self.asleep.saturating_sub(self.count(&[Phase::Asleep]));
        let (mut doomed, mut kept) = (Vec::new(), None);
        for spare in self.spares.iter().filter(|spare| spare.age != Age::Current) {
            let places = if spare.phase.is_resting() { &mut asleep } else { &mut ready };
            if *places > 0 && spare.age != Age::Spent && spare.phase < Phase::Installing {
                *places -= 1;
                kept = Some(spare);
            } else {
                doomed.push((spare, if spare.phase == Phase::Broken { "broken" } else { "outdated" }));
            }
        }
        let surplus = self.current().count().saturating_sub(self.size + self.asleep);
        let mut by_worth: Vec<_> = self.current().collect();
        let has_sleepers_to_spare = self.count(&[Phase::Asleep, Phase::FallingAsleep]) > self.asleep;
        by_worth.sort_by_key(|spare| (has_sleepers_to_spare || !spare.phase.is_resting(), spare.phase));
        // One at a time, since each changes which is worth least.
        doomed.extend(by_worth.pop().filter(|_| surplus > 0).map(|spare| (spare, "not needed")));
        if doomed.is_empty() && self.obstacle().is_none() && self.is_at_limit(observed, ledger) {
            doomed.extend(kept.map(|spare| (spare, "outdated, and the class has no room for another")));
        }
        let delete = |(spare, why): (&Spare<'_>, &str)| {
            let message = format!("the spare {} was {why}", spare.cluster.name());
            [delete_unchanged(spare.cluster), event(&self.pool.object, "SpareDeleted", &message)]
        };
        doomed.into_iter().take(AT_ONCE).flat_map(delete).collect()
    }

    /// Waking a spare is quicker than waiting for one that is being installed, which will sleep in its place.
    fn sleep_requests(&self, observed: &Observed<'_>) -> Vec<Write> {
        let (ready, waking) = (self.count(&[Phase::Ready]), self.count(&[Phase::Waking]));
        let to_wake = self.size.saturating_sub(ready + waking).min(AT_ONCE.saturating_sub(waking));
        let places = self.asleep.saturating_sub(self.count(&[Phase::Asleep, Phase::FallingAsleep]));
        let to_sleep = ready.saturating_sub(self.size).min(places).min(AT_ONCE);
        let woken = self.current().filter(|spare| spare.phase.is_resting()).take(to_wake);
        let idle = self.current().filter(|spare| spare.phase == Phase::Ready).take(to_sleep);
        let request = |spare: &Spare<'_>| {
            let mut patch = json!({});
            spare::request_sleep(&mut patch, spare.phase == Phase::Ready, observed.now);
            Write::patch_version(spare.cluster, patch)
        };
        woken.chain(idle).map(request).collect()
    }

    fn creations(&self, observed: &Observed<'_>, ledger: &mut Ledger) -> Vec<Write> {
        let (object, mut writes) = (&self.pool.object, Vec::new());
        let free = AT_ONCE.saturating_sub(self.count(&[Phase::Installing, Phase::Broken]));
        for index in 0..self.lacking().min(free) {
            if self.obstacle().is_none() && ledger.admit(self.pool) {
                let name = tenant_name(object, &format!("{}/{index}", observed.memory.seed));
                let cluster = self.pool.template.cluster(&name, object);
                writes.push(Write::new(VIRTUAL_CLUSTER.of(&cluster), Verb::Create, cluster));
                writes.push(event(object, "SpareCreated", &format!("created the spare {name}")));
            }
        }
        writes
    }

    fn standing(&self, observed: &Observed<'_>, ledger: &Ledger) -> Standing {
        // Spares that are replaced for their age fill the pool meanwhile.
        let usable = |phase| self.spares.iter().filter(|spare| spare.phase == phase && spare.age <= Age::Old).count();
        let (ready, asleep) = (usable(Phase::Ready), usable(Phase::Asleep));
        let counts = format!("{ready} of {} spares are ready, and {asleep} of {} asleep", self.size, self.asleep);
        let about = |spare: &Spare<'_>| {
            let Problem { reason, message } = spare::problem(spare.cluster)?;
            Some(format!("{counts}; {} is {reason}: {message}", spare.cluster.name()))
        };
        if let Some(obstacle) = self.obstacle() {
            Standing::Stalled(obstacle)
        } else if ready >= self.size && asleep >= self.asleep {
            Standing::Ready(Reason::Ready.because(counts))
        } else if let Some(broken) = self.current().find(|spare| spare.phase == Phase::Broken) {
            Standing::Stalled(Reason::SpareBroken.because(about(broken).unwrap_or_else(|| counts.clone())))
        } else if self.is_at_limit(observed, ledger) {
            Standing::Stalled(self.pool.limit_reached())
        } else {
            let next = self.current().filter(|spare| !spare.phase.is_resting()).find_map(about);
            Standing::Waiting(Reason::Filling.because(next.unwrap_or_else(|| counts.clone())))
        }
    }

    fn status(&self, observed: &Observed<'_>, standing: &Standing) -> VirtualClusterPoolStatus {
        let object = &self.pool.object;
        let number = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
        let [ready, asleep] =
            [Phase::Ready, Phase::Asleep].map(|phase| self.spares.iter().filter(|spare| spare.phase == phase).count());
        let is_claimed = |one: &&VirtualCluster| {
            one.label(POOL_LABEL) == Some(object.name())
                && one.label(CLAIM_UID_LABEL).is_some()
                && !one.is_terminating()
        };
        VirtualClusterPoolStatus {
            observed_generation: object.metadata.generation.unwrap_or_default(),
            conditions: standing.conditions(object, observed.now),
            ready: number(ready),
            asleep: number(asleep),
            starting: number(self.spares.len() - ready - asleep),
            outdated: number(self.spares.len() - self.current().count()),
            claimed: number(observed.clusters.iter().filter(is_claimed).count()),
        }
    }
}
