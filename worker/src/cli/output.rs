//! Results, as a table or as JSON.

use std::io::{Write, stdout};
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use arrow::json::WriterBuilder;
use arrow::json::writer::JsonArray;
use arrow::util::display::FormatOptions;
use arrow::util::pretty::pretty_format_batches_with_options;

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Output {
    /// Print the result as a JSON array of objects
    #[arg(long)]
    pub json: bool,
}

impl Output {
    /// There is at least one batch, so that an empty result still shows its columns.
    pub fn print(self, batches: &[RecordBatch]) -> Result<()> {
        if !self.json {
            return say(pretty_format_batches_with_options(batches, &FormatOptions::new().with_null("NULL"))?);
        }
        let mut writer = WriterBuilder::new().with_explicit_nulls(true).build::<_, JsonArray>(Vec::new());
        batches.iter().try_for_each(|batch| writer.write(batch))?;
        writer.finish()?;
        say(String::from_utf8(writer.into_inner())?)
    }

    /// As one row.
    pub fn print_counts(self, counts: &[(&str, u64)]) -> Result<()> {
        let columns = counts.iter().map(|&(name, count)| (name, Arc::new(UInt64Array::from(vec![count])) as ArrayRef));
        self.print(&[RecordBatch::try_from_iter(columns)?])
    }
}

/// Unlike `println!`, this does not panic where the reader has gone.
pub fn say(line: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(stdout(), "{line}")?)
}

pub fn say_field(name: &str, value: impl std::fmt::Display) -> Result<()> {
    say(format!("  {name:<13}{value}"))
}
