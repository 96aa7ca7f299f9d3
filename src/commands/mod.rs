//! The commands. Each file has the syntax, metadata and replies of one family.

mod apply;
mod base_specs;
mod batch;
mod charge;
mod common;
mod daily;
mod inbox;
mod journal;
mod pending;
mod reconcile;
mod reconcile_hints;
mod remain;
mod setup;
mod show;
mod spend;
mod unread;

use redis_module::Context;

use crate::args::Args;
use crate::server::{self, Command};

struct Registration {
    name: &'static [u8],
    register: fn(&Context) -> Result<(), String>,
    parse_keys: fn(&[&[u8]]) -> Option<Vec<usize>>,
}

const COMMANDS: &[Registration] = &[
    registration::<remain::Decr>(),
    registration::<remain::Incr>(),
    registration::<remain::Set>(),
    registration::<remain::Get>(),
    registration::<daily::Incr>(),
    registration::<daily::Get>(),
    registration::<spend::Spend>(),
    registration::<unread::Incr>(),
    registration::<unread::Decr>(),
    registration::<unread::Get>(),
    registration::<inbox::Post>(),
    registration::<inbox::MarkRead>(),
    registration::<inbox::Remove>(),
    registration::<inbox::DropConversations>(),
    registration::<inbox::List>(),
    registration::<setup::Open>(),
    registration::<setup::Load>(),
    registration::<setup::Close>(),
    registration::<setup::Grant>(),
    registration::<charge::Charge>(),
    registration::<charge::Reserve>(),
    registration::<charge::Release>(),
    registration::<charge::Settle>(),
    registration::<charge::Refund>(),
    registration::<batch::Charges>(),
    registration::<batch::Settlements>(),
    registration::<show::Show>(),
    registration::<pending::Pending>(),
    registration::<reconcile_hints::TakeHints>(),
    registration::<journal::Entries>(),
    registration::<journal::Ack>(),
    registration::<reconcile::ReadSnapshot>(),
    registration::<reconcile::ApplyCorrections>(),
    registration::<reconcile::Recreate>(),
    registration::<apply::Apply>(),
];

const fn registration<C: Command>() -> Registration {
    let parse_keys = |arguments: &[&[u8]]| {
        let mut args = Args::new(arguments);
        C::parse(&mut args).ok()?;
        args.finish().ok().map(Vec::from)
    };
    Registration {
        name: C::SPEC.name.to_bytes(),
        register: server::register::<C>,
        parse_keys,
    }
}

pub fn register(ctx: &Context) -> Result<(), String> {
    COMMANDS
        .iter()
        .try_for_each(|command| (command.register)(ctx))
}

/// Returns the key positions that the command's parser finds, or `None` on a parse error. It needs
/// no server, and exists for the tests and the fuzzer.
pub fn parsed_keys(arguments: &[&[u8]]) -> Option<Vec<usize>> {
    let name = arguments.first()?;
    let registration = COMMANDS
        .iter()
        .find(|command| name.eq_ignore_ascii_case(command.name))?;
    (registration.parse_keys)(arguments)
}
