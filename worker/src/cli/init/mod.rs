//! `lakeweir init`.

mod access;
mod document;
mod pipeline;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use ::config::FileFormat;
use access::Access;
use anyhow::{Context as _, Result, ensure};
use document::Document;
use itertools::Itertools;
use tokio::time::Instant;

use super::arguments::{DEFAULT_FILE, Patience};
use super::output::{say, say_field};
use super::setup::Setup;
use super::{Usage, progress};
use crate::config::{Config, Format};
use crate::inspect::{Profile, attempt};
use crate::prose::{amount, grouped};

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic to sample
    topic: String,
    #[command(flatten)]
    access: access::Arguments,
    /// A folder, or a URL such as s3://lake/orders [default: lake/NAME, beside the file]
    #[arg(long, value_name = "PLACE")]
    table: Option<String>,
    /// The pipeline's name, which is also the table's in SQL [default: after the topic]
    #[arg(long)]
    name: Option<String>,
    /// The fields that identify a row [default: a guess]
    #[arg(long, value_name = "FIELDS", value_delimiter = ',')]
    unique_key: Vec<String>,
    /// Keep the messages as bytes
    #[arg(long, conflicts_with = "unique_key")]
    raw: bool,
    /// The TOML file to write, which must not exist
    #[arg(short = 'c', long = "config", value_name = "FILE", default_value = DEFAULT_FILE)]
    path: PathBuf,
    #[command(flatten)]
    patience: Patience,
}

pub async fn execute(arguments: Arguments) -> Result<()> {
    let Arguments { topic, path, .. } = &arguments;
    let (file, folder) = (path.display(), path.parent().unwrap_or(Path::new("")));
    ensure!(path.extension().is_some_and(|end| end == "toml"), Usage(format!("{file}: end the file's name in .toml")));
    ensure!(
        path.symlink_metadata().is_err(),
        Usage(format!("{file} exists and is left as it is; name a new file with -c"))
    );
    ensure!(folder.join(".").is_dir(), Usage(format!("{file}: there is no folder {}", folder.display())));
    ensure!(
        !topic.starts_with('^'),
        Usage("name one topic to sample; `topics` in the file then takes patterns too".into())
    );
    let name = arguments.name.clone().unwrap_or_else(|| name_after(topic));
    let (access, table) = (Access::new(&arguments.access)?, arguments.table.clone().unwrap_or(format!("lake/{name}")));
    let start = |table: &str| {
        let mut document = Document::default();
        document.comment(&format!("Written by `lakeweir init` from a sample of the topic {topic}."));
        access.write(&mut document);
        document.section(&["pipelines", &name]).list("topics", std::slice::from_ref(topic)).text("table", table);
        document
    };
    let parse = |document: &Document| {
        Config::parse(&document.to_string(), FileFormat::Toml, folder, &|name| access.variable(name))
    };

    // The table's store is not needed to sample, and may not be set up yet.
    let mut document = start(&table);
    parse(&document)?;
    let setup = Setup::new(parse(&start("unused"))?, path.clone())?;
    let mut sampled = setup.config.pipelines[0].clone();
    if arguments.raw {
        sampled.messages.format = Format::Raw;
    }
    let ((context, _), spinner) = (setup.connect(&sampled, 1)?, progress::spinner("Sampling the topic"));
    let deadline = Instant::now() + arguments.patience.timeout;
    let profile = attempt(deadline, Profile::of(&context, &arguments.unique_key)).await.0?;
    drop(spinner);
    ensure!(
        arguments.unique_key.is_empty() || profile.messages.format != Format::Raw,
        Usage("the messages are not JSON objects, so they have no field for --unique-key".into())
    );

    pipeline::write(&profile, &mut document);
    crate::pipeline::check(&parse(&document)?.pipelines[0], &setup.host)?;
    let written = File::create_new(path).and_then(|mut file| file.write_all(document.to_string().as_bytes()));
    written.with_context(|| format!("cannot write {file}"))?;
    report(&arguments, &name, &profile, &access)
}

/// One that SQL takes without quotes.
fn name_after(topic: &str) -> String {
    let name =
        topic.to_lowercase().split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).join("_");
    if name.starts_with(char::is_alphabetic) { name } else { format!("topic_{name}") }
}

fn report(arguments: &Arguments, name: &str, profile: &Profile, access: &Access) -> Result<()> {
    let Profile { messages, key, .. } = profile;
    let path = arguments.path.to_string_lossy();
    say(format!("Wrote {path}, with the pipeline {name}."))?;
    let unreadable = match profile.unreadable {
        0 => String::new(),
        count => format!(", of which {} cannot be read; `check` says why", grouped(count)),
    };
    say_field("sample", amount(profile.records, "record") + &unreadable)?;
    say_field("format", format!("{}{}", messages.format, if messages.is_debezium() { ", from Debezium" } else { "" }))?;
    match profile.fields.len() {
        _ if messages.format == Format::Raw => say_field("schema", "key, value and headers, as bytes")?,
        0 => say_field("schema", "none yet; `run` infers it from the first records")?,
        columns => say_field("schema", amount(columns, "column"))?,
    }
    say_field("strategy", if key.is_likely { "merge" } else { "append" })?;
    if !key.evidence.is_empty() {
        let columns = match (key.columns.join(", "), key.is_likely) {
            (columns, _) if columns.is_empty() => String::new(),
            (columns, true) => format!("{columns}\n"),
            (columns, false) => format!("not set, but perhaps {columns}\n"),
        };
        say_field("unique_key", columns + &key.evidence)?;
    }
    if let Some(version) = profile.version.as_ref().filter(|_| key.is_likely) {
        say_field("order_by", format!("{}\n{}", version.column, version.evidence))?;
    }
    say("")?;
    if key.is_likely && !key.is_implied && arguments.unique_key.is_empty() {
        say("Confirm the key in the file: records that share it become one row.")?;
    }
    for variable in access.unset_variables() {
        say(format!("Set {variable} in the environment: the file holds no secret."))?;
    }
    let flag = if path == DEFAULT_FILE { String::new() } else { format!(" -c {}", shlex::try_quote(&path)?) };
    say(format!("Next: lakeweir check{flag}"))
}
