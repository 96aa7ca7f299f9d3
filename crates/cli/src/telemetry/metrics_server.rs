//! `--listen`: serves `/healthz` and `/metrics`.

use std::thread;

use anyhow::{Result, anyhow};
use log::info;
use tiny_http::{Header, Response, Server};

use super::health::Health;
use super::metrics::encode_metrics;

const CONTENT_TYPE: &str = "Content-Type: text/plain; version=0.0.4; charset=utf-8";

/// Serves requests on a new thread, until `get_health` returns `None`.
pub fn spawn(
    address: &str,
    get_health: impl Fn() -> Option<Health> + Send + 'static,
) -> Result<()> {
    // By convention, `:9100` means every interface.
    let default_host = if address.starts_with(':') {
        "0.0.0.0"
    } else {
        ""
    };
    let server = Server::http(format!("{default_host}{address}")).map_err(|error| {
        anyhow!("cannot listen at {address:?} (--listen takes host:port): {error}")
    })?;
    info!("listening at {}", server.server_addr());
    let content_type: Header = CONTENT_TYPE.parse().expect("the header is valid");
    thread::spawn(move || {
        for request in server.incoming_requests() {
            let Some(health) = get_health() else { return };
            let path = request.url().split('?').next().unwrap_or_default();
            let (status, body) = handle_request(path, &health);
            let response = Response::from_string(body).with_status_code(status);
            _ = request.respond(response.with_header(content_type.clone()));
        }
    });
    Ok(())
}

fn handle_request(path: &str, health: &Health) -> (u16, String) {
    match path {
        "/healthz" => match health.list_problems() {
            problems if problems.is_empty() => (200, "ok\n".into()),
            problems => (503, problems.join("\n") + "\n"),
        },
        "/metrics" => match encode_metrics(health) {
            Ok(metrics) => (200, metrics),
            Err(error) => (500, format!("{error}\n")),
        },
        _ => (404, "Not found. Use /healthz or /metrics.\n".into()),
    }
}
