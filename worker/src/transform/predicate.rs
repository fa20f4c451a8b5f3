//! A condition on a row, such as `delete_when` or a table's constraint.

use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow, bail, ensure};
use arrow::array::{AsArray, BooleanBufferBuilder, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::config::Dialect;
use datafusion::error::DataFusionError;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, ExprSchemable, Volatility};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::sql::sqlparser::ast::{self, Ident};

use crate::config::nearest;
use crate::table::find;

/// A longer chain of operators could overflow the stack while it is planned.
const LONGEST_SQL: usize = 16 << 10;

static SESSION: LazyLock<SessionState> = LazyLock::new(|| SessionStateBuilder::new().with_default_features().build());

pub struct Predicate(Arc<dyn PhysicalExpr>);

pub struct Verdicts {
    /// Null counts as false.
    pub holds: BooleanBuffer,
    /// The rows on which the SQL fails, in order, each with the cause.
    pub failures: Vec<(usize, String)>,
}

impl Predicate {
    /// Columns are named in any letter case, as in Delta.
    pub fn new(sql: &str, schema: &SchemaRef) -> Result<Self> {
        ensure!(sql.len() <= LONGEST_SQL, "is longer than {LONGEST_SQL} bytes; shorten it");
        Self::plan(sql, schema).map_err(|error| match error.downcast_ref::<DataFusionError>() {
            Some(error) => anyhow!(error.find_root().strip_backtrace()),
            None => error,
        })
    }

    fn plan(sql: &str, schema: &SchemaRef) -> Result<Self> {
        let mut parsed = SESSION.sql_to_expr_with_alias(sql, &Dialect::Generic)?;
        if let Some(rest) = &parsed.alias {
            bail!("has `{rest}` after its end; join conditions with AND or OR");
        }
        if let ControlFlow::Break(unknown) =
            ast::visit_expressions_mut(&mut parsed.expr, |part| name_column(part, schema))
        {
            let meant = nearest(&unknown, schema.fields().iter().map(|field| field.name().as_str()));
            let fix = meant.map_or("write text in single quotes".into(), |meant| format!("did you mean `{meant}`?"));
            bail!("`{unknown}` is not a column; {fix}");
        }
        let columns = Arc::new(DFSchema::try_from(schema.clone())?);
        let logical = SESSION.create_logical_expr_from_sql_expr(parsed, &columns)?;
        let varies = |part: &Expr| {
            Ok(matches!(part, Expr::ScalarFunction(call) if call.func.signature().volatility != Volatility::Immutable))
        };
        ensure!(
            !logical.exists(varies)?,
            "depends on the clock or on chance, so two runs could differ; use only the row"
        );
        let spans_rows = |part: &Expr| Ok(matches!(part, Expr::AggregateFunction(_) | Expr::WindowFunction(_)));
        ensure!(!logical.exists(spans_rows)?, "aggregates over rows, so the batching would matter; use only the row");
        let data_type = logical.get_type(&columns)?;
        ensure!(data_type == DataType::Boolean, "gives {data_type}, not true or false; write a comparison");
        let simplifier = ExprSimplifier::new(SimplifyContext::builder().with_schema(columns.clone()).build());
        let simple = simplifier.simplify(simplifier.coerce(logical, &columns)?)?;
        Ok(Self(SESSION.create_physical_expr(simple, &columns)?))
    }

    pub fn test(&self, rows: &RecordBatch) -> Verdicts {
        let (mut holds, mut failures) = (BooleanBufferBuilder::new(rows.num_rows()), Vec::new());
        // A failing row is found by halving, so that its neighbours are still tested in bulk.
        let mut pending = vec![rows.clone()];
        while let Some(rows) = pending.pop() {
            match self.0.evaluate(&rows).and_then(|result| result.into_array(rows.num_rows())) {
                Ok(result) => {
                    let (values, nulls) = result.as_boolean().clone().into_parts();
                    holds.append_buffer(&nulls.map_or(values.clone(), |nulls| &values & nulls.inner()));
                }
                Err(_) if rows.num_rows() > 1 => {
                    let half = rows.num_rows() / 2;
                    pending.extend([rows.slice(half, rows.num_rows() - half), rows.slice(0, half)]);
                }
                Err(_) if rows.num_rows() == 0 => {}
                Err(error) => {
                    failures.push((holds.len(), error.find_root().strip_backtrace().chars().take(300).collect()));
                    holds.append(false);
                }
            }
        }
        Verdicts { holds: holds.finish(), failures }
    }
}

/// Respells a column's name, and those of the fields below it, as the schema has them. Breaks at an unknown column.
fn name_column(part: &mut ast::Expr, schema: &SchemaRef) -> ControlFlow<String> {
    let path = match part {
        ast::Expr::Identifier(name) => std::slice::from_mut(name),
        ast::Expr::CompoundIdentifier(path) => path,
        _ => return ControlFlow::Continue(()),
    };
    let mut fields = schema.fields().clone();
    for name in path {
        let Some(field) = find(&fields, &name.value).map(|at| fields[at].clone()) else {
            return ControlFlow::Break(name.value.clone());
        };
        *name = Ident::with_quote('"', field.name());
        let DataType::Struct(children) = field.data_type() else { break };
        fields = children.clone();
    }
    ControlFlow::Continue(())
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::Schema;

    use super::*;
    use crate::config::{EpochUnits, parse_ddl};
    use crate::decode::JsonDecoder;

    fn rows(messages: &[&str]) -> RecordBatch {
        let fields = parse_ddl("Op STRING, n INT, who STRUCT<Name: STRING>").unwrap();
        let mut decoder = JsonDecoder::new(&fields, &EpochUnits::default(), 0).unwrap();
        messages.iter().for_each(|message| decoder.push_value(message.as_bytes()).unwrap());
        RecordBatch::try_new(Schema::new(fields).into(), decoder.finish().unwrap()).unwrap()
    }

    #[test]
    fn names_match_in_any_case_and_null_is_false() {
        let rows = rows(&[r#"{"Op":"d"}"#, "{}", r#"{"Op":"u","who":{"Name":"x"}}"#, r#"{"Op":"u"}"#]);
        let predicate = Predicate::new("op = 'd' OR coalesce(WHO.name, `Op`) = 'x'", &rows.schema()).unwrap();
        assert_eq!(predicate.test(&rows).holds.set_indices().collect::<Vec<_>>(), [0, 2]);
    }

    #[test]
    fn a_failing_row_fails_alone() {
        let rows = rows(&[r#"{"n":1}"#, r#"{"n":0}"#, r#"{"n":20}"#, r#"{"n":2}"#, r#"{"n":0}"#]);
        let verdicts = Predicate::new("10 / n > 1", &rows.schema()).unwrap().test(&rows);
        assert_eq!(verdicts.holds.set_indices().collect::<Vec<_>>(), [0, 3]);
        assert_eq!(verdicts.failures.iter().map(|(row, _)| *row).collect::<Vec<_>>(), [1, 4]);
    }

    #[test]
    fn what_is_not_a_fixed_condition_on_the_row_is_refused() {
        for (sql, says) in [
            ("opp = 'd'", "did you mean `Op`"),
            ("n + 1", "not true or false"),
            ("random() < 0.5", "chance"),
            ("now() > '2020-01-01'", "clock"),
            ("n = 1 extra", "found: extra"),
            ("n = 1 AS extra", "after its end"),
            ("n = ", "Expected"),
            ("sum(n) > 1", "aggregates"),
        ] {
            let error = Predicate::new(sql, &rows(&[]).schema()).err().unwrap().to_string();
            assert!(error.contains(says), "{sql}: {error}");
        }
    }
}
