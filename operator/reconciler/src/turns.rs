//! What only a few tenants may do at once.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sublet_core::resource::Key;

/// A tenant that does not finish holds up the others for this long.
const PATIENCE: Duration = Duration::from_mins(2);

#[derive(Default)]
pub struct Turns {
    taken: Mutex<HashMap<Key, Instant>>,
}

impl Turns {
    /// Says whether the tenant has a turn now.
    pub fn take(&self, cluster: &Key, at_once: usize, now: Instant) -> bool {
        let mut taken = self.taken.lock();
        taken.retain(|key, since| key != cluster && now.duration_since(*since) < PATIENCE);
        let free = taken.len() < at_once;
        if free {
            taken.insert(cluster.clone(), now);
        }
        free
    }

    pub fn is_taken_in(&self, namespace: &str) -> bool {
        self.taken.lock().keys().any(|key| key.namespace == namespace)
    }

    pub fn give_back(&self, cluster: &Key) {
        self.taken.lock().remove(cluster);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_is_free_once_another_is_given_back_or_has_lasted_too_long() {
        let (turns, began) = (Turns::default(), Instant::now());
        let take = |name, after| turns.take(&Key::new("team", name), 2, began + after);
        assert_eq!(["a", "b", "c", "a"].map(|name| take(name, Duration::ZERO)), [true, true, false, true]);
        assert!(turns.is_taken_in("team") && !turns.is_taken_in("other"));
        turns.give_back(&Key::new("team", "a"));
        assert_eq!(["c", "d"].map(|name| take(name, PATIENCE / 2)), [true, false]);
        assert_eq!(["d", "e"].map(|name| take(name, PATIENCE)), [true, false]);
    }
}
