//! One to four workers, and everything that can befall them.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::audit::audit;
use super::dice::Dice;
use super::link::{Mishap, Trap};
use super::scenario::Scenario;
use super::seeds::{chosen_or, play, play_all};
use super::world::{Process, World};
use crate::config::Strategy;

const QUICK_SEEDS: u64 = 50;
const ROUNDS: usize = 24;
/// A commit takes fewer steps than these, so a trap can strike at any of them.
const PUT_STEPS: usize = 16;
const ALL_STEPS: usize = 60;

async fn story(dice: Dice) -> World {
    let strategy = dice.pick(&[Strategy::Append, Strategy::Dedup, Strategy::Merge, Strategy::Merge, Strategy::Merge]);
    let mut world = World::new(Scenario::choose(strategy, &dice), dice.clone());
    tracing::info!("{:?}", world.scenario);
    world.contents.lock().failing_percent = dice.pick(&[0, 3, 10]);
    let mut workers: Vec<_> = (0..=dice.below(4)).map(|_| world.start_worker(false)).collect();
    let mut compactions = Vec::new();
    for round in 0..ROUNDS {
        befall(&world, &workers[dice.below(workers.len())], &mut compactions);
        for _ in 0..3 {
            world.produce(dice.below(5));
            sleep(dice.millis(0..=900)).await;
        }
        for worker in workers.iter_mut().filter(|worker| worker.has_ended()) {
            std::mem::replace(worker, world.start_worker(false)).join().await;
        }
        if round % 6 == 5 {
            audit(&world, false).await;
        }
    }
    // Those that are still asleep wake up to a table that has moved on.
    workers.iter().chain(&compactions).for_each(|process| process.link.0.lock().trap = None);
    workers.push(world.start_worker(false));
    world.start_worker(true).join().await;
    for process in workers.into_iter().chain(compactions) {
        process.stop.cancel();
        process.join().await;
    }
    audit(&world, true).await;
    world.assert_all_was_read();
    world
}

fn befall(world: &World, worker: &Process, compactions: &mut Vec<Process>) {
    let dice = &world.dice;
    let trap = |process: &Process, mishap| {
        let (counts_only_puts, steps) = dice.pick(&[(true, PUT_STEPS), (true, PUT_STEPS), (false, ALL_STEPS)]);
        process.link.0.lock().trap = Some(Trap { mishap, steps_left: dice.below(steps), counts_only_puts });
    };
    let pause = Mishap::Pause(Duration::from_secs(dice.pick(&[1, 5, 25])));
    match dice.below(100) {
        0..18 => trap(worker, Mishap::Crash),
        18..21 => worker.link.strike(Mishap::Crash),
        21..33 => trap(worker, pause),
        33..38 => worker.stop.cancel(),
        38..46 => worker.link.0.lock().deaf_until = Some(Instant::now() + dice.millis(3000..=15_000)),
        46..56 => world.records.lock().rebalance(),
        56..58 => world.contents.lock().down_until = Some(Instant::now() + dice.millis(500..=3000)),
        58..60 if world.scenario.spreads_keys => world.records.lock().partitions.push(Default::default()),
        60..70 => {
            let compaction = world.start_compact();
            dice.pick(&[None, None, Some(Mishap::Crash), Some(pause)]).inspect(|&mishap| trap(&compaction, mishap));
            compactions.push(compaction);
        }
        _ => {}
    }
}

#[test]
fn the_table_equals_the_model_through_every_fault() {
    let seeds = chosen_or(0..QUICK_SEEDS);
    if seeds.end - seeds.start == 1 {
        crate::telemetry::start_logging("off");
    }
    let seen = play_all(seeds.clone(), async |dice| story(dice).await.contents.lock().sightings.clone());
    println!("In the seeds {seeds:?}:\n{seen}");
    if seeds.end - seeds.start < QUICK_SEEDS {
        return;
    }
    let files = ["data file", "vectors", "side file", "entry", "side entry", "checkpoint"];
    let crashes = files.iter().flat_map(|file| ["before", "after"].map(|when| format!("crash {when} Put of {file}")));
    let others = [
        "pause before Put of entry",
        "lost reply to Put of entry",
        "failed Put",
        "conflict on entry",
        "OPTIMIZE",
        "deleted data file",
        "deleted vectors",
        "deleted entry",
    ];
    for case in crashes.chain(others.map(String::from)) {
        assert!(seen.has(&case), "no seed reached the case: {case}");
    }
}

#[test]
fn a_seed_plays_the_same_way_again() {
    let requests = |seed| play(seed, async |dice| story(dice).await.contents.lock().requests.clone());
    assert!(requests(1) == requests(1));
    assert!(requests(1) != requests(2));
}
