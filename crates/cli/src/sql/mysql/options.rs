//! The options of a MySQL URL, which have the names and rules of the mysql client's.

use std::path::Path;

use anyhow::{Result, bail};
use mysql_async::{ClientIdentity, Conn, DriverError, Opts, OptsBuilder, SslOpts};
use openssl::pkcs12::Pkcs12;
use openssl::stack::Stack;
use url::Url;

use crate::tls::{self, Identity};
use crate::urls::{Settings, decode_component};

pub const OPTIONS: &[&str] = &[
    "charset",
    "connect_timeout",
    "socket",
    "ssl-ca",
    "ssl-cert",
    "ssl-key",
    "ssl-mode",
    "timezone",
];

const STATEMENT_CACHE_SIZE: usize = 100;

#[derive(Clone)]
pub struct Options {
    driver: Opts,
    is_tls_optional: bool,
    /// The user's statements and triggers run in the server's time zone, unless this is set.
    pub(super) time_zone: Option<String>,
    /// The host and port, or the socket, for the log.
    pub endpoint: String,
}

impl Options {
    /// The driver has no optional TLS, so this connects again to a server without it.
    pub(super) async fn connect(&self) -> mysql_async::Result<Conn> {
        match Conn::new(self.driver.clone()).await {
            Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                if self.is_tls_optional =>
            {
                Conn::new(OptsBuilder::from_opts(self.driver.clone()).ssl_opts(None)).await
            }
            result => result,
        }
    }
}

pub fn parse_options(url: &Url, settings: &Settings) -> Result<Options> {
    let decode = |component: &str| {
        let component = Some(component).filter(|component| !component.is_empty());
        component.map(decode_component).transpose()
    };
    let (host, port) = (
        url.host_str().unwrap_or("localhost"),
        url.port().unwrap_or(3306),
    );
    let socket = settings.get("socket");
    let (tls, is_tls_optional) = parse_tls_options(settings)?;
    let driver = OptsBuilder::default()
        .ip_or_hostname(host.trim_matches(['[', ']']))
        .tcp_port(port)
        .socket(socket)
        .prefer_socket(false)
        .user(decode(url.username())?.or(Some("root".into())))
        .pass(decode(url.password().unwrap_or_default())?)
        .db_name(decode(url.path().trim_start_matches('/'))?)
        // A Unix socket is secure without TLS.
        .ssl_opts(tls.filter(|_| socket.is_none()))
        .client_found_rows(true)
        .stmt_cache_size(STATEMENT_CACHE_SIZE);
    Ok(Options {
        driver: driver.into(),
        is_tls_optional,
        time_zone: settings.get("timezone").cloned(),
        endpoint: socket.cloned().unwrap_or(format!("{host}:{port}")),
    })
}

/// Also returns whether a server without TLS is acceptable.
fn parse_tls_options(settings: &Settings) -> Result<(Option<SslOpts>, bool)> {
    let get_path = |name| settings.get(name).map(Path::new);
    let mode = settings.get("ssl-mode").map(|mode| mode.to_lowercase());
    let (mode, ca) = (mode.as_deref().unwrap_or("preferred"), get_path("ssl-ca"));
    match (mode, ca) {
        ("disabled", _) => return Ok((None, true)),
        ("preferred" | "required", _) | ("verify_ca" | "verify_identity", Some(_)) => {}
        ("verify_ca" | "verify_identity", None) => bail!("ssl-mode={mode} needs ssl-ca=FILE"),
        _ => bail!("unknown value {mode:?} for ssl-mode"),
    }
    let mut roots = Vec::new();
    for certificate in ca
        .map(tls::read_certificates)
        .transpose()?
        .unwrap_or_default()
    {
        roots.push(certificate.to_der()?.into());
    }
    // One file may have both the certificate and the key.
    let (certificate, key) = (get_path("ssl-cert"), get_path("ssl-key"));
    let identity = certificate.or(key).zip(key.or(certificate));
    let identity = identity.map(|(certificate, key)| read_identity(certificate, key));
    let options = SslOpts::default()
        .with_root_certs(roots)
        .with_disable_built_in_roots(true)
        .with_danger_accept_invalid_certs(ca.is_none())
        .with_danger_skip_domain_validation(mode != "verify_identity")
        .with_client_identity(identity.transpose()?);
    Ok((Some(options), mode == "preferred" && ca.is_none()))
}

/// The driver takes a client certificate only as a PKCS #12 archive.
fn read_identity(certificate_path: &Path, key_path: &Path) -> Result<ClientIdentity> {
    let identity = Identity::read(certificate_path, key_path)?;
    let mut intermediates = Stack::new()?;
    for certificate in identity.intermediates {
        intermediates.push(certificate)?;
    }
    let archive = Pkcs12::builder()
        .cert(&identity.certificate)
        .pkey(&identity.key)
        .ca(intermediates)
        .build2("")?;
    Ok(ClientIdentity::new(archive.to_der()?.into()))
}
