//! A channel that carries no messages. Closing it asks a thread to stop.

use std::convert::Infallible;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, TryRecvError};

/// Dropping this requests the shutdown.
pub struct ShutdownGuard {
    _sender: Sender<Infallible>,
}

#[derive(Clone)]
pub struct ShutdownSignal(Receiver<Infallible>);

pub fn create_channel() -> (ShutdownGuard, ShutdownSignal) {
    let (sender, receiver) = crossbeam_channel::bounded(1);
    (ShutdownGuard { _sender: sender }, ShutdownSignal(receiver))
}

impl ShutdownSignal {
    pub fn is_requested(&self) -> bool {
        self.0.try_recv() == Err(TryRecvError::Disconnected)
    }

    /// Returns early if a shutdown is requested.
    pub fn sleep(&self, duration: Duration) {
        _ = self.0.recv_timeout(duration);
    }
}
