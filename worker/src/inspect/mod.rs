//! Questions about a table and its topics. Nothing here changes a table.

mod attempt;
mod backlog;
pub mod check;
mod cost;
mod json;
mod profile;
mod status;
mod trend;
mod uniqueness;
mod verify;

pub use attempt::attempt;
pub use cost::Cost;
pub use json::json_rows;
pub use profile::Profile;
pub use status::Status;
pub use verify::{Check, verify};
