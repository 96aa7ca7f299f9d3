//! The SQLite driver.

use anyhow::ensure;
use serde_json::Value;
use sqlx::query::Query;
use sqlx::sqlite::{
    Sqlite, SqliteArguments, SqliteConnectOptions, SqliteConnection, SqliteRow, SqliteSynchronous,
};
use sqlx::{
    AssertSqlSafe, ConnectOptions, Executor, Row, SqlSafeStr, Statement, TypeInfo, ValueRef,
};

use super::error::{Error, Result};
use super::param::Param;
use crate::urls;

/// `vfs` and `immutable` are unsupported, because they can keep a commit from reaching the file.
const OPTIONS: &[&str] = &["cache", "mode"];

pub fn parse_options(text: &str) -> anyhow::Result<SqliteConnectOptions> {
    // The file path is not valid URL syntax, so only the query string is parsed as a URL.
    let query = text.split_once('?').unwrap_or_default().1;
    let url = urls::parse(&format!("sqlite:?{query}"), OPTIONS)?;
    let options: SqliteConnectOptions = text.parse().map_err(Error::from)?;
    let path = options.get_filename().to_string_lossy();
    let is_in_memory = url.query_pairs().any(|(_, value)| value == "memory");
    ensure!(
        !(path.is_empty() || path == ":memory:" || path.starts_with("file:") || is_in_memory),
        "the URL must name a file, because entries are deleted from Redis once stored"
    );
    Ok(options
        .create_if_missing(true)
        .synchronous(SqliteSynchronous::Extra))
}

pub struct Connection(SqliteConnection);

impl Connection {
    pub async fn open(options: &SqliteConnectOptions) -> Result<Self> {
        Ok(Self(options.connect().await?))
    }

    pub async fn execute_script(&mut self, statements: &str) -> Result<()> {
        self.0.execute(AssertSqlSafe(statements)).await?;
        Ok(())
    }

    pub async fn execute(&mut self, statement: &str, params: &[Param<'_>]) -> Result<u64> {
        let result = self.0.execute(bind(statement, params)).await?;
        Ok(result.rows_affected())
    }

    pub async fn query(&mut self, query: &str, params: &[Param<'_>]) -> Result<Vec<Vec<Value>>> {
        let rows = self.0.fetch_all(bind(query, params)).await?;
        let values = |row: &SqliteRow| {
            (0..row.len())
                .map(|index| decode_column(row, index))
                .collect()
        };
        rows.iter().map(values).collect()
    }

    pub async fn count_placeholders(&mut self, statement: &str, _: &[Param<'_>]) -> Result<usize> {
        let statement = AssertSqlSafe(statement).into_sql_str();
        let prepared = self.0.prepare(statement).await?;
        let parameters = prepared.parameters();
        Ok(parameters.map_or(0, |parameters| parameters.either(<[_]>::len, |count| count)))
    }
}

fn bind<'q>(statement: &str, params: &[Param<'q>]) -> Query<'q, Sqlite, SqliteArguments> {
    // SQLite does not prepare an EXPLAIN again after a schema change, so a cached one would read
    // the freed text of a dropped trigger.
    let is_cacheable = !statement.starts_with("EXPLAIN");
    let query = sqlx::query(AssertSqlSafe(statement)).persistent(is_cacheable);
    params.iter().fold(query, |query, param| match *param {
        Param::Int(int) => query.bind(int),
        Param::Text(text) => query.bind(text),
    })
}

fn decode_column(row: &SqliteRow, index: usize) -> Result<Value> {
    Ok(match row.try_get_raw(index)?.type_info().name() {
        "INTEGER" => row.try_get_unchecked::<Option<i64>, _>(index)?.into(),
        _ => row.try_get_unchecked::<Option<String>, _>(index)?.into(),
    })
}
