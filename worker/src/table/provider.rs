//! Opens a table for SQL through delta-rs, a reader that shares no code with our writer.

use std::sync::Arc;

use anyhow::Result;
use datafusion::prelude::SessionContext;
use deltalake::DeltaTable;
use deltalake::logstore::{StorageConfig, default_logstore};
use object_store::prefix::PrefixStore;

use super::store::Store;

pub fn sql_session() -> SessionContext {
    deltalake::delta_datafusion::create_session().into_inner()
}

pub async fn register(session: &SessionContext, name: &str, store: &Store) -> Result<()> {
    let (objects, root) = store.objects();
    let folder = Arc::new(PrefixStore::new(objects.clone(), root));
    let mut table = DeltaTable::new(default_logstore(folder, objects, store.url(), &StorageConfig::default()));
    table.load().await?;
    table.update_datafusion_session(&session.state())?;
    let provider: Arc<dyn datafusion::catalog::TableProvider> = table.table_provider().await?;
    session.register_table(datafusion::common::TableReference::bare(name), provider)?;
    Ok(())
}
