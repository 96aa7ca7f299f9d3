//! A Redis Cluster on loopback ports.

use super::{Config, Server, find_free_port, wait_until};

const SLOT_COUNT: usize = 16_384;

/// A cluster whose first nodes are primaries that share the slots evenly, in order.
pub struct Cluster {
    pub nodes: Vec<Server>,
}

impl Cluster {
    pub fn start(config: &Config, shard_count: usize) -> Self {
        let mut cluster = Self { nodes: Vec::new() };
        for shard in 0..shard_count {
            let node = start_node(config);
            let (first, last) = (
                shard * SLOT_COUNT / shard_count,
                (shard + 1) * SLOT_COUNT / shard_count - 1,
            );
            node.client().assert_replies(&format!(
                "CLUSTER ADDSLOTSRANGE {first} {last} -> OK
                 CLUSTER SET-CONFIG-EPOCH {} -> OK",
                shard + 1
            ));
            cluster.add_node(node);
        }
        cluster.wait_until_healthy();
        cluster
    }

    /// Starts a cluster with one replica per shard: `nodes[shard_count + i]` replicates `nodes[i]`.
    pub fn with_replicas(config: &Config, shard_count: usize) -> Self {
        let mut cluster = Self::start(config, shard_count);
        for _ in 0..shard_count {
            cluster.add_node(start_node(config));
        }
        let (primaries, replicas) = cluster.nodes.split_at(shard_count);
        for (primary, replica) in primaries.iter().zip(replicas) {
            let id = primary.client().call("CLUSTER MYID");
            replica
                .client()
                .assert_replies(&format!("CLUSTER REPLICATE {id} ~> OK"));
        }
        for (primary, replica) in primaries.iter().zip(replicas) {
            replica.wait_for_replication_from(primary);
        }
        // Only a node that knows of a replica votes for it.
        for mut client in cluster.nodes.iter().map(Server::client) {
            wait_until("every node knows the replicas", || {
                client.call("CLUSTER NODES").matches("slave ").count() == shard_count
            });
        }
        cluster.wait_until_healthy();
        cluster
    }

    fn add_node(&mut self, node: Server) {
        let (_, bus_port): (String, u16) = node.client().query("CONFIG GET cluster-port");
        for other in &self.nodes {
            other.client().assert_replies(&format!(
                "CLUSTER MEET 127.0.0.1 {} {bus_port} -> OK",
                node.port
            ));
        }
        self.nodes.push(node);
    }

    fn wait_until_healthy(&self) {
        for mut client in self.nodes.iter().map(Server::client) {
            wait_until("the cluster is up", || {
                client.call("CLUSTER INFO").contains("state:ok")
            });
        }
    }
}

fn start_node(config: &Config) -> Server {
    config.clone().with_cluster_bus(find_free_port()).start()
}
