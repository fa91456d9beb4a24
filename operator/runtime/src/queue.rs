//! A work queue in which a task waits at most once and runs on one worker at a time.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::Hash;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::backoff;

/// Lane 0 is served first.
pub const LANES: usize = 3;
/// Once in this many picks the oldest task goes first, so that no lane starves.
const FAIR_EVERY: u64 = 32;
/// The last lane waits no longer than this for the others to be idle.
const LONGEST_DEBOUNCE: Duration = Duration::from_secs(20);
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LAST_RETRY: Duration = Duration::from_secs(10);

pub struct Queue<T> {
    state: Mutex<State<T>>,
    wake: Notify,
}

struct State<T> {
    /// May hold stale entries; `waiting` decides.
    lanes: [VecDeque<(T, Instant)>; LANES],
    waiting: HashMap<T, (usize, Instant)>,
    /// With the lane to run it in again, if it was added meanwhile.
    running: HashMap<T, Option<usize>>,
    timers: BTreeSet<(Instant, T)>,
    due: HashMap<T, Instant>,
    /// How many in a row, and since when.
    failures: HashMap<T, (u32, Instant)>,
    picks: u64,
    /// When a task was last taken from a lane other than the last.
    busy_at: Option<Instant>,
    debounce: Duration,
}

impl<T: Clone + Hash + Ord> State<T> {
    fn add(&mut self, task: T, lane: usize) {
        if let Some(again) = self.running.get_mut(&task) {
            *again = Some(again.unwrap_or(lane).min(lane));
        } else if self.waiting.get(&task).is_none_or(|(current, _)| lane < *current) {
            let since = self.waiting.get(&task).map_or_else(Instant::now, |(_, since)| *since);
            self.waiting.insert(task.clone(), (lane, since));
            self.lanes[lane].push_back((task, since));
        }
    }

    /// Until when the last lane's first task is to wait.
    fn held_until(&self) -> Option<Instant> {
        let (_, since) = self.lanes[LANES - 1].front()?;
        Some((self.busy_at? + self.debounce).min(*since + LONGEST_DEBOUNCE))
    }

    fn pop(&mut self, now: Instant) -> Option<(T, Duration)> {
        while self.timers.first().is_some_and(|(due, _)| *due <= now) {
            let (_, task) = self.timers.pop_first()?;
            self.due.remove(&task);
            self.add(task, 1);
        }
        self.picks += 1;
        loop {
            let open = LANES - usize::from(self.held_until() > Some(now));
            let mut fronts =
                self.lanes[..open].iter().enumerate().filter_map(|(lane, tasks)| Some((lane, tasks.front()?.1)));
            let fair = self.picks.is_multiple_of(FAIR_EVERY);
            let (lane, _) = if fair { fronts.min_by_key(|(_, since)| *since) } else { fronts.next() }?;
            let (task, since) = self.lanes[lane].pop_front()?;
            if self.waiting.get(&task) == Some(&(lane, since)) {
                self.waiting.remove(&task);
                self.running.insert(task.clone(), None);
                if lane < LANES - 1 {
                    self.busy_at = Some(now);
                }
                return Some((task, now - since));
            }
        }
    }

    fn schedule(&mut self, task: &T, delay: Option<Duration>) {
        if let Some(due) = self.due.remove(task) {
            self.timers.remove(&(due, task.clone()));
        }
        if let Some(due) = delay.map(|delay| Instant::now() + delay) {
            self.due.insert(task.clone(), due);
            self.timers.insert((due, task.clone()));
        }
    }
}

/// What becomes of a task that has run.
#[derive(Clone, Copy)]
pub enum Next {
    /// It runs when it is added again.
    Rest,
    After(Duration),
    /// It failed, and runs again after a delay that grows with each failure.
    Retry,
    /// It could not try, and runs again after this delay at the latest. Its earlier failures still count.
    Deferred(Duration),
}

pub struct Taken<'a, T: Clone + Hash + Ord> {
    queue: &'a Queue<T>,
    task: T,
    pub next: Next,
}

impl<T: Clone + Hash + Ord> Drop for Taken<'_, T> {
    fn drop(&mut self) {
        self.queue.done(self.task.clone(), self.next);
    }
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        let state = State {
            lanes: Default::default(),
            waiting: HashMap::new(),
            running: HashMap::new(),
            timers: BTreeSet::new(),
            due: HashMap::new(),
            failures: HashMap::new(),
            picks: 0,
            busy_at: None,
            debounce: Duration::ZERO,
        };
        Self { state: Mutex::new(state), wake: Notify::new() }
    }
}

impl<T: Clone + Hash + Ord> Queue<T> {
    /// The last lane waits until the others have been idle for this long, so that it takes no processor time from them.
    pub fn with_debounce(debounce: Duration) -> Self {
        let mut queue = Self::default();
        queue.state.get_mut().debounce = debounce;
        queue
    }

    pub fn add(&self, task: T, lane: usize) {
        self.state.lock().add(task, lane);
        self.wake.notify_one();
    }

    /// The next task, and how long it waited. Call [`Self::done`] for it afterwards.
    pub async fn next(&self) -> (T, Duration) {
        loop {
            let due = {
                let mut state = self.state.lock();
                if let Some(next) = state.pop(Instant::now()) {
                    if !state.waiting.is_empty() {
                        self.wake.notify_one();
                    }
                    return next;
                }
                state.timers.first().map(|(due, _)| *due).into_iter().chain(state.held_until()).min()
            };
            match due {
                Some(due) => drop(tokio::time::timeout_at(due, self.wake.notified()).await),
                None => self.wake.notified().await,
            }
        }
    }

    pub fn done(&self, task: T, next: Next) {
        let mut state = self.state.lock();
        let (failures, since) = state.failures.remove(&task).unwrap_or_else(|| (0, Instant::now()));
        let delay = match next {
            Next::Rest => None,
            Next::After(delay) => Some(delay),
            Next::Deferred(delay) => {
                state.failures.extend((failures > 0).then(|| (task.clone(), (failures, since))));
                Some(delay)
            }
            Next::Retry => {
                state.failures.insert(task.clone(), (failures + 1, since));
                let least = backoff::exponential(FIRST_RETRY, failures + 1, LAST_RETRY);
                Some(backoff::delay(least, since.elapsed(), Duration::ZERO))
            }
        };
        state.schedule(&task, delay);
        if let Some(Some(lane)) = state.running.remove(&task) {
            state.add(task, lane);
        }
        // Another worker must watch the new timer, in case this one takes a slow task.
        self.wake.notify_one();
    }

    /// Calls [`Self::done`] for a task when the result is dropped, even if the work on it was cancelled.
    pub fn guard(&self, task: T) -> Taken<'_, T> {
        Taken { queue: self, task, next: Next::Retry }
    }

    /// Drops the waiting tasks that are not `wanted`. That is asked outside the lock, so it may take others.
    pub fn retain(&self, wanted: impl Fn(&T) -> bool) {
        let mut dropped: Vec<T> = self.state.lock().waiting.keys().cloned().collect();
        dropped.retain(|task| !wanted(task));
        {
            let mut state = self.state.lock();
            let State { lanes, waiting, .. } = &mut *state;
            for task in &dropped {
                waiting.remove(task);
            }
            for lane in lanes {
                lane.retain(|(task, _)| waiting.contains_key(task));
            }
        }
        // One may have been added again meanwhile.
        for task in dropped {
            if wanted(&task) {
                self.add(task, 0);
            }
        }
    }

    pub fn depth(&self) -> usize {
        self.state.lock().waiting.len()
    }

    pub fn oldest_wait(&self) -> Duration {
        self.state.lock().waiting.values().map(|(_, since)| since.elapsed()).max().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const DEBOUNCE: Duration = Duration::from_millis(100);

    fn take(queue: &Queue<&'static str>) -> Option<&'static str> {
        queue.next().now_or_never().map(|(task, _)| task)
    }

    #[tokio::test]
    async fn a_task_waits_once_in_the_best_lane_asked_for() {
        let queue = Queue::with_debounce(DEBOUNCE);
        for (task, lane) in [("event", 2), ("status", 1), ("pod", 2), ("pod", 0), ("pod", 1)] {
            queue.add(task, lane);
        }
        assert_eq!(std::iter::from_fn(|| take(&queue)).collect::<Vec<_>>(), ["pod", "status"]);
        assert_eq!(queue.next().await.0, "event");
    }

    #[tokio::test]
    async fn a_task_added_while_it_runs_follows_itself() {
        let queue = Queue::default();
        queue.add("a", 0);
        assert_eq!(take(&queue), Some("a"));
        queue.add("a", 0);
        assert_eq!(take(&queue), None);
        queue.done("a", Next::Rest);
        assert_eq!(take(&queue), Some("a"));
    }

    /// How long a task of this lane waits, while one of the first lane comes every 10 ms.
    fn wait_behind_busy_lane(lane: usize) -> Duration {
        let queue = Queue::with_debounce(DEBOUNCE);
        queue.add("later", lane);
        let began = Instant::now();
        let is_served = |waited: &Duration| {
            queue.add("pod", 0);
            let (task, _) = queue.state.lock().pop(began + *waited).unwrap();
            queue.done(task, Next::Rest);
            task == "later"
        };
        (0..10_000).map(|tick| Duration::from_millis(10 * tick)).find(is_served).unwrap()
    }

    #[test]
    fn a_busy_lane_starves_no_later_one_but_holds_the_last_for_a_while() {
        let cycle = Duration::from_millis(10 * FAIR_EVERY);
        assert!(wait_behind_busy_lane(1) < cycle);
        assert!((LONGEST_DEBOUNCE..=LONGEST_DEBOUNCE + cycle).contains(&wait_behind_busy_lane(2)));
    }

    #[tokio::test]
    async fn a_dropped_task_leaves_nothing_and_the_others_keep_their_order() {
        let queue = Queue::default();
        for (task, lane) in [("gone", 1), ("second", 1), ("gone", 0), ("first", 0)] {
            queue.add(task, lane);
        }
        queue.retain(|task| *task != "gone");
        assert_eq!(queue.state.lock().lanes.iter().flatten().count(), 2);
        assert_eq!(std::iter::from_fn(|| take(&queue)).collect::<Vec<_>>(), ["first", "second"]);
    }

    #[tokio::test]
    async fn a_deferred_task_keeps_its_backoff() {
        let queue = Queue::default();
        for next in [Next::Retry, Next::Deferred(DEBOUNCE), Next::Retry] {
            queue.add("a", 0);
            queue.done(take(&queue).unwrap(), next);
        }
        assert_eq!(queue.state.lock().failures["a"].0, 2);
    }

    #[tokio::test]
    async fn a_failed_task_comes_back_by_itself() {
        let queue = Queue::default();
        queue.add("a", 0);
        queue.done(take(&queue).unwrap(), Next::Retry);
        assert_eq!(queue.next().await.0, "a");
    }
}
