//! Takes Confluent's frame and Kafka Connect's wrapper off a key or a value.

use std::cell::RefCell;
use std::rc::Rc;

use super::fault::Fault;
use super::json::connect;
use super::limits::{MAX_MESSAGE_BYTES, too_large};
use super::part::Part;
use super::protobuf::message_indexes;
use super::typed::{Encoding, Schema};
use super::{Reason, SchemaFile, Writers};
use crate::config::{Format, KeyFormat, Messages};

/// A topic has a schema for its keys and one for its values, and two more while a table changes.
const WRAPPED_SCHEMAS: usize = 8;

/// A zero, the schema's id, and the rest.
fn frame(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (id, rest) = bytes.strip_prefix(&[0])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), rest))
}

/// The ids of the schemas that decoding a record may need.
pub fn schema_ids(messages: &Messages, key: Option<&[u8]>, value: Option<&[u8]>) -> impl Iterator<Item = u32> + use<> {
    let reads_key = value.is_none() || !messages.key_columns.is_empty() || messages.is_debezium();
    let key = key.filter(|_| reads_key && !messages.key_format.is_bare() && messages.key_schema_file.is_none());
    let value = value.filter(|_| messages.schema_file.is_none());
    [key, value].map(|bytes| Some(frame(bytes?).filter(|_| messages.format != Format::Raw)?.0)).into_iter().flatten()
}

pub struct Opener<'a> {
    messages: &'a Messages,
    writers: &'a Writers,
    /// The newest last, each with its text.
    wrapped: RefCell<Vec<(Vec<u8>, Rc<Schema>)>>,
}

pub struct Opened<'a> {
    part: Part<'a>,
    wrapped: Option<Rc<Schema>>,
}

impl Opened<'_> {
    #[inline]
    pub fn part(&self) -> Part<'_> {
        self.wrapped.as_ref().map_or(self.part, |schema| Part::of(schema, schema.root, self.part.bytes))
    }
}

impl<'a> Opener<'a> {
    pub fn new(messages: &'a Messages, writers: &'a Writers) -> Self {
        Self { messages, writers, wrapped: RefCell::default() }
    }

    #[inline]
    pub fn value<'m>(&self, bytes: &'m [u8]) -> Result<Opened<'m>, Fault>
    where
        'a: 'm,
    {
        let encoding = match self.messages.format {
            Format::Avro => Encoding::Avro,
            Format::Protobuf => Encoding::Protobuf,
            Format::Json | Format::Raw => Encoding::Json,
        };
        self.open(bytes, Some(encoding), self.messages.schema_file.as_ref())
    }

    /// A key with no frame comes out as JSON, which it need not be.
    pub fn key<'m>(&self, bytes: &'m [u8]) -> Result<Opened<'m>, Fault>
    where
        'a: 'm,
    {
        let encoding = match self.messages.key_format {
            KeyFormat::Avro => Some(Encoding::Avro),
            KeyFormat::Protobuf => Some(Encoding::Protobuf),
            KeyFormat::Json => Some(Encoding::Json),
            _ => None,
        };
        self.open(bytes, encoding, self.messages.key_schema_file.as_ref())
    }

    #[inline]
    fn open<'m>(
        &self,
        bytes: &'m [u8],
        expected: Option<Encoding>,
        file: Option<&'a SchemaFile>,
    ) -> Result<Opened<'m>, Fault>
    where
        'a: 'm,
    {
        if bytes.len() > MAX_MESSAGE_BYTES {
            return Err(too_large());
        }
        let is_binary = matches!(expected, Some(Encoding::Avro | Encoding::Protobuf));
        let part = match (file, frame(bytes), self.writers) {
            (Some(SchemaFile { schema, .. }), ..) => Part::of(schema, schema.root, bytes),
            (None, Some((id, rest)), Some(writers)) => match writers.get(&id) {
                Some(Ok(schema)) => framed(schema, id, rest, expected)?,
                Some(Err(rejection)) => return Err(Fault::new(rejection.reason, rejection.error.clone())),
                None => return Err(Fault::new(Reason::UnknownSchema, format!("written with the unknown schema {id}"))),
            },
            _ if is_binary => {
                return Err(bad_frame(
                    "it does not start with a zero and a schema's id",
                    "set a schema file for bare messages",
                ));
            }
            (None, Some((_, rest @ [b'{' | b'"', ..])), None) => Part::json(rest),
            _ => Part::json(bytes),
        };
        let may_be_wrapped = self.messages.is_debezium() && part.schema.is_none();
        Ok(may_be_wrapped.then(|| self.unwrapped(part.bytes)).flatten().unwrap_or(Opened { part, wrapped: None }))
    }

    /// None where it is not an object of just `schema` and `payload`.
    fn unwrapped<'m>(&self, bytes: &'m [u8]) -> Option<Opened<'m>> {
        let mut known = self.wrapped.borrow_mut();
        let opened = |payload, schema| Some(Opened { part: Part::json(payload), wrapped: schema });
        // The schema is most of a message, and is spelt the same each time.
        if let Some(inner) = bytes.strip_prefix(b"{\"schema\":").and_then(|rest| rest.strip_suffix(b"}")) {
            for (text, schema) in known.iter().rev() {
                let payload = inner.strip_prefix(text.as_slice()).and_then(|rest| rest.strip_prefix(b",\"payload\":"));
                if let Some(payload) = payload.filter(|payload| Part::json(payload).is_one_value()) {
                    return opened(payload, Some(schema.clone()));
                }
            }
        }
        let (mut text, mut payload, mut others) = (None, None, 0);
        let listed = Part::json(bytes).members(|name, member| match name {
            "schema" => text = Some(member.bytes),
            "payload" => payload = Some(member.bytes),
            _ => others += 1,
        });
        let (text, payload) = text.zip(payload).filter(|_| listed.is_ok() && others == 0)?;
        if text == b"null" {
            return opened(payload, None);
        }
        if let Some((_, schema)) = known.iter().find(|(other, _)| other == text) {
            return opened(payload, Some(schema.clone()));
        }
        let schema = Rc::new(connect::parse(text)?);
        if known.len() == WRAPPED_SCHEMAS {
            known.remove(0);
        }
        known.push((text.to_vec(), schema.clone()));
        opened(payload, Some(schema))
    }
}

#[inline]
fn framed<'a>(schema: &'a Schema, id: u32, mut rest: &'a [u8], expected: Option<Encoding>) -> Result<Part<'a>, Fault> {
    if expected.is_some_and(|expected| expected != schema.encoding) {
        return Err(bad_frame(&format!("its schema {id} is one of {}", schema.encoding), "correct the format"));
    }
    if schema.encoding != Encoding::Protobuf {
        return Ok(Part::of(schema, schema.root, rest));
    }
    let node = message_indexes(&mut rest)
        .and_then(|path| if path.is_empty() { Some(&schema.root) } else { schema.messages.get(&path) });
    let node =
        node.ok_or_else(|| bad_frame(&format!("its indexes name no message of schema {id}"), "check the producer"))?;
    Ok(Part::of(schema, *node, rest))
}

#[cold]
fn bad_frame(problem: &str, advice: &str) -> Fault {
    Fault::new(Reason::InvalidFrame, format!("not in the registry's framing of this format, since {problem}; {advice}"))
}
