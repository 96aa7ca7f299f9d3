//! Bytes per stored item, as the growth of `used_memory`, which includes key names and hash tables.

use std::path::Path;

use test_support::{Client, Config, wait_until};

use crate::environment::map_concurrently;
use crate::jobs::accounts::{ACCOUNT, CHARGE, JOURNALED, LUA_RESERVE, PLAN_AND_PACKS, RESERVE};
use crate::jobs::counters::{self, BALANCE};
use crate::jobs::{Implementation, inboxes};
use crate::load::send_setup_commands;
use crate::report::{Bound, Cell, Report, Row, Table, format_thousands};

const ITEM_COUNT: usize = 50_000;

const TABLE: Table = Table {
    title: "Memory",
    description: "Bytes per item, as the growth of `used_memory` over 50,000 items, including hash tables. \
        A second figure is for the Lua script. An account or counter key takes 22 bytes, a \
        receipt key 49, a conversation name 12 and an id 16.",
};
const BUILDS: Table = Table {
    title: "Baseline build: memory",
    description: "Each cell shows **the extra bytes per item over the build that `BASELINE` names**, then \
        the bytes in this build / the baseline.",
};

const COUNTER: &str = "A counter";
const RECEIPT: &str = "A receipt";
const ONE_GRANT: &str = "An account with one grant and one id";
const ID: &str = "An idempotency key among many";
const ENTRY: &str = "A pending entry among many, with its id";
const HOLD: &str = "A hold among many";

/// A kind of stored item, and the commands that create it.
struct Item {
    name: &'static str,
    module: Implementation,
    lua: Option<Implementation>,
    layout: Layout,
    max_bytes: Option<f64>,
}

#[derive(Clone, Copy)]
enum Layout {
    /// The setup creates the items, and each key is then called once.
    Prepared,
    /// Each call adds an item to one of this many keys, whose own memory is excluded.
    AddedTo(usize),
}

pub fn measure(report: &mut Report, configs: &[Config]) {
    for item in list_baseline_items().into_iter().chain(list_newer_items()) {
        let cell = |config: &Config| {
            let bytes = measure_bytes_per_item(config, &item.module, item.layout);
            let lua = item
                .lua
                .as_ref()
                .map(|lua| measure_bytes_per_item(config, lua, item.layout));
            let detail = lua.map_or(String::new(), |bytes| {
                format!("/ {}", format_thousands(bytes))
            });
            Cell::new(bytes, format_thousands(bytes)).with_detail(detail)
        };
        let row = Row::new(item.name, item.max_bytes.map(Bound::AtMost));
        report.add(&TABLE, row, || map_concurrently(configs, cell));
    }
}

pub fn compare_builds(report: &mut Report, configs: &[Config], build: &Path) {
    for item in list_baseline_items() {
        let other = item.module.clone().with_build(build);
        let cell = |config: &Config| {
            let [current_bytes, baseline_bytes] = [&item.module, &other]
                .map(|implementation| measure_bytes_per_item(config, implementation, item.layout));
            let extra_bytes = (current_bytes - baseline_bytes).round() as i64;
            Cell::new(extra_bytes as f64, extra_bytes.to_string())
                .with_detail(format!("({current_bytes:.0} / {baseline_bytes:.0})"))
        };
        let row = Row::new(item.name, Some(Bound::AtMost(0.0)));
        report.add(&BUILDS, row, || map_concurrently(configs, cell));
    }
}

/// Returns the manual's sentence on memory, with the maximum over all servers.
pub fn summarize(report: &Report) -> String {
    let format_maximum = |name| {
        let rows = report
            .get_rows(&TABLE)
            .iter()
            .filter(|row| row.name == name);
        let bytes = rows.flat_map(|row| &row.cells).map(|cell| cell.value);
        format_thousands(bytes.fold(0.0, f64::max))
    };
    let [counter, receipt, account, id, entry, hold] =
        [COUNTER, RECEIPT, ONE_GRANT, ID, ENTRY, HOLD].map(format_maximum);
    format!(
        "With its key, a counter takes {counter} bytes, a receipt {receipt} and a small account \
         {account}. In a busy account, an\nidempotency key takes {id}, or {entry} while its journal \
         entry is pending, and a hold {hold}."
    )
}

/// Items that builds since 0.2.0 can store.
fn list_baseline_items() -> Vec<Item> {
    let debit = counters::create_debit_job();
    let once = counters::create_debit_once_job();
    let in_zone = format!("{ACCOUNT} FROM 2020-01-31T00:00[Asia/Shanghai] EVERY 1 MONTH");
    let charged = |name, setup, layout| Item::new(name, Implementation::new(setup, CHARGE), layout);
    let hold = |name, keys| {
        Item::new(
            name,
            Implementation::new(ACCOUNT, RESERVE),
            Layout::AddedTo(keys),
        )
        .with_lua(Implementation::new(BALANCE, LUA_RESERVE))
    };
    let grants = Implementation::new(ACCOUNT, CHARGE).fill(5000, "QUOTA.GRANT $key pack-$item 100");
    vec![
        Item::new(COUNTER, debit.module, Layout::Prepared).with_lua(debit.baseline),
        Item::new(RECEIPT, once.module, Layout::AddedTo(1)).with_lua(once.baseline),
        charged(ONE_GRANT, ACCOUNT, Layout::Prepared).with_max_bytes(400.0),
        charged("The same, renewing in a zone", &in_zone, Layout::Prepared).with_max_bytes(500.0),
        charged("The same, with a journal", JOURNALED, Layout::Prepared),
        charged(
            "An account with a plan, two packs and one id",
            PLAN_AND_PACKS,
            Layout::Prepared,
        ),
        Item::new("A grant among many", grants, Layout::Prepared),
        charged(ID, ACCOUNT, Layout::AddedTo(1)).with_max_bytes(55.0),
        charged(ENTRY, JOURNALED, Layout::AddedTo(1)).with_max_bytes(200.0),
        hold(HOLD, 1),
        hold("An account's only hold", ITEM_COUNT),
    ]
}

fn list_newer_items() -> Vec<Item> {
    let conversation = |name, size| {
        let post = inboxes::create_post_job(size);
        Item::new(name, post.module, Layout::Prepared).with_lua(post.baseline)
    };
    let loaded = Implementation::new("QUOTA.LOAD $key 1000 400", CHARGE);
    vec![
        Item::new(
            "An account from LOAD with one entry",
            loaded,
            Layout::Prepared,
        ),
        conversation("A conversation in an inbox of 5", 5),
        conversation("A conversation in an inbox of 50,000", 50_000),
    ]
}

impl Item {
    fn new(name: &'static str, module: Implementation, layout: Layout) -> Self {
        Self {
            name,
            module,
            lua: None,
            layout,
            max_bytes: None,
        }
    }

    fn with_lua(self, lua: Implementation) -> Self {
        Self {
            lua: Some(lua),
            ..self
        }
    }

    fn with_max_bytes(self, bytes: f64) -> Self {
        Self {
            max_bytes: Some(bytes),
            ..self
        }
    }
}

fn measure_bytes_per_item(config: &Config, implementation: &Implementation, layout: Layout) -> f64 {
    let server = implementation.start(config);
    let mut client = server.client();
    let call = |calls, keys| {
        send_setup_commands(
            &server,
            &implementation.timed,
            0..calls,
            implementation.get_distribution(keys),
        )
    };
    let before;
    match layout {
        Layout::Prepared => {
            let keys = ITEM_COUNT / implementation.items;
            before = get_used_memory(&mut client);
            implementation.prepare(&server, keys);
            call(keys, keys);
        }
        Layout::AddedTo(keys) => {
            implementation.prepare(&server, keys);
            before = get_used_memory(&mut client);
            call(ITEM_COUNT, keys);
        }
    }
    (get_used_memory(&mut client) - before) / ITEM_COUNT as f64
}

fn get_used_memory(client: &mut Client) -> f64 {
    wait_until("the load generator's connections are closed", || {
        client.get_info_integer("connected_clients") == 1
    });
    client.get_info_integer("used_memory") as f64
}
