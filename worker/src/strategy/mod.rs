//! What the records of one key do, given what the table holds for it. No I/O, and no knowledge of files.

mod dedup;
mod merge;
mod outcome;

pub use dedup::Seen;
pub use merge::{Change, Known, merge};
pub use outcome::{Outcome, Tally};
