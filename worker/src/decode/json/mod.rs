//! JSON's tokens and values, and the schemas that say or suggest what they are.

pub mod connect;
pub mod infer;
pub mod number;
pub mod schema;
pub mod timestamp;
pub mod tokens;
