//! Which settings each strategy needs, and which it would ignore.

use super::{ConfigError, OnDelete, OnTruncate, PipelineConfig, Strategy};

impl Strategy {
    pub fn replaces_rows(self) -> bool {
        !matches!(self, Self::Append | Self::Dedup)
    }

    pub fn takes_deletes(self) -> bool {
        matches!(self, Self::Merge | Self::DeleteInsert | Self::Snapshot)
    }

    /// The others keep every row or version, which a truncate would take.
    pub(super) fn can_truncate(self) -> bool {
        !matches!(self, Self::Dedup | Self::Snapshot)
    }

    /// Whether `key` means anything under this strategy.
    pub(super) fn uses(self, key: &str) -> bool {
        match key {
            "unique_key" => !matches!(self, Self::Append | Self::InsertOverwrite),
            "keys_stay_in_partition" => self != Self::Append,
            "order_by" | "update_mode" => self.replaces_rows(),
            "delete_when" | "on_delete" => self.takes_deletes(),
            "row_key" => matches!(self, Self::DeleteInsert | Self::InsertOverwrite),
            "merge_update_columns" | "merge_exclude_columns" => self == Self::Merge,
            _ => true,
        }
    }
}

impl PipelineConfig {
    pub fn repeats_a_record_read_twice(&self) -> bool {
        self.strategy == Strategy::Append || (self.strategy.uses("row_key") && self.row_key.is_empty())
    }

    /// The same pipeline as an `append`, less the settings that this has no use for.
    pub fn appending(&self) -> Self {
        Self {
            strategy: Strategy::Append,
            order_by: Vec::new(),
            delete_when: None,
            on_delete: OnDelete::Remove,
            update_mode: None,
            merge_update_columns: None,
            merge_exclude_columns: Vec::new(),
            keys_stay_in_partition: false,
            ..self.clone()
        }
    }

    pub(super) fn check_fit(&self) -> Result<(), ConfigError> {
        self.check_needed()?;
        self.check_ignored()?;
        self.check_contradictions()
    }

    fn check_needed(&self) -> Result<(), ConfigError> {
        let strategy = self.strategy;
        let needs = [
            (
                "unique_key",
                strategy.uses("unique_key") && self.unique_key.is_empty() && !self.implies_key,
                "identify a row or a group",
            ),
            ("partition_by", strategy == Strategy::InsertOverwrite && self.partition_by.is_empty(), "name a partition"),
            (
                "order_by",
                strategy.replaces_rows() && strategy != Strategy::Merge && self.order_by.is_empty(),
                "give a record's version",
            ),
        ];
        if let Some((key, _, role)) = needs.into_iter().find(|(_, is_lacking, _)| *is_lacking) {
            return Err(
                self.fault(key, format!("is required by the strategy {strategy}; name the columns that {role}"))
            );
        }
        Ok(())
    }

    fn check_ignored(&self) -> Result<(), ConfigError> {
        let strategy = self.strategy;
        let written = [
            ("unique_key", !self.unique_key.is_empty()),
            ("keys_stay_in_partition", self.keys_stay_in_partition),
            ("order_by", !self.order_by.is_empty()),
            ("delete_when", self.delete_when.is_some()),
            ("on_delete", self.on_delete != OnDelete::Remove),
            ("update_mode", self.update_mode.is_some()),
            ("row_key", !self.row_key.is_empty()),
            ("merge_update_columns", self.merge_update_columns.is_some()),
            ("merge_exclude_columns", !self.merge_exclude_columns.is_empty()),
        ];
        if let Some((key, _)) = written.into_iter().find(|(key, is_written)| *is_written && !strategy.uses(key)) {
            let users = <Strategy as strum::VariantArray>::VARIANTS.iter().filter(|other| other.uses(key));
            let users = itertools::join(users, " or ");
            return Err(
                self.fault(key, format!("would be ignored by the strategy {strategy}; remove it, or use {users}"))
            );
        }
        Ok(())
    }

    fn check_contradictions(&self) -> Result<(), ConfigError> {
        let strategy = self.strategy;
        if self.merge_update_columns.is_some() && !self.merge_exclude_columns.is_empty() {
            return Err(self.fault("merge_exclude_columns", "contradicts `merge_update_columns`; keep one of them"));
        }
        if self.on_delete == OnDelete::Mark && strategy != Strategy::Merge {
            return Err(self.fault("on_delete", format!("`mark` needs the strategy merge, not {strategy}; use remove")));
        }
        if self.messages.on_truncate == OnTruncate::Apply
            && (!strategy.can_truncate() || self.on_delete == OnDelete::Mark)
        {
            return Err(
                self.fault("on_truncate", "`apply` would remove the rows that this table keeps; use fail or ignore")
            );
        }
        if strategy == Strategy::Snapshot && self.order_by.len() > 1 {
            return Err(self.fault("order_by", "becomes `valid_from` under the strategy snapshot; name one timestamp"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::config::fixture::{assert_refused, pipeline};

    #[test]
    fn a_strategy_gets_what_it_needs() {
        for (keys, lacking) in [
            ("strategy: merge", "unique_key"),
            ("strategy: dedup, unique_key: []", "unique_key"),
            ("strategy: delete+insert, unique_key: id", "order_by"),
            ("strategy: snapshot, unique_key: id", "order_by"),
            ("strategy: insert_overwrite, order_by: n", "partition_by"),
        ] {
            assert_refused(pipeline(keys), &format!("pipelines.p.{lacking}"), "is required by the strategy");
        }
    }

    #[test]
    fn a_setting_that_the_strategy_would_ignore_is_refused() {
        let overwrite = "strategy: insert_overwrite, partition_by: day, order_by: n";
        for (base, settings) in [
            ("strategy: append", &["unique_key: id", "keys_stay_in_partition: true", "order_by: n"][..]),
            ("strategy: dedup, unique_key: id", &["order_by: n", "delete_when: gone", "update_mode: rewrite"]),
            (overwrite, &["unique_key: id", "delete_when: gone", "on_delete: ignore"]),
            ("unique_key: id", &["row_key: line"]),
            (
                "strategy: snapshot, unique_key: id, order_by: t",
                &["merge_update_columns: a", "merge_exclude_columns: a"],
            ),
        ] {
            for setting in settings {
                let path = format!("pipelines.p.{}", setting.split_once(':').unwrap().0);
                assert_refused(pipeline(&format!("{base}, {setting}")), &path, "would be ignored");
            }
        }
    }

    #[test]
    fn contradictions_are_refused() {
        let both = pipeline("unique_key: id, merge_update_columns: a, merge_exclude_columns: b");
        assert_refused(both, "pipelines.p.merge_exclude_columns", "merge_update_columns");
        let snapshot = |keys| pipeline(&format!("strategy: snapshot, unique_key: id, {keys}"));
        assert_refused(snapshot("order_by: t, on_delete: mark"), "pipelines.p.on_delete", "merge");
        assert_refused(snapshot("order_by: [t, n]"), "pipelines.p.order_by", "one timestamp");
    }
}
