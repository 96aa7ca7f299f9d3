//! Turns libpq's settings into a list of hosts to try, and the TLS settings for them.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use openssl::nid::Nid;
use openssl::ssl::{SslFiletype, SslVerifyMode};
use openssl::x509::store::X509Lookup;
use openssl::x509::verify::X509VerifyFlags;
use openssl::x509::{X509Ref, X509StoreContextRef};
use postgres_openssl::{MakeTlsConnector, set_postgresql_alpn};
use tokio_postgres::Config;
use tokio_postgres::config::SslMode::{self, Disable, Prefer, Require};

use super::url::find_password;
use crate::tls::{self, Identity, Trust};
use crate::urls::Settings;

/// OpenSSL's `X509_V_ERR_IP_ADDRESS_MISMATCH`.
const IP_ADDRESS_MISMATCH: i32 = 64;

#[derive(Clone)]
pub struct Options {
    /// In the order in which they are tried. Never empty.
    pub hosts: Vec<Host>,
    pub(super) tls: MakeTlsConnector,
}

#[derive(Clone)]
pub struct Host {
    /// The host and port, for the log.
    pub endpoint: String,
    pub(super) config: Config,
    /// The mode of each attempt, in order.
    pub(super) ssl_modes: &'static [SslMode],
}

pub fn build_options(mut settings: Settings) -> Result<Options> {
    let mut take_list = |name| -> Vec<String> {
        let list = settings.remove(name).unwrap_or_default();
        list.split(',').map(String::from).collect()
    };
    let (names, addresses, ports) = (take_list("host"), take_list("hostaddr"), take_list("port"));
    let host_count = names.len().max(addresses.len());
    for (option, list) in [("host", &names), ("hostaddr", &addresses), ("port", &ports)] {
        let is_shared = list.len() == 1 && (option == "port" || list[0].is_empty());
        ensure!(
            is_shared || list.len() == host_count,
            "{option} has {} values for {host_count} hosts",
            list.len()
        );
    }
    // PostgreSQL has no TLS on a Unix socket, so psql ignores the TLS settings there.
    if addresses == [""] && names.iter().all(|name| name.starts_with('/')) {
        settings.retain(|name, _| !name.starts_with("ssl"));
        settings.insert("sslmode".into(), "disable".into());
    }
    let (tls, ssl_modes) = take_tls_settings(&mut settings)?;
    let password_file = take_path(&mut settings, "passfile", ".pgpass");
    let shared_config = parse_config(settings)?;

    let build_host = |index: usize| {
        let [name, address, port] = [&names, &addresses, &ports].map(|list| {
            let value = list.get(index).unwrap_or(&list[0]);
            Some(value.as_str()).filter(|value| !value.is_empty())
        });
        let (name, port) = (
            name.or(address).unwrap_or("localhost"),
            port.unwrap_or("5432"),
        );
        let mut config = shared_config.clone();
        config.host(name);
        config.port(port.parse().context("invalid port number")?);
        if let Some(address) = address {
            config.hostaddr(address.parse().context("invalid hostaddr")?);
        }
        if let (None, Some(path)) = (config.get_password(), &password_file) {
            let login_name = env::var("USER").unwrap_or_default();
            let user = config.get_user().unwrap_or(&login_name);
            let database = config.get_dbname().unwrap_or(user);
            if let Some(password) = find_password(path, [name, port, database, user]) {
                config.password(password);
            }
        }
        let is_socket = address.is_none() && name.starts_with('/');
        Ok(Host {
            endpoint: format!("{name}:{port}"),
            config,
            ssl_modes: if is_socket { &[Disable] } else { ssl_modes },
        })
    };
    let hosts = (0..host_count).map(build_host).collect::<Result<_>>()?;
    Ok(Options { hosts, tls })
}

fn parse_config(mut settings: Settings) -> Result<Config> {
    // The driver lacks `primary`, and the sync cannot use a read-only primary anyway.
    if let Some(value) = settings.get_mut("target_session_attrs")
        && value == "primary"
    {
        *value = "read-write".into();
    }
    let quote = |(name, value): (&String, &String)| {
        let value = value.replace('\\', r"\\").replace('\'', r"\'");
        format!("{name}='{value}' ")
    };
    Ok(settings.iter().map(quote).collect::<String>().parse()?)
}

/// Removes the option `name`. Its default is `default_path` in the home directory, if that exists.
fn take_path(settings: &mut Settings, name: &str, default_path: &str) -> Option<PathBuf> {
    let find_default = || Some(env::home_dir()?.join(default_path)).filter(|path| path.exists());
    settings
        .remove(name)
        .map(PathBuf::from)
        .or_else(find_default)
}

/// Removes the TLS settings, which the driver does not handle.
fn take_tls_settings(settings: &mut Settings) -> Result<(MakeTlsConnector, &'static [SslMode])> {
    let has_explicit_ca = settings.contains_key("sslrootcert");
    let ca = take_path(settings, "sslrootcert", ".postgresql/root.crt");
    let crl = take_path(settings, "sslcrl", ".postgresql/root.crl");
    let certificate = take_path(settings, "sslcert", ".postgresql/postgresql.crt");
    let key = take_path(settings, "sslkey", ".postgresql/postgresql.key");
    let uses_sni = settings.remove("sslsni").is_none_or(|value| value == "1");
    let trust = match &ca {
        Some(path) if path.as_os_str() == "system" => Trust::System,
        Some(path) => Trust::File(path),
        None => Trust::Any,
    };
    let mode = settings.remove("sslmode").map(|mode| mode.to_lowercase());
    let mode = mode.as_deref().unwrap_or(match trust {
        Trust::System => "verify-full",
        _ => "prefer",
    });
    let ssl_modes: &[_] = match (mode, trust) {
        ("verify-ca" | "verify-full", Trust::Any) => bail!(
            "sslmode={mode} needs sslrootcert=FILE. For the system's CAs, use sslrootcert=system"
        ),
        ("verify-full", _) => &[Require],
        (_, Trust::System) => bail!("sslrootcert=system needs sslmode=verify-full"),
        ("disable", _) => {
            let unused = tls::build_connector(Trust::Any, None)?.build();
            return Ok((MakeTlsConnector::new(unused), &[Disable]));
        }
        ("require" | "verify-ca", _) => &[Require],
        // psql would fall back to plaintext, which makes the CA pointless.
        ("allow" | "prefer", _) if has_explicit_ca => &[Require],
        ("allow", _) => &[Disable, Require],
        ("prefer", _) => &[Prefer, Disable],
        _ => bail!("unknown value {mode:?} for sslmode"),
    };
    let identity = match (certificate, key) {
        (Some(certificate), Some(key)) => Some(Identity::read(&certificate, &key)?),
        (Some(_), None) => bail!("sslcert needs sslkey=FILE"),
        (None, _) => None,
    };

    let mut builder = tls::build_connector(trust, identity)?;
    set_postgresql_alpn(&mut builder)?;
    if let Some(path) = crl {
        let store = builder.cert_store_mut();
        (store.add_lookup(X509Lookup::file())?)
            .load_crl_file(&path, SslFiletype::PEM)
            .with_context(|| format!("cannot read a CRL from {path:?}"))?;
        store.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL)?;
    }
    let mut connector = MakeTlsConnector::new(builder.build());
    let verifies_hostname = mode == "verify-full";
    connector.set_callback(move |ssl, host| {
        ssl.set_use_server_name_indication(uses_sni);
        ssl.set_verify_hostname(verifies_hostname);
        if verifies_hostname {
            let host = host.to_owned();
            ssl.set_verify_callback(SslVerifyMode::PEER, move |is_valid, context| {
                is_valid || is_address_match(context, &host)
            });
        }
        Ok(())
    });
    Ok((connector, ssl_modes))
}

/// OpenSSL looks for an IP address only among the IP alternative names. psql also accepts it as a
/// DNS name or, if there are no IP names, as the common name.
fn is_address_match(context: &X509StoreContextRef, address: &str) -> bool {
    let has_address = |certificate: &X509Ref| {
        let names = certificate.subject_alt_names();
        let iterate_names = || names.iter().flatten();
        let mut common_names = certificate.subject_name().entries_by_nid(Nid::COMMONNAME);
        let common_name = common_names.next().map(|name| name.data().as_slice());
        iterate_names().any(|name| name.dnsname() == Some(address))
            || iterate_names().all(|name| name.ipaddress().is_none())
                && common_name == Some(address.as_bytes())
    };
    context.error().as_raw() == IP_ADDRESS_MISMATCH
        && context.current_cert().is_some_and(has_address)
}
