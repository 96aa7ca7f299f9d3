//! A TCP proxy that injects latency or a single connection fault.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

const BUFFER_SIZE: usize = 1 << 16;

/// What a [`FaultProxy`] does with the request that triggers it.
#[derive(Clone, Copy, PartialEq)]
pub enum ProxyAction {
    Forward,
    /// Closes the connection without forwarding the request.
    DropRequest,
    /// Forwards the request, and closes the connection when the server replies.
    DropReply,
}

/// A proxy for a server on a loopback port. It runs until the process exits.
pub struct FaultProxy {
    pub port: u16,
    state: Arc<ProxyState>,
}

struct Trigger {
    marker: &'static str,
    callback: Box<dyn Fn() -> ProxyAction + Send + Sync>,
}

#[derive(Default)]
struct ProxyState {
    reply_delay: Duration,
    trigger: Option<Trigger>,
    has_triggered: AtomicBool,
    round_trip_count: AtomicUsize,
}

#[derive(Default)]
struct ConnectionState {
    is_reply_pending: AtomicBool,
    drops_reply: AtomicBool,
}

impl FaultProxy {
    /// Delays every reply by `reply_delay`, to simulate network latency.
    pub fn with_delay(server_port: u16, reply_delay: Duration) -> Self {
        let state = ProxyState {
            reply_delay,
            ..ProxyState::default()
        };
        Self::start(server_port, state)
    }

    /// Calls `callback` once, before forwarding the first request that contains `marker`.
    pub fn with_trigger(
        server_port: u16,
        marker: &'static str,
        callback: impl Fn() -> ProxyAction + Send + Sync + 'static,
    ) -> Self {
        let callback = Box::new(callback);
        let state = ProxyState {
            trigger: Some(Trigger { marker, callback }),
            ..ProxyState::default()
        };
        Self::start(server_port, state)
    }

    pub fn has_triggered(&self) -> bool {
        self.state.has_triggered.load(SeqCst)
    }

    /// A round trip ends with the first reply bytes after a request.
    pub fn round_trip_count(&self) -> usize {
        self.state.round_trip_count.load(SeqCst)
    }

    fn start(server_port: u16, state: ProxyState) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            port: listener.local_addr().unwrap().port(),
            state: Arc::new(state),
        };
        let state = proxy.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let state = state.clone();
                thread::spawn(move || state.serve_connection(&client, server_port));
            }
        });
        proxy
    }
}

impl ProxyState {
    fn serve_connection(&self, client: &TcpStream, server_port: u16) -> io::Result<()> {
        let server = TcpStream::connect(("127.0.0.1", server_port))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let connection = ConnectionState::default();
        // Replies are queued with a deadline, so the delay does not accumulate over the chunks of
        // a long reply.
        let (sender, receiver) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(|| self.read_replies(&server, &connection, sender));
            scope.spawn(|| write_replies(client, receiver));
            _ = self.forward_requests(client, &server, &connection);
            server.shutdown(Shutdown::Write)
        })
    }

    fn forward_requests(
        &self,
        mut client: &TcpStream,
        mut server: &TcpStream,
        connection: &ConnectionState,
    ) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER_SIZE];
        while let length @ 1.. = client.read(&mut buffer)? {
            let request = &buffer[..length];
            match self.select_action(request) {
                ProxyAction::Forward => {
                    connection.is_reply_pending.store(true, SeqCst);
                    server.write_all(request)?;
                }
                ProxyAction::DropRequest => return client.shutdown(Shutdown::Both),
                ProxyAction::DropReply => {
                    connection.drops_reply.store(true, SeqCst);
                    return server.write_all(request);
                }
            }
        }
        Ok(())
    }

    fn select_action(&self, request: &[u8]) -> ProxyAction {
        if let Some(trigger) = &self.trigger
            && String::from_utf8_lossy(request).contains(trigger.marker)
            && !self.has_triggered.swap(true, SeqCst)
        {
            (trigger.callback)()
        } else {
            ProxyAction::Forward
        }
    }

    fn read_replies(
        &self,
        mut server: &TcpStream,
        connection: &ConnectionState,
        sender: mpsc::Sender<(Instant, Vec<u8>)>,
    ) {
        let mut buffer = vec![0; BUFFER_SIZE];
        while let Ok(length @ 1..) = server.read(&mut buffer)
            && !connection.drops_reply.load(SeqCst)
        {
            if connection.is_reply_pending.swap(false, SeqCst) {
                self.round_trip_count.fetch_add(1, SeqCst);
            }
            _ = sender.send((Instant::now() + self.reply_delay, buffer[..length].to_vec()));
        }
        drop(sender);
        // Closing a socket with unread data resets it, which could abort the server's request.
        _ = io::copy(&mut server, &mut io::sink());
    }
}

/// Writes each chunk at its deadline, and closes `client` when the channel closes.
fn write_replies(mut client: &TcpStream, receiver: mpsc::Receiver<(Instant, Vec<u8>)>) {
    for (deadline, chunk) in receiver {
        thread::sleep(deadline.saturating_duration_since(Instant::now()));
        _ = client.write_all(&chunk);
    }
    _ = client.shutdown(Shutdown::Both);
}
