//! TLS settings for every server.
//!
//! psql, mysql and redis-cli verify certificates with OpenSSL, so using it too accepts and rejects
//! the same ones. rustls supports neither X.509 v1 nor a hostname in the common name.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use openssl::pkey::{PKey, Private};
use openssl::ssl::{SslConnector, SslConnectorBuilder, SslMethod, SslVerifyMode, SslVersion};
use openssl::x509::X509;
use openssl::x509::store::X509StoreBuilder;

use crate::urls;

/// The CAs that may have signed the server's certificate.
#[derive(Clone, Copy)]
pub enum Trust<'a> {
    /// The certificate is not verified.
    Any,
    System,
    /// Only those in this PEM file.
    File(&'a Path),
}

/// A client certificate and its private key.
pub struct Identity {
    pub certificate: X509,
    pub intermediates: Vec<X509>,
    pub key: PKey<Private>,
}

impl Identity {
    pub fn read(certificate_path: &Path, key_path: &Path) -> Result<Self> {
        let mut intermediates = read_certificates(certificate_path)?;
        // Without a passphrase, OpenSSL would prompt for one.
        let key = PKey::private_key_from_pem_passphrase(&read_file(key_path)?, b"")
            .map_err(|_| anyhow!("{key_path:?} contains no unencrypted PEM key"))?;
        let certificate = intermediates.remove(0);
        ensure!(
            certificate.public_key()?.public_eq(&key),
            "{key_path:?} is not the key of {certificate_path:?}"
        );
        Ok(Self {
            certificate,
            intermediates,
            key,
        })
    }
}

pub fn build_connector(trust: Trust, identity: Option<Identity>) -> Result<SslConnectorBuilder> {
    let mut builder = SslConnector::builder(SslMethod::tls_client())?;
    builder.set_min_proto_version(Some(SslVersion::TLS1_2))?;
    match trust {
        Trust::Any => builder.set_verify(SslVerifyMode::NONE),
        // A statically linked OpenSSL does not know where this distribution keeps its CAs.
        Trust::System => {
            let locations = openssl_probe::probe();
            if let Some(file) = &locations.cert_file {
                builder.load_verify_locations(Some(file), None)?;
            }
            for directory in &locations.cert_dir {
                builder.load_verify_locations(None, Some(directory))?;
            }
        }
        Trust::File(path) => {
            let mut store = X509StoreBuilder::new()?;
            for certificate in read_certificates(path)? {
                store.add_cert(certificate)?;
            }
            builder.set_cert_store(store.build());
        }
    }
    if let Some(identity) = identity {
        builder.set_certificate(&identity.certificate)?;
        builder.set_private_key(&identity.key)?;
        for certificate in identity.intermediates {
            builder.add_extra_chain_cert(certificate)?;
        }
    }
    Ok(builder)
}

/// Returns at least one certificate.
pub fn read_certificates(path: &Path) -> Result<Vec<X509>> {
    let certificates = X509::stack_from_pem(&read_file(path)?)
        .with_context(|| format!("{path:?} contains an invalid certificate"))?;
    ensure!(
        !certificates.is_empty(),
        "{path:?} contains no PEM certificate"
    );
    Ok(certificates)
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    fs::read(path)
        .with_context(|| urls::redact_credentials(&format!("cannot read {path:?}")).into_owned())
}
