//! A low-overhead load generator: it writes prebuilt bytes, and inspects replies only afterwards.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::time::{Duration, Instant};

use test_support::{Server, TEST_TIMEOUT};

use crate::template::{Commands, KeyDistribution, Template};

/// Connections to one server, each with one pipeline in flight.
pub struct LoadGenerator {
    connections: Vec<BufReader<TcpStream>>,
    pipeline_depth: usize,
}

#[derive(Default)]
pub struct LoadResult {
    /// The values of all replies, one per line, with an empty line after each reply.
    values: String,
    pub round_trips: Vec<Duration>,
}

impl LoadGenerator {
    pub fn connect(server: &Server, connections: usize, pipeline_depth: usize) -> Self {
        let connect = |_| {
            let stream = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
            stream.set_nodelay(true).unwrap();
            stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
            BufReader::with_capacity(1 << 16, stream)
        };
        Self {
            connections: (0..connections).map(connect).collect(),
            pipeline_depth,
        }
    }

    /// Distributes `calls` round-robin. The commands of one call stay on one connection, in order.
    pub fn run(&mut self, calls: Vec<Commands>) -> LoadResult {
        let mut streams = vec![Vec::new(); self.connections.len()];
        for (call, stream) in calls.into_iter().zip((0..streams.len()).cycle()) {
            streams[stream].extend(call);
        }
        let batches: Vec<Vec<_>> = streams
            .iter()
            .map(|stream| {
                stream
                    .chunks(self.pipeline_depth)
                    .map(|commands| (commands.concat(), commands.len()))
                    .collect()
            })
            .collect();

        let mut result = LoadResult::default();
        let mut line = String::new();
        let mut in_flight: Vec<Option<(Instant, usize)>> = vec![None; batches.len()];
        for batch_index in 0..=batches[0].len() {
            for (index, connection) in self.connections.iter_mut().enumerate() {
                if let Some((sent, commands)) = in_flight[index].take() {
                    (0..commands).for_each(|_| result.read_reply(connection, &mut line));
                    result.round_trips.push(sent.elapsed());
                }
                if let Some((bytes, commands)) = batches[index].get(batch_index) {
                    in_flight[index] = Some((Instant::now(), *commands));
                    connection.get_mut().write_all(bytes).unwrap();
                }
            }
        }
        result
    }
}

/// Sends `calls` in order, and asserts that none is rejected.
pub fn send_setup_commands(
    server: &Server,
    lines: &str,
    calls: Range<usize>,
    distribution: KeyDistribution,
) {
    if lines.is_empty() {
        return;
    }
    let template = Template::new(lines);
    let mut load = LoadGenerator::connect(server, 1, 1000);
    for first in calls.clone().step_by(10_000) {
        let chunk = first..calls.end.min(first + 10_000);
        let result = load.run(template.render(chunk, distribution));
        assert!(!result.has_rejection(), "rejected: {lines}");
    }
}

impl LoadResult {
    /// Returns each reply as a flat list of values.
    pub fn replies(&self) -> impl Iterator<Item = Vec<&str>> {
        self.values
            .split_terminator("\n\n")
            .map(|reply| reply.lines().collect())
    }

    pub fn has_rejection(&self) -> bool {
        self.values.starts_with('-') || self.values.contains("\n\n-")
    }

    fn read_reply(&mut self, connection: &mut impl BufRead, line: &mut String) {
        let mut pending = 1;
        while pending > 0 {
            line.clear();
            connection.read_line(line).unwrap();
            pending -= 1;
            match line.trim_end().split_at_checked(1) {
                None | Some(("-", _)) => panic!("error reply or closed connection: {line}"),
                Some(("*", "0" | "-1") | ("$", "-1")) => self.values += "nil\n",
                Some(("*", len)) => pending += len.parse::<usize>().unwrap(),
                Some(("$", _)) => {
                    line.clear();
                    connection.read_line(line).unwrap();
                    // An empty string must not be mistaken for the reply terminator.
                    let text = if line == "\r\n" {
                        "empty"
                    } else {
                        line.trim_end()
                    };
                    self.values.extend([text, "\n"]);
                }
                Some((_, value)) => self.values.extend([value, "\n"]),
            }
        }
        self.values.push('\n');
    }
}
