//! Reads the key of a tombstone: a JSON object, a JSON string, or else bare text.

use itertools::Itertools;
use jiter::Peek;

use super::fault::{Fault, excerpt_of_bytes};
use super::object::Object;
use super::tokens::{Text, Tokens};
use super::unknown::Sightings;
use super::{Reason, Rejection};

enum Form {
    Object,
    String,
    Bare,
}

/// Adds row `row` to `columns`. After a rejection, part of the row may be left.
pub fn read_key(
    key: Option<&[u8]>,
    key_fields: &[usize],
    columns: &mut Object,
    row: usize,
    tape: &mut Vec<u8>,
    unknown: &mut Sightings,
) -> Result<(), Rejection> {
    if key_fields.is_empty() || key_fields.iter().any(|&field| field >= columns.fields().len()) {
        return Err(invalid("no field can be read from the tombstone's key; set `unique_key`".into()));
    }
    let advice = |columns: &Object| {
        let names = key_fields.iter().map(|&field| columns.fields()[field].name()).join(", ");
        let bare = if key_fields.len() == 1 { ", or the bare value" } else { "" };
        format!("as the message key, send a JSON object with {names}{bare}")
    };
    let Some(key) = key else {
        return Err(invalid(format!("the tombstone has no key; {}", advice(columns))));
    };
    let flaw = |flaw: &str, columns: &Object| {
        invalid(format!("the tombstone's key {} {flaw}; {}", excerpt_of_bytes(key), advice(columns)))
    };
    let unreadable = |fault: Fault| invalid(format!("in the tombstone's key, {}", fault.reject(key).error));

    if may_be_json(key) {
        let mut form = Form::Bare;
        let outcome = Tokens::read_whole(key, tape, |peek, tokens| match (peek, key_fields) {
            (Peek::Object, _) => {
                form = Form::Object;
                columns.read(row, |field| key_fields.contains(&field), tokens, unknown)
            }
            (Peek::String, &[field]) => {
                form = Form::String;
                tokens.string(|text| match text {
                    Text::Whole(text) => columns.push_only(field, text),
                    Text::HalfPair(written) => Err(Fault::half_pair(written).in_field(columns.fields()[field].name())),
                })?
            }
            _ => tokens.skip(peek),
        });
        match (outcome, form) {
            (_, Form::Bare) => {}
            // Bare text may start like JSON, as a GUID in braces does.
            (Err(fault), _) if fault.reason() == Reason::InvalidJson => columns.truncate(row),
            (Err(fault), _) => return Err(unreadable(fault)),
            (Ok(()), Form::String) => return Ok(()),
            (Ok(()), Form::Object) => {
                let Some(&missing) = key_fields.iter().find(|&&field| !columns.had(field)) else { return Ok(()) };
                return Err(flaw(&format!("lacks the field {}", columns.fields()[missing].name()), columns));
            }
        }
    }
    match (simdutf8::basic::from_utf8(key), key_fields) {
        (Ok(text), &[field]) => columns.push_only(field, text).map_err(unreadable),
        (Ok(_), _) => Err(flaw("is not a JSON object", columns)),
        (Err(_), _) => Err(flaw("is not UTF-8", columns)),
    }
}

/// Spares most bare keys the cost of failing as JSON.
fn may_be_json(key: &[u8]) -> bool {
    !key.first().is_some_and(u8::is_ascii_alphanumeric)
}

fn invalid(error: String) -> Rejection {
    Rejection { reason: Reason::InvalidKey, error }
}
