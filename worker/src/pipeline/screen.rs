//! Marks the deletes that `delete_when` finds, and takes out the rows that break a rule.

use std::collections::BTreeMap;

use anyhow::Result;
use arrow::array::{Array, AsArray, BooleanArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{filter, filter_record_batch};
use itertools::Itertools;

use super::plan::Plan;
use super::rows::Decoded;
use super::unavailable::{Gaps, kept_columns};
use crate::decode::{Reason, Rejection};

/// In the result, `gaps` holds the columns that each patch keeps from its key's row.
pub fn screen(plan: &Plan, mut decoded: Decoded) -> Result<Decoded> {
    let (mut faults, mut gaps) = (BTreeMap::new(), Gaps::new());
    let rows = &decoded.rows;
    if let Some(delete_when) = &plan.delete_when {
        let verdicts = delete_when.test(rows)?;
        for (row, cause) in verdicts.failures.iter().filter(|(row, _)| !decoded.deletes.value(*row)) {
            let error = format!("delete_when fails on this record: {cause}; correct the one or the other");
            faults.insert(*row, Rejection { reason: Reason::Expression, error });
        }
        decoded.deletes = &decoded.deletes | &verdicts.holds;
    }
    for (record, fields) in std::mem::take(&mut decoded.gaps) {
        let row = decoded.records.binary_search(&record);
        match (kept_columns(plan, &fields, row.is_ok_and(|row| decoded.deletes.value(row))), row) {
            (Ok(columns), _) => gaps.extend((!columns.is_empty()).then_some((record, columns))),
            (Err(rejection), Ok(row)) => drop(faults.insert(row, rejection)),
            (Err(_), Err(_)) if decoded.rejected.iter().any(|(other, _)| *other == record) => {}
            (Err(rejection), Err(_)) => decoded.rejected.push((record, rejection)),
        }
    }
    let is_kept =
        |row: usize, column: &usize| gaps.get(&decoded.records[row]).is_some_and(|kept| kept.contains(column));
    let mut reject = |row, reason, error: &dyn Fn() -> String| {
        faults.entry(row).or_insert_with(|| Rejection { reason, error: error() });
    };
    let upserts = !&decoded.deletes;
    let counts = |row: usize| plan.deletes || upserts.value(row);
    let nulls = |column: usize| rows.column(column).nulls().map(|nulls| !nulls.inner());
    let null_keys: Option<Vec<_>> = plan.key().iter().map(|&column| nulls(column)).collect();
    let null_keys = null_keys.filter(|_| !plan.takes_null_keys).into_iter().flatten().reduce(|a, b| &a & &b);
    for row in null_keys.iter().flat_map(BooleanBuffer::set_indices).filter(|&row| counts(row)) {
        let names = || plan.key().iter().map(|&column| plan.name_of(column)).join(", ");
        reject(row, Reason::NullKey, &|| {
            format!("the key ({}) is null or missing; send it with every record", names())
        });
    }
    let lacks = |name: &str, role: &str| format!("column {name} {role}, and is null or missing; send a value");
    for (record, field) in &decoded.incomplete {
        if let Some(row) = decoded.records.binary_search(record).ok().filter(|&row| upserts.value(row)) {
            reject(row, Reason::NullValue, &|| lacks(plan.reading.fields[*field].name(), "is NOT NULL"));
        }
    }
    let rules = [
        (&plan.not_null, Reason::NullValue, "is NOT NULL"),
        (&plan.required, Reason::NullVersion, "orders or times the record"),
    ];
    for (columns, reason, role) in rules {
        for &column in columns {
            for row in nulls(column).map(|nulls| &nulls & &upserts).iter().flat_map(BooleanBuffer::set_indices) {
                if !is_kept(row, &column) {
                    reject(row, reason, &|| lacks(plan.name_of(column), role));
                }
            }
        }
    }
    for (name, constraint) in &plan.constraints {
        let is_new = |&row: &usize| !constraint.columns().iter().any(|column| is_kept(row, column));
        for row in (&!&constraint.test(rows)?.holds & &upserts).set_indices().filter(is_new) {
            reject(row, Reason::Constraint, &|| {
                format!("the row breaks the table's constraint {name}; correct the record")
            });
        }
    }
    if !faults.is_empty() || (!plan.deletes && decoded.deletes.count_set_bits() > 0) {
        let stays = BooleanBuffer::collect_bool(rows.num_rows(), |row| counts(row) && !faults.contains_key(&row));
        let stays = BooleanArray::from(stays);
        decoded.rows = filter_record_batch(rows, &stays)?;
        decoded.deletes = filter(&BooleanArray::from(decoded.deletes), &stays)?.as_boolean().values().clone();
        decoded.rejected.extend(faults.into_iter().map(|(row, rejection)| (decoded.records[row], rejection)));
        decoded.records = stays.values().set_indices().map(|row| decoded.records[row]).collect();
    }
    decoded.rejected.sort_by_key(|(record, _)| *record);
    Ok(Decoded { gaps, ..decoded })
}
