//! The table `quota_shapes`, which has the key template of every `[[table]]` ever configured.

use std::collections::BTreeMap;

use reconcile::LockScope;

use super::schema::{SchemaMode, begin_with_writer_lock};
use super::tables::KEY_TEMPLATES;
use crate::sql::{self, SqlConnection};

/// Regular expressions, by the template that they match.
type Patterns = BTreeMap<String, String>;

/// Stores `configured` in [`SchemaMode::Migrate`], and returns the stored templates that it lacks.
pub fn register(
    sql: &mut SqlConnection,
    configured: &Patterns,
    mode: SchemaMode,
) -> sql::Result<Patterns> {
    let rows = sql.query::<(String, String)>("SELECT shape, pattern FROM quota_shapes", &[])?;
    let mut stored = Patterns::from_iter(rows);
    let mut new = configured.clone();
    new.retain(|template, _| !stored.contains_key(template));
    if mode == SchemaMode::Migrate && !new.is_empty() {
        let insert = KEY_TEMPLATES.build_insert_missing(sql.dialect);
        begin_with_writer_lock(sql, LockScope::All)?;
        sql.execute_batch(&insert, new)?;
        sql.commit()?;
    }
    stored.retain(|template, _| !configured.contains_key(template));
    Ok(stored)
}
