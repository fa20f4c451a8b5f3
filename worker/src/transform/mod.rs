//! SQL over a batch of rows.

mod predicate;

pub use predicate::Predicate;
