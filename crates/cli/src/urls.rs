//! Validates URLs, and keeps their passwords out of messages.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use percent_encoding::percent_decode_str;
use regex::Regex;
use url::Url;

/// The query options of a URL, by name.
pub type Settings = BTreeMap<String, String>;

/// Rejects a URL in which part of a password would be parsed as the host or path, which errors
/// quote. Also rejects any query option not in `options`: the driver would ignore it, although it
/// may be meant to require TLS.
pub fn parse(text: &str, options: &[&str]) -> Result<Url> {
    let text = text.trim();
    let after_scheme = text.split_once("://").map_or(text, |(_, rest)| rest);
    let (authority, rest) = after_scheme.split_once(['/', '?', '#']).unwrap_or_default();
    ensure!(
        authority.is_empty() || !rest.contains('@'),
        "the URL has an @ after the host. In a user name or password, write / ? # @ as %2F %3F %23 %40"
    );
    // A URL with a socket in its options may have credentials and no host.
    let url = Url::parse(&text.replacen("@/", "@localhost/", 1))?;

    let mut follows_password = false;
    for ((name, _), number) in url.query_pairs().zip(1..) {
        if options.contains(&&*name) {
            follows_password |= name.starts_with("pass");
            continue;
        }
        let supported = options.join(", ");
        // An option after a password may be the remainder of a password that contains `&`.
        if follows_password {
            bail!("option number {number} is not supported. Supported options: {supported}");
        }
        bail!("option {name:?} is not supported. Supported options: {supported}");
    }
    Ok(url)
}

pub fn decode_component(component: &str) -> Result<String> {
    Ok(percent_decode_str(component).decode_utf8()?.into_owned())
}

/// Removes credentials from a message that quotes the command line.
pub fn redact_credentials(message: &str) -> Cow<'_, str> {
    let secret =
        Regex::new(r#"(['"]).*@|(pass(?:word)?=)[^&'"\n]*"#).expect("the pattern is valid");
    secret.replace_all(message, "$1$2...")
}
