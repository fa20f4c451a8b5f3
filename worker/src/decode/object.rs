//! Reads a JSON object into one column for each field: a message, a key or a struct.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, StructArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::Fields;
use arrow::error::ArrowError;

use super::column::Column;
use super::fault::Fault;
use super::names::{Likeness, Match, Names};
use super::place::Place;
use super::tokens::{Text, Tokens};
use super::unknown::Sightings;

pub struct Object {
    fields: Fields,
    slots: Vec<Slot>,
    names: Names,
    /// What the paths of unknown fields start with.
    prefix: String,
}

/// A field's column, and what the object that is being read has said about the field.
struct Slot {
    column: Column,
    likeness: Likeness,
    /// The unknown fields inside the value, which are forgotten if a twin replaces it.
    sightings: Range<usize>,
}

impl Object {
    pub fn new(fields: &Fields, place: &Place, capacity: usize) -> Result<Self, ArrowError> {
        let slots = fields.iter().map(|field| {
            let column = Column::new(field.data_type(), &place.field(field.name()), capacity)?;
            Ok(Slot { column, likeness: Likeness::Absent, sightings: 0..0 })
        });
        let slots = slots.collect::<Result<_, ArrowError>>()?;
        Ok(Self { fields: fields.clone(), slots, names: Names::new(fields), prefix: place.prefix() })
    }

    pub fn fields(&self) -> &Fields {
        &self.fields
    }

    /// Consumes the object that was peeked, and adds it as row `row`. Fields that it lacks or that are not
    /// `wanted` become null.
    pub fn read(
        &mut self,
        row: usize,
        wanted: impl Fn(usize) -> bool,
        tokens: &mut Tokens,
        unknown: &mut Sightings,
    ) -> Result<(), Fault> {
        self.slots.iter_mut().for_each(|slot| slot.likeness = Likeness::Absent);
        self.names.start_object();
        let mut faults: Vec<(usize, Fault)> = Vec::new();
        let mut absent = self.slots.len();
        let mut first = true;

        while let Some(found) = tokens.member(mem::take(&mut first), |name| self.find(name, unknown))? {
            let peek = tokens.peek()?;
            let winner =
                found.filter(|found| wanted(found.field) && found.likeness >= self.slots[found.field].likeness);
            let Some(Match { field, likeness }) = winner else {
                tokens.skip(peek)?;
                continue;
            };
            let slot = &mut self.slots[field];
            if mem::replace(&mut slot.likeness, likeness) == Likeness::Absent {
                absent -= 1;
            } else {
                slot.column.truncate(row);
                unknown.forget(slot.sightings.clone());
                faults.retain(|(faulty, _)| *faulty != field);
            }
            slot.sightings.start = unknown.mark();
            match slot.column.read(peek, tokens, unknown) {
                Ok(()) => {}
                Err(fault) if fault.is_fatal() => return Err(fault),
                Err(fault) => faults.push((field, fault)),
            }
            slot.sightings.end = unknown.mark();
        }

        if !faults.is_empty() {
            let (field, fault) = faults.swap_remove(0);
            return Err(fault.in_field(self.fields[field].name()));
        }
        if absent > 0 {
            let slots = self.slots.iter_mut().filter(|slot| slot.likeness == Likeness::Absent);
            slots.for_each(|slot| slot.column.push_null());
        }
        Ok(())
    }

    /// As [`Self::read`] for all fields, and those that are `NOT NULL` must have a value.
    pub fn read_struct(&mut self, row: usize, tokens: &mut Tokens, unknown: &mut Sightings) -> Result<(), Fault> {
        self.read(row, |_| true, tokens, unknown)?;
        let mut fields = self.fields.iter().zip(&self.slots);
        match fields.find(|(field, slot)| !field.is_nullable() && slot.column.is_null(row)) {
            Some((field, _)) => Err(Fault::null().in_field(field.name())),
            None => Ok(()),
        }
    }

    #[inline]
    fn find(&mut self, name: Text, unknown: &mut Sightings) -> Option<Match> {
        let (name, found) = match name {
            Text::Whole(name) => (name, self.names.find(name)),
            Text::HalfPair(written) => (written, None),
        };
        if found.is_none() {
            unknown.note(&self.prefix, name);
        }
        found
    }

    /// Whether the last object that was read has the field, be it as null.
    pub fn had(&self, field: usize) -> bool {
        self.slots[field].likeness != Likeness::Absent
    }

    /// Adds a row in which `field` is read from `text`, and all others are null.
    pub fn push_only(&mut self, field: usize, text: &str) -> Result<(), Fault> {
        for (index, Slot { column, .. }) in self.slots.iter_mut().enumerate() {
            if index == field {
                column.push_text(text).ok_or_else(|| column.unfit(text).in_field(self.fields[field].name()))?;
            } else {
                column.push_null();
            }
        }
        Ok(())
    }

    pub fn push_null(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.column.push_null());
    }

    pub fn truncate(&mut self, rows: usize) {
        self.slots.iter_mut().for_each(|slot| slot.column.truncate(rows));
    }

    pub fn finish(self) -> Result<Vec<ArrayRef>, ArrowError> {
        self.slots.into_iter().map(|slot| slot.column.finish()).collect()
    }

    pub fn finish_struct(self, rows: usize, nulls: Option<NullBuffer>) -> Result<ArrayRef, ArrowError> {
        let fields = self.fields.clone();
        Ok(Arc::new(StructArray::try_new_with_length(fields, self.finish()?, nulls, rows)?))
    }
}
