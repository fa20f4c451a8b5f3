//! `merge`: a key has at most one row, that of its greatest version.

use super::{Outcome, Tally};

pub enum Change<V> {
    Upsert(V),
    Delete(Option<V>),
}

/// The greatest versions among a key's rows and among its remembered deletes.
pub struct Known<V> {
    pub row: Option<V>,
    pub deleted: Option<V>,
}

/// Changes are named by their position.
#[derive(Debug, PartialEq)]
pub struct Verdict<V> {
    /// Whether the rows that the table has for the key go.
    pub removes: bool,
    pub adds: Option<usize>,
    /// The last delete that took effect, and the version to remember, unless it had none.
    pub remembers: Option<(usize, Option<V>)>,
}

pub fn merge<V: Ord + Copy>(
    known: Known<V>,
    changes: impl Iterator<Item = Change<V>>,
    tally: &mut Tally,
) -> Verdict<V> {
    let Known { mut row, mut deleted } = known;
    let mut verdict = Verdict { removes: false, adds: None, remembers: None };
    for (at, change) in changes.enumerate() {
        let outcome = match change {
            Change::Upsert(version) | Change::Delete(Some(version)) if Some(version) < row.or(deleted) => {
                Outcome::Stale
            }
            Change::Upsert(version) => {
                (verdict.removes, verdict.adds) = (true, Some(at));
                if row.replace(version).is_some() { Outcome::Updated } else { Outcome::Inserted }
            }
            Change::Delete(version) => {
                deleted = deleted.max(version.or(row));
                row = None;
                verdict = Verdict { removes: true, adds: None, remembers: Some((at, deleted)) };
                Outcome::Deleted
            }
        };
        tally[outcome] += 1;
    }
    verdict
}

#[cfg(test)]
mod tests {
    use super::Change::{Delete, Upsert};
    use super::*;

    fn run(row: Option<i32>, deleted: Option<i32>, changes: Vec<Change<i32>>) -> (Verdict<i32>, String) {
        let mut tally = Tally::default();
        (merge(Known { row, deleted }, changes.into_iter(), &mut tally), tally.to_string())
    }

    #[test]
    fn an_equal_version_replaces_and_a_smaller_one_is_stale() {
        let (verdict, tally) = run(Some(5), None, vec![Upsert(4), Upsert(5), Delete(Some(4))]);
        assert_eq!(verdict, Verdict { removes: true, adds: Some(1), remembers: None });
        assert_eq!(tally, "updated=1 stale=2");
    }

    #[test]
    fn a_tombstone_takes_the_version_of_its_row() {
        let (verdict, tally) = run(Some(5), None, vec![Delete(None), Upsert(4)]);
        assert_eq!(verdict, Verdict { removes: true, adds: None, remembers: Some((0, Some(5))) });
        assert_eq!(tally, "deleted=1 stale=1");
    }

    #[test]
    fn a_tombstone_without_a_row_bars_nothing() {
        let (verdict, tally) = run(None, None, vec![Delete(None), Upsert(i32::MIN)]);
        assert_eq!(verdict, Verdict { removes: true, adds: Some(1), remembers: Some((0, None)) });
        assert_eq!(tally, "inserted=1 deleted=1");
    }

    #[test]
    fn a_row_outranks_a_remembered_delete() {
        assert_eq!(run(Some(1), Some(9), vec![Upsert(2)]).1, "updated=1");
        assert_eq!(run(None, Some(9), vec![Upsert(2)]).1, "stale=1");
    }
}
