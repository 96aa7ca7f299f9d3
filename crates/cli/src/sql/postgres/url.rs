//! Resolves a URL, the environment and the password file to settings, by libpq's rules.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};
use log::warn;

use crate::urls::{self, Settings, decode_component};

/// Each supported option, and the environment variable that supplies its default.
const OPTIONS: [(&str, Option<&str>); 23] = [
    ("application_name", Some("PGAPPNAME")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("dbname", Some("PGDATABASE")),
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("keepalives", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("options", Some("PGOPTIONS")),
    ("passfile", Some("PGPASSFILE")),
    ("password", Some("PGPASSWORD")),
    ("port", Some("PGPORT")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslmode", Some("PGSSLMODE")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslsni", Some("PGSSLSNI")),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("tcp_user_timeout", None),
    ("user", Some("PGUSER")),
];

/// `host` and `port` in the result are comma-separated lists. No value is empty.
pub fn parse_settings(text: &str) -> Result<Settings> {
    // A list of hosts is not valid URL syntax, so it is parsed separately.
    let start = text.find("://").context("expected // after postgres:")? + 3;
    let end = (text[start..].find(['/', '?', '#'])).map_or(text.len(), |index| start + index);
    let start = (text[start..end].rfind('@')).map_or(start, |index| start + index + 1);
    let placeholder = if text[..end].ends_with("://") {
        ""
    } else {
        "host"
    };
    // In libpq, a + in an option is not a space.
    let rest = text[end..].replace('+', "%2B");
    let without_hosts = format!("{}{placeholder}{rest}", &text[..start]);
    let url = urls::parse(&without_hosts, &OPTIONS.map(|(name, _)| name))?;
    let (hosts, ports): (Vec<_>, Vec<_>) = text[start..end].split(',').map(split_port).unzip();

    let mut settings: Settings = url.query_pairs().into_owned().collect();
    let mut set_default = |name: &str, value: String| {
        if !value.is_empty() {
            settings.entry(name.into()).or_insert(value);
        }
    };
    for (name, component) in [
        ("user", url.username()),
        ("password", url.password().unwrap_or_default()),
        ("host", &hosts.join(",")),
        ("port", &ports.join(",")),
        ("dbname", url.path().strip_prefix('/').unwrap_or_default()),
    ] {
        set_default(name, decode_component(component)?);
    }
    for (name, variable) in OPTIONS {
        let value = variable.and_then(|variable| env::var(variable).ok());
        set_default(name, value.unwrap_or_default());
    }
    set_default("application_name", "redis-quota".into());
    settings.retain(|_, value| !value.is_empty());
    Ok(settings)
}

/// Splits `host`, `host:port` or `[address]:port`.
fn split_port(text: &str) -> (&str, &str) {
    match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((address, rest)) => (address, rest.strip_prefix(':').unwrap_or(rest)),
        None => text.split_once(':').unwrap_or((text, "")),
    }
}

/// Returns the password of the first line of a password file that matches the host, port, database
/// and user in `fields`.
pub fn find_password(path: &Path, fields: [&str; 4]) -> Option<String> {
    if fs::metadata(path).ok()?.permissions().mode() & 0o077 != 0 {
        warn!("ignoring the password file {path:?}, because its mode is not 0600 or stricter");
        return None;
    }
    let matches = |line: &Vec<String>| {
        let is_match = |(actual, pattern): (&&str, &String)| pattern == "*" || pattern == actual;
        line.len() > fields.len() && fields.iter().zip(line).all(is_match)
    };
    let contents = fs::read(path).ok()?;
    let contents = String::from_utf8_lossy(&contents);
    let mut line = contents.lines().map(split_password_line).find(matches)?;
    Some(line.swap_remove(fields.len()))
}

/// Splits at each `:`. A `\` escapes the next character.
fn split_password_line(line: &str) -> Vec<String> {
    let (mut fields, mut field) = (Vec::new(), String::new());
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => field.push(characters.next().unwrap_or(character)),
            ':' => fields.push(std::mem::take(&mut field)),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}
