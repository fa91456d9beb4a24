//! The kinds of fault, and the seeded order in which they come.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, ValueEnum)]
pub enum Fault {
    KillEtcd,
    KillApiServer,
    KillControllerManager,
    KillSyncer,
    KillOperator,
    KillDns,
    DeleteControlPlanePod,
    DeleteSyncerPod,
    DeleteOperatorPod,
    DeleteDnsPod,
    CutTenantLink,
    CutHostLink,
    ExpireWatches,
    StopNode,
    DeletePodCopy,
    DeleteConfigMapCopy,
    DeleteSecretCopy,
    DeleteServiceCopy,
    DeleteBudgetMirror,
    DeleteStatefulSet,
    DeleteSyncerDeployment,
    DeleteOperatorObject,
    // This and all that follow are long.
    FreezeHostApi,
    DeleteWorkloadNamespace,
    DeleteEtcdPvc,
    Drain,
    Sleep,
    RotateKeys,
    Upgrade,
    Restore,
}

/// What takes one fault at a time.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Lane {
    ControlPlane,
    Syncer,
    Operator,
    Dns,
    TenantLink,
    HostLink,
    Nodes,
    Pods,
    Mirror,
    Objects,
    HostApi,
    /// For the long operations, whose outcomes the checks could not tell apart.
    Tenant,
    Drains,
    Keys,
}

impl Fault {
    /// Whether the short form leaves it out.
    fn is_long(self) -> bool {
        self == Self::StopNode || self >= Self::FreezeHostApi
    }

    fn lanes(self) -> &'static [Lane] {
        match self {
            Self::KillEtcd
            | Self::KillApiServer
            | Self::KillControllerManager
            | Self::DeleteControlPlanePod
            | Self::DeleteStatefulSet => &[Lane::ControlPlane],
            Self::KillSyncer | Self::DeleteSyncerPod | Self::DeleteSyncerDeployment => &[Lane::Syncer],
            Self::KillOperator | Self::DeleteOperatorPod => &[Lane::Operator],
            Self::KillDns | Self::DeleteDnsPod => &[Lane::Dns],
            Self::CutTenantLink => &[Lane::TenantLink],
            Self::CutHostLink => &[Lane::HostLink],
            Self::ExpireWatches => &[Lane::ControlPlane, Lane::Syncer],
            Self::StopNode => &[Lane::Nodes],
            Self::DeletePodCopy => &[Lane::Pods],
            Self::DeleteBudgetMirror => &[Lane::Mirror],
            Self::DeleteOperatorObject => &[Lane::Objects],
            Self::FreezeHostApi => &[Lane::HostApi],
            Self::DeleteWorkloadNamespace | Self::DeleteEtcdPvc | Self::Sleep | Self::Upgrade | Self::Restore => {
                &[Lane::Tenant]
            }
            Self::Drain => &[Lane::Drains],
            Self::RotateKeys => &[Lane::Keys],
            Self::DeleteConfigMapCopy | Self::DeleteSecretCopy | Self::DeleteServiceCopy => &[],
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.pad(value.get_name()))
    }
}

impl Lane {
    /// A tenant that is never up would acknowledge no write, and so could lose none.
    fn rest(self) -> Duration {
        Duration::from_secs(match self {
            Self::Objects => 3,
            Self::Syncer | Self::Pods => 6,
            Self::Operator | Self::TenantLink | Self::HostLink => 8,
            Self::ControlPlane | Self::Dns | Self::Mirror => 15,
            Self::Tenant => 30,
            Self::Nodes | Self::HostApi => 60,
            Self::Drains | Self::Keys => 180,
        })
    }
}

/// Shuffled cards rather than dice, so that every kind gets its turn.
pub struct Deck {
    /// Unlike `StdRng`, it gives the same numbers in every release.
    random: Xoshiro256PlusPlus,
    short: bool,
    cards: Vec<Fault>,
    /// When each lane is free again. `None` while its fault is outstanding.
    free_at: BTreeMap<Lane, Option<Instant>>,
}

impl Deck {
    pub fn new(seed: u64, short: bool) -> Self {
        Self { random: Xoshiro256PlusPlus::seed_from_u64(seed), short, cards: Vec::new(), free_at: BTreeMap::new() }
    }

    /// The next fault whose lanes are free, and a number that decides its target and its length.
    pub fn draw(&mut self, now: Instant) -> Option<(Fault, u16)> {
        if self.playable(now).is_none() {
            let mut more = Fault::value_variants().to_vec();
            more.retain(|fault| !(self.cards.contains(fault) || self.short && fault.is_long()));
            more.shuffle(&mut self.random);
            self.cards.extend(more);
        }
        let index = self.playable(now)?;
        let fault = self.cards.remove(index);
        self.free_at.extend(fault.lanes().iter().map(|lane| (*lane, None)));
        Some((fault, self.random.random()))
    }

    pub fn release(&mut self, fault: Fault, injected: bool, now: Instant) {
        let free_at = |lane: Lane| if injected { now + lane.rest() } else { now };
        self.free_at.extend(fault.lanes().iter().map(|lane| (*lane, Some(free_at(*lane)))));
    }

    /// The first card in line keeps its lanes from later ones, or one that needs two would never get both.
    fn playable(&self, now: Instant) -> Option<usize> {
        let is_free = |lane: &Lane| self.free_at.get(lane).is_none_or(|free_at| free_at.is_some_and(|at| at <= now));
        let mut awaited: Vec<Lane> = Vec::new();
        self.cards.iter().position(|fault| {
            let is_first = !fault.lanes().iter().any(|lane| awaited.contains(lane));
            if is_first {
                awaited.extend_from_slice(fault.lanes());
            }
            is_first && fault.lanes().iter().all(is_free)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn play(seed: u64, short: bool) -> Vec<(Fault, u16)> {
        let (mut deck, began) = (Deck::new(seed, short), Instant::now());
        let turn = |second: u64| {
            let now = began + Duration::from_secs(second);
            let (fault, roll) = deck.draw(now).unwrap();
            deck.release(fault, true, now + Duration::from_secs(5));
            (fault, roll)
        };
        (0..300).map(turn).collect()
    }

    #[test]
    fn a_seed_decides_the_order_and_every_kind_gets_its_turn() {
        assert_eq!(play(1, false), play(1, false));
        assert_ne!(play(1, false), play(2, false));
        let kinds = |short| play(1, short).into_iter().map(|(fault, _)| fault).collect::<BTreeSet<_>>();
        assert_eq!(kinds(false).len(), Fault::value_variants().len());
        assert!(kinds(true).iter().all(|fault| !fault.is_long()));
        assert_eq!(kinds(true).len(), 21);
    }

    #[test]
    fn a_lane_takes_one_fault_at_a_time() {
        let (mut deck, mut taken) = (Deck::new(1, false), BTreeSet::new());
        for _ in 0..100 {
            let (fault, _) = deck.draw(Instant::now()).unwrap();
            assert!(fault.lanes().iter().all(|lane| taken.insert(*lane)), "{fault}");
        }
    }
}
