//! Builds statements in the syntax of each database.

use self::Dialect::{Mariadb, Mysql, Postgres, Sqlite};
use super::param::Param;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Postgres,
    Mysql,
    Mariadb,
    Sqlite,
}

/// The type of a column in a row set or in one of the sync's tables.
#[derive(Clone, Copy)]
pub enum Type<'a> {
    Int,
    /// Text of up to 380 bytes, which is compared byte by byte.
    Name,
    /// Like `Name`, with up to 6 characters.
    ShortName,
    Text,
    /// Sent as text in a row set.
    Json,
    /// Sent as Unix milliseconds in a row set.
    Time,
    /// A type name in the database's own syntax.
    Other(&'a str),
}

impl Dialect {
    /// PostgreSQL's settings are local to the transaction, so they also apply behind a pooler. The
    /// long lock timeout is for the writer lock, which another sync may hold. The idle timeout
    /// disconnects a sync that hangs in a transaction, which releases that lock.
    pub(super) fn begin_statement(self) -> &'static str {
        match self {
            Postgres => {
                "BEGIN ISOLATION LEVEL READ COMMITTED;
                 SET LOCAL statement_timeout = '45s';
                 SET LOCAL lock_timeout = '45s';
                 SET LOCAL idle_in_transaction_session_timeout = '30s';
                 SET LOCAL jit = off;
                 SELECT set_config('synchronous_commit', 'on', true)
                 WHERE current_setting('synchronous_commit') = 'off'"
            }
            Mysql | Mariadb => "SET innodb_lock_wait_timeout = 45, wait_timeout = 30; BEGIN",
            Sqlite => "BEGIN IMMEDIATE",
        }
    }

    /// Returns a query that is nonzero if a crash can lose a commit, and a description of the
    /// settings that it checks.
    pub fn durability_check(self) -> (&'static str, &'static str) {
        match self {
            Postgres => (
                "SELECT count(*) WHERE current_setting('fsync') = 'off'",
                "fsync is off",
            ),
            Mysql | Mariadb => (
                "SELECT @@innodb_flush_log_at_trx_commit <> 1 OR (@@log_bin AND @@sync_binlog <> 1)",
                "innodb_flush_log_at_trx_commit or sync_binlog is not 1",
            ),
            Sqlite => (
                "SELECT synchronous < 2 FROM pragma_synchronous",
                "synchronous is below FULL",
            ),
        }
    }

    /// The placeholder for the 1-based `number`. Placeholders must appear in order, once each.
    pub fn placeholder(self, number: usize) -> String {
        match self {
            Postgres => format!("${number}"),
            _ => "?".into(),
        }
    }

    pub fn quote(self, identifier: &str) -> String {
        match self {
            Mysql | Mariadb => format!("`{}`", identifier.replace('`', "``")),
            Postgres | Sqlite => format!("\"{}\"", identifier.replace('"', "\"\"")),
        }
    }

    /// For `CREATE TABLE`.
    pub fn column_type(self, data_type: Type<'_>) -> &str {
        match (data_type, self) {
            (Type::Other(type_name), _) => type_name,
            (Type::Int, Sqlite) => "INTEGER",
            (_, Sqlite) => "TEXT",
            (Type::Int, _) => "bigint",
            (Type::Name | Type::ShortName, Postgres) => r#"text COLLATE "C""#,
            // Only these text collations are sensitive to both case and trailing spaces.
            (Type::Name, Mysql) => "varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin",
            (Type::Name, Mariadb) => "varchar(380) CHARACTER SET utf8mb4 COLLATE utf8mb4_nopad_bin",
            (Type::ShortName, Mysql) => "varchar(6) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin",
            (Type::ShortName, Mariadb) => {
                "varchar(6) CHARACTER SET utf8mb4 COLLATE utf8mb4_nopad_bin"
            }
            (Type::Text, Postgres) => "text",
            (Type::Text, _) => "longtext CHARACTER SET utf8mb4",
            (Type::Json, Postgres) => "jsonb",
            (Type::Json, _) => "json",
            (Type::Time, Postgres) => "timestamptz(3)",
            (Type::Time, _) => "datetime(3)",
        }
    }

    /// The derived table `v`, whose rows are the tuples passed to `execute_batch` or `query_batch`.
    pub fn row_set(self, columns: &[(&str, Type)]) -> String {
        let column = |(index, (name, data_type)): (usize, &(&str, Type))| {
            let param_type = match (*data_type, self) {
                (Type::Time, _) => Type::Int,
                (Type::Json, _) | (Type::Name | Type::ShortName, Postgres) => Type::Text,
                (other, _) => other,
            };
            let param_type = self.column_type(param_type);
            match self {
                Postgres => format!("(item ->> {index})::{param_type} AS {name}"),
                Mysql | Mariadb => format!("{name} {param_type} PATH '$[{index}]'"),
                Sqlite => format!("value ->> {index} AS {name}"),
            }
        };
        let columns = join_with_commas(columns.iter().enumerate().map(column));
        match self {
            Postgres => {
                format!("(SELECT {columns} FROM jsonb_array_elements($1::jsonb) AS item) AS v")
            }
            Mysql | Mariadb => format!("JSON_TABLE(?, '$[*]' COLUMNS ({columns})) AS v"),
            Sqlite => format!("(SELECT {columns} FROM json_each(?)) AS v"),
        }
    }

    /// The join that scans the row set and looks up each of its rows in the table.
    pub fn lookup_join(self) -> &'static str {
        match self {
            Postgres => "JOIN",
            Mysql | Mariadb => "STRAIGHT_JOIN",
            Sqlite => "CROSS JOIN",
        }
    }

    /// The clause that locks the selected rows of table `t`, and skips those already locked.
    pub fn skip_locked_clause(self) -> &'static str {
        match self {
            Postgres => "FOR NO KEY UPDATE OF t SKIP LOCKED",
            Mysql => "FOR UPDATE OF t SKIP LOCKED",
            Mariadb => "FOR UPDATE SKIP LOCKED",
            Sqlite => "",
        }
    }

    /// The clause that locks the selected rows. SQLite's transactions lock the whole file.
    pub fn lock_clause(self) -> &'static str {
        match self {
            Postgres | Mysql | Mariadb => "FOR UPDATE",
            Sqlite => "",
        }
    }

    /// Inserts a row set.
    pub fn build_insert(self, table: &str, columns: &[(&str, Type)]) -> String {
        let value = |(name, data_type): &(&str, Type)| match (data_type, self) {
            (Type::Json, Postgres) => format!("v.{name}::jsonb"),
            (Type::Time, Postgres) => format!("to_timestamp(v.{name}::float8 / 1000)"),
            (Type::Time, Mysql | Mariadb) => {
                format!("TIMESTAMP '1970-01-01 00:00:00' + INTERVAL v.{name} * 1000 MICROSECOND")
            }
            (Type::Time, Sqlite) => {
                format!("strftime('%Y-%m-%d %H:%M:%f', v.{name} / 1000.0, 'unixepoch')")
            }
            _ => format!("v.{name}"),
        };
        let names = join_with_commas(columns.iter().map(|(name, _)| name.to_string()));
        let values = join_with_commas(columns.iter().map(value));
        let row_set = self.row_set(columns);
        // Without a WHERE clause, SQLite would parse an upsert's ON as a join constraint.
        format!("INSERT INTO {table} ({names}) SELECT {values} FROM {row_set} WHERE true")
    }

    /// Inserts a row set with distinct keys in its first `key_len` columns. On a conflict, every
    /// other column becomes `merge(existing, new)`.
    pub fn build_upsert(
        self,
        table: &str,
        columns: &[(&str, Type)],
        key_len: usize,
        merge: impl Fn(&str, &str) -> String,
    ) -> String {
        let (key, value_columns) = columns.split_at(key_len);
        let key = join_with_commas(key.iter().map(|(name, _)| name.to_string()));
        let (on_conflict, new) = match self {
            Mysql | Mariadb => ("ON DUPLICATE KEY UPDATE".into(), "v"),
            Postgres | Sqlite => (format!("ON CONFLICT ({key}) DO UPDATE SET"), "excluded"),
        };
        let assignment = |(name, _): &(&str, Type)| {
            let value = merge(&format!("{table}.{name}"), &format!("{new}.{name}"));
            format!("{name} = {value}")
        };
        let assignments = join_with_commas(value_columns.iter().map(assignment));
        format!(
            "{} {on_conflict} {assignments}",
            self.build_insert(table, columns)
        )
    }

    /// Applies `assignments` to the rows of table `t` that join `row_set` on `condition`.
    pub fn build_update(
        self,
        table: &str,
        row_set: &str,
        condition: &str,
        assignments: &[(&str, String)],
    ) -> String {
        let assignments = |prefix| {
            let assignment =
                |(column, value): &(&str, String)| format!("{prefix}{column} = {value}");
            join_with_commas(assignments.iter().map(assignment))
        };
        match self {
            Mysql | Mariadb => {
                let assignments = assignments("t.");
                format!(
                    "UPDATE {row_set} STRAIGHT_JOIN {table} AS t ON {condition} SET {assignments}"
                )
            }
            Postgres | Sqlite => {
                let assignments = assignments("");
                format!("UPDATE {table} AS t SET {assignments} FROM {row_set} WHERE {condition}")
            }
        }
    }

    /// Deletes the rows whose key is in a row set.
    pub fn build_delete(self, table: &str, key: &[(&str, Type)]) -> String {
        let row_set = self.row_set(key);
        let names = join_with_commas(key.iter().map(|(name, _)| name.to_string()));
        let equalities = key.iter().map(|(name, _)| format!("t.{name} = v.{name}"));
        let condition = equalities.collect::<Vec<_>>().join(" AND ");
        match self {
            Postgres => format!("DELETE FROM {table} AS t USING {row_set} WHERE {condition}"),
            Mysql | Mariadb => {
                format!("DELETE t FROM {row_set} STRAIGHT_JOIN {table} AS t ON {condition}")
            }
            Sqlite => {
                format!("DELETE FROM {table} WHERE ({names}) IN (SELECT {names} FROM {row_set})")
            }
        }
    }

    /// Converts a column of [`Type::Time`] to Unix milliseconds.
    pub fn to_unix_ms(self, column: &str) -> String {
        match self {
            Postgres => format!("(extract(epoch FROM {column}) * 1000)::bigint"),
            Mysql | Mariadb => {
                format!("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {column}) DIV 1000")
            }
            Sqlite => format!("CAST(round(unixepoch({column}, 'subsec') * 1000) AS INTEGER)"),
        }
    }

    /// The condition, with its parameters, that `(columns) >= (values)`. Each database needs its
    /// own form to use an index range scan.
    pub fn build_keyset_condition<'a>(
        self,
        [first, second]: [&str; 2],
        values: [Param<'a>; 2],
    ) -> (String, Vec<Param<'a>>) {
        match self {
            Postgres | Sqlite => (format!("({first}, {second}) >= ($1, $2)"), values.into()),
            Mysql | Mariadb => (
                format!("{first} > ? OR {first} = ? AND {second} >= ?"),
                vec![values[0], values[0], values[1]],
            ),
        }
    }

    /// The column constraint that makes an integer overflow an error. SQLite would otherwise
    /// convert the value to a float.
    pub fn build_overflow_check(self, column: &str) -> String {
        match self {
            Sqlite => {
                format!(" CONSTRAINT {column}_is_out_of_range CHECK (typeof({column}) = 'integer')")
            }
            Postgres | Mysql | Mariadb => String::new(),
        }
    }

    /// The storage options that end a `CREATE TABLE`.
    pub fn table_options(self) -> &'static str {
        match self {
            Postgres => "",
            Mysql | Mariadb => "ENGINE InnoDB ROW_FORMAT DYNAMIC",
            Sqlite => "WITHOUT ROWID",
        }
    }

    /// Adds a nullable column without rewriting the table.
    pub fn build_add_column(self, table: &str, column: &str, data_type: Type) -> String {
        let algorithm = match self {
            Mysql | Mariadb => ", ALGORITHM = INSTANT",
            Postgres | Sqlite => "",
        };
        let data_type = self.column_type(data_type);
        format!("ALTER TABLE {table} ADD COLUMN {column} {data_type}{algorithm}")
    }

    pub fn cast_to_text(self, value: &str) -> String {
        match self {
            Mysql | Mariadb => format!("CAST({value} AS CHAR)"),
            Postgres | Sqlite => format!("CAST({value} AS text)"),
        }
    }
}

fn join_with_commas(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
