//! The thread that connects at startup, and then refreshes the topology on request.

use anyhow::Result;
use crossbeam_channel::Receiver;

use super::events::{Event, EventSender, TopologyReport};
use crate::redis::Topology;
use crate::store::WriterPool;
use crate::telemetry::ErrorLogThrottle;

pub fn run(
    connect: impl FnOnce() -> Result<(Topology, WriterPool)>,
    refresh_requests: Receiver<()>,
    events: &EventSender,
) {
    let (mut topology, pool) = match connect() {
        Ok(connections) => connections,
        Err(error) => return events.send(Event::Connected(Err(error))),
    };
    events.send(Event::Connected(Ok((pool, build_report(&topology, true)))));

    let mut error_log = ErrorLogThrottle::new("topology discovery".into());
    for () in refresh_requests {
        let result = topology
            .refresh()
            .and_then(|()| topology.ensure_slot_coverage());
        let is_complete = error_log.record(result).is_some();
        events.send(Event::TopologyRefreshed(build_report(
            &topology,
            is_complete,
        )));
    }
}

fn build_report(topology: &Topology, is_complete: bool) -> TopologyReport {
    let mut primaries = topology.create_clients();
    primaries.sort_by_cached_key(|primary| primary.node.address());
    TopologyReport {
        primaries,
        has_sentinels: topology.has_sentinels(),
        is_complete,
    }
}
