//! `UNREAD.POST`, `READ`, `REMOVE`, `DROP` and `LIST`: unread counts by conversation.

use quota_core::inbox::{Event, MAX_CONVERSATIONS_PER_CALL, MAX_NAME_BYTES, is_page};
use quota_core::{Amount, Error, Result, Values};
use smallvec::SmallVec;

use super::common;
use crate::args::Args;
use crate::server::{Arg, Call, Command, Keys, Read, Spec, Write};
use crate::store::inbox;

/// A conversation argument and its value.
pub struct Pair<'a, T> {
    name: &'a [u8],
    /// The sequence number, or `()` for a command without one.
    seq: T,
    /// The pair's index in the call, before sorting.
    index: usize,
}

/// Sorted by name, so that each conversation is loaded and saved once.
type Pairs<'a, T> = SmallVec<Pair<'a, T>, 2>;

pub struct Post;

impl Command for Post {
    const SPEC: Spec = Spec {
        name: c"unread.post",
        summary: c"Records a new message. Returns the total and each unread count.",
        complexity: c"O(1) per message",
        since: c"0.2.0",
        arity: -4,
        flags: "deny-oom fast",
        acl_categories: c"write hash fast",
        keys: Keys::First,
        args: &[
            Arg::key(c"inbox"),
            Arg::block(
                c"message",
                &[Arg::string(c"conversation"), Arg::integer(c"seq")],
            )
            .repeated(),
        ],
    };
    type Access = Write;
    type Request<'a> = Pairs<'a, Amount>;

    fn parse<'a>(args: &mut Args<'a>) -> Result<Pairs<'a, Amount>> {
        parse(args, parse_seq)
    }

    fn run(call: &mut Call<Write>, pairs: &Pairs<Amount>) -> Result<()> {
        record_events(call, pairs, Event::Posted)
    }
}

pub struct MarkRead;

impl Command for MarkRead {
    const SPEC: Spec = Spec {
        name: c"unread.read",
        summary: c"Marks messages up to seq as read. Returns the total and each unread count.",
        complexity: c"O(1) per conversation, and O(N) for the N non-contiguous ids that it frees",
        ..Post::SPEC
    };
    type Access = Write;
    type Request<'a> = Pairs<'a, Amount>;

    fn parse<'a>(args: &mut Args<'a>) -> Result<Pairs<'a, Amount>> {
        parse(args, parse_seq)
    }

    fn run(call: &mut Call<Write>, pairs: &Pairs<Amount>) -> Result<()> {
        record_events(call, pairs, Event::Read)
    }
}

pub struct Remove;

impl Command for Remove {
    const SPEC: Spec = Spec {
        name: c"unread.remove",
        summary: c"Records a deleted message. Returns the total and each unread count.",
        since: c"0.3.0",
        ..Post::SPEC
    };
    type Access = Write;
    type Request<'a> = Pairs<'a, Amount>;

    fn parse<'a>(args: &mut Args<'a>) -> Result<Pairs<'a, Amount>> {
        parse(args, parse_seq)
    }

    fn run(call: &mut Call<Write>, pairs: &Pairs<Amount>) -> Result<()> {
        record_events(call, pairs, Event::Removed)
    }
}

pub struct DropConversations;

impl Command for DropConversations {
    const SPEC: Spec = Spec {
        name: c"unread.drop",
        summary: c"Deletes conversations from an inbox. Returns the total.",
        complexity: MarkRead::SPEC.complexity,
        arity: -3,
        flags: "fast",
        args: &[Arg::key(c"inbox"), Arg::string(c"conversation").repeated()],
        ..Post::SPEC
    };
    type Access = Write;
    type Request<'a> = Pairs<'a, ()>;

    fn parse<'a>(args: &mut Args<'a>) -> Result<Pairs<'a, ()>> {
        parse(args, |_| Ok(()))
    }

    fn run(call: &mut Call<Write>, pairs: &Pairs<()>) -> Result<()> {
        let total = inbox::update(call, |inbox| {
            group_by_conversation(pairs).try_for_each(|(name, _)| inbox.delete_conversation(name))
        })?;
        call.reply().integer(total);
        Ok(())
    }
}

pub struct List;

impl Command for List {
    const SPEC: Spec = Spec {
        name: c"unread.list",
        summary: c"Lists the conversations with unread messages, by name.",
        complexity:
            c"O(N+M*log(M)) for an inbox of size N, and M conversations with unread messages",
        arity: 2,
        flags: "",
        acl_categories: c"read hash slow",
        args: &[Arg::key(c"inbox")],
        ..Post::SPEC
    };
    type Access = Read;
    type Request<'a> = ();

    fn parse(args: &mut Args) -> Result<()> {
        args.key("inbox")
    }

    fn run(call: &mut Call<Read>, (): &()) -> Result<()> {
        let conversations = inbox::list(call)?;
        let reply = call.reply().array(conversations.len());
        for inbox::Conversation { name, counts } in conversations {
            reply
                .array(3)
                .bytes(name)
                .integer(counts.unread())
                .integer(counts.highest());
        }
        Ok(())
    }
}

/// Parses `inbox conversation ... [conversation ...]`. `parse_value` consumes what follows a name.
#[inline]
fn parse<'a, T>(
    args: &mut Args<'a>,
    parse_value: fn(&mut Args) -> Result<T>,
) -> Result<Pairs<'a, T>> {
    args.key("inbox")?;
    let mut pairs = Pairs::new();
    while pairs.is_empty() || args.remaining() > 0 {
        if pairs.len() == MAX_CONVERSATIONS_PER_CALL {
            return Err(Error::TooMany(
                "conversations in one call",
                MAX_CONVERSATIONS_PER_CALL,
            ));
        }
        let name = args.bytes("conversation", MAX_NAME_BYTES)?;
        if is_page(name) {
            return Err(Error::Invalid(
                "the conversation's name starts with the 8 bytes that inboxes reserve",
            ));
        }
        pairs.push(Pair {
            name,
            seq: parse_value(args)?,
            index: pairs.len(),
        });
    }
    pairs.sort_by_key(|pair| pair.name);
    Ok(pairs)
}

fn parse_seq(args: &mut Args) -> Result<Amount> {
    Amount::try_from(args.integer_in_range::<u64>("seq", 1..=i64::MAX)?)
}

fn group_by_conversation<'p, 'a, T>(
    pairs: &'p [Pair<'a, T>],
) -> impl Iterator<Item = (&'a [u8], &'p [Pair<'a, T>])> {
    let groups = pairs.chunk_by(|a, b| a.name == b.name);
    groups.filter_map(|group| Some((group.first()?.name, group)))
}

fn record_events(call: &mut Call<Write>, pairs: &Pairs<Amount>, event: Event) -> Result<()> {
    let mut counts = Values::from_elem(0, pairs.len());
    let total = inbox::update(call, |inbox| {
        for (name, group) in group_by_conversation(pairs) {
            let unread = inbox.record_event(name, event, group.iter().map(|pair| pair.seq))?;
            for pair in group {
                if let Some(count) = counts.get_mut(pair.index) {
                    *count = unread;
                }
            }
        }
        Ok(())
    })?;
    if event == Event::Posted {
        for (name, group) in group_by_conversation(pairs) {
            // A higher count means that the conversation was unread before.
            let unread = group.first().and_then(|pair| counts.get(pair.index));
            if unread.is_some_and(|unread| (1..=group.len() as i64).contains(unread)) {
                inbox::add_unread_hint(call, name);
            }
        }
    }
    common::reply_integer_array(call.reply(), total, &counts);
    Ok(())
}
