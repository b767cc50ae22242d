//! The HTTP server.

mod access;
mod generate;
mod metrics;
mod routes;

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::serve::ListenerExt;
use raddle_engine::Health;
use tokio::net::TcpSocket;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

pub use self::access::Access;
use self::metrics::Metrics;
use crate::{Error, ServedModel, limits, protocol};

const BACKLOG: u32 = 4096;
const POLL: Duration = Duration::from_millis(50);
/// How long a server that is closing waits for its clients, once the engine has nothing more for them.
const LINGER: Duration = Duration::from_secs(5);

/// What the handlers share.
struct App {
    model: ServedModel,
    /// One for each sequence that may wait or run.
    seats: Arc<Semaphore>,
    metrics: Metrics,
    started: u64,
}

/// An address that is reserved, but refuses connections until [`Server::run`].
pub struct Server {
    socket: TcpSocket,
    address: SocketAddr,
    access: Access,
}

impl Server {
    /// Reserves the address, so that a taken port shows before a model loads. Port 0 picks a free one.
    pub fn bind(host: &str, port: u16, access: Access) -> Result<Self, Error> {
        let bind = || {
            let addresses = (host, port).to_socket_addrs()?;
            let address = addresses.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::AddrNotAvailable)?;
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            Ok(Self { address: socket.local_addr()?, socket, access })
        };
        bind().map_err(|cause: io::Error| {
            Error::Unusable(format!("cannot listen on {host}, port {port}: {cause}; change --host or --port"))
        })
    }

    /// Calls `ready` with its address, and serves until `stop` is set and the open requests have ended.
    /// If the engine fails for good, that is the error.
    pub fn run(
        self,
        model: ServedModel,
        stop: Arc<AtomicBool>,
        ready: impl FnOnce(SocketAddr),
    ) -> Result<(), Error> {
        let seats = Arc::new(Semaphore::new(limits::QUEUE));
        let app = Arc::new(App { model, seats, metrics: Metrics::default(), started: protocol::now() });
        crate::runtime()?.block_on(async {
            let listener =
                self.socket.listen(BACKLOG).map_err(Error::io(format!("listen on {}", self.address)))?;
            // Otherwise a token can wait for the acknowledgement of the one before. Failing costs only that.
            let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
            let server = axum::serve(listener, routes::router(app.clone(), self.access))
                .with_graceful_shutdown(app.clone().closing(stop.clone()));
            ready(self.address);
            tokio::select! {
                served = server.into_future() => served.map_err(Error::io("serve")),
                () = app.clone().drained(stop) => Ok(()),
            }
        })?;
        match app.model.backend.health() {
            Health::Failed(cause) => Err(Error::Engine(cause)),
            _ => Ok(()),
        }
    }
}

impl App {
    async fn closing(self: Arc<Self>, stop: Arc<AtomicBool>) {
        while !stop.load(Ordering::Relaxed) && !matches!(self.model.backend.health(), Health::Failed(_)) {
            sleep(POLL).await;
        }
    }

    /// Ends a shutdown that only clients hold up, by not reading or not sending.
    async fn drained(self: Arc<Self>, stop: Arc<AtomicBool>) {
        self.clone().closing(stop).await;
        let mut last_work = Instant::now();
        while last_work.elapsed() < LINGER {
            let has_work = self.seats.available_permits() < limits::QUEUE;
            if has_work && matches!(self.model.backend.health(), Health::Working) {
                last_work = Instant::now();
            }
            sleep(POLL).await;
        }
    }
}
