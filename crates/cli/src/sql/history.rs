//! What reading one account's history needs: a read-only snapshot, and an index on `(account, at)`.

use jiff::Timestamp;

use super::connection::SqlConnection;
use super::dialect::Dialect::{self, Mariadb, Mysql, Postgres, Sqlite};
use super::error::{Error, ErrorKind, Result};

/// An index on `(account, at)`. Both names are plain identifiers.
pub struct TimeIndex {
    pub name: &'static str,
    pub table: &'static str,
}

impl Dialect {
    /// With stale statistics, PostgreSQL would sort all rows of an account for `ORDER BY` and `LIMIT`.
    pub(super) fn begin_read_only_statement(self) -> &'static str {
        match self {
            Postgres => {
                "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
                 SET LOCAL jit = off; SET LOCAL enable_sort = off"
            }
            Mysql | Mariadb => {
                "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION READ ONLY"
            }
            Sqlite => "BEGIN",
        }
    }

    /// The literal to compare with a column of `Type::Time`. A time before 1970 counts as 1970.
    pub fn format_time_literal(self, time_ms: i64) -> String {
        let time = Timestamp::from_millisecond(time_ms.max(0)).unwrap_or(Timestamp::MAX);
        let offset = if self == Postgres { "+00" } else { "" };
        format!("'{}{offset}'", time.strftime("%F %T%.3f"))
    }

    /// Follows a table's alias. MySQL needs it where stale statistics make two indexes look alike.
    pub fn build_index_hint(self, index: &str) -> String {
        match self {
            Mysql | Mariadb => format!("FORCE INDEX ({index})"),
            Postgres | Sqlite => String::new(),
        }
    }

    /// SQLite locks the whole file while it builds an index.
    pub fn can_build_index_online(self) -> bool {
        self != Sqlite
    }
}

impl TimeIndex {
    /// Whether queries can use the index.
    pub fn is_valid(&self, sql: &mut SqlConnection) -> Result<bool> {
        let Self { name, table } = self;
        let query = match sql.dialect {
            Postgres => format!(
                "SELECT count(*) FROM pg_index WHERE indexrelid = to_regclass('{name}') AND indisvalid"
            ),
            Mysql | Mariadb => format!(
                "SELECT count(*) FROM information_schema.statistics
                 WHERE table_schema = database() AND table_name = '{table}' AND index_name = '{name}'"
            ),
            Sqlite => format!("SELECT count(*) FROM sqlite_schema WHERE name = '{name}'"),
        };
        Ok(sql.query_integer(&query)? > 0)
    }

    /// On PostgreSQL, every row passes the predicate. It keeps the planner from using the index for
    /// a lookup by id, which would scan the whole account.
    pub fn build_create(&self, dialect: Dialect, is_online: bool) -> String {
        let Self { name, table } = self;
        let definition = format!("{name} ON {table} (account, at)");
        match dialect {
            Postgres => format!(
                "CREATE INDEX {}{definition} WHERE at >= {}",
                if is_online { "CONCURRENTLY " } else { "" },
                dialect.format_time_literal(0)
            ),
            Mysql | Mariadb => format!("CREATE INDEX {definition} ALGORITHM = INPLACE LOCK = NONE"),
            Sqlite => format!("CREATE INDEX {definition}"),
        }
    }

    /// Builds the index without blocking writers, however long that takes. Fails with
    /// [`ErrorKind::Lock`] while another session builds one.
    pub fn create_online(&self, sql: &mut SqlConnection) -> Result<()> {
        let builds =
            "SELECT count(*) FROM pg_stat_progress_create_index WHERE datname = current_database()";
        if sql.dialect == Postgres && sql.query_integer(builds)? > 0 {
            return Err(Error {
                kind: ErrorKind::Lock,
                ..Error::connection("another index build is in progress")
            });
        }
        if self.is_valid(sql)? {
            return Ok(());
        }
        if sql.dialect == Postgres {
            // An interrupted build leaves an invalid index.
            sql.execute_without_timeout(&format!(
                "DROP INDEX CONCURRENTLY IF EXISTS {}",
                self.name
            ))?;
        }
        sql.execute_without_timeout(&self.build_create(sql.dialect, true))
    }
}
