//! A blocking connection that exposes raw replies, which the `redis` crate's own does not.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, bail};
use openssl::ssl::{HandshakeError, SslConnector};
use redis::{ConnectionAddr, ConnectionInfo, ConnectionLike, RedisResult, Value, cmd};
use socket2::Socket;

use super::raw_reply::RawReply;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const READ_BUFFER_BYTES: usize = 64 << 10;

/// The address, credentials, database and TLS settings of a server.
#[derive(Clone)]
pub struct Endpoint {
    pub info: ConnectionInfo,
    pub tls: Option<SslConnector>,
}

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub struct Connection {
    stream: BufReader<Box<dyn Stream>>,
    /// A duplicate of the stream's socket, for setting timeouts.
    socket: Socket,
    reply: RawReply,
    database: i64,
    /// False after an I/O error, because a late reply would be taken for the next one.
    is_open: bool,
}

impl Connection {
    pub(super) fn open(Endpoint { info, tls }: &Endpoint) -> Result<Self> {
        let (socket, host) = match info.addr() {
            ConnectionAddr::Tcp(host, port) => (connect_tcp(host, *port)?.into(), host.as_str()),
            ConnectionAddr::Unix(path) => (Socket::from(UnixStream::connect(path)?), ""),
            address => bail!("unsupported address {address}"),
        };
        set_socket_timeout(&socket, CONNECT_TIMEOUT)?;
        let stream = socket.try_clone()?;
        let stream: Box<dyn Stream> = match tls {
            None => Box::new(stream),
            Some(tls) => match tls.connect(host, stream) {
                Ok(stream) => Box::new(stream),
                Err(HandshakeError::WouldBlock(_)) => bail!(io::Error::from(ErrorKind::TimedOut)),
                Err(error) => bail!("{error}"),
            },
        };
        let settings = info.redis_settings();
        let mut connection = Self {
            stream: BufReader::with_capacity(READ_BUFFER_BYTES, stream),
            socket,
            reply: RawReply::default(),
            database: settings.db(),
            is_open: true,
        };
        if let Some(password) = settings.password() {
            let credentials = (settings.username(), password);
            cmd("AUTH").arg(credentials).exec(&mut connection)?;
        }
        if settings.db() != 0 {
            cmd("SELECT").arg(settings.db()).exec(&mut connection)?;
        }
        Ok(connection)
    }

    /// Limits each read and write.
    pub(super) fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        set_socket_timeout(&self.socket, timeout)
    }

    pub(super) fn send_packed(&mut self, commands: &[u8]) -> io::Result<()> {
        if !self.is_open {
            return Err(ErrorKind::NotConnected.into());
        }
        let result = self.stream.get_mut().write_all(commands);
        result.inspect_err(|_| self.is_open = false)
    }

    pub(super) fn receive_reply(&mut self) -> io::Result<&RawReply> {
        let result = self.reply.read_from(&mut self.stream);
        result.inspect_err(|_| self.is_open = false)?;
        Ok(&self.reply)
    }
}

impl ConnectionLike for Connection {
    fn req_packed_command(&mut self, command: &[u8]) -> RedisResult<Value> {
        self.send_packed(command)?;
        self.receive_reply()?.to_value()
    }

    /// The first `offset` replies are those of `MULTI` and its queued commands.
    fn req_packed_commands(
        &mut self,
        commands: &[u8],
        offset: usize,
        count: usize,
    ) -> RedisResult<Vec<Value>> {
        self.send_packed(commands)?;
        let replies = (0..offset + count).map(|_| self.receive_reply()?.to_value());
        let mut replies = replies.collect::<RedisResult<Vec<_>>>()?;
        for reply in replies.drain(..offset) {
            reply.extract_error()?;
        }
        Ok(replies)
    }

    fn get_db(&self) -> i64 {
        self.database
    }

    fn check_connection(&mut self) -> bool {
        cmd("PING").exec(self).is_ok()
    }

    fn is_open(&self) -> bool {
        self.is_open
    }
}

/// Tries each address of `host` in turn.
fn connect_tcp(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut result = Err(ErrorKind::AddrNotAvailable.into());
    for address in (host, port).to_socket_addrs()? {
        result = result.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    let stream = result?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

fn set_socket_timeout(socket: &Socket, timeout: Duration) -> io::Result<()> {
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))
}
