//! The PostgreSQL driver.
//!
//! This does not use sqlx, which forces the session to UTC, trusts the system CAs in addition to a
//! configured one, and lacks channel binding. Statements are unnamed and take one round trip, so
//! they also work through a pooler in transaction mode.

mod options;
mod url;

use std::borrow::Cow;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use postgres_openssl::MakeTlsConnector;
use serde_json::Value;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row, SimpleQueryMessage};

use self::options::Host;
pub use self::options::{Options, build_options};
pub use self::url::parse_settings;
use super::encoding::Encoding;
use super::error::{Error, Result};
use super::param::Param;

/// Selects the non-ASCII characters of the database's encoding, by trying to convert each. No
/// single-byte encoding has one above U+25FF.
const CHARACTERS_QUERY: &str = r#"
    DO $$ DECLARE characters text := ''; BEGIN
        FOR code IN 128..CASE pg_encoding_max_length(pg_char_to_encoding(getdatabaseencoding()))
                         WHEN 1 THEN x'25ff'::int ELSE x'ffff'::int END LOOP
            BEGIN
                characters := characters
                    || (('"' || chr(92) || 'u' || lpad(to_hex(code), 4, '0') || '"')::jsonb #>> '{}');
            EXCEPTION WHEN data_exception THEN NULL;
            END;
        END LOOP;
        PERFORM set_config('quota.characters', characters, true);
    END $$;
    SELECT current_setting('quota.characters')"#;

/// The future that performs a client's socket I/O.
type SocketTask = Pin<Box<dyn Future<Output = ()> + Send>>;

pub struct Connection {
    client: Client,
    /// Polled with each request and not spawned, so that dropping the connection closes the socket
    /// immediately, which rolls back. `None` once the socket is closed.
    socket: Option<SocketTask>,
    server_encoding: String,
    encoding: Encoding,
}

impl Connection {
    /// Tries each host for up to `timeout`. Like psql, stops at a host that rejects the login.
    pub async fn open(options: &Options, timeout: Duration) -> Result<Self> {
        let mut messages = Vec::new();
        for host in &options.hosts {
            let result = tokio::time::timeout(timeout, Self::open_host(host, &options.tls)).await;
            let error = match result.unwrap_or_else(|_| Err(Error::timeout(timeout))) {
                Ok(connection) => return Ok(connection),
                Err(error) if options.hosts.len() == 1 => return Err(error),
                Err(error) => error,
            };
            messages.push(format!("{}: {error}", host.endpoint));
            if !error.code.is_empty() && error.code != SqlState::CANNOT_CONNECT_NOW.code() {
                break;
            }
        }
        Err(Error::connection(messages.join("; ")))
    }

    /// Tries each of the host's TLS modes, and returns the first one's error if all fail.
    async fn open_host(host: &Host, tls: &MakeTlsConnector) -> Result<Self> {
        let mut first_error = None;
        for ssl_mode in host.ssl_modes {
            let mut config = host.config.clone();
            match config.ssl_mode(*ssl_mode).connect(tls.clone()).await {
                Ok((client, socket)) => {
                    let server_encoding = socket.parameter("server_encoding");
                    return Ok(Self {
                        client,
                        server_encoding: server_encoding.unwrap_or("UTF8").into(),
                        encoding: Encoding::Unicode,
                        // After a socket error, the client's requests fail with their own error.
                        socket: Some(Box::pin(async { _ = socket.await })),
                    });
                }
                Err(error) if error.code() == Some(&SqlState::INVALID_PASSWORD) => {
                    return Err(error.into());
                }
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.map_or_else(|| Error::connection("sslmode is empty"), Error::from))
    }

    /// Finds out which characters the database can store. From then on, others are escaped.
    pub async fn load_encoding(&mut self) -> Result<Encoding> {
        self.encoding = match self.server_encoding.as_str() {
            "UTF8" => Encoding::Unicode,
            "SQL_ASCII" => Encoding::SqlAscii,
            _ => {
                let request = self.client.simple_query(CHARACTERS_QUERY);
                let messages = run_request(&mut self.socket, request).await?;
                let texts = messages.iter().filter_map(|message| match message {
                    SimpleQueryMessage::Row(row) => row.try_get(0).ok()?,
                    _ => None,
                });
                Encoding::Limited(Arc::new(texts.flat_map(str::chars).collect()))
            }
        };
        Ok(self.encoding.clone())
    }

    pub async fn execute_script(&mut self, statements: &str) -> Result<()> {
        run_request(&mut self.socket, self.client.batch_execute(statements)).await
    }

    pub async fn execute(&mut self, statement: &str, params: &[Param<'_>]) -> Result<u64> {
        let texts = self.escape_texts(params);
        let params = bind_params(params, &texts);
        run_request(
            &mut self.socket,
            self.client.execute_typed(statement, &params),
        )
        .await
    }

    pub async fn query(&mut self, query: &str, params: &[Param<'_>]) -> Result<Vec<Vec<Value>>> {
        let texts = self.escape_texts(params);
        let params = bind_params(params, &texts);
        let rows = run_request(&mut self.socket, self.client.query_typed(query, &params)).await?;
        let values = |row: &Row| {
            (0..row.len())
                .map(|index| decode_column(row, index, &self.encoding))
                .collect()
        };
        rows.iter().map(values).collect()
    }

    /// PostgreSQL counts every declared parameter, even one that the statement does not use.
    pub async fn count_placeholders(&mut self, sql: &str, params: &[Param<'_>]) -> Result<usize> {
        let types: Vec<_> = bind_params(params, &self.escape_texts(params))
            .into_iter()
            .map(|param| param.1)
            .collect();
        let prepared =
            run_request(&mut self.socket, self.client.prepare_typed(sql, &types)).await?;
        Ok(prepared.params().len())
    }

    /// Returns the text of each parameter, in a form that the database can store.
    fn escape_texts<'p>(&self, params: &[Param<'p>]) -> Vec<Option<Cow<'p, str>>> {
        let escape = |param: &Param<'p>| match *param {
            Param::Text(text) => text.map(|text| self.encoding.escape_text(text)),
            Param::Int(_) => None,
        };
        params.iter().map(escape).collect()
    }
}

async fn run_request<T>(
    socket: &mut Option<SocketTask>,
    request: impl Future<Output = std::result::Result<T, tokio_postgres::Error>>,
) -> Result<T> {
    let mut request = pin!(request);
    if let Some(task) = socket {
        tokio::select! {
            biased;
            result = &mut request => return Ok(result?),
            () = task => *socket = None,
        }
    }
    Ok(request.await?)
}

fn bind_params<'p>(
    params: &'p [Param],
    texts: &'p [Option<Cow<str>>],
) -> Vec<(&'p (dyn ToSql + Sync), Type)> {
    let with_type = |(param, text): (&'p Param, &'p Option<Cow<str>>)| -> (&(dyn ToSql + Sync), _) {
        match param {
            Param::Int(int) => (int, Type::INT8),
            Param::Text(_) => (text, Type::TEXT),
        }
    };
    params.iter().zip(texts).map(with_type).collect()
}

fn decode_column(row: &Row, index: usize, encoding: &Encoding) -> Result<Value> {
    Ok(match *row.columns()[index].type_() {
        Type::INT8 => row.try_get::<_, Option<i64>>(index)?.into(),
        Type::INT4 => row.try_get::<_, Option<i32>>(index)?.into(),
        _ => {
            let text: Option<String> = row.try_get(index)?;
            text.map(|text| encoding.unescape_text(text)).into()
        }
    })
}
