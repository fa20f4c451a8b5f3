//! One worker at a time, with no fault: batch sizes and restarts never change the table.

use super::audit::audit;
use super::dice::Dice;
use super::scenario::Scenario;
use super::seeds::{chosen_or, play_all};
use super::sightings::Sightings;
use super::world::World;
use crate::config::Strategy;

async fn story(strategy: Strategy, dice: Dice) -> Sightings {
    let mut world = World::new(Scenario::choose(strategy, &dice), dice.clone());
    for _ in 0..=dice.below(5) {
        world.produce(dice.below(60));
        if dice.percent(50) {
            let interrupted = world.start_worker(false);
            tokio::time::sleep(dice.millis(0..=2000)).await;
            interrupted.stop.cancel();
            interrupted.join().await;
            audit(&world, true).await;
        }
        world.start_worker(true).join().await;
        audit(&world, true).await;
    }
    world.assert_all_was_read();
    world.contents.lock().sightings.clone()
}

fn equals_the_model(strategy: Strategy, seeds: u64) {
    play_all(chosen_or(0..seeds), async |dice| story(strategy, dice).await);
}

#[test]
fn append_equals_the_model_under_any_batching_and_restart() {
    equals_the_model(Strategy::Append, 8);
}

#[test]
fn dedup_equals_the_model_under_any_batching_and_restart() {
    equals_the_model(Strategy::Dedup, 16);
}

#[test]
fn merge_equals_the_model_under_any_batching_and_restart() {
    equals_the_model(Strategy::Merge, 24);
}
