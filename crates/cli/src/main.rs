//! The entry point of the `redis-quota` program.

use std::process::ExitCode;

use redis_quota_cli::commands::Arguments;

// This raises the sync's rate on a backlog by over a tenth, compared with glibc's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    Arguments::parse_or_exit()
        .run()
        .inspect_err(|error| log::error!("{error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
