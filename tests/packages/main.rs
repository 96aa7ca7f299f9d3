//! Tests the artifacts of `make dist`, `make install` and the Dockerfile. `make test-packages` and
//! `make test-dist` run this.

mod configs;
mod dashboard;
mod images;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;
use test_support::{
    Client, Config, Database, Engine, Program, Server, module_path, run_command, wait_until,
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read_project_file(path: &str) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

/// Charges an account, and returns a database with the table that the sample config names.
fn charge_and_create_database(mut client: Client) -> Database {
    client.assert_replies(
        "QUOTA.OPEN quota:remain:7:1 JOURNAL -> 0 0
         QUOTA.GRANT quota:remain:7:1 quota 100 -> 0 100
         QUOTA.CHARGE quota:remain:7:1 30 a -> 0 70",
    );
    let sql = Database::start(Engine::Sqlite);
    sql.query(
        "CREATE TABLE quota (user_id BIGINT NOT NULL, type BIGINT NOT NULL, total BIGINT NOT NULL,
           used BIGINT NOT NULL, PRIMARY KEY (user_id, type));
         INSERT INTO quota VALUES (7, 1, 100, 0)",
    );
    sql
}

fn assert_charge_syncs(server: Server, mut program: Command, config: &Path) {
    let sql = charge_and_create_database(server.client());
    program.args(["sync", "--drain", "--sql", &sql.url(), "--config"]);
    program.arg(config);
    program.env("REDIS_URL", format!("redis://127.0.0.1:{}", server.port));
    Program::spawn(&mut program).expect_exit_code(0);
    assert_eq!(sql.query("SELECT used FROM quota"), "30");
}

/// Waits until `/healthz` of the sync on loopback `port` replies 200, and the charge is in `sql`.
fn wait_for_healthy_sync(port: u16, sql: &Database) {
    wait_until("the sync is healthy", || {
        let probe = Command::new("curl")
            .args(["--fail", "--silent", "--noproxy", "*"])
            .arg(format!("http://127.0.0.1:{port}/healthz"))
            .output();
        probe.unwrap().status.success()
    });
    wait_until("the charge is in SQL", || {
        sql.query("SELECT used FROM quota") == "30"
    });
}

/// Runs `make install` with `DESTDIR` set to `directory`.
fn install_into(directory: &Path) {
    let mut make = Command::new("make");
    run_command(
        make.arg("install")
            .env("DESTDIR", directory)
            .current_dir(ROOT),
    );
}

fn create_module_config(module: PathBuf) -> Config {
    Config {
        module: Some(module),
        ..Config::new("")
    }
}

/// `TARGETS` names the tarballs. `native` is a build for this machine.
#[test]
fn each_tarball_works_after_unpacking() {
    for target in env::var("TARGETS").unwrap().split_whitespace() {
        let output_directory = TempDir::new().unwrap();
        let directory = unpack_tarball(target, output_directory.path());
        let read = |file| fs::read_to_string(directory.join(file)).unwrap();
        assert!(read("LICENSE").starts_with("MIT"));
        assert!(read("README.md").starts_with("# redis-quota"));
        assert!(read("packaging/redis-quota-sync.service").contains("redis-quota sync"));
        let (architecture, libc) = target.split_once("-unknown-linux-").unwrap_or_default();
        assert!(read("REQUIRES").starts_with(match libc {
            "gnu" => "Needs glibc 2.17 ",
            "musl" => "Needs musl ",
            _ => "Needs glibc 2.",
        }));

        let config = read("redis.conf");
        let setting = |name| config.lines().find_map(|line| line.strip_prefix(name));
        let data = directory.join(setting("dir ").unwrap());
        let mut server = create_module_config(data.join(setting("loadmodule ").unwrap()));
        if libc == "musl" {
            // No registry has a musl build of the server, so only the program is tested.
            server.module = Some(module_path());
        } else if architecture == "aarch64" {
            server.binary = format!("{ROOT}/scripts/arm64-redis");
        }
        let program = create_emulated_command(architecture, &directory.join("redis-quota"), libc);
        assert_charge_syncs(
            server.start(),
            program,
            &directory.join("packaging/sync.toml"),
        );
    }
}

/// Verifies the checksum of the tarball for `target`, unpacks it, and returns its directory.
fn unpack_tarball(target: &str, parent_directory: &Path) -> PathBuf {
    let dist = Path::new(ROOT).join("dist");
    let name = format!("redis-quota-{}-{target}", env!("CARGO_PKG_VERSION"));
    run_command(
        Command::new("sha256sum")
            .args(["-c", &format!("{name}.tar.gz.sha256")])
            .current_dir(&dist),
    );
    run_command(
        Command::new("tar")
            .arg("-xf")
            .arg(dist.join(format!("{name}.tar.gz")))
            .current_dir(parent_directory),
    );
    parent_directory.join(name)
}

/// Returns a command that runs `program` under QEMU with Debian's libraries, unless it can run
/// natively.
fn create_emulated_command(architecture: &str, program: &Path, libc: &str) -> Command {
    let debian = match (architecture, libc) {
        ("aarch64", _) => "arm64",
        (_, "musl") => "amd64",
        _ => return Command::new(program),
    };
    let mut qemu = Command::new(format!("qemu-{architecture}"));
    qemu.args(["-L", &format!("{ROOT}/.servers/debian-{debian}")]);
    qemu.arg(program);
    qemu
}

#[test]
fn fresh_clone_installs_and_uninstalls() {
    let parent_directory = TempDir::new().unwrap();
    let (clone, stage) = (
        parent_directory.path().join("clone"),
        parent_directory.path().join("stage"),
    );
    run_command(
        Command::new("git")
            .arg("clone")
            .arg(format!("file://{ROOT}"))
            .arg(&clone),
    );
    // The Dockerfile installs the same way, without the files in `.dockerignore`.
    let ignored = fs::read_to_string(clone.join(".dockerignore")).unwrap();
    run_command(
        Command::new("rm")
            .arg("-rf")
            .args(ignored.lines())
            .current_dir(&clone),
    );
    // Reuses the compiled dependencies. The clone still builds the workspace's own crates.
    fs::create_dir(clone.join("target")).unwrap();
    run_command(
        Command::new("cp")
            .arg("-a")
            .arg(format!("{ROOT}/target/release"))
            .arg(clone.join("target")),
    );
    let make = |target| {
        run_command(
            Command::new("make")
                .arg(target)
                .env("DESTDIR", &stage)
                .current_dir(&clone),
        )
    };

    let output = make("install");
    let path = output
        .lines()
        .find_map(|line| line.strip_prefix("loadmodule /"))
        .expect(&output);
    assert!(path.starts_with("usr/lib/"), "{path}");
    let unit = fs::read_to_string(stage.join("usr/lib/systemd/system/redis-quota-sync.service"));
    let unit = unit.unwrap();
    let start = unit
        .lines()
        .find_map(|line| line.strip_prefix("ExecStart=/"))
        .unwrap();
    let program = stage.join(start.split(' ').next().unwrap());
    assert_charge_syncs(
        create_module_config(stage.join(path)).start(),
        Command::new(program),
        &stage.join("usr/share/redis-quota/sync.toml"),
    );
    make("uninstall");
    assert_eq!(
        run_command(Command::new("find").arg(&stage).args(["-type", "f"])),
        ""
    );
}
