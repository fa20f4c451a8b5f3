//! Turns a chunk of messages into one array for each field.

use arrow::array::ArrayRef;
use arrow::datatypes::Fields;
use arrow::error::ArrowError;
use jiter::Peek;

use super::fault::Fault;
use super::key::read_key;
use super::object::Object;
use super::place::Place;
use super::tokens::Tokens;
use super::unknown::Sightings;
use super::{Reason, Rejection, UnknownFields};
use crate::config::EpochUnits;

/// Each push adds exactly one row, or is rejected and leaves no trace.
///
/// Top-level fields may come out null even if they are `NOT NULL`, since a delete need not have them.
pub struct JsonDecoder {
    columns: Object,
    rows: usize,
    unknown: Sightings,
    /// Where the tokenizer resolves escapes.
    tape: Vec<u8>,
}

impl JsonDecoder {
    /// Sets room aside for `capacity` rows, and takes more if need be. Fails only for a type that is not supported.
    pub fn new(fields: &Fields, units: &EpochUnits, capacity: usize) -> Result<Self, ArrowError> {
        let columns = Object::new(fields, &Place::root(units), capacity)?;
        Ok(Self { columns, rows: 0, unknown: Sightings::default(), tape: Vec::new() })
    }

    /// Adds the row that a message's value holds.
    pub fn push_value(&mut self, message: &[u8]) -> Result<(), Rejection> {
        self.unknown.start_message();
        let outcome = Tokens::read_whole(message, &mut self.tape, |peek, tokens| {
            if peek == Peek::Object {
                return self.columns.read(self.rows, |_| true, tokens, &mut self.unknown);
            }
            tokens.skip(peek)?;
            Err(Fault::new(Reason::NotAnObject, "not a JSON object; send one object in each message".into()))
        });
        self.settle(outcome.map_err(|fault| fault.reject(message)))?;
        self.unknown.accept_message();
        Ok(())
    }

    /// Adds the row of a tombstone: the fields at `key_fields` come from the message key, and all others are null.
    pub fn push_key(&mut self, key: Option<&[u8]>, key_fields: &[usize]) -> Result<(), Rejection> {
        self.unknown.start_message();
        let outcome = read_key(key, key_fields, &mut self.columns, self.rows, &mut self.tape, &mut self.unknown);
        self.settle(outcome)
    }

    /// Those of the values that were accepted. Keys have no part in it.
    pub fn unknown_fields(&self) -> &UnknownFields {
        self.unknown.total()
    }

    /// Gives one array for each field, of exactly its type. Fails if a column holds more than 2 GiB of text or bytes.
    pub fn finish(self) -> Result<Vec<ArrayRef>, ArrowError> {
        self.columns.finish()
    }

    #[inline]
    fn settle(&mut self, outcome: Result<(), Rejection>) -> Result<(), Rejection> {
        match outcome {
            Ok(()) => self.rows += 1,
            Err(_) => self.columns.truncate(self.rows),
        }
        outcome
    }
}
