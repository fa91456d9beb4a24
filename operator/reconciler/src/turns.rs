//! What only a few tenants may do at once.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sublet_core::resource::Key;

/// A tenant that does not finish holds up the others for this long.
const PATIENCE: Duration = Duration::from_mins(2);

#[derive(Default)]
pub struct Turns(Mutex<State>);

#[derive(Default)]
struct State {
    taken: HashMap<Key, Instant>,
    waiting: VecDeque<Key>,
}

impl Turns {
    /// Says whether the tenant has a turn now. If not, it is in line for one.
    pub fn take(&self, cluster: &Key, at_once: usize, now: Instant) -> bool {
        let State { taken, waiting } = &mut *self.0.lock();
        taken.retain(|key, since| key != cluster && now.duration_since(*since) < PATIENCE);
        let free = taken.len() < at_once;
        if free {
            taken.insert(cluster.clone(), now);
            waiting.retain(|key| key != cluster);
        } else if !waiting.contains(cluster) {
            waiting.push_back(cluster.clone());
        }
        free
    }

    pub fn is_taken_in(&self, namespace: &str) -> bool {
        self.0.lock().taken.keys().any(|key| key.namespace == namespace)
    }

    /// If this frees a turn, returns the tenant that has waited longest.
    #[must_use]
    pub fn give_back(&self, cluster: &Key) -> Option<Key> {
        let mut state = self.0.lock();
        state.taken.remove(cluster).and_then(|_| state.waiting.pop_front())
    }

    /// The same, for a tenant that will not ask again.
    #[must_use]
    pub fn leave(&self, cluster: &Key) -> Option<Key> {
        self.0.lock().waiting.retain(|key| key != cluster);
        self.give_back(cluster)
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
        assert_eq!(turns.give_back(&Key::new("team", "a")), Some(Key::new("team", "c")));
        assert_eq!(["c", "d"].map(|name| take(name, PATIENCE / 2)), [true, false]);
        assert_eq!(["d", "e"].map(|name| take(name, PATIENCE)), [true, false]);
    }

    #[test]
    fn a_freed_turn_goes_to_the_first_in_line_that_is_still_there() {
        let (turns, key) = (Turns::default(), |name| Key::new("team", name));
        let take = |name| turns.take(&key(name), 1, Instant::now());
        assert_eq!(["a", "b", "c", "d", "c"].map(take), [true, false, false, false, false]);
        assert_eq!([turns.give_back(&key("c")), turns.leave(&key("b"))], [None, None]);
        assert_eq!(turns.give_back(&key("a")), Some(key("c")));
        assert!(take("d"));
        assert_eq!(turns.leave(&key("d")), None);
    }
}
