//! Servers that are too old, and unusual server builds, which `server_shim.c` simulates.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{fs, process};

use test_support::{Config, module_path, parse_command, run_command, test_cases};

pub static SERVER_SHIM: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/faults/server_shim.c");
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("server_shim.so");
    // Another test run may have the library loaded, so it is replaced atomically by a rename.
    let temporary_path = library.with_extension(process::id().to_string());
    run_command(
        Command::new("cc")
            .args([
                "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", source, "-ldl", "-o",
            ])
            .arg(&temporary_path),
    );
    fs::rename(temporary_path, &library).unwrap();
    library
});

fn create_shim_config(variant: &str) -> Config {
    Config {
        module: Some(SERVER_SHIM.clone()),
        env: vec![
            ("SHIM_VARIANT", variant.into()),
            ("REAL_MODULE", module_path().into()),
        ],
        ..Config::new("")
    }
}

/// Asserts that the server fails to start with the module, and survives a failed `MODULE LOAD`.
#[track_caller]
fn assert_load_fails(config: Config, missing_function: &str) {
    let log = config
        .clone()
        .try_start()
        .err()
        .expect("the server started");
    let line = log.lines().find(|line| line.contains("needs Redis 7.0.5"));
    assert!(
        line.is_some_and(|line| line.contains(missing_function)),
        "{log}"
    );

    let mut load = parse_command("MODULE LOAD");
    load.arg(config.module.as_ref().unwrap().to_str());
    let server = config.without_module().start();
    let mut client = server.client();
    assert!(client.send(&load).starts_with("ERR"));
    // Several cron ticks would trigger any callback that the failed load left registered.
    let now = client.get_time_ms();
    client.wait_until_time(now + 300);
    client.assert_replies("FLUSHALL -> OK\nSWAPDB 0 1 -> OK\nINFO everything -> # Server...");
}

#[test]
fn needs_redis_6_load_fails_and_names_the_missing_function() {
    let config = Config {
        lines: String::new(),
        ..Config::new("")
    };
    assert_load_fails(config, "RedisModule_SetCommandInfo");
}

#[test]
fn needs_redis_7_0_4_load_fails_and_names_the_missing_functions() {
    assert_load_fails(
        Config::new(""),
        "RedisModule_GetAbsExpire, RedisModule_SetAbsExpire",
    );
}

test_cases! {
    load_fails_if_an_api_function_is_missing:
    hash_get("RedisModule_HashGet"),
    create_timer("RedisModule_CreateTimer"),
}

fn load_fails_if_an_api_function_is_missing(name: &str) {
    assert_load_fails(create_shim_config(name), name);
}

#[test]
fn module_works_with_an_8_byte_aligned_allocator() {
    let server = create_shim_config("align").start();
    let mut client = server.client();
    client.assert_replies("QUOTA.OPEN a JOURNAL -> 0 0\nQUOTA.GRANT a plan 10000 -> 0 10000");
    client.pipeline((0..3000).flat_map(|id| {
        [
            format!("QUOTA.CHARGE a 1 c{id}"),
            format!("QUOTA.RESERVE a 1 h{id} 600"),
        ]
        .map(|line| parse_command(&line))
    }));
    client.assert_replies("DEBUG RELOAD -> OK\nQUOTA.CHARGE a 1 c7 -> 1 4000\nDEL a -> 1");
}

#[test]
fn peek_fast_path_is_disabled_for_an_unknown_key_layout() {
    let server = create_shim_config("layout").start();
    let mut client = server.client();
    client.assert_replies(
        "SET k 90 -> OK
         QUOTA.REMAINGET k -> 90
         QUOTA.REMAINDECR k 30 -> 60
         QUOTA.REMAINGET k -> 60",
    );
    assert!(!client.get_info_field("quota_shortcuts").contains("peek"));
    assert!(server.log().contains("Shortcut peek is disabled"));
}

#[test]
fn panic_is_logged() {
    let mut server = create_shim_config("reply").start();
    server.client().assert_replies("QUOTA.OPEN a IDLE 1 -> 0 0");
    assert!(!server.wait_for_exit().success());
    assert!(server.log().contains("<quota> The module panicked at"));
}
