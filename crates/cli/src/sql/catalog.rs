//! Reads the columns and unique keys of a table from the database's catalog.

use std::collections::BTreeMap;

use super::connection::SqlConnection;
use super::dialect::Dialect::{self, Mariadb, Mysql, Postgres, Sqlite};
use super::error::Result;
use super::param::Param;

#[derive(Clone)]
pub struct Column {
    pub name: String,
    /// The type as the catalog reports it.
    pub type_name: String,
    pub kind: ColumnKind,
    /// The type that a row set column needs for a lookup to use this column's index.
    pub param_type: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ColumnKind {
    Integer,
    Text,
    Uuid,
    /// MySQL's `binary(16)`.
    UuidBytes,
    Other,
}

pub struct TableDescription {
    /// Empty if the table does not exist.
    pub columns: Vec<Column>,
    /// The columns of each unique key.
    pub unique_keys: Vec<Vec<String>>,
    /// Likewise for those that have a `WHERE`.
    pub partial_unique_keys: Vec<Vec<String>>,
    pub is_transactional: bool,
}

const POSTGRES_TABLE: &str = "to_regclass(concat_ws('.', quote_ident($2), quote_ident($1)))";
const MYSQL_TABLE: &str = "table_name = ? AND table_schema = coalesce(?, DATABASE())";

impl SqlConnection {
    pub fn describe_table(
        &mut self,
        schema: Option<&str>,
        table: &str,
    ) -> Result<TableDescription> {
        let params = [Param::Text(Some(table)), Param::Text(schema)];
        let (columns, keys) = match self.dialect {
            Postgres => (
                format!(
                    "SELECT attname::text, concat(coalesce(base.typname, own.typname), substring(
                         format_type(coalesce(base.oid, own.oid), greatest(atttypmod, own.typtypmod))
                         FROM '[(].*[)]')), NULL::text
                     FROM pg_attribute JOIN pg_type AS own ON own.oid = atttypid
                     LEFT JOIN pg_type AS base ON base.oid = own.typbasetype
                     WHERE attrelid = {POSTGRES_TABLE} AND attnum > 0 AND NOT attisdropped"
                ),
                format!(
                    "SELECT indexrelid::text, attname::text, (indpred IS NOT NULL)::int::int8
                     FROM pg_index CROSS JOIN generate_series(0, indnkeyatts - 1) AS part
                     LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[part]
                     WHERE indrelid = {POSTGRES_TABLE}
                     AND indisunique AND indisvalid"
                ),
            ),
            Mysql | Mariadb => (
                format!(
                    "SELECT column_name,
                            concat(column_type, if(extra LIKE '%on update%', ' on update', '')),
                            concat('CHARACTER SET ', character_set_name, ' COLLATE ', collation_name)
                     FROM information_schema.columns WHERE {MYSQL_TABLE}"
                ),
                format!(
                    "SELECT index_name, column_name, 0 FROM information_schema.statistics
                     WHERE {MYSQL_TABLE} AND non_unique = 0"
                ),
            ),
            Sqlite => (
                "SELECT name, type, NULL FROM pragma_table_info(?1, coalesce(?2, 'main'))".into(),
                "SELECT '', name, 0 FROM pragma_table_info(?1, coalesce(?2, 'main')) WHERE pk
                 UNION ALL SELECT list.name, part.name, list.partial
                 FROM pragma_index_list(?1) AS list, pragma_index_info(list.name) AS part
                 WHERE list.\"unique\""
                    .into(),
            ),
        };
        let columns = self.query(&columns, &params)?;
        let columns = columns
            .into_iter()
            .map(|row| self.classify_column(row))
            .collect();

        let mut unique_keys = BTreeMap::<_, Vec<_>>::new();
        let mut partial_unique_keys = unique_keys.clone();
        for (key, column, is_partial) in
            self.query::<(String, Option<String>, i64)>(&keys, &params)?
        {
            let keys = match is_partial {
                0 => &mut unique_keys,
                _ => &mut partial_unique_keys,
            };
            // An expression in an index has no column name.
            let key_columns = keys.entry(key).or_default();
            key_columns.push(column.unwrap_or_default());
        }

        let other_engine = format!(
            "SELECT engine FROM information_schema.tables WHERE {MYSQL_TABLE} AND engine <> 'InnoDB'"
        );
        let is_transactional = matches!(self.dialect, Postgres | Sqlite)
            || self.query::<(String,)>(&other_engine, &params)?.is_empty();
        Ok(TableDescription {
            columns,
            unique_keys: unique_keys.into_values().collect(),
            partial_unique_keys: partial_unique_keys.into_values().collect(),
            is_transactional,
        })
    }

    fn classify_column(
        &self,
        (name, type_name, collation): (String, String, Option<String>),
    ) -> Column {
        let lowercase = type_name.to_lowercase();
        let base_type = lowercase.split(['(', ' ']).next().unwrap_or_default();
        let (kind, param_type) = match (self.dialect, base_type) {
            (Postgres, "int2" | "int4" | "int8") => (ColumnKind::Integer, "bigint".into()),
            (Postgres, "numeric") => (ColumnKind::Integer, base_type.into()),
            (Postgres, "text" | "varchar" | "bpchar" | "citext") => {
                (ColumnKind::Text, base_type.into())
            }
            (Postgres, "uuid") => (ColumnKind::Uuid, base_type.into()),
            (Postgres, _) => (ColumnKind::Other, String::new()),
            (_, "tinyint" | "smallint" | "mediumint" | "int" | "bigint" | "decimal")
            | (Sqlite, "integer" | "int8" | "numeric") => {
                (ColumnKind::Integer, "decimal(20)".into())
            }
            (Mariadb | Sqlite, "uuid") => (ColumnKind::Uuid, "char(36)".into()),
            (Mysql | Mariadb, _) if lowercase == "binary(16)" => {
                (ColumnKind::UuidBytes, "char(36)".into())
            }
            (_, "char" | "varchar" | "text" | "character") => {
                let collation = collation.unwrap_or_default();
                (ColumnKind::Text, format!("varchar(768) {collation}"))
            }
            _ => (ColumnKind::Other, String::new()),
        };
        Column {
            name,
            type_name,
            kind,
            param_type,
        }
    }
}

impl Column {
    /// The condition that this column of table `t` equals `value`, which has its `param_type`.
    pub fn build_equality(&self, dialect: Dialect, value: &str) -> String {
        format!(
            "t.{} = {}",
            dialect.quote(&self.name),
            self.convert_param(value)
        )
    }

    /// Converts `value` from the column's `param_type` to its own.
    pub fn convert_param(&self, value: &str) -> String {
        match self.kind {
            ColumnKind::UuidBytes => format!("UNHEX(REPLACE({value}, '-', ''))"),
            _ => value.into(),
        }
    }
}
