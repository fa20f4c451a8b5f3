//! A fault in the configuration.

use std::fmt::Display;

/// Something that the user has to change in the configuration before the worker can run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{path}: {message}")]
pub struct ConfigError {
    /// The key's dotted path, or the file's name where no key is to blame.
    pub path: String,
    /// The cause and the likely fix.
    pub message: String,
}

impl ConfigError {
    pub fn new(path: impl Display, message: impl Display) -> Self {
        Self { path: path.to_string(), message: message.to_string() }
    }
}
