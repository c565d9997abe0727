use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;

const MIB: u64 = 1 << 20;
const WORKING_SET: u64 = 800 * MIB;
const STALL: Signal = Signal::Stall { quarters: 1 };

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// A pager that obeys at once, beside another program under one limit.
struct World {
    policy: Policy,
    now: Duration,
    last_decode: Duration,
    resident: u64,
    limit: Option<u64>,
    others: u64,
    expected_growth: u64,
    last: Decision,
    wake_at: Option<Duration>,
    evictions: u32,
    restored: u64,
}

impl World {
    fn new(config: MonitorConfig, limit: Option<u64>) -> Self {
        let mut world = Self {
            policy: Policy::new(config),
            now: Duration::ZERO,
            last_decode: Duration::ZERO,
            resident: WORKING_SET,
            limit,
            others: 0,
            expected_growth: 0,
            last: Decision::default(),
            wake_at: None,
            evictions: 0,
            restored: 0,
        };
        world.signal(&[]);
        world
    }

    fn signal(&mut self, mut signals: &[Signal]) {
        // Past the limit, nothing shows by how much. That takes a step for each two reserves.
        for _ in 0..6 {
            let used = self.resident + self.others;
            let seen = Observation {
                now: self.now,
                resident: self.resident,
                resident_anywhere: self.resident,
                working_set: WORKING_SET,
                idle_for: self.now - self.last_decode,
                headroom: self.limit.map(|limit| Headroom { limit, free: limit.saturating_sub(used) }),
                expected_growth: self.expected_growth,
            };
            self.last = self.policy.decide(std::mem::take(&mut signals), &seen);
            assert_ne!(self.last.wake_in, Some(Duration::ZERO), "the monitor would spin");
            self.wake_at = self.last.wake_in.map(|wait| self.now + wait);
            self.resident = self.resident.min(self.last.evict_to().unwrap_or(u64::MAX));
            if self.last.prefetch.is_some() {
                self.restore();
            }
            if self.last.evict_to().is_none() {
                return;
            }
            self.evictions += 1;
        }
        panic!("the monitor evicts in a loop");
    }

    fn restore(&mut self) {
        let before = std::mem::replace(&mut self.resident, self.last.cap.unwrap_or(WORKING_SET));
        self.restored += self.resident - before;
    }

    fn decode(&mut self) {
        self.restore();
        self.last_decode = self.now;
    }

    /// Lets time pass, and wakes the policy only when it asked for that.
    fn wait(&mut self, time: f64) {
        let end = self.now + seconds(time);
        while let Some(wake) = self.wake_at.filter(|&wake| wake <= end) {
            self.now = wake;
            self.signal(&[]);
        }
        self.now = end;
    }

    fn others_take(&mut self, mib: u64) {
        self.others = mib * MIB;
        self.signal(&[]);
    }

    fn mib(&self) -> u64 {
        self.resident / MIB
    }
}

#[test]
fn without_pressure_nothing_happens_and_no_timer_is_set() {
    for limit in [None, Some(2000 * MIB)] {
        assert_eq!(World::new(MonitorConfig::new(), limit).last, Decision::default());
    }
}

#[test]
fn each_stall_takes_a_quarter_and_calm_gives_it_back() {
    let mut world = World::new(MonitorConfig::new(), None);
    for left in [600, 400, 200, 0, 0] {
        world.signal(&[STALL, STALL]);
        world.wait(0.1);
        world.signal(&[STALL]);
        assert_eq!((world.mib(), world.last.cap), (left, Some(left * MIB)));
        world.wait(2.0);
    }
    world.wait(2.5);
    for back in [0, 200, 400, 600, 800] {
        assert_eq!(world.mib(), back);
        world.wait(1.0);
    }
    assert_eq!((world.last.cap, world.wake_at), (None, None));
}

#[test]
fn a_growing_neighbour_is_given_room_step_by_step() {
    let mut world = World::new(MonitorConfig::new(), Some(1000 * MIB));
    for (others, left) in [(100, 800), (150, 650), (250, 650), (300, 500), (950, 0)] {
        world.others_take(others);
        assert_eq!(world.mib(), left);
    }
    world.others_take(400);
    world.wait(60.0);
    assert_eq!(world.mib(), 400);
    world.others_take(0);
    world.wait(60.0);
    assert_eq!((world.mib(), world.last.cap), (800, None));
}

#[test]
fn a_fast_neighbour_is_given_room_before_it_reaches_the_reserve() {
    let mut world = World::new(MonitorConfig::new(), Some(1000 * MIB));
    world.expected_growth = 240 * MIB;
    world.others_take(50);
    assert_eq!(world.mib(), 510);
}

#[test]
fn a_restore_that_would_not_fit_is_bounded_before_it_starts() {
    let mut world = World::new(MonitorConfig::new(), Some(1000 * MIB));
    world.signal(&[Signal::Background]);
    world.others_take(500);
    world.signal(&[Signal::Foreground]);
    assert_eq!(world.mib(), 300);
}

#[test]
fn a_neighbour_that_wavers_causes_one_eviction() {
    let mut world = World::new(MonitorConfig::new(), Some(1000 * MIB));
    for others in [140, 95].repeat(50) {
        world.others_take(others);
        world.wait(10.0);
    }
    assert_eq!((world.evictions, world.restored), (1, 0));
}

#[test]
fn pressure_that_each_restore_causes_is_met_ever_more_seldom() {
    let mut world = World::new(MonitorConfig::new(), None);
    for _ in 0..600 {
        if world.resident == WORKING_SET {
            world.signal(&[STALL]);
        }
        world.wait(1.0);
    }
    // After waits of 5, 10, 20, 40, 80, 160 and 160 s.
    assert_eq!(world.evictions, 8);

    world.wait(1000.0);
    world.signal(&[STALL]);
    world.wait(5.0);
    assert_eq!(world.resident, WORKING_SET);
}

#[test]
fn the_idle_timeout_counts_from_the_last_decode() {
    let mut world = World::new(MonitorConfig::new().with_idle_timeout(seconds(60.0)), None);
    for round in 1..=3 {
        world.wait(17.0);
        world.decode();
        world.wait(59.9);
        assert_eq!(world.mib(), 800);
        world.wait(0.2);
        assert_eq!(world.mib(), 0);
        world.wait(600.0);
        assert_eq!((world.mib(), world.evictions, world.last.cap), (0, round, None));
    }
}

#[test]
fn a_prefetch_with_no_decode_gets_at_least_a_whole_timeout() {
    let mut world = World::new(MonitorConfig::new().with_idle_timeout(seconds(60.0)), None);
    world.wait(119.0);
    world.restore();
    world.wait(60.0);
    assert_eq!(world.mib(), 800);
    world.wait(60.0);
    assert_eq!(world.mib(), 0);
}

#[test]
fn the_background_keeps_its_share_until_the_process_is_cached_or_idle() {
    let config = MonitorConfig::new().with_background_bytes(100 * MIB).with_idle_timeout(seconds(60.0));
    let mut world = World::new(config, None);
    world.signal(&[Signal::Background]);
    assert_eq!(world.mib(), 100);
    world.wait(1.0);
    world.decode();
    world.wait(5.1);
    assert_eq!(world.mib(), 100);
    world.wait(55.0);
    assert_eq!(world.mib(), 0);

    world.signal(&[Signal::Foreground]);
    assert_eq!(world.mib(), 800);
    world.signal(&[Signal::Cached, Signal::Background]);
    assert_eq!(world.mib(), 0);
}

#[test]
fn a_return_cancels_an_eviction_that_has_not_started() {
    let mut world = World::new(MonitorConfig::new(), None);
    world.signal(&[Signal::Background, Signal::Foreground]);
    assert_eq!((world.evictions, world.wake_at), (0, None));
}

#[test]
fn nothing_is_restored_in_the_background() {
    let mut world = World::new(MonitorConfig::new(), None);
    world.signal(&[STALL, Signal::Background]);
    world.wait(600.0);
    assert_eq!((world.restored, world.last.cap), (0, None));
}

#[test]
fn trim_levels_grow_in_effect() {
    for (level, left) in [(-1, 800), (0, 800), (5, 600), (10, 400), (15, 0), (20, 100), (40, 0), (80, 0)] {
        let mut world = World::new(MonitorConfig::new().with_background_bytes(100 * MIB), None);
        world.signal(Signal::from_trim_level(level).as_slice());
        assert_eq!(world.mib(), left, "level {level}");
    }
}

#[test]
fn the_longest_settings_do_not_overflow() {
    let config = MonitorConfig::new().with_idle_timeout(Duration::MAX).with_calm_period(Duration::MAX);
    let seen = Observation {
        now: seconds(9.0),
        resident: 8,
        resident_anywhere: 8,
        working_set: 8,
        idle_for: seconds(1.0),
        headroom: None,
        expected_growth: 0,
    };
    assert_eq!(Policy::new(config).decide(&[STALL], &seen).cap, Some(6));
}

#[test]
fn whatever_happens_the_reserve_stays_free_and_all_comes_back() {
    for seed in 0..200 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut world = World::new(MonitorConfig::new().with_idle_timeout(seconds(1000.0)), Some(1000 * MIB));
        for _ in 0..100 {
            match rng.random_range(0..5) {
                0 => world.others_take(rng.random_range(0..900)),
                1 => world.signal(Signal::from_trim_level(rng.random_range(0..45)).as_slice()),
                2 => world.signal(&[Signal::Foreground]),
                3 => world.decode(),
                _ => world.wait(rng.random_range(0.0..20.0)),
            }
            assert!(world.resident + world.others <= 900 * MIB, "seed {seed}");
        }
        world.others_take(0);
        world.signal(&[Signal::Foreground]);
        world.wait(200.0);
        assert_eq!((world.resident, world.last.cap), (WORKING_SET, None), "seed {seed}");
    }
}
