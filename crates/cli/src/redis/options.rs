//! The command-line options that locate Redis.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use openssl::ssl::SslConnector;
use redis::IntoConnectionInfo;

use super::connection::Endpoint;
use crate::tls::{self, Identity, Trust};
use crate::urls;

const URL_HINT: &str =
    "Use redis://[user:password@]host[:port][/db], and percent-encode the password";

#[derive(clap::Args)]
#[group(id = "redis-options")]
pub struct RedisOptions {
    /// redis://[user:password@]host[:port][/db] of a server or of any node of a cluster; rediss:// for TLS
    #[arg(long, env = "REDIS_URL", hide_env_values = true, value_name = "URL")]
    redis: String,
    /// Comma-separated Sentinel URLs. The host in --redis is then the monitored primary's name
    #[arg(long, env = "SENTINEL_URLS", hide_env_values = true)]
    #[arg(value_name = "URL", value_delimiter = ',')]
    sentinel: Vec<String>,
    /// CA certificates (PEM) to trust for Redis, instead of the system's
    #[arg(long, value_name = "FILE")]
    redis_ca: Option<PathBuf>,
    /// The client certificate (PEM) for Redis
    #[arg(long, value_name = "FILE", requires = "redis_key")]
    redis_cert: Option<PathBuf>,
    /// The private key (PEM) of the client certificate
    #[arg(long, value_name = "FILE", requires = "redis_cert")]
    redis_key: Option<PathBuf>,
}

impl RedisOptions {
    pub(super) fn parse_seed(&self) -> Result<Endpoint> {
        let seed = self.parse_url(&self.redis).context("invalid --redis URL")?;
        let has_certificates = self.redis_ca.is_some() || self.redis_cert.is_some();
        ensure!(
            !has_certificates || seed.tls.is_some(),
            "--redis-ca or --redis-cert is set, but the --redis URL does not start with rediss://"
        );
        Ok(seed)
    }

    pub(super) fn parse_sentinels(&self) -> Result<Vec<Endpoint>> {
        let parse = |url: &String| self.parse_url(url).context("invalid --sentinel URL");
        self.sentinel.iter().map(parse).collect()
    }

    /// Errors never quote the URL, which may contain a password.
    fn parse_url(&self, url: &str) -> Result<Endpoint> {
        // The driver reads the database and credentials from query options only for a socket.
        let options: &[_] = match url.split_once(':').unwrap_or_default().0 {
            scheme if scheme.ends_with("unix") => &["db", "user", "pass", "protocol"],
            _ => &["protocol"],
        };
        let parse = || -> Result<_> {
            let mut url = urls::parse(url, options)?;
            // The driver is built without TLS, so it does not know these schemes.
            let uses_tls = matches!(url.scheme(), "rediss" | "valkeys");
            if uses_tls {
                ensure!(url.fragment().is_none(), "#insecure is not supported");
                _ = url.set_scheme("redis");
            }
            Ok((url.into_connection_info()?, uses_tls))
        };
        let (info, uses_tls) = parse().map_err(|error| anyhow!("{error}. {URL_HINT}"))?;
        let tls = uses_tls.then(|| self.build_tls_connector()).transpose()?;
        Ok(Endpoint { info, tls })
    }

    fn build_tls_connector(&self) -> Result<SslConnector> {
        let trust = self.redis_ca.as_deref().map_or(Trust::System, Trust::File);
        let identity = self.redis_cert.as_ref().zip(self.redis_key.as_ref());
        let identity = identity.map(|(certificate, key)| Identity::read(certificate, key));
        Ok(tls::build_connector(trust, identity.transpose()?)?.build())
    }
}
