//! Runs under libFuzzer the target that `LAKEWEIR_FUZZ` names. `scripts/fuzz` builds it.

#![no_main]
#![allow(clippy::expect_used)]

use std::sync::LazyLock;

use lakeweir::fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("LAKEWEIR_FUZZ").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("there is no such target")
});

/// Puts the seeds into the corpus, which is the working folder.
fn sow() {
    for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        std::fs::write(format!("seed-{number}"), seed).expect("cannot write a seed");
    }
}

libfuzzer_sys::fuzz_target!(init: sow(), |input: &[u8]| (TARGET.run)(input));
