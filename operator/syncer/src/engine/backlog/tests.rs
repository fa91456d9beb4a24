//! Tenants with a backlog each, before one scheduler that takes their copies in order.

use std::collections::{BTreeMap, VecDeque};

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use sublet_testing::seeds;

use super::*;

/// In milliseconds, as all times here. It is kube-scheduler's default of 50 requests a second.
const TURN: u64 = 20;
const BURST: u32 = 1000;

/// A tenant and the number of a pod in it.
type Pod = (usize, u32);

enum Step {
    /// The pod is new or released.
    Plan(Pod),
    Create(Pod),
    Finish(Pod),
    Hear(Pod),
}

struct Host {
    random: Xoshiro256PlusPlus,
    /// How long the host takes to admit a pod, give or take a half.
    admission: u64,
    began: Instant,
    tenants: Vec<Backlog<u32>>,
    steps: BTreeMap<u64, VecDeque<Step>>,
    busy_until: u64,
    answers: BTreeMap<Pod, u64>,
}

fn named(number: u32) -> NewCopy {
    NewCopy { name: number.to_string(), ..NewCopy::default() }
}

impl Host {
    fn new(seed: u64, admission: u64, tenants: usize, limits: Limits) -> Self {
        let began = Instant::now();
        Self {
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
            admission,
            began,
            tenants: (0..tenants).map(|_| Backlog::new(limits, began)).collect(),
            steps: BTreeMap::new(),
            busy_until: 0,
            answers: BTreeMap::new(),
        }
    }

    fn at(&mut self, time: u64, step: Step) {
        self.steps.entry(time).or_default().push_back(step);
    }

    fn burst(&mut self, tenant: usize, time: u64) {
        for number in 0..BURST {
            self.at(time + u64::from(number), Step::Plan((tenant, number)));
        }
    }

    fn run(&mut self) {
        while let Some((time, steps)) = self.steps.pop_first() {
            for step in steps {
                self.take(time, &step);
            }
        }
    }

    fn take(&mut self, time: u64, step: &Step) {
        let now = self.began + Duration::from_millis(time);
        let (Step::Plan(pod) | Step::Create(pod) | Step::Finish(pod) | Step::Hear(pod)) = *step;
        let (tenant, number) = pod;
        match step {
            Step::Plan(_) => {
                if self.tenants[tenant].request(&number, named(number), Rank::default, now) {
                    let jitter: u64 = self.random.random_range(0..=self.admission);
                    self.at(time + self.admission / 2 + jitter, Step::Create(pod));
                }
            }
            Step::Create(_) => {
                self.tenants[tenant].created(&number.to_string(), now);
                self.busy_until = self.busy_until.max(time) + TURN;
                self.at(self.busy_until, Step::Finish(pod));
            }
            Step::Finish(_) => {
                let delay: u64 = self.random.random_range(1..=10);
                self.at(time + delay, Step::Hear(pod));
            }
            Step::Hear(_) => {
                self.tenants[tenant].answered(&number.to_string(), now);
                assert!(self.answers.insert(pod, time).is_none(), "{pod:?} was created twice");
            }
        }
        for number in self.tenants[tenant].release(now) {
            self.at(time + 1, Step::Plan((tenant, number)));
        }
    }

    /// The longest round trip of tenant 0's pods, which come one at a time while every other tenant bursts.
    fn longest_quiet_wait(mut self) -> u64 {
        for tenant in 1..self.tenants.len() {
            let start: u64 = self.random.random_range(0..3000);
            self.burst(tenant, start);
        }
        let time_of = |number: u32| 1000 * u64::from(number);
        for number in 0..20 {
            self.at(time_of(number), Step::Plan((0, number)));
        }
        self.run();
        (0..20).map(|number| self.answers[&(0, number)] - time_of(number)).max().unwrap()
    }
}

#[test]
fn a_quiet_tenants_pod_waits_for_a_few_of_each_burst() {
    for seed in seeds(5) {
        for bursts in [1_u8, 2, 5] {
            let wait = Host::new(seed, 10, usize::from(bursts) + 1, Limits::default()).longest_quiet_wait();
            assert!(wait <= (2 + 5 * u64::from(bursts)) * TURN, "seed {seed}: {wait} ms beside {bursts} bursts");
        }
    }
}

#[test]
fn a_class_that_sets_pod_burst_lets_a_burst_go_ahead() {
    let wait = Host::new(0, 10, 2, Limits { any_pod_bursts: true, ..Limits::default() }).longest_quiet_wait();
    assert!(wait > 10_000, "{wait} ms");
}

#[test]
fn a_lone_burst_keeps_the_scheduler_busy_even_behind_slow_admission_webhooks() {
    for seed in seeds(5) {
        for admission in [4, 30, 120] {
            let mut host = Host::new(seed, admission, 1, Limits::default());
            host.burst(0, 0);
            host.run();
            let (took, least) = (host.busy_until, u64::from(BURST) * TURN);
            assert_eq!(host.answers.len(), usize::try_from(BURST).unwrap());
            assert!(took <= least + least / 20, "seed {seed}: {took} ms with an admission of {admission} ms");
        }
    }
}

#[test]
fn bursts_share_the_scheduler_equally_whichever_came_first() {
    for seed in seeds(5) {
        let mut host = Host::new(seed, 10, 3, Limits::default());
        for (tenant, start) in [(0, 0), (1, 2000), (2, 4000)] {
            host.burst(tenant, start);
        }
        host.run();
        let served = [0, 1, 2].map(|tenant| {
            host.answers.iter().filter(|(pod, time)| pod.0 == tenant && (6000..36_000).contains(*time)).count()
        });
        assert!(served.iter().all(|count| (450..=550).contains(count)), "seed {seed}: {served:?}");
    }
}

/// Asks for a copy like this for each of the pods, and returns those that are created.
fn create(backlog: &mut Backlog<u32>, pods: std::ops::Range<u32>, spec: &Value, now: Instant) -> Vec<u32> {
    let mut created = Vec::new();
    for number in pods {
        let copy = NewCopy::of(&json!({"metadata": {"name": number.to_string()}, "spec": spec}));
        if backlog.request(&number, copy, Rank::default, now) {
            backlog.created(&number.to_string(), now);
            created.push(number);
        }
    }
    created
}

#[test]
fn a_scheduler_that_is_down_slows_a_tenant_and_does_not_stop_it() {
    let now = Instant::now();
    let mut backlog = Backlog::new(Limits::default(), now);
    assert_eq!(create(&mut backlog, 0..9, &json!({}), now), [0, 1]);
    assert!(backlog.release(now + STALL_TIMEOUT / 2).is_empty());
    assert_eq!(backlog.release(now + STALL_TIMEOUT), [2, 3]);
    let later = now + STALL_TIMEOUT * 2;
    assert_eq!(create(&mut backlog, 2..9, &json!({}), later), [2, 3]);
    assert_eq!(backlog.silence(later), STALL_TIMEOUT);
    backlog.answered("2", later);
    assert_eq!(backlog.silence(later), Duration::ZERO);
}

#[test]
fn a_gang_goes_at_once_and_holds_up_no_other_pod() {
    for spec in [json!({"schedulingGroup": {"podGroupName": "gang"}}), json!({"schedulerName": "volcano"})] {
        let now = Instant::now();
        let mut backlog = Backlog::new(Limits::default(), now);
        assert_eq!(create(&mut backlog, 0..500, &spec, now).len(), 500);
        assert_eq!(create(&mut backlog, 500..600, &json!({}), now), [500, 501]);
    }
}

#[test]
fn pod_burst_bounds_gangs_and_is_earned_back_once() {
    let (now, gang) = (Instant::now(), json!({"schedulingGroup": {"podGroupName": "gang"}}));
    let mut backlog = Backlog::new(Limits { pod_burst: 10, ..Limits::default() }, now);
    assert_eq!(create(&mut backlog, 0..100, &gang, now).len(), 12);
    assert_eq!(create(&mut backlog, 100..200, &gang, now + REFILL / 2).len(), 5);
    assert_eq!(create(&mut backlog, 200..300, &gang, now + REFILL * 9).len(), 10);
}

#[test]
fn a_copy_that_waits_for_its_volume_has_been_answered() {
    let (now, spec) = (Instant::now(), json!({"volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]}));
    let mut backlog = Backlog::new(Limits::default(), now);
    assert_eq!(create(&mut backlog, 0..1, &spec, now), [0]);
    assert_eq!(create(&mut backlog, 1..9, &json!({}), now), [1]);
    backlog.node_selected("other", now);
    assert!(backlog.release(now).is_empty());
    backlog.node_selected("data", now);
    assert_eq!(backlog.release(now), [2]);
}

#[test]
fn the_place_of_a_refused_copy_or_a_deleted_pod_goes_to_the_next() {
    let now = Instant::now();
    let mut backlog = Backlog::new(Limits::default(), now);
    create(&mut backlog, 0..9, &json!({}), now);
    backlog.withdraw(&2);
    backlog.gone("0");
    assert_eq!(backlog.release(now), [3]);
    assert!(create(&mut backlog, 4..20, &json!({}), now).is_empty());
    backlog.withdraw(&3);
    assert_eq!(backlog.release(now), [4]);
}
