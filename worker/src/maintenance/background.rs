//! Runs maintenance as a task beside a pipeline.

use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, warn};

use super::{Effort, Maintenance};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// Dropping it abandons the work under way, which leaves only files that vacuum will take.
pub struct Background {
    is_our_turn: watch::Sender<bool>,
    task: JoinSet<()>,
}

impl Background {
    pub fn start(mut maintenance: Maintenance) -> Self {
        let (is_our_turn, mut turns) = watch::channel(false);
        let work = async move {
            while turns.changed().await.is_ok() {
                let is_our_turn = *turns.borrow_and_update();
                if is_our_turn && let Err(error) = maintenance.pass(Effort::Routine).await {
                    warn!("maintenance failed, and will be tried again: {error:#}");
                    let finished = async { while turns.changed().await.is_ok() {} };
                    if tokio::time::timeout(PAUSE_AFTER_FAILURE, finished).await.is_ok() {
                        return;
                    }
                }
            }
            if let Err(error) = maintenance.finish().await {
                warn!("maintenance failed: {error:#}");
            }
        };
        let mut task = JoinSet::new();
        task.spawn(work.in_current_span());
        Self { is_our_turn, task }
    }

    /// Asks for a pass, if this worker is the one that maintains the table.
    pub fn nudge(&self, is_our_turn: bool) {
        self.is_our_turn.send_replace(is_our_turn);
    }

    /// Waits for the passes that were asked for.
    pub async fn finish(mut self, stop: &CancellationToken) {
        drop(self.is_our_turn);
        stop.run_until_cancelled(self.task.join_next()).await;
    }
}
