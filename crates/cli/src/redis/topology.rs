//! Discovers the primaries of a standalone server, a cluster or a Sentinel deployment.

use anyhow::{Context, Result, anyhow, bail, ensure};
use redis::cmd;

use super::node::Node;
use super::options::RedisOptions;
use super::primary::Primary;
use super::reply::MapReply;

const SLOT_COUNT: usize = 16_384;

enum Mode {
    Standalone,
    Cluster,
    Sentinel(Vec<Node>),
}

pub struct Topology {
    /// From `--redis`. Every primary shares its credentials, database and TLS settings.
    seed: Node,
    mode: Mode,
    /// As of the last `refresh`.
    primaries: Vec<Node>,
}

impl Topology {
    /// Fails without retrying if the server, or every Sentinel, is unreachable.
    pub fn connect(options: &RedisOptions) -> Result<Self> {
        let seed = Node::new(options.parse_seed()?);
        let sentinels = options.parse_sentinels()?;
        let mut node = seed.clone_disconnected();
        let mode = if sentinels.is_empty() {
            match node.query_mode()?.as_str() {
                "cluster" => Mode::Cluster,
                "sentinel" => bail!(
                    "{} is a Sentinel. Pass it to --sentinel, with --redis redis://MONITORED-NAME",
                    node.address()
                ),
                _ => Mode::Standalone,
            }
        } else {
            Mode::Sentinel(sentinels.into_iter().map(Node::new).collect())
        };
        let mut topology = Self {
            seed,
            mode,
            primaries: vec![node],
        };
        topology.refresh()?;
        Ok(topology)
    }

    fn is_cluster(&self) -> bool {
        matches!(self.mode, Mode::Cluster)
    }

    pub fn has_sentinels(&self) -> bool {
        matches!(self.mode, Mode::Sentinel(_))
    }

    /// Returns a new client for each primary. It connects on first use.
    pub fn create_clients(&self) -> Vec<Primary> {
        let create = |node: &Node| Primary::new(node.clone_disconnected(), self.is_cluster());
        self.primaries.iter().map(create).collect()
    }

    /// Returns the primary that serves `key`.
    pub fn find_owner(&mut self, key: &[u8]) -> Result<&mut Node> {
        let (is_cluster, slot) = (self.is_cluster(), quota_core::keys::slot(key));
        let has_slot = |(first, last): &(u16, u16)| (*first..=*last).contains(&slot);
        self.primaries
            .iter_mut()
            .find(|node| !is_cluster || node.slots.iter().any(has_slot))
            .with_context(|| format!("no node serves slot {slot}"))
    }

    /// Fails if any slot has no primary, because its accounts would be overlooked.
    pub fn ensure_slot_coverage(&self) -> Result<()> {
        let mut is_served = vec![!self.is_cluster(); SLOT_COUNT];
        for (first, last) in self.primaries.iter().flat_map(|node| &node.slots) {
            let range = usize::from(*first)..=usize::from(*last);
            is_served.get_mut(range).unwrap_or_default().fill(true);
        }
        let missing_count = is_served.iter().filter(|is_served| !**is_served).count();
        ensure!(
            missing_count == 0,
            "{missing_count} slots of the cluster have no primary"
        );
        Ok(())
    }

    /// Queries the current primaries. On failure, the previous ones are kept.
    pub fn refresh(&mut self) -> Result<()> {
        match &mut self.mode {
            Mode::Standalone => self.primaries[0].ensure_primary()?,
            Mode::Sentinel(sentinels) => {
                let primary = &mut self.primaries[0];
                query_any(sentinels, |sentinel| {
                    follow_sentinel(sentinel, &self.seed, primary)
                })?;
            }
            Mode::Cluster => {
                let mut current = query_any(&mut self.primaries, query_shards)
                    .or_else(|_| query_shards(&mut self.seed.clone_disconnected()))?;
                // Known nodes keep their connection and order, so responsive ones stay in front.
                for old in self.primaries.iter_mut().rev() {
                    let is_same = |new: &Node| new.address() == old.address();
                    if let Some(index) = current.iter().position(is_same) {
                        current[index].take_connection_from(old);
                        current[..=index].rotate_right(1);
                    }
                }
                self.primaries = current;
            }
        }
        Ok(())
    }
}

/// Returns the first success. A node that fails moves to the back, so the next call tries it last.
fn query_any<T>(nodes: &mut [Node], mut query: impl FnMut(&mut Node) -> Result<T>) -> Result<T> {
    let mut result = Err(anyhow!("no server is known"));
    for _ in 0..nodes.len() {
        result = query(&mut nodes[0]);
        if result.is_ok() {
            break;
        }
        nodes.rotate_left(1);
    }
    result
}

/// Sets `primary` to the server that `sentinel` reports, if that server confirms its role. A
/// Sentinel that has missed a failover reports one that is down or a replica.
///
/// The driver's own Sentinel client has no timeouts, and needs more privileges on the primary.
fn follow_sentinel(sentinel: &mut Node, seed: &Node, primary: &mut Node) -> Result<()> {
    let name = seed.host();
    let address: Option<(String, u16)> =
        sentinel.query_topology(cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name))?;
    let (host, port) = address.with_context(|| {
        let address = sentinel.address();
        format!("the Sentinel at {address} monitors nothing named {name:?}")
    })?;
    let mut reported = seed.clone_with_address(host, port);
    if reported.address() == primary.address() {
        return Ok(primary.ensure_primary()?);
    }
    reported.ensure_primary()?;
    *primary = reported;
    Ok(())
}

/// Unlike `CLUSTER SLOTS`, `CLUSTER SHARDS` lists a primary that is still importing its first slot.
fn query_shards(source: &mut Node) -> Result<Vec<Node>> {
    let shards: Vec<MapReply> = source.query_topology(cmd("CLUSTER").arg("SHARDS"))?;
    let is_online = |node: &MapReply| node.has_value("health", "online");
    let mut primaries = Vec::new();
    for shard in shards {
        let slots: Vec<(u16, u16)> = shard.get("slots")?;
        let mut nodes: Vec<MapReply> = shard.get("nodes")?;
        nodes.retain(|node| node.has_value("role", "master"));
        // A failed primary is listed only until another serves its slots.
        if slots.is_empty() || nodes.iter().any(is_online) {
            nodes.retain(is_online);
        }
        for node in nodes {
            let endpoint: Option<String> = node.get("endpoint")?;
            let endpoint = endpoint.filter(|host| !matches!(host.as_str(), "" | "?"));
            let host = endpoint.unwrap_or_else(|| source.host().into());
            let port = node.get(if source.uses_tls() {
                "tls-port"
            } else {
                "port"
            })?;
            let mut primary = source.clone_with_address(host, port);
            primary.slots.clone_from(&slots);
            primaries.push(primary);
        }
    }
    Ok(primaries)
}
