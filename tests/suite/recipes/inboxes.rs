//! The recipes for inboxes, with their events reordered and redelivered.

use super::*;

/// Delivers `events` twice in each rotation of their order and its reverse, and checks `script`.
fn assert_order_is_irrelevant(events: &[&str], script: &str) {
    let server = Server::start();
    let mut client = server.client();
    let mut events = events.to_vec();
    for _ in 0..2 {
        for _ in 0..events.len() {
            client.assert_replies("FLUSHALL -> OK");
            for event in events.repeat(2) {
                client.query::<Vec<i64>>(event);
            }
            client.assert_replies(script);
            events.rotate_left(1);
        }
        events.reverse();
    }
}

#[test]
fn mentions_are_counted_separately_until_read() {
    assert_order_is_irrelevant(
        &[
            &find_documented_call("POST {7}:inbox general"),
            &find_documented_call("POST {7}:mentions"),
            "UNREAD.READ {7}:inbox general 17",
            "UNREAD.READ {7}:mentions general 17",
            "UNREAD.POST {7}:inbox general 19",
        ],
        "UNREAD.GET {7}:inbox -> 2
         UNREAD.GET {7}:mentions -> 1
         UNREAD.READ {7}:mentions general 18 -> 0 0",
    );
}

#[test]
fn moved_messages_stay_unread_past_a_read_position_and_when_moved_back() {
    let [post, remove, repost] = [
        "POST {7}:inbox general",
        "REMOVE {7}:inbox",
        "POST {7}:inbox random",
    ]
    .map(find_documented_call);
    let mut events: Vec<&str> = vec![&post, "UNREAD.READ {7}:inbox random 900", &remove, &repost];
    assert_order_is_irrelevant(&events, "UNREAD.LIST {7}:inbox -> random 2 902");
    events.extend([
        "UNREAD.REMOVE {7}:inbox random 901 random 902",
        "UNREAD.POST {7}:inbox general 903 general 904",
    ]);
    assert_order_is_irrelevant(&events, "UNREAD.LIST {7}:inbox -> general 2 904");
}
