//! Jobs on inboxes.

use super::{Implementation, Job};
use crate::report::format_thousands;

/// Patterns that turn a sequence number `#` into an id: itself, or millisecond timestamps 1 second
/// apart.
const ID_PATTERNS: [(&str, &str); 2] = [("consecutive", "#"), ("sparse", "179#000")];

pub fn list_jobs() -> Vec<Job> {
    let mut jobs = Vec::new();
    for unread in [5, 1000] {
        for (kind, id) in ID_PATTERNS {
            jobs.extend(create_conversation_jobs(unread, kind, id));
        }
    }
    for size in [5, 50_000] {
        jobs.extend([
            create_post_job(size).with_min_ratio(2.0),
            create_inbox_job("GET", size, "", "").with_min_ratio(2.0),
            create_inbox_job("DROP", size, "room:$item", "").map_implementations(
                |implementation| implementation.clone().with_after(&implementation.fill),
            ),
            create_inbox_job("LIST", size, "", ""),
        ]);
    }
    jobs.push(create_sparse_list_job());
    jobs
}

/// One conversation of 50,000 is unread.
fn create_sparse_list_job() -> Job {
    let mut job = create_inbox_job("LIST", 50_000, "", "").with_variant("one unread");
    let posts = format_commands("POST", "unread", "1");
    let reads = format_commands("READ", "room:$item", "1");
    for (index, implementation) in [&mut job.module, &mut job.baseline].into_iter().enumerate() {
        *implementation =
            Implementation::new(&posts[index], &implementation.timed).fill(50_000, &reads[index]);
    }
    job
}

pub fn create_post_job(size: usize) -> Job {
    create_inbox_job("POST", size, "room:$item", "$seq")
}

/// The manual's example: a few unread messages, with timestamps as ids.
pub fn create_typical_post_job() -> Job {
    let [_, (kind, id)] = ID_PATTERNS;
    let [post, ..] = create_conversation_jobs(5, kind, id);
    post.with_name("UNREAD.POST")
}

/// Jobs on one conversation. Old messages are read as new ones arrive, so its count is constant.
fn create_conversation_jobs(unread: usize, kind: &str, id: &str) -> [Job; 3] {
    let format_for =
        |operation, number| format_commands(operation, "room", &id.replace('#', number));
    let fill = format_for("POST", "$visit");
    let post = format_for("POST", "$ahead");
    let read = format_for("READ", "$visit");
    let remove = format_for("REMOVE", "$visit");
    let no_commands = [String::new(), String::new()];
    let job = |operation, [before, timed, after]: [&[String; 2]; 3]| {
        let [module, lua] = [0, 1].map(|index| {
            Implementation::new("", &timed[index])
                .fill(unread, &fill[index])
                .with_before(&before[index])
                .with_after(&after[index])
        });
        let name = format!(
            "UNREAD.{operation}, {} {kind} unread",
            format_thousands(unread as f64)
        );
        let keys = if unread > 5 { 200 } else { 10_000 };
        Job::new(&name, module, lua).with_options(|options| options.keys = keys)
    };
    [
        job("POST", [&no_commands, &post, &read]).with_min_ratio(2.0),
        job("READ", [&post, &read, &no_commands]).with_min_ratio(2.0),
        job("REMOVE", [&post, &remove, &read]).with_min_ratio(2.0),
    ]
}

/// A job on inboxes of `size` conversations.
fn create_inbox_job(operation: &str, size: usize, conversation: &str, seq: &str) -> Job {
    let timed = format_commands(operation, conversation, seq);
    let fill = format_commands("POST", "room:$item", "1");
    let [module, lua] =
        [0, 1].map(|index| Implementation::new("", &timed[index]).fill(size, &fill[index]));
    let name = format!(
        "UNREAD.{operation}, inbox of {}",
        format_thousands(size as f64)
    );
    let job = Job::new(&name, module, lua);
    if size > job.options.keys {
        job.with_single_key()
    } else {
        job
    }
}

/// Returns the module's command and the equivalent script call.
fn format_commands(operation: &str, conversation: &str, seq: &str) -> [String; 2] {
    let keys = match conversation {
        "" => "1 $unread".into(),
        _ => format!("2 $unread {{$unread}}:{conversation}"),
    };
    let script = format!("inbox_{}.lua", operation.to_lowercase());
    [
        format!("UNREAD.{operation} $unread {conversation} {seq}"),
        format!("{script} {keys} {conversation} {seq}"),
    ]
}
