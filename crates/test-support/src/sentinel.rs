//! A Redis Sentinel on a loopback port.

use std::collections::HashMap;

use super::{Config, Server, wait_until};

/// One Sentinel with a quorum of one, which fails a dead primary over after a second.
pub struct Sentinel {
    pub server: Server,
}

impl Sentinel {
    /// The name of the monitored primary.
    pub const NAME: &str = "quota";

    /// Monitors `primary`, and waits until every connected replica is eligible for promotion.
    pub fn start(primary: &Server) -> Self {
        let (name, port) = (Self::NAME, primary.port);
        let lines = format!(
            "sentinel monitor {name} 127.0.0.1 {port} 1
             sentinel down-after-milliseconds {name} 1000
             sentinel failover-timeout {name} 5000"
        );
        let args = vec!["--sentinel".into()];
        let config = Config {
            lines,
            args,
            ..primary.config.clone().without_module()
        };
        let sentinel = Self {
            server: config.start(),
        };
        sentinel.wait_for_replicas(primary.client().get_info_integer("connected_slaves") as usize);
        sentinel
    }

    /// Waits until the Sentinel reports at least `count` connected replicas.
    pub fn wait_for_replicas(&self, count: usize) {
        let mut client = self.server.client();
        wait_until("the Sentinel knows the replicas", || {
            let replicas: Vec<HashMap<String, String>> =
                client.query(&format!("SENTINEL REPLICAS {}", Self::NAME));
            let connected = replicas.iter().filter(|replica| {
                replica["flags"] == "slave" && replica["master-link-status"] == "ok"
            });
            connected.count() >= count
        });
    }

    /// Returns the port of the primary that the Sentinel currently reports.
    pub fn get_primary_port(&self) -> u16 {
        let request = format!("SENTINEL GET-MASTER-ADDR-BY-NAME {}", Self::NAME);
        self.server.client().query::<(String, u16)>(&request).1
    }
}
