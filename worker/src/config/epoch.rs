//! `epoch_unit`: what a number in a timestamp column counts.

use std::collections::BTreeMap;

use strum::{Display, EnumString};

use super::ConfigError;
use super::entry::Entry;
use super::keys::EPOCH_UNITS;

/// A unit of time since 1970. The file may spell it as its symbol or as it is displayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
pub enum EpochUnit {
    #[strum(serialize = "s", to_string = "seconds")]
    Seconds,
    #[strum(serialize = "ms", to_string = "millis")]
    Millis,
    #[strum(serialize = "us", to_string = "micros")]
    Micros,
    #[strum(serialize = "ns", to_string = "nanos")]
    Nanos,
}

/// The units that the file states. Where it states none, a number's size decides.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EpochUnits {
    pub all: Option<EpochUnit>,
    /// A field of a struct is named by its dotted path.
    pub by_column: BTreeMap<String, EpochUnit>,
}

impl EpochUnits {
    pub(super) fn read(entry: &Entry) -> Result<Self, ConfigError> {
        let unit = |entry: &Entry| entry.one_of(EPOCH_UNITS);
        if !entry.is_table() {
            return Ok(Self { all: Some(unit(entry)?), ..Self::default() });
        }
        let by_column = entry.leaves()?.into_iter().map(|(column, leaf)| Ok((column, unit(&leaf)?)));
        Ok(Self { all: None, by_column: by_column.collect::<Result<_, ConfigError>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::fixture::{assert_refused, pipeline};

    #[test]
    fn one_unit_covers_all_columns() {
        use EpochUnit::*;
        for (symbol, unit) in [("s", Seconds), ("ms", Millis), ("us", Micros), ("ns", Nanos)] {
            for spelling in [symbol.to_owned(), unit.to_string()] {
                assert_eq!(pipeline(&format!("epoch_unit: {spelling}")).unwrap().epoch_unit.all, Some(unit));
            }
        }
    }

    #[test]
    fn a_map_names_columns_in_their_own_case() {
        let units = pipeline("epoch_unit: {bornAt: ms, trip: {end: s}}").unwrap().epoch_unit;
        let by_column = [("bornAt".to_owned(), EpochUnit::Millis), ("trip.end".to_owned(), EpochUnit::Seconds)];
        assert_eq!(units, EpochUnits { all: None, by_column: by_column.into() });
    }

    #[test]
    fn an_unknown_unit_is_refused_with_its_column() {
        assert_refused(pipeline("epoch_unit: {born: days}"), "pipelines.p.epoch_unit.born", "s, ms, us, ns");
    }
}
