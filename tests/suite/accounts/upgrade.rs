//! A replica of this release follows a primary of 0.3.0, and is then promoted.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use test_support::{Server, format_reply};

use crate::formats::decode_hex;

const REPLICATION_STREAM: &str = include_str!("replication-of-0.3.0.txt");

/// Answers the handshake of the replica that connects to `listener`, and sends it the pinned bytes.
fn serve_pinned_stream(listener: &TcpListener) -> TcpStream {
    let (mut connection, _) = listener.accept().unwrap();
    let mut parser = redis::Parser::new();
    loop {
        let command = format_reply(&parser.parse_value(&mut connection).unwrap());
        match command.split(' ').next().unwrap() {
            "PSYNC" => break,
            "PING" => connection.write_all(b"+PONG\r\n").unwrap(),
            _ => connection.write_all(b"+OK\r\n").unwrap(),
        }
    }
    let lines = REPLICATION_STREAM.lines();
    for hex in lines.filter(|line| !line.starts_with('#')) {
        connection.write_all(&decode_hex(hex)).unwrap();
    }
    connection
}

#[test]
fn promoted_replica_of_0_3_0_accepts_retries_refunds_and_settlements() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let replica = Server::start();
    let mut client = replica.client();
    client.assert_replies(&format!("REPLICAOF 127.0.0.1 {port} -> OK"));
    let _connection = serve_pinned_stream(&listener);
    client.assert_replies(
        r#"GET done ~> 1
           QUOTA.SHOW a -> balance 170 held 25 available 145 ... id stream amount 70 ... kept 70 ...
           QUOTA.REMAINGET b -> -15
           REPLICAOF NO ONE -> OK
           QUOTA.CHARGE a 30 r1 -> 1 145
           QUOTA.SETTLE a 40 b 40 r2 -> 1 145 -15
           QUOTA.REFUND a 10 r3 -> 1 145
           QUOTA.CHARGE a 31 r1 -> CONFLICT ...
           QUOTA.SETTLE a 75 stream -> 0 140
           QUOTA.SETTLE a 20 job -> 0 145
           QUOTA.REFUND a 40 b 40 r2 -> 0 185 25
           QUOTA.REFUND a 30 r1 -> 0 215
           QUOTA.ENTRIES a 99 -> ... charge r1 30 ... {"$scope":7} ... settle stream 75 ... promo 0 70 ..."#,
    );
    assert!(!replica.log().contains("CRITICAL"), "{}", replica.log());
}
