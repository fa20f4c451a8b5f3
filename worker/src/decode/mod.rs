//! Reads JSON messages into Arrow arrays, in one pass that the schema leads.
//!
//! Values go straight into column buffers, and a rejected message is undone by cutting the buffers back. A value
//! that does not fit its column is consumed whole and held as a fault until its object ends, because a later
//! field of the same name may replace it.

mod column;
mod decoder;
mod fault;
mod infer;
mod key;
mod list;
mod map;
mod names;
mod number;
mod object;
mod offsets;
mod place;
mod rejection;
mod scalar;
#[cfg(test)]
mod tests;
mod timestamp;
mod tokens;
mod unknown;

pub use decoder::JsonDecoder;
pub use infer::infer_schema;
pub use rejection::{Reason, Rejection};
pub use timestamp::parse_timestamp;
pub use unknown::UnknownFields;
