//! Two shards and a deposed primary, on a clock that the simulation advances.
//!
//! They are standalone servers, and this module assigns the slots, because a cluster's gossip would
//! make a history depend on timing.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use reconcile::Presence;
use redis::cmd;
use tempfile::TempDir;
use test_support::{Client, Config, Server, run_command, workspace_root};

pub const SHARD_COUNT: usize = 2;
/// The index of the deposed primary.
pub const DEPOSED: usize = SHARD_COUNT;
pub const SLOT_COUNT: usize = 4;

/// The payload of each key.
pub type Dump = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Copy, Default)]
pub struct Topology {
    owners: [usize; SLOT_COUNT],
    /// The slot that is migrating to the other shard.
    migrating_slot: Option<usize>,
    /// The slots that the deposed primary believes it owns.
    deposed_slots: [bool; SLOT_COUNT],
    /// Whether clients and new iterations still reach the deposed primary.
    pub is_split: bool,
    pub down_shard: Option<usize>,
}

pub struct Servers {
    pub clients: [Client; SHARD_COUNT + 1],
    pub topology: Topology,
    servers: [Server; SHARD_COUNT + 1],
    clock_offset_seconds: i64,
    _shim_directory: TempDir,
}

/// A key starts with the digit of its slot.
fn get_slot(key: &[u8]) -> usize {
    usize::from(key[0] - b'0')
}

impl Topology {
    /// Returns what `server` replies instead of `presence`, if it does not serve `key`.
    pub fn redirect(&self, server: usize, key: &[u8], presence: Presence) -> Presence {
        let slot = get_slot(key);
        match presence {
            _ if server == DEPOSED && self.deposed_slots[slot] => presence,
            _ if server != self.owners[slot] => Presence::Foreign,
            Presence::Missing if self.migrating_slot == Some(slot) => Presence::Unknown,
            _ => presence,
        }
    }

    pub fn is_stable(&self) -> bool {
        self.migrating_slot.is_none() && !self.is_split && self.down_shard.is_none()
    }
}

impl Servers {
    pub fn start() -> Self {
        let directory = TempDir::new().unwrap();
        let library = directory.path().join("clock.so");
        run_command(
            Command::new("cc")
                .args(["-shared", "-fPIC", "-o"])
                .args([
                    &library,
                    &workspace_root().join("tests/faults/server_shim.c"),
                ])
                .arg("-ldl"),
        );
        let mut config = Config::new("");
        config.env.push(("LD_PRELOAD", library.into()));
        let servers = std::array::from_fn(|_| config.clone().start());
        Self {
            clients: servers.each_ref().map(Server::client),
            topology: Topology::default(),
            servers,
            clock_offset_seconds: 0,
            _shim_directory: directory,
        }
    }

    pub fn reset(&mut self) {
        (0..=DEPOSED).for_each(|server| self.load_dump(server, &Dump::new()));
        self.topology = Topology {
            owners: std::array::from_fn(|slot| slot % SHARD_COUNT),
            ..Topology::default()
        };
    }

    pub fn get_ports(&self) -> [u16; SHARD_COUNT + 1] {
        self.servers.each_ref().map(|server| server.port)
    }

    /// Moves the monotonic clock too, so that the module trusts the new time.
    pub fn advance_clock(&mut self, seconds: i64) {
        self.clock_offset_seconds += seconds;
        for server in &self.servers {
            let [staged, clock] = ["staged", "clock"].map(|name| server.directory().join(name));
            fs::write(&staged, format!("{0} {0}", self.clock_offset_seconds)).unwrap();
            fs::rename(staged, clock).unwrap();
        }
    }

    /// Returns the server that a client of `key` reaches, unless it is down.
    pub fn route(&mut self, key: &str, prefers_deposed: bool) -> Option<&mut Client> {
        let (slot, topology) = (get_slot(key.as_bytes()), self.topology);
        let mut server = topology.owners[slot];
        if prefers_deposed && topology.is_split && topology.deposed_slots[slot] {
            server = DEPOSED;
        } else if topology.migrating_slot == Some(slot)
            && self.clients[server].call(&format!("EXISTS {key}")) == "0"
        {
            server = 1 - server;
        }
        (topology.down_shard != Some(server)).then(|| &mut self.clients[server])
    }

    pub fn create_dump(&mut self, server: usize) -> Dump {
        let redis = &mut self.clients[server];
        let keys: Vec<String> = redis.query("KEYS *");
        // `IDLE` may delete a key meanwhile.
        let read_payload = |key: String| {
            let payload: Option<Vec<u8>> = redis.query(&format!("DUMP {key}"));
            Some((key, payload?))
        };
        keys.into_iter().filter_map(read_payload).collect()
    }

    /// Replaces the data of `server` with the keys of `dump` whose slots it owns.
    pub fn load_dump(&mut self, server: usize, dump: &Dump) {
        self.clients[server].assert_replies("FLUSHALL -> OK");
        for (key, payload) in dump {
            if self
                .topology
                .redirect(server, key.as_bytes(), Presence::Present)
                == Presence::Present
            {
                let restore = cmd("RESTORE").arg((key, 0, payload)).take();
                assert_eq!(self.clients[server].send(&restore), "OK");
            }
        }
    }

    /// Gives the deposed primary the data and the slots that `shard` has now.
    pub fn depose(&mut self, shard: usize) {
        self.topology.deposed_slots = self.topology.owners.map(|owner| owner == shard);
        self.topology.is_split = true;
        let dump = self.create_dump(shard);
        self.load_dump(DEPOSED, &dump);
    }

    /// Starts to migrate `slot`, or moves one key, or completes the migration. No slot moves twice.
    pub fn advance_migration(&mut self, slot: usize) {
        let Some(slot) = self.topology.migrating_slot else {
            let is_unmoved = self.topology.owners[slot] == slot % SHARD_COUNT;
            self.topology.migrating_slot = is_unmoved.then_some(slot);
            return;
        };
        let source = self.topology.owners[slot];
        let keys: Vec<String> = self.clients[source].query(&format!("KEYS {slot}*"));
        if let Some(key) = keys.iter().max() {
            let port = self.servers[1 - source].port;
            let migrate = format!("MIGRATE 127.0.0.1 {port} {key} 0 60000 REPLACE");
            let reply = self.clients[source].call(&migrate);
            assert!(reply == "OK" || reply == "NOKEY", "{reply}");
        } else {
            (self.topology.owners[slot], self.topology.migrating_slot) = (1 - source, None);
        }
    }

    pub fn complete_migration(&mut self) {
        while let Some(slot) = self.topology.migrating_slot {
            self.advance_migration(slot);
        }
    }
}
