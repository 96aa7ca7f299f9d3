//! The Dockerfile's images and the Kubernetes pod, under a simulation of the official entry point.
//! These tests need root.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;
use test_support::{Client, Program, assert_contains, find_free_port, run_command};

use crate::{
    ROOT, charge_and_create_database, install_into, read_project_file, wait_for_healthy_sync,
};

const OFFICIAL_ENTRYPOINT: &str = "/usr/local/bin/docker-entrypoint.sh";
const PASSWORD: &str = "secret";

/// The file system and the command line of a Dockerfile stage on Debian's Redis, built without a
/// container engine.
struct Image {
    directory: TempDir,
    entrypoint: Vec<String>,
    default_arguments: Vec<String>,
    user: Option<String>,
}

impl Image {
    /// Builds `stage`, or only the base image.
    fn build(stage: Option<&str>) -> Self {
        let build_root = TempDir::new().unwrap();
        install_into(&build_root.path().join("out"));
        run_command(
            Command::new("cp")
                .args(["--parents", "/etc/ssl/certs/ca-certificates.crt"])
                .arg(build_root.path()),
        );

        let directory = TempDir::new().unwrap();
        let base = format!("{ROOT}/.servers/debian-image/.");
        run_command(Command::new("cp").arg("-a").arg(base).arg(directory.path()));
        let copy = |from: String, to: &str| {
            let destination = directory.path().join(to.trim_start_matches('/'));
            fs::create_dir_all(destination.parent().unwrap()).unwrap();
            fs::copy(from, destination).unwrap();
        };
        copy(
            format!("{ROOT}/tests/packages/official-entrypoint"),
            OFFICIAL_ENTRYPOINT,
        );

        let dockerfile = read_project_file("Dockerfile");
        let instructions = stage.map_or("", |stage| {
            dockerfile.split_once(&format!(" AS {stage}\n")).unwrap().1
        });
        let mut entrypoint = vec![OFFICIAL_ENTRYPOINT.to_owned()];
        let (mut default_arguments, mut user) = (Vec::new(), None);
        for line in instructions.lines().take_while(|line| !line.is_empty()) {
            let json_array = line.split('"').skip(1).step_by(2).map(String::from);
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["COPY", "--from=build", from, to] => {
                    copy(format!("{}{from}", build_root.path().display()), to);
                }
                ["COPY", from, to] => {
                    copy(format!("{ROOT}/{from}"), to);
                }
                ["ENTRYPOINT", ..] => entrypoint = json_array.collect(),
                ["CMD", ..] => default_arguments = json_array.collect(),
                ["USER", ids] => user = ids.split(':').next().map(String::from),
                // The base already has libssl3, which Redis needs too.
                ["RUN", "apt-get", ..] | ["EXPOSE" | "#", ..] => {}
                _ => panic!("unsupported Dockerfile instruction {line:?}"),
            }
        }
        Self {
            directory,
            entrypoint,
            default_arguments,
            user,
        }
    }

    /// Returns a command that runs `arguments` in the image, with each of `mounts` bound from a host
    /// path to a path in the image.
    fn create_command(&self, mounts: &[(&Path, &str)], arguments: &[String]) -> Command {
        let mut bwrap = Command::new("bwrap");
        bwrap.arg("--bind").arg(self.directory.path()).arg("/");
        bwrap.args([
            "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/data", "--chdir", "/data",
        ]);
        // The PID namespace ends with `bwrap`, even after a process in it has changed its user.
        bwrap.args(["--unshare-pid", "--die-with-parent"]);
        match &self.user {
            Some(user) => bwrap.args(["--unshare-user", "--uid", user]),
            None => bwrap.args(["--cap-add", "ALL"]),
        };
        for (source, destination) in mounts {
            // `bwrap` would create the parent directories with access for root only.
            let mount_point = self
                .directory
                .path()
                .join(destination.trim_start_matches('/'));
            fs::create_dir_all(mount_point.parent().unwrap()).unwrap();
            bwrap.arg("--bind").arg(source).arg(destination);
        }
        bwrap.args(arguments).env_clear().env("LC_ALL", "C");
        bwrap.env("PATH", "/usr/local/bin:/usr/bin:/bin");
        bwrap
    }

    /// Runs the entry point with `arguments` and a free loopback port, which it returns.
    fn start_server(&self, mounts: &[(&Path, &str)], arguments: &str) -> (Program, u16) {
        let port = find_free_port();
        let mut command = self.create_command(mounts, &self.entrypoint);
        command.args(arguments.split_whitespace());
        command.args(["--bind", "127.0.0.1", "--port", &port.to_string()]);
        (Program::spawn(&mut command), port)
    }
}

/// Asserts that `server` starts with the shipped config and `PASSWORD`, and returns a client.
fn connect_and_assert_config(server: &Program, port: u16) -> Client {
    server.wait_for_log("Ready to accept connections");
    let mut client = Client::connect(port).unwrap();
    client.assert_replies(&format!(
        "AUTH {PASSWORD} -> OK
         CONFIG GET appendonly -> appendonly yes
         QUOTA.OPEN probe -> 0 0"
    ));
    client
}

#[test]
fn server_image_adds_options_to_its_config() {
    let image = Image::build(Some("server"));
    for prefix in [
        "",
        "redis-server",
        "/etc/redis-quota/redis.conf",
        "redis-server /etc/redis-quota/redis.conf",
    ] {
        let (server, port) = image.start_server(&[], &format!("{prefix} --requirepass {PASSWORD}"));
        connect_and_assert_config(&server, port);
    }
    for (arguments, expected) in [
        ("--version", "Redis server v="),
        ("redis-cli --version", "redis-cli "),
    ] {
        let mut command = image.create_command(&[], &image.entrypoint);
        assert_contains(&run_command(command.args(arguments.split(' '))), expected);
    }
}

#[test]
fn sync_image_stores_a_charge_from_the_server_image() {
    let server_image = Image::build(Some("server"));
    let (server, port) = server_image.start_server(&[], &format!("--requirepass {PASSWORD}"));
    let sql = charge_and_create_database(connect_and_assert_config(&server, port));

    let image = Image::build(Some("sync"));
    let url = sql.url();
    let database_directory = Path::new(&url[url.find('/').unwrap()..]).parent().unwrap();
    let config = Path::new(ROOT).join("packaging/sync.toml");
    let mounts = [
        (database_directory, database_directory.to_str().unwrap()),
        (&config, "/etc/redis-quota/sync.toml"),
    ];
    let metrics_port = find_free_port();
    let mut sync = image.create_command(&mounts, &image.entrypoint);
    for argument in &image.default_arguments {
        sync.arg(argument.replace("0.0.0.0:9090", &format!("127.0.0.1:{metrics_port}")));
    }
    sync.env("DATABASE_URL", &url);
    sync.env("REDIS_URL", format!("redis://:{PASSWORD}@127.0.0.1:{port}"));
    let _sync = Program::spawn(&mut sync);
    wait_for_healthy_sync(metrics_port, &sql);
}

#[test]
fn kubernetes_pod_starts_on_a_new_ext4_volume() {
    let manifest = read_project_file("packaging/kubernetes.yaml");
    // Returns the text between the first `prefix` and the next `terminator`.
    let get_value = |prefix, terminator| {
        let (_, rest) = manifest.split_once(prefix).expect(prefix);
        rest.split(terminator).next().unwrap()
    };
    let (module_volume, data_volume) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    fs::create_dir(data_volume.path().join("lost+found")).unwrap();
    for volume in [&module_volume, &data_volume] {
        fs::set_permissions(volume, fs::Permissions::from_mode(0o755)).unwrap();
    }

    let init_command: Vec<_> = get_value("command: [", ']')
        .split(", ")
        .map(String::from)
        .collect();
    let init_image = Image::build(Some("server"));
    run_command(
        &mut init_image.create_command(&[(module_volume.path(), "/module")], &init_command),
    );

    let official_image = Image::build(None);
    let mounts = [
        (module_volume.path(), "/usr/lib/redis/modules"),
        (data_volume.path(), "/data"),
    ];
    let arguments = get_value("args: [", ']')
        .replace(',', "")
        .replace("$(REDISCLI_AUTH)", PASSWORD);
    let (server, _) = official_image.start_server(&mounts, &arguments);
    assert_contains(
        &server.expect_exit_code(1),
        "appendonlydir: Permission denied",
    );

    // What the kubelet does for `fsGroup`.
    chown(
        &data_volume,
        None,
        Some(get_value("fsGroup: ", ',').parse().unwrap()),
    )
    .unwrap();
    fs::set_permissions(&data_volume, fs::Permissions::from_mode(0o2775)).unwrap();
    let (server, port) = official_image.start_server(&mounts, &arguments);
    connect_and_assert_config(&server, port);
}
