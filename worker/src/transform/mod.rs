//! SQL over a batch of rows. What a row gives never depends on its neighbours.

mod expression;
mod json_text;
mod names;
mod numbers;
mod predicate;
mod projection;
mod select;
mod types;

pub use predicate::Predicate;
pub use projection::{Transform, Transformed};
